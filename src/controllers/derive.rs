//! Creates the PodGroups and ComputeDomains that pods imply. Their own reconcilers delete them.

use std::sync::Arc;

use futures::StreamExt;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};

use super::Context;
use crate::api::compute_domain::{ComputeDomain, ComputeDomainSpec};
use crate::api::key::Key;
use crate::api::names::{finalizer, label};
use crate::api::pod_group::{PodGroup, PodGroupSpec};
use crate::api::workload::Membership;
use crate::client::{Error, call};
use crate::cluster::Derivable;
use crate::cluster::gang::GangId;
use crate::cluster::index::Cache;
use crate::cluster::queue::Queue;

pub async fn run(context: Arc<Context>, queue: Arc<Queue<Derivable>>) {
    let derive = async |object: Derivable| {
        // A domain should form while its pods are still being bound.
        if matches!(object, Derivable::Group(_)) {
            context.cluster.yield_to_bindings().await;
        }
        if let Err(error) = create(&context, &object).await {
            if !error.is_conflict() {
                tracing::warn!("cannot create the derived {object:?}: {error}");
            }
            queue.push_after(crate::timers::RECONCILE_RETRY.get(), object);
        }
    };
    queue.stream().for_each_concurrent(16, derive).await;
}

async fn create(context: &Context, object: &Derivable) -> Result<(), Error> {
    let metadata = |key: &Key, finalizer: &str| ObjectMeta {
        name: Some(key.name.clone()),
        labels: Some([(label::DERIVED.into(), "true".into())].into()),
        finalizers: Some(vec![finalizer.into()]),
        ..ObjectMeta::default()
    };
    let (client, params) = (context.client.clone(), PostParams::default());
    match object {
        Derivable::Group(key) => {
            let Some(spec) = context.cluster.read(|index| missing_group(index, key)) else {
                return Ok(());
            };
            let group = PodGroup {
                metadata: metadata(key, finalizer::GANG),
                spec,
                status: None,
            };
            call(Api::namespaced(client, &key.namespace).create(&params, &group))
                .await
                .map(drop)
        }
        Derivable::Domain(key) if context.cluster.read(|index| domain_is_missing(index, key)) => {
            let domain = ComputeDomain {
                metadata: metadata(key, finalizer::DOMAIN),
                spec: ComputeDomainSpec::default(),
                status: None,
            };
            call(Api::namespaced(client, &key.namespace).create(&params, &domain))
                .await
                .map(drop)
        }
        Derivable::Domain(_) => Ok(()),
    }
}

fn missing_group(index: &Cache, key: &Key) -> Option<PodGroupSpec> {
    if index.groups.contains_key(key) {
        return None;
    }
    let id = GangId::Group(key.clone());
    let census = index.census(&id);
    let wanted = census.all.iter().any(|(_, pod)| {
        !pod.terminating && matches!(pod.membership, Some(Membership::Derived(..)))
    });
    index.spec(&id, &census).ok().filter(|_| wanted)
}

fn domain_is_missing(index: &Cache, key: &Key) -> bool {
    let mut pods = index
        .domain_pods
        .get(key)
        .into_iter()
        .flatten()
        .filter_map(|pod| index.pods.get(pod));
    !index.domains.contains_key(key)
        && pods.any(|pod| {
            !pod.terminating
                && !pod.finished()
                && pod.domain.as_ref().is_some_and(|link| link.derived)
        })
}

//! Creates the ComputeDomains that pods imply. Their own reconciler deletes them.

use std::sync::Arc;

use futures::StreamExt;
use kube::Api;

use super::Context;
use crate::api::compute_domain::{ComputeDomain, ComputeDomainSpec};
use crate::api::key::Key;
use crate::api::names::finalizer;
use crate::client::{Error, request, write};
use crate::scheduler::cache::Cache;
use crate::timers;

pub async fn run(context: Arc<Context>) {
    let queue = &context.scheduler.queues.derivable_domains;
    let derive = async |key: Key| {
        if let Err(error) = create(&context, key.clone()).await {
            if !error.is_conflict() {
                tracing::warn!("cannot create the derived ComputeDomain {key}: {error}");
            }
            queue.push_after(timers::RECONCILE_RETRY.get(), key);
        }
    };
    queue.stream().for_each_concurrent(16, derive).await;
}

async fn create(context: &Context, key: Key) -> Result<(), Error> {
    let api = Api::namespaced(context.client.clone(), &key.namespace);
    let mut domain = ComputeDomain::new(&key.name, ComputeDomainSpec::default());
    if !context
        .scheduler
        .read(move |cache| is_missing(cache, &key))
        .await
    {
        return Ok(());
    }
    domain.metadata.labels = Some(write::derived_labels());
    domain.metadata.finalizers = Some(vec![finalizer::DOMAIN.into()]);
    request::create(&api, &domain).await
}

fn is_missing(cache: &Cache, key: &Key) -> bool {
    let mut pods = cache.pods_of(key).filter(|pod| !pod.terminating());
    cache.domain(key).is_none()
        && pods.any(|pod| pod.domain.as_ref().is_some_and(|link| link.derived))
}

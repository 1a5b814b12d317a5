//! As much of the cluster as the user may read. Without the nodes nothing can be planned, but what the operator has
//! published in the user's own namespace still answers most questions.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::ListParams;
use kube::core::NamespaceResourceScope;

use super::connection::Connection;
use super::output::Page;
use crate::api::compute_domain::ComputeDomain;
use crate::api::key::Key;
use crate::api::names::object::FLEET_VIEW;
use crate::api::pod_group::PodGroup;
use crate::client::Forbidden;
use crate::client::watch::{self, Watchable};
use crate::model::list_of;
use crate::scheduler::cache::{Cache, Update};
use crate::scheduler::ingest::{self, AnyPod, Extent, PodReader};

pub struct View {
    pub cache: Cache,
    /// Absent where the user may not read them.
    pub domains: Option<Vec<Arc<ComputeDomain>>>,
    /// The cache has no nodes, and perhaps the pods and gangs of one namespace only.
    pub is_narrow: bool,
    /// What could not be read, in words.
    pub unseen: Vec<String>,
}

/// `None` where the user lacks the right.
pub fn if_allowed<T>(result: anyhow::Result<T>) -> anyhow::Result<Option<T>> {
    match result {
        Err(error) if error.is::<Forbidden>() => Ok(None),
        other => other.map(Some),
    }
}

/// The objects of the namespace that is asked for, or of all with `-A`.
pub async fn list<K>(connection: &Connection) -> anyhow::Result<Vec<K>>
where
    K: Watchable + kube::Resource<Scope = NamespaceResourceScope>,
{
    let client = connection.client.clone();
    let api = if connection.all_namespaces {
        Api::all(client)
    } else {
        Api::namespaced(client, connection.workload_namespace())
    };
    watch::list_all::<K>(api, ListParams::default()).await
}

impl View {
    pub async fn read(
        connection: &Connection,
        schedulers: Vec<String>,
        extent: Extent,
    ) -> anyhow::Result<Self> {
        let whole = Box::pin(ingest::snapshot(
            &connection.client,
            schedulers.clone(),
            extent,
        ))
        .await;
        match if_allowed(whole)? {
            Some((cache, stores)) => Ok(Self {
                cache,
                domains: Some(stores.domains.state()),
                is_narrow: false,
                unseen: Vec::new(),
            }),
            None => Self::narrow(connection, schedulers).await,
        }
    }

    pub async fn narrow(connection: &Connection, schedulers: Vec<String>) -> anyhow::Result<Self> {
        let (mut cache, mut reader) = (Cache::default(), PodReader::new(schedulers));
        let mut unseen = vec!["the nodes".to_owned()];
        unseen.extend((!connection.all_namespaces).then(|| {
            format!(
                "the namespaces other than {}",
                connection.workload_namespace()
            )
        }));
        let pods = list::<AnyPod>(connection).await?;
        let groups = if_allowed(list::<PodGroup>(connection).await)?;
        let domains = if_allowed(list::<ComputeDomain>(connection).await)?;
        unseen.extend(groups.is_none().then(|| "the PodGroups".into()));
        unseen.extend(domains.is_none().then(|| "the ComputeDomains".into()));
        for group in groups.into_iter().flatten() {
            cache.apply(&Key::of(&group.metadata), Update::Group(Some(group.into())));
        }
        for pod in pods.into_iter().map(Pod::from) {
            for update in reader.read(Some(&pod)) {
                cache.apply(&Key::of(&pod.metadata), update);
            }
        }
        cache.take_events();
        Ok(Self {
            cache,
            domains: domains.map(|all| all.into_iter().map(Arc::new).collect()),
            is_narrow: true,
            unseen,
        })
    }
}

pub fn describe_unseen(unseen: &[String], page: &mut Page) {
    if !unseen.is_empty() {
        page.gap();
        page.say(format!(
            "This leaves out {}, since you lack some rights. The ClusterRole {FLEET_VIEW} gives the full view.",
            list_of(unseen)
        ));
    }
}

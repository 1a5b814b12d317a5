//! Replaces each outdated keeper once no container uses its daemons.

use std::collections::{BTreeMap, BTreeSet};

use futures::{FutureExt, StreamExt};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use kube::api::{ObjectMeta, Patch};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::Context;
use crate::api::key::Key;
use crate::api::names::{annotation, object};
use crate::api::workload;
use crate::client::watch::{self, Change};
use crate::client::write;
use crate::client::{Error, request};
use crate::scheduler::cache::Cache;
use crate::scheduler::metrics;
use crate::timers;

fn revision(meta: &ObjectMeta) -> Option<&str> {
    workload::annotation(meta, annotation::REVISION)
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

fn alive_among(cache: &Cache, nodes: Vec<String>) -> BTreeSet<String> {
    let is_alive = |name: &String| {
        cache
            .node(name)
            .and_then(|entry| entry.object())
            .is_some_and(|node| !node.is_lost())
    };
    nodes.into_iter().filter(is_alive).collect()
}

async fn is_idle(context: &Context, node: String) -> bool {
    context
        .scheduler
        .read(move |cache| cache.daemon_users(&node).is_empty())
        .await
}

pub async fn upgrade(context: &Context, namespace: &str) {
    let mut sets =
        watch::changes::<DaemonSet>(Api::namespaced(context.client.clone(), namespace), None)
            .boxed();
    let mut pods =
        watch::changes::<Pod>(Api::namespaced(context.client.clone(), namespace), None).boxed();
    let api = Api::<Pod>::namespaced(context.client.clone(), namespace);
    // The revision that the DaemonSet's controller would give a new pod, and each keeper with its node.
    let (mut wanted, mut keepers) = (None, BTreeMap::<Key, (Pod, String)>::new());
    let mut recheck = tokio::time::interval(timers::KEEPER_UPGRADE_POLL.get());
    loop {
        tokio::select! {
            Some(change) = sets.next() => if let Change::Apply(set) = change && set.name_any() == object::KEEPER {
                let seen = set.status.as_ref().is_some_and(|status| status.observed_generation == set.metadata.generation);
                wanted = set.spec.template.metadata.as_ref().and_then(revision).filter(|_| seen).map(String::from);
            },
            Some(change) = pods.next() => match change {
                Change::Apply(pod) if pod.owner_references().iter().any(|owner| owner.name == object::KEEPER) => {
                    let node = pod.spec.and_then(|spec| spec.node_name).unwrap_or_default();
                    let status = pod.status.map(|status| PodStatus { conditions: status.conditions, ..PodStatus::default() });
                    keepers.insert(Key::of(&pod.metadata), (Pod { metadata: pod.metadata, spec: None, status }, node));
                }
                Change::Delete(key) => _ = keepers.remove(&key),
                _ => {}
            },
            _ = recheck.tick(), if wanted.is_some() => {
                // On a dead node a keeper would neither go nor come back.
                let nodes: Vec<String> = keepers.values().map(|(_, node)| node.clone()).collect();
                let alive = context.scheduler.read(|cache| alive_among(cache, nodes)).await;
                let reachable = || keepers.values().filter(|(_, node)| alive.contains(node));
                let staying = reachable().filter(|(pod, _)| pod.metadata.deletion_timestamp.is_none());
                // A bad image must not take every keeper with it.
                let is_new = |pod: &Pod| revision(&pod.metadata) == wanted.as_deref();
                let down = reachable().filter(|(pod, _)| pod.metadata.deletion_timestamp.is_some() || (is_new(pod) && !is_ready(pod)));
                let mut allowance = (keepers.len() / 10).max(1).saturating_sub(down.count());
                let mut pending = 0;
                for (pod, node) in staying {
                    let outdated = !is_new(pod);
                    let idle = outdated && allowance > 0 && is_idle(context, node.clone()).await;
                    (pending, allowance) = (pending + usize::from(outdated && !idle), allowance - usize::from(idle));
                    let written = if idle { write::delete(&api, pod).boxed() } else { mark(&api, pod, outdated).boxed() };
                    if let Err(error) = written.await {
                        tracing::warn!("cannot upgrade the keeper of {node}: {error}");
                    }
                }
                metrics::set(&context.scheduler.metrics.pending_keepers, pending);
            }
        }
    }
}

async fn mark(api: &Api<Pod>, pod: &Pod, pending: bool) -> Result<(), Error> {
    if pod.annotations().contains_key(annotation::UPGRADE) == pending {
        return Ok(());
    }
    let patch =
        json!({"metadata": {"annotations": {annotation::UPGRADE: pending.then_some("pending")}}});
    request::patch_metadata(api, &pod.name_any(), &Patch::Merge(patch)).await
}

//! Tells of a node's faults in Events on the pods that they reach, of any scheduler.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::Api;

use super::Context;
use crate::api::pod_group::PodGroup;
use crate::client::events::{Event, Subject};
use crate::client::request;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::faults::Fault;
use crate::scheduler::cache::node::NodeEntry;
use crate::scheduler::cache::pod::{PodId, PodRef};

/// What one pod is to hear.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Notice {
    pod: PodRef,
    group: Option<Subject>,
    reason: String,
    note: String,
}

pub async fn tell_holders(context: Arc<Context>) {
    let (scheduler, mut told) = (
        &context.scheduler,
        HashMap::<String, HashSet<Notice>>::new(),
    );
    loop {
        let node = scheduler.queues.faults.pop().await;
        let (before, name) = (told.remove(&node).unwrap_or_default(), node.clone());
        let now = scheduler.read(move |cache| notices(cache, &name)).await;
        for notice in now.difference(&before) {
            for event in events(&context, notice).await {
                scheduler.announce(event.once());
            }
        }
        if !now.is_empty() {
            told.insert(node, now);
        }
    }
}

fn notices(cache: &Cache, node: &str) -> HashSet<Notice> {
    let group_of = |pod: PodId| cache.group(&cache[pod].gang()?);
    let is_concerned = |pod: &PodId| cache[*pod].uses_accelerators() || group_of(*pod).is_some();
    let pods = cache.node(node).into_iter().flat_map(NodeEntry::pods);
    let faults = cache.faults(pods.copied().filter(is_concerned));
    let notice = |fault: Fault| Notice {
        group: cache
            .find(&fault.pod)
            .and_then(group_of)
            .map(|group| Subject::of::<PodGroup>(group)),
        reason: fault.reason.name(),
        note: fault.to_string(),
        pod: fault.pod,
    };
    faults.into_iter().map(notice).collect()
}

/// The cache keeps only the UID of a bound pod's controller. An Event is not worth failing for.
async fn events(context: &Context, notice: &Notice) -> Vec<Event> {
    let PodRef { key, uid } = &notice.pod;
    let pods = Api::<Pod>::namespaced(context.client.clone(), &key.namespace);
    let pod = request::get(&pods, &key.name).await.ok();
    let owner = pod.and_then(|pod| Subject::controller_of(&pod.metadata));
    let subjects = [
        Some(Subject::new::<Pod>(key, uid)),
        owner,
        notice.group.clone(),
    ];
    let subjects = subjects.into_iter().flatten();
    subjects
        .map(|subject| subject.warning(&notice.reason, &notice.note))
        .collect()
}

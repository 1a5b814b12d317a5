//! Tells of a node's faults: in Events on the pods that they reach, of any scheduler, and in a condition of the Node.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use itertools::Itertools;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::jiff::Timestamp;
use kube::api::Patch;
use kube::{Api, Client};
use serde_json::{Value, json};

use super::Context;
use crate::api::condition::{Conditions, DEVICE_FAULT, Reason};
use crate::api::node_devices::{DeviceStatus, Health};
use crate::api::pod_group::PodGroup;
use crate::client::events::{Event, Subject};
use crate::client::{Error, request};
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::faults::Fault;
use crate::scheduler::cache::node::NodeEntry;
use crate::scheduler::cache::pod::{PodId, PodRef};
use crate::vendors;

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

/// The change that the Node's condition needs. With no `devices`, the node has left Oarlock.
pub fn condition_patch(
    current: Option<&Condition>,
    devices: Option<&[DeviceStatus]>,
    now: Timestamp,
) -> Option<Value> {
    let Some(devices) = devices else {
        return current.map(|_| json!({"type": DEVICE_FAULT, "$patch": "delete"}));
    };
    let unhealthy = devices.iter().filter(|own| own.health == Health::Unhealthy);
    let of_instances = devices
        .iter()
        .flat_map(|gpu| gpu.instance_faults().iter().map(move |fault| (gpu, fault)));
    let faults = unhealthy
        .clone()
        .map(DeviceStatus::describe_fault)
        .chain(
            of_instances
                .clone()
                .map(|(gpu, fault)| gpu.describe_instance_fault(fault)),
        )
        .join(". ");
    let cause = if faults.is_empty() {
        Reason::DevicesHealthy.because("no device has a fault")
    } else if unhealthy.into_iter().any(vendors::is_fatal)
        || of_instances.into_iter().any(|(_, fault)| fault.fatal)
    {
        Reason::FatalFault.because(&faults)
    } else {
        Reason::PassingFault.because(&faults)
    };
    let conditions = Conditions {
        previous: current.map_or(&[], std::slice::from_ref),
        generation: None,
        now,
    };
    let wanted = conditions.make(DEVICE_FAULT, !faults.is_empty(), cause);
    (current != Some(&wanted)).then(|| json!(wanted))
}

pub async fn write_condition(client: &Client, node: &str, patch: Value) -> Result<(), Error> {
    let patch = Patch::Strategic(json!({"status": {"conditions": [patch]}}));
    request::patch_status(&Api::<Node>::all(client.clone()), node, &patch).await
}

//! The pods bound to this node.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;
use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;

use super::ledger::Driver;
use super::state::Owner;
use super::{Agent, dra};
use crate::api::key::Key;

use crate::api::workload::{self, DeviceAssignment};
use crate::client::watch::{self, Change};
use crate::model::requests::{DeviceRequest, PodRequests};

pub type Pods = BTreeMap<Key, LocalPod>;

#[derive(Clone, Default, PartialEq)]
pub struct LocalPods {
    pub all: Pods,
    /// The watch has told of all that exist.
    pub synced: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LocalPod {
    pub uid: String,
    pub stage: Stage,
    pub requests: Vec<DeviceRequest>,
    pub assignment: DeviceAssignment,
    /// Why its requests cannot be served.
    pub mistake: Option<String>,
    pub domain: Option<Key>,
    pub runtime_class: Option<String>,
    pub claims: Vec<ClaimUser>,
    /// The DRA drivers that this pod is, when it is NVIDIA's kubelet plugin.
    pub nvidias_drivers: Vec<Driver>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClaimUser {
    /// The ResourceClaim's name.
    pub claim: String,
    /// Empty when no container takes the claim. It is prepared all the same.
    pub container: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// The kubelet has not reported on it yet.
    #[default]
    Bound,
    Admitted,
    Running,
    Finished,
}

impl LocalPod {
    fn of(pod: &Pod) -> Self {
        let (requests, status) = (PodRequests::of(pod), pod.status.as_ref());
        Self {
            uid: pod.metadata.uid.clone().unwrap_or_default(),
            stage: match status.and_then(|status| status.phase.as_deref()) {
                Some("Succeeded" | "Failed") => Stage::Finished,
                Some("Running") => Stage::Running,
                _ if status.is_some_and(|status| status.start_time.is_some()) => Stage::Admitted,
                _ => Stage::Bound,
            },
            assignment: requests.device_assignment(&pod.metadata),
            domain: requests
                .wants_channel()
                .then(|| workload::domain(&pod.metadata).key),
            runtime_class: pod
                .spec
                .as_ref()
                .and_then(|spec| spec.runtime_class_name.clone()),
            claims: claim_users(pod),
            nvidias_drivers: pod
                .spec
                .as_ref()
                .map(dra::rival::drivers_in)
                .unwrap_or_default(),
            mistake: requests.mistake(),
            requests: requests.devices,
        }
    }
}

fn claim_users(pod: &Pod) -> Vec<ClaimUser> {
    let (Some(spec), status) = (&pod.spec, pod.status.as_ref()) else {
        return Vec::new();
    };
    let user = |claim: &str, container: &str| ClaimUser {
        claim: claim.into(),
        container: container.into(),
    };
    let mut users = Vec::new();
    for entry in spec.resource_claims.iter().flatten() {
        let made = status
            .into_iter()
            .flat_map(|own| own.resource_claim_statuses.iter().flatten());
        let mut made = made
            .filter(|own| own.name == entry.name)
            .filter_map(|own| own.resource_claim_name.as_ref());
        let Some(claim) = entry.resource_claim_name.as_ref().or_else(|| made.next()) else {
            continue;
        };
        let before = users.len();
        for container in spec
            .init_containers
            .iter()
            .flatten()
            .chain(&spec.containers)
        {
            let mut taken = container
                .resources
                .iter()
                .flat_map(|own| own.claims.iter().flatten());
            users.extend(
                taken
                    .any(|own| own.name == entry.name)
                    .then(|| user(claim, &container.name)),
            );
        }
        users.extend((users.len() == before).then(|| user(claim, "")));
    }
    if let Some(extended) = status.and_then(|own| own.extended_resource_claim_status.as_ref()) {
        let containers = extended
            .request_mappings
            .iter()
            .map(|own| &own.container_name);
        users.extend(
            containers
                .unique()
                .map(|container| user(&extended.resource_claim_name, container)),
        );
    }
    users
}

pub async fn run(agent: Arc<Agent>, own: Owner<LocalPods>) {
    let here = format!("spec.nodeName={}", agent.options.node_name);
    let mut changes = std::pin::pin!(watch::changes::<Pod>(
        Api::all(agent.client.clone()),
        Some(&here)
    ));
    while let Some(change) = changes.next().await {
        let changed = own.edit(|pods| match change {
            Change::Apply(pod) => {
                let (key, pod) = (Key::of(&pod.metadata), LocalPod::of(&pod));
                pods.all.insert(key, pod.clone()).as_ref() != Some(&pod)
            }
            Change::Delete(key) => pods.all.remove(&key).is_some(),
            Change::Synced => !std::mem::replace(&mut pods.synced, true),
        });
        if changed {
            agent.bookkeeper.recheck();
        }
    }
}

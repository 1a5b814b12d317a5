//! A ResourceClaim's status: what it says, and what a scheduler changes in it.

use std::sync::Arc;

use k8s_openapi::api::resource::v1 as api;
use kube::ResourceExt;

use super::allocation::Allocation;
use super::claim::{ClaimSpec, MOST_CONSUMERS};
use super::extended;
use crate::api::workload;

/// With it, the controller manager deallocates a claim when its last pod has gone.
pub const FINALIZER: &str = "resource.kubernetes.io/delete-protection";

pub type Consumer = api::ResourceClaimConsumerReference;

#[derive(Debug, PartialEq)]
#[allow(
    clippy::struct_excessive_bools,
    reason = "the flags are independent of each other"
)]
pub struct Claim {
    pub uid: String,
    /// Its `resourceVersion`, which tells a write's reply from an older event of the watch.
    pub version: u64,
    /// Its controller's UID.
    pub owner: Option<String>,
    pub is_extended: bool,
    pub is_deleting: bool,
    pub has_finalizer: bool,
    pub spec: Arc<ClaimSpec>,
    pub allocation: Option<Arc<Allocation>>,
    pub consumers: Vec<Consumer>,
    pub readiness: Readiness,
}

/// What the binding conditions of a claim's devices say. Each names a device and a condition.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Readiness {
    Ready,
    Waiting(String),
    Failed(String),
}

impl Claim {
    pub fn of(claim: api::ResourceClaim) -> Self {
        let (has_finalizer, meta) = (has_finalizer(&claim), &claim.metadata);
        let status = claim.status.unwrap_or_default();
        Self {
            uid: meta.uid.clone().unwrap_or_default(),
            version: meta
                .resource_version
                .as_ref()
                .and_then(|own| own.parse().ok())
                .unwrap_or(0),
            owner: workload::controller_uid(meta).map(String::from),
            is_extended: workload::annotation(meta, extended::ANNOTATION) == Some("true"),
            is_deleting: meta.deletion_timestamp.is_some(),
            has_finalizer,
            spec: ClaimSpec::of(claim.spec).into(),
            readiness: readiness(&status),
            allocation: status.allocation.map(|own| Allocation::of(own).into()),
            consumers: status.reserved_for.unwrap_or_default(),
        }
    }

    pub fn is_reserved_for(&self, uid: &str) -> bool {
        self.consumers.iter().any(|own| own.uid == uid)
    }

    /// Whether the two differ in nothing that bears on a plan.
    pub fn is_like(&self, other: &Self) -> bool {
        (&self.uid, &self.owner, self.is_deleting) == (&other.uid, &other.owner, other.is_deleting)
            && (&self.allocation, &self.consumers) == (&other.allocation, &other.consumers)
            && self.readiness == other.readiness
    }
}

fn has_finalizer(claim: &api::ResourceClaim) -> bool {
    claim.finalizers().iter().any(|name| name == FINALIZER)
}

pub fn pod_consumer(name: &str, uid: &str) -> Consumer {
    Consumer {
        api_group: None,
        resource: "pods".into(),
        name: name.into(),
        uid: uid.into(),
    }
}

pub fn is_pod(consumer: &Consumer) -> bool {
    consumer.resource == "pods" && consumer.api_group.as_ref().is_none_or(String::is_empty)
}

fn readiness(status: &api::ResourceClaimStatus) -> Readiness {
    let devices = status.allocation.iter().flat_map(|own| &own.devices);
    let each = devices
        .flat_map(|own| own.results.iter().flatten())
        .map(|result| {
            let reports = status.devices.iter().flatten().filter(|own| {
                (&own.driver, &own.pool, &own.device)
                    == (&result.driver, &result.pool, &result.device)
                    && (own.share_id.is_none() || own.share_id == result.share_id)
            });
            let is_true = |kind: &&String| {
                let mut conditions = reports
                    .clone()
                    .flat_map(|own| own.conditions.iter().flatten());
                conditions.any(|own| own.type_ == **kind && own.status == "True")
            };
            let device = &result.device;
            if let Some(kind) = result
                .binding_failure_conditions
                .iter()
                .flatten()
                .find(is_true)
            {
                return Readiness::Failed(format!("the device {device} has the condition {kind}"));
            }
            match result
                .binding_conditions
                .iter()
                .flatten()
                .find(|kind| !is_true(kind))
            {
                Some(kind) => {
                    Readiness::Waiting(format!("the device {device} lacks the condition {kind}"))
                }
                None => Readiness::Ready,
            }
        });
    each.max().unwrap_or(Readiness::Ready)
}

/// One write to a claim's status.
#[derive(Debug, PartialEq)]
pub enum StatusChange {
    Allocate(Box<api::AllocationResult>, Vec<Consumer>),
    SetConsumers(Vec<Consumer>),
    Deallocate,
}

/// What gives the claim, as it is now, this allocation and these pods. The error says why nothing does.
pub fn to_reserve(
    claim: &api::ResourceClaim,
    wanted: &api::AllocationResult,
    pods: &[Consumer],
) -> Result<Option<StatusChange>, &'static str> {
    let status = claim.status.clone().unwrap_or_default();
    let mut consumers = status.reserved_for.unwrap_or_default();
    let before = consumers.len();
    for pod in pods {
        if consumers.iter().all(|own| own.uid != pod.uid) {
            consumers.push(pod.clone());
        }
    }
    if claim.metadata.deletion_timestamp.is_some() {
        return Err("it is being deleted");
    }
    if consumers.len() > MOST_CONSUMERS {
        return Err("it has too many pods");
    }
    match status.allocation.map(Allocation::of) {
        None if has_finalizer(claim) => Ok(Some(StatusChange::Allocate(
            wanted.clone().into(),
            consumers,
        ))),
        None => Err("it has been deallocated meanwhile"),
        Some(found) if !found.has_the_devices_of(&Allocation::of(wanted.clone())) => {
            Err("it has been given other devices meanwhile")
        }
        Some(_) => Ok((consumers.len() > before).then_some(StatusChange::SetConsumers(consumers))),
    }
}

/// What takes these pods off the claim. The controller manager deallocates no claim whose list someone else has emptied.
pub fn to_release(claim: &api::ResourceClaim, pods: &[Consumer]) -> Option<StatusChange> {
    let mut consumers = claim.status.as_ref()?.reserved_for.clone()?;
    let before = consumers.len();
    consumers.retain(|own| pods.iter().all(|pod| pod.uid != own.uid));
    if consumers.len() == before {
        None
    } else if consumers.is_empty() && has_finalizer(claim) {
        Some(StatusChange::Deallocate)
    } else {
        Some(StatusChange::SetConsumers(consumers))
    }
}

//! The writes that give a gang's claims their devices before its Bindings, and those that take them back.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::PodExtendedResourceClaimStatus;
use k8s_openapi::api::resource::v1::DeviceAllocationConfiguration;

use super::{ClaimKind, ClaimPlan, PodClaim};
use crate::api::key::Key;
use crate::model::dra::allocation::Allocation;
use crate::model::dra::claim::ClaimSpec;
use crate::model::dra::extended;
use crate::model::dra::status::{Consumer, Readiness, pod_consumer};
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::order::GangId;

/// Allocates a claim, unless that is done, and reserves it for pods.
#[derive(Debug)]
pub struct ClaimWrite {
    pub claim: Key,
    pub origin: ClaimOrigin,
    pub spec: Arc<ClaimSpec>,
    pub allocation: Arc<Allocation>,
    pub config: Vec<DeviceAllocationConfiguration>,
    pub is_allocated: bool,
    pub pods: Vec<Consumer>,
}

#[derive(Debug)]
pub enum ClaimOrigin {
    Existing {
        uid: String,
    },
    /// It is created if need be, and its one pod is given this status.
    Extended(PodExtendedResourceClaimStatus),
}

/// Takes pods that have no node off a claim.
#[derive(Debug)]
pub struct ClaimRelease {
    pub claim: Key,
    pub uid: String,
    pub pods: Vec<Consumer>,
    /// It is deleted too, since what it must ask for depends on the node.
    pub is_extended: bool,
}

fn consumer(pod: &PodEntry) -> Consumer {
    pod_consumer(&pod.key.name, &pod.uid)
}

impl Cache {
    /// What the API says of a plan for this pod. `None` while it does not have that plan.
    pub fn readiness(&self, pod: &PodEntry, plan: &ClaimPlan) -> Option<&Readiness> {
        let claim = self.dra.claims.get(plan.claim.as_ref()?)?;
        let is_written = claim
            .allocation
            .as_ref()?
            .has_the_devices_of(&plan.allocation);
        (is_written && claim.is_reserved_for(&pod.uid)).then_some(&claim.readiness)
    }

    /// One for each claim that these assumed pods need written.
    pub fn claim_writes<'a>(&'a self, pods: impl Iterator<Item = &'a PodEntry>) -> Vec<ClaimWrite> {
        let mut writes: BTreeMap<&Key, ClaimWrite> = BTreeMap::new();
        for pod in pods {
            for plan in pod.claim_plans() {
                // The cache does not know whether an earlier leader got as far as the pod's status.
                let is_due =
                    plan.kind == ClaimKind::Extended || self.readiness(pod, plan).is_none();
                if let Some(key) = plan.claim.as_ref().filter(|_| is_due) {
                    let write = writes
                        .entry(key)
                        .or_insert_with(|| self.claim_write(pod, key, plan));
                    write.pods.push(consumer(pod));
                }
            }
        }
        writes.into_values().collect()
    }

    fn claim_write(&self, pod: &PodEntry, key: &Key, plan: &ClaimPlan) -> ClaimWrite {
        let origin = match plan.kind {
            ClaimKind::Extended => ClaimOrigin::Extended(extended::pod_status(
                &pod.requests.devices,
                &key.name,
                &plan.spec,
            )),
            ClaimKind::Own | ClaimKind::Shared => ClaimOrigin::Existing {
                uid: self
                    .dra
                    .claims
                    .get(key)
                    .map(|own| own.uid.clone())
                    .unwrap_or_default(),
            },
        };
        ClaimWrite {
            claim: key.clone(),
            origin,
            spec: Arc::clone(&plan.spec),
            allocation: Arc::clone(&plan.allocation),
            config: plan.allocation.config(&plan.spec, &self.dra.classes),
            is_allocated: self.allocation_of(key).is_some(),
            pods: Vec::new(),
        }
    }

    /// What the gang's waiting pods have of claims, from a start that did not get as far as their Bindings.
    pub fn claims_left_over(&self, gang: &GangId) -> Vec<ClaimRelease> {
        let mut releases: BTreeMap<&Key, ClaimRelease> = BTreeMap::new();
        let members = self
            .members(gang)
            .take_while(|_| !self.dra.claims.is_empty());
        for pod in members
            .map(|pod| &self[pod])
            .filter(|pod| pod.placed.is_none() && !pod.finished())
        {
            let keys = pod.device_claims.iter().filter_map(PodClaim::claim);
            let listed = keys.filter_map(|key| Some((key, self.dra.claims.get(key)?, false)));
            let made = self
                .extended_claim(pod)
                .map(|(key, claim)| (key, claim, true));
            for (key, claim, is_extended) in listed.chain(made) {
                if claim.is_reserved_for(&pod.uid) || (is_extended && !claim.is_deleting) {
                    let release = releases.entry(key).or_insert_with(|| ClaimRelease {
                        claim: key.clone(),
                        uid: claim.uid.clone(),
                        pods: Vec::new(),
                        is_extended,
                    });
                    release.pods.push(consumer(pod));
                }
            }
        }
        releases.into_values().collect()
    }
}

//! What a pod's resource claims ask of its node.

use std::sync::Arc;

use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;

use crate::api::key::Key;
use crate::model::dra::allocation::Allocation;
use crate::model::dra::claim::ClaimSpec;
use crate::model::dra::extended;
use crate::model::dra::status::Claim;
use crate::model::node::Node;
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::cache::{Cache, Subject};

/// An entry of a pod's `spec.resourceClaims`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum PodClaim {
    Named(Key),
    Made {
        template: Key,
        claim: Key,
    },
    /// The controller manager has yet to make it from this template.
    Awaited(Key),
    /// The pod is only being counted, so no claim will be made from this template.
    Imagined(Key),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ClaimKind {
    Own,
    /// Other pods may name it too.
    Shared,
    Extended,
}

#[derive(Clone, Debug)]
pub struct DeviceNeed {
    /// Absent for a claim that would come with a pod that does not exist yet.
    pub claim: Option<Key>,
    pub kind: ClaimKind,
    pub spec: Arc<ClaimSpec>,
    /// Set when the devices are settled already.
    pub allocation: Option<Arc<Allocation>>,
}

/// A need, with the devices that meet it.
#[derive(Clone, Debug, PartialEq)]
pub struct ClaimPlan {
    pub claim: Option<Key>,
    pub kind: ClaimKind,
    pub spec: Arc<ClaimSpec>,
    pub allocation: Arc<Allocation>,
}

impl PodClaim {
    pub fn all_of(pod: &Pod, namespace: &str) -> Box<[Self]> {
        let key = |name: &String| Key::new(namespace, name);
        let statuses = pod
            .status
            .as_ref()
            .and_then(|status| status.resource_claim_statuses.as_ref());
        let entries = pod
            .spec
            .iter()
            .flat_map(|spec| spec.resource_claims.iter().flatten());
        let mut claims = Vec::new();
        for entry in entries {
            let status = statuses
                .into_iter()
                .flatten()
                .find(|own| own.name == entry.name);
            let claim = match (
                &entry.resource_claim_name,
                entry.resource_claim_template_name.as_ref().map(key),
                status,
            ) {
                (Some(name), ..) => {
                    Some(Self::Named(key(name))).filter(|own| !claims.contains(own))
                }
                (None, template, None) => template.map(Self::Awaited),
                // A status with no name says that the pod needs no claim.
                (None, template, Some(status)) => (template
                    .zip(status.resource_claim_name.as_ref().map(key)))
                .map(|(template, claim)| Self::Made { template, claim }),
            };
            claims.extend(claim);
        }
        claims.into()
    }

    pub fn claim(&self) -> Option<&Key> {
        match self {
            Self::Named(claim) | Self::Made { claim, .. } => Some(claim),
            Self::Awaited(_) | Self::Imagined(_) => None,
        }
    }

    pub fn template(&self) -> Option<&Key> {
        match self {
            Self::Named(_) => None,
            Self::Made { template, .. } | Self::Awaited(template) | Self::Imagined(template) => {
                Some(template)
            }
        }
    }
}

impl DeviceNeed {
    pub fn met_by(&self, allocation: Arc<Allocation>) -> ClaimPlan {
        ClaimPlan {
            claim: self.claim.clone(),
            kind: self.kind,
            spec: Arc::clone(&self.spec),
            allocation,
        }
    }
}

/// A plan for such a pod is one for the pod that will come in its place, with new claims.
fn is_remade(pod: &PodEntry) -> bool {
    pod.bound().is_some() || pod.expected.is_some()
}

impl Cache {
    /// Whether some node could serve the pod through DRA.
    pub fn claims_devices(&self, pod: &PodEntry) -> bool {
        !pod.device_claims.is_empty()
            || (!self.dra.backed.is_empty()
                && pod
                    .requests
                    .devices
                    .iter()
                    .any(|own| self.is_backed(&own.resource)))
    }

    pub(super) fn spec_of(&self, claim: &PodClaim) -> Option<&Arc<ClaimSpec>> {
        let made = claim.claim().and_then(|key| self.dra.claims.get(key));
        made.map(|made| &made.spec)
            .or_else(|| self.dra.templates.get(claim.template()?))
    }

    /// The claim that an earlier try has made for the pod's extended resources.
    pub(super) fn extended_claim(&self, pod: &PodEntry) -> Option<(&Key, &Claim)> {
        let key = self
            .dra
            .extended
            .get(&pod.uid)
            .filter(|key| key.namespace == pod.key.namespace)?;
        Some((key, self.dra.claims.get(key)?))
    }

    /// `None` when one of its claims is not known. A copy of the pod would get claims of its own.
    pub fn device_needs(&self, pod: &PodEntry, is_copy: bool) -> Option<Vec<DeviceNeed>> {
        let (mut needs, is_new) = (Vec::new(), is_copy || is_remade(pod));
        for own in &pod.device_claims {
            let (claim, kind) = match own {
                PodClaim::Named(key) if !(is_remade(pod) && self.is_sole_consumer(pod, key)) => {
                    (Some(key), ClaimKind::Shared)
                }
                _ => (own.claim().filter(|_| !is_new), ClaimKind::Own),
            };
            let allocation = claim.and_then(|key| {
                self.allocation_of(key)
                    .or_else(|| self.assumed_by_another(pod, key))
            });
            needs.push(DeviceNeed {
                claim: claim.cloned(),
                kind,
                spec: Arc::clone(
                    self.spec_of(own)
                        .filter(|spec| spec.unsupported.is_none())?,
                ),
                allocation: allocation.cloned(),
            });
        }
        if let Some((key, claim)) = self.extended_claim(pod).filter(|_| !is_new)
            && claim.allocation.is_some()
        {
            needs.push(DeviceNeed {
                claim: Some(key.clone()),
                kind: ClaimKind::Extended,
                spec: Arc::clone(&claim.spec),
                allocation: claim.allocation.clone(),
            });
        }
        Some(needs)
    }

    fn is_sole_consumer(&self, pod: &PodEntry, key: &Key) -> bool {
        let claim = self.dra.claims.get(key);
        claim.is_some_and(|claim| matches!(&claim.consumers[..], [only] if only.uid == pod.uid))
    }

    /// Room that is only reserved may be on devices that are still in use, so it settles nothing.
    fn assumed_by_another(&self, pod: &PodEntry, claim: &Key) -> Option<&Arc<Allocation>> {
        let others = self.users(claim).map(|id| &self[id]);
        let placed = others.filter(|other| other.placed.is_some() && other.key != pod.key);
        let mut plans = placed.flat_map(PodEntry::claim_plans);
        Some(
            &plans
                .find(|plan| plan.claim.as_ref() == Some(claim))?
                .allocation,
        )
    }

    /// What the pod needs for the extended resources that this node has only through DRA.
    pub fn extended_need(pod: &PodEntry, node: &Node) -> Option<DeviceNeed> {
        let spec = extended::spec(&pod.requests.devices, &node.backed)?;
        Some(DeviceNeed {
            claim: (!is_remade(pod)).then(|| extended_key(pod)),
            kind: ClaimKind::Extended,
            spec: spec.into(),
            allocation: None,
        })
    }

    /// The changes that could help a pod for its claims, beside room on a node.
    pub fn device_subjects(&self, pod: &PodEntry) -> Vec<Subject> {
        let mut subjects = Vec::new();
        for own in &pod.device_claims {
            subjects.extend(own.claim().cloned().map(Subject::ResourceClaim));
            subjects.extend(own.template().cloned().map(Subject::ClaimTemplate));
            for request in self
                .spec_of(own)
                .iter()
                .flat_map(|spec| spec.alternatives())
            {
                subjects.push(Subject::DeviceClass(request.class.clone()));
                subjects.extend(
                    self.selection(request)
                        .map(|own| Subject::Selection(own.id())),
                );
            }
        }
        let served = pod
            .requests
            .devices
            .iter()
            .filter_map(|own| self.dra.served.get(&own.resource));
        let classes = served
            .map(|own| Subject::DeviceClass(own.class.clone()))
            .collect_vec();
        let made = self.extended_claim(pod).map(|(key, _)| key.clone());
        let claim = made.or_else(|| (!classes.is_empty()).then(|| extended_key(pod)));
        subjects.extend(classes.into_iter().chain(claim.map(Subject::ResourceClaim)));
        subjects
    }
}

fn extended_key(pod: &PodEntry) -> Key {
    Key::new(
        &pod.key.namespace,
        &extended::claim_name(&pod.key.name, &pod.uid),
    )
}

//! The little that the index keeps of a pod.

use std::collections::VecDeque;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;

use super::gang::GangId;
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::names::annotation;
use crate::api::workload::{self, Attempt, DeviceAssignment, Link, Membership};
use crate::model::constraints::{Constraints, Labels};
use crate::model::inter_pod_affinity::Term;
use crate::model::requests::PodRequests;

#[derive(Clone, Debug, PartialEq)]
#[allow(
    clippy::struct_excessive_bools,
    reason = "independent facts about a pod"
)]
pub struct PodEntry {
    pub uid: String,
    pub owner: Option<String>,
    pub created: Timestamp,
    pub priority: i32,
    pub phase: PodPhase,
    pub terminating: bool,
    pub requests: Arc<PodRequests>,
    pub placed: Option<Placed>,
    /// The node that another scheduler is clearing for this pod.
    pub nominated: Option<String>,
    /// The seat that Oarlock keeps for it.
    pub reserved: Option<Placed>,
    pub labels: Arc<Labels>,
    pub repelling: Vec<Term>,
    pub claims: Vec<VolumeClaim>,
    pub rank: Option<u32>,
    pub never_preempts: bool,
    /// A DaemonSet's pod or a static one, which would only come back if it left.
    pub permanent: bool,
    /// A keeper that is out of date.
    pub upgrade_pending: bool,
    /// Set when it asks for a channel.
    pub domain: Option<Link>,
    /// Set when Oarlock is its scheduler.
    pub membership: Option<Membership>,
    /// Set while it is Oarlock's to bind.
    pub unbound: Option<Box<Unbound>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct VolumeClaim {
    pub key: Key,
    /// Made for this pod alone, from a template in its spec.
    pub ephemeral: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodPhase {
    Pending,
    Running,
    Succeeded,
    Failed,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placed {
    pub node: String,
    pub gpus: DeviceAssignment,
    pub attempt: Option<Attempt>,
    /// The Binding is on its way, and may still fail.
    pub assumed: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Unbound {
    pub gates: Vec<String>,
    pub constraints: Result<Arc<Constraints>, Cause>,
    pub report: Report,
}

/// The pod's `PodScheduled` condition. Writing it is no reason to plan again, so any two compare equal.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub resource_version: Option<String>,
    pub reason: Option<String>,
    pub message: Option<String>,
}

impl PartialEq for Report {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl PodEntry {
    pub fn of(pod: &Pod, scheduler_names: &[String]) -> Option<Self> {
        let (meta, spec, status) = (&pod.metadata, pod.spec.as_ref()?, pod.status.as_ref());
        let ours = spec
            .scheduler_name
            .as_ref()
            .is_some_and(|name| scheduler_names.contains(name));
        let (requests, key, labels) = (
            PodRequests::of(pod),
            Key::of(meta),
            meta.labels.clone().unwrap_or_default(),
        );
        let mut claims: Vec<_> = spec
            .volumes
            .iter()
            .flatten()
            .filter_map(|volume| {
                let own = volume
                    .ephemeral
                    .as_ref()
                    .map(|_| format!("{}-{}", key.name, volume.name));
                let name = own.as_ref().or(volume
                    .persistent_volume_claim
                    .as_ref()
                    .map(|claim| &claim.claim_name))?;
                Some(VolumeClaim {
                    key: Key::new(&key.namespace, name),
                    ephemeral: own.is_some(),
                })
            })
            .collect();
        claims.sort_by(|a, b| a.key.cmp(&b.key));
        claims.dedup();
        let mut owners = meta.owner_references.iter().flatten();
        let placed = spec
            .node_name
            .clone()
            .filter(|node| !node.is_empty())
            .map(|node| Placed {
                node,
                gpus: requests.device_assignment(meta),
                attempt: workload::annotation(meta, annotation::ATTEMPT)
                    .and_then(|text| text.parse().ok()),
                assumed: false,
            });
        let unbound = (ours && placed.is_none()).then(|| {
            let name = &key.name;
            let constraints = match requests.mistake() {
                Some(mistake) => {
                    Err(Reason::InvalidRequest.because(format!("in pod {name}, {mistake}")))
                }
                None => Constraints::of(spec, &key.namespace, &labels)
                    .map(Arc::new)
                    .map_err(|what| {
                        Reason::Unsupported.because(format!(
                            "pod {name} has {what}, which Oarlock's scheduler cannot honour yet"
                        ))
                    }),
            };
            let mut conditions = status
                .iter()
                .flat_map(|status| status.conditions.iter().flatten());
            let scheduled = conditions.find(|condition| condition.type_ == "PodScheduled");
            Box::new(Unbound {
                gates: spec
                    .scheduling_gates
                    .iter()
                    .flatten()
                    .map(|gate| gate.name.clone())
                    .collect(),
                constraints,
                report: Report {
                    resource_version: meta.resource_version.clone(),
                    reason: scheduled.and_then(|condition| condition.reason.clone()),
                    message: scheduled.and_then(|condition| condition.message.clone()),
                },
            })
        });
        Some(Self {
            uid: meta.uid.clone()?,
            owner: workload::controller_uid(meta)
                .filter(|_| ours)
                .map(String::from),
            created: meta
                .creation_timestamp
                .as_ref()
                .map(|time| time.0)
                .unwrap_or_default(),
            priority: spec.priority.unwrap_or(0),
            phase: match status.and_then(|status| status.phase.as_deref()) {
                Some("Running") => PodPhase::Running,
                Some("Succeeded") => PodPhase::Succeeded,
                Some("Failed") => PodPhase::Failed,
                _ => PodPhase::Pending,
            },
            terminating: meta.deletion_timestamp.is_some(),
            nominated: status
                .and_then(|status| status.nominated_node_name.clone())
                .filter(|node| !ours && placed.is_none() && !node.is_empty()),
            reserved: None,
            labels: labels.into(),
            repelling: Term::repelling(spec, &key.namespace),
            claims,
            rank: workload::rank(meta),
            upgrade_pending: workload::annotation(meta, annotation::UPGRADE).is_some(),
            never_preempts: spec.preemption_policy.as_deref() == Some("Never"),
            permanent: owners.any(|owner| ["DaemonSet", "Node"].contains(&owner.kind.as_str())),
            domain: requests.wants_channel().then(|| workload::domain(meta)),
            membership: ours.then(|| workload::membership(meta)),
            requests: requests.into(),
            placed,
            unbound,
        })
    }

    pub fn finished(&self) -> bool {
        matches!(self.phase, PodPhase::Succeeded | PodPhase::Failed)
    }

    /// The node whose room it takes. A terminating pod still does; a finished one does not.
    pub fn occupies(&self) -> Option<&str> {
        self.placed
            .as_ref()
            .or(self.reserved.as_ref())
            .map(|placed| &placed.node)
            .or(self.nominated.as_ref())
            .filter(|_| !self.finished())
            .map(String::as_str)
    }

    /// Its place, once the API server has accepted it.
    pub fn bound(&self) -> Option<&Placed> {
        self.placed.as_ref().filter(|placed| !placed.assumed)
    }

    pub fn attempt(&self) -> Option<&Attempt> {
        self.placed.as_ref()?.attempt.as_ref()
    }

    pub fn gang(&self, key: &Key) -> Option<GangId> {
        Some(match self.membership.as_ref()? {
            Membership::Named(group) | Membership::Derived(group, _) => {
                GangId::Group(group.clone())
            }
            Membership::Alone | Membership::Invalid(_) => GangId::Pod(key.clone()),
        })
    }
}

/// The parts of recent pods. A gang's members come together and mostly have equal ones, which they then share.
#[derive(Default)]
pub struct Recent {
    demands: VecDeque<Arc<PodRequests>>,
    labels: VecDeque<Arc<Labels>>,
    constraints: VecDeque<Arc<Constraints>>,
}

impl Recent {
    pub fn share(&mut self, mut pod: PodEntry) -> PodEntry {
        share(&mut self.demands, &mut pod.requests);
        share(&mut self.labels, &mut pod.labels);
        if let Some(Ok(constraints)) = pod.unbound.as_mut().map(|unbound| &mut unbound.constraints)
        {
            share(&mut self.constraints, constraints);
        }
        pod
    }
}

fn share<T: PartialEq>(recent: &mut VecDeque<Arc<T>>, part: &mut Arc<T>) {
    if let Some(equal) = recent.iter().find(|known| *known == part) {
        *part = Arc::clone(equal);
    } else {
        recent.push_front(Arc::clone(part));
        recent.truncate(8);
    }
}

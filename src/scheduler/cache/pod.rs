//! The little that the cache keeps of a pod.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, PodCondition, PodSpec};
use k8s_openapi::jiff::Timestamp;

use super::PriorityClass;
use super::dra::{ClaimPlan, PodClaim};
use super::expected::Expected;
use super::index::NodeId;
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::names::{annotation, autoscaler, resource, volcano};
use crate::api::recovery::OnDeviceFault;
use crate::api::workload::{
    self, Admitted, Attempt, DeviceAssignment, Link, Membership, QueueWish, Template,
};
use crate::client::events::Subject;
use crate::model::Labels;
use crate::model::constraints::Constraints;
use crate::model::inter_pod_affinity::Term;
use crate::model::node::PodInfo;
use crate::model::quota::Usage;
use crate::model::requests::PodRequests;
use crate::scheduler::order::{GangId, QueueOrder};

/// A pod's slot in the cache. It goes to another pod once this one is deleted, so nothing keeps one for long.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PodId(pub(super) usize);

#[derive(Clone, Debug, PartialEq)]
pub struct PodEntry {
    pub key: Key,
    pub uid: String,
    /// Its controller's UID, when Oarlock is its scheduler or the controller is said to be a DaemonSet.
    pub owner: Option<String>,
    pub created: Timestamp,
    /// When it was bound, once its watch has shown that.
    pub bound_at: Option<Timestamp>,
    pub priority: i32,
    pub phase: PodPhase,
    pub ready: bool,
    /// For a pod that is being deleted, the end of its grace period.
    pub deletion: Option<Timestamp>,
    pub requests: Arc<PodRequests>,
    pub placed: Option<Placed>,
    /// The node that another scheduler is clearing for this pod.
    pub nominated: Option<String>,
    pub reserved: Option<Box<Reserved>>,
    pub labels: Arc<Labels>,
    pub required_anti_affinity: Arc<[Arc<Term>]>,
    pub claims: Vec<VolumeClaim>,
    pub device_claims: Box<[PodClaim]>,
    /// Its place among the gang's members is its tier, and then its rank.
    pub tier: u32,
    pub rank: Option<u32>,
    pub role: Option<Arc<str>>,
    pub never_preempts: bool,
    /// What its own spec says of those two, which its group may overrule.
    pub own_class: PriorityClass,
    pub origin: Origin,
    /// A keeper that is out of date.
    pub upgrade_pending: bool,
    /// Set when it asks for a channel.
    pub domain: Option<Link>,
    /// Set when Oarlock is its scheduler.
    pub membership: Option<Arc<Membership>>,
    pub queue_wish: Option<Arc<QueueWish>>,
    pub on_device_fault: Option<OnDeviceFault>,
    /// Where a pod that Oarlock has bound could go instead.
    pub movable: Option<Arc<Constraints>>,
    /// Set while it is Oarlock's to bind.
    pub unbound: Option<Box<Unbound>>,
    /// Set when it only stands for a pod that does not exist yet.
    pub expected: Option<Arc<Expected>>,
}

/// What the pod says that it is. Its author can write any owner, so see `Cache::is_permanent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Workload,
    DaemonSet,
    /// The mirror of a static pod. A kubelet runs no other pod that claims this.
    Static,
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

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placed {
    pub node: String,
    pub gpus: DeviceAssignment,
    /// Empty once the watch has shown the Binding. By then the claims themselves hold the devices.
    pub claims: Box<[ClaimPlan]>,
    pub attempt: Option<Attempt>,
    /// The UID of the next member that its attempt needs.
    pub next_member: Option<String>,
    /// Set when it was bound in a cluster with Queues.
    pub admitted: Option<Arc<Admitted>>,
    /// The Binding has not been answered, and may still fail.
    pub assumed: bool,
}

/// Room that Oarlock keeps for a pod that has no node yet.
#[derive(Clone, Debug, PartialEq)]
pub struct Reserved {
    pub node: String,
    pub gpus: DeviceAssignment,
    pub claims: Box<[ClaimPlan]>,
    /// For a gang that reserves because it has waited, its place. Gangs ahead of it may use the room.
    pub order: Option<Arc<QueueOrder>>,
    /// Another gang that is short of members may not have it.
    pub is_for_recovery: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Unbound {
    pub gates: Vec<String>,
    pub constraints: Result<Arc<Constraints>, Cause>,
    pub details: Arc<Details>,
    /// The domain that it would have if its Binding named none.
    pub plain_domain: Option<Box<Link>>,
    pub report: Report,
}

/// What is needed only to tell a waiting pod's owner what is wrong.
#[derive(Debug, PartialEq)]
pub struct Details {
    pub controller: Option<Subject>,
    pub usage: Usage,
}

/// The pod's `PodScheduled` condition. Writing it is no reason to plan again, so any two compare equal.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub resource_version: Option<String>,
    pub reason: Option<String>,
    pub message: Option<String>,
    /// The ProvisioningRequest that its annotation names.
    pub provisioned_by: Option<String>,
}

impl PartialEq for Report {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// One pod, and never a later one of the same name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodRef {
    pub key: Key,
    pub uid: String,
}

/// A pod on a node, as affinity and spread see it.
#[derive(Debug, PartialEq)]
pub struct Presence {
    pub namespace: String,
    pub labels: Arc<Labels>,
    pub required_anti_affinity: Arc<[Arc<Term>]>,
    pub node: NodeId,
    pub terminating: bool,
    /// Room is only kept for it. It may never come, so nothing can rely on it.
    pub nominated: bool,
}

fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status
        .as_ref()?
        .conditions
        .as_ref()?
        .iter()
        .find(|condition| condition.type_ == kind)
}

fn volume_claims(key: &Key, spec: &PodSpec) -> Vec<VolumeClaim> {
    let mut claims = Vec::new();
    for volume in spec.volumes.iter().flatten() {
        if volume.ephemeral.is_some() {
            claims.push(VolumeClaim {
                key: Key::new(&key.namespace, &format!("{}-{}", key.name, volume.name)),
                ephemeral: true,
            });
        } else if let Some(claim) = &volume.persistent_volume_claim {
            claims.push(VolumeClaim {
                key: Key::new(&key.namespace, &claim.claim_name),
                ephemeral: false,
            });
        }
    }
    claims.sort_by(|a, b| a.key.cmp(&b.key));
    claims.dedup();
    claims.shrink_to_fit();
    claims
}

fn membership(pod: &Pod, scheduler_names: &[String]) -> Membership {
    let group = pod
        .spec
        .as_ref()
        .and_then(|spec| spec.scheduling_group.as_ref());
    let name = group.and_then(|group| group.pod_group_name.as_deref());
    workload::membership(&pod.metadata, name, serves_volcano(scheduler_names))
}

pub fn serves_volcano(scheduler_names: &[String]) -> bool {
    scheduler_names
        .iter()
        .any(|name| name == volcano::SCHEDULER)
}

/// A pod that Oarlock is yet to bind joins the domain of its whole gang. Its Binding records that.
fn domain(pod: &Pod, to_bind: Option<&Membership>) -> Link {
    let link = workload::domain(&pod.metadata);
    match to_bind {
        Some(Membership::Derived(gang, _)) if link.derived => Link {
            key: gang.clone(),
            derived: true,
        },
        _ => link,
    }
}

impl Unbound {
    fn of(pod: &Pod, spec: &PodSpec, key: &Key, labels: &Labels, requests: &PodRequests) -> Self {
        let name = &key.name;
        let constraints = match requests.mistake() {
            Some(mistake) => {
                Err(Reason::InvalidRequest.because(format!("in pod {name}, {mistake}")))
            }
            None => Constraints::of(spec, &key.namespace, labels)
                .map(Arc::new)
                .map_err(|what| {
                    Reason::Unsupported.because(format!(
                        "pod {name} has {what}, which Oarlock's scheduler cannot honour yet"
                    ))
                }),
        };
        let scheduled = condition(pod, "PodScheduled");
        Self {
            gates: spec
                .scheduling_gates
                .iter()
                .flatten()
                .map(|gate| gate.name.clone())
                .collect(),
            constraints,
            plain_domain: requests
                .wants_channel()
                .then(|| Box::new(workload::domain(&pod.metadata))),
            details: Arc::new(Details {
                controller: Subject::controller_of(&pod.metadata),
                usage: Usage::of(pod),
            }),
            report: Report {
                provisioned_by: workload::annotation(&pod.metadata, autoscaler::CONSUME)
                    .map(String::from),
                resource_version: pod.metadata.resource_version.clone(),
                reason: scheduled.and_then(|condition| condition.reason.clone()),
                message: scheduled.and_then(|condition| condition.message.clone()),
            },
        }
    }
}

impl PodEntry {
    pub fn admitted(&self) -> Option<&Admitted> {
        self.placed.as_ref()?.admitted.as_deref()
    }

    pub fn has_waited(&self) -> bool {
        self.admitted().is_some_and(|own| own.waited)
    }

    pub fn of(pod: &Pod, scheduler_names: &[String]) -> Option<Self> {
        let (meta, spec, status) = (&pod.metadata, pod.spec.as_ref()?, pod.status.as_ref());
        let ours = spec
            .scheduler_name
            .as_ref()
            .is_some_and(|name| scheduler_names.contains(name));
        let (key, requests) = (Key::of(meta), PodRequests::of(pod));
        let labels = meta.labels.clone().unwrap_or_default();
        let placed = spec
            .node_name
            .clone()
            .filter(|node| !node.is_empty())
            .map(|node| Placed {
                node,
                gpus: requests.device_assignment(meta),
                claims: Box::default(),
                attempt: workload::annotation(meta, annotation::ATTEMPT)
                    .and_then(|text| text.parse().ok()),
                next_member: workload::annotation(meta, annotation::NEXT_MEMBER).map(String::from),
                admitted: Admitted::of(meta).filter(|_| ours).map(Arc::new),
                assumed: false,
            });
        let origin = if workload::annotation(meta, "kubernetes.io/config.mirror").is_some() {
            Origin::Static
        } else if meta
            .owner_references
            .iter()
            .flatten()
            .any(|owner| owner.kind == "DaemonSet")
        {
            Origin::DaemonSet
        } else {
            Origin::Workload
        };
        let nominated = status.and_then(|status| status.nominated_node_name.clone());
        let is_ours_to_bind = ours && placed.is_none();
        let own_class = PriorityClass {
            value: spec.priority.unwrap_or(0),
            never_preempts: spec.preemption_policy.as_deref() == Some("Never"),
        };
        let membership = ours.then(|| membership(pod, scheduler_names));
        let created = meta
            .creation_timestamp
            .as_ref()
            .map(|time| time.0)
            .unwrap_or_default();
        let scheduled = condition(pod, "PodScheduled").filter(|own| own.status == "True");
        let bound_at = scheduled.and_then(|own| own.last_transition_time.as_ref());
        let phase = match status.and_then(|status| status.phase.as_deref()) {
            Some("Running") => PodPhase::Running,
            Some("Succeeded") => PodPhase::Succeeded,
            Some("Failed") => PodPhase::Failed,
            _ => PodPhase::Pending,
        };
        Some(Self {
            uid: meta.uid.clone()?,
            owner: workload::controller_uid(meta)
                .filter(|_| ours || origin == Origin::DaemonSet)
                .map(String::from),
            created,
            bound_at: placed
                .as_ref()
                .map(|_| bound_at.map_or(created, |time| time.0)),
            queue_wish: QueueWish::of(meta, spec.active_deadline_seconds).map(Arc::new),
            on_device_fault: workload::on_device_fault(meta).unwrap_or_default(),
            movable: (ours && placed.is_some() && phase != PodPhase::Succeeded)
                .then(|| {
                    Constraints::of(spec, &key.namespace, &labels)
                        .ok()
                        .map(Arc::new)
                })
                .flatten(),
            priority: own_class.value,
            own_class,
            phase,
            ready: condition(pod, "Ready").is_some_and(|ready| ready.status == "True"),
            deletion: meta.deletion_timestamp.as_ref().map(|time| time.0),
            nominated: nominated.filter(|node| !ours && placed.is_none() && !node.is_empty()),
            reserved: None,
            required_anti_affinity: Term::required_anti_affinity(spec, &key.namespace),
            claims: volume_claims(&key, spec),
            device_claims: PodClaim::all_of(pod, &key.namespace),
            tier: workload::tier(meta),
            rank: workload::rank(meta),
            role: workload::role(meta).filter(|_| ours).map(Arc::from),
            expected: None,
            upgrade_pending: workload::annotation(meta, annotation::UPGRADE).is_some(),
            never_preempts: own_class.never_preempts,
            origin,
            domain: requests
                .wants_channel()
                .then(|| domain(pod, membership.as_ref().filter(|_| is_ours_to_bind))),
            membership: membership.map(Arc::new),
            unbound: is_ours_to_bind
                .then(|| Box::new(Unbound::of(pod, spec, &key, &labels, &requests))),
            labels: labels.into(),
            requests: requests.into(),
            placed,
            key,
        })
    }

    /// Where it may go. `None` for a pod that cannot be planned.
    pub fn constraints(&self) -> Option<&Arc<Constraints>> {
        match &self.unbound {
            Some(unbound) => unbound.constraints.as_ref().ok(),
            None => self.movable.as_ref(),
        }
    }

    pub fn template(&self) -> Option<&Template> {
        self.membership.as_ref()?.template()
    }

    /// Empty when it has none.
    pub fn role(&self) -> &str {
        self.role.as_deref().unwrap_or_default()
    }

    pub fn reference(&self) -> PodRef {
        PodRef {
            key: self.key.clone(),
            uid: self.uid.clone(),
        }
    }

    pub fn finished(&self) -> bool {
        matches!(self.phase, PodPhase::Succeeded | PodPhase::Failed)
    }

    pub fn terminating(&self) -> bool {
        self.deletion.is_some()
    }

    /// Neither finished nor terminating.
    pub fn is_active(&self) -> bool {
        !self.finished() && !self.terminating()
    }

    /// The node whose room it takes. A terminating pod still does; a finished one does not.
    pub fn occupies(&self) -> Option<&str> {
        if self.finished() {
            return None;
        }
        match (&self.placed, &self.reserved) {
            (Some(placed), _) => Some(&placed.node),
            (None, Some(reserved)) => Some(&reserved.node),
            (None, None) => self.nominated.as_deref(),
        }
    }

    /// What it takes there.
    pub fn info(&self) -> PodInfo<'_> {
        static NO_GPUS: DeviceAssignment = DeviceAssignment::new();
        let assignment = match (&self.placed, &self.reserved) {
            (Some(placed), _) => &placed.gpus,
            (None, Some(reserved)) => &reserved.gpus,
            (None, None) => &NO_GPUS,
        };
        PodInfo {
            uid: &self.uid,
            requests: &self.requests,
            assignment,
            domain: self.domain_key(),
        }
    }

    /// The devices that are planned for it there.
    pub fn claim_plans(&self) -> &[ClaimPlan] {
        match (&self.placed, &self.reserved) {
            _ if self.finished() => &[],
            (Some(placed), _) => &placed.claims,
            (None, Some(reserved)) => &reserved.claims,
            (None, None) => &[],
        }
    }

    /// Which devices a claim will get is not known in advance, so any claim counts.
    pub fn uses_accelerators(&self) -> bool {
        self.requests_accelerators() || !self.device_claims.is_empty()
    }

    /// In its containers' resources.
    pub fn requests_accelerators(&self) -> bool {
        let asks_for_a_class = || {
            self.requests
                .devices
                .iter()
                .any(|own| resource::class_of(&own.resource).is_some())
        };
        self.requests.accelerators() > 0 || asks_for_a_class()
    }

    pub fn domain_key(&self) -> Option<&Key> {
        self.domain.as_ref().map(|link| &link.key)
    }

    /// Its place, once the API server has accepted it.
    pub fn bound(&self) -> Option<&Placed> {
        self.placed.as_ref().filter(|placed| !placed.assumed)
    }

    pub fn attempt(&self) -> Option<&Attempt> {
        self.placed.as_ref()?.attempt.as_ref()
    }

    pub fn gang(&self) -> Option<GangId> {
        Some(match &**self.membership.as_ref()? {
            Membership::Named(group) | Membership::Derived(group, _) => {
                GangId::Group(group.clone())
            }
            Membership::Alone | Membership::Invalid(_) => GangId::Pod(self.key.clone()),
        })
    }
}

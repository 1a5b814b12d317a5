//! The little that the cache keeps of a pod.

mod read;

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;

pub use self::read::serves_volcano;
use super::PriorityClass;
use super::dra::{ClaimPlan, PodClaim};
use super::expected::Expected;
use super::index::NodeId;
use crate::api::condition::Cause;
use crate::api::key::Key;
use crate::api::names::resource;
use crate::api::recovery::OnDeviceFault;
use crate::api::workload::{
    Admitted, Attempt, DeviceAssignment, Link, Membership, QueueWish, Template,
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
    /// What its own spec says of `priority` and `never_preempts`, which its group may overrule.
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

impl PodEntry {
    pub fn admitted(&self) -> Option<&Admitted> {
        self.placed.as_ref()?.admitted.as_deref()
    }

    pub fn has_waited(&self) -> bool {
        self.admitted().is_some_and(|own| own.waited)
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

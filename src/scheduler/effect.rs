//! What the core asks to have done, and what it is told of that afterwards.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;

use super::cache::dra::{ClaimRelease, ClaimWrite};
use super::cache::pod::{Placed, PodEntry, PodId, PodRef, Report};
use super::cache::{Cache, Reconcile};
use super::gang::status::GroupWrite;
use super::order::GangId;
use super::quota::report::QueueReport;
use crate::api::condition::Cause;
use crate::api::key::Key;
use crate::api::pod_group::Reservation;
use crate::api::queue::Queue;
use crate::client::events::Event;
use crate::model::dra::selection::{Evaluation, Verdicts};
use crate::model::dra::status::Claim;

#[derive(Debug)]
pub enum Write {
    Bind(Binding),
    Evict(Eviction),
    /// Points each claim at its volume or its node. The volume controller or a provisioner does the rest.
    BindClaims {
        gang: GangId,
        claims: Vec<ClaimBinding>,
    },
    Claim(GangId, Box<ClaimWrite>),
    ReleaseClaims {
        gang: GangId,
        claims: Vec<ClaimRelease>,
    },
    /// It writes nothing, but is too slow for the core's thread all the same.
    Evaluate(Evaluation),
    Group {
        gang: GangId,
        write: GroupWrite,
    },
    /// With its new status.
    Queue(Box<Queue>),
    /// Tells waiting pods why, in their `PodScheduled` conditions.
    Report {
        gang: GangId,
        pods: Vec<(Key, Report, Provisioning)>,
        cause: Cause,
    },
}

/// What becomes of the annotations that keep the autoscaler from growing the cluster for a pod by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provisioning {
    Unchanged,
    JoinsTheRequest,
    LeavesTheRequest,
}

#[derive(Debug)]
pub enum Effect {
    /// Each has one outcome.
    Write(Write),
    Record(Event),
    Reconcile(Reconcile),
    /// For the metrics.
    Queues(Arc<[QueueReport]>),
    /// For the log and the metrics.
    Note(GangId, Milestone),
}

#[derive(Debug)]
pub enum Milestone {
    Planned {
        waited: Duration,
    },
    Bound {
        took: Duration,
    },
    Reserved(Reservation),
    Released,
    Failed(Cause),
    /// How many devices it holds to no purpose, if it does.
    Idle(Option<usize>),
}

#[derive(Clone, Debug)]
pub struct Binding {
    pub gang: GangId,
    /// Its place among the gang's Bindings.
    pub index: usize,
    pub pod: PodRef,
    pub placed: Placed,
    /// The name of the ComputeDomain that is derived for it.
    pub domain: Option<String>,
    pub dry_run: bool,
}

#[derive(Debug)]
pub struct Eviction {
    pub gang: GangId,
    pub why: EvictionCause,
    pub pods: Vec<PodRef>,
    /// Those whose controllers are told.
    pub one_of_each_owner: Vec<PodRef>,
}

impl Eviction {
    pub fn of(cache: &Cache, gang: &GangId, why: EvictionCause, pods: &[PodId]) -> Self {
        let pods = pods.iter().map(|pod| &cache[*pod]);
        let owned = pods
            .clone()
            .unique_by(|&pod| pod.owner.as_ref().unwrap_or(&pod.uid));
        Self {
            gang: gang.clone(),
            why,
            pods: pods.map(PodEntry::reference).collect(),
            one_of_each_owner: owned.map(PodEntry::reference).collect(),
        }
    }
}

/// Why a gang may have others' room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Ground {
    /// Its queue is within its guarantee, and theirs is not.
    Guarantee,
    /// They passed it while it waited.
    Backfill,
    /// Their queue has borrowed more, for its weight.
    FairShare,
    Priority,
    /// They fit elsewhere.
    Consolidation,
}

#[derive(Debug)]
pub enum EvictionCause {
    /// The gang's own members, as it was not whole in time.
    RollBack,
    /// The gang's own members, for this fault.
    Recovery(String),
    /// Those were evicted already, and have no kubelet to say that they have ended.
    NodeLost,
    /// No pod is evicted unless the API server would accept these Bindings, and would let all the victims go.
    Preemption(Vec<Binding>, Ground),
}

#[derive(Debug)]
pub struct ClaimBinding {
    pub claim: Key,
    pub uid: String,
    pub target: ClaimTarget,
}

/// Each with the version of the object that is written.
#[derive(Debug)]
pub enum ClaimTarget {
    Volume {
        name: String,
        version: Option<String>,
    },
    /// A volume is to be made for this node.
    Node {
        name: String,
        version: Option<String>,
    },
}

#[derive(Clone, Debug)]
pub struct BindError {
    pub cause: Cause,
    /// The node, when the API server would refuse the same Binding again.
    pub refused_node: Option<String>,
}

#[derive(Debug)]
pub enum Outcome {
    Bound {
        gang: GangId,
        index: usize,
        result: Result<(), BindError>,
    },
    Evicted {
        gang: GangId,
        evicted: Vec<PodRef>,
        result: Result<(), EvictError>,
    },
    ClaimsBound {
        gang: GangId,
        result: Result<(), Cause>,
    },
    /// With the ResourceClaim as it was last seen, also after a failure.
    ClaimWritten {
        gang: GangId,
        claim: Option<(Key, Box<Claim>)>,
        result: Result<(), Cause>,
    },
    ClaimsReleased {
        gang: GangId,
        claims: Vec<(Key, Box<Claim>)>,
        result: Result<(), Cause>,
    },
    Evaluated(Evaluation, Verdicts),
    /// Whether or not it succeeded, the PodGroup's watch says what came of it.
    GroupWritten {
        gang: GangId,
        crd_is_old: bool,
    },
    QueueWritten {
        name: String,
        failed: bool,
    },
    Reported {
        gang: GangId,
        failed: bool,
    },
}

#[derive(Debug)]
pub enum EvictError {
    Binding(BindError),
    Refused { pods: Vec<PodRef>, cause: Cause },
}

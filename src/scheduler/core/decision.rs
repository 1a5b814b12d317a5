//! What a scheduling cycle comes to.

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use super::record::UnschedulableReason;
use crate::api::pod_group::Reservation;
use crate::model::Signature;
use crate::model::volumes::VolumeBinding;
use crate::scheduler::cache::index::{Level, NodeSet};
use crate::scheduler::cache::pod::{PodId, Reserved};
use crate::scheduler::effect::Ground;
use crate::scheduler::place::{Assignment, PlacementRequest};
use crate::scheduler::queue::QueueingHint;
use crate::scheduler::quota::{Demand, Holder, Obstacle};

/// A member with the room that it is given.
pub struct Place {
    pub pod: PodId,
    pub room: Reserved,
    /// The gang's topology labels, as its node has them.
    pub topology: Vec<(String, Option<String>)>,
}

pub enum Action {
    /// The first `need` make the gang whole.
    Bind { places: Vec<Place>, need: usize },
    /// For the places that the gang then holds.
    Preempt(Vec<PodId>, Ground),
    /// Each claim, with the node of its first pod.
    BindClaims(Vec<(VolumeBinding, String)>),
}

#[derive(Default)]
pub enum Hold {
    #[default]
    Release,
    /// Release, and take no new one before then.
    BackOff(Timestamp),
    Keep,
    /// A gang that reserves because it has waited also gives its pool.
    Take {
        reservation: Reservation,
        places: Vec<Place>,
        pool: Option<NodeSet>,
    },
}

#[derive(Default)]
pub struct Decision {
    pub action: Option<Action>,
    pub hold: Hold,
    pub unschedulable_reason: Option<UnschedulableReason>,
    /// When to decide again even if nothing happens.
    pub wake_at: Option<Timestamp>,
    /// For a gang that is left waiting.
    pub hint: Option<QueueingHint>,
    /// The pool in which a gang ahead keeps it from reserving.
    pub awaited_pool: Option<NodeSet>,
    /// Where its later stages fit, beside the pods that it binds.
    pub later_nodes: NodeSet,
    pub steps: usize,
    /// What it asks of its queue, and what stopped it there.
    pub demand: Option<(Demand, Obstacle)>,
    /// What other gangs must know of its reservation.
    pub holder: Option<Holder>,
}

pub fn waiting(reason: UnschedulableReason, wake_at: Option<Timestamp>) -> Decision {
    Decision {
        unschedulable_reason: Some(reason),
        wake_at,
        ..Decision::default()
    }
}

pub fn kept(
    reservation: &Reservation,
    UnschedulableReason { cause, gist }: &UnschedulableReason,
) -> Decision {
    let (node_count, until) = (
        reservation.node_count,
        reservation.until.as_ref().map(|time| time.0),
    );
    let limit = until
        .map(|time| format!(" until {time}"))
        .unwrap_or_default();
    let nodes = if node_count == 1 {
        "1 node".into()
    } else {
        format!("{node_count} nodes")
    };
    let reason = UnschedulableReason {
        cause: cause.reason.because(format!(
            "{}; room on {nodes} is reserved for it{limit}",
            cause.message
        )),
        gist: Signature::of(&(gist, node_count, until)),
    };
    Decision {
        hold: Hold::Keep,
        ..waiting(reason, until)
    }
}

/// A pod that stands for several members gets the first one's room.
pub fn places(request: &PlacementRequest, assignments: &[Assignment]) -> Vec<Place> {
    let keys = request.topology.binding_keys().collect_vec();
    let place = |assignment: &Assignment| {
        let value = |level: &Level| Some(level.value(level.domain_of(assignment.node)?).to_owned());
        Place {
            pod: request.members[assignment.member].member.id,
            room: Reserved {
                node: request.cache[assignment.node].name().into(),
                gpus: assignment.gpus.clone(),
                claims: assignment.claims.as_slice().into(),
                order: None,
                is_for_recovery: false,
            },
            topology: keys
                .iter()
                .map(|key| (key.key.clone(), value(&key.level)))
                .collect(),
        }
    };
    assignments
        .iter()
        .map(place)
        .unique_by(|place| place.pod)
        .collect()
}

//! What the core remembers of a gang. Only what `Core::restore` reads from its status outlasts the process.

use k8s_openapi::jiff::Timestamp;

use crate::api::condition::{Cause, Reason};
use crate::api::pod_group::Reservation;
use crate::model::Signature;
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::gang::Lifecycle;
use crate::scheduler::gang::status::Outlook;
use crate::scheduler::place::{Diagnosis, PlacementRequest};

/// Why members are left waiting.
#[derive(Clone, Debug)]
pub struct UnschedulableReason {
    pub cause: Cause,
    /// Equal for two reasons whose difference is not worth a write.
    pub gist: Signature,
}

impl UnschedulableReason {
    pub fn of(request: &PlacementRequest, diagnosis: &Diagnosis) -> Self {
        Self {
            cause: request.with_later_stages(diagnosis.cause()),
            gist: diagnosis.gist(),
        }
    }
}

impl From<Cause> for UnschedulableReason {
    fn from(cause: Cause) -> Self {
        Self {
            gist: Signature::of(&(cause.reason.name(), &cause.message)),
            cause,
        }
    }
}

#[derive(Default)]
#[allow(
    clippy::struct_excessive_bools,
    reason = "the flags are independent of each other"
)]
pub struct GangRecord {
    pub lifecycle: Lifecycle,
    pub reservation: Option<Reservation>,
    pub unschedulable_reason: Option<UnschedulableReason>,
    pub outlook: Outlook,
    /// How many members wait for that reason.
    pub waiting_pods: usize,
    /// The reason of its last Event.
    pub announced: Option<Reason>,
    /// Stands for what its owner was last told of wishes that have no effect.
    pub advised: Signature,
    /// Members of it were evicted for another gang, and it has not been bound since.
    pub was_preempted: bool,
    /// Evictions or claims of its are being written.
    pub is_writing: bool,
    /// Those evictions are of its own members, for a fault.
    pub evicts_to_recover: bool,
    /// Writes that failed since it was last bound. After one, its Bindings are tried as dry runs first.
    pub failures: usize,
    pub last_binding_failed: bool,
    /// Nodes to which the API server has refused its Bindings.
    pub refused_nodes: NodeSet,
    /// It has evicted pods, and has not been bound since.
    pub has_preempted: bool,
    /// How many times it has evicted since it last started.
    pub evictions_in_vain: usize,
    /// It gets no turn before then.
    pub backoff_until: Timestamp,
    /// It reserves and preempts nothing before then.
    pub preemption_backoff_until: Timestamp,
    /// Changes of its own get it no turn before then, so that no tenant can keep the core busy.
    pub rests_until: Timestamp,
    /// Its members are not counted again before then.
    pub counted_until: Timestamp,
}

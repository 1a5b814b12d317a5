//! What a hint is made from.

use crate::scheduler::gang::{Admission, GangView};
use crate::scheduler::order::GangId;

/// A gang with more kinds of member is woken by any change of a node that could concern it.
pub(super) const SHAPES_KEPT: usize = 8;

/// What the scheduling cycle knows, beside the request.
pub struct HintContext<'a> {
    pub gang: &'a GangView<'a>,
    pub admission: &'a Admission<'a>,
    pub may_preempt: bool,
    /// It waits for something that only a whole plan can judge, such as its victims' end.
    pub any_room: bool,
    /// In a cluster with Queues it may use all reserved room, but for that of these gangs.
    pub kept_off: Option<&'a [GangId]>,
}

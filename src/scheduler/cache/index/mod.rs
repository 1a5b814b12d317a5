//! Indexes that all gangs share, so that a plan looks at few nodes whatever the cluster's size.
//!
//! Those that few gangs need are made on first use, and catch up from a log of changes when they are next used.

mod change_log;
mod counts;
mod filters;
mod free_states;
mod node_set;
mod terms;
mod topology;

use std::cell::RefCell;
use std::sync::Arc;

pub use self::counts::{Counted, TopologyCounts};
pub use self::filters::{NodeFilter, Preference};
pub use self::free_states::{NodeFit, StateId};
pub use self::node_set::{NodeId, NodeSet};
pub use self::terms::TermIndex;
pub use self::topology::{Bound, DomainBounds, DomainId, Level};
use super::pod::{PodId, Presence};
use crate::model::node::{Node, NodeInfo};
use crate::model::packing::WorkloadHistogram;

#[derive(Default)]
pub(super) struct Indexes {
    states: free_states::FreeStates,
    filters: RefCell<filters::Filters>,
    topology: RefCell<topology::Topology>,
    counts: RefCell<counts::Counts>,
}

impl Indexes {
    pub fn note_node(&mut self, id: NodeId, before: Option<&Node>, after: Option<&Node>) {
        self.filters.get_mut().note_node(id);
        self.topology.get_mut().note_node(id, before, after);
        self.forget_counts();
    }

    pub fn note_room(
        &mut self,
        id: NodeId,
        room: Option<(&Node, &NodeInfo)>,
        histogram: &WorkloadHistogram,
    ) {
        self.states.classify(id, room, histogram);
        self.topology.get_mut().note_room(id);
    }

    pub fn note_pod(&mut self, id: PodId, presence: &Arc<Presence>, present: bool) {
        self.counts.get_mut().note_pod(id, presence, present);
    }

    pub fn forget_counts(&mut self) {
        self.counts.get_mut().forget();
    }

    /// True when the nodes must be classified again.
    pub fn follow_histogram(&mut self, histogram: &WorkloadHistogram) -> bool {
        self.states.follow(histogram)
    }
}

#[cfg(test)]
impl super::Cache {
    /// Drops all that is kept up by changes, so that it is worked out afresh.
    pub fn forget_indexes(&mut self) {
        self.indexes.filters.take();
        self.indexes.topology.get_mut().forget_bounds();
        self.indexes.forget_counts();
    }
}

//! The gangs that have members to place: those whose turn is due, in order, and those that wait for a change.

mod context;
mod hint;
mod room;
mod unschedulable;

use std::collections::{BTreeSet, HashMap};

pub use self::context::HintContext;
pub use self::hint::QueueingHint;
pub use self::unschedulable::UnschedulablePool;
use super::order::{GangId, QueueOrder};

/// Why a gang's turn is due.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Due {
    /// Room or a reservation came free. A gang ahead of it may have taken that by its turn.
    IfStillFree,
    Always,
}

#[derive(Default)]
pub struct ActiveQueue {
    order: BTreeSet<QueueOrder>,
    entries: HashMap<GangId, (QueueOrder, Due)>,
}

impl ActiveQueue {
    pub fn push(&mut self, order: &QueueOrder, due: Due) {
        if let Some((known, own)) = self.entries.get_mut(&order.gang)
            && (known == order || due < *own)
        {
            *own = due.max(*own);
            return;
        }
        self.remove(&order.gang);
        self.order.insert(order.clone());
        self.entries
            .insert(order.gang.clone(), (order.clone(), due));
    }

    pub fn remove(&mut self, gang: &GangId) -> Option<Due> {
        let (order, due) = self.entries.remove(gang)?;
        self.order.remove(&order);
        Some(due)
    }

    pub fn first(&self) -> Option<&QueueOrder> {
        self.order.first()
    }

    pub fn contains(&self, gang: &GangId) -> bool {
        self.entries.contains_key(gang)
    }
}

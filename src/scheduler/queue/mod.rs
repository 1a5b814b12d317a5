//! The gangs that have members to place: those whose turn is due, in order, and those that wait for a change.

mod context;
mod hint;
mod room;
mod unschedulable;
mod viewpoint;

use std::collections::{BTreeSet, HashMap};

pub use self::context::HintContext;
pub use self::hint::QueueingHint;
pub use self::unschedulable::UnschedulablePool;
use super::cache::queues::QueueId;
use super::collections::enlist;
use super::order::{GangId, QueueOrder};

/// Why a gang's turn is due.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Due {
    /// Room or a reservation came free. A gang ahead of it may have taken that by its turn.
    IfStillFree,
    /// So it is with the room that its queue may now claim.
    IfEntitled,
    Always,
}

#[derive(Default)]
pub struct ActiveQueue {
    order: HashMap<QueueId, BTreeSet<QueueOrder>>,
    /// The queues whose place among the others may have changed.
    changed: BTreeSet<QueueId>,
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
        enlist(&mut self.order, &order.queue, order.clone(), true);
        self.changed.insert(order.queue);
        self.entries
            .insert(order.gang.clone(), (order.clone(), due));
    }

    pub fn remove(&mut self, gang: &GangId) -> Option<Due> {
        let (order, due) = self.entries.remove(gang)?;
        self.changed.insert(order.queue);
        enlist(&mut self.order, &order.queue.clone(), order, false);
        Some(due)
    }

    pub fn head(&self, queue: QueueId) -> Option<&QueueOrder> {
        self.order.get(&queue)?.first()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn reconsider(&mut self, queue: QueueId) {
        self.changed.insert(queue);
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn take_changed(&mut self) -> BTreeSet<QueueId> {
        std::mem::take(&mut self.changed)
    }

    pub fn contains(&self, gang: &GangId) -> bool {
        self.entries.contains_key(gang)
    }
}

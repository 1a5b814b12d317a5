//! The gangs that have members to place, by queue and in order.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::demand::Demand;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::queues::{Branch, PoolId, QueueId, Use};
use crate::scheduler::collections::enlist;
use crate::scheduler::order::{GangId, QueueOrder};

/// What kept a gang from starting at its last turn, beside a lack of room.
#[derive(Clone, Copy, Debug, Default)]
pub struct Obstacle {
    /// The branch whose limit or guarantee it has reached.
    pub cap: Option<Branch>,
    /// There is reserved room that it may not use.
    pub reservation: bool,
    /// No node is large enough for its pods, or the cluster for all of them.
    pub never_fits: bool,
}

pub struct Waiter {
    pub demand: Demand,
    /// `None` until it has had a turn.
    pub obstacle: Option<Obstacle>,
}

#[derive(Default)]
pub struct WaitingGangs {
    queues: BTreeMap<QueueId, BTreeMap<QueueOrder, Waiter>>,
    orders: HashMap<GangId, QueueOrder>,
    capped: HashMap<Branch, BTreeSet<GangId>>,
}

impl WaitingGangs {
    pub fn insert(&mut self, order: &QueueOrder, demand: Demand, obstacle: Option<Obstacle>) {
        let before = self.remove(&order.gang);
        let obstacle = obstacle.or(before.and_then(|waiter| waiter.obstacle));
        if let Some(branch) = obstacle.and_then(|own| own.cap) {
            enlist(&mut self.capped, &branch, order.gang.clone(), true);
        }
        self.orders.insert(order.gang.clone(), order.clone());
        let own = self.queues.entry(order.queue).or_default();
        own.insert(order.clone(), Waiter { demand, obstacle });
    }

    pub fn remove(&mut self, gang: &GangId) -> Option<Waiter> {
        let order = self.orders.remove(gang)?;
        let own = self.queues.get_mut(&order.queue)?;
        let waiter = own.remove(&order)?;
        if own.is_empty() {
            self.queues.remove(&order.queue);
        }
        if let Some(branch) = waiter.obstacle.and_then(|own| own.cap) {
            enlist(&mut self.capped, &branch, order.gang, false);
        }
        Some(waiter)
    }

    pub fn len(&self) -> usize {
        self.orders.len()
    }

    pub fn get(&self, gang: &GangId) -> Option<(&QueueOrder, &Waiter)> {
        let order = self.orders.get(gang)?;
        self.queues.get(&order.queue)?.get_key_value(order)
    }

    pub fn demand(&self, gang: &GangId) -> Option<&Demand> {
        self.get(gang).map(|(_, waiter)| &waiter.demand)
    }

    pub fn queues(&self) -> impl Iterator<Item = QueueId> + use<'_> {
        self.queues.keys().copied()
    }

    pub fn in_queue(
        &self,
        queue: QueueId,
    ) -> impl Iterator<Item = (&QueueOrder, &Waiter)> + use<'_> {
        self.queues.get(&queue).into_iter().flatten()
    }

    pub fn all(&self) -> impl Iterator<Item = (&QueueOrder, &Waiter)> {
        self.queues.values().flatten()
    }

    pub fn capped_by(
        &self,
        branch: Branch,
    ) -> impl Iterator<Item = (&QueueOrder, &Waiter)> + use<'_> {
        let gangs = self.capped.get(&branch).into_iter().flatten();
        gangs.filter_map(|gang| self.get(gang))
    }

    /// The limit that the gang would exceed once those ahead of it in its queue have started. New nodes would not help it.
    pub fn limit_behind(
        &self,
        cache: &Cache,
        order: &QueueOrder,
        demand: &Demand,
    ) -> Option<(Branch, PoolId, u64)> {
        let mut limits = cache.queue_tree().limits(order.queue);
        limits.find(|&(branch, pool, limit)| {
            let mut left = limit.saturating_sub(cache.ledger().used(branch, pool).of(Use::CHARGED));
            let mut ahead = self
                .in_queue(order.queue)
                .take_while(|(other, _)| *other < order);
            ahead.any(|(_, other)| {
                left = left.checked_sub(other.demand.least(pool)).unwrap_or(left);
                left < demand.least(pool)
            })
        })
    }
}

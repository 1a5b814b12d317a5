//! Whose turn is next in a cluster with Queues, and which waiting gangs a change of use gives one.

use std::collections::HashMap;
use std::time::Duration;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use super::Core;
use super::cycle::rested_at;
use super::deadlines::Alarm;
use crate::model::Signature;
use crate::scheduler::cache::queues::QueueId;
use crate::scheduler::order::{GangId, QueueOrder};
use crate::scheduler::queue::{ActiveQueue, Due, UnschedulablePool};
use crate::scheduler::quota::{Demand, FairOrder, Obstacle, Shares, WaitingGangs};
use crate::scheduler::settings::after;
use crate::timers;

/// Whom a gang may evict depends on every queue's use, so the waiting gangs are looked over after any change of that.
#[derive(Default)]
pub(super) struct ClaimsReview {
    /// The shapes that have had their turn since the last change, each with its shortest declared run. An equal gang
    /// that runs no shorter would fail as well.
    tried: HashMap<Signature, Duration>,
    began: Timestamp,
    steps: usize,
}

impl ClaimsReview {
    /// The reviews keep the core busy for about a tenth of the time at most.
    fn next(&self) -> Timestamp {
        rested_at(self.began, self.steps)
    }
}

impl Core {
    pub(super) fn shares(&self, now: Timestamp) -> Shares<'_> {
        Shares {
            cache: &self.cache,
            history: &self.history,
            now,
        }
    }

    /// Takes in what has changed of the tree and of its use.
    pub(super) fn follow_queues(&mut self, now: Timestamp) {
        self.cache.settle_queues();
        let changes = self.cache.take_queue_changes();
        if changes.is_new_tree {
            // The cache has every waiting gang planned again.
            (self.active, self.unschedulable) =
                (ActiveQueue::default(), UnschedulablePool::default());
            (self.fair_order, self.waiting) = (FairOrder::default(), WaitingGangs::default());
            self.reservers.forget_holders();
            self.history.follow_tree(&self.cache, now);
            self.gangs.keys().for_each(|gang| self.publisher.note(gang));
        }
        for &queue in &changes.queues {
            self.history.follow(&self.cache, queue, now);
            self.active.reconsider(queue);
        }
        for &(queue, lead, created) in &changes.ended {
            let path = &self.cache.queue_tree()[queue].path;
            self.history.turnover.note_end(path, lead, created, now);
        }
        let tree = self.cache.queue_tree();
        for &branch in changes
            .relieved
            .iter()
            .flat_map(|queue| &tree[*queue].path)
            .unique()
        {
            for (order, waiter) in self.waiting.capped_by(branch) {
                if waiter.demand.fits_limits(&self.cache) {
                    self.claims.tried.remove(&waiter.demand.shape);
                    self.active.push(order, Due::IfEntitled);
                }
            }
        }
        if changes.is_new_tree || changes.capacity || !changes.queues.is_empty() {
            self.review_claims_soon(now);
            self.report_queues_soon(now);
        }
    }

    pub(super) fn review_claims_soon(&mut self, now: Timestamp) {
        if self.waiting.len() > 0 {
            self.deadlines
                .set(Alarm::Claims, after(now, timers::CLAIMS_REVIEW.get()));
        }
    }

    pub(super) fn review_claims(&mut self, now: Timestamp) {
        if now < self.claims.next() {
            return self.deadlines.set(Alarm::Claims, self.claims.next());
        }
        self.claims = ClaimsReview {
            began: now,
            steps: 4 * self.waiting.len(),
            ..ClaimsReview::default()
        };
        let (mut due, mut last) = (Vec::new(), None);
        for (order, waiter) in self.waiting.all().filter(|(_, own)| own.obstacle.is_some()) {
            let shape = waiter.demand.shape;
            let is_entitled = match last {
                Some((known, answer)) if known == shape => answer,
                _ => self.is_entitled(&waiter.demand, waiter.obstacle.unwrap_or_default(), now),
            };
            last = Some((shape, is_entitled));
            if self.has_own_rights(order) {
                due.push((order.clone(), Due::Always));
            } else if is_entitled {
                due.push((order.clone(), Due::IfEntitled));
            }
        }
        // A borrower's rights also grow as the history ages.
        let half_life = self.settings.usage_half_life();
        if !due.is_empty() && !half_life.is_zero() && self.cache.has_queues() {
            let span = (half_life / 16).max(Duration::from_secs(1));
            self.deadlines.set(Alarm::Claims, after(now, span));
        }
        for (order, due) in due {
            self.active.push(&order, due);
        }
    }

    /// Whether it may evict those that have passed it.
    fn has_own_rights(&self, order: &QueueOrder) -> bool {
        let record = self.gangs.get(&order.gang);
        self.cache.has_queues()
            && (order.short.0 || record.is_some_and(|own| own.reservation.is_some()))
    }

    /// Whether the gang might start, though no room has come free for it.
    fn is_entitled(&self, demand: &Demand, obstacle: Obstacle, now: Timestamp) -> bool {
        let cache = &self.cache;
        let has_victims = cache
            .lowest_priority_in(demand.queue)
            .is_some_and(|own| own < demand.priority);
        let may_claim = || {
            self.settings.preemption
                && (demand.is_covered(cache) || self.shares(now).is_outdone(demand))
        };
        if !demand.fits_limits(cache) {
            return has_victims || (demand.fits_own_limits(cache) && may_claim());
        }
        obstacle.cap.is_some() || obstacle.reservation || self.settings.consolidation || may_claim()
    }

    /// At its turn, after those ahead have taken what they could.
    pub(super) fn is_still_entitled(&self, id: &GangId, now: Timestamp) -> bool {
        self.waiting.get(id).is_some_and(|(_, waiter)| {
            let tried = self.claims.tried.get(&waiter.demand.shape);
            tried.is_none_or(|shortest| waiter.demand.max_run < *shortest)
                && self.is_entitled(&waiter.demand, waiter.obstacle.unwrap_or_default(), now)
        })
    }

    /// Keeps the list of waiting gangs up to date with a turn that the gang has had in vain.
    pub(super) fn note_blocked(
        &mut self,
        order: &QueueOrder,
        (demand, obstacle): (Demand, Obstacle),
        steps: usize,
        now: Timestamp,
    ) {
        if self
            .waiting
            .get(&order.gang)
            .is_some_and(|(_, own)| own.obstacle.is_some())
        {
            self.claims.steps += steps;
        }
        if !self.has_own_rights(order) {
            let shortest = self
                .claims
                .tried
                .entry(demand.shape)
                .or_insert(Duration::MAX);
            *shortest = demand.max_run.min(*shortest);
        }
        self.waiting.insert(order, demand, Some(obstacle));
        self.report_queues_soon(now);
    }

    pub(super) fn stop_waiting(&mut self, id: &GangId, now: Timestamp) {
        if let Some(waiter) = self.waiting.remove(id) {
            self.report_queues_soon(now);
            // An equal gang may have been passed over for this one, or told that it is behind it.
            if waiter.obstacle.is_some() {
                self.review_claims_soon(now);
                self.outdate_messages(now);
            }
        }
    }

    /// The gang whose turn is next, by the order as it was last brought up to date.
    pub(super) fn first_gang(&self) -> Option<&QueueOrder> {
        let queue = if self.cache.has_queues() {
            self.fair_order.first()?
        } else {
            QueueId::IMPLICIT
        };
        self.active.head(queue)
    }

    pub(super) fn update_fair_order(&mut self, now: Timestamp) {
        let shares = Shares {
            cache: &self.cache,
            history: &self.history,
            now,
        };
        for queue in self.active.take_changed() {
            if self.cache.has_queues() {
                self.fair_order
                    .update(queue, shares, &self.active, &self.waiting);
            }
        }
    }

    /// A new leader gives the gangs their stored reservations back before any other has a turn.
    pub(super) fn next_to_restore(&mut self) -> Option<GangId> {
        let mut gangs = std::iter::from_fn(|| self.to_restore.pop());
        gangs.find(|gang| self.active.remove(gang).is_some())
    }

    /// A gang that has reserved room goes before one that would only take that room to be evicted from it.
    pub(super) fn holder_before(&self, id: &GangId) -> Option<GangId> {
        let demand = self.waiting.demand(id)?;
        let mut holders = self.reservers.holders();
        let first = holders.find(|(order, holder)| {
            self.active.contains(&order.gang) && holder.could_evict(&self.cache, order, demand)
        });
        first.map(|(order, _)| order.gang.clone())
    }
}

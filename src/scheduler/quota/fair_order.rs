//! Which queue's first gang has the next turn. Each branch remembers its choice, so a change costs one path of the tree.

use std::cmp::{Ordering, Reverse};

use k8s_openapi::jiff::Timestamp;
use rustc_hash::FxHashMap;

use super::demand::Demand;
use super::share::Shares;
use super::waiting::WaitingGangs;
use crate::scheduler::cache::queues::{Branch, QueueId};
use crate::scheduler::order::QueueOrder;
use crate::scheduler::queue::ActiveQueue;

/// A branch's first gang, as its siblings see it.
#[derive(Clone, Copy)]
struct Pick {
    /// Half a start goes first, and then a started gang that is short of members.
    urgency: (Reverse<bool>, Reverse<bool>),
    borrows: bool,
    rank: f64,
    queued_at: Timestamp,
    queue: QueueId,
}

impl Pick {
    fn compare(&self, other: &Self) -> Ordering {
        let classes = (self.urgency, self.borrows).cmp(&(other.urgency, other.borrows));
        classes
            .then(self.rank.total_cmp(&other.rank))
            .then((self.queued_at, self.queue).cmp(&(other.queued_at, other.queue)))
    }
}

#[derive(Default)]
pub struct FairOrder {
    /// For each branch, the picks of those of its children that have a gang whose turn is due.
    picks: FxHashMap<Branch, FxHashMap<Branch, Pick>>,
}

impl FairOrder {
    pub fn first(&self) -> Option<QueueId> {
        self.best(Branch::ROOT).map(|pick| pick.queue)
    }

    fn best(&self, branch: Branch) -> Option<Pick> {
        let picks = self.picks.get(&branch)?.values().copied();
        picks.min_by(Pick::compare)
    }

    /// For a queue whose first gang or whose use has changed.
    pub fn update(
        &mut self,
        queue: QueueId,
        shares: Shares,
        active: &ActiveQueue,
        waiting: &WaitingGangs,
    ) {
        let tree = shares.cache.queue_tree();
        let demand_of = |queue| waiting.demand(&active.head(queue)?.gang);
        for &branch in &tree[queue].path {
            let below = match branch {
                Branch::Own(_) => active.head(queue).map(of_order),
                Branch::Whole(_) => self.best(branch),
            };
            let siblings = self.picks.entry(tree.parent(branch)).or_default();
            match below {
                Some(pick) => {
                    siblings.insert(branch, seen_at(branch, pick, demand_of(pick.queue), shares))
                }
                None => siblings.remove(&branch),
            };
        }
    }
}

fn of_order(order: &QueueOrder) -> Pick {
    Pick {
        urgency: (order.half_started, order.short),
        borrows: true,
        rank: 0.0,
        queued_at: order.queued_at,
        queue: order.queue,
    }
}

/// A gang that one guarantee covers borrows from no one above that.
fn seen_at(branch: Branch, pick: Pick, demand: Option<&Demand>, shares: Shares) -> Pick {
    let Some(demand) = demand else { return pick };
    let borrows = pick.borrows && !demand.is_covered_by(shares.cache, branch);
    Pick {
        borrows,
        rank: if borrows {
            shares.rank(branch, demand.lead)
        } else {
            0.0
        },
        ..pick
    }
}

//! How much of the spare room each branch has, for its weight.

use k8s_openapi::jiff::Timestamp;

use super::demand::Demand;
use super::history::UsageHistory;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::queues::{Branch, PoolId, QueueId, Use};

/// What the branch has of a resource beyond its guarantees, if it uses this much of each pool.
pub fn borrowed(cache: &Cache, branch: Branch, lead: PoolId, used: impl Fn(PoolId) -> u64) -> u64 {
    let tree = cache.queue_tree();
    let (mut within, mut beyond) = (0_u64, 0);
    for (pool, guaranteed) in tree.guarantees(branch) {
        if tree.lead_of(pool) == lead {
            within = within.saturating_add(used(pool).min(guaranteed));
            beyond = used(pool).saturating_sub(guaranteed).max(beyond);
        }
    }
    used(lead).saturating_sub(within).max(beyond)
}

pub fn borrowed_now(cache: &Cache, branch: Branch, lead: PoolId) -> u64 {
    let used = |pool| cache.ledger().used(branch, pool).of(Use::STAYING);
    borrowed(cache, branch, lead, used)
}

/// That much as a part of the cluster, over the branch's weight. With no weight it is behind every other.
#[allow(clippy::cast_precision_loss, reason = "shares are only compared")]
pub fn share(cache: &Cache, branch: Branch, lead: PoolId, borrowed: u64) -> f64 {
    let capacity = cache.ledger().capacity(lead).max(1) as f64;
    match cache.queue_tree().weight(branch) {
        0 => f64::INFINITY,
        weight => borrowed as f64 / (capacity * f64::from(weight)),
    }
}

/// The share that the branch would have once the gang has started.
pub fn share_with(cache: &Cache, branch: Branch, lead: PoolId, demand: &Demand) -> f64 {
    let used = |pool| {
        let now = cache.ledger().used(branch, pool).of(Use::STAYING);
        now.saturating_add(demand.least(pool))
    };
    share(cache, branch, lead, borrowed(cache, branch, lead, used))
}

#[derive(Clone, Copy)]
pub struct Shares<'a> {
    pub cache: &'a Cache,
    pub history: &'a UsageHistory,
    pub now: Timestamp,
}

impl Shares<'_> {
    /// The lowest is served first. What a branch borrowed in the past counts as much as what it borrows now.
    pub fn rank(&self, branch: Branch, lead: Option<PoolId>) -> f64 {
        lead.map_or(0.0, |lead| {
            self.rank_with(branch, lead, borrowed_now(self.cache, branch, lead))
        })
    }

    /// The rank that it would have if it borrowed this much.
    pub fn rank_with(&self, branch: Branch, lead: PoolId, borrowed: u64) -> f64 {
        let resource = &self.cache.queue_tree()[lead].resource;
        let past = self.history.average(branch, resource, self.now);
        share(self.cache, branch, lead, borrowed.saturating_add(past))
    }

    /// Whether the gang's queue is served no later than the other, where their branches part.
    pub fn is_not_behind(&self, demand: &Demand, other: QueueId) -> bool {
        let (ours, theirs) = self.cache.queue_tree().parting(demand.queue, other);
        let sides = ours.last().zip(theirs.last());
        sides.is_none_or(|(ours, theirs)| {
            self.rank(*ours, demand.lead) <= self.rank(*theirs, demand.lead)
        })
    }

    /// Whether some branch has more than the gang's own would have with it.
    pub fn is_outdone(&self, demand: &Demand) -> bool {
        let (cache, tree) = (self.cache, self.cache.queue_tree());
        let Some(lead) = demand.lead.filter(|lead| tree.is_contested(*lead)) else {
            return false;
        };
        tree[demand.queue].path.iter().any(|&own| {
            let (Branch::Whole(parent) | Branch::Own(parent)) = tree.parent(own);
            let children = tree[parent].children.iter().copied().map(Branch::Whole);
            let with_the_gang = share_with(cache, own, lead, demand);
            children.chain([Branch::Own(parent)]).any(|other| {
                let borrowed = borrowed_now(cache, other, lead);
                borrowed > 0 && share(cache, other, lead, borrowed) > with_the_gang
            })
        })
    }
}

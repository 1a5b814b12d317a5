//! On which ground a claimant may have another gang's room.

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::unit::Unit;
use super::{Claim, Claimant};
use crate::scheduler::cache::pod::PodId;
use crate::scheduler::cache::queues::{Branch, Charge, Holding, PoolId, Tree};
use crate::scheduler::effect::Ground;
use crate::scheduler::quota::share::{borrowed, share, share_with};

/// What the victims so far have taken from each branch.
pub(super) type Taken = FxHashMap<(Branch, PoolId), u64>;

/// Whether the pod is beyond the guarantees of all these branches, if they use this much.
pub fn borrows(
    tree: &Tree,
    charge: &Charge,
    branches: &[Branch],
    used: impl Fn(Branch, PoolId) -> u64,
) -> bool {
    let Some(lead) = charge.lead().filter(|lead| tree.is_contested(*lead)) else {
        return false;
    };
    !branches.iter().any(|&branch| {
        let matching = || {
            tree.guarantees(branch)
                .filter(|(pool, _)| charge.amount(*pool) > 0)
        };
        matching().any(|(pool, _)| tree.lead_of(pool) == lead)
            && matching().all(|(pool, guaranteed)| used(branch, pool) <= guaranteed)
    })
}

impl Claim<'_> {
    fn running(&self, branch: Branch, pool: PoolId, taken: &Taken) -> u64 {
        let used = self.claimant.shares.cache.ledger().used(branch, pool);
        let taken = taken.get(&(branch, pool)).copied().unwrap_or(0);
        used.of(&[Holding::Running]).saturating_sub(taken)
    }

    pub(super) fn borrows(&self, charge: &Charge, taken: &Taken) -> bool {
        let tree = self.claimant.shares.cache.queue_tree();
        let (_, theirs) = tree.parting(self.claimant.demand.queue, charge.queue);
        borrows(tree, charge, theirs, |branch, pool| {
            self.running(branch, pool, taken)
        })
    }

    /// A gang that its guarantee would cover once it had evicted its queue's lower priorities would do that, and take
    /// the room back from a borrower.
    fn borrows_without_its_juniors(&self, unit: &Unit, theirs: &[Branch], taken: &Taken) -> bool {
        let (cache, queue) = (self.claimant.shares.cache, unit.queue());
        let priority = unit.charges.iter().map(|own| own.priority).max();
        let Some(priority) =
            priority.filter(|own| cache.ledger().lowest_priority(queue) < Some(*own))
        else {
            return true;
        };
        let used = |branch, pool| {
            let juniors = cache.ledger().running_below(queue, pool, priority);
            self.running(branch, pool, taken)
                .saturating_sub(juniors)
                .max(unit.amount(pool))
        };
        unit.charges
            .iter()
            .any(|own| borrows(cache.queue_tree(), own, theirs, used))
    }

    /// Why these pods may go, after others have `taken` so much.
    pub(super) fn ground(&self, unit: &Unit, taken: &Taken) -> Option<Ground> {
        let Claimant {
            shares,
            demand,
            within,
            ..
        } = self.claimant;
        let (cache, tree) = (shares.cache, shares.cache.queue_tree());
        let (ours, theirs) = tree.parting(demand.queue, unit.queue());
        let has_passed = unit
            .charges
            .iter()
            .all(|own| self.claimant.was_passed_by(own.pod))
            && (self.claimant.is_short || unit.size() < demand.size);
        let is_backfill = (has_passed || unit.has_overrun) && !unit.has_waited;
        let Some((&our_side, &their_side)) = ours.last().zip(theirs.last()) else {
            let is_behind = unit
                .charges
                .iter()
                .all(|own| own.priority <= demand.priority);
            return (is_backfill && is_behind).then_some(Ground::Backfill);
        };
        // A gang within its guarantee would take the room back from a borrower at once, and overrun again.
        let has_overrun = is_backfill && unit.has_overrun;
        if has_overrun && within.is_some_and(|own| ours.contains(&own)) {
            return Some(Ground::Backfill);
        }
        let lead = unit.lead()?;
        let mut leading = unit.charges.iter().filter(|own| own.lead() == Some(lead));
        if !leading.any(|own| self.borrows(own, taken)) {
            return None;
        }
        let is_contested =
            |(pool, _): (PoolId, u64)| demand.all(pool) > 0 && unit.amount(tree.lead_of(pool)) > 0;
        if within.is_some_and(|own| ours.contains(&own) && tree.guarantees(own).any(is_contested)) {
            return Some(Ground::Guarantee);
        }
        if !self.borrows_without_its_juniors(unit, theirs, taken) {
            return None;
        }
        if has_overrun {
            return Some(Ground::Backfill);
        }
        if unit.has_waited || demand.lead != Some(lead) || tree.weight(our_side) == 0 {
            return None;
        }
        // A queue that is behind gets one such start at a time, or its large gangs would take the whole cluster.
        let is_its_turn = shares.is_not_behind(demand, unit.queue());
        if is_backfill && (is_its_turn || !self.has_had_its_turn || self.claimant.is_short) {
            return Some(Ground::Backfill);
        }
        if self.claimant.shrinks_until(their_side, lead).is_some() {
            return None;
        }
        // The loser must keep at least the winner's share, so it can never take the room back.
        let left = |pool| {
            self.running(their_side, pool, taken)
                .saturating_sub(unit.amount(pool))
        };
        let theirs_after = borrowed(cache, their_side, lead, left);
        // Nor may it be first in line for the next free room, only to lose that again.
        (share_with(cache, our_side, lead, demand) <= share(cache, their_side, lead, theirs_after)
            && shares.rank(our_side, Some(lead)) < shares.rank_with(their_side, lead, theirs_after))
        .then_some(Ground::FairShare)
    }

    /// Only the last victim may take a queue below its guarantee. For a guarantee that is the largest, so that all that
    /// was borrowed can be had. For a borrower it is the smallest, or that one would be covered, and take the room back.
    fn turn_to_go(&self, unit: &Unit) -> u64 {
        let Claimant {
            shares,
            demand,
            within,
            ..
        } = self.claimant;
        let (ours, _) = shares
            .cache
            .queue_tree()
            .parting(demand.queue, unit.queue());
        if within.is_some_and(|own| ours.contains(&own)) {
            unit.size()
        } else {
            u64::MAX - unit.size()
        }
    }

    /// Each of the pods with the ground on which it may go beside the others, or `None`. With `as_wholes`, a gang's pods
    /// count as all that it has.
    pub(super) fn judge(&self, pods: &[PodId], as_wholes: bool) -> Vec<(PodId, Option<Ground>)> {
        let (tree, mut taken) = (self.claimant.shares.cache.queue_tree(), Taken::default());
        let chosen: FxHashSet<PodId> = pods.iter().copied().collect();
        let gang_of = |pod: &PodId| self.victims.get(pod)?.1;
        let by_priority = pods.iter().filter(|pod| gang_of(pod).is_none());
        let mut verdicts = by_priority
            .map(|pod| (*pod, Some(Ground::Priority)))
            .collect_vec();
        let units = pods
            .iter()
            .filter_map(gang_of)
            .sorted()
            .dedup()
            .map(|gang| {
                let all = self.gangs[gang].charges.iter().copied();
                let part =
                    self.gangs[gang].part(all.filter(|own| chosen.contains(&own.pod)).collect());
                (
                    as_wholes || part.charges.len() == self.gangs[gang].charges.len(),
                    part,
                )
            });
        for (is_whole, unit) in units.sorted_by_key(|(_, unit)| self.turn_to_go(unit)) {
            let as_a_whole = self.ground(&unit, &taken).filter(|_| is_whole);
            for &charge in &unit.charges {
                let ground = as_a_whole.or_else(|| self.ground(&unit.part(vec![charge]), &taken));
                verdicts.push((charge.pod, ground));
                let branches = tree[charge.queue].path.iter().filter(|_| ground.is_some());
                for (&branch, &(pool, amount)) in branches.cartesian_product(&charge.amounts) {
                    *taken.entry((branch, pool)).or_default() += amount;
                }
            }
        }
        verdicts
    }
}

//! Which running gangs a blocked gang may evict, in a cluster with Queues.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use rustc_hash::{FxHashMap, FxHashSet};

use super::demand::Demand;
use super::share::{Shares, borrowed, share, share_with};
use crate::model::charge;
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::cache::pod::PodId;
use crate::scheduler::cache::queues::{Branch, Charge, Holding, PoolId, QueueId, Tree};
use crate::scheduler::effect::Ground;
use crate::scheduler::order::GangId;
use crate::scheduler::preempt::{Eligibility, RunningGang, Victim};

/// After so many sets of victims that took too much from a queue, only the legal part of the last set is kept from it.
const PATIENT_ROUNDS: usize = 8;

#[derive(Clone, Copy)]
pub struct Claimant<'a> {
    pub shares: Shares<'a>,
    pub gang: &'a GangId,
    pub demand: &'a Demand,
    /// The branch whose guarantee it will be within.
    pub within: Option<Branch>,
    /// Gangs that have started since then have passed it: it had reserved room, or had lost a member.
    pub since: Option<Timestamp>,
    /// It has lost a member, so even a gang of its own size has taken its place.
    pub is_short: bool,
    pub reserved: &'a NodeSet,
}

impl Claimant<'_> {
    fn was_passed_by(&self, pod: PodId) -> bool {
        let bound_at = self.shares.cache[pod].bound_at.unwrap_or(self.shares.now);
        self.since.is_some_and(|since| bound_at >= since)
    }
}

/// Pods that go together: a whole gang, or one spare member.
struct Unit<'a> {
    charges: Vec<&'a Charge>,
    /// The gang has passed the claimant, and is on its reserved nodes past the end that it declared.
    has_overrun: bool,
    has_waited: bool,
}

/// What the victims so far have taken from each branch.
type Taken = FxHashMap<(Branch, PoolId), u64>;

pub struct Claim<'a> {
    claimant: Claimant<'a>,
    gangs: Vec<Unit<'a>>,
    /// With its place among `gangs`, unless its priority alone makes it one.
    victims: FxHashMap<PodId, (Victim, Option<usize>)>,
    /// Some gang of the claimant's queue runs in room that it took back from a backfill.
    has_had_its_turn: bool,
    /// When a gang that is safe now may be evicted.
    pub ripens_at: Option<Timestamp>,
}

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

impl Unit<'_> {
    fn queue(&self) -> QueueId {
        self.charges[0].queue
    }

    /// A launcher that uses no GPU is judged with the workers that do.
    fn lead(&self) -> Option<PoolId> {
        self.charges.iter().filter_map(|own| own.lead()).min()
    }

    fn amount(&self, pool: PoolId) -> u64 {
        let amounts = self.charges.iter().map(|own| own.amount(pool));
        amounts.fold(0, u64::saturating_add)
    }

    fn size(&self) -> u64 {
        self.lead().map_or(0, |lead| self.amount(lead))
    }
}

impl<'a> Unit<'a> {
    fn part(&self, charges: Vec<&'a Charge>) -> Self {
        Self { charges, ..*self }
    }
}

impl<'a> Claim<'a> {
    pub fn new(claimant: Claimant<'a>) -> Self {
        let (cache, demand) = (claimant.shares.cache, claimant.demand);
        let mut claim = Self {
            claimant,
            gangs: Vec::new(),
            victims: FxHashMap::default(),
            has_had_its_turn: false,
            ripens_at: None,
        };
        let (mut suspects, mut lower) = (Vec::new(), Vec::new());
        for (node, charges) in cache.ledger().charges() {
            for charge in charges.iter().filter(|own| own.holding == Holding::Running) {
                let pod = &cache[charge.pod];
                let is_late = claimant.was_passed_by(charge.pod);
                if charge.queue == demand.queue {
                    claim.has_had_its_turn |= pod.placed.as_ref().is_some_and(|own| own.has_waited);
                    if charge.priority < demand.priority {
                        lower.push(charge);
                    } else if is_late {
                        suspects.push(charge.pod);
                    }
                } else if (is_late && claimant.reserved.contains(node))
                    || claim.borrows(charge, &Taken::default())
                {
                    suspects.push(charge.pod);
                }
            }
        }
        for gang in RunningGang::of_pods(cache, suspects) {
            claim.consider(&gang);
        }
        claim.spare_higher_priorities();
        // Its own queue's gangs go only where other queues' borrowers are not enough.
        let priorities: BTreeSet<i32> = lower.iter().map(|own| own.priority).collect();
        let tiers: BTreeMap<i32, i32> = priorities.into_iter().zip(2..).collect();
        for charge in lower {
            let victim = Victim::of_tier(tiers[&charge.priority]);
            claim.victims.entry(charge.pod).or_insert((victim, None));
        }
        claim
    }

    fn consider(&mut self, gang: &RunningGang<'a>) {
        let Claimant {
            shares,
            demand,
            since,
            ..
        } = self.claimant;
        let (cache, now) = (shares.cache, shares.now);
        let charge = |pod: &PodId| cache.ledger().charge(cache.node_of(&cache[*pod])?, *pod);
        let charges = gang.pods.iter().filter_map(charge).collect_vec();
        if charges.is_empty()
            || !gang.terms.preemptible
            || gang.id.as_ref() == Some(self.claimant.gang)
        {
            return;
        }
        let mut unit = Unit {
            charges,
            has_overrun: false,
            has_waited: gang.has_waited(cache),
        };
        let is_late = since.is_some_and(|since| gang.started(now) >= since);
        let is_on_reserved = |pod: &PodId| {
            let node = cache.node_of(&cache[*pod]);
            node.is_some_and(|node| self.claimant.reserved.contains(node))
        };
        let end = gang
            .declared_end(now)
            .filter(|_| is_late && gang.pods.iter().any(is_on_reserved));
        unit.has_overrun = end.is_some_and(|end| end <= now);
        let safe_until = gang
            .safe_until(cache, now)
            .filter(|_| unit.queue() != demand.queue);
        let later = safe_until.into_iter().chain(end).filter(|time| *time > now);
        self.ripens_at = later.chain(self.ripens_at).min();
        if safe_until.is_some() {
            return;
        }

        let mut may_go = unit.charges.clone();
        if self.ground(&unit, &Taken::default()).is_none() {
            // It cannot go whole, but it may have members to spare. The first of those that it needs is left out.
            may_go.pop();
            may_go.retain(|own| {
                self.ground(&unit.part(vec![own]), &Taken::default())
                    .is_some()
            });
        }
        let age = now.duration_since(gang.started(now));
        for charge in may_go {
            let lead = charge.lead().map(|lead| {
                charge.amount(lead) / charge::scale(&cache.queue_tree()[lead].resource)
            });
            let victim = Victim::of_work(lead.unwrap_or(0), age.try_into().unwrap_or_default());
            self.victims
                .insert(charge.pod, (victim, Some(self.gangs.len())));
        }
        self.gangs.push(unit);
    }

    /// A queue loses its lowest priorities first, as far as those make up what it borrows. So a higher priority
    /// protects a gang from its own queue's, and moves no loss to another queue.
    fn spare_higher_priorities(&mut self) {
        let cache = self.claimant.shares.cache;
        let by_queue = self
            .gangs
            .iter()
            .filter_map(|unit| Some(((unit.queue(), unit.lead()?), unit)));
        for ((queue, lead), mut units) in by_queue.into_group_map() {
            let side = cache.queue_tree()[queue]
                .path
                .get(1)
                .copied()
                .unwrap_or(Branch::Own(queue));
            let mut left = super::share::borrowed_now(cache, side, lead);
            let priority = |unit: &&Unit| unit.charges.iter().map(|own| own.priority).max();
            units.sort_by_key(priority);
            for (place, equals) in units
                .chunk_by(|a, b| priority(a) == priority(b))
                .enumerate()
            {
                for charge in equals.iter().flat_map(|unit| &unit.charges) {
                    if let Some((victim, _)) = self.victims.get_mut(&charge.pod) {
                        victim.tier = i32::from(place > 0 && left == 0);
                        victim.weight += victim.weight * place.min(8) as u64;
                    }
                }
                left = equals
                    .iter()
                    .fold(left, |left, unit| left.saturating_sub(unit.amount(lead)));
            }
        }
    }

    fn running(&self, branch: Branch, pool: PoolId, taken: &Taken) -> u64 {
        let used = self.claimant.shares.cache.ledger().used(branch, pool);
        let taken = taken.get(&(branch, pool)).copied().unwrap_or(0);
        used.of(&[Holding::Running]).saturating_sub(taken)
    }

    fn borrows(&self, charge: &Charge, taken: &Taken) -> bool {
        let tree = self.claimant.shares.cache.queue_tree();
        let (_, theirs) = tree.parting(self.claimant.demand.queue, charge.queue);
        borrows(tree, charge, theirs, |branch, pool| {
            self.running(branch, pool, taken)
        })
    }

    /// Why these pods may go, after others have `taken` so much.
    fn ground(&self, unit: &Unit, taken: &Taken) -> Option<Ground> {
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
        if is_backfill && unit.has_overrun {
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
        if unit.has_waited || demand.lead != Some(lead) || tree.weight(our_side) == 0 {
            return None;
        }
        // A queue that is behind gets one such start at a time, or its large gangs would take the whole cluster.
        let is_its_turn = shares.is_not_behind(demand, unit.queue());
        if is_backfill && (is_its_turn || !self.has_had_its_turn || self.claimant.is_short) {
            return Some(Ground::Backfill);
        }
        // The loser must keep at least the winner's share, so it can never take the room back.
        let left = |pool| {
            self.running(their_side, pool, taken)
                .saturating_sub(unit.amount(pool))
        };
        let theirs_after = share(
            cache,
            their_side,
            lead,
            borrowed(cache, their_side, lead, left),
        );
        (is_its_turn && share_with(cache, our_side, lead, demand) <= theirs_after)
            .then_some(Ground::FairShare)
    }

    /// Each of the pods with the ground on which it may go beside the others, or `None`. The smallest go first, since
    /// only the last may take a queue below its guarantee. With `as_wholes`, a gang's pods count as all that it has.
    fn judge(&self, pods: &[PodId], as_wholes: bool) -> Vec<(PodId, Option<Ground>)> {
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
        for (is_whole, unit) in units.sorted_by_key(|(_, unit)| unit.size()) {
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

    fn illegal(&self, pods: &[PodId], as_wholes: bool) -> impl Iterator<Item = PodId> + use<> {
        let verdicts = self.judge(pods, as_wholes).into_iter();
        verdicts.filter_map(|(pod, ground)| ground.is_none().then_some(pod))
    }

    /// Those of the pods that are too many for their queue even on their own node.
    fn too_many_on_a_node(&self, pods: &[PodId]) -> Vec<PodId> {
        let cache = self.claimant.shares.cache;
        let by_node = pods
            .iter()
            .copied()
            .into_group_map_by(|pod| cache.node_of(&cache[*pod]));
        let crowded = by_node.values().filter(|pods| pods.len() > 1);
        crowded.flat_map(|pods| self.illegal(pods, true)).collect()
    }

    pub fn pods(&self) -> Vec<PodId> {
        self.victims.keys().copied().sorted().collect()
    }

    /// The pods that need not be waited for: each node could be cleared of them.
    pub fn evictable(&self) -> Vec<PodId> {
        let mut pods = self.pods();
        let staying: FxHashSet<PodId> = self.too_many_on_a_node(&pods).into_iter().collect();
        pods.retain(|pod| !staying.contains(pod));
        pods
    }
}

impl Eligibility for Claim<'_> {
    fn victim(&self, pod: PodId) -> Option<Victim> {
        self.victims.get(&pod).map(|(victim, _)| *victim)
    }

    fn refuse(&self, victims: &[PodId], candidates: &[PodId], round: usize) -> Vec<PodId> {
        let illegal = self.illegal(victims, false).collect_vec();
        if illegal.is_empty() {
            return illegal;
        }
        let too_many = self.too_many_on_a_node(candidates);
        if !too_many.is_empty() {
            return too_many;
        }
        if round < PATIENT_ROUNDS {
            return illegal;
        }
        let queue_of = |pod: &PodId| Some(self.gangs[self.victims.get(pod)?.1?].queue());
        let spent: BTreeSet<_> = illegal.iter().map(queue_of).collect();
        let kept: FxHashSet<&PodId> = victims
            .iter()
            .filter(|pod| !illegal.contains(pod))
            .collect();
        let others = candidates
            .iter()
            .filter(|pod| spent.contains(&queue_of(pod)) && !kept.contains(pod));
        others.copied().collect()
    }

    fn ground(&self, victims: &[PodId]) -> Ground {
        let grounds = self
            .judge(victims, false)
            .into_iter()
            .filter_map(|(_, own)| own);
        let counts = grounds.counts().into_iter();
        let commonest = counts.min_by_key(|&(ground, count)| (Reverse(count), ground));
        commonest.map_or(Ground::Priority, |(ground, _)| ground)
    }
}

//! Which running gangs a blocked gang may evict, in a cluster with Queues.

mod grounds;
mod unit;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use rustc_hash::{FxHashMap, FxHashSet};

use self::grounds::Taken;
pub use self::grounds::borrows;
use self::unit::Unit;
use super::demand::Demand;
use super::share::{Shares, borrowed_now};
use crate::model::charge;
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::cache::pod::PodId;
use crate::scheduler::cache::queues::{Branch, Holding, PoolId};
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
    /// When it chose those nodes.
    pub reserved_at: Option<Timestamp>,
    pub waits_since: Timestamp,
}

impl Claimant<'_> {
    fn shrinks_until(&self, branch: Branch, lead: PoolId) -> Option<Timestamp> {
        let until = self
            .shares
            .history
            .turnover
            .shrinks_until(branch, lead, self.waits_since);
        until.filter(|time| self.shares.now < *time)
    }

    fn was_passed_by(&self, pod: PodId) -> bool {
        let bound_at = self.shares.cache[pod].bound_at.unwrap_or(self.shares.now);
        self.since.is_some_and(|since| bound_at >= since)
    }
}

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
        // An equal gang makes way for its room, and not to bring the queue within its guarantee.
        let may_evict_equals = demand.is_pinned
            || claimant
                .within
                .is_none_or(|own| demand.is_covered_by(cache, own));
        let (mut suspects, mut lower) = (Vec::new(), Vec::new());
        for (node, charges) in cache.ledger().charges() {
            for charge in charges.iter().filter(|own| own.holding == Holding::Running) {
                let pod = &cache[charge.pod];
                let is_late = claimant.was_passed_by(charge.pod);
                if charge.queue == demand.queue {
                    claim.has_had_its_turn |= pod.has_waited();
                    if charge.priority < demand.priority {
                        lower.push(charge);
                    } else if is_late && may_evict_equals {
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
        let charges = gang.pods.iter().filter_map(charge);
        let charges = charges
            .filter(|own| own.holding == Holding::Running)
            .collect_vec();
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
        let is_late = since
            .max(self.claimant.reserved_at)
            .is_some_and(|since| gang.started(now) >= since);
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
        let their_side = cache
            .queue_tree()
            .parting(demand.queue, unit.queue())
            .1
            .last();
        let shrinks_until = their_side
            .zip(unit.lead())
            .and_then(|(side, lead)| self.claimant.shrinks_until(*side, lead));
        let later = [safe_until, end, shrinks_until]
            .into_iter()
            .flatten()
            .filter(|time| *time > now);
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
        for charge in may_go {
            let lead = charge.lead().map(|lead| {
                charge.amount(lead) / charge::scale(&cache.queue_tree()[lead].resource)
            });
            let victim = Victim::of_work(lead.unwrap_or(0), gang, now);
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
            let mut left = borrowed_now(cache, side, lead);
            let priority = |unit: &&Unit| unit.charges.iter().map(|own| own.priority).max();
            units.sort_by_key(priority);
            let levels = units
                .chunk_by(|a, b| priority(a) == priority(b))
                .collect_vec();
            // The claimant's own equals go only where other queues' borrowers are not enough.
            let is_last_resort =
                queue == self.claimant.demand.queue && self.claimant.within.is_some();
            for (place, equals) in levels.iter().enumerate() {
                for charge in equals.iter().flat_map(|unit| &unit.charges) {
                    if let Some((victim, _)) = self.victims.get_mut(&charge.pod) {
                        victim.tier = i32::from(is_last_resort || (place > 0 && left == 0));
                        victim.weight /= (levels.len() - place).min(8) as u64;
                    }
                }
                left = equals
                    .iter()
                    .fold(left, |left, unit| left.saturating_sub(unit.amount(lead)));
            }
        }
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

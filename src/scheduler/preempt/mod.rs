//! Whom a blocked gang evicts: the lowest tier of eligible pods that makes room for it, and then the cheapest.

mod consolidate;
mod eligibility;
mod instances;
mod obstacles;
mod running;
mod victims;

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use rustc_hash::FxHashSet;

pub use self::consolidate::Consolidation;
pub use self::eligibility::{Eligibility, LowerPriority, Victim};
pub use self::obstacles::{
    POD_COST, Places, is_stuck, minimum, place_without, reprieve, set_costs, stuck_at,
};
pub use self::running::RunningGang;
use self::victims::{Candidates, over_budget};
use super::cache::When;
use super::cache::pod::PodId;
use super::order::GangId;
use super::place::{Assignment, PlacementRequest, Txn, search};

/// The most plans that one search for victims spends on each of its refinements.
const TRIES: usize = 64;

/// Which pods may be evicted.
pub struct VictimPolicy<'a> {
    pub preemptor: &'a GangId,
    pub eligible: &'a dyn Eligibility,
    /// Pods whose eviction was refused, by UID, and until when they are not chosen again.
    pub eviction_backoff: &'a HashMap<String, Timestamp>,
    pub now: Timestamp,
}

pub struct Preemption {
    pub victims: Vec<PodId>,
    pub assignments: Vec<Assignment>,
}

struct VictimSearch<'a> {
    request: &'a PlacementRequest<'a>,
    /// Terminating pods, whose room comes free without an eviction.
    leaving: &'a [PodId],
    candidates: Candidates<'a>,
}

pub fn preempt<'a>(
    request: &'a PlacementRequest<'a>,
    policy: &VictimPolicy,
    leaving: &'a [PodId],
) -> Option<Preemption> {
    // Room that is being cleared already, perhaps by the last leader, needs no more victims.
    if !leaving.is_empty()
        && let Some(assignments) = place_without(request, leaving.iter().copied())
    {
        return Some(Preemption {
            victims: Vec::new(),
            assignments,
        });
    }
    let mut search = VictimSearch {
        request,
        leaving,
        candidates: Candidates::new(request, policy),
    };
    let tiers = search.candidates.tiers();
    // Whether the highest is enough shows in the search itself.
    let (_, lower) = tiers.split_last()?;
    let lowest_enough =
        lower.partition_point(|&ceiling| !search.fits(&search.candidates.up_to(ceiling)));

    let mut ceilings = tiers[lowest_enough..].iter().copied();
    let mut ceiling = ceilings.next()?;
    for round in 0..TRIES {
        if round == TRIES / 8 {
            // A budget that covers many nodes would take a round for each.
            let beyond = over_budget(request.cache, &search.candidates.up_to(i32::MAX));
            search.candidates.protect(&beyond);
        }
        let Some(victims) = search.victims(ceiling) else {
            ceiling = ceilings.next().filter(|_| !request.budget.is_exhausted())?;
            continue;
        };
        let mut protected = [
            over_budget(request.cache, &victims),
            search.candidates.indivisible(&victims, ceiling),
        ]
        .concat();
        if protected.is_empty() {
            protected = policy
                .eligible
                .refuse(&victims, &search.candidates.up_to(i32::MAX), round);
        }
        if protected.is_empty() {
            let assignments = place_without(request, leaving.iter().chain(&victims).copied())?;
            return Some(Preemption {
                victims,
                assignments,
            });
        }
        search.candidates.protect(&protected);
    }
    None
}

impl VictimSearch<'_> {
    fn fits(&self, victims: &[PodId]) -> bool {
        place_without(self.request, self.leaving.iter().chain(victims).copied()).is_some()
    }

    /// The fewest pods of at most this tier that were found to make room.
    fn victims(&self, ceiling: i32) -> Option<Vec<PodId>> {
        let mut removable = self.candidates.up_to(ceiling);
        let victims = self.victims_among(&removable, ceiling)?;
        // Any one member of an elastic gang is cheap, but one too many costs them all.
        let essential = self.candidates.essential_members(&victims);
        if essential.is_empty() {
            return Some(victims);
        }
        removable.retain(|pod| !essential.contains(pod));
        let fewer = self
            .victims_among(&removable, ceiling)
            .filter(|others| others.len() < victims.len());
        Some(fewer.unwrap_or(victims))
    }

    fn victims_among(&self, removable: &[PodId], ceiling: i32) -> Option<Vec<PodId>> {
        let request = self.request;
        let mut txn = Txn::new(request, When::Eventually);
        txn.remove_pods(self.leaving.iter().copied());
        set_costs(&mut txn, removable, |pod| {
            self.candidates.cost(pod, request.need)
        });
        if !search(&mut txn).is_enough {
            return None;
        }
        let places = obstacles::minimum(&txn)
            .iter()
            .map(|assignment| (assignment.member, assignment.node))
            .collect_vec();

        let mut victims = self.reprieve(&places, removable, &[])?;
        // A gang that loses more than its spare members goes whole, which may make other victims needless.
        let along = self.candidates.along_with(&victims, ceiling);
        if !along.is_empty() {
            let going: FxHashSet<PodId> = along.iter().copied().collect();
            victims.retain(|pod| !going.contains(pod));
            victims = [self.reprieve(&places, &victims, &along)?, along].concat();
        }

        // The costs see one node at a time, and can miss that one gang frees all that is needed.
        let smaller = self
            .candidates
            .whole_gangs(ceiling)
            .filter(|live| {
                live.len() < victims.len()
                    && self.candidates.weight(live) < self.candidates.weight(&victims)
            })
            .sorted_by_key(|live| live.len());
        let mut smaller = smaller
            .take(TRIES / (1 + request.members.len() / 64))
            .take_while(|_| !request.budget.is_low());
        Some(
            smaller
                .find(|live| self.fits(live))
                .map_or(victims, <[PodId]>::to_vec),
        )
    }

    /// Those of the pods that hold the cheapest places for the members' MIG instances. They are let off last.
    fn under_instances(&self, places: &Places, pods: &[PodId], gone: &[PodId]) -> FxHashSet<PodId> {
        let (request, cache) = (self.request, self.request.cache);
        let by_node = places
            .iter()
            .map(|(member, node)| (*node, *member))
            .filter(|(node, _)| instances::are_cut_on(cache, *node))
            .into_group_map();
        if by_node.is_empty() {
            return FxHashSet::default();
        }
        let is_on_those_nodes = |pod: &&PodId| {
            cache
                .node_of(&cache[**pod])
                .is_some_and(|node| by_node.contains_key(&node))
        };
        let costs = pods
            .iter()
            .filter(is_on_those_nodes)
            .map(|pod| (*pod, self.candidates.cost(*pod, request.need)));
        let prices: HashMap<PodId, u64> = costs.chain(gone.iter().map(|pod| (*pod, 0))).collect();
        let cheapest = by_node.into_iter().filter_map(|(node, members)| {
            let requests = &request.sets[request.members[members[0]].set].requests;
            instances::cheapest_room(cache, node, requests, members.len() as u64, |pod| {
                prices.get(&pod).copied()
            })
        });
        cheapest.flat_map(|(pods, _)| pods).collect()
    }

    /// Those of the pods that the places cannot do without, given that the `going` ones go.
    fn reprieve(&self, places: &Places, pods: &[PodId], going: &[PodId]) -> Option<Vec<PodId>> {
        let mut pods = self.candidates.dearest_first(pods, self.request.need);
        let gone = [self.leaving, going].concat();
        let in_the_way = self.under_instances(places, &pods, &gone);
        pods.sort_by_key(|pod| in_the_way.contains(pod));
        let mut needed = reprieve(self.request, places, &pods, &gone);
        if !self.request.is_entangled() {
            return Some(needed);
        }
        // Spread and minResources can need a pod gone that is in no member's way. Halving finds each such pod.
        let chosen: BTreeSet<PodId> = needed.iter().copied().collect();
        let spared = pods
            .into_iter()
            .filter(|pod| !chosen.contains(pod))
            .collect_vec();
        let mut suspects = &spared[..];
        for _ in 0..TRIES {
            let fits_without = |more: &[PodId]| self.fits(&[&needed, going, more].concat());
            if fits_without(&[]) {
                return Some(needed);
            }
            let starts = (0..suspects.len()).collect_vec();
            let culprit = starts
                .partition_point(|&start| fits_without(&suspects[start..]))
                .checked_sub(1)?;
            needed.push(suspects[culprit]);
            suspects = &suspects[culprit + 1..];
        }
        None
    }
}

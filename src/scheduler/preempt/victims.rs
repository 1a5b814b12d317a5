//! The pods that a gang may evict, and what evicting each would cost.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::obstacles::{POD_COST, relief};
use super::{Victim, VictimPolicy};
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::pod::PodId;
use crate::scheduler::gang::GangView;
use crate::scheduler::order::GangId;
use crate::scheduler::place::PlacementRequest;

/// A gang that could lose members.
struct VictimGang {
    /// In the order in which they go: the lowest priority first, then the highest rank.
    live: Vec<PodId>,
    /// How many it can lose and stay whole.
    spare: usize,
    /// The members from this place on are never among those.
    replaceable: usize,
    /// The highest tier among them, if all of them may be evicted.
    whole: Option<i32>,
}

impl VictimGang {
    fn can_spare(&self, place: usize) -> bool {
        self.spare > 0 && place < self.replaceable
    }

    fn goes_whole(&self, ceiling: i32) -> bool {
        self.whole.is_some_and(|highest| highest <= ceiling)
    }
}

pub struct Candidates<'a> {
    cache: &'a Cache,
    pods: Vec<PodId>,
    eligible: FxHashMap<PodId, Victim>,
    tiers: Vec<i32>,
    gangs: Vec<VictimGang>,
    /// A member's gang, and its place in that gang's order.
    membership: FxHashMap<PodId, (usize, usize)>,
}

impl VictimPolicy<'_> {
    fn allows(&self, cache: &Cache, id: PodId) -> Option<Victim> {
        let (victim, pod) = (self.eligible.victim(id)?, &cache[id]);
        let backoff = self.eviction_backoff.get(&pod.uid);
        let can_go = pod.is_active()
            && pod.bound().is_some()
            && !cache.is_permanent(pod)
            && !cache.is_doomed(pod)
            && backoff.is_none_or(|until| *until <= self.now);
        can_go.then_some(victim)
    }
}

/// Those of the pods that disruption budgets would not let go, if the earlier ones went.
pub fn over_budget(cache: &Cache, pods: &[PodId]) -> Vec<PodId> {
    let (mut used, mut protected) = (HashMap::new(), Vec::new());
    for &id in pods {
        let pod = &cache[id];
        let may_go = match cache
            .budgets(&pod.key.namespace)
            .filter(|(_, budget)| budget.covers(pod))
            .at_most_one()
        {
            Ok(None) => true,
            Ok(Some((_, budget))) if !pod.ready && budget.lets_unready_go => true,
            Ok(Some((name, budget))) => {
                let count = used.entry((&pod.key.namespace, name)).or_insert(0);
                *count += 1;
                *count <= budget.allowed
            }
            // The API server evicts no pod that two budgets cover.
            Err(_) => false,
        };
        if !may_go {
            protected.push(id);
        }
    }
    protected
}

impl<'a> Candidates<'a> {
    pub fn new(request: &PlacementRequest<'a>, policy: &VictimPolicy) -> Self {
        let cache = request.cache;
        let own: BTreeSet<PodId> = cache.members(policy.preemptor).collect();
        let is_needed = request.must_be_near();
        let allowed = cache
            .pods()
            .filter_map(|(id, _)| Some((id, policy.allows(cache, id)?)));
        let eligible: FxHashMap<PodId, Victim> = allowed.collect();
        let is_candidate = |id: PodId| {
            eligible.contains_key(&id)
                && !own.contains(&id)
                && !is_needed(&cache[id])
                && over_budget(cache, &[id]).is_empty()
        };
        let pods = cache
            .pods()
            .map(|(id, _)| id)
            .filter(|id| is_candidate(*id))
            .collect_vec();
        let tiers = pods
            .iter()
            .map(|pod| eligible[pod].tier)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect();

        let (mut gangs, mut membership) = (Vec::new(), FxHashMap::default());
        for pod in &pods {
            if membership.contains_key(pod) {
                continue;
            }
            let Some(id @ GangId::Group(_)) = cache[*pod].gang() else {
                continue;
            };
            let gang = GangView::of(cache, &id);
            let irreplaceable = gang.irreplaceable();
            let staying = gang.live.iter().filter(|member| !cache.is_doomed(member));
            let in_order = staying.sorted_by_key(|member| {
                (
                    irreplaceable.contains(&member.id),
                    member.priority,
                    Reverse((member.tier, member.rank, &member.key)),
                )
            });
            let live = in_order.map(|member| member.id).collect_vec();
            membership.extend(
                live.iter()
                    .enumerate()
                    .map(|(place, pod)| (*pod, (gangs.len(), place))),
            );
            let tiers: Option<Vec<i32>> = live
                .iter()
                .map(|pod| Some(eligible.get(pod)?.tier))
                .collect();
            let is_divisible = !gang
                .composition
                .source
                .is_some_and(|group| group.is_indivisible);
            let least = gang.min_member().filter(|_| is_divisible);
            let replaceable = live
                .iter()
                .filter(|pod| !irreplaceable.contains(pod))
                .count();
            gangs.push(VictimGang {
                spare: live
                    .len()
                    .saturating_sub(least.unwrap_or(usize::MAX))
                    .min(replaceable),
                replaceable,
                whole: tiers
                    .and_then(|all| all.into_iter().max())
                    .filter(|_| over_budget(cache, &live).is_empty()),
                live,
            });
        }
        Self {
            cache,
            pods,
            eligible,
            tiers,
            gangs,
            membership,
        }
    }

    /// The lowest first.
    pub fn tiers(&self) -> Vec<i32> {
        self.tiers.clone()
    }

    fn victim(&self, pod: PodId) -> Victim {
        self.eligible
            .get(&pod)
            .copied()
            .unwrap_or(Victim::of_tier(i32::MAX))
    }

    pub fn weight(&self, pods: &[PodId]) -> u64 {
        pods.iter().map(|pod| self.victim(*pod).weight).sum()
    }

    fn gang_of(&self, pod: PodId) -> Option<(&VictimGang, usize)> {
        self.membership
            .get(&pod)
            .map(|&(gang, place)| (&self.gangs[gang], place))
    }

    /// The pods that can go without any of a higher tier going too.
    pub fn up_to(&self, ceiling: i32) -> Vec<PodId> {
        let can_go = |pod: PodId| {
            self.gang_of(pod)
                .is_none_or(|(gang, place)| gang.can_spare(place) || gang.goes_whole(ceiling))
        };
        self.pods
            .iter()
            .copied()
            .filter(|&pod| self.victim(pod).tier <= ceiling && can_go(pod))
            .collect()
    }

    /// Spare members are cheapest. A gang's other members bring their gang along, which `need` members can share.
    pub fn cost(&self, pod: PodId, need: usize) -> u64 {
        const STEP: u64 = POD_COST >> 10;
        let Victim { tier, weight } = self.victim(pod);
        let tier = self.tiers.partition_point(|&other| other < tier).min(255) as u64;
        let base = match self.gang_of(pod) {
            Some((gang, place)) if gang.can_spare(place) => {
                POD_COST - STEP + (place as u64).min(STEP - 1)
            }
            Some((gang, _)) => POD_COST * gang.live.len().div_ceil(need) as u64,
            None => POD_COST,
        };
        base * weight / Victim::USUAL_WEIGHT + tier * STEP
    }

    pub fn dearest_first(&self, pods: &[PodId], need: usize) -> Vec<PodId> {
        let order = |&pod: &PodId| {
            let (entry, cost) = (&self.cache[pod], self.cost(pod, need));
            let is_spare = self
                .gang_of(pod)
                .is_some_and(|(gang, place)| gang.can_spare(place));
            (
                Reverse(cost.div_ceil(POD_COST / 2) / 4),
                Reverse(self.victim(pod).tier),
                is_spare,
                // Of two that free as much, the one with more work to lose is let off.
                relief(entry),
                Reverse(cost),
                &entry.key,
            )
        };
        pods.iter().copied().sorted_by_cached_key(order).collect()
    }

    /// The gangs that these victims leave short of their minimum, each with its victims.
    fn broken(&self, victims: &[PodId]) -> impl Iterator<Item = (&VictimGang, Vec<PodId>)> {
        let mut by_gang: BTreeMap<usize, Vec<PodId>> = BTreeMap::new();
        for pod in victims {
            if let Some((gang, _)) = self.membership.get(pod) {
                by_gang.entry(*gang).or_default().push(*pod);
            }
        }
        by_gang
            .into_iter()
            .map(|(gang, own)| (&self.gangs[gang], own))
            .filter(|(gang, own)| {
                own.len() > gang.spare
                    || own
                        .iter()
                        .any(|pod| !gang.can_spare(self.membership[pod].1))
            })
    }

    /// All the members of those gangs, where they can go whole.
    pub fn along_with(&self, victims: &[PodId], ceiling: i32) -> Vec<PodId> {
        self.broken(victims)
            .filter(|(gang, _)| gang.goes_whole(ceiling))
            .flat_map(|(gang, _)| gang.live.clone())
            .collect()
    }

    /// The members that make up the minimum of each such gang that has others to spare.
    pub fn essential_members(&self, victims: &[PodId]) -> BTreeSet<PodId> {
        let elastic = self.broken(victims).filter(|(gang, _)| gang.spare > 0);
        elastic
            .flat_map(|(gang, _)| gang.live[gang.spare..].iter().copied())
            .collect()
    }

    /// Victims beyond the spare members of gangs that cannot go whole.
    pub fn indivisible(&self, victims: &[PodId], ceiling: i32) -> Vec<PodId> {
        let broken = self
            .broken(victims)
            .filter(|(gang, _)| !gang.goes_whole(ceiling));
        broken
            .flat_map(|(gang, own)| {
                let spare = own
                    .iter()
                    .filter(|pod| gang.can_spare(self.membership[pod].1))
                    .count();
                own.into_iter()
                    .sorted_by_key(|pod| self.membership[pod])
                    .skip(spare.min(gang.spare))
            })
            .collect()
    }

    pub fn whole_gangs(&self, ceiling: i32) -> impl Iterator<Item = &[PodId]> {
        self.gangs
            .iter()
            .filter(move |gang| gang.goes_whole(ceiling))
            .map(|gang| &gang.live[..])
    }

    /// Takes these pods out of the search. Their gangs can then no longer go whole.
    pub fn protect(&mut self, pods: &[PodId]) {
        let protected: BTreeSet<&PodId> = pods.iter().collect();
        self.pods.retain(|pod| !protected.contains(pod));
        for (gang, _) in pods.iter().filter_map(|pod| self.membership.get(pod)) {
            self.gangs[*gang].whole = None;
        }
    }
}

//! Where a blocked gang could go if pods left: which nodes to reserve, and whom to preempt.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use k8s_openapi::jiff::Timestamp;

use super::problem::{Absent, Problem, Tolls};
use crate::api::key::Key;
use crate::cluster::gang::{GangId, Pod};
use crate::cluster::index::Cache;
use crate::cluster::pod::PodEntry;
use crate::model::constraints::selector_matches;
use crate::model::planner::{Seat, fit};

/// The most plans that one search for victims spends on each of its refinements.
const TRIES: usize = 64;
/// A toll's unit. The victims' priorities count in fractions of it.
const POD: u64 = 1 << 20;

impl<'a> Problem<'a> {
    /// The seats that would make the gang whole, without these pods.
    pub fn seats_without(&self, absent: &Absent, tolls: &Tolls) -> Option<Vec<Seat>> {
        let mut seats = self.plan(absent, tolls).seats;
        // No one makes way for members beyond the minimum.
        seats.truncate(self.missing);
        (seats.len() == self.missing).then_some(seats)
    }

    fn placed(&self) -> impl Iterator<Item = Pod<'a>> + use<'a> {
        self.index
            .pods
            .iter()
            .filter(|(_, pod)| pod.placed.is_some() && !pod.finished())
    }

    pub fn leaving(&self) -> Absent<'a> {
        self.placed()
            .filter(|(_, pod)| pod.terminating)
            .map(|(key, _)| key)
            .collect()
    }

    /// The seats that are nearest to being free, if the gang would fit once every pod that can end has ended.
    pub fn eventual_seats(&self, own: &GangId) -> Option<Vec<Seat>> {
        let passing: Vec<Pod> = self
            .placed()
            .filter(|(key, pod)| !pod.permanent && pod.gang(key).as_ref() != Some(own))
            .collect();
        let tolls = self.tolls(&passing, &Absent::new(), |pod| {
            if pod.1.terminating { 0 } else { POD }
        });
        self.seats_without(&passing.iter().map(|(key, _)| *key).collect(), &tolls)
    }

    /// Pods whose end would free these seats. No one of them can be spared.
    pub fn in_the_way(&self, seats: &[Seat], own: &GangId) -> Vec<&'a Key> {
        let nodes: BTreeSet<&str> = seats.iter().map(|seat| &*seat.node).collect();
        let on_node = |node: &str| {
            let here: Vec<&Seat> = seats.iter().filter(|seat| seat.node == node).collect();
            let pods = self
                .index
                .nodes
                .get(node)
                .into_iter()
                .flat_map(|entry| &entry.pods);
            let passing = |key: &&Key| {
                self.index
                    .pods
                    .get(*key)
                    .is_some_and(|pod| !pod.permanent && pod.gang(key).as_ref() != Some(own))
            };
            let mut needed: Vec<&Key> = pods.filter(passing).collect();
            let mut absent: Absent = needed.iter().copied().collect();
            needed.retain(|key| {
                absent.remove(key) && !self.holds(node, &here, &absent) && absent.insert(key)
            });
            needed
        };
        nodes.into_iter().flat_map(on_node).collect()
    }

    /// For each node, about what must go for each member that it could then take.
    fn tolls(
        &self,
        removable: &[Pod<'a>],
        gone: &Absent,
        cost: impl Fn(Pod<'a>) -> u64,
    ) -> Tolls<'a> {
        let demands = self.members.iter().map(|((_, pod), _)| &*pod.requests);
        let Some(lead) =
            demands.max_by_key(|requests| (requests.accelerators(), requests.total.get("cpu")))
        else {
            return Tolls::new();
        };
        let mut by_node: HashMap<&str, Vec<Pod>> = HashMap::new();
        for &pod in removable {
            by_node
                .entry(pod.1.occupies().unwrap_or_default())
                .or_default()
                .push(pod);
        }
        let toll = |(node, mut pods): (&'a str, Vec<Pod<'a>>)| {
            let free = self
                .index
                .eventual_room(node, &|key| {
                    !gone.contains(key) && !self.overruled.contains(key)
                })
                .free;
            let holds = |leaving: &[Pod]| {
                let room = |name| {
                    leaving.iter().fold(free.get(name), |sum, (_, pod)| {
                        sum.saturating_add(pod.requests.total.get(name))
                    })
                };
                lead.total
                    .iter()
                    .map(|(name, each)| room(name) / each)
                    .min()
                    .unwrap_or(0)
            };
            let members = holds(&pods).min(self.missing as u64).max(1);
            pods.sort_by_key(|&pod| (cost(pod), Reverse(relief(pod.1)), pod.0));
            let prefixes = (0..=pods.len()).map(|length| &pods[..length]);
            let ways = prefixes
                .filter(|way| holds(way) >= members)
                .take(1)
                .chain(pods.chunks(1).filter(|one| holds(one) >= members));
            (
                node,
                ways.map(|way| way.iter().map(|&pod| cost(pod)).sum::<u64>())
                    .min()
                    .unwrap_or(0)
                    / members,
            )
        };
        by_node.into_iter().map(toll).collect()
    }

    /// Whether these seats on one node would hold without the absent pods.
    fn holds(&self, node: &str, seats: &[&Seat], absent: &Absent) -> bool {
        let mut room = self.index.eventual_room(node, &|key| {
            !absent.contains(key) && !self.overruled.contains(key)
        });
        let Some(node) = self.index.nodes.get(node).and_then(|entry| entry.node()) else {
            return false;
        };
        seats.iter().all(|seat| {
            let ((_, pod), _) = self.members[seat.member];
            let domain = pod.domain.as_ref().map(|link| &link.key);
            fit::room_for(&pod.requests, domain, node, &room)
                .map(|gpus| fit::take(&pod.requests, domain, &gpus, &mut room))
                .is_ok()
        })
    }
}

fn relief(pod: &PodEntry) -> (u64, u64) {
    (pod.requests.accelerators(), pod.requests.total.get("cpu"))
}

/// A gang that could lose members.
struct Prey<'a> {
    live: Vec<Pod<'a>>,
    /// How many it can lose and stay whole.
    elastic: usize,
    /// Whether all of it may be evicted.
    whole: bool,
}

pub struct Preemption<'a> {
    pub victims: Vec<Pod<'a>>,
    pub seats: Vec<Seat>,
}

struct Hunt<'p, 'a> {
    problem: &'p Problem<'a>,
    leaving: Absent<'a>,
    candidates: Vec<Pod<'a>>,
    gangs: HashMap<GangId, Prey<'a>>,
}

/// The fewest pods of lower priority that were found to make room for the whole gang.
pub fn preempt<'a>(problem: &Problem<'a>, own: &GangId, now: Timestamp) -> Option<Preemption<'a>> {
    let (index, leaving) = (problem.index, problem.leaving());
    let lower = |&(key, pod): &Pod| {
        pod.priority < problem.priority
            && index
                .shielded
                .get(&pod.uid)
                .is_none_or(|until| *until <= now)
            && !pod.permanent
            && pod.bound().is_some()
            && pod.gang(key).as_ref() != Some(own)
    };
    // Room that is being cleared already, perhaps by the last leader, needs no more victims.
    if problem.placed().any(|pod| pod.1.terminating && lower(&pod))
        && let Some(seats) = problem.seats_without(&leaving, &Tolls::new())
    {
        return Some(Preemption {
            victims: Vec::new(),
            seats,
        });
    }
    let mut candidates: Vec<Pod> = problem
        .placed()
        .filter(|pod| !pod.1.terminating && lower(pod) && over_budget(index, &[*pod]).is_empty())
        .collect();
    candidates.sort_by_key(|(key, _)| *key);
    let ids: BTreeSet<GangId> = candidates
        .iter()
        .filter_map(|(key, pod)| pod.gang(key))
        .filter(|id| matches!(id, GangId::Group(_)))
        .collect();
    let prey = |id: GangId| {
        let census = index.census(&id);
        let minimum = index
            .spec(&id, &census)
            .map_or(usize::MAX, |spec| spec.min_member as usize);
        let whole = census.live.iter().all(lower) && over_budget(index, &census.live).is_empty();
        (
            id,
            Prey {
                elastic: census.live.len().saturating_sub(minimum),
                whole,
                live: census.live,
            },
        )
    };
    let mut hunt = Hunt {
        problem,
        leaving,
        candidates,
        gangs: ids.into_iter().map(prey).collect(),
    };
    hunt.candidates.retain(|&(key, pod)| {
        pod.gang(key)
            .and_then(|id| hunt.gangs.get(&id))
            .is_none_or(|gang| gang.whole || gang.elastic > 0)
    });
    for _ in 0..TRIES {
        let victims = hunt.victims()?;
        let protected: Absent = over_budget(index, &victims)
            .into_iter()
            .chain(hunt.indivisible(&victims))
            .collect();
        if protected.is_empty() {
            let seats = problem.seats_without(&hunt.absent(&victims), &Tolls::new())?;
            return Some(Preemption { victims, seats });
        }
        hunt.candidates.retain(|(key, _)| !protected.contains(key));
        hunt.gangs.values_mut().for_each(|gang| {
            gang.whole &= !gang.live.iter().any(|(key, _)| protected.contains(key))
        });
    }
    None
}

/// Those of the pods that disruption budgets would not let go, if the earlier ones went.
fn over_budget<'a>(index: &Cache, pods: &[Pod<'a>]) -> Vec<&'a Key> {
    let covered = index
        .budgets
        .iter()
        .flat_map(|(budget, (selector, allowed))| {
            let own = pods.iter().filter(|(key, pod)| {
                key.namespace == budget.namespace && selector_matches(selector, &pod.labels)
            });
            own.skip(*allowed).map(|(key, _)| *key)
        });
    covered.collect()
}

impl<'a> Hunt<'_, 'a> {
    fn prey(&self, (key, pod): Pod) -> Option<&Prey<'a>> {
        self.gangs.get(&pod.gang(key)?)
    }

    fn absent(&self, victims: &[Pod<'a>]) -> Absent<'a> {
        victims
            .iter()
            .map(|(key, _)| *key)
            .chain(self.leaving.iter().copied())
            .collect()
    }

    fn fits(&self, victims: &[Pod<'a>]) -> bool {
        self.problem
            .seats_without(&self.absent(victims), &Tolls::new())
            .is_some()
    }

    /// Elastic members are cheapest. A gang's other members bring their gang along, which several seats can share.
    fn cost(&self, pod: Pod) -> u64 {
        let priority = u64::from(
            pod.1
                .priority
                .max(0)
                .unsigned_abs()
                .checked_ilog2()
                .map_or(0, |bits| bits + 1),
        );
        priority
            + match self.prey(pod) {
                Some(gang) if gang.elastic > 0 => POD - 64,
                Some(gang) => POD * gang.live.len().div_ceil(self.problem.missing) as u64,
                None => POD,
            }
    }

    fn by_gang(&self, victims: &[Pod<'a>]) -> Vec<(&Prey<'a>, Vec<Pod<'a>>)> {
        let mut taken: BTreeMap<GangId, Vec<Pod>> = BTreeMap::new();
        for &(key, pod) in victims {
            if let Some(id) = pod.gang(key) {
                taken.entry(id).or_default().push((key, pod));
            }
        }
        taken
            .into_iter()
            .filter_map(|(id, own)| Some((self.gangs.get(&id)?, own)))
            .filter(|(gang, own)| own.len() > gang.elastic)
            .collect()
    }

    /// Victims beyond the elastic members of gangs that cannot be taken whole.
    fn indivisible(&self, victims: &[Pod<'a>]) -> Vec<&'a Key> {
        let broken = self
            .by_gang(victims)
            .into_iter()
            .filter(|(gang, _)| !gang.whole);
        broken
            .flat_map(|(gang, own)| own.into_iter().skip(gang.elastic).map(|(key, _)| key))
            .collect()
    }

    fn victims(&self) -> Option<Vec<Pod<'a>>> {
        let problem = self.problem;
        let tolls = problem.tolls(&self.candidates, &self.leaving, |pod| self.cost(pod));
        let seats = problem.seats_without(&self.absent(&self.candidates), &tolls)?;
        let mut victims = self.spare(&seats, self.candidates.clone(), &[])?;
        // A gang that loses more than its elastic members goes whole, which may make other victims needless.
        let along: Vec<Pod> = self
            .by_gang(&victims)
            .into_iter()
            .filter(|(gang, _)| gang.whole)
            .flat_map(|(gang, _)| gang.live.clone())
            .collect();
        if !along.is_empty() {
            let going = self.absent(&along);
            victims.retain(|(key, _)| !going.contains(key));
            victims = [self.spare(&seats, victims, &along)?, along].concat();
        }
        // The tolls see one node at a time, and can miss that one gang frees all that is needed.
        let mut smaller: Vec<_> = self
            .gangs
            .iter()
            .filter(|(_, gang)| gang.whole && gang.live.len() < victims.len())
            .collect();
        smaller.sort_by_key(|(id, gang)| (gang.live.len(), *id));
        Some(
            smaller
                .into_iter()
                .take(TRIES)
                .map(|(_, gang)| &gang.live)
                .find(|live| self.fits(live))
                .cloned()
                .unwrap_or(victims),
        )
    }

    /// Lets off every victim that the seats do not need, the dearest first. `None` if that takes too many plans.
    fn spare(
        &self,
        seats: &[Seat],
        mut victims: Vec<Pod<'a>>,
        going: &[Pod<'a>],
    ) -> Option<Vec<Pod<'a>>> {
        let mut by_node: HashMap<&str, Vec<&Seat>> = HashMap::new();
        for seat in seats {
            by_node.entry(&seat.node).or_default().push(seat);
        }
        victims.sort_by_key(|&pod| {
            (
                Reverse(self.cost(pod) / (POD / 2)),
                Reverse(pod.1.priority),
                relief(pod.1),
                Reverse(self.cost(pod)),
                pod.1.rank,
                pod.0,
            )
        });
        let mut absent = self.absent(&[&victims, going].concat());
        let (mut needed, spared): (Vec<Pod>, Vec<Pod>) =
            victims.into_iter().partition(|(key, pod)| {
                absent.remove(key);
                let node = pod.occupies().unwrap_or_default();
                by_node
                    .get(node)
                    .is_some_and(|seats| !self.problem.holds(node, seats, &absent))
                    && absent.insert(key)
            });
        if !self.problem.is_entangled() {
            return Some(needed);
        }
        // Affinity, spread and volumes can need a pod gone that takes no room. Halving finds each such pod.
        let mut suspects = &spared[..];
        for _ in 0..TRIES {
            let fits_without = |more: &[Pod<'a>]| self.fits(&[&needed, going, more].concat());
            if fits_without(&[]) {
                return Some(needed);
            }
            let starts: Vec<usize> = (0..suspects.len()).collect();
            let Some(culprit) = starts
                .partition_point(|&start| fits_without(&suspects[start..]))
                .checked_sub(1)
            else {
                break;
            };
            needed.push(suspects[culprit]);
            suspects = &suspects[culprit + 1..];
        }
        None
    }
}

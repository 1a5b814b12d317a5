//! Orders the nodes for a gang. Seating the members along this order, by rank, spans as few of each
//! preferred label as it can and puts neighbouring ranks near each other.
//!
//! It is only an order: it reckons in members of the largest shape, and the search checks every seat.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::search::Search;
use super::{Candidate, Gang, Member, fit};
use crate::model::constraints::Constraints;
use crate::model::node::Imex;
use crate::model::requests::PodRequests;

use crate::api::pod_group::Placement;

/// How little a member wants a node. Each field outweighs those after it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Dislike {
    pub toll: u64,
    /// Untolerated `PreferNoSchedule` taints, and an IMEX daemon that failed there.
    pub warnings: u64,
    pub weight: i64,
    /// For a member that uses no accelerator, that the node has some.
    pub wasted: u64,
}

impl Dislike {
    /// All but what depends on other pods.
    pub fn of(
        requests: &PodRequests,
        constraints: &Constraints,
        Candidate { node, room, toll }: Candidate,
    ) -> Self {
        Self {
            toll,
            warnings: constraints.soft_taints(node) as u64
                + u64::from(room.imex == Imex::Failed && requests.wants_channel()),
            weight: -constraints.liking(node),
            wasted: (requests.accelerators() == 0 && node.allocatable.accelerators() > 0).into(),
        }
    }

    fn plus(self, other: Self, times: u64) -> Self {
        let add = |sum: u64, each: u64| sum.saturating_add(each.saturating_mul(times));
        let weight = self.weight.saturating_add(
            other
                .weight
                .saturating_mul(times.try_into().unwrap_or(i64::MAX)),
        );
        Self {
            toll: add(self.toll, other.toll),
            warnings: add(self.warnings, other.warnings),
            weight,
            wasted: add(self.wasted, other.wasted),
        }
    }
}

/// Less is better, field by field.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Merit {
    unseated: u64,
    toll: u64,
    /// How many values of each level it uses, widest first.
    spans: Vec<usize>,
    dislike: Dislike,
    /// Pack takes the tightest domain that fits, so that large ones stay whole. Spread takes the roomiest.
    slack: u64,
}

#[derive(Default)]
pub struct Arrangement {
    pub order: Vec<usize>,
    /// How many nodes at the start of the order lie in the label values that were chosen.
    pub chosen: usize,
    pub merit: Merit,
}

struct Spot {
    capacity: u64,
    dislike: Dislike,
}

pub struct Arranger<'a> {
    gang: &'a Gang<'a>,
    nodes: &'a [Candidate<'a>],
    lead: &'a PodRequests,
    spots: Vec<Spot>,
    levels: Vec<&'a str>,
    want: u64,
}

pub fn size(member: &Member) -> (u64, u64, u64) {
    (
        member.requests.accelerators(),
        member.requests.total.get("cpu"),
        member.requests.total.get("memory"),
    )
}

impl<'a> Arranger<'a> {
    pub fn new(gang: &'a Gang<'a>, nodes: &'a [Candidate<'a>], search: &Search) -> Self {
        let lead = (0..gang.members.len())
            .rev()
            .max_by_key(|&member| (!gang.members[member].exempt, size(&gang.members[member])))
            .unwrap_or(0);
        let requests = gang.members[lead].requests;
        let spot = |node: usize| {
            let capacity = search
                .check(lead, node)
                .ok()
                .map_or(0, |_| fit::capacity(requests, nodes[node].room));
            Spot {
                capacity,
                dislike: if capacity > 0 {
                    search.dislike(lead, node)
                } else {
                    Dislike::default()
                },
            }
        };
        let bound = gang.members.iter().filter(|member| !member.exempt);
        let want = match requests.accelerators() {
            0 => bound.count() as u64,
            each => bound
                .fold(0_u64, |sum, member| {
                    sum.saturating_add(member.requests.accelerators())
                })
                .div_ceil(each),
        };
        let mut levels: Vec<&str> = gang.topology.preferred.iter().map(String::as_str).collect();
        levels.extend(
            gang.topology
                .segment
                .iter()
                .map(|segment| &*segment.key)
                .filter(|key| !gang.topology.preferred.iter().any(|level| level == key)),
        );
        let (mut spots, mut want): (Vec<Spot>, _) =
            ((0..nodes.len()).map(spot).collect(), want.max(1));
        // No node counts for more than its even part, so whatever holds the gang has enough nodes too.
        if gang.cover > 1 && gang.topology.segment.is_none() {
            for spot in &mut spots {
                spot.capacity = spot.capacity.saturating_mul(gang.cover as u64).min(want);
            }
            want = want.saturating_mul(gang.cover as u64);
        }
        Self {
            gang,
            nodes,
            lead: requests,
            spots,
            levels,
            want,
        }
    }

    pub fn arrange(&self, inside: &[usize]) -> Arrangement {
        self.level(inside, &self.levels, self.want)
    }

    fn level(&self, inside: &[usize], levels: &[&str], want: u64) -> Arrangement {
        let mut arrangement = match levels.split_first() {
            Some((key, below)) => self.by_label(inside, key, below, want),
            None => self.by_node(inside, want),
        };
        let capacity = self.capacity(inside, levels);
        arrangement.merit.toll = arrangement.merit.dislike.toll;
        arrangement.merit.slack = if self.gang.placement == Placement::Pack {
            capacity
        } else {
            u64::MAX - capacity
        };
        arrangement
    }

    fn groups(&self, inside: &[usize], key: &str) -> BTreeMap<Option<&'a String>, Vec<usize>> {
        let mut groups: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        for &node in inside {
            groups
                .entry(self.nodes[node].node.labels.get(key))
                .or_default()
                .push(node);
        }
        groups
    }

    /// Where segments are still to be cut, only whole ones count.
    fn capacity(&self, inside: &[usize], levels: &[&str]) -> u64 {
        let sum = |nodes: &[usize]| {
            nodes.iter().fold(0_u64, |sum, &node| {
                sum.saturating_add(self.spots[node].capacity)
            })
        };
        match self
            .gang
            .topology
            .segment
            .as_ref()
            .filter(|segment| levels.contains(&&*segment.key) && self.want >= segment.size.into())
        {
            Some(segment) => {
                let labelled = self
                    .groups(inside, &segment.key)
                    .into_iter()
                    .filter(|(value, _)| value.is_some());
                labelled.map(|(_, nodes)| sum(&nodes)).fold(0, |all, one| {
                    all.saturating_add(one - one % u64::from(segment.size.max(1)))
                })
            }
            None => sum(inside),
        }
    }

    /// Values where the gang is already come first. Then the largest, until one can hold all the rest.
    fn by_label(&self, inside: &[usize], key: &str, below: &[&str], want: u64) -> Arrangement {
        let from_here = [&[key], below].concat();
        let group = |(value, nodes): (Option<&String>, Vec<usize>)| {
            let home = value.is_some()
                && self
                    .gang
                    .home
                    .iter()
                    .chain(&self.gang.domain_nodes)
                    .any(|node| node.labels.get(key) == value);
            // Nodes without the label are the last resort.
            (
                (!home, value.is_none()),
                self.capacity(&nodes, &from_here),
                nodes,
            )
        };
        let mut groups: Vec<_> = self.groups(inside, key).into_iter().map(group).collect();
        groups.sort_by_key(|(tier, capacity, _)| (*capacity == 0, *tier, Reverse(*capacity)));
        let merit = Merit {
            unseated: want,
            spans: vec![0; below.len() + 1],
            ..Merit::default()
        };
        let (mut all, mut rest) = (
            Arrangement {
                merit,
                ..Arrangement::default()
            },
            Vec::new(),
        );
        while let Some(&(tier, capacity, _)) = groups
            .first()
            .filter(|(_, capacity, _)| *capacity > 0 && all.merit.unseated > 0)
        {
            let share = capacity.min(all.merit.unseated);
            let rivals = groups
                .iter()
                .take_while(|(own_tier, own, _)| *own_tier == tier && *own >= all.merit.unseated)
                .count()
                .max(1);
            let tries = (0..rivals).map(|at| (at, self.level(&groups[at].2, below, share)));
            let Some((at, best)) = tries.min_by(|a, b| a.1.merit.cmp(&b.1.merit)) else {
                break;
            };
            groups.remove(at);
            all.order.extend(&best.order[..best.chosen]);
            rest.extend(&best.order[best.chosen..]);
            all.merit.unseated -= share;
            all.merit.dislike = all.merit.dislike.plus(best.merit.dislike, 1);
            all.merit
                .spans
                .iter_mut()
                .zip([1].into_iter().chain(best.merit.spans))
                .for_each(|(sum, more)| *sum += more);
        }
        all.chosen = all.order.len();
        all.order.extend(
            rest.into_iter()
                .chain(groups.into_iter().flat_map(|(.., nodes)| nodes)),
        );
        all
    }

    /// Among the nodes that are liked best: the largest, until one can hold all the rest; then the one of those
    /// where the rest waste least. Waste also decides among nodes of one size.
    fn by_node(&self, inside: &[usize], want: u64) -> Arrangement {
        let mut order = inside.to_vec();
        let waste = |index: usize, seats: u64| {
            let Candidate { node, room, .. } = self.nodes[index];
            self.gang.mix.fit(
                self.lead,
                seats.div_ceil(self.gang.cover.max(1) as u64),
                node,
                room,
            )
        };
        order.sort_by_cached_key(|&node| {
            let Spot { capacity, dislike } = self.spots[node];
            let filled = self.gang.placement == Placement::Pack && (1..want).contains(&capacity);
            (
                capacity == 0,
                dislike,
                Reverse(capacity),
                filled.then(|| waste(node, capacity)),
            )
        });
        let mut merit = Merit {
            unseated: want,
            ..Merit::default()
        };
        for at in 0..order.len() {
            let first = &self.spots[order[at]];
            if first.capacity == 0 || merit.unseated == 0 {
                break;
            }
            if self.gang.placement == Placement::Pack {
                let holds_rest = |&other: &usize| {
                    self.spots[order[other]].dislike == first.dislike
                        && self.spots[order[other]].capacity >= merit.unseated
                };
                let tightness =
                    |&other: &usize| (waste(order[other], merit.unseated), order[other]);
                let tightest = (at..order.len())
                    .take_while(holds_rest)
                    .min_by_key(tightness)
                    .unwrap_or(at);
                order[at..=tightest].rotate_right(1);
            }
            let share = first.capacity.min(merit.unseated);
            merit = Merit {
                unseated: merit.unseated - share,
                dislike: merit.dislike.plus(first.dislike, share),
                ..merit
            };
        }
        Arrangement {
            chosen: order.len(),
            order,
            merit,
        }
    }
}

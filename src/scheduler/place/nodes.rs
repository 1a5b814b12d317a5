//! Places the members of one pod set on the best nodes of a region.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use super::affinity::Check;
use super::picker::{NodeScore, Picker, Want};
use super::pod_sets::PodSet;
use super::txn::Txn;
use crate::api::pod_group::Placement;
use crate::model::fit::FilterFailure;
use crate::scheduler::cache::index::{Level, NodeSet};

/// `Spread` takes the roomiest node first, and counts a node's room up to this many members.
const ROOMY: u64 = 256;

/// The most members of the set that one node may get, when `pods` are to be placed.
pub fn most_per_node(txn: &Txn, set: &PodSet, pods: u64) -> u64 {
    let repels_itself = set.ties.checks.iter().any(|check| {
        matches!(check, Check::Avoid(counter) if set.ties.counted_in.contains(counter) && set.nodes.is_subset(txn.request.counters[*counter].level.labelled()))
    });
    if repels_itself {
        return 1;
    }
    // An even part for each node that the ComputeDomain lacks.
    pods.div_ceil(txn.request.topology.cover.max(1) as u64)
}

/// The counters by which placing a member of the set changes how the next one ranks the nodes.
fn shifting_counters(set: &PodSet) -> impl Iterator<Item = (usize, bool)> {
    set.ties.checks.iter().filter_map(|check| match *check {
        Check::Spread { counter, .. } if set.ties.counted_in.contains(&counter) => {
            Some((counter, true))
        }
        Check::Prefer { counter, .. } if set.ties.counted_in.contains(&counter) => {
            Some((counter, false))
        }
        _ => None,
    })
}

/// A picker for each domain of the level whose count of members matters, such as a zone that they are spread over.
/// Placing a member then moves one lane, and not each of its nodes.
struct Lanes<'a> {
    want: Want<'a>,
    /// The counter of a required spread at that level. The emptiest domain goes first, as it is the last to be refused.
    spread: Option<usize>,
    pickers: Vec<Picker<'a>>,
    heads: BinaryHeap<Reverse<(usize, NodeScore, usize)>>,
}

impl<'a> Lanes<'a> {
    fn new(txn: &Txn<'a>, set: &'a PodSet<'a>, pods: u64, region: &NodeSet) -> Self {
        let counters = &txn.request.counters;
        let wide =
            shifting_counters(set).filter(|(counter, _)| !counters[*counter].level.is_per_node());
        let chosen = wide.min_by_key(|(counter, required)| {
            (!required, counters[*counter].level.domains().len())
        });
        let lane: Option<&Level> = chosen.map(|(counter, _)| &*counters[counter].level);
        let want = Want { set, pods, lane };
        let pickers = match lane {
            None => vec![Picker::new(txn, want, region)],
            Some(level) => {
                let domains: BTreeSet<_> = if region.len() < level.labelled().len() {
                    region
                        .iter()
                        .filter_map(|node| level.domain_of(node))
                        .collect()
                } else {
                    level.domains().collect()
                };
                let lanes = domains
                    .into_iter()
                    .map(|domain| level.nodes(domain) & region)
                    .chain([region - level.labelled()]);
                lanes.map(|nodes| Picker::new(txn, want, &nodes)).collect()
            }
        };
        let spread = chosen
            .filter(|(_, required)| *required)
            .map(|(counter, _)| counter);
        let mut lanes = Self {
            want,
            spread,
            pickers,
            heads: BinaryHeap::new(),
        };
        for lane in 0..lanes.pickers.len() {
            lanes.offer(txn, lane);
        }
        lanes
    }

    fn offer(&mut self, txn: &Txn<'a>, lane: usize) {
        let Some(mut head) = self.pickers[lane].peek() else {
            return;
        };
        head.penalty.weight -= self.want.affinity_score(txn, head.node, true);
        let domain = self.want.lane.and_then(|level| level.domain_of(head.node));
        let pods = self.spread.zip(domain).map_or(0, |(counter, domain)| {
            txn.counts()[counter].in_domain(domain)
        });
        self.heads.push(Reverse((pods, head, lane)));
    }

    /// The best node, and its lane, which must be offered again.
    fn pop(&mut self) -> Option<(NodeScore, usize)> {
        let Reverse((_, _, lane)) = self.heads.pop()?;
        Some((self.pickers[lane].pop()?, lane))
    }
}

/// Places the members in their order, as far as they fit. `want` is how many such members the gang comes to, with
/// those of other sets that are still to follow.
pub fn fill_nodes(txn: &mut Txn<'_>, members: &[usize], region: &NodeSet, want: u64) {
    let mut rest = members;
    while !rest.is_empty() && !txn.request.budget.is_exhausted() {
        let (placed, lacked_a_volume) = fill_once(
            txn,
            rest,
            region,
            want.saturating_sub((members.len() - rest.len()) as u64),
        );
        if !lacked_a_volume {
            return;
        }
        // A node that has no volume for one member may have one for the next.
        let claims = |member: usize| &txn.request.members[member].claims;
        let stuck = rest
            .iter()
            .take_while(|&&member| claims(member) == claims(rest[0]))
            .count();
        rest = &rest[if placed > 0 { placed } else { stuck }..];
    }
}

/// Returns how many were placed, and whether a node refused one for its volumes.
fn fill_once(txn: &mut Txn<'_>, members: &[usize], region: &NodeSet, want: u64) -> (usize, bool) {
    let (set, placement) = (txn.set_of(members[0]), txn.request.placement);
    let want = want.max(members.len() as u64);
    let most = most_per_node(txn, set, want);
    let mut lanes = Lanes::new(
        txn,
        set,
        if placement == Placement::Spread {
            ROOMY
        } else {
            most
        },
        region,
    );
    let one_at_a_time = placement == Placement::Spread
        || lanes.want.lane.is_some()
        || shifting_counters(set).any(|(_, required)| !required);
    let (mut placed, mut lacked_a_volume) = (0, false);
    while placed < members.len() && !txn.request.budget.is_exhausted() {
        let Some((best, lane)) = lanes.pop() else {
            break;
        };
        let left = want - placed as u64;
        if !one_at_a_time && best.capacity.0 > left {
            // The members that are left over after the fullest nodes have a best node of their own.
            lanes = Lanes::new(txn, set, left, region);
            continue;
        }
        let (before, turn) = (placed, if one_at_a_time { 1 } else { most });
        while placed < members.len() && ((placed - before) as u64) < turn {
            if let Err(failure) = txn.assign(members[placed], best.node) {
                lacked_a_volume |= matches!(failure, FilterFailure::Volume(_));
                break;
            }
            placed += 1;
        }
        if one_at_a_time
            && placed > before
            && let Some(again) = lanes.want.score_node(txn, best.node)
        {
            lanes.pickers[lane].push(again);
        }
        lanes.offer(txn, lane);
    }
    (placed, lacked_a_volume)
}

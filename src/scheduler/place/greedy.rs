//! Gives each member the best node that is left, and never goes back on a set.

use std::collections::VecDeque;

use itertools::Itertools;

use super::domain_order::DomainOrder;
use super::gang_topology::{Segments, TopologyKey};
use super::levels::Arranger;
use super::nodes::fill_nodes;
use super::pod_sets::PodSet;
use super::txn::Txn;
use crate::scheduler::cache::index::NodeSet;

/// Later rounds place the few members that the arrangement misjudged, wherever they fit.
const ARRANGED_ROUNDS: usize = 2;

/// Where the members may go in one try.
#[derive(Clone, Copy)]
pub struct Scope<'s> {
    pub nodes: &'s NodeSet,
    /// It is a domain of the members' affinity, which also binds those that the topology exempts.
    pub by_affinity: bool,
}

impl<'s> Scope<'s> {
    pub fn region<'a: 's>(self, txn: &Txn<'a>, set: &PodSet) -> &'s NodeSet {
        let is_bound = if self.by_affinity {
            !set.ties.counted_in.is_empty()
                || set
                    .ties
                    .checks
                    .iter()
                    .any(super::affinity::Check::depends_on_order)
        } else {
            !set.exempt
        };
        if is_bound {
            self.nodes
        } else {
            txn.request.cache.existing_nodes()
        }
    }
}

/// How many members of the set would take as many accelerators as these do, or else how many these are.
pub fn in_members_of(txn: &Txn, set: &PodSet, members: &[usize]) -> u64 {
    let (accelerators, count) = weight(txn, members);
    accelerators
        .checked_div(set.requests.accelerators())
        .map_or(count, |_| {
            accelerators.div_ceil(set.requests.accelerators())
        })
        .clamp(1, u32::MAX.into())
}

/// The accelerators and the number of those members that the topology binds.
fn weight(txn: &Txn, members: &[usize]) -> (u64, u64) {
    let sets = members
        .iter()
        .map(|&member| txn.request.members[member].set)
        .dedup_with_count();
    let bound = sets
        .map(|(count, set)| (count as u64, &txn.request.sets[set]))
        .filter(|(_, set)| !set.exempt);
    bound.fold((0, 0), |(units, members), (count, set)| {
        (
            units.saturating_add(set.requests.accelerators().saturating_mul(count)),
            members + count,
        )
    })
}

pub fn fill(txn: &mut Txn, scope: Scope) {
    let (request, topology) = (txn.request, &txn.request.topology);
    for round in 0.. {
        let before = txn.assignments().len();
        let levels = if round < ARRANGED_ROUNDS && !request.budget.is_low() {
            &topology.levels[..]
        } else {
            &[]
        };
        let mut members = (0..request.members.len())
            .filter(|&member| !txn.is_placed(member))
            .collect_vec();
        if let Some(segments) = &topology.segments {
            let in_segments = members
                .extract_if(.., |member| segments.of_member[*member].is_some())
                .collect_vec();
            fill_segments(txn, segments, &in_segments, scope, levels);
        }
        fill_sets(txn, &members, scope, levels);
        request.budget.spend(request.members.len() / 16);
        // A node that refused a member for its affinity or its spread may take it now.
        if txn.has_all() || txn.assignments().len() == before || request.budget.is_exhausted() {
            return;
        }
    }
}

/// Places these members set by set. Each set leaves room beside it for those that follow.
fn fill_sets(txn: &mut Txn, members: &[usize], scope: Scope, levels: &[TopologyKey]) {
    let request = txn.request;
    let members = members
        .iter()
        .copied()
        .sorted_by_key(|&member| request.members[member].set)
        .collect_vec();
    let mut done = 0;
    for own in members.chunk_by(|a, b| request.members[*a].set == request.members[*b].set) {
        if request.budget.is_exhausted() {
            return;
        }
        let set = txn.set_of(own[0]);
        let region = scope.region(txn, set);
        let counted = if set.exempt || request.budget.is_low() {
            own
        } else {
            &members[done..]
        };
        request.budget.spend(counted.len() / 16);
        let want = in_members_of(txn, set, counted).max(own.len() as u64);
        done += own.len();

        let mut rest = own.to_vec();
        if !set.exempt && !levels.is_empty() && !request.budget.is_low() {
            let mut next = 0;
            for (nodes, quota) in Arranger::new(txn, set, want).arrange(region, levels) {
                let end = own
                    .len()
                    .min(next + usize::try_from(quota).unwrap_or(own.len()));
                fill_nodes(txn, &own[next..end], &nodes, quota);
                next = own[next..end]
                    .iter()
                    .position(|&member| !txn.is_placed(member))
                    .map_or(end, |left| next + left);
                if own[next..end].iter().any(|&member| txn.is_placed(member)) {
                    next = end;
                }
            }
            rest.retain(|&member| !txn.is_placed(member));
        }
        fill_nodes(txn, &rest, region, want - (own.len() - rest.len()) as u64);
    }
}

fn fill_segments(
    txn: &mut Txn,
    segments: &Segments,
    members: &[usize],
    scope: Scope,
    levels: &[TopologyKey],
) {
    let Some(lead) = txn.request.lead() else {
        return;
    };
    let (level, split) = (
        &segments.key.level,
        levels.iter().position(|own| own.key == segments.key.key),
    );
    let (above, below) = levels.split_at(split.map_or(0, |at| at + 1));
    let members = members
        .iter()
        .copied()
        .sorted_by_key(|&member| segments.of_member[member])
        .collect_vec();

    let mut unpinned = VecDeque::new();
    for segment in members.chunk_by(|a, b| segments.of_member[*a] == segments.of_member[*b]) {
        match segments.of_member[segment[0]].and_then(|index| txn.segment_domain(index)) {
            Some(domain) => fill_sets(
                txn,
                segment,
                Scope {
                    nodes: &(level.nodes(domain) & scope.nodes),
                    ..scope
                },
                below,
            ),
            None => unpinned.push_back(segment),
        }
    }
    if !above.is_empty() && !unpinned.is_empty() {
        let want = in_members_of(
            txn,
            lead,
            &unpinned.iter().copied().flatten().copied().collect_vec(),
        );
        for (nodes, quota) in Arranger::new(txn, lead, want).arrange(scope.nodes, above) {
            let batch = usize::try_from(quota)
                .unwrap_or(usize::MAX)
                .div_ceil(segments.size);
            fill_domain(
                txn,
                &mut unpinned,
                batch,
                Scope {
                    nodes: &nodes,
                    ..scope
                },
                below,
            );
        }
    }
    if unpinned.is_empty() {
        return;
    }

    // The arrangement knows only the largest members, so the other segments try every domain.
    let smallest = unpinned
        .iter()
        .map(|segment| txn.set_of(segment[0]))
        .min_by_key(|set| set.requests.accelerators())
        .unwrap_or(lead);
    let domains = DomainOrder::new(txn, smallest, &segments.key, scope.nodes)
        .roomiest_first(1)
        .collect_vec();
    let domains = domains
        .into_iter()
        .map(|(bound, domain)| (bound, level.nodes(domain) & scope.nodes))
        .collect_vec();
    for (bound, nodes) in &domains {
        let batch = usize::try_from(*bound).unwrap_or(usize::MAX) / segments.size;
        while fill_domain(txn, &mut unpinned, batch, Scope { nodes, ..scope }, below) {}
    }
    // What is left goes in as far as it can, for the members beyond the minimum and for the diagnosis.
    for (_, nodes) in &domains {
        let (Some(segment), before) = (unpinned.front(), txn.assignments().len()) else {
            return;
        };
        fill_sets(txn, segment, Scope { nodes, ..scope }, below);
        if txn.assignments().len() > before {
            unpinned.pop_front();
        }
    }
}

/// Places up to `batch` of the first segments in one domain, each whole or not at all. False when it placed none.
fn fill_domain(
    txn: &mut Txn,
    segments: &mut VecDeque<&[usize]>,
    batch: usize,
    scope: Scope,
    levels: &[TopologyKey],
) -> bool {
    let (start, mut batch) = (txn.assignments().len(), batch.max(1).min(segments.len()));
    while batch > 0 && !txn.request.budget.is_exhausted() {
        fill_sets(
            txn,
            &segments
                .iter()
                .take(batch)
                .copied()
                .flatten()
                .copied()
                .collect_vec(),
            scope,
            levels,
        );
        let is_whole = |segment: &&&[usize]| segment.iter().all(|&member| txn.is_placed(member));
        let whole = segments.iter().take(batch).take_while(is_whole).count();
        if whole == batch {
            segments.drain(..batch);
            return true;
        }
        txn.undo_to(start);
        batch = if batch > 1 { whole.max(1) } else { 0 };
    }
    false
}

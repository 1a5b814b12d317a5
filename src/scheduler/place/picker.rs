//! Yields the nodes of a region in the order in which a pod set would take them.
//!
//! Nodes that share a free state and a preference have one score, and are not looked at until it is their turn.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::affinity::Check;
use super::pod_sets::PodSet;
use super::txn::Txn;
use crate::api::pod_group::Placement;
use crate::model::packing::PackingScore;
use crate::scheduler::cache::index::{Level, NodeFit, NodeId, NodeSet, Preference, StateId};

/// How little a member wants a node. Each field outweighs those after it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Penalty {
    pub cost: u64,
    /// Untolerated `PreferNoSchedule` taints, and an IMEX daemon that failed there.
    pub warnings: u64,
    /// The weights of the preferred terms that the node meets, negated.
    pub weight: i64,
    /// For a member that uses no accelerator, that the node has some.
    pub wasted: u64,
}

impl Penalty {
    pub fn of(preference: Preference) -> Self {
        Self {
            warnings: preference.soft_taints,
            weight: preference.weight,
            ..Self::default()
        }
    }

    pub fn plus(self, other: Self, times: u64) -> Self {
        let add = |sum: u64, each: u64| sum.saturating_add(each.saturating_mul(times));
        let weight = other
            .weight
            .saturating_mul(times.try_into().unwrap_or(i64::MAX));
        Self {
            cost: add(self.cost, other.cost),
            warnings: add(self.warnings, other.warnings),
            weight: self.weight.saturating_add(weight),
            wasted: add(self.wasted, other.wasted),
        }
    }
}

/// Less is better, field by field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeScore {
    pub penalty: Penalty,
    /// `Pack` prefers a node that has members, and `Spread` the one with fewest.
    crowding: usize,
    /// The largest node first, until one holds all the rest. Then the one where they waste least.
    pub capacity: Reverse<u64>,
    packing: PackingScore,
    pub node: NodeId,
}

/// What nodes are scored for.
#[derive(Clone, Copy)]
pub struct Want<'a> {
    pub set: &'a PodSet<'a>,
    /// The most members that would go on one node.
    pub pods: u64,
    /// Preferences about pods at this level are the caller's to add.
    pub lane: Option<&'a Level>,
}

impl<'a> Want<'a> {
    /// The counter and the weight of each preference about other pods, either at the lane's level or not.
    pub fn preferences(
        self,
        txn: &Txn<'a>,
        of_lane: bool,
    ) -> impl Iterator<Item = (usize, i64)> + use<'a> {
        let counters = &txn.request.counters;
        self.set
            .ties
            .checks
            .iter()
            .filter_map(move |check| match *check {
                Check::Prefer { counter, weight }
                    if self.lane.is_some_and(|lane| {
                        std::ptr::eq(lane, &raw const *counters[counter].level)
                    }) == of_lane =>
                {
                    Some((counter, weight))
                }
                _ => None,
            })
    }

    /// How much those preferences like the node.
    pub fn affinity_score(self, txn: &Txn<'a>, node: NodeId, of_lane: bool) -> i64 {
        let each = self.preferences(txn, of_lane).map(|(counter, weight)| {
            let pods = txn.request.counters[counter]
                .level
                .domain_of(node)
                .map_or(0, |domain| txn.counts()[counter].in_domain(domain));
            weight.saturating_mul(pods.try_into().unwrap_or(i64::MAX))
        });
        each.sum()
    }

    fn score(
        self,
        txn: &Txn,
        fit: NodeFit,
        preference: Preference,
        members: usize,
        node: NodeId,
    ) -> Option<NodeScore> {
        let (set, mut penalty) = (self.set, Penalty::of(preference));
        penalty.warnings += u64::from(fit.imex_failed && set.requests.wants_channel());
        penalty.wasted = u64::from(fit.has_accelerators && !set.uses_accelerators);
        // No topology orders the nodes for an exempt member, so this steers it to where it is least in the way.
        penalty.wasted += if set.exempt { fit.free_accelerators } else { 0 };
        let (crowding, packing) = match txn.request.placement {
            Placement::Pack => (usize::from(members == 0), fit.packing),
            Placement::Spread => (members, PackingScore::default()),
        };
        (fit.capacity > 0).then_some(NodeScore {
            penalty,
            crowding,
            capacity: Reverse(fit.capacity),
            packing,
            node,
        })
    }

    fn fit_in(self, txn: &Txn, state: StateId) -> NodeFit {
        txn.request
            .cache
            .fit_in(state, &self.set.requests, self.set.shape, self.pods)
    }

    /// `None` for a node that has no room for one member.
    pub fn score_node(self, txn: &Txn<'a>, id: NodeId) -> Option<NodeScore> {
        let (cache, set) = (txn.request.cache, self.set);
        let node = cache[id].node()?;
        let fit = if txn.changed().contains(id) {
            NodeFit::of(
                &set.requests,
                self.pods,
                node,
                txn.info(id),
                cache.histogram(),
            )
        } else {
            self.fit_in(txn, cache.state_of(id)?)
        };
        if fit.capacity == 0 {
            return None;
        }
        let preference = match set.allowed.tiers.first_key_value() {
            Some((only, _)) if set.allowed.tiers.len() == 1 => *only,
            _ => Preference::of(set.constraints, node),
        };
        let mut score = self.score(txn, fit, preference, txn.members_on(id).len(), id)?;
        score.penalty.cost = txn.cost(id);
        score.penalty.weight -= self.affinity_score(txn, id, false);
        Some(score)
    }

    /// The region's nodes that no rule has ruled out as a whole.
    pub fn pool(self, txn: &Txn, region: &NodeSet) -> NodeSet {
        let mut pool = &self.set.nodes & region;
        for check in &self.set.ties.checks {
            match check {
                Check::Avoid(counter) => pool = &pool - txn.counts()[*counter].occupied(),
                Check::Attract {
                    counters,
                    may_be_first,
                } => {
                    for occupied in counters
                        .iter()
                        .map(|&counter| txn.counts()[counter].occupied())
                    {
                        if !(*may_be_first && occupied.is_empty()) {
                            pool = &pool & occupied;
                        }
                    }
                }
                Check::Spread { .. } | Check::Prefer { .. } => {}
            }
        }
        txn.request.budget.spend(1 + self.set.ties.checks.len());
        pool
    }
}

/// Nodes with one score.
enum Group<'a> {
    Unopened(&'a NodeSet, &'a NodeSet),
    Open(Box<dyn Iterator<Item = NodeId>>),
}

pub struct Picker<'a> {
    /// An entry with a group stands for that group's nodes from the score's own onwards.
    heap: BinaryHeap<Reverse<(NodeScore, Option<usize>)>>,
    groups: Vec<Group<'a>>,
    /// The nodes that are in groups.
    grouped: NodeSet,
}

impl<'a> Picker<'a> {
    pub fn new(txn: &Txn<'a>, want: Want<'a>, region: &NodeSet) -> Self {
        let (cache, tiers) = (txn.request.cache, &want.set.allowed.tiers);
        let pool = want.pool(txn, region);
        let (states, state_count) = cache.free_states(want.set.requests.accelerators());
        let (mut entries, mut groups, mut grouped) = (Vec::new(), Vec::new(), NodeSet::default());

        // In a small region it is quicker to look at each node than at each state.
        if pool.len() > state_count * tiers.len() {
            grouped = &pool - txn.changed();
            for (counter, _) in want.preferences(txn, false) {
                grouped -= txn.counts()[counter].occupied();
            }
            for state in states {
                let (fit, nodes) = (want.fit_in(txn, state), cache.nodes_in(state));
                for (preference, tier) in tiers {
                    if let Some(score) =
                        want.score(txn, fit, *preference, 0, nodes.first().unwrap_or_default())
                    {
                        entries.push(Reverse((score, Some(groups.len()))));
                        groups.push(Group::Unopened(nodes, tier));
                    }
                }
            }
            txn.request.budget.spend(state_count * tiers.len());
        }
        let single = if grouped.is_empty() {
            pool
        } else {
            &pool - &grouped
        };
        txn.request.budget.spend(single.len());
        entries.extend(
            single
                .iter()
                .filter_map(|node| want.score_node(txn, node))
                .map(|score| Reverse((score, None))),
        );
        Self {
            heap: entries.into(),
            groups,
            grouped,
        }
    }

    pub fn peek(&mut self) -> Option<NodeScore> {
        loop {
            let Reverse((score, group)) = *self.heap.peek()?;
            let Some(index) = group else {
                return Some(score);
            };
            self.heap.pop();
            if let Group::Unopened(state, tier) = self.groups[index] {
                self.groups[index] =
                    Group::Open(Box::new((&(state & &self.grouped) & tier).into_ids()));
            }
            if let Group::Open(nodes) = &mut self.groups[index]
                && let Some(node) = nodes.next()
            {
                // The node sorts just before its group.
                self.heap.extend(
                    [None, Some(index)].map(|group| Reverse((NodeScore { node, ..score }, group))),
                );
            }
        }
    }

    pub fn pop(&mut self) -> Option<NodeScore> {
        let best = self.peek()?;
        self.heap.pop();
        Some(best)
    }

    pub fn push(&mut self, score: NodeScore) {
        self.heap.push(Reverse((score, None)));
    }
}

//! Chooses the domains for a gang, level by level, so that it spans as few of each as it can.
//!
//! It reckons in members of one pod set, and places no one. The search checks every assignment.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use itertools::Either;

use super::affinity::Check;
use super::domain_order::DomainOrder;
use super::gang_topology::TopologyKey;
use super::nodes::most_per_node;
use super::picker::{Penalty, Picker, Want};
use super::pod_sets::PodSet;
use super::txn::Txn;
use crate::api::pod_group::Placement;
use crate::api::workload::DeviceAssignment;
use crate::scheduler::cache::index::{Bound, DomainId, NodeSet};

/// The steps that one choice spends on finding a better domain than the first that fits.
const RIVAL_STEPS: usize = 20_000;

/// Less is better, field by field. Among equals, `Pack` takes the tightest domain and `Spread` the roomiest.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct DomainScore {
    cost: u64,
    /// How many domains of each level it uses, widest first.
    spans: Vec<u64>,
    penalty: Penalty,
}

#[derive(Default)]
struct Arrangement {
    /// Narrowest domains, each with the places that it provides. Ranks follow this order.
    parts: Vec<(NodeSet, u64)>,
    places: u64,
    score: DomainScore,
}

impl Arrangement {
    /// Adds one more domain of the widest level.
    fn extend(&mut self, inner: Self) {
        self.parts.extend(inner.parts);
        self.places += inner.places;
        self.score.penalty = self.score.penalty.plus(inner.score.penalty, 1);
        self.score.cost = self.score.penalty.cost;
        for (sum, more) in self
            .score
            .spans
            .iter_mut()
            .zip([1].into_iter().chain(inner.score.spans))
        {
            *sum += more;
        }
    }
}

pub struct Arranger<'t, 'a> {
    txn: &'t Txn<'a>,
    want: Want<'a>,
    members: u64,
    /// How many places stand for one member. Where a ComputeDomain needs N more nodes it is N, and no node counts for
    /// more than its even part, so whatever holds the gang has enough nodes too.
    scale: u64,
}

impl<'t, 'a> Arranger<'t, 'a> {
    pub fn new(txn: &'t Txn<'a>, set: &'a PodSet<'a>, members: u64) -> Self {
        let topology = &txn.request.topology;
        let scale = if topology.segments.is_none() {
            topology.cover.max(1) as u64
        } else {
            1
        };
        Self {
            txn,
            want: Want {
                set,
                pods: most_per_node(txn, set, members),
                lane: None,
            },
            members,
            scale,
        }
    }

    /// The narrowest domains to use, each with the members that it should get.
    pub fn arrange(&self, region: &NodeSet, levels: &[TopologyKey]) -> Vec<(NodeSet, u64)> {
        let parts = self
            .split(region, levels, self.members * self.scale)
            .parts
            .into_iter();
        parts
            .map(|(nodes, places)| (nodes, places.div_ceil(self.scale)))
            .collect()
    }

    /// The best single domain that seems to hold all the members.
    pub fn choose(
        &self,
        key: &TopologyKey,
        order: &DomainOrder,
        below: &[TopologyKey],
    ) -> Option<DomainId> {
        let step = Step {
            key,
            below,
            region: self.txn.request.cache.existing_nodes(),
        };
        Some(
            self.best_domain(&step, order, self.members * self.scale, &BTreeSet::new())?
                .0,
        )
    }

    fn split(&self, region: &NodeSet, levels: &[TopologyKey], places: u64) -> Arrangement {
        let Some((key, below)) = levels.split_first() else {
            let (places, penalty) = self.measure(region, places);
            let score = DomainScore {
                cost: penalty.cost,
                spans: Vec::new(),
                penalty,
            };
            return Arrangement {
                parts: vec![(region.clone(), places)],
                places,
                score,
            };
        };
        let (step, mut all) = (Step { key, below, region }, Arrangement::default());
        all.score.spans = vec![0; levels.len()];

        // Domains where the gang is already come first, and nodes without the label last.
        let mut others = DomainOrder::new(self.txn, self.want.set, key, region);
        let home = [&self.txn.request.topology.home, self.txn.used()].map(|nodes| nodes & region);
        let home = others.split_off(
            &home
                .iter()
                .flat_map(NodeSet::iter)
                .filter_map(|node| key.level.domain_of(node))
                .collect(),
        );
        for order in [home, others] {
            self.take_domains(&step, &order, places, &mut all);
        }
        if all.places < places && self.segment_size(key).is_none() {
            let unlabelled =
                self.split(&(region - key.level.labelled()), below, places - all.places);
            if unlabelled.places > 0 {
                all.extend(unlabelled);
            }
        }
        all
    }

    /// Takes the largest domains, until one can hold all the rest.
    fn take_domains(&self, step: &Step, order: &DomainOrder, places: u64, all: &mut Arrangement) {
        let mut unmeasured = order.roomiest_first(1).peekable();
        let (mut measured, mut taken) = (
            BinaryHeap::<(u64, Reverse<DomainId>)>::new(),
            BTreeSet::new(),
        );
        let mut one_may_do = true;
        while all.places < places && !self.txn.request.budget.is_exhausted() {
            let rest = places - all.places;
            if one_may_do && let Some((_, best)) = self.best_domain(step, order, rest, &taken) {
                return all.extend(best);
            }
            let largest =
                |measured: &BinaryHeap<(u64, _)>| measured.peek().map_or(0, |(places, _)| *places);
            while let Some((_, domain)) = unmeasured.next_if(|(bound, _)| {
                largest(&measured) < rest.min(bound.saturating_mul(self.scale))
            }) {
                measured.push((self.capacity(step, domain, rest), Reverse(domain)));
            }
            one_may_do = !one_may_do && largest(&measured) >= rest;
            if one_may_do {
                continue;
            }
            let Some((capacity @ 1.., Reverse(domain))) = measured.pop() else {
                return;
            };
            taken.insert(domain);
            all.extend(self.split(&step.nodes(domain), step.below, capacity.min(rest)));
        }
    }

    fn best_domain(
        &self,
        step: &Step,
        order: &DomainOrder,
        places: u64,
        taken: &BTreeSet<DomainId>,
    ) -> Option<(DomainId, Arrangement)> {
        let (budget, members) = (&self.txn.request.budget, places.div_ceil(self.scale));
        let rivals = match self.txn.request.placement {
            Placement::Pack => Either::Left(order.tightest_first(members)),
            Placement::Spread => Either::Right(order.roomiest_first(members)),
        };
        let mut best: Option<(DomainId, Arrangement)> = None;
        let mut stop_at = usize::MAX;
        for (_, domain) in rivals.filter(|(_, domain)| !taken.contains(domain)) {
            if budget.is_exhausted()
                || (best.is_some() && (budget.is_low() || budget.spent() > stop_at))
            {
                break;
            }
            let is_usable = step
                .key
                .level
                .nodes(domain)
                .intersects(&self.want.set.nodes);
            if !is_usable
                || (!step.below.is_empty() && self.capacity(step, domain, places) < places)
            {
                continue;
            }
            let inner = self.split(&step.nodes(domain), step.below, places);
            if inner.places < places
                || best
                    .as_ref()
                    .is_some_and(|(_, best)| best.score <= inner.score)
            {
                continue;
            }
            if self.is_ideal(&inner, step.below) {
                return Some((domain, inner));
            }
            if best.is_none() && !self.txn.has_costs() {
                stop_at = budget.spent() + RIVAL_STEPS;
            }
            best = Some((domain, inner));
        }
        best
    }

    /// Whether no other domain can be better.
    fn is_ideal(&self, arrangement: &Arrangement, levels: &[TopologyKey]) -> bool {
        let (txn, set, score) = (self.txn, self.want.set, &arrangement.score);
        let is_drawn = set.ties.checks.iter().any(|check| matches!(*check, Check::Prefer { counter, weight } if weight > 0 && !txn.counts()[counter].is_empty()));
        let least = set
            .allowed
            .tiers
            .keys()
            .next()
            .copied()
            .map(Penalty::of)
            .unwrap_or_default();
        if is_drawn || score.penalty > Penalty::default().plus(least, arrangement.places) {
            return false;
        }
        let bound = Bound::of(&set.requests);
        levels.iter().zip(&score.spans).all(|(key, &spans)| {
            if spans <= 1 {
                return true;
            }
            let mut most = (key.level.largest() as u64).saturating_mul(self.want.pods);
            if !txn.has_removed_pods() {
                let bounds = txn.request.cache.domain_bounds(&key.key, bound);
                most = most.min(
                    bounds
                        .order
                        .last()
                        .map_or(0, |(pieces, _)| pieces / bound.per_pod),
                );
            }
            (spans - 1).saturating_mul(most).saturating_mul(self.scale) < arrangement.places
        })
    }

    fn segment_size(&self, key: &TopologyKey) -> Option<u64> {
        let segments = self.txn.request.topology.segments.as_ref()?;
        (segments.key.key == key.key).then_some(segments.size as u64)
    }

    /// The places that a domain has, up to those wanted. Where segments are still to be cut, only whole ones count.
    fn capacity(&self, step: &Step, domain: DomainId, wanted: u64) -> u64 {
        let nodes = step.nodes(domain);
        let mut levels = [step.key].into_iter().chain(step.below);
        let Some((key, size)) = levels.find_map(|key| Some((key, self.segment_size(key)?))) else {
            return self.measure(&nodes, wanted).0;
        };
        let mut places = 0;
        for domain in nodes
            .iter()
            .filter_map(|node| key.level.domain_of(node))
            .collect::<BTreeSet<_>>()
        {
            let (own, _) = self.measure(&(key.level.nodes(domain) & &nodes), wanted - places);
            if places + own == wanted {
                return wanted;
            }
            places += own - own % size;
        }
        places
    }

    /// How many of the wanted places the best nodes of the region provide, and at what penalty.
    fn measure(&self, region: &NodeSet, wanted: u64) -> (u64, Penalty) {
        let (txn, set) = (self.txn, self.want.set);
        let member = set
            .members
            .iter()
            .rev()
            .find(|member| !txn.is_placed(**member))
            .unwrap_or(&set.members[0]);
        let (mut picker, mut places, mut penalty) =
            (Picker::new(txn, self.want, region), 0, Penalty::default());
        while places < wanted
            && let Some(best) = picker.pop()
        {
            if txn.request.cache[best.node].node().is_some_and(|node| {
                txn.check_neighbours(*member, best.node, node).is_ok()
                    && txn
                        .check_devices(*member, best.node, &DeviceAssignment::new())
                        .is_ok()
            }) {
                let own = best
                    .capacity
                    .0
                    .saturating_mul(self.scale)
                    .min(self.members)
                    .min(wanted - places);
                (places, penalty) = (places + own, penalty.plus(best.penalty, own));
            }
        }
        (places, penalty)
    }
}

/// One level of the descent.
struct Step<'s> {
    key: &'s TopologyKey,
    below: &'s [TopologyKey],
    region: &'s NodeSet,
}

impl Step<'_> {
    fn nodes(&self, domain: DomainId) -> NodeSet {
        self.key.level.nodes(domain) & self.region
    }
}

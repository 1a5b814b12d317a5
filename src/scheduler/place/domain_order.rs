//! A level's domains within a region, by an upper bound on the members that each can hold.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use itertools::Itertools;

use super::gang_topology::TopologyKey;
use super::pod_sets::PodSet;
use super::txn::Txn;
use crate::scheduler::cache::index::{Bound, DomainBounds, DomainId, NodeSet};

#[derive(Default)]
pub struct DomainOrder {
    /// The cache's own, when the region is the whole cluster.
    shared: Arc<DomainBounds>,
    /// The domains for which that does not hold.
    overridden: BTreeSet<DomainId>,
    own: BTreeSet<(u64, DomainId)>,
    per_pod: u64,
}

impl DomainOrder {
    pub fn new(txn: &Txn, set: &PodSet, key: &TopologyKey, region: &NodeSet) -> Self {
        let (cache, bound) = (txn.request.cache, Bound::of(&set.requests));
        let is_everywhere = region.len() == cache.existing_nodes().len();
        let shared = if is_everywhere {
            cache.domain_bounds(&key.key, bound)
        } else {
            Arc::default()
        };
        let differing = if is_everywhere { txn.changed() } else { region };
        let mut pieces: BTreeMap<DomainId, u64> = BTreeMap::new();
        for node in differing.iter() {
            let Some(domain) = key.level.domain_of(node) else {
                continue;
            };
            let sum = pieces.entry(domain).or_insert_with(|| shared.of(domain));
            *sum += bound.pieces(txn.info(node));
            if is_everywhere {
                *sum -= bound.pieces(cache[node].info());
            }
        }
        txn.request.budget.spend(differing.len() / 2);
        let overridden = if is_everywhere {
            pieces.keys().copied().collect()
        } else {
            BTreeSet::new()
        };
        let own = pieces
            .into_iter()
            .map(|(domain, pieces)| (pieces, domain))
            .collect();
        Self {
            shared,
            overridden,
            own,
            per_pod: bound.per_pod,
        }
    }

    /// Moves these domains into an order of their own.
    pub fn split_off(&mut self, domains: &BTreeSet<DomainId>) -> Self {
        let mut own: BTreeSet<_> = self
            .own
            .extract_if(.., |(_, domain)| domains.contains(domain))
            .collect();
        for &domain in domains {
            if self.overridden.insert(domain) {
                own.insert((self.shared.of(domain), domain));
            }
        }
        Self {
            own,
            per_pod: self.per_pod,
            ..Self::default()
        }
    }

    /// Where in an order the domains begin that may hold so many members.
    fn least(&self, members: u64) -> (u64, DomainId) {
        let pieces = members.max(1).saturating_mul(self.per_pod);
        (pieces, DomainId::default())
    }

    /// The domains that may hold so many members, each with its bound, the tightest first.
    pub fn tightest_first(&self, members: u64) -> impl Iterator<Item = (u64, DomainId)> {
        let least = self.least(members);
        let shared = self
            .shared
            .order
            .range(least..)
            .filter(|(_, domain)| !self.overridden.contains(domain));
        shared
            .merge(self.own.range(least..))
            .map(|(pieces, domain)| (pieces / self.per_pod, *domain))
    }

    pub fn roomiest_first(&self, members: u64) -> impl Iterator<Item = (u64, DomainId)> {
        let least = self.least(members);
        let shared = self
            .shared
            .order
            .range(least..)
            .rev()
            .filter(|(_, domain)| !self.overridden.contains(domain));
        shared
            .merge_by(self.own.range(least..).rev(), |a, b| a >= b)
            .map(|(pieces, domain)| (pieces / self.per_pod, *domain))
    }
}

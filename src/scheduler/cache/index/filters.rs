//! The nodes that pass a check which does not change with use: selectors, taints, a volume's reach.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;

use super::change_log::ChangeLog;
use super::node_set::{NodeId, NodeSet};
use crate::model::Signature;
use crate::model::constraints::Constraints;
use crate::model::fit;
use crate::model::node::Node;
use crate::scheduler::cache::Cache;

const KEPT_FILTERS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const KEPT_CHANGES: usize = 4096;

/// How little a pod wants a node, by its labels and taints. Less is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Preference {
    pub soft_taints: u64,
    /// The weights of the preferred node affinity terms that the node meets, negated.
    pub weight: i64,
}

impl Preference {
    pub fn of(constraints: &Constraints, node: &Node) -> Self {
        Self {
            soft_taints: constraints.soft_taints(node) as u64,
            weight: -constraints.affinity_score(node),
        }
    }
}

#[derive(Clone, Default)]
pub struct NodeFilter {
    pub nodes: NodeSet,
    /// The same nodes, the most wanted first.
    pub tiers: BTreeMap<Preference, NodeSet>,
}

impl NodeFilter {
    fn remove(&mut self, id: NodeId) {
        self.nodes.remove(id);
        self.tiers.retain(|_, nodes| {
            nodes.remove(id);
            !nodes.is_empty()
        });
    }

    fn insert(&mut self, id: NodeId, preference: Option<Preference>) {
        if let Some(preference) = preference {
            self.nodes.insert(id);
            self.tiers.entry(preference).or_default().insert(id);
        }
    }
}

pub(super) struct Filters {
    changes: ChangeLog<NodeId>,
    /// Each with the end of the log when it was last used.
    kept: LruCache<Signature, (Arc<NodeFilter>, usize)>,
}

impl Default for Filters {
    fn default() -> Self {
        Self {
            changes: ChangeLog::default(),
            kept: LruCache::sparse(KEPT_FILTERS),
        }
    }
}

impl Filters {
    pub fn note_node(&mut self, id: NodeId) {
        self.changes.push(id, KEPT_CHANGES);
    }
}

impl Cache {
    /// The nodes that a pod with these constraints may use, and how many nodes had to be looked at.
    pub fn allowed_nodes(&self, constraints: &Constraints) -> (Arc<NodeFilter>, usize) {
        let check = |node: &Node| {
            fit::allows(constraints, node)
                .is_ok()
                .then(|| Preference::of(constraints, node))
        };
        self.filter(
            constraints.signature,
            || constraints.narrowing_labels(),
            check,
        )
    }

    /// The nodes that pass `check`, which `signature` stands for, and how many nodes had to be looked at. If `narrowing`
    /// gives labels, each node that passes has one of them.
    pub fn filter<'a>(
        &self,
        signature: Signature,
        narrowing: impl FnOnce() -> Option<Vec<(&'a str, &'a str)>>,
        check: impl Fn(&Node) -> Option<Preference>,
    ) -> (Arc<NodeFilter>, usize) {
        let check = |id: NodeId| check(self.existing_node(id)?);
        let Filters { changes, kept } = &mut *self.indexes.filters.borrow_mut();
        if let Some((filter, position)) = kept.get_mut(&signature)
            && let Some(missed) = changes.since(*position)
        {
            let looked_at = missed.len();
            for &id in missed {
                let filter = Arc::make_mut(filter);
                filter.remove(id);
                filter.insert(id, check(id));
            }
            *position = changes.end();
            return (Arc::clone(filter), looked_at);
        }

        let labelled = narrowing().map(|labels| self.nodes_with_any(&labels));
        let candidates = labelled.as_ref().unwrap_or(&self.existing_nodes);
        let mut filter = NodeFilter::default();
        for id in candidates.iter() {
            filter.insert(id, check(id));
        }
        let filter = Arc::new(filter);
        kept.put(signature, (Arc::clone(&filter), changes.end()));
        (filter, candidates.len())
    }

    fn nodes_with_any(&self, labels: &[(&str, &str)]) -> NodeSet {
        let mut nodes = NodeSet::default();
        for (key, value) in labels {
            let level = self.level(key);
            if let Some(domain) = level.find(value) {
                nodes |= level.nodes(domain);
            }
        }
        nodes
    }
}

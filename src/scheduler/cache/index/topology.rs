//! The nodes by the value of a label, and an upper bound on what each such domain can hold.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use slab::Slab;

use super::change_log::ChangeLog;
use super::node_set::{NodeId, NodeSet};
use crate::api::names::resource::{class_of, is_accelerator};
use crate::model::Signature;
use crate::model::node::{Node, NodeInfo};
use crate::model::requests::PodRequests;
use crate::scheduler::cache::Cache;
use crate::scheduler::collections::tally;

const KEPT_BOUNDS: NonZeroUsize = NonZeroUsize::new(64).unwrap();

/// One value of a level's label.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DomainId(u32);

impl DomainId {
    fn index(self) -> usize {
        self.0 as usize
    }
}

/// The nodes that have one label, by its value.
#[derive(Clone, Default)]
pub struct Level {
    domains: Slab<(String, NodeSet)>,
    ids: HashMap<String, DomainId>,
    by_node: Vec<Option<DomainId>>,
    labelled: NodeSet,
    /// No domain has had more nodes than this.
    largest: usize,
}

impl Level {
    pub fn domain_of(&self, node: NodeId) -> Option<DomainId> {
        *self.by_node.get(node.index())?
    }

    pub fn find(&self, value: &str) -> Option<DomainId> {
        self.ids.get(value).copied()
    }

    pub fn value(&self, domain: DomainId) -> &str {
        &self.domains[domain.index()].0
    }

    pub fn nodes(&self, domain: DomainId) -> &NodeSet {
        &self.domains[domain.index()].1
    }

    pub fn labelled(&self) -> &NodeSet {
        &self.labelled
    }

    pub fn domains(&self) -> impl ExactSizeIterator<Item = DomainId> {
        self.domains
            .iter()
            .map(|(slot, _)| DomainId(crate::model::count(slot)))
    }

    pub fn largest(&self) -> usize {
        self.largest
    }

    /// Whether each domain is one node, as with the host name.
    pub fn is_per_node(&self) -> bool {
        self.domains.len() == self.labelled.len()
    }

    fn insert(&mut self, node: NodeId, value: &str) {
        let domain = self.find(value).unwrap_or_else(|| {
            let domain = DomainId(crate::model::count(
                self.domains.insert((value.into(), NodeSet::default())),
            ));
            self.ids.insert(value.into(), domain);
            domain
        });
        if self.by_node.len() <= node.index() {
            self.by_node.resize(node.index() + 1, None);
        }
        self.by_node[node.index()] = Some(domain);
        self.labelled.insert(node);
        let nodes = &mut self.domains[domain.index()].1;
        nodes.insert(node);
        self.largest = self.largest.max(nodes.len());
    }

    fn remove(&mut self, node: NodeId) {
        let Some(domain) = self.by_node.get_mut(node.index()).and_then(Option::take) else {
            return;
        };
        self.labelled.remove(node);
        let nodes = &mut self.domains[domain.index()].1;
        nodes.remove(node);
        if nodes.is_empty() {
            self.ids.remove(&self.domains.remove(domain.index()).0);
        }
    }
}

/// The one resource by which a domain's room for some pods is bounded: their accelerator or class of device, or else their CPU.
#[derive(Clone, Copy, Debug)]
pub struct Bound<'a> {
    resource: &'a str,
    /// A node's free amount counts in pieces of this size.
    piece: u64,
    /// How many pieces one pod takes.
    pub per_pod: u64,
}

impl<'a> Bound<'a> {
    pub fn of(requests: &'a PodRequests) -> Self {
        if let Some((resource, piece)) =
            (requests.total.iter().find(|(name, _)| is_accelerator(name))).or_else(|| {
                requests
                    .total
                    .iter()
                    .find(|(name, _)| class_of(name).is_some())
            })
        {
            return Self {
                resource,
                piece,
                per_pod: 1,
            };
        }
        // Amounts of CPU are too many for each to have an index of its own.
        match requests.total.get("cpu") {
            0 => Self {
                resource: "pods",
                piece: 1,
                per_pod: 1,
            },
            per_pod => Self {
                resource: "cpu",
                piece: 1,
                per_pod,
            },
        }
    }

    /// Capped, so that no sum overflows.
    pub fn pieces(&self, info: &NodeInfo) -> u64 {
        (info.free.get(self.resource) / self.piece).min(u32::MAX.into())
    }
}

/// A level's domains by their free pieces.
#[derive(Clone, Default)]
pub struct DomainBounds {
    pub order: BTreeSet<(u64, DomainId)>,
    by_domain: Vec<u64>,
    by_node: Vec<(DomainId, u64)>,
}

impl DomainBounds {
    pub fn of(&self, domain: DomainId) -> u64 {
        self.by_domain.get(domain.index()).copied().unwrap_or(0)
    }

    fn set(&mut self, node: NodeId, new: (DomainId, u64)) {
        if self.by_node.len() <= node.index() {
            self.by_node.resize(node.index() + 1, Default::default());
        }
        let old = std::mem::replace(&mut self.by_node[node.index()], new);
        if old != new {
            self.set_domain(old.0, self.of(old.0) - old.1);
            self.set_domain(new.0, self.of(new.0) + new.1);
        }
    }

    fn set_domain(&mut self, domain: DomainId, pieces: u64) {
        if self.of(domain) == pieces {
            return;
        }
        if self.by_domain.len() <= domain.index() {
            self.by_domain.resize(domain.index() + 1, 0);
        }
        let before = std::mem::replace(&mut self.by_domain[domain.index()], pieces);
        self.order.remove(&(before, domain));
        if pieces > 0 {
            self.order.insert((pieces, domain));
        }
    }
}

pub(super) struct Topology {
    /// How many nodes have each label. Only these get a level, so no tenant can make many.
    keys: BTreeMap<String, usize>,
    levels: HashMap<String, Arc<Level>>,
    changes: ChangeLog<NodeId>,
    slots: usize,
    /// Each with the end of the log when it was last used.
    bounds: LruCache<Signature, (Arc<DomainBounds>, usize)>,
}

impl Default for Topology {
    fn default() -> Self {
        Self {
            keys: BTreeMap::new(),
            levels: HashMap::new(),
            changes: ChangeLog::default(),
            slots: 0,
            bounds: LruCache::sparse(KEPT_BOUNDS),
        }
    }
}

impl Topology {
    pub fn note_node(&mut self, id: NodeId, before: Option<&Node>, after: Option<&Node>) {
        for (node, present) in [(before, false), (after, true)] {
            for key in node.iter().flat_map(|node| node.labels.keys()) {
                tally(&mut self.keys, key.clone(), present);
            }
        }
        self.levels.retain(|key, _| self.keys.contains_key(key));
        for (key, level) in &mut self.levels {
            let [old, new] = [before, after].map(|node| node?.labels.get(key));
            if old != new {
                let level = Arc::make_mut(level);
                level.remove(id);
                if let Some(value) = new {
                    level.insert(id, value);
                }
            }
        }
    }

    pub fn note_room(&mut self, id: NodeId) {
        self.slots = self.slots.max(id.index() + 1);
        self.changes.push(id, self.slots);
    }

    #[cfg(test)]
    pub fn forget_bounds(&mut self) {
        self.bounds.clear();
    }
}

impl Cache {
    pub(super) fn has_label(&self, key: &str) -> bool {
        self.indexes.topology.borrow().keys.contains_key(key)
    }

    pub fn level(&self, key: &str) -> Arc<Level> {
        let mut topology = self.indexes.topology.borrow_mut();
        if let Some(level) = topology.levels.get(key) {
            return Arc::clone(level);
        }
        if !topology.keys.contains_key(key) {
            return Arc::default();
        }
        let mut level = Level::default();
        for id in self.existing_nodes.iter() {
            if let Some(value) = self[id].node().and_then(|node| node.labels.get(key)) {
                level.insert(id, value);
            }
        }
        Arc::clone(topology.levels.entry(key.into()).or_insert(Arc::new(level)))
    }

    pub fn domain_bounds(&self, key: &str, bound: Bound) -> Arc<DomainBounds> {
        let level = self.level(key);
        let read = |id: NodeId| {
            level
                .domain_of(id)
                .map(|domain| (domain, bound.pieces(self[id].info())))
                .unwrap_or_default()
        };
        let signature = Signature::of(&(key, bound.resource, bound.piece));
        let Topology {
            changes,
            bounds: kept,
            ..
        } = &mut *self.indexes.topology.borrow_mut();
        if let Some((bounds, position)) = kept.get_mut(&signature)
            && let Some(missed) = changes.since(*position)
        {
            for &id in missed {
                Arc::make_mut(bounds).set(id, read(id));
            }
            *position = changes.end();
            return Arc::clone(bounds);
        }
        let mut bounds = DomainBounds::default();
        for id in level.labelled.iter() {
            bounds.set(id, read(id));
        }
        let bounds = Arc::new(bounds);
        kept.put(signature, (Arc::clone(&bounds), changes.end()));
        bounds
    }
}

//! For affinity and spread: how many pods that a term counts are in each domain of its label.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use rustc_hash::FxHashMap;

use super::change_log::ChangeLog;
use super::filters::NodeFilter;
use super::node_set::{NodeId, NodeSet};
use super::terms::TermIndex;
use super::topology::{DomainId, Level};
use crate::model::Labels;
use crate::model::Signature;
use crate::model::inter_pod_affinity::{Anchor, PodIdentity, Term};
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::pod::{PodId, Presence};
use crate::scheduler::collections::{enlist, tally};

const KEPT_COUNTS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
const KEPT_LABEL_KEYS: NonZeroUsize = NonZeroUsize::new(16).unwrap();
const KEPT_CHANGES: usize = 1024;
/// No label has this key, so the namespace can be indexed as one.
const NAMESPACE: &str = "";

/// Which pods are counted.
#[derive(Clone)]
pub enum Counted {
    Matching(Arc<Term>),
    /// The pods that have this term in their required anti-affinity.
    Holding(Arc<Term>),
    /// For topology spread: the matching pods that are not terminating, on the eligible nodes.
    Spread {
        term: Arc<Term>,
        eligible: Arc<NodeFilter>,
        eligibility: Signature,
    },
}

impl Counted {
    pub fn term(&self) -> &Arc<Term> {
        let (Self::Matching(term) | Self::Holding(term) | Self::Spread { term, .. }) = self;
        term
    }

    pub fn signature(&self) -> Signature {
        match self {
            Self::Matching(term) => term.signature,
            Self::Holding(term) => Signature::of(&term.signature),
            Self::Spread {
                term, eligibility, ..
            } => Signature::of(&(term.signature, eligibility)),
        }
    }

    pub fn includes(
        &self,
        pod: PodIdentity,
        required_anti_affinity: &[Arc<Term>],
        terminating: bool,
    ) -> bool {
        match self {
            Self::Matching(term) => term.matches(pod),
            Self::Holding(term) => required_anti_affinity.contains(term),
            Self::Spread { term, .. } => !terminating && term.matches(pod),
        }
    }

    pub fn covers(&self, node: NodeId) -> bool {
        match self {
            Self::Spread { eligible, .. } => eligible.nodes.contains(node),
            _ => true,
        }
    }
}

#[derive(Clone, Default)]
pub struct TopologyCounts {
    /// With no zeros.
    by_domain: FxHashMap<DomainId, usize>,
    /// How many domains have each count.
    by_count: BTreeMap<usize, usize>,
    /// The nodes of the domains that have any.
    occupied: NodeSet,
    /// Pods that room is kept for. They count only against their own node.
    nominated: BTreeMap<NodeId, usize>,
    /// For spread, how many domains have an eligible node.
    domains: usize,
}

impl TopologyCounts {
    pub fn in_domain(&self, domain: DomainId) -> usize {
        self.by_domain.get(&domain).copied().unwrap_or(0)
    }

    pub fn nominated_on(&self, node: NodeId) -> usize {
        self.nominated.get(&node).copied().unwrap_or(0)
    }

    pub fn occupied(&self) -> &NodeSet {
        &self.occupied
    }

    pub fn is_empty(&self) -> bool {
        self.by_domain.is_empty() && self.nominated.is_empty()
    }

    /// How far the domain is above the emptiest, with the pods that are nominated for the node.
    pub fn skew(&self, domain: DomainId, node: NodeId, min_domains: usize) -> usize {
        let (placed, nominated) = (self.in_domain(domain), self.nominated_on(node));
        let own = placed + nominated;
        if self.domains < min_domains {
            return own;
        }
        let empty = (0, self.domains.saturating_sub(self.by_domain.len()));
        let mut counts = [empty].into_iter().chain(
            self.by_count
                .iter()
                .map(|(count, domains)| (*count, *domains)),
        );
        let emptiest_other =
            counts.find(|(count, domains)| *domains > usize::from(*count == placed));
        emptiest_other.map_or(0, |(count, _)| own.saturating_sub(count))
    }

    pub fn change(&mut self, level: &Level, node: NodeId, nominated: bool, present: bool) {
        let Some(domain) = level.domain_of(node) else {
            return;
        };
        if nominated {
            return tally(&mut self.nominated, node, present);
        }
        let before = self.in_domain(domain);
        let after = if present {
            before + 1
        } else {
            before.saturating_sub(1)
        };
        if before > 0 {
            tally(&mut self.by_count, before, false);
        } else if after > 0 {
            self.occupied |= level.nodes(domain);
        }
        if after > 0 {
            tally(&mut self.by_count, after, true);
            self.by_domain.insert(domain, after);
        } else {
            self.by_domain.remove(&domain);
            self.occupied -= level.nodes(domain);
        }
    }
}

type PodsByValue = HashMap<String, BTreeSet<PodId>>;

pub(super) struct Counts {
    /// The required anti-affinity of the pods on nodes.
    anti_affinity: TermIndex<PodId>,
    /// The pods on nodes, for the label keys that terms have asked for lately.
    by_label: LruCache<String, PodsByValue>,
    changes: ChangeLog<(Arc<Presence>, bool)>,
    /// Each with the end of the log when it was last used.
    kept: LruCache<Signature, (TopologyCounts, usize)>,
}

impl Default for Counts {
    fn default() -> Self {
        Self {
            anti_affinity: TermIndex::default(),
            by_label: LruCache::sparse(KEPT_LABEL_KEYS),
            changes: ChangeLog::default(),
            kept: LruCache::sparse(KEPT_COUNTS),
        }
    }
}

fn value_of<'a>(key: &str, namespace: &'a String, labels: &'a Labels) -> Option<&'a String> {
    if key == NAMESPACE {
        Some(namespace)
    } else {
        labels.get(key)
    }
}

/// The label key that these anchors share, with their values, or with none where any value will do.
fn as_lookup<'a>(anchors: &[Anchor<'a>]) -> Option<(&'a str, Option<Vec<&'a str>>)> {
    let (mut key, mut values) = (NAMESPACE, Vec::new());
    for anchor in anchors {
        match *anchor {
            Anchor::LabelKey(own) => return Some((own, None)),
            Anchor::Label(own, value) => {
                key = own;
                values.push(value);
            }
            Anchor::Namespace(name) => values.push(name),
            _ => return None,
        }
    }
    values.sort_unstable();
    values.dedup();
    Some((key, Some(values)))
}

impl Counts {
    pub fn note_pod(&mut self, id: PodId, pod: &Arc<Presence>, present: bool) {
        for term in pod.required_anti_affinity.iter() {
            if present {
                self.anti_affinity.insert(term, id);
            } else {
                self.anti_affinity.remove(term, &id);
            }
        }
        for (key, by_value) in &mut self.by_label {
            let Some(value) = value_of(key, &pod.namespace, &pod.labels) else {
                continue;
            };
            enlist(by_value, value, id, present);
        }
        if !self.kept.is_empty() {
            self.changes.push((Arc::clone(pod), present), KEPT_CHANGES);
        }
    }

    pub fn forget(&mut self) {
        self.kept.clear();
    }

    /// Pods among which are all that match the term. Adds the pods that it had to look at to `steps`.
    fn candidates(&mut self, cache: &Cache, term: &Term, steps: &mut usize) -> Vec<PodId> {
        /// Each costs a pass over the pods when its key is new.
        const LOOKUPS: usize = 3;
        let mut fewest: Option<Vec<PodId>> = None;
        for (key, values) in term
            .anchors()
            .iter()
            .filter_map(|anchors| as_lookup(anchors))
            .take(LOOKUPS)
        {
            let by_value = self.by_label.get_or_insert_ref(key, || {
                *steps += cache.pods.len() / 4;
                pods_by_value(cache, key)
            });
            let lists: Vec<&BTreeSet<PodId>> = match values {
                Some(values) => values
                    .iter()
                    .filter_map(|value| by_value.get(*value))
                    .collect(),
                None => by_value.values().collect(),
            };
            if fewest.as_ref().is_none_or(|fewest| {
                lists.iter().map(|pods| pods.len()).sum::<usize>() < fewest.len()
            }) {
                fewest = Some(lists.into_iter().flatten().copied().collect());
            }
            if fewest.as_ref().is_some_and(Vec::is_empty) {
                break;
            }
        }
        fewest.unwrap_or_else(|| cache.pods().map(|(id, _)| id).collect())
    }
}

fn pods_by_value(cache: &Cache, key: &str) -> PodsByValue {
    let mut by_value = PodsByValue::new();
    for (id, pod) in cache.pods().filter(|(_, pod)| pod.occupies().is_some()) {
        if let Some(value) = value_of(key, &pod.key.namespace, &pod.labels) {
            enlist(&mut by_value, value, id, true);
        }
    }
    by_value
}

impl Cache {
    /// The anti-affinity terms of pods on nodes that may keep one of these pods, of one namespace, off a node.
    pub fn terms_against(&self, pods: &[PodIdentity]) -> Vec<Arc<Term>> {
        let mut terms = self.indexes.counts.borrow().anti_affinity.may_match(pods);
        terms.retain(|term| self.has_label(&term.topology_key));
        terms
    }

    /// The counts, and the steps that they took.
    pub fn topology_counts(&self, counted: &Counted, level: &Level) -> (TopologyCounts, usize) {
        let apply = |counts: &mut TopologyCounts, pod: &Presence, present: bool| {
            let identity = self.identity(&pod.namespace, &pod.labels);
            if counted.covers(pod.node)
                && counted.includes(identity, &pod.required_anti_affinity, pod.terminating)
            {
                counts.change(level, pod.node, pod.nominated, present);
            }
        };
        let (index, signature) = (&mut *self.indexes.counts.borrow_mut(), counted.signature());
        let cost = counted.term().size();
        if let Some((counts, position)) = index.kept.get_mut(&signature)
            && let Some(missed) = index.changes.since(*position)
        {
            let steps = missed.len() * cost / 4;
            for (pod, present) in missed {
                apply(counts, pod, *present);
            }
            *position = index.changes.end();
            return (counts.clone(), steps);
        }

        let (mut counts, mut steps) = (TopologyCounts::default(), 0);
        let candidates = match counted {
            Counted::Holding(term) => index.anti_affinity.holders(term).copied().collect(),
            Counted::Matching(term) | Counted::Spread { term, .. } => {
                index.candidates(self, term, &mut steps)
            }
        };
        for pod in candidates.iter().filter_map(|id| self.presence(&self[*id])) {
            apply(&mut counts, &pod, true);
        }
        if let Counted::Spread { eligible, .. } = counted {
            counts.domains = if level.is_per_node() {
                (level.labelled() & &eligible.nodes).len()
            } else {
                level
                    .domains()
                    .filter(|domain| level.nodes(*domain).intersects(&eligible.nodes))
                    .count()
            };
        }
        index
            .kept
            .put(signature, (counts.clone(), index.changes.end()));
        (counts, steps + candidates.len() * cost)
    }
}

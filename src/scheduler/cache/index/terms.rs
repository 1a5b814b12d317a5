//! Affinity terms, looked up by a pod that they may match.

use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::Signature;
use crate::model::inter_pod_affinity::{Anchor, PodIdentity, Term};

struct Entry<T> {
    term: Arc<Term>,
    anchors: Vec<Signature>,
    holders: BTreeSet<T>,
}

/// Terms, each with those who hold it. A term that matches nothing costs a lookup nothing.
pub struct TermIndex<T> {
    entries: FxHashMap<Signature, Entry<T>>,
    by_anchor: FxHashMap<Signature, FxHashSet<Signature>>,
}

impl<T> Default for TermIndex<T> {
    fn default() -> Self {
        Self {
            entries: FxHashMap::default(),
            by_anchor: FxHashMap::default(),
        }
    }
}

impl<T: Ord> TermIndex<T> {
    pub fn insert(&mut self, term: &Arc<Term>, holder: T) {
        let entry = self.entries.entry(term.signature).or_insert_with(|| {
            // Under the least used of its anchors, so that terms which differ in one label do not pile up under another.
            let lists = term
                .anchors()
                .into_iter()
                .map(|list| list.iter().map(Signature::of).collect::<Vec<_>>());
            let crowding = |list: &Vec<Signature>| {
                list.iter()
                    .filter_map(|anchor| self.by_anchor.get(anchor))
                    .map(FxHashSet::len)
                    .sum::<usize>()
            };
            let anchors = lists.min_by_key(crowding).unwrap_or_default();
            for anchor in &anchors {
                self.by_anchor
                    .entry(*anchor)
                    .or_default()
                    .insert(term.signature);
            }
            Entry {
                term: Arc::clone(term),
                anchors,
                holders: BTreeSet::new(),
            }
        });
        entry.holders.insert(holder);
    }

    pub fn remove(&mut self, term: &Term, holder: &T) {
        let Some(entry) = self.entries.get_mut(&term.signature) else {
            return;
        };
        entry.holders.remove(holder);
        if !entry.holders.is_empty() {
            return;
        }
        for anchor in std::mem::take(&mut entry.anchors) {
            if let Some(terms) = self.by_anchor.get_mut(&anchor) {
                terms.remove(&term.signature);
                if terms.is_empty() {
                    self.by_anchor.remove(&anchor);
                }
            }
        }
        self.entries.remove(&term.signature);
    }

    pub fn holders(&self, term: &Term) -> impl Iterator<Item = &T> + use<'_, T> {
        self.entries
            .get(&term.signature)
            .into_iter()
            .flat_map(|entry| &entry.holders)
    }

    /// The terms that may match one of these pods of one namespace. Each term is tried once, however many they are.
    pub fn may_match(&self, pods: &[PodIdentity]) -> Vec<Arc<Term>> {
        let Some(&first) = pods.first().filter(|_| !self.entries.is_empty()) else {
            return Vec::new();
        };
        let (mut varying, mut anchors) = (
            BTreeSet::new(),
            first
                .anchors()
                .map(|anchor| Signature::of(&anchor))
                .collect::<FxHashSet<_>>(),
        );
        for pod in &pods[1..] {
            for (key, value) in pod
                .labels
                .iter()
                .filter(|(key, value)| first.labels.get(*key) != Some(value))
            {
                varying.insert(key.as_str());
                anchors.extend(
                    [Anchor::Label(key, value), Anchor::LabelKey(key)]
                        .iter()
                        .map(Signature::of),
                );
            }
            varying.extend(
                first
                    .labels
                    .keys()
                    .filter(|key| !pod.labels.contains_key(*key))
                    .map(String::as_str),
            );
        }
        let filed = anchors
            .iter()
            .filter_map(|anchor| self.by_anchor.get(anchor))
            .flatten();
        let terms = filed.filter_map(|signature| Some(&self.entries.get(signature)?.term));
        terms
            .filter(|term| term.may_match(first, &varying))
            .cloned()
            .collect()
    }

    /// The terms that match the pod, and how many had to be tried.
    pub fn matching(&self, pod: PodIdentity) -> (Vec<Arc<Term>>, usize) {
        if self.entries.is_empty() {
            return (Vec::new(), 0);
        }
        let (mut found, mut tried) = (Vec::new(), 0);
        for signature in pod
            .anchors()
            .filter_map(|anchor| self.by_anchor.get(&Signature::of(&anchor)))
            .flatten()
        {
            tried += 1;
            found.extend(
                self.entries
                    .get(signature)
                    .map(|entry| &entry.term)
                    .filter(|term| term.matches(pod)),
            );
        }
        (
            found
                .into_iter()
                .sorted_by_key(|term| term.signature)
                .dedup()
                .cloned()
                .collect(),
            tried,
        )
    }
}

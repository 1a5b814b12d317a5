//! Affinity terms, looked up by a pod that they may match.

use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::Signature;
use crate::model::inter_pod_affinity::{PodIdentity, Term};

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

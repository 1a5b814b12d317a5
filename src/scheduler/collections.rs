//! Small collections that several parts of the scheduler use.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::hash::Hash;

/// Counts one more or one fewer, and keeps no zeros.
pub fn tally<K: Ord>(counts: &mut BTreeMap<K, usize>, key: K, present: bool) {
    let before = counts.remove(&key).unwrap_or(0);
    let after = if present {
        before + 1
    } else {
        before.saturating_sub(1)
    };
    if after > 0 {
        counts.insert(key, after);
    }
}

/// Adds an item to a list or takes it off, and keeps no empty lists.
pub fn enlist<K: Clone + Eq + Hash, T: Ord>(
    lists: &mut HashMap<K, BTreeSet<T>>,
    list: &K,
    item: T,
    present: bool,
) {
    if let Some(items) = lists.get_mut(list) {
        if present {
            items.insert(item);
        } else {
            items.remove(&item);
        }
        if items.is_empty() {
            lists.remove(list);
        }
    } else if present {
        lists.insert(list.clone(), [item].into());
    }
}

/// A first-in, first-out queue in which a key waits at most once.
pub struct Fifo<K> {
    order: VecDeque<K>,
    present: HashSet<K>,
}

impl<K> Default for Fifo<K> {
    fn default() -> Self {
        Self {
            order: VecDeque::new(),
            present: HashSet::new(),
        }
    }
}

impl<K: Clone + Eq + Hash> Fifo<K> {
    /// False when the key was waiting already.
    pub fn push(&mut self, key: K) -> bool {
        let is_new = self.present.insert(key.clone());
        if is_new {
            self.order.push_back(key);
        }
        is_new
    }

    pub fn pop(&mut self) -> Option<K> {
        let key = self.order.pop_front()?;
        self.present.remove(&key);
        Some(key)
    }

    pub fn len(&self) -> usize {
        self.order.len()
    }
}

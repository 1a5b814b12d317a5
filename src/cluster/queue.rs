use std::collections::{HashSet, VecDeque};
use std::hash::Hash;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::Stream;
use tokio::sync::Notify;

/// A first-in, first-out queue for one reader, in which a key waits at most once.
pub struct Queue<K> {
    keys: Mutex<(VecDeque<K>, HashSet<K>)>,
    arrived: Notify,
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        Self {
            keys: Mutex::new((VecDeque::new(), HashSet::new())),
            arrived: Notify::new(),
        }
    }
}

impl<K: Clone + Eq + Hash + Send + 'static> Queue<K> {
    fn lock(&self) -> MutexGuard<'_, (VecDeque<K>, HashSet<K>)> {
        self.keys.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn push(&self, key: K) {
        let (order, present) = &mut *self.lock();
        if present.insert(key.clone()) {
            order.push_back(key);
            self.arrived.notify_one();
        }
    }

    pub fn push_after(self: &Arc<Self>, delay: Duration, key: K) {
        let queue = Arc::clone(self);
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            queue.push(key);
        });
    }

    pub fn len(&self) -> usize {
        self.lock().0.len()
    }

    pub fn try_pop(&self) -> Option<K> {
        let (order, present) = &mut *self.lock();
        order.pop_front().inspect(|key| _ = present.remove(key))
    }

    pub async fn pop(&self) -> K {
        loop {
            if let Some(key) = self.try_pop() {
                return key;
            }
            self.arrived.notified().await;
        }
    }

    pub fn stream(self: &Arc<Self>) -> impl Stream<Item = K> + Send + use<K> {
        futures::stream::unfold(Arc::clone(self), async |queue| {
            Some((queue.pop().await, queue))
        })
    }
}

//! The queues through which the scheduler hands objects and Events to the controllers.

use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use futures::Stream;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::collections::Fifo;

/// A controller's queue. It has one reader, and a key waits in it at most once.
pub struct WorkQueue<K> {
    keys: Mutex<Fifo<K>>,
    arrived: Notify,
}

impl<K> Default for WorkQueue<K> {
    fn default() -> Self {
        Self {
            keys: Mutex::default(),
            arrived: Notify::new(),
        }
    }
}

impl<K: Clone + Eq + Hash + Send + 'static> WorkQueue<K> {
    pub fn push(&self, key: K) {
        if self.keys.lock().push(key) {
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
        self.keys.lock().len()
    }

    pub fn try_pop(&self) -> Option<K> {
        self.keys.lock().pop()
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

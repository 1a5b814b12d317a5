//! Reads the pods of the watch.

use std::num::NonZeroUsize;

use k8s_openapi::api::core::v1::Pod;
use lru::LruCache;

use crate::api::workload;
use crate::client::events::{Event, Subject};
use crate::scheduler::cache::Update;
use crate::scheduler::cache::pod::{PodEntry, serves_volcano};
use crate::scheduler::cache::recent_parts::RecentParts;

/// An owner's pods all have the same mistake. This many are remembered, so that each is said once.
const MISTAKES_KEPT: NonZeroUsize = NonZeroUsize::new(256).unwrap();

pub struct PodReader {
    scheduler_names: Vec<String>,
    recent: RecentParts,
    said: LruCache<Event, ()>,
}

impl PodReader {
    pub fn new(scheduler_names: Vec<String>) -> Self {
        Self {
            scheduler_names,
            recent: RecentParts::default(),
            said: LruCache::new(MISTAKES_KEPT),
        }
    }

    pub fn serves_volcano(&self) -> bool {
        serves_volcano(&self.scheduler_names)
    }

    pub fn read(&mut self, pod: Option<&Pod>) -> Vec<Update> {
        let Some((pod, entry)) =
            pod.and_then(|pod| Some((pod, PodEntry::of(pod, &self.scheduler_names)?)))
        else {
            return vec![Update::Pod(None)];
        };
        let mut updates = Vec::new();
        for event in self.mistakes(pod, &entry) {
            if self.said.put(event.clone(), ()).is_none() {
                updates.push(Update::Mistake(Box::new(event)));
            }
        }
        updates.push(Update::Pod(Some(Box::new(self.recent.share(entry)))));
        updates
    }

    fn mistakes(&self, pod: &Pod, entry: &PodEntry) -> Vec<Event> {
        if !entry.is_active() {
            return Vec::new();
        }
        let scheduler = pod
            .spec
            .as_ref()
            .and_then(|spec| spec.scheduler_name.as_deref());
        let mistakes = workload::mistakes(
            &pod.metadata,
            scheduler.filter(|_| entry.membership.is_none()),
            entry.domain.is_some(),
            self.serves_volcano(),
        );
        let subject = || Subject::controller_of(&pod.metadata).unwrap_or_else(|| Subject::of(pod));
        mistakes
            .into_iter()
            .map(|(reason, note)| subject().warning(reason, &note).once())
            .collect()
    }
}

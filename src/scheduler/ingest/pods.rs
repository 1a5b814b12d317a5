//! Reads the pods of the watch.

use std::num::NonZeroUsize;

use k8s_openapi::api::core::v1::Pod;
use lru::LruCache;

use crate::api::names::resource::GPU;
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
        updates.extend(refusal(pod));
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

/// A kubelet that has too few devices refuses a pod without asking the agent, and in words that name no cause.
fn refusal(pod: &Pod) -> Option<Update> {
    let status = pod.status.as_ref()?;
    let (reason, message) = (status.reason.as_ref()?, status.message.as_ref()?);
    let is_refused = reason == "UnexpectedAdmissionError" || reason.starts_with("OutOf");
    let node = pod
        .spec
        .as_ref()?
        .node_name
        .clone()
        .filter(|_| is_refused && message.contains(GPU))?;
    let note = format!(
        "{node} offers GPUs both to the device plugin and to resource claims, and claims took some first. \
         kube-scheduler counts the two apart: create the pod again, or set schedulerName: oarlock on all pods of such nodes"
    );
    let event = Box::new(Subject::of(pod).warning("LostGpuToClaim", &note).once());
    Some(Update::Refusal { node, event })
}

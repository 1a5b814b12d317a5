//! The invariant of limits and guarantees. The policy divides a GPU into two to four shares, so use is known only
//! between two bounds, which are counted in quarters of a GPU.

use super::{Checker, GPU, WATCH_LAG_MILLIS, asks, holds_room};
use crate::soak::history::Pod;

const QUARTERS: u64 = 4;
const SHARE: &str = "nvidia.com/gpu.shared";
const GPUS_OF_A_NODE: u64 = 4;
/// An eviction may follow this long after the state that called for it.
const EVICTION_LAG_MILLIS: u64 = 2 * WATCH_LAG_MILLIS;

fn at_least(pod: &Pod) -> u64 {
    asks(pod, GPU) * QUARTERS + asks(pod, SHARE)
}

/// A pod that takes only a channel locks its node's GPUs away, and a share that is off offer counts as a whole GPU.
fn at_most(pod: &Pod) -> u64 {
    match asks(pod, GPU) + asks(pod, SHARE).min(1) {
        0 => GPUS_OF_A_NODE * QUARTERS,
        gpus => gpus * QUARTERS,
    }
}

fn waits(pod: &Pod) -> bool {
    pod.node.is_none() && !pod.terminating
}

impl<'a> Checker<'a> {
    fn neighbours(&self, pod: &'a Pod) -> impl Iterator<Item = &'a Pod> {
        let pods = self.pods.values().copied();
        pods.filter(move |other| other.namespace == pod.namespace)
    }

    /// The most that the pod's queue may be charged. A waiting pod's Binding may be on its way.
    fn most_charged(&self, pod: &'a Pod) -> u64 {
        let charged = self
            .neighbours(pod)
            .filter(|own| holds_room(own) || waits(own));
        charged.map(at_most).sum()
    }

    /// Notes what has held of the pod's queue up to now. It must come before each change of a pod.
    pub(super) fn note_queue(&mut self, pod: &'a Pod) {
        let Some(queue) = self.queues.get(&*pod.namespace).copied() else {
            return;
        };
        if self.most_charged(pod) > queue.guaranteed * QUARTERS {
            self.borrowed_at.insert(&queue.name, self.now);
        }
    }

    pub(super) fn check_limit(&mut self, pod: &'a Pod) {
        let Some(queue) = self.queues.get(&*pod.namespace).copied() else {
            return;
        };
        let bound = self
            .neighbours(pod)
            .filter(|own| own.ours && holds_room(own));
        let used: u64 = bound.map(at_least).sum();
        let holds = used <= queue.limit * QUARTERS || !self.is_in_order();
        self.require(11, holds, || {
            format!("{} takes {} past its limit", pod.name, queue.name)
        });
    }

    /// Whether its queue has borrowed of late, or a gang of that queue may have wanted its room.
    pub(super) fn may_lose_its_room(&self, pod: &'a Pod) -> bool {
        let is_recent = |at: &u64| at + EVICTION_LAG_MILLIS >= self.now;
        let is_rival = |(other, at): &(&Pod, u64)| {
            other.namespace == pod.namespace
                && other.gang != pod.gang
                && other.urgent >= pod.urgent
                && (is_recent(at) || self.pods.get(&*other.uid).is_some_and(|own| waits(own)))
        };
        self.borrowed_at.get(&*pod.namespace).is_some_and(is_recent)
            || self.waited_at.values().any(is_rival)
    }

    /// Must see the pod's state before each change too.
    pub(super) fn note_waiting(&mut self, pod: &'a Pod) {
        if waits(pod) && !self.queues.is_empty() {
            self.waited_at.insert(&pod.uid, (pod, self.now));
        }
    }

    /// Whether the pod may be kept waiting by its queue's limit, or by another gang's reservation.
    pub(super) fn may_be_held_by_queues(&self, pod: &'a Pod) -> bool {
        self.queues.get(&*pod.namespace).is_some_and(|queue| {
            self.most_charged(pod) > queue.limit * QUARTERS
                || self
                    .pods
                    .values()
                    .any(|other| waits(other) && other.gang != pod.gang)
        })
    }
}

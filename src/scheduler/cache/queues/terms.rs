//! Which queue a gang or a pod is in, and what it has said about being evicted.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;

use super::tree::QueueId;
use crate::api::condition::{Cause, Reason};
use crate::api::names::label;
use crate::api::workload::{Membership, foreign_queue};
use crate::scheduler::cache::owner::Owner;
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::cache::{Cache, NO_LABELS};
use crate::scheduler::order::GangId;

/// Of a gang whose members all say something else, only so many wishes are read from each end of their order.
const WISHES_READ: usize = 4;

#[derive(Clone, Debug)]
pub struct QueueTerms<'a> {
    /// The queue that it is charged to: the one in which it started, or else the one that it names. Where that will not
    /// have it, it is its namespace's.
    pub queue: QueueId,
    pub named: Option<&'a str>,
    pub preemptible: bool,
    pub max_run: Option<Duration>,
    /// Why it may not start.
    pub refusal: Option<Cause>,
}

impl Cache {
    /// The terms of the pod's gang. What one member says holds for all, and a hand-written PodGroup has the last word.
    pub fn queue_terms<'a>(&'a self, pod: &'a PodEntry) -> QueueTerms<'a> {
        let (own, shared) = match pod.membership.as_deref() {
            Some(Membership::Named(key) | Membership::Derived(key, _)) => {
                (None, self.queues.wishes.get(key))
            }
            _ => (pod.queue_wish.as_deref(), None),
        };
        let shared = shared.into_iter().flat_map(|all| {
            let last = all
                .keys()
                .rev()
                .take(all.len().saturating_sub(WISHES_READ).min(WISHES_READ));
            all.keys().take(WISHES_READ).chain(last)
        });
        let wishes = shared.map(Arc::as_ref).chain(own);
        let spec = match pod.membership.as_deref() {
            Some(Membership::Named(key)) => self.named_group(key).map(|group| &group.spec),
            _ => None,
        };
        let max_run = spec
            .and_then(|spec| spec.max_run_seconds)
            .or_else(|| wishes.clone().filter_map(|wish| wish.max_run_seconds).max());
        let preemptible = spec
            .and_then(|spec| spec.preemptible)
            .or_else(|| wishes.clone().filter_map(|wish| wish.preemptible).min());

        let stated = spec.and_then(|spec| spec.queue.as_deref().filter(|own| !own.is_empty()));
        let mut own_first = pod.queue_wish.as_deref().into_iter().chain(wishes.clone());
        let labelled = own_first.find_map(|wish| wish.queue.as_deref());
        let foreign = || {
            let of_the_group = self.group_of(pod).and_then(|own| foreign_queue(&own.queue));
            let of_a_member = wishes
                .clone()
                .find_map(|wish| wish.foreign_queue.as_deref());
            of_the_group.or(of_a_member)
        };
        let named = stated
            .or(labelled)
            .or_else(|| foreign().filter(|_| self.has_queues()));
        let admitted = pod.admitted();
        let charged_to = match admitted {
            Some(own) => Some(own.queue.as_str()).filter(|name| !name.is_empty()),
            None => named,
        };
        let (queue, refusal) = self.queue_named(charged_to, &pod.key.namespace);
        QueueTerms {
            queue,
            named,
            preemptible: preemptible.unwrap_or(pod.membership.is_some())
                || admitted.is_some_and(|own| own.preemptible),
            max_run: max_run.map(|seconds| Duration::from_secs(seconds.into())),
            refusal,
        }
    }

    /// The terms of these members together, of which `model` is one. A deadline counts only if it ends them all.
    pub fn joint_terms<'a>(
        &'a self,
        model: &'a PodEntry,
        mut members: impl Iterator<Item = &'a PodEntry> + Clone,
    ) -> QueueTerms<'a> {
        let mut terms = self.queue_terms(model);
        terms.preemptible |= members
            .clone()
            .any(|pod| pod.admitted().is_some_and(|own| own.preemptible));
        let deadline = |pod: &PodEntry| {
            let own = pod
                .queue_wish
                .as_ref()
                .and_then(|wish| wish.deadline_seconds);
            own.or_else(|| match self.owner_of(pod)? {
                Owner::Job(job) => job.deadline_seconds,
                _ => None,
            })
        };
        terms.max_run = terms.max_run.or_else(|| {
            let longest = members.try_fold(0, |longest, pod| Some(deadline(pod)?.max(longest)))?;
            Some(Duration::from_secs(longest.into()))
        });
        terms
    }

    /// `None` for a gang with no active pods.
    pub fn queue_terms_of(&self, gang: &GangId) -> Option<QueueTerms<'_>> {
        let members = self.members(gang).map(|pod| &self[pod]);
        let active = members.filter(|pod| pod.is_active()).collect_vec();
        Some(self.joint_terms(active.first()?, active.iter().copied()))
    }

    /// The terms of a gang with these waiting members. The error says why they may not start.
    pub fn admit_to_queue<'a>(
        &'a self,
        waiting: &[&'a PodEntry],
    ) -> Result<Option<QueueTerms<'a>>, Cause> {
        let wishes = || waiting.iter().filter_map(|pod| pod.queue_wish.as_deref());
        if let Some(why) = wishes().find_map(|wish| wish.mistake.as_ref()) {
            return Err(Reason::InvalidGang.because(why));
        }
        // Members on nodes are not asked, so that a StatefulSet can roll into another queue.
        let named = wishes().filter_map(|wish| wish.queue.as_deref());
        if let Some((one, other)) = named.minmax().into_option().filter(|(a, b)| a != b) {
            return Err(Reason::InvalidGang.because(format!(
                "its pods name the queues {one} and {other}: give them the same label {}",
                label::QUEUE
            )));
        }
        match waiting
            .first()
            .map(|pod| self.joint_terms(pod, waiting.iter().copied()))
        {
            Some(QueueTerms {
                refusal: Some(cause),
                ..
            }) => Err(cause),
            terms => Ok(terms),
        }
    }

    fn queue_named(&self, named: Option<&str>, namespace: &str) -> (QueueId, Option<Cause>) {
        let tree = self.queue_tree();
        let labels = self.namespaces.get(namespace).unwrap_or(&NO_LABELS);
        let is_open = |id: &QueueId| tree[*id].admits(namespace, labels);
        let usual = || tree.find(namespace).filter(is_open).unwrap_or_default();
        let fault = |id: QueueId| {
            let (name, why) = (&tree[id].name, &tree[id].fault.as_ref()?.message);
            Some(Reason::QueueNotReady.because(format!("the Queue {name} is not ready: {why}")))
        };
        let Some(name) = named else {
            return (usual(), tree.find(namespace).and_then(fault));
        };
        match tree.find(name) {
            Some(id) if is_open(&id) => (id, fault(id)),
            Some(id) => {
                let why = format!("the Queue {name} does not select the namespace {namespace}");
                (
                    usual(),
                    fault(id).or(Some(Reason::QueueClosed.because(why))),
                )
            }
            None => {
                let why = format!("the Queue {name} does not exist");
                (usual(), Some(Reason::QueueMissing.because(why)))
            }
        }
    }
}

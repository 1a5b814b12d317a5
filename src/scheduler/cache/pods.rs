//! Reading and changing the cache's pods.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;

use super::index::NodeId;
use super::owner::Owner;
use super::pod::{Origin, Placed, PodEntry, PodId, PodPhase, PodRef, Presence, Reserved};
use super::{Cache, ClusterEvent, Reconcile, Subject};
use crate::api::key::Key;
use crate::api::names::label;
use crate::scheduler::collections::{enlist, tally};

impl std::ops::Index<PodId> for Cache {
    type Output = PodEntry;

    fn index(&self, id: PodId) -> &PodEntry {
        &self.pods[id.0]
    }
}

impl Cache {
    pub fn pod(&self, key: &Key) -> Option<&PodEntry> {
        Some(&self[*self.pod_ids.get(key)?])
    }

    pub fn find(&self, pod: &PodRef) -> Option<PodId> {
        self.pod_ids
            .get(&pod.key)
            .copied()
            .filter(|id| self[*id].uid == pod.uid)
    }

    pub fn pods(&self) -> impl Iterator<Item = (PodId, &PodEntry)> {
        self.pods.iter().map(|(slot, pod)| (PodId(slot), pod))
    }

    pub(super) fn pod_in_slot(&self, id: PodId) -> Option<&PodEntry> {
        self.pods.get(id.0)
    }

    pub fn pod_count(&self) -> usize {
        self.pods.len()
    }

    /// The pods that room is kept for.
    pub fn nominated(&self) -> impl Iterator<Item = PodId> {
        self.nominated.iter().copied()
    }

    /// The lowest priority of a pod that might be preempted.
    pub fn lowest_priority(&self) -> Option<i32> {
        self.priorities.keys().next().copied()
    }

    /// A DaemonSet's pod or a static one, which would only come back if it left.
    pub fn is_permanent(&self, pod: &PodEntry) -> bool {
        match pod.origin {
            Origin::Workload => false,
            Origin::Static => true,
            Origin::DaemonSet => self.owner_of(pod) == Some(&Owner::DaemonSet),
        }
    }

    /// Whether the pod has done its work. One that is told to stop can exit with 0 too, and a replica is never done.
    pub fn has_succeeded(&self, pod: &PodEntry) -> bool {
        pod.phase == PodPhase::Succeeded
            && !pod.terminating()
            && !matches!(
                self.owner_of(pod),
                Some(Owner::Replicas(_) | Owner::Revision(_))
            )
    }

    pub fn node_of(&self, pod: &PodEntry) -> Option<NodeId> {
        self.node_id(pod.occupies()?)
    }

    pub fn presence(&self, pod: &PodEntry) -> Option<Presence> {
        Some(Presence {
            node: self.node_of(pod)?,
            namespace: pod.key.namespace.clone(),
            labels: Arc::clone(&pod.labels),
            required_anti_affinity: Arc::clone(&pod.required_anti_affinity),
            terminating: pod.terminating(),
            nominated: pod.placed.is_none(),
        })
    }

    /// Takes a pod from its watch.
    pub fn observe_pod(&mut self, key: &Key, mut pod: Option<PodEntry>) {
        if let Some(pod) = &mut pod {
            self.give_group_priority(pod);
            self.follow_peers_into_their_domain(pod);
            if pod.domain.is_none() {
                pod.domain = self.claimed_link(pod);
            }
        }
        let known = self.pod_ids.get(key).copied();
        match (known, pod) {
            (Some(id), Some(pod)) if self[id].uid == pod.uid => self.observe_change(id, pod),
            (known, pod) => {
                if let Some(id) = known {
                    self.remove_pod(id);
                }
                if let Some(pod) = pod {
                    self.add_pod(pod);
                }
            }
        }
        self.refresh_stale_nodes();
    }

    /// Release 0.1.0 gave each of a JobSet's Jobs a domain, and a replacement must be able to reach such peers.
    fn follow_peers_into_their_domain(&self, pod: &mut PodEntry) {
        let plain = pod
            .unbound
            .as_ref()
            .and_then(|unbound| unbound.plain_domain.as_deref());
        let is_peer = |other: &PodEntry| {
            other.bound().is_some() && other.is_active() && other.owner == pod.owner
        };
        if let Some(plain) = plain.filter(|plain| pod.domain.as_ref() != Some(plain))
            && self.pods_of(&plain.key).any(is_peer)
        {
            pod.domain = Some(plain.clone());
        }
    }

    fn observe_change(&mut self, id: PodId, mut new: PodEntry) {
        let old = &self[id];
        // The watch can trail a Binding or an eviction.
        new.deletion = new.deletion.or(old.deletion);
        // A pod stays in its domain when its claim or that domain goes first.
        new.domain = new.domain.take().or_else(|| old.domain.clone());
        if new.placed.is_none() {
            new.placed.clone_from(&old.placed);
            if new.is_active() {
                new.reserved.clone_from(&old.reserved);
            }
        }
        if let Some((old, new)) = old.bound().zip(new.placed.as_mut()) {
            // Its owner can edit the annotation.
            new.admitted.clone_from(&old.admitted);
        }
        let (was_finished, succeeded) = (
            old.finished(),
            old.phase != PodPhase::Succeeded && self.has_succeeded(&new),
        );
        let is_unready_now = old.ready && !new.ready;
        if succeeded && let Some((gang, attempt)) = new.gang().zip(new.attempt()) {
            self.events.push(ClusterEvent::MemberSucceeded {
                gang,
                attempt: attempt.id.clone(),
            });
        }
        // A budget may now let it go.
        if is_unready_now
            && self
                .budgets(&new.key.namespace)
                .any(|(_, budget)| budget.lets_unready_go && budget.covers(&new))
        {
            self.events.push(ClusterEvent::Changed(Subject::Budgets));
        }
        // That a pod runs or is ready changes no plan.
        if !was_finished && !new.finished() {
            let old = &mut self.pods[id.0];
            (old.phase, old.ready) = (new.phase, new.ready);
        }
        if new == self[id] {
            self.events.extend(new.gang().map(ClusterEvent::GangStatus));
            self.touch_domains_of(&new);
            self.pods[id.0] = new;
        } else {
            self.replace_pod(id, &new);
        }
    }

    /// Records what the scheduler does with its pods, unless the watch has already told the outcome.
    pub fn assume(&mut self, places: impl IntoIterator<Item = (PodId, Option<Placed>)>) {
        for (id, placed) in places {
            if self[id].unbound.is_some() {
                self.replace_pod(
                    id,
                    &PodEntry {
                        placed,
                        reserved: None,
                        ..self[id].clone()
                    },
                );
            }
        }
        self.refresh_stale_nodes();
    }

    /// Keeps room for pods that the API server has not bound, or gives it up.
    pub fn reserve(&mut self, places: impl IntoIterator<Item = (PodId, Option<Reserved>)>) {
        for (id, reserved) in places {
            let pod = &self[id];
            if pod.bound().is_none()
                && (pod.placed.is_some() || pod.reserved.as_deref() != reserved.as_ref())
            {
                self.replace_pod(
                    id,
                    &PodEntry {
                        placed: None,
                        reserved: reserved.map(Box::new),
                        ..pod.clone()
                    },
                );
            }
        }
        self.refresh_stale_nodes();
    }

    /// Records an eviction that the watch has not shown yet.
    pub fn assume_evicted(&mut self, id: PodId, now: Timestamp) {
        if !self[id].terminating() {
            self.replace_pod(
                id,
                &PodEntry {
                    deletion: Some(now),
                    ..self[id].clone()
                },
            );
            self.refresh_stale_nodes();
        }
    }

    pub(super) fn add_pod(&mut self, pod: PodEntry) {
        if pod.expected.is_none() {
            self.observe_requests(&pod);
        }
        let id = PodId(self.pods.vacant_key());
        self.pod_ids.insert(pod.key.clone(), id);
        self.link_queue_wish(&pod, true);
        self.link_gang(id, &pod, true);
        self.link_room(id, &pod, true);
        self.link_claims(id, None, Some(&pod));
        self.link_domain(id, &pod, true);
        self.note_presence(id, None, self.presence(&pod));
        if pod.bound().is_some() {
            self.events.push(ClusterEvent::PodBound {
                priority: pod.priority,
            });
        }
        self.pods.insert(pod);
    }

    pub(super) fn remove_pod(&mut self, id: PodId) {
        let pod = self.pods.remove(id.0);
        self.pod_ids.remove(&pod.key);
        self.note_presence(id, self.presence(&pod), None);
        self.note_departure(&pod);
        self.link_domain(id, &pod, false);
        self.link_room(id, &pod, false);
        self.link_claims(id, Some(&pod), None);
        self.link_gang(id, &pod, false);
        self.link_queue_wish(&pod, false);
    }

    pub(super) fn replace_pod(&mut self, id: PodId, new: &PodEntry) {
        let old = std::mem::replace(&mut self.pods[id.0], new.clone());
        let before = self.presence(&old);
        if new.expected.is_some() {
            self.expecting.extend(new.gang());
        } else if old.membership == new.membership && old.owner == new.owner {
            self.events.extend(new.gang().map(ClusterEvent::Gang));
        } else {
            self.link_gang(id, &old, false);
            self.link_gang(id, new, true);
        }
        let has_new_terms = old.queue_wish != new.queue_wish
            || old.membership != new.membership
            || old.admitted() != new.admitted();
        if has_new_terms || old.finished() != new.finished() {
            self.link_queue_wish(new, true);
            self.link_queue_wish(&old, false);
        }
        if let Some(node) = self.node_of(new)
            && (has_new_terms
                || old.deletion != new.deletion
                || old.bound().is_some() != new.bound().is_some())
        {
            self.recharge_node(node);
        }
        if new.occupies().is_none() {
            self.note_departure(&old);
        }
        if !takes_the_same_room(&old, new) {
            self.link_room(id, &old, false);
            self.link_room(id, new, true);
        } else if old.deletion != new.deletion {
            // A gang that is waiting to preempt can now count on this room.
            self.events
                .extend(self.node_of(new).map(ClusterEvent::Freed));
        }
        self.link_claims(id, Some(&old), Some(new));
        self.link_domain(id, &old, false);
        self.link_domain(id, new, true);
        self.note_presence(id, before, self.presence(new));
        if old.bound().is_none() && new.bound().is_some() {
            self.events.push(ClusterEvent::PodBound {
                priority: new.priority,
            });
        }
    }

    fn observe_requests(&mut self, pod: &PodEntry) {
        let epoch = self.histogram.epoch;
        let constraints = pod
            .unbound
            .as_ref()
            .and_then(|unbound| unbound.constraints.as_deref().ok());
        self.histogram
            .observe(&pod.requests, constraints, self.nodes.len());
        if self.histogram.epoch != epoch && self.indexes.follow_histogram(&self.histogram) {
            self.reclassify_nodes();
        }
    }

    fn note_presence(&mut self, id: PodId, before: Option<Presence>, after: Option<Presence>) {
        if before == after {
            return;
        }
        if let Some(before) = before.map(Arc::new) {
            self.indexes.note_pod(id, &before, false);
            self.events.push(ClusterEvent::PodRemoved(before));
        }
        if let Some(after) = after.map(Arc::new) {
            self.indexes.note_pod(id, &after, true);
            self.events.push(ClusterEvent::PodAdded(after));
        }
    }

    fn link_gang(&mut self, id: PodId, pod: &PodEntry, present: bool) {
        let Some(gang) = pod.gang() else { return };
        if pod.expected.is_some() {
            return enlist(&mut self.expected, &gang, id, present);
        }
        enlist(&mut self.members, &gang, id, present);
        self.sources.count_member(pod, &gang, present);
        if let Some(owner) = &pod.owner {
            self.owners.count_member(owner, &gang, present);
        }
        self.events.push(ClusterEvent::Gang(gang));
    }

    fn link_room(&mut self, id: PodId, pod: &PodEntry, present: bool) {
        let Some(name) = pod.occupies() else { return };
        let node = self.node_entry(name);
        self.nodes[node.index()].set_pod(id, present);
        self.stale_nodes.insert(node);
        if !present {
            self.events.push(ClusterEvent::Freed(node));
        }
        if pod.placed.is_some() {
            // A real DaemonSet's pod is counted too. That costs a search for victims that finds none.
            if pod.origin != Origin::Static {
                tally(&mut self.priorities, pod.priority, present);
            }
        } else if present {
            self.nominated.insert(id);
        } else {
            self.nominated.remove(&id);
        }
        for claim in &pod.claims {
            enlist(&mut self.storage.users, &claim.key, id, present);
            if !present && self.storage.is_exclusive(&claim.key) {
                self.events
                    .push(ClusterEvent::Changed(Subject::Claim(claim.key.clone())));
            }
        }
        if !present && !pod.claims.is_empty() {
            self.events
                .push(ClusterEvent::Changed(Subject::Attachments));
        }
    }

    fn link_domain(&mut self, id: PodId, pod: &PodEntry, present: bool) {
        if pod.expected.is_some() {
            return;
        }
        if let Some(domain) = pod.domain_key() {
            enlist(&mut self.domain_pods, domain, id, present);
            self.events
                .push(ClusterEvent::Changed(Subject::Domain(domain.clone())));
            self.touch_domains_of(pod);
        } else if let Some(name) = pod.labels.get(label::COMPUTE_DOMAIN)
            && !name.is_empty()
            && !pod.finished()
        {
            let domain = Key::new(&pod.key.namespace, name);
            enlist(&mut self.channelless, &domain, id, present);
            self.reconcile(Reconcile::Domain(domain));
        }
    }

    /// The pod's own domain, and those that have its node.
    fn touch_domains_of(&mut self, pod: &PodEntry) {
        let Some(own) = pod.domain_key() else { return };
        let holders = self
            .node_of(pod)
            .map(|node| self[node].domains().clone())
            .unwrap_or_default();
        for domain in holders.into_iter().chain([own.clone()]) {
            self.reconcile(Reconcile::Domain(domain));
        }
    }

    fn note_departure(&mut self, pod: &PodEntry) {
        let Some(node) = self.node_of(pod) else {
            return;
        };
        let entry = &mut self.nodes[node.index()];
        if entry.note_departure(pod) {
            self.events.push(ClusterEvent::Departed {
                node: entry.name().into(),
                uid: pod.uid.clone(),
            });
        }
    }
}

fn takes_the_same_room(old: &PodEntry, new: &PodEntry) -> bool {
    old.occupies() == new.occupies()
        && old.placed.is_some() == new.placed.is_some()
        && old.reserved == new.reserved
        && old.requests == new.requests
        && old.info().assignment == new.info().assignment
        && old.domain == new.domain
        && old.origin == new.origin
        && old.priority == new.priority
        && old.expected == new.expected
}

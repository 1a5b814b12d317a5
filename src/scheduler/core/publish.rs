//! Stores each gang's state in its PodGroup, and tells waiting pods why. These writes have lanes of their own, so they
//! never wait behind Bindings.

use std::collections::{BTreeSet, HashMap, HashSet};

use indexmap::IndexSet;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;

use super::Core;
use crate::api::condition::Reason;
use crate::api::pod_group::{GangState, PodGroup};
use crate::client::events::{Event, Subject};
use crate::scheduler::cache::pod::{PodEntry, Report};
use crate::scheduler::collections::Fifo;
use crate::scheduler::effect::{Effect, Provisioning, Write};
use crate::scheduler::gang::status::Remarks;
use crate::scheduler::gang::{GangView, Lifecycle};
use crate::scheduler::order::GangId;

/// How many PodGroups are written at once in each lane.
const WRITES: usize = 16;
/// While Bindings or gangs wait for their turn, the first statuses of gangs that need no attention get only these.
/// More would take the API server's time from the Bindings.
const ROUTINE_WRITES_IN_A_BACKLOG: usize = 2;
/// How many gangs' pods are told at once.
const REPORTS: usize = 4;
/// A large gang has this many of its pods told in one round, so that it delays no other.
const PODS_IN_A_ROUND: usize = 50;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Lane {
    Urgent,
    Routine,
}

/// The versions of a PodGroup, and of the group that it is derived from.
type Versions = [Option<String>; 2];

#[derive(Default)]
pub struct Publisher {
    /// The gangs whose PodGroup may need a write, before their lane is known.
    noted: IndexSet<GangId>,
    /// For each lane, in the queue's order.
    waiting: [BTreeSet<(Timestamp, GangId)>; 2],
    writing: [HashSet<GangId>; 2],
    /// What each gang's last write was based on. The next waits until the watch shows something newer.
    based_on: HashMap<GangId, Versions>,
    crd_is_old: bool,
    to_report: Fifo<GangId>,
    reporting: HashSet<GangId>,
}

impl Publisher {
    pub fn note(&mut self, gang: &GangId) {
        if matches!(gang, GangId::Group(_)) && !self.noted.contains(gang) {
            self.noted.insert(gang.clone());
        }
    }

    pub fn rewrite(&mut self, gang: GangId) {
        if self.based_on.remove(&gang).is_some() {
            self.noted.insert(gang);
        }
    }

    pub fn finish_write(&mut self, gang: GangId, crd_is_old: bool) {
        self.crd_is_old |= crd_is_old;
        for lane in &mut self.writing {
            lane.remove(&gang);
        }
        self.noted.insert(gang);
    }

    pub fn report(&mut self, gang: GangId) {
        self.to_report.push(gang);
    }

    pub fn finish_report(&mut self, gang: &GangId) {
        self.reporting.remove(gang);
    }

    pub fn crd_is_old(&self) -> bool {
        self.crd_is_old
    }

    pub fn has_work(&self) -> bool {
        !self.noted.is_empty()
    }

    fn next(&mut self, lane: Lane, in_a_backlog: bool) -> Option<GangId> {
        let limit = if lane == Lane::Routine && in_a_backlog {
            ROUTINE_WRITES_IN_A_BACKLOG
        } else {
            WRITES
        };
        if self.writing[lane as usize].len() >= limit {
            return None;
        }
        Some(self.waiting[lane as usize].pop_first()?.1)
    }
}

/// What a new leader can read from the pods just as well is routine.
fn lane(lifecycle: &Lifecycle, group: Option<&PodGroup>, has_remarks: bool) -> Lane {
    let is_new = group
        .is_none_or(|group| group.status.is_none() && group.metadata.deletion_timestamp.is_none());
    let is_plain = matches!(
        lifecycle.state(),
        GangState::Collecting | GangState::Queued | GangState::Running
    );
    if is_new && is_plain && !has_remarks {
        Lane::Routine
    } else {
        Lane::Urgent
    }
}

impl Core {
    pub(super) fn publish(&mut self, now: Timestamp) {
        for id in std::mem::take(&mut self.publisher.noted) {
            let Some(record) = self.gangs.get(&id) else {
                continue;
            };
            let lane = lane(
                &record.lifecycle,
                self.cache.group(&id).map(|group| &**group),
                record.unschedulable_reason.is_some(),
            );
            self.publisher.waiting[lane as usize].insert((record.lifecycle.queued_at(), id));
        }
        let in_a_backlog = self.binder.is_full() || !self.active.is_empty();
        for lane in [Lane::Urgent, Lane::Routine] {
            while let Some(id) = self.publisher.next(lane, in_a_backlog) {
                self.write_group(id, lane, now);
            }
        }
        while self.publisher.reporting.len() < REPORTS
            && let Some(id) = self.publisher.to_report.pop()
        {
            self.report(id);
        }
    }

    fn write_group(&mut self, id: GangId, lane: Lane, now: Timestamp) {
        let versions = [
            self.cache
                .group(&id)
                .and_then(|group| group.metadata.resource_version.clone()),
            self.cache
                .reported_group(&id)
                .and_then(|group| group.version().cloned()),
        ];
        let is_written = self.publisher.writing.iter().any(|lane| lane.contains(&id))
            || self.publisher.based_on.get(&id) == Some(&versions);
        // The end of its start notes the gang again.
        if is_written || self.binder.has_just_begun(&id, now) {
            return;
        }
        self.publisher.based_on.remove(&id);
        let (Some(record), gang) = (self.gangs.get_mut(&id), GangView::of(&self.cache, &id)) else {
            return;
        };
        let before = record.lifecycle.state();
        record.lifecycle.advance(&gang, &self.settings, now);
        if record.lifecycle.state() != before && !self.binder.contains(&id) {
            self.changed.insert(id.clone(), true);
        }
        let remarks = Remarks {
            unschedulable_reason: record
                .unschedulable_reason
                .as_ref()
                .map(|reason| &reason.cause),
            reservation: record.reservation.as_ref(),
            crd_is_old: self.publisher.crd_is_old,
            was_preempted: record.was_preempted,
            outlook: record.outlook,
        };
        if let Some(write) = record.lifecycle.next_write(&gang, remarks, now) {
            self.publisher.writing[lane as usize].insert(id.clone());
            self.publisher.based_on.insert(id.clone(), versions);
            self.effects
                .push(Effect::Write(Write::Group { gang: id, write }));
        }
    }

    fn report(&mut self, id: GangId) {
        if let Some(event) = self.news(&id) {
            self.effects.push(Effect::Record(event));
        }
        let reason = self
            .gangs
            .get(&id)
            .and_then(|record| record.unschedulable_reason.as_ref());
        let Some(cause) = reason
            .map(|reason| reason.cause.clone())
            .filter(|_| !self.publisher.reporting.contains(&id))
        else {
            return;
        };
        let name = Some(cause.reason.name());
        let is_told = |report: &Report| {
            report.reason == name && report.message.as_ref() == Some(&cause.message)
        };
        let waiting = self
            .cache
            .members(&id)
            .map(|pod| &self.cache[pod])
            .filter(|pod| pod.placed.is_none() && pod.is_active());
        let asks = self.settings.asks_for_room && matches!(id, GangId::Group(_));
        let gang = asks.then(|| GangView::of(&self.cache, &id));
        let is_asked_for = gang.as_ref().map(GangView::provisioned_members);
        let provisioning =
            |pod: &PodEntry, report: &Report| match (&is_asked_for, &report.provisioned_by) {
                (Some(is_asked_for), None)
                    if is_asked_for(pod) && cause.reason == Reason::Unschedulable =>
                {
                    Provisioning::JoinsTheRequest
                }
                (Some(is_asked_for), Some(request))
                    if !is_asked_for(pod) && *request == id.key().name =>
                {
                    Provisioning::LeavesTheRequest
                }
                _ => Provisioning::Unchanged,
            };
        let ungated = waiting.filter_map(|pod| {
            Some((
                pod,
                &pod.unbound
                    .as_ref()
                    .filter(|unbound| unbound.gates.is_empty())?
                    .report,
            ))
        });
        let pods: Vec<_> = ungated
            .map(|(pod, report)| (pod, report, provisioning(pod, report)))
            .filter(|(_, report, change)| !is_told(report) || *change != Provisioning::Unchanged)
            .take(PODS_IN_A_ROUND)
            .map(|(pod, report, change)| (pod.key.clone(), report.clone(), change))
            .collect();
        if !pods.is_empty() {
            self.publisher.reporting.insert(id.clone());
            self.effects.push(Effect::Write(Write::Report {
                gang: id,
                pods,
                cause,
            }));
        }
    }

    /// An Event on the PodGroup, or on a pod that has none, when it waits for a new reason.
    fn news(&mut self, id: &GangId) -> Option<Event> {
        let subject = match id {
            GangId::Group(_) => Subject::of::<PodGroup>(self.cache.group(id)?),
            GangId::Pod(key) => Subject::new::<Pod>(key, &self.cache.pod(key)?.uid),
        };
        let record = self.gangs.get_mut(id)?;
        let cause = record
            .unschedulable_reason
            .as_ref()
            .map(|reason| &reason.cause);
        let before = std::mem::replace(&mut record.announced, cause.map(|cause| cause.reason));
        let cause = cause.filter(|cause| Some(cause.reason) != before)?;
        let event = match cause.reason {
            Reason::WaitingForMembers | Reason::Preempting => {
                subject.normal(&cause.reason.name(), &cause.message)
            }
            _ => subject.warning(&cause.reason.name(), &cause.message),
        };
        Some(event.once())
    }
}

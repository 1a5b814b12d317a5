//! What is stored of a gang, and the next write that its PodGroup needs.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, Time};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use super::Lifecycle;
use super::members::GangView;
use crate::api::condition::{Cause, Conditions};
use crate::api::names::{finalizer, label};
use crate::api::pod_group::{
    Phase, PodGroup, PodGroupSpec, PodGroupStatus, PodSetStatus, Reservation, ReservationReason,
};
use crate::api::workload::Membership;
use crate::model::count;
use crate::model::resources::Resources;
use crate::scheduler::cache::pod::PodPhase;
use crate::scheduler::source::{Progress, StatusPatch};

const POD_SETS_LISTED: usize = 16;

/// Each but the first is conditional on the version of the PodGroup that it holds.
#[derive(Debug)]
pub enum GroupWrite {
    Create(Box<PodGroupSpec>),
    Finalizer(Arc<PodGroup>, bool),
    Delete(Arc<PodGroup>),
    Spec(Box<PodGroup>),
    Status(Box<PodGroup>),
    /// For the other API's group that it is derived from.
    Source(StatusPatch),
}

/// The PodGroup that `GroupWrite::Create` makes.
pub fn derived_group(name: &str, spec: PodGroupSpec) -> PodGroup {
    let mut group = PodGroup::new(name, spec);
    group.metadata.labels = Some([(label::DERIVED.into(), "true".into())].into());
    group.metadata.finalizers = Some(vec![finalizer::GANG.into()]);
    group
}

/// What the scheduler has to say of a gang, beside its state.
#[derive(Clone, Copy, Default)]
pub struct Remarks<'a> {
    pub unschedulable_reason: Option<&'a Cause>,
    pub reservation: Option<&'a Reservation>,
    /// The installed CRD is that of an earlier release, and the API server drops the fields that it lacks.
    pub crd_is_old: bool,
    pub was_preempted: bool,
    pub outlook: Outlook,
}

/// What a gang near the head of its queue is told.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Outlook {
    pub position: Option<u32>,
    pub expected_start: Option<Timestamp>,
}

impl Outlook {
    pub fn restore(status: &PodGroupStatus) -> Self {
        Self {
            position: status.position,
            expected_start: status.expected_start.as_ref().map(|time| time.0),
        }
    }

    /// The time to show for a new forecast. One that moves it by less than a tenth of the wait is not worth a write.
    pub fn settled(self, forecast: Option<Timestamp>, now: Timestamp) -> Option<Timestamp> {
        let new = Timestamp::from_second(forecast?.as_second()).ok()?;
        let is_close =
            |old: &Timestamp| old.duration_since(new).abs() <= new.duration_since(now) / 10;
        Some(self.expected_start.filter(is_close).unwrap_or(new))
    }
}

impl Lifecycle {
    pub fn next_write(
        &self,
        gang: &GangView,
        remarks: Remarks,
        now: Timestamp,
    ) -> Option<GroupWrite> {
        let Some(group) = gang.group() else {
            let is_wanted = gang.all.iter().any(|member| {
                !member.terminating()
                    && matches!(member.membership.as_deref(), Some(Membership::Derived(..)))
            });
            return derived_spec(gang, remarks)
                .filter(|_| is_wanted)
                .map(|spec| GroupWrite::Create(Box::new(spec)))
                .or_else(|| source_write(gang, None, remarks, now));
        };
        let has_finalizer = group.finalizers().iter().any(|own| own == finalizer::GANG);
        if gang.is_deleting() {
            // Half a start is evicted first.
            if !gang.is_binding() && !self.is_half_started() {
                return has_finalizer.then(|| GroupWrite::Finalizer(Arc::clone(group), false));
            }
        } else if !has_finalizer && (!self.is_started() || group.status.is_some()) {
            // A gang that has started gives its finalizer nothing to undo, so its first status is the more urgent.
            return Some(GroupWrite::Finalizer(Arc::clone(group), true));
        } else if group.labels().contains_key(label::DERIVED) {
            if gang.all.is_empty() && !self.awaits_pods(gang, remarks.was_preempted) {
                return Some(GroupWrite::Delete(Arc::clone(group)));
            }
            if let Some(spec) = derived_spec(gang, remarks).filter(|spec| *spec != group.spec) {
                return Some(GroupWrite::Spec(Box::new(PodGroup {
                    spec,
                    ..PodGroup::clone(group)
                })));
            }
        }
        let mut status = self.status(group, gang, remarks, now);
        if remarks.crd_is_old {
            status = PodGroupStatus {
                state: None,
                state_since: None,
                run: None,
                pod_sets: Vec::new(),
                queued_by: None,
                queue: None,
                position: None,
                expected_start: None,
                trouble: None,
                recovery: None,
                reservation: status.reservation.map(|held| Reservation {
                    reason: match held.reason {
                        ReservationReason::Recovery => ReservationReason::Starting,
                        known => known,
                    },
                    until: held
                        .until
                        .or(Timestamp::from_second(Timestamp::MAX.as_second())
                            .ok()
                            .map(Time)),
                    since: None,
                    ..held
                }),
                ..status
            };
        }
        if group.status.as_ref() == Some(&status) {
            return source_write(gang, Some(&status), remarks, now);
        }
        Some(GroupWrite::Status(Box::new(PodGroup {
            metadata: group.metadata.clone(),
            spec: group.spec.clone(),
            status: Some(status),
        })))
    }

    fn status(
        &self,
        group: &PodGroup,
        gang: &GangView,
        remarks: Remarks,
        now: Timestamp,
    ) -> PodGroupStatus {
        let previous = group.status.as_ref();
        let in_phase = |phase| {
            count(
                gang.all
                    .iter()
                    .filter(|member| member.phase == phase)
                    .count(),
            )
        };
        let [running, succeeded, failed] =
            [PodPhase::Running, PodPhase::Succeeded, PodPhase::Failed].map(in_phase);
        let run = self.run.as_ref().map(|run| run.store(gang));
        let (min, done) = (
            group.spec.min_member,
            run.as_ref().map_or(0, |run| run.succeeded),
        );
        let all_run = running.saturating_add(done) >= min || running as usize == gang.live.len();
        let phase = if self.is_over(gang) {
            // The minimum of a gang with stages leaves out what has completed.
            let is_done = match gang.composition.stages {
                Some(_) => gang.composition.roles.is_empty(),
                None => succeeded.max(done) >= min,
            };
            if failed == 0 || is_done {
                Phase::Finished
            } else {
                Phase::Failed
            }
        } else if self.is_started()
            && (all_run || previous.is_some_and(|status| status.phase == Phase::Running))
        {
            Phase::Running
        } else if gang.live.iter().any(|member| member.bound().is_some()) {
            Phase::Scheduling
        } else {
            Phase::Pending
        };
        let conditions = Conditions {
            previous: previous.map_or(&[], |status| &status.conditions),
            generation: group.metadata.generation,
            now,
        };
        let (conditions, trouble) = self.conditions(&conditions, gang, remarks, phase, min);
        let tree = gang.cache.queue_tree();
        let queue = match gang
            .cache
            .has_queues()
            .then(|| gang.cache.queue_terms_of(gang.id))
        {
            Some(Some(terms)) => Some(&tree[terms.queue].name).filter(|name| !name.is_empty()),
            // A gang that has ended keeps the name.
            Some(None) => group.status.as_ref().and_then(|own| own.queue.as_ref()),
            None => None,
        };
        let outlook = remarks
            .unschedulable_reason
            .map(|_| remarks.outlook)
            .unwrap_or_default();
        PodGroupStatus {
            queue: queue.cloned(),
            position: outlook.position,
            expected_start: outlook.expected_start.map(Time),
            observed_generation: group.metadata.generation,
            phase,
            state: Some(self.state),
            state_since: Some(micro_time(self.since)),
            run,
            pod_sets: pod_sets(gang),
            scheduled: count(
                gang.all
                    .iter()
                    .filter(|member| member.bound().is_some())
                    .count(),
            ),
            running,
            succeeded,
            failed,
            queued_at: self.place.as_ref().map(|place| micro_time(place.time)),
            queued_by: self.place.as_ref().and_then(|place| place.holder.clone()),
            started_attempt: self.started_attempt.clone(),
            reservation: remarks.reservation.cloned(),
            trouble,
            recovery: self.recovery.as_ref().map(|own| own.stored.clone()),
            conditions,
        }
    }
}

/// The fields about queues are shown only once a Queue exists. Until then the CRD may be one that drops them.
fn derived_spec(gang: &GangView, remarks: Remarks) -> Option<PodGroupSpec> {
    let mut spec = gang.spec.clone().ok()?;
    if remarks.crd_is_old {
        spec.on_device_fault = None;
    }
    if !gang.cache.has_queues() || remarks.crd_is_old {
        return Some(spec);
    }
    if let Some(terms) = gang.cache.queue_terms_of(gang.id) {
        let is_a_name = |name: &&str| name.len() <= 253;
        spec.queue = terms.named.filter(is_a_name).map(String::from);
        spec.max_run_seconds = terms.max_run.and_then(|own| own.as_secs().try_into().ok());
        spec.preemptible = (!terms.preemptible).then_some(false);
    } else if let Some(stored) = gang.group().map(|group| &group.spec) {
        spec.queue.clone_from(&stored.queue);
        (spec.max_run_seconds, spec.preemptible) = (stored.max_run_seconds, stored.preemptible);
    }
    Some(spec)
}

/// As the API server keeps it. Anything finer would look like a change on every pass.
pub(super) fn micro_time(time: Timestamp) -> MicroTime {
    MicroTime(Timestamp::from_microsecond(time.as_microsecond()).unwrap_or(time))
}

fn pod_sets(gang: &GangView) -> Vec<PodSetStatus> {
    let mut sets: std::collections::BTreeMap<&Resources, u32> = std::collections::BTreeMap::new();
    for member in gang.live.iter().chain(&gang.pending) {
        *sets.entry(&member.pod.requests.total).or_default() += 1;
    }
    let describe = |(total, count): (&Resources, u32)| {
        let amounts = total.iter().filter(|(name, _)| *name != "pods");
        let requests = amounts.map(|(name, amount)| {
            (
                name.into(),
                format!("{amount}{}", if name == "cpu" { "m" } else { "" }),
            )
        });
        PodSetStatus {
            count,
            requests: requests.collect(),
        }
    };
    sets.into_iter()
        .take(POD_SETS_LISTED)
        .map(describe)
        .collect()
}

fn source_write(
    gang: &GangView,
    status: Option<&PodGroupStatus>,
    remarks: Remarks,
    now: Timestamp,
) -> Option<GroupWrite> {
    let progress = Progress {
        status,
        cause: remarks
            .unschedulable_reason
            .map(|cause| cause.message.as_str()),
        was_preempted: remarks.was_preempted,
        now,
    };
    gang.cache
        .reported_group(gang.id)?
        .next_write(progress)
        .map(GroupWrite::Source)
}

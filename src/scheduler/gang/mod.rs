//! A gang's state machine. All that a new leader needs of it is in the PodGroup's status and on the bound pods.

mod admission;
mod advice;
mod conditions;
mod health;
mod members;
mod owners;
mod quota;
mod recovery;
mod replacements;
mod roles;
mod run;
mod stand_ins;
pub mod status;
mod terms;

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

pub use self::admission::{Admission, QuotaView};
use self::health::Health;
pub use self::members::{GangView, Member};
use self::recovery::Progress;
pub use self::recovery::leaving;
pub use self::roles::phases_of;
use self::run::Run;
pub use self::stand_ins::colocate;
pub use self::terms::spec_of;
use super::cache::owner::Owner;
use super::settings::{Settings, after};
use crate::api::condition::{self, DEGRADED};
use crate::api::pod_group::{GangState, OnMemberLoss, PodGroupStatus};
use crate::api::workload::Attempt;
use crate::timers;

#[derive(Clone, Debug, Default)]
pub struct Lifecycle {
    state: GangState,
    since: Timestamp,
    run: Option<Run>,
    /// The last run that was whole.
    started_attempt: Option<String>,
    place: Option<QueuePlace>,
    pub health: Health,
    recovery: Option<Box<Progress>>,
}

#[derive(Clone, Debug)]
struct QueuePlace {
    time: Timestamp,
    /// The waiting pod that holds it. Release 0.1.0 did not store that.
    holder: Option<String>,
}

impl Lifecycle {
    /// Takes over from the last leader.
    pub fn restore(status: &PodGroupStatus) -> Self {
        // Release 0.1.0 stored only whether the gang had started, and since when it was short of members.
        let degraded = condition::find(&status.conditions, DEGRADED)
            .filter(|degraded| degraded.status == "True");
        let since = status
            .state_since
            .as_ref()
            .map(|time| time.0)
            .or(degraded.map(|degraded| degraded.last_transition_time.0));
        Self {
            state: status
                .state
                .or(degraded.map(|_| GangState::Degraded))
                .unwrap_or_default(),
            since: since.unwrap_or_default(),
            run: Run::restore(status),
            started_attempt: status.started_attempt.clone(),
            health: Health::default(),
            recovery: status.recovery.clone().map(Progress::restore).map(Box::new),
            place: status.queued_at.as_ref().map(|time| QueuePlace {
                time: time.0,
                holder: status.queued_by.clone(),
            }),
        }
    }

    pub fn state(&self) -> GangState {
        self.state
    }

    pub fn since(&self) -> Timestamp {
        self.since
    }

    pub fn queued_at(&self) -> Timestamp {
        self.place
            .as_ref()
            .map_or(Timestamp::MAX, |place| place.time)
    }

    /// Some members are bound, and the gang has not been whole since.
    pub fn is_half_started(&self) -> bool {
        matches!(self.state, GangState::Starting | GangState::Evicting)
            && !self.run.as_ref().is_some_and(|run| run.started)
    }

    /// The gang has been whole, and still has members on nodes.
    pub fn is_started(&self) -> bool {
        matches!(
            self.state,
            GangState::Running | GangState::Degraded | GangState::Evicting
        ) && !self.is_half_started()
    }

    /// The API server has accepted every Binding that the attempt needed.
    pub fn note_started(&mut self, attempt: &str) {
        if let Some(run) = self.run.as_mut().filter(|run| run.id == attempt) {
            run.started = true;
        }
    }

    /// Counted as it happens, since the pod may be deleted before the gang is next looked at.
    pub fn note_success(&mut self, attempt: &str) {
        if let Some(run) = self.run.as_mut().filter(|run| run.id == attempt) {
            run.succeeded += 1;
        }
    }

    /// Brings the state up to date with the gang's pods, and with the time.
    pub fn advance(&mut self, gang: &GangView, settings: &Settings, now: Timestamp) {
        self.run = Run::follow(self.run.take(), gang, self.started_attempt.as_deref());
        if let Some(run) = self.run.as_ref().filter(|run| run.started) {
            self.started_attempt = Some(run.id.clone());
        }
        self.keep_place(gang, now);

        let mut next = self.state_of_members(gang);
        // A replacement's Binding may yet fail, which must not start the wait for it afresh.
        let is_short = matches!(self.state, GangState::Degraded | GangState::Evicting);
        if is_short && next == GangState::Running && gang.is_binding() {
            next = self.state;
        } else if matches!(next, GangState::Starting | GangState::Degraded) {
            let since = if self.state == GangState::Degraded {
                self.since
            } else {
                now
            };
            let deadline = self.deadline_in(next, since, gang, settings, now);
            let goes_on = self.state == GangState::Evicting
                && deadline.is_some()
                && next == GangState::Degraded;
            if goes_on || deadline.is_some_and(|deadline| deadline <= now) {
                next = GangState::Evicting;
            }
        }
        if next != self.state || self.since == Timestamp::default() {
            (self.state, self.since) = (next, now);
        }
        let last_restart = self.last_restart();
        self.health.follow(
            gang,
            next == GangState::Degraded,
            last_restart,
            settings,
            now,
        );
        self.follow_recovery(gang, settings, now);
    }

    fn state_of_members(&self, gang: &GangView) -> GangState {
        match self.current_run(gang) {
            Some(run) if !run.started => GangState::Starting,
            Some(run) if run.lost(gang) > 0 => GangState::Degraded,
            Some(_) => GangState::Running,
            None if self.is_over(gang) => GangState::Finished,
            // A lone pod, or members that their author bound.
            None if gang.live.len() >= gang.min_member().unwrap_or(usize::MAX) => {
                GangState::Running
            }
            None if self.admit(gang).is_ok_and(|admission| admission.is_some()) => {
                GangState::Queued
            }
            None => GangState::Collecting,
        }
    }

    /// Evicted pods end too, and that is not the end of a gang that recovers.
    fn is_over(&self, gang: &GangView) -> bool {
        gang.is_over() && self.recovery().is_none()
    }

    /// A gang with no pods is still wanted if they were evicted, and their owner will make more.
    pub fn awaits_pods(&self, gang: &GangView, was_preempted: bool) -> bool {
        let makes_pods = |uid: &String| {
            let owner = gang.cache.owner(&gang.id.key().namespace, uid);
            // Any other owner may have been scaled to nothing.
            matches!(owner, Some(Owner::Job(job)) if !job.is_stopped)
        };
        let mut owners = self.run.iter().flat_map(|run| &run.owners);
        gang.all.is_empty()
            && (self.recovery().is_some() || was_preempted && owners.any(makes_pods))
    }

    /// The members that go if it is not whole in time. Half a wave goes without those that run on from the last.
    pub fn members_to_evict<'a>(&self, gang: &GangView<'a>) -> Vec<Member<'a>> {
        let wave = self
            .run
            .as_ref()
            .filter(|run| !run.started && run.names_its_members(gang));
        let goes =
            |member: &&Member| wave.map_or(member.attempt().is_some(), |run| run.includes(member));
        gang.live.iter().filter(goes).copied().collect()
    }

    /// The run, while it has members on nodes.
    fn current_run(&self, gang: &GangView) -> Option<&Run> {
        self.run
            .as_ref()
            .filter(|_| gang.live.iter().any(|member| member.attempt().is_some()))
    }

    /// When the bound members must go, unless the gang is whole by then.
    pub fn deadline(
        &self,
        gang: &GangView,
        settings: &Settings,
        now: Timestamp,
    ) -> Option<Timestamp> {
        self.deadline_in(self.state, self.since, gang, settings, now)
    }

    fn deadline_in(
        &self,
        state: GangState,
        since: Timestamp,
        gang: &GangView,
        settings: &Settings,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let (run, spec) = (self.run.as_ref()?, gang.spec.as_ref().ok());
        let timeout = settings.timeout(spec);
        match state {
            // The deadline is for a gang that has stalled, not for one whose Bindings are still being accepted.
            _ if gang.is_binding() => None,
            GangState::Starting if gang.is_deleting() => Some(Timestamp::MIN),
            // A pod's author can write any time, and must not get a start that goes first for ever.
            GangState::Starting if run.began > after(now, timers::SCHEDULE_TIMEOUT.get()) => {
                Some(Timestamp::MIN)
            }
            GangState::Starting => Some(after(run.began, timeout)),
            GangState::Degraded if spec?.on_member_loss == OnMemberLoss::Evict => {
                Some(after(since, timeout))
            }
            _ => None,
        }
    }

    /// The place in the queue belongs to the work, and not to the PodGroup, which can be used again.
    fn keep_place(&mut self, gang: &GangView, now: Timestamp) {
        let has_started = self.current_run(gang).is_some();
        if let Some(place) = &mut self.place
            && (has_started || gang.pending.is_empty())
        {
            // A place from release 0.1.0 is good only for the pods that were waiting then.
            place.holder.get_or_insert_default();
            return;
        }
        let waiting = if has_started {
            &gang.all
        } else {
            &gang.pending
        };
        let Some(oldest) = waiting
            .iter()
            .min_by_key(|member| (member.created, &member.key))
        else {
            return;
        };
        let is_restart = self
            .run
            .as_ref()
            .is_some_and(|run| !run.owners.is_empty() && run.is_continued_by(gang));
        let time = match &self.place {
            Some(QueuePlace {
                holder: Some(holder),
                ..
            }) if waiting.iter().any(|member| member.uid == *holder) => return,
            Some(QueuePlace { holder: None, time }) => *time,
            Some(place) if is_restart || self.recovery().is_some() => place.time,
            // A pod's time has whole seconds. Within one, gangs are told apart by when they were seen.
            _ if gang.has_group() => now.clamp(
                oldest.created,
                after(oldest.created, Duration::from_micros(999_999)),
            ),
            _ => oldest.created,
        };
        let time = gang
            .job_started(oldest)
            .map_or(time, |started| started.min(time));
        self.place = Some(QueuePlace {
            time,
            holder: Some(oldest.uid.clone()),
        });
    }

    /// What the Bindings of these members carry. `fresh` is the ID for a new run.
    pub fn attempt(
        &self,
        gang: &GangView,
        admission: &Admission,
        fresh: &str,
        now: Timestamp,
    ) -> Option<Attempt> {
        if !gang.has_group() {
            return None;
        }
        // Size 0 is whole by itself, so the gang still reads as started when its first members have gone.
        let (id, time, size) = match self.current_run(gang) {
            Some(run) if !run.started => {
                // Members that it has lost still count as bound, so it takes that many more to be whole.
                let bound = gang
                    .all
                    .iter()
                    .filter(|member| run.includes(member))
                    .count();
                (run.id.as_str(), run.began, bound + admission.need)
            }
            Some(run) if !run.wave_has_ended(gang) && !run.lacks_a_stage(gang) => {
                (run.id.as_str(), run.began, 0)
            }
            _ if admission.rollout.is_some() => (fresh, now, 0),
            _ => (fresh, now, admission.need),
        };
        Some(Attempt {
            id: id.into(),
            time,
            size,
        })
    }
}

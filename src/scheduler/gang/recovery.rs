//! A gang's way back from a fault: its members are evicted, and room is held until their replacements are bound.

use std::time::Duration;

use backon::BackoffBuilder;
use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use super::Lifecycle;
use super::members::{GangView, Member};
use super::replacements::Replacements;
use super::status::micro_time;
use crate::api::condition::{Cause, Reason};
use crate::api::pod_group::GangState;
use crate::api::recovery::{OnDeviceFault, Recovery, RecoveryStage};
use crate::model::count;
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::cache::node::NodeObject;
use crate::scheduler::cache::owner::Owner;
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::order::GangId;
use crate::scheduler::preempt::stuck_at;
use crate::scheduler::settings::{Settings, after};
use crate::timers;

const AVOIDED_NODES_KEPT: usize = 100;

/// The gang's last recovery. Only `stored` outlasts the process.
#[derive(Clone, Debug)]
pub(super) struct Progress {
    pub stored: Recovery,
    stage_since: Timestamp,
    replacements: Replacements,
    /// The new run of a restart may not start yet.
    is_clearing: bool,
    /// It has taken longer than room may be held.
    is_overdue: bool,
    /// After an eviction that was refused.
    retry_at: Timestamp,
    /// True for one that is restored, which may have.
    has_evicted: bool,
}

impl Progress {
    pub fn restore(stored: Recovery) -> Self {
        Self {
            stage_since: stored.since.0,
            stored,
            replacements: Replacements::default(),
            is_clearing: false,
            is_overdue: false,
            retry_at: Timestamp::MIN,
            has_evicted: true,
        }
    }
}

fn is_on_a_lost_node(gang: &GangView, pod: &PodEntry) -> bool {
    let node = gang.cache.node_of(pod).map(|node| &gang.cache[node]);
    node.is_some_and(|node| node.object().is_none_or(NodeObject::is_lost))
}

/// The members that have been told to stop, and still take room.
pub fn leaving<'a>(gang: &GangView<'a>) -> impl Iterator<Item = Member<'a>> {
    let all = gang.all.iter().copied();
    all.filter(|member| member.terminating() && member.placed.is_some() && !member.finished())
}

impl Lifecycle {
    fn progress(&self) -> Option<&Progress> {
        let progress = self.recovery.as_deref();
        progress.filter(|own| own.stored.stage != RecoveryStage::Ended)
    }

    /// `None` unless one is under way.
    pub fn recovery(&self) -> Option<&Recovery> {
        self.progress().map(|own| &own.stored)
    }

    /// The start of the last recovery, unless that was called off.
    pub(super) fn last_restart(&self) -> Option<Timestamp> {
        let last = self.recovery.as_ref().filter(|own| own.has_evicted)?;
        // The stored time is cut to microseconds, and a fault that it was for must not seem later.
        Some(after(last.stored.since.0, Duration::from_micros(1)))
    }

    /// The members that this action would evict now.
    pub fn victims_of<'a>(
        &self,
        action: OnDeviceFault,
        gang: &GangView<'a>,
        now: Timestamp,
    ) -> Vec<Member<'a>> {
        match action {
            OnDeviceFault::Report => Vec::new(),
            OnDeviceFault::ReplaceMember => self.health.stricken(gang, now),
            OnDeviceFault::RestartGang => gang.live.clone(),
        }
    }

    /// The members that the recovery has yet to evict.
    pub fn victims<'a>(&self, gang: &GangView<'a>, now: Timestamp) -> Vec<Member<'a>> {
        match self.recovery() {
            Some(own) if own.stage == RecoveryStage::Evicting => {
                self.victims_of(own.action, gang, now)
            }
            _ => Vec::new(),
        }
    }

    /// False while it is being bound or evicted.
    pub fn could_begin_recovery(&self, gang: &GangView) -> bool {
        matches!(self.state, GangState::Running | GangState::Degraded)
            && !gang.is_binding()
            && !gang.is_deleting()
            && gang.spec.is_ok()
            && self
                .recovery()
                .is_none_or(|own| own.stage != RecoveryStage::Evicting)
    }

    /// The earliest time for its next recovery. The wait doubles with each one, and counts from the last.
    pub fn recovery_backoff_until(&self) -> Timestamp {
        let Some(last) = &self.recovery else {
            return Timestamp::MIN;
        };
        let mut waits =
            timers::doubling(timers::FIRST_RECOVERY_WAIT, timers::LONGEST_RECOVERY_WAIT).build();
        let wait = waits.nth(last.stored.restarts.clamp(1, 16) as usize - 1);
        after(last.stored.since.0, wait.unwrap_or_default())
    }

    pub fn begin_recovery(&mut self, action: OnDeviceFault, gang: &GangView, now: Timestamp) {
        let victims = self.victims_of(action, gang, now);
        let pods = victims.iter().map(|member| member.id).collect_vec();
        let devices = gang.cache.devices_taken(&pods).try_into();
        let broken = self
            .health
            .lasting(now)
            .filter(|fault| fault.reason == Reason::FabricBroken);
        let lost = self.run.as_ref().map_or(0, |run| run.lost(gang));
        let mut new = Progress::restore(Recovery {
            restarts: self.recovery.as_ref().map_or(0, |own| own.stored.restarts),
            stage: RecoveryStage::Evicting,
            action,
            since: micro_time(now),
            cause: self
                .health
                .cause()
                .map(|own| own.message)
                .unwrap_or_default(),
            members: count(gang.live.len() + lost),
            devices: devices.unwrap_or(u32::MAX),
            avoided_nodes: broken.map(|fault| fault.node.clone()).collect(),
        });
        new.has_evicted = self.progress().is_some();
        let stored = &mut new.stored;
        stored.restarts = stored.restarts.saturating_add(1);
        // A second fault can come before the first one's replacements.
        if let Some(open) = self.progress() {
            stored.members = stored.members.max(open.stored.members);
            stored.devices = stored.devices.saturating_add(open.stored.devices);
            stored
                .avoided_nodes
                .extend(open.stored.avoided_nodes.clone());
            new.replacements = open.replacements.clone();
        }
        stored.avoided_nodes.sort();
        stored.avoided_nodes.dedup();
        stored.avoided_nodes.truncate(AVOIDED_NODES_KEPT);
        new.replacements.expect(gang, &victims);
        self.recovery = Some(Box::new(new));
        self.health.obstacle = None;
    }

    pub fn note_recovery_eviction(&mut self) {
        if let Some(own) = &mut self.recovery {
            own.has_evicted = true;
        }
    }

    /// False for one that has evicted a member, and so goes on. One that is called off does not count.
    pub fn call_off_recovery(&mut self, why: &Cause, now: Timestamp) -> bool {
        let Some(own) = self.recovery.as_mut().filter(|own| !own.has_evicted) else {
            return false;
        };
        own.stored.stage = RecoveryStage::Ended;
        own.stored.restarts = own.stored.restarts.saturating_sub(1);
        self.hold_up(why, after(now, timers::EVICTION_BACKOFF.get()));
        true
    }

    /// For one that goes on after a refused eviction.
    pub fn hold_up_recovery(&mut self, why: &Cause, now: Timestamp) {
        self.hold_up(why, after(now, timers::RECOVERY_RETRY.get()));
    }

    fn hold_up(&mut self, why: &Cause, until: Timestamp) {
        if let Some(own) = &mut self.recovery {
            own.retry_at = until;
            self.health.obstacle =
                Some(format!("{} is held up: {}", own.stored.action, why.message));
        }
    }

    /// When it may try again, after an eviction was refused.
    pub fn recovery_retry_at(&self) -> Timestamp {
        self.recovery
            .as_ref()
            .map_or(Timestamp::MIN, |own| own.retry_at)
    }

    pub(super) fn follow_recovery(&mut self, gang: &GangView, settings: &Settings, now: Timestamp) {
        let Some(mut own) = self.progress().cloned() else {
            return;
        };
        let victims = self.victims(gang, now);
        own.replacements
            .follow(gang, &victims, own.stored.members as usize);
        own.is_overdue = now >= after(own.stored.since.0, settings.reserve_for());
        if own.stored.stage == RecoveryStage::Evicting && (victims.is_empty() || own.is_overdue) {
            (own.stored.stage, own.stage_since) = (RecoveryStage::Replacing, now);
            // The fault has passed before the eviction, or a new leader gives it its grace again.
            if is_untouched_by(&own.stored, gang) {
                own.stored.restarts = own.stored.restarts.saturating_sub(1);
            }
        }
        if own.stored.stage == RecoveryStage::Replacing && self.is_recovery_over(&own, gang, now) {
            own.stored.stage = RecoveryStage::Ended;
            own.replacements = Replacements::default();
        }
        // Old ranks would meet the new ones. A new leader that read the first stage would evict the new ones.
        let is_running = |member: Member| {
            !is_on_a_lost_node(gang, &member) && stuck_at(&member).is_some_and(|time| now < time)
        };
        own.is_clearing = own.stored.action == OnDeviceFault::RestartGang
            && (own.stored.stage == RecoveryStage::Evicting
                || awaits_status(&own, gang, now)
                || (gang.live.is_empty() && leaving(gang).any(is_running)));
        self.recovery = Some(Box::new(own));
    }

    fn is_recovery_over(&self, own: &Progress, gang: &GangView, now: Timestamp) -> bool {
        let lacks = self.run.as_ref().map_or(0, |run| run.lost(gang));
        let has_enough = gang.live.len() >= wanted(&own.stored, gang);
        if self.is_started() && !gang.is_binding() && (has_enough || own.is_overdue && lacks == 0) {
            return true;
        }
        if gang.is_deleting() {
            return true;
        }
        if let GangId::Pod(_) = gang.id {
            return gang.live.is_empty()
                && (own.is_overdue || leaving(gang).next().is_none())
                && own.replacements.has_moved_on(gang, own.stored.since.0, now);
        }
        gang.pending.is_empty()
            && !gang.is_binding()
            && (own.is_overdue || own.replacements.will_never_come(gang))
    }

    /// A recovery is stored before its evictions, so that a new leader counts it, holds its room and finishes it.
    pub fn awaits_its_status(&self, gang: &GangView, now: Timestamp) -> bool {
        self.progress()
            .is_some_and(|own| awaits_status(own, gang, now))
    }

    pub(super) fn check_is_clear(&self) -> Result<(), Cause> {
        if self.progress().is_some_and(|own| own.is_clearing) {
            return Err(Reason::Recovering.because("waiting for the evicted members to end"));
        }
        Ok(())
    }

    /// Until when it may hold room. `None` when it may hold none.
    pub fn holds_room_until(&self, settings: &Settings) -> Option<Timestamp> {
        let own = self.progress().filter(|own| !own.is_overdue)?;
        Some(after(own.stored.since.0, settings.reserve_for()))
    }

    /// How many pods must yet be bound for the gang to be as it was.
    pub fn replacements_wanted(&self, gang: &GangView, now: Timestamp) -> usize {
        let staying = gang
            .live
            .len()
            .saturating_sub(self.victims(gang, now).len());
        self.recovery()
            .map_or(0, |own| wanted(own, gang).saturating_sub(staying))
    }

    /// Likenesses of the replacements that do not exist yet.
    pub fn stand_ins(&self, gang: &GangView, now: Timestamp) -> Vec<PodEntry> {
        let Some(own) = self.progress().filter(|own| !own.is_overdue) else {
            return Vec::new();
        };
        let wanted = self.replacements_wanted(gang, now);
        let missing = wanted.saturating_sub(gang.pending.len());
        own.replacements
            .stand_ins(gang, &self.victims(gang, now), missing)
    }

    /// Kubernetes taints a lost node too, but a pod may tolerate that.
    pub fn avoided_nodes(&self, gang: &GangView, settings: &Settings) -> NodeSet {
        let (cache, Some(own)) = (gang.cache, self.progress()) else {
            // A pod that would be evicted from there at once may be the replacement of one that was.
            let would_leave = gang.cache.lost_nodes().next().is_some()
                && gang.on_device_fault(settings) != OnDeviceFault::Report;
            return gang.cache.lost_nodes().filter(|_| would_leave).collect();
        };
        let broken = own.stored.avoided_nodes.iter().filter(|_| !own.is_overdue);
        let broken = broken.filter_map(|node| cache.node_id(node));
        broken.chain(cache.lost_nodes()).collect()
    }

    /// The evicted pods that no kubelet will ever report as ended. A Job with a pod failure policy waits for that.
    pub fn abandoned<'a>(&self, gang: &GangView<'a>, now: Timestamp) -> Vec<Member<'a>> {
        let is_abandoned = |member: &Member| {
            self.progress().is_some()
                && is_on_a_lost_node(gang, member)
                && matches!(gang.cache.owner_of(member), Some(Owner::Job(_)))
                && stuck_at(member).is_some_and(|time| time <= now)
        };
        leaving(gang).filter(is_abandoned).collect()
    }

    /// When the recovery may move on though nothing happens.
    pub fn recovery_deadline(
        &self,
        gang: &GangView,
        settings: &Settings,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let own = self.progress()?;
        let stuck = leaving(gang).filter_map(|member| stuck_at(&member));
        let times = [
            own.retry_at,
            after(own.stage_since, timers::STORE_PATIENCE.get()),
            after(own.stored.since.0, timers::RECOVERY_STALL.get()),
            after(own.stored.since.0, settings.reserve_for()),
        ];
        stuck.chain(times).filter(|time| *time > now).min()
    }
}

fn awaits_status(own: &Progress, gang: &GangView, now: Timestamp) -> bool {
    let stored = gang
        .group()
        .and_then(|group| group.status.as_ref()?.recovery.as_ref());
    let patience = timers::STORE_PATIENCE.get();
    gang.has_group() && stored != Some(&own.stored) && now < after(own.stage_since, patience)
}

/// The gang still has all the members that it had when the recovery began.
fn is_untouched_by(recovery: &Recovery, gang: &GangView) -> bool {
    // The time of a Binding is cut to seconds.
    let is_older = |time| after(time, Duration::from_secs(1)) <= recovery.since.0;
    let old = gang.live.iter().filter_map(|member| member.bound_at);
    old.filter(|time| is_older(*time)).count() >= recovery.members as usize
}

/// How many members the gang has once it has recovered. Its owners may want fewer by now.
fn wanted(recovery: &Recovery, gang: &GangView) -> usize {
    let members = gang.owners.target(recovery.members as usize);
    let revision = gang.owners.revision;
    revision.map_or(members, |own| own.replicas.min(members))
}

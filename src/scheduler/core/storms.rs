//! Which gangs with a lasting fault begin to recover. A limit keeps a fault of the whole fleet from emptying it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use super::Core;
use super::cycle::rested_at;
use super::deadlines::Alarm;
use crate::api::condition::Reason;
use crate::api::pod_group::PodGroup;
use crate::api::recovery::OnDeviceFault;
use crate::client::events::Subject;
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::effect::Effect;
use crate::scheduler::gang::{GangView, Lifecycle};
use crate::scheduler::order::GangId;
use crate::scheduler::place::new_places;
use crate::scheduler::settings::after;
use crate::timers;

#[derive(Default)]
pub(super) struct Recoveries {
    /// The gangs that have a fault.
    pub stricken: BTreeSet<GangId>,
    pub open: BTreeMap<GangId, Open>,
    /// The devices of the recoveries that ended without room, as when a Job fails for good. While much of the fleet has
    /// faults they go on counting, or one batch of gangs after another would be evicted in vain.
    spent: u64,
    rests_until: Timestamp,
}

pub(super) struct Open {
    pub devices: u64,
    pub since: Timestamp,
    /// Room for all its replacements was found, when it was last looked for.
    pub has_room: bool,
}

enum Verdict {
    Begin(OnDeviceFault),
    /// With the words for the gang's status, and the time of the next look.
    Wait(Option<String>, Option<Timestamp>),
}

impl Recoveries {
    /// False when none was open.
    pub fn close(&mut self, gang: &GangId) -> bool {
        let closed = self.open.remove(gang);
        let in_vain = closed.as_ref().filter(|own| !own.has_room);
        self.spent += in_vain.map_or(0, |own| own.devices.max(1));
        closed.is_some()
    }

    pub fn set_stricken(&mut self, gang: &GangId, has_faults: bool) {
        if has_faults {
            self.stricken.insert(gang.clone());
        } else {
            self.stricken.remove(gang);
        }
        if self.stricken.is_empty() {
            self.spent = 0;
        }
    }

    /// One gang may always recover, whatever its size.
    fn admits(
        &self,
        gang: &GangId,
        devices: u64,
        limit: u64,
        spent: u64,
        counts: impl Fn(&Open) -> bool,
    ) -> bool {
        let others = self
            .open
            .iter()
            .filter(|(id, own)| *id != gang && counts(own));
        let taken = others.map(|(_, own)| own.devices.max(1)).sum::<u64>() + spent;
        taken == 0 || taken.saturating_add(devices.max(1)) <= limit
    }
}

/// The nodes on which the stricken members' faults would meet their replacements too.
pub(super) fn unsound_nodes(lifecycle: &Lifecycle, gang: &GangView, now: Timestamp) -> NodeSet {
    let faults = lifecycle.health.lasting(now);
    let of_nodes = faults.filter(|fault| fault.reason != Reason::DeviceFault);
    let nodes = of_nodes.filter_map(|fault| gang.cache.node_id(&fault.node));
    nodes.chain(gang.cache.lost_nodes()).collect()
}

impl Core {
    pub(super) fn review_faults_soon(&mut self, now: Timestamp) {
        if !self.recoveries.stricken.is_empty() {
            let time = now.max(self.recoveries.rests_until);
            self.deadlines.set(Alarm::Faults, time);
        }
    }

    /// Higher priorities go first, and then older faults.
    pub(super) fn review_faults(&mut self, now: Timestamp) {
        let urgency = |id: &&GangId| {
            let priority = self.cache.members(id).map(|pod| self.cache[pod].priority);
            let since = self
                .gangs
                .get(*id)
                .map(|own| own.lifecycle.health.lasts_from());
            (Reverse(priority.max()), since)
        };
        let stricken = self.recoveries.stricken.iter();
        let in_order = stricken
            .sorted_by_cached_key(urgency)
            .cloned()
            .collect_vec();
        let limit = self.settings.most_recovering(self.cache.fleet_size());
        if self.recoveries.spent > 0 && self.cache.failed_devices() <= limit {
            self.recoveries.spent = 0;
        }
        let mut steps = self.cache.existing_nodes().len();
        for id in in_order {
            steps += 20 * self.cache.members(&id).len();
            match self.judge(&id, limit, &mut steps, now) {
                Verdict::Begin(action) => self.begin_recovery(&id, action, now),
                Verdict::Wait(why, until) => {
                    let health = self.gangs.get_mut(&id).map(|own| &mut own.lifecycle.health);
                    if let Some(health) = health.filter(|own| why.is_some() && own.obstacle != why)
                    {
                        health.obstacle = why;
                        self.publisher.note(&id);
                    }
                    if let Some(time) = until {
                        self.deadlines.set(Alarm::Faults, time);
                    }
                }
            }
        }
        self.recoveries.rests_until = rested_at(now, steps);
    }

    fn judge(&self, id: &GangId, limit: u64, steps: &mut usize, now: Timestamp) -> Verdict {
        let (Some(record), gang) = (self.gangs.get(id), GangView::of(&self.cache, id)) else {
            return Verdict::Wait(None, None);
        };
        let (lifecycle, action) = (&record.lifecycle, gang.on_device_fault(&self.settings));
        let soon = Some(after(now, timers::RECOVERY_RETRY.get()));
        let wait = |why: String, until| Verdict::Wait(Some(why), until);
        if action == OnDeviceFault::Report {
            return wait(
                "Nothing is evicted, since onDeviceFault is Report".into(),
                None,
            );
        }
        if !lifecycle.could_begin_recovery(&gang) || record.is_writing {
            return Verdict::Wait(None, soon);
        }
        let victims = lifecycle.victims_of(action, &gang, now);
        if let Some(time) = lifecycle.health.lasts_from().filter(|time| now < *time) {
            let why = format!("{action} follows if that lasts until {time:.0}");
            return wait(why, Some(time));
        }
        if victims.is_empty() {
            return Verdict::Wait(None, soon);
        }
        if now < lifecycle.recovery_retry_at() {
            return Verdict::Wait(None, Some(lifecycle.recovery_retry_at()));
        }
        let time = lifecycle.recovery_backoff_until();
        if now < time {
            return wait(
                format!("{action} is backed off until {time:.0}"),
                Some(time),
            );
        }
        // A restart that a budget stopped halfway would leave the gang neither running nor able to start.
        let all_go = action == OnDeviceFault::RestartGang;
        let budgets = victims
            .chunks(if all_go { victims.len() } else { 1 })
            .map(|together| gang.forbidding_budget(together));
        if let Some(budget) = budgets.min().flatten() {
            let why = format!("{action} waits for the PodDisruptionBudget {budget} to allow it");
            return wait(why, soon);
        }

        let pods = victims.iter().map(|member| member.id).collect_vec();
        let devices = self.cache.devices_taken(&pods);
        if self
            .recoveries
            .admits(id, devices, limit, self.recoveries.spent, |_| true)
        {
            return Verdict::Begin(action);
        }
        // Recoveries that have stalled hold back only a gang that would stall too.
        let is_moving =
            |own: &Open| own.has_room && now < after(own.since, timers::RECOVERY_STALL.get());
        if self.recoveries.admits(id, devices, limit, 0, is_moving) {
            *steps += 4 * self.cache.existing_nodes().len();
            let (stricken, avoided) = (
                lifecycle.health.stricken(&gang, now),
                unsound_nodes(lifecycle, &gang, now),
            );
            if new_places(&gang, &stricken, all_go, &avoided).is_some() {
                return Verdict::Begin(action);
            }
        }
        let percent = self.settings.max_recovering_percent;
        let why = format!(
            "{action} waits for other gangs to recover, since no more than {percent}% of the fleet may at once"
        );
        wait(why, soon)
    }

    fn begin_recovery(&mut self, id: &GangId, action: OnDeviceFault, now: Timestamp) {
        let (Some(record), gang) = (self.gangs.get_mut(id), GangView::of(&self.cache, id)) else {
            return;
        };
        // No room is held for a pod that is in no gang, so this is the only look.
        let lone_room = matches!(id, GangId::Pod(_)).then(|| {
            let avoided = unsound_nodes(&record.lifecycle, &gang, now);
            new_places(&gang, &gang.live, false, &avoided).is_some()
        });
        record.lifecycle.begin_recovery(action, &gang, now);
        if let Some((group, recovery)) = gang.group().zip(record.lifecycle.recovery()) {
            let note = format!(
                "{action}, number {}, for {}",
                recovery.restarts, recovery.cause
            );
            let event = Subject::of::<PodGroup>(group).warning(&Reason::Recovering.name(), &note);
            self.effects.push(Effect::Record(event));
        }
        // It takes its room at once, so that the next gang does not count on the same.
        self.recoveries.open.remove(id);
        self.follow_health(id, now);
        if let Some((open, has_room)) = self.recoveries.open.get_mut(id).zip(lone_room) {
            open.has_room = has_room;
        }
        self.hold_room_to_recover(id, now);
        self.touch(id.clone(), true);
    }
}

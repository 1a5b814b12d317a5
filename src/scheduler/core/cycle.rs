//! A gang's way through the core: its state is brought up to date, and it takes its turn.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use super::Core;
use super::deadlines::Alarm;
use super::decide::SchedulingCycle;
use super::decide_in_queue::QueueCycle;
use super::decision::{Decision, Hold};
use super::record::{GangRecord, UnschedulableReason};
use crate::api::condition::Cause;
use crate::api::pod_group::{GangState, Reservation, ReservationReason, Trouble};
use crate::api::workload::Attempt;
use crate::model::{Signature, count};
use crate::scheduler::cache::Subject;
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::effect::Effect;
use crate::scheduler::gang::status::Outlook;
use crate::scheduler::gang::{GangView, Lifecycle};
use crate::scheduler::order::{GangId, QueueOrder};
use crate::scheduler::queue::{Due, QueueingHint};
use crate::scheduler::quota::{Demand, Obstacle};
use crate::scheduler::settings::after;
use crate::timers;

/// Counting the members of a gang above this size is dear enough to do for several changes at once.
const LARGE_GANG: usize = 200;
/// About ten times what a step or a member takes, so that one gang keeps the core busy for a tenth of the time at most.
const REST_FOR_EACH_STEP: Duration = Duration::from_micros(2);

/// When the rest ends that follows work of so many steps.
pub(super) fn rested_at(from: Timestamp, steps: usize) -> Timestamp {
    after(from, REST_FOR_EACH_STEP.saturating_mul(count(steps)))
}

/// A decision, with what is needed to carry it out.
pub(super) struct CycleResult {
    pub decision: Decision,
    pub order: QueueOrder,
    pub attempt: Option<Attempt>,
}

impl Core {
    /// Brings the gang's state up to date, and queues it if it must be planned.
    pub(super) fn reconcile(&mut self, id: &GangId, replan: bool, now: Timestamp) {
        if self.is_forgettable(id) {
            return self.forget(id, now);
        }
        let members = self.cache.members(id).len();
        if !self.gangs.contains_key(id) {
            self.restore(id);
        }
        let Some(record) = self.gangs.get_mut(id) else {
            return;
        };
        if now < record.counted_until {
            let alarm = if replan {
                Alarm::Replan(id.clone())
            } else {
                Alarm::Advance(id.clone())
            };
            return self.deadlines.set(alarm, record.counted_until);
        }
        if members > LARGE_GANG {
            record.counted_until = rested_at(now, members);
        }

        let before = record.lifecycle.state();
        self.advance(id, now);
        let Some(record) = self.gangs.get(id) else {
            return;
        };
        let state = record.lifecycle.state();
        // A recovery moves on with its status too, and gives its room up when it ends.
        let replan =
            replan || record.lifecycle.recovery().is_some() || self.recovery_room(id).is_some();
        if record.is_writing
            || self.binder.contains(id)
            || !(replan || state != before || state == GangState::Evicting)
        {
            return;
        }
        if now >= record.backoff_until && self.evict_to_recover(id, now) {
            return;
        }
        self.queue_up(id, now);
    }

    /// Brings the gang's state up to date, and sets the alarms that follow from it.
    fn advance(&mut self, id: &GangId, now: Timestamp) {
        let (Some(record), gang) = (self.gangs.get_mut(id), GangView::of(&self.cache, id)) else {
            return;
        };
        let lifecycle = &mut record.lifecycle;
        lifecycle.advance(&gang, &self.settings, now);
        self.publisher.note(id);
        self.deadlines.cancel(&Alarm::Advance(id.clone()));
        let next_look = self
            .binder
            .contains(id)
            .then(|| after(now, timers::START_PROGRESS.get()));
        // No event tells a gang that has no pods of their owner's end.
        let owner_poll = lifecycle
            .awaits_pods(&gang, record.was_preempted)
            .then(|| after(now, timers::RECOVERY_RETRY.get()));
        let alarms: [(fn(_) -> _, _); 5] = [
            (Alarm::Advance, next_look),
            (Alarm::Advance, owner_poll),
            (
                Alarm::Advance,
                lifecycle.deadline(&gang, &self.settings, now),
            ),
            (
                Alarm::Recovery,
                lifecycle.recovery_deadline(&gang, &self.settings, now),
            ),
            (
                Alarm::Report,
                record
                    .unschedulable_reason
                    .as_ref()
                    .map(|_| after(now, timers::REPORT_SETTLE.get())),
            ),
        ];
        for (alarm, time) in alarms {
            if let Some(time) = time {
                self.deadlines.set(alarm(id.clone()), time);
            }
        }
        self.follow_health(id, now);
    }

    /// Gives the gang a turn, if it has members that can be planned.
    fn queue_up(&mut self, id: &GangId, now: Timestamp) {
        let (Some(record), gang) = (self.gangs.get(id), GangView::of(&self.cache, id)) else {
            return;
        };
        let state = record.lifecycle.state();
        let not_before = record
            .backoff_until
            .max(record.rests_until)
            .max(gang.settles_at(now));
        if now < not_before {
            return self.deadlines.set(Alarm::Replan(id.clone()), not_before);
        }
        if state == GangState::Evicting {
            return self.mend_or_roll_back(id, now);
        }
        match record.lifecycle.admit(&gang) {
            Ok(Some(admission)) => {
                if self.binder.is_full() && !self.active.contains(id) {
                    self.unseen.push(id.clone());
                    self.deadlines
                        .set(Alarm::Preview, after(now, timers::REPORT_SETTLE.get()));
                }
                self.active.push(&admission.order, Due::Always);
                if self.cache.has_queues() {
                    let demand = Demand::of(&gang, &admission);
                    self.waiting.insert(&admission.order, demand, None);
                    self.active.reconsider(admission.order.queue);
                }
                // A new leader must not give a stage's room to the gangs whose turn comes first.
                let is_held = |held: &Reservation| held.reason == ReservationReason::Starting;
                let has_stages = gang.has_begun()
                    && record.reservation.as_ref().is_none_or(is_held)
                    && self.may_have_stages(id);
                // Nor that of a recovery, which the replacements now take over from their stand-ins.
                if (has_stages || self.recovery_room(id).is_some())
                    && !record.lifecycle.is_half_started()
                {
                    self.hold_only_for_later_pods(id, &NodeSet::default(), now);
                }
            }
            Ok(None) => self.set_aside(id, None, now),
            Err(cause) => self.set_aside(id, Some(cause), now),
        }
    }

    /// Makes the gang's record from what its status has stored.
    fn restore(&mut self, id: &GangId) {
        let status = self.cache.group(id).and_then(|group| group.status.as_ref());
        let record = GangRecord {
            lifecycle: status.map(Lifecycle::restore).unwrap_or_default(),
            reservation: status.and_then(|status| status.reservation.clone()),
            was_preempted: status.is_some_and(|own| own.trouble == Some(Trouble::Preempted)),
            outlook: status.map(Outlook::restore).unwrap_or_default(),
            ..GangRecord::default()
        };
        if let Some(held) = record
            .reservation
            .as_ref()
            .filter(|_| self.cache.has_queues())
        {
            // Room that a gang has cleared must be held again before another could start on it.
            if held.reason == ReservationReason::Waited {
                self.to_restore.insert(0, id.clone());
            } else {
                self.to_restore.push(id.clone());
            }
        }
        if record.outlook != Outlook::default() {
            self.queue_publisher.told.insert(id.clone());
        }
        self.gangs.insert(id.clone(), Box::new(record));
    }

    /// A lone pod has no state to keep once it is bound.
    fn is_forgettable(&self, id: &GangId) -> bool {
        let is_busy =
            self.binder.contains(id) || self.gangs.get(id).is_some_and(|record| record.is_writing);
        let mut members = self.cache.members(id).map(|pod| &self.cache[pod]);
        let is_wanted = match id {
            GangId::Group(_) => {
                members.len() > 0
                    || self.cache.group(id).is_some()
                    || self.cache.reported_group(id).is_some()
            }
            GangId::Pod(_) => {
                members.any(|pod| pod.placed.is_none() && pod.is_active())
                    || self.may_recover_alone(id)
            }
        };
        !is_busy && !is_wanted
    }

    fn forget(&mut self, id: &GangId, now: Timestamp) {
        if !self.gangs.contains_key(id) {
            return;
        }
        self.release(id);
        self.set_reason(id, None, Timestamp::MAX);
        self.active.remove(id);
        self.unschedulable.remove(id);
        self.stop_waiting(id, now);
        self.gangs.remove(id);
        self.follow_health(id, now);
        for alarm in [
            Alarm::Advance,
            Alarm::Replan,
            Alarm::Recovery,
            Alarm::Report,
        ] {
            self.deadlines.cancel(&alarm(id.clone()));
        }
    }

    /// For a gang that has no member to plan, with the cause if some wait.
    fn set_aside(&mut self, id: &GangId, cause: Option<Cause>, now: Timestamp) {
        self.active.remove(id);
        self.unschedulable.remove(id);
        self.stop_waiting(id, now);
        self.deadlines.cancel(&Alarm::Replan(id.clone()));
        self.hold_only_for_later_pods(id, &NodeSet::default(), now);
        let holds = self
            .gangs
            .get(id)
            .is_some_and(|record| record.reservation.is_some());
        if cause.is_some() || holds {
            let mut hint = QueueingHint::for_claims(&GangView::of(&self.cache, id));
            hint.subjects
                .push(Subject::Quotas(id.key().namespace.clone()));
            if self
                .cache
                .members(id)
                .any(|pod| self.cache.claims_devices(&self.cache[pod]))
            {
                hint.subjects.push(Subject::Slices);
            }
            hint.reserved = self.cache.held_nodes(id);
            self.unschedulable.insert(id, hint);
        }
        self.give_back_claims(id);
        self.set_reason(id, cause.map(Into::into), now);
    }

    /// The first gang whose turn is due, if its Bindings could go out.
    pub(super) fn next_gang(&mut self, now: Timestamp) -> Option<GangId> {
        if let Some(gang) = self.next_to_restore() {
            return Some(gang);
        }
        loop {
            self.update_fair_order(now);
            let first = self
                .first_gang()
                .filter(|order| self.binder.has_room_for(order))?;
            let id = self
                .holder_before(&first.gang)
                .unwrap_or_else(|| first.gang.clone());
            let is_due = match self.active.remove(&id) {
                Some(Due::Always) => true,
                Some(Due::IfEntitled) => self.is_still_entitled(&id, now),
                _ => false,
            };
            if is_due
                || self
                    .unschedulable
                    .is_still_free(&id, &self.cache, &self.reservers)
            {
                return Some(id);
            }
        }
    }

    /// `Ok(None)` when no member waits.
    pub(super) fn decide(
        &mut self,
        id: &GangId,
        fresh_attempt: &str,
        avoided: &NodeSet,
        may_clear: bool,
        now: Timestamp,
    ) -> Result<Option<CycleResult>, Cause> {
        self.expect_later_pods(id, now);
        let (Some(record), gang) = (self.gangs.get(id), GangView::of(&self.cache, id)) else {
            return Ok(None);
        };
        let Some(admission) = record.lifecycle.admit(&gang)? else {
            return Ok(None);
        };
        let mut avoided = avoided.clone();
        avoided |= &record.lifecycle.avoided_nodes(&gang, &self.settings);
        let cycle = SchedulingCycle {
            gang: &gang,
            admission: &admission,
            record,
            settings: &self.settings,
            reservers: &self.reservers,
            eviction_backoff: &self.eviction_backoff,
            avoided: &avoided,
            now,
        };
        let decision = if self.cache.has_queues() {
            QueueCycle::new(&cycle, self.shares(now), &self.waiting).decide(may_clear)?
        } else {
            // Whether gangs could be moved changes with any room that comes free, so it is reviewed as claims are.
            let demand = || (Demand::of(&gang, &admission), Obstacle::default());
            Decision {
                demand: self.settings.consolidation.then(demand),
                ..cycle.decide(may_clear)?
            }
        };
        Ok(Some(CycleResult {
            decision,
            attempt: record
                .lifecycle
                .attempt(&gang, &admission, fresh_attempt, now),
            order: admission.order.clone(),
        }))
    }

    pub(super) fn run_cycle(&mut self, id: &GangId, now: Timestamp) {
        self.totals.cycles += 1;
        let fresh = format!("{:016x}", self.next_random());
        let Some(record) = self.gangs.get_mut(id) else {
            return;
        };
        // The write's outcome brings it here again.
        if record.is_writing {
            return;
        }
        if now < record.backoff_until {
            return self
                .deadlines
                .set(Alarm::Replan(id.clone()), record.backoff_until);
        }
        // A large gang's changes may still be waiting to be counted.
        let gang = GangView::of(&self.cache, id);
        record.lifecycle.advance(&gang, &self.settings, now);
        if record.lifecycle.state() == GangState::Evicting || now < gang.settles_at(now) {
            return self.touch(id.clone(), true);
        }
        let advice = gang.advice();
        if std::mem::replace(&mut record.advised, Signature::of(&advice)) != record.advised {
            self.effects.extend(advice.into_iter().map(Effect::Record));
        }
        // Nodes that have refused its Bindings are tried again only when no others will do.
        let refused = std::mem::take(&mut record.refused_nodes);
        if self.awaits_verdicts(id, now) || self.drops_its_devices(id, &refused, now) {
            self.gangs.entry(id.clone()).or_default().refused_nodes = refused;
            return;
        }
        if !refused.is_empty()
            && let Ok(Some(result)) = self.decide(id, &fresh, &refused, true, now)
            && result.decision.action.is_some()
        {
            self.gangs.entry(id.clone()).or_default().refused_nodes = refused;
            return self.carry_out(id, result, now);
        }
        // A recovering gang goes to the room that was held for it, which has its healthy nodes.
        if let Some(elsewhere) = self
            .recovery_room(id)
            .map(|own| self.cache.existing_nodes() - &own)
            && let Ok(Some(result)) = self.decide(id, &fresh, &elsewhere, false, now)
            && result.decision.action.is_some()
        {
            return self.carry_out(id, result, now);
        }
        match self.decide(id, &fresh, &NodeSet::default(), true, now) {
            Ok(Some(result)) => self.carry_out(id, result, now),
            Ok(None) => self.set_aside(id, None, now),
            Err(cause) => self.set_aside(id, Some(cause), now),
        }
    }

    /// Says again why a gang does not fit, and changes nothing else.
    pub(super) fn refresh_message(&mut self, id: &GangId, now: Timestamp) {
        let is_at_rest = |record: &GangRecord| {
            record.reservation.is_none() && record.failures == 0 && now >= record.rests_until
        };
        if self.gangs.get(id).is_some_and(|record| is_at_rest(record))
            && let Ok(Some(result)) = self.decide(id, "", &NodeSet::default(), false, now)
            && matches!(result.decision.hold, Hold::Release)
        {
            self.rest(id, result.decision.steps, now);
            if let Some(reason) = result.decision.unschedulable_reason {
                self.set_reason(id, Some(reason), now);
            }
        }
    }

    pub(super) fn rest(&mut self, id: &GangId, steps: usize, now: Timestamp) {
        let Some(record) = self.gangs.get_mut(id) else {
            return;
        };
        record.rests_until = rested_at(now, steps);
    }

    pub(super) fn set_reason(
        &mut self,
        id: &GangId,
        reason: Option<UnschedulableReason>,
        now: Timestamp,
    ) {
        let members = self
            .cache
            .members(id)
            .take_while(|_| reason.is_some())
            .map(|pod| &self.cache[pod]);
        let waiting_pods = members
            .filter(|pod| pod.placed.is_none() && pod.is_active())
            .count();
        let Some(record) = self.gangs.get_mut(id) else {
            return;
        };
        self.totals.waiting_pods = self.totals.waiting_pods + waiting_pods
            - std::mem::replace(&mut record.waiting_pods, waiting_pods);
        let [old, new] = [&record.unschedulable_reason, &reason]
            .map(|reason| reason.as_ref().map(|reason| reason.gist));
        if new.is_some() {
            self.deadlines.set(
                Alarm::Report(id.clone()),
                after(now, timers::REPORT_SETTLE.get()),
            );
        }
        if old != new {
            self.totals.waiting_gangs =
                self.totals.waiting_gangs + usize::from(new.is_some()) - usize::from(old.is_some());
            record.unschedulable_reason = reason;
            self.publisher.note(id);
        }
    }
}

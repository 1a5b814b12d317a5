//! Carries out a gang's recovery from a fault: holds room for the replacements, and evicts the members.

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use super::Core;
use super::deadlines::Alarm;
use super::decision::places;
use super::storms::{Open, unsound_nodes};
use crate::api::condition::{Cause, IDLE};
use crate::api::pod_group::{PodGroup, Reservation, ReservationReason};
use crate::api::recovery::OnDeviceFault;
use crate::client::events::Subject;
use crate::scheduler::cache::expected::Kind;
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::cache::pod::{PodId, PodRef, Reserved};
use crate::scheduler::effect::{Effect, Eviction, EvictionCause, Milestone, Write};
use crate::scheduler::gang::{GangView, Member, leaving};
use crate::scheduler::order::GangId;
use crate::scheduler::place::{Relocation, new_places};
use crate::scheduler::reserve::listed_nodes;
use crate::scheduler::settings::after;
use crate::timers;

impl Core {
    /// Brings the core's lists up to date with the gang's lifecycle, or with its end.
    pub(super) fn follow_health(&mut self, id: &GangId, now: Timestamp) {
        let lifecycle = self.gangs.get(id).map(|record| &record.lifecycle);
        let has_faults = lifecycle.is_some_and(|own| own.health.has_faults());
        let idle = lifecycle.and_then(|own| own.health.idleness);
        let mut is_news = has_faults;
        if let Some(recovery) = lifecycle.and_then(|own| own.recovery()) {
            self.recoveries.open.entry(id.clone()).or_insert(Open {
                devices: recovery.devices.into(),
                since: recovery.since.0,
                has_room: true,
            });
        } else {
            is_news |= self.recoveries.close(id);
        }
        self.recoveries.set_stricken(id, has_faults);
        if is_news {
            self.review_faults_soon(now);
        }
        self.totals.stricken_gangs = self.recoveries.stricken.len();
        self.totals.recovering_gangs = self.recoveries.open.len();
        self.note_idleness(id, idle.filter(|_| matches!(id, GangId::Group(_))));
    }

    fn note_idleness(&mut self, id: &GangId, idleness: Option<(usize, Timestamp)>) {
        let before = match idleness {
            Some((devices, _)) => self.idle_gangs.insert(id.clone(), devices),
            None => self.idle_gangs.remove(id),
        };
        let devices = idleness.map(|(devices, _)| devices);
        if before != devices {
            self.effects
                .push(Effect::Note(id.clone(), Milestone::Idle(devices)));
        }
        let cause = self
            .gangs
            .get(id)
            .and_then(|own| own.lifecycle.idle_cause());
        if let Some((group, cause)) = self.cache.group(id).zip(cause).filter(|_| before.is_none()) {
            let event = Subject::of::<PodGroup>(group).warning(IDLE, &cause.message);
            self.effects.push(Effect::Record(event.once()));
        }
    }

    /// A pod that is in no gang has a record only while it has a fault that it would recover from.
    pub(super) fn may_recover_alone(&self, id: &GangId) -> bool {
        let is_recovering = |id| {
            self.gangs
                .get(id)
                .is_some_and(|own| own.lifecycle.recovery().is_some())
        };
        let asks = |pod: &PodId| {
            let action = self.cache[*pod].on_device_fault;
            action.unwrap_or(self.settings.on_device_fault) != OnDeviceFault::Report
        };
        is_recovering(id)
            || !self
                .cache
                .faults(self.cache.members(id).filter(asks))
                .is_empty()
    }

    /// True when it has begun a write.
    pub(super) fn evict_to_recover(&mut self, id: &GangId, now: Timestamp) -> bool {
        let Some(record) = self
            .gangs
            .get(id)
            .filter(|own| own.lifecycle.recovery().is_some())
        else {
            return false;
        };
        let (lifecycle, gang) = (&record.lifecycle, GangView::of(&self.cache, id));
        if now < lifecycle.recovery_retry_at() {
            return false;
        }
        let (mut members, mut why) = (lifecycle.abandoned(&gang, now), EvictionCause::NodeLost);
        let waits = lifecycle.awaits_its_status(&gang, now) && !self.publisher.crd_is_old();
        if let Some(recovery) = lifecycle
            .recovery()
            .filter(|_| members.is_empty() && !waits)
        {
            members = lifecycle.victims(&gang, now);
            why = EvictionCause::Recovery(recovery.cause.clone());
        }
        if members.is_empty() {
            return false;
        }
        let pods = members.iter().map(|member| member.id).collect_vec();
        let is_last_word = matches!(why, EvictionCause::NodeLost);
        self.active.remove(id);
        self.hold_room_to_recover(id, now);
        self.cache.doom(id, &pods);
        let eviction = Eviction::of(&self.cache, id, why, &pods);
        self.effects.push(Effect::Write(Write::Evict(eviction)));
        let record = self.gangs.entry(id.clone()).or_default();
        (record.is_writing, record.evicts_to_recover) = (true, true);
        if is_last_word {
            // The watch must show that they have ended before they are looked at again.
            record.backoff_until = after(now, timers::FIRST_BACKOFF.get());
        }
        true
    }

    /// A restart that has begun must be finished, so only a recovery that has evicted no one is called off.
    pub(super) fn finish_recovery_eviction(
        &mut self,
        id: &GangId,
        evicted: &[PodRef],
        refusal: Option<Cause>,
        now: Timestamp,
    ) {
        let record = self.gangs.entry(id.clone()).or_default();
        record.is_writing = false;
        if !evicted.is_empty() {
            record.lifecycle.note_recovery_eviction();
        }
        match refusal {
            Some(cause) if record.lifecycle.call_off_recovery(&cause, now) => {
                self.effects
                    .push(Effect::Note(id.clone(), Milestone::Failed(cause)));
            }
            Some(cause) => {
                // Replacements are bound meanwhile, which may be what a budget waits for.
                record.lifecycle.hold_up_recovery(&cause, now);
                self.publisher.note(id);
            }
            None => {}
        }
        self.touch(id.clone(), true);
    }

    /// The nodes that a recovering gang tries first.
    pub(super) fn recovery_room(&self, id: &GangId) -> Option<NodeSet> {
        let held = self.gangs.get(id)?.reservation.as_ref()?;
        let mut nodes = listed_nodes(&self.cache, Some(held));
        nodes |= &self.cache.held_nodes(id);
        (held.reason == ReservationReason::Recovery).then_some(nodes)
    }

    /// False for a gang that is not recovering, or has held room for as long as it may.
    pub(super) fn hold_room_to_recover(&mut self, id: &GangId, now: Timestamp) -> bool {
        let lifecycle = self.gangs.get(id).map(|record| &record.lifecycle);
        let Some(until) = lifecycle.and_then(|own| own.holds_room_until(&self.settings)) else {
            return false;
        };
        let before = self.recovery_room(id).unwrap_or_default();
        self.expect_later_pods(id, now);
        let (rooms, is_whole) = self.room_to_recover(id, before, now).unwrap_or_default();
        if let Some(open) = self.recoveries.open.get_mut(id)
            && matches!(id, GangId::Group(_))
            && std::mem::replace(&mut open.has_room, is_whole) != is_whole
        {
            self.review_faults_soon(now);
        }
        let nodes = rooms.iter().map(|(_, room)| &room.node);
        let reservation = Reservation::new(ReservationReason::Recovery, nodes, until);
        self.reserve_quietly(id, (!rooms.is_empty()).then_some(reservation), rooms, now);
        if !is_whole {
            // Nothing else tells a gang whose pods do not exist that room has come free.
            let time = after(now, timers::RECOVERY_RETRY.get());
            self.deadlines.set(Alarm::Recovery(id.clone()), time);
        }
        true
    }

    /// With whether every replacement has some.
    fn room_to_recover(
        &self,
        id: &GangId,
        mut home: NodeSet,
        now: Timestamp,
    ) -> Option<(Vec<(PodId, Reserved)>, bool)> {
        let (cache, gang) = (&self.cache, GangView::of(&self.cache, id));
        let lifecycle = &self.gangs.get(id)?.lifecycle;
        let (victims, mut avoided) = (
            lifecycle.victims(&gang, now),
            lifecycle.avoided_nodes(&gang, &self.settings),
        );
        let stand_ins = cache.expected(id).map(|id| Member::of(cache, id));
        let replacements = stand_ins.filter(|own| own.stands_for(Kind::Replacement));
        let coming = gang.pending.iter().copied().chain(replacements);
        let wanted = lifecycle.replacements_wanted(&gang, now);
        let coming = coming.take(wanted).collect_vec();
        if coming.is_empty() {
            return Some((Vec::new(), wanted == 0));
        }

        if home.is_empty() {
            // The healthy members' nodes are kept, with those that the others would have beside them.
            avoided |= &unsound_nodes(lifecycle, &gang, now);
            let stricken = lifecycle.health.stricken(&gang, now);
            let spares = new_places(&gang, &stricken, false, &avoided).unwrap_or_default();
            home = victims
                .iter()
                .filter_map(|own| cache.node_of(own))
                .collect();
            home |= &spares
                .iter()
                .filter_map(|(_, own)| cache.node_id(&own.node))
                .collect();
        }
        home |= &leaving(&gang)
            .filter_map(|own| cache.node_of(&own))
            .collect();
        let room = Relocation::new(&gang, &victims, coming, &avoided)?.room(&home)?;
        let rooms = places(&room.request, &room.assignments)
            .into_iter()
            .map(|place| {
                let room = Reserved {
                    is_for_recovery: true,
                    ..place.room
                };
                (place.pod, room)
            });
        Some((rooms.collect(), room.is_whole))
    }
}

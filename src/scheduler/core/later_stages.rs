//! Holds room for the pods that a gang's later stages will make, until a deadline.

use k8s_openapi::jiff::Timestamp;

use super::Core;
use super::deadlines::Alarm;
use super::decision::{Place, places};
use crate::api::pod_group::{Reservation, ReservationReason};
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::gang::{Admission, GangView, Member};
use crate::scheduler::order::GangId;
use crate::scheduler::place::room_for_later_stages;
use crate::scheduler::reserve::listed_nodes;
use crate::scheduler::settings::after;
use crate::timers;

impl Core {
    /// A quick test that spares most gangs the rest of this module.
    pub(super) fn may_have_stages(&self, id: &GangId) -> bool {
        let template = self
            .cache
            .members(id)
            .next()
            .and_then(|pod| self.cache[pod].template());
        template.is_some_and(|template| template.sources().next().is_some())
    }

    /// Brings the gang's stand-ins up to date.
    pub(super) fn expect_later_pods(&mut self, id: &GangId, now: Timestamp) {
        let gang = || GangView::of(&self.cache, id);
        let mut pods = Vec::new();
        if self.may_have_stages(id) {
            pods = gang().stand_ins();
        }
        let lifecycle = self.gangs.get(id).map(|record| &record.lifecycle);
        if let Some(recovering) = lifecycle.filter(|own| own.recovery().is_some()) {
            pods.extend(recovering.stand_ins(&gang(), now));
        }
        self.cache.expect(id, pods);
    }

    /// Gives up the gang's reservation, but for the room of its replacements or its later stages. That is on the `planned` nodes, or where
    /// it was, if it can be.
    pub(super) fn hold_only_for_later_pods(
        &mut self,
        id: &GangId,
        planned: &NodeSet,
        now: Timestamp,
    ) {
        if self.hold_room_to_recover(id, now) {
            return;
        }
        if !self.may_have_stages(id) {
            return self.release(id);
        }
        let Some(until) = self.end_of_hold(id, now) else {
            return self.release(id);
        };
        let before = self.cache.held_nodes(id);
        self.expect_later_pods(id, now);
        let (places, steps) = self.room_to_hold(id, planned, before).unwrap_or_default();
        self.rest(id, steps, now);
        if places.is_empty() {
            return self.release(id);
        }
        let reservation = Reservation::new(
            ReservationReason::Starting,
            places.iter().map(|place| &place.room.node),
            until,
        );
        let rooms = places.into_iter().map(|place| (place.pod, place.room));
        self.reserve_quietly(id, Some(reservation), rooms.collect(), now);
        self.deadlines.set(Alarm::Replan(id.clone()), until);
    }

    /// `None` when it may hold nothing. The time follows from its Bindings, so a new leader finds the same.
    fn end_of_hold(&self, id: &GangId, now: Timestamp) -> Option<Timestamp> {
        let gang = GangView::of(&self.cache, id);
        let began = gang
            .all
            .iter()
            .filter_map(|member| Some(member.attempt()?.time))
            .max()?;
        // A leader that is made again can join the run of the group that it replaces.
        let renewed = gang
            .live
            .iter()
            .filter(|_| gang.composition.stages.is_some())
            .map(|member| member.created);
        let began = renewed.fold(began, Timestamp::max);
        let until = after(began, self.settings.reserve_for());
        // A pod's author can write any time.
        let is_running = began <= after(now, timers::CLOCK_SKEW.get()) && now < until;
        (is_running
            && gang.has_begun()
            && !gang.is_deleting()
            && gang.quota_against_later_stages(false).is_none())
        .then_some(until)
    }

    /// With the steps that it took.
    fn room_to_hold(
        &self,
        id: &GangId,
        planned: &NodeSet,
        mut before: NodeSet,
    ) -> Option<(Vec<Place>, usize)> {
        let (cache, gang) = (&self.cache, GangView::of(&self.cache, id));
        let (record, priority) = (
            self.gangs.get(id)?,
            gang.all.iter().map(|member| member.priority).min()?,
        );
        before |= &listed_nodes(cache, record.reservation.as_ref());
        let own: NodeSet = gang
            .live
            .iter()
            .filter_map(|member| cache.node_of(member))
            .collect();

        // A stage that has come in part keeps the room of all its pods.
        let has_come = |member: &&Member| {
            gang.composition.stages.is_some()
                && member
                    .unbound
                    .as_ref()
                    .is_some_and(|unbound| unbound.constraints.is_ok())
        };
        // Between two stages, it has only pods that have ended.
        let of_an_ended_pod = || Some(cache.queue_terms(&cache[cache.members(id).next()?]));
        let terms = cache.queue_terms_of(id).or_else(of_an_ended_pod)?;
        let members = gang.pending.iter().filter(has_come).copied().collect();
        let queued_at = record.lifecycle.queued_at();
        let admission = Admission::for_holding(&gang, members, priority, queued_at, &terms);
        let preferred = if planned.is_empty() {
            [before, NodeSet::default()]
        } else {
            [own, planned.clone()]
        };
        let (request, assignments) = room_for_later_stages(&gang, &admission, &preferred)?;
        Some((
            places(&request, &assignments),
            request.budget.spent() + request.members.len(),
        ))
    }
}

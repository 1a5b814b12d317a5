//! The part of a scheduling cycle in which a blocked gang evicts others.

use super::decide::SchedulingCycle;
use super::decision::{Action, Decision, kept, places};
use super::record::UnschedulableReason;
use crate::api::condition::Reason;
use crate::api::pod_group::ReservationReason;
use crate::scheduler::cache::pod::PodId;
use crate::scheduler::place::PlacementRequest;
use crate::scheduler::preempt::{
    Consolidation, Eligibility, VictimPolicy, is_stuck, place_without, preempt,
};
use crate::scheduler::reserve;
use crate::timers;
use k8s_openapi::jiff::Timestamp;

/// The terminating pods that are on nodes.
pub(super) struct Terminating {
    /// Their room comes free without an eviction.
    pub leaving: Vec<PodId>,
    stuck: Vec<PodId>,
}

impl SchedulingCycle<'_> {
    pub(super) fn terminating(&self) -> Terminating {
        let pods = self.cache().pods();
        let terminating =
            pods.filter(|(_, pod)| pod.terminating() && pod.placed.is_some() && !pod.finished());
        let (stuck, leaving) = terminating
            .map(|(id, _)| id)
            .partition(|id| is_stuck(&self.cache()[*id], self.now));
        Terminating { leaving, stuck }
    }

    fn preempting(&self) -> UnschedulableReason {
        let whose = if self.cache().has_queues() || self.settings.consolidation {
            "the pods that make room for it"
        } else {
            "pods of lower priority"
        };
        Reason::Preempting
            .because(format!("waiting for {whose} to end"))
            .into()
    }

    /// For a gang that has evicted pods already. `None` when it must look for victims again.
    pub(super) fn await_victims(
        &self,
        request: &PlacementRequest,
        Terminating { leaving, stuck }: &Terminating,
        reason: &UnschedulableReason,
    ) -> Option<Decision> {
        let held = self.held(ReservationReason::Preemption)?;
        let places = reserve::reserved_places(request);
        if places.iter().any(|(_, node)| self.avoided.contains(*node)) {
            return None;
        }
        if reserve::still_holds(request, leaving) {
            return Some(kept(held, &self.preempting()));
        }
        // Room is kept only for a rollout's pods that exist, so others can take the rest, and would again.
        if self.admission.rollout.is_some() && request.members.len() > self.admission.members.len()
        {
            return Some(match place_without(request, leaving.iter().copied()) {
                Some(_) => kept(held, &self.preempting()),
                None => self.back_off(timers::FUTILE_PREEMPTION_BACKOFF.get(), reason.clone()),
            });
        }
        // If only a newcomer is in the way, another scheduler has taken the room, and would take the next too.
        let all_passing = reserve::passing_pods(request, self.gang.id, self.now);
        let was_taken = !reserve::still_holds(request, &[&leaving[..], stuck].concat())
            && reserve::still_holds(request, &all_passing)
            && self.was_bound_by_another(request);
        (was_taken && place_without(request, leaving.iter().copied()).is_none())
            .then(|| self.back_off(timers::PREEMPTION_BACKOFF.get(), reason.clone()))
    }

    /// With Queues, the newcomer can also be a gang whose guarantee went first.
    fn was_bound_by_another(&self, request: &PlacementRequest) -> bool {
        let cache = self.cache();
        let nodes = request
            .members
            .iter()
            .filter_map(|own| cache.node_of(&own.member));
        let mut pods = nodes.flat_map(|node| cache.pods_on(&cache[node]));
        !cache.has_queues() || pods.any(|pod| pod.membership.is_none() && !cache.is_permanent(pod))
    }

    /// `None` when no eligible pods would make room.
    pub(super) fn evict(
        &self,
        request: &PlacementRequest,
        eligible: &dyn Eligibility,
        leaving: &[PodId],
    ) -> Option<Decision> {
        let policy = VictimPolicy {
            preemptor: self.gang.id,
            eligible,
            eviction_backoff: self.eviction_backoff,
            now: self.now,
        };
        let found = preempt(request, &policy, leaving)?;
        let decision = self.reserve(
            ReservationReason::Preemption,
            self.settings.reserve_for(),
            places(request, &found.assignments),
            &self.preempting(),
            None,
        );
        let ground = eligible.ground(&found.victims);
        let action = (!found.victims.is_empty()).then_some(Action::Preempt(found.victims, ground));
        Some(Decision { action, ..decision })
    }

    /// The error is the time at which more gangs could be moved, if there is one.
    pub(super) fn consolidate(
        &self,
        request: &PlacementRequest,
        leaving: &[PodId],
    ) -> Result<Decision, Option<Timestamp>> {
        if !self.settings.consolidation || self.admission.need == 0 {
            return Err(None);
        }
        let movable = Consolidation::new(request, self.admission, leaving, self.now);
        request.budget.spend(self.cache().pod_count());
        self.evict(request, &movable, leaving)
            .ok_or(movable.ripens_at)
    }

    /// When a pod whose eviction was refused may be chosen again.
    pub(super) fn evictable_again(&self) -> Option<Timestamp> {
        let times = self.eviction_backoff.values().copied();
        times.filter(|until| *until > self.now).min()
    }
}

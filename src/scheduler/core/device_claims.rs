//! The core's part in resource claims: it has selectors evaluated, waits for devices, and gives back what a start left.

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use super::Core;
use super::decide::SchedulingCycle;
use super::decision::{Decision, Hold, places, waiting};
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::pod_group::{Reservation, ReservationReason};
use crate::model::dra::status::{Claim, Readiness};
use crate::scheduler::cache::dra::DraUpdate;
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::cache::{Subject, Update};
use crate::scheduler::effect::{Effect, Write};
use crate::scheduler::order::GangId;
use crate::scheduler::place::Txn;
use crate::scheduler::queue::QueueingHint;
use crate::scheduler::settings::after;
use crate::timers;

impl SchedulingCycle<'_> {
    /// `Some` when the claims are allocated as planned, and a device is not ready for its pod to be bound.
    pub(super) fn await_devices(&self, txn: &Txn) -> Option<Decision> {
        let (request, mut unready) = (txn.request, Vec::new());
        for assignment in txn.assignments().iter().filter(|_| request.claims_devices) {
            let pod = request.members[assignment.member].member.pod;
            for plan in assignment.claims.iter().filter(|_| pod.expected.is_none()) {
                if let Readiness::Waiting(why) = self.cache().readiness(pod, plan)? {
                    unready.push((plan.allocation.time, &plan.claim.as_ref()?.name, why));
                }
            }
        }
        let (allocated, claim, why) = unready.into_iter().min()?;
        let reason = Reason::WaitingForDevices
            .because(format!("in the ResourceClaim {claim}, {why}"))
            .into();
        // The time is another clock's, which may be ahead.
        let since = allocated.unwrap_or(self.now).min(self.now);
        let end = after(since, timers::DEVICE_BINDING.get());
        let end = self
            .held(ReservationReason::Devices)
            .map_or(end, Reservation::ends);
        let left = end.duration_since(self.now);
        if !left.is_positive() {
            return Some(waiting(reason, None));
        }
        let places = places(request, txn.assignments());
        Some(self.reserve(
            ReservationReason::Devices,
            left.unsigned_abs(),
            places,
            &reason,
            None,
        ))
    }
}

impl Core {
    pub(super) fn start_evaluations(&mut self) {
        let evaluations = self.cache.start_evaluations().into_iter();
        self.effects
            .extend(evaluations.map(Write::Evaluate).map(Effect::Write));
    }

    /// A gang that does not fit may yet do so on devices that its selectors have not seen. It then sleeps until they have,
    /// evicts no one, and keeps its room. True when it does so.
    pub(super) fn awaits_verdicts(&mut self, id: &GangId, now: Timestamp) -> bool {
        let members = self.cache.members(id).chain(self.cache.expected(id));
        let awaited = members.flat_map(|pod| self.cache.awaited_selections(&self.cache[pod]));
        let mut hint = QueueingHint::default();
        hint.subjects
            .extend(awaited.unique().map(Subject::Selection));
        let sleeps = !hint.subjects.is_empty()
            && matches!(self.decide(id, "", &NodeSet::default(), false, now), Ok(Some(result)) if result.decision.action.is_none());
        if sleeps {
            self.unschedulable.insert(id, hint);
        }
        sleeps
    }

    /// A gang whose waiting pods have devices already either goes on with those, or gives them back before it is planned
    /// anew. True when it does the latter.
    pub(super) fn drops_its_devices(
        &mut self,
        id: &GangId,
        avoided: &NodeSet,
        now: Timestamp,
    ) -> bool {
        if self.cache.claims_left_over(id).is_empty() {
            return false;
        }
        let goes_on = match self.decide(id, "", avoided, false, now) {
            Ok(Some(result)) => {
                result.decision.action.is_some()
                    || matches!(result.decision.hold, Hold::Take { .. })
            }
            Ok(None) | Err(_) => return false,
        };
        if !goes_on {
            self.hold_only_for_later_pods(id, &NodeSet::default(), now);
            self.give_back_claims(id);
        }
        !goes_on
    }

    pub(super) fn give_back_claims(&mut self, id: &GangId) {
        let claims = self.cache.claims_left_over(id);
        if let Some(record) = self
            .gangs
            .get_mut(id)
            .filter(|record| !claims.is_empty() && !record.is_writing)
        {
            record.is_writing = true;
            self.effects.push(Effect::Write(Write::ReleaseClaims {
                gang: id.clone(),
                claims,
            }));
        }
    }

    pub(super) fn note_written_claim(&mut self, key: &Key, claim: Box<Claim>) {
        self.cache
            .apply(key, Update::Dra(DraUpdate::WrittenClaim(claim)));
    }

    /// The back-off grows, so a device that fails each time is not taken and given back without end.
    pub(super) fn finish_release(
        &mut self,
        id: &GangId,
        result: Result<(), Cause>,
        now: Timestamp,
    ) {
        match result {
            Ok(()) => {
                self.gangs.entry(id.clone()).or_default().failures += 1;
                for pod in self.cache.members(id).collect_vec() {
                    self.cache.forget_unseen_claim(&self.cache[pod].uid.clone());
                }
                self.cache.refresh_stale_nodes();
            }
            Err(cause) => self.fail(id, cause, now),
        }
        self.back_off(id, now);
    }
}

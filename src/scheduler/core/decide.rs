//! One scheduling cycle's decision for one gang: place it, else preempt, else reserve.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use super::decision::{Action, Decision, Hold, Place, kept, places, waiting};
use super::record::{GangRecord, UnschedulableReason};
use crate::api::condition::{Cause, Reason};
use crate::api::pod_group::{Reservation, ReservationReason};
use crate::model::list_of;
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::cache::pod::PodId;
use crate::scheduler::cache::{Cache, When};
use crate::scheduler::gang::{Admission, GangView, Member};
use crate::scheduler::place::{Assignment, Diagnosis, PlacementRequest, Txn, request_for, search};
use crate::scheduler::preempt::{
    VictimPolicy, is_stuck, minimum, place_without, preempt, stuck_at,
};
use crate::scheduler::queue::{HintContext, QueueingHint};
use crate::scheduler::reserve::{self, Reservers};
use crate::scheduler::settings::{Settings, after};
use crate::timers;

pub struct SchedulingCycle<'a> {
    pub gang: &'a GangView<'a>,
    pub admission: &'a Admission<'a>,
    pub record: &'a GangRecord,
    pub settings: &'a Settings,
    pub reservers: &'a Reservers,
    pub eviction_backoff: &'a HashMap<String, Timestamp>,
    pub now: Timestamp,
}

impl<'a> SchedulingCycle<'a> {
    /// Keeps off the `avoided` nodes. Unless it `may_clear` room, the gang is only placed or left waiting.
    pub fn decide(&self, avoided: &NodeSet, may_clear: bool) -> Result<Decision, Cause> {
        let mut request = request_for(self.gang, self.admission)?;
        request.avoid(avoided);
        let mut txn = Txn::new(&request, When::Now);
        let placement = search(&mut txn);
        let mut decision = if placement.is_enough {
            self.place(&txn)
        } else {
            let diagnosis = Diagnosis::of(&txn, &placement).unwrap_or(Diagnosis::TooComplex);
            let reason = UnschedulableReason {
                cause: request.with_later_stages(diagnosis.cause()),
                gist: diagnosis.gist(),
            };
            if may_clear && self.admission.need > 0 && !request.budget.is_exhausted() {
                self.until_a_pod_is_stuck(self.blocked(&request, reason)?)
            } else {
                waiting(reason, None)
            }
        };

        if may_clear && !matches!(decision.action, Some(Action::Bind { .. })) {
            let reservation = match &decision.hold {
                Hold::Take { reservation, .. } => Some(reservation),
                Hold::Keep => self.record.reservation.as_ref(),
                Hold::Release | Hold::BackOff(_) => None,
            };
            let awaits_others =
                reservation.is_some_and(|held| held.reason != ReservationReason::Waited);
            let any_room = awaits_others || placement.is_enough || self.admission.rollout.is_some();
            let context = HintContext {
                gang: self.gang,
                admission: self.admission,
                may_preempt: self.may_preempt(),
                any_room,
            };
            let mut hint = QueueingHint::new(&context, &request);
            hint.awaited_pool = decision.awaited_pool.take();
            decision.hint = Some(hint);
        }
        decision.steps = request.earlier_steps + request.budget.spent();
        Ok(decision)
    }

    fn cache(&self) -> &'a Cache {
        self.gang.cache
    }

    fn held(&self, reason: ReservationReason) -> Option<&'a Reservation> {
        self.record
            .reservation
            .as_ref()
            .filter(|held| held.reason == reason)
    }

    fn place(&self, txn: &Txn) -> Decision {
        if txn
            .assignments()
            .iter()
            .any(|assignment| !assignment.volumes.is_empty())
        {
            return self.await_volumes(txn.request, txn.assignments());
        }
        let is_real = |own: &Assignment| txn.request.members[own.member].member.expected.is_none();
        let mut assignments = minimum(txn);
        assignments.retain(is_real);
        let need = assignments.len().min(self.admission.need);
        let first: BTreeSet<usize> = assignments
            .iter()
            .map(|assignment| assignment.member)
            .collect();
        assignments.extend(
            txn.assignments()
                .iter()
                .filter(|assignment| is_real(assignment) && !first.contains(&assignment.member))
                .cloned(),
        );
        let stand_ins = txn.assignments().iter().filter(|own| !is_real(own));
        let mut later_nodes: NodeSet = stand_ins.map(|own| own.node).collect();
        later_nodes |= &txn.request.later_nodes;
        Decision {
            later_nodes,
            action: Some(Action::Bind {
                places: places(txn.request, &assignments),
                need,
            }),
            ..Decision::default()
        }
    }

    /// The claims are settled first, while the room is kept. Their binding brings the gang here again.
    fn await_volumes(&self, request: &PlacementRequest, assignments: &[Assignment]) -> Decision {
        let (cache, timeout) = (
            self.cache(),
            self.settings.timeout(self.gang.spec.as_ref().ok()),
        );
        let with_nodes = assignments.iter().flat_map(|own| {
            own.volumes
                .iter()
                .map(|binding| (binding.clone(), cache[own.node].name().to_owned()))
        });
        let mut claims = with_nodes.collect_vec();
        let names = list_of(claims.iter().map(|(binding, _)| &binding.claim.name));
        let reason = Reason::WaitingForVolumes
            .because(format!("waiting for a volume to be bound to {names}"))
            .into();
        if self.now < self.record.preemption_backoff_until {
            return waiting(reason, Some(self.record.preemption_backoff_until));
        }
        if self
            .held(ReservationReason::Volumes)
            .is_some_and(|held| held.until.0 <= self.now)
        {
            return self.back_off(timeout, reason);
        }
        claims.retain(|(binding, _)| !cache.storage().has_recorded(binding));
        let decision = self.reserve(
            ReservationReason::Volumes,
            timeout,
            places(request, assignments),
            &reason,
            None,
        );
        Decision {
            action: (!claims.is_empty()).then_some(Action::BindClaims(claims)),
            ..decision
        }
    }

    /// A reservation counts on terminating pods to go.
    fn until_a_pod_is_stuck(&self, mut decision: Decision) -> Decision {
        if matches!(decision.hold, Hold::Keep | Hold::Take { .. }) {
            let times = self
                .cache()
                .pods()
                .filter(|(_, pod)| pod.occupies().is_some())
                .filter_map(|(_, pod)| stuck_at(pod));
            decision.wake_at = times
                .filter(|time| *time > self.now)
                .chain(decision.wake_at)
                .min();
        }
        decision
    }

    fn may_preempt(&self) -> bool {
        let mut minimum = self.admission.members.iter();
        self.settings.preemption
            && self.admission.need > 0
            && minimum.all(|member| !member.never_preempts)
    }

    /// The gang does not fit. It may preempt, or reserve nodes once it has waited long enough.
    fn blocked(
        &self,
        request: &PlacementRequest,
        reason: UnschedulableReason,
    ) -> Result<Decision, Cause> {
        if self.record.reservation.as_ref().is_some_and(|held| {
            held.until.0 <= self.now && held.reason != ReservationReason::Starting
        }) {
            return Ok(self.back_off(
                self.settings.reserve_after().max(Duration::from_secs(1)),
                reason,
            ));
        }
        if self.now < self.record.preemption_backoff_until {
            return Ok(waiting(reason, Some(self.record.preemption_backoff_until)));
        }
        let has_victims = self
            .cache()
            .lowest_priority()
            .is_some_and(|lowest| lowest < self.admission.priority);
        if !self.may_preempt()
            || (!has_victims && self.held(ReservationReason::Preemption).is_none())
        {
            return self.queue(request, reason);
        }
        if let Some(decision) = self.preempt(request, &reason) {
            return Ok(decision);
        }
        let mut decision = self.queue(request, reason)?;
        let evictable_again = self
            .eviction_backoff
            .values()
            .copied()
            .filter(|until| *until > self.now);
        decision.wake_at = evictable_again.chain(decision.wake_at).min();
        Ok(decision)
    }

    fn preempt(
        &self,
        request: &PlacementRequest,
        reason: &UnschedulableReason,
    ) -> Option<Decision> {
        let (cache, span) = (self.cache(), self.settings.reserve_for());
        let terminating = cache
            .pods()
            .filter(|(_, pod)| pod.terminating() && pod.placed.is_some() && !pod.finished());
        let (stuck, leaving): (Vec<PodId>, Vec<PodId>) = terminating
            .map(|(id, _)| id)
            .partition(|id| is_stuck(&cache[*id], self.now));
        let preempting = Reason::Preempting
            .because("waiting for pods of lower priority to end")
            .into();

        if let Some(held) = self.held(ReservationReason::Preemption) {
            if reserve::still_holds(request, &leaving) {
                return Some(kept(held, &preempting));
            }
            // Room is kept only for a rollout's pods that exist, so others can take the rest, and would again.
            if self.admission.rollout.is_some()
                && request.members.len() > self.admission.members.len()
            {
                return Some(match place_without(request, leaving.iter().copied()) {
                    Some(_) => kept(held, &preempting),
                    None => self.back_off(timers::FUTILE_PREEMPTION_BACKOFF.get(), reason.clone()),
                });
            }
            // If only a newcomer is in the way, another scheduler has taken the room, and would take the next too.
            let all_passing = reserve::passing_pods(request, self.gang.id, self.now);
            let was_taken = !reserve::still_holds(request, &[&leaving[..], &stuck].concat())
                && reserve::still_holds(request, &all_passing);
            if was_taken && place_without(request, leaving.iter().copied()).is_none() {
                return Some(self.back_off(timers::PREEMPTION_BACKOFF.get(), reason.clone()));
            }
        }
        let policy = VictimPolicy {
            preemptor: self.gang.id,
            priority: self.admission.priority,
            eviction_backoff: self.eviction_backoff,
            now: self.now,
        };
        let found = preempt(request, &policy, &leaving)?;
        let decision = self.reserve(
            ReservationReason::Preemption,
            span,
            places(request, &found.assignments),
            &preempting,
            None,
        );
        let action = (!found.victims.is_empty()).then_some(Action::Preempt(found.victims));
        Some(Decision { action, ..decision })
    }

    fn queue(
        &self,
        request: &PlacementRequest,
        reason: UnschedulableReason,
    ) -> Result<Decision, Cause> {
        let (cache, order, held) = (
            self.cache(),
            &self.admission.order,
            self.held(ReservationReason::Waited),
        );
        // A gang's place can be older than its pods, which have waited only since they came.
        let created = self
            .admission
            .members
            .iter()
            .map(|member| member.created)
            .min()
            .unwrap_or_default();
        let due = after(created.max(order.queued_at), self.settings.reserve_after());
        if self.now < due && held.is_none() {
            return Ok(waiting(reason, Some(due)));
        }
        let pool = reserve::pool(request);
        let closed = self.reservers.closed_to(order, &pool);
        let mut outside = request_for(self.gang, self.admission)?;
        outside.avoid(&closed);

        let mut assignments = None;
        if !pool.is_subset(&closed) {
            let passing = reserve::passing_pods(request, self.gang.id, self.now);
            let members = || request.members.iter().map(|own| &own.member);
            let reserved: NodeSet = members()
                .filter_map(|member| cache.node_of(member))
                .collect();
            let is_placed_as_before = |member: &Member| {
                member
                    .reserved
                    .as_ref()
                    .is_none_or(|room| room.order.as_deref() == Some(order))
            };
            if let Some(held) = held
                && !(&reserved & &pool).intersects(&closed)
                && members().all(is_placed_as_before)
                && reserve::still_holds(request, &passing)
            {
                return Ok(kept(held, &reason));
            }
            // After a restart, only the status knows where the room was.
            let mut holds: NodeSet = held
                .iter()
                .flat_map(|held| &held.nodes)
                .filter_map(|node| cache.node_id(node))
                .collect();
            holds |= &reserved;
            assignments = reserve::nearest_to_free(&outside, &passing, &holds);
            request.budget.spend(outside.budget.spent());
        }
        let Some(assignments) = assignments else {
            // What keeps it from reserving, such as a stuck pod, can go without making room enough to wake it.
            let retry = after(
                self.now,
                self.settings
                    .reserve_after()
                    .max(timers::RESERVE_RETRY.get()),
            );
            let wake_at = (!pool.is_subset(&closed)).then_some(retry);
            return Ok(Decision {
                awaited_pool: (!closed.is_empty()).then_some(pool),
                ..waiting(reason, wake_at)
            });
        };
        let (mut places, order) = (places(&outside, &assignments), Arc::new(order.clone()));
        for place in &mut places {
            place.room.order = Some(Arc::clone(&order));
        }
        Ok(self.reserve(
            ReservationReason::Waited,
            self.settings.reserve_for(),
            places,
            &reason,
            Some(pool),
        ))
    }

    fn back_off(&self, span: Duration, reason: UnschedulableReason) -> Decision {
        let until = after(self.now, span);
        Decision {
            hold: Hold::BackOff(until),
            ..waiting(reason, Some(until))
        }
    }

    /// A reservation keeps its time limit when its room moves.
    fn reserve(
        &self,
        why: ReservationReason,
        span: Duration,
        places: Vec<Place>,
        reason: &UnschedulableReason,
        pool: Option<NodeSet>,
    ) -> Decision {
        let until = self
            .held(why)
            .map_or(after(self.now, span), |held| held.until.0);
        let reservation = Reservation::new(why, places.iter().map(|place| &place.room.node), until);
        let decision = kept(&reservation, reason);
        Decision {
            hold: Hold::Take {
                reservation,
                places,
                pool,
            },
            ..decision
        }
    }
}

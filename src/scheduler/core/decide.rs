//! One scheduling cycle's decision for one gang: place it, else preempt, else reserve.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

use super::decision::{Action, Decision, Hold, Place, kept, places, waiting};
use super::record::{GangRecord, UnschedulableReason};
use crate::api::condition::{Cause, Reason};
use crate::api::pod_group::{Reservation, ReservationReason};
use crate::api::whole_seconds;
use crate::model::list_of;
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::cache::{Cache, Subject, When};
use crate::scheduler::gang::{Admission, GangView};
use crate::scheduler::order::GangId;
use crate::scheduler::place::{Assignment, Diagnosis, PlacementRequest, Txn, request_for, search};
use crate::scheduler::preempt::{LowerPriority, minimum, stuck_at};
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
    /// The nodes that the gang keeps off, for its pods and for the room that it reserves.
    pub avoided: &'a NodeSet,
    pub now: Timestamp,
}

impl<'a> SchedulingCycle<'a> {
    /// Unless it `may_clear` room, the gang is only placed or left waiting.
    pub fn decide(&self, may_clear: bool) -> Result<Decision, Cause> {
        let mut request = request_for(self.gang, self.admission)?;
        request.avoid(self.avoided);
        let mut txn = Txn::new(&request, When::Now);
        let placement = search(&mut txn);
        let mut decision = if placement.is_enough {
            self.place(&txn)
        } else {
            let diagnosis = Diagnosis::of(&txn, &placement).unwrap_or(Diagnosis::TooComplex);
            let reason = UnschedulableReason::of(&request, &diagnosis);
            if may_clear && self.admission.need > 0 && !request.budget.is_exhausted() {
                self.until_a_pod_is_stuck(self.blocked(&request, reason)?)
            } else {
                waiting(reason, None)
            }
        };

        if may_clear && !matches!(decision.action, Some(Action::Bind { .. })) {
            self.add_hint(&mut decision, &request, placement.is_enough, None);
        }
        decision.steps = request.earlier_steps + request.budget.spent();
        Ok(decision)
    }

    /// A gang that `fits` waits only for its volumes or its devices.
    pub(super) fn add_hint(
        &self,
        decision: &mut Decision,
        request: &PlacementRequest,
        fits: bool,
        kept_off: Option<&[GangId]>,
    ) {
        let reservation = match &decision.hold {
            Hold::Take { reservation, .. } => Some(reservation),
            Hold::Keep => self.record.reservation.as_ref(),
            Hold::Release | Hold::BackOff(_) => None,
        };
        let awaits_others =
            reservation.is_some_and(|held| held.reason != ReservationReason::Waited);
        let context = HintContext {
            gang: self.gang,
            admission: self.admission,
            may_preempt: self.may_preempt(),
            any_room: awaits_others
                || self.record.lifecycle.recovery().is_some()
                || fits
                || self.admission.rollout.is_some(),
            kept_off,
        };
        let mut hint = QueueingHint::new(&context, request);
        if !self.avoided.is_empty() {
            hint.subjects.push(Subject::NodeReturned);
        }
        hint.awaited_pool = decision.awaited_pool.take();
        decision.hint = Some(hint);
    }

    pub(super) fn cache(&self) -> &'a Cache {
        self.gang.cache
    }

    pub(super) fn held(&self, reason: ReservationReason) -> Option<&'a Reservation> {
        self.record
            .reservation
            .as_ref()
            .filter(|held| held.reason == reason)
    }

    pub(super) fn place(&self, txn: &Txn) -> Decision {
        if txn
            .assignments()
            .iter()
            .any(|assignment| !assignment.volumes.is_empty())
        {
            return self.await_volumes(txn.request, txn.assignments());
        }
        if let Some(decision) = self.await_devices(txn) {
            return decision;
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
            .is_some_and(|held| held.ends() <= self.now)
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
    pub(super) fn until_a_pod_is_stuck(&self, mut decision: Decision) -> Decision {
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

    pub(super) fn may_evict(&self) -> bool {
        let mut members = self.admission.members.iter();
        self.settings.preemption && members.all(|member| !member.never_preempts)
    }

    fn may_preempt(&self) -> bool {
        self.may_evict() && self.admission.need > 0
    }

    pub(super) fn has_lower_priorities(&self) -> bool {
        let lowest = self.cache().lowest_priority_in(self.admission.order.queue);
        lowest.is_some_and(|lowest| lowest < self.admission.priority)
    }

    /// A gang's place can be older than its pods, which have waited only since they came.
    pub(super) fn waits_since(&self) -> Timestamp {
        let created = self.admission.members.iter().map(|member| member.created);
        created
            .min()
            .unwrap_or_default()
            .max(self.admission.order.queued_at)
    }

    /// From when on the gangs that start have passed this one, if it has reserved room or lost a member.
    pub(super) fn passed_since(&self) -> Option<Timestamp> {
        let lost = whole_seconds(self.record.lifecycle.since()).0;
        let reserved = self
            .record
            .reservation
            .as_ref()
            .and_then(|held| held.since.as_ref());
        let lost = Some(lost).filter(|_| self.admission.order.short.0);
        lost.or(reserved.map(|time| time.0))
    }

    /// A pod's time has whole seconds, so a new reservation counts from the next.
    pub(super) fn reserved_since(&self) -> Timestamp {
        let next_second = || after(whole_seconds(self.now).0, Duration::from_secs(1));
        self.passed_since().unwrap_or_else(next_second)
    }

    /// Whether its reserved members still carry its place in the queue.
    pub(super) fn is_placed_as_before(&self, request: &PlacementRequest) -> bool {
        let mut rooms = request
            .members
            .iter()
            .filter_map(|own| own.member.reserved.as_ref());
        rooms.all(|room| room.order.as_deref() == Some(&self.admission.order))
    }

    /// `Some` while a blocked gang may neither evict nor reserve.
    pub(super) fn backing_off(&self, reason: &UnschedulableReason) -> Option<Decision> {
        let has_ended = |held: &Reservation| {
            let has_lost_its_queue = held.until.is_none() && !self.cache().has_queues();
            (held.ends() <= self.now || has_lost_its_queue)
                && ![ReservationReason::Starting, ReservationReason::Recovery]
                    .contains(&held.reason)
        };
        if self.record.reservation.as_ref().is_some_and(has_ended) {
            let span = self.settings.reserve_after().max(Duration::from_secs(1));
            return Some(self.back_off(span, reason.clone()));
        }
        let until = self.record.preemption_backoff_until;
        (self.now < until).then(|| waiting(reason.clone(), Some(until)))
    }

    /// The gang does not fit. It may preempt, or reserve nodes once it has waited long enough.
    fn blocked(
        &self,
        request: &PlacementRequest,
        reason: UnschedulableReason,
    ) -> Result<Decision, Cause> {
        if let Some(decision) = self.backing_off(&reason) {
            return Ok(decision);
        }
        let has_victims =
            self.has_lower_priorities() || self.held(ReservationReason::Preemption).is_some();
        if !self.may_preempt() || !(has_victims || self.settings.consolidation) {
            return self.queue(request, reason);
        }
        let terminating = self.terminating();
        let (lower, leaving) = (
            LowerPriority(self.cache(), self.admission.priority),
            &terminating.leaving,
        );
        let preempted = self
            .await_victims(request, &terminating, &reason)
            .or_else(|| has_victims.then(|| self.evict(request, &lower, leaving))?);
        let movable_at = match preempted.map_or_else(|| self.consolidate(request, leaving), Ok) {
            Ok(decision) => return Ok(decision),
            Err(time) => time,
        };
        let mut decision = self.queue(request, reason)?;
        decision.wake_at = [self.evictable_again(), movable_at, decision.wake_at]
            .into_iter()
            .flatten()
            .min();
        Ok(decision)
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
        let due = after(self.waits_since(), self.settings.reserve_after());
        if self.now < due && held.is_none() {
            return Ok(waiting(reason, Some(due)));
        }
        let pool = reserve::pool(request);
        let closed = self.reservers.closed_to(order, &pool);
        let mut outside = request_for(self.gang, self.admission)?;
        outside.avoid(&closed);
        outside.avoid(self.avoided);

        let mut assignments = None;
        if !pool.is_subset(&closed) {
            let passing = reserve::passing_pods(request, self.gang.id, self.now);
            let members = || request.members.iter().map(|own| &own.member);
            let reserved: NodeSet = members()
                .filter_map(|member| cache.node_of(member))
                .collect();
            if let Some(held) = held
                && !(&reserved & &pool).intersects(&closed)
                && !reserved.intersects(self.avoided)
                && self.is_placed_as_before(request)
                && reserve::still_holds(request, &passing)
            {
                return Ok(kept(held, &reason));
            }
            let mut holds = reserve::listed_nodes(cache, held);
            holds |= &reserved;
            assignments = reserve::nearest_to_free(&outside, &passing, &holds);
            request.budget.spend(outside.budget.spent());
        }
        let Some(assignments) = assignments else {
            return Ok(self.cannot_reserve(reason, pool, &closed));
        };
        let span = self.settings.reserve_for();
        Ok(self.reserve_for_waiting(span, places(&outside, &assignments), &reason, pool))
    }

    /// For a gang that has found no room to reserve in its `pool`. Gangs ahead of it keep it off the `closed` nodes.
    pub(super) fn cannot_reserve(
        &self,
        reason: UnschedulableReason,
        pool: NodeSet,
        closed: &NodeSet,
    ) -> Decision {
        // What keeps it from reserving, such as a stuck pod, can go without making room enough to wake it.
        let retry = self
            .settings
            .reserve_after()
            .max(timers::RESERVE_RETRY.get());
        let wake_at = (!pool.is_subset(closed)).then(|| after(self.now, retry));
        Decision {
            awaited_pool: (!closed.is_empty()).then_some(pool),
            ..waiting(reason, wake_at)
        }
    }

    /// The room carries the gang's place in the queue, so that gangs ahead of it may use it.
    pub(super) fn reserve_for_waiting(
        &self,
        span: Duration,
        mut places: Vec<Place>,
        reason: &UnschedulableReason,
        pool: NodeSet,
    ) -> Decision {
        let order = Arc::new(self.admission.order.clone());
        for place in &mut places {
            place.room.order = Some(Arc::clone(&order));
        }
        self.reserve(ReservationReason::Waited, span, places, reason, Some(pool))
    }

    pub(super) fn back_off(&self, span: Duration, reason: UnschedulableReason) -> Decision {
        let until = after(self.now, span);
        Decision {
            hold: Hold::BackOff(until),
            ..waiting(reason, Some(until))
        }
    }

    /// A reservation keeps its time limit when its room moves.
    pub(super) fn reserve(
        &self,
        why: ReservationReason,
        span: Duration,
        places: Vec<Place>,
        reason: &UnschedulableReason,
        pool: Option<NodeSet>,
    ) -> Decision {
        let held = self
            .held(why)
            .filter(|held| span != Duration::MAX && held.until.is_some());
        let until = held.map_or(after(self.now, span), Reservation::ends);
        let mut reservation =
            Reservation::new(why, places.iter().map(|place| &place.room.node), until);
        reservation.since = match why {
            _ if !self.cache().has_queues() => None,
            ReservationReason::Waited => Some(Time(self.reserved_since())),
            _ => self.passed_since().map(Time),
        };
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

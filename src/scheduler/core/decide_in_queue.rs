//! One gang's scheduling cycle in a cluster with Queues: take free room, else backfill, else evict, else reserve.

use std::cell::Cell;

use k8s_openapi::jiff::Timestamp;

use super::decide::SchedulingCycle;
use super::decision::{Action, Decision, waiting};
use super::record::UnschedulableReason;
use crate::api::condition::{Cause, Reason};
use crate::api::pod_group::ReservationReason;
use crate::model::charge;
use crate::scheduler::cache::When;
use crate::scheduler::cache::pod::PodId;
use crate::scheduler::gang::{Admission, QuotaView};
use crate::scheduler::place::{Diagnosis, PlacementRequest, Txn, request_for, search};
use crate::scheduler::preempt::place_without;
use crate::scheduler::quota::{Claim, Claimant, Demand, Obstacle, Shares, Views, WaitingGangs};
use crate::scheduler::reserve;

const MOST_EVICTIONS_IN_VAIN: usize = 8;

pub struct QueueCycle<'a> {
    pub(super) cycle: &'a SchedulingCycle<'a>,
    pub(super) shares: Shares<'a>,
    pub(super) waiting: &'a WaitingGangs,
    pub(super) demand: Demand,
    pub(super) views: Views,
    steps: Cell<usize>,
}

/// What a search for victims that found too few has learnt.
#[derive(Default)]
struct Prospects {
    /// The pods that the gang need not wait for.
    evictable: Vec<PodId>,
    /// When there may be more.
    retry_at: Option<Timestamp>,
}

pub(super) fn earlier(one: Option<Timestamp>, other: Option<Timestamp>) -> Option<Timestamp> {
    one.into_iter().chain(other).min()
}

impl<'a> QueueCycle<'a> {
    pub fn new(
        cycle: &'a SchedulingCycle<'a>,
        shares: Shares<'a>,
        waiting: &'a WaitingGangs,
    ) -> Self {
        let (demand, admission) = (Demand::of(cycle.gang, cycle.admission), cycle.admission);
        let has_own_claims = cycle.record.reservation.is_some()
            || admission.order.short.0
            || cycle.has_lower_priorities();
        let is_preempting = cycle.held(ReservationReason::Preemption).is_some();
        Self {
            views: Views::of(
                shares,
                admission,
                &demand,
                cycle.reservers,
                [has_own_claims, is_preempting],
            ),
            steps: Cell::new(0),
            cycle,
            shares,
            waiting,
            demand,
        }
    }

    pub(super) fn request(&self, quota: QuotaView) -> Result<PlacementRequest<'a>, Cause> {
        let admission = Admission {
            quota,
            ..self.cycle.admission.clone()
        };
        let mut request = request_for(self.cycle.gang, &admission)?;
        request.avoid(self.cycle.avoided);
        Ok(request)
    }

    pub(super) fn spend(&self, request: &PlacementRequest) {
        self.spend_steps(request.earlier_steps + request.budget.spent());
    }

    pub(super) fn spend_steps(&self, steps: usize) {
        self.steps.set(self.steps.get() + steps);
    }

    /// A borrower that keeps losing the room that it clears to others' guarantees waits for free room from then on.
    pub(super) fn may_evict(&self) -> bool {
        let (cycle, is_borrower) = (self.cycle, self.views.covered.is_empty());
        let has_given_up = is_borrower
            && cycle.record.evictions_in_vain >= MOST_EVICTIONS_IN_VAIN
            && cycle.held(ReservationReason::Preemption).is_none()
            && !cycle.has_lower_priorities();
        cycle.may_evict() && !has_given_up
    }

    fn try_to_place(&self, view: QuotaView) -> Result<Option<Decision>, Cause> {
        let request = self.request(view)?;
        let mut txn = Txn::new(&request, When::Now);
        let is_enough = search(&mut txn).is_enough;
        self.spend(&request);
        Ok(is_enough.then(|| self.cycle.place(&txn)))
    }

    pub fn decide(self, may_clear: bool) -> Result<Decision, Cause> {
        let (mut decision, mut obstacle) = self.choose(may_clear)?;
        if may_clear && !matches!(decision.action, Some(Action::Bind { .. })) {
            let request = self.request(self.views.widest())?;
            let fits =
                decision.action.is_some() || self.cycle.held(ReservationReason::Volumes).is_some();
            self.cycle
                .add_hint(&mut decision, &request, fits, Some(&self.views.kept_off));
            decision.wake_at = earlier(decision.wake_at, self.views.opens_at);
            self.spend(&request);
        }
        obstacle.reservation = !self.views.kept_off.is_empty();
        Ok(Decision {
            steps: self.steps.get(),
            demand: Some((self.demand, obstacle)),
            ..decision
        })
    }

    fn choose(&self, may_clear: bool) -> Result<(Decision, Obstacle), Cause> {
        let (cycle, tree) = (self.cycle, self.shares.cache.queue_tree());
        // A gang that could run on several types of GPU takes those that its queue is guaranteed.
        for within in self.views.covered.iter().filter_map(|view| view.within) {
            if tree.guarantees(within).any(|(pool, _)| !tree.is_lead(pool))
                && let Some(decision) = self.try_to_place(QuotaView::within(within))?
            {
                return Ok((decision, Obstacle::default()));
            }
        }
        let request = self.request(cycle.admission.quota.clone())?;
        let mut txn = Txn::new(&request, When::Now);
        let placement = search(&mut txn);
        if placement.is_enough {
            return Ok((cycle.place(&txn), Obstacle::default()));
        }
        for view in self.views.all().filter(|view| !view.ignored.is_empty()) {
            if let Some(decision) = self.try_to_place(view.clone())? {
                return Ok((decision, Obstacle::default()));
            }
        }

        let diagnosis = Diagnosis::of(&txn, &placement).unwrap_or(Diagnosis::TooComplex);
        self.spend(&request);
        let obstacle = Obstacle {
            cap: diagnosis
                .cap()
                .or(request.caps.first().map(|cap| cap.branch)),
            reservation: false,
            never_fits: self.never_fits(&request),
        };
        let reason = self.reason(&request, &diagnosis);
        // Members beyond the minimum evict only within the guarantee.
        let may_claim = cycle.admission.need > 0 || !self.views.covered.is_empty();
        let decision = if may_clear && may_claim && !request.budget.is_exhausted() {
            cycle.until_a_pod_is_stuck(self.blocked(reason)?)
        } else {
            waiting(reason, None)
        };
        Ok((decision, obstacle))
    }

    fn never_fits(&self, request: &PlacementRequest) -> bool {
        let capacity = |lead| self.shares.cache.ledger().capacity(lead);
        let is_too_large = |lead| self.demand.size > capacity(lead);
        self.demand.lead.is_some_and(is_too_large) || reserve::pool(request).is_empty()
    }

    /// An autoscaler buys nodes for every pod that is `Unschedulable`, so only those that a limit would let start are.
    fn reason(&self, request: &PlacementRequest, diagnosis: &Diagnosis) -> UnschedulableReason {
        let (cache, order) = (self.shares.cache, &self.cycle.admission.order);
        let behind = diagnosis
            .cap()
            .is_none()
            .then(|| self.waiting.limit_behind(cache, order, &self.demand));
        let Some((branch, pool, limit)) = behind.flatten() else {
            return UnschedulableReason::of(request, diagnosis);
        };
        let (name, pool) = (cache.queue_tree().name(branch), &cache.queue_tree()[pool]);
        let limit = charge::show(&pool.resource, limit);
        let why = format!(
            "it lacks room, and the gangs ahead of it would fill the Queue {name} to its limit of {limit} {pool}"
        );
        Reason::QueueLimitReached.because(why).into()
    }

    fn blocked(&self, reason: UnschedulableReason) -> Result<Decision, Cause> {
        let cycle = self.cycle;
        if let Some(decision) = cycle.backing_off(&reason) {
            return Ok(decision);
        }
        let mut prospects = Prospects::default();
        if self.may_evict()
            && let Some(decision) = self.make_room(&reason, &mut prospects)?
        {
            return Ok(decision);
        }
        let decision = self.reserve(reason, prospects.evictable)?;
        Ok(Decision {
            wake_at: earlier(decision.wake_at, prospects.retry_at),
            ..decision
        })
    }

    fn make_room(
        &self,
        reason: &UnschedulableReason,
        prospects: &mut Prospects,
    ) -> Result<Option<Decision>, Cause> {
        let (cycle, cache) = (self.cycle, self.shares.cache);
        let (since, reserved) = (cycle.passed_since(), cache.held_nodes(cycle.gang.id));
        let is_preempting = cycle.held(ReservationReason::Preemption).is_some();
        let may_borrow = cycle.admission.need > 0
            && (since.is_some()
                || is_preempting
                || cycle.has_lower_priorities()
                || (self.demand.fits_own_limits(cache) && self.shares.is_outdone(&self.demand)));
        if self.views.covered.is_empty() && !may_borrow && !cycle.settings.consolidation {
            return Ok(None);
        }
        let is_urgent =
            is_preempting || cycle.admission.order.short.0 || cycle.has_lower_priorities();
        let hopes_until = |lead| {
            self.shares
                .history
                .turnover
                .hopes_until(lead, cycle.waits_since())
        };
        if let Some(time) = self
            .demand
            .lead
            .and_then(hopes_until)
            .filter(|time| cycle.now < *time && !is_urgent)
        {
            prospects.retry_at = Some(time);
            return Ok(None);
        }
        let terminating = cycle.terminating();
        let (widest, leaving) = (self.request(self.views.widest())?, &terminating.leaving);
        if let Some(decision) = cycle.await_victims(&widest, &terminating, reason) {
            return Ok(Some(decision));
        }

        // Its queue's lower priorities go to bring it within a guarantee only when there is no other way.
        let is_covered = |view: &&QuotaView| {
            view.within
                .is_some_and(|own| self.demand.is_covered_by(cache, own))
        };
        let (covered, coverable): (Vec<_>, Vec<_>) =
            self.views.covered.iter().partition(is_covered);
        let borrowing = may_borrow.then_some(&self.views.borrowing);
        for view in covered.into_iter().chain(borrowing).chain(coverable) {
            let claim = Claim::new(Claimant {
                shares: self.shares,
                gang: cycle.gang.id,
                demand: &self.demand,
                within: view.within,
                since,
                is_short: cycle.admission.order.short.0,
                reserved: &reserved,
                reserved_at: cycle
                    .reservers
                    .holder(cycle.gang.id)
                    .map(|own| own.moved_at)
                    .or(since),
                waits_since: cycle.waits_since(),
            });
            self.spend_steps(cache.pod_count());
            prospects.retry_at = earlier(prospects.retry_at, claim.ripens_at);
            let (request, pods) = (self.request(view.clone())?, claim.pods());
            let has_hope = (is_preempting || !pods.is_empty())
                && place_without(&request, pods.iter().chain(leaving).copied()).is_some();
            let decision = has_hope.then(|| cycle.evict(&request, &claim, leaving));
            self.spend(&request);
            if let Some(decision) = decision.flatten() {
                return Ok(Some(decision));
            }
            if prospects.evictable.is_empty() && cycle.admission.need > 0 {
                prospects.evictable = claim.evictable();
            }
        }
        prospects.retry_at = earlier(prospects.retry_at, cycle.evictable_again());
        let request = self.request(self.views.borrowing.clone())?;
        let moved = cycle.consolidate(&request, leaving);
        self.spend(&request);
        Ok(moved
            .map_err(|time| prospects.retry_at = earlier(prospects.retry_at, time))
            .ok())
    }
}

//! Which room a blocked gang reserves in a cluster with Queues. Where others can use it meanwhile, it has no time limit.

use std::time::Duration;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use super::decide_in_queue::QueueCycle;
use super::decision::{Decision, kept, places, waiting};
use super::record::UnschedulableReason;
use crate::api::condition::Cause;
use crate::api::pod_group::ReservationReason;
use crate::scheduler::cache::index::{NodeId, NodeSet};
use crate::scheduler::cache::pod::PodId;
use crate::scheduler::cache::queues::QueueId;
use crate::scheduler::forecast::Ends;
use crate::scheduler::gang::QuotaView;
use crate::scheduler::place::{Assignment, PlacementRequest};
use crate::scheduler::quota::{Holder, Obstacle, Waiter};
use crate::scheduler::reserve;
use crate::scheduler::settings::after;
use crate::timers;

/// A borrower that is behind in the order waits so many times as long as others before it reserves.
const WAIT_OF_ONE_BEHIND: u32 = 36;

/// Places that a gang could reserve.
struct Room {
    /// `None` for those that it has.
    assignments: Option<Vec<Assignment>>,
    ready_at: Option<Timestamp>,
    pods_in_the_way: usize,
    /// Some of those started before the gang reserved.
    awaits_elders: bool,
}

impl QueueCycle<'_> {
    /// False for a gang that no smaller one could pass.
    fn needs_a_reservation(&self, pool: &NodeSet) -> bool {
        let admission = self.cycle.admission;
        let is_one_device = admission.need == 1
            && admission
                .members
                .iter()
                .all(|own| own.requests.accelerators() == 1)
            && !pool.intersects(self.shares.cache.on_demand_nodes());
        admission.need > 0 && !is_one_device
    }

    /// A reservation would let a borrower hold up the queues that are ahead of its own in the order.
    fn is_behind_waiting_gangs(&self) -> bool {
        let demand = &self.demand;
        let would_pass = |own: &Waiter| {
            let Obstacle {
                cap, never_fits, ..
            } = own.obstacle.unwrap_or_default();
            own.demand.lead == demand.lead && cap.is_none() && !never_fits
        };
        let is_ahead = |queue: &QueueId| !self.shares.is_not_behind(demand, *queue);
        let ahead = self.waiting.queues().filter(is_ahead);
        let mut waiters = ahead.flat_map(|queue| self.waiting.in_queue(queue));
        self.views.covered.is_empty()
            && !self.cycle.admission.order.short.0
            && waiters.any(|(_, waiter)| would_pass(waiter))
    }

    /// When to look again, for a gang that may not reserve yet.
    fn too_early_to_reserve(&self) -> Option<Timestamp> {
        let (cycle, wait) = (self.cycle, self.cycle.settings.reserve_after());
        let due = after(cycle.waits_since(), wait);
        let overdue = after(cycle.waits_since(), wait * WAIT_OF_ONE_BEHIND);
        if cycle.record.reservation.is_some() {
            // One that has lost the room that it cleared goes on where it was.
            None
        } else if cycle.now < due {
            Some(due)
        } else if cycle.now < overdue && self.is_behind_waiting_gangs() {
            Some(overdue.min(after(cycle.now, wait)))
        } else {
            None
        }
    }

    /// Whether it could evict other queues' gangs from its room. If not, the room stands idle, and has a time limit.
    fn can_lend_its_room(&self) -> bool {
        let tree = self.shares.cache.queue_tree();
        self.may_evict()
            && self.demand.lead.is_some_and(|lead| tree.is_contested(lead))
            && tree[self.demand.queue]
                .path
                .iter()
                .all(|own| tree.weight(*own) > 0)
    }

    /// The gang need not wait for the `evictable` pods.
    pub(super) fn reserve(
        &self,
        reason: UnschedulableReason,
        evictable: Vec<PodId>,
    ) -> Result<Decision, Cause> {
        let (cycle, order) = (self.cycle, &self.cycle.admission.order);
        let view = |ignored: Vec<PodId>| QuotaView {
            ignored,
            ..cycle.admission.quota.clone()
        };
        let mut request = self.request(view(evictable))?;
        let (pool, held) = (
            reserve::pool(&request),
            cycle.held(ReservationReason::Waited),
        );
        if !self.needs_a_reservation(&pool) {
            return Ok(waiting(reason, None));
        }
        if let Some(time) = self.too_early_to_reserve() {
            return Ok(waiting(reason, Some(time)));
        }
        let closed = cycle.reservers.closed_to(order, &pool);
        request.avoid(&closed);
        let mut room = (!pool.is_subset(&closed))
            .then(|| self.best_room(&request, &closed))
            .flatten();
        if room.is_none() && !pool.is_subset(&closed) && !self.views.widest().ignored.is_empty() {
            // Other queues have reserved all the room, and the first gang to be ready gets it.
            self.spend(&request);
            request = self.request(self.views.widest())?;
            request.avoid(&closed);
            room = self.best_room(&request, &closed);
        }
        self.spend(&request);
        let Some(room) = room else {
            return Ok(cycle.cannot_reserve(reason, pool, &closed));
        };

        let known = cycle
            .reservers
            .holder(&order.gang)
            .filter(|_| room.assignments.is_none());
        // A new leader, or a new tree, knows only since when it has had some room.
        let is_forgotten = held.is_some() && cycle.reservers.holder(&order.gang).is_none();
        let forgotten = cycle.passed_since().filter(|_| is_forgotten);
        let holder = Holder {
            moved_at: known
                .map(|own| own.moved_at)
                .or(forgotten)
                .unwrap_or(cycle.now),
            demand: self.demand.clone(),
            since: cycle.reserved_since(),
            may_evict: self.may_evict(),
            ready_at: room.ready_at,
            awaits_elders: room.awaits_elders,
        };
        let decision = match room.assignments {
            Some(assignments) => {
                let span = if self.can_lend_its_room() {
                    Duration::MAX
                } else {
                    cycle.settings.reserve_for()
                };
                cycle.reserve_for_waiting(span, places(&request, &assignments), &reason, pool)
            }
            None => held.map_or_else(|| waiting(reason.clone(), None), |held| kept(held, &reason)),
        };
        Ok(Decision {
            holder: Some(holder),
            ..decision
        })
    }

    /// The room that is known to be free soonest, or else has the fewest pods in the way. It moves only to better room.
    fn best_room(&self, request: &PlacementRequest, closed: &NodeSet) -> Option<Room> {
        let (cycle, cache) = (self.cycle, self.shares.cache);
        let ignored: rustc_hash::FxHashSet<&PodId> = request.ignored.iter().collect();
        let mut passing = reserve::passing_pods(request, cycle.gang.id, cycle.now);
        passing.retain(|pod| !ignored.contains(pod));
        // Room that is held for another gang will be its pods', which end too.
        let is_anothers = |pod: &PodId| cache[*pod].reserved.is_some() && !ignored.contains(pod);
        let (reserved, held): (Vec<_>, Vec<_>) =
            cache.nominated().filter(is_anothers).partition(|pod| {
                cache[*pod]
                    .reserved
                    .as_ref()
                    .is_some_and(|room| room.order.is_some())
            });
        passing.extend(held);
        let (ends, since) = (Ends::declared(cache, cycle.now), cycle.reserved_since());
        self.spend_steps(2 * cache.pod_count());
        let judge = |places: Vec<(usize, NodeId)>, assignments| {
            let in_the_way = ends.in_the_way(request, &places, &passing);
            Room {
                assignments,
                ready_at: ends.of_all(&in_the_way),
                pods_in_the_way: in_the_way.len(),
                awaits_elders: in_the_way
                    .iter()
                    .any(|pod| cache[*pod].bound_at.is_some_and(|time| time < since)),
            }
        };
        let new = |assignments: Vec<Assignment>| {
            judge(
                assignments
                    .iter()
                    .map(|own| (own.member, own.node))
                    .collect(),
                Some(assignments),
            )
        };

        let held = cycle.held(ReservationReason::Waited);
        let own = reserve::reserved_places(request);
        let is_sound = held.is_some_and(|held| held.since.is_some() && held.until.is_none() == self.can_lend_its_room())
            && own.iter().all(|(_, node)| !closed.contains(*node) && !cycle.avoided.contains(*node))
            && cycle.is_placed_as_before(request)
            // A holder that moved for another's reservation would make that one move in turn.
            && reserve::still_holds(request, &[&passing[..], &reserved].concat());
        // Whom it may evict depends on where its room is, so each of two rooms can look better from the other.
        let known = cycle.reservers.holder(cycle.gang.id);
        if is_sound
            && known
                .is_some_and(|own| cycle.now < after(own.moved_at, timers::RESERVATION_MOVE.get()))
        {
            return Some(judge(own, None));
        }
        let listed = reserve::listed_nodes(cache, held.filter(|_| own.is_empty()));
        let soonest = (!ends.is_empty())
            .then(|| ends.first_room(request))
            .flatten();
        let other = match soonest {
            Some((assignments, _)) => Some(assignments),
            None => reserve::nearest_to_free(request, &passing, &listed),
        };
        let rooms = is_sound
            .then(|| judge(own, None))
            .into_iter()
            .chain(other.map(new))
            .collect_vec();
        rooms.into_iter().min_by_key(|room| match room.ready_at {
            _ if room.pods_in_the_way == 0 => (Timestamp::MIN, 0),
            Some(time) => (time, 0),
            None => (Timestamp::MAX, room.pods_in_the_way),
        })
    }
}

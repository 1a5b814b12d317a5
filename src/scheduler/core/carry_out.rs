//! Turns a decision into reservations, assumed pods and writes.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use super::Core;
use super::binder::PlannedBinding;
use super::cycle::CycleResult;
use super::deadlines::Alarm;
use super::decision::{Action, Decision, Hold, Place};
use crate::api::pod_group::{Reservation, ReservationReason};
use crate::api::workload::{Admitted, Attempt};
use crate::model::volumes::VolumeBinding;
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::cache::pod::{Placed, PodId, Reserved};
use crate::scheduler::effect::{
    Binding, ClaimBinding, ClaimTarget, Effect, Eviction, EvictionCause, Ground, Milestone, Write,
};
use crate::scheduler::gang::GangView;
use crate::scheduler::order::{GangId, QueueOrder};
use crate::scheduler::queue::QueueingHint;
use crate::scheduler::settings::after;
use crate::timers;

/// After a plan of so many steps that leaves it waiting, even freed room gets the gang no turn until it has rested.
const COSTLY_PLAN: usize = 300_000;

impl Core {
    pub(super) fn carry_out(&mut self, id: &GangId, result: CycleResult, now: Timestamp) {
        let CycleResult {
            decision:
                Decision {
                    action,
                    hold,
                    unschedulable_reason,
                    wake_at,
                    hint,
                    steps,
                    later_nodes,
                    demand,
                    holder,
                    ..
                },
            order,
            attempt,
        } = result;
        self.unschedulable.remove(id);
        self.deadlines.cancel(&Alarm::Replan(id.clone()));
        if let Some(time) = wake_at {
            self.deadlines.set(Alarm::Replan(id.clone()), time);
        }
        let releases = matches!(hold, Hold::Release);
        self.hold(id, &order, hold);
        if holder.is_some_and(|holder| self.reservers.describe(id, holder)) {
            self.review_claims_soon(now);
        }
        match demand {
            _ if matches!(action, Some(Action::Bind { .. })) => self.stop_waiting(id, now),
            Some(demand) => self.note_blocked(&order, demand, steps, now),
            None => {}
        }
        if releases && action.is_none() {
            self.hold_only_for_later_pods(id, &NodeSet::default(), now);
        }
        let record = self.gangs.entry(id.clone()).or_default();
        // While a write is tried again, why it failed last time is the best that is known.
        let keeps_its_reason = record.failures > 0 && action.is_some();
        record.is_writing = matches!(action, Some(Action::Preempt(..) | Action::BindClaims(_)));
        match action {
            Some(Action::Bind { places, need }) => {
                self.start(&order, places, need, attempt.as_ref(), now);
                self.hold_only_for_later_pods(id, &later_nodes, now);
            }
            Some(Action::Preempt(victims, ground)) => self.evict_for(id, &victims, ground),
            Some(Action::BindClaims(claims)) => {
                let claims = claims
                    .into_iter()
                    .filter_map(|(binding, node)| self.claim_binding(binding, node))
                    .collect();
                self.effects.push(Effect::Write(Write::BindClaims {
                    gang: id.clone(),
                    claims,
                }));
            }
            None => self.leave_waiting(id, hint, steps, now),
        }
        if !keeps_its_reason {
            self.set_reason(id, unschedulable_reason, now);
        }
    }

    fn leave_waiting(
        &mut self,
        id: &GangId,
        hint: Option<QueueingHint>,
        steps: usize,
        now: Timestamp,
    ) {
        self.rest(id, steps, now);
        // Its own reservation is no news to it.
        self.take_cluster_events(now);
        self.changed.swap_remove(id);
        let Some((record, mut hint)) = self.gangs.get_mut(id).zip(hint) else {
            return;
        };
        if steps > COSTLY_PLAN {
            record.backoff_until = record.rests_until;
        }
        if record.reservation.is_some() {
            hint.reserved = self.cache.held_nodes(id);
        }
        self.unschedulable.insert(id, hint);
    }

    pub(super) fn held_rooms(&self, id: &GangId) -> impl Iterator<Item = (PodId, Reserved)> {
        self.cache
            .holders(id)
            .filter_map(|pod| Some((pod, (**self.cache[pod].reserved.as_ref()?).clone())))
    }

    fn hold(&mut self, id: &GangId, order: &QueueOrder, hold: Hold) {
        match hold {
            // What is released depends on the action, since its later stages keep their room.
            Hold::Keep | Hold::Release => {}
            Hold::BackOff(until) => {
                self.release(id);
                self.gangs
                    .entry(id.clone())
                    .or_default()
                    .preemption_backoff_until = until;
            }
            Hold::Take {
                reservation,
                places,
                pool,
            } => {
                let nodes = places
                    .iter()
                    .filter_map(|place| self.cache.node_id(&place.room.node))
                    .collect();
                // A gang with phases clears room for one at a time, and keeps what it has for the others.
                let has_phases = self.cache.expected(id).any(|pod| {
                    self.cache[pod]
                        .expected
                        .as_ref()
                        .is_some_and(|own| own.phases.start > 0)
                });
                let kept = self.held_rooms(id).filter(|_| has_phases);
                let rooms = kept.chain(places.into_iter().map(|place| (place.pod, place.room)));
                self.reserve(id, Some(reservation), rooms.collect());
                for displaced in pool
                    .map(|pool| self.reservers.insert(order.clone(), nodes, pool))
                    .unwrap_or_default()
                {
                    self.release(&displaced);
                    self.touch(displaced, true);
                }
            }
        }
    }

    pub(super) fn release(&mut self, id: &GangId) {
        if self
            .gangs
            .get(id)
            .is_some_and(|record| record.reservation.is_some())
        {
            self.reserve(id, None, Vec::new());
        }
    }

    /// Replaces the gang's reservation.
    pub(super) fn reserve(
        &mut self,
        id: &GangId,
        reservation: Option<Reservation>,
        rooms: Vec<(PodId, Reserved)>,
    ) {
        let mut changes: BTreeMap<PodId, Option<Reserved>> =
            self.cache.holders(id).map(|pod| (pod, None)).collect();
        changes.extend(rooms.into_iter().map(|(pod, room)| (pod, Some(room))));
        self.cache.reserve(changes);
        if self.reservers.remove(id) {
            self.unschedulable.offer_pools(&mut self.active);
        }
        let record = self.gangs.entry(id.clone()).or_default();
        if record.reservation != reservation {
            self.effects.push(Effect::Note(
                id.clone(),
                reservation
                    .clone()
                    .map_or(Milestone::Released, Milestone::Reserved),
            ));
            record.reservation = reservation;
            self.publisher.note(id);
        }
    }

    /// The same, for a gang that is not to be planned again because of it.
    pub(super) fn reserve_quietly(
        &mut self,
        id: &GangId,
        reservation: Option<Reservation>,
        rooms: Vec<(PodId, Reserved)>,
        now: Timestamp,
    ) {
        let was_changed = self.changed.contains_key(id);
        self.reserve(id, reservation, rooms);
        self.take_cluster_events(now);
        if !was_changed {
            self.changed.swap_remove(id);
        }
    }

    fn start(
        &mut self,
        order: &QueueOrder,
        places: Vec<Place>,
        need: usize,
        attempt: Option<&Attempt>,
        now: Timestamp,
    ) {
        let (id, pods) = (
            &order.gang,
            places.iter().map(|place| place.pod).collect_vec(),
        );
        let admitted = self.admitted(order, &pods).map(Arc::new);
        let mut bindings = Vec::with_capacity(places.len());
        for (
            index,
            Place {
                pod,
                room,
                topology,
            },
        ) in places.into_iter().enumerate()
        {
            // The needed members name each other in a ring, so any part of them that is bound names one that is not.
            let attempt = attempt.map(|attempt| Attempt {
                size: if index < need { attempt.size } else { 0 },
                ..attempt.clone()
            });
            let next_member = attempt
                .as_ref()
                .filter(|attempt| attempt.size > 0)
                .map(|_| self.cache[pods[(index + 1) % need]].uid.clone());
            let placed = Placed {
                node: room.node,
                gpus: room.gpus,
                claims: room.claims,
                attempt,
                next_member,
                admitted: admitted.clone(),
                assumed: true,
            };
            bindings.push(PlannedBinding {
                pod: self.cache[pod].reference(),
                placed,
                topology,
            });
        }
        let oldest = pods
            .iter()
            .map(|pod| self.cache[*pod].created)
            .min()
            .unwrap_or(now);
        let waited = now.duration_since(oldest).try_into().unwrap_or_default();
        self.effects
            .push(Effect::Note(id.clone(), Milestone::Planned { waited }));
        self.cache.assume(
            pods.into_iter()
                .zip(bindings.iter().map(|binding| Some(binding.placed.clone()))),
        );

        let record = self.gangs.entry(id.clone()).or_default();
        record.evictions_in_vain = 0;
        record
            .lifecycle
            .advance(&GangView::of(&self.cache, id), &self.settings, now);
        self.binder
            .add(order, bindings, need, record.failures > 0, now);
        self.deadlines.set(
            Alarm::Advance(id.clone()),
            after(now, timers::START_PROGRESS.get()),
        );
    }

    fn admitted(&self, order: &QueueOrder, pods: &[PodId]) -> Option<Admitted> {
        let first = &self.cache[*pods.first().filter(|_| self.cache.has_queues())?];
        let held = self
            .gangs
            .get(&order.gang)
            .and_then(|own| own.reservation.as_ref());
        Some(Admitted {
            queue: self.cache.queue_tree()[order.queue].name.clone(),
            preemptible: self.cache.queue_terms(first).preemptible,
            waited: held.is_some_and(|held| {
                held.reason == ReservationReason::Preemption && held.since.is_some()
            }),
        })
    }

    fn evict_for(&mut self, id: &GangId, victims: &[PodId], ground: Ground) {
        self.cache.doom(id, victims);
        let members = self.cache.members(id).map(|pod| &self.cache[pod]);
        let dry_runs = members
            .filter_map(|pod| Some((pod, pod.reserved.as_ref()?)))
            .enumerate()
            .map(|(index, (pod, room))| Binding {
                gang: id.clone(),
                index,
                pod: pod.reference(),
                placed: Placed {
                    node: room.node.clone(),
                    gpus: room.gpus.clone(),
                    ..Placed::default()
                },
                domain: None,
                dry_run: true,
            });
        let why = EvictionCause::Preemption(dry_runs.collect(), ground);
        let eviction = Eviction::of(&self.cache, id, why, victims);
        self.effects.push(Effect::Write(Write::Evict(eviction)));
    }

    fn claim_binding(
        &self,
        VolumeBinding { claim, volume }: VolumeBinding,
        node: String,
    ) -> Option<ClaimBinding> {
        let storage = self.cache.storage();
        let entry = storage.claim(&claim)?;
        let target = match volume {
            Some(name) => ClaimTarget::Volume {
                version: storage.volume(&name)?.version.0.clone(),
                name,
            },
            None => ClaimTarget::Node {
                name: node,
                version: entry.version.0.clone(),
            },
        };
        Some(ClaimBinding {
            uid: entry.uid.clone(),
            claim,
            target,
        })
    }
}

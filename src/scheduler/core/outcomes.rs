//! Sends the Bindings that are due, and takes in what came of the core's writes.

use std::time::Duration;

use backon::BackoffBuilder;
use k8s_openapi::jiff::Timestamp;

use super::Core;
use super::binder::{Ending, Start};
use super::deadlines::Alarm;
use crate::api::condition::Cause;
use crate::api::pod_group::{Reservation, ReservationReason};
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::cache::pod::{PodId, PodRef, Reserved};
use crate::scheduler::effect::{BindError, Effect, EvictError, Milestone, Outcome};
use crate::scheduler::gang::GangView;
use crate::scheduler::order::GangId;
use crate::scheduler::settings::after;
use crate::timers;

impl Core {
    pub(super) fn dispatch(&mut self, now: Timestamp) {
        let (writes, given_up) = self.binder.dispatch(&mut self.cache);
        self.effects.extend(writes.into_iter().map(Effect::Write));
        for gang in given_up {
            self.finish_start(&gang, now);
        }
    }

    pub(super) fn take_outcome(&mut self, outcome: Outcome, now: Timestamp) {
        match outcome {
            Outcome::Bound {
                gang,
                index,
                result,
            } => {
                let answer = self.binder.answer(&gang, index, result);
                if let Some((pod, placed)) = answer.bound
                    && let Some(pod) = self.cache.find(&pod)
                {
                    self.cache.assume([(pod, Some(placed))]);
                }
                if let Some((record, attempt)) = self.gangs.get_mut(&gang).zip(answer.whole) {
                    record.lifecycle.note_started(&attempt);
                }
                self.finish_start(&gang, now);
            }
            Outcome::ClaimWritten {
                gang,
                claim,
                result,
            } => {
                if let Some((key, claim)) = claim {
                    self.note_written_claim(&key, claim);
                }
                self.binder.answer_claim(&gang, result);
                self.finish_start(&gang, now);
            }
            Outcome::ClaimsReleased {
                gang,
                claims,
                result,
            } => {
                for (key, claim) in claims {
                    self.note_written_claim(&key, claim);
                }
                self.finish_release(&gang, result, now);
            }
            Outcome::Evaluated(evaluation, verdicts) => {
                self.cache.finish_evaluation(&evaluation, verdicts);
            }
            Outcome::Evicted {
                gang,
                evicted,
                result,
            } => self.finish_eviction(&gang, &evicted, result, now),
            Outcome::ClaimsBound { gang, result } => {
                if let Err(cause) = result {
                    self.release(&gang);
                    self.fail(&gang, cause, now);
                }
                // The watches must show the claims before the gang is planned again.
                self.back_off(&gang, now);
            }
            Outcome::GroupWritten { gang, crd_is_old } => {
                self.deadlines.set(
                    Alarm::Rewrite(gang.clone()),
                    after(now, timers::RECONCILE_RETRY.get()),
                );
                self.publisher.finish_write(gang, crd_is_old);
            }
            Outcome::QueueWritten { name, failed } => self.finish_queue_write(&name, failed, now),
            Outcome::Reported { gang, failed } => {
                self.publisher.finish_report(&gang);
                let wait = if failed {
                    timers::RECONCILE_RETRY
                } else {
                    timers::REPORT_SETTLE
                };
                self.deadlines
                    .set(Alarm::Report(gang), after(now, wait.get()));
            }
        }
    }

    fn finish_start(&mut self, id: &GangId, now: Timestamp) {
        let Some(Start {
            bindings,
            ending,
            planned_at,
            ..
        }) = self.binder.take_finished(id)
        else {
            return;
        };
        let record = self.gangs.entry(id.clone()).or_default();
        record.counted_until = Timestamp::MIN;
        record.last_binding_failed = matches!(ending, Some(Ending::Failed(_)));
        self.touch(id.clone(), true);
        let Some(ending) = ending else {
            let record = self.gangs.entry(id.clone()).or_default();
            (record.failures, record.has_preempted, record.was_preempted) = (0, false, false);
            let took = now
                .duration_since(planned_at)
                .try_into()
                .unwrap_or_default();
            return self
                .effects
                .push(Effect::Note(id.clone(), Milestone::Bound { took }));
        };

        let unbound: Vec<PodId> = bindings
            .iter()
            .filter_map(|binding| self.cache.find(&binding.pod))
            .filter(|pod| self.cache[*pod].bound().is_none())
            .collect();
        let has_begun = GangView::of(&self.cache, id)
            .live
            .iter()
            .any(|member| member.bound().is_some());
        let is_half_started = self
            .gangs
            .get(id)
            .is_some_and(|record| !record.lifecycle.is_started());
        // While other members are bound and wait for these, their room is kept for the next try, and that of later stages.
        let keeps_its_room =
            (has_begun && is_half_started) || matches!(ending, Ending::AwaitsDevices);
        let mut rooms: Vec<(PodId, Reserved)> = Vec::new();
        for &pod in unbound
            .iter()
            .filter(|pod| keeps_its_room && self.cache[**pod].is_active())
        {
            rooms.extend(self.cache[pod].placed.clone().map(|placed| {
                (
                    pod,
                    Reserved {
                        node: placed.node,
                        gpus: placed.gpus,
                        claims: placed.claims,
                        order: None,
                        is_for_recovery: false,
                    },
                )
            }));
        }
        self.cache
            .assume(unbound.into_iter().map(|pod| (pod, None)));
        if rooms.is_empty() {
            self.hold_only_for_later_pods(id, &NodeSet::default(), now);
        } else {
            rooms.extend(
                self.held_rooms(id)
                    .filter(|(pod, _)| self.cache[*pod].expected.is_some()),
            );
            let until = after(now, timers::STARTING_RESERVATION.get());
            self.reserve(
                id,
                Some(Reservation::new(
                    ReservationReason::Starting,
                    rooms.iter().map(|(_, room)| &room.node),
                    until,
                )),
                rooms,
            );
        }
        if let Ending::Failed(error) = ending {
            self.fail_to_bind(id, error, now);
            self.back_off(id, now);
            if !keeps_its_room {
                self.give_back_claims(id);
            }
        }
    }

    fn finish_eviction(
        &mut self,
        id: &GangId,
        evicted: &[PodRef],
        result: Result<(), EvictError>,
        now: Timestamp,
    ) {
        self.cache.doom(id, &[]);
        for pod in evicted {
            let Some(pod) = self.cache.find(pod) else {
                continue;
            };
            self.cache.assume_evicted(pod, now);
            let victim = self.cache[pod].gang().filter(|gang| gang != id);
            if let Some(record) = victim.and_then(|gang| self.gangs.get_mut(&gang)) {
                record.was_preempted = true;
            }
        }
        let record = self.gangs.entry(id.clone()).or_default();
        if std::mem::take(&mut record.evicts_to_recover) {
            let refusal = result.err().map(|error| match error {
                EvictError::Refused { cause, .. }
                | EvictError::Binding(BindError { cause, .. }) => cause,
            });
            return self.finish_recovery_eviction(id, evicted, refusal, now);
        }
        let is_preemption = record
            .reservation
            .as_ref()
            .is_some_and(|held| held.reason == ReservationReason::Preemption);
        record.evictions_in_vain += usize::from(is_preemption && !evicted.is_empty());
        record.has_preempted |= is_preemption && !evicted.is_empty();
        match result {
            Ok(()) if is_preemption => {
                record.is_writing = false;
                return self.touch(id.clone(), true);
            }
            Ok(()) => record.failures += 1,
            Err(EvictError::Binding(error)) => {
                self.release(id);
                self.fail_to_bind(id, error, now);
            }
            Err(EvictError::Refused { pods, cause }) => {
                self.eviction_backoff.retain(|_, until| *until > now);
                self.eviction_backoff.extend(
                    pods.into_iter()
                        .map(|pod| (pod.uid, after(now, timers::EVICTION_BACKOFF.get()))),
                );
                self.release(id);
                self.fail(id, cause, now);
            }
        }
        self.back_off(id, now);
    }

    fn fail_to_bind(
        &mut self,
        id: &GangId,
        BindError {
            cause,
            refused_node,
        }: BindError,
        now: Timestamp,
    ) {
        let record = self.gangs.entry(id.clone()).or_default();
        if let Some(node) = refused_node.and_then(|node| self.cache.node_id(&node)) {
            record.refused_nodes.insert(node);
            // The dry runs passed and the Bindings did not, so more victims would be evicted in vain too.
            if std::mem::take(&mut record.has_preempted) {
                record.preemption_backoff_until =
                    after(now, timers::FUTILE_PREEMPTION_BACKOFF.get());
            }
        }
        self.fail(id, cause, now);
    }

    pub(super) fn fail(&mut self, id: &GangId, cause: Cause, now: Timestamp) {
        self.gangs.entry(id.clone()).or_default().failures += 1;
        self.effects
            .push(Effect::Note(id.clone(), Milestone::Failed(cause.clone())));
        self.set_reason(id, Some(cause.into()), now);
    }

    /// Ends the gang's write, and gives it its next turn after a time that grows with its failures.
    pub(super) fn back_off(&mut self, id: &GangId, now: Timestamp) {
        let seed = self.next_random();
        let record = self.gangs.entry(id.clone()).or_default();
        // A try at a node that has not refused it yet is no repetition.
        let tries = record.failures - record.failures.min(record.refused_nodes.len() * 3 / 4);
        record.backoff_until = after(now, backoff(tries, seed));
        record.is_writing = false;
        self.touch(id.clone(), true);
    }
}

/// The jitter adds up to as much again.
fn backoff(failures: usize, seed: u64) -> Duration {
    let delays = timers::doubling(timers::FIRST_BACKOFF, timers::LONGEST_BACKOFF)
        .with_jitter()
        .with_jitter_seed(seed);
    delays.build().nth(failures.min(16)).unwrap_or_default()
}

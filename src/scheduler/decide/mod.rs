//! What to do next about one gang.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use super::clearing;
use super::problem::{Problem, Tolls};
use super::waiting::Hope;
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::pod_group::{OnMemberLoss, PodGroupSpec, Reservation, ReservationReason};
use crate::api::workload::Attempt;
use crate::cluster::gang::{Census, GangEntry, GangId, Pod};
use crate::cluster::index::Cache;
use crate::cluster::pod::{Placed, PodEntry};
use crate::model::planner::Seat;
use crate::model::volumes::Choice;

pub const GANG_LIMIT: usize = 20_000;
const DEFAULT_TIMEOUT: Duration = Duration::from_mins(2);
/// How long a gang leaves others alone after it could not use the room that it made or waited for.
const CALM: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, clap::Args)]
#[group(skip)]
pub struct Settings {
    /// The cap on a gang's scheduleTimeoutSeconds.
    #[arg(long, env = "OARLOCK_MAX_SCHEDULE_TIMEOUT_SECONDS", default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    pub max_schedule_timeout_seconds: u32,
    /// How long smaller gangs may pass a blocked one before it reserves nodes.
    #[arg(long, env = "OARLOCK_RESERVE_AFTER_SECONDS", default_value_t = 300)]
    pub reserve_after_seconds: u32,
    /// How long a gang may keep room that it cannot use yet.
    #[arg(long, env = "OARLOCK_RESERVE_FOR_SECONDS", default_value_t = 1800, value_parser = clap::value_parser!(u32).range(1..))]
    pub reserve_for_seconds: u32,
    /// Evict pods of lower priority to make room for a gang.
    #[arg(long, env = "OARLOCK_PREEMPTION", default_value_t = true, action = clap::ArgAction::Set)]
    pub preemption: bool,
}

/// One pod, and never a later one of the same name.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub key: Key,
    pub uid: String,
}

impl From<Pod<'_>> for Target {
    fn from((key, pod): Pod) -> Self {
        Self {
            key: key.clone(),
            uid: pod.uid.clone(),
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Write {
    Bind(Vec<(Target, Placed)>),
    /// The gang's own members.
    RollBack(Vec<Target>),
    Preempt(Vec<Target>),
    /// Each claim, with the node of its first pod.
    Volumes(Vec<(Choice, String)>),
}

#[derive(Debug, Default, PartialEq)]
pub enum Hold {
    #[default]
    Release,
    /// Release, and take no new one before then.
    BackOff(Timestamp),
    Keep,
    Take(Reservation, Vec<(Target, Placed)>),
}

#[derive(Debug, Default)]
pub struct Decision {
    pub write: Option<Write>,
    pub hold: Hold,
    /// Why members are left waiting.
    pub verdict: Option<Cause>,
    /// When to decide again even if nothing happens.
    pub wake_at: Option<Timestamp>,
    /// Another pod's arrival could help it.
    pub awaits_others: bool,
    pub hope: Hope,
}

pub struct Moment {
    pub now: Timestamp,
    pub settings: Settings,
    /// The gang's last Bindings failed.
    pub bind_failed: bool,
    /// The ID to give a new attempt.
    pub attempt_id: String,
}

fn after(time: Timestamp, span: Duration) -> Timestamp {
    time.checked_add(span).unwrap_or(Timestamp::MAX)
}

fn seconds(seconds: u32) -> Duration {
    Duration::from_secs(seconds.into())
}

impl Moment {
    fn timeout(&self, spec: Option<&PodGroupSpec>) -> Duration {
        let own = spec
            .and_then(|spec| spec.schedule_timeout_seconds)
            .filter(|seconds| *seconds > 0);
        own.map_or(DEFAULT_TIMEOUT, seconds)
            .min(seconds(self.settings.max_schedule_timeout_seconds))
    }
}

/// Lower goes first: half-finished starts, then priority, then started gangs that lost a member, then age.
pub type Rank = (bool, Reverse<Option<i32>>, bool, Option<Timestamp>);

pub fn rank(index: &Cache, id: &GangId) -> Rank {
    let census = index.census(id);
    let pending = || census.pending.iter().map(|(_, pod)| pod);
    let short = !census.live.is_empty()
        && index
            .spec(id, &census)
            .is_ok_and(|spec| census.missing(&spec) > 0);
    let queued_at = index
        .group(id)
        .and_then(|group| group.queued_at)
        .or_else(|| pending().map(|pod| pod.created).min());
    (
        census.half_started.is_none(),
        Reverse(pending().map(|pod| pod.priority).max()),
        !short,
        queued_at,
    )
}

fn goes_before(index: &Cache, one: &GangId, other: &GangId) -> bool {
    (rank(index, one), one) < (rank(index, other), other)
}

pub fn decide(index: &Cache, id: &GangId, moment: &Moment) -> Decision {
    let Some(entry) = index.gangs.get(id) else {
        return Decision::default();
    };
    let census = index.census(id);
    let spec = index.spec(id, &census);
    let deleting = index.group(id).is_some_and(|group| group.deleting);
    let seen_starting = census
        .half_started
        .is_some_and(|attempt| entry.starting_attempt.as_ref() == Some(&attempt.id));
    let deadline = match &spec {
        // With its group went the record of whether it started, unless this process saw that it had not.
        Err(cause)
            if cause.reason == Reason::PodGroupMissing
                && index.group(id).is_none()
                && !seen_starting =>
        {
            None
        }
        spec => deadline(entry, &census, spec.as_ref().ok(), moment),
    };
    let missing = spec
        .as_ref()
        .map_or(usize::MAX, |spec| census.missing(spec));
    let placed = spec.and_then(|spec| match () {
        () if deleting => Err(Reason::PodGroupMissing.because("the PodGroup is being deleted")),
        () if census.pending.is_empty() && census.half_started.is_none() => Ok(Decision::default()),
        () if (spec.min_member as usize).max(census.pending.len() + census.live.len())
            > GANG_LIMIT =>
        {
            Err(Reason::InvalidGang.because(format!("a gang may have at most {GANG_LIMIT} pods")))
        }
        () => {
            let problem = Problem::new(
                index,
                &census,
                &spec,
                index
                    .reserver
                    .as_ref()
                    .filter(|other| goes_before(index, id, other)),
            )?;
            Ok(Turn {
                id,
                entry,
                census: &census,
                spec: &spec,
                moment,
                problem,
            }
            .place())
        }
    });
    // Even past its deadline a gang gets one try at Bindings that would make it whole.
    let mends = |decision: &Decision| {
        !moment.bind_failed
            && matches!(&decision.write, Some(Write::Bind(pods)) if pods.len() >= missing)
    };
    if deadline
        .is_some_and(|deadline| moment.now >= deadline || (deleting && census.started.is_none()))
        && !placed.as_ref().is_ok_and(mends)
    {
        return roll_back(&census);
    }
    let unsettled = !census.pending.is_empty() || census.half_started.is_some();
    let decision = placed.unwrap_or_else(|cause| Decision {
        verdict: unsettled.then_some(cause),
        hope: Hope::None,
        ..Decision::default()
    });
    Decision {
        wake_at: decision.wake_at.into_iter().chain(deadline).min(),
        ..decision
    }
}

/// When the bound members must go unless the gang is whole by then.
fn deadline(
    entry: &GangEntry,
    census: &Census,
    spec: Option<&PodGroupSpec>,
    moment: &Moment,
) -> Option<Timestamp> {
    let evicts = census.started.is_some()
        && spec.is_some_and(|spec| spec.on_member_loss == OnMemberLoss::Evict);
    // A pod's owner can write any time, and must not get a start that goes first for ever.
    let began = |attempt: &Attempt| {
        if attempt.time > after(moment.now, DEFAULT_TIMEOUT) {
            Timestamp::MIN
        } else {
            attempt.time
        }
    };
    let since = census
        .half_started
        .map(began)
        .or(entry.short_since.filter(|_| evicts))?;
    spec.is_none_or(|spec| census.missing(spec) > 0)
        .then(|| after(since, moment.timeout(spec)))
}

fn roll_back(census: &Census) -> Decision {
    let ours = census
        .live
        .iter()
        .filter(|(_, pod)| pod.attempt().is_some());
    let pods: Vec<Target> = ours.copied().map(Target::from).collect();
    let verdict = match census.half_started {
        Some(attempt) => Reason::StartTimedOut.because(format!(
            "only {} of {} members were bound; evicting them",
            pods.len(),
            attempt.size
        )),
        None => Reason::MembersMissing
            .because("a lost member was not replaced in time; evicting the rest"),
    };
    Decision {
        write: Some(Write::RollBack(pods)),
        verdict: Some(verdict),
        ..Decision::default()
    }
}

struct Turn<'t, 'a> {
    id: &'t GangId,
    entry: &'a GangEntry,
    census: &'t Census<'a>,
    spec: &'t PodGroupSpec,
    moment: &'t Moment,
    problem: Problem<'a>,
}

impl Turn<'_, '_> {
    fn place(&self) -> Decision {
        let plan = self.problem.plan_now();
        let verdict = plan
            .shortfall
            .map(|why| Reason::Unschedulable.because(why))
            .or_else(|| self.problem.blocked.clone());
        let awaits_others = self
            .problem
            .members
            .iter()
            .any(|(_, constraints)| constraints.rules.awaits_others());
        let decision = match verdict {
            _ if plan.seats.iter().any(|seat| !seat.volumes.is_empty()) => {
                self.await_volumes(&plan.seats)
            }
            Some(cause)
                if plan.seats.is_empty()
                    && !self.problem.members.is_empty()
                    && self.census.missing(self.spec) > 0 =>
            {
                self.blocked(cause)
            }
            verdict => {
                let write = (!plan.seats.is_empty())
                    .then(|| Write::Bind(self.places(&plan.seats, self.attempt().as_ref())));
                Decision {
                    write,
                    verdict,
                    ..Decision::default()
                }
            }
        };
        let idle = decision.write.is_none()
            && decision.hold == Hold::Release
            && decision.verdict.is_some();
        let hope = idle
            .then(|| self.hope(plan.fitted))
            .flatten()
            .unwrap_or_default();
        Decision {
            awaits_others: awaits_others || decision.awaits_others,
            hope,
            ..decision
        }
    }

    fn hope(&self, fitted: usize) -> Option<Hope> {
        let problem = &self.problem;
        let shapes = problem.shapes().filter(|_| {
            problem.is_plain() && !problem.is_entangled() && problem.blocked.is_none()
        })?;
        // Only equal members that are free of each other are sure to have been seated as well as they can be.
        let exact = shapes.len() == 1
            && self
                .spec
                .topology
                .as_ref()
                .is_none_or(|topology| topology.segment.is_none());
        Some(Hope::Seats {
            least: shapes
                .iter()
                .max_by_key(|(pod, _, count)| {
                    (pod.requests.accelerators().saturating_mul(*count), *count)
                })
                .and_then(|&(pod, constraints, count)| problem.least(pod, constraints, count))
                .map(Box::new),
            shapes: shapes
                .into_iter()
                .map(|(pod, constraints, _)| (Arc::clone(&pod.requests), constraints.clone()))
                .collect(),
            lacking: if exact {
                problem.need.saturating_sub(fitted).max(1) as u64
            } else {
                1
            },
            priority: if self.moment.settings.preemption {
                problem.priority
            } else {
                i32::MIN
            },
        })
    }

    fn attempt(&self) -> Option<Attempt> {
        matches!(self.id, GangId::Group(_)).then(|| {
            match (self.census.started, self.census.half_started) {
                // Size 0 is whole by itself, so the gang still reads as started when its first members have gone.
                (Some(started), _) => Attempt {
                    size: 0,
                    ..started.clone()
                },
                // Members that it has lost still count as bound, so it takes that many more to be whole.
                (None, Some(half_started)) => {
                    let own = self.census.all.iter().filter(|(_, pod)| {
                        pod.attempt().is_some_and(|own| own.id == half_started.id)
                    });
                    Attempt {
                        size: own.count() + self.problem.need,
                        ..half_started.clone()
                    }
                }
                (None, None) => Attempt {
                    id: self.moment.attempt_id.clone(),
                    time: self.moment.now,
                    size: self.problem.need,
                },
            }
        })
    }

    fn places(&self, seats: &[Seat], attempt: Option<&Attempt>) -> Vec<(Target, Placed)> {
        let place = |seat: &Seat| Placed {
            node: seat.node.clone(),
            gpus: seat.gpus.clone(),
            attempt: attempt.cloned(),
            assumed: true,
        };
        seats
            .iter()
            .map(|seat| (self.problem.members[seat.member].0.into(), place(seat)))
            .collect()
    }

    fn calm_until(&self) -> Option<Timestamp> {
        self.entry
            .calm_until
            .filter(|until| *until > self.moment.now)
    }

    fn back_off(&self, span: Duration, verdict: Cause) -> Decision {
        let until = after(self.moment.now, span);
        Decision {
            hold: Hold::BackOff(until),
            wake_at: Some(until),
            verdict: Some(verdict),
            ..Decision::default()
        }
    }

    /// A reservation keeps its time limit when its seats move.
    fn reserve(
        &self,
        reason: ReservationReason,
        span: Duration,
        seats: &[Seat],
        verdict: &Cause,
    ) -> Decision {
        let running = self
            .entry
            .reservation
            .as_ref()
            .filter(|held| held.reason == reason);
        let reservation = Reservation::new(
            reason,
            seats.iter().map(|seat| &seat.node),
            running.map_or(after(self.moment.now, span), |held| held.until.0),
        );
        Decision {
            hold: Hold::Take(reservation.clone(), self.places(seats, None)),
            ..kept(&reservation, verdict)
        }
    }

    /// The claims are settled first, while the seats are kept. Their binding brings the gang here again.
    fn await_volumes(&self, seats: &[Seat]) -> Decision {
        let choices: Vec<_> = seats
            .iter()
            .flat_map(|seat| {
                seat.volumes
                    .iter()
                    .map(|choice| (choice.clone(), seat.node.clone()))
            })
            .collect();
        let claims = crate::model::list_of(choices.iter().map(|(choice, _)| &choice.claim.name));
        let verdict = Reason::WaitingForVolumes
            .because(format!("waiting for a volume to be bound to {claims}"));
        if let Some(until) = self.calm_until() {
            return Decision {
                wake_at: Some(until),
                verdict: Some(verdict),
                ..Decision::default()
            };
        }
        if self.entry.reservation.as_ref().is_some_and(|held| {
            held.reason == ReservationReason::Volumes && held.until.0 <= self.moment.now
        }) {
            return self.back_off(self.moment.timeout(Some(self.spec)), verdict);
        }
        let storage = &self.problem.index.storage;
        let undone: Vec<_> = choices
            .into_iter()
            .filter(|(choice, _)| !storage.has_recorded(choice))
            .collect();
        let decision = self.reserve(
            ReservationReason::Volumes,
            self.moment.timeout(Some(self.spec)),
            seats,
            &verdict,
        );
        Decision {
            write: (!undone.is_empty()).then_some(Write::Volumes(undone)),
            ..decision
        }
    }

    /// The gang does not fit. It may preempt, or reserve nodes once it has waited long enough.
    fn blocked(&self, cause: Cause) -> Decision {
        let (problem, Moment { now, settings, .. }) = (&self.problem, self.moment);
        let (patience, span) = (
            seconds(settings.reserve_after_seconds),
            seconds(settings.reserve_for_seconds),
        );
        let clearing = Reason::Preempting.because("waiting for pods of lower priority to end");
        let held = self.entry.reservation.as_ref();
        match held.map(|held| (held, held.reason)) {
            Some((held, _)) if held.until.0 <= *now => {
                return self.back_off(patience.max(Duration::from_secs(1)), cause);
            }
            Some((held, ReservationReason::Preemption)) => {
                // If it would not fit even after they end, another scheduler has taken the room.
                let still_fits = problem
                    .seats_without(&problem.leaving(), &Tolls::new())
                    .is_some();
                return if still_fits {
                    kept(held, &clearing)
                } else {
                    self.back_off(CALM, cause)
                };
            }
            _ => {}
        }
        if let Some(until) = self.calm_until() {
            return Decision {
                wake_at: Some(until),
                verdict: Some(cause),
                ..Decision::default()
            };
        }
        let may_preempt = settings.preemption
            && problem
                .members
                .iter()
                .all(|((_, pod), _)| !pod.never_preempts)
            && problem
                .index
                .priorities
                .keys()
                .next()
                .is_some_and(|lowest| *lowest < problem.priority);
        if let Some(found) = may_preempt
            .then(|| clearing::preempt(problem, self.id, *now))
            .flatten()
        {
            let write = (!found.victims.is_empty())
                .then(|| Write::Preempt(found.victims.into_iter().map(Target::from).collect()));
            return Decision {
                write,
                ..self.reserve(ReservationReason::Preemption, span, &found.seats, &clearing)
            };
        }
        // A pod can be evicted only once its Binding has landed.
        let is_landing = |pod: &PodEntry| {
            pod.priority < problem.priority && pod.placed.is_some() && pod.bound().is_none()
        };
        let (waiting, unshielded) = (
            self.queue(&cause, patience, span),
            problem
                .index
                .shielded
                .values()
                .filter(|until| may_preempt && *until > now),
        );
        Decision {
            awaits_others: may_preempt && problem.index.pods.values().any(is_landing),
            wake_at: unshielded.copied().chain(waiting.wake_at).min(),
            ..waiting
        }
    }

    fn queue(&self, cause: &Cause, patience: Duration, span: Duration) -> Decision {
        let (problem, index) = (&self.problem, self.problem.index);
        let waiting = Decision {
            verdict: Some(cause.clone()),
            ..Decision::default()
        };
        // A group can be older than its pods, and has waited only since they came.
        let created = problem
            .members
            .iter()
            .map(|((_, pod), _)| pod.created)
            .min();
        let due = after(
            created
                .max(index.group(self.id).and_then(|group| group.queued_at))
                .unwrap_or_default(),
            patience,
        );
        if self.moment.now < due {
            return Decision {
                wake_at: Some(due),
                ..waiting
            };
        }
        if index
            .reserver
            .as_ref()
            .is_some_and(|other| goes_before(index, other, self.id))
        {
            return waiting;
        }
        // The seats stay where they are while their nodes are there, or the room that has come free would be lost.
        let usable = |node: &str| {
            index
                .nodes
                .get(node)
                .and_then(|entry| entry.node())
                .is_some_and(|node| !node.cordoned)
        };
        let seats = problem
            .members
            .iter()
            .filter(|((_, pod), _)| pod.reserved.as_ref().is_some_and(|seat| usable(&seat.node)));
        let held = self.entry.reservation.as_ref().filter(|held| {
            held.reason == ReservationReason::Waited && seats.count() >= problem.missing
        });
        match (problem.eventual_seats(self.id), held) {
            (Some(_), Some(held)) => kept(held, cause),
            (Some(seats), None) => self.reserve(ReservationReason::Waited, span, &seats, cause),
            (None, _) => waiting,
        }
    }
}

fn kept(reservation: &Reservation, cause: &Cause) -> Decision {
    let Reservation {
        node_count, until, ..
    } = reservation;
    let nodes = if *node_count == 1 {
        "1 node".into()
    } else {
        format!("{node_count} nodes")
    };
    let verdict = cause.reason.because(format!(
        "{}; room on {nodes} is reserved for it until {}",
        cause.message, until.0
    ));
    Decision {
        hold: Hold::Keep,
        wake_at: Some(until.0),
        verdict: Some(verdict),
        ..Decision::default()
    }
}

impl Decision {
    /// Makes the index show what was decided, before anything is written.
    pub fn assume(&self, index: &mut Cache, id: &GangId) {
        match &self.hold {
            Hold::Keep => {}
            Hold::Release => index.reserve(id, None, &[]),
            Hold::BackOff(until) => index.back_off(id, *until),
            Hold::Take(reservation, seats) => {
                let seats: Vec<_> = seats
                    .iter()
                    .map(|(target, placed)| (&target.key, placed))
                    .collect();
                index.reserve(id, Some(reservation.clone()), &seats);
            }
        }
        if let Some(Write::Bind(pods)) = &self.write {
            for (target, placed) in pods {
                index.place(&target.key, &target.uid, Some(placed.clone()));
            }
            if let Some((gang, attempt)) = index
                .gangs
                .get_mut(id)
                .zip(pods.first().and_then(|(_, placed)| placed.attempt.as_ref()))
            {
                gang.starting_attempt = Some(attempt.id.clone());
            }
        }
    }
}

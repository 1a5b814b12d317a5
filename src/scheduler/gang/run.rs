//! One start of a gang. A Job's second wave is a new run, and so is a new revision of a Deployment.

use std::collections::{BTreeSet, HashMap, HashSet};

use k8s_openapi::jiff::Timestamp;

use super::members::{GangView, Member};
use crate::api::names::label;
use crate::api::pod_group::{self, GangState, PodGroupStatus};
use crate::api::workload::{self, Attempt};
use crate::model::count;

use crate::scheduler::settings::after;
use crate::timers;

const OWNERS_KEPT: usize = 64;

#[derive(Clone, Debug, Default)]
pub struct Run {
    /// The attempt that its members carry.
    pub id: String,
    pub began: Timestamp,
    /// How many members make it whole.
    pub size: usize,
    /// It has been whole. From then on it is never rolled back.
    pub started: bool,
    pub succeeded: usize,
    restarts: u32,
    /// The UIDs of its members' owners.
    pub owners: BTreeSet<String>,
    /// The completions that its Jobs had behind them when it began.
    pub completed_before: usize,
    /// It was stored as starting. It may have become whole just before the last leader died.
    in_doubt: bool,
    /// For one that is restored, a time at which it was the gang's latest.
    stored_at: Timestamp,
}

impl Run {
    pub fn restore(status: &PodGroupStatus) -> Option<Self> {
        let stored = status.run.as_ref()?;
        let started = status.started_attempt.as_ref() == Some(&stored.id);
        Some(Self {
            id: stored.id.clone(),
            began: Timestamp::MIN,
            stored_at: status
                .state_since
                .as_ref()
                .map(|time| time.0)
                .unwrap_or_default(),
            size: stored.size as usize,
            started,
            succeeded: stored.succeeded as usize,
            restarts: stored.restarts,
            owners: stored.owners.clone(),
            completed_before: stored.completed_before as usize,
            in_doubt: !started
                && !stored.lost_unbound_member
                && status.state != Some(GangState::Evicting),
        })
    }

    pub fn store(&self, gang: &GangView) -> pod_group::Run {
        let is_stalled = !self.started
            && !gang.is_binding()
            && gang.live.iter().any(|member| self.includes(member));
        pod_group::Run {
            id: self.id.clone(),
            size: count(self.size),
            succeeded: count(self.done(gang)),
            restarts: self.restarts,
            owners: self.owners.clone(),
            completed_before: count(self.completed_before),
            lost_unbound_member: is_stalled && !pods_show_half_a_start(gang),
        }
    }

    pub fn includes(&self, member: &Member) -> bool {
        member
            .attempt()
            .is_some_and(|attempt| attempt.id == self.id)
    }

    /// The run that the gang's pods belong to now. `started_attempt` is the last one that is known to have been whole.
    pub fn follow(
        known: Option<Self>,
        gang: &GangView,
        started_attempt: Option<&str>,
    ) -> Option<Self> {
        let newest = |members: &[Member]| {
            members
                .iter()
                .filter_map(|member| member.attempt())
                .max_by_key(|attempt| (attempt.time, &attempt.id))
                .cloned()
        };
        let on_nodes = newest(&gang.live);
        let is_live = on_nodes.is_some();
        // With no member on a node, what is remembered knows more than the pods that are left.
        let remembers = known.as_ref().is_some_and(|run| {
            !run.owners.is_empty() || gang.all.iter().any(|member| run.includes(member))
        });
        let last = newest(&gang.all).filter(|last| {
            !remembers || known.as_ref().is_some_and(|run| run.is_before(last, gang))
        });
        let mut run = match (known, on_nodes.or(last)) {
            (Some(run), Some(attempt)) if run.id == attempt.id => Self {
                began: attempt.time,
                ..run
            },
            // A stage that has lost all its pods is still the run, beside the earlier stages.
            (Some(run), Some(attempt))
                if gang.composition.stages.is_some()
                    && run.started
                    && attempt.time < run.began.max(run.stored_at) =>
            {
                run
            }
            (previous, Some(attempt)) => Self::adopt(&attempt, previous.as_ref(), gang),
            (known, None) => known.filter(|_| remembers)?,
        };

        run.count_successes(gang);
        if !run.started {
            run.started = started_attempt == Some(&run.id)
                || (is_live && run.is_whole(gang, started_attempt));
        }
        run.in_doubt &= !is_live;
        // Raising minMember loses no member: the run grows only as the new ones are bound.
        if run.started
            && !gang.is_binding()
            && let Some(min) = gang.min_member()
        {
            let reached = min.min(gang.live.len() + run.done(gang));
            run.size = run.size.max(reached + gang.completed());
        }
        Some(run)
    }

    fn count_successes(&mut self, gang: &GangView) {
        let (has_waves, finished) = (gang.owners.has_waves(), gang.owners.finished());
        if gang.composition.stages.is_some() {
            // Its members carry several attempts. The Jobs that go on count them all.
            let in_waves = finished - gang.owners.finished_without_waves();
            self.completed_before = self.completed_before.min(in_waves);
            self.succeeded = finished - self.completed_before;
        } else {
            let is_own_success =
                |member: &&Member| self.includes(member) && gang.cache.has_succeeded(member);
            let mut successes = gang.all.iter().filter(is_own_success).count();
            if has_waves {
                successes = successes.min(finished.saturating_sub(self.completed_before));
            }
            self.succeeded = self.succeeded.max(successes);
        }

        let excess = self
            .most_members(gang)
            .map_or(0, |most| self.size.saturating_sub(most + gang.completed()));
        self.size -= excess;
        // A wave that is made smaller sheds the members that have succeeded first.
        if has_waves {
            let shed = excess.min(self.succeeded);
            self.succeeded -= shed;
            self.completed_before += shed;
        } else if gang.composition.is_of_unfinished_jobs {
            self.succeeded = self.succeeded.saturating_sub(excess);
        }
    }

    /// The most members that the gang's spec lets it miss. A leader that is made again can join the run of the group
    /// that it replaces, and its later stages are then still to come.
    fn most_members(&self, gang: &GangView) -> Option<usize> {
        let is_renewed = gang.live.iter().all(|member| {
            member
                .attempt()
                .is_some_and(|own| self.includes(member) && member.created > own.time)
        });
        if is_renewed && !gang.live.is_empty() {
            gang.min_member()
        } else {
            gang.with_absent_stages()
        }
    }

    /// Whether the member has an owner of this run's, or like this run has none.
    fn shares_owner_with(&self, member: &Member) -> bool {
        member
            .owner
            .as_ref()
            .map_or(self.owners.is_empty(), |owner| self.owners.contains(owner))
    }

    /// Whether that attempt came after this run, whose status may be behind.
    fn is_before(&self, attempt: &Attempt, gang: &GangView) -> bool {
        let own = gang
            .all
            .iter()
            .find(|member| self.includes(member))
            .and_then(|member| member.attempt());
        own.is_some_and(|own| own.time < attempt.time)
    }

    /// Reads a run from its pods.
    fn adopt(attempt: &Attempt, previous: Option<&Self>, gang: &GangView) -> Self {
        let mut run = Self {
            id: attempt.id.clone(),
            began: attempt.time,
            ..Self::default()
        };
        let own: Vec<&Member> = gang
            .all
            .iter()
            .filter(|member| run.includes(member))
            .collect();
        let sizes = own
            .iter()
            .filter_map(|member| member.attempt())
            .map(|attempt| attempt.size);
        // Members that their author bound count towards it, and so do those that run on from an earlier wave.
        let names_its_members = own.iter().any(|member| names_the_next(member));
        let is_beside = |member: &&Member| {
            member.attempt().is_none() || (names_its_members && !run.includes(member))
        };
        let beside = gang.live.iter().filter(is_beside).count();
        let size = sizes
            .filter(|size| *size > 0)
            .min()
            .map_or(gang.live.len(), |size| size.saturating_add(beside));
        let min = gang.min_member().unwrap_or(size).max(1);
        let previous =
            previous.filter(|previous| own.iter().any(|member| previous.shares_owner_with(member)));
        let owners: BTreeSet<&String> = own
            .iter()
            .filter_map(|member| member.owner.as_ref())
            .collect();
        let inherited = previous.into_iter().flat_map(|previous| &previous.owners);
        run.owners = owners
            .into_iter()
            .chain(inherited)
            .take(OWNERS_KEPT)
            .cloned()
            .collect();

        // A retry needs fewer than minMember, since some of the work has succeeded in an earlier run.
        let is_success = |member: &&Member| gang.cache.has_succeeded(member);
        let earlier = gang
            .all
            .iter()
            .filter(is_success)
            .filter(|member| !run.includes(member) && run.shares_owner_with(member));
        let has_stages = gang.composition.stages.is_some();
        let carried = previous
            .map_or(0, |previous| previous.carried(gang))
            .max(if has_stages { 0 } else { earlier.count() % min })
            .min(min.saturating_sub(size));
        let successes = own.iter().copied().filter(is_success).count();
        // A stage's run also stands for the work that was done before it, except in waves.
        let behind = if has_stages {
            gang.completed()
                .saturating_add(gang.owners.finished_without_waves())
        } else {
            0
        };
        run.size = size
            .saturating_add(carried)
            .saturating_add(behind.saturating_sub(successes));
        run.succeeded = carried + successes;

        // Release 0.1.0 let waves overlap under one attempt. The members that run now are taken as a wave.
        if gang.owners.has_waves() && run.succeeded + gang.live.len() > run.size {
            run.succeeded = 0;
        }

        let mut finished = gang.owners.finished().saturating_sub(run.succeeded);
        // The Job's status may trail its pods, but it runs its indexes in order.
        if let Some(job) = gang.owners.job_in_step(min) {
            let end = own
                .iter()
                .filter_map(|member| member.rank)
                .max()
                .map_or(0, |rank| rank as usize + 1);
            finished = finished.max(end.saturating_sub(job.progress.size));
        }
        if let Some(previous) = previous {
            if !run.owners.is_empty() {
                finished = finished
                    .max((previous.completed_before + previous.succeeded).saturating_sub(carried));
            }
            let is_next_stage = has_stages && beside > 0;
            if previous.succeeded + gang.completed() < previous.size && !is_next_stage {
                run.restarts = previous.restarts.saturating_add(previous.started.into());
            }
        }
        run.completed_before = finished;
        run.in_doubt = true;
        run
    }

    /// Whether the members on nodes have been a whole gang.
    fn is_whole(&self, gang: &GangView, started_attempt: Option<&str>) -> bool {
        // For each attempt, how many pods it has bound, and the most that any of them says it must.
        let mut bound: HashMap<&str, (usize, usize)> = HashMap::new();
        for member in &gang.all {
            if let Some(attempt) = member.bound().and_then(|placed| placed.attempt.as_ref()) {
                let (count, size) = bound.entry(&attempt.id).or_default();
                (*count, *size) = (*count + 1, attempt.size.max(*size));
            }
        }
        let is_complete = |member: &Member| {
            member.attempt().is_some_and(|attempt| {
                let counted = bound.get(&*attempt.id).is_some_and(|(count, size)| {
                    count >= size || (attempt.size == 0 && member.bound().is_some())
                });
                counted || started_attempt == Some(&attempt.id)
            })
        };
        // A wave is not made whole by a launcher that runs on from the last one.
        let stands_alone = self.names_its_members(gang);
        if gang
            .live
            .iter()
            .filter(|member| !stands_alone || self.includes(member))
            .any(is_complete)
        {
            return true;
        }
        if gang.is_binding() {
            return false;
        }
        // Lowering minMember can finish a start.
        if self.lost(gang) == 0 || self.outlived_its_group(gang) {
            return true;
        }
        // A new leader cannot tell a member that was never bound from one that was deleted later, except by its pod.
        self.in_doubt && !pods_show_half_a_start(gang)
    }

    /// False for a start by release 0.1.0.
    pub fn names_its_members(&self, gang: &GangView) -> bool {
        gang.live
            .iter()
            .any(|member| self.includes(member) && names_the_next(member))
    }

    /// A start from before its hand-written PodGroup was another group's to undo, and with that one went its record.
    fn outlived_its_group(&self, gang: &GangView) -> bool {
        let Some(group) = gang.group() else {
            return self.in_doubt && gang.spec.is_err() && !self.names_its_members(gang);
        };
        let created = group.metadata.creation_timestamp.as_ref();
        workload::label(&group.metadata, label::DERIVED).is_none()
            && created
                .is_some_and(|created| created.0 > after(self.began, timers::CLOCK_SKEW.get()))
    }

    /// The members that have succeeded, whether or not their pods exist.
    pub fn done(&self, gang: &GangView) -> usize {
        self.succeeded
            .max(gang.owners.finished().saturating_sub(self.completed_before))
    }

    /// How many members it lacks, of those that it started with.
    pub fn lost(&self, gang: &GangView) -> usize {
        let most = gang.with_absent_stages().unwrap_or(self.size);
        let mut expected = self
            .size
            .saturating_sub(self.done(gang) + gang.completed())
            .min(gang.owners.target(most));
        // A revision that is being rolled away loses nothing.
        if let Some(revision) = gang.owners.revision {
            expected = expected.min(revision.replicas);
        }
        expected.saturating_sub(gang.live.len())
    }

    /// A Job's next wave is due, while another owner's members, such as a launcher, run on.
    pub fn wave_has_ended(&self, gang: &GangView) -> bool {
        self.done(gang) > 0
            && gang
                .owners
                .jobs
                .values()
                .any(|job| job.has_waves() && !job.has_live_members)
    }

    /// The gang has a stage that is no part of this run. Like a wave, that starts as a run of its own.
    pub fn lacks_a_stage(&self, gang: &GangView) -> bool {
        let short: usize = gang.composition.roles.iter().map(|role| role.short).sum();
        gang.composition.stages.is_some() && short > self.lost(gang)
    }

    /// Whether the waiting members take up this run's unfinished work.
    pub fn is_continued_by(&self, gang: &GangView) -> bool {
        let own = gang.all.iter().filter(|member| self.includes(member));
        let owners: HashSet<_> = own.map(|member| &member.owner).collect();
        let mut active = gang.pending.iter().chain(&gang.live);
        self.succeeded < self.size
            && active.any(|member| owners.contains(&member.owner) || self.shares_owner_with(member))
    }

    /// The successes that count towards the next run. A Job with waves makes other pods in their place, and a sum of Jobs
    /// or of stages goes by their own progress.
    pub fn carried(&self, gang: &GangView) -> usize {
        let is_left_out = gang.owners.has_waves()
            || gang.composition.is_of_unfinished_jobs
            || gang.composition.stages.is_some();
        if self.is_continued_by(gang) && !is_left_out {
            self.succeeded
        } else {
            0
        }
    }
}

fn names_the_next(member: &Member) -> bool {
    member
        .placed
        .as_ref()
        .is_some_and(|placed| placed.next_member.is_some())
}

/// Whether a bound member names a next one that has no node. Release 0.1.0 named none, and is taken at its count.
fn pods_show_half_a_start(gang: &GangView) -> bool {
    let unbound: HashSet<&str> = gang
        .all
        .iter()
        .filter(|member| member.bound().is_none())
        .map(|member| member.uid.as_str())
        .collect();
    let attempts: HashSet<&str> = gang
        .live
        .iter()
        .filter_map(|member| Some(member.attempt()?.id.as_str()))
        .collect();
    let mut bound = gang
        .all
        .iter()
        .filter(|member| {
            member
                .attempt()
                .is_some_and(|attempt| attempts.contains(&*attempt.id))
        })
        .filter_map(|member| member.bound());
    bound.any(|placed| {
        placed
            .next_member
            .as_deref()
            .is_none_or(|next| unbound.contains(next))
    })
}

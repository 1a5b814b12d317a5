//! A gang's members by role: how many of each it needs now, and which come in a later stage.
//!
//! A role is *due* once nothing comes before it, or its first pod exists. The gang's minimum is the pods of the due
//! roles, less the Jobs that have completed, so it changes from stage to stage.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use itertools::Itertools;

use super::members::Member;
use super::terms::{Composition, Terms};
use crate::api::pod_group::{PodGroupSpec, Segment};
use crate::api::workload::{Template, fill_in};
use crate::model::count;
use crate::model::quota::Usage;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::owner::Owner;
use crate::scheduler::settings::GANG_LIMIT;
use crate::scheduler::source::{Blueprint, Colocation, Role, SourceGroup};

pub struct RoleNeed<'a> {
    pub name: &'a str,
    /// How many more of its members must be placed. Never 0.
    pub short: usize,
    /// What one of them takes, if its template is known.
    pub usage: Option<&'a Usage>,
}

#[derive(Default)]
pub struct Stages<'a> {
    /// The pods of all stages.
    pub total: usize,
    /// The pods that the minimum leaves out, because their Jobs or roles have completed.
    pub completed: usize,
    /// Its workload is suspended or has ended, as far as the watch has told.
    pub is_stopped: bool,
    pub later: Vec<Later<'a>>,
    /// For each role that another waits to see completed, the phase that begins then.
    pub ends: HashMap<&'a str, u32>,
}

/// Pods of one Job, or of one role that has no Jobs, that do not exist yet.
pub struct Later<'a> {
    pub role: &'a Role,
    pub tier: u32,
    pub ranks: Vec<u32>,
    pub phases: Range<u32>,
    /// The member that they will be placed beside.
    pub leader: Option<Member<'a>>,
}

impl Stages<'_> {
    /// The first phase in which the role's pods no longer run.
    pub fn end_of(&self, role: &str) -> u32 {
        self.ends.get(role).copied().unwrap_or(u32::MAX)
    }
}

/// The members that are active or have succeeded.
fn by_role<'a>(cache: &Cache, all: &[Member<'a>]) -> HashMap<&'a str, Vec<Member<'a>>> {
    let counted = all
        .iter()
        .filter(|member| member.is_active() || cache.has_succeeded(member));
    counted
        .map(|member| (member.pod.role(), *member))
        .into_group_map()
}

/// How many more of these members must be placed, for `wanted` to run or be done. `finished` pods are known to be.
fn shortfall(cache: &Cache, members: &[Member], wanted: usize, finished: usize) -> usize {
    let active = || members.iter().filter(|member| member.is_active());
    // The pods of a Job that goes on may have been deleted.
    let of_jobs = active()
        .unique_by(|member| &member.pod.owner)
        .map(|member| match cache.owner_of(member) {
            Some(Owner::Job(job)) => job.finished,
            _ => 0,
        });
    let done = of_jobs
        .fold(finished, usize::saturating_add)
        .max(members.len() - active().count());
    let live = active().filter(|member| member.placed.is_some()).count();
    wanted.saturating_sub(done).saturating_sub(live)
}

pub(super) fn of_group<'a>(
    cache: &Cache,
    group: &'a SourceGroup,
    all: &[Member<'a>],
) -> Vec<RoleNeed<'a>> {
    if group.roles.is_empty() {
        return Vec::new();
    }
    let members = by_role(cache, all);
    let need = |(name, least): (&'a String, &u32)| {
        let own = members.get(name.as_str()).map_or(&[][..], Vec::as_slice);
        RoleNeed {
            name,
            short: shortfall(cache, own, *least as usize, 0),
            usage: None,
        }
    };
    group
        .roles
        .iter()
        .map(need)
        .filter(|need| need.short > 0)
        .collect()
}

/// One of a blueprint's roles, in one gang.
struct Cast<'a> {
    role: &'a Role,
    /// The pods of each of its Jobs. 0 when they are not part of the gang.
    size: u32,
    members: Vec<Member<'a>>,
    has_ended: bool,
    phases: Range<u32>,
}

impl<'a> Cast<'a> {
    fn count(&self) -> usize {
        (self.role.jobs as usize).saturating_mul(self.size as usize)
    }

    /// The workload's status can trail a restart, and count a Job that has pods again.
    fn finished_jobs(&self) -> usize {
        let active = self.members.iter().filter(|member| member.is_active());
        let going_on = active.map(|member| member.tier).unique().count();
        (self.role.finished_jobs as usize).min((self.role.jobs as usize).saturating_sub(going_on))
    }

    fn is_due(&self) -> bool {
        !self.role.waits() || !self.members.is_empty()
    }

    /// How many of its pods are due. Under exclusive placement, a Job's other pods come after its first.
    fn due(&self) -> usize {
        if !self.is_due() || self.size == 0 {
            return 0;
        }
        if !matches!(self.role.colocation, Some(Colocation::EachJob(_))) {
            return self.count();
        }
        let (size, present) = (self.size as usize, self.by_job());
        let due_in = |job: &Vec<Member>| {
            let first = job
                .iter()
                .find(|member| member.is_active() && member.rank.unwrap_or(0) == 0);
            // Nor are lost pods made again while the first one waits.
            if first.is_some_and(|first| first.placed.is_none() || job.len() == 1) {
                job.len().min(size)
            } else {
                size
            }
        };
        let idle = present
            .values()
            .filter(|job| !job.iter().any(|member| member.is_active()))
            .count();
        // A Job with no pods has its first still to come, unless it has completed.
        let absent = (self.role.jobs as usize).saturating_sub(present.len());
        let gone = self.finished_jobs().saturating_sub(idle).min(absent);
        let due = present.values().map(due_in).sum::<usize>() + gone * size + (absent - gone);
        due.min(self.count())
    }

    /// Its pods that have succeeded, except in the Jobs that go on. Those tell their own progress.
    fn completed(&self, cache: &Cache) -> usize {
        let size = self.size as usize;
        let is_of_a_job = |member: &Member| matches!(cache.owner_of(member), Some(Owner::Job(_)));
        let successes = |job: &Vec<Member>| {
            let (active, done): (Vec<&Member>, Vec<&Member>) =
                job.iter().partition(|member| member.is_active());
            if active.into_iter().any(is_of_a_job) {
                0
            } else {
                done.len().min(size)
            }
        };
        let seen: usize = self.by_job().values().map(successes).sum();
        seen.max(self.finished_jobs().saturating_mul(size))
    }

    fn by_job(&self) -> HashMap<u32, Vec<Member<'a>>> {
        self.members
            .iter()
            .map(|member| (member.tier, *member))
            .into_group_map()
    }
}

pub(super) fn of_blueprint<'a>(
    cache: &Cache,
    blueprint: &'a Blueprint,
    template: &Template,
    all: &[Member<'a>],
) -> Terms<'a> {
    let (mut spec, mut members) = (template.spec.clone(), by_role(cache, all));
    let mut casts = cast(blueprint, template, &mut members);
    let total = casts.iter().map(Cast::count).fold(0, usize::saturating_add);
    for wishes in casts
        .iter()
        .filter(|cast| cast.size > 0)
        .filter_map(|cast| cast.role.wishes.as_deref())
    {
        fill_in(&mut spec, wishes);
    }
    // Pods whose labels give no known role can only be counted.
    let by_roles = members.is_empty() && total <= GANG_LIMIT && !blueprint.is_too_large_to_plan();
    let (has_own_size, has_stages) = (spec.min_member > 0, blueprint.has_stages());
    if !by_roles || (has_own_size && !has_stages) {
        spec.min_member = if has_own_size {
            spec.min_member
        } else {
            count(total).max(1)
        };
        return (spec, Composition::default());
    }

    let mut stages = Stages {
        total,
        is_stopped: blueprint.is_stopped,
        ..Stages::default()
    };
    if has_stages {
        put_in_phases(&mut casts);
        keep_colocation(&casts, &mut spec);
    }
    let (mut roles, mut min) = (Vec::new(), 0);
    for cast in &casts {
        if cast.has_ended {
            stages.completed += cast.count();
            continue;
        }
        let due = cast.due();
        let finished = cast.finished_jobs().saturating_mul(cast.size as usize);
        let short = shortfall(cache, &cast.members, due, finished);
        if short > 0 {
            roles.push(RoleNeed {
                name: &cast.role.name,
                short,
                usage: Some(&cast.role.usage),
            });
        }
        let completed = if has_stages {
            cast.completed(cache).min(due)
        } else {
            0
        };
        stages.completed += completed;
        min += due - completed;
        let waiting = cast
            .members
            .iter()
            .filter(|member| member.placed.is_none())
            .count();
        if cast.role.pod.is_some() && (due < cast.count() || short > waiting) {
            stages.later.extend(absent_pods(cast, all));
        }
        if cast.phases.end != u32::MAX {
            stages.ends.insert(&cast.role.name, cast.phases.end);
        }
    }
    spec.min_member = count(min).max(1);
    let stages = has_stages.then_some(stages);
    (
        spec,
        Composition {
            roles,
            stages,
            least: casts
                .iter()
                .map(|cast| (cast.role.name.as_str(), cast.count()))
                .collect(),
            ..Composition::default()
        },
    )
}

/// Takes each role's members out of `members`.
fn cast<'a>(
    blueprint: &'a Blueprint,
    template: &Template,
    members: &mut HashMap<&str, Vec<Member<'a>>>,
) -> Vec<Cast<'a>> {
    let joining = blueprint.joining(|role| match template.group() {
        Some(group) => role.group.as_ref() == Some(&group.name),
        None => role.asks_for_all,
    });
    let mut casts = Vec::new();
    for (role, joins) in blueprint.roles.iter().zip(joining) {
        let members = members.remove(role.name.as_str()).unwrap_or_default();
        let size = match template.spec.min_member {
            _ if !joins && members.is_empty() => 0,
            // During a rollout, a LeaderWorkerSet's pods know their group's size better than it does.
            given @ 1.. if role.waits() => given - 1,
            _ => role.size,
        };
        casts.push(Cast {
            role,
            size,
            members,
            has_ended: false,
            phases: 0..u32::MAX,
        });
    }
    casts
}

/// For each role of a workload that has not begun, the phases in which it runs.
pub fn phases_of(blueprint: &Blueprint) -> Vec<Range<u32>> {
    let cast = |role| Cast {
        role,
        size: role.size,
        members: Vec::new(),
        has_ended: false,
        phases: 0..u32::MAX,
    };
    let mut casts = blueprint.roles.iter().map(cast).collect_vec();
    put_in_phases(&mut casts);
    casts.into_iter().map(|cast| cast.phases).collect()
}

/// A phase begins when roles have completed that others wait for. Roles of different phases never need room together.
fn put_in_phases(casts: &mut [Cast]) {
    for index in (0..casts.len()).rev() {
        let role = casts[index].role;
        casts[index].has_ended |=
            role.jobs > 0 && casts[index].finished_jobs() >= role.jobs as usize;
        // Its pods can show that before the workload's status does.
        let members = &casts[index].members;
        let is_done =
            members.len() >= role.count().max(1) && members.iter().all(|member| member.finished());
        casts[index].has_ended |= is_done;
        if casts[index].has_ended || !casts[index].members.is_empty() {
            for &earlier in &role.after_end {
                casts[earlier].has_ended = true;
            }
        }
    }
    for index in 0..casts.len() {
        let role = casts[index].role;
        if casts[index].is_due() || casts[index].has_ended {
            continue;
        }
        let ready = role
            .after_ready
            .iter()
            .map(|&earlier| casts[earlier].phases.start);
        let ended = role
            .after_end
            .iter()
            .map(|&earlier| casts[earlier].phases.start + u32::from(!casts[earlier].has_ended));
        let phase = ready.chain(ended).max().unwrap_or(0);
        casts[index].phases.start = phase;
        for &earlier in &role.after_end {
            casts[earlier].phases.end = casts[earlier].phases.end.min(phase);
        }
    }
}

/// The first pod decides its domain for all that follow it, so the domain must be one that holds them.
fn keep_colocation(casts: &[Cast], spec: &mut PodGroupSpec) {
    let joined = || casts.iter().filter(|cast| cast.count() > 0);
    if let Some(Colocation::WithLeader(key)) =
        joined().find_map(|cast| cast.role.colocation.as_ref())
    {
        spec.topology
            .get_or_insert_default()
            .required
            .get_or_insert_with(|| key.clone());
    }
    if let Ok((Some(Colocation::EachJob(key)), size)) = joined()
        .map(|cast| (&cast.role.colocation, cast.size))
        .all_equal_value()
    {
        spec.topology
            .get_or_insert_default()
            .segment
            .get_or_insert_with(|| Segment {
                key: key.clone(),
                size,
            });
    }
}

/// Those of a stage that has come in part are among them, or its room would be free for a moment.
fn absent_pods<'a>(cast: &Cast<'a>, all: &[Member<'a>]) -> Vec<Later<'a>> {
    let (role, mut by_job, mut later) = (cast.role, cast.by_job(), Vec::new());
    for job in (0..role.jobs).take_while(|_| cast.size > 0) {
        let tier = role.first_tier.saturating_add(job);
        let members = by_job.remove(&tier).unwrap_or_default();
        let taken: HashSet<Option<u32>> = members.iter().map(|member| member.rank).collect();
        let free = (role.first_rank..).filter(|rank| !taken.contains(&Some(*rank)));
        let ranks = free
            .take((cast.size as usize).saturating_sub(members.len()))
            .collect_vec();
        let beside = if matches!(role.colocation, Some(Colocation::WithLeader(_))) {
            all
        } else {
            &members
        };
        let leader = beside.iter().find(|member| member.is_active()).copied();
        if !ranks.is_empty() {
            later.push(Later {
                role,
                tier,
                ranks,
                phases: cast.phases.clone(),
                leader,
            });
        }
    }
    later
}

//! Which of a gang's waiting members may be placed now, and how many of them must be.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::time::Duration;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use super::Lifecycle;
use super::members::{GangView, Member, foremost_by_role};
use super::roles::RoleNeed;
use super::run::Run;
use crate::api::condition::{Cause, Reason};
use crate::api::names::annotation;
use crate::api::workload::Size;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::owner::Owner;
use crate::scheduler::cache::pod::{PodEntry, PodId};
use crate::scheduler::cache::queues::{Branch, QueueTerms};
use crate::scheduler::order::QueueOrder;
use crate::scheduler::settings::{GANG_LIMIT, after};
use crate::timers;

#[derive(Clone)]
pub struct Admission<'a> {
    /// Never empty.
    pub members: Vec<Member<'a>>,
    /// How many must be placed together. With none, each is placed as room allows.
    pub need: usize,
    /// The UIDs of the members that its roles make a part of the minimum, where it has others to spare.
    pub required: HashSet<&'a str>,
    /// The lowest among the members that make up the minimum. It decides whom the gang may preempt.
    pub priority: i32,
    pub order: QueueOrder,
    /// Why other members are left waiting.
    pub held_back: Option<Cause>,
    pub rollout: Option<Rollout>,
    pub quota: QuotaView,
    pub max_run: Option<Duration>,
}

impl<'a> Admission<'a> {
    /// For room that is only held, and that no other gang must give up.
    pub fn for_holding(
        gang: &GangView,
        members: Vec<Member<'a>>,
        priority: i32,
        queued_at: Timestamp,
        terms: &QueueTerms,
    ) -> Self {
        Self {
            members,
            need: 0,
            required: HashSet::new(),
            priority,
            order: QueueOrder {
                half_started: Reverse(false),
                priority: Reverse(priority),
                short: Reverse(false),
                queued_at,
                gang: gang.id.clone(),
                queue: terms.queue,
                has_several_pods: false,
            },
            held_back: None,
            rollout: None,
            quota: QuotaView::of(gang.cache, terms),
            max_run: terms.max_run,
        }
    }
}

/// How the queues bear on one plan, beside their limits.
#[derive(Clone, Default)]
pub struct QuotaView {
    /// The branch whose guarantee the gang must keep within.
    pub within: Option<Branch>,
    /// Pods whose room it may have.
    pub ignored: Vec<PodId>,
}

impl QuotaView {
    pub fn within(branch: Branch) -> Self {
        Self {
            within: Some(branch),
            ignored: Vec::new(),
        }
    }

    /// A gang that may not be evicted must not borrow.
    pub fn of(cache: &Cache, terms: &QueueTerms) -> Self {
        if cache.has_queues() && !terms.preemptible {
            Self::within(Branch::Whole(terms.queue))
        } else {
            Self::default()
        }
    }
}

/// A Deployment's new revision, whose pods come a few at a time.
#[derive(Clone)]
pub struct Rollout {
    /// How many more members the revision needs, with those that exist.
    pub short: usize,
    /// The pods of earlier revisions.
    pub replaces: Vec<PodId>,
}

/// Why no node would do for the pod yet, if so.
fn check(cache: &Cache, pod: &PodEntry) -> Result<(), Cause> {
    if let Some(Err(cause)) = pod.unbound.as_ref().map(|unbound| &unbound.constraints) {
        return Err(cause.clone());
    }
    for claim in &pod.claims {
        if let Err(what) = cache.storage().check(pod, claim) {
            return Err(Reason::WaitingForVolumes.because(format!(
                "for pod {}, the PersistentVolumeClaim {} {what}",
                pod.key.name, claim.key.name
            )));
        }
    }
    cache.check_device_claims(pod)?;
    // A pod whose domain is missing could not start, and would hold its GPUs meanwhile.
    let Some(link) = pod.domain.as_ref().filter(|link| !link.derived) else {
        return Ok(());
    };
    let state = match cache.domain(&link.key) {
        None => "does not exist",
        Some(domain) if domain.deleting => "is being deleted",
        Some(_) => return Ok(()),
    };
    Err(Reason::ComputeDomainMissing.because(format!("ComputeDomain {} {state}", link.key)))
}

/// The waiting members that could be planned, and why the first of the others cannot.
fn plannable<'a>(gang: &GangView<'a>) -> (Vec<Member<'a>>, Option<Cause>) {
    let (mut members, mut first_failure) = (Vec::new(), None::<(&PodEntry, Cause)>);
    for &member in &gang.pending {
        if member
            .unbound
            .as_ref()
            .is_none_or(|unbound| !unbound.gates.is_empty())
        {
            continue;
        }
        match check(gang.cache, member.pod) {
            Ok(()) => members.push(member),
            Err(cause)
                if first_failure
                    .as_ref()
                    .is_none_or(|(first, _)| member.key < first.key) =>
            {
                first_failure = Some((member.pod, cause));
            }
            Err(_) => {}
        }
    }
    (members, first_failure.map(|(_, cause)| cause))
}

fn rollout(gang: &GangView, min: usize) -> Option<Rollout> {
    let own = gang
        .owners
        .revision
        .filter(|own| own.desired >= min && gang.live.len() < min)?;
    let mut earlier = gang
        .cache
        .revisions(&gang.id.key().namespace, &own.deployment);
    if earlier.iter().any(|(_, other)| other.number > own.number) {
        return None;
    }
    earlier.retain(|(_, other)| other.number < own.number);
    let pods = earlier
        .iter()
        .flat_map(|(uid, _)| gang.cache.pods_of_owner(uid));
    let replaces: Vec<PodId> = pods
        .filter(|pod| gang.cache[*pod].occupies().is_some())
        .collect();
    let is_under_way =
        own.replicas < own.desired || earlier.iter().any(|(_, other)| other.replicas > 0);
    is_under_way.then(|| Rollout {
        short: min - gang.live.len(),
        replaces,
    })
}

/// How many members must be placed together, and the most that may be.
fn demand(lifecycle: &Lifecycle, gang: &GangView, min: usize) -> (usize, usize) {
    if gang.composition.source.is_some_and(|group| group.is_basic) {
        return (1, usize::MAX);
    }
    let (target, live) = (gang.owners.target(min), gang.live.len());
    let Some(run) = lifecycle.current_run(gang) else {
        let carried = match gang.composition.stages {
            Some(_) => gang.owners.finished_without_waves(),
            None => lifecycle.run.as_ref().map_or(0, |run| run.carried(gang)),
        };
        let need = target
            .min(min.saturating_sub(carried))
            .max(1)
            .saturating_sub(live);
        return (need, usize::MAX);
    };
    let lost = run.lost(gang);
    if !run.started {
        return (lost, usize::MAX);
    }
    let has_spare_members = gang.owners.size() > min;
    if gang.owners.has_waves() && (has_spare_members || run.wave_has_ended(gang)) {
        return (target.saturating_sub(live), usize::MAX);
    }
    let short = min
        .saturating_sub(run.done(gang))
        .min(target)
        .saturating_sub(live);
    // Replacements do not wait for the members that a raised minMember adds, which then start together.
    // They do wait for a stage that is coming, or one of its pods could be taken for them.
    if lost > 0 && lost < short && gang.composition.stages.is_none() {
        return (lost, lost);
    }
    let next_wave_is_coming = gang.owners.has_waves() && run.done(gang) > 0;
    (
        short,
        if next_wave_is_coming {
            short
        } else {
            usize::MAX
        },
    )
}

/// An indexed Job runs its indexes in order, so those of a wave follow the ones that were done before it.
fn is_of_a_later_wave(run: &Run, gang: &GangView, member: &Member, min: usize) -> bool {
    let Some(job) = gang
        .owners
        .job_in_step(min)
        .filter(|job| job.has_live_members)
    else {
        return false;
    };
    let end = run.completed_before + job.progress.size;
    member.rank.is_some_and(|rank| rank as usize >= end)
}

/// The watch of an owner that has grown can trail that of its new pods, which would start at the old size.
fn outnumbers_its_owner(gang: &GangView) -> bool {
    let Some(first) = gang.pending.first() else {
        return false;
    };
    let is_all = first
        .template()
        .is_some_and(|template| matches!(template.size, Size::OfOwner(_) | Size::OfOwners));
    let most = match gang.cache.owner_of(first).filter(|_| is_all) {
        Some(Owner::Revision(revision)) => Some(revision.desired.max(revision.replicas)),
        owner => owner.and_then(Owner::size),
    };
    let own = gang
        .pending
        .iter()
        .chain(&gang.live)
        .filter(|member| member.owner == first.owner);
    most.is_some_and(|most| own.count() > most)
}

fn check_may_start(gang: &GangView, min: usize) -> Result<(), Cause> {
    if gang.is_deleting() {
        return Err(Reason::PodGroupMissing.because("the PodGroup is being deleted"));
    }
    if min.max(gang.pending.len() + gang.live.len()) > GANG_LIMIT {
        return Err(
            Reason::InvalidGang.because(format!("a gang may have at most {GANG_LIMIT} pods"))
        );
    }
    let stages = gang.composition.stages.as_ref();
    if gang.live.is_empty() && stages.is_some_and(|stages| stages.is_stopped) {
        return Err(Reason::WaitingForMembers.because("its workload is suspended, or has ended"));
    }
    if outnumbers_its_owner(gang) {
        return Err(Reason::WaitingForMembers.because("it has more pods than its owner asks for"));
    }
    Ok(())
}

impl Lifecycle {
    /// `None` when no member waits. The error says why those that wait cannot be planned.
    pub fn admit<'a>(&self, gang: &GangView<'a>) -> Result<Option<Admission<'a>>, Cause> {
        let run = self.current_run(gang);
        if gang.pending.is_empty() && run.is_none_or(|run| run.started || gang.is_binding()) {
            return Ok(None);
        }
        let min = (gang.spec.as_ref().map_err(Cause::clone)?.min_member as usize).max(1);
        check_may_start(gang, min)?;
        self.check_is_clear()?;
        let waiting = gang.pending.iter().map(|member| member.pod).collect_vec();
        let terms = gang.cache.admit_to_queue(&waiting)?;

        let (mut members, mut held_back) = plannable(gang);
        let rollout = rollout(gang, min).filter(|_| run.is_none_or(|run| run.started));
        let (need, most) = if rollout.is_some() {
            (1, usize::MAX)
        } else {
            demand(self, gang, min)
        };
        // Half a start is finished, and lost members are replaced, whatever else the roles lack.
        let is_mending = run.is_some_and(|run| !run.started) || most != usize::MAX;
        let roles = if is_mending {
            &[][..]
        } else {
            &gang.composition.roles
        };
        let need = need.max(roles.iter().map(|role| role.short).sum());
        let ready = members.len();
        if let Some(run) = run {
            members.retain(|member| !is_of_a_later_wave(run, gang, member, min));
        }
        if members.len() > most {
            members.sort_by_key(|member| (Reverse(member.priority), member.rank, &member.pod.key));
            members.truncate(most);
        }
        if members.len() < ready && gang.owners.has_waves() {
            let wave = "the Job's next wave starts, all at once, when this one has ended";
            held_back = held_back.or(Some(Reason::WaitingForMembers.because(wave)));
        }
        if members.len() < need.max(1) {
            return Err(
                held_back.unwrap_or_else(|| too_few(gang, need - members.len().min(need), min, ""))
            );
        }
        let required = required_members(gang, roles, &members)
            .map_err(|cause| held_back.clone().unwrap_or(cause))?;
        if !gang.has_begun()
            && let Some(cause) = gang.quota_against_later_stages(true)
        {
            return Err(cause);
        }

        let is_required = |member: &Member| required.contains(member.uid.as_str());
        let in_order = members
            .iter()
            .sorted_unstable_by_key(|member| Reverse((is_required(member), member.priority)));
        // Members below those that make up the minimum get a later turn, at their own priority.
        let minimum = in_order
            .take(if need == 0 { usize::MAX } else { need })
            .map(|member| member.priority);
        let (priority, highest) = minimum.minmax().into_option().unwrap_or_default();
        members.retain(|member| member.priority >= priority);
        let order = QueueOrder {
            half_started: Reverse(run.is_some_and(|run| !run.started)),
            priority: Reverse(if need == 0 { priority } else { highest }),
            short: Reverse(run.map_or(self.recovery().is_some(), |run| run.lost(gang) > 0)),
            queued_at: self.queued_at(),
            gang: gang.id.clone(),
            queue: terms.as_ref().map(|own| own.queue).unwrap_or_default(),
            has_several_pods: gang.cache.has_queues() && need > 1,
        };
        Ok(Some(Admission {
            required: if members.len() > need {
                required
            } else {
                HashSet::new()
            },
            members,
            need,
            priority,
            order,
            held_back,
            rollout,
            max_run: terms.as_ref().and_then(|own| own.max_run),
            quota: terms
                .map(|own| QuotaView::of(gang.cache, &own))
                .unwrap_or_default(),
        }))
    }
}

/// The first members of each role that must be placed. The error names a role that has too few.
fn required_members<'a>(
    gang: &GangView,
    roles: &[RoleNeed],
    members: &[Member<'a>],
) -> Result<HashSet<&'a str>, Cause> {
    let mut required = HashSet::new();
    if roles.is_empty() {
        return Ok(required);
    }
    let by_role = foremost_by_role(members);
    for role in roles {
        let own = by_role.get(role.name).map_or(&[][..], Vec::as_slice);
        if own.len() < role.short {
            return Err(too_few(
                gang,
                role.short - own.len(),
                role.short,
                &format!(" with the role {}", role.name),
            ));
        }
        required.extend(
            own[..role.short]
                .iter()
                .map(|member| member.pod.uid.as_str()),
        );
    }
    Ok(required)
}

fn too_few(gang: &GangView, missing: usize, wanted: usize, which: &str) -> Cause {
    let is_gated = |member: &&Member| {
        member
            .unbound
            .as_ref()
            .is_some_and(|unbound| !unbound.gates.is_empty())
    };
    let count = format!(
        "{} of {wanted} pods{which} exist",
        wanted.saturating_sub(missing)
    );
    let gated = gang.pending.iter().filter(is_gated).count();
    if let Some(cause) = gang
        .quota_against_missing(missing.saturating_sub(gated))
        .filter(|_| missing > gated)
    {
        return cause.reason.because(format!("{count}: {}", cause.message));
    }
    let rest = if gated > 0 {
        format!(" with no gate, and {gated} more have scheduling gates")
    } else if gang.composition.roles.is_empty() {
        format!(
            "; if the rest are created only once these run, set {} to fewer",
            annotation::MIN_MEMBER
        )
    } else {
        String::new()
    };
    Reason::WaitingForMembers.because(count + &rest)
}

impl GangView<'_> {
    /// The owners that share a label are created one after another, and the first one's pods can come before the next
    /// owner does. So a gang that is their sum waits a moment.
    pub fn settles_at(&self, now: Timestamp) -> Timestamp {
        let is_a_sum = |member: &&Member| {
            member
                .template()
                .is_some_and(|template| template.size == Size::OfOwners)
        };
        let newest = self
            .pending
            .iter()
            .filter(|_| self.live.is_empty())
            .filter(is_a_sum)
            .map(|member| member.created)
            .max();
        let settle = timers::OWNERS_SETTLE.get();
        // A time that lies ahead is another clock's, and says nothing.
        newest
            .filter(|time| *time <= after(now, settle))
            .map_or(Timestamp::MIN, |time| after(time, settle))
    }
}

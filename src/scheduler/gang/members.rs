//! A gang as the cache has it at one moment.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use super::owners::OwnerSummary;
use super::terms::{Composition, TermsReader};
use crate::api::condition::Cause;
use crate::api::pod_group::{PodGroup, PodGroupSpec};
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::owner::Owner;
use crate::scheduler::cache::pod::{PodEntry, PodId};
use crate::scheduler::order::GangId;

/// Ray's, PyTorch's, MPI's and LeaderWorkerSet's.
const LEADING_ROLES: [&str; 4] = ["headgroup", "master", "launcher", "leader"];

#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub id: PodId,
    pub pod: &'a PodEntry,
}

impl<'a> Member<'a> {
    pub fn of(cache: &'a Cache, id: PodId) -> Self {
        Self {
            id,
            pod: &cache[id],
        }
    }
}

impl std::ops::Deref for Member<'_> {
    type Target = PodEntry;

    fn deref(&self) -> &PodEntry {
        self.pod
    }
}

/// Each role's members, in the order in which they make up its minimum.
pub(super) fn foremost_by_role<'a>(members: &[Member<'a>]) -> HashMap<&'a str, Vec<Member<'a>>> {
    let in_order = members.iter().copied().sorted_by_key(|member| {
        (
            Reverse(member.priority),
            member.tier,
            member.rank,
            &member.pod.key,
        )
    });
    in_order.into_group_map_by(|member| member.pod.role())
}

pub struct GangView<'a> {
    pub cache: &'a Cache,
    pub id: &'a GangId,
    pub all: Vec<Member<'a>>,
    /// Waiting for a node.
    pub pending: Vec<Member<'a>>,
    /// On a node, or being bound to one, and neither finished nor terminating.
    pub live: Vec<Member<'a>>,
    pub spec: Result<PodGroupSpec, Cause>,
    pub composition: Composition<'a>,
    pub(super) owners: OwnerSummary<'a>,
}

impl<'a> GangView<'a> {
    pub fn of(cache: &'a Cache, id: &'a GangId) -> Self {
        let all: Vec<_> = cache.members(id).map(|id| Member::of(cache, id)).collect();
        let (live, pending): (Vec<Member>, Vec<Member>) = all
            .iter()
            .filter(|member| member.is_active())
            .partition(|member| member.placed.is_some());
        // The newest wishes are those of the members that still wait.
        let voters = [&pending, &live]
            .into_iter()
            .find(|members| !members.is_empty())
            .unwrap_or(&all);
        let reader = TermsReader {
            cache,
            key: id.key(),
            all: &all,
        };
        let (spec, composition) = match reader.agreed(voters) {
            Ok((spec, composition)) => (Ok(spec), composition),
            Err(cause) => (Err(cause), Composition::default()),
        };
        Self {
            owners: OwnerSummary::of(cache, &all),
            cache,
            id,
            all,
            pending,
            live,
            spec,
            composition,
        }
    }

    pub fn group(&self) -> Option<&'a Arc<PodGroup>> {
        self.cache.group(self.id)
    }

    /// False for a gang of one.
    pub fn has_group(&self) -> bool {
        matches!(self.id, GangId::Group(_))
    }

    pub fn min_member(&self) -> Option<usize> {
        Some((self.spec.as_ref().ok()?.min_member as usize).max(1))
    }

    /// The minimum, with the later stages that would run now. One that has lost all its pods looks like those.
    pub(super) fn with_absent_stages(&self) -> Option<usize> {
        let later = self
            .composition
            .stages
            .iter()
            .flat_map(|stages| &stages.later);
        let absent = later
            .filter(|later| later.phases.start == 0)
            .map(|later| later.ranks.len());
        Some(absent.fold(self.min_member()?, usize::saturating_add))
    }

    /// The pods of a gang with stages that its minimum no longer counts. A run's size still does.
    pub(super) fn completed(&self) -> usize {
        let stages = self.composition.stages.as_ref();
        stages.map_or(0, |stages| stages.completed)
    }

    /// In a cluster with Queues a Job's pods queue from the Job's own start, so that an eviction does not cost its place.
    pub(super) fn job_started(&self, member: &Member) -> Option<Timestamp> {
        match self
            .cache
            .owner_of(member)
            .filter(|_| self.cache.has_queues())?
        {
            // Its second is shared with the Jobs whose pods were seen in it, and it must not pass those.
            Owner::Job(job) => job.started.filter(|time| *time < member.created),
            _ => None,
        }
    }

    pub fn is_deleting(&self) -> bool {
        self.group()
            .is_some_and(|group| group.metadata.deletion_timestamp.is_some())
    }

    /// Some of its Bindings have not been answered.
    pub fn is_binding(&self) -> bool {
        self.live.iter().any(|member| member.bound().is_none())
    }

    /// An earlier stage of it is on nodes, or has done its work.
    pub fn has_begun(&self) -> bool {
        let has_successes = || {
            self.all
                .iter()
                .any(|member| self.cache.has_succeeded(member))
        };
        !self.live.is_empty() || (self.composition.stages.is_some() && has_successes())
    }

    /// The members on nodes that no other can stand in for: those that a role needs, and one that leads or has made the others.
    pub fn irreplaceable(&self) -> HashSet<PodId> {
        let owners: HashSet<&str> = self
            .all
            .iter()
            .filter_map(|member| member.pod.owner.as_deref())
            .collect();
        let makers = self.live.iter().filter(|member| {
            owners.contains(member.uid.as_str()) || LEADING_ROLES.contains(&member.role())
        });
        let mut members: HashSet<PodId> = makers.map(|member| member.id).collect();
        if self.composition.least.is_empty() {
            return members;
        }
        let by_role = foremost_by_role(&self.live);
        for (role, least) in &self.composition.least {
            members.extend(
                by_role
                    .get(role)
                    .into_iter()
                    .flatten()
                    .take(*least)
                    .map(|member| member.id),
            );
        }
        members
    }

    /// Tells the members that its ProvisioningRequest is for. An autoscaler grows one node group for a request, so
    /// where some use accelerators, the others are left to its usual ways. So are all, once the gang is on nodes.
    pub fn provisioned_members(&self) -> impl Fn(&PodEntry) -> bool + use<> {
        let later = self
            .composition
            .stages
            .iter()
            .flat_map(|stages| &stages.later);
        let mut requests = later
            .map(|later| &later.role.usage.requests)
            .chain(self.pending.iter().map(|member| &member.pod.requests.total));
        let uses_accelerators = requests.any(|own| own.accelerators() > 0)
            || self.unclaimed().accelerators() > 0
            || self.pending.iter().any(|member| member.uses_accelerators());
        // Another's request, such as Kueue's, may name only some of the members.
        let names_another = |member: &Member| {
            let unbound = member.unbound.as_ref();
            let request = unbound.and_then(|unbound| unbound.report.provisioned_by.as_ref());
            request.is_some_and(|request| *request != self.id.key().name)
        };
        let asks = self.live.is_empty() && !self.pending.iter().any(names_another);
        move |pod| asks && (!uses_accelerators || pod.uses_accelerators())
    }

    pub fn is_over(&self) -> bool {
        let goes_on = self
            .composition
            .stages
            .as_ref()
            .is_some_and(|stages| !stages.later.is_empty())
            && self.has_begun();
        !self.all.is_empty() && self.all.iter().all(|member| member.finished()) && !goes_on
    }
}

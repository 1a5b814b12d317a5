//! A gang as the cache has it at one moment.

use std::sync::Arc;

use super::owners::OwnerSummary;
use crate::api::condition::{Cause, Reason};
use crate::api::pod_group::{PodGroup, PodGroupSpec};
use crate::api::workload::Membership;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::pod::{PodEntry, PodId};
use crate::scheduler::order::GangId;

#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub id: PodId,
    pub pod: &'a PodEntry,
}

impl std::ops::Deref for Member<'_> {
    type Target = PodEntry;

    fn deref(&self) -> &PodEntry {
        self.pod
    }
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
    pub(super) owners: OwnerSummary<'a>,
}

impl<'a> GangView<'a> {
    pub fn of(cache: &'a Cache, id: &'a GangId) -> Self {
        let all: Vec<_> = cache
            .members(id)
            .map(|id| Member {
                id,
                pod: &cache[id],
            })
            .collect();
        let (live, pending): (Vec<Member>, Vec<Member>) = all
            .iter()
            .filter(|member| member.is_active())
            .partition(|member| member.placed.is_some());
        // The newest wishes are those of the members that still wait.
        let voters = [&pending, &live]
            .into_iter()
            .find(|members| !members.is_empty())
            .unwrap_or(&all);
        let spec = agreed_spec(cache, id, voters);
        Self {
            owners: OwnerSummary::of(cache, &all),
            cache,
            id,
            all,
            pending,
            live,
            spec,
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

    pub fn is_deleting(&self) -> bool {
        self.group()
            .is_some_and(|group| group.metadata.deletion_timestamp.is_some())
    }

    /// Some of its Bindings have not been answered.
    pub fn is_binding(&self) -> bool {
        self.live.iter().any(|member| member.bound().is_none())
    }

    pub fn is_over(&self) -> bool {
        !self.all.is_empty() && self.all.iter().all(|member| member.finished())
    }
}

fn agreed_spec(cache: &Cache, id: &GangId, voters: &[Member]) -> Result<PodGroupSpec, Cause> {
    let key = id.key();
    let mut wishes = voters
        .iter()
        .filter_map(|member| Some((&member.key.name, member.membership.as_ref()?)));
    let Some((first, wish)) = wishes.next() else {
        return cache.spec_of(key, &Membership::Named(key.clone()));
    };
    let agreed = cache.spec_of(key, wish)?;
    for (other, own) in wishes {
        if !Arc::ptr_eq(own, wish) && own != wish && cache.spec_of(key, own).as_ref() != Ok(&agreed)
        {
            let (first, other) = (first.min(other), first.max(other));
            return Err(Reason::InvalidGang.because(format!("pods {first} and {other} disagree about their gang: give them the same oarlock.dev annotations")));
        }
    }
    Ok(agreed)
}

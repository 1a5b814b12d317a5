//! A gang's spec and the state of its members, read from the index.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use k8s_openapi::jiff::Timestamp;

use super::index::Index;
use super::pod::{PodEntry, PodPhase};
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::names::annotation;
use crate::api::pod_group::{PodGroup, PodGroupSpec};
use crate::api::workload::{Attempt, Membership};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum GangId {
    Group(Key),
    /// A gang of one.
    Pod(Key),
}

impl fmt::Display for GangId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Group(key) => write!(f, "gang {key}"),
            Self::Pod(key) => write!(f, "pod {key}"),
        }
    }
}

/// Exists while the gang has pods.
#[derive(Default)]
pub struct GangEntry {
    pub members: BTreeSet<Key>,
    /// Why members are waiting.
    pub verdict: Option<Cause>,
    /// Covers the time until the PodGroup's status records it.
    pub started_attempt: Option<String>,
}

#[derive(Debug, PartialEq)]
pub struct GroupEntry {
    pub spec: PodGroupSpec,
    pub queued_at: Option<Timestamp>,
    pub started_attempt: Option<String>,
    pub deleting: bool,
}

impl GroupEntry {
    pub fn of(group: &PodGroup) -> Self {
        let status = group.status.as_ref();
        Self {
            spec: group.spec.clone(),
            queued_at: status.and_then(|status| Some(status.queued_at.as_ref()?.0)),
            started_attempt: status.and_then(|status| status.started_attempt.clone()),
            deleting: group.metadata.deletion_timestamp.is_some(),
        }
    }
}

pub type Pod<'a> = (&'a Key, &'a PodEntry);

#[derive(Default)]
pub struct Census<'a> {
    pub all: Vec<Pod<'a>>,
    /// Waiting for a node.
    pub pending: Vec<Pod<'a>>,
    /// On a node, or being bound to one, and neither finished nor terminating.
    pub live: Vec<Pod<'a>>,
    /// Members that succeeded in this run of the gang, and so need no replacement.
    pub done: usize,
    /// The attempt that started the live members.
    pub started: Option<&'a Attempt>,
    /// The attempt that bound some live members and has not bound the rest.
    pub half_started: Option<&'a Attempt>,
}

impl Census<'_> {
    /// How many more members it takes to reach `minMember`.
    pub fn missing(&self, spec: &PodGroupSpec) -> usize {
        (spec.min_member as usize).saturating_sub(self.live.len() + self.done)
    }
}

impl Index {
    pub fn group(&self, id: &GangId) -> Option<&GroupEntry> {
        match id {
            GangId::Group(key) => self.groups.get(key),
            GangId::Pod(_) => None,
        }
    }

    pub fn census(&self, id: &GangId) -> Census<'_> {
        let Some(gang) = self.gangs.get(id) else { return Census::default() };
        let all: Vec<Pod> = gang.members.iter().filter_map(|key| self.pods.get_key_value(key)).collect();
        let active = all.iter().filter(|(_, pod)| !pod.finished() && !pod.terminating);
        let (live, pending): (Vec<Pod>, Vec<Pod>) = active.partition(|(_, pod)| pod.placed.is_some());

        // A hand-written group can outlast a Job, whose successes say nothing about the next one.
        let owners: BTreeSet<_> = live.iter().chain(&pending).map(|(_, pod)| &pod.owner).collect();
        let done =
            all.iter().filter(|(_, pod)| pod.phase == PodPhase::Succeeded && owners.contains(&pod.owner)).count();

        let mut bound: HashMap<&str, usize> = HashMap::new();
        for attempt in all.iter().filter_map(|(_, pod)| pod.bound()?.attempt.as_ref()) {
            *bound.entry(&attempt.id).or_default() += 1;
        }
        let recorded =
            [gang.started_attempt.as_deref(), self.group(id).and_then(|group| group.started_attempt.as_deref())];
        let whole = |attempt: &&Attempt| {
            recorded.contains(&Some(&attempt.id)) || bound.get(&*attempt.id).is_some_and(|bound| *bound >= attempt.size)
        };
        let attempts = || live.iter().filter_map(|(_, pod)| pod.placed.as_ref()?.attempt.as_ref());
        let started = attempts().find(whole);
        let half_started = attempts().next().filter(|_| started.is_none());
        Census { all, pending, live, done, started, half_started }
    }

    /// What the gang asks for. A derived gang need not wait for its PodGroup to be written.
    pub fn spec(&self, id: &GangId, census: &Census) -> Result<PodGroupSpec, Cause> {
        // The newest wishes are those of the members that still wait.
        let voters = [&census.pending, &census.live].into_iter().find(|pods| !pods.is_empty()).unwrap_or(&census.all);
        let mut wishes = voters.iter().filter_map(|(key, pod)| Some((key, pod.membership.as_ref()?)));
        let (GangId::Group(key) | GangId::Pod(key)) = id;
        let named = || {
            let missing = || Reason::PodGroupMissing.because(format!("PodGroup {key} does not exist"));
            self.group(id).map(|group| group.spec.clone()).ok_or_else(missing)
        };
        let Some((first, wish)) = wishes.next() else { return named() };
        let spec = |wish: &Membership| match wish {
            Membership::Alone => Ok(PodGroupSpec { min_member: 1, ..PodGroupSpec::default() }),
            Membership::Invalid(why) => Err(Reason::InvalidGang.because(why)),
            Membership::Named(_) => named(),
            Membership::Derived(_, template) => {
                let Some(owner) = &template.size_of else { return Ok(template.spec.clone()) };
                let size = self.owner_sizes.get(owner).ok_or_else(|| {
                    let only =
                        "is `all`, but the pod's owner is not a known Job, StatefulSet or ReplicaSet: give a number";
                    Reason::InvalidGang.because(format!("{} {only}", annotation::MIN_MEMBER))
                })?;
                Ok(PodGroupSpec { min_member: (*size).max(1), ..template.spec.clone() })
            }
        };
        let agreed = spec(wish)?;
        match wishes.find(|(_, other)| *other != wish && spec(other).as_ref() != Ok(&agreed)) {
            Some((other, _)) => Err(Reason::InvalidGang.because(format!(
                "pods {} and {} disagree about their gang: give them the same oarlock.dev annotations",
                first.name, other.name
            ))),
            None => Ok(agreed),
        }
    }
}

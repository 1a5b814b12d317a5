//! A gang's spec and the state of its members, read from the index.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::index::Cache;
use super::pod::{PodEntry, PodPhase};
use crate::api::condition::{self, Cause, DEGRADED, Reason};
use crate::api::key::Key;
use crate::api::names::{annotation, label};
use crate::api::pod_group::{PodGroup, PodGroupSpec, Reservation};
use crate::api::workload::{self, Attempt, Membership, Size, Template};

/// How far the operator's clock may be behind the API server's.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(30);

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
    /// The attempt that this process has seen to be unfinished.
    pub starting_attempt: Option<String>,
    /// Its minMember when it was last whole.
    pub whole_size: Option<usize>,
    /// Since when a started gang has lacked a member.
    pub short_since: Option<Timestamp>,
    pub reservation: Option<Reservation>,
    /// It reserves and preempts nothing before then.
    pub calm_until: Option<Timestamp>,
    /// The reason of its last Event.
    pub announced: Option<Reason>,
}

#[derive(Debug, PartialEq)]
pub struct GroupEntry {
    pub uid: String,
    /// When it was created, if by hand. A start from before that was another group's to undo.
    pub written: Option<Timestamp>,
    pub spec: PodGroupSpec,
    pub queued_at: Option<Timestamp>,
    pub started_attempt: Option<String>,
    pub degraded_since: Option<Timestamp>,
    pub deleting: bool,
}

impl GroupEntry {
    pub fn of(group: &PodGroup) -> Self {
        let status = group.status.as_ref();
        Self {
            uid: group.metadata.uid.clone().unwrap_or_default(),
            written: group
                .metadata
                .creation_timestamp
                .as_ref()
                .map(|time| time.0)
                .filter(|_| workload::label(&group.metadata, label::DERIVED).is_none()),
            spec: group.spec.clone(),
            queued_at: status.and_then(|status| Some(status.queued_at.as_ref()?.0)),
            started_attempt: status.and_then(|status| status.started_attempt.clone()),
            degraded_since: status
                .and_then(|status| condition::find(&status.conditions, DEGRADED))
                .filter(|degraded| degraded.status == "True")
                .map(|degraded| degraded.last_transition_time.0),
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
        let min = (spec.min_member as usize).max(1);
        if let Some(attempt) = self.half_started {
            // A Binding that landed late can carry an earlier attempt.
            let is_own = |pod: &PodEntry| {
                pod.phase == PodPhase::Succeeded
                    && pod.attempt().is_some_and(|own| own.id == attempt.id)
            };
            let succeeded = self.all.iter().filter(|(_, pod)| is_own(pod)).count();
            return attempt
                .size
                .min(min)
                .saturating_sub(self.live.len() + succeeded);
        }
        match self.pending.first() {
            // Enough for a whole gang have succeeded, so these are its next wave. An owner may make a smaller last one.
            Some((_, pod)) if self.live.is_empty() && self.done >= min && pod.owner.is_some() => {
                min.min(self.pending.len())
            }
            Some(_) if self.live.is_empty() => min - self.done % min,
            _ => min.saturating_sub(self.live.len() + self.done),
        }
    }
}

impl Cache {
    pub fn group(&self, id: &GangId) -> Option<&GroupEntry> {
        match id {
            GangId::Group(key) => self.groups.get(key),
            GangId::Pod(_) => None,
        }
    }

    pub fn census(&self, id: &GangId) -> Census<'_> {
        let Some(gang) = self.gangs.get(id) else {
            return Census::default();
        };
        let all: Vec<Pod> = gang
            .members
            .iter()
            .filter_map(|key| self.pods.get_key_value(key))
            .collect();
        let active = all
            .iter()
            .filter(|(_, pod)| !pod.finished() && !pod.terminating);
        let (live, pending): (Vec<Pod>, Vec<Pod>) =
            active.partition(|(_, pod)| pod.placed.is_some());

        // A hand-written group can outlast a Job, whose successes say nothing about the next one.
        let owners: BTreeSet<_> = live
            .iter()
            .chain(&pending)
            .map(|(_, pod)| &pod.owner)
            .collect();
        let attempts: BTreeSet<_> = live
            .iter()
            .filter_map(|(_, pod)| Some(&pod.attempt()?.id))
            .collect();
        let of_this_run = |pod: &PodEntry| {
            owners.contains(&pod.owner)
                || pod.attempt().is_some_and(|own| attempts.contains(&own.id))
        };
        let done = all
            .iter()
            .filter(|(_, pod)| pod.phase == PodPhase::Succeeded && of_this_run(pod))
            .count();

        // For each attempt, how many pods it has bound, and the most that any of them says it must.
        let mut bound: HashMap<&str, (usize, usize)> = HashMap::new();
        for (pod, attempt) in all
            .iter()
            .filter_map(|(_, pod)| Some((pod, pod.attempt()?)))
        {
            let (count, size) = bound.entry(&attempt.id).or_default();
            (*count, *size) = (
                *count + usize::from(pod.bound().is_some()),
                attempt.size.max(*size),
            );
        }
        let group = self.group(id);
        let recorded = [
            gang.started_attempt.as_deref(),
            group.and_then(|group| group.started_attempt.as_deref()),
        ];
        let whole = |attempt: &&Attempt| {
            let outlived_its_group = group
                .and_then(|group| group.written)
                .is_some_and(|written| written.duration_since(attempt.time) > CLOCK_SKEW);
            let complete = bound
                .get(&*attempt.id)
                .is_some_and(|(count, size)| *count > 0 && (count >= size || attempt.size == 0));
            recorded.contains(&Some(&attempt.id)) || complete || outlived_its_group
        };
        let attempts = || live.iter().filter_map(|(_, pod)| pod.attempt());
        let started = attempts().find(whole);
        let half_started = attempts()
            .min_by_key(|attempt| attempt.size)
            .filter(|_| started.is_none());
        Census {
            all,
            pending,
            live,
            done,
            started,
            half_started,
        }
    }

    /// Remembers that the gang is whole, so that losing a member later cannot look like half a start, and when it lost one.
    pub fn note_members(&mut self, id: &GangId, now: Timestamp) {
        let census = self.census(id);
        let spec = self.spec(id, &census).ok();
        let min = spec.as_ref().map_or(0, |spec| spec.min_member as usize);
        let whole = spec.is_some_and(|spec| census.missing(&spec) == 0)
            && census.live.iter().all(|(_, pod)| pod.bound().is_some());
        // Lowering minMember can finish a start.
        let started = census
            .started
            .or(census.half_started.filter(|_| whole))
            .map(|attempt| attempt.id.clone());
        let starting = census
            .half_started
            .filter(|_| min > 0)
            .map(|attempt| attempt.id.clone());
        let present = census.live.len() + census.done;
        let recorded = self.group(id).and_then(|group| group.degraded_since);
        if let Some(gang) = self.gangs.get_mut(id) {
            // The status tells of a loss under the last leader, and is otherwise behind.
            let inherited = recorded.filter(|_| gang.started_attempt.is_none());
            // Raising minMember loses no member.
            gang.whole_size = if whole { Some(min) } else { gang.whole_size };
            let short = started.is_some() && present < min.min(gang.whole_size.unwrap_or(min));
            gang.short_since = gang
                .short_since
                .or(inherited)
                .or(Some(now))
                .filter(|_| short);
            gang.starting_attempt = starting.or(gang.starting_attempt.take());
            gang.started_attempt = started.or(gang.started_attempt.take());
        }
    }

    fn fill_in(
        &self,
        key: &Key,
        Template { spec, size }: &Template,
    ) -> Result<PodGroupSpec, Cause> {
        match size {
            Size::Given => Ok(spec.clone()),
            Size::OfOwner(owner) => {
                let only = "is `all`, but the pod's owner is not a known Job, StatefulSet or ReplicaSet: give a number";
                let size = self.owner_sizes.get(owner).ok_or_else(|| {
                    Reason::InvalidGang.because(format!("{} {only}", annotation::MIN_MEMBER))
                })?;
                Ok(PodGroupSpec {
                    min_member: (*size).max(1),
                    ..spec.clone()
                })
            }
            Size::OfForeignGroup(name) => {
                let missing = || {
                    Reason::PodGroupMissing.because(format!(
                        "the scheduling.x-k8s.io PodGroup {name} does not exist"
                    ))
                };
                let foreign = &self.foreign_groups.get(key).ok_or_else(missing)?.spec;
                Ok(PodGroupSpec {
                    min_member: foreign.min_member.unwrap_or(1).max(1).unsigned_abs(),
                    min_resources: foreign.min_resources.clone().unwrap_or_default(),
                    schedule_timeout_seconds: foreign
                        .schedule_timeout_seconds
                        .filter(|seconds| *seconds > 0)
                        .map(i32::unsigned_abs),
                    ..spec.clone()
                })
            }
        }
    }

    /// What one member of the gang `key` says that it is.
    pub fn wish(&self, key: &Key, wish: &Membership) -> Result<PodGroupSpec, Cause> {
        let missing = || Reason::PodGroupMissing.because(format!("PodGroup {key} does not exist"));
        match wish {
            Membership::Alone => Ok(PodGroupSpec {
                min_member: 1,
                ..PodGroupSpec::default()
            }),
            Membership::Invalid(why) => Err(Reason::InvalidGang.because(why)),
            Membership::Named(_) => self
                .groups
                .get(key)
                .map(|group| group.spec.clone())
                .ok_or_else(missing),
            Membership::Derived(key, template) => self.fill_in(key, template),
        }
    }

    /// What the gang asks for. A derived gang need not wait for its PodGroup to be written.
    pub fn spec(&self, id: &GangId, census: &Census) -> Result<PodGroupSpec, Cause> {
        // The newest wishes are those of the members that still wait.
        let voters = [&census.pending, &census.live]
            .into_iter()
            .find(|pods| !pods.is_empty())
            .unwrap_or(&census.all);
        let mut wishes = voters
            .iter()
            .filter_map(|(key, pod)| Some((key, pod.membership.as_ref()?)));
        let (GangId::Group(key) | GangId::Pod(key)) = id;
        let Some((first, wish)) = wishes.next() else {
            return self.wish(key, &Membership::Named(key.clone()));
        };
        let spec = |wish: &Membership| self.wish(key, wish);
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

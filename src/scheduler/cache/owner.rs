//! What the workloads that own pods say about their size and their progress.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use k8s_openapi::api::apps::v1::{ReplicaSet, StatefulSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::jiff::Timestamp;

use crate::api::key::Key;
use crate::api::workload;
use crate::scheduler::collections::{enlist, tally};
use crate::scheduler::order::GangId;

#[derive(Clone, Debug, PartialEq)]
pub enum Owner {
    Job(JobProgress),
    /// A StatefulSet, or a ReplicaSet that no Deployment controls.
    Replicas(usize),
    Revision(Revision),
    DaemonSet,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct JobProgress {
    /// How many pods it runs at once.
    pub size: usize,
    pub completions: usize,
    /// The completions that need no more pods: successes, and indexes that have failed for good.
    pub finished: usize,
    pub indexed: bool,
    /// When it was created, or last resumed.
    pub started: Option<Timestamp>,
    pub deadline_seconds: Option<u32>,
    /// It is suspended, has ended, or is being deleted.
    pub is_stopped: bool,
}

/// A Deployment's ReplicaSet.
#[derive(Clone, Debug, PartialEq)]
pub struct Revision {
    /// The Deployment's UID.
    pub deployment: String,
    pub number: u64,
    pub replicas: usize,
    /// The Deployment's replicas, which a rollout reaches step by step.
    pub desired: usize,
}

fn amount(number: i32) -> usize {
    number.try_into().unwrap_or(0)
}

/// How many indexes a list such as `1,3-5` has.
fn count_indexes(list: &str) -> usize {
    let length = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        last.parse::<usize>()
            .ok()?
            .checked_sub(first.parse().ok()?)?
            .checked_add(1)
    };
    list.split(',')
        .filter_map(length)
        .fold(0, usize::saturating_add)
}

impl Owner {
    pub fn of_job(job: Job) -> Option<Self> {
        let (spec, status) = (job.spec?, job.status.unwrap_or_default());
        let mut conditions = status.conditions.iter().flatten();
        let endings = ["Complete", "Failed", "FailureTarget"];
        let is_stopped = conditions
            .any(|own| own.status == "True" && endings.contains(&&*own.type_))
            || spec.suspend == Some(true)
            || job.metadata.deletion_timestamp.is_some();
        let parallelism = amount(spec.parallelism.unwrap_or(1));
        let completions = spec.completions.map_or(parallelism, amount);
        let uncounted = status
            .uncounted_terminated_pods
            .and_then(|pods| pods.succeeded)
            .map_or(0, |uids| uids.len());
        let failed_for_good = status.failed_indexes.as_deref().map_or(0, count_indexes);
        Some(Self::Job(JobProgress {
            size: parallelism.min(completions),
            completions,
            finished: (amount(status.succeeded.unwrap_or(0)) + uncounted)
                .saturating_add(failed_for_good),
            indexed: spec.completion_mode.as_deref() == Some("Indexed"),
            started: status.start_time.map(|time| time.0),
            deadline_seconds: spec.active_deadline_seconds.and_then(workload::seconds),
            is_stopped,
        }))
    }

    #[allow(
        clippy::needless_pass_by_value,
        reason = "each kind's watch hands its object over"
    )]
    pub fn of_stateful_set(set: StatefulSet) -> Option<Self> {
        Some(Self::Replicas(amount(set.spec.replicas?)))
    }

    #[allow(
        clippy::needless_pass_by_value,
        reason = "each kind's watch hands its object over"
    )]
    pub fn of_replica_set(set: ReplicaSet) -> Option<Self> {
        let replicas = amount(set.spec.replicas?);
        let revision = || {
            Some(Revision {
                deployment: workload::controller_uid(&set.metadata)?.into(),
                number: workload::annotation(&set.metadata, "deployment.kubernetes.io/revision")?
                    .parse()
                    .ok()?,
                desired: amount(
                    workload::annotation(
                        &set.metadata,
                        "deployment.kubernetes.io/desired-replicas",
                    )?
                    .parse()
                    .ok()?,
                ),
                replicas,
            })
        };
        Some(revision().map_or(Self::Replicas(replicas), Self::Revision))
    }

    /// Whether it would replace a pod that has gone.
    pub fn makes_pods(&self) -> bool {
        match self {
            Self::Job(job) => !job.is_stopped,
            Self::Replicas(replicas) | Self::Revision(Revision { replicas, .. }) => *replicas > 0,
            Self::DaemonSet => true,
        }
    }

    /// What `min-member: all` stands for.
    pub fn size(&self) -> Option<usize> {
        match self {
            Self::Job(job) => Some(job.size),
            Self::Replicas(replicas) => Some(*replicas),
            Self::Revision(revision) => Some(revision.desired),
            Self::DaemonSet => None,
        }
    }
}

#[derive(Default)]
pub(super) struct Owners {
    /// With their namespaces, by UID.
    by_uid: HashMap<String, (String, Owner)>,
    /// The UIDs of each Deployment's ReplicaSets.
    revisions: HashMap<String, BTreeSet<String>>,
    /// For each owner, how many of its pods each gang has.
    gangs: HashMap<String, BTreeMap<GangId, usize>>,
    /// The gang that an owner's template names, and the other way round.
    adds_to: HashMap<String, Key>,
    declared: HashMap<Key, BTreeSet<String>>,
}

impl Owners {
    /// A pod's author can name any UID, but only an object of its own namespace can own it.
    pub fn get(&self, namespace: &str, uid: &str) -> Option<&Owner> {
        self.by_uid
            .get(uid)
            .filter(|(own, _)| own == namespace)
            .map(|(_, owner)| owner)
    }

    pub fn revisions(&self, deployment: &str) -> impl Iterator<Item = &String> + use<'_> {
        self.revisions.get(deployment).into_iter().flatten()
    }

    pub fn gangs(&self, uid: &str) -> impl Iterator<Item = &GangId> + use<'_> {
        self.gangs.get(uid).into_iter().flat_map(BTreeMap::keys)
    }

    /// Returns the gangs that the change concerns.
    pub fn set(&mut self, namespace: &str, uid: &str, owner: Option<Owner>) -> Vec<GangId> {
        if self.get(namespace, uid) == owner.as_ref() {
            return Vec::new();
        }
        let mut concerned = BTreeSet::from([uid.to_owned()]);
        if let Some((_, Owner::Revision(old))) = self.by_uid.remove(uid)
            && let Some(siblings) = self.revisions.get_mut(&old.deployment)
        {
            siblings.remove(uid);
            concerned.extend(siblings.iter().cloned());
            if siblings.is_empty() {
                self.revisions.remove(&old.deployment);
            }
        }
        if let Some(Owner::Revision(new)) = &owner {
            let siblings = self.revisions.entry(new.deployment.clone()).or_default();
            concerned.extend(siblings.iter().cloned());
            siblings.insert(uid.into());
        }
        if let Some(owner) = owner {
            self.by_uid.insert(uid.into(), (namespace.into(), owner));
        }
        concerned
            .iter()
            .flat_map(|uid| self.gangs(uid))
            .cloned()
            .chain(self.adds_to.get(uid).cloned().map(GangId::Group))
            .collect()
    }

    pub fn declared(&self, gang: &Key) -> impl Iterator<Item = &String> + use<'_> {
        self.declared.get(gang).into_iter().flatten()
    }

    /// Returns the gangs that the change concerns.
    pub fn declare(&mut self, uid: &str, gang: Option<Key>) -> Vec<GangId> {
        if self.adds_to.get(uid) == gang.as_ref() {
            return Vec::new();
        }
        let old = self.adds_to.remove(uid);
        if let Some(old) = &old {
            enlist(&mut self.declared, old, uid.to_owned(), false);
        }
        if let Some(new) = &gang {
            enlist(&mut self.declared, new, uid.to_owned(), true);
            self.adds_to.insert(uid.into(), new.clone());
        }
        old.into_iter().chain(gang).map(GangId::Group).collect()
    }

    pub fn count_member(&mut self, uid: &str, gang: &GangId, present: bool) {
        let gangs = self.gangs.entry(uid.into()).or_default();
        tally(gangs, gang.clone(), present);
        if gangs.is_empty() {
            self.gangs.remove(uid);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_jobs_progress_counts_successes_that_are_not_yet_summed_and_indexes_that_failed_for_good() {
        let status = json!({"succeeded": 2, "uncountedTerminatedPods": {"succeeded": ["a"]}, "failedIndexes": "1,5-7"});
        let job = json!({"spec": {"parallelism": 4, "completions": 12, "template": {}}, "status": status});
        let expected = JobProgress {
            size: 4,
            completions: 12,
            finished: 7,
            indexed: false,
            ..JobProgress::default()
        };
        assert_eq!(
            Owner::of_job(from_value(job).unwrap()),
            Some(Owner::Job(expected))
        );
    }
}

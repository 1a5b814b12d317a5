//! What the owners of a gang's unfinished members say about its size and its progress.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::members::Member;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::owner::{JobProgress, Owner, Revision};

#[derive(Default)]
pub struct OwnerSummary<'a> {
    /// By UID.
    pub jobs: BTreeMap<&'a str, OwningJob>,
    /// Set when all of them are of one revision of a Deployment.
    pub revision: Option<&'a Revision>,
}

pub struct OwningJob {
    pub progress: JobProgress,
    pub has_live_members: bool,
}

impl OwningJob {
    pub fn has_waves(&self) -> bool {
        self.progress.completions > self.progress.size
    }
}

impl<'a> OwnerSummary<'a> {
    pub fn of(cache: &'a Cache, members: &[Member<'a>]) -> Self {
        let mut summary = Self::default();
        let mut successes: BTreeMap<&str, usize> = BTreeMap::new();
        // Each owner, with one of its members and whether any of them is on a node.
        let mut active: BTreeMap<Option<&str>, (Member, bool)> = BTreeMap::new();
        for &member in members {
            let owner = member.pod.owner.as_deref();
            if member.is_active() {
                active.entry(owner).or_insert((member, false)).1 |= member.placed.is_some();
            } else if cache.has_succeeded(member.pod)
                && let Some(owner) = owner
            {
                *successes.entry(owner).or_default() += 1;
            }
        }
        for (uid, &(member, has_live_members)) in &active {
            match (uid, cache.owner_of(member.pod)) {
                (Some(uid), Some(Owner::Job(progress))) => {
                    // A Job makes its next pods before it records the successes that made room for them.
                    let finished = progress
                        .finished
                        .max(successes.get(uid).copied().unwrap_or(0));
                    summary.jobs.insert(
                        uid,
                        OwningJob {
                            progress: JobProgress {
                                finished,
                                ..*progress
                            },
                            has_live_members,
                        },
                    );
                }
                (_, Some(Owner::Revision(revision))) if active.len() == 1 => {
                    summary.revision = Some(revision);
                }
                _ => {}
            }
        }
        summary
    }

    /// `min`, less the members that the Jobs will never make again because their work is done.
    pub fn target(&self, min: usize) -> usize {
        let left = |job: &OwningJob| {
            job.progress.size.min(
                job.progress
                    .completions
                    .saturating_sub(job.progress.finished),
            )
        };
        let wanted: usize = self.jobs.values().map(left).sum();
        min.min(wanted + min.saturating_sub(self.size()))
    }

    /// How many pods the Jobs run at once.
    pub fn size(&self) -> usize {
        self.jobs.values().map(|job| job.progress.size).sum()
    }

    pub fn finished(&self) -> usize {
        self.jobs
            .values()
            .map(|job| job.progress.finished)
            .fold(0, usize::saturating_add)
    }

    pub fn finished_without_waves(&self) -> usize {
        let jobs = self.jobs.values().filter(|job| !job.has_waves());
        jobs.map(|job| job.progress.finished)
            .fold(0, usize::saturating_add)
    }

    /// The gang's only Job, if it is indexed and each of its waves is a whole gang.
    pub fn job_in_step(&self, min: usize) -> Option<&OwningJob> {
        let job = self.jobs.values().exactly_one().ok()?;
        (job.has_waves() && job.progress.indexed && job.progress.size <= min).then_some(job)
    }

    pub fn has_waves(&self) -> bool {
        self.jobs.values().any(OwningJob::has_waves)
    }
}

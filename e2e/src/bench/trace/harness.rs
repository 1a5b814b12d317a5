//! Runs a trace's jobs on nodes of eight GPUs, wherever and whenever a scheduler starts them. Times are seconds.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde::Deserialize;

pub const NODE_GPUS: u32 = 8;
/// An evicted job goes back to its last checkpoint, and needs some time to load it.
const CHECKPOINT: i64 = 1800;
const RESTART: i64 = 60;
/// A scheduler that starts nothing for this long, with no job left to come or to end, has lost one.
const PATIENCE: i64 = 86_400;

#[derive(Clone, Deserialize)]
pub struct Job {
    pub submit_s: i64,
    pub duration_s: i64,
    pub gpus: u32,
    pub tenant: String,
}

impl Job {
    pub fn pods(&self) -> usize {
        self.gpus.div_ceil(NODE_GPUS) as usize
    }

    pub fn gpus_of_a_pod(&self) -> u32 {
        self.gpus / self.gpus.div_ceil(NODE_GPUS)
    }
}

/// What it would take to finish a job that starts now.
#[derive(Clone, Copy, Default)]
pub struct Remaining {
    pub restart: i64,
    pub work: i64,
}

/// Jobs are named by their places in the trace, and nodes by number.
#[derive(Default)]
pub struct Progress {
    pub now: i64,
    pub started: Vec<(usize, Vec<usize>)>,
    pub evicted: Vec<usize>,
    pub expected: Vec<(usize, i64)>,
}

pub trait Scheduler {
    /// For a new job, and for one that was evicted.
    fn submit(&mut self, job: usize, remaining: Remaining) -> Result<()>;

    fn finish(&mut self, job: usize) -> Result<()>;

    /// It comes back early when it has started or evicted a job.
    fn run_until(&mut self, time: i64) -> Result<Progress>;
}

#[derive(Clone, Default)]
pub struct Record {
    remaining: Remaining,
    /// When its present run began, and on which nodes.
    running: Option<(i64, Vec<usize>)>,
    pub first_start: Option<i64>,
    /// The first start that was foretold before that.
    pub expected_start: Option<i64>,
    pub end: i64,
}

#[derive(Default)]
pub struct Outcome {
    pub records: Vec<Record>,
    pub evictions: u32,
    /// GPU-seconds of work that was kept, up to the last submission.
    pub kept: i64,
    /// GPU-seconds that went to restarts and to work that no checkpoint had.
    pub lost: i64,
}

struct Cluster<'a> {
    jobs: &'a [Job],
    free: Vec<u32>,
    ends: BTreeSet<(i64, usize)>,
    now: i64,
    outcome: Outcome,
}

pub fn replay(jobs: &[Job], nodes: usize, scheduler: &mut dyn Scheduler) -> Result<Outcome> {
    let mut cluster = Cluster {
        jobs,
        free: vec![NODE_GPUS; nodes],
        ends: BTreeSet::new(),
        now: 0,
        outcome: Outcome::default(),
    };
    let mut unfinished = jobs.len();
    while unfinished > 0 {
        while let Some(&(end, job)) = cluster.ends.first()
            && end <= cluster.now
        {
            cluster.stop(job, true)?;
            scheduler.finish(job)?;
            unfinished -= 1;
        }
        let records = &mut cluster.outcome.records;
        while let Some(job) = jobs.get(records.len())
            && job.submit_s <= cluster.now
        {
            let remaining = Remaining {
                restart: 0,
                work: job.duration_s,
            };
            scheduler.submit(records.len(), remaining)?;
            records.push(Record {
                remaining,
                ..Record::default()
            });
        }
        let arrival = jobs.get(records.len()).map(|job| job.submit_s);
        let end = cluster.ends.first().map(|(end, _)| *end);
        let next = arrival.into_iter().chain(end).min();
        let progress = scheduler.run_until(next.unwrap_or(cluster.now + PATIENCE))?;
        let is_alive = next.is_some() || unfinished == 0 || !progress.started.is_empty();
        ensure!(is_alive, "{unfinished} jobs never start");
        cluster.follow(progress, scheduler)?;
    }
    Ok(cluster.outcome)
}

impl Cluster<'_> {
    fn follow(&mut self, progress: Progress, scheduler: &mut dyn Scheduler) -> Result<()> {
        self.now = progress.now;
        for (job, time) in progress.expected {
            let record = &mut self.outcome.records[job];
            if record.first_start.is_none() {
                record.expected_start.get_or_insert(time);
            }
        }
        for (job, nodes) in progress.started {
            self.start(job, nodes)?;
        }
        for job in progress.evicted {
            self.stop(job, false)?;
            self.outcome.evictions += 1;
            scheduler.submit(job, self.outcome.records[job].remaining)?;
        }
        Ok(())
    }

    fn start(&mut self, id: usize, nodes: Vec<usize>) -> Result<()> {
        let (job, record) = (&self.jobs[id], &mut self.outcome.records[id]);
        ensure!(
            nodes.len() == job.pods() && record.running.is_none(),
            "job {id} starts in part, or twice"
        );
        for &node in &nodes {
            ensure!(
                self.free[node] >= job.gpus_of_a_pod(),
                "job {id} overfills node {node}"
            );
            self.free[node] -= job.gpus_of_a_pod();
        }
        record.first_start.get_or_insert(self.now);
        record.end = self.now + record.remaining.restart + record.remaining.work;
        record.running = Some((self.now, nodes));
        self.ends.insert((record.end, id));
        Ok(())
    }

    fn stop(&mut self, id: usize, is_done: bool) -> Result<()> {
        let (job, record) = (&self.jobs[id], &mut self.outcome.records[id]);
        let Some((start, nodes)) = record.running.take() else {
            anyhow::bail!("job {id} is evicted while it waits");
        };
        self.ends.remove(&(record.end, id));
        for node in nodes {
            self.free[node] += job.gpus_of_a_pod();
        }
        let began_work = start + record.remaining.restart;
        let worked = (self.now - began_work).max(0);
        let saved = if is_done {
            worked
        } else {
            worked - worked % CHECKPOINT
        };
        let last_submission = self.jobs.last().map_or(0, |last| last.submit_s);
        let gpus = i64::from(job.gpus);
        self.outcome.kept += gpus * (last_submission - began_work).clamp(0, saved);
        self.outcome.lost += gpus * (self.now - start - saved);
        record.remaining = Remaining {
            restart: RESTART,
            work: record.remaining.work - saved,
        };
        Ok(())
    }
}

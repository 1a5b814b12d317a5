//! How long the jobs of a multi-tenant trace wait, under the product's queues and under two textbook policies.

#![allow(
    clippy::cast_precision_loss,
    reason = "seconds and counts of one trace"
)]

mod harness;
mod models;
mod product;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};

pub use self::harness::Job;
use self::harness::{NODE_GPUS, Outcome, Record, replay};
use self::models::Model;
use self::product::Product;
use super::read_csv;

/// The folder with `jobs.csv` and `tenants.csv`.
const TRACE: &str = "OARLOCK_E2E_JOB_TRACE";
/// A tenant is worse off when its mean wait is this many minutes above that on nodes of its own.
const WORSE: f64 = 5.0;

#[derive(Clone, Copy, Debug)]
pub enum Policy {
    Partitions,
    EasyBackfill,
    /// With run times that are declared so many times too long, or with none.
    Oarlock(Option<i64>),
    /// The same with its expected starts, which make the replay three times as long.
    OarlockWithForecasts(i64),
}

pub struct Trace {
    /// In the order of their submission.
    pub jobs: Vec<Job>,
    pub quotas: BTreeMap<String, u32>,
}

/// Times are minutes.
#[derive(Debug)]
pub struct Score {
    pub mean_wait: f64,
    mean_wait_on_several_nodes: f64,
    /// Of the jobs that their tenant's quota covered when they came, with all its other unfinished jobs.
    pub p99_start_in_quota: f64,
    mean_wait_by_tenant: Vec<f64>,
    evictions_of_100_jobs: f64,
    work_lost: f64,
    utilisation: f64,
    /// How much later than it came each foretold start was expected.
    forecast_errors: Vec<f64>,
    /// How many jobs waited a minute or more for their first start.
    waited: usize,
}

pub fn run() -> Result<()> {
    let Some(folder) = std::env::var_os(TRACE) else {
        println!("\nSKIPPED the replay of jobs, as {TRACE} is not set.");
        return Ok(());
    };
    let mut trace = Trace {
        jobs: read_csv(&Path::new(&folder).join("jobs.csv"))?,
        quotas: read_csv(&Path::new(&folder).join("tenants.csv"))?
            .into_iter()
            .collect(),
    };
    trace.jobs.sort_by_key(|job| job.submit_s);
    println!(
        "\nA replay of {} jobs of {} tenants; times in minutes",
        trace.jobs.len(),
        trace.quotas.len()
    );
    trace.compare(&[
        Policy::EasyBackfill,
        Policy::OarlockWithForecasts(3),
        Policy::Oarlock(None),
    ])?;
    println!("Overloaded, with the submissions 0.8 times as far apart");
    trace
        .jobs
        .iter_mut()
        .for_each(|job| job.submit_s = job.submit_s * 4 / 5);
    trace.compare(&[Policy::Oarlock(Some(3))])
}

fn minutes(seconds: i64) -> f64 {
    seconds as f64 / 60.0
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}

fn percentile(values: impl Iterator<Item = f64>, percent: usize) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values
        .get(values.len() * percent / 100)
        .copied()
        .unwrap_or(f64::NAN)
}

impl Trace {
    fn compare(&self, policies: &[Policy]) -> Result<()> {
        let alone = self.score(Policy::Partitions)?;
        alone.print(Policy::Partitions, &alone);
        std::thread::scope(|scope| {
            let start = |&policy| (policy, scope.spawn(move || self.score(policy)));
            for (policy, thread) in policies.iter().map(start).collect::<Vec<_>>() {
                thread
                    .join()
                    .ok()
                    .context("the replay panicked")??
                    .print(policy, &alone);
            }
            Ok(())
        })
    }

    pub fn score(&self, policy: Policy) -> Result<Score> {
        let (jobs, gpus) = (&self.jobs[..], self.quotas.values().sum::<u32>());
        let nodes = (gpus / NODE_GPUS) as usize;
        let product = |times, forecasts| Product::start(jobs, &self.quotas, times, forecasts);
        let Outcome {
            records,
            evictions,
            kept,
            lost,
        } = match policy {
            Policy::Partitions => replay(jobs, nodes, &mut Model::partitions(jobs, &self.quotas)),
            Policy::EasyBackfill => replay(jobs, nodes, &mut Model::easy_backfill(jobs, nodes)),
            Policy::Oarlock(times) => replay(jobs, nodes, &mut product(times, false)?),
            Policy::OarlockWithForecasts(times) => {
                replay(jobs, nodes, &mut product(Some(times), true)?)
            }
        }?;
        // It includes the time and the work that evictions cost.
        let mean_wait = |counts: &dyn Fn(&Job) -> bool| {
            let own = jobs.iter().zip(&records).filter(|(job, _)| counts(job));
            mean(own.map(|(job, record)| minutes(record.end - job.submit_s - job.duration_s)))
        };
        let to_start =
            |at: usize| minutes(records[at].first_start.unwrap_or(0) - jobs[at].submit_s);
        let error = |record: &Record| Some(minutes(record.expected_start? - record.first_start?));
        let work: i64 = jobs
            .iter()
            .map(|job| i64::from(job.gpus) * job.duration_s)
            .sum();
        let span = jobs.last().map_or(0, |last| last.submit_s);
        Ok(Score {
            mean_wait: mean_wait(&|_| true),
            mean_wait_on_several_nodes: mean_wait(&|job| job.pods() > 1),
            p99_start_in_quota: percentile(self.in_quota(&records).into_iter().map(to_start), 99),
            mean_wait_by_tenant: self
                .quotas
                .keys()
                .map(|own| mean_wait(&|job| job.tenant == *own))
                .collect(),
            evictions_of_100_jobs: f64::from(evictions) * 100.0 / jobs.len() as f64,
            work_lost: lost as f64 / work as f64,
            utilisation: kept as f64 / (span * i64::from(gpus)) as f64,
            forecast_errors: records.iter().filter_map(error).collect(),
            waited: (0..jobs.len()).filter(|at| to_start(*at) >= 1.0).count(),
        })
    }

    fn in_quota(&self, records: &[Record]) -> Vec<usize> {
        let (mut unfinished, mut found) = (BTreeMap::<&str, Vec<usize>>::new(), Vec::new());
        for (at, job) in self.jobs.iter().enumerate() {
            let own = unfinished.entry(&job.tenant).or_default();
            own.retain(|other| records[*other].end > job.submit_s);
            own.push(at);
            let asked: u32 = own.iter().map(|other| self.jobs[*other].gpus).sum();
            found.extend((Some(&asked) <= self.quotas.get(&job.tenant)).then_some(at));
        }
        found
    }
}

impl Score {
    pub fn tenants_worse_off(&self, alone: &Self) -> usize {
        let both = self
            .mean_wait_by_tenant
            .iter()
            .zip(&alone.mean_wait_by_tenant);
        both.filter(|(own, alone)| **own > **alone + WORSE).count()
    }

    fn print(&self, policy: Policy, alone: &Self) {
        let name = match policy {
            Policy::Partitions => "each tenant on its own nodes".into(),
            Policy::EasyBackfill => "EASY backfill with exact run times".into(),
            Policy::Oarlock(Some(times)) | Policy::OarlockWithForecasts(times) => {
                format!("Oarlock, run times declared {times} times too long")
            }
            Policy::Oarlock(None) => "Oarlock, no run times".into(),
        };
        println!(
            "  {name}: mean wait {:.1}, on several nodes {:.0}; p99 start within quota {:.1}; {} tenants worse off; \
             {:.1} evictions for 100 jobs, {:.2}% of the work lost; {:.1}% of the GPUs used",
            self.mean_wait,
            self.mean_wait_on_several_nodes,
            self.p99_start_in_quota,
            self.tenants_worse_off(alone),
            self.evictions_of_100_jobs,
            self.work_lost * 100.0,
            self.utilisation * 100.0,
        );
        let errors = &self.forecast_errors;
        if !errors.is_empty() {
            let [median, p90] =
                [50, 90].map(|percent| percentile(errors.iter().map(|own| own.abs()), percent));
            println!(
                "    {} jobs waited a minute or more, and {} were given an expectedStart. The first was off by {median:.0} at \
                 the median and {p90:.0} at p90, and {:.0}% started no later than it",
                self.waited,
                errors.len(),
                mean(errors.iter().map(|own| f64::from(*own > -1.0))) * 100.0,
            );
        }
    }
}

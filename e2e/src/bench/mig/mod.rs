//! How many compute slices are in use when MIG instances are cut on demand, against a fixed layout and against first fit.

#![allow(
    clippy::cast_precision_loss,
    clippy::cast_possible_truncation,
    reason = "counts and seconds of a simulation"
)]

mod models;
mod product;

use std::collections::BTreeSet;

use anyhow::Result;
use oarlock_hardware::mig::{PROFILES, Profile};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use self::models::Model;
use self::product::Product;

const NODE_GPUS: usize = 8;
const GPU_SLICES: u32 = 7;
const DEMAND: f64 = 1.3;
const MEAN_RUN_SECONDS: f64 = 1800.0;
/// A pod that has waited for so long gives up. That is before the core would reserve room for it, which no model does.
const PATIENCE: i64 = 240;
const WARM_UP: i64 = 3600;

/// The percentage of the pods that ask for each of 1g, 2g, 3g, 4g and 7g.
pub const MIXES: [(&str, [u32; 5]); 3] = [
    ("mostly small", [60, 25, 10, 3, 2]),
    ("even", [20, 20, 20, 20, 20]),
    ("mostly large", [10, 15, 30, 25, 20]),
];

/// Those that the mixes have.
fn profiles() -> &'static [Profile] {
    &PROFILES[..5]
}

#[derive(Clone, Copy)]
struct Task {
    /// An index into the profiles.
    profile: usize,
    arrives: i64,
    runs_for: i64,
}

/// The oldest pod that fits starts first. Each pod is known by its index.
trait Scheduler {
    fn submit(&mut self, pod: usize, task: Task) -> Result<()>;
    /// It has ended, or has given up.
    fn remove(&mut self, pod: usize) -> Result<()>;
    /// The pods that start at this time.
    fn start(&mut self, now: i64) -> Result<Vec<usize>>;
}

pub struct Workload {
    tasks: Vec<Task>,
    gpus: usize,
    end: i64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    /// The percentage of the compute slices that was in use, on average.
    pub in_use: f64,
    /// The percentage of the pods for 4g and 7g that started.
    pub large_started: f64,
}

impl Workload {
    /// Arrivals and run times are exponential.
    pub fn new(mix: [u32; 5], nodes: usize, hours: i64, seed: u64) -> Self {
        let (mut random, gpus, end) =
            (StdRng::seed_from_u64(seed), nodes * NODE_GPUS, hours * 3600);
        let deck: Vec<usize> = (0..5).flat_map(|at| vec![at; mix[at] as usize]).collect();
        let mean_slices = deck
            .iter()
            .map(|at| f64::from(profiles()[*at].slices))
            .sum::<f64>()
            / 100.0;
        let gap = mean_slices * MEAN_RUN_SECONDS / (DEMAND * gpus as f64 * f64::from(GPU_SLICES));
        let (mut tasks, mut time) = (Vec::new(), 0.0);
        while (time as i64) < end {
            tasks.push(Task {
                profile: deck[random.random_range(0..deck.len())],
                arrives: time as i64,
                runs_for: 1 + (-MEAN_RUN_SECONDS * (1.0 - random.random::<f64>()).ln()) as i64,
            });
            time -= gap * (1.0 - random.random::<f64>()).ln();
        }
        Self { tasks, gpus, end }
    }

    fn play(&self, scheduler: &mut dyn Scheduler) -> Result<Outcome> {
        let (mut next, mut leaving) = (0, BTreeSet::<(i64, usize)>::new());
        let (mut slice_seconds, mut large_started) = (0, 0);
        let is_large = |task: &Task| profiles()[task.profile].slices >= 4;
        loop {
            let arrival = self.tasks.get(next).map(|task| task.arrives);
            let times = arrival
                .into_iter()
                .chain(leaving.first().map(|(time, _)| *time));
            let Some(now) = times.min().filter(|now| *now < self.end) else {
                break;
            };
            // The clock moves first, so that all of this moment's changes are seen together.
            scheduler
                .start(now)?
                .into_iter()
                .try_for_each(|pod| anyhow::bail!("pod {pod} started late"))?;
            for (_, pod) in leaving.extract_if(..(now + 1, 0), |_| true) {
                scheduler.remove(pod)?;
            }
            while let Some(task) = self.tasks.get(next).filter(|task| task.arrives == now) {
                scheduler.submit(next, *task)?;
                leaving.insert((now + PATIENCE, next));
                next += 1;
            }
            for pod in scheduler.start(now)? {
                let task = self.tasks[pod];
                leaving.remove(&(task.arrives + PATIENCE, pod));
                leaving.insert((now + task.runs_for, pod));
                let seconds = (now + task.runs_for).min(self.end) - now.max(WARM_UP);
                slice_seconds += seconds.max(0) * i64::from(profiles()[task.profile].slices);
                large_started += usize::from(is_large(&task));
            }
        }
        let capacity = self.gpus as f64 * f64::from(GPU_SLICES) * (self.end - WARM_UP) as f64;
        let large = self.tasks.iter().filter(|task| is_large(task)).count();
        Ok(Outcome {
            in_use: 100.0 * slice_seconds as f64 / capacity,
            large_started: 100.0 * large_started as f64 / large as f64,
        })
    }

    /// It fails if the core ever gives a pod a place that is not legal.
    pub fn on_demand(&self) -> Result<Outcome> {
        self.play(&mut Product::start(self.gpus / NODE_GPUS)?)
    }

    pub fn first_fit(&self) -> Result<Outcome> {
        self.play(&mut Model::first_fit(self.gpus))
    }

    /// Of all the layouts that every GPU could have, the one that does best on this very workload.
    pub fn best_layout(&self) -> Result<(Outcome, String)> {
        let mut best = (Outcome::default(), String::new());
        for layout in models::layouts() {
            let outcome = self.play(&mut Model::fixed(self.gpus, &layout))?;
            if outcome.in_use > best.0.in_use {
                let names: Vec<_> = layout
                    .iter()
                    .map(|(at, _)| &profiles()[*at].name[..2])
                    .collect();
                best = (outcome, names.join(" "));
            }
        }
        Ok(best)
    }
}

pub fn run() -> Result<()> {
    const SEEDS: u64 = 5;
    println!(
        "MIG: the compute slices in use at 130% demand, and in brackets the pods for 4g and 7g that start"
    );
    for (name, mix) in MIXES {
        let mut sums = [Outcome::default(); 3];
        for seed in 0..SEEDS {
            let workload = Workload::new(mix, super::sized(40).max(10) as usize / 10, 24, seed);
            let (fixed, layout) = workload.best_layout()?;
            let outcomes = [workload.on_demand()?, workload.first_fit()?, fixed];
            println!("{name}, seed {seed}: {} ({layout})", row(outcomes));
            for (sum, own) in sums.iter_mut().zip(outcomes) {
                sum.in_use += own.in_use / SEEDS as f64;
                sum.large_started += own.large_started / SEEDS as f64;
            }
        }
        println!("{name}, mean: {}", row(sums));
    }
    Ok(())
}

fn row(outcomes: [Outcome; 3]) -> String {
    let [own, first, fixed] =
        outcomes.map(|own| format!("{:.1}% ({:.0}%)", own.in_use, own.large_started));
    format!("Oarlock {own}, first fit {first}, best fixed layout {fixed}")
}

//! The long run, which looks for leaks.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rand::SeedableRng;
use rand::rngs::StdRng;

use super::workload::Workload;
use super::world::World;
use super::{STEP, pass};
use crate::bench::median;
use crate::rig::process::Process;

const WATCHED: [&str; 3] = ["operator", "agent", "keeper"];

#[derive(Clone, Copy)]
struct Footprint {
    private_kibibytes: u32,
    descriptors: u32,
}

/// Works the same processes for a long time, and compares their last quarter with their second.
pub fn run(world: &mut World, workload: &mut Workload, time: Duration) -> Result<()> {
    let (mut random, start) = (StdRng::seed_from_u64(0), Instant::now());
    let leader = world.leader();
    let pids = watched(world, leader)?.map(Process::id);
    let mut samples: [Vec<Footprint>; 3] = Default::default();
    while start.elapsed() < time {
        world.disturb(&mut random, false)?;
        for _ in 0..10 {
            workload.act(&mut random, true)?;
            pass(world, STEP * 2)?;
        }
        workload.dismiss_thieves()?;
        let processes = watched(world, leader)?;
        ensure!(
            processes.map(Process::id) == pids,
            "a process was restarted"
        );
        for (process, samples) in processes.into_iter().zip(&mut samples) {
            samples.push(Footprint {
                private_kibibytes: process.kibibytes("RssAnon:")?,
                descriptors: process.descriptors()?,
            });
        }
    }
    let mut growing = Vec::new();
    for (name, samples) in WATCHED.into_iter().zip(&samples) {
        ensure!(samples.len() >= 4, "the run has too few samples");
        let memory = by_quarter(samples, |own| own.private_kibibytes);
        let descriptors = by_quarter(samples, |own| own.descriptors);
        println!(
            "The {name}, by quarter: {memory:.0?} KiB of private memory, {descriptors:.0?} descriptors"
        );
        if memory[3] > memory[1] * 1.1 || descriptors[3] > descriptors[1] + 5.0 {
            growing.push(name);
        }
    }
    ensure!(growing.is_empty(), "these grow: {growing:?}");
    Ok(())
}

/// The processes that `WATCHED` names.
fn watched<'a>(world: &'a World, leader: usize) -> Result<[&'a Process; 3]> {
    let operator = world.operators[leader].as_ref();
    let node = &world.nodes[1];
    Ok([
        &operator.context("the operator has ended")?.process,
        node.agent.as_ref().context("the agent has ended")?,
        node.keeper.as_ref().context("the keeper has ended")?,
    ])
}

/// The median of one figure in each quarter of the run.
fn by_quarter(samples: &[Footprint], figure: fn(&Footprint) -> u32) -> [f64; 4] {
    let start = |quarter: usize| samples.len() * quarter / 4;
    [0, 1, 2, 3].map(|quarter| {
        let own = &samples[start(quarter)..start(quarter + 1)];
        median(own.iter().map(figure).map(f64::from))
    })
}

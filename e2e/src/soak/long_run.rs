//! The long run, which looks for leaks.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rand::SeedableRng;
use rand::rngs::StdRng;

use super::workload::Workload;
use super::world::World;
use super::{STEP, pass};
use crate::rig::process::Process;

/// Works the same processes for a long time, and compares their last quarter with their second.
pub fn run(world: &mut World, workload: &mut Workload, time: Duration) -> Result<()> {
    let (mut random, start, mut samples) = (StdRng::seed_from_u64(0), Instant::now(), Vec::new());
    let leader = world.leader();
    let pid = |process: Option<&Process>| process.map(Process::id).context("a process has ended");
    let pids = |world: &World| {
        anyhow::Ok([
            pid(world.operators[leader].as_ref().map(|own| &own.process))?,
            pid(world.nodes[1].agent.as_ref())?,
            pid(world.nodes[1].keeper.as_ref())?,
        ])
    };
    let watched = pids(world)?;
    while start.elapsed() < time {
        world.disturb(&mut random, false)?;
        for _ in 0..10 {
            workload.act(&mut random, true)?;
            pass(world, STEP * 2)?;
        }
        workload.dismiss_thieves()?;
        ensure!(pids(world)? == watched, "a process was restarted");
        samples.push(watched.map(footprint));
    }
    let quarters: Vec<_> = samples.chunks(samples.len().div_ceil(4)).collect();
    let mut growing = Vec::new();
    for (at, name) in ["operator", "agent", "keeper"].into_iter().enumerate() {
        let median = |quarter: usize, figure: usize| {
            let mut values: Vec<u64> = quarters
                .get(quarter)
                .into_iter()
                .copied()
                .flatten()
                .map(|sample| sample[at][figure])
                .collect();
            values.sort_unstable();
            values.get(values.len() / 2).copied().unwrap_or(0)
        };
        let [memory, descriptors] =
            [0, 1].map(|figure| [0, 1, 2, 3].map(|quarter| median(quarter, figure)));
        println!(
            "The {name}, by quarter: {memory:?} KiB of private memory, {descriptors:?} descriptors"
        );
        growing.extend(
            (memory[3] > memory[1] + memory[1] / 10 || descriptors[3] > descriptors[1] + 5)
                .then_some(name),
        );
    }
    ensure!(growing.is_empty(), "these grow: {growing:?}");
    Ok(())
}

/// A process's private memory in KiB, and its open descriptors.
fn footprint(pid: u32) -> [u64; 2] {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let memory = status.lines().find_map(|line| {
        line.strip_prefix("RssAnon:")?
            .trim()
            .strip_suffix(" kB")?
            .parse()
            .ok()
    });
    [
        memory.unwrap_or(0),
        std::fs::read_dir(format!("/proc/{pid}/fd")).map_or(0, |open| open.count() as u64),
    ]
}

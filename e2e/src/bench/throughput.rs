//! How fast a backlog of pods is bound.

use std::path::Path;

use anyhow::Result;

use super::backlog::{Binder, Run, each_rate, in_turns, measure_with, medians};
use super::{fleet, plot};
use crate::rig::kube::Kube;

const BINDERS: [(&str, Binder); 4] = [
    ("kube-scheduler, rate limit lifted", Binder::KubeScheduler),
    ("a bare loop", Binder::BareLoop),
    ("Oarlock, gangs of 8", Binder::Oarlock(8)),
    ("Oarlock, gangs of 1,000", Binder::Oarlock(1000)),
];

pub fn compare(dir: &Path, rounds: usize) -> Result<()> {
    println!(
        "\nBinding 5,000 waiting one-GPU pods to 1,000 nodes, from the binder's start to the last Binding; medians of {rounds}"
    );
    let runs = in_turns(&BINDERS, rounds, |(_, binder), name| {
        measure(&dir.join(format!("bind-{name}")), binder, 1000, 5000)
    })?;
    let (rates, memory) = (
        medians(&runs, |run| run.rate),
        medians(&runs, |run| run.mebibytes),
    );
    for (at, (name, _)) in BINDERS.iter().enumerate() {
        println!(
            "  {name}: {:.0} pods/s ({}), {:.2} of kube-scheduler and {:.2} of the loop; {:.0} MiB, {:.2} of kube-scheduler; \
             {:.2} writes and {:.2} ms of CPU a pod; statuses {:.2} as long again",
            rates[at],
            each_rate(&runs[at]),
            rates[at] / rates[0],
            rates[at] / rates[1],
            memory[at],
            memory[at] / memory[0],
            medians(&runs, |run| run.writes_per_pod)[at],
            medians(&runs, |run| run.cpu_ms_per_pod)[at],
            medians(&runs, |run| run.status_lag)[at],
        );
    }
    plot::write(
        &BINDERS.map(|(name, _)| name),
        &[("pods a second", &rates), ("peak memory, MiB", &memory)],
    )
}

pub fn scale(dir: &Path, rounds: usize) -> Result<()> {
    println!("\nOarlock with gangs of 8, at two sizes; medians of {rounds}");
    let sizes = [(1000, 5000), (5000, 50_000)];
    let runs = in_turns(&sizes, rounds, |(nodes, pods), name| {
        measure(
            &dir.join(format!("scale-{name}")),
            Binder::Oarlock(8),
            nodes,
            pods,
        )
    })?;
    let (rates, memory) = (
        medians(&runs, |run| run.rate),
        medians(&runs, |run| run.mebibytes),
    );
    for (at, (nodes, pods)) in sizes.into_iter().enumerate() {
        println!(
            "  {nodes} nodes, {pods} pods: {:.0} pods/s ({}), {:.2} of the first; {:.0} MiB, {:.1} times; statuses {:.2} as long again",
            rates[at],
            each_rate(&runs[at]),
            rates[at] / rates[0],
            memory[at],
            memory[at] / memory[0],
            medians(&runs, |run| run.status_lag)[at],
        );
    }
    Ok(())
}

fn measure(dir: &Path, binder: Binder, nodes: u32, pods: u32) -> Result<Run> {
    // A node has eight GPUs, or as many more as it takes to hold the pods.
    let prepare = |kube: &Kube| fleet::create_nodes(kube, nodes, pods.div_ceil(nodes).max(8));
    measure_with(dir, binder, (nodes, pods), prepare, |_, _| {})
}

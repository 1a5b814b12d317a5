//! What gangs that can never start cost a new one, and an idle operator.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use super::fleet::{self, CLIQUE, GPU};
use super::{Traffic, cpu_seconds, median};
use crate::rig::kube::{Kind, Kube, in_parallel, sum};
use crate::rig::simulated::{Simulated, scrape};
use crate::rig::within;

const WAITING: u32 = 2000;
const ROUNDS: u32 = 41;
const IDLE: Duration = Duration::from_secs(20);

pub fn run(dir: &Path) -> Result<()> {
    let mut cluster = Simulated::start(dir)?;
    cluster.control.scheduler = None;
    let kube = &cluster.control.kube;
    fleet::create_nodes(kube, 1000, 8)?;
    let operator = cluster.operator()?;
    let empty = time_gangs(kube, "a")?;

    // Each is of its own shape. They ask for too many GPUs, for a label that no node has, or for too much of one node.
    in_parallel(&(0..2 * WAITING).collect::<Vec<_>>(), |number| {
        let (gpus, required) = [
            (9, CLIQUE),
            (1, "example.com/absent"),
            (5, "kubernetes.io/hostname"),
        ][(number / 2 % 3) as usize];
        let requests = json!({GPU: gpus, "cpu": format!("{}m", 100 + number / 2)});
        kube.create(
            Kind::Pod,
            &fleet::member(
                &format!("w{number}"),
                &format!("w{}", number / 2),
                2,
                Some(required),
                &requests,
            ),
        )
    })?;
    let quiet = || {
        within(Duration::from_mins(10), "the writes to end", || {
            let before = Traffic::of(kube, &[])?;
            std::thread::sleep(Duration::from_secs(2));
            let waiting = sum(
                &scrape(operator.address, "metrics")?,
                "oarlock_waiting_gangs",
                &[],
            );
            ensure!(
                Traffic::of(kube, &[])?.since(before).writes < 1.0 && waiting >= WAITING.into(),
                "they go on"
            );
            Ok(())
        })
    };
    quiet()?;
    let before = cpu_seconds(&operator.process)?;
    std::thread::sleep(IDLE);
    let idle = (cpu_seconds(&operator.process)? - before) / IDLE.as_secs_f64();
    let full = time_gangs(kube, "b")?;
    println!(
        "\nFrom a new gang's last pod until its 8 are bound, on 1,000 nodes; medians of {ROUNDS}"
    );
    println!(
        "  with an empty queue: {empty:.1} ms\n  behind {WAITING} gangs that cannot start: {full:.1} ms ({:.2} times)",
        full / empty
    );
    println!(
        "  the idle operator, with those gangs waiting: {:.3}% of a core",
        idle * 100.0
    );
    Ok(())
}

/// Each gang is deleted just before the next comes, so that the waiting ones are offered its room.
fn time_gangs(kube: &Kube, prefix: &str) -> Result<f64> {
    let round = |round: u32| {
        let gang = format!("{prefix}{round}");
        let names: Vec<_> = (0..8).map(|rank| format!("{gang}-{rank}")).collect();
        let create = |name: &String| {
            kube.create(
                Kind::Pod,
                &fleet::member(name, &gang, 8, None, &json!({GPU: 1})),
            )
        };
        names[1..].iter().try_for_each(create)?;
        let start = Instant::now();
        create(&names[0])?;
        for name in &names {
            while kube.get(Kind::Pod, name)?["spec"]["nodeName"].is_null() {
                ensure!(start.elapsed().as_secs() < 120, "{name} was not bound");
                std::thread::sleep(Duration::from_millis(2));
            }
        }
        let time = start.elapsed().as_secs_f64() * 1000.0;
        names
            .iter()
            .try_for_each(|name| kube.force_delete(name))
            .map(|()| time)
    };
    Ok(median((0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?))
}

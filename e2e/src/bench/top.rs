//! How soon `oarlock top` answers on a large cluster, in a real terminal.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use super::fleet::{self, GPU};
use super::{median, sized};
use crate::rig::kube::{Kind, Kube, in_parallel};
use crate::rig::simulated::Simulated;
use crate::rig::terminal::Terminal;

const WAITING: u32 = 2000;
const CHANGES: u32 = 21;
const PATIENCE: Duration = Duration::from_mins(2);

/// There is no operator, so the pods are bound as they are created, and no waiting one ever is.
pub fn run(dir: &Path) -> Result<()> {
    let mut cluster = Simulated::start(dir)?;
    cluster.control.scheduler = None;
    let (kube, nodes) = (&cluster.control.kube, sized(5000));
    fleet::create_nodes(kube, nodes, 8)?;
    in_parallel(&(0..4 * nodes).collect::<Vec<_>>(), |number| {
        let (name, gang) = (format!("r{number}"), format!("r{}", number / 8));
        let mut pod = fleet::member(&name, &gang, 8, None, &json!({GPU: 1}));
        pod["spec"]["nodeName"] = json!(format!("n{}", number / 4));
        kube.create(Kind::Pod, &pod)
    })?;
    in_parallel(&(0..WAITING).collect::<Vec<_>>(), |number| {
        add_waiting(kube, *number)
    })?;

    let terminal = Terminal::open(&kube.kubeconfig)?;
    let summary = |gangs: u32| format!(" {gangs} gangs wait");
    let first = time_to(&terminal, &["oarlock top -A", "Enter"], &summary(WAITING))?;
    let (mut changes, mut keys) = (Vec::new(), Vec::new());
    for number in WAITING..WAITING + CHANGES {
        let began = Instant::now();
        add_waiting(kube, number)?;
        // The keys go on while the tables are worked out again.
        while !terminal.screen()?.contains(&summary(number + 1)) {
            ensure!(began.elapsed() < PATIENCE, "the new gang is not shown");
            for (key, row) in [("End", nodes), ("Home", 1)] {
                keys.push(time_to(&terminal, &[key], &format!("\n{row} of {nodes}"))?);
            }
        }
        changes.push(began.elapsed().as_secs_f64() * 1000.0);
    }
    println!(
        "\ntop on {nodes} nodes, with {} running pods and {WAITING} waiting gangs\n  the first tables: {:.1} s",
        4 * nodes,
        first / 1000.0
    );
    for (what, times) in [("a key", keys), ("a new gang", changes)] {
        let (count, slowest) = (times.len(), times.iter().copied().fold(0.0, f64::max));
        println!(
            "  {what}, {count} times: median {:.0} ms, slowest {slowest:.0} ms",
            median(times)
        );
    }
    Ok(())
}

fn add_waiting(kube: &Kube, number: u32) -> Result<()> {
    let name = format!("w{number}");
    kube.create(
        Kind::Pod,
        &fleet::member(&name, &name, 1, None, &json!({GPU: 8})),
    )
}

/// The milliseconds from the keys until the screen has the text, with those that tmux takes.
fn time_to(terminal: &Terminal, keys: &[&str], text: &str) -> Result<f64> {
    let began = Instant::now();
    terminal.press(keys)?;
    loop {
        let screen = terminal.screen()?;
        if screen.contains(text) {
            return Ok(began.elapsed().as_secs_f64() * 1000.0);
        }
        ensure!(began.elapsed() < PATIENCE, "no {text:?} in:\n{screen}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

//! What a large tree of Queues costs the binding rate.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::backlog::{Binder, each_rate, in_turns, measure_with, medians};
use super::fleet::{self, GPU};
use crate::rig::kube::{Kind, Kube, in_parallel};
use crate::scenarios::fixtures::ours;

const NODES: u32 = 1000;
const PODS: u32 = 5000;
/// Ten departments have nine groups each, and each group has ten teams.
const DEPARTMENTS: u32 = 10;
const GROUPS: u32 = 90;
const TEAMS: u32 = 900;

pub fn compare(dir: &Path, rounds: usize) -> Result<()> {
    println!(
        "\nOarlock with 625 gangs of 8, with no Queue and with 1,000 in three levels; medians of {rounds}"
    );
    let (binder, size) = (Binder::Oarlock(8), (NODES, PODS));
    let cases = [("no Queue", false), ("1,000 Queues", true)];
    let runs = in_turns(&cases, rounds, |(_, has_tree), name| {
        let dir = dir.join(format!("queues-{name}"));
        let nodes = |kube: &Kube| fleet::create_nodes(kube, NODES, 8);
        if has_tree {
            let with_tree = |kube: &Kube| nodes(kube).and_then(|()| create_tree(kube));
            measure_with(&dir, binder, size, with_tree, join)
        } else {
            measure_with(&dir, binder, size, nodes, |_, _| {})
        }
    })?;
    let rates = medians(&runs, |run| run.rate);
    for (at, (name, _)) in cases.iter().enumerate() {
        println!(
            "  {name}: {:.0} pods/s ({}), {:.2} of the first; {:.1} MiB; {:.2} writes and {:.2} ms of CPU a pod",
            rates[at],
            each_rate(&runs[at]),
            rates[at] / rates[0],
            medians(&runs, |run| run.mebibytes)[at],
            medians(&runs, |run| run.writes_per_pod)[at],
            medians(&runs, |run| run.cpu_ms_per_pod)[at],
        );
    }
    Ok(())
}

/// Every queue has a guarantee and a limit.
fn create_tree(kube: &Kube) -> Result<()> {
    let departments = (0..DEPARTMENTS).map(|own| (format!("d{own}"), None, 720));
    let groups = (0..GROUPS).map(|own| {
        (
            format!("g{own}"),
            Some(format!("d{}", own % DEPARTMENTS)),
            80,
        )
    });
    let teams = (0..TEAMS).map(|own| (format!("t{own}"), Some(format!("g{}", own % GROUPS)), 8));
    let queues: Vec<_> = departments.chain(groups).chain(teams).collect();
    in_parallel(&queues, |(name, parent, gpus)| {
        let quota = json!([{"resource": GPU, "guaranteed": gpus, "limit": gpus * 2}]);
        let spec = json!({"parent": parent, "namespaceSelector": {}, "quota": quota});
        kube.create(Kind::Queue, &ours("Queue", name, &spec))
    })
}

/// Two of three gangs have a team each, and the third borrows in another's.
fn join(gang: u32, pod: &mut Value) {
    pod["metadata"]["labels"]["oarlock.dev/queue"] = json!(format!("t{}", gang * 2 / 3));
}

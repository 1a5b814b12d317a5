//! What a large tree of Queues costs the binding rate.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::backlog::{GANG_SIZE, GANGS, each_rate, medians, without_and_with};
use super::fleet::GPU;
use crate::rig::kube::{Kind, Kube, in_parallel};
use crate::scenarios::fixtures::ours;

/// Ten departments have nine groups each, and each group has ten teams.
const DEPARTMENTS: u32 = 10;
const GROUPS: u32 = 90;
const TEAMS: u32 = 900;

pub fn compare(dir: &Path, rounds: usize) -> Result<()> {
    println!(
        "\nOarlock with {GANGS} gangs of {GANG_SIZE}, with no Queue and with 1,000 in three levels; medians of {rounds}"
    );
    let runs = without_and_with(&dir.join("queues"), rounds, create_tree, join)?;
    let rates = medians(&runs, |run| run.rate);
    for (at, name) in ["no Queue", "1,000 Queues"].iter().enumerate() {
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

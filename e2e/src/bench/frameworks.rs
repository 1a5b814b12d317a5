//! What it costs to read the gangs from another project's objects.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::backlog::{Binder, Run, each_rate, measure_with};
use super::fleet::{self, GPU};
use super::median;
use crate::rig::frameworks::crds::{self, JOB_SET};
use crate::rig::kube::{Kube, in_parallel};

const NODES: u32 = 1000;
const PODS: u32 = 5000;
const SIZE: u32 = 8;

pub fn compare(dir: &Path, rounds: usize) -> Result<()> {
    println!("\nOarlock with 625 gangs of 8, given by number and as JobSets; medians of {rounds}");
    let (binder, size) = (Binder::Oarlock(SIZE), (NODES, PODS));
    let (mut plain, mut sets) = (Vec::new(), Vec::new());
    for round in 0..rounds {
        let nodes = |kube: &Kube| fleet::create_nodes(kube, NODES, 8);
        let dir = |name| dir.join(format!("{name}-{round}"));
        plain.push(measure_with(&dir("plain"), binder, size, nodes, |_, _| {})?);
        let with_sets = |kube: &Kube| nodes(kube).and_then(|()| create_job_sets(kube));
        sets.push(measure_with(&dir("sets"), binder, size, with_sets, join)?);
    }
    let memory = |runs: &[Run]| median(runs.iter().map(|run| run.mebibytes));
    for (name, runs) in [("by number", &plain), ("JobSets", &sets)] {
        println!(
            "  {name}: {:.0} pods/s ({}); {:.1} MiB, {:.2} of the first",
            median(runs.iter().map(|run| run.rate)),
            each_rate(runs),
            memory(runs),
            memory(runs) / memory(&plain),
        );
    }
    Ok(())
}

/// Each template has 40 variables, as a training job's may, which the operator has no need to keep.
fn create_job_sets(kube: &Kube) -> Result<()> {
    crds::install(kube, JOB_SET, "JobSet")?;
    let variable = |number| json!({"name": format!("SETTING_{number}"), "value": "x".repeat(60)});
    let variables: Vec<Value> = (0..40).map(variable).collect();
    let container = json!({"name": "c", "image": "none", "env": variables, "resources": {"limits": {GPU: "1"}}});
    let template = json!({
        "metadata": {"annotations": {"oarlock.dev/min-member": "all"}},
        "spec": {"schedulerName": "oarlock", "restartPolicy": "Never", "containers": [container]},
    });
    let job = json!({"parallelism": SIZE, "completions": SIZE, "template": template});
    in_parallel(&(0..PODS / SIZE).collect::<Vec<_>>(), |gang| {
        let set = json!({
            "apiVersion": "jobset.x-k8s.io/v1alpha2",
            "kind": "JobSet",
            "metadata": {"namespace": "default", "name": format!("s{gang}")},
            "spec": {"replicatedJobs": [{"name": "workers", "template": {"spec": job}}]},
        });
        kube.create(JOB_SET, &set)
    })
}

fn join(gang: u32, pod: &mut Value) {
    pod["metadata"]["annotations"] = json!({"oarlock.dev/min-member": "all"});
    pod["metadata"]["labels"] = json!({
        "jobset.sigs.k8s.io/jobset-name": format!("s{gang}"),
        "jobset.sigs.k8s.io/replicatedjob-name": "workers",
        "jobset.sigs.k8s.io/job-global-index": "0",
    });
}

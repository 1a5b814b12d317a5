//! What it costs to read the gangs from another project's objects.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::backlog::{GANG_SIZE, GANGS, each_rate, medians, without_and_with};
use super::fleet::GPU;
use crate::rig::frameworks::crds::{self, JOB_SET};
use crate::rig::kube::{Kube, in_parallel};

pub fn compare(dir: &Path, rounds: usize) -> Result<()> {
    println!(
        "\nOarlock with {GANGS} gangs of {GANG_SIZE}, given by number and as JobSets; medians of {rounds}"
    );
    let runs = without_and_with(&dir.join("frameworks"), rounds, create_job_sets, join)?;
    let memory = medians(&runs, |run| run.mebibytes);
    for (at, name) in ["by number", "JobSets"].iter().enumerate() {
        println!(
            "  {name}: {:.0} pods/s ({}); {:.1} MiB, {:.2} of the first",
            medians(&runs, |run| run.rate)[at],
            each_rate(&runs[at]),
            memory[at],
            memory[at] / memory[0],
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
    let job = json!({"parallelism": GANG_SIZE, "completions": GANG_SIZE, "template": template});
    in_parallel(&(0..GANGS).collect::<Vec<_>>(), |gang| {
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

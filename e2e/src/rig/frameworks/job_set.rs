//! JobSet's controller, and its pod webhook.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Round, exclusive_affinity, is_ready, mark, number};
use crate::rig::kube::{Kind, items, text};

const PREFIX: &str = "jobset.sigs.k8s.io/";
const EXCLUSIVE: &str = "alpha.jobset.sigs.k8s.io/exclusive-topology";

pub fn sync(round: &Round) -> Result<()> {
    let (set, attempt) = (
        &round.object,
        number(&round.object["status"]["restarts"], 0).to_string(),
    );
    for job in round.kube.list(Kind::Job)? {
        if job["metadata"]["labels"][format!("{PREFIX}restart-attempt")]
            .as_str()
            .is_some_and(|own| own != attempt)
        {
            round
                .kube
                .delete(Kind::Job, text(&job["metadata"]["name"]))?;
        }
    }
    let all = items(&set["spec"]["replicatedJobs"]);
    let total: u64 = all.iter().map(|jobs| number(&jobs["replicas"], 1)).sum();
    let mut global = 0;
    for (at, jobs) in all.iter().enumerate() {
        let replicas = number(&jobs["replicas"], 1);
        let is_due = is_due(round, all, at, &attempt);
        for index in (0..replicas).filter(|_| is_due) {
            let name = format!("{}-{}-{index}", round.name(), text(&jobs["name"]));
            let keys = [
                ("jobset-name", round.name()),
                ("jobset-uid", text(&set["metadata"]["uid"])),
                ("restart-attempt", &attempt),
                ("replicatedjob-name", text(&jobs["name"])),
                ("replicatedjob-replicas", &replicas.to_string()),
                ("global-replicas", &total.to_string()),
                ("job-index", &index.to_string()),
                ("job-global-index", &(global + index).to_string()),
                ("job-key", &name),
            ];
            let mut job = jobs["template"].clone();
            for field in ["labels", "annotations"] {
                mark(&mut job, field, PREFIX, &keys);
                mark(&mut job["spec"]["template"], field, PREFIX, &keys);
            }
            make_job(round, &name, job)?;
        }
        global += replicas;
    }
    Ok(())
}

fn size(job: &Value) -> u64 {
    number(&job["spec"]["parallelism"], 1)
}

fn is_due(round: &Round, all: &[Value], at: usize, attempt: &str) -> bool {
    let has_reached = |name: &Value, status: &str| {
        let pods = round.pods_with(&json!({format!("{PREFIX}replicatedjob-name"): name, format!("{PREFIX}restart-attempt"): attempt}));
        let count = pods
            .iter()
            .filter(|pod| {
                pod["status"]["phase"] == "Succeeded" || (status == "Ready" && is_ready(pod))
            })
            .count();
        all.iter().any(|jobs| {
            jobs["name"] == *name
                && count as u64 >= number(&jobs["replicas"], 1) * size(&jobs["template"])
        })
    };
    let in_order = round.object["spec"]["startupPolicy"]["startupPolicyOrder"] == "InOrder";
    items(&all[at]["dependsOn"])
        .iter()
        .all(|earlier| has_reached(&earlier["name"], text(&earlier["status"])))
        && (!in_order
            || all[..at]
                .iter()
                .all(|earlier| has_reached(&earlier["name"], "Ready")))
}

fn make_job(round: &Round, name: &str, mut job: Value) -> Result<()> {
    job["spec"]["completionMode"] = "Indexed".into();
    job["spec"]["completions"] = number(&job["spec"]["completions"], size(&job)).into();
    if job["spec"]["template"]["spec"]["restartPolicy"].is_null() {
        job["spec"]["template"]["spec"]["restartPolicy"] = "OnFailure".into();
    }
    let Some(key) = round.object["metadata"]["annotations"][EXCLUSIVE].as_str() else {
        return round.ensure(Kind::Job, name, &round.object, job);
    };

    // The webhook refuses a Job's other pods until its first is bound, so here the pods are made by hand.
    job["spec"]["managedBy"] = "example.com/stand-in".into();
    round.ensure(Kind::Job, name, &round.object, job)?;
    let job = round.kube.get(Kind::Job, name)?;
    for index in 0..size(&job) {
        let mut pod = job["spec"]["template"].clone();
        mark(
            &mut pod,
            "labels",
            "batch.kubernetes.io/",
            &[("job-completion-index", &index.to_string())],
        );
        mark(&mut pod, "annotations", "", &[(EXCLUSIVE, key)]);
        if index == 0 {
            pod["spec"]["affinity"] = exclusive_affinity(key, &format!("{PREFIX}job-key"), name);
        } else if let Some(first) = round.pod(&format!("{name}-0"))
            && let Some(domain) = round.domain_of(first, key)?
        {
            pod["spec"]["nodeSelector"][key] = domain;
        } else {
            break;
        }
        round.ensure(Kind::Pod, &format!("{name}-{index}"), &job, pod)?;
    }
    Ok(())
}

//! Kubeflow's training operator, its MPI operator, and its Trainer.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Controller, Round, crds, is_ready, mark, number};
use crate::rig::kube::{Kind, text};

const PREFIX: &str = "training.kubeflow.org/";

pub fn sync_pytorch_job(round: &Round) -> Result<()> {
    let (job, name) = (&round.object, round.name());
    let roles = job["spec"]["pytorchReplicaSpecs"]
        .as_object()
        .context("no roles")?;
    if round.with_volcano {
        let size: u64 = roles
            .values()
            .map(|role| number(&role["replicas"], 1))
            .sum();
        round.ensure_volcano_group(name, job, &json!({"minMember": size}))?;
        if ["", "Pending"].contains(&text(
            &round.kube.get(crds::VOLCANO_GROUP, name)?["status"]["phase"],
        )) {
            return Ok(());
        }
    }
    // The real one goes through a map, in any order.
    for (role, spec) in roles.iter().rev() {
        let role = role.to_lowercase();
        for index in 0..number(&spec["replicas"], 1) {
            let mut pod = round.member(&spec["template"], name, Some(&role));
            let labels = [
                ("operator-name", "pytorchjob-controller"),
                ("job-name", name),
                ("replica-type", &role),
                ("replica-index", &index.to_string()),
            ];
            mark(&mut pod, "labels", PREFIX, &labels);
            if role == "master" {
                mark(&mut pod, "labels", PREFIX, &[("job-role", "master")]);
            }
            pod["spec"]["restartPolicy"] = "OnFailure".into();
            round.ensure(Kind::Pod, &format!("{name}-{role}-{index}"), job, pod)?;
        }
    }
    Ok(())
}

pub fn sync_mpi_job(round: &Round) -> Result<()> {
    let (job, name) = (&round.object, round.name());
    let roles = &job["spec"]["mpiReplicaSpecs"];
    let workers = number(&roles["Worker"]["replicas"], 0);
    if round.with_volcano {
        round.ensure_volcano_group(name, job, &json!({"minMember": workers + 1}))?;
    }
    let member = |role: &str, restart: &str| {
        let mut pod = round.member(&roles[role]["template"], name, None);
        mark(
            &mut pod,
            "labels",
            PREFIX,
            &[
                ("operator-name", "mpi-operator"),
                ("job-name", name),
                ("job-role", &role.to_lowercase()),
            ],
        );
        pod["spec"]["restartPolicy"] = restart.into();
        pod
    };
    for index in 0..workers {
        let mut pod = member("Worker", "Never");
        mark(
            &mut pod,
            "labels",
            PREFIX,
            &[("replica-index", &index.to_string())],
        );
        round.ensure(Kind::Pod, &format!("{name}-worker-{index}"), job, pod)?;
    }
    let ready = round
        .pods_with(&json!({format!("{PREFIX}job-name"): name}))
        .into_iter()
        .filter(|pod| is_ready(pod));
    if job["spec"]["launcherCreationPolicy"] == "WaitForWorkersReady"
        && (ready.count() as u64) < workers
    {
        return Ok(());
    }
    round.ensure(
        Kind::Job,
        &format!("{name}-launcher"),
        job,
        json!({"spec": {"template": member("Launcher", "OnFailure")}}),
    )
}

pub fn sync_train_job(round: &Round) -> Result<()> {
    let spec = &round.object["spec"];
    let url = format!(
        "/apis/trainer.kubeflow.org/v1alpha1/clustertrainingruntimes/{}",
        text(&spec["runtimeRef"]["name"])
    );
    let mut set = serde_json::from_str::<Value>(&round.kube.raw(&url)?)?["spec"]["template"].take();
    (set["apiVersion"], set["kind"]) = ("jobset.x-k8s.io/v1alpha2".into(), "JobSet".into());
    let all = set["spec"]["replicatedJobs"]
        .as_array_mut()
        .context("no Jobs")?;
    for jobs in all.iter_mut().filter(|jobs| jobs["name"] == "node") {
        let job = &mut jobs["template"]["spec"];
        (job["parallelism"], job["completions"]) = (
            spec["trainer"]["numNodes"].clone(),
            spec["trainer"]["numNodes"].clone(),
        );
        job["template"]["spec"]["containers"][0]["resources"] =
            spec["trainer"]["resourcesPerNode"].clone();
    }
    round.ensure(crds::JOB_SET, round.name(), &round.object, set)?;
    Controller::new(round.kube, crds::JOB_SET, round.name()).sync()
}

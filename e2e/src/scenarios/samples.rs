//! Each framework's sample needs four GPUs. With three, none of its pods starts, and with four, all of them do.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::fixtures::{GPU, pod, same};
use super::framework_steps::{each_template, list, sample, workload};
use super::{Test, scenarios};
use crate::rig::frameworks::crds::VOLCANO_GROUP;
use crate::rig::kube::Kind;
use crate::rig::simulated::Simulated;

scenarios! { Simulated:
    the_job_set_starts_whole,
    the_leader_worker_set_starts_whole,
    the_pytorch_job_starts_whole,
    the_train_job_starts_whole,
    the_mpi_job_starts_whole,
    the_ray_cluster_starts_whole,
    the_ray_job_starts_whole,
    the_spark_application_starts_whole,
    the_job_for_volcano_starts_whole,
    a_pytorch_job_starts_whole_by_its_volcano_switch,
    an_mpi_job_starts_whole_by_its_volcano_switch,
    a_ray_cluster_starts_whole_by_its_volcano_switch,
    a_leader_worker_set_starts_whole_by_its_volcano_switch,
}

/// Its `first` pods come at once, and in the end `all` of them run.
fn starts_whole(test: &Test<Simulated>, name: &str, first: usize, all: usize) -> Result<()> {
    test.with_frameworks()?;
    let node = test.add_plain_node("n", "r", 4)?;
    let mut objects = sample(name)?;
    same(test.kube.warnings(&list(&objects))?, "")?;
    let count = &test.capacity(&objects)?["workloads"][0];
    same(
        (&count["copies"], &count["podsPerCopy"]),
        (&json!(1), &json!(all)),
    )?;

    test.run_pods(&[pod("other", &json!({GPU: 1})).on(&node)])?;
    let own = objects.pop().context("the sample is empty")?;
    for object in objects {
        test.kube.apply(&test.confined(object).to_string())?;
    }
    if own["kind"] == "Job" {
        test.kube.create(Kind::Job, &test.confined(own))?;
        test.expect_held_back(&["other"], first, "Unschedulable")?;
        test.kube.force_delete("other")?;
        return test.run_until(None, all);
    }
    let controller = test.submit(own)?;
    test.expect_no_start(&controller, first, 1)?;
    test.kube.force_delete("other")?;
    test.run_until(Some(&controller), all)
}

/// The same, with nothing of Oarlock's in the manifest.
fn starts_whole_by_volcano(
    test: &Test<Simulated>,
    name: &str,
    first: usize,
    all: usize,
) -> Result<()> {
    let node = test.add_plain_node("n", "r", 3)?;
    let mut object = workload(name)?;
    each_template(&mut object, &|template| {
        (template["metadata"], template["spec"]["schedulerName"]) =
            (json!({}), json!("default-scheduler"));
    });
    let mut controller = test.submit(object)?;
    controller.with_volcano = true;
    test.expect_no_start(&controller, first, 0)?;
    let group = test.kube.only(VOLCANO_GROUP)?;
    let status = |status: Value| {
        test.kube
            .expect(VOLCANO_GROUP, &group, &json!({"status": status}))
            .map(drop)
    };
    status(
        json!({"phase": "Inqueue", "conditions": [{"type": "Unschedulable", "reason": "NotEnoughResources", "message": "~members fit"}]}),
    )?;
    test.set_allocatable(&node, GPU, 4)?;
    test.run_until(Some(&controller), all)?;
    status(
        json!({"phase": "Running", "running": all, "conditions": [{"type": "Scheduled", "status": "True"}]}),
    )
}

fn the_job_set_starts_whole(test: &Test<Simulated>) -> Result<()> {
    starts_whole(test, "job-set", 1, 4)
}

fn the_leader_worker_set_starts_whole(test: &Test<Simulated>) -> Result<()> {
    starts_whole(test, "leader-worker-set", 1, 4)
}

fn the_pytorch_job_starts_whole(test: &Test<Simulated>) -> Result<()> {
    starts_whole(test, "pytorch-job", 4, 4)
}

fn the_train_job_starts_whole(test: &Test<Simulated>) -> Result<()> {
    starts_whole(test, "train-job", 4, 4)
}

fn the_mpi_job_starts_whole(test: &Test<Simulated>) -> Result<()> {
    starts_whole(test, "mpi-job", 4, 5)
}

fn the_ray_cluster_starts_whole(test: &Test<Simulated>) -> Result<()> {
    starts_whole(test, "ray-cluster", 5, 5)
}

fn the_ray_job_starts_whole(test: &Test<Simulated>) -> Result<()> {
    starts_whole(test, "ray-job", 5, 5)
}

fn the_spark_application_starts_whole(test: &Test<Simulated>) -> Result<()> {
    starts_whole(test, "spark-application", 1, 5)
}

fn the_job_for_volcano_starts_whole(test: &Test<Simulated>) -> Result<()> {
    starts_whole(test, "volcano-pod-group", 4, 4)
}

fn a_pytorch_job_starts_whole_by_its_volcano_switch(test: &Test<Simulated>) -> Result<()> {
    starts_whole_by_volcano(test, "pytorch-job", 4, 4)
}

fn an_mpi_job_starts_whole_by_its_volcano_switch(test: &Test<Simulated>) -> Result<()> {
    starts_whole_by_volcano(test, "mpi-job", 4, 5)
}

fn a_ray_cluster_starts_whole_by_its_volcano_switch(test: &Test<Simulated>) -> Result<()> {
    starts_whole_by_volcano(test, "ray-cluster", 5, 5)
}

fn a_leader_worker_set_starts_whole_by_its_volcano_switch(test: &Test<Simulated>) -> Result<()> {
    starts_whole_by_volcano(test, "leader-worker-set", 1, 4)
}

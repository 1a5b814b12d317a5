//! What `min-member: all` stands for under each owner, and a quota that keeps an owner from making its pods.

use anyhow::Result;
use serde_json::{Value, json};

use super::fixtures::{CHANNEL, GPU, Pod, same, typed};
use super::framework_steps::{each_template, list, workload};
use super::steps::{gpu_pod, is_bound, name_of};
use super::{Test, scenarios};
use crate::rig::frameworks::crds::JOB_SET;
use crate::rig::kube::{Kind, condition, contains, text};
use crate::rig::simulated::Simulated;
use crate::rig::until;

scenarios! { Simulated:
    a_job_sets_jobs_start_together_and_again_after_a_restart,
    ranks_run_on_across_a_job_sets_jobs_and_past_a_pytorch_master,
    a_job_sets_channel_pods_share_one_domain,
    under_group_by_all_is_the_sum_of_the_jobs,
    a_size_that_cannot_be_known_is_not_guessed,
    an_autoscaling_ray_cluster_needs_its_head_and_its_least_workers,
    gangs_that_share_a_quota_are_told_that_it_is_the_cause,
}

/// The sample's two Jobs of two workers, with no step before them.
pub fn two_jobs() -> Result<Value> {
    let mut set = workload("job-set")?;
    let mut workers = set["spec"]["replicatedJobs"][1].take();
    workers["dependsOn"] = json!([]);
    set["spec"]["replicatedJobs"] = json!([workers]);
    Ok(set)
}

fn a_job_sets_jobs_start_together_and_again_after_a_restart(test: &Test<Simulated>) -> Result<()> {
    let node = test.add_plain_node("n", "r", 3)?;
    let controller = test.submit(two_jobs()?)?;
    test.expect_no_start(&controller, 4, 0)?;
    test.set_allocatable(&node, GPU, 4)?;
    let first = test.expect_placed(&controller, 4)?;

    // The old pods end one by one, and the new ones wait for the last.
    test.kube
        .patch(JOB_SET, "train/status", &json!({"status": {"restarts": 1}}))?;
    controller.sync()?;
    until("the old pods to be deleted", || {
        same(test.terminating()?.len(), 4)
    })?;
    for old in &first[1..] {
        test.kube.force_delete(name_of(old))?;
    }
    test.expect_no_start(&controller, 4, 0)?;
    test.kube.force_delete(name_of(&first[0]))?;
    test.expect_placed(&controller, 4)?;
    test.expect_gang(
        &json!({"spec": {"minMember": 4}, "status": {"state": "Running", "scheduled": 4}}),
    )
    .map(drop)
}

fn ranks_run_on_across_a_job_sets_jobs_and_past_a_pytorch_master(
    test: &Test<Simulated>,
) -> Result<()> {
    for (name, rack) in [
        ("a1", "a"),
        ("b1", "b"),
        ("a2", "a"),
        ("b2", "b"),
        ("a3", "a"),
        ("b3", "b"),
    ] {
        test.add_plain_node(name, rack, 1)?;
    }
    let mut set = two_jobs()?;
    set["spec"]["replicatedJobs"][0]["replicas"] = json!(3);
    let mut torch = workload("pytorch-job")?;
    torch["spec"]["pytorchReplicaSpecs"]["Worker"]["replicas"] = json!(5);
    for mut object in [torch, set] {
        each_template(&mut object, &|template| {
            template["metadata"]["annotations"]["oarlock.dev/topology-segment"] = json!("rack=3");
        });
        // The pods' names put them in order of rank.
        let pods = test.expect_placed(&test.submit(object)?, 6)?;
        let racks = pods
            .iter()
            .map(|pod| test.rack_of(pod))
            .collect::<Result<Vec<_>>>()?
            .concat();
        same(
            (&racks, ["aaabbb", "bbbaaa"].contains(&racks.as_str())),
            (&racks, true),
        )?;
        pods.iter()
            .try_for_each(|pod| test.set_phase(name_of(pod), "Succeeded"))?;
    }
    Ok(())
}

fn a_job_sets_channel_pods_share_one_domain(test: &Test<Simulated>) -> Result<()> {
    let _nodes = [test.node("a", Some(1))?, test.node("b", Some(1))?];
    let mut set = two_jobs()?;
    each_template(&mut set, &|template| {
        template["spec"]["containers"][0]["resources"]["limits"] = json!({GPU: "2", CHANNEL: "1"});
    });
    for pod in test.expect_placed(&test.submit(set)?, 4)? {
        test.expect_phase(name_of(&pod), "Running")?;
    }
    let domain = test.kube.only(Kind::Domain)?;
    test.kube
        .expect(
            Kind::Domain,
            &domain,
            &json!({"status": {"status": "Ready", "readyNodes": 2}}),
        )
        .map(drop)
}

fn job(name: &str, pods: usize, gpus: u32, change: impl FnOnce(Pod) -> Pod) -> Value {
    let job = change(gpu_pod(name, gpus).min_member("all")).job(pods, pods);
    typed(job, "batch/v1", "Job")
}

fn under_group_by_all_is_the_sum_of_the_jobs(test: &Test<Simulated>) -> Result<()> {
    let node = test.add_plain_node("n", "r", 5)?;
    let part = |name, pods| {
        test.confined(job(name, pods, 1, |pod| {
            pod.label("run", "7")
                .annotation("oarlock.dev/group-by", "run")
        }))
    };
    let mut late = part("late", 3);
    late["spec"]["suspend"] = json!(true);
    test.kube
        .apply(&list(&[part("one", 1), part("two", 2), late]))?;
    test.expect_held_back(&[], 3, "WaitingForMembers")?;
    test.expect_gang(&condition(
        "Scheduled",
        false,
        "WaitingForMembers",
        "3 of 6 pods exist",
    ))?;
    test.kube
        .patch(Kind::Job, "late", &json!({"spec": {"suspend": false}}))?;
    test.expect_held_back(&[], 6, "Unschedulable")?;
    test.set_allocatable(&node, GPU, 6)?;
    test.expect_all_bound(6).map(drop)
}

fn a_size_that_cannot_be_known_is_not_guessed(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 8)?;
    test.add_workload(
        Kind::Job,
        job("stray", 2, 1, |pod| {
            pod.label("jobset.sigs.k8s.io/jobset-name", "gone")
        }),
    )?;
    test.expect_held_back(&[], 2, "InvalidGang")?;
    test.expect_waiting(
        name_of(&test.active()?[0]),
        "InvalidGang",
        "the JobSet gone does not exist",
    )
}

fn an_autoscaling_ray_cluster_needs_its_head_and_its_least_workers(
    test: &Test<Simulated>,
) -> Result<()> {
    let node = test.add_plain_node("n", "r", 4)?;
    test.set_allocatable(&node, "cpu", 4)?;
    let mut cluster = workload("ray-cluster")?;
    cluster["spec"]["enableInTreeAutoscaling"] = json!(true);
    let workers = &mut cluster["spec"]["workerGroupSpecs"][0];
    (
        workers["minReplicas"],
        workers["replicas"],
        workers["maxReplicas"],
    ) = (json!(1), json!(3), json!(9));
    let controller = test.submit(cluster)?;
    // Four of the six workers would fill the node, and leave the head out.
    let pods = test.expect_placed(&controller, 4)?;
    same(
        pods.iter()
            .filter(|pod| name_of(pod).contains("head"))
            .count(),
        1,
    )?;
    test.expect_gang(&json!({"spec": {"minMember": 3}}))
        .map(drop)
}

fn gangs_that_share_a_quota_are_told_that_it_is_the_cause(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 64)?;
    test.add_quota(&json!({"requests.nvidia.com/gpu": "12"}))?;
    // Which Job gets how many pods is a race. A pod that holds some of the quota for a while decides it.
    test.add(gpu_pod("holder", 4))?;
    test.add_workload(Kind::Job, job("a", 3, 4, |pod| pod))?;
    test.expect_held_back(&["holder"], 2, "ResourceQuotaExceeded")?;
    test.kube.patch(
        Kind::Other("api/v1", "resourcequotas"),
        "team",
        &json!({"spec": {"hard": {"requests.nvidia.com/gpu": "8"}}}),
    )?;
    let pods = test.active()?;
    test.expect_waiting(
        name_of(&pods[0]),
        "ResourceQuotaExceeded",
        "the whole gang needs 12, so raise the quota",
    )?;

    test.kube.patch(
        Kind::Other("api/v1", "resourcequotas"),
        "team",
        &json!({"spec": {"hard": {"requests.nvidia.com/gpu": "12"}}}),
    )?;
    let message = "2 of 3 pods exist: the ResourceQuota team has 0 of 12 requests.nvidia.com/gpu left, and the pods that are still to be created need 4";
    test.expect_waiting(name_of(&pods[0]), "ResourceQuotaExceeded", message)?;
    let gang = test.expect_gang(&condition(
        "Scheduled",
        false,
        "ResourceQuotaExceeded",
        "suspend or delete another workload",
    ))?;
    test.kube.expect_event(
        text(&gang["metadata"]["name"]),
        "ResourceQuotaExceeded",
        "ResourceQuota team",
    )?;
    same(
        contains(&gang, &condition("Scheduled", false, "~", "min-member")),
        false,
    )?;
    same(test.active()?.iter().filter(|pod| is_bound(pod)).count(), 1)?;

    test.kube.force_delete("holder")?;
    test.expect_all_bound(3).map(drop)
}

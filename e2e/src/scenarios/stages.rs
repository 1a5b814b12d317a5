//! Workloads whose pods come in stages.

use anyhow::Result;
use serde_json::{Value, json};

use super::fixtures::{GPU, pod, same};
use super::framework_steps::workload;
use super::owners::two_jobs;
use super::steps::{gpu_pod, name_of};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition};
use crate::rig::simulated::Simulated;

scenarios! { Simulated:
    the_workers_room_is_held_until_their_leader_is_ready,
    a_second_group_waits_for_room_that_the_first_holds,
    an_exclusive_group_goes_where_its_workers_can_follow,
    exclusive_jobs_each_get_a_rack_that_holds_them,
    stages_that_never_overlap_hold_their_peak,
    stages_that_overlap_need_their_sum,
    a_spark_drivers_executors_find_their_room_one_by_one,
    no_room_is_held_beyond_a_resource_quota,
}

fn holds_room() -> Value {
    json!({"status": {"reservation": {"reason": "Starting"}}})
}

fn the_workers_room_is_held_until_their_leader_is_ready(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("a", "r", 2)?;
    test.add_plain_node("b", "r", 2)?;
    let controller = test.submit(workload("leader-worker-set")?)?;
    test.expect_placed(&controller, 1)?;
    let gang = test.expect_gang(&holds_room())?;
    test.expect_held(1)?;
    test.kube.check(
        Kind::Gang,
        name_of(&gang),
        &condition("Degraded", false, "Whole", ""),
    )?;
    test.run_until(Some(&controller), 4)?;
    test.expect_gang(&json!({"spec": {"minMember": 4}, "status": {"phase": "Running", "running": 4, "reservation": null}}))?;
    test.expect_waiting("intruder", "Unschedulable", GPU)
}

fn a_second_group_waits_for_room_that_the_first_holds(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 7)?;
    let mut set = workload("leader-worker-set")?;
    set["spec"]["replicas"] = json!(2);
    let controller = test.submit(set)?;
    test.expect_placed(&controller, 1)?;
    test.expect_no_start(&controller, 1, 1)?;
    let cause = "3 of 4 members fit";
    test.expect_waiting("serve-1", "Unschedulable", cause)?;
    let explain = format!("explain pod/serve-1 -n {}", test.kube.namespace);
    test.run_until(Some(&controller), 4)?;
    test.kube
        .oarlock(&explain, "")?
        .expect(
            0,
            &[cause, "pods of a later stage count as 3 of the members"],
        )
        .map(drop)
}

/// Only the racks `b` and `d` have more than a few GPUs.
fn add_uneven_racks(test: &Test<Simulated>, large: u32) -> Result<()> {
    for (rack, gpus) in [("a", 1), ("b", large), ("c", large - 1), ("d", large)] {
        for node in 0..gpus {
            test.add_plain_node(&format!("{rack}{node}"), rack, 1)?;
        }
    }
    Ok(())
}

/// The racks of the pods, in the order of their names.
fn expect_own_racks(test: &Test<Simulated>, pods: &[Value], size: usize) -> Result<()> {
    let racks = pods
        .iter()
        .map(|pod| test.rack_of(pod))
        .collect::<Result<Vec<_>>>()?
        .concat();
    let [b, d] = ["b", "d"].map(|rack| rack.repeat(size));
    same(
        (
            &racks,
            [format!("{b}{d}"), format!("{d}{b}")].contains(&racks),
        ),
        (&racks, true),
    )
}

fn an_exclusive_group_goes_where_its_workers_can_follow(test: &Test<Simulated>) -> Result<()> {
    add_uneven_racks(test, 3)?;
    let mut set = workload("leader-worker-set")?;
    set["metadata"]["annotations"] =
        json!({"leaderworkerset.sigs.k8s.io/exclusive-topology": "rack"});
    let spec = &mut set["spec"];
    (spec["replicas"], spec["startupPolicy"]) = (json!(2), json!("LeaderCreated"));
    // A leader with no GPU is exempt from a gang's topology, but not from this.
    let mut leader = spec["leaderWorkerTemplate"]["workerTemplate"].clone();
    leader["spec"]["containers"][0]["resources"]["limits"] = json!({"cpu": "1"});
    spec["leaderWorkerTemplate"]["leaderTemplate"] = leader;
    let pods = test.expect_placed(&test.submit(set)?, 8)?;
    expect_own_racks(test, &pods, 4)
}

fn exclusive_jobs_each_get_a_rack_that_holds_them(test: &Test<Simulated>) -> Result<()> {
    add_uneven_racks(test, 3)?;
    let mut set = two_jobs()?;
    set["metadata"]["annotations"] = json!({"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"});
    let job = &mut set["spec"]["replicatedJobs"][0]["template"]["spec"];
    (job["parallelism"], job["completions"]) = (json!(3), json!(3));
    test.run_pods(&[gpu_pod("other", 1).in_rack("d")])?;
    let controller = test.submit(set)?;
    test.expect_no_start(&controller, 2, 1)?;
    test.kube.force_delete("other")?;
    let pods = test.expect_placed(&controller, 6)?;
    expect_own_racks(test, &pods, 3)
}

fn stages_that_never_overlap_hold_their_peak(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 5)?;
    let controller = test.submit(workload("job-set")?)?;
    let first = test.expect_placed(&controller, 1)?;
    test.expect_gang(&holds_room())?;
    // The first stage runs in the room of the second, so one GPU is free.
    test.run_pods(&[gpu_pod("beside", 1)])?;
    test.expect_held(1)?;

    test.set_phase(name_of(&first[0]), "Succeeded")?;
    test.expect_gang(&json!({"status": {"succeeded": 1, "reservation": {"reason": "Starting"}}}))?;
    test.expect_placed(&controller, 5)?;
    test.expect_gang(
        &json!({"status": {"state": "Running", "scheduled": 5, "reservation": null}}),
    )?;
    test.expect_waiting("intruder", "Unschedulable", GPU)
}

fn stages_that_overlap_need_their_sum(test: &Test<Simulated>) -> Result<()> {
    let node = test.add_plain_node("n", "r", 4)?;
    let mut set = workload("job-set")?;
    set["spec"]["startupPolicy"] = json!({"startupPolicyOrder": "InOrder"});
    set["spec"]["replicatedJobs"][0]["name"] = json!("server");
    if let Some(workers) = set["spec"]["replicatedJobs"][1].as_object_mut() {
        workers.remove("dependsOn");
    }
    let controller = test.submit(set)?;
    test.expect_no_start(&controller, 1, 0)?;
    test.set_allocatable(&node, GPU, 5)?;
    test.expect_placed(&controller, 1)?;
    test.expect_held(1)?;
    test.run_until(Some(&controller), 5)
}

fn a_spark_drivers_executors_find_their_room_one_by_one(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("a", "r", 2)?;
    test.add_plain_node("b", "r", 2)?;
    let controller = test.submit(workload("spark-application")?)?;
    test.expect_placed(&controller, 1)?;
    test.expect_held(1)?;
    test.run_until(Some(&controller), 5)?;
    test.expect_gang(&json!({"status": {"running": 5, "reservation": null}}))?;
    test.expect_waiting("intruder", "Unschedulable", GPU)
}

fn no_room_is_held_beyond_a_resource_quota(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 4)?;
    test.add_quota(&json!({"requests.nvidia.com/gpu": "3"}))?;
    test.submit(workload("spark-application")?)?.sync()?;
    test.submit(workload("leader-worker-set")?)?.sync()?;
    for first in ["pi-driver", "serve-0"] {
        test.expect_waiting(first, "ResourceQuotaExceeded", "the whole gang needs 4")?;
    }
    test.run_pods(&[pod("other", &json!({GPU: 2}))])
}

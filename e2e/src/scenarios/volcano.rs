//! The fields of Volcano's PodGroup.

use anyhow::Result;
use serde_json::{Value, json};

use super::fixtures::{GPU, Pod, same};
use super::steps::gpu_pod;
use super::{Test, scenarios};
use crate::rig::frameworks::crds::VOLCANO_GROUP;
use crate::rig::kube::{Kind, condition};
use crate::rig::simulated::Simulated;
use crate::rig::{throughout, until};

scenarios! { Simulated:
    a_group_is_answered_from_before_its_pods_to_their_end,
    each_task_gets_its_minimum_before_any_other_pod,
    a_groups_priority_preempts_and_protects,
    what_is_not_honoured_is_said,
}

pub fn member(name: &str, group: &str, gpus: u32) -> Pod {
    gpu_pod(name, gpus)
        .annotation("scheduling.k8s.io/group-name", group)
        .spec("schedulerName", json!("volcano"))
}

pub fn group(name: &str, spec: &Value) -> Value {
    json!({"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup", "metadata": {"name": name}, "spec": spec})
}

fn add_group(test: &Test<Simulated>, name: &str, spec: &Value) -> Result<()> {
    test.with_frameworks()?;
    test.kube.create(VOLCANO_GROUP, &group(name, spec))
}

fn a_group_is_answered_from_before_its_pods_to_their_end(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 2)?;
    test.add(member("early", "late", 1))?;
    test.expect_waiting(
        "early",
        "PodGroupMissing",
        "the scheduling.volcano.sh PodGroup late does not exist",
    )?;
    test.kube.force_delete("early")?;

    // The names in the sum are a ResourceQuota's, as Volcano's own controller writes them.
    let sum = json!({"count/pods": "2", "pods": "2", "requests.nvidia.com/gpu": "2", "limits.cpu": "999"});
    add_group(test, "g", &json!({"minMember": 2, "minResources": sum}))?;
    let expect = |status: Value| {
        test.kube
            .expect(VOLCANO_GROUP, "g", &json!({"status": status}))
    };
    expect(json!({"phase": "Inqueue"}))?;
    // With no status subresource, an owner's update can wipe the status.
    test.kube
        .patch(VOLCANO_GROUP, "g", &json!({"status": null}))?;
    expect(json!({"phase": "Inqueue"}))?;
    test.add(member("a", "g", 1))?;
    expect(
        json!({"phase": "Inqueue", "conditions": [{"type": "Unschedulable", "reason": "NotEnoughTasks"}]}),
    )?;
    test.add(member("b", "g", 1))?;
    test.run_until(None, 2)?;
    let version =
        expect(json!({"phase": "Running", "running": 2}))?["metadata"]["resourceVersion"].take();
    throughout(
        std::time::Duration::from_secs(1),
        "no write at rest",
        || {
            same(
                &test.kube.get(VOLCANO_GROUP, "g")?["metadata"]["resourceVersion"],
                &version,
            )
        },
    )?;
    ["a", "b"]
        .into_iter()
        .try_for_each(|pod| test.set_phase(pod, "Succeeded"))?;
    expect(json!({"phase": "Completed", "succeeded": 2, "running": 0})).map(drop)
}

fn each_task_gets_its_minimum_before_any_other_pod(test: &Test<Simulated>) -> Result<()> {
    let node = test.add_plain_node("n", "r", 4)?;
    add_group(
        test,
        "g",
        &json!({"minMember": 3, "minTaskMember": {"server": 1, "worker": 2}}),
    )?;
    let task = |name, task, gpus| member(name, "g", gpus).annotation("volcano.sh/task-spec", task);
    ["w0", "w1", "w2", "w3"]
        .into_iter()
        .try_for_each(|name| test.add(task(name, "worker", 1)))?;
    test.expect_waiting(
        "w3",
        "WaitingForMembers",
        "0 of 1 pods with the role server exist",
    )?;
    // Three workers would be enough for minMember.
    test.add(task("server", "server", 3))?;
    test.expect_held_back(&[], 5, "Unschedulable")?;
    test.set_allocatable(&node, GPU, 5)?;
    test.expect_bound(&["server", "w0", "w1"])
}

fn a_groups_priority_preempts_and_protects(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 2)?;
    let middle = test.with_priority(gpu_pod("middle", 2), 50)?;
    test.with_priority(gpu_pod("unused", 0), 100)?;
    test.run_pods(&[test.with_priority(gpu_pod("low", 2), 10)?])?;
    add_group(
        test,
        "g",
        &json!({"minMember": 2, "priorityClassName": "priority100"}),
    )?;
    ["a", "b"]
        .into_iter()
        .try_for_each(|name| test.add(member(name, "g", 1)))?;
    until("the victim's eviction", || {
        same(test.terminating()?, ["low"])
    })?;
    test.kube.force_delete("low")?;
    test.expect_bound(&["a", "b"])?;
    test.add(middle)?;
    test.expect_waiting("middle", "Unschedulable", GPU)?;
    same(test.terminating()?.len(), 0)
}

fn what_is_not_honoured_is_said(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 8)?;
    let soft = json!({"minMember": 1, "queue": "research", "priorityClassName": "absent", "networkTopology": {"mode": "soft", "highestTierAllowed": 1}});
    add_group(test, "soft", &soft)?;
    test.run_pods(&[member("starts", "soft", 1)])?;
    for field in [
        "the queue research",
        "networkTopology",
        "the priority class absent",
    ] {
        test.expect_gang(&condition("Honoured", false, "NotHonoured", field))?;
        test.kube.expect_event("starts", "NotHonoured", field)?;
    }

    add_group(
        test,
        "hard",
        &json!({"minMember": 1, "networkTopology": {"mode": "hard", "highestTierAllowed": 1}}),
    )?;
    test.add(member("waits", "hard", 1))?;
    test.expect_waiting("waits", "Unsupported", "has a hard networkTopology")?;
    test.kube.expect(
        VOLCANO_GROUP,
        "hard",
        &json!({"status": {"conditions": [{"message": "~oarlock.dev/topology-required"}]}}),
    )?;
    test.kube.patch(
        Kind::Pod,
        "waits",
        &json!({"metadata": {"annotations": {"oarlock.dev/topology-required": "rack"}}}),
    )?;
    test.node_of("waits")?;

    add_group(
        test,
        "split",
        &json!({"minMember": 1, "subGroupPolicy": [{"name": "part", "subGroupSize": 2}]}),
    )?;
    test.add(member("part", "split", 1))?;
    test.expect_waiting("part", "Unsupported", "has a subGroupPolicy")
}

//! The scheduler, on Node objects that have no kubelet. A test plays the kubelet's part by hand.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use super::fixtures::{GPU, Pod, pod, same};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition};
use crate::rig::simulated::Simulated;
use crate::rig::throughout;

scenarios! { Simulated:
    of_two_interleaved_gangs_one_runs_whole_and_the_other_holds_nothing,
    a_gang_whose_total_fits_but_whose_members_do_not_blocks_no_one,
    selectors_taints_cordons_and_the_required_topology_are_honoured,
    a_sidecars_request_counts,
    a_pod_with_a_missing_group_or_a_bad_wish_waits_with_the_reason,
    a_start_that_cannot_be_finished_is_evicted_and_then_only_rehearsed,
    deleting_a_group_undoes_half_a_start_and_leaves_a_whole_one,
    a_pod_whose_bindings_are_refused_lets_the_next_one_run,
    a_lost_member_is_replaced_ahead_of_the_queue,
    groups_of_one_name_in_two_namespaces_do_not_mix,
}

pub fn member(name: &str, gang: &str) -> Pod {
    pod(name, &json!({GPU: 1})).gang(gang)
}

fn of_two_interleaved_gangs_one_runs_whole_and_the_other_holds_nothing(
    test: &Test<Simulated>,
) -> Result<()> {
    test.add_plain_node("n", "r", 2)?;
    ["a", "b"]
        .iter()
        .try_for_each(|gang| test.add_gang(gang, &json!({"minMember": 2})))?;
    test.add(member("a1", "a"))?;
    test.add(member("b1", "b"))?;
    test.expect_waiting("b1", "WaitingForMembers", "1 of 2 pods exist")?;
    test.add(member("a2", "a"))?;
    test.add(member("b2", "b"))?;
    test.expect_waiting("b2", "Unschedulable", "0 of 2 members fit")?;
    test.expect_bound(&["a1", "a2"])?;
    ["a1", "a2"]
        .iter()
        .try_for_each(|pod| test.set_phase(pod, "Succeeded"))?;
    test.kube.expect(
        Kind::Gang,
        "a",
        &json!({"status": {"phase": "Finished", "succeeded": 2}}),
    )?;
    test.kube
        .expect(
            Kind::Gang,
            "b",
            &json!({"status": {"phase": "Scheduling", "scheduled": 2}}),
        )
        .map(drop)
}

fn a_gang_whose_total_fits_but_whose_members_do_not_blocks_no_one(
    test: &Test<Simulated>,
) -> Result<()> {
    for (name, gpus) in [("a", 6), ("b", 2), ("c", 2), ("d", 2)] {
        test.add_plain_node(name, "r", gpus)?;
    }
    for name in ["g1", "g2", "g3"] {
        test.add(
            pod(name, &json!({GPU: 4}))
                .gang("g")
                .annotation("oarlock.dev/min-member", "3"),
        )?;
    }
    test.expect_waiting(
        "g1",
        "Unschedulable",
        "enough nvidia.com/gpu is free in total",
    )?;
    test.add(pod("small", &json!({GPU: 1})))?;
    test.expect_bound(&["small"])
}

fn selectors_taints_cordons_and_the_required_topology_are_honoured(
    test: &Test<Simulated>,
) -> Result<()> {
    let [open, tainted, cordoned] =
        ["open", "tainted", "cordoned"].map(|name| test.add_plain_node(name, "a", 1));
    let (open, tainted) = (open?, tainted?);
    test.add_plain_node("far", "b", 1)?;
    test.kube.patch(
        Kind::Node,
        &tainted,
        &json!({"spec": {"taints": [{"key": "maintenance", "effect": "NoSchedule"}]}}),
    )?;
    test.kube.patch(
        Kind::Node,
        &cordoned?,
        &json!({"spec": {"unschedulable": true}}),
    )?;
    test.add_gang(
        "g",
        &json!({"minMember": 2, "topology": {"required": "rack"}}),
    )?;
    test.add(member("first", "g"))?;
    test.add(member("second", "g"))?;
    for cause in [
        "1 of 2 members fit in the best rack",
        "1 has the taint maintenance",
        "1 is cordoned",
        "1 is in another rack",
    ] {
        test.kube.expect(
            Kind::Gang,
            "g",
            &condition("Scheduled", false, "Unschedulable", cause),
        )?;
    }
    same(test.bound()?.len(), 0)?;
    test.kube.force_delete("second")?;
    test.add(member("tolerant", "g").on(&tainted).spec(
        "tolerations",
        json!([{"key": "maintenance", "operator": "Exists"}]),
    ))?;
    same(
        [test.node_of("first")?, test.node_of("tolerant")?],
        [open, tainted],
    )
}

fn a_sidecars_request_counts(test: &Test<Simulated>) -> Result<()> {
    let node = test.add_plain_node("n", "r", 0)?;
    let set_cpu = |cpu| {
        test.kube.patch(
            Kind::Node,
            &format!("{node}/status"),
            &json!({"status": {"allocatable": {"cpu": cpu}}}),
        )
    };
    set_cpu("4100m")?;
    let mut sidecar = super::fixtures::container("sidecar", &json!({"cpu": "250m"}), "");
    sidecar["restartPolicy"] = json!("Always");
    test.add(pod("p", &json!({"cpu": 4})).spec("initContainers", json!([sidecar])))?;
    test.expect_waiting("p", "Unschedulable", "too little free cpu")?;
    set_cpu("4250m")?;
    test.expect_bound(&["p"])
}

fn a_pod_with_a_missing_group_or_a_bad_wish_waits_with_the_reason(
    test: &Test<Simulated>,
) -> Result<()> {
    test.add_plain_node("n", "r", 8)?;
    let claims = json!([{"name": "gpu", "resourceClaimName": "gpu"}]);
    let cases = [
        (
            member("early", "late"),
            "PodGroupMissing",
            "late does not exist",
        ),
        (
            pod("claim", &json!({})).spec("resourceClaims", claims),
            "WaitingForDevices",
            "the ResourceClaim gpu does not exist",
        ),
        (
            member("typo", "x").annotation("oarlock.dev/min-member", "four"),
            "InvalidGang",
            "oarlock.dev/min-member is \"four\"",
        ),
        (
            pod("units", &json!({"nvidia.com/gpu.gib": "20Gi"})),
            "InvalidRequest",
            "write 20, not 20Gi",
        ),
        (
            pod("kinds", &json!({GPU: 1, "nvidia.com/gpu.shared": 1})),
            "InvalidRequest",
            "one kind of GPU",
        ),
    ];
    for (pod, reason, message) in cases {
        let name = crate::rig::kube::text(&pod.0["metadata"]["name"]).to_owned();
        test.add(pod)?;
        test.expect_waiting(&name, reason, message)?;
    }
    test.add_gang("late", &json!({"minMember": 1}))?;
    test.expect_bound(&["early"])
}

/// A gang of two, of which only `accepted` gets bound.
fn half_start(test: &Test<Simulated>, timeout: u32) -> Result<()> {
    test.add_plain_node("n", "r", 4)?;
    test.refuse_bindings()?;
    test.add_gang(
        "g",
        &json!({"minMember": 2, "scheduleTimeoutSeconds": timeout}),
    )?;
    test.add(member("accepted", "g"))?;
    test.add(member("refused", "g"))?;
    test.expect_bound(&["accepted"])
}

fn a_start_that_cannot_be_finished_is_evicted_and_then_only_rehearsed(
    test: &Test<Simulated>,
) -> Result<()> {
    half_start(test, 4)?;
    test.kube.expect(
        Kind::Pod,
        "accepted",
        &json!({"status": {"conditions": [{"type": "DisruptionTarget"}]}}),
    )?;
    test.kube.force_delete("accepted")?;
    test.add(member("again", "g"))?;
    test.expect_waiting("again", "BindFailed", "not today")?;
    throughout(Duration::from_secs(3), "nothing to be bound", || {
        same(test.bound()?.len(), 0)
    })?;
    test.kube.kubectl(&[
        "delete",
        "validatingadmissionpolicybinding",
        &test.kube.namespace,
    ])?;
    test.expect_bound(&["again", "refused"])
}

fn deleting_a_group_undoes_half_a_start_and_leaves_a_whole_one(
    test: &Test<Simulated>,
) -> Result<()> {
    half_start(test, 600)?;
    test.add_gang("whole", &json!({"minMember": 2}))?;
    ["w1", "w2"]
        .iter()
        .try_for_each(|name| test.add(member(name, "whole")))?;
    test.expect_bound(&["accepted", "w1", "w2"])?;
    for gang in ["g", "whole"] {
        test.kube.expect(
            Kind::Gang,
            gang,
            &json!({"metadata": {"finalizers": ["oarlock.dev/release-gang"]}}),
        )?;
        test.kube.delete(Kind::Gang, gang)?;
        test.kube.expect_gone(Kind::Gang, gang)?;
    }
    same(test.bound()?, ["w1", "w2"])
}

fn a_pod_whose_bindings_are_refused_lets_the_next_one_run(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 1)?;
    test.refuse_bindings()?;
    test.add(pod("refused", &json!({GPU: 1})))?;
    test.expect_waiting("refused", "BindFailed", "not today")?;
    test.add(pod("next", &json!({GPU: 1})))?;
    test.expect_bound(&["next"])
}

fn a_lost_member_is_replaced_ahead_of_the_queue(test: &Test<Simulated>) -> Result<()> {
    let drained = test.add_plain_node("drained", "r", 1)?;
    test.add_plain_node("kept", "r", 1)?;
    test.add_gang("g", &json!({"minMember": 2, "scheduleTimeoutSeconds": 2}))?;
    test.add(member("lost", "g").on(&drained))?;
    test.add(member("stays", "g"))?;
    test.expect_bound(&["lost", "stays"])?;
    ["lost", "stays"]
        .iter()
        .try_for_each(|pod| test.set_phase(pod, "Running"))?;
    test.kube
        .expect(Kind::Gang, "g", &json!({"status": {"phase": "Running"}}))?;
    let cordon = |on: bool| {
        test.kube.patch(
            Kind::Node,
            &drained,
            &json!({"spec": {"unschedulable": on}}),
        )
    };
    cordon(true)?;
    test.add(pod("queued", &json!({GPU: 1})))?;
    test.expect_waiting("queued", "Unschedulable", "cordoned")?;
    test.kube.force_delete("lost")?;
    test.add(member("replacement", "g"))?;
    let degraded = test.kube.expect(
        Kind::Gang,
        "g",
        &condition("Degraded", true, "MembersMissing", "cordoned"),
    )?;
    ensure!(
        degraded["status"]["phase"] == "Running",
        "the gang is no longer Running"
    );
    throughout(
        Duration::from_secs(3),
        "the started member to outlast the timeout",
        || same(test.bound()?, ["stays"]),
    )?;
    cordon(false)?;
    test.expect_bound(&["replacement", "stays"])
}

fn groups_of_one_name_in_two_namespaces_do_not_mix(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 8)?;
    let other = Test {
        cluster: test.cluster,
        kube: test.kube.new_namespace(&test.node_name("other"))?,
    };
    for side in [test, &other] {
        side.add_gang("g", &json!({"minMember": 2}))?;
        side.kube
            .create(Kind::Pod, &member("p", "g").on(&test.node_name("n")).0)?;
    }
    [test, &other]
        .iter()
        .try_for_each(|side| side.expect_waiting("p", "WaitingForMembers", "1 of 2 pods exist"))
}

//! A gang's life after its start, fairness, preemption, volumes, and leaders that die.

use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::fixtures::{GPU, Pod, pod, same};
use super::gangs::member;
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition};
use crate::rig::simulated::Simulated;
use crate::rig::{throughout, until};

scenarios! { Simulated:
    a_gang_gets_past_an_endless_stream_and_one_that_can_never_fit_reserves_nothing,
    a_leader_killed_among_its_bindings_leaves_a_gang_that_ends_whole,
    a_new_leader_evicts_nothing_from_a_short_gang_and_counts_a_shrunken_node,
    a_failed_member_is_replaced_after_another_succeeded,
    a_gang_stays_running_when_a_spare_member_fails,
    a_gang_that_asks_for_it_is_evicted_when_a_member_stays_lost,
    a_gated_pod_or_a_suspended_job_holds_nothing,
    members_that_disagree_and_an_unknown_topology_key_are_named,
    an_elastic_victim_loses_one_pod_and_the_room_is_kept,
    a_disruption_budget_protects_its_pods,
    a_gang_is_bound_only_after_its_volumes_are,
}

fn single(name: &str) -> Pod {
    pod(name, &json!({GPU: 1}))
}

impl Test<'_, Simulated> {
    fn add_running(&self, gang: &str, pods: &[&str]) -> Result<()> {
        let members: Vec<_> = pods.iter().map(|name| member(name, gang)).collect();
        self.run_pods(&members)
    }

    fn add_urgent(&self, pod: Pod) -> Result<()> {
        self.add(self.with_priority(pod, 1000)?)
    }
}

fn a_gang_gets_past_an_endless_stream_and_one_that_can_never_fit_reserves_nothing(
    test: &Test<Simulated>,
) -> Result<()> {
    test.alone(|test| {
        let _operator = test.cluster.operator_with(&["--reserve-after-seconds=10", "--preemption=false"])?;
        test.add_plain_node("n", "r", 4)?;
        test.add_gang("huge", &json!({"minMember": 5}))?;
        (0..5).try_for_each(|number| test.add(member(&format!("huge{number}"), "huge")))?;
        test.add(single("s0"))?;
        test.node_of("s0")?;
        test.add_gang("g", &json!({"minMember": 4}))?;
        (0..4).try_for_each(|number| test.add_urgent(member(&format!("g{number}"), "g")))?;
        // Each single pod ends only once the next is bound, so the node is never empty by chance.
        let mut last = 0;
        loop {
            let next = format!("s{}", last + 1);
            test.add(single(&next))?;
            let passed = until("the next pod's turn", || {
                let pod = test.kube.get(Kind::Pod, &next)?;
                ensure!(pod["status"]["conditions"].is_array(), "it has had no turn");
                Ok(pod["spec"]["nodeName"].is_string())
            })?;
            if !passed {
                break;
            }
            test.set_phase(&format!("s{last}"), "Succeeded")?;
            last += 1;
            ensure!(last < 2000, "the gang never reserved");
        }
        ensure!(last > 0 && test.terminating()?.is_empty(), "no small pod passed the gang, or one was preempted");
        test.kube.expect(
            Kind::Gang,
            "g",
            &json!({"status": {"reservation": {"reason": "Waited", "nodes": [test.node_name("n")], "until": "~"}}}),
        )?;
        test.kube.check(Kind::Gang, "huge", &json!({"status": {"reservation": null}}))?;
        test.set_phase(&format!("s{last}"), "Succeeded")?;
        test.kube.expect(Kind::Gang, "g", &json!({"status": {"scheduled": 4, "reservation": null}}))?;
        test.set_phase("g0", "Succeeded")?;
        test.node_of(&format!("s{}", last + 1)).map(drop)
    })
}

fn a_leader_killed_among_its_bindings_leaves_a_gang_that_ends_whole(
    test: &Test<Simulated>,
) -> Result<()> {
    test.alone(|test| {
        test.add_plain_node("n", "r", 40)?;
        // The refusals hold the leader at the half-way point, whenever the kill lands.
        test.refuse_bindings()?;
        test.add_gang("g", &json!({"minMember": 40}))?;
        (0..20).try_for_each(|number| {
            ["accepted", "refused"]
                .iter()
                .try_for_each(|kind| test.add(member(&format!("{kind}{number}"), "g")))
        })?;
        let first = test.cluster.operator()?;
        until("the first Binding", || {
            same(test.bound()?.is_empty(), false)
        })?;
        first.process.signal(Signal::KILL)?;
        test.kube.kubectl(&[
            "delete",
            "validatingadmissionpolicybinding",
            &test.kube.namespace,
        ])?;
        test.add_urgent(pod("rival", &json!({GPU: 20})))?;
        let _second = test.cluster.operator_with(&["--preemption=false"])?;
        test.kube.expect(
            Kind::Gang,
            "g",
            &json!({"status": {"scheduled": 40, "startedAttempt": "~"}}),
        )?;
        same((test.bound()?.len(), test.terminating()?.len()), (40, 0))
    })
}

fn a_new_leader_evicts_nothing_from_a_short_gang_and_counts_a_shrunken_node(
    test: &Test<Simulated>,
) -> Result<()> {
    test.alone(|test| {
        let first = test.cluster.operator()?;
        let node = test.add_plain_node("n", "r", 4)?;
        test.add_gang("g", &json!({"minMember": 5, "scheduleTimeoutSeconds": 1}))?;
        test.add(pod("launcher", &json!({})).gang("g"))?;
        test.add_running("g", &["w1", "w2", "w3", "w4"])?;
        test.kube
            .expect(Kind::Gang, "g", &json!({"status": {"startedAttempt": "~"}}))?;
        test.kube.force_delete("launcher")?;
        first.process.signal(Signal::KILL)?;
        test.kube.patch(
            Kind::Node,
            &format!("{node}/status"),
            &json!({"status": {"allocatable": {GPU: "3"}}}),
        )?;
        test.add(single("p"))?;
        let _second = test.cluster.operator()?;
        test.expect_waiting("p", "Unschedulable", "too little free nvidia.com/gpu")?;
        test.kube.expect(
            Kind::Gang,
            "g",
            &condition("Degraded", true, "MembersMissing", "1 of 5"),
        )?;
        throughout(Duration::from_secs(2), "the workers to stay", || {
            same(test.bound()?, ["w1", "w2", "w3", "w4"])
        })
    })
}

fn a_failed_member_is_replaced_after_another_succeeded(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 2)?;
    test.add_gang("g", &json!({"minMember": 2}))?;
    test.add_running("g", &["a", "b"])?;
    test.set_phase("a", "Succeeded")?;
    test.set_phase("b", "Failed")?;
    test.kube.expect(
        Kind::Gang,
        "g",
        &json!({"status": {"phase": "Failed", "succeeded": 1, "failed": 1}}),
    )?;
    test.add_running("g", &["again"])?;
    test.set_phase("again", "Succeeded")?;
    test.kube
        .expect(
            Kind::Gang,
            "g",
            &json!({"status": {"phase": "Finished", "succeeded": 2}}),
        )
        .map(drop)
}

fn a_gang_stays_running_when_a_spare_member_fails(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 3)?;
    test.add_gang("g", &json!({"minMember": 2}))?;
    test.add_running("g", &["a", "b", "c"])?;
    test.set_phase("c", "Failed")?;
    let conditions = json!([{"type": "Degraded", "status": "False"}]);
    test.kube
        .expect(
            Kind::Gang,
            "g",
            &json!({"status": {"phase": "Running", "running": 2, "failed": 1, "conditions": conditions}}),
        )
        .map(drop)
}

fn a_gang_that_asks_for_it_is_evicted_when_a_member_stays_lost(
    test: &Test<Simulated>,
) -> Result<()> {
    test.add_plain_node("n", "r", 2)?;
    test.add_gang(
        "g",
        &json!({"minMember": 2, "onMemberLoss": "Evict", "scheduleTimeoutSeconds": 3}),
    )?;
    test.add_running("g", &["a", "b"])?;
    test.kube.force_delete("b")?;
    test.kube.expect(
        Kind::Gang,
        "g",
        &condition("Degraded", true, "MembersMissing", ""),
    )?;
    until("the other member to be evicted", || {
        same(test.terminating()?, ["a"])
    })
}

fn a_gated_pod_or_a_suspended_job_holds_nothing(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 2)?;
    let mut template = single("")
        .annotation("oarlock.dev/min-member", "all")
        .on(&test.node_name("n"))
        .0;
    template["metadata"]["name"] = Value::Null;
    test.kube.create(Kind::Job, &json!({"metadata": {"name": "j"}, "spec": {"parallelism": 9, "completions": 2, "suspend": true, "template": template}}))?;
    test.add_gang("g", &json!({"minMember": 2}))?;
    test.add(member("open", "g"))?;
    test.add(member("gated", "g").spec("schedulingGates", json!([{"name": "example.com/quota"}])))?;
    test.expect_waiting("open", "WaitingForMembers", "1 more have scheduling gates")?;
    test.add(pod("other", &json!({GPU: 2})))?;
    test.expect_bound(&["other"])?;
    test.kube.force_delete("other")?;
    test.kube.patch(
        Kind::Pod,
        "gated",
        &json!({"spec": {"schedulingGates": null}}),
    )?;
    test.expect_bound(&["gated", "open"])?;
    ["gated", "open"]
        .iter()
        .try_for_each(|pod| test.kube.force_delete(pod))?;
    test.kube
        .patch(Kind::Job, "j", &json!({"spec": {"suspend": false}}))?;
    until("the Job's two pods", || same(test.bound()?.len(), 2))
}

fn members_that_disagree_and_an_unknown_topology_key_are_named(
    test: &Test<Simulated>,
) -> Result<()> {
    test.add_plain_node("n", "r", 8)?;
    let sized = |name, gang, size| member(name, gang).annotation("oarlock.dev/min-member", size);
    test.add(sized("a", "odd", "2"))?;
    test.add(sized("b", "odd", "3"))?;
    test.add(
        sized("lost", "lost", "1")
            .annotation("oarlock.dev/topology-required", "example.com/nowhere"),
    )?;
    test.add(sized("vast", "vast", "20001"))?;
    test.add(single("fine"))?;
    test.expect_waiting("a", "InvalidGang", "pods a and b disagree")?;
    test.expect_waiting(
        "lost",
        "Unschedulable",
        "no node has the label example.com/nowhere",
    )?;
    test.expect_waiting("vast", "InvalidGang", "at most 20000 pods")?;
    test.expect_bound(&["fine"])
}

fn an_elastic_victim_loses_one_pod_and_the_room_is_kept(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 11)?;
    test.add_gang("e", &json!({"minMember": 1}))?;
    let names: Vec<_> = (0..11).map(|number| format!("e{number}")).collect();
    test.add_running("e", &names.iter().map(String::as_str).collect::<Vec<_>>())?;
    test.add(member("waiting", "e"))?;
    test.add_urgent(single("urgent"))?;
    test.expect_waiting("urgent", "Preempting", "room on 1 node is reserved")?;
    let victims = until("an eviction", || {
        test.terminating()
            .and_then(|victims| same(victims.len(), 1).map(|()| victims))
    })?;
    throughout(Duration::from_secs(2), "one victim", || {
        same(&test.terminating()?, &victims)
    })?;
    test.kube.force_delete(&victims[0])?;
    test.node_of("urgent")?;
    test.expect_waiting("waiting", "Unschedulable", "too little free")
}

fn a_disruption_budget_protects_its_pods(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 2)?;
    test.add_gang("g", &json!({"minMember": 2}))?;
    let spec =
        json!({"minAvailable": 2, "selector": {"matchLabels": {"oarlock.dev/pod-group": "g"}}});
    test.kube.apply(
        &json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "keep"}, "spec": spec})
            .to_string(),
    )?;
    test.add_running("g", &["a", "b"])?;
    test.add_urgent(single("urgent"))?;
    test.expect_waiting("urgent", "Unschedulable", "too little free")?;
    same(test.terminating()?.len(), 0)?;
    test.kube.kubectl(&["delete", "pdb", "keep"])?;
    until("the whole gang to be evicted", || {
        same(test.terminating()?, ["a", "b"])
    })
}

fn a_gang_is_bound_only_after_its_volumes_are(test: &Test<Simulated>) -> Result<()> {
    let (near, far) = (
        test.add_plain_node("near", "a", 2)?,
        test.add_plain_node("far", "b", 1)?,
    );
    let (made, local) = (test.node_name("made"), test.node_name("local"));
    for (name, provisioner) in [
        (&made, "example.com/disks"),
        (&local, "kubernetes.io/no-provisioner"),
    ] {
        test.kube.create(Kind::Class, &json!({"metadata": {"name": name}, "provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"}))?;
    }
    let volume = |class: &str, node: &str, claim: Value| {
        let on_node = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]}]});
        let spec = json!({"storageClassName": class, "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "local": {"path": "/disk"}, "nodeAffinity": {"required": on_node}, "claimRef": claim});
        test.kube.create(
            Kind::Volume,
            &json!({"metadata": {"name": class}, "spec": spec}),
        )
    };
    volume(&local, &far, Value::Null)?;
    let claim = |class: &str| json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    test.add_gang("g", &json!({"minMember": 2}))?;
    test.add(member("a", "g").spec(
        "volumes",
        json!([{"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": claim(&made)}}}]),
    ))?;
    test.add(member("b", "g").spec(
        "volumes",
        json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]),
    ))?;
    test.expect_waiting("b", "WaitingForVolumes", "data does not exist")?;
    test.kube.create(
        Kind::Claim,
        &json!({"metadata": {"name": "data"}, "spec": claim(&local)}),
    )?;
    test.kube
        .expect(Kind::Claim, "data", &json!({"status": {"phase": "Bound"}}))?;
    let asked = test.kube.expect(
        Kind::Claim,
        "a-scratch",
        &json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": near}}}),
    )?;
    test.kube.expect(
        Kind::Gang,
        "g",
        &json!({"status": {"scheduled": 0, "reservation": {"reason": "Volumes", "nodeCount": 2}}}),
    )?;
    // The test plays the provisioner.
    volume(
        &made,
        &near,
        json!({"namespace": test.kube.namespace, "name": "a-scratch", "uid": asked["metadata"]["uid"]}),
    )?;
    same([test.node_of("a")?, test.node_of("b")?], [near, far])
}

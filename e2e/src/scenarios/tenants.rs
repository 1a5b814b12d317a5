//! What one tenant writes must not stop the scheduler for the others.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::fixtures::same;
use super::gangs::member;
use super::steps::gpu_pod;
use super::{Test, scenarios};
use crate::rig::kube::{Kind, in_parallel};
use crate::rig::simulated::Simulated;
use crate::rig::until;

scenarios! { Simulated:
    a_pod_with_an_unreadable_time_stops_no_one_and_its_room_is_counted,
    a_large_gang_with_a_segment_for_each_host_is_bound_and_the_leader_keeps_its_lease,
    thousands_of_anti_affinity_terms_keep_off_only_the_pod_that_one_matches,
}

fn a_pod_with_an_unreadable_time_stops_no_one_and_its_room_is_counted(
    test: &Test<Simulated>,
) -> Result<()> {
    test.alone(|test| {
        let node = test.add_plain_node("n", "r", 2)?;
        let odd = gpu_pod("odd", 1).label("managedFields", "x");
        test.add(odd.spec("nodeName", json!(node)))?;
        let entry = json!({
            "manager": "odd", "operation": "Update", "apiVersion": "v1", "time": "9999-12-31T23:59:59Z",
            "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:labels": {"f:managedFields": {}}}},
        });
        let fields = json!({"metadata": {"managedFields": [entry]}});
        test.kube.patch(Kind::Pod, "odd", &fields)?;
        test.kube.check(Kind::Pod, "odd", &fields)?;

        let _operator = test.cluster.operator()?;
        test.add(gpu_pod("fits", 1))?;
        test.expect_bound(&["fits", "odd"])?;
        test.add(gpu_pod("surplus", 1))?;
        test.expect_held_back(&["fits", "odd"], 1, "Unschedulable")
    })
}

fn a_large_gang_with_a_segment_for_each_host_is_bound_and_the_leader_keeps_its_lease(
    test: &Test<Simulated>,
) -> Result<()> {
    const SIZE: usize = 600;
    test.alone(|test| {
        let topology = json!({"segment": {"key": "kubernetes.io/hostname", "size": 1}});
        test.add_gang("g", &json!({"minMember": SIZE, "topology": topology}))?;
        in_parallel(&(0..SIZE).collect::<Vec<_>>(), |number| {
            test.add_plain_node(&format!("n{number}"), "r", 1)?;
            test.add(member(&format!("p{number}"), "g"))
        })?;
        test.add_plain_node("spare", "r", 1)?;
        test.add(gpu_pod("behind", 1))?;

        let mut operator = test.cluster.operator_with(&["--lease-seconds=9"])?;
        let whole = json!({"status": {"scheduled": SIZE}});
        until("the gang to be bound", || {
            if !operator.process.has_ended() {
                test.kube.check(Kind::Gang, "g", &whole)?;
                test.kube
                    .check(Kind::Pod, "behind", &json!({"spec": {"nodeName": "~"}}))?;
            }
            Ok(())
        })?;
        ensure!(!operator.process.has_ended(), "the leader has stopped");
        same(test.bound()?.len(), SIZE + 1)
    })
}

fn thousands_of_anti_affinity_terms_keep_off_only_the_pod_that_one_matches(
    test: &Test<Simulated>,
) -> Result<()> {
    let node = test.add_plain_node("n", "r", 4)?;
    let term = |number: u32| json!({"topologyKey": "rack", "labelSelector": {"matchLabels": {"app": format!("a{number}")}}});
    let terms: Vec<Value> = (0..8000).map(term).collect();
    let affinity =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}});
    let aloof = gpu_pod("aloof", 1).spec("affinity", affinity);
    test.add(aloof.spec("nodeName", json!(node)))?;
    test.add(gpu_pod("matched", 1).label("app", "a7999"))?;
    test.add(gpu_pod("unmatched", 1).label("app", "b"))?;
    test.node_of("unmatched")?;
    test.expect_waiting("matched", "Unschedulable", "affinity")?;
    test.kube.force_delete("aloof")?;
    test.expect_bound(&["matched", "unmatched"])
}

//! Kubernetes' own gang API, which the API server here is too old to serve. CRDs of another group stand in for its
//! kinds. A proxy shows them to the operator under their real group, and gives pods the fields that they cannot store.

use anyhow::Result;
use serde_json::{Value, json};

use super::fixtures::{GPU, Pod, same};
use super::steps::gpu_pod;
use super::{Test, scenarios};
use crate::rig::frameworks::crds;
use crate::rig::kube::{Kind, condition};
use crate::rig::simulated::Simulated;
use crate::rig::until;

scenarios! { Simulated:
    each_releases_gang_api_is_found_and_served,
}

const WORKLOAD: Kind = Kind::Other("apis/scheduling.example.com/v1alpha1", "workloads");
const GROUP_1_36: Kind = Kind::Other("apis/scheduling.example.com/v1alpha2", "podgroups");
const GROUP_1_37: Kind = Kind::Other("apis/scheduling.example.com/v1beta1", "podgroups");
const FIELDS: &str = "example.com/spec";

fn member(name: &str, fields: &Value) -> Pod {
    gpu_pod(name, 1).annotation(FIELDS, &fields.to_string())
}

fn move_fields_into_the_spec(object: &mut Value) {
    let fields = object["metadata"]["annotations"][FIELDS]
        .as_str()
        .and_then(|text| serde_json::from_str(text).ok());
    if let Some(Value::Object(fields)) = fields {
        fields
            .into_iter()
            .for_each(|(name, value)| object["spec"][name] = value);
    }
}

fn each_releases_gang_api_is_found_and_served(test: &Test<Simulated>) -> Result<()> {
    test.alone(|test| {
        let (proxy, kubeconfig) = test.cluster.proxy(&test.cluster.operator_config, 0)?;
        proxy.set(|faults| {
            faults.rewrite = Some(move_fields_into_the_spec);
            faults.alias = Some(("scheduling.k8s.io", "scheduling.example.com"));
        });
        // The shipped role's rights over the real group, and no others.
        let role = test
            .kube
            .kubectl(&["get", "clusterrole", "oarlock-operator", "-o", "json"])?;
        let role = role.replace(
            "\"scheduling.k8s.io\"",
            "\"scheduling.k8s.io\", \"scheduling.example.com\"",
        );
        test.kube.kubectl_with(&["replace", "-f", "-"], &role)?;
        let _operator = test
            .cluster
            .operator_through(&kubeconfig, &["--lease-seconds=60"])?;
        test.add_plain_node("a", "a", 1)?;
        test.add_plain_node("b", "b", 2)?;
        workloads_of_1_35(test)?;
        groups(
            test,
            GROUP_1_36,
            "v1alpha2",
            "PodGroupScheduled",
            &json!("PodGroup"),
        )?;
        test.kube
            .kubectl(&["delete", "crd", "podgroups.scheduling.example.com"])?;
        groups(
            test,
            GROUP_1_37,
            "v1beta1",
            "PodGroupInitiallyScheduled",
            &json!({"all": {}}),
        )
    })
}

fn clear(test: &Test<Simulated>) -> Result<()> {
    test.kube
        .kubectl(&["delete", "pods", "--all", "--force"])
        .map(drop)
}

fn workloads_of_1_35(test: &Test<Simulated>) -> Result<()> {
    let add = |name: &str, group: &str, replica: &str| {
        test.add(member(name, &json!({"workloadRef": {"name": "w", "podGroup": group, "podGroupReplicaKey": replica}})))
    };
    add("x0", "workers", "x")?;
    test.expect_waiting(
        "x0",
        "PodGroupMissing",
        "the scheduling.k8s.io Workload w does not exist",
    )?;
    crds::install(&test.kube, WORKLOAD, "Workload")?;
    let groups = json!([{"name": "workers", "policy": {"gang": {"minCount": 2}}}, {"name": "helpers", "policy": {"basic": {}}}]);
    test.kube.create(WORKLOAD, &json!({"apiVersion": "scheduling.example.com/v1alpha1", "kind": "Workload", "metadata": {"name": "w"}, "spec": {"podGroups": groups}}))?;

    // Each replica key is a gang of its own.
    add("y0", "workers", "y")?;
    test.expect_held_back(&[], 2, "WaitingForMembers")?;
    add("x1", "workers", "x")?;
    test.expect_bound(&["x0", "x1"])?;
    add("y1", "workers", "y")?;
    test.expect_held_back(&["x0", "x1"], 2, "Unschedulable")?;
    add("h0", "helpers", "")?;
    test.expect_bound(&["h0", "x0", "x1"])?;
    clear(test)
}

fn groups(
    test: &Test<Simulated>,
    kind: Kind,
    version: &str,
    scheduled: &str,
    whole: &Value,
) -> Result<()> {
    crds::install(&test.kube, kind, "PodGroup")?;
    let add_group = |name: &str, spec: Value| {
        test.kube.create(kind, &json!({"apiVersion": format!("scheduling.example.com/{version}"), "kind": "PodGroup", "metadata": {"name": name}, "spec": spec}))
    };
    let add = |name: &str, group: &str| {
        test.add(member(
            name,
            &json!({"schedulingGroup": {"podGroupName": group}}),
        ))
    };

    add_group("basic", json!({"schedulingPolicy": {"basic": {}}}))?;
    ["b0", "b1", "b2", "b3"]
        .into_iter()
        .try_for_each(|name| add(name, "basic"))?;
    test.expect_bound(&["b0", "b1", "b2"])?;
    test.expect_waiting("b3", "Unschedulable", GPU)?;
    test.kube
        .expect(kind, "basic", &condition(scheduled, true, "Scheduled", ""))?;
    clear(test)?;

    add_group(
        "claims",
        json!({"schedulingPolicy": {"basic": {}}, "resourceClaims": [{"name": "c", "resourceClaimName": "c"}]}),
    )?;
    add("c0", "claims")?;
    test.expect_waiting("c0", "Unsupported", "has DRA resource claims")?;
    test.kube.force_delete("c0")?;

    // Three GPUs are free, but no rack has them.
    let spec = json!({"schedulingPolicy": {"gang": {"minCount": 3}}, "schedulingConstraints": {"topology": [{"key": "rack"}]}, "disruptionMode": whole, "priority": 5});
    add_group("gang", spec)?;
    ["g0", "g1", "g2"]
        .into_iter()
        .try_for_each(|name| add(name, "gang"))?;
    test.kube.expect(
        kind,
        "gang",
        &condition(scheduled, false, "Unschedulable", "2 of 3 members fit"),
    )?;
    same(test.bound()?.len(), 0)?;
    test.kube.patch(
        kind,
        "gang",
        &json!({"spec": {"schedulingPolicy": {"gang": {"minCount": 1}}}}),
    )?;
    test.expect_bound(&["g0", "g1"])?;
    test.kube
        .expect(kind, "gang", &condition(scheduled, true, "Scheduled", ""))?;

    // It could spare a member, but for its disruption mode.
    test.kube.force_delete("g2")?;
    add_group(
        "urgent",
        json!({"schedulingPolicy": {"gang": {"minCount": 2}}, "priority": 9}),
    )?;
    // One of them takes the free GPU.
    add("u0", "urgent")?;
    test.add(
        member(
            "u1",
            &json!({"schedulingGroup": {"podGroupName": "urgent"}}),
        )
        .in_rack("a"),
    )?;
    until("the victims' eviction", || {
        same(test.terminating()?, ["g0", "g1"])
    })?;
    test.kube.expect(
        kind,
        "gang",
        &condition("DisruptionTarget", true, "PreemptionByScheduler", ""),
    )?;
    test.add(member("g3", &json!({"schedulingGroup": {"podGroupName": "gang"}})).in_rack("none"))?;
    test.expect_turn("g3")?;
    test.kube.expect(kind, "gang", &json!({"status": {"conditions": [{"type": scheduled, "status": if kind == GROUP_1_37 { "True" } else { "False" }}]}}))?;
    clear(test)
}

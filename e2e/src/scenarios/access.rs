//! Who may do what, and the bundle before the real API.

use anyhow::{Result, ensure};
use oarlock_hardware::Hardware;
use serde_json::{Value, json};

use super::fixtures::{GPU, SHARED, ours, pod, same};
use super::{Test, scenarios};
use crate::manifests;
use crate::rig::dra;
use crate::rig::kube::{Kind, Kube};
use crate::rig::real::SYSTEM;
use crate::rig::simulated::Simulated;
use crate::rig::until;

scenarios! { Simulated:
    each_account_has_only_the_rights_that_it_needs,
    an_agent_can_write_only_its_own_nodes_objects,
    the_operator_can_change_only_the_devices_labels_on_a_node,
    the_operator_can_change_only_its_own_condition_of_a_nodes_status,
    refused_labels_hold_up_neither_a_nodes_rules_nor_its_finalizer,
    the_scheduler_alone_needs_no_right_over_nodes_or_daemon_sets,
    a_namespaces_users_manage_its_gangs_and_domains_and_nothing_else,
    the_real_crd_accepts_the_bundles_csv_and_the_api_its_examples,
}

/// The path of the Operator Framework's ClusterServiceVersion CRD.
const CSV_CRD: &str = "OARLOCK_E2E_CSV_CRD";

/// kubectl also fails when it gets no answer, so its exit code does not show a refusal.
fn check_right(kube: &Kube, user: &str, request: &str, allowed: bool) -> Result<()> {
    let command = format!("auth can-i {request} --as={user}");
    let answer = kube
        .kubectl(&command.split(' ').collect::<Vec<_>>())
        .unwrap_or_else(|refusal| refusal.to_string());
    let expected = if allowed { "yes" } else { "no" };
    // A refusal may have its reason after a dash.
    let mut verdicts = answer.lines().filter_map(|line| line.split(" - ").next());
    ensure!(verdicts.any(|word| word == expected), "{command}: {answer}");
    Ok(())
}

fn each_account_has_only_the_rights_that_it_needs(test: &Test<Simulated>) -> Result<()> {
    let cases = [
        ("operator", "create pods --subresource=binding", true),
        ("operator", "get secrets", false),
        ("operator", "create pods", false),
        ("operator", "patch daemonsets/oarlock-agent", false),
        ("operator", "update ndev --subresource=status", false),
        ("agent", "update ndev --subresource=status", true),
        ("agent", "update ndev", false),
        ("agent", "patch nodes", false),
        ("agent", "list cdom", false),
        ("keeper", "list pods", false),
    ];
    for (account, request, allowed) in cases {
        let user = format!("system:serviceaccount:{SYSTEM}:oarlock-{account}");
        check_right(&test.kube, &user, request, allowed)?;
    }
    Ok(())
}

fn refused(result: Result<()>, cause: &str) -> Result<()> {
    let refusal = result
        .err()
        .map(|error| error.to_string())
        .unwrap_or_default();
    ensure!(
        refusal.contains(": 403 ") && refusal.contains(cause),
        "expected a refusal with {cause:?}, and got {refusal:?}"
    );
    Ok(())
}

fn an_agent_can_write_only_its_own_nodes_objects(test: &Test<Simulated>) -> Result<()> {
    let (own, other, bare) = (
        test.node("own", None)?,
        test.node("other", None)?,
        test.add_plain_node("bare", "r", 1)?,
    );
    let agent = |node| Kube::connect(&test.cluster.control.kubeconfig_of("oarlock-agent", node)?);
    let rewrite = |agent: &Kube, node: &str| {
        let url = format!("/apis/oarlock.dev/v1alpha1/nodedevices/{node}/status");
        until("a write with no conflict", || {
            match agent.send("PUT", &url, Some(&test.kube.get(Kind::Devices, node)?)) {
                Err(error) if error.to_string().contains(": 409 ") => Err(error),
                answered => Ok(answered.map(drop)),
            }
        })?
    };
    let event = |node: &str| -> Value {
        json!({
            "metadata": {"generateName": "e-"}, "eventTime": "2026-01-01T00:00:00.000000Z", "type": "Normal", "reason": "R", "action": "A",
            "reportingController": "example.com/test", "reportingInstance": "i", "regarding": {"kind": "Node", "name": node},
        })
    };
    let record = |agent: &Kube, node| {
        agent
            .send(
                "POST",
                "/apis/events.k8s.io/v1/namespaces/default/events",
                Some(&event(node)),
            )
            .map(drop)
    };
    let (bound, unbound) = (agent(Some(own.name()))?, agent(None)?);
    rewrite(&bound, own.name())?;
    record(&bound, own.name())?;
    refused(
        rewrite(&bound, other.name()),
        "only the NodeDevices of that node",
    )?;
    refused(
        record(&bound, other.name()),
        "only Events regarding that Node",
    )?;
    refused(
        bound.create(Kind::Devices, &ours("NodeDevices", &bare, &json!({}))),
        "only the NodeDevices of that node",
    )?;
    refused(
        agent(Some(&bare))?.create(
            Kind::Devices,
            &ours("NodeDevices", &bare, &json!({"cordoned": ["x"]})),
        ),
        "empty spec",
    )?;
    let publish = |driver, node| bound.create(Kind::Slice, &dra::slice(driver, node, &[]));
    refused(
        publish("gpu.nvidia.com", other.name()),
        "its own drivers on that node",
    )?;
    refused(
        publish("nic.example.com", own.name()),
        "its own drivers on that node",
    )?;
    refused(
        publish("gpu.nvidia.com", own.name()),
        "must begin with its node and its driver",
    )?;
    test.kube
        .create(Kind::Slice, &dra::slice("gpu.nvidia.com", &bare, &[]))?;
    refused(
        bound.delete(Kind::Slice, &bare),
        "its own drivers on that node",
    )?;
    refused(rewrite(&unbound, own.name()), "names no node")
}

/// Patches the Node with the operator's account.
fn patch_as_operator(test: &Test<Simulated>, node: &str, patch: &Value) -> Result<()> {
    Kube::connect(&test.cluster.operator_config)?
        .patch(Kind::Node, node, patch)
        .map(drop)
}

fn the_operator_can_change_only_the_devices_labels_on_a_node(test: &Test<Simulated>) -> Result<()> {
    let node = test.add_plain_node("n", "r", 1)?;
    let patch = |patch: Value| patch_as_operator(test, &node, &patch);
    let metadata = |field: &str, value: Value| patch(json!({"metadata": {field: value}}));
    for value in [json!("4"), json!("8"), Value::Null] {
        metadata(
            "labels",
            json!({"nvidia.com/gpu.count": value, "habana.ai/gaudi.count": value}),
        )?;
        metadata("annotations", json!({"oarlock.dev/owned-labels": value}))?;
    }
    for labels in [
        json!({"node-role.kubernetes.io/control-plane": ""}),
        json!({"nvidia.com/gpu.deploy.driver": "false"}),
        json!({"test": "another"}),
        json!({"test": null}),
        Value::Null,
    ] {
        refused(metadata("labels", labels), "only the labels that describe")?;
    }
    refused(
        metadata("annotations", json!({"oarlock.dev/cordoned-devices": "x"})),
        "no annotation",
    )?;
    refused(
        metadata("finalizers", json!(["example.com/keep"])),
        "finalizers or owners",
    )?;
    refused(
        patch(json!({"spec": {"unschedulable": true}})),
        "a Node's spec",
    )?;
    refused(
        patch(json!({"spec": {"taints": [{"key": "k", "effect": "NoExecute"}]}})),
        "a Node's spec",
    )
}

fn the_operator_can_change_only_its_own_condition_of_a_nodes_status(
    test: &Test<Simulated>,
) -> Result<()> {
    let node = format!("{}/status", test.add_plain_node("n", "r", 1)?);
    let patch = |status: Value| patch_as_operator(test, &node, &json!({"status": status}));
    let [ready, fault] =
        ["Ready", "DeviceFault"].map(|kind| json!({"type": kind, "status": "True"}));
    patch(json!({"conditions": [ready, fault]}))?;
    let others = [
        json!({"conditions": [fault]}),
        json!({"conditions": [ready, {"type": "MemoryPressure", "status": "True"}]}),
        json!({"allocatable": {"cpu": "1"}}),
    ];
    others
        .into_iter()
        .try_for_each(|status| refused(patch(status), "but the condition DeviceFault"))
}

fn refused_labels_hold_up_neither_a_nodes_rules_nor_its_finalizer(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, 2, None, 0))?;
    let name = &test.kube.namespace;
    let nodes = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["nodes"]});
    let policy = json!({
        "matchConstraints": {"resourceRules": [nodes], "objectSelector": {"matchLabels": {"test": name}}},
        "validations": [{"expression": "!('nvidia.com/gpu.count' in object.metadata.labels)", "message": "not here", "reason": "Forbidden"}],
    });
    test.deny(name, &policy)?;
    until("the policy to take effect", || {
        let tried = test.kube.kubectl(&[
            "label",
            "node",
            node.name(),
            "nvidia.com/gpu.count=2",
            "--dry-run=server",
        ]);
        same(
            tried.is_err_and(|error| error.to_string().contains("not here")),
            true,
        )
    })?;

    node.boot()?;
    node.expect_allocatable(GPU, 2)?;
    test.share_on(
        node.name(),
        &json!([{"strategy": "TimeSlicing", "shares": 2}]),
    )?;
    node.expect_allocatable(SHARED, 4)?;
    let uid = || anyhow::Ok(test.kube.get(Kind::Devices, node.name())?["metadata"]["uid"].take());
    let first = uid()?;
    test.kube.delete(Kind::Devices, node.name())?;
    until("a new NodeDevices", || same(uid()? == first, false))?;

    test.kube.kubectl(&[
        "delete",
        "validatingadmissionpolicy,validatingadmissionpolicybinding",
        name,
    ])?;
    let labelled = json!({"metadata": {"labels": {"nvidia.com/gpu.count": "2"}}});
    test.kube
        .expect(Kind::Node, node.name(), &labelled)
        .map(drop)
}

fn the_scheduler_alone_needs_no_right_over_nodes_or_daemon_sets(
    test: &Test<Simulated>,
) -> Result<()> {
    test.alone(|test| {
        let system = test.kube.in_namespace(SYSTEM);
        // All that config/scheduler-only leaves out of the operator's rights.
        system.kubectl(&[
            "delete",
            "clusterrolebinding,rolebinding",
            "oarlock-node-manager",
        ])?;
        for request in [
            "patch nodes",
            "update ndev",
            "create daemonsets/oarlock-agent",
            "delete pods",
        ] {
            let user = format!("system:serviceaccount:{SYSTEM}:oarlock-operator");
            until(request, || check_right(&system, &user, request, false))?;
        }
        let _operator = test.cluster.operator_with(&[])?;
        test.add_plain_node("n", "r", 2)?;
        for name in ["a", "b"] {
            test.add(
                pod(name, &json!({GPU: 1}))
                    .gang("g")
                    .annotation("oarlock.dev/min-member", "2"),
            )?;
        }
        test.node_of("a").and(test.node_of("b"))?;
        let log = std::fs::read_to_string(test.cluster.control.dir.join("operator.log"))?;
        ensure!(!log.contains("forbidden"), "it lacks a right:\n{log}");
        Ok(())
    })
}

fn a_namespaces_users_manage_its_gangs_and_domains_and_nothing_else(
    test: &Test<Simulated>,
) -> Result<()> {
    for role in ["view", "edit"] {
        test.kube.kubectl(&[
            "create",
            "rolebinding",
            role,
            "--clusterrole",
            role,
            "--user",
            role,
        ])?;
    }
    let cases = [
        ("view", "list gangs", true),
        ("view", "watch cdom", true),
        ("view", "create gangs", false),
        ("edit", "create gangs", true),
        ("edit", "delete cdom", true),
        ("edit", "update cdom --subresource=status", false),
        ("edit", "create gangs --namespace=kube-system", false),
        ("edit", "list ndev --all-namespaces", false),
        ("edit", "create sharingpolicies --all-namespaces", false),
    ];
    for (user, request, allowed) in cases {
        until(request, || check_right(&test.kube, user, request, allowed))?;
    }
    Ok(())
}

fn the_real_crd_accepts_the_bundles_csv_and_the_api_its_examples(
    test: &Test<Simulated>,
) -> Result<()> {
    let strictly = |object: &Value| {
        test.kube.kubectl_with(
            &["create", "--dry-run=server", "--validate=strict", "-f", "-"],
            &object.to_string(),
        )
    };
    for mut example in manifests::examples()? {
        example["metadata"]["namespace"].take();
        strictly(&example)?;
    }
    let Ok(path) = std::env::var(CSV_CRD) else {
        println!(
            "SKIPPED the check against the real ClusterServiceVersion CRD, as {CSV_CRD} is not set."
        );
        return Ok(());
    };
    test.kube
        .kubectl(&["apply", "--server-side", "-f", &path])?;
    let mut csv = manifests::csv()?;
    csv["metadata"]["namespace"] = json!(test.kube.namespace);
    until("the CRD to take the CSV", || strictly(&csv))?;
    csv["spec"]["instalModes"] = json!([]);
    same(
        strictly(&csv).is_err_and(|error| error.to_string().contains("unknown field")),
        true,
    )
}

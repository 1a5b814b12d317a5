//! The operator as a process, and the API as the server enforces it.

use std::time::Duration;

use anyhow::{Result, ensure};
use oarlock_hardware::Event;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::fixtures::{CHANNEL, GPU, SHARED, device, ours, pod, same};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition};
use crate::rig::real::SYSTEM;
use crate::rig::simulated::{Operator, Simulated, scrape};
use crate::rig::{throughout, until, within};

scenarios! { Simulated:
    a_standby_takes_over_and_the_old_leader_stops,
    a_conflict_that_no_change_follows_is_tried_again,
    at_rest_nothing_is_written_but_the_lease,
    an_outdated_crd_does_not_make_an_agent_write_for_ever,
    the_api_server_refuses_what_a_schema_can_see,
}

pub fn leads(operator: &Operator) -> Result<bool> {
    scrape(operator.address, "readyz")?;
    Ok(scrape(operator.address, "metrics")?.contains("\noarlock_leader 1"))
}

fn a_standby_takes_over_and_the_old_leader_stops(test: &Test<Simulated>) -> Result<()> {
    test.alone(|test| {
        test.add_plain_node("n", "r", 8)?;
        let mut first = test.cluster.operator()?;
        until("the first to lead", || same(leads(&first)?, true))?;
        let second = test.cluster.operator()?;
        until("the second to stand by", || same(leads(&second)?, false))?;
        same(scrape(second.address, "healthz")?, "ok\n")?;

        first.process.signal(Signal::STOP)?;
        test.add(pod("p", &json!({GPU: 1})))?;
        test.node_of("p")?;
        until("the Binding to be counted", || {
            same(
                scrape(second.address, "metrics")?
                    .contains("oarlock_bindings_total{result=\"ok\"} 1"),
                true,
            )
        })?;
        first.process.signal(Signal::CONT)?;
        ensure!(
            !first.process.exit()?.success(),
            "the old leader did not report the lost Lease"
        );

        second.process.terminate()?;
        test.kube
            .in_namespace(SYSTEM)
            .check(
                Kind::Lease,
                "oarlock",
                &json!({"spec": {"holderIdentity": null}}),
            )
            .map(drop)
    })
}

/// The API server's own count of write requests on all that Oarlock can write, but the Lease.
pub fn writes(test: &Test<Simulated>) -> Result<Vec<String>> {
    let kinds = [
        "group=\"oarlock.dev\"",
        "resource=\"pods\"",
        "resource=\"nodes\"",
        "group=\"events.k8s.io\"",
    ];
    let is_write = |line: &&str| {
        ["POST", "PUT", "PATCH", "APPLY", "DELETE"]
            .iter()
            .any(|verb| line.contains(&format!("verb=\"{verb}\"")))
    };
    let metrics = test.kube.raw("/metrics")?;
    let counts = metrics.lines().filter(|line| {
        line.starts_with("apiserver_request_total{") && kinds.iter().any(|kind| line.contains(kind))
    });
    Ok(counts.filter(is_write).map(String::from).collect())
}

fn a_conflict_that_no_change_follows_is_tried_again(test: &Test<Simulated>) -> Result<()> {
    test.alone(|test| {
        let (of_operator, kubeconfig) = test.cluster.proxy(&test.cluster.operator_config, 0)?;
        of_operator.set(|faults| faults.conflicts = vec!["/pods/lone/status", "/podgroups"]);
        let _operator = test.cluster.operator_through(&kubeconfig, &[])?;

        let mut node = test.node("n", None)?;
        let (of_agent, _) = test.cluster.proxy_for_agent(&mut node, 0)?;
        node.stop_agent()?;
        node.start_agent()?;
        node.expect_ready()?;
        of_agent.set(|faults| faults.conflicts = vec!["/status"; 2]);
        node.machine.sim.emit(node.machine.gpu(0), Event::Xid(79))?;
        node.expect(&device(0, json!({"health": "Unhealthy"})))?;

        test.add(pod("lone", &json!({GPU: 99})))?;
        test.add(
            pod("member", &json!({GPU: 99}))
                .gang("g")
                .annotation("oarlock.dev/min-member", "1"),
        )?;
        test.kube.only(Kind::Gang)?;
        test.expect_waiting("lone", "Unschedulable", "")?;

        // Each conflict has met its write.
        let mut left = Vec::new();
        for proxy in [&of_operator, &of_agent] {
            proxy.set(|faults| left.append(&mut faults.conflicts));
        }
        same(left, [""; 0])
    })
}

fn an_outdated_crd_does_not_make_an_agent_write_for_ever(test: &Test<Simulated>) -> Result<()> {
    test.alone(|test| {
        let device_fields = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/devices/items/properties";
        let patch = json!([{"op": "remove", "path": format!("{device_fields}/wiring")}]);
        let crd = "crd/nodedevices.oarlock.dev";
        test.kube.kubectl(&["patch", crd, "--type=json", "-p", &patch.to_string()])?;
        let _operator = test.cluster.operator()?;
        let node = test.node("n", None)?;
        let rule = json!({"strategy": "TimeSlicing", "shares": 2, "onDemand": true});
        test.share_on(node.name(), &json!([rule]))?;
        node.expect(&device(0, json!({"onDemand": true, "wiring": null})))?;
        expect_no_more_writes(test)?;
        let log = std::fs::read_to_string(node.machine.dir.join("agent.log"))?;
        ensure!(log.contains("CRD is outdated"), "no warning in:\n{log}");
        Ok(())
    })
}

fn expect_no_more_writes(test: &Test<Simulated>) -> Result<Vec<String>> {
    until("the writes to end", || {
        let before = writes(test)?;
        throughout(Duration::from_secs(2), "no write", || {
            same(&writes(test)?, &before)
        })
        .map(|()| before)
    })
}

fn at_rest_nothing_is_written_but_the_lease(test: &Test<Simulated>) -> Result<()> {
    test.alone(|test| {
        let _operator = test.cluster.operator()?;
        let mut node = test.bare_node("n", |address| {
            oarlock_hardware::Hardware::new(address, 4, Some(1), 2)
        })?;
        node.env.push(("OARLOCK_AUDIT_SECONDS", "2".into()));
        node.boot()?;
        test.share_on(
            node.name(),
            &json!([{"devices": {"indices": [0]}, "strategy": "MPS", "shares": 4}]),
        )?;
        test.expect_shared()?;
        node.expect_allocatable(GPU, 3)?;
        test.add(
            pod("running", &json!({SHARED: 1, CHANNEL: 1}))
                .gang("a")
                .annotation("oarlock.dev/min-member", "1"),
        )?;
        test.add(
            pod("waiting", &json!({GPU: 4}))
                .gang("b")
                .annotation("oarlock.dev/min-member", "1"),
        )?;
        test.expect_phase("running", "Running")?;
        test.expect_waiting("waiting", "Unschedulable", "too little free")?;
        let quiet = expect_no_more_writes(test)?;
        ensure!(
            quiet.iter().any(|line| line.contains("nodedevices")),
            "the count of writes sees nothing"
        );
        // Longer than every probe, poll and audit of the agent.
        throughout(Duration::from_secs(12), "no write", || {
            same(&writes(test)?, &quiet)
        })?;
        within(Duration::ZERO, "the audits to agree", || {
            test.kube.check(
                Kind::Devices,
                node.name(),
                &condition("Consistent", true, "Agreed", ""),
            )
        })
        .map(drop)
    })
}

/// Each with a part of the message that refuses it.
fn invalid_objects() -> Vec<((Kind, Value), &'static str)> {
    let rule = |mut rule: Value| {
        rule["strategy"] = rule.get("strategy").cloned().unwrap_or(json!("MPS"));
        (
            Kind::Policy,
            ours("SharingPolicy", "bad", &json!({"sharing": [rule]})),
        )
    };
    vec![
        (
            (
                Kind::Gang,
                ours("PodGroup", "bad", &json!({"minMember": 0})),
            ),
            "spec.minMember",
        ),
        (
            (
                Kind::Gang,
                ours(
                    "PodGroup",
                    "bad",
                    &json!({"minMember": 1, "placement": "Tight"}),
                ),
            ),
            "spec.placement",
        ),
        (
            (
                Kind::Domain,
                ours("ComputeDomain", "bad", &json!({"numNodes": -1})),
            ),
            "spec.numNodes",
        ),
        (
            (
                Kind::Domain,
                ours("ComputeDomain", "bad", &json!({"numNodes": 4097})),
            ),
            "4096",
        ),
        (
            (
                Kind::Domain,
                ours("ComputeDomain", "bad", &json!({"peerMode": "Addresses"})),
            ),
            "needs numNodes",
        ),
        (
            (
                Kind::Domain,
                ours(
                    "ComputeDomain",
                    "bad",
                    &json!({"disconnectGraceSeconds": -2}),
                ),
            ),
            "disconnectGraceSeconds",
        ),
        (rule(json!({"shares": 0})), "shares"),
        (rule(json!({"shares": 101})), "shares"),
        (rule(json!({})), "set either shares or byMemory"),
        (
            rule(json!({"shares": 2, "byMemory": true, "maxPerContainer": 1})),
            "set either shares or byMemory",
        ),
        (
            rule(json!({"byMemory": true})),
            "byMemory needs maxPerContainer",
        ),
        (
            rule(json!({"shares": 2, "threadPercentPerShare": 101})),
            "threadPercentPerShare",
        ),
        (
            rule(json!({"shares": 2, "maxPerContainer": 3})),
            "cannot exceed shares",
        ),
        (
            rule(json!({"shares": 2, "resourceName": "../gpu"})),
            "resourceName",
        ),
        (
            rule(json!({"shares": 2, "memoryPerShare": "18 GB"})),
            "memoryPerShare",
        ),
        (
            rule(json!({"strategy": "TimeSlicing", "shares": 2, "memoryPerShare": "1Gi"})),
            "only MPS enforces",
        ),
        (
            rule(json!({"strategy": "Exclusive", "shares": 2})),
            "takes only devices",
        ),
    ]
}

fn the_api_server_refuses_what_a_schema_can_see(test: &Test<Simulated>) -> Result<()> {
    for ((kind, object), cause) in invalid_objects() {
        let refusal = test
            .kube
            .create(kind, &object)
            .err()
            .map(|error| error.to_string())
            .unwrap_or_default();
        ensure!(
            refusal.contains(": 422 ") && refusal.contains(cause),
            "{} gave {refusal:?}",
            object["spec"]
        );
    }
    // Kubernetes takes a plain number wherever it takes a quantity.
    test.add_plain_node("n", "r", 2)?;
    test.add_gang(
        "numbers",
        &json!({"minMember": 1, "minResources": {GPU: 3, "memory": "1Gi"}}),
    )?;
    test.add(pod("p", &json!({GPU: 1})).gang("numbers"))?;
    test.expect_waiting("p", "Unschedulable", "minResources")
}

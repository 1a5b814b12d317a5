//! The verbs that a person runs.

use anyhow::{Result, ensure};
use oarlock_hardware::Event;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::domains::worker;
use super::fixtures::{GPU, MPS_DAEMON, SHARED, device, pod, same};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, Kube, contains, items, text};
use crate::rig::process::{Outcome, outcome};
use crate::rig::simulated::{Simulated, SimulatedNode};
use crate::rig::until;

scenarios! { Simulated:
    status_and_idlest_show_the_fleet_and_no_terminal_escape,
    explain_names_the_gate_the_rival_and_the_nodes_that_refuse,

    a_bad_file_or_cluster_gets_one_clear_line,
    audit_finds_a_stale_ledger_and_fix_rebuilds_it,
    a_device_is_cordoned_and_cleared_by_its_index,
    uninstall_needs_no_operator_and_release_no_agent,
}

impl Test<'_, Simulated> {
    fn oarlock(&self, words: &str) -> Result<Outcome> {
        self.kube
            .oarlock(&format!("{words} -n {}", self.kube.namespace), "")
    }

    fn json(&self, words: &str) -> Result<Value> {
        Ok(serde_json::from_str(
            &self
                .oarlock(&format!("{words} -o json"))?
                .expect(0, &[])?
                .stdout,
        )?)
    }
}

fn status_and_idlest_show_the_fleet_and_no_terminal_escape(test: &Test<Simulated>) -> Result<()> {
    let (node, plain) = (
        test.node("a", Some(0xc1))?,
        test.add_plain_node("plain", "r", 2)?,
    );
    test.share_on(
        node.name(),
        &json!([{"devices": {"indices": [0]}, "strategy": "MPS", "shares": 4, "maxPerContainer": 2}]),
    )?;
    node.machine.sim.emit(node.machine.gpu(3), Event::Xid(79))?;
    test.add(pod("half", &json!({SHARED: 2})))?;
    test.add(pod("whole", &json!({GPU: 1, "cpu": 32})).on(&plain))?;
    test.add(
        pod("odd", &json!({}))
            .gang("odd")
            .annotation("oarlock.dev/min-member", "1")
            .annotation("oarlock.dev/topology-required", "\u{1b}[2J\u{9b}\nkey"),
    )?;
    test.expect_waiting("odd", "Unschedulable", "no node has the label")?;
    test.expect_phase("half", "Running")?;

    until("the status", || {
        test.oarlock("status --exit-code")?.expect(
            1,
            &[
                "Clique c1c1c1c1-",
                "██░░ ░░░░ ░░░░ xxxx",
                "Xid79 on 3",
                "████ ░░░░",
                "\\u001b[2J\\u009b key",
            ],
        )
    })?;
    for command in [
        "status",
        "status -o json",
        "status -o yaml",
        "explain odd",
        "explain odd -o yaml",
    ] {
        let printed = test.oarlock(command)?.expect(0, &["[2J"])?.stdout;
        ensure!(
            !printed.contains(|c: char| c.is_control() && c != '\n'),
            "{command} printed {printed:?}"
        );
    }
    let waiting = json!({"waiting": [{"kind": "PodGroup", "reason": "Unschedulable", "message": "~\u{1b}[2J\u{9b}"}]});
    ensure!(
        contains(&test.json("status")?, &waiting),
        "the JSON lacks the waiting gang's own words"
    );

    let idle = test.add_plain_node("idle", "r", 2)?;
    let ranking = test.json(&format!("idlest -l test={}", test.kube.namespace))?;
    same(
        items(&ranking["nodes"])
            .iter()
            .map(|row| text(&row["name"]))
            .collect::<Vec<_>>(),
        [&idle, node.name(), &plain],
    )?;
    // Half its GPUs and half its CPU.
    test.oarlock(&format!("idlest {plain} {idle} --limit 2"))?
        .expect(0, &["49.5%", "0.0%"])?;
    test.oarlock("idlest no-such-node")?
        .expect(2, &["there is no node no-such-node"])?;
    test.oarlock("completion zsh")?
        .expect(0, &["#compdef oarlock", "clear-fault"])
        .map(drop)
}

fn explain_names_the_gate_the_rival_and_the_nodes_that_refuse(
    test: &Test<Simulated>,
) -> Result<()> {
    let (node, tainted) = (
        test.node("a", Some(1))?,
        test.add_plain_node("tainted", "r", 4)?,
    );
    test.kube.patch(
        Kind::Node,
        &tainted,
        &json!({"spec": {"taints": [{"key": "maintenance", "effect": "NoSchedule"}]}}),
    )?;
    test.form("theirs", &[&node])?;
    test.add(pod("blocker", &json!({GPU: 3})))?;
    test.expect_phase("blocker", "Running")?;
    test.add_domain("ours", 0)?;
    test.add_gang("pair", &json!({"minMember": 2}))?;
    for name in ["p0", "p1"] {
        test.add(pod(name, &json!({GPU: 2})).gang("pair"))?;
    }
    test.add(
        pod("gated", &json!({})).spec("schedulingGates", json!([{"name": "example.com/quota"}])),
    )?;
    test.add(pod("huge", &json!({GPU: 5})))?;
    test.add(worker("avoider", "ours", &node))?;
    test.add(worker("intruder", "ours", &node).by_default_scheduler())?;
    test.node_of("intruder")?;

    let namespace = &test.kube.namespace;
    let (blocker, rival) = (
        format!("the end of {namespace}/blocker\n"),
        format!("ComputeDomain {namespace}/theirs"),
    );
    let cases: [(&str, &[&str]); 6] = [
        (
            "pair",
            &[
                "0 of 2 members fit",
                &blocker,
                "tolerate or remove the taint maintenance",
            ],
        ),
        ("pod/p1", &["Gang", "/pair is queued"]),
        ("gated", &["scheduling gate example.com/quota"]),
        (
            "huge",
            &[
                "can never fit",
                "has 4 nvidia.com/gpu, and a pod asks for 5",
                "no pod's end would make room",
            ],
        ),
        ("avoider", &["is in another ComputeDomain", &rival]),
        ("intruder", &["NodeContested", &rival, "/theirs0"]),
    ];
    for (target, parts) in cases {
        // The answer goes by the agent's status, which trails the pods.
        until("the explanation", || {
            test.oarlock(&format!("explain {target} --exit-code"))?
                .expect(1, parts)
        })?;
    }
    let refusal = json!({"refusals": [{"cause": "~the taint maintenance", "nodes": [tainted]}]});
    ensure!(
        contains(&test.json("explain gang/pair")?, &refusal),
        "the JSON does not name the tainted node"
    );
    test.oarlock("explain blocker --exit-code")?
        .expect(0, &["does not wait", node.name()])?;
    test.kube
        .oarlock("explain avoider -A", "")?
        .expect(0, &[&rival])?;
    test.kube
        .oarlock("explain avoider", "")?
        .expect(2, &["no gang or pod avoider in namespace default"])
        .map(drop)
}

fn a_bad_file_or_cluster_gets_one_clear_line(test: &Test<Simulated>) -> Result<()> {
    let one_line = |outcome: Result<Outcome>, cause: &str| {
        same(outcome?.expect(2, &[cause])?.stderr.lines().count(), 1)
    };
    let container = "kind: Pod\nspec:\n  containers:\n  - name: c\n    image: i\n";
    let files = [
        ("kind: Service\n".into(), "ReplicaSet, only \"Service\""),
        (
            "kind: Job\nspec:\n  parallelism: many\n".into(),
            "standard input:3: spec.parallelism: invalid type",
        ),
        (
            format!("{container}    resources:\n      limits: {{memory: 4GB}}\n"),
            "standard input:7: spec.containers.0.resources.limits.memory: \"4GB\" is not a quantity",
        ),
        (
            format!("{container}    resource: {{}}\n"),
            "unknown field \"spec.containers[0].resource\"",
        ),
        ("kind: Pod\n  spec: [\n".into(), "standard input:2: "),
    ];
    files.iter().try_for_each(|(file, cause): &(String, _)| {
        one_line(test.kube.oarlock("capacity -f -", file), cause)
    })?;
    one_line(
        test.oarlock("capacity -f /no/such.yaml"),
        "cannot read /no/such.yaml",
    )?;
    one_line(test.oarlock("status --context other"), "other")?;
    one_line(
        Kube::connect(&test.cluster.control.kubeconfig_of("oarlock-keeper", None)?)?
            .oarlock("status", ""),
        "a permission is missing",
    )?;
    let (proxy, kubeconfig) = test.cluster.proxy(&test.kube.kubeconfig, 0)?;
    drop(proxy);
    until("the port to close", || {
        one_line(
            test.oarlock(&format!("status --kubeconfig {}", kubeconfig.display())),
            "cannot reach the API server",
        )
    })
}

fn audit_finds_a_stale_ledger_and_fix_rebuilds_it(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", None)?;
    let audit = |flags: &str| test.oarlock(&format!("audit {} {flags}", node.name()));
    test.add(pod("gone", &json!({GPU: 1})))?;
    test.add(pod("kept", &json!({GPU: 2})))?;
    ["gone", "kept"]
        .into_iter()
        .try_for_each(|pod| test.expect_phase(pod, "Running").map(drop))?;
    until("a clean audit", || {
        audit("")?.expect(0, &["0 differences on 1 node"])
    })?;

    node.signal_agent(Signal::STOP)?;
    test.remove("gone")?;
    let mut devices = test.kube.get(Kind::Devices, node.name())?["status"]["devices"].take();
    let held = devices
        .as_array_mut()
        .into_iter()
        .flatten()
        .find(|gpu| gpu["allocations"].to_string().contains("/kept"));
    if let Some(gpu) = held {
        (gpu["allocations"], gpu["offers"]) = (json!([]), json!([]));
    }
    test.kube.patch(
        Kind::Devices,
        &format!("{}/status", node.name()),
        &json!({"status": {"devices": devices}}),
    )?;
    audit("")?.expect(
        1,
        &[
            "NoSuchPod",
            "/gone",
            "runs with 2, and the ledger gives it 1",
            "the ledger offers 3, and the kubelet counts 4",
        ],
    )?;
    audit("--resource habana.ai/gaudi")?.expect(0, &[])?;
    audit("--fix --timeout-seconds 1")?.expect(1, &["NoAnswer"])?;
    node.signal_agent(Signal::CONT)?;
    audit("--fix")?.expect(0, &["0 differences"]).map(drop)
}

fn a_device_is_cordoned_and_cleared_by_its_index(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", None)?;
    let run = |verb: &str, device: &str| test.oarlock(&format!("{verb} {} {device}", node.name()));
    run("cordon", "1")?.expect(0, &[node.machine.gpu(1), "cordoned"])?;
    run("cordon", node.machine.gpu(2))?.expect(0, &[])?;
    run("cordon", "1")?.expect(0, &["already"])?;
    node.expect_allocatable(GPU, 2)?;
    run("uncordon", "1")?.expect(0, &["uncordoned"])?;
    node.expect_allocatable(GPU, 3)?;
    run("cordon", "9")?.expect(2, &["no device 9; the indices are 0, 1, 2 and 3"])?;

    for index in [0, 3] {
        node.machine
            .sim
            .emit(node.machine.gpu(index), Event::Xid(79))?;
        node.expect(&device(index, json!({"health": "Unhealthy"})))?;
    }
    run("clear-fault", "3")?.expect(0, &[])?;
    same(
        &node.expect(&device(3, json!({"health": "Healthy"})))?["status"]["devices"][0]["health"],
        "Unhealthy",
    )
}

fn uninstall_needs_no_operator_and_release_no_agent(test: &Test<Simulated>) -> Result<()> {
    test.alone(|test| {
        let operator = test.cluster.operator()?;
        let (mut live, mut dead) = (test.node("live", Some(1))?, test.node("dead", Some(1))?);
        let idle = test.node("idle", Some(1))?;
        test.share(
            &json!({}),
            &json!([{"devices": {"indices": [0, 1]}, "strategy": "MPS", "shares": 2}]),
        )?;
        test.add_domain("by-hand", 0)?;
        test.add(
            pod("user", &json!({SHARED: 1}))
                .on(live.name())
                .gang("g")
                .annotation("oarlock.dev/min-member", "1"),
        )?;
        test.expect_phase("user", "Running")?;
        test.expect_shared()?;
        test.kube
            .oarlock("uninstall --timeout-seconds 20", "")?
            .expect(2, &["an operator still leads"])?;
        drop(operator);
        dead.agent = None;

        test.kube
            .oarlock("uninstall --dry-run", "")?
            .expect(0, &["would be stopped", "/user"])?;
        same(live.daemons(MPS_DAEMON).len(), 2)?;
        // No pod can run here, so a silent node and one whose daemon is in use are both left to the admin.
        let advice = |node: &SimulatedNode| format!("`oarlock release` on {}", node.name());
        test.kube
            .oarlock("uninstall --timeout-seconds 20", "")?
            .expect(
                1,
                &[
                    "1 node put back, of 3",
                    "Deployment is",
                    &advice(&dead),
                    &advice(&live),
                ],
            )?;
        live.agent = None;
        for node in [&mut live, &mut dead] {
            outcome(&mut node.oarlock("release")?, "")?.expect(1, &["keeper is still running"])?;
            node.keeper = None;
            outcome(&mut node.oarlock("release")?, "")?.expect(0, &[])?;
        }
        for node in [&live, &dead, &idle] {
            same(
                std::fs::read_dir(node.machine.dir.join("state/mps"))?.count(),
                0,
            )?;
            same(
                [0, 1].map(|index| node.machine.sim.compute_mode(node.machine.gpu(index))),
                [0, 0],
            )?;
            ensure!(
                !test.kube.get(Kind::Node, node.name())?["metadata"]["labels"]
                    .to_string()
                    .contains("nvidia"),
                "its labels are left"
            );
        }
        test.kube.expect_gone(Kind::Devices, idle.name())?;
        same(
            (
                test.kube.list(Kind::Devices)?.len(),
                test.kube.list(Kind::Gang)?.len(),
            ),
            (2, 0),
        )?;
        test.kube.check(
            Kind::Domain,
            "by-hand",
            &json!({"metadata": {"finalizers": null}}),
        )?;
        test.kube
            .kubectl(&["delete", "crds", "--all", "--timeout=60s"])?;
        test.kube.oarlock("uninstall", "")?.expect(0, &[])?;
        test.oarlock("status")?
            .expect(2, &["Oarlock is not installed in this cluster"])
            .map(drop)
    })
}

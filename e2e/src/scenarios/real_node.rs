//! The agent against a real kubelet and containerd.

use std::time::Duration;

use anyhow::{Result, ensure};
use oarlock_hardware::{Event, Fault};
use serde_json::{Value, json};

use super::fixtures::{GAUDI, GPU, REPORT, STAY, container, device, pod, same};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition};
use crate::rig::real::{Real, RealNode};
use crate::rig::{built, rival, throughout, until};

scenarios! { Real:
    both_vendors_pods_run_with_variables_and_device_nodes,
    both_vendors_pods_run_with_cdi_and_its_names_outlast_a_wipe,
    a_gpu_with_no_numa_node_is_offered,
    a_pod_lives_through_a_kubelet_restart,
    the_agent_registers_again_when_an_older_one_exits,
    a_pod_gets_a_good_gpu_and_a_fatal_fault_outlasts_the_agent,
    init_containers_hold_their_gpus_until_their_pods_end,
    a_node_is_handed_over_from_another_plugin_and_back,
}

impl Test<'_, Real> {
    fn run_on(
        &self,
        node: &RealNode,
        name: &str,
        limits: &Value,
    ) -> Result<super::fixtures::Report> {
        self.add(&pod(name, limits).on(node.name()).by_default_scheduler())?;
        self.report(name, "main")
    }

    /// The agent after it has the default again.
    fn replace_agent_with(&self, node: &RealNode, injection: &str) -> Result<()> {
        self.cluster
            .set_settings(&json!({"OARLOCK_INJECTION": injection}))?;
        let replaced = self.cluster.replace_agent(node);
        self.cluster.set_settings(&json!({})).and(replaced)
    }

    pub fn expect_undisturbed(&self, pod: &str) -> Result<()> {
        let running = json!({"status": {"phase": "Running", "containerStatuses": [{"restartCount": 0, "state": {"running": {}}}]}});
        self.kube.check(Kind::Pod, pod, &running).map(drop)
    }
}

/// Starts a command on the node and leaves it running. Returns its PID there.
fn start(node: &RealNode, command: &str) -> Result<String> {
    node.shell(&format!(
        "{command} >> /var/log/extra.log 2>&1 < /dev/null & echo $!"
    ))
}

fn check_gaudi(test: &Test<Real>, node: &RealNode) -> Result<()> {
    test.expect_allocatable(node, GAUDI, 8)?;
    let script = format!("echo NETWORK=$(cat /etc/habanalabs/gaudinet.json); {REPORT}; {STAY}");
    test.add(
        &pod("gaudi", &json!({GAUDI: 2}))
            .on(node.name())
            .by_default_scheduler()
            .script(&script),
    )?;
    let (report, cards) = (test.report("gaudi", "main")?, &node.machine.hardware.cards);
    let variables = [
        "HABANA_VISIBLE_MODULES",
        "HABANA_VISIBLE_DEVICES",
        "HL_VISIBLE_DEVICES",
    ]
    .map(|name| report.get(name));
    same(
        variables,
        ["0,1", "0,2", "/dev/accel/accel0,/dev/accel/accel2"],
    )?;
    same(
        report.get("HL_VISIBLE_DEVICES_UUID"),
        format!("{},{}", cards[0].serial, cards[2].serial),
    )?;
    let nodes = "/dev/accel/accel0 /dev/accel/accel2 /dev/accel/accel_controlD0 /dev/accel/accel_controlD2 /dev/infiniband/uverbs0 /dev/infiniband/uverbs2";
    same(
        (report.get("DEVICES"), report.get("NETWORK")),
        (nodes, "{\"NIC_NET_CONFIG\": []}"),
    )
}

fn both_vendors_pods_run_with_variables_and_device_nodes(test: &Test<Real>) -> Result<()> {
    let host = &test.cluster.nodes[0];
    let report = test.run_on(host, "gpu", &json!({GPU: 1}))?;
    same(
        ["NVIDIA_VISIBLE_DEVICES", "DEVICES", "CUDA"].map(|name| report.get(name)),
        [
            host.machine.gpu(0),
            "/dev/nvidia-uvm /dev/nvidia3 /dev/nvidiactl",
            "opened",
        ],
    )?;
    let node = &test.cluster.nodes[1];
    check_gaudi(test, node)?;
    test.remove("gaudi")?;
    let all = test.run_on(node, "all", &json!({GAUDI: 8}))?;
    same(
        (
            all.get("HABANA_VISIBLE_DEVICES"),
            all.get("HABANA_VISIBLE_MODULES"),
        ),
        ("0,1,2,3,4,5,6,7", ""),
    )
}

fn both_vendors_pods_run_with_cdi_and_its_names_outlast_a_wipe(test: &Test<Real>) -> Result<()> {
    let node = &test.cluster.nodes[1];
    test.replace_agent_with(node, "cdi")?;
    test.expect_allocatable(node, GPU, 4)?;
    check_gaudi(test, node)?;
    same(node.machine.sim.noted("gaudi hook").len(), 1)?;
    let restarting = pod("gpu", &json!({GPU: 1}))
        .spec("restartPolicy", json!("Always"))
        .script(&format!("{REPORT}; trap exit TERM; sleep 7777 & wait"));
    test.add(&restarting.on(node.name()).by_default_scheduler())?;
    let check = || {
        let report = test.report("gpu", "main")?;
        same(
            ["CUDA", "NVIDIA_VISIBLE_DEVICES", "DEVICES"].map(|name| report.get(name)),
            [
                "opened",
                "void",
                "/dev/nvidia-uvm /dev/nvidia3 /dev/nvidiactl",
            ],
        )
    };
    check()?;

    // The new agent is on variables, and must still keep the old replies' names alive.
    node.shell("rm /var/run/cdi/oarlock-*")?;
    test.replace_agent_with(node, "env")?;
    node.shell("for p in /proc/[0-9]*; do if [ \"$(tr '\\0' ' ' < $p/cmdline)\" = 'sleep 7777 ' ]; then kill ${p#/proc/}; fi; done 2> /dev/null || true")?;
    test.kube.expect(
        Kind::Pod,
        "gpu",
        &json!({"status": {"containerStatuses": [{"restartCount": 1, "state": {"running": {}}}]}}),
    )?;
    check()?;

    // On this node variables give a container its device nodes, and no library.
    let bare = test.run_on(node, "bare", &json!({GPU: 1}))?;
    test.cluster.replace_agent(node)?;
    same(
        bare.get("DEVICES"),
        "/dev/nvidia-uvm /dev/nvidia2 /dev/nvidiactl",
    )?;
    ensure!(
        bare.get("CUDA").contains("cannot open shared object"),
        "{}",
        bare.0
    );
    Ok(())
}

fn a_gpu_with_no_numa_node_is_offered(test: &Test<Real>) -> Result<()> {
    let node = &test.cluster.nodes[0];
    let mut hardware = node.machine.hardware.clone();
    hardware.gpus[0].numa = -1;
    node.machine.sim.plug(&hardware)?;
    test.cluster.replace_agent(node)?;
    test.kube.expect(
        Kind::Devices,
        node.name(),
        &device(0, json!({"numaNode": null, "offers": [{"units": 1}]})),
    )?;
    test.expect_allocatable(node, GPU, 4)?;
    let given = test.run_on(node, "all", &json!({GPU: 4}))?;
    node.machine.sim.plug(&node.machine.hardware)?;
    test.cluster.replace_agent(node)?;
    same(given.get("NVIDIA_VISIBLE_DEVICES").split(',').count(), 4)
}

fn registrations(test: &Test<Real>, node: &RealNode) -> Result<usize> {
    let log = test
        .kube
        .in_namespace(crate::rig::real::SYSTEM)
        .logs(&test.cluster.system_pod(node, "agent")?, "agent")?;
    Ok(log.matches("nvidia.com/gpu: registered").count())
}

/// The first pod keeps its GPU, so a second one gets exactly the other three.
fn expect_same_ids(test: &Test<Real>, node: &RealNode, first: &str, held: &str) -> Result<()> {
    test.expect_allocatable(node, GPU, 4)?;
    let rest = test.run_on(node, "rest", &json!({GPU: 3}))?;
    let others: Vec<_> = (0..4)
        .map(|index| node.machine.gpu(index))
        .filter(|gpu| *gpu != held)
        .collect();
    same(rest.get("NVIDIA_VISIBLE_DEVICES"), others.join(","))?;
    test.expect_undisturbed(first)
}

fn a_pod_lives_through_a_kubelet_restart(test: &Test<Real>) -> Result<()> {
    let node = &test.cluster.nodes[0];
    let (report, before) = (
        test.run_on(node, "first", &json!({GPU: 1}))?,
        registrations(test, node)?,
    );
    node.shell("kill -9 $(cat /run/kubelet.pid)")?;
    until("a new registration", || {
        same(registrations(test, node)? > before, true)
    })?;
    expect_same_ids(test, node, "first", report.get("NVIDIA_VISIBLE_DEVICES"))
}

fn the_agent_registers_again_when_an_older_one_exits(test: &Test<Real>) -> Result<()> {
    let node = &test.cluster.nodes[0];
    let report = test.run_on(node, "first", &json!({GPU: 1}))?;
    let settings = format!(
        "KUBECONFIG={} OARLOCK_SYSFS_ROOT=/usr/sim/sys",
        test.kube.kubeconfig.display()
    );
    let old = start(
        node,
        &format!(
            "{settings} {} agent --node-name={} --state-dir=/run/old-agent",
            built("oarlock")?.display(),
            node.name()
        ),
    )?;
    until("the older agent to register", || {
        node.shell("grep 'nvidia.com/gpu: registered' /var/log/extra.log")
    })?;
    test.cluster.replace_agent(node)?;
    let before = until("the newer agent to register", || {
        registrations(test, node).and_then(|count| same(count > 0, true).map(|()| count))
    })?;
    node.shell(&format!("kill -9 {old}"))?;
    until("a new registration", || {
        same(registrations(test, node)? > before, true)
    })?;
    expect_same_ids(test, node, "first", report.get("NVIDIA_VISIBLE_DEVICES"))
}

fn a_pod_gets_a_good_gpu_and_a_fatal_fault_outlasts_the_agent(test: &Test<Real>) -> Result<()> {
    let node = &test.cluster.nodes[0];
    let (sim, expect) = (&node.machine.sim, |pattern: Value| {
        test.kube.expect(Kind::Devices, node.name(), &pattern)
    });
    sim.inject(node.machine.gpu(0), Fault::CallsFail)?;
    sim.emit(node.machine.gpu(1), Event::Xid(79))?;
    expect(json!({"status": {"healthy": "2/4"}}))?;
    test.cluster.replace_agent(node)?;
    expect(device(0, json!({"reason": "DriverError"})))?;
    expect(device(1, json!({"reason": "Xid79"})))?;
    test.expect_allocatable(node, GPU, 2)?;
    same(
        test.run_on(node, "p", &json!({GPU: 1}))?
            .get("NVIDIA_VISIBLE_DEVICES"),
        node.machine.gpu(2),
    )?;
    sim.clear(node.machine.gpu(0), Fault::CallsFail)?;
    test.expect_allocatable(node, GPU, 3)?;
    test.kube
        .annotate_node(node.name(), "oarlock.dev/clear-faults", Some("reset"))?;
    test.expect_allocatable(node, GPU, 4)?;
    test.kube
        .annotate_node(node.name(), "oarlock.dev/clear-faults", None)
}

fn init_containers_hold_their_gpus_until_their_pods_end(test: &Test<Real>) -> Result<()> {
    let node = &test.cluster.nodes[0];
    let init = json!([container("init", &json!({GPU: 1}), REPORT)]);
    ["a", "b"].iter().try_for_each(|name| {
        test.add(
            &pod(name, &json!({}))
                .on(node.name())
                .by_default_scheduler()
                .spec("initContainers", init.clone()),
        )
    })?;
    let mut held = Vec::new();
    for name in ["a", "b"] {
        test.expect_phase(name, "Running")?;
        let holder = json!({"pod": format!("{}/{name}", test.kube.namespace), "container": "init", "units": 1});
        held.push(json!({"id": test.report(name, "init")?.get("NVIDIA_VISIBLE_DEVICES"), "allocations": [holder]}));
    }
    ensure!(held[0]["id"] != held[1]["id"], "both got {}", held[0]["id"]);
    test.cluster.replace_agent(node)?;
    test.kube.check(
        Kind::Devices,
        node.name(),
        &json!({"status": {"devices": held}}),
    )?;
    // With no record of its own, as after a hand-over, the agent finds them all the same.
    node.shell(&format!(
        "kill -9 {}; rm /var/lib/oarlock/agent/ledger.json",
        node.pids("oarlock agent")?.concat()
    ))?;
    test.cluster.replace_agent(node)?;
    test.kube.expect(
        Kind::Devices,
        node.name(),
        &json!({"status": {"devices": held}}),
    )?;
    test.remove("a")?;
    held[0]["allocations"] = Value::Null;
    test.kube
        .expect(
            Kind::Devices,
            node.name(),
            &json!({"status": {"devices": held}}),
        )
        .map(drop)
}

fn a_node_is_handed_over_from_another_plugin_and_back(test: &Test<Real>) -> Result<()> {
    let node = &test.cluster.nodes[0];
    let set_label = |value: Value| {
        test.kube.patch(
            Kind::Node,
            node.name(),
            &json!({"metadata": {"labels": {"oarlock.dev/agent": value}}}),
        )
    };
    let to_rival = || {
        set_label(Value::Null)?;
        test.kube.expect_gone(Kind::Devices, node.name())?;
        until("Oarlock to leave", || {
            same(node.pids("oarlock agent")?.len(), 0)
        })?;
        test.expect_allocatable(node, GPU, 0)?;
        let gpus: Vec<_> = (0..4).map(|index| node.machine.gpu(index)).collect();
        let pid = start(
            node,
            &format!(
                "{} rival {}",
                std::env::current_exe()?.display(),
                gpus.join(" ")
            ),
        )?;
        test.expect_allocatable(node, GPU, 4).map(|()| pid)
    };
    let pid = to_rival()?;
    let theirs = test.run_on(node, "theirs", &json!({GPU: 1}))?;
    set_label(json!("true"))?;
    test.kube.expect(
        Kind::Devices,
        node.name(),
        &condition("Ready", false, "RivalPlugin", rival::SOCKET),
    )?;
    until("the agent", || registrations(test, node))?;
    throughout(Duration::from_secs(3), "the agent to keep off", || {
        same(registrations(test, node)?, 0)
    })?;
    node.shell(&format!("kill {pid}"))?;
    test.cluster.expect_serving()?;
    let counted = json!({"id": theirs.get("FROM_RIVAL"), "allocations": [{"pod": format!("{}/theirs", test.kube.namespace)}]});
    test.kube.expect(
        Kind::Devices,
        node.name(),
        &json!({"status": {"devices": [counted]}}),
    )?;
    expect_same_ids(test, node, "theirs", theirs.get("FROM_RIVAL"))?;

    test.remove("theirs")?;
    let pid = to_rival()?;
    same(
        test.run_on(node, "back", &json!({GPU: 1}))?
            .get("FROM_RIVAL"),
        theirs.get("FROM_RIVAL"),
    )?;
    test.expect_undisturbed("rest")?;
    node.shell(&format!("kill {pid}"))?;
    set_label(json!("true"))?;
    test.cluster.expect_serving()
}

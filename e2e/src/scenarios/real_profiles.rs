//! Each kind of node that people run, on real kubelets.

use anyhow::{Result, ensure};
use oarlock_hardware::{Fault, NODE};
use serde_json::{Value, json};

use super::fixtures::{CHANNEL, GPU, REPORT, SHARED, STAY, device, pod, same};
use super::real_path::{MPS_REPORT, expect_untouched};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition};
use crate::rig::machine::{DRIVER_VERSION, Machine};
use crate::rig::real::profile::{MOVED_ROOT, Profile};
use crate::rig::real::{Real, RealNode, SYSTEM};
use crate::rig::{source, until};

scenarios! { Real:
    whole_gpus_shares_and_a_domain_run_on_every_profile,
    a_node_where_no_injection_can_work_is_not_ready_and_says_why,
gpus_wait_for_the_gpu_operators_toolkit,
    the_gpu_operator_upgrades_the_driver_under_the_agent,
}

impl Test<'_, Real> {
    fn doctor(&self, node: &RealNode) -> Result<String> {
        let agent = until("the agent", || self.cluster.system_pod(node, "agent"))?;
        let script = "oarlock doctor --host-root=/host || true";
        let system = self.kube.in_namespace(SYSTEM);
        system.kubectl(&["exec", &agent, "--", "sh", "-c", script])
    }

    /// Returns once every agent has the settings.
    fn roll_out_settings(&self, settings: &Value) -> Result<()> {
        let system = self.kube.in_namespace(SYSTEM);
        let agents = self
            .cluster
            .nodes
            .iter()
            .map(|node| until("the agent", || self.cluster.system_pod(node, "agent")));
        let old = agents.collect::<Result<Vec<_>>>()?;
        self.cluster.set_settings(settings)?;
        system.kubectl(&["rollout", "restart", "deployment/oarlock-operator"])?;
        old.iter()
            .try_for_each(|agent| system.expect_gone(Kind::Pod, agent))?;
        system.kubectl(&[
            "rollout",
            "status",
            "deployment/oarlock-operator",
            "--timeout=90s",
        ])?;
        self.cluster.expect_serving()
    }
}

fn whole_gpus_shares_and_a_domain_run_on_every_profile(test: &Test<Real>) -> Result<()> {
    test.roll_out_settings(&json!({"OARLOCK_KUBELET_DIR": MOVED_ROOT}))?;
    let cos = test.cluster.add_node(3, Profile::Cos)?;
    let moved = test.cluster.add_node(4, Profile::MovedKubelet)?;
    let [host, operator] = &test.cluster.nodes;
    let ran = run_everything(
        test,
        &[
            (
                host,
                "env",
                "a host driver, with NVIDIA's runtime as the default",
            ),
            (
                operator,
                "cdi",
                "the GPU Operator's driver container, with no NVIDIA runtime",
            ),
            (&cos, "mounts", "a bare driver folder"),
            (
                &moved,
                "cdi",
                "a host driver, with NVIDIA's runtime for pods that name its class",
            ),
        ],
    );
    let ran = ran.and_then(|()| run_in_nvidias_class(test, &moved));
    let cleared = super::real_path::clear(test)
        .and(expect_untouched(&cos))
        .and(expect_untouched(&moved));
    [cos, moved]
        .into_iter()
        .try_for_each(|node| test.cluster.remove_node(node))?;
    test.roll_out_settings(&json!({}))?;
    ran.and(cleared)
}

/// Such a pod ran by variables before there was a choice, and its own other variables count only beside them.
fn run_in_nvidias_class(test: &Test<Real>, node: &RealNode) -> Result<()> {
    let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "nvidia"});
    test.kube.apply(&class.to_string())?;
    test.remove(&format!("{}-whole", node.name()))?;
    let pod = pod("classed", &json!({GPU: 1})).on(node.name());
    test.add(&pod.spec("runtimeClassName", json!("nvidia")))?;
    let report = test.report("classed", "main")?;
    let given = report
        .gpus(&node.machine)?
        .into_iter()
        .map(|index| node.machine.gpu(index));
    same(
        given.collect::<Vec<_>>(),
        [report.get("NVIDIA_VISIBLE_DEVICES")],
    )
}

fn run_everything(test: &Test<Real>, nodes: &[(&RealNode, &str, &str)]) -> Result<()> {
    test.share(
        &json!({}),
        &json!([{"devices": {"indices": [3]}, "strategy": "MPS", "shares": 2}]),
    )?;
    test.add_domain("all", 4)?;
    for (node, ..) in nodes {
        test.cluster.join(node)?;
        let named = |role| format!("{}-{role}", node.name());
        let whole = format!("echo VULKAN=$(ls /etc/vulkan/icd.d); {REPORT}; {STAY}");
        for pod in [
            pod(&named("whole"), &json!({GPU: 1})).script(&whole),
            pod(&named("share"), &json!({SHARED: 1}))
                .script(&format!("{MPS_REPORT}; {REPORT}; {STAY}")),
            pod(&named("member"), &json!({GPU: 2, CHANNEL: 1})).domain("all"),
        ] {
            test.add(&pod.on(node.name()))?;
        }
    }
    test.kube.expect(
        Kind::Domain,
        "all",
        &json!({"status": {"status": "Ready", "readyNodes": 4}}),
    )?;
    for (node, method, profile) in nodes {
        let report = |role| test.report(&format!("{}-{role}", node.name()), "main");
        let (whole, share, member) = (report("whole")?, report("share")?, report("member")?);
        let mut given = [whole.gpus(&node.machine)?, member.gpus(&node.machine)?].concat();
        given.sort_unstable();
        same(given, [0, 1, 2])?;
        same(share.gpus(&node.machine)?, [3])?;
        same(
            share.get("APP"),
            format!("attached to {} with 40779M and 50%", node.machine.gpu(3)),
        )?;
        ensure!(
            member.get("DEVICES").contains("channel0"),
            "the member on {} has no channel",
            node.name()
        );
        same(
            whole.get("VULKAN") == "nvidia_icd.json",
            *method == "mounts",
        )?;
        test.kube.check(
            Kind::Devices,
            node.name(),
            &device(0, json!({"injection": method})),
        )?;

        let said = test.doctor(node)?;
        let socket = format!(
            "{}/pod-resources/kubelet.sock lists 4",
            node.profile.kubelet_root()
        );
        for part in [profile, &*format!("Injection     {method}"), &socket] {
            ensure!(
                said.contains(part),
                "the doctor does not say {part:?}:\n{said}"
            );
        }
    }
    Ok(())
}

fn a_node_where_no_injection_can_work_is_not_ready_and_says_why(test: &Test<Real>) -> Result<()> {
    let node = test.cluster.add_node(5, Profile::Unprepared)?;
    let said = (|| {
        test.cluster.join(&node)?;
        let why = condition(
            "Ready",
            false,
            "NoInjection",
            "set enable_cdi in containerd",
        );
        test.kube.expect(Kind::Devices, node.name(), &why)?;
        let none = json!({"status": {"capacity": {GPU: "4"}, "allocatable": {GPU: "0"}}});
        test.kube.expect(Kind::Node, node.name(), &none)?;
        test.doctor(&node)
    })();
    test.cluster.remove_node(node)?;
    let said = said?;
    ensure!(said.contains("The node will not be ready"), "{said}");
    Ok(())
}

/// The toolkit can come long after the driver.
fn gpus_wait_for_the_gpu_operators_toolkit(test: &Test<Real>) -> Result<()> {
    let node = &test.cluster.nodes[1];
    node.shell(
        "mount -t tmpfs empty /usr/local/nvidia/toolkit; rm /var/run/cdi/oarlock-nvidia.json",
    )?;
    let refused = (|| {
        let why = json!({"reason": "CdiUnresolved", "message": "~nvidia-ctk is not installed"});
        test.kube
            .expect(Kind::Devices, node.name(), &device(0, why))?;
        test.expect_allocatable(node, GPU, 0)?;
        test.doctor(node)
    })();
    node.shell("umount /usr/local/nvidia/toolkit")?;
    let said = refused?;
    ensure!(said.contains("Install nvidia-ctk"), "{said}");
    test.kube.expect(
        Kind::Devices,
        node.name(),
        &condition("Ready", true, "Serving", ""),
    )?;
    test.add(&pod("p", &json!({GPU: 4})).on(node.name()))?;
    same(test.report("p", "main")?.gpus(&node.machine)?, [0, 1, 2, 3])
}

/// The steps of NVIDIA's driver manager, which puts its labels back before there is a new driver.
/// It does not wait for the agent as this does: an unload that comes too early fails, and its pod tries again.
fn upgrade_driver(test: &Test<Real>, node: &RealNode, version: &str) -> Result<()> {
    let label = |value: Value| {
        let labels = json!({"nvidia.com/gpu.deploy.client": value, "nvidia.com/gpu.deploy.operator-validator": value});
        test.kube.patch(
            Kind::Node,
            node.name(),
            &json!({"metadata": {"labels": labels}}),
        )
    };
    let on_node = |step: &str| {
        let (folder, steps) = (node.machine.dir.display(), source("e2e/assets/mounts.sh"));
        node.shell(&format!("cd '{folder}'; . '{}'; {step}", steps.display()))
    };
    let sim = &node.machine.sim;
    ensure!(sim.unload_driver().is_err(), "the unload was not refused");
    label(json!("paused-for-driver-upgrade"))?;
    let unloaded = (|| {
        test.kube
            .kubectl(&["delete", "pods", "--all", "--timeout=60s"])?;
        until("the daemons to stop", || {
            let status = test.kube.get(Kind::Devices, node.name())?["status"].to_string();
            same(
                (status.contains("has let go"), status.contains("still use")),
                (true, false),
            )
        })?;
        sim.unload_driver()
    })();
    label(Value::Null)?;
    unloaded?;
    on_node("stop_driver_container")?;
    let waited = test.kube.expect(
        Kind::Devices,
        node.name(),
        &condition("Ready", false, "Resuming", ""),
    );
    Machine::install_nvidia_driver(&node.machine.dir.join(version), version)?;
    sim.clear(NODE, Fault::DriverNotLoaded)?;
    on_node(&format!("start_driver_container {version}"))?;
    waited?;
    let label = json!({"metadata": {"labels": {"nvidia.com/cuda.driver-version.full": version}}});
    test.kube.expect(Kind::Node, node.name(), &label)?;
    test.cluster.expect_serving()
}

fn the_gpu_operator_upgrades_the_driver_under_the_agent(test: &Test<Real>) -> Result<()> {
    let node = &test.cluster.nodes[1];
    test.share_on(
        node.name(),
        &json!([{"devices": {"indices": [0, 1]}, "strategy": "MPS", "shares": 2}]),
    )?;
    let run_a_pod = || {
        let script = format!("{MPS_REPORT}; {REPORT}; {STAY}");
        test.add(
            &pod("p", &json!({SHARED: 1, CHANNEL: 1}))
                .on(node.name())
                .script(&script),
        )?;
        let report = test.report("p", "main")?;
        same(
            (report.gpus(&node.machine)?.len(), report.get("THREADS")),
            (1, "50.0"),
        )
    };
    let agent = test.cluster.system_pod(node, "agent")?;
    // The way back leaves the node as the other scenarios expect it.
    for version in ["590.44.01", DRIVER_VERSION] {
        run_a_pod()?;
        upgrade_driver(test, node, version)?;
    }
    let undisturbed = json!({"status": {"containerStatuses": [{"restartCount": 0}]}});
    test.kube
        .in_namespace(SYSTEM)
        .check(Kind::Pod, &agent, &undisturbed)
        .map(drop)
}

//! The agent lets go of the driver for a reset or an upgrade, and takes it back.

use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::jiff::Timestamp;
use oarlock_hardware::{Event, Fault, NODE};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::fixtures::{GPU, IMEX_DAEMON, MPS_DAEMON, SHARED, device, pod, same};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition};
use crate::rig::machine::Machine;
use crate::rig::simulated::{Simulated, SimulatedNode};
use crate::rig::{throughout, until};

scenarios! { Simulated:
    the_advised_reset_goes_through_while_the_other_gpus_pods_run_on,
    a_pause_ends_by_itself_and_outlasts_the_agent_and_a_hung_call,
    an_upgrade_of_the_driver_waits_only_for_the_pods_that_use_daemons,
    a_pause_that_comes_before_the_devices_are_known_stops_the_daemons_too,
    no_pod_is_bound_to_a_node_that_is_about_to_pause,
}

const PAUSE: &str = "oarlock.dev/pause";

fn paused(message: &str) -> Value {
    condition("Ready", false, "Paused", message)
}

fn share_two(test: &Test<Simulated>, node: &SimulatedNode) -> Result<()> {
    let rules = json!([{"devices": {"indices": [0, 1]}, "strategy": "MPS", "shares": 2}]);
    test.share_on(node.name(), &rules)?;
    node.expect_allocatable(SHARED, 4)
}

fn the_advised_reset_goes_through_while_the_other_gpus_pods_run_on(
    test: &Test<Simulated>,
) -> Result<()> {
    let node = test.node("n", None)?;
    share_two(test, &node)?;
    let (sim, broken) = (&node.machine.sim, node.machine.gpu(0));
    sim.emit(broken, Event::Xid(79))?;
    node.expect(&device(
        0,
        json!({"reason": "Xid79", "message": "~oarlock pause"}),
    ))?;
    test.add(pod("sharer", &json!({SHARED: 1})))?;
    test.expect_phase("sharer", "Running")?;
    let daemons = node.daemons(MPS_DAEMON);
    ensure!(sim.reset_gpu(broken).is_err(), "the reset was not refused");

    let run = |words: &str| test.kube.oarlock(&words.replace("NODE", node.name()), "");
    run("pause nowhere")?.expect(2, &["no node nowhere"])?;
    run("pause NODE")?.expect(0, &["has let go", "pods still use the MPS daemon of GPU 1"])?;
    sim.reset_gpu(broken)?;
    node.expect_allocatable(GPU, 0)?;
    run("clear-fault NODE 0")?.expect(0, &[])?;
    node.expect(&device(0, json!({"health": "Healthy", "reason": "Paused"})))?;
    node.expect(&condition("Consistent", true, "Agreed", ""))?;
    let described = json!({"metadata": {"labels": {"nvidia.com/gpu.count": "4", "nvidia.com/cuda.driver-version.full": "580.178.04"}}});
    test.kube.check(Kind::Node, node.name(), &described)?;

    run("resume NODE")?.expect(0, &["Serving"])?;
    node.expect_allocatable(SHARED, 4)?;
    node.expect_allocatable(GPU, 2)?;
    same(sim.compute_mode(broken), 3)?;
    same(test.bound()?, ["sharer"])?;
    let now = node.daemons(MPS_DAEMON);
    same(
        (
            now.len(),
            now.iter().filter(|pid| daemons.contains(pid)).count(),
        ),
        (2, 1),
    )
}

fn a_pause_ends_by_itself_and_outlasts_the_agent_and_a_hung_call(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.node("n", None)?;
    let (sim, gpu) = (node.machine.sim.clone(), node.machine.gpu(2).to_owned());
    sim.inject(&gpu, Fault::CallsHang)?;
    node.expect(&device(2, json!({"reason": "DriverHung"})))?;
    test.kube
        .annotate_node(node.name(), PAUSE, Some("tomorrow"))?;
    node.expect(&paused("\"tomorrow\" is no time"))?;
    node.stop_agent()?;
    node.start_agent()?;
    node.expect(&paused(""))?;
    node.expect(&device(
        3,
        json!({"id": node.machine.gpu(3), "reason": "Paused"}),
    ))?;
    let monitor = node.machine.root().join("proc/77");
    std::fs::create_dir_all(monitor.join("fd"))?;
    std::fs::write(monitor.join("comm"), "dcgm-exporter\n")?;
    std::os::unix::fs::symlink("/dev/nvidiactl", monitor.join("fd/5"))?;
    let said = String::from_utf8(node.oarlock("doctor")?.output()?.stdout)?;
    ensure!(
        said.starts_with("Driver users  dcgm-exporter (77)\nPaused"),
        "{said}"
    );
    throughout(Duration::from_secs(2), "the driver to stay free", || {
        sim.reset_gpu(&gpu)
    })?;
    sim.clear(&gpu, Fault::CallsHang)?;

    let soon = Timestamp::from_second(Timestamp::now().as_second() + 3)?;
    test.kube
        .annotate_node(node.name(), PAUSE, Some(&soon.to_string()))?;
    node.expect_ready()?;
    ensure!(Timestamp::now() >= soon, "the pause ended early");
    node.expect_allocatable(GPU, 4)
}

fn an_upgrade_of_the_driver_waits_only_for_the_pods_that_use_daemons(
    test: &Test<Simulated>,
) -> Result<()> {
    let node = test.node("n", Some(1))?;
    share_two(test, &node)?;
    test.form("d", &[&node])?;
    test.add(pod("sharer", &json!({SHARED: 1})))?;
    test.expect_phase("sharer", "Running")?;
    test.add(pod("whole", &json!({GPU: 1})))?;
    test.expect_phase("whole", "Running")?;
    let label = |key: &str, value: &str| {
        test.kube.patch(
            Kind::Node,
            node.name(),
            &json!({"metadata": {"labels": {key: value}}}),
        )
    };
    let (sim, state) = (&node.machine.sim, "nvidia.com/gpu-driver-upgrade-state");
    label(state, "pod-restart-required")?;
    node.expect(&paused("of GPU 0 and the IMEX daemon"))?;
    same(
        [MPS_DAEMON, IMEX_DAEMON].map(|daemon| node.daemons(daemon).len()),
        [1, 1],
    )?;
    ["sharer", "d0"]
        .into_iter()
        .try_for_each(|pod| test.remove(pod))?;
    until("the module to unload", || sim.unload_driver())?;
    test.remove("whole")?;

    // A rule that comes meanwhile waits for the driver.
    test.share_on(
        node.name(),
        &json!([{"devices": {"indices": [0]}, "strategy": "MPS", "shares": 3}]),
    )?;
    label(state, "validation-required")?;
    node.expect(&condition("Ready", false, "Resuming", "cannot start NVML"))?;
    same(node.daemons(MPS_DAEMON).len(), 0)?;
    Machine::install_nvidia_driver(&node.machine.root(), "590.44.01")?;
    sim.clear(NODE, Fault::DriverNotLoaded)?;
    node.expect(&json!({"status": {"nvidiaDriverVersion": "590.44.01", "healthy": "4/4"}}))?;
    node.expect_allocatable(SHARED, 3)?;
    node.expect_allocatable(GPU, 3)?;
    same(
        [0, 1].map(|index| sim.compute_mode(node.machine.gpu(index))),
        [3, 0],
    )?;
    test.form("e", &[&node])
}

fn no_pod_is_bound_to_a_node_that_is_about_to_pause(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", None)?;
    node.expect_idle()?;
    node.signal_agent(Signal::STOP)?;
    test.kube.annotate_node(node.name(), PAUSE, Some("true"))?;
    node.expect(&json!({"spec": {"pause": {}}}))?;
    test.add(pod("p", &json!({GPU: 1})))?;
    test.expect_waiting("p", "Unschedulable", "yet to take up a change")?;
    node.signal_agent(Signal::CONT)?;
    test.expect_waiting("p", "Unschedulable", "an agent that is not ready")?;
    test.kube.annotate_node(node.name(), PAUSE, Some("false"))?;
    test.expect_phase("p", "Running").map(drop)
}

fn a_pause_that_comes_before_the_devices_are_known_stops_the_daemons_too(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.node("n", None)?;
    share_two(test, &node)?;
    let (sim, hung) = (node.machine.sim.clone(), node.machine.gpu(3).to_owned());
    node.stop_agent()?;
    sim.inject(&hung, Fault::CallsHang)?;
    test.kube.annotate_node(node.name(), PAUSE, Some("true"))?;
    node.expect(&json!({"spec": {"pause": {}}}))?;
    node.start_agent()?;
    node.expect(&paused(""))?;
    same(node.daemons(MPS_DAEMON).len(), 0)?;
    node.expect(&device(0, json!({"id": node.machine.gpu(0)})))?;
    sim.unload_driver()
}

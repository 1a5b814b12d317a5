//! The NodeDevices ledger, the audit, and a node's joining and leaving.

use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};
use oarlock_hardware::{Fault, Hardware};
use serde_json::{Value, json};

use super::fixtures::{
    CHANNEL, GPU, IMEX_DAEMON, MPS_DAEMON, SHARED, container, device, pod, same,
};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition, text};
use crate::rig::kubelet::pose_as_plugin;
use crate::rig::kubelet::proto::{
    AllocateRequest, ContainerAllocateRequest, ContainerPreferredAllocationRequest,
    PreferredAllocationRequest,
};
use crate::rig::simulated::{Simulated, SimulatedNode};
use crate::rig::{RUNTIME, throughout, until};

scenarios! { Simulated:
    a_cordon_spares_its_user_and_strands_no_other_gpu,
    the_audit_reports_a_vanished_device_and_an_unknown_holder,
    the_audit_reports_a_wrong_allocatable_and_repairs_the_kubelets_list,
    corrupt_state_files_are_reported_and_rebuilt_under_running_pods,
    a_node_devices_deleted_by_mistake_comes_back,
    bad_calls_from_the_kubelet_get_clear_errors,
    nothing_is_given_twice_when_the_kubelet_forgets_what_is_held,
    the_vendors_plugin_keeps_the_node_until_it_has_gone,
    a_node_that_cannot_join_offers_nothing,
    a_node_that_cannot_finish_leaving_offers_nothing,
    agents_start_at_different_times,
}

fn held(test: &Test<Simulated>, index: usize, pod: &str) -> Value {
    device(
        index,
        json!({"allocations": [{"pod": format!("{}/{pod}", test.kube.namespace), "container": "main", "units": 1}]}),
    )
}

fn a_cordon_spares_its_user_and_strands_no_other_gpu(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", None)?;
    test.add(pod("user", &json!({GPU: 1})))?;
    node.expect(&held(test, 0, "user"))?;
    test.kube.annotate_node(
        node.name(),
        "oarlock.dev/cordoned-devices",
        Some(&format!("{}, {}", node.machine.gpu(0), node.machine.gpu(1))),
    )?;
    node.expect(&device(
        1,
        json!({"reason": "Cordoned", "health": "Healthy", "offers": null}),
    ))?;
    node.expect_allocatable(GPU, 3)?;
    test.add(pod("rest", &json!({GPU: 2})).by_default_scheduler())?;
    same(
        test.report("rest", "main")?.get("NVIDIA_VISIBLE_DEVICES"),
        format!("{},{}", node.machine.gpu(2), node.machine.gpu(3)),
    )?;
    test.add(pod("next", &json!({GPU: 1})))?;
    test.expect_waiting("next", "Unschedulable", "")?;
    test.expect_phase("user", "Running")?;
    test.remove("user")?;
    node.expect_allocatable(GPU, 2)?;
    same(test.bound()?, ["rest"])?;
    test.kube
        .annotate_node(node.name(), "oarlock.dev/cordoned-devices", None)?;
    test.expect_phase("next", "Running").map(drop)
}

fn audit(test: &Test<Simulated>, node: &SimulatedNode, token: &str) -> Result<()> {
    test.kube
        .annotate_node(node.name(), "oarlock.dev/audit", Some(token))?;
    node.expect(&json!({"status": {"audited": token}}))
        .map(drop)
}

fn the_audit_reports_a_vanished_device_and_an_unknown_holder(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", None)?;
    let mut fewer = node.machine.hardware.clone();
    fewer.gpus.pop();
    node.machine.sim.plug(&fewer)?;
    node.expect(&condition(
        "Consistent",
        false,
        "DeviceVanished",
        node.machine.gpu(3),
    ))?;
    node.expect_allocatable(GPU, 3)?;
    test.kube
        .annotate_node(node.name(), "oarlock.dev/clear-faults", Some("replaced"))?;
    node.expect(&condition("Consistent", true, "Agreed", ""))?;

    node.kubelet.plant("ghost", GPU, Some(node.machine.gpu(1)));
    audit(test, &node, "1")?;
    node.expect(&device(
        1,
        json!({"allocations": [{"pod": "static/ghost"}]}),
    ))?;
    node.expect(&condition(
        "Consistent",
        false,
        "UnknownHolder",
        "pod static/ghost holds",
    ))?;
    node.kubelet.plant("ghost", GPU, None);
    audit(test, &node, "2")?;
    node.expect(&condition("Consistent", true, "Agreed", ""))
        .map(drop)
}

fn the_audit_reports_a_wrong_allocatable_and_repairs_the_kubelets_list(
    test: &Test<Simulated>,
) -> Result<()> {
    let node = test.node("n", None)?;
    node.expect_allocatable(CHANNEL, 256)?;
    test.kube.patch(
        Kind::Node,
        &format!("{}/status", node.name()),
        &json!({"status": {"allocatable": {GPU: "7"}}}),
    )?;
    audit(test, &node, "1")?;
    node.expect(&condition(
        "Consistent",
        false,
        "AllocatableDiffers",
        "the Node's allocatable is 7",
    ))?;
    node.kubelet
        .plugins
        .send_modify(|plugins| _ = plugins.get_mut(GPU).map(|plugin| plugin.units.pop()));
    node.expect_allocatable(GPU, 3)?;
    node.expect_allocatable(GPU, 4)?;
    node.expect(&condition("Consistent", true, "Agreed", ""))
        .map(drop)
}

/// A node with GPUs 0 and 1 shared, a pod on GPU 0 and in a domain, and a pod on GPU 2. Also the daemons that the first uses.
fn busy_node(test: &Test<Simulated>) -> Result<(SimulatedNode, Vec<u32>)> {
    let node = test.node("n", Some(1))?;
    test.share_on(
        node.name(),
        &json!([{"devices": {"indices": [0]}, "strategy": "MPS", "shares": 2}]),
    )?;
    test.add(pod("sharer", &json!({SHARED: 1, CHANNEL: 1})))?;
    test.expect_phase("sharer", "Running")?;
    let in_use = [node.daemons(MPS_DAEMON), node.daemons(IMEX_DAEMON)].concat();
    same(in_use.len(), 2)?;
    test.share_on(
        node.name(),
        &json!([{"devices": {"indices": [0, 1]}, "strategy": "MPS", "shares": 2}]),
    )?;
    test.expect_shared()?;
    test.add(pod("whole", &json!({GPU: 1})))?;
    test.expect_phase("whole", "Running")?;
    Ok((node, in_use))
}

fn expect_unharmed(test: &Test<Simulated>, node: &SimulatedNode, in_use: &[u32]) -> Result<()> {
    node.expect_ready()?;
    node.expect(&held(test, 0, "sharer"))?;
    node.expect(&held(test, 2, "whole"))?;
    node.expect(&json!({"status": {"fabric": {"ready": true}}}))?;
    node.expect_allocatable(SHARED, 4)?;
    node.expect_allocatable(GPU, 2)?;
    let running = [node.daemons(MPS_DAEMON), node.daemons(IMEX_DAEMON)].concat();
    ensure!(
        running.len() == 3 && in_use.iter().all(|pid| running.contains(pid)),
        "the daemons {in_use:?} became {running:?}"
    );
    Ok(())
}

fn corrupt_state_files_are_reported_and_rebuilt_under_running_pods(
    test: &Test<Simulated>,
) -> Result<()> {
    let (mut node, in_use) = busy_node(test)?;
    node.stop_agent()?;
    for file in fs::read_dir(node.machine.dir.join("state/agent"))? {
        fs::write(file?.path(), "{\"version\": 1, \"da")?;
    }
    node.start_agent()?;
    node.expect(&condition(
        "Consistent",
        false,
        "StateLost",
        "ledger.unreadable",
    ))?;
    expect_unharmed(test, &node, &in_use)?;
    audit(test, &node, "seen")?;
    node.expect(&condition("Consistent", true, "Agreed", ""))?;
    test.remove("sharer")?;
    test.unshare()?;
    until("the compute modes to be restored", || {
        same(
            [0, 1].map(|index| node.machine.sim.compute_mode(node.machine.gpu(index))),
            [0, 0],
        )
    })
}

fn a_node_devices_deleted_by_mistake_comes_back(test: &Test<Simulated>) -> Result<()> {
    let (node, in_use) = busy_node(test)?;
    let uid = || {
        anyhow::Ok(text(&test.kube.get(Kind::Devices, node.name())?["metadata"]["uid"]).to_owned())
    };
    let (old, daemons) = (uid()?, node.daemons(MPS_DAEMON));
    test.kube.delete(Kind::Devices, node.name())?;
    until("a new NodeDevices", || same(uid()? == old, false))?;
    node.expect(
        &json!({"metadata": {"finalizers": ["oarlock.dev/release-devices"], "ownerReferences": [{"kind": "Node"}]}}),
    )?;
    expect_unharmed(test, &node, &in_use)?;
    ensure!(
        node.daemons(MPS_DAEMON) != daemons,
        "the finalizer did not stop the idle daemon"
    );
    Ok(())
}

fn bad_calls_from_the_kubelet_get_clear_errors(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", None)?;
    let mut plugin = node.kubelet.plugin(GPU)?.client;
    let mut refusals = Vec::new();
    for size in [0, -1] {
        let request = ContainerPreferredAllocationRequest {
            available_device_ids: vec![node.machine.gpu(0).into()],
            must_include_device_ids: Vec::new(),
            allocation_size: size,
        };
        refusals.push((
            RUNTIME
                .block_on(plugin.get_preferred_allocation(PreferredAllocationRequest {
                    container_requests: vec![request],
                }))
                .err(),
            "a size of at least 1",
        ));
    }
    for (ids, cause) in [
        (vec![], "at least one ID"),
        (vec!["GPU-nope".into()], "\"GPU-nope\" is not a unit"),
    ] {
        refusals.push((
            RUNTIME
                .block_on(plugin.allocate(AllocateRequest {
                    container_requests: vec![ContainerAllocateRequest { devices_ids: ids }],
                }))
                .err(),
            cause,
        ));
    }
    for (refusal, cause) in refusals {
        ensure!(
            refusal
                .as_ref()
                .is_some_and(|status| status.message().contains(cause)),
            "expected {cause:?}, got {refusal:?}"
        );
    }
    test.add(pod("p", &json!({GPU: 4})))?;
    test.expect_phase("p", "Running").map(drop)
}

fn nothing_is_given_twice_when_the_kubelet_forgets_what_is_held(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, 5, None, 0))?;
    node.boot()?;
    test.share_on(
        node.name(),
        &json!([{"devices": {"indices": [3, 4]}, "strategy": "MPS", "shares": 2, "maxPerContainer": 2}]),
    )?;
    node.expect_allocatable(SHARED, 4)?;
    node.expect_allocatable(GPU, 3)?;
    // The kubelet lists no init container, and this one holds a GPU more than its pod's main container.
    let init = json!([container("init", &json!({GPU: 2}), "true")]);
    test.add(pod("first", &json!({GPU: 1})).spec("initContainers", init))?;
    test.add(pod("second", &json!({SHARED: 2})))?;
    test.expect_phase("first", "Running")?;
    test.expect_phase("second", "Running")?;
    // The two GPUs' daemons start side by side, and the scheduler may have heard of either one first.
    let taken = test.report("second", "main")?;
    let is_first_taken = taken.get("NVIDIA_VISIBLE_DEVICES") == node.machine.gpu(3);
    let free_to_share = if is_first_taken { 4 } else { 3 };
    node.kubelet.forget_what_is_held();

    test.add(pod("whole", &json!({GPU: 1})).by_default_scheduler())?;
    test.add(pod("sharer", &json!({SHARED: 1})).by_default_scheduler())?;
    for (name, gpu) in [("whole", 2), ("sharer", free_to_share)] {
        same(
            test.report(name, "main")?.get("NVIDIA_VISIBLE_DEVICES"),
            node.machine.gpu(gpu),
        )?;
    }

    // The kubelet can pass over the advice.
    let request = AllocateRequest {
        container_requests: vec![ContainerAllocateRequest {
            devices_ids: vec![node.machine.gpu(2).into()],
        }],
    };
    let reply = RUNTIME.block_on(node.kubelet.plugin(GPU)?.client.allocate(request));
    ensure!(
        reply
            .as_ref()
            .is_err_and(|status| status.message().contains("/whole holds")),
        "expected a refusal, got {reply:?}"
    );
    node.expect(&held(test, 2, "whole")).map(drop)
}

fn the_vendors_plugin_keeps_the_node_until_it_has_gone(test: &Test<Simulated>) -> Result<()> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, 4, None, 0))?;
    let rival = pose_as_plugin(&node.kubelet, "nvidia-gpu.sock", GPU, &["theirs"])?;
    // It shares GPU 0 by time slicing, and a pod holds a slice.
    let slice = format!("{}::3", node.machine.gpu(0));
    node.kubelet.plant("theirs", GPU, Some(&slice));
    test.share_on(
        node.name(),
        &json!([{"devices": {"indices": [1]}, "strategy": "MPS", "shares": 2}]),
    )?;
    node.boot()?;
    node.expect(&condition("Ready", false, "RivalPlugin", "nvidia-gpu.sock"))?;
    throughout(Duration::from_secs(2), "the agent to keep off", || {
        same(
            (
                node.kubelet.plugin(GPU)?.healthy(),
                node.machine.sim.compute_mode(node.machine.gpu(1)),
            ),
            (vec!["theirs".to_owned()], 0),
        )
    })?;
    // As after a crash, its socket file stays.
    drop(rival);
    node.expect_allocatable(SHARED, 2)?;
    node.expect(&device(
        0,
        json!({"reason": "Draining", "allocations": [{"pod": "static/theirs"}]}),
    ))?;
    until("the other two GPUs", || {
        same(
            node.kubelet.plugin(GPU)?.healthy(),
            [&slice, node.machine.gpu(2), node.machine.gpu(3)],
        )
    })
}

fn a_node_that_cannot_join_offers_nothing(test: &Test<Simulated>) -> Result<()> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, 4, None, 0))?;
    node.env
        .push(("OARLOCK_NODE_NAME", test.node_name("misspelt")));
    node.boot()?;
    until("the error", || {
        same(
            fs::read_to_string(node.machine.dir.join("agent.log"))?
                .contains("cannot read the Node"),
            true,
        )
    })?;
    throughout(Duration::from_secs(7), "no registration", || {
        same(node.kubelet.plugins.borrow().len(), 0)
    })?;
    node.env.pop();
    node.start_agent()?;
    node.expect_allocatable(GPU, 4)
}

fn a_node_that_cannot_finish_leaving_offers_nothing(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", None)?;
    let (sim, gpu) = (&node.machine.sim, node.machine.gpu(0));
    test.share_on(
        node.name(),
        &json!([{"devices": {"indices": [0]}, "strategy": "MPS", "shares": 2}]),
    )?;
    node.expect_allocatable(SHARED, 2)?;
    sim.inject(gpu, Fault::ComputeModeFails)?;
    test.kube.delete(Kind::Devices, node.name())?;
    node.expect(&condition(
        "Configured",
        false,
        "ApplyFailed",
        "cannot restore the compute mode",
    ))?;
    node.expect(&condition("Ready", false, "AgentStopping", ""))?;
    [GPU, SHARED, CHANNEL]
        .iter()
        .try_for_each(|resource| node.expect_allocatable(resource, 0))?;
    sim.clear(gpu, Fault::ComputeModeFails)?;
    node.expect_allocatable(GPU, 3)
}

fn agents_start_at_different_times(test: &Test<Simulated>) -> Result<()> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, 1, None, 0))?;
    node.env
        .push(("OARLOCK_START_JITTER_MS", "4000000000".into()));
    let log = node.machine.dir.join("agent.log");
    let delays = || -> Result<std::collections::BTreeSet<_>> {
        Ok(fs::read_to_string(&log)?
            .lines()
            .filter_map(|line| Some(line.split_once("first API call in ")?.1.to_owned()))
            .collect())
    };
    for starts in 1..=2 {
        node.start_agent()?;
        until("the agent to choose its delay", || {
            same(delays()?.len(), starts)
        })?;
    }
    throughout(Duration::from_secs(1), "no API call yet", || {
        same(test.kube.get(Kind::Devices, node.name()).is_ok(), false)
    })
}

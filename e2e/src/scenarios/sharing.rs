//! SharingPolicy on simulated nodes.

use std::time::Duration;

use anyhow::{Result, ensure};
use oarlock_hardware::{Event, Fault, Hardware, NODE};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::domains::held_back;
use super::fixtures::{GIB, GPU, MPS_DAEMON, SHARED, device, ours, pod, same};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition};
use crate::rig::simulated::Simulated;
use crate::rig::{throughout, until};

scenarios! { Simulated:
    whole_mps_and_time_sliced_gpus_serve_side_by_side,
    the_highest_priority_wins_and_each_policy_counts_its_nodes,
    units_that_are_free_only_in_pieces_are_never_given,
    a_gpu_in_use_drains_before_it_changes,
    no_pod_is_bound_for_an_offer_that_a_new_rule_or_cordon_is_about_to_withdraw,
    a_rule_that_does_not_suit_the_node_leaves_the_last_good_state,
    a_hung_daemon_is_restarted_and_no_container_starts_meanwhile,
    pods_admitted_in_the_reverse_of_their_bind_order_get_their_own_gpus,
    the_compute_mode_goes_back_to_what_it_was_or_is_left_alone,
}

fn whole_mps_and_time_sliced_gpus_serve_side_by_side(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", None)?;
    // A driver too old for one of the daemon's options.
    node.machine.sim.inject(NODE, Fault::MpsSingleUser)?;
    let rules = json!([
        {"devices": {"ids": [node.machine.gpu(0)]}, "strategy": "Exclusive"},
        {"devices": {"indices": [1]}, "strategy": "MPS", "byMemory": true, "maxPerContainer": 40, "reservedMemory": "2Gi"},
        {"devices": {"indices": [2]}, "strategy": "TimeSlicing", "shares": 8, "resourceName": "example.com/slice"},
        {"devices": {"products": ["*H100*"]}, "strategy": "MPS", "shares": 4, "maxPerContainer": 3, "threadPercentPerShare": 40},
    ]);
    test.share_on(node.name(), &rules)?;
    let cases = [
        (GPU, 1, 1, "", ""),
        (GIB, 77, 20, "0=20480M", "25"),
        ("example.com/slice", 8, 1, "", ""),
        (SHARED, 4, 3, "0=61167M", "100"),
    ];
    test.expect_shared()?;
    for (index, (resource, offered, asked, memory, threads)) in cases.into_iter().enumerate() {
        node.expect_allocatable(resource, offered)?;
        let name = format!("p{index}");
        test.add(pod(&name, &json!({resource: asked})))?;
        let report = test.report(&name, "main")?;
        let given = [
            "NVIDIA_VISIBLE_DEVICES",
            "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT",
            "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
        ]
        .map(|name| report.get(name));
        same(given, [node.machine.gpu(index), memory, threads])?;
    }
    same(
        [0, 1, 2, 3].map(|index| node.machine.sim.compute_mode(node.machine.gpu(index))),
        [0, 3, 0, 3],
    )?;
    test.add(pod("huge", &json!({GIB: 100})))?;
    test.expect_waiting(
        "huge",
        "Unschedulable",
        "a container at most 40 nvidia.com/gpu.gib",
    )?;
    ensure!(
        std::fs::read_to_string(node.machine.dir.join("keeper.log"))?
            .contains("Starting control daemon"),
        "the daemon's log is not forwarded"
    );
    node.machine.sim.emit(node.machine.gpu(3), Event::Xid(79))?;
    until("all four shares to be unhealthy", || {
        same(
            node.kubelet
                .plugin(SHARED)
                .map(|plugin| (plugin.units.len(), plugin.healthy().len()))?,
            (4, 0),
        )
    })
}

fn the_highest_priority_wins_and_each_policy_counts_its_nodes(
    test: &Test<Simulated>,
) -> Result<()> {
    let (plain, special) = (test.node("plain", None)?, test.node("special", None)?);
    test.share(
        &json!({"test": test.kube.namespace}),
        &json!([{"strategy": "TimeSlicing", "shares": 2}]),
    )?;
    let selector = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [special.name()]}]});
    let spec = json!({"priority": 1, "nodeSelector": selector, "sharing": [{"strategy": "TimeSlicing", "shares": 3}]});
    test.kube
        .create(Kind::Policy, &ours("SharingPolicy", special.name(), &spec))?;
    plain.expect_allocatable(SHARED, 8)?;
    special.expect_allocatable(SHARED, 12)?;
    let counts = |matched: u32, applied: u32| json!({"status": {"matchedNodes": matched, "appliedNodes": applied}});
    test.kube
        .expect(Kind::Policy, &test.kube.namespace, &counts(2, 1))?;
    test.kube
        .expect(Kind::Policy, special.name(), &counts(1, 1))?;
    test.kube.delete(Kind::Policy, special.name())?;
    test.kube
        .expect(Kind::Policy, &test.kube.namespace, &counts(2, 2))
        .map(drop)
}

fn units_that_are_free_only_in_pieces_are_never_given(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", None)?;
    test.share_on(
        node.name(),
        &json!([{"devices": {"indices": [0, 1]}, "strategy": "MPS", "shares": 4, "maxPerContainer": 4}]),
    )?;
    node.expect_allocatable(SHARED, 8)?;
    for fill in [
        pod("ours", &json!({SHARED: 3})),
        pod("theirs", &json!({SHARED: 3})).by_default_scheduler(),
    ] {
        test.add(fill)?;
    }
    ["ours", "theirs"]
        .iter()
        .try_for_each(|name| test.expect_phase(name, "Running").map(drop))?;
    test.add(pod("waits", &json!({SHARED: 2})))?;
    test.expect_waiting("waits", "Unschedulable", "no single GPU with enough free")?;
    test.add(pod("refused", &json!({SHARED: 2})).by_default_scheduler())?;
    test.kube.expect(
        Kind::Pod,
        "refused",
        &json!({"status": {"phase": "Failed", "message": "~schedulerName: oarlock"}}),
    )?;
    test.add(pod("kinds", &json!({SHARED: 1, GPU: 1})).by_default_scheduler())?;
    test.kube.expect(
        Kind::Pod,
        "kinds",
        &json!({"status": {"phase": "Failed", "message": "~one kind of GPU"}}),
    )?;
    test.remove("theirs")?;
    test.expect_phase("waits", "Running").map(drop)
}

fn a_gpu_in_use_drains_before_it_changes(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", None)?;
    let split = |shares: u32| {
        test.share_on(
            node.name(),
            &json!([{"devices": {"indices": [0, 1]}, "strategy": "MPS", "shares": shares}]),
        )
    };
    split(2)?;
    test.expect_shared()?;
    test.add(pod("p", &json!({SHARED: 1})))?;
    test.expect_phase("p", "Running")?;
    let before = node.daemons(MPS_DAEMON);
    split(5)?;
    node.expect(&device(1, json!({"offers": [{"units": 5}]})))?;
    node.expect(&condition(
        "Configured",
        false,
        "Draining",
        "GPUs 0 change once no pod holds them",
    ))?;
    node.expect_allocatable(SHARED, 6)?;
    same(
        node.daemons(MPS_DAEMON)
            .iter()
            .filter(|pid| before.contains(pid))
            .count(),
        1,
    )?;
    test.remove("p")?;
    node.expect_allocatable(SHARED, 10)
}

fn no_pod_is_bound_for_an_offer_that_a_new_rule_or_cordon_is_about_to_withdraw(
    test: &Test<Simulated>,
) -> Result<()> {
    let node = test.node("n", None)?;
    let waits_for_the_agent = |name: &str, gpus: u32, spec: Value| {
        node.expect(&json!({"spec": spec}))?;
        test.add(pod(name, &json!({GPU: gpus})))?;
        test.expect_waiting(name, "Unschedulable", "yet to take up a change")?;
        node.signal_agent(Signal::CONT)
    };
    node.expect_allocatable(GPU, 4)?;
    node.signal_agent(Signal::STOP)?;
    test.share_on(
        node.name(),
        &json!([{"devices": {"indices": [0]}, "strategy": "MPS", "shares": 2}]),
    )?;
    waits_for_the_agent("all", 4, json!({"sharing": [{"shares": 2}]}))?;
    test.expect_waiting("all", "Unschedulable", "too little free nvidia.com/gpu")?;
    test.remove("all")?;
    node.expect_idle()?;
    node.signal_agent(Signal::STOP)?;
    test.kube.annotate_node(
        node.name(),
        "oarlock.dev/cordoned-devices",
        Some(node.machine.gpu(1)),
    )?;
    waits_for_the_agent("rest", 2, json!({"cordoned": [node.machine.gpu(1)]}))?;
    test.expect_phase("rest", "Running").map(drop)
}

fn a_rule_that_does_not_suit_the_node_leaves_the_last_good_state(
    test: &Test<Simulated>,
) -> Result<()> {
    let node = test.node("n", None)?;
    let rule = |index: u32, memory: &str| json!([{"devices": {"indices": [index]}, "strategy": "MPS", "shares": 4, "memoryPerShare": memory}]);
    test.share_on(node.name(), &rule(0, "10Gi"))?;
    test.expect_shared()?;
    let daemon = node.daemons(MPS_DAEMON);
    for (rules, cause) in [
        (rule(0, "30Gi"), "do not fit: the GPU has 81559 MiB"),
        (rule(9, "10Gi"), "names GPU index 9"),
    ] {
        test.share_on(node.name(), &rules)?;
        node.expect(&condition("Configured", false, "InvalidRule", cause))?;
        test.kube.expect(
            Kind::Policy,
            &test.kube.namespace,
            &condition("Ready", false, "InvalidRule", cause),
        )?;
        same(
            (
                node.kubelet.plugin(SHARED)?.healthy().len(),
                &node.daemons(MPS_DAEMON),
            ),
            (4, &daemon),
        )?;
    }
    test.unshare()?;
    node.expect_allocatable(GPU, 4)?;
    std::fs::remove_file(node.machine.root().join("usr/bin/nvidia-cuda-mps-control"))?;
    test.share_on(node.name(), &rule(0, "10Gi"))?;
    node.expect(&condition(
        "Configured",
        false,
        "ApplyFailed",
        "nvidia-cuda-mps-control is not installed",
    ))?;
    node.expect(&device(0, json!({"offers": [{"resource": GPU}]})))
        .map(drop)
}

fn a_hung_daemon_is_restarted_and_no_container_starts_meanwhile(
    test: &Test<Simulated>,
) -> Result<()> {
    let node = test.node("n", None)?;
    test.share_on(
        node.name(),
        &json!([{"devices": {"indices": [0]}, "strategy": "MPS", "shares": 2}]),
    )?;
    node.expect_allocatable(SHARED, 2)?;
    let (sim, gpu, hung) = (
        &node.machine.sim,
        node.machine.gpu(0),
        node.daemons(MPS_DAEMON),
    );
    sim.inject(gpu, Fault::MpsHangs)?;
    // Bound by hand, since a scheduler might hear of the fault first.
    test.add(pod("p", &json!({SHARED: 1})).spec("nodeName", json!(node.name())))?;
    test.kube
        .expect(Kind::Pod, "p", &held_back("waiting for the MPS daemon"))?;
    node.expect(&device(0, json!({"reason": "MpsDown", "offers": null})))?;
    // Only the share that the pod holds is still listed.
    node.expect_allocatable(SHARED, 1)?;
    until("the hung daemon to be replaced", || {
        same(
            node.daemons(MPS_DAEMON)
                .iter()
                .any(|pid| hung.contains(pid)),
            false,
        )
    })?;
    test.kube
        .check(Kind::Pod, "p", &json!({"status": {"phase": "Pending"}}))?;
    sim.clear(gpu, Fault::MpsHangs)?;
    test.expect_phase("p", "Running").map(drop)
}

fn pods_admitted_in_the_reverse_of_their_bind_order_get_their_own_gpus(
    test: &Test<Simulated>,
) -> Result<()> {
    let node = test.node("n", None)?;
    test.share_on(
        node.name(),
        &json!([{"devices": {"indices": [0, 1]}, "strategy": "MPS", "shares": 4, "maxPerContainer": 3}]),
    )?;
    node.expect_allocatable(SHARED, 8)?;
    test.expect_shared()?;
    // Left to itself the agent would give the pod that it meets first GPU 0.
    test.add(
        pod("large", &json!({SHARED: 3})).annotation(crate::rig::kubelet::ADMIT_AFTER, "small"),
    )?;
    test.node_of("large")?;
    test.add(pod("small", &json!({SHARED: 2})))?;
    for (name, index, memory) in [("small", 1, "0=40778M"), ("large", 0, "0=61167M")] {
        let report = test.report(name, "main")?;
        same(
            (
                report.get("NVIDIA_VISIBLE_DEVICES"),
                report.get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"),
            ),
            (node.machine.gpu(index), memory),
        )?;
    }
    Ok(())
}

fn the_compute_mode_goes_back_to_what_it_was_or_is_left_alone(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, 1, None, 0))?;
    let (sim, gpu, rules) = (
        node.machine.sim.clone(),
        node.machine.gpu(0).to_owned(),
        json!([{"strategy": "MPS", "shares": 2}]),
    );
    let prohibited = 2;
    sim.set_compute_mode(&gpu, prohibited)?;
    test.share_on(node.name(), &rules)?;
    node.boot()?;
    node.expect_allocatable(SHARED, 2)?;
    same(sim.compute_mode(&gpu), 3)?;
    sim.set_compute_mode(&gpu, 0)?;
    until("the mode to be set again after a reset", || {
        same(sim.compute_mode(&gpu), 3)
    })?;
    test.unshare()?;
    node.expect_allocatable(GPU, 1)?;
    same(sim.compute_mode(&gpu), prohibited)?;

    sim.set_compute_mode(&gpu, 0)?;
    node.env.push(("OARLOCK_SET_COMPUTE_MODE", "false".into()));
    node.start_agent()?;
    test.share_on(node.name(), &rules)?;
    node.expect_allocatable(SHARED, 2)?;
    throughout(Duration::from_secs(1), "the mode to be left alone", || {
        same(sim.compute_mode(&gpu), 0)
    })
}

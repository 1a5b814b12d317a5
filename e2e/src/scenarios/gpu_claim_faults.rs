//! The agent's DRA driver under races, restarts, lost records and a rival.

use std::os::unix::net::UnixListener;
use std::time::Duration;

use anyhow::{Context, Result};
use oarlock_hardware::{Event, Fault};
use serde_json::{Value, json};

use super::fixtures::{GPU, GPU_CLASS, MPS_DAEMON, SHARE_CLASS, claimant, device, pod, same};
use super::gpu_claims::{ALL_FOUR, attach, compute_modes};
use super::steps::{gpu_pod, name_of};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition, contains};
use crate::rig::simulated::{Simulated, SimulatedNode};
use crate::rig::{dra, throughout, until};

scenarios! { Simulated:
    the_loser_of_a_race_for_a_gpu_is_told_and_never_gets_it,
    shares_of_two_gpus_are_refused,
    a_gpu_that_is_unhealthy_or_cordoned_leaves_the_slice_and_its_pod_is_told,
    a_deployments_named_claim_leaves_its_failed_gpu,
    a_claim_whose_gpu_has_vanished_gets_no_new_pod,
    the_device_plugin_leaves_a_pod_the_gpu_of_its_own_claim,
    a_time_slice_is_undone_once_the_keeper_is_back,
    uninstall_names_the_pods_with_claims_and_takes_its_classes,
    a_claims_daemon_outlasts_restarts_and_a_lost_ledger,
    a_pod_whose_daemon_fails_waits_and_can_end,
    a_claim_that_the_kubelet_forgets_ends_in_time,
    the_agent_keeps_out_of_the_way_of_nvidias_own_driver,
    a_killed_agents_slice_is_not_left_for_nvidias_driver_to_adopt,
}

impl Test<'_, Simulated> {
    pub fn expect_unprepared(&self, pod: &str, cause: &str) -> Result<()> {
        let waiting = json!({"state": {"waiting": {"message": format!("~{cause}")}}});
        let pattern = json!({"status": {"phase": "Pending", "containerStatuses": [waiting]}});
        self.kube.expect(Kind::Pod, pod, &pattern).map(drop)
    }

    /// Does what a scheduler would that takes these devices for free.
    fn force(&self, name: &str, node: &SimulatedNode, devices: &[&str]) -> Result<()> {
        let spec = dra::spec(GPU_CLASS, devices.len().try_into()?, None);
        self.kube.create(
            Kind::ResourceClaim,
            &json!({"metadata": {"name": name}, "spec": spec}),
        )?;
        let result = |device| json!({"request": "r", "driver": GPU_CLASS, "pool": node.name(), "device": device});
        let results: Vec<Value> = devices.iter().map(result).collect();
        let status = json!({"status": {"allocation": {"devices": {"results": results}}}});
        self.kube
            .patch(Kind::ResourceClaim, &format!("{name}/status"), &status)?;
        let pod = pod(name, &json!({})).claim(&json!({"name": "c", "resourceClaimName": name}));
        self.add(
            pod.by_default_scheduler()
                .spec("nodeName", json!(node.name())),
        )
    }

    fn add_mps_claimant(&self, name: &str) -> Result<()> {
        let sharing =
            json!({"strategy": "MPS", "mpsConfig": {"defaultPinnedDeviceMemoryLimit": "4Gi"}});
        self.add_claim_template(
            "mps",
            &dra::with_gpu_config(dra::spec(GPU_CLASS, 1, None), &sharing),
        )?;
        self.add(claimant(name, "mps"))
    }
}

fn the_loser_of_a_race_for_a_gpu_is_told_and_never_gets_it(test: &Test<Simulated>) -> Result<()> {
    let node = test.claimable_node(&json!([{"offerAs": "Both"}]))?;
    test.add(gpu_pod("plugin", 4))?;
    test.expect_phase("plugin", "Running")?;
    test.force("first", &node, &["gpu-3"])?;
    test.expect_unprepared(
        "first",
        "another pod took GPU 0 from the device plugin first",
    )?;
    test.remove("plugin")?;
    same(
        test.gpus_of("first")?,
        std::collections::BTreeSet::from([node.machine.gpu(0).to_owned()]),
    )?;

    test.force("second", &node, &["gpu-3"])?;
    test.add(
        gpu_pod("late", 4)
            .by_default_scheduler()
            .spec("nodeName", json!(node.name())),
    )?;
    test.expect_phase("late", "Failed")?;
    test.kube
        .expect_event("late", "LostGpuToClaim", "claims took some first")?;
    test.expect_unprepared("second", "another claim took GPU 0 first")
}

fn shares_of_two_gpus_are_refused(test: &Test<Simulated>) -> Result<()> {
    let node = test.claimable_node(
        &json!([{"strategy": "MPS", "shares": 4, "maxPerContainer": 2, "offerAs": "DRA"}]),
    )?;
    test.force("spread", &node, &["gpu-0-share-0", "gpu-1-share-0"])?;
    test.force(
        "greedy",
        &node,
        &["gpu-2-share-0", "gpu-2-share-1", "gpu-2-share-2"],
    )?;
    for (name, index) in [("here", 0), ("there", 1)] {
        let selector = format!("device.attributes['gpu.nvidia.com'].index == {index}");
        test.add_claim_template(name, &dra::spec(SHARE_CLASS, 1, Some(&selector)))?;
    }
    let torn = |name| {
        claimant(name, "here").claim(&json!({"name": "more", "resourceClaimTemplateName": "there"}))
    };
    test.add(torn("ours"))?;
    test.expect_waiting("ours", "Unschedulable", "")?;
    test.add(torn("theirs").by_default_scheduler())?;
    test.expect_unprepared(
        "spread",
        "add a constraint with matchAttribute: gpu.nvidia.com/parentUUID",
    )?;
    test.expect_unprepared(
        "greedy",
        "at most 2 of the shares of GPU 1, and this one has 3",
    )?;
    test.expect_unprepared("theirs", "container main has shares of another GPU too")
}

fn a_gpu_that_is_unhealthy_or_cordoned_leaves_the_slice_and_its_pod_is_told(
    test: &Test<Simulated>,
) -> Result<()> {
    let node = test.claimable_node(&json!([{"offerAs": "DRA"}]))?;
    test.add(claimant("p", "one"))?;
    same(
        test.gpus_of("p")?.first().map(String::as_str),
        Some(node.machine.gpu(0)),
    )?;
    node.machine.sim.emit(node.machine.gpu(0), Event::Xid(79))?;
    test.kube.annotate_node(
        node.name(),
        "oarlock.dev/cordoned-devices",
        Some(node.machine.gpu(1)),
    )?;
    test.expect_published(node.name(), &ALL_FOUR[2..])?;
    test.kube.expect_event("p", "DeviceFault", "Xid79")?;
    test.add(claimant("next", "two"))?;
    same(test.devices_of("next")?, &ALL_FOUR[2..])
}

fn a_deployments_named_claim_leaves_its_failed_gpu(test: &Test<Simulated>) -> Result<()> {
    let node = test.claimable_node(&json!([{"offerAs": "DRA"}]))?;
    let claim = json!({"metadata": {"name": "c"}, "spec": dra::spec(GPU_CLASS, 1, None)});
    test.kube.create(Kind::ResourceClaim, &claim)?;
    let named = json!({"name": "c", "resourceClaimName": "c"});
    let server = pod("server", &json!({})).claim(&named);
    test.add_workload(
        Kind::Deployment,
        server
            .clone()
            .annotation("oarlock.dev/on-device-fault", "ReplaceMember")
            .deployment(1),
    )?;
    // Like a pod that is slow to end, this one keeps the claim allocated when the replacement comes.
    test.add(server)?;
    let gpus = test.gpus_of("server")?;
    for name in test.expect_all_bound(2)? {
        test.expect_phase(&name, "Running")?;
    }
    node.machine.sim.emit(node.machine.gpu(0), Event::Xid(79))?;
    let next = until("a replacement that waits", || {
        let pods = test.kube.list(Kind::Pod)?;
        let waiting = pods.iter().find(|own| {
            contains(
                own,
                &condition("PodScheduled", false, "Unschedulable", "has failed"),
            )
        });
        waiting
            .map(|own| name_of(own).to_owned())
            .context("there is none")
    })?;
    test.remove("server")?;
    same(test.gpus_of(&next)?.is_disjoint(&gpus), true)
}

fn a_claim_whose_gpu_has_vanished_gets_no_new_pod(test: &Test<Simulated>) -> Result<()> {
    let node = test.claimable_node(&json!([{"offerAs": "DRA"}]))?;
    let claim = json!({"metadata": {"name": "c"}, "spec": dra::spec(GPU_CLASS, 1, None)});
    test.kube.create(Kind::ResourceClaim, &claim)?;
    let user = |name| pod(name, &json!({})).claim(&json!({"name": "c", "resourceClaimName": "c"}));
    test.add(user("first"))?;
    test.expect_phase("first", "Running")?;
    node.machine
        .sim
        .inject(node.machine.gpu(0), Fault::Vanished)?;
    node.expect(&json!({"status": {"devices": [{"vanished": true}]}}))?;
    test.add(user("second"))?;
    test.expect_waiting("second", "Unschedulable", "has failed")
}

fn the_device_plugin_leaves_a_pod_the_gpu_of_its_own_claim(test: &Test<Simulated>) -> Result<()> {
    let _node = test.claimable_node(&json!([{"offerAs": "Both"}]))?;
    test.add(
        gpu_pod("mixed", 3)
            .claim(&dra::from_template("one")[0])
            .by_default_scheduler(),
    )?;
    same(test.gpus_of("mixed")?.len(), 4)
}

fn a_time_slice_is_undone_once_the_keeper_is_back(test: &Test<Simulated>) -> Result<()> {
    let mut node = test.claimable_node(&json!([{"offerAs": "DRA"}]))?;
    let sharing = json!({"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}});
    test.add_claim_template(
        "long",
        &dra::with_gpu_config(dra::spec(GPU_CLASS, 1, None), &sharing),
    )?;
    test.add(claimant("p", "long"))?;
    test.expect_phase("p", "Running")?;
    let interval = |node: &SimulatedNode| node.machine.sim.time_slice(node.machine.gpu(0));
    node.keeper = None;
    test.remove("p")?;
    same(interval(&node), 3)?;
    node.start_keeper()?;
    until("the default interval", || same(interval(&node), 0))
}

fn uninstall_names_the_pods_with_claims_and_takes_its_classes(
    test: &Test<Simulated>,
) -> Result<()> {
    test.alone(|test| {
        let operator = test.cluster.operator()?;
        let _node = test.claimable_node(&json!([{"offerAs": "DRA"}]))?;
        test.add_mps_claimant("user")?;
        test.expect_phase("user", "Running")?;
        test.kube
            .oarlock("uninstall --dry-run", "")?
            .expect(0, &["/user", "may use MPS", "cannot finish terminating"])?;
        test.remove("user")?;
        drop(operator);
        same(test.kube.list(Kind::DeviceClass)?.len(), 3)?;
        test.kube.oarlock("uninstall", "")?.expect(0, &[])?;
        same(test.kube.list(Kind::DeviceClass)?.len(), 0)
    })
}

fn a_claims_daemon_outlasts_restarts_and_a_lost_ledger(test: &Test<Simulated>) -> Result<()> {
    let mut node = test.claimable_node(&json!([{"offerAs": "Both"}]))?;
    test.add_mps_claimant("p")?;
    test.expect_phase("p", "Running")?;
    let limits = format!("{} 4096 100\n", node.machine.gpu(0));
    node.start_keeper()?;
    until("a new daemon", || same(attach(&node)?, &*limits))?;
    let daemon = node.daemons(MPS_DAEMON);
    node.kubelet.restart()?;
    node.start_agent()?;
    test.expect_published(node.name(), &ALL_FOUR)?;
    node.expect_allocatable(GPU, 3)?;

    node.stop_agent()?;
    node.expect_allocatable(GPU, 0)?;
    std::fs::write(node.machine.dir.join("state/agent/ledger.json"), "")?;
    node.start_agent()?;
    node.expect(&condition("Consistent", false, "StateLost", "ledger.json"))?;
    node.expect_allocatable(GPU, 3)?;
    throughout(Duration::from_secs(2), "the daemon to stay", || {
        same(&node.daemons(MPS_DAEMON), &daemon)
    })?;
    // The driver stays for the claim that it has, when no rule asks for it any more.
    test.add(claimant("q", "one"))?;
    test.expect_phase("q", "Running")?;
    test.remove("p")?;
    test.unshare()?;
    test.expect_published(node.name(), &[])?;
    for loses_its_ledger in [false, true] {
        node.stop_agent()?;
        node.expect_allocatable(GPU, 0)?;
        if loses_its_ledger {
            std::fs::write(node.machine.dir.join("state/agent/ledger.json"), "")?;
        }
        node.start_agent()?;
        node.expect_allocatable(GPU, 3)?;
    }
    test.remove("q")?;
    node.expect_allocatable(GPU, 4)?;
    until("the GPU to be as it was", || {
        same(
            (node.daemons(MPS_DAEMON).len(), compute_modes(&node)),
            (0, [0; 4]),
        )
    })
}

fn a_pod_whose_daemon_fails_waits_and_can_end(test: &Test<Simulated>) -> Result<()> {
    let node = test.claimable_node(&json!([{"devices": {"indices": [0]}, "offerAs": "DRA"}]))?;
    node.machine
        .sim
        .inject(node.machine.gpu(0), Fault::MpsRejectsLimits)?;
    test.add_mps_claimant("p")?;
    test.expect_unprepared("p", "did not take the limits of 4096 MiB")?;
    test.remove("p")?;
    test.add(claimant("plain", "one"))?;
    test.expect_phase("plain", "Running")?;
    same(
        (node.daemons(MPS_DAEMON).len(), compute_modes(&node)),
        (0, [0; 4]),
    )
}

fn a_claim_that_the_kubelet_forgets_ends_in_time(test: &Test<Simulated>) -> Result<()> {
    let mut node = test.claimable_node(&json!([{"offerAs": "Both"}]))?;
    test.add_mps_claimant("p")?;
    test.expect_phase("p", "Running")?;
    node.kubelet.forget_claims();
    test.remove("p")?;
    node.expect(&condition(
        "Consistent",
        false,
        "UnknownHolder",
        "a pod of the claim",
    ))?;
    same(node.daemons(MPS_DAEMON).len(), 1)?;

    node.stop_agent()?;
    let file = node.machine.dir.join("state/agent/ledger.json");
    let mut ledger: Value = serde_json::from_slice(&std::fs::read(&file)?)?;
    let since = &mut ledger["data"][0]["unexplainedSince"];
    *since = json!(since.as_i64().map(|seconds| seconds - 600));
    std::fs::write(file, ledger.to_string())?;
    node.start_agent()?;
    node.expect(&device(0, json!({"allocations": null})))?;
    node.expect_allocatable(GPU, 4)?;
    same(
        (node.daemons(MPS_DAEMON).len(), compute_modes(&node)),
        (0, [0; 4]),
    )
}

fn the_agent_keeps_out_of_the_way_of_nvidias_own_driver(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", None)?;
    let ours = node.kubelet.registry().join("gpu.nvidia.com@oarlock.sock");
    let socket = UnixListener::bind(node.kubelet.registry().join("gpu.nvidia.com-reg.sock"))?;
    test.kube.create(
        Kind::Slice,
        &dra::slice(GPU_CLASS, node.name(), &[json!({"name": "gpu-9"})]),
    )?;
    let shared =
        json!({"devices": {"indices": [3]}, "strategy": "MPS", "shares": 1, "offerAs": "DRA"});
    test.share_on(node.name(), &json!([shared, {"offerAs": "DRA"}]))?;
    node.expect(&condition(
        "Claims",
        false,
        "RivalDriver",
        "from the socket gpu.nvidia.com-reg.sock",
    ))?;
    test.kube.expect(
        Kind::Policy,
        &test.kube.namespace,
        &condition("Ready", false, "ApplyFailed", "NVIDIA's own driver"),
    )?;
    test.kube.in_namespace("default").expect_event(
        node.name(),
        "RivalDriver",
        "takes over once it has gone",
    )?;
    same((ours.exists(), compute_modes(&node)), (false, [0; 4]))?;
    test.expect_published(node.name(), &["gpu-9"])?;

    // Its socket's file stays behind, as does its slice.
    drop(socket);
    test.expect_published(node.name(), &["gpu-3", "gpu-2", "gpu-1", "gpu-0-share-0"])?;
    let registry =
        json!([{"name": "r", "hostPath": {"path": "/var/lib/kubelet/plugins_registry"}}]);
    let mut rival = pod("nvidias", &json!({}))
        .script("gpu-kubelet-plugin -v 4")
        .spec("volumes", registry);
    rival.0["spec"]["containers"][0]["securityContext"] = json!({"privileged": true});
    test.add(rival)?;
    node.expect(&condition("Claims", false, "RivalDriver", "/nvidias"))?;
    same(ours.exists(), false)?;
    test.expect_published(node.name(), &[])
}

fn a_killed_agents_slice_is_not_left_for_nvidias_driver_to_adopt(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.claimable_node(&json!([{"offerAs": "DRA"}]))?;
    test.expect_published(node.name(), &ALL_FOUR)?;
    node.signal_agent(rustix::process::Signal::KILL)?;
    let _socket = UnixListener::bind(node.kubelet.registry().join("gpu.nvidia.com-reg.sock"))?;
    // The new agent's first deletion fails.
    let (proxy, _) = test.cluster.proxy_for_agent(&mut node, 0)?;
    proxy.set(|faults| faults.conflicts = vec!["-0"]);
    node.start_agent()?;
    node.expect(&condition("Claims", false, "RivalDriver", "reg.sock"))?;
    test.expect_published(node.name(), &[])
}

//! GPUs and their shares through resource claims, with the agent as their driver.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use oarlock_hardware::Hardware;
use serde_json::{Value, json};

use super::fixtures::{GPU, GPU_CLASS, MPS_DAEMON, SHARE_CLASS, SHARED, claimant, pod, same};
use super::steps::gpu_pod;
use super::{Test, scenarios};
use crate::rig::kube::{Kind, contains, items, text};
use crate::rig::simulated::{Simulated, SimulatedNode};
use crate::rig::{dra, throughout, until};

scenarios! { Simulated:
    gpus_are_published_with_nvidias_attributes_and_then_left_alone,
    a_claim_gets_the_gpus_that_are_linked,
    a_config_sets_gpus_up_for_as_long_as_its_claim_lasts,
    a_gpu_on_both_paths_is_counted_once,
    shares_go_to_claims_of_two_namespaces_with_their_limits,
    a_gpu_on_demand_goes_to_claims_whole_or_in_shares,
}

/// The simulated GPUs' minors run against their indices.
pub const ALL_FOUR: [&str; 4] = ["gpu-3", "gpu-2", "gpu-1", "gpu-0"];

impl Test<'_, Simulated> {
    /// A node under these rules, with the templates `one` and `two` for so many whole GPUs.
    pub fn claimable_node(&self, rules: &Value) -> Result<SimulatedNode> {
        let node = self.node("n", None)?;
        self.offer_to_claims(&node, rules).map(|()| node)
    }

    pub fn offer_to_claims(&self, node: &SimulatedNode, rules: &Value) -> Result<()> {
        self.share_on(node.name(), rules)?;
        self.add_claim_template("one", &dra::spec(GPU_CLASS, 1, None))?;
        self.add_claim_template("two", &dra::spec(GPU_CLASS, 2, None))?;
        self.expect_shared()
    }

    /// The UUIDs of the GPUs that a pod was started with, in either way.
    pub fn gpus_of(&self, pod: &str) -> Result<BTreeSet<String>> {
        let report = self.report(pod, "main")?;
        let words = report.0.split(['=', ',', ' ', '\n']);
        Ok(words
            .filter(|word| word.starts_with("GPU-"))
            .map(String::from)
            .collect())
    }
}

fn gpus_are_published_with_nvidias_attributes_and_then_left_alone(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, 4, Some(1), 0))?;
    node.boot()?;
    node.expect_ready()?;
    same(std::fs::read_dir(node.kubelet.registry())?.count(), 0)?;
    let by_memory = json!({"devices": {"indices": [2, 3]}, "strategy": "MPS", "byMemory": true, "maxPerContainer": 20, "offerAs": "DRA"});
    test.offer_to_claims(
        &node,
        &json!([{"devices": {"indices": [0]}, "offerAs": "DRA"}, by_memory]),
    )?;
    node.expect_allocatable(GPU, 1)?;
    let devices = until("two slices", || {
        let devices = test.published(node.name(), GPU_CLASS)?;
        same(devices.len(), 1 + 2 * 79).map(|()| devices)
    })?;
    let attributes = json!({
        "type": {"string": "gpu"}, "uuid": {"string": node.machine.gpu(0)}, "index": {"int": 0},
        "productName": {"string": "NVIDIA H100 80GB HBM3"}, "brand": {"string": "Nvidia"},
        "architecture": {"string": "Hopper"}, "addressingMode": {"string": "HMM"},
        "cudaComputeCapability": {"version": "9.0.0"}, "driverVersion": {"version": "580.178.4"}, "cudaDriverVersion": {"version": "13.0.0"},
        "resource.kubernetes.io/pciBusID": {"string": "0000:1a:00.0"}, "resource.kubernetes.io/pcieRoot": {"string": "pci0000:00"},
        "resource.kubernetes.io/numaNode": {"int": 0},
        "oarlock.dev/clique": test.kube.get(Kind::Node, node.name())?["metadata"]["labels"]["nvidia.com/gpu.clique"].as_str().map(|own| json!({"string": own})),
        "oarlock.dev/nvlinkGroup": {"int": 0},
    });
    same(
        &devices[0],
        &json!({"name": "gpu-3", "attributes": attributes, "capacity": {"memory": {"value": "81559Mi"}}}),
    )?;
    let share = json!({"name": "gpu-1-share-0", "attributes": {"parentUUID": {"string": node.machine.gpu(2)}}, "capacity": {"memory": {"value": "1Gi"}}});
    ensure!(
        contains(&devices[1], &share),
        "the first share is {}",
        devices[1]
    );

    let name = node.name().to_owned();
    let versions = || {
        let slices = test.kube.list(Kind::Slice)?.into_iter();
        let own = slices.filter(|own| own["spec"]["nodeName"] == *name);
        anyhow::Ok(
            own.map(|own| own["metadata"]["resourceVersion"].clone())
                .collect::<Vec<_>>(),
        )
    };
    let before = versions()?;
    node.start_agent()?;
    throughout(Duration::from_secs(4), "no slice to be written", || {
        same(&versions()?, &before)
    })?;
    test.unshare()?;
    test.expect_published(node.name(), &[])?;
    node.expect_allocatable(GPU, 4)?;
    until("the socket to go", || {
        same(std::fs::read_dir(node.kubelet.registry())?.count(), 0)
    })
}

/// Bridges join its first GPU to the last, and the second to the third. It has not booted yet.
pub fn bridged_node(test: &Test<Simulated>) -> Result<SimulatedNode> {
    test.bare_node("n", |address| {
        let mut hardware = Hardware::new(address, 4, None, 0);
        let buses: Vec<u8> = hardware.gpus.iter().map(|gpu| gpu.bus).collect();
        for (gpu, bus) in hardware.gpus.iter_mut().zip(buses.into_iter().rev()) {
            gpu.links = vec![bus; 4];
        }
        hardware
    })
}

fn a_claim_gets_the_gpus_that_are_linked(test: &Test<Simulated>) -> Result<()> {
    let mut node = bridged_node(test)?;
    node.boot()?;
    test.offer_to_claims(&node, &json!([{"offerAs": "DRA"}]))?;
    test.add(claimant("ours", "two"))?;
    same(test.devices_of("ours")?, ["gpu-3", "gpu-0"])?;
    test.remove("ours")?;
    let mut linked = dra::spec(GPU_CLASS, 2, None);
    linked["devices"]["constraints"] = json!([{"matchAttribute": "oarlock.dev/nvlinkGroup"}]);
    test.add_claim_template("linked", &linked)?;
    test.add(claimant("theirs", "linked").by_default_scheduler())?;
    let given = test.devices_of("theirs")?;
    ensure!(
        given == ["gpu-3", "gpu-0"] || given == ["gpu-2", "gpu-1"],
        "it has {given:?}"
    );
    Ok(())
}

/// What a CUDA process would run under, with the node's one MPS daemon.
pub fn attach(node: &SimulatedNode) -> Result<String> {
    let mut daemons = std::fs::read_dir(node.machine.dir.join("state/mps"))?;
    let pipes = daemons
        .next()
        .context("no daemon has a folder")??
        .path()
        .join("pipe");
    let mut control =
        std::process::Command::new(node.machine.root().join("usr/bin/nvidia-cuda-mps-control"));
    crate::rig::process::run_with(control.env("CUDA_MPS_PIPE_DIRECTORY", pipes), "attach\n")
}

pub fn compute_modes(node: &SimulatedNode) -> [u32; 4] {
    [0, 1, 2, 3].map(|index| node.machine.sim.compute_mode(node.machine.gpu(index)))
}

fn a_config_sets_gpus_up_for_as_long_as_its_claim_lasts(test: &Test<Simulated>) -> Result<()> {
    let node = test.claimable_node(&json!([{"offerAs": "DRA"}]))?;
    let (sim, gpu) = (&node.machine.sim, |index| node.machine.gpu(index));
    let limits = json!({"defaultActiveThreadPercentage": 30, "defaultPinnedDeviceMemoryLimit": "10Gi", "defaultPerDevicePinnedMemoryLimit": {"1": "2Gi"}});
    let templates = [
        ("mps", 2, json!({"strategy": "MPS", "mpsConfig": limits})),
        (
            "sliced",
            1,
            json!({"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}}),
        ),
        (
            "mistyped",
            1,
            json!({"strategy": "MPS", "mpsConfig": {"activeThreadPercentage": 30}}),
        ),
    ];
    for (name, count, sharing) in templates {
        test.add_claim_template(
            name,
            &dra::with_gpu_config(dra::spec(GPU_CLASS, count, None), &sharing),
        )?;
        test.add(claimant(name, name))?;
        test.node_of(name)?;
    }
    same(
        test.report("mps", "main")?.get("CUDA_MPS_PIPE_DIRECTORY"),
        "/tmp/nvidia-mps",
    )?;
    same(
        (node.daemons(MPS_DAEMON).len(), compute_modes(&node)),
        (1, [3, 3, 0, 0]),
    )?;
    same(
        attach(&node)?,
        format!("{} 10240 30\n{} 2048 30\n", gpu(0), gpu(1)),
    )?;
    same(
        (test.gpus_of("sliced")?, sim.time_slice(gpu(2))),
        ([gpu(2).into()].into(), 3),
    )?;
    test.expect_unprepared(
        "mistyped",
        "sharing.mpsConfig.activeThreadPercentage: unknown field",
    )?;

    ["mps", "sliced", "mistyped"]
        .into_iter()
        .try_for_each(|name| test.remove(name))?;
    same(
        (
            node.daemons(MPS_DAEMON).len(),
            compute_modes(&node),
            sim.time_slice(gpu(2)),
        ),
        (0, [0; 4], 0),
    )?;
    same(std::fs::read_dir(node.machine.dir.join("cdi"))?.count(), 1)?;
    node.expect_idle()
}

fn a_gpu_on_both_paths_is_counted_once(test: &Test<Simulated>) -> Result<()> {
    let node = test.claimable_node(&json!([{"offerAs": "Both"}]))?;
    test.add_gang("g", &json!({"minMember": 3}))?;
    let mixed = gpu_pod("mixed", 1).claim(&dra::from_template("one")[0]);
    for member in [claimant("claim", "one"), mixed, gpu_pod("plugin", 2)] {
        test.add(member.gang("g"))?;
    }
    test.expect_held_back(&[], 3, "Unschedulable")?;
    test.remove("plugin")?;
    test.add(gpu_pod("plugin", 1).gang("g"))?;
    let mut given = Vec::new();
    for name in ["claim", "mixed", "plugin"] {
        given.extend(test.gpus_of(name)?);
    }
    same(
        (given.len(), given.iter().collect::<BTreeSet<_>>().len()),
        (4, 4),
    )?;
    node.expect_allocatable(GPU, 2)?;
    until("the slice to lose two GPUs", || {
        same(test.published(node.name(), GPU_CLASS)?.len(), 2)
    })?;
    test.kube
        .oarlock(&format!("audit {}", node.name()), "")?
        .expect(0, &[])?;

    let idlest = test.kube.oarlock(&format!("idlest {}", node.name()), "")?;
    idlest.expect(0, &["4/4"])?;

    // Each takes over a GPU from the other path.
    for (goes, comes, pod) in [
        ("claim", "next", gpu_pod("next", 1)),
        ("plugin", "last", claimant("last", "one")),
    ] {
        let gpus = test.gpus_of(goes)?;
        test.add(pod)?;
        test.expect_waiting(comes, "Unschedulable", "")?;
        test.remove(goes)?;
        same(test.gpus_of(comes)?, gpus)?;
    }
    Ok(())
}

fn shares_go_to_claims_of_two_namespaces_with_their_limits(test: &Test<Simulated>) -> Result<()> {
    let rule = json!({"devices": {"indices": [0, 1]}, "strategy": "MPS", "shares": 4, "maxPerContainer": 3, "offerAs": "Both"});
    let node = test.claimable_node(&json!([rule]))?;
    let other = Test {
        cluster: test.cluster,
        kube: test
            .kube
            .new_namespace(&format!("{}-other", test.kube.namespace))?,
    };
    other.add_claim_template("quarter", &dra::spec(SHARE_CLASS, 1, None))?;
    for count in [2, 3, 4] {
        test.add_claim_template(&format!("s{count}"), &dra::spec(SHARE_CLASS, count, None))?;
    }
    test.add(claimant("greedy", "s4"))?;
    test.expect_waiting(
        "greedy",
        "Unschedulable",
        "give a claim at most 3 of their shares",
    )?;
    test.add(claimant("large", "s3"))?;
    let large = test.report("large", "main")?;
    same(
        (
            large.get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"),
            large.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"),
        ),
        ("0=61167M", "75"),
    )?;
    // The one share that is left there would be the first to try.
    test.add(claimant("half", "s2"))?;
    let [first, second] = [0, 1].map(|index| BTreeSet::from([node.machine.gpu(index).to_owned()]));
    same(
        [test.gpus_of("large")?, test.gpus_of("half")?],
        [first.clone(), second.clone()],
    )?;
    other
        .kube
        .create(Kind::Pod, &claimant("small", "quarter").on(node.name()).0)?;
    same(
        (
            other.gpus_of("small")?,
            other
                .report("small", "main")?
                .get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"),
        ),
        (first, "0=20389M"),
    )?;

    // Two shares of the second GPU are free, but claims have that GPU.
    node.expect_allocatable(SHARED, 0)?;
    test.add(pod("plugin", &json!({SHARED: 1})))?;
    test.expect_waiting("plugin", "Unschedulable", SHARED)?;
    test.remove("half")?;
    same(test.gpus_of("plugin")?, second)?;
    test.expect_published(
        node.name(),
        &[
            "gpu-3-share-0",
            "gpu-3-share-1",
            "gpu-3-share-2",
            "gpu-3-share-3",
        ],
    )?;
    let status = test.kube.get(Kind::Devices, node.name())?;
    let holders = items(&status["status"]["devices"][0]["allocations"]).iter();
    let holders: Vec<_> = holders
        .map(|own| {
            (
                text(&own["pod"]).rsplit('/').next(),
                own["units"].as_u64(),
                own["claim"].is_string(),
            )
        })
        .collect();
    same(
        holders,
        [
            (Some("small"), Some(1), true),
            (Some("large"), Some(3), true),
        ],
    )?;
    other.kube.delete(Kind::Namespace, &other.kube.namespace)?;
    other.kube.expect_gone(Kind::Pod, "small")
}

fn a_gpu_on_demand_goes_to_claims_whole_or_in_shares(test: &Test<Simulated>) -> Result<()> {
    let rule = json!({"devices": {"indices": [0]}, "strategy": "MPS", "shares": 2, "onDemand": true, "offerAs": "DRA"});
    let node = test.claimable_node(&json!([rule]))?;
    let every = ["gpu-3", "gpu-3-share-0", "gpu-3-share-1"];
    test.expect_published(node.name(), &every)?;
    test.add_claim_template("share", &dra::spec(SHARE_CLASS, 1, None))?;
    test.add_gang("g", &json!({"minMember": 2}))?;
    test.add(claimant("whole", "one").gang("g"))?;
    test.add(claimant("sharer", "share").gang("g"))?;
    test.expect_held_back(&[], 2, "Unschedulable")?;
    ["whole", "sharer"]
        .into_iter()
        .try_for_each(|name| test.remove(name))?;

    test.add(claimant("sharer", "share"))?;
    test.expect_phase("sharer", "Running")?;
    same(
        (attach(&node)?.trim(), compute_modes(&node)[0]),
        (&*format!("{} 40779 50", node.machine.gpu(0)), 3),
    )?;
    test.expect_published(node.name(), &every[1..])?;
    test.add(claimant("whole", "one"))?;
    test.expect_waiting("whole", "Unschedulable", "")?;
    test.remove("sharer")?;
    test.expect_phase("whole", "Running")?;
    same(
        (node.daemons(MPS_DAEMON).len(), compute_modes(&node)[0]),
        (0, 0),
    )?;
    test.expect_published(node.name(), &every[..1])
}

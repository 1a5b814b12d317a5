//! AMD's GPUs and their partitions.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use oarlock_hardware::Hardware;
use serde_json::json;

use super::fixtures::{GPU, ours, pod, same};
use super::{Test, scenarios};
use crate::rig::amd::{Amd, address};
use crate::rig::kube::{Kind, condition, items, text};
use crate::rig::process::{outcome, run};
use crate::rig::simulated::{Simulated, SimulatedNode};
use crate::rig::{throughout, until};

scenarios! { Simulated:
    real_machines_are_offered_with_their_links_and_partitions,
    partitions_have_their_modes_names_and_follow_a_change,
    a_new_error_fails_all_partitions_of_its_gpu_and_their_gang_moves,
    the_agent_takes_over_from_amds_plugin_and_gives_no_gpu_twice,
    a_queue_reclaims_amd_gpus,
    a_device_of_an_unknown_kind_hides_no_other,
}

const AMD: &str = "amd.com/gpu";
/// An archive of KFD's folders from real machines.
const CAPTURES: &str = "OARLOCK_E2E_AMD_CAPTURES";

impl Test<'_, Simulated> {
    /// Not started yet. It has so many partitions on each GPU.
    fn amd_node(&self, short: &str, partitions: &[u64]) -> Result<SimulatedNode> {
        let node = self.bare_node(short, |address| Hardware::new(address, 0, None, 0))?;
        Amd(&node.machine).plug(partitions).map(|()| node)
    }

    fn render_minors(&self, pod: &str) -> Result<BTreeSet<u32>> {
        let report = self.report(pod, "main")?;
        let words = report.0.split_whitespace();
        Ok(words
            .filter_map(|word| word.strip_prefix("/dev/dri/renderD")?.parse().ok())
            .collect())
    }
}

fn real_machines_are_offered_with_their_links_and_partitions(test: &Test<Simulated>) -> Result<()> {
    let Some(archive) = std::env::var_os(CAPTURES) else {
        println!("SKIPPED AMD's real machines, as {CAPTURES} is not set.");
        return Ok(());
    };
    let folder = tempfile::tempdir_in(&test.cluster.control.dir)?;
    run(Command::new("tar")
        .arg("-xzf")
        .arg(archive)
        .current_dir(&folder))?;
    let start = |short: &str, capture: &str, count| {
        let mut node = test.amd_node(short, &[])?;
        let amd = Amd(&node.machine);
        std::fs::remove_dir_all(amd.kfd_nodes())?;
        std::fs::rename(folder.path().join(capture), amd.kfd_nodes())?;
        amd.complete()?;
        node.boot()?;
        node.expect_allocatable(AMD, count).map(|()| node)
    };
    let take = |node: &SimulatedNode, name: &str, count: u32| {
        test.add(pod(name, &json!({AMD: count})).on(node.name()))?;
        anyhow::Ok(test.render_minors(name)?.into_iter().collect::<Vec<_>>())
    };

    let mi210 = start("mi210", "topo-mi210-xgmi-pcie/nodes", 8)?;
    test.expect_labels(&mi210, &json!({"amd.com/gpu.device-id": "740f", "amd.com/gpu.cu-count": "104", "amd.com/gpu.compute-partitioning-supported": "false"}))?;
    same(take(&mi210, "one", 1)?, [128])?;
    same(take(&mi210, "group", 4)?, [132, 133, 134, 135])?;

    let mi300 = start("mi300", "topo-mi300-cpx/topology/nodes", 63)?;
    test.expect_labels(
        &mi300,
        &json!({"amd.com/gpu.compute-memory-partition": "cpx_nps4", "amd.com/gpu.cu-count": "38"}),
    )?;
    // The last GPU has seven, so it is the tightest fit.
    same(take(&mi300, "seven", 7)?, (184..191).collect::<Vec<_>>())?;
    let two_gpus = take(&mi300, "sixteen", 16)?;
    same(
        two_gpus
            .iter()
            .map(|minor| minor / 8)
            .collect::<BTreeSet<_>>()
            .len(),
        2,
    )
}

fn partitions_have_their_modes_names_and_follow_a_change(test: &Test<Simulated>) -> Result<()> {
    let (whole, eighth) = ("amd.com/spx_nps1", "amd.com/cpx_nps4");
    let mut node = test.amd_node("n", &[1, 8])?;
    outcome(&mut node.oarlock("doctor")?, "")?
        .expect(1, &["AMD GPU 15", "OARLOCK_AMD_NAMING=mixed"])?;
    node.env.push(("OARLOCK_AMD_NAMING", "mixed".into()));
    node.boot()?;
    node.expect_allocatable(whole, 1)?;
    node.expect_allocatable(eighth, 8)?;
    test.expect_labels(&node, &json!({
        "amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM", "amd.com/gpu.family": "AI", "amd.com/gpu.driver-version": "6.12.12",
        "amd.com/gpu.vram.192G": "1", "amd.com/gpu.vram.24G": "8", "amd.com/gpu.vram": null,
    }))?;
    test.add(pod("p", &json!({whole: 1})))?;
    let report = test.report("p", "main")?;
    let nodes = report
        .0
        .split_whitespace()
        .filter(|word| word.starts_with("/dev/"));
    same(
        nodes.collect::<BTreeSet<_>>(),
        BTreeSet::from(["/dev/kfd", "/dev/dri/card1", "/dev/dri/renderD128"]),
    )?;

    Amd(&node.machine).plug(&[1, 1])?;
    node.expect_allocatable(whole, 2)?;
    node.expect_allocatable(eighth, 0)?;
    node.expect(&json!({"status": {"healthy": "2/2"}}))?;
    test.expect_labels(
        &node,
        &json!({"amd.com/gpu.vram": "192G", "amd.com/gpu.vram.24G": null}),
    )
}

fn a_new_error_fails_all_partitions_of_its_gpu_and_their_gang_moves(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.amd_node("n", &[2, 2, 2])?;
    Amd(&node.machine).set_errors(&address(0), 3, 0)?;
    node.boot()?;
    node.expect_allocatable(AMD, 6)?;
    let amd = Amd(&node.machine);
    let worker = pod("train", &json!({AMD: 1}))
        .min_member("all")
        .annotation("oarlock.dev/on-device-fault", "RestartGang");
    let mut job = worker.job(2, 2);
    job["spec"]["podFailurePolicy"] =
        json!({"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]});
    test.add_workload(Kind::Job, job)?;
    let expect_held = |gpu: u64| {
        until("the gang on one GPU", || {
            let status = test.kube.get(Kind::Devices, node.name())?;
            let held = items(&status["status"]["devices"])
                .iter()
                .filter(|own| own["allocations"].is_array());
            same(
                held.map(|own| text(&own["amd"]["pciAddress"]).to_owned())
                    .collect::<Vec<_>>(),
                [address(gpu), address(gpu)],
            )
        })
    };
    expect_held(2)?;
    amd.set_errors(&address(2), 0, 50)?;
    throughout(
        Duration::from_secs(2),
        "corrected errors to be no fault",
        || {
            test.kube
                .check(
                    Kind::Devices,
                    node.name(),
                    &json!({"status": {"healthy": "6/6"}}),
                )
                .map(drop)
        },
    )?;
    amd.set_errors(&address(2), 1, 50)?;
    node.expect(&json!({"status": {"healthy": "4/6", "devices": [{"id": "amdgpu_xcp_14", "reason": "UncorrectableEcc", "fatal": true}]}}))?;
    expect_held(0)?;

    // New partitions of a GPU that has failed are no better.
    amd.plug(&[2, 2, 8])?;
    node.expect(&json!({"status": {"healthy": "4/12"}}))?;
    amd.plug(&[2, 2, 2])?;
    node.expect(&json!({"status": {"healthy": "4/6"}}))?;

    for (part, reason) in [("10", "PartitionLost"), ("9", "DriverError")] {
        std::fs::remove_dir_all(amd.kfd_nodes().join(part))?;
        node.expect(
            &json!({"status": {"devices": [{"id": address(1), "reason": reason, "fatal": false}]}}),
        )?;
    }
    node.expect(&json!({"status": {"healthy": "2/6", "devices": [{"id": address(1), "vendor": "amd", "reason": "DeviceVanished"}]}}))?;
    node.expect_allocatable(AMD, 2)
}

fn the_agent_takes_over_from_amds_plugin_and_gives_no_gpu_twice(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.amd_node("n", &[1, 1])?;
    let rival = std::os::unix::net::UnixListener::bind(
        node.machine.dir.join("kubelet/device-plugins/amd.com_gpu"),
    )?;
    let state = node.machine.sim.sysfs().join("module/amdgpu/initstate");
    std::fs::write(&state, "coming\n")?;
    node.boot()?;
    node.expect(&condition("Ready", false, "NoDevices", ""))?;
    std::fs::write(&state, "live\n")?;
    node.expect(&condition("Ready", false, "RivalPlugin", "amd.com_gpu"))?;
    drop(rival);
    test.add(pod("before", &json!({AMD: 1})).by_default_scheduler())?;
    let held = test.render_minors("before")?;

    let renamed = "amd.com/spx_nps1";
    node.env.extend([
        ("OARLOCK_AMD_NAMING", "mixed".into()),
        ("OARLOCK_INJECTION", "cdi".into()),
    ]);
    node.start_agent()?;
    node.expect_allocatable(renamed, 1)?;
    test.add(pod("after", &json!({renamed: 1})))?;
    let other = address(held.contains(&128).into());
    same(
        test.report("after", "main")?
            .0
            .contains(&format!("amd.com/gpu={other}")),
        true,
    )?;
    test.remove("before")?;
    node.expect_allocatable(renamed, 2)
}

fn a_queue_reclaims_amd_gpus(test: &Test<Simulated>) -> Result<()> {
    test.alone(|test| {
        let (_operator, mut node) = (test.cluster.operator()?, test.amd_node("n", &[1, 1])?);
        node.boot()?;
        for (name, guaranteed) in [("owner", 2), ("guest", 0)] {
            let spec = json!({"namespaceSelector": {}, "minRunSeconds": 0, "quota": [{"resource": AMD, "guaranteed": guaranteed}]});
            test.kube.create(Kind::Queue, &ours("Queue", name, &spec))?;
        }
        for name in ["guest", "owner"] {
            test.add(pod(name, &json!({AMD: 2})).label("oarlock.dev/queue", name))?;
            same(test.render_minors(name)?.len(), 2)?;
        }
        test.kube.expect_gone(Kind::Pod, "guest")?;
        test.kube.oarlock("status", "")?.expect(0, &["MI300X"]).map(drop)
    })
}

fn a_device_of_an_unknown_kind_hides_no_other(test: &Test<Simulated>) -> Result<()> {
    test.alone(|test| {
        // As a later release's CRD and agent would have it.
        let fields = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/devices/items/properties";
        let patch = json!(["vendor", "strategy"].map(|name| json!({"op": "remove", "path": format!("{fields}/{name}/enum")})));
        test.kube.kubectl(&["patch", "crd", "nodedevices.oarlock.dev", "--type=json", "-p", &patch.to_string()])?;
        let node = test.add_plain_node("n", "a", 3)?;
        test.kube.create(Kind::Devices, &ours("NodeDevices", &node, &json!({})))?;
        let device = |index: u32, vendor: &str, strategy: &str| {
            json!({"id": format!("GPU-{index}"), "index": index, "vendor": vendor, "strategy": strategy, "product": "X", "memoryMiB": 1, "health": "Healthy", "offers": [{"resource": GPU, "units": 1}]})
        };
        let devices = [device(0, "other", "Exclusive"), device(1, "nvidia", "Other"), device(2, "nvidia", "Exclusive")];
        let ready = json!({"type": "Ready", "status": "True", "reason": "Serving", "message": "", "lastTransitionTime": "2020-01-01T00:00:00Z"});
        let status = json!({"status": {"resources": [GPU], "devices": devices, "conditions": [ready]}});
        until("the new schema", || test.kube.patch(Kind::Devices, &format!("{node}/status"), &status))?;
        let _operator = test.cluster.operator()?;
        test.add(pod("first", &json!({GPU: 1})))?;
        test.node_of("first")?;
        test.add(pod("second", &json!({GPU: 1})))?;
        test.expect_waiting("second", "Unschedulable", GPU)
    })
}

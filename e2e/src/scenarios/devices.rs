//! Discovery, health and `oarlock doctor`.

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use oarlock_hardware::{Event, Fault, Hardware, NODE};
use serde_json::{Value, json};

use super::fixtures::{GAUDI, GPU, device, pod, same};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition, contains};
use crate::rig::kubelet::pose_as_plugin;
use crate::rig::process::run;
use crate::rig::simulated::{Simulated, SimulatedNode, scrape};
use crate::rig::{throughout, until};

scenarios! { Simulated:
    a_driver_that_comes_later_is_picked_up,
    a_gpu_in_mig_mode_is_listed_and_one_with_no_numa_node_is_offered,
    node_labels_are_set_without_fighting_another_writer,
    pods_get_the_best_connected_devices,
    on_demand_gpus_are_chosen_by_their_links_too,
    a_passing_fault_is_reported_and_ends_and_an_applications_does_not_count,
    a_fatal_fault_lasts_until_it_is_cleared_or_the_node_reboots,
    a_gpu_that_needs_a_reset_stays_out_until_it_has_had_one,
    a_hung_gpu_blocks_nothing_else,
    gaudi_faults_count_and_the_reset_after_a_job_does_not,
    an_unreadable_sysfs_file_costs_only_its_own_card,

    the_doctor_says_what_to_fix_and_changes_nothing,
    the_doctor_describes_a_gpu_that_needs_a_reset,
}

fn unhealthy(index: usize, reason: &str) -> Value {
    device(
        index,
        json!({"health": "Unhealthy", "reason": reason, "offers": null}),
    )
}

fn healthy(index: usize) -> Value {
    device(
        index,
        json!({"health": "Healthy", "offers": [{"units": 1}]}),
    )
}

fn a_driver_that_comes_later_is_picked_up(test: &Test<Simulated>) -> Result<()> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, 2, None, 0))?;
    node.start_agent()?;
    node.expect(&condition(
        "Ready",
        false,
        "NoDevices",
        "no NVIDIA, AMD or Gaudi device",
    ))?;
    until("the agent to be ready", || {
        scrape(node.machine.hardware.address, "readyz")
    })?;
    node.machine.sim.inject(NODE, Fault::DriverNotLoaded)?;
    node.install()?;
    node.expect(&condition("Ready", false, "NoDevices", "cannot start NVML"))?;
    node.machine.sim.clear(NODE, Fault::DriverNotLoaded)?;
    node.expect_allocatable(GPU, 2)?;
    let log = fs::read_to_string(node.machine.dir.join("agent.log"))?;
    ensure!(
        !log.contains("WARN") && !log.contains("ERROR"),
        "it did not wait quietly:\n{log}"
    );
    Ok(())
}

fn a_gpu_in_mig_mode_is_listed_and_one_with_no_numa_node_is_offered(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.bare_node("n", |address| {
        let mut hardware = Hardware::new(address, 4, None, 0);
        (hardware.gpus[0].mig, hardware.gpus[1].numa) = (true, -1);
        hardware
    })?;
    node.boot()?;
    node.expect(&device(0, json!({"reason": "MigMode", "offers": null})))?;
    node.expect(&device(
        1,
        json!({"numaNode": null, "memoryMiB": 81559, "offers": [{"resource": GPU}]}),
    ))?;
    node.expect_allocatable(GPU, 3)?;
    let numa: Vec<_> = node
        .kubelet
        .plugin(GPU)?
        .units
        .iter()
        .map(|unit| unit.topology.as_ref().map(|at| at.nodes[0].id))
        .collect();
    same(numa, [None, Some(1), Some(1)])
}

fn node_labels_are_set_without_fighting_another_writer(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", Some(0xab))?;
    let labels = |labels: Value| json!({"metadata": {"labels": labels}});
    let all = json!({
        "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3", "nvidia.com/gpu.count": "4", "nvidia.com/gpu.memory": "81559",
        "nvidia.com/gpu.compute.major": "9", "nvidia.com/gpu.compute.minor": "0", "nvidia.com/gpu.sharing-strategy": "none",
        "nvidia.com/gpu.clique": "abababab-abab-abab-abab-abababababab.7", "nvidia.com/cuda.driver-version.full": "580.178.04",
    });
    test.kube.expect(Kind::Node, node.name(), &labels(all))?;
    test.kube.patch(
        Kind::Node,
        node.name(),
        &labels(json!({"nvidia.com/gpu.product": "Theirs", "nvidia.com/gpu.count": null})),
    )?;
    test.share_on(
        node.name(),
        &json!([{"strategy": "TimeSlicing", "shares": 2}]),
    )?;
    let after = json!({"nvidia.com/gpu.product": "Theirs", "nvidia.com/gpu.count": "4", "nvidia.com/gpu.sharing-strategy": "time-slicing"});
    test.kube
        .expect(Kind::Node, node.name(), &labels(after))
        .map(drop)
}

/// Only GPUs 1 and 3 are bridged.
fn node_with_one_bridge(test: &Test<Simulated>) -> Result<SimulatedNode> {
    let mut node = test.bare_node("n", |address| {
        let mut hardware = Hardware::new(address, 4, None, 8);
        let buses: Vec<u8> = hardware.gpus.iter().map(|gpu| gpu.bus).collect();
        for (gpu, peer) in hardware.gpus.iter_mut().zip([None, Some(3), None, Some(1)]) {
            gpu.links = peer
                .map(|peer: usize| vec![buses[peer]; 4])
                .unwrap_or_default();
        }
        hardware
    })?;
    node.boot().map(|()| node)
}

fn on_demand_gpus_are_chosen_by_their_links_too(test: &Test<Simulated>) -> Result<()> {
    let node = node_with_one_bridge(test)?;
    let rule = json!({"strategy": "TimeSlicing", "shares": 2, "onDemand": true});
    test.share_on(node.name(), &json!([rule]))?;
    node.expect_allocatable("nvidia.com/gpu.shared", 8)?;
    // The scheduler goes by the status, which follows the kubelet's list.
    for index in 0..4 {
        node.expect(&device(index, json!({"onDemand": true, "reason": null})))?;
    }
    test.add(pod("gpus", &json!({GPU: 2})))?;
    same(
        test.report("gpus", "main")?.get("NVIDIA_VISIBLE_DEVICES"),
        format!("{},{}", node.machine.gpu(1), node.machine.gpu(3)),
    )
}

fn pods_get_the_best_connected_devices(test: &Test<Simulated>) -> Result<()> {
    let node = node_with_one_bridge(test)?;
    test.add(pod("gpus", &json!({GPU: 2})))?;
    same(
        test.report("gpus", "main")?.get("NVIDIA_VISIBLE_DEVICES"),
        format!("{},{}", node.machine.gpu(1), node.machine.gpu(3)),
    )?;
    for (name, cards, modules) in [("one", 1, "0"), ("pair", 2, "2,3"), ("quad", 4, "4,5,6,7")] {
        test.add(pod(name, &json!({GAUDI: cards})))?;
        same(
            test.report(name, "main")?.get("HABANA_VISIBLE_MODULES"),
            modules,
        )?;
    }
    Ok(())
}

fn a_passing_fault_is_reported_and_ends_and_an_applications_does_not_count(
    test: &Test<Simulated>,
) -> Result<()> {
    let node = test.node("n", None)?;
    let (sim, gpu) = (&node.machine.sim, node.machine.gpu(2));
    sim.emit(node.machine.gpu(0), Event::Xid(31))?;
    // The fault is kept up until it has been seen everywhere.
    until("the fault to show", || {
        sim.emit(gpu, Event::Xid(74))?;
        test.kube
            .check(Kind::Devices, node.name(), &unhealthy(2, "Xid74"))?;
        same(node.kubelet.plugin(GPU)?.healthy().len(), 3)?;
        let metric = format!(
            "oarlock_device_healthy{{device=\"{gpu}\",vendor=\"nvidia\",reason=\"Xid74\"}} 0"
        );
        same(
            scrape(node.machine.hardware.address, "metrics")?.contains(&metric),
            true,
        )
    })?;
    node.expect(&healthy(2))?;
    node.expect_allocatable(GPU, 4)?;
    until("the Events", || {
        let events = Value::from(test.kube.in_namespace("default").list(Kind::Event)?);
        let about = |reason: &str, text: &str| json!({"reason": reason, "message": format!("~{text}"), "involvedObject": {"name": node.name()}});
        same(
            contains(
                &events,
                &json!([
                    about("DeviceUnhealthy", "XID 74"),
                    about("DeviceHealthy", gpu)
                ]),
            ),
            true,
        )?;
        same(
            contains(&events, &json!([about("DeviceUnhealthy", "XID 31")])),
            false,
        )
    })
}

fn a_fatal_fault_lasts_until_it_is_cleared_or_the_node_reboots(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.node("n", None)?;
    let (sim, gpus) = (
        node.machine.sim.clone(),
        [0, 1, 2].map(|index| node.machine.gpu(index).to_owned()),
    );
    sim.emit(&gpus[0], Event::Xid(79))?;
    sim.emit(&gpus[1], Event::Ecc)?;
    sim.inject(&gpus[2], Fault::Lost)?;
    for (index, reason) in ["Xid79", "UncorrectableEcc", "DeviceLost"]
        .into_iter()
        .enumerate()
    {
        node.expect(&unhealthy(index, reason))?;
    }
    sim.clear(&gpus[2], Fault::Lost)?;
    node.stop_agent()?;
    node.expect(&condition("Ready", false, "AgentStopping", ""))?;
    node.start_agent()?;
    node.expect_ready()?;
    node.expect_allocatable(GPU, 1)?;
    throughout(Duration::from_secs(3), "clean checks not to help", || {
        same(node.kubelet.plugin(GPU)?.healthy().len(), 1)
    })?;
    test.kube
        .annotate_node(node.name(), "oarlock.dev/clear-faults", Some(&gpus[1]))?;
    node.expect(&healthy(1))?;
    node.expect(&unhealthy(0, "Xid79"))?;
    sim.set_boot_id("second")?;
    node.start_agent()?;
    node.expect_allocatable(GPU, 4)
}

fn a_gpu_that_needs_a_reset_stays_out_until_it_has_had_one(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", None)?;
    let sim = &node.machine.sim;
    let defects = [Fault::RemapPending, Fault::RemapFailed, Fault::AsksForReset];
    for (index, defect) in defects.into_iter().enumerate() {
        sim.inject(node.machine.gpu(index), defect)?;
    }
    sim.emit(node.machine.gpu(3), Event::Xid(110))?;
    let reasons = [
        "RowRemapPending",
        "RowRemapFailed",
        "NeedsRecovery",
        "Xid110",
    ];
    for (index, reason) in reasons.into_iter().enumerate() {
        node.expect(&unhealthy(index, reason))?;
    }
    node.expect_allocatable(GPU, 0)?;
    throughout(Duration::from_secs(3), "clean checks not to help", || {
        same(node.kubelet.plugin(GPU)?.healthy().len(), 0)
    })?;
    for (index, defect) in defects.into_iter().enumerate() {
        sim.clear(node.machine.gpu(index), defect)?;
    }
    node.expect_allocatable(GPU, 3)
}

fn a_hung_gpu_blocks_nothing_else(test: &Test<Simulated>) -> Result<()> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, 4, None, 0))?;
    let (sim, gpus) = (
        node.machine.sim.clone(),
        [0, 1, 2].map(|index| node.machine.gpu(index).to_owned()),
    );
    sim.inject(&gpus[0], Fault::CallsHang)?;
    node.boot()?;
    node.expect(&unhealthy(0, "DriverHung"))?;
    sim.inject(&gpus[1], Fault::CallsHang)?;
    sim.emit(&gpus[2], Event::Xid(79))?;
    node.expect(&unhealthy(2, "Xid79"))?;
    node.expect(&unhealthy(1, "DriverHung"))?;
    test.add(pod("p", &json!({GPU: 1})))?;
    same(
        test.report("p", "main")?.get("NVIDIA_VISIBLE_DEVICES"),
        node.machine.gpu(3),
    )?;
    sim.clear(&gpus[0], Fault::CallsHang)?;
    node.expect(&device(0, json!({"id": gpus[0], "health": "Healthy"})))?;
    node.stop_agent()
}

fn gaudi_node(test: &Test<Simulated>) -> Result<SimulatedNode> {
    test.bare_node("n", |address| Hardware::new(address, 0, None, 4))
}

fn card(index: usize, reason: Option<&str>) -> Value {
    device(
        index,
        json!({"vendor": "intel", "health": reason.map_or("Healthy", |_| "Unhealthy"), "reason": reason}),
    )
}

fn gaudi_faults_count_and_the_reset_after_a_job_does_not(test: &Test<Simulated>) -> Result<()> {
    let mut node = gaudi_node(test)?;
    node.boot()?;
    node.expect_allocatable(GAUDI, 4)?;
    let (sim, cards) = (&node.machine.sim, &node.machine.hardware.cards);
    sim.set_card_status(0, "in reset after device release")?;
    sim.set_card_status(1, "Needs reset")?;
    sim.emit(&cards[2].serial, Event::Ecc)?;
    node.expect(&card(1, Some("NotOperational")))?;
    node.expect(&card(2, Some("UncorrectableEcc")))?;
    until("the critical error", || {
        sim.emit(&cards[3].serial, Event::Critical)?;
        test.kube
            .check(Kind::Devices, node.name(), &card(3, Some("CriticalError")))
    })?;
    throughout(
        Duration::from_secs(2),
        "the first two cards to keep their reasons",
        || {
            [card(0, None), card(1, Some("NotOperational"))]
                .iter()
                .try_for_each(|card| test.kube.check(Kind::Devices, node.name(), card).map(drop))
        },
    )?;
    sim.set_card_status(1, "operational")?;
    node.expect(&json!({"status": {"healthy": "3/4"}}))
        .map(drop)
}

fn an_unreadable_sysfs_file_costs_only_its_own_card(test: &Test<Simulated>) -> Result<()> {
    let mut node = gaudi_node(test)?;
    fs::remove_file(node.machine.sim.card_attribute(1, "pci_addr"))?;
    fs::write(node.machine.sim.card_attribute(2, "module_id"), "N/A\n")?;
    fs::write(
        node.machine.sim.card_attribute(3, "numa_node"),
        [0xff, 0xfe],
    )?;
    node.boot()?;
    node.expect(&device(
        1,
        json!({"vendor": "intel", "message": "~accel1/device/pci_addr"}),
    ))?;
    node.expect(&device(
        2,
        json!({"vendor": "intel", "message": "~module_id \"N/A\""}),
    ))?;
    node.expect_allocatable(GAUDI, 2)
}

fn the_doctor_says_what_to_fix_and_changes_nothing(test: &Test<Simulated>) -> Result<()> {
    let node = test.bare_node("n", |address| Hardware::new(address, 2, Some(0xab), 2))?;
    node.install()?;
    let config = node
        .machine
        .root()
        .join("etc/nvidia-container-runtime/config.toml");
    fs::create_dir_all(config.with_file_name(""))?;
    fs::write(&config, "[features]\nignore-imex-channel-requests = true\n")?;
    let recovery = node
        .machine
        .root()
        .join(oarlock_hardware::IMEX_RECOVERY_FILE);
    fs::create_dir_all(recovery.with_file_name(""))?;
    fs::write(recovery, "")?;
    // The simulated driver stores a GPU's MIG state when that is first read.
    (0..2).try_for_each(|gpu| node.machine.instances(gpu).map(drop))?;
    let doctor = || {
        let files = || {
            run(Command::new("find")
                .arg(&node.machine.dir)
                .args(["-printf", "%p %s %m %T@\n"]))
        };
        let (before, output) = (
            files()?,
            node.oarlock("doctor")?
                .env("KUBECONFIG", "/nonexistent")
                .output()?,
        );
        same(files()?, before).map(|()| {
            (
                output.status.code(),
                String::from_utf8_lossy(&output.stdout).into_owned(),
            )
        })
    };
    let expect = |code, parts: &[&str]| {
        let (found, text) = doctor()?;
        ensure!(
            found == Some(code) && parts.iter().all(|part| text.contains(part)),
            "it exited with {found:?} and lacks one of {parts:?}:\n{text}"
        );
        Ok(())
    };
    let found = [
        node.machine.gpu(1),
        "GAUDI3",
        "NV18",
        "abababab-abab",
        "/usr/bin/nvidia-imex-ctl",
        "0 of 2 GPUs",
        "persist.dat lists earlier importers",
        "kubelet.sock answers",
        "Nothing to fix",
    ];
    expect(0, &found)?;
    fs::write(
        &config,
        "[features]\n#ignore-imex-channel-requests = true\n",
    )?;
    fs::remove_file(node.machine.root().join("usr/bin/nvidia-cuda-mps-control"))?;
    node.machine
        .sim
        .inject(node.machine.gpu(0), Fault::CallsFail)?;
    let _rival = pose_as_plugin(&node.kubelet, "nvidia-gpu.sock", GPU, &[])?;
    fs::create_dir(node.machine.dir.join("cdi"))?;
    fs::write(
        node.machine.dir.join("cdi/mine.yaml"),
        "devices:\n\t- name: x\n",
    )?;
    expect(
        1,
        &[
            "Set features.ignore-imex-channel-requests",
            "Install nvidia-cuda-mps-control",
            "GPU 0 is unhealthy",
            "mine.yaml cannot be read",
            "Stop the device plugin at nvidia-gpu.sock",
        ],
    )
}

fn the_doctor_describes_a_gpu_that_needs_a_reset(test: &Test<Simulated>) -> Result<()> {
    let node = test.bare_node("n", |address| Hardware::new(address, 1, None, 0))?;
    node.install()?;
    let gpu = node.machine.gpu(0);
    node.machine.sim.inject(gpu, Fault::RemapPending)?;
    let said = String::from_utf8(node.oarlock("doctor")?.output()?.stdout)?;
    ensure!(
        said.contains(gpu) && said.contains("waits to be remapped"),
        "{said}"
    );
    Ok(())
}

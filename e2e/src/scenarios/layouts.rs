//! Nodes whose files are not where the defaults expect them.

use std::fs;

use anyhow::{Result, ensure};
use oarlock_hardware::{Fault, Hardware, NODE};
use serde_json::{Value, json};

use super::fixtures::{GAUDI, GPU, device, pod, same};
use super::{Test, scenarios};
use crate::rig::kube::condition;
use crate::rig::simulated::{Simulated, SimulatedNode};
use crate::rig::until;

scenarios! { Simulated:
    the_plugins_folder_does_not_move_with_the_kubelets_root,
    a_gpu_is_offered_only_while_its_cdi_name_resolves,
    variables_serve_while_cdi_fails_on_a_node_that_may_have_a_runtime_class,
    no_cdi_spec_is_written_without_the_device_node_that_cuda_needs,
    gaudi_containers_get_no_empty_network_file,
    gaudi_under_cdi_finds_the_base_operators_hook_and_the_doctor_checks_its_mode,
}

fn the_plugins_folder_does_not_move_with_the_kubelets_root(test: &Test<Simulated>) -> Result<()> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, 2, None, 0))?;
    let (own, moved) = (
        node.machine.dir.join("kubelet"),
        node.machine.dir.join("k0s"),
    );
    let usual = node.machine.root().join("var/lib/kubelet");
    // The root was moved by copying it, long ago.
    fs::create_dir_all(moved.join("device-plugins"))?;
    fs::File::create(moved.join("device-plugins/kubelet_internal_checkpoint"))?
        .set_modified(std::time::UNIX_EPOCH)?;
    std::os::unix::fs::symlink(own.join("pod-resources"), moved.join("pod-resources"))?;
    fs::create_dir_all(&usual)?;
    fs::rename(own.join("device-plugins"), usual.join("device-plugins"))?;
    std::os::unix::fs::symlink(usual.join("device-plugins"), own.join("device-plugins"))?;
    node.env
        .push(("OARLOCK_KUBELET_DIR", moved.display().to_string()));
    node.boot()?;
    test.add(pod("p", &json!({GPU: 2})))?;
    test.expect_phase("p", "Running").map(drop)
}

fn gaudi_node(test: &Test<Simulated>) -> Result<SimulatedNode> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, 0, None, 2))?;
    node.install()?;
    node.start_keeper().map(|()| node)
}

fn gaudi_containers_get_no_empty_network_file(test: &Test<Simulated>) -> Result<()> {
    let mut node = gaudi_node(test)?;
    let library = node.machine.root().join("usr/lib/habanalabs/libhlml.so");
    fs::rename(&library, library.with_extension("away"))?;
    node.start_agent()?;
    node.expect(&condition(
        "Ready",
        false,
        "NoDevices",
        "habanalabs-firmware-tools",
    ))?;
    fs::rename(library.with_extension("away"), library)?;

    let mounts_it = |name| {
        test.add(pod(name, &json!({GAUDI: 1})))?;
        anyhow::Ok(test.report(name, "main")?.0.contains("gaudinet.json"))
    };
    same(mounts_it("before")?, true)?;
    fs::write(node.machine.root().join("etc/habanalabs/gaudinet.json"), "")?;
    same(mounts_it("after")?, false)
}

fn gaudi_under_cdi_finds_the_base_operators_hook_and_the_doctor_checks_its_mode(
    test: &Test<Simulated>,
) -> Result<()> {
    const HOOK: &str = "usr/local/habana/bin/habana-container-hook";
    let mut node = gaudi_node(test)?;
    let root = node.machine.root();
    fs::create_dir_all(root.join(HOOK).with_file_name(""))?;
    fs::rename(root.join("usr/bin/habana-container-hook"), root.join(HOOK))?;
    fs::write(root.join("etc/habanalabs/gaudinet.json"), "")?;
    node.env.push(("OARLOCK_INJECTION", "cdi".into()));
    node.start_agent()?;
    let spec = until("the CDI spec", || {
        let text = fs::read(node.machine.dir.join("cdi/oarlock-gaudi.json"))?;
        Ok(serde_json::from_slice::<Value>(&text)?)
    })?;
    let edits = &spec["containerEdits"];
    same(
        (&edits["hooks"][0]["path"], &edits["mounts"]),
        (&json!(format!("/{HOOK}")), &json!([])),
    )?;

    let config = root.join("etc/habana-container-runtime/config.toml");
    fs::create_dir_all(config.with_file_name(""))?;
    for (text, advice) in [
        (
            "[habana-container-runtime]\n#mode = \"cdi\"\n",
            "Set mode = \"cdi\"",
        ),
        (
            "[habana-container-runtime]\nmode = cdi\n",
            "is not valid TOML",
        ),
        (
            "\u{feff}[habana-container-runtime]\r\nmode = \"cdi\"\r\n",
            "Nothing to fix",
        ),
    ] {
        fs::write(&config, text)?;
        let said = String::from_utf8(node.oarlock("doctor")?.output()?.stdout)?;
        ensure!(
            said.contains(advice),
            "the doctor does not say {advice:?}:\n{said}"
        );
    }
    Ok(())
}

fn a_gpu_is_offered_only_while_its_cdi_name_resolves(test: &Test<Simulated>) -> Result<()> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, 2, None, 0))?;
    node.env.push(("OARLOCK_INJECTION", "cdi".into()));
    node.machine.sim.inject(NODE, Fault::ToolkitFails)?;
    node.boot()?;
    node.expect(&device(
        1,
        json!({"reason": "CdiUnresolved", "message": "~failed to initialize NVML"}),
    ))?;
    node.expect(&condition(
        "Ready",
        false,
        "CdiUnresolved",
        "nvidia-ctk failed",
    ))?;
    node.expect_allocatable(GPU, 0)?;

    // The host's own spec has one of the two GPUs.
    let (theirs, ours) = (
        node.machine.root().join("etc/cdi/nvidia.yaml"),
        node.machine.dir.join("cdi/oarlock-nvidia.json"),
    );
    let spec = |gpus: usize| {
        format!(
            "kind: nvidia.com/gpu\ndevices:\n{}",
            (0..gpus)
                .map(|n| format!("- name: {}\n", node.machine.gpu(n)))
                .collect::<Vec<_>>()
                .concat()
        )
    };
    fs::create_dir_all(theirs.with_file_name(""))?;
    fs::write(&theirs, spec(1))?;
    node.expect_allocatable(GPU, 1)?;
    node.machine.sim.clear(NODE, Fault::ToolkitFails)?;
    node.expect_allocatable(GPU, 2)?;
    let written = fs::read_to_string(&ours)?;
    same(
        [0, 1].map(|index| written.contains(node.machine.gpu(index))),
        [false, true],
    )?;
    fs::write(&theirs, spec(2))?;
    until("Oarlock's spec to give way", || same(ours.exists(), false))?;

    // As after an upgrade of the driver.
    let library = "containerEdits:\n  mounts:\n  - hostPath: /usr/lib/libcuda.so.550.54.15\n";
    fs::write(&theirs, spec(2) + library)?;
    let why = "nvidia.yaml mounts /usr/lib/libcuda.so.550.54.15, which does not exist";
    node.expect(&condition("Ready", false, "CdiUnresolved", why))
        .map(drop)
}

fn variables_serve_while_cdi_fails_on_a_node_that_may_have_a_runtime_class(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, 2, None, 0))?;
    fs::create_dir_all(node.machine.dir.join("cdi"))?;
    fs::write(
        node.machine.dir.join("cdi/management.nvidia.com-gpu.yaml"),
        "",
    )?;
    node.machine.sim.inject(NODE, Fault::ToolkitFails)?;
    node.install()?;
    node.start_agent()?;
    node.expect(&condition(
        "Ready",
        false,
        "CdiUnresolved",
        "keeper is not running",
    ))?;
    node.start_keeper()?;
    node.expect(&device(0, json!({"injection": "env"})))?;
    node.machine.sim.clear(NODE, Fault::ToolkitFails)?;
    node.expect(&device(0, json!({"injection": "cdi"})))
        .map(drop)
}

fn no_cdi_spec_is_written_without_the_device_node_that_cuda_needs(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, 1, None, 0))?;
    node.env.push(("OARLOCK_INJECTION", "cdi".into()));
    // As after a boot.
    fs::remove_file(node.machine.root().join("dev/nvidia-uvm"))?;
    node.boot()?;
    node.expect_ready()?;
    let spec = fs::read_to_string(node.machine.dir.join("cdi/oarlock-nvidia.json"))?;
    ensure!(spec.contains("/dev/nvidia-uvm"), "{spec}");

    node.machine.sim.inject(NODE, Fault::ToolkitFails)?;
    fs::remove_file(node.machine.root().join("dev/nvidia-uvm"))?;
    let why = "/dev/nvidia-uvm is missing, and could not be made: failed to load";
    node.expect(&condition("Ready", false, "CdiUnresolved", why))
        .map(drop)
}

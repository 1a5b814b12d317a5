//! The vendors' container tools.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use oarlock_hardware::{Fault, NODE, Sim};
use serde_json::{Value, json};

fn library_folder() -> String {
    format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH)
}

/// The host's path of the driver's `libcuda`, whose name has its version.
fn find_library(host: &Path, driver_root: &str) -> anyhow::Result<PathBuf> {
    let folders =
        [library_folder(), "lib64".into()].map(|folder| Path::new(driver_root).join(folder));
    let found = folders.into_iter().find_map(|folder| {
        let link = host
            .join(folder.strip_prefix("/").ok()?)
            .join("libcuda.so.1");
        Some(folder.join(std::fs::read_link(link).ok()?))
    });
    found.context("failed to locate libcuda.so")
}

/// `nvidia-container-runtime`: adds the library to a container that asks for GPUs, and becomes runc.
pub fn runtime(args: &[&str]) -> anyhow::Result<()> {
    let bundle = args.iter().skip_while(|arg| **arg != "--bundle").nth(1);
    if let Some(file) = bundle.map(|bundle| Path::new(bundle).join("config.json")) {
        let mut config: Value = serde_json::from_slice(&std::fs::read(&file)?)?;
        let mut variables = config["process"]["env"].as_array().into_iter().flatten();
        if variables.any(|set| {
            set.as_str()
                .is_some_and(|set| set.starts_with("NVIDIA_VISIBLE_DEVICES=GPU-"))
        }) {
            let mount = json!({"source": find_library("/".as_ref(), "/")?, "destination": format!("/{}/libcuda.so.1", library_folder()), "options": ["bind", "ro"]});
            config["mounts"]
                .as_array_mut()
                .context("no mounts")?
                .push(mount);
            std::fs::write(file, config.to_string())?;
        }
    }
    Err(std::process::Command::new("runc").args(args).exec().into())
}

/// `nvidia-ctk`. Like the real one it takes the devices to be under the driver root, and its hook to be
/// in /usr/bin.
pub fn ctk(sim: &Sim, args: &[&str]) -> anyhow::Result<()> {
    if args.starts_with(&["system", "create-device-nodes", "--control-devices"]) {
        ensure!(
            !sim.has(NODE, Fault::ToolkitFails),
            "failed to load NVIDIA kernel modules"
        );
        return Ok(std::fs::write(sim.root().join("dev/nvidia-uvm"), "")?);
    }
    ensure!(args.starts_with(&["cdi", "generate"]), "unknown command");
    ensure!(
        !sim.has(NODE, Fault::ToolkitFails),
        "failed to generate CDI spec: failed to initialize NVML"
    );
    let option = |name: &str| args.iter().find_map(|arg| arg.strip_prefix(name));
    let driver_root = option("--driver-root=").unwrap_or("/");
    let root = option("--dev-root=")
        .unwrap_or(driver_root)
        .trim_end_matches('/');
    sim.open_driver(NODE)?;
    ensure!(
        sim.root().join(format!(".{root}/dev/nvidiactl")).exists(),
        "failed to generate CDI spec: no device nodes under {root}/dev"
    );
    let node = |name: &str| json!({"path": format!("/dev/{name}"), "hostPath": format!("{root}/dev/{name}")});
    let (mut devices, mut nodes) = (Vec::new(), Vec::new());
    for gpu in sim.hardware()?.gpus {
        let (own, mig) = (node(&format!("nvidia{}", gpu.minor)), sim.mig(&gpu)?);
        // A GPU in MIG mode has no name of its own, only the instances that it has at this moment.
        let instances = mig.instances.iter().flat_map(|own| &own.computes);
        let names = instances
            .map(|own| &own.uuid)
            .chain((!mig.is_enabled).then_some(&gpu.uuid));
        devices.extend(
            names.map(|name| json!({"name": name, "containerEdits": {"deviceNodes": [own]}})),
        );
        nodes.push(own);
    }
    ensure!(
        !devices.is_empty(),
        "failed to generate CDI spec: no devices"
    );
    devices.push(json!({"name": "all", "containerEdits": {"deviceNodes": nodes}}));
    let library = json!({"hostPath": find_library(sim.root(), driver_root)?, "containerPath": format!("/{}/libcuda.so.1", library_folder()), "options": ["bind", "ro"]});
    let hook = option("--nvidia-cdi-hook-path=").unwrap_or("/usr/bin/nvidia-cdi-hook");
    let hook = json!({"hookName": "createContainer", "path": hook, "args": ["nvidia-cdi-hook", "update-ldcache"]});
    // One that is missing is passed over.
    let control = ["nvidiactl", "nvidia-uvm"]
        .into_iter()
        .filter(|name| sim.root().join(format!(".{root}/dev/{name}")).exists());
    let control: Vec<_> = control.map(node).collect();
    let edits = json!({"env": ["NVIDIA_VISIBLE_DEVICES=void"], "deviceNodes": control, "mounts": [library], "hooks": [hook]});
    let spec = json!({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": edits});
    Ok(std::fs::write(
        option("--output=").context("no --output")?,
        spec.to_string(),
    )?)
}

pub fn gaudi_hook(sim: &Sim, args: &[&str]) -> anyhow::Result<()> {
    ensure!(
        args == ["createRuntime"] && std::env::var_os("PATH").is_some(),
        "the hook needs its stage and a PATH"
    );
    sim.note("gaudi hook");
    Ok(())
}

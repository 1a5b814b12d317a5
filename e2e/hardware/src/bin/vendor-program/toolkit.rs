//! The vendors' container tools.

use anyhow::{Context, ensure};
use oarlock_hardware::{Fault, NODE, Sim};
use serde_json::json;

/// `nvidia-ctk cdi generate`. `SIMULATED_CDI` stands for the driver's libraries.
pub fn generate(sim: &Sim, args: &[&str]) -> anyhow::Result<()> {
    ensure!(args.starts_with(&["cdi", "generate"]), "unknown command");
    ensure!(
        !sim.has(NODE, Fault::ToolkitFails),
        "failed to generate CDI spec: failed to initialize NVML"
    );
    let option = |name: &str| args.iter().find_map(|arg| arg.strip_prefix(name));
    let root = option("--driver-root=")
        .unwrap_or("/")
        .trim_end_matches('/');
    let node = |name: &str| json!({"path": format!("/dev/{name}"), "hostPath": format!("{root}/dev/{name}")});
    let gpus = sim.hardware()?.gpus;
    let nodes: Vec<_> = gpus
        .iter()
        .map(|gpu| node(&format!("nvidia{}", gpu.minor)))
        .collect();
    let each = gpus
        .iter()
        .zip(&nodes)
        .map(|(gpu, node)| json!({"name": gpu.uuid, "containerEdits": {"deviceNodes": [node]}}));
    let devices: Vec<_> = each
        .chain([json!({"name": "all", "containerEdits": {"deviceNodes": nodes}})])
        .collect();
    let edits = json!({"env": ["SIMULATED_CDI=1"], "deviceNodes": [node("nvidiactl")]});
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

//! The ways in which people's nodes have NVIDIA's software, and their kubelets.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::json;

use crate::rig::machine::{DRIVER_VERSION, Machine};

const OPERATORS_TOOLKIT: &str = "usr/local/nvidia/toolkit";
pub const MOVED_ROOT: &str = "/var/lib/k0s/kubelet";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Profile {
    /// The driver and the toolkit from packages. NVIDIA's runtime is the default, and CDI is off.
    HostDriver,
    /// A driver container, plain runc and CDI. NVIDIA's runtime serves the GPU Operator's own pods alone.
    GpuOperator,
    /// GKE's Container-Optimized OS: a bare driver folder, and no toolkit.
    Cos,
    /// Another `--root-dir`. The driver and the toolkit are from packages, with NVIDIA's runtime as a class.
    MovedKubelet,
    /// A host driver, on a node whose containerd was never set up for it.
    Unprepared,
}

impl Profile {
    pub fn install(self, machine: &Machine) -> Result<()> {
        let root = machine.root();
        match self {
            Self::HostDriver | Self::MovedKubelet | Self::Unprepared => {
                Machine::install_nvidia_driver(&root, DRIVER_VERSION)?;
                Machine::install_toolkit(&root.join("usr/bin"))?;
            }
            Self::GpuOperator => {
                Machine::install_nvidia_driver(&machine.dir.join("driver"), DRIVER_VERSION)?;
                install_operators_toolkit(&root.join(OPERATORS_TOOLKIT))?;
                let spec = json!({"cdiVersion": "0.5.0", "kind": "management.nvidia.com/gpu", "devices": [{"name": "all", "containerEdits": {"env": ["NVIDIA_VISIBLE_DEVICES=void"]}}]});
                fs::create_dir_all(machine.dir.join("cdi"))?;
                fs::write(
                    machine.dir.join("cdi/management.nvidia.com-gpu.yaml"),
                    spec.to_string(),
                )?;
            }
            Self::Cos => {
                let folder = root.join("home/kubernetes/bin/nvidia");
                Machine::place_nvidia_driver(
                    &folder.join("bin"),
                    &folder.join("lib64"),
                    DRIVER_VERSION,
                )?;
                fs::create_dir_all(folder.join("vulkan/icd.d"))?;
                fs::write(folder.join("vulkan/icd.d/nvidia_icd.json"), "{}")?;
                fs::create_dir_all(root.join("home/kubernetes/sim"))?;
            }
        }
        machine.install_gaudi_software()
    }

    pub fn kubelet_root(self) -> &'static str {
        match self {
            Self::MovedKubelet => MOVED_ROOT,
            _ => "/var/lib/kubelet",
        }
    }

    pub fn has_cdi(self) -> bool {
        !matches!(self, Self::HostDriver | Self::Unprepared)
    }

    /// The runtimes' part of containerd's configuration.
    pub fn runtimes(self) -> String {
        const TABLE: &str = "plugins.\"io.containerd.grpc.v1.cri\".containerd";
        let (default, folder) = match self {
            Self::HostDriver => ("nvidia", "usr/bin"),
            Self::MovedKubelet => ("runc", "usr/bin"),
            Self::GpuOperator => ("runc", OPERATORS_TOOLKIT),
            Self::Cos | Self::Unprepared => return String::new(),
        };
        let mut text = format!("[{TABLE}]\ndefault_runtime_name = {default:?}\n");
        let nvidias = format!("/{folder}/nvidia-container-runtime");
        for (name, program) in [("runc", ""), ("nvidia", &nvidias)] {
            _ = writeln!(
                text,
                "[{TABLE}.runtimes.{name}]\nruntime_type = \"io.containerd.runc.v2\"\noptions.BinaryName = {program:?}"
            );
        }
        text
    }
}

fn install_operators_toolkit(folder: &Path) -> Result<()> {
    Machine::install_toolkit(folder)?;
    let config = folder.join(".config/nvidia-container-runtime");
    fs::create_dir_all(&config)?;
    let text = "[features]\nignore-imex-channel-requests = true\n\n[nvidia-container-runtime]\nmode = \"cdi\"\n\n\
        [nvidia-container-runtime.modes.cdi]\ndefault-kind = \"management.nvidia.com/gpu\"\n";
    Ok(fs::write(config.join("config.toml"), text)?)
}

//! The settings that say where things are on a node, and how its devices are judged.

use std::path::PathBuf;

use crate::host::Host;

/// Where things are on the node. `agent` and `doctor` share these.
#[derive(Clone, Debug, clap::Args)]
pub struct NodeOptions {
    #[command(flatten)]
    pub host: Host,
    /// The kubelet's root folder.
    #[arg(long, env = "OARLOCK_KUBELET_DIR", default_value = "/var/lib/kubelet")]
    pub kubelet_dir: PathBuf,
    /// The NVML library. By default it is looked for under the driver root.
    #[arg(long, env = "OARLOCK_NVML_LIBRARY")]
    pub nvml_library: Option<PathBuf>,
    /// Gaudi's HLML library. By default it is looked for under the host's root.
    #[arg(long, env = "OARLOCK_HLML_LIBRARY")]
    pub hlml_library: Option<PathBuf>,
    /// Where sysfs is.
    #[arg(long, env = "OARLOCK_SYSFS_ROOT", default_value = "/sys")]
    pub sysfs_root: PathBuf,
    /// Where procfs is.
    #[arg(long, env = "OARLOCK_PROC_ROOT", default_value = "/proc")]
    pub proc_root: PathBuf,
    /// How containers get their devices.
    #[arg(long, env = "OARLOCK_INJECTION", value_enum, default_value = "auto")]
    pub injection: Injection,
    /// The host's socket of the container runtime, which `auto` asks how it is configured. By default those of cri-dockerd, k3s, RKE2, k0s, MicroK8s, CRI-O and containerd are tried.
    #[arg(long, env = "OARLOCK_RUNTIME_SOCKET")]
    pub runtime_socket: Option<PathBuf>,
    /// The folder where CDI specs are written. The host's /etc/cdi is read as well.
    #[arg(long, env = "OARLOCK_CDI_DIR", default_value = "/var/run/cdi")]
    pub cdi_dir: PathBuf,
    /// The CDI kind under which GPUs are named by UUID.
    #[arg(long, env = "OARLOCK_NVIDIA_CDI_KIND", default_value = "nvidia.com/gpu", value_parser = cdi_kind)]
    pub nvidia_cdi_kind: String,
    /// The host's hook that gives a container Gaudi's network ports, under CDI. If it is not there, the one in /usr/local/habana/bin.
    #[arg(
        long,
        env = "OARLOCK_GAUDI_HOOK",
        default_value = "/usr/bin/habana-container-hook"
    )]
    pub gaudi_hook: PathBuf,
    /// The resource as which AMD's GPUs and their partitions are offered.
    #[arg(long, env = "OARLOCK_AMD_NAMING", value_enum, default_value = "single")]
    pub amd_naming: AmdNaming,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum AmdNaming {
    /// All are amd.com/gpu.
    Single,
    /// A GPU that can be partitioned is named after its mode, as in `amd.com/cpx_nps4`.
    Mixed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Injection {
    /// Whatever works on the node.
    Auto,
    /// Environment variables and device nodes, for the vendors' container runtimes.
    Env,
    /// CDI device names.
    Cdi,
}

fn cdi_kind(text: &str) -> Result<String, &'static str> {
    let valid = |part: &str| {
        !part.is_empty()
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let parts = text
        .split_once('/')
        .filter(|(vendor, class)| valid(vendor) && valid(class));
    parts
        .map(|_| text.into())
        .ok_or("it must be vendor/class, such as nvidia.com/gpu")
}

#[derive(Clone, Debug, clap::Args)]
pub struct HealthOptions {
    /// XIDs that say nothing about the GPU's health. By default those that NVIDIA's catalog says need no action on the GPU.
    #[arg(long, env = "OARLOCK_IGNORED_XIDS", value_delimiter = ',')]
    pub ignored_xids: Option<Vec<u64>>,
    /// XIDs that keep a GPU out of service until a reboot or oarlock.dev/clear-faults. By default those that NVIDIA's catalog says need a reset.
    #[arg(long, env = "OARLOCK_FATAL_XIDS", value_delimiter = ',')]
    pub fatal_xids: Option<Vec<u64>>,
    /// How long a device's checks must be clean before it returns from a passing fault.
    #[arg(long, env = "OARLOCK_RECOVERY_SECONDS", default_value_t = 30)]
    pub recovery_seconds: u32,
    /// A device that fails so many times within an hour stays out until it is cleared, even after a reboot. With 0 none does.
    #[arg(long, env = "OARLOCK_FLAP_LIMIT", default_value_t = 4)]
    pub flap_limit: u32,
    /// How long a driver call may take before its device counts as hung.
    #[arg(long, env = "OARLOCK_DRIVER_TIMEOUT_SECONDS", default_value_t = 10, value_parser = clap::value_parser!(u32).range(2..))]
    pub driver_timeout_seconds: u32,
}

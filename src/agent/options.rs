use std::net::SocketAddr;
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
    #[arg(long, env = "OARLOCK_INJECTION", value_enum, default_value = "env")]
    pub injection: Injection,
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Injection {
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
    /// How long a driver call may take before its device counts as hung.
    #[arg(long, env = "OARLOCK_DRIVER_TIMEOUT_SECONDS", default_value_t = 10, value_parser = clap::value_parser!(u32).range(2..))]
    pub driver_timeout_seconds: u32,
}

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// This node's name in the cluster.
    #[arg(long, env = "OARLOCK_NODE_NAME")]
    pub node_name: String,
    #[command(flatten)]
    pub node: NodeOptions,
    #[command(flatten)]
    pub health: HealthOptions,
    /// Where to serve /metrics, /healthz and /readyz.
    #[arg(long, env = "OARLOCK_METRICS_ADDR", default_value = "[::]:8080")]
    pub metrics_addr: SocketAddr,
    /// Put a GPU in EXCLUSIVE_PROCESS mode while MPS shares it, so that nothing can go around the daemon.
    #[arg(long, env = "OARLOCK_SET_COMPUTE_MODE", default_value_t = true, action = clap::ArgAction::Set)]
    pub set_compute_mode: bool,
    /// Mount a tmpfs for each MPS daemon's shared memory. It needs root.
    #[arg(long, env = "OARLOCK_MOUNT_SHM", default_value_t = false, action = clap::ArgAction::Set)]
    pub mount_shm: bool,
    /// The size of each such tmpfs. By default the node's GPUs divide half of its memory among them.
    #[arg(long, env = "OARLOCK_SHM_MIB", value_parser = clap::value_parser!(u32).range(1..))]
    pub shm_mib: Option<u32>,
    /// The longest random wait before the first API call, so that a fleet does not call at once.
    #[arg(long, env = "OARLOCK_START_JITTER_MS", default_value_t = 2000)]
    pub start_jitter_ms: u32,
    /// The time between audits.
    #[arg(long, env = "OARLOCK_AUDIT_SECONDS", default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..))]
    pub audit_seconds: u32,
    /// Node labels, as key=value with commas. An agent that stops on a node without them undoes its changes.
    #[arg(long, env = "OARLOCK_LEAVE_UNLESS_LABELLED", default_value = "")]
    pub leave_unless_labelled: String,
}

//! The agent's flags.

use std::net::SocketAddr;

use crate::vendors::options::{HealthOptions, NodeOptions};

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
    /// How long a device that a pod holds must be at no utilisation to count as idle. With 0 none does.
    #[arg(long, env = "OARLOCK_IDLE_SECONDS", default_value_t = 900)]
    pub idle_seconds: u32,
    /// The time between audits.
    #[arg(long, env = "OARLOCK_AUDIT_SECONDS", default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..))]
    pub audit_seconds: u32,
    /// Node labels, as key=value with commas. An agent that stops on a node without them undoes its changes.
    #[arg(long, env = "OARLOCK_LEAVE_UNLESS_LABELLED", default_value = "")]
    pub leave_unless_labelled: String,
}

//! All that the agent knows. Its tasks each write their own fields, and wake when any changes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::devices::health::HealthRecord;
use super::devices::{ComputeMode, Device, Usage};
use super::ledger::Ledger;
use super::options::{Injection, NodeOptions};
use super::pods::Pods;
use super::store::Store;
use crate::api::condition::Cause;
use crate::api::node_devices::{FabricSpec, NodeDevicesSpec, Vendor};
use crate::model::sharing::{self, Outcome, SharingConfig};

#[derive(Default)]
#[allow(
    clippy::struct_excessive_bools,
    reason = "each says that a different source has answered"
)]
pub struct State {
    // Stored
    /// Absent until the node has joined for the first time.
    pub spec: Option<NodeDevicesSpec>,
    pub health: HealthRecord,
    pub ledger: Ledger,
    pub gpus: BTreeMap<String, GpuRecord>,
    /// The domain that the node is set up for, which trails `spec.fabric`.
    pub fabric: Option<FabricSpec>,

    // The hardware
    pub discovered: bool,
    pub devices: Vec<Device>,
    pub usage: BTreeMap<(Vendor, u32), Usage>,
    pub driver_problems: BTreeMap<Vendor, String>,
    pub nvidia_version: Option<String>,

    // The API server
    pub generation: Option<i64>,
    pub address: Option<IpAddr>,
    pub pods: Pods,
    pub pods_synced: bool,
    pub published: bool,

    // The kubelet
    pub ledger_synced: bool,
    pub links: BTreeMap<String, Link>,
    /// Absent until the first look. The values are the rivals' sockets.
    pub rivals: Option<BTreeMap<Vendor, String>>,

    // The agent's own work
    pub mode: Mode,
    pub stopping: bool,
    pub activity: BTreeMap<String, GpuActivity>,
    pub imex: Readiness,
    /// Why the last IMEX daemon failed, unless one has been ready since.
    pub imex_failure: Option<String>,
    pub unreachable: Vec<u32>,
    /// By the GPU of an MPS daemon, or none for IMEX.
    pub restarts: BTreeMap<Option<String>, u64>,
    pub injects_by_cdi: bool,
    /// The devices whose CDI names have been checked, with what is wrong.
    pub cdi: BTreeMap<String, Option<String>>,
    pub losses: Vec<String>,
    pub unknown_holders: Vec<String>,
    pub audit_finding: Option<Cause>,
    pub audited: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Serving,
    /// The NodeDevices is being deleted: what is idle is given back.
    Releasing,
    /// The node is leaving Oarlock, and its keeper with it.
    Leaving,
}

/// One resource's connection to the kubelet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Link {
    Down(String),
    Registering,
    Serving,
    /// The kubelet's device list is wrong, and registering again will replace it.
    Stale,
}

/// A GPU that is shared, or that may still have something of MPS on it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct GpuRecord {
    #[serde(rename = "split")]
    pub sharing: Option<SharingConfig>,
    /// Set before the first step towards MPS, and cleared after the last step away from it.
    pub touched: bool,
    pub original_mode: Option<ComputeMode>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuActivity {
    pub changing: bool,
    pub daemon: Readiness,
    /// The last change that failed, and why.
    pub failure: Option<(Option<SharingConfig>, String)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Readiness {
    #[default]
    Starting,
    Ready,
    Failing(String),
}

pub fn boot_id(options: &NodeOptions) -> String {
    std::fs::read_to_string(options.proc_root.join("sys/kernel/random/boot_id"))
        .unwrap_or_default()
        .trim()
        .into()
}

impl State {
    pub fn load(store: &Store, options: &NodeOptions) -> Self {
        let mut losses = Vec::new();
        let mut state = Self {
            spec: store.load("spec.json", &mut losses),
            health: store.load("health.json", &mut losses),
            ledger: store.load("ledger.json", &mut losses),
            gpus: store.load("gpus.json", &mut losses),
            fabric: store.load("fabric.json", &mut losses),
            losses,
            injects_by_cdi: options.injection == Injection::Cdi,
            ..Self::default()
        };
        state.health.booted(boot_id(options));
        state
    }

    pub fn save(&self, store: &Store) -> anyhow::Result<()> {
        let results = [
            // A node that has left must join afresh, and not under rules that may be long out of date.
            store.save(
                "spec.json",
                &self.spec.as_ref().filter(|_| self.mode != Mode::Leaving),
            ),
            store.save("health.json", &self.health),
            store.save("ledger.json", &self.ledger),
            store.save("gpus.json", &self.gpus),
            store.save("fabric.json", &self.fabric),
        ];
        results.into_iter().collect()
    }

    pub fn device(&self, id: &str) -> Option<&Device> {
        self.devices.iter().find(|device| device.id == id)
    }

    pub fn sharing(&self, gpu: &str) -> Option<&SharingConfig> {
        self.gpus.get(gpu)?.sharing.as_ref()
    }

    pub fn rival(&self, vendor: Vendor) -> Option<&String> {
        self.rivals.as_ref()?.get(&vendor)
    }

    /// How the rules would divide each GPU that can be shared, or why they do not suit this node.
    pub fn wanted_splits(&self) -> Result<BTreeMap<&str, Outcome>, String> {
        let rules = self
            .spec
            .as_ref()
            .filter(|_| self.mode == Mode::Serving)
            .map(|spec| &spec.sharing[..])
            .unwrap_or_default();
        let present: Vec<u32> = self
            .devices
            .iter()
            .filter(|device| device.vendor == Vendor::Nvidia)
            .map(|gpu| gpu.index)
            .collect();
        let shareable = self
            .devices
            .iter()
            .filter(|device| device.is_shareable())
            .map(|gpu| sharing::Gpu {
                id: &gpu.id,
                index: gpu.index,
                product: &gpu.product,
                memory_mib: gpu.memory_mib,
                compute_major: gpu.compute_capability.map_or(0, |(major, _)| major),
            });
        let gpus: Vec<_> = shareable.collect();
        // A policy with no selector also covers nodes that have no GPU.
        let outcomes = if present.is_empty() {
            Vec::new()
        } else {
            sharing::resolve(rules, &gpus, &present)?
        };
        Ok(gpus.iter().map(|gpu| gpu.id).zip(outcomes).collect())
    }

    /// The sharing config that a GPU should change to. A bad rule leaves it as it is.
    #[allow(clippy::option_option, reason = "no change, or a change to no sharing")]
    pub fn pending_sharing(&self, gpu: &str) -> Option<Option<SharingConfig>> {
        let wanted = match self.device(gpu)? {
            device if device.mig => None,
            _ => self.wanted_splits().ok()?.remove(gpu)?.ok()?,
        };
        (wanted.as_ref() != self.sharing(gpu)).then_some(wanted)
    }

    /// A GPU that a crash or a failed step left with part of MPS.
    pub fn has_leftovers(&self, gpu: &str) -> bool {
        self.gpus.get(gpu).is_some_and(|record| {
            record.touched
                && record
                    .sharing
                    .as_ref()
                    .is_none_or(|sharing| sharing.mps.is_none())
        })
    }

    /// Devices that this node had, or that a pod holds, and that the driver no longer shows.
    pub fn vanished(&self) -> BTreeSet<&str> {
        let held = self
            .ledger
            .holdings()
            .iter()
            .filter(|holding| holding.resource != crate::api::names::resource::CHANNEL);
        let held =
            held.flat_map(|holding| holding.ids.iter().map(|id| super::ledger::device_of(id)));
        self.health
            .known
            .iter()
            .map(String::as_str)
            .chain(held)
            .filter(|id| self.device(id).is_none())
            .collect()
    }
}

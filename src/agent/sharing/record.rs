//! How each GPU is shared, and how the rules want it shared.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::agent::mig::Findings;
use crate::agent::pods::Stage;
use crate::agent::state::{Readiness, State};
use crate::api::mig::Slot;
use crate::api::node_devices::Vendor;
use crate::api::sharing_policy::{OfferAs, SharingRule, Strategy};
use crate::api::workload::noted_gpus;
use crate::model::mig::layout::MigConfig;
use crate::model::sharing::{self, Division, MigMode, Outcome, SharingConfig};
use crate::vendors::{ComputeMode, Device};

/// Each map is by the GPU's ID.
#[derive(Clone, Default, PartialEq)]
pub struct SharedGpus {
    pub records: BTreeMap<String, GpuRecord>,
    pub activity: BTreeMap<String, GpuActivity>,
    pub restarts: BTreeMap<String, u64>,
    pub findings: BTreeMap<String, Findings>,
}

/// A GPU that is shared, or that may still have something of MPS or MIG on it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct GpuRecord {
    #[serde(rename = "split")]
    pub sharing: Option<SharingConfig>,
    /// Set before the first step towards MPS, and cleared after the last step away from it.
    pub touched: bool,
    pub original_mode: Option<ComputeMode>,
    /// Set before a claim changes its time slice, and cleared once that is the default again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub sliced: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mig: Option<MigConfig>,
    /// The instances of a fixed layout. After a reboot they are cut in the same places, and so have the same IDs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub slots: Vec<Slot>,
    /// Set before MIG mode is turned on, and cleared once it is off again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub enabled_mig: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuActivity {
    pub changing: bool,
    /// Its daemon has been stopped for a pause.
    pub suspended: bool,
    pub daemon: Readiness,
    /// The last change that failed, and why.
    pub failure: Option<(Division, String)>,
    /// That change goes on once the GPU has been reset.
    pub needs_reset: bool,
}

impl State {
    fn for_rules<'a>(&self, gpu: &'a Device) -> sharing::Gpu<'a> {
        sharing::Gpu {
            id: &gpu.id,
            index: gpu.index,
            product: &gpu.product,
            memory_mib: gpu.memory_mib,
            compute_major: gpu.compute_capability.map_or(0, |(major, _)| major),
            mig: match (gpu.mig, gpu.mig_capable) {
                (true, _) if self.has_enabled_mig(&gpu.id) => MigMode::Own,
                (true, _) => MigMode::Foreign,
                (false, true) => MigMode::Off,
                (false, false) => MigMode::Unsupported,
            },
        }
    }

    pub fn has_mig_rule(&self, gpu: &Device) -> bool {
        let rule = || sharing::rule_for(self.rules(), &self.for_rules(gpu));
        gpu.mig_capable && rule().is_some_and(|(_, rule)| rule.strategy == Strategy::Mig)
    }

    fn rules(&self) -> &[SharingRule] {
        let spec = self.orders.spec_in_force();
        spec.map_or(&[], |spec| &spec.sharing)
    }

    /// A change of this needs no transaction, since each path keeps off what the other holds.
    pub fn offer_as(&self, device: &Device) -> OfferAs {
        if device.is_shareable() {
            sharing::offer_as(self.rules(), &self.for_rules(device))
        } else {
            OfferAs::DevicePlugin
        }
    }

    pub fn sharing(&self, gpu: &str) -> Option<&SharingConfig> {
        self.shared.records.get(gpu)?.sharing.as_ref()
    }

    pub fn division(&self, gpu: &str) -> Division {
        match (self.mig_config(gpu), self.sharing(gpu)) {
            (Some(config), _) => Division::Mig(config.clone()),
            (None, Some(sharing)) => Division::Shares(sharing.clone()),
            (None, None) => Division::Whole,
        }
    }

    /// How the rules would divide each GPU that can be shared, or why they do not suit this node.
    pub fn wanted_splits(&self) -> Result<BTreeMap<&str, Outcome>, String> {
        let rules = self.rules();
        let present: Vec<u32> = self
            .hardware
            .devices
            .iter()
            .filter(|device| device.vendor == Vendor::Nvidia)
            .map(|gpu| gpu.index)
            .collect();
        let shareable = self
            .hardware
            .devices
            .iter()
            .filter(|device| device.is_shareable())
            .map(|gpu| self.for_rules(gpu));
        let gpus: Vec<_> = shareable.collect();
        // A policy with no selector also covers nodes that have no GPU.
        let outcomes = if present.is_empty() {
            Vec::new()
        } else {
            sharing::resolve(rules, &gpus, &present)?
        };
        Ok(gpus.iter().map(|gpu| gpu.id).zip(outcomes).collect())
    }

    /// The outcome, unless the GPU itself or the node's MIG manager stands against it.
    pub fn checked(&self, gpu: &str, outcome: Outcome) -> Outcome {
        let (division, index) = (outcome?, self.device(gpu).map_or(0, |own| own.index));
        match division.mig().map(|config| self.check_mig(gpu, config)) {
            Some(Err(why)) => Err(format!("GPU {index} cannot be cut as its rule asks: {why}")),
            _ => Ok(division),
        }
    }

    /// The division that a GPU should change to. A bad rule leaves it as it is.
    pub fn pending_division(&self, gpu: &str) -> Option<Division> {
        let wanted = self
            .checked(gpu, self.wanted_splits().ok()?.remove(gpu)?)
            .ok()?;
        let has_mode_to_undo = wanted.mig().is_none() && self.has_enabled_mig(gpu);
        (wanted != self.division(gpu) || has_mode_to_undo).then_some(wanted)
    }

    /// The GPU's last change that failed, and why.
    pub fn failed_change(&self, gpu: &str) -> Option<&(Division, String)> {
        self.shared.activity.get(gpu)?.failure.as_ref()
    }

    /// What to tell the admin, while the GPU's change waits for a reset.
    pub fn awaited_reset(&self, gpu: &str) -> Option<&String> {
        let activity = self
            .shared
            .activity
            .get(gpu)
            .filter(|own| own.needs_reset)?;
        let (division, why) = activity.failure.as_ref()?;
        (self.pending_division(gpu).as_ref() == Some(division)).then_some(why)
    }

    /// After a failed change the GPU goes on serving as it was.
    pub fn awaits_change(&self, gpu: &str) -> bool {
        let failure = self.failed_change(gpu);
        self.pending_division(gpu)
            .is_some_and(|wanted| failure.is_none_or(|(failed, _)| *failed != wanted))
    }

    /// A pod that was planned on the GPU is bound, and the kubelet has yet to admit it.
    pub fn is_awaited_by_a_pod(&self, gpu: &str) -> bool {
        let mut bound = self
            .pods
            .all
            .values()
            .filter(|pod| pod.stage == Stage::Bound);
        bound.any(|pod| noted_gpus(&pod.assignment).any(|own| own == gpu))
    }

    /// A GPU in use goes on serving as it was until the operator lets it drain.
    pub fn waits_for_its_turn(&self, gpu: &str) -> bool {
        let spec = self.orders.spec_in_force();
        let allowed = spec.and_then(|spec| spec.may_drain.as_ref());
        allowed.is_some_and(|gpus| gpus.iter().all(|own| own != gpu))
            && (self.allocations.ledger.is_held(gpu) || self.is_awaited_by_a_pod(gpu))
    }

    pub fn is_touched(&self, gpu: &str) -> bool {
        self.shared
            .records
            .get(gpu)
            .is_some_and(|record| record.touched)
    }

    /// A GPU that a crash or a failed step left with part of MPS. A claim may have asked for that.
    pub fn has_leftovers(&self, gpu: &str) -> bool {
        self.shared.records.get(gpu).is_some_and(|record| {
            record.touched
                && !self.allocations.ledger.is_claimed(gpu)
                && record
                    .sharing
                    .as_ref()
                    .is_none_or(|sharing| sharing.mps.is_none())
        })
    }
}

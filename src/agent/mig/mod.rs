//! GPUs in MIG mode. Each GPU's own task in `sharing` surveys and cuts it; the rest here follows from that survey.

mod admit;
mod allocate;
mod ids;
mod offers;
pub mod reshape;
mod steps;

use std::collections::BTreeMap;

pub use self::admit::admit;
pub use self::allocate::GivenInstance;
pub use self::ids::listed_id;
use self::ids::slots_on;
use super::ledger::device_of;
use super::state::State;
use crate::api::mig::{Profile, Slot};
use crate::api::node_devices::Vendor;
use crate::model::mig::layout::{Layout, MigConfig, are_alike, in_the_way, lay_out};
use crate::model::sharing::Division;
use crate::vendors::Device;
use crate::vendors::mig::Survey;

/// What the agent knows of one GPU's instances.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Findings {
    /// The last that succeeded. Only an instance that no pod holds counts as busy in it.
    pub survey: Survey,
    /// Why the very last did not.
    pub problem: Option<String>,
    /// The mode that the GPU's description had then.
    described_as_enabled: bool,
    /// Instances are being cut or destroyed, so the survey may be out of date.
    is_cutting: bool,
    /// The instances that are needed and could not be cut, with the reason.
    pub uncut: BTreeMap<Slot, String>,
    /// The same for the mode, which some GPUs lose at a reboot.
    pub mode_failure: Option<String>,
}

impl State {
    pub fn mig_config(&self, gpu: &str) -> Option<&MigConfig> {
        self.shared.records.get(gpu)?.mig.as_ref()
    }

    pub fn findings(&self, gpu: &str) -> Option<&Findings> {
        self.shared.findings.get(gpu)
    }

    fn profiles(&self, gpu: &str) -> &[Profile] {
        self.findings(gpu).map_or(&[], |own| &own.survey.profiles)
    }

    pub fn has_mig_manager(&self) -> bool {
        self.orders
            .spec
            .as_ref()
            .is_some_and(|spec| spec.mig_manager)
    }

    /// The layout that the agent keeps the GPU in. `None` where it only reads.
    fn own_layout(&self, gpu: &str) -> Option<&Layout> {
        let layout = &self.mig_config(gpu)?.layout;
        (*layout != Layout::AsFound && !self.has_mig_manager()).then_some(layout)
    }

    pub fn is_cut_on_demand(&self, gpu: &str) -> bool {
        self.own_layout(gpu) == Some(&Layout::OnDemand)
    }

    /// Also while the agent has yet to turn the mode on again after a reboot.
    pub fn is_mig(&self, gpu: &Device) -> bool {
        gpu.mig || self.own_layout(&gpu.id).is_some()
    }

    pub fn held_slots(&self, gpu: &str) -> Vec<Slot> {
        let ids = self.allocations.ledger.on(gpu).flat_map(|held| &held.ids);
        let mut slots = slots_on(gpu, ids);
        slots.sort_unstable();
        slots.dedup();
        slots
    }

    /// Whether the instances of every GPU have been looked at, as far as they can be.
    pub fn are_gpus_surveyed(&self) -> bool {
        let mut gpus = self.hardware.devices.iter();
        self.hardware.discovered
            && (self.are_gpus_suspended()
                || gpus.all(|gpu| !self.is_mig(gpu) || self.findings(&gpu.id).is_some()))
    }

    /// Others can change a GPU's instances too, so one that matters is surveyed again and again.
    pub fn is_surveyed(&self, gpu: &Device) -> bool {
        let was_enabled = self
            .findings(&gpu.id)
            .is_some_and(|own| own.survey.is_enabled);
        !self.are_gpus_suspended() && (self.is_mig(gpu) || was_enabled || self.has_mig_rule(gpu))
    }

    pub fn needs_a_survey(&self, gpu: &Device) -> bool {
        let findings = self.findings(&gpu.id);
        self.is_surveyed(gpu) && findings.is_none_or(|own| own.described_as_enabled != gpu.mig)
    }

    /// The instances that someone has divided further, while a pod holds a part that could be of any of them.
    fn divided_slots(&self, gpu: &str) -> Vec<Slot> {
        let findings = self.findings(gpu).into_iter();
        let instances = findings.flat_map(|own| &own.survey.instances);
        instances
            .filter(|own| own.device.is_none() && self.allocations.has_unknown_instances)
            .map(|own| own.slot)
            .collect()
    }

    /// The instances that must exist: those of a fixed layout, or those that pods hold. One whose room a divided
    /// instance has must wait.
    fn needed_slots(&self, gpu: &str) -> Vec<Slot> {
        let mut slots = match (self.own_layout(gpu), self.shared.records.get(gpu)) {
            (Some(Layout::Fixed(_)), Some(record)) => record.slots.clone(),
            (Some(Layout::OnDemand), _) => self.held_slots(gpu),
            _ => Vec::new(),
        };
        let divided = self.divided_slots(gpu);
        slots.retain(|slot| in_the_way(self.profiles(gpu), &divided, *slot).is_empty());
        slots
    }

    /// What has failed before waits for its retry, and holds up no other instance.
    pub fn needs_cutting(&self, gpu: &str, may_retry: bool) -> bool {
        let Some(own) = self
            .findings(gpu)
            .filter(|_| self.own_layout(gpu).is_some())
        else {
            return false;
        };
        let is_due = |slot: &Slot| {
            own.survey.device(*slot).is_none() && (may_retry || !own.uncut.contains_key(slot))
        };
        let is_lacking = if own.survey.is_enabled {
            self.needed_slots(gpu).iter().any(is_due)
        } else {
            may_retry || own.mode_failure.is_none()
        };
        // Another plugin may have given the GPU out whole while the agent was away.
        let mut held = self.allocations.ledger.on(gpu).flat_map(|held| &held.ids);
        is_lacking
            && held.all(|id| device_of(id) != gpu || Slot::in_id(id).is_some())
            && own.problem.is_none()
            && self.allocations.synced
            && self.rivals.is_some()
            && self.rival(Vendor::Nvidia).is_none()
    }

    /// Why the GPU lacks the mode or some of the instances that it is to have.
    pub fn why_uncut(&self, gpu: &str) -> Option<&String> {
        let own = self
            .findings(gpu)
            .filter(|_| self.own_layout(gpu).is_some())?;
        let mut missing = self
            .needed_slots(gpu)
            .into_iter()
            .filter(|slot| own.survey.device(*slot).is_none());
        let mode = own.mode_failure.as_ref().filter(|_| !own.survey.is_enabled);
        mode.or_else(|| missing.find_map(|slot| own.uncut.get(&slot)))
    }

    /// Why the agent cannot give the GPU this config, as far as that is known before it tries.
    pub fn check_mig(&self, gpu: &str, config: &MigConfig) -> Result<(), String> {
        if config.layout != Layout::AsFound && self.has_mig_manager() {
            return Err(
                "NVIDIA's MIG manager cuts this node's GPUs: use mig: {}, or remove the manager and its nvidia.com/mig.config labels".into(),
            );
        }
        let profiles = self.profiles(gpu);
        match &config.layout {
            Layout::Fixed(counts)
                if !profiles.is_empty() && self.mig_config(gpu) != Some(config) =>
            {
                lay_out(profiles, counts).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Whether all who hold the GPU hold instances, under the names that this config gives those.
    pub fn holders_fit_instances(&self, gpu: &str, config: Option<&MigConfig>) -> bool {
        let profiles = self.profiles(gpu);
        self.allocations.ledger.on(gpu).all(|held| {
            let is_named_so = |id: &String| match Slot::in_id(id) {
                Some((own, slot)) if own == gpu => crate::api::mig::profile_of(profiles, slot)
                    .is_some_and(|profile| offers::resource_of(config, profile) == held.resource),
                _ => device_of(id) != gpu,
            };
            held.ids.iter().all(is_named_so)
        })
    }

    /// Whether the GPU is cut as this division wants it already, so that its pods can stay through the change.
    pub fn is_cut_to_suit(&self, gpu: &Device, wanted: &Division) -> bool {
        let Some(Findings { survey, .. }) =
            self.findings(&gpu.id).filter(|own| own.survey.is_enabled)
        else {
            return false;
        };
        let is_laid_out = match wanted {
            Division::Shares(_) => false,
            Division::Whole => !self.has_enabled_mig(&gpu.id),
            Division::Mig(MigConfig {
                layout: Layout::Fixed(counts),
                ..
            }) => {
                survey.devices().count() == survey.instances.len()
                    && lay_out(&survey.profiles, counts)
                        .is_ok_and(|slots| are_alike(&slots, &survey.slots()))
            }
            Division::Mig(_) => true,
        };
        let mut held = self.held_slots(&gpu.id).into_iter();
        is_laid_out
            && held.all(|slot| survey.device(slot).is_some())
            && self.holders_fit_instances(&gpu.id, wanted.mig())
    }

    pub fn has_enabled_mig(&self, gpu: &str) -> bool {
        self.shared
            .records
            .get(gpu)
            .is_some_and(|record| record.enabled_mig)
    }
}

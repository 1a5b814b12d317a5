//! Which instances of a GPU, or places for one, are on offer.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::listed_id;
use crate::agent::ledger::device_of;
use crate::agent::offers::{Extent, OffOffer, Unit, off};
use crate::agent::state::State;
use crate::api::mig::{InstanceFault, InstanceStatus, MigStatus, Profile, Slot, profile_of};
use crate::api::node_devices::Offer;
use crate::model::count;
use crate::model::mig::layout::MigConfig;
use crate::model::mig::{Room, overlap};
use crate::vendors::Device;

pub fn resource_of<'a>(config: Option<&MigConfig>, profile: &'a Profile) -> &'a str {
    config.map_or(&profile.resource, |config| config.resource(profile))
}

impl State {
    /// Each profile on offer with its resource and its slots, whoever holds them.
    pub fn offered_slots(&self, gpu: &str) -> Vec<(&str, &Profile, Vec<Slot>)> {
        let Some(survey) = self.findings(gpu).map(|own| &own.survey) else {
            return Vec::new();
        };
        let (config, is_on_demand) = (self.mig_config(gpu), self.is_cut_on_demand(gpu));
        let mut offered = Vec::new();
        for profile in &survey.profiles {
            let slots = profile
                .slots()
                .filter(|slot| is_on_demand || survey.device(*slot).is_some());
            offered.push((resource_of(config, profile), profile, slots.collect_vec()));
        }
        offered.retain(|(.., slots)| !slots.is_empty());
        offered
    }

    pub fn instance_resource(&self, gpu: &str, slot: Slot) -> Option<&str> {
        let profile = profile_of(&self.findings(gpu)?.survey.profiles, slot)?;
        Some(resource_of(self.mig_config(gpu), profile))
    }

    pub fn mig_status(&self, gpu: &Device) -> Option<MigStatus> {
        let survey = &self.findings(&gpu.id).filter(|_| self.is_mig(gpu))?.survey;
        let (on_demand, held) = (self.is_cut_on_demand(&gpu.id), self.held_slots(&gpu.id));
        let named = |(resource, profile, slots): (&str, &Profile, Vec<Slot>)| Profile {
            resource: resource.into(),
            starts: slots.iter().map(|slot| slot.start).collect(),
            ..profile.clone()
        };
        let profiles = self
            .offered_slots(&gpu.id)
            .into_iter()
            .map(named)
            .collect_vec();
        let faults = self
            .hardware
            .health
            .instance_faults(&gpu.id)
            .map(|(slot, fault)| InstanceFault {
                slot,
                reason: fault.reason.clone(),
                message: fault.message.clone(),
                fatal: fault.fatal,
            });
        let faults = faults.collect_vec();
        // An instance that a stranger uses cannot be merged into another.
        let busy = survey
            .instances
            .iter()
            .filter(|own| on_demand && own.is_busy && !held.contains(&own.slot));
        let blocked = faults
            .iter()
            .map(|own| own.slot)
            .chain(busy.map(|own| own.slot))
            .chain(self.divided_slots(&gpu.id))
            .collect_vec();
        let [beside_blocked, beside_held] = [&blocked, &held].map(|slots| {
            let mut room = Room::new(&survey.profiles, |_| true);
            for slot in slots {
                room.take(*slot);
            }
            room
        });
        let (mut withdrawn, mut closed) = (Vec::new(), Vec::new());
        for slot in profiles.iter().flat_map(Profile::slots) {
            if held.contains(&slot) {
                let has_failed = faults
                    .iter()
                    .any(|own| overlap(&survey.profiles, own.slot, slot));
                closed.extend(has_failed.then_some(slot));
            } else if !beside_blocked.is_free(slot) {
                closed.push(slot);
            } else if !beside_held.is_free(slot) {
                withdrawn.push(slot);
            }
        }
        let instances = survey.devices().map(|(slot, device)| InstanceStatus {
            slot,
            uuid: device.uuid.clone(),
        });
        Some(MigStatus {
            on_demand,
            compute_slices: survey
                .profiles
                .iter()
                .map(|own| own.compute_slices)
                .max()
                .unwrap_or(0),
            profiles,
            instances: instances.collect(),
            withdrawn,
            closed,
            faults,
        })
    }

    /// The causes that only a GPU in MIG mode can have.
    pub fn why_no_instances(&self, gpu: &Device) -> Option<OffOffer> {
        let findings = self.findings(&gpu.id);
        if findings.is_some_and(|own| own.problem.is_none() && own.survey.is_enabled != gpu.mig)
            && self.is_surveyed(gpu)
        {
            return off(Extent::Withdrawn, "Changing", "its MIG mode is changing");
        }
        if !self.is_mig(gpu) {
            return None;
        }
        let Some(findings) = findings else {
            return off(
                Extent::Withdrawn,
                "Starting",
                "its MIG instances are being read",
            );
        };
        if let Some(why) = &findings.problem {
            return off(
                Extent::Withdrawn,
                "MigUnreadable",
                &format!("its MIG instances cannot be read: {why}"),
            );
        }
        if !gpu.mig {
            let why = findings.mode_failure.as_deref();
            return off(
                Extent::Withdrawn,
                "Changing",
                why.unwrap_or("its MIG mode is being turned on again"),
            );
        }
        if self.offered_slots(&gpu.id).is_empty() {
            let why = if self.divided_slots(&gpu.id).is_empty() {
                "it is in MIG mode and has no instance: give it a rule with mig.profiles or mig.onDemand"
            } else {
                "its instances are divided further, and a pod may hold a part; they stay until that pod ends"
            };
            return off(Extent::Withdrawn, "MigMode", why);
        }
        let is_single = |gpu: &&Device| self.mig_config(&gpu.id).is_some_and(|own| own.single);
        let singles = self.hardware.devices.iter().filter(is_single);
        let mut profiles = singles
            .flat_map(|gpu| self.offered_slots(&gpu.id))
            .map(|(_, own, _)| &own.name);
        if is_single(&gpu) && !profiles.all_equal() {
            return off(
                Extent::Withdrawn,
                "MigNotUniform",
                "instances that are offered as nvidia.com/gpu must all have one profile, and this node's do not",
            );
        }
        None
    }

    /// How many of each resource's IDs the kubelet has for healthy, those that are held included.
    pub fn instance_offers(&self, gpu: &str, mig: &MigStatus) -> Vec<Offer> {
        let offered = mig.profiles.iter().flat_map(Profile::slots);
        let slots = offered.chain(self.held_slots(gpu)).unique();
        let mut units = BTreeMap::<&str, usize>::new();
        for slot in slots.filter(|slot| !mig.withdrawn.contains(slot) && !mig.closed.contains(slot))
        {
            if let Some(resource) = self.instance_resource(gpu, slot) {
                *units.entry(resource).or_default() += 1;
            }
        }
        let offer = |(resource, units): (&str, usize)| Offer {
            resource: resource.into(),
            units: count(units),
            max_per_container: None,
            max_containers: None,
        };
        units.into_iter().map(offer).collect()
    }

    /// The GPU's part of the kubelet's list for a resource, of which pods have the `held` IDs.
    pub fn instance_units(
        &self,
        gpu: &Device,
        resource: &str,
        held: &BTreeSet<&String>,
    ) -> Vec<Unit> {
        let mig = self.mig_status(gpu).unwrap_or_default();
        let held = held.iter().filter(|id| device_of(id) == gpu.id);
        let mut ids = held.map(|id| (*id).clone()).collect_vec();
        let profiles = mig.profiles.iter().filter(|own| own.resource == resource);
        let mut free = profiles.flat_map(Profile::slots).collect_vec();
        if ids.is_empty() && free.is_empty() {
            return Vec::new();
        }
        let extent = self.off_offer(gpu).map(|off| off.extent);
        if extent == Some(Extent::Hidden) {
            return Vec::new();
        }
        if extent != Some(Extent::Withdrawn) && self.is_open_to_plugin(gpu, resource) {
            let taken = self.held_slots(&gpu.id);
            free.retain(|slot| !taken.contains(slot) && !mig.withdrawn.contains(slot));
            ids.extend(free.into_iter().map(|slot| slot.id_on(&gpu.id)));
        }
        ids.sort();
        let unit = |id: String| Unit {
            healthy: extent != Some(Extent::Down)
                && Slot::in_id(&id).is_none_or(|(_, slot)| !mig.closed.contains(&slot)),
            id: listed_id(&id).into(),
            numa: gpu.position.numa,
        };
        ids.into_iter().map(unit).collect()
    }
}

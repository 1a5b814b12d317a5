//! The instances of a node on which the scheduler must say which ones a pod gets: their places overlap, or claims can
//! take them too. Any others are interchangeable, and only counted.

use itertools::Itertools;

use super::{MigGpu, Room, count, place};
use crate::api::mig::Slot;
use crate::api::names::resource;
use crate::api::node_devices::{DeviceStatus, Offer};
use crate::api::workload::{DeviceAssignment, noted_instances};
use crate::model::node::{NodeInfo, PodInfo};
use crate::model::requests::PodRequests;

/// No GPU has more. It bounds what a false status can cost.
const MOST_PLACES: usize = 128;

impl Room {
    /// What the agent offers of the GPU, held instances included.
    pub fn of(device: &DeviceStatus) -> Option<Self> {
        let mig = device.mig.as_ref()?;
        let places = mig.profiles.iter().map(|own| own.starts.len().max(1));
        let is_open = |slot| {
            !device.offers.is_empty()
                && !mig.withdrawn.contains(&slot)
                && !mig.closed.contains(&slot)
        };
        (places.sum::<usize>() <= MOST_PLACES).then(|| Self::new(&mig.profiles, is_open))
    }
}

/// Empty on a node where counting is enough.
pub fn gpus_of(devices: &[DeviceStatus]) -> Vec<MigGpu> {
    let is_named_by_profile = |gpu: &&DeviceStatus| {
        let mut profiles = gpu.profiles().iter();
        gpu.offer_as().has_plugin() && profiles.any(|own| own.resource != resource::GPU)
    };
    let gpus = devices.iter().filter(is_named_by_profile);
    let needs_a_choice = |gpu: &DeviceStatus| gpu.is_cut_on_demand() || gpu.has_other_uses();
    if !gpus.clone().any(needs_a_choice) {
        return Vec::new();
    }
    let with_room = |gpu: &DeviceStatus| {
        let (id, room) = (gpu.id.clone(), Room::of(gpu)?);
        Some(MigGpu { id, room })
    };
    gpus.filter_map(with_room).collect()
}

/// Puts back on offer what the GPU's pods keep off it.
pub fn as_if_idle(gpu: &mut DeviceStatus) {
    let Some(mig) = gpu.mig.as_mut().filter(|_| !gpu.offers.is_empty()) else {
        return;
    };
    mig.withdrawn.clear();
    let offers = mig.profiles.iter().map(|profile| {
        let open = profile.slots().filter(|slot| !mig.closed.contains(slot));
        Offer {
            resource: profile.resource.clone(),
            units: crate::model::count(open.count()),
            max_per_container: None,
            max_containers: None,
        }
    });
    gpu.offers = offers.collect();
}

impl NodeInfo {
    pub fn has_instances_of(&self, resource: &str) -> bool {
        let mut gpus = self.migs.iter();
        gpus.any(|gpu| gpu.room.named(resource).is_some())
    }

    /// The pod's requests for them.
    pub fn wanted_instances<'a>(&self, requests: &'a PodRequests) -> Vec<(&'a str, u64)> {
        if self.migs.is_empty() {
            return Vec::new();
        }
        let all = requests.total.iter();
        all.filter(|(name, _)| self.has_instances_of(name))
            .collect()
    }

    /// An error names a resource that finds no place.
    pub fn assign_instances<'a>(
        &self,
        requests: &'a PodRequests,
    ) -> Result<DeviceAssignment, &'a str> {
        let (wanted, mut note) = (self.wanted_instances(requests), DeviceAssignment::new());
        let Some(&(first, _)) = wanted.first() else {
            return Ok(note);
        };
        let picks = place(&wanted, &mut self.migs.clone()).ok_or(first)?;
        for (resource, own) in &picks.into_iter().chunk_by(|(resource, ..)| *resource) {
            let mut ids = own.map(|(_, at, slot)| slot.id_on(&self.migs[at].id));
            note.insert(resource.into(), ids.join("+"));
        }
        Ok(note)
    }

    /// The instances of an earlier plan, if they still will do.
    pub fn kept_instances(
        &self,
        requests: &PodRequests,
        planned: &DeviceAssignment,
    ) -> Option<DeviceAssignment> {
        let (mut gpus, mut note) = (self.migs.clone(), DeviceAssignment::new());
        for (resource, number) in self.wanted_instances(requests) {
            let mut kept = 0;
            for (_, id, slot) in noted_instances(planned).filter(|(own, ..)| *own == resource) {
                let gpu = gpus.iter_mut().find(|gpu| gpu.id == id)?;
                kept += u64::from(gpu.room.try_take(slot));
            }
            let ids = planned.get(resource).filter(|_| kept == number)?;
            note.insert(resource.into(), ids.clone());
        }
        Some(note)
    }

    /// False for one that is not of this resource.
    fn take_instance(&mut self, resource: &str, gpu: &str, slot: Slot) -> bool {
        let is_right = |own: &&mut MigGpu| {
            own.id == gpu
                && own
                    .room
                    .named(resource)
                    .is_some_and(|own| own.id == slot.profile)
        };
        let Some(gpu) = self.migs.iter_mut().find(is_right) else {
            return false;
        };
        gpu.room.take(slot);
        true
    }

    pub fn take_noted_instances(&mut self, note: &DeviceAssignment) {
        for (resource, gpu, slot) in noted_instances(note) {
            self.take_instance(resource, gpu, slot);
        }
    }

    /// What the kubelet gave overrides what the scheduler chose.
    pub fn take_held_instances(&mut self, pod: &PodInfo, devices: &[DeviceStatus]) {
        for (resource, number) in self.wanted_instances(pod.requests) {
            let mut given = Vec::new();
            for device in devices {
                let own = device.allocations.iter().filter(|held| {
                    held.pod_uid.as_deref() == Some(pod.uid)
                        && held.resource == resource
                        && held.claim.is_none()
                });
                let slots = own.flat_map(|held| &held.instances).unique();
                given.extend(slots.map(|slot| (device.id.as_str(), *slot)));
            }
            let mut known = given.clone();
            if (given.len() as u64) < number {
                let noted = noted_instances(pod.assignment).filter(|(own, ..)| *own == resource);
                known.extend(noted.map(|(_, gpu, slot)| (gpu, slot)));
            }
            let mut found = 0;
            for (gpu, slot) in known.into_iter().unique() {
                let is_taken = self.take_instance(resource, gpu, slot);
                found += u64::from(is_taken || given.contains(&(gpu, slot)));
                self.close_gpu_to_claims(gpu);
            }
            if found < number {
                let all = self.migs.iter().flat_map(|gpu| gpu.room.profiles());
                let names = all.map(|own| own.resource.clone()).unique().collect_vec();
                self.unsettled.extend(names);
            }
        }
    }

    /// Lets no profile have more room than the GPUs have places for it.
    pub fn count_instances(&mut self) {
        let all = self.migs.iter().flat_map(|gpu| gpu.room.profiles());
        for resource in all.map(|own| &own.resource).unique() {
            self.free.lower(resource, count(&self.migs, resource));
        }
    }

    /// What so many such pods would cost the node's GPUs, and the worth that those have now.
    pub fn instance_cost(&self, requests: &PodRequests, pods: u64) -> Option<(u64, u64)> {
        let wanted = Some(self.wanted_instances(requests)).filter(|own| !own.is_empty())?;
        let worth = |gpus: &[MigGpu]| gpus.iter().map(|gpu| gpu.room.worth()).sum::<u64>();
        let (before, mut gpus) = (worth(&self.migs), self.migs.clone());
        for _ in 0..pods {
            if place(&wanted, &mut gpus).is_none() {
                break;
            }
        }
        Some((before - worth(&gpus), before))
    }
}

//! The decisions behind the kubelet's calls: which IDs to prefer, and whether a set of IDs may be given.

use std::collections::BTreeSet;

use super::ledger::{Holder, device_of};
use super::mig::GivenInstance;
use super::offers::Extent;
use super::pods::{LocalPod, Stage};
use super::state::State;
use crate::api::key::Key;
use crate::api::mig::Slot;
use crate::api::names::resource;
use crate::api::workload::{noted_gpus, whole_gpus};
use crate::model::requests::DeviceRequest;
use crate::model::shares::{self, SharedDevice};
use crate::model::sharing::SharingConfig;
use crate::model::{choice, count, list_of};
use crate::vendors::{Clique, Device, node_clique};

pub const ADVICE: &str = "set schedulerName: oarlock, which counts the room on each GPU";

pub struct AllocationRequest<'a> {
    pub resource: &'a str,
    pub available: &'a [String],
    pub must_include: &'a [String],
    pub size: usize,
}

#[derive(Debug, PartialEq)]
pub enum Grant {
    /// With `all` when the container has every device of the vendor.
    Whole {
        devices: Vec<Device>,
        all: bool,
    },
    Shares {
        gpu: Box<Device>,
        sharing: SharingConfig,
        units: u32,
    },
    Instances(Vec<GivenInstance>),
    /// A node with no clique has no channel to give.
    Channel {
        in_clique: bool,
    },
}

impl State {
    /// Advice only. It falls back on any IDs, because an error here fails the pod without a good message.
    pub fn prefer(&self, wanted: &AllocationRequest, holder: Option<&Holder>) -> Vec<String> {
        let shared = self.shared.records.values().any(|gpu| {
            gpu.sharing
                .as_ref()
                .is_some_and(|sharing| sharing.resource == wanted.resource)
        });
        // Each is a device, or one of its IDs.
        let picks = if wanted.available.iter().any(|id| Slot::in_id(id).is_some()) {
            self.prefer_instances(wanted, holder)
        } else if shared {
            self.prefer_gpu(wanted, holder).map(|gpu| vec![gpu])
        } else {
            self.prefer_whole(wanted, holder)
        };
        let mut rest: Vec<&String> = wanted
            .available
            .iter()
            .filter(|id| !wanted.must_include.contains(id))
            .collect();
        let chosen = |id: &str| {
            picks
                .iter()
                .flatten()
                .any(|own| own == device_of(id) || own == id)
        };
        rest.sort_by_key(|id| (!chosen(id), device_of(id), id.len(), *id));
        rest.dedup();
        wanted
            .must_include
            .iter()
            .chain(rest)
            .take(wanted.size)
            .cloned()
            .collect()
    }

    /// Advises against the `held` IDs, if the others will do. The ledger can be behind, and then the kubelet is right.
    pub fn prefer_unheld(
        &self,
        wanted: &AllocationRequest,
        holder: Option<&Holder>,
        held: &[String],
    ) -> Vec<String> {
        if held.is_empty() {
            return self.prefer(wanted, holder);
        }
        let mut free = wanted.available.to_vec();
        free.retain(|id| !held.contains(id));
        let available = &free;
        let ids = self.prefer(
            &AllocationRequest {
                available,
                ..*wanted
            },
            holder,
        );
        if ids.len() == wanted.size && self.grant(wanted.resource, &ids).is_ok() {
            return ids;
        }
        self.prefer(wanted, holder)
    }

    /// The pods that are on their way here, but for the holder's.
    pub fn nominated<'a>(
        &'a self,
        holder: Option<&'a Holder>,
    ) -> impl Iterator<Item = (&'a Key, &'a LocalPod)> {
        self.pods.all.iter().filter(move |(key, pod)| {
            pod.stage == Stage::Bound && holder.is_none_or(|holder| holder.pod != **key)
        })
    }

    fn prefer_whole(
        &self,
        wanted: &AllocationRequest,
        holder: Option<&Holder>,
    ) -> Option<Vec<String>> {
        let devices: Vec<&Device> = self
            .hardware
            .devices
            .iter()
            .filter(|device| device.whole_resource() == wanted.resource)
            .collect();
        let among = |such: &dyn Fn(&Device) -> bool| {
            (0..devices.len())
                .filter(|&at| such(devices[at]))
                .collect::<Vec<_>>()
        };
        let (positions, must_include): (Vec<_>, _) = (
            devices.iter().map(|device| &device.position).collect(),
            among(&|device| wanted.must_include.contains(&device.id)),
        );
        // The kubelet's list can trail a cordon, a fault or a first share.
        let open = |device: &Device| {
            wanted.available.contains(&device.id)
                && self.off_offer(device).is_none()
                && self.is_open_to_plugin(device, wanted.resource)
        };
        let own = holder.and_then(|holder| self.pods.all.get(&holder.pod));
        let assigned = |device: &Device| {
            own.is_some_and(|pod| whole_gpus(&pod.assignment).any(|gpu| gpu == device.id))
        };
        let unpromised = |device: &Device| {
            self.nominated(holder)
                .all(|(_, pod)| noted_gpus(&pod.assignment).all(|gpu| gpu != device.id))
        };
        let fixed = |device: &Device| unpromised(device) && !self.has_other_uses(&device.id);
        let tiers: [&dyn Fn(&Device) -> bool; 4] = [&assigned, &fixed, &unpromised, &|_| true];
        let chosen = tiers.into_iter().find_map(|tier| {
            choice::choose(
                &positions,
                &among(&|device| open(device) && tier(device)),
                &must_include,
                wanted.size,
            )
        })?;
        Some(
            chosen
                .into_iter()
                .map(|at| devices[at].id.clone())
                .collect(),
        )
    }

    fn prefer_gpu(&self, wanted: &AllocationRequest, holder: Option<&Holder>) -> Option<String> {
        if let Some(id) = wanted.must_include.first() {
            return Some(device_of(id).into());
        }
        let shared = |gpu: &Device| {
            let sharing = self.sharing(&gpu.id).filter(|sharing| {
                sharing.resource == wanted.resource && self.off_offer(gpu).is_none()
            })?;
            self.is_open_to_plugin(gpu, wanted.resource)
                .then(|| SharedDevice {
                    units: sharing.units.into(),
                    idle: sharing.on_demand && !self.allocations.ledger.is_held(&gpu.id),
                    gpu: gpu.id.clone(),
                    resource: sharing.resource.clone(),
                    free_units: wanted
                        .available
                        .iter()
                        .filter(|id| device_of(id) == gpu.id)
                        .count() as u64,
                    free_containers: self
                        .free_clients(&gpu.id)
                        .map_or(u64::MAX, |free| free as u64),
                    max_per_container: sharing.max_per_container.into(),
                })
        };
        let shared_devices: Vec<SharedDevice> =
            self.hardware.devices.iter().filter_map(shared).collect();
        let has_room = |gpu: &&str| {
            shared_devices
                .iter()
                .any(|shared| shared.gpu == *gpu && shared.free_units >= wanted.size as u64)
        };
        let container = holder.map_or("", |holder| &holder.container);
        let mut requests = vec![DeviceRequest {
            container: container.into(),
            resource: wanted.resource.into(),
            units: wanted.size as u64,
            init: false,
        }];
        if let Some((holder, pod)) =
            holder.and_then(|holder| Some((holder, self.pods.all.get(&holder.pod)?)))
        {
            let own = self.allocations.ledger.holdings().iter().filter(|held| {
                held.resource == wanted.resource
                    && held.holder.as_ref().is_some_and(|h| h.uid == holder.uid)
            });
            let together = pod
                .requests
                .iter()
                .any(|request| request.init && request.resource == wanted.resource);
            let siblings = own
                .filter(|_| together)
                .filter_map(|held| held.ids.first())
                .map(|id| device_of(id));
            if let Some(gpu) = siblings
                .chain(pod.assignment.get(container).map(String::as_str))
                .find(has_room)
            {
                return Some(gpu.into());
            }
            requests = self
                .allocations
                .ledger
                .open_requests(&holder.pod, pod, wanted.resource)
                .into_iter()
                .cloned()
                .collect();
        }
        // Room that the scheduler has promised to pods on their way is the last to be used.
        let mut unpromised = shared_devices.clone();
        for (key, pod) in self.nominated(holder) {
            let open: Vec<DeviceRequest> = self
                .allocations
                .ledger
                .open_requests(key, pod, wanted.resource)
                .into_iter()
                .cloned()
                .collect();
            shares::take(&open, &pod.assignment, &mut unpromised);
        }
        [unpromised, shared_devices]
            .into_iter()
            .find_map(|mut shared_devices| {
                shares::place(&requests, &mut shared_devices)
                    .ok()?
                    .remove(container)
            })
    }

    /// A cordon only discourages, and a daemon that is down only delays the container's start.
    pub fn check_fit_for_use(&self, device: &Device) -> Result<(), String> {
        match self.off_offer(device) {
            Some(off) if off.extent != Extent::Withdrawn || off.reason == "Changing" => Err(
                format!("{} cannot be given out: {}", device.id, off.message),
            ),
            _ => Ok(()),
        }
    }

    /// The kubelet may pass over the advice, so every rule is checked here.
    pub fn grant(&self, name: &str, ids: &[String]) -> Result<Grant, String> {
        let distinct: BTreeSet<&String> = ids.iter().collect();
        if ids.is_empty() || distinct.len() < ids.len() {
            return Err(format!(
                "a request for {name} needs at least one ID, and none twice"
            ));
        }
        let unknown = |id: &str| format!("{id:?} is not a unit of {name} on this node");
        if name == resource::CHANNEL {
            let channels = self.units(name);
            return match ids
                .iter()
                .find(|id| channels.iter().all(|channel| channel.id != **id))
            {
                Some(id) => Err(unknown(id)),
                None => Ok(Grant::Channel {
                    in_clique: matches!(node_clique(&self.hardware.devices), Clique::Member(_)),
                }),
            };
        }
        let mut devices: Vec<Device> = Vec::new();
        for id in ids {
            let device = self.device(device_of(id)).ok_or_else(|| unknown(id))?;
            let unit = Slot::in_id(id).map_or_else(|| id.clone(), |(gpu, slot)| slot.id_on(gpu));
            if !self.has_unit(device, name, &unit) {
                return Err(unknown(id));
            }
            if self.allocations.ledger.is_claimed(&device.id) {
                return Err(format!(
                    "a resource claim has just taken GPU {}: {ADVICE}",
                    device.index
                ));
            }
            if self.is_spoken_for(&device.id, name) {
                return Err(format!(
                    "another pod has just taken GPU {} in its other form: {ADVICE}",
                    device.index
                ));
            }
            self.check_fit_for_use(device)?;
            if !devices.contains(device) {
                devices.push(device.clone());
            }
        }
        devices.sort_by_key(|device| device.index);
        match devices.iter().filter(|device| self.is_mig(device)).count() {
            0 => {}
            all if all == devices.len() => {
                return self.grant_instances(&devices, ids).map(Grant::Instances);
            }
            _ => {
                return Err(format!(
                    "the node's {name} are changing between whole GPUs and MIG instances: create this pod again"
                ));
            }
        }
        let Some(sharing) = devices
            .iter()
            .find_map(|device| self.sharing(&device.id))
            .filter(|sharing| sharing.resource == name)
        else {
            let all = devices.len()
                == self
                    .hardware
                    .devices
                    .iter()
                    .filter(|device| device.whole_resource() == name)
                    .count();
            return Ok(Grant::Whole { devices, all });
        };
        self.grant_shares(devices, sharing, ids)
    }

    fn grant_shares(
        &self,
        devices: Vec<Device>,
        sharing: &SharingConfig,
        ids: &[String],
    ) -> Result<Grant, String> {
        let (name, units) = (&sharing.resource, count(ids.len()));
        let limit = devices
            .iter()
            .filter_map(|gpu| Some(self.sharing(&gpu.id)?.max_per_container))
            .max()
            .unwrap_or(0);
        if units > limit {
            return Err(format!(
                "a container may take at most {limit} of {name} here, and this one asks for {units}"
            ));
        }
        let [gpu] = <[Device; 1]>::try_from(devices).map_err(|gpus| {
            let spread = list_of(gpus.iter().map(|gpu| gpu.index));
            format!("a container's {units} of {name} must be on one GPU, and they are free only across GPUs {spread}: {ADVICE}")
        })?;
        let reuses = self
            .allocations
            .ledger
            .on(&gpu.id)
            .any(|holding| ids.iter().any(|id| holding.ids.contains(id)));
        if self.free_clients(&gpu.id) == Some(0) && !reuses {
            return Err(format!(
                "GPU {} has as many containers as MPS allows: {ADVICE}",
                gpu.index
            ));
        }
        Ok(Grant::Shares {
            gpu: Box::new(gpu),
            sharing: sharing.clone(),
            units,
        })
    }
}

#[cfg(test)]
mod tests;

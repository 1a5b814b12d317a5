//! The GPUs that Oarlock's own agent offers to claims. One GPU can be several devices, and a resource of the device
//! plugin too. No slice can say that, so the allocator learns it from here.

use std::collections::BTreeMap;
use std::str::FromStr;

use k8s_openapi::api::resource::v1 as api;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::allocation::Allocation;
use super::device::{PoolKey, Slice};
use crate::api::mig::{Profile, Slot, profile_of};
use crate::api::names::dra::GPU_DRIVER;
use crate::api::node_devices::{
    CORDONED, DeviceStatus, DraForm, DraOffer, Health, NodeDevicesStatus,
};

use crate::model::mig::Room;

/// More than any rule makes of one GPU. It bounds what a false status can cost.
const MOST_SHARES: u32 = 1024;

/// A whole GPU and a MIG instance have the names that NVIDIA's driver gives them. A share has its number after its GPU's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceName {
    pub minor: u32,
    pub part: Part,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Whole,
    Share(u32),
    Instance(Slot),
}

impl FromStr for DeviceName {
    type Err = ();

    fn from_str(name: &str) -> Result<Self, ()> {
        let rest = name.strip_prefix("gpu-").ok_or(())?;
        let words: Vec<&str> = rest.split('-').collect();
        let number = |word: &str| word.parse().map_err(drop);
        let part = match words[1..] {
            [] => Part::Whole,
            ["share", share] => Part::Share(number(share)?),
            ["mig", _, .., profile, start] => Part::Instance(Slot {
                profile: number(profile)?,
                start: number(start)?,
            }),
            _ => return Err(()),
        };
        let minor = number(words[0])?;
        Ok(Self { minor, part })
    }
}

impl DeviceName {
    /// `profiles` are those of its GPU.
    fn text(self, profiles: &[Profile]) -> String {
        match self.part {
            Part::Whole => format!("gpu-{}", self.minor),
            Part::Share(share) => format!("gpu-{}-share-{share}", self.minor),
            Part::Instance(slot) => {
                let profile = profile_of(profiles, slot).map_or("", |own| &own.name);
                let label = profile.replace('.', "").replace('+', "-");
                format!("gpu-{}-mig-{label}-{slot}", self.minor)
            }
        }
    }

    pub fn is_share(self) -> bool {
        matches!(self.part, Part::Share(_))
    }

    pub fn instance(self) -> Option<Slot> {
        match self.part {
            Part::Instance(slot) => Some(slot),
            _ => None,
        }
    }

    /// `None` for a device that is not of this node's GPUs.
    pub fn on(node: &str, pool: &PoolKey, device: &str) -> Option<Self> {
        (&*pool.driver == GPU_DRIVER && &*pool.name == node).then(|| device.parse().ok())?
    }

    /// Those that the allocation holds there.
    pub fn held_by(allocation: &Allocation, node: &str) -> impl Iterator<Item = Self> {
        let grants = allocation.grants.iter().filter(|grant| !grant.is_admin);
        grants.filter_map(move |grant| Self::on(node, &grant.pool, &grant.device))
    }
}

pub fn pool_of(node: &str) -> PoolKey {
    PoolKey {
        driver: GPU_DRIVER.into(),
        name: node.into(),
    }
}

/// The devices of one form of the GPU with this minor number and these MIG profiles.
pub fn devices_in(
    form: &DraForm,
    minor: u32,
    profiles: &[Profile],
) -> Vec<(DeviceName, api::Device)> {
    let parts: Vec<Part> = match (form.shares, &form.instances[..]) {
        (Some(shares), _) => (0..shares.min(MOST_SHARES)).map(Part::Share).collect(),
        (None, []) => vec![Part::Whole],
        (None, slots) => slots.iter().copied().map(Part::Instance).collect(),
    };
    let profile = form
        .instances
        .first()
        .and_then(|slot| profile_of(profiles, *slot));
    let counts = profile.into_iter().flat_map(|own| {
        [
            ("multiprocessors", own.multiprocessors),
            ("copyEngines", own.engines.copy),
            ("decoders", own.engines.decoder),
            ("encoders", own.engines.encoder),
            ("jpegEngines", own.engines.jpeg),
            ("ofaEngines", own.engines.ofa),
        ]
    });
    let memory = form.memory_mib.map(|mib| ("memory", format!("{mib}Mi")));
    let amounts = counts
        .map(|(name, own)| (name, own.to_string()))
        .chain(memory);
    let entry = |(name, amount): (&str, String)| {
        let capacity = api::DeviceCapacity {
            value: Quantity(amount),
            request_policy: None,
        };
        (name.to_owned(), capacity)
    };
    let capacity: BTreeMap<_, _> = amounts.map(entry).collect();
    let device = |part| {
        let name = DeviceName { minor, part };
        let device = api::Device {
            name: name.text(profiles),
            attributes: Some(form.attributes.clone()),
            capacity: (!capacity.is_empty()).then(|| capacity.clone()),
            ..api::Device::default()
        };
        (name, device)
    };
    parts.into_iter().map(device).collect()
}

/// Each GPU that the agent offers to claims, with its MIG profiles. The node's catalogue depends on nothing else.
pub fn offered_forms(
    agent: &NodeDevicesStatus,
) -> impl Iterator<Item = (DraOffer, &[DraForm], &[Profile])> {
    let gpus = agent
        .devices
        .iter()
        .filter(|_| agent.has_driver(GPU_DRIVER));
    gpus.filter_map(|gpu| Some((gpu.dra?, &gpu.dra_forms[..], gpu.profiles())))
}

/// What the node's slices would list of the GPUs that pods can take in another way, if all were idle. A claim can
/// preempt for these devices, or wait its turn for them, while no slice has them.
pub fn catalogue(node: &str, agent: &NodeDevicesStatus) -> Option<Slice> {
    let devices: Vec<_> = offered_forms(agent)
        .flat_map(|(dra, forms, profiles)| {
            forms
                .iter()
                .flat_map(move |form| devices_in(form, dra.minor, profiles))
        })
        .map(|(_, device)| device)
        .collect();
    if devices.is_empty() {
        return None;
    }
    let spec = api::ResourceSliceSpec {
        driver: GPU_DRIVER.into(),
        node_name: Some(node.into()),
        pool: api::ResourcePool {
            name: node.into(),
            ..api::ResourcePool::default()
        },
        devices: Some(devices),
        ..api::ResourceSliceSpec::default()
    };
    Some(Slice {
        is_catalogue: true,
        ..Slice::of(api::ResourceSlice {
            spec,
            ..api::ResourceSlice::default()
        })
    })
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnGpu {
    pub id: String,
    pub minor: u32,
    /// Where it is among the node's positions.
    pub at: usize,
    pub is_on_both_paths: bool,
    pub is_on_demand: bool,
    /// It has a fault or a cordon, so not even a claim that has it may bring a new pod.
    is_out_of_service: bool,
    /// The same, for single instances.
    failed: Vec<Slot>,
    /// Set for a GPU in MIG mode.
    pub room: Option<Room>,
    pub usage: Usage,
    /// The most shares that one claim may have.
    pub most_shares: u32,
    /// How many more claims its MPS daemon can take.
    pub free_clients: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Idle,
    Whole,
    Shares,
    Instances,
    /// The device plugin has it, or it takes no new pods.
    Closed,
}

impl OwnGpu {
    pub fn of((at, device): (usize, &DeviceStatus)) -> Option<Self> {
        let dra = device.dra?;
        let mut offers = device.offers.iter();
        let shares = offers.find(|offer| offer.max_per_container.is_some());
        Some(Self {
            id: device.id.clone(),
            minor: dra.minor,
            at,
            is_on_both_paths: dra.offer_as.has_plugin(),
            is_on_demand: device.on_demand || device.is_cut_on_demand(),
            failed: device
                .instance_faults()
                .iter()
                .map(|own| own.slot)
                .collect(),
            room: Room::of(device),
            is_out_of_service: device.health != Health::Healthy
                || device.reason.as_deref() == Some(CORDONED),
            usage: if device.offers.is_empty() {
                Usage::Closed
            } else {
                Usage::Idle
            },
            most_shares: shares.and_then(|own| own.max_per_container).unwrap_or(0),
            free_clients: shares
                .and_then(|own| own.max_containers)
                .unwrap_or(u32::MAX),
        })
    }

    pub fn is_in_service(&self, name: DeviceName) -> bool {
        let has_failed = name
            .instance()
            .is_some_and(|slot| self.failed.contains(&slot));
        self.minor == name.minor && !self.is_out_of_service && !has_failed
    }

    pub fn admits(&self, part: Part) -> bool {
        match (self.usage, part) {
            (Usage::Idle, Part::Whole) => self.room.is_none(),
            (Usage::Idle | Usage::Shares, Part::Share(_)) => self.free_clients > 0,
            (Usage::Idle | Usage::Instances, Part::Instance(slot)) => {
                self.room.as_ref().is_some_and(|room| room.is_free(slot))
            }
            _ => false,
        }
    }

    pub fn claim(&mut self, part: Part) {
        if let (Some(room), Part::Instance(slot)) = (&mut self.room, part) {
            room.take(slot);
        }
        self.usage = match (self.usage, part) {
            (Usage::Idle | Usage::Shares, Part::Share(_)) => Usage::Shares,
            (Usage::Idle | Usage::Whole, Part::Whole) => Usage::Whole,
            (Usage::Idle | Usage::Instances, Part::Instance(_)) => Usage::Instances,
            _ => Usage::Closed,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::mig::tests::h100;

    #[test]
    fn a_name_reads_back_and_no_other_passes_for_one() {
        let instance = |profile| Part::Instance(Slot { profile, start: 4 });
        for (part, text) in [
            (Part::Whole, "gpu-7"),
            (Part::Share(78), "gpu-7-share-78"),
            (instance(19), "gpu-7-mig-1g10gb-19-4"),
            (instance(20), "gpu-7-mig-1g10gb-me-20-4"),
        ] {
            let name = DeviceName { minor: 7, part };
            assert_eq!((&*name.text(&h100()), text.parse()), (text, Ok(name)));
        }
        for other in [
            "gpu-",
            "gpu-0-mig-19-0",
            "gpu-vfio-0",
            "gpu-1-share-",
            "channel-0",
        ] {
            assert_eq!(other.parse::<DeviceName>(), Err(()), "{other}");
        }
    }
}

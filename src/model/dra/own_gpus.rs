//! The GPUs that Oarlock's own agent offers to claims. One GPU can be several devices, and a resource of the device
//! plugin too. No slice can say that, so the allocator learns it from here.

use std::fmt;
use std::str::FromStr;

use k8s_openapi::api::resource::v1 as api;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::allocation::Allocation;
use super::device::{PoolKey, Slice};
use crate::api::names::dra::GPU_DRIVER;
use crate::api::node_devices::{
    CORDONED, DeviceStatus, DraForm, DraOffer, Health, NodeDevicesStatus,
};

/// More than any rule makes of one GPU. It bounds what a false status can cost.
const MOST_SHARES: u32 = 1024;

/// A whole GPU has the name that NVIDIA's driver gives it, and a share its number after that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceName {
    pub minor: u32,
    pub share: Option<u32>,
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.share {
            Some(share) => write!(f, "gpu-{}-share-{share}", self.minor),
            None => write!(f, "gpu-{}", self.minor),
        }
    }
}

impl FromStr for DeviceName {
    type Err = ();

    fn from_str(name: &str) -> Result<Self, ()> {
        let rest = name.strip_prefix("gpu-").ok_or(())?;
        let (minor, share) = match rest.split_once("-share-") {
            Some((minor, share)) => (minor, Some(share.parse().map_err(drop)?)),
            None => (rest, None),
        };
        let minor = minor.parse().map_err(drop)?;
        Ok(Self { minor, share })
    }
}

impl DeviceName {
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

/// The devices of one form of the GPU with this minor number.
pub fn devices_in(form: &DraForm, minor: u32) -> impl Iterator<Item = (DeviceName, api::Device)> {
    let capacity = |mib| api::DeviceCapacity {
        value: Quantity(format!("{mib}Mi")),
        request_policy: None,
    };
    (0..form.shares.unwrap_or(1).min(MOST_SHARES)).map(move |unit| {
        let name = DeviceName {
            minor,
            share: form.shares.map(|_| unit),
        };
        let device = api::Device {
            name: name.to_string(),
            attributes: Some(form.attributes.clone()),
            capacity: form
                .memory_mib
                .map(|mib| [("memory".into(), capacity(mib))].into()),
            ..api::Device::default()
        };
        (name, device)
    })
}

/// Each GPU that the agent offers to claims. The node's catalogue depends on nothing else.
pub fn offered_forms(agent: &NodeDevicesStatus) -> impl Iterator<Item = (DraOffer, &[DraForm])> {
    let gpus = agent
        .devices
        .iter()
        .filter(|_| agent.has_driver(GPU_DRIVER));
    gpus.filter_map(|gpu| Some((gpu.dra?, &gpu.dra_forms[..])))
}

/// What the node's slices would list of the GPUs that pods can take in another way, if all were idle. A claim can
/// preempt for these devices, or wait its turn for them, while no slice has them.
pub fn catalogue(node: &str, agent: &NodeDevicesStatus) -> Option<Slice> {
    let devices: Vec<_> = offered_forms(agent)
        .flat_map(|(dra, forms)| {
            forms
                .iter()
                .flat_map(move |form| devices_in(form, dra.minor))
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
    pub is_out_of_service: bool,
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
            is_on_demand: device.on_demand,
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

    pub fn admits(&self, is_share: bool) -> bool {
        match self.usage {
            Usage::Idle => !is_share || self.free_clients > 0,
            Usage::Shares => is_share && self.free_clients > 0,
            Usage::Whole | Usage::Closed => false,
        }
    }

    pub fn claim(&mut self, is_share: bool) {
        self.usage = match (self.usage, is_share) {
            (Usage::Idle | Usage::Shares, true) => Usage::Shares,
            (Usage::Idle | Usage::Whole, false) => Usage::Whole,
            _ => Usage::Closed,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_reads_back_and_no_other_passes_for_one() {
        for share in [None, Some(0), Some(78)] {
            let name = DeviceName { minor: 7, share };
            assert_eq!(name.to_string().parse(), Ok(name));
        }
        for other in [
            "gpu-",
            "gpu-0-mig-1g5gb-19-0",
            "gpu-vfio-0",
            "gpu-1-share-",
            "channel-0",
        ] {
            assert_eq!(other.parse::<DeviceName>(), Err(()), "{other}");
        }
    }
}

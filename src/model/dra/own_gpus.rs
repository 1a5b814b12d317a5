//! The GPUs that Oarlock's own agent offers to claims. One GPU can be several devices, and a resource of the device
//! plugin too. No slice can say that, so the allocator learns it from here.

use std::fmt;
use std::str::FromStr;

use super::allocation::Allocation;
use super::device::PoolKey;
use crate::api::names::dra::GPU_DRIVER;
use crate::api::node_devices::DeviceStatus;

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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnGpu {
    pub id: String,
    pub minor: u32,
    /// Where it is among the node's positions.
    pub at: usize,
    pub is_on_both_paths: bool,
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
            Usage::Idle => true,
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

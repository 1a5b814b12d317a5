//! The devices that the driver no longer shows. They stay in the node's count, as unhealthy ones.

use std::collections::BTreeSet;

use crate::agent::ledger::device_of;
use crate::agent::state::State;
use crate::api::condition::Reason;
use crate::api::names::resource::CHANNEL;
use crate::api::node_devices::Vendor;
use crate::vendors::{self, Device, Fault};

/// A device as the status and the metrics list it.
pub struct Listed {
    pub device: Device,
    pub fault: Option<Fault>,
    pub has_vanished: bool,
}

impl State {
    /// Devices that this node had, or that a pod holds, and that the driver no longer shows.
    pub fn vanished(&self) -> BTreeSet<&str> {
        let holdings = self.allocations.ledger.holdings().iter();
        let held = holdings
            .filter(|holding| holding.resource != CHANNEL)
            .flat_map(|holding| holding.ids.iter().map(|id| device_of(id)));
        let known = self.hardware.health.known.iter().map(String::as_str);
        let all = known.chain(held);
        all.filter(|id| self.device(id).is_none()).collect()
    }

    /// The devices that are there, and after them those that have vanished.
    pub fn listed_devices(&self) -> Vec<Listed> {
        let health = &self.hardware.health;
        let present = self.hardware.devices.iter().map(|device| Listed {
            device: device.clone(),
            fault: health.fault(&device.id).cloned(),
            has_vanished: false,
        });
        let mut listed: Vec<Listed> = present.collect();
        for id in self.vanished() {
            let device = health.last_seen(id).cloned().unwrap_or_else(|| Device {
                id: id.into(),
                index: listed
                    .iter()
                    .map(|own| own.device.index + 1)
                    .max()
                    .unwrap_or(0),
                vendor: vendors::of_id(id),
                ..Device::default()
            });
            let Some(absence) = self.absence(device.vendor) else {
                continue;
            };
            // One that cannot say who it is, at the same index, is taken to be the same device. 0.1.0 kept no index.
            let is_its_shadow = |own: &Listed| {
                !own.has_vanished
                    && !own.device.is_identified()
                    && own.device.vendor == device.vendor
                    && (own.device.index == device.index || health.last_seen(id).is_none())
            };
            let shadow = listed.iter().position(is_its_shadow);
            let of_its_shadow = shadow.and_then(|at| listed.remove(at).fault);
            let fatal = health.fault(id).filter(|fault| fault.fatal).cloned();
            listed.push(Listed {
                fault: fatal.or(of_its_shadow).or(Some(absence)),
                has_vanished: true,
                device,
            });
        }
        listed
    }

    /// `None` while the agent has not looked. Where all of a vendor's devices have gone, its driver may only be late.
    fn absence(&self, vendor: Vendor) -> Option<Fault> {
        let mut devices = self.hardware.devices.iter();
        let has_others = devices.any(|own| own.vendor == vendor);
        if !self.hardware.discovered || !has_others && self.orders.pause().is_some() {
            return None;
        }
        let may_be_unidentified = self
            .hardware
            .devices
            .iter()
            .any(|own| own.vendor == vendor && !own.is_identified());
        let (reason, message) = if has_others {
            let remedy = "oarlock clear-fault forgets it";
            (
                Reason::DeviceVanished,
                format!("the driver no longer shows it; {remedy}"),
            )
        } else {
            (
                Reason::NoDevices,
                "the driver is not loaded, or shows no device".into(),
            )
        };
        Some(Fault {
            reason: reason.name(),
            message,
            fatal: has_others && !may_be_unidentified,
        })
    }
}

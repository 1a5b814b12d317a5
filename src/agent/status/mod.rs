//! The NodeDevices status that the agent's state comes to.

mod conditions;
mod devices;

use k8s_openapi::jiff::Timestamp;

use super::fabric::own_peer;
use super::state::{Readiness, State};
use crate::api::node_devices::{FabricStatus, Health, NodeDevicesStatus, Vendor};

impl State {
    pub fn status(
        &self,
        previous: Option<&NodeDevicesStatus>,
        now: Timestamp,
    ) -> NodeDevicesStatus {
        let listed = self.listed_devices().into_iter();
        let mut devices: Vec<_> = listed.map(|own| self.listed_status(own)).collect();
        // The last word on a GPU's instances holds until the driver tells them again, so that the Node keeps its labels.
        for old in previous
            .iter()
            .flat_map(|own| &own.devices)
            .filter(|own| own.mig.is_some())
        {
            let is_mig = self.device(&old.id).is_some_and(|own| self.is_mig(own));
            if let Some(new) = devices
                .iter_mut()
                .find(|own| is_mig && own.id == old.id && own.mig.is_none())
            {
                new.mig.clone_from(&old.mig);
            }
        }
        let healthy = devices
            .iter()
            .filter(|device| device.health == Health::Healthy)
            .count();
        // A resource that has lost its last device is still served, as an empty list.
        let mut resources = self.resources();
        resources.extend(
            self.links
                .keys()
                .map(String::as_str)
                .filter(|name| !self.is_contested(name)),
        );
        NodeDevicesStatus {
            observed_generation: self.orders.generation,
            healthy: format!("{healthy}/{}", devices.len()),
            nvidia_driver_version: self.hardware.nvidia_version.clone().or_else(|| {
                previous
                    .filter(|_| self.hardware.is_awaited(Vendor::Nvidia))?
                    .nvidia_driver_version
                    .clone()
            }),
            mig_capable: self.hardware.devices.iter().any(|own| own.mig_capable),
            resources: resources.into_iter().map(String::from).collect(),
            drivers: self.served_drivers(previous.map_or(&[], |status| &status.drivers)),
            devices,
            fabric: self.fabric_status(previous.and_then(|status| status.fabric.as_ref())),
            audited: self
                .audit
                .audited
                .clone()
                .or_else(|| previous?.audited.clone()),
            conditions: self.conditions(previous, now),
        }
    }

    fn fabric_status(&self, previous: Option<&FabricStatus>) -> Option<FabricStatus> {
        // A member must not change cliques, and so its index, because its driver is not up yet.
        let clique_id = self
            .own_clique()
            .or_else(|| Some(previous?.clique_id.clone()))?;
        let imex = self.domain.fabric.as_ref().map(|_| &self.domain.imex);
        // The operator hears of a new address first.
        let own = self.domain.fabric.as_ref().and_then(own_peer);
        Some(FabricStatus {
            ip_address: own.map(|own| own.ip_address).or(self.orders.address),
            domain_uid: self
                .domain
                .fabric
                .as_ref()
                .map(|fabric| fabric.domain_uid.clone()),
            ready: imex == Some(&Readiness::Ready)
                && self
                    .domain
                    .fabric
                    .as_ref()
                    .is_some_and(|fabric| fabric.clique_id == clique_id),
            message: match imex {
                Some(Readiness::Failing(why)) => Some(why.clone()),
                Some(_) => None,
                None => self.domain.imex_failure.clone(),
            },
            unreachable: self.domain.unreachable.clone(),
            held: self.fabric_is_held(),
            clique_id,
        })
    }
}

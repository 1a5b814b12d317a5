//! Each device's entry in the status: what it is, what it offers, and who holds it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::agent::devices::idle;
use crate::agent::devices::vanished::Listed;
use crate::agent::ledger::Driver;
use crate::agent::state::State;
use crate::api::mig::Slot;
use crate::api::node_devices::{Allocation, DeviceStatus, DraOffer, Health, Offer};
use crate::model::count;
use crate::vendors::Device;

impl State {
    pub(super) fn listed_status(
        &self,
        Listed {
            device,
            fault,
            has_vanished,
        }: Listed,
    ) -> DeviceStatus {
        let status = self.device_status(&device);
        match fault {
            Some(fault) if has_vanished => DeviceStatus {
                health: Health::Unhealthy,
                reason: Some(fault.reason),
                message: Some(fault.message),
                fatal: Some(fault.fatal),
                vanished: true,
                on_demand: false,
                dra: None,
                dra_forms: Vec::new(),
                offers: Vec::new(),
                dormant_offer: None,
                idle_since: None,
                ..status
            },
            _ => status,
        }
    }

    fn device_status(&self, device: &Device) -> DeviceStatus {
        let (sharing, off) = (self.sharing(&device.id), self.off_offer(device));
        let offers = self
            .forms(device)
            .into_iter()
            .filter(|_| off.is_none() && !self.is_mig(device))
            .map(|(resource, ids)| {
                let sharing = sharing.filter(|sharing| sharing.resource == resource);
                Offer {
                    resource: resource.into(),
                    units: count(ids.len()),
                    max_per_container: sharing.map(|sharing| sharing.max_per_container),
                    max_containers: sharing
                        .and_then(|sharing| Some(sharing.mps.as_ref()?.max_clients))
                        .filter(|cap| (*cap as usize) < ids.len()),
                }
            });
        let (mut dormant, mut offers): (Vec<_>, Vec<_>) =
            offers.partition(|offer| self.is_spoken_for(&device.id, &offer.resource));
        let mig = self.mig_status(device);
        if let Some(mig) = mig.as_ref().filter(|_| off.is_none()) {
            offers = self.instance_offers(&device.id, mig);
        }
        let leaves_its_slice = self.has_other_uses(&device.id) || self.is_cut_on_demand(&device.id);
        let (allocations, offer_as) = (self.allocations_on(&device.id), self.offer_as(device));
        let fault = self.hardware.health.fault(&device.id);
        let idle = self
            .hardware
            .idle
            .get(&device.id)
            .filter(|own| fault.is_none() && own.holds_for(&idle::holders(self, &device.id)));
        DeviceStatus {
            fatal: fault.map(|own| own.fatal),
            vanished: false,
            idle_since: idle.map(|own| Time(own.since)),
            awaits_change: self.awaits_change(&device.id) && !allocations.is_empty(),
            id: device.id.clone(),
            index: device.index,
            vendor: device.vendor,
            product: device.product.clone(),
            memory_mib: device.memory_mib,
            numa_node: device.position.numa,
            amd: device.amd.clone(),
            wiring: self
                .hardware
                .devices
                .iter()
                .any(|gpu| self.is_on_demand(&gpu.id) || self.offer_as(gpu).has_claims())
                .then(|| Box::new(device.position.wiring())),
            compute_capability: device
                .compute_capability
                .map(|(major, minor)| format!("{major}.{minor}")),
            health: if fault.is_some() {
                Health::Unhealthy
            } else {
                Health::Healthy
            },
            injection: self
                .injection
                .get(&device.id)
                .and_then(|found| found.as_ref().ok()?.first().copied()),
            strategy: self.division(&device.id).strategy(),
            mig: mig.map(Box::new),
            on_demand: self.is_on_demand(&device.id),
            dra: offer_as.has_claims().then_some(DraOffer {
                offer_as,
                minor: device.minor,
            }),
            dra_forms: if leaves_its_slice && self.is_publishing(Driver::Gpu) {
                self.dra_forms(device)
            } else {
                Vec::new()
            },
            offers,
            dormant_offer: dormant.pop(),
            allocations,
            reason: off.as_ref().map(|off| off.reason.clone()),
            message: off.map(|off| off.message),
        }
    }

    fn allocations_on(&self, device: &str) -> Vec<Allocation> {
        let mut allocations = Vec::new();
        for holding in self.allocations.ledger.on(device) {
            let slots = holding.ids.iter().filter_map(|id| Slot::in_id(id));
            let unknown = Allocation {
                instances: slots
                    .filter(|(gpu, _)| *gpu == device)
                    .map(|(_, slot)| slot)
                    .collect(),
                pod: String::new(),
                pod_uid: None,
                container: String::new(),
                resource: holding.resource.clone(),
                units: count(holding.units_on(device)),
                claim: holding.claim.as_ref().map(|claim| claim.key.name.clone()),
            };
            let holders = self.holders_of(holding);
            allocations.extend(holders.is_empty().then(|| unknown.clone()));
            allocations.extend(holders.into_iter().map(|holder| Allocation {
                pod: holder.pod.to_string(),
                pod_uid: holder.uid,
                container: holder.container,
                ..unknown.clone()
            }));
        }
        allocations.sort_by(|a, b| {
            (&a.pod, &a.container, &a.claim).cmp(&(&b.pod, &b.container, &b.claim))
        });
        allocations
    }
}

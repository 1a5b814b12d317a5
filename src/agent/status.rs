//! The NodeDevices status that the agent's state comes to.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

use crate::vendors::Device;

use super::devices::idle;
use super::devices::vanished::Listed;
use super::ledger::Driver;
use super::orders::Mode;
use super::plugin::registration::Link;
use super::sharing::GpuRecord;
use super::state::{Readiness, State};
use crate::api::condition::{CLAIMS, CONFIGURED, CONSISTENT, Cause, Conditions, READY, Reason};
use crate::api::mig::Slot;
use crate::api::node_devices::{
    Allocation, DeviceStatus, DraOffer, FabricStatus, Health, NodeDevicesStatus, Offer, Vendor,
};
use crate::model::{count, list_of};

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
        let conditions = Conditions {
            previous: previous
                .map(|status| &status.conditions[..])
                .unwrap_or_default(),
            generation: self.orders.generation,
            now,
        };
        let condition = |kind, problem: Option<Cause>, reason: Reason, message: &str| {
            conditions.make(
                kind,
                problem.is_none(),
                problem.unwrap_or_else(|| reason.because(message)),
            )
        };
        let mut wanted = Driver::ALL
            .into_iter()
            .filter(|driver| self.wants(*driver))
            .peekable();
        let claims = wanted.peek().is_some().then(|| {
            let problem = wanted.find_map(|driver| self.why_not_serving(driver));
            condition(
                CLAIMS,
                problem,
                Reason::Serving,
                "the drivers are registered, and their devices published",
            )
        });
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
            conditions: [
                condition(
                    READY,
                    self.why_not_ready(),
                    Reason::Serving,
                    "the kubelet is served",
                ),
                condition(
                    CONFIGURED,
                    self.why_not_configured(),
                    Reason::Applied,
                    "the sharing rules are in force",
                ),
                condition(
                    CONSISTENT,
                    self.why_not_consistent(),
                    Reason::Agreed,
                    "the ledger, the kubelet, the pods and the hardware agree",
                ),
            ]
            .into_iter()
            .chain(claims)
            .collect(),
        }
    }

    fn listed_status(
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

    fn fabric_status(&self, previous: Option<&FabricStatus>) -> Option<FabricStatus> {
        // A member must not change cliques, and so its index, because its driver is not up yet.
        let clique_id = self
            .own_clique()
            .or_else(|| Some(previous?.clique_id.clone()))?;
        let imex = self.domain.fabric.as_ref().map(|_| &self.domain.imex);
        // The operator hears of a new address first.
        let own = self
            .domain
            .fabric
            .as_ref()
            .and_then(|fabric| fabric.peers.iter().find(|peer| peer.index == fabric.index));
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

    /// All that can be given back has been.
    pub fn is_released(&self) -> bool {
        let done = |(gpu, record): (&String, &GpuRecord)| {
            let in_use = self.allocations.ledger.is_held(gpu);
            self.device(gpu).is_none()
                || self.awaited_reset(gpu).is_some()
                || (in_use
                    && (self.orders.mode == Mode::Releasing || record.original_mode.is_none()))
        };
        self.orders.mode != Mode::Serving
            && self.shared.records.iter().all(done)
            && (self.domain.fabric.is_none() || self.fabric_in_use())
    }

    fn why_not_ready(&self) -> Option<Cause> {
        if self.is_released() && self.orders.mode == Mode::Leaving {
            return Some(
                Reason::Left
                    .because("every compute mode is restored, and the daemons end with the keeper"),
            );
        }
        if self.is_released() {
            return Some(
                Reason::Released
                    .because("idle daemons are stopped and their compute modes restored"),
            );
        }
        if self.orders.mode != Mode::Serving || self.orders.stopping {
            return Some(Reason::AgentStopping.because("the agent is stopping"));
        }
        if let Some(cause) = self.why_suspended() {
            return Some(cause);
        }
        let resources = self.resources();
        if resources
            .iter()
            .all(|name| *name == crate::api::names::resource::CHANNEL)
        {
            let mut rivals = self
                .hardware
                .devices
                .iter()
                .filter_map(|device| self.rival(device.vendor));
            if let Some(socket) = rivals.next() {
                return Some(Reason::RivalPlugin.because(format!(
                    "another device plugin serves this node, at {socket}; Oarlock takes over once it has gone"
                )));
            }
        }
        if resources.is_empty() && !self.wants(Driver::Gpu) {
            let problem = self.hardware.driver_problems.values().next().map_or(
                "no NVIDIA, AMD or Gaudi device can be offered yet",
                String::as_str,
            );
            return Some(Reason::NoDevices.because(problem));
        }
        if !self.are_injections_known() {
            return Some(Reason::Starting.because("checking how containers can get the devices"));
        }
        if self.injection.values().all(Result::is_err)
            && let Some(Err(cause)) = self.injection.values().next()
        {
            return Some(cause.clone());
        }
        resources
            .into_iter()
            .find_map(|name| match self.links.get(name) {
                Some(Link::Serving) => None,
                Some(Link::Down(why)) => {
                    Some(Reason::NotRegistered.because(format!("{name}: {why}")))
                }
                _ => Some(Reason::Starting.because("registering with the kubelet")),
            })
    }

    fn why_not_configured(&self) -> Option<Cause> {
        let invalid = self.wanted_splits().map_or_else(Some, |outcomes| {
            outcomes
                .into_iter()
                .find_map(|(gpu, own)| self.checked(gpu, own).err())
        });
        if let Some(why) = invalid {
            return Some(Reason::InvalidRule.because(why));
        }
        let unsettled =
            |gpu: &&Device| self.pending_division(&gpu.id).is_some() || self.has_leftovers(&gpu.id);
        let pending: Vec<&Device> = self.hardware.devices.iter().filter(unsettled).collect();
        let failure = pending.iter().find_map(|gpu| {
            let (failed, why) = self.shared.activity.get(&gpu.id)?.failure.as_ref()?;
            let current = self
                .pending_division(&gpu.id)
                .is_none_or(|wanted| wanted == *failed);
            let reason = match self.awaited_reset(&gpu.id) {
                Some(_) => Reason::ResetRequired,
                None => Reason::ApplyFailed,
            };
            current.then(|| reason.because(format!("GPU {}: {why}", gpu.index)))
        });
        let failure = failure.or_else(|| {
            self.hardware.devices.iter().find_map(|gpu| {
                let why = self.why_uncut(&gpu.id)?;
                Some(Reason::ApplyFailed.because(format!("GPU {}: {why}", gpu.index)))
            })
        });
        let obstacle = if self.rival(Vendor::Nvidia).is_some() {
            "the other device plugin has gone"
        } else if self.why_suspended().is_some() {
            "the driver is back"
        } else if self.allocations.synced {
            "no pod holds them"
        } else {
            "the kubelet has said who holds them"
        };
        let indices = list_of(pending.iter().map(|gpu| gpu.index));
        // A rule that offers GPUs to claims is in force only while those can have them.
        let driver = self
            .wants(Driver::Gpu)
            .then(|| self.why_not_serving(Driver::Gpu))
            .flatten();
        let driver = driver.map(|cause| match cause.reason {
            Reason::Starting => cause,
            _ => Reason::ApplyFailed.because(cause.message),
        });
        failure.or(driver).or_else(|| {
            (!pending.is_empty())
                .then(|| Reason::Draining.because(format!("GPUs {indices} change once {obstacle}")))
        })
    }

    fn why_not_consistent(&self) -> Option<Cause> {
        let gone = "the driver no longer shows";
        let findings = [
            (
                Reason::DeviceVanished,
                self.vanished()
                    .into_iter()
                    .map(|id| format!("{gone} {id} (oarlock.dev/clear-faults forgets it)"))
                    .collect(),
            ),
            (
                Reason::UnknownHolder,
                self.allocations
                    .unknown_holders
                    .iter()
                    .map(|held| format!("{held}, and is not in the API"))
                    .collect(),
            ),
            (Reason::StateLost, self.audit.losses.clone()),
        ];
        let found = findings
            .into_iter()
            .filter(|(_, items): &(_, Vec<String>)| !items.is_empty());
        let mut causes = found
            .map(|(reason, items)| reason.because(list_of(items)))
            .chain(self.audit.finding.clone());
        let first = causes.next()?;
        Some(
            first
                .reason
                .because(causes.fold(first.message, |all, next| {
                    format!("{all}; {}", next.message)
                })),
        )
    }
}

//! What the node offers to the kubelet, worked out from the agent's state.

use std::collections::BTreeSet;

use super::ledger::{Setup, device_of, unit_id};
use super::orders::Mode;
use super::sharing::mps::DaemonLimits;
use super::state::{Readiness, State};
use crate::api::condition::Reason;
use crate::api::mig::Slot;
use crate::api::names::resource;
use crate::api::node_devices::Vendor;
use crate::api::node_devices::{CORDONED, RIVAL_PLUGIN};
use crate::api::sharing_policy::OfferAs;
use crate::model::sharing::SharingConfig;
use crate::vendors::{Device, node_clique};

/// How many containers of one node can be in its domain at once.
const CHANNELS: u32 = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unit {
    pub id: String,
    pub healthy: bool,
    pub numa: Option<u32>,
}

/// Why a device takes no new pods.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OffOffer {
    pub extent: Extent,
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// None of its IDs is listed.
    Hidden,
    /// Its IDs are listed as unhealthy.
    Down,
    /// Only its held IDs are listed. Without them the kubelet would count their pods against other devices.
    Withdrawn,
}

#[allow(
    clippy::unnecessary_wraps,
    reason = "each use is an early return of an option"
)]
pub fn off(extent: Extent, reason: &str, message: &str) -> Option<OffOffer> {
    Some(OffOffer {
        extent,
        reason: reason.into(),
        message: message.into(),
    })
}

/// Each resource that a device can be had as, with its IDs, when it is whole or shared like this.
pub fn forms_of<'a>(
    device: &'a Device,
    sharing: Option<&'a SharingConfig>,
) -> Vec<(&'a str, Vec<String>)> {
    let whole = sharing
        .is_none_or(|sharing| sharing.on_demand)
        .then(|| (device.whole_resource(), vec![device.id.clone()]));
    let shares = sharing.map(|sharing| {
        (
            &*sharing.resource,
            (0..sharing.units)
                .map(|unit| unit_id(&device.id, unit))
                .collect(),
        )
    });
    shares.into_iter().chain(whole).collect()
}

impl State {
    pub fn forms<'a>(&'a self, device: &'a Device) -> Vec<(&'a str, Vec<String>)> {
        if !self.is_mig(device) {
            return forms_of(device, self.sharing(&device.id));
        }
        let offered = self.offered_slots(&device.id).into_iter();
        let ids = |slots: Vec<Slot>| slots.iter().map(|slot| slot.id_on(&device.id)).collect();
        offered
            .map(|(resource, _, slots)| (resource, ids(slots)))
            .collect()
    }

    /// Whether the device, as it is divided now, has this ID of the resource.
    pub fn has_unit(&self, device: &Device, resource: &str, id: &str) -> bool {
        self.forms(device)
            .iter()
            .any(|(name, ids)| *name == resource && ids.iter().any(|own| own == id))
    }

    pub fn is_on_demand(&self, gpu: &str) -> bool {
        self.sharing(gpu).is_some_and(|sharing| sharing.on_demand)
    }

    /// Whether an on-demand GPU is held in its other form, or an AMD GPU under the name that it had before.
    pub fn is_spoken_for(&self, gpu: &str, resource: &str) -> bool {
        (self.is_on_demand(gpu) || resource::is_amd_gpu(resource))
            && self
                .allocations
                .ledger
                .on(gpu)
                .any(|holding| holding.resource != resource)
    }

    /// Whether a pod could take the GPU in some other way than the device plugin is asked for.
    pub fn has_other_uses(&self, gpu: &str) -> bool {
        self.is_on_demand(gpu)
            || self
                .device(gpu)
                .is_some_and(|own| self.offer_as(own) == OfferAs::Both)
    }

    /// Whether the device plugin may give more of the device as this resource, as far as its other uses go.
    pub fn is_open_to_plugin(&self, device: &Device, resource: &str) -> bool {
        self.offer_as(device).has_plugin()
            && !self.allocations.ledger.is_claimed(&device.id)
            && !self.is_spoken_for(&device.id, resource)
    }

    /// The limits of the MPS daemon that the GPU should have now.
    pub fn due_daemon(&self, gpu: &str) -> Option<DaemonLimits> {
        if self.are_gpus_suspended() && !self.allocations.ledger.is_held(gpu) {
            return None;
        }
        if let Some(Setup::Mps(limits)) = self
            .allocations
            .ledger
            .on(gpu)
            .find_map(|held| held.setup())
        {
            return Some(limits.clone());
        }
        let limits = self
            .sharing(gpu)
            .filter(|sharing| !sharing.on_demand || self.is_spoken_for(gpu, resource::GPU))?
            .daemon_limits()?;
        Some(DaemonLimits::of(gpu, limits))
    }

    pub fn off_offer(&self, device: &Device) -> Option<OffOffer> {
        self.why_unusable(device)
            .or_else(|| self.why_withheld(device))
    }

    /// The causes that lie in the device itself, or in another plugin.
    fn why_unusable(&self, device: &Device) -> Option<OffOffer> {
        let id = &device.id;
        let listed = device.is_identified() && self.rival(device.vendor).is_none();
        if let Some(fault) = self.hardware.health.fault(id) {
            return off(
                if listed { Extent::Down } else { Extent::Hidden },
                &fault.reason,
                &fault.message,
            );
        }
        if let Some(socket) = self.rival(device.vendor) {
            return off(
                Extent::Hidden,
                RIVAL_PLUGIN,
                &format!("another device plugin serves it, at {socket}"),
            );
        }
        if !listed {
            return off(
                Extent::Hidden,
                "Unidentified",
                "the device has not told its ID yet",
            );
        }
        None
    }

    /// The causes that keep a sound device off offer.
    fn why_withheld(&self, device: &Device) -> Option<OffOffer> {
        let id = &device.id;
        if self.is_suspended(device) {
            return off(
                Extent::Down,
                "Paused",
                "the agent does not have its driver open",
            );
        }
        let activity = self.shared.activity.get(id).cloned().unwrap_or_default();
        if activity.changing || self.has_leftovers(id) {
            return off(
                Extent::Withdrawn,
                "Changing",
                "its sharing is being changed",
            );
        }
        if let Some(why) = self.awaited_reset(id) {
            return off(Extent::Withdrawn, &Reason::ResetRequired.name(), why);
        }
        if let Some(off) = self.why_no_instances(device) {
            return Some(off);
        }
        // What was found for it in the other mode does not hold.
        let is_current = self.cdi.instances.gpus.contains(id) == self.is_mig(device);
        match self.injection.get(id).filter(|_| is_current) {
            Some(Ok(_)) => {}
            Some(Err(cause)) => return off(Extent::Down, &cause.reason.name(), &cause.message),
            None => return off(Extent::Down, "Starting", "its injection is being checked"),
        }
        match activity.daemon {
            _ if self.sharing(id).is_none_or(|sharing| sharing.mps.is_none()) => {}
            Readiness::Ready => {}
            // Pods on their way count on these IDs, and their containers wait for the daemon.
            Readiness::Starting if self.is_on_demand(id) => {}
            Readiness::Starting => {
                return off(Extent::Withdrawn, "MpsDown", "its MPS daemon is starting");
            }
            Readiness::Failing(why) => return off(Extent::Withdrawn, "MpsDown", &why),
        }
        if self.orders.mode != Mode::Serving {
            return off(
                Extent::Withdrawn,
                "Released",
                "the node is giving its devices back",
            );
        }
        if self
            .orders
            .spec
            .as_ref()
            .is_some_and(|spec| spec.cordoned.contains(id))
        {
            return off(
                Extent::Withdrawn,
                CORDONED,
                "it is listed in oarlock.dev/cordoned-devices",
            );
        }
        if self.awaits_change(id) && !self.waits_for_its_turn(id) {
            return off(
                Extent::Withdrawn,
                "Draining",
                "its sharing changes once its pods have ended",
            );
        }
        let (ledger, offer_as) = (&self.allocations.ledger, self.offer_as(device));
        if ledger.is_claimed(id) && !offer_as.has_claims() {
            return off(
                Extent::Withdrawn,
                "Draining",
                "a resource claim holds it, and it is offered to the device plugin only",
            );
        }
        if ledger.is_held_by_plugin(id) && !offer_as.has_plugin() {
            return off(
                Extent::Withdrawn,
                "Draining",
                "pods hold it from the device plugin, and it is offered to claims only",
            );
        }
        if !self.holders_fit(device, self.sharing(id)) {
            return off(
                Extent::Withdrawn,
                "Draining",
                "pods hold it in another form, from an earlier plugin",
            );
        }
        None
    }

    /// Whether all who hold the device hold IDs that it has when shared like this.
    pub fn holders_fit(&self, device: &Device, sharing: Option<&SharingConfig>) -> bool {
        if self.is_mig(device) {
            return self.holders_fit_instances(&device.id, self.mig_config(&device.id));
        }
        forms_of(device, sharing)
            .into_iter()
            .any(|(resource, ids)| {
                let known = |id: &String| device_of(id) != device.id || ids.contains(id);
                self.allocations
                    .ledger
                    .on(&device.id)
                    .all(|holding| holding.resource == resource && holding.ids.iter().all(known))
            })
    }

    /// How many more containers the GPU's MPS daemon can take. Init containers have ended by the time others run.
    pub fn free_clients(&self, gpu: &str) -> Option<usize> {
        let limit = self.sharing(gpu)?.mps.as_ref()?.max_clients as usize;
        let mut clients: Vec<_> = self.allocations.ledger.on(gpu).collect();
        // A container that took over an init container's units took its place too.
        clients.sort_by_key(|holding| holding.ids.first());
        clients.dedup_by(|a, b| !a.ids.is_disjoint(&b.ids));
        Some(limit.saturating_sub(clients.len()))
    }

    /// The resources that there is reason to register.
    pub fn resources(&self) -> BTreeSet<&str> {
        let usable = self
            .hardware
            .devices
            .iter()
            .filter(|device| device.is_identified() && self.rival(device.vendor).is_none());
        // A Node keeps a resource's name for good, and Kubernetes 1.34 then lets no DeviceClass stand in for it.
        let usable = usable.filter(|device| {
            self.offer_as(device).has_plugin()
                || self.allocations.ledger.is_held_by_plugin(&device.id)
        });
        let mut names = BTreeSet::new();
        for device in usable {
            if self.is_mig(device) {
                let offered = self.offered_slots(&device.id).into_iter();
                let held = self.allocations.ledger.on(&device.id);
                names.extend(offered.map(|(resource, ..)| resource));
                names.extend(
                    held.filter(|own| own.claim.is_none())
                        .map(|own| &*own.resource),
                );
            } else {
                names.insert(device.whole_resource());
                names.extend(self.sharing(&device.id).map(|sharing| &*sharing.resource));
            }
        }
        let has_channels = node_clique(&self.hardware.devices).is_settled();
        names.extend(has_channels.then_some(resource::CHANNEL));
        names
    }

    /// The sockets of another plugin for the devices behind this resource. Only NVIDIA's are shared.
    pub fn rival_for(&self, name: &str) -> Option<&String> {
        self.rival(Vendor::of_whole(name).unwrap_or(Vendor::Nvidia))
            .filter(|_| name != resource::CHANNEL)
    }

    /// Whether that plugin serves this very resource, so that any list from here would overwrite its own.
    /// NVIDIA's names each socket after its resource.
    pub fn is_contested(&self, name: &str) -> bool {
        let socket = format!("-{}.sock", name.rsplit('/').next().unwrap_or(name));
        self.rival_for(name)
            .is_some_and(|sockets| Vendor::of_whole(name).is_some() || sockets.contains(&socket))
    }

    /// Whole devices do without PreStartContainer, so that their containers can restart while the agent is down,
    /// unless an MPS daemon may have to go first, or MIG instances have their name.
    pub fn needs_pre_start(&self, name: &str) -> bool {
        let mut configs = self
            .shared
            .records
            .values()
            .filter_map(|gpu| gpu.mig.as_ref());
        Vendor::of_whole(name).is_none()
            || (name == resource::GPU && configs.any(|own| own.single))
            || self
                .shared
                .records
                .values()
                .filter_map(|gpu| gpu.sharing.as_ref())
                .any(|sharing| {
                    sharing.mps.is_some()
                        && (sharing.resource == name
                            || (sharing.on_demand && name == resource::GPU))
                })
    }

    pub fn units(&self, name: &str) -> Vec<Unit> {
        let holdings = self
            .allocations
            .ledger
            .holdings()
            .iter()
            .filter(|holding| holding.resource == name && holding.claim.is_none());
        let held: BTreeSet<&String> = holdings.flat_map(|holding| &holding.ids).collect();
        if name == resource::CHANNEL {
            let healthy = node_clique(&self.hardware.devices).is_settled();
            let ids = (0..CHANNELS)
                .map(|channel| format!("channel-{channel}"))
                .filter(|id| self.orders.mode == Mode::Serving || held.contains(id));
            return ids
                .map(|id| Unit {
                    id,
                    healthy,
                    numa: None,
                })
                .collect();
        }
        let mut units = Vec::new();
        for device in &self.hardware.devices {
            if self.is_mig(device) {
                units.extend(self.instance_units(device, name, &held));
                continue;
            }
            let Some((_, mut ids)) = self
                .forms(device)
                .into_iter()
                .find(|(resource, _)| *resource == name)
            else {
                continue;
            };
            let is_open = self.is_open_to_plugin(device, name);
            let full =
                (self.free_clients(&device.id) == Some(0) || !is_open).then_some(Extent::Withdrawn);
            // Pods that were planned on the GPU would be refused for good, and can wait for its daemon instead.
            let off = self.off_offer(device).filter(|off| {
                !(off.reason == "MpsDown"
                    && self.is_on_demand(&device.id)
                    && self.is_awaited_by_a_pod(&device.id))
            });
            let extent = off.map(|off| off.extent).or(full);
            match extent {
                Some(Extent::Hidden) => continue,
                Some(Extent::Down) if !self.offer_as(device).has_plugin() => {
                    ids.retain(|id| held.contains(id));
                }
                Some(Extent::Withdrawn) => {
                    ids = held
                        .iter()
                        .filter(|id| device_of(id) == device.id)
                        .map(|&id| id.clone())
                        .collect();
                }
                Some(Extent::Down) | None => {}
            }
            units.extend(ids.into_iter().map(|id| Unit {
                id,
                healthy: extent != Some(Extent::Down),
                numa: device.position.numa,
            }));
        }
        units
    }
}

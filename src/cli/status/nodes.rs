//! What is shown of a node and its devices.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde::Serialize;

use crate::api::mig::{self, MigStatus, Slot};
use crate::api::names::label;
use crate::api::node_devices::{CORDONED, DeviceStatus, Health, Vendor};
use crate::cli::usage;
use crate::model::list_of;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::node::NodeEntry;

const BAR: u64 = 4;
pub const LEGEND: &str = "█ in use, ░ free, - off offer, x unhealthy";
pub const COLUMNS: [&str; 5] = ["NODE", "DEVICES", "PRODUCT", "DOMAIN", "NOTES"];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    pub name: String,
    pub has_agent: bool,
    pub cordoned: bool,
    pub devices: Vec<Device>,
    pub domain: Option<String>,
    pub problems: Vec<String>,
    pub keeper_upgrade_pending: bool,
}

#[derive(Serialize)]
pub struct Device {
    /// Absent on a node with no agent, where only the counts are known.
    pub id: Option<String>,
    pub index: Option<u32>,
    pub product: String,
    pub resource: String,
    pub used: u64,
    pub units: u64,
    pub healthy: bool,
    /// Why it takes no new pods.
    pub reason: Option<String>,
    /// For a GPU in MIG mode, whose units are its compute slices.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instances: Option<Vec<Instance>>,
}

#[derive(Serialize)]
pub struct Instance {
    pub profile: String,
    pub start: u32,
    pub held: bool,
    pub healthy: bool,
}

impl Node {
    pub fn cells(&self) -> [String; 5] {
        let product = self.devices.first().map(|device| device.product.clone());
        [
            self.name.clone(),
            self.devices.iter().map(bar).join(" "),
            product.unwrap_or_default(),
            self.domain.clone().unwrap_or_default(),
            notes(self).join(", "),
        ]
    }

    /// The devices that no pod holds, and that would take one.
    pub fn idle_devices(&self) -> usize {
        let devices = self.devices.iter().filter(|_| !self.cordoned);
        devices
            .filter(|device| device.used == 0 && device.reason.is_none())
            .count()
    }
}

/// With its clique. A node with no accelerator is left out.
pub fn node(cache: &Cache, entry: &NodeEntry) -> Option<(String, Node)> {
    let node = entry.node()?;
    let conditions = entry
        .agent()
        .into_iter()
        .flat_map(|agent| &agent.conditions);
    let mut problems: Vec<_> = conditions
        .filter(|c| c.status != "True")
        .map(|c| c.reason.clone())
        .collect();
    problems.extend(entry.object()?.is_lost().then(|| "NodeNotReady".into()));
    let devices: Vec<Device> = if let Some(agent) = entry.agent() {
        let unhealthy = agent
            .devices
            .iter()
            .filter(|device| device.health == Health::Unhealthy);
        problems.extend(unhealthy.map(|device| {
            format!(
                "{} on {}",
                device.reason.as_deref().unwrap_or("a fault"),
                device.index
            )
        }));
        for gpu in &agent.devices {
            problems.extend(gpu.instance_faults().iter().map(|fault| {
                let instance = mig::describe(gpu.profiles(), fault.slot);
                format!("{} in {instance} on {}", fault.reason, gpu.index)
            }));
        }
        agent.devices.iter().map(device).collect()
    } else {
        let requested = &usage::requested(cache, entry);
        let alike = |name| {
            (0..node.allocatable.get(name).min(64)).map(move |at| Device {
                id: None,
                index: None,
                product: node
                    .labels
                    .get(&format!("{name}.product"))
                    .cloned()
                    .unwrap_or_default(),
                resource: String::from(name),
                used: (at < requested.get(name)).into(),
                units: 1,
                healthy: true,
                reason: None,
                instances: None,
            })
        };
        node.allocatable
            .names()
            .filter(|name| Vendor::of_whole(name).is_some())
            .flat_map(alike)
            .collect()
    };
    let has_agent = entry.devices().is_some();
    let clique = entry
        .fabric()
        .map(|fabric| &fabric.clique_id)
        .or(node.labels.get(label::CLIQUE))
        .cloned()
        .unwrap_or_default();
    let keeper_upgrade_pending = cache.pods_on(entry).any(|pod| pod.upgrade_pending);
    let domain = cache.domain_of(&node.name).map(|(key, _)| key.to_string());
    (has_agent || !devices.is_empty()).then(|| {
        (
            clique,
            Node {
                name: node.name.clone(),
                has_agent,
                cordoned: node.cordoned,
                devices,
                domain,
                problems,
                keeper_upgrade_pending,
            },
        )
    })
}

fn device(device: &DeviceStatus) -> Device {
    let mut claims = BTreeSet::new();
    let distinct = device.allocations.iter().filter(|held| {
        let namespace = held.pod.split('/').next();
        held.claim
            .as_ref()
            .is_none_or(|claim| claims.insert((namespace, claim)))
    });
    let held = distinct.fold(0, |sum, held| sum + u64::from(held.units));
    let offer = device.offers.first();
    // An init container's units are counted twice where its pod uses them again.
    let units = offer.map_or(held, |offer| offer.units.into()).max(1);
    let resource = offer
        .map(|offer| &offer.resource)
        .or(device.allocations.first().map(|held| &held.resource));
    let whole = Device {
        id: Some(device.id.clone()),
        index: Some(device.index),
        product: device.product.clone(),
        resource: resource
            .map_or(device.vendor.whole_resource(), String::as_str)
            .into(),
        used: held.min(units),
        units,
        healthy: device.health == Health::Healthy,
        reason: device.reason.clone(),
        instances: None,
    };
    match &device.mig {
        Some(mig) => with_instances(whole, device, mig),
        None => whole,
    }
}

fn with_instances(whole: Device, gpu: &DeviceStatus, mig: &MigStatus) -> Device {
    let held: BTreeSet<Slot> = gpu
        .allocations
        .iter()
        .flat_map(|own| &own.instances)
        .copied()
        .collect();
    let slots: BTreeSet<Slot> = mig
        .instances
        .iter()
        .map(|own| own.slot)
        .chain(held.clone())
        .collect();
    let (mut instances, mut used) = (Vec::new(), 0);
    for slot in slots {
        let Some(profile) = mig::profile_of(&mig.profiles, slot) else {
            continue;
        };
        used += if held.contains(&slot) {
            u64::from(profile.compute_slices)
        } else {
            0
        };
        instances.push(Instance {
            profile: profile.name.clone(),
            start: slot.start,
            held: held.contains(&slot),
            healthy: mig.faults.iter().all(|own| own.slot != slot),
        });
    }
    instances.sort_by_key(|own| own.start);
    let units = u64::from(mig.compute_slices).max(1);
    Device {
        used: used.min(units),
        units,
        instances: Some(instances),
        ..whole
    }
}

fn bar(device: &Device) -> String {
    // Neither a little use nor a little room rounds to none.
    let filled = (device.used * BAR)
        .div_ceil(device.units)
        .min(BAR - u64::from(device.used < device.units));
    let cell = |at| match () {
        () if !device.healthy => 'x',
        () if at < filled => '█',
        () if device.reason.is_some() => '-',
        () => '░',
    };
    (0..BAR).map(cell).collect()
}

fn notes(node: &Node) -> Vec<String> {
    let remarks = [
        (node.cordoned, "cordoned"),
        (!node.has_agent, "no agent"),
        (node.keeper_upgrade_pending, "keeper upgrade pending"),
    ];
    let mut notes = node.problems.clone();
    notes.extend(
        remarks
            .into_iter()
            .filter(|(holds, _)| *holds)
            .map(|(_, text)| text.into()),
    );
    for reason in [CORDONED, "Draining"] {
        let own = node
            .devices
            .iter()
            .filter(|own| own.reason.as_deref() == Some(reason));
        let indices = list_of(own.filter_map(|own| own.index));
        notes.extend(
            (!indices.is_empty()).then(|| format!("device {indices} {}", reason.to_lowercase())),
        );
    }
    let instances = node
        .devices
        .iter()
        .flat_map(|own| own.instances.iter().flatten());
    let by_profile = instances.into_group_map_by(|own| &own.profile).into_iter();
    for (profile, alike) in by_profile.sorted_by_key(|(profile, _)| *profile) {
        let held = alike.iter().filter(|own| own.held).count();
        notes.push(format!("{held} of {} {profile} in use", alike.len()));
    }
    notes
}

//! What the devices in an agent's status offer to a plan.

use std::borrow::Cow;

use itertools::Itertools;

use super::{Node, PodInfo};
use crate::api::names::resource;
use crate::api::node_devices::{Allocation, DeviceStatus, NodeDevices, RIVAL_PLUGIN, Vendor};
use crate::api::sharing_policy::{SharingRule, Strategy};
use crate::model::mig;
use crate::model::on_demand::Whole;
use crate::model::requests::{DeviceRequest, peak};
use crate::model::shares::SharedDevice;

/// The node with both offers of every on-demand GPU. Each pod that stays then withdraws the other one again.
pub fn as_if_idle(node: &Node, devices: &NodeDevices) -> (Node, NodeDevices) {
    let (mut node, mut devices) = (node.clone(), devices.clone());
    for gpu in devices
        .status
        .iter_mut()
        .flat_map(|status| &mut status.devices)
        .filter(|device| device.on_demand || device.has_other_uses() || device.is_cut_on_demand())
    {
        mig::node::as_if_idle(gpu);
        gpu.offers.extend(gpu.dormant_offer.take());
        // The offers alone then set the limit.
        gpu.plugin_offers()
            .filter(|offer| !node.is_backed(&offer.resource))
            .collect_vec()
            .into_iter()
            .for_each(|offer| node.allocatable.set(&offer.resource, u32::MAX.into()));
    }
    (node, devices)
}

/// A GPU that awaits a change of its sharing goes off offer with its last pod. A pod that was bound for it in that
/// moment would be refused by the kubelet. `is_there` says of a UID whether the node has that pod.
pub fn still_on_offer(
    devices: &NodeDevices,
    is_there: impl Fn(&str) -> bool,
) -> Cow<'_, NodeDevices> {
    let is_about_to_change = |gpu: &DeviceStatus| {
        let stays = |held: &Allocation| held.pod_uid.as_deref().is_none_or(&is_there);
        gpu.awaits_change && !gpu.offers.is_empty() && !gpu.allocations.iter().any(stays)
    };
    if !devices
        .status
        .iter()
        .flat_map(|own| &own.devices)
        .any(is_about_to_change)
    {
        return Cow::Borrowed(devices);
    }
    let mut devices = devices.clone();
    let all = devices.status.iter_mut().flat_map(|own| &mut own.devices);
    for gpu in all.filter(|gpu| is_about_to_change(gpu)) {
        gpu.offers.clear();
    }
    Cow::Owned(devices)
}

/// The resources of devices that the agent serves, and those that its rules are about to bring. The kubelet can report
/// one of the latter before the agent's status says which GPUs are behind it.
pub(super) fn served<'a>(node: &'a Node, published: &'a NodeDevices) -> Vec<&'a str> {
    let status = published.status.iter();
    let listed = status.clone().flat_map(|own| &own.resources);
    let mut names = listed.map(String::as_str).collect_vec();
    names.retain(|name| *name != resource::CHANNEL);
    let has_rival = status
        .flat_map(|own| &own.devices)
        .any(|own| own.vendor == Vendor::Nvidia && own.reason.as_deref() == Some(RIVAL_PLUGIN));
    if has_rival {
        return names;
    }
    let rules = &published.spec.sharing;
    // Whole GPUs are all alike, and may be a DeviceClass's.
    let shares = rules.iter().map(SharingRule::resource);
    names.extend(shares.filter(|name| *name != resource::GPU && !node.is_backed(name)));
    if rules.iter().any(|rule| rule.strategy == Strategy::Mig) {
        let allocatable = node.allocatable.names();
        names.extend(allocatable.filter(|name| resource::is_mig(name) && !node.is_backed(name)));
    }
    names
}

/// A device that is off offer counts only for what pods still hold, so that they strand nothing else.
pub(super) fn capacity(device: &DeviceStatus, resource: &str, pods: &[PodInfo]) -> u64 {
    if let Some(offer) = device
        .plugin_offers()
        .find(|offer| offer.resource == resource)
    {
        return offer.units.into();
    }
    let held_by = |pod: &PodInfo| {
        let held = || {
            device
                .allocations
                .iter()
                .filter(|a| a.claim.is_none())
                .filter(|a| a.resource == resource && a.pod_uid.as_deref() == Some(pod.uid))
        };
        let units = |request: &DeviceRequest| {
            held()
                .filter(|a| a.container == request.container)
                .map(|a| u64::from(a.units))
                .sum()
        };
        peak(
            pod.requests
                .devices
                .iter()
                .filter(|request| request.resource == resource),
            units,
        )
    };
    if device.allocations.is_empty() {
        0
    } else {
        pods.iter().map(held_by).sum()
    }
}

pub(super) fn whole((at, device): (usize, &DeviceStatus)) -> Option<Whole> {
    let offered = device
        .plugin_offers()
        .any(|offer| offer.resource == resource::GPU && device.mig.is_none());
    offered.then(|| Whole {
        gpu: device.id.clone(),
        at,
        has_other_uses: device.has_other_uses(),
    })
}

pub(super) fn shared_devices(device: &DeviceStatus) -> impl Iterator<Item = SharedDevice> {
    device
        .plugin_offers()
        .filter(|_| matches!(device.strategy, Strategy::Mps | Strategy::TimeSlicing))
        .filter(|offer| !device.on_demand || offer.resource != resource::GPU)
        .map(|offer| SharedDevice {
            units: offer.units.into(),
            idle: device.on_demand && device.offers.len() > 1,
            gpu: device.id.clone(),
            resource: offer.resource.clone(),
            free_units: offer.units.into(),
            free_containers: offer.max_containers.unwrap_or(offer.units).into(),
            max_per_container: offer.max_per_container.unwrap_or(1).into(),
        })
}

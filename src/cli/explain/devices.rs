//! The devices that a gang could use, if they were on offer.

use std::collections::BTreeSet;

use crate::api::condition::Reason;
use crate::api::node_devices::{DeviceStatus, Health};
use crate::model::list_of;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::node::NodeEntry;
use crate::scheduler::order::GangId;

const DEVICES_NAMED: usize = 5;

/// A remedy for each such device on the nodes that the gang's waiting pods allow.
pub fn off_offer(cache: &Cache, id: &GangId) -> Vec<String> {
    let members = cache.members(id).map(|pod| &cache[pod]);
    let mut waiting = members.filter(|pod| pod.placed.is_none() && pod.is_active());
    let Some((pod, constraints)) = waiting.find_map(|pod| {
        Some((
            pod,
            pod.constraints()
                .filter(|_| !pod.requests.devices.is_empty())?,
        ))
    }) else {
        return Vec::new();
    };
    let wanted: BTreeSet<_> = pod
        .requests
        .devices
        .iter()
        .map(|own| &own.resource)
        .collect();
    let serves_it = |node: &&NodeEntry| {
        let mut resources = node.agent().into_iter().flat_map(|own| &own.resources);
        let rules = node.devices().into_iter().flat_map(|own| &own.spec.sharing);
        resources.any(|name| wanted.contains(name))
            || rules
                .into_iter()
                .any(|rule| wanted.iter().any(|name| *name == rule.resource()))
    };
    let allowed = cache.allowed_nodes(constraints).0;
    let nodes = allowed
        .nodes
        .iter()
        .map(|node| &cache[node])
        .filter(serves_it);
    let each = nodes.flat_map(|node| node.all_devices().iter().map(move |own| (node, own)));
    let mut remedies: Vec<_> = each
        .filter_map(|(node, own)| remedy(node.name(), own))
        .collect();
    remedies.sort();
    let rest = remedies.split_off(remedies.len().min(DEVICES_NAMED)).len();
    remedies.extend((rest > 0).then(|| format!("the return of {rest} more devices")));
    remedies
}

fn remedy(node: &str, device: &DeviceStatus) -> Option<String> {
    let (index, reason) = (device.index, device.reason.as_ref()?);
    Some(if device.health == Health::Unhealthy {
        format!("the repair of device {index} on {node}, which has the fault {reason}")
    } else if *reason == Reason::Draining.name() {
        let pods = list_of(device.holders());
        format!(
            "the end of {pods}: GPU {index} on {node} takes no pods until then, as its sharing is changing"
        )
    } else {
        format!("the return of device {index} on {node}, which is off offer ({reason})")
    })
}

//! Whom a drain hits, and where they would go.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use itertools::Itertools;
use serde::Serialize;

use crate::api::recovery::OnDeviceFault;
use crate::scheduler::Settings;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::cache::pod::{PodEntry, PodId, PodRef};
use crate::scheduler::gang::{GangView, Member};
use crate::scheduler::order::GangId;
use crate::scheduler::place::new_places;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Hit {
    pub kind: &'static str,
    pub namespace: String,
    pub name: String,
    /// Its pods on the node or the device.
    pub pods: Vec<String>,
    /// Its other members are evicted with those, as its onDeviceFault asks.
    pub restarts_whole: bool,
    pub outlook: Outlook,
    /// The new node of each pod that would change its place.
    pub destinations: BTreeMap<String, String>,
    #[serde(skip)]
    pub victims: Vec<PodRef>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Outlook {
    Moves,
    NoRoom,
    /// No controller would make its pods again.
    NoController,
    OtherScheduler,
    Ending,
}

/// The pods that hold the device, or else those on the node that use a device or are in a gang.
pub fn holders(cache: &Cache, node: &str, device: Option<&str>) -> Vec<PodId> {
    let Some(node) = cache.node(node) else {
        return Vec::new();
    };
    let is_hit = |pod: &PodEntry| {
        if let Some(device) = device {
            return node.devices_of(pod).any(|own| own.id == device);
        }
        let is_in_a_gang = matches!(pod.gang(), Some(GangId::Group(_)));
        pod.requests.accelerators() > 0 || pod.requests.wants_channel() || is_in_a_gang
    };
    let pods = node.pods().iter().copied();
    let stays = |pod: &PodEntry| pod.bound().is_none() || cache.is_permanent(pod);
    pods.filter(|pod| !stays(&cache[*pod]) && is_hit(&cache[*pod]))
        .collect()
}

/// Plans one gang after another, each in the room that those before it leave. `controlled` has the UIDs of the node's
/// pods that have a controller.
pub fn plan(
    cache: &mut Cache,
    node: &str,
    device: Option<&str>,
    controlled: &HashSet<String>,
) -> Vec<Hit> {
    let mut gangs: BTreeMap<_, Vec<PodRef>> = BTreeMap::new();
    for pod in holders(cache, node, device)
        .into_iter()
        .map(|id| &cache[id])
    {
        let gang = pod.gang().unwrap_or_else(|| GangId::Pod(pod.key.clone()));
        gangs.entry(gang).or_default().push(pod.reference());
    }
    let avoided = take_off_offer(cache, node, device);
    let hit = |(id, pods): (GangId, Vec<PodRef>)| {
        let is_controlled = pods.iter().all(|pod| controlled.contains(&pod.uid));
        plan_gang(cache, &id, &pods, is_controlled, &avoided)
    };
    gangs.into_iter().map(hit).collect()
}

/// As the cordon will. Returns the nodes that take no pods.
fn take_off_offer(cache: &mut Cache, node: &str, device: Option<&str>) -> NodeSet {
    let mut avoided: NodeSet = cache.lost_nodes().collect();
    let published = cache.node(node).and_then(|own| own.devices()).cloned();
    if let Some((id, mut published)) = device.zip(published) {
        let devices = published.status.iter_mut().flat_map(|own| &mut own.devices);
        for device in devices.filter(|own| own.id == id) {
            (device.offers, device.dormant_offer) = (Vec::new(), None);
        }
        // The plan is for after the agent has followed the cordon.
        let object = cache.node(node).and_then(|own| own.object());
        published.spec.cordoned = object
            .map(|own| own.cordoned_devices.clone())
            .unwrap_or_default();
        cache.set_devices(node, Some(Arc::new(published)));
    } else {
        avoided |= &cache.node_id(node).into_iter().collect();
    }
    avoided
}

fn plan_gang(
    cache: &mut Cache,
    id: &GangId,
    pods: &[PodRef],
    is_controlled: bool,
    avoided: &NodeSet,
) -> Hit {
    let gang = GangView::of(cache, id);
    let member = |id| Member {
        id,
        pod: &gang.cache[id],
    };
    let found = pods.iter().filter_map(|pod| cache.find(pod)).map(member);
    let active = found.filter(|own| own.is_active()).collect_vec();
    let restarts_whole = gang.on_device_fault(&Settings::default()) == OnDeviceFault::RestartGang;
    let places = new_places(&gang, &active, restarts_whole, avoided);
    let outlook = match &places {
        _ if active.is_empty() => Outlook::Ending,
        _ if !is_controlled => Outlook::NoController,
        _ if gang.all.is_empty() => Outlook::OtherScheduler,
        Some(_) => Outlook::Moves,
        None => Outlook::NoRoom,
    };
    let victims = if restarts_whole && !active.is_empty() {
        &gang.live
    } else {
        &active
    };
    let places = places
        .filter(|_| outlook == Outlook::Moves)
        .unwrap_or_default();
    let moved = places.into_iter().map(|(pod, placed)| PodEntry {
        // The agent's allocations are not the replacement's.
        uid: format!("{}/moved", cache[pod].uid),
        placed: Some(placed),
        ..cache[pod].clone()
    });
    let moved = moved.collect_vec();
    let destination = |pod: &PodEntry| Some((pod.key.name.clone(), pod.occupies()?.into()));
    let hit = Hit {
        kind: if gang.has_group() { "PodGroup" } else { "Pod" },
        namespace: id.key().namespace.clone(),
        name: id.key().name.clone(),
        pods: pods
            .iter()
            .map(|pod| pod.key.name.clone())
            .sorted()
            .collect(),
        restarts_whole,
        outlook,
        destinations: moved.iter().filter_map(destination).collect(),
        victims: victims.iter().map(|own| own.reference()).collect(),
    };
    for pod in moved {
        cache.observe_pod(&pod.key.clone(), Some(pod));
    }
    hit
}

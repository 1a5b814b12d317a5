//! Whom a drain hits, and where they would go.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use itertools::Itertools;
use serde::Serialize;

use crate::api::key::Key;
use crate::api::recovery::OnDeviceFault;
use crate::scheduler::Settings;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::cache::pod::{Placed, PodEntry, PodId, PodRef};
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
    /// A PodDisruptionBudget that would stop its restart halfway.
    #[serde(skip)]
    pub budget: Option<String>,
    #[serde(skip)]
    pub promise: Promise,
}

/// The room that an evicted gang was counted on to get. Later plans leave it to the replacements.
#[derive(Clone, Default)]
pub struct Promise {
    places: Vec<PodEntry>,
    /// The UIDs of the pods that are no replacements.
    known: HashSet<String>,
}

/// The pods among which these pods' replacements will be.
fn relatives<'a>(cache: &'a Cache, pods: &[PodEntry]) -> impl Iterator<Item = &'a PodEntry> {
    let owners = pods.iter().filter_map(|pod| pod.owner.as_deref()).unique();
    let mut ids = owners
        .flat_map(|owner| cache.pods_of_owner(owner))
        .collect_vec();
    if let Some(gang) = pods.first().and_then(PodEntry::gang) {
        ids.extend(cache.members(&gang));
    }
    ids.into_iter().unique().map(|id| &cache[id])
}

impl Promise {
    /// The places that no replacement has taken yet. `counted` has the UIDs of those that took another promise's.
    pub fn open_places(&self, cache: &Cache, counted: &mut HashSet<String>) -> Vec<PodEntry> {
        let is_new = |pod: &&PodEntry| pod.bound().is_some() && !self.known.contains(&pod.uid);
        let new = relatives(cache, &self.places).filter(is_new);
        let own = new.filter(|pod| counted.insert(pod.uid.clone()));
        let come = own.take(self.places.len()).count();
        let likeness = |pod: &PodEntry| PodEntry {
            key: Key::new(&pod.key.namespace, &pod.uid),
            ..pod.clone()
        };
        self.places.iter().skip(come).map(likeness).collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Outlook {
    Moves,
    NoRoom,
    /// No controller would make its pods again.
    NoController,
    /// Its pods tolerate the cordon, so their replacements may be put on the node again.
    MayReturn,
    OtherScheduler,
    Ending,
}

/// The pods that hold the device, or else those on the node that use a device or are in a gang.
fn holders(cache: &Cache, node: &str, device: Option<&str>) -> Vec<PodId> {
    let Some(node) = cache.node(node) else {
        return Vec::new();
    };
    let is_hit = |pod: &PodEntry| {
        if let Some(device) = device {
            return node.devices_of(pod).any(|own| own.id == device);
        }
        let is_in_a_gang = matches!(pod.gang(), Some(GangId::Group(_)));
        pod.uses_accelerators() || pod.domain.is_some() || is_in_a_gang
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
    settings: &Settings,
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
        plan_gang(cache, &id, &pods, is_controlled, &avoided, settings)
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
    settings: &Settings,
) -> Hit {
    let gang = GangView::of(cache, id);
    let member = |id| Member {
        id,
        pod: &gang.cache[id],
    };
    let found = pods.iter().filter_map(|pod| cache.find(pod)).map(member);
    let active = found.filter(|own| own.is_active()).collect_vec();
    let restarts_whole = gang.on_device_fault(settings) == OnDeviceFault::RestartGang;
    let places = new_places(&gang, &active, restarts_whole, avoided);
    let is_elsewhere = |own: &&Member| active.iter().all(|hit| hit.id != own.id);
    let others = gang
        .live
        .iter()
        .filter(|_| restarts_whole && !active.is_empty());
    let others = others.filter(is_elsewhere).copied().collect_vec();
    let is_controlled = is_controlled && others.iter().all(|own| own.owner.is_some());
    let may_return = |own: &Member| {
        cache
            .node_of(own)
            .is_some_and(|node| avoided.contains(node))
            && own
                .constraints()
                .is_some_and(|rules| rules.ignores_cordons())
    };
    let outlook = match &places {
        _ if active.is_empty() => Outlook::Ending,
        _ if !is_controlled => Outlook::NoController,
        _ if active.iter().any(may_return) => Outlook::MayReturn,
        _ if gang.all.is_empty() => Outlook::OtherScheduler,
        Some(_) => Outlook::Moves,
        None => Outlook::NoRoom,
    };
    let victims = [&active[..], &others].concat();
    let places = places
        .filter(|_| outlook == Outlook::Moves)
        .unwrap_or_default();
    let replacement = |(pod, placed): (PodId, Placed)| PodEntry {
        // The agent's allocations are not the replacement's.
        uid: format!("{}/moved", cache[pod].uid),
        placed: Some(placed),
        ..cache[pod].clone()
    };
    let stays = |own: &&Member| !places.is_empty() && places.iter().all(|(pod, _)| *pod != own.id);
    let staying = others.iter().filter(stays);
    let staying = staying.filter_map(|own| Some((own.id, own.placed.clone()?)));
    let promised = places
        .iter()
        .cloned()
        .chain(staying)
        .map(replacement)
        .collect_vec();
    let moved = places.into_iter().map(replacement).collect_vec();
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
        budget: gang
            .forbidding_budget(&victims)
            .filter(|_| restarts_whole)
            .cloned(),
        promise: Promise {
            known: relatives(cache, &promised)
                .map(|pod| pod.uid.clone())
                .collect(),
            places: promised,
        },
    };
    for pod in moved {
        cache.observe_pod(&pod.key.clone(), Some(pod));
    }
    hit
}

//! Which pods to take off a node whose GPUs are cut on demand. Counting cannot tell: it matters where their instances are.

use itertools::Itertools;

use crate::api::mig::Slot;
use crate::api::names::dra::MIG_CLASS;
use crate::api::names::resource::of_class;
use crate::api::node_devices::DeviceStatus;
use crate::api::workload::noted_instances;
use crate::model::mig::overlap;
use crate::model::requests::PodRequests;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::index::NodeId;
use crate::scheduler::cache::pod::{PodEntry, PodId};

/// A place for one instance, with the pods that are in its way.
struct Place<'a> {
    gpu: &'a DeviceStatus,
    slot: Slot,
    holders: Vec<PodId>,
}

/// Whether the node cuts MIG instances on demand. An on-demand node may have only shares or claims.
pub fn are_cut_on(cache: &Cache, node: NodeId) -> bool {
    cache.on_demand_nodes().contains(node)
        && cache[node]
            .all_devices()
            .iter()
            .any(DeviceStatus::is_cut_on_demand)
}

fn slots_of(pod: &PodEntry, gpu: &DeviceStatus) -> Vec<Slot> {
    let held = gpu
        .allocations
        .iter()
        .filter(|own| own.pod_uid.as_ref() == Some(&pod.uid));
    let noted = noted_instances(pod.info().assignment).filter(|(_, id, _)| *id == gpu.id);
    held.flat_map(|own| own.instances.iter().copied())
        .chain(noted.map(|(.., slot)| slot))
        .collect()
}

/// The cheapest pods to have gone for the largest instances of so many members, and how many of those then have places.
/// `price` is absent for a pod that stays. A claim's profile is not known here, so it is given the cheapest GPU.
/// It is only an estimate, and `None` where it has nothing to say.
pub fn cheapest_room(
    cache: &Cache,
    node: NodeId,
    requests: &PodRequests,
    members: u64,
    price: impl Fn(PodId) -> Option<u64>,
) -> Option<(Vec<PodId>, u64)> {
    let gpus = cache[node]
        .all_devices()
        .iter()
        .filter(|gpu| gpu.is_cut_on_demand());
    let has_claims = requests.total.get(&of_class(MIG_CLASS)) > 0;
    let (mut places, mut each) = (Vec::new(), 1);
    for gpu in gpus {
        let profiles = gpu.profiles().iter();
        let wanted = profiles.filter(|own| has_claims || requests.total.get(&own.resource) > 0);
        let Some(largest) = wanted.max_by_key(|own| (own.memory_slices, own.compute_slices)) else {
            continue;
        };
        each = requests.total.get(&largest.resource).max(1);
        let pods = cache[node]
            .pods()
            .iter()
            .map(|pod| (*pod, slots_of(&cache[*pod], gpu)))
            .collect_vec();
        let is_open = |slot: &Slot| {
            gpu.mig
                .as_ref()
                .is_some_and(|mig| !mig.closed.contains(slot))
        };
        for slot in largest.slots().filter(is_open) {
            let in_the_way = pods
                .iter()
                .filter(|(_, own)| own.iter().any(|own| overlap(gpu.profiles(), *own, slot)));
            let holders = in_the_way.map(|(pod, _)| *pod).collect_vec();
            if holders.iter().all(|pod| price(*pod).is_some()) {
                places.push(Place { gpu, slot, holders });
            }
        }
    }
    let (mut going, mut found) = (Vec::new(), 0);
    while found < each.saturating_mul(members) {
        let more = |place: &Place| {
            let holders = place.holders.iter().filter(|pod| !going.contains(*pod));
            holders
                .filter_map(|pod| price(*pod))
                .fold(0, u64::saturating_add)
        };
        let Some(at) = places.iter().map(more).position_min() else {
            break;
        };
        let Place { gpu, slot, holders } = places.remove(at);
        places.retain(|own| own.gpu.id != gpu.id || !overlap(gpu.profiles(), own.slot, slot));
        going.extend(holders);
        found += 1;
    }
    (found >= each).then(|| (going.into_iter().unique().collect(), found / each))
}

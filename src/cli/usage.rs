//! How used a node is, as one figure.

use itertools::Itertools;

use crate::api::names::resource::{GPU, compute_slices, is_accelerator};
use crate::api::node_devices::DeviceStatus;
use crate::model::resources::Resources;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::node::NodeEntry;

/// What the node's pods ask for.
pub fn requested(cache: &Cache, node: &NodeEntry) -> Resources {
    let mut sum = Resources::default();
    for pod in cache.pods_on(node) {
        sum.add(&pod.requests.total);
    }
    sum
}

/// Stands for the compute slices of all MIG profiles together.
const SLICES: &str = "nvidia.com/mig-1g.slice";

/// The same amounts with MIG instances counted in compute slices. The places of different profiles overlap.
fn in_slices(amounts: &Resources) -> Resources {
    let (mut folded, mut sum) = (amounts.clone(), 0_u64);
    for (name, units) in amounts.iter() {
        if let Some(slices) = compute_slices(name) {
            sum = sum.saturating_add(units.saturating_mul(slices));
            folded.set(name, 0);
        }
    }
    folded.set(SLICES, sum);
    folded
}

/// As `part`, on a node that may have MIG instances.
pub fn part_of_node(amounts: &Resources, allocatable: &Resources, entry: &NodeEntry) -> f64 {
    let mut all = in_slices(allocatable);
    let gpus = entry
        .all_devices()
        .iter()
        .filter(|gpu| gpu.offer_as().has_plugin() && !gpu.offers.is_empty());
    if gpus.clone().any(DeviceStatus::is_cut_on_demand) {
        let each = gpus.filter_map(|gpu| gpu.mig.as_ref()).map(|mig| {
            let places = mig
                .profiles
                .iter()
                .filter_map(|own| Some(compute_slices(&own.resource)? * own.starts.len() as u64));
            places.sum::<u64>().min(mig.compute_slices.into())
        });
        all.set(SLICES, each.sum());
    }
    part(&in_slices(amounts), &all)
}

/// Adds the GPUs that only claims can have, or that claims do have. The Node's status has neither.
pub fn add_claimable_gpus(
    cache: &Cache,
    node: &NodeEntry,
    requested: &mut Resources,
    allocatable: &mut Resources,
) {
    let gpus = node.all_devices();
    // A claim stands for the request of a pod that has nothing from the device plugin.
    for pod in cache.pods_on(node) {
        let held = gpus.iter().flat_map(|gpu| &gpu.allocations);
        let own = held.filter(|held| held.pod_uid.as_ref() == Some(&pod.uid));
        if own.map(|held| held.claim.is_some()).all_equal_value() == Ok(true) {
            requested.set(
                GPU,
                requested
                    .get(GPU)
                    .saturating_sub(pod.requests.total.get(GPU)),
            );
        }
    }
    for gpu in gpus.iter().filter(|gpu| gpu.dra.is_some()) {
        let is_claimed = gpu.allocations.iter().any(|held| held.claim.is_some());
        if is_claimed || (!gpu.offer_as().has_plugin() && !gpu.offers.is_empty()) {
            allocatable.set(GPU, allocatable.get(GPU).saturating_add(1));
            requested.set(GPU, requested.get(GPU).saturating_add(is_claimed.into()));
        }
    }
}

/// The part of the node that these amounts are: a mean over its kinds of resource, in which each accelerator weighs
/// 100, and CPU and memory 1.
#[allow(clippy::cast_precision_loss, reason = "a ratio for people")]
fn part(amounts: &Resources, allocatable: &Resources) -> f64 {
    let weight = |name| {
        if is_accelerator(name) {
            100.0
        } else {
            f64::from(u8::from(["cpu", "memory"].contains(&name)))
        }
    };
    let (sum, weights) = allocatable
        .iter()
        .fold((0.0, 0.0), |(sum, weights), (name, all)| {
            (
                sum + weight(name) * (amounts.get(name) as f64 / all as f64).min(1.0),
                weights + weight(name),
            )
        });
    if weights > 0.0 { sum / weights } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use crate::api::names::resource::GPU;

    #[test]
    fn accelerators_weigh_a_hundred_times_cpu_and_memory_and_nothing_else_counts() {
        let node = [(GPU, 8), ("cpu", 64), ("memory", 100), ("pods", 10)].into();
        let part = super::part(&[(GPU, 2), ("cpu", 32), ("pods", 10)].into(), &node);
        assert!((part - 25.5 / 102.0).abs() < 1e-12, "{part}");
    }
}

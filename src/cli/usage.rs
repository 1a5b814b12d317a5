//! How used a node is, as one figure.

use crate::api::names::resource::{GPU, is_accelerator};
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

/// Adds the GPUs that only claims can have, or that claims do have. The Node's status has neither.
pub fn add_claimable_gpus(
    node: &NodeEntry,
    requested: &mut Resources,
    allocatable: &mut Resources,
) {
    for gpu in node.all_devices().iter().filter(|gpu| gpu.dra.is_some()) {
        let is_claimed = gpu.allocations.iter().any(|held| held.claim.is_some());
        if is_claimed || (!gpu.offer_as().has_plugin() && !gpu.offers.is_empty()) {
            allocatable.set(GPU, allocatable.get(GPU) + 1);
            // A claim that stands for a request is in the sum already, so the sum has a cap.
            let used = requested.get(GPU) + u64::from(is_claimed);
            requested.set(GPU, used.min(allocatable.get(GPU)).max(requested.get(GPU)));
        }
    }
}

/// The part of the node that these amounts are: a mean over its kinds of resource, in which each accelerator weighs
/// 100, and CPU and memory 1.
#[allow(clippy::cast_precision_loss, reason = "a ratio for people")]
pub fn part(amounts: &Resources, allocatable: &Resources) -> f64 {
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

//! Judges the core's writes against the Queues' specs. It knows one level of queues, and GPUs on every node.

use itertools::Itertools;

use super::dra::objects::CLAIMED;
use super::world::World;
use crate::api::names::resource::{CHANNEL, GPU};
use crate::api::names::{annotation, label};
use crate::api::quantity::Amount;
use crate::api::queue::QuotaEntry;
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::effect::{Eviction, EvictionCause, Write};
use crate::scheduler::order::GangId;

/// GPUs are counted in shares, of which each has four.
const SHARES_IN_A_GPU: u64 = 4;
/// The label of a pod that gets shares under the name of whole GPUs.
pub const SHARER: &str = "sharer";

pub fn queue_of(pod: &PodEntry) -> Option<&str> {
    pod.labels.get(label::QUEUE).map(String::as_str)
}

fn shares(pod: &PodEntry) -> u64 {
    let devices = pod
        .requests
        .total
        .iter()
        .filter(|(name, _)| name.contains('/'));
    let is_shared = pod.labels.contains_key(SHARER);
    let claimed = pod
        .labels
        .get(CLAIMED)
        .map(|gpus| (GPU, gpus.parse().unwrap()));
    devices
        .chain(claimed)
        .map(|(name, units)| {
            if name == GPU && !is_shared {
                units * SHARES_IN_A_GPU
            } else if name == CHANNEL {
                0
            } else {
                units
            }
        })
        .sum()
}

fn stated(world: &World, queue: &str, field: fn(&QuotaEntry) -> &Option<Amount>) -> Option<u64> {
    let mut entries = world.queue(queue)?.spec.quota.iter();
    let entry = entries.find(|own| own.resource == GPU && own.node_selector.is_empty())?;
    Some(field(entry).as_ref()?.0.0.parse::<u64>().unwrap() * SHARES_IN_A_GPU)
}

fn used(world: &World, queue: &str, counts: impl Fn(&PodEntry) -> bool) -> u64 {
    let pods = world.pods().filter(|pod| queue_of(pod) == Some(queue));
    let on_nodes = pods.filter(|pod| pod.occupies().is_some() && counts(pod));
    on_nodes.map(shares).sum()
}

/// `counts` is false for a pod that the core may have taken to be gone with its node.
pub fn check_limit(world: &World, write: &Write, counts: impl Fn(&PodEntry) -> bool) {
    if let Write::Bind(binding) = write
        && world.can_bind(&binding.pod.key.name)
        && let Some(pod) = world.pod(&binding.pod.key.name)
        && let Some(queue) = queue_of(pod)
        && let Some(limit) = stated(world, queue, |entry| &entry.limit)
        && world.node(&binding.placed.node).is_some()
    {
        let total = used(world, queue, counts) + shares(pod);
        assert!(total <= limit, "{} takes {queue} past its limit", pod.key);
    }
}

/// It holds only for a core that has heard of all that happened. Pods that have overrun are fair game.
pub fn check_guarantees(world: &World, write: &Write) {
    let Write::Evict(Eviction {
        gang,
        pods,
        why: EvictionCause::Preemption(..),
        ..
    }) = write
    else {
        return;
    };
    let claimant = world.pods().find(|pod| pod.gang().as_ref() == Some(gang));
    let victims = pods.iter().filter_map(|pod| world.pod(&pod.key.name));
    let of_others = victims.filter(|pod| queue_of(pod) != claimant.and_then(queue_of));
    for (queue, victims) in of_others.into_group_map_by(|pod| queue_of(pod)) {
        let Some(queue) = queue else { continue };
        let guaranteed = stated(world, queue, |entry| &entry.guaranteed).unwrap_or(0);
        let victims = victims.into_iter().filter(|pod| !has_overrun(world, pod));
        let by_gang = victims.into_group_map_by(|pod| pod.gang());
        let sizes = by_gang
            .values()
            .map(|pods| pods.iter().copied().map(shares).sum::<u64>());
        // Only the last gang may take a queue below its guarantee.
        let Some(largest) = sizes.clone().max() else {
            continue;
        };
        let left = used(world, queue, PodEntry::is_active) + largest - sizes.sum::<u64>();
        assert!(
            left > guaranteed,
            "{queue} loses {} to {gang} within its guarantee",
            by_gang.keys().flatten().map(GangId::to_string).join(", ")
        );
    }
}

fn has_overrun(world: &World, pod: &PodEntry) -> bool {
    let declared = world.annotation(&pod.key.name, annotation::MAX_RUN_SECONDS);
    let ran = world.now.duration_since(pod.bound_at.unwrap_or(world.now));
    declared.is_some_and(|seconds| ran.as_secs() >= seconds.parse().unwrap())
}

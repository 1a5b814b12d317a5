//! Judges Bindings by the claims that the API server holds.

use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;

use crate::api::names::resource::GPU;
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::effect::Binding;
use crate::scheduler::simulation::dra::objects::CLAIMED;
use crate::scheduler::simulation::world::World;

fn consumers(claim: &ResourceClaim) -> impl Iterator<Item = &str> {
    let listed = claim
        .status
        .iter()
        .flat_map(|own| own.reserved_for.iter().flatten());
    listed.map(|own| own.uid.as_str())
}

/// Each with its pool.
fn devices(claim: &ResourceClaim) -> impl Iterator<Item = (&str, &str)> {
    let allocated = claim
        .status
        .iter()
        .filter_map(|own| own.allocation.as_ref()?.devices.as_ref());
    let results = allocated.flat_map(|own| own.results.iter().flatten());
    results.map(|own| (own.pool.as_str(), own.device.as_str()))
}

/// For a cluster whose whole GPUs all come through DRA, from their nodes' own pools.
pub fn check_binding(world: &World, pod: &PodEntry, binding: &Binding) {
    let claimed = pod
        .labels
        .get(CLAIMED)
        .map_or(0, |own| own.parse().unwrap());
    let (own, others): (Vec<_>, Vec<_>) = world
        .resource_claims()
        .partition(|claim| consumers(claim).any(|uid| uid == pod.uid));
    let own: Vec<_> = own.into_iter().flat_map(devices).collect();
    let at_hand = own.iter().filter(|(pool, _)| *pool == binding.placed.node);
    assert_eq!(
        at_hand.count() as u64,
        claimed + pod.requests.total.get(GPU),
        "{} is bound to {} with the devices {own:?}",
        pod.key,
        binding.placed.node
    );
    let runs = |uid: &str| world.pod(uid).is_some_and(|pod| pod.occupies().is_some());
    for other in others
        .into_iter()
        .filter(|claim| consumers(claim).any(runs))
    {
        assert!(
            devices(other).all(|device| !own.contains(&device)),
            "{} gets a device of {}",
            pod.key,
            other.name_any()
        );
    }
}

/// Once every deadline has passed.
pub fn check_no_waiting_pod_holds_a_device(world: &World) {
    for uid in world.resource_claims().flat_map(consumers) {
        assert!(
            world
                .pod(uid)
                .is_none_or(|pod| pod.placed.is_some() || !pod.is_active()),
            "{uid} waits, and keeps its devices"
        );
    }
}

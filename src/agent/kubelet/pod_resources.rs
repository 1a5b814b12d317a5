//! Reads the kubelet's record of devices.

use std::collections::{BTreeMap, BTreeSet};

use tonic::transport::Channel;

use super::proto::pods::pod_resources_lister_client::PodResourcesListerClient;
use super::proto::pods::{
    AllocatableResourcesRequest, ContainerDevices, DynamicResource, ListPodResourcesRequest,
};
use crate::agent::ledger::{Holder, Holding, Listing};
use crate::api::key::Key;
use crate::api::names::dra::{CHANNEL_DRIVER, GPU_DRIVER};
use crate::api::names::resource;
use crate::api::node_devices::Vendor;
use crate::model::dra::own_gpus::DeviceName;
use crate::timers;
use crate::vendors::options::NodeOptions;

async fn lister(options: &NodeOptions) -> anyhow::Result<PodResourcesListerClient<Channel>> {
    super::connect(
        super::pod_resources_socket(options),
        timers::POD_RESOURCES_DEADLINE.get(),
    )
    .await
    .map(PodResourcesListerClient::new)
}

/// The kubelet may give an entry for each ID.
fn merged(entries: Vec<ContainerDevices>) -> BTreeMap<String, BTreeSet<String>> {
    let mut merged: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for entry in entries
        .into_iter()
        .filter(|entry| !entry.device_ids.is_empty())
    {
        merged
            .entry(entry.resource_name)
            .or_default()
            .extend(entry.device_ids);
    }
    merged
}

/// The healthy IDs that the kubelet knows, by resource.
pub async fn allocatable(
    options: &NodeOptions,
) -> anyhow::Result<BTreeMap<String, BTreeSet<String>>> {
    let mut lister = lister(options).await?;
    let request = AllocatableResourcesRequest {};
    let response = lister.get_allocatable_resources(request).await?;
    Ok(merged(response.into_inner().devices))
}

pub fn is_ours(holding: &Holding) -> bool {
    Vendor::of_whole(&holding.resource).is_some()
        || holding.resource == resource::CHANNEL
        || holding
            .ids
            .iter()
            .any(|id| id.starts_with("GPU-") || id.starts_with("MIG-"))
}

fn claimed_gpus(claim: &DynamicResource) -> impl Iterator<Item = (Key, DeviceName)> {
    let gpus = claim
        .claim_resources
        .iter()
        .filter(|own| own.driver_name == GPU_DRIVER);
    let names = gpus.filter_map(|own| own.device_name.parse().ok());
    names.map(|name| (Key::new(&claim.claim_namespace, &claim.claim_name), name))
}

fn channel_claim(claim: &DynamicResource) -> Option<Key> {
    let mut devices = claim.claim_resources.iter();
    let has_one = devices
        .any(|own| own.driver_name == CHANNEL_DRIVER && own.device_name.starts_with("channel-"));
    has_one.then(|| Key::new(&claim.claim_namespace, &claim.claim_name))
}

pub async fn list(options: &NodeOptions) -> anyhow::Result<Listing> {
    let mut listing = Listing::default();
    let mut lister = lister(options).await?;
    let response = lister.list(ListPodResourcesRequest {}).await?;
    for pod in response.into_inner().pod_resources {
        let key = Key::new(&pod.namespace, &pod.name);
        for container in pod.containers {
            listing
                .channel_claims
                .extend(container.dynamic_resources.iter().filter_map(channel_claim));
            listing
                .claimed
                .extend(container.dynamic_resources.iter().flat_map(claimed_gpus));
            let holdings = merged(container.devices)
                .into_iter()
                .map(|(resource, ids)| {
                    let holder = Some(Holder {
                        pod: key.clone(),
                        uid: None,
                        container: container.name.clone(),
                    });
                    Holding {
                        resource,
                        ids,
                        holder,
                        ..Holding::default()
                    }
                });
            listing.holdings.extend(holdings.filter(is_ours));
        }
        listing.pods.insert(key);
    }
    Ok(listing)
}

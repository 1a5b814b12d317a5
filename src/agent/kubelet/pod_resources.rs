//! Reads the kubelet's record of devices, and keeps the ledger in line with it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use tonic::transport::Channel;

use super::proto::pods::pod_resources_lister_client::PodResourcesListerClient;
use super::proto::pods::{AllocatableResourcesRequest, ContainerDevices, ListPodResourcesRequest};
use crate::agent::Agent;
use crate::agent::ledger::{Holder, Holding, Listing};
use crate::api::key::Key;
use crate::api::names::resource;
use crate::timers;

async fn lister(kubelet_dir: &Path) -> anyhow::Result<PodResourcesListerClient<Channel>> {
    super::connect(
        kubelet_dir.join("pod-resources/kubelet.sock"),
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
pub async fn allocatable(kubelet_dir: &Path) -> anyhow::Result<BTreeMap<String, BTreeSet<String>>> {
    let mut lister = lister(kubelet_dir).await?;
    let request = AllocatableResourcesRequest {};
    let response = lister.get_allocatable_resources(request).await?;
    Ok(merged(response.into_inner().devices))
}

fn is_ours(holding: &Holding) -> bool {
    [resource::GPU, resource::GAUDI, resource::CHANNEL].contains(&holding.resource.as_str())
        || holding.ids.iter().any(|id| id.starts_with("GPU-"))
}

pub async fn list(kubelet_dir: &Path) -> anyhow::Result<Listing> {
    let mut listing = Listing::default();
    let mut lister = lister(kubelet_dir).await?;
    let response = lister.list(ListPodResourcesRequest {}).await?;
    for pod in response.into_inner().pod_resources {
        let key = Key::new(&pod.namespace, &pod.name);
        for container in pod.containers {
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

/// Asks the kubelet, corrects the ledger, and returns the answer.
pub async fn sync(agent: &Agent) -> anyhow::Result<Listing> {
    // One at a time, so that an older answer cannot undo a newer one.
    let _turn = agent.ledger_turn.lock().await;
    let kubelet_dir = &agent.options.node.kubelet_dir;
    let mut listing = list(kubelet_dir).await?;
    let unrecorded = {
        let state = agent.state.borrow();
        state
            .ledger
            .unrecorded_init_containers(&state.pods, |_| true)
    };
    if !unrecorded.is_empty() {
        listing.holdings.extend(
            super::checkpoint::holdings(&super::plugin_dir(&agent.options.node), &unrecorded)
                .into_iter()
                .filter(is_ours),
        );
    }
    let now = Timestamp::now().as_second();
    let changed = agent.state.send_if_modified(|state| {
        let before = (
            state.ledger.clone(),
            std::mem::take(&mut state.unknown_holders),
            state.ledger_synced,
        );
        state
            .ledger
            .reconcile(&listing, state.pods_synced.then_some(&state.pods), now);
        state.ledger_synced = true;
        let overdue = state
            .ledger
            .holdings()
            .iter()
            .filter(|holding| holding.is_overdue(now));
        state.unknown_holders.extend(overdue.map(|holding| {
            let who = holding.holder.as_ref().map_or_else(
                || "an unknown container".into(),
                |holder| format!("pod {}", holder.pod),
            );
            format!("{who} holds {}", crate::model::list_of(&holding.ids))
        }));
        (&before.0, &before.1, before.2) != (&state.ledger, &state.unknown_holders, true)
    });
    if changed {
        agent.save_or_warn();
    } else {
        // It writes only what an earlier try could not.
        _ = agent.save();
    }
    Ok(listing)
}

/// The kubelet has no watch, so this asks when a pod changes, and now and then.
pub async fn run(agent: Arc<Agent>) {
    loop {
        let answered = sync(&agent).await.is_ok();
        let now = Timestamp::now().as_second();
        let unsettled = agent
            .state
            .borrow()
            .ledger
            .holdings()
            .iter()
            .any(|held| held.unexplained_since.is_some() && !held.is_overdue(now));
        tokio::time::sleep(timers::POD_RESOURCES_SPACING.get()).await;
        _ = tokio::time::timeout(
            if unsettled || !answered {
                timers::LEDGER_POLL_UNSETTLED.get()
            } else {
                timers::LEDGER_POLL_AT_REST.get()
            },
            agent.ledger_due.notified(),
        )
        .await;
    }
}

//! Finds the IDs that the kubelet takes for free although a container holds them.
//!
//! Whenever the kubelet drops a finished pod's devices, it works out afresh which IDs are in use. If an Allocate call is
//! under way then, that call's IDs are left out, and are offered to the next pod too. Any PodResources call can set this
//! off, a monitoring agent's as well as Oarlock's. The kubelet's record of each pod stays right.

use std::collections::BTreeSet;

use super::ledger::{Holder, Holding, Ledger, Listing};
use super::pods::{Pods, Stage};
use crate::api::names::resource::CHANNEL;

/// The IDs to advise against. The ledger adds those of init containers, which the kubelet does not list.
pub fn ids<'a>(
    ledger: &'a Ledger,
    listing: &Listing,
    pods: &Pods,
    resource: &str,
) -> BTreeSet<&'a String> {
    let still_runs = |held: &&Holding| {
        held.holder.as_ref().is_some_and(|holder| {
            listing.pods.contains(&holder.pod)
                && (held.live_pod(pods).is_some() || !pods.contains_key(&holder.pod))
        })
    };
    let holdings = ledger.holdings().iter();
    holdings
        .filter(|held| held.resource == resource)
        .filter(still_runs)
        .flat_map(|held| &held.ids)
        .collect()
}

/// Refuses IDs that the kubelet itself lists for a container. A refusal fails the pod, so nothing less counts.
pub fn check(listing: &Listing, pods: &Pods, resource: &str, ids: &[String]) -> Result<(), String> {
    // An init container's IDs go on to its pod's other containers.
    let keeps_them = |holder: &&Holder| {
        pods.get(&holder.pod).is_none_or(|pod| {
            let is_init = (pod.requests.iter())
                .any(|request| request.init && request.container == holder.container);
            pod.stage != Stage::Finished && !is_init
        })
    };
    // Every channel ID stands for the same device.
    let listed =
        (listing.holdings.iter()).filter(|held| held.resource == resource && resource != CHANNEL);
    for held in listed {
        if let Some(id) = ids.iter().find(|id| held.ids.contains(*id))
            && let Some(holder) = held.holder.as_ref().filter(keeps_them)
        {
            return Err(format!(
                "the kubelet chose {id}, which pod {} holds: create this pod again",
                holder.pod
            ));
        }
    }
    Ok(())
}

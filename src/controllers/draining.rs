//! Which GPUs in use may go off offer for a change of their sharing. A policy's status holds the choice, so that it has
//! one writer and outlasts a leader.

use std::collections::HashSet;

use itertools::Itertools;

use crate::api::condition::Reason;
use crate::api::node_devices::{DeviceStatus, Vendor};
use crate::api::sharing_policy::{DrainingGpu, MaxDraining, Strategy};
use crate::model::list_of;
use crate::scheduler::cache::node::{NodeEntry, NodeObject};

/// More would make the status too large.
const MOST_DRAINING: usize = 500;
const PODS_LISTED: usize = 5;
const GPUS_NAMED: usize = 3;

fn is_draining(device: &DeviceStatus) -> bool {
    device.reason == Some(Reason::Draining.name())
}

fn gpus<'a>(nodes: &[&'a NodeEntry]) -> impl Iterator<Item = (&'a NodeEntry, &'a DeviceStatus)> {
    let of_node = |node: &&'a NodeEntry| {
        let node = *node;
        node.all_devices().iter().map(move |device| (node, device))
    };
    nodes
        .iter()
        .flat_map(of_node)
        .filter(|(_, own)| own.vendor == Vendor::Nvidia)
}

/// Those that drain already go on. The rest of the limit goes to the GPUs with the fewest pods.
pub fn choose(
    nodes: &[&NodeEntry],
    limit: Option<&MaxDraining>,
    before: &[DrainingGpu],
) -> Vec<DrainingGpu> {
    // The GPUs that the policy leaves whole run none of the pods that have to move.
    let concerned =
        gpus(nodes).filter(|(_, gpu)| gpu.awaits_change || gpu.strategy != Strategy::Exclusive);
    let most = limit.unwrap_or(&MaxDraining::usual()).of(concerned.count());
    let before: HashSet<_> = before.iter().map(|own| (&*own.node, &*own.id)).collect();
    let is_new = |node: &NodeEntry, gpu: &DeviceStatus| !before.contains(&(node.name(), &*gpu.id));
    // One that is off offer for another cause drains anyway, and one on a lost node never would.
    let candidates = gpus(nodes).filter(|(node, gpu)| {
        gpu.awaits_change
            && (gpu.reason.is_none() || is_draining(gpu))
            && !node.object().is_some_and(NodeObject::is_lost)
    });
    let in_order =
        candidates.sorted_by_cached_key(|(node, gpu)| (is_new(node, gpu), gpu.holders().len()));
    let chosen = in_order
        .take(most.min(MOST_DRAINING))
        .map(|(node, gpu)| DrainingGpu {
            node: node.name().into(),
            id: gpu.id.clone(),
            index: gpu.index,
            pods: gpu
                .holders()
                .into_iter()
                .take(PODS_LISTED)
                .map(String::from)
                .collect(),
        });
    chosen
        .sorted_by(|a, b| (&a.node, a.index).cmp(&(&b.node, b.index)))
        .collect()
}

/// A clause for each of the first GPUs that drain, and one for those that wait for their turn.
pub fn describe(nodes: &[&NodeEntry]) -> Vec<String> {
    let draining = gpus(nodes).filter(|(_, gpu)| is_draining(gpu) && !gpu.holders().is_empty());
    let name = |(node, gpu): (&NodeEntry, &DeviceStatus)| {
        let pods = list_of(gpu.holders());
        format!(
            "GPU {} on {} drains, and is held by {pods}",
            gpu.index,
            node.name()
        )
    };
    let mut clauses = draining.map(name).collect_vec();
    let more = clauses.split_off(clauses.len().min(GPUS_NAMED)).len();
    clauses.extend((more > 0).then(|| format!("{more} more drain")));
    let waiting = gpus(nodes).filter(|(_, gpu)| gpu.awaits_change && gpu.reason.is_none());
    let waiting = waiting.count();
    clauses.extend(
        (waiting > 0).then(|| format!("maxDraining keeps {waiting} more on offer as they were")),
    );
    clauses
}

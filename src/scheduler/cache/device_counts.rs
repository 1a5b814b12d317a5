//! How many devices the cluster has, how many have failed, and how many some pods take or leave idle.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;

use super::Cache;
use super::index::NodeId;
use super::pod::PodId;
use crate::api::names::dra::GPU_DRIVER;
use crate::api::names::resource::GPU;
use crate::api::node_devices::Health;
use crate::model::charge::{self, WHOLE_GPU};

impl Cache {
    /// The devices that have a fault, or are on a lost node.
    pub fn failed_devices(&self) -> u64 {
        let of_node = |node: NodeId| {
            let is_lost = self.lost_nodes.contains(node);
            let devices = self[node].all_devices().iter();
            devices
                .filter(|own| is_lost || own.health == Health::Unhealthy)
                .count() as u64
        };
        self.existing_nodes().iter().map(of_node).sum()
    }

    /// The devices of all nodes, healthy or not.
    pub fn fleet_size(&self) -> u64 {
        let of_node = |node: NodeId| match (self[node].all_devices(), self[node].node()) {
            ([], Some(node)) => node
                .allocatable
                .get(GPU)
                .saturating_add(node.allocatable.other_vendors_devices()),
            (devices, _) => devices.len() as u64,
        };
        let each = self.existing_nodes().iter().map(of_node);
        each.fold(0, u64::saturating_add)
    }

    /// The devices that the pods take, with their shares rounded up together.
    pub fn devices_taken(&self, pods: &[PodId]) -> u64 {
        let taken = |id: &PodId| {
            let (pod, requests) = (&self[*id], &self[*id].requests.total);
            let entry = self.node_of(pod).map(|node| &self[node]);
            let gpus = match entry.and_then(|own| Some((own.node()?, own.agent()))) {
                Some((node, agent)) => self
                    .with_held_devices(*id, requests, node)
                    .charge(GPU, agent),
                None => charge::with_division(GPU, requests, |_| None),
            };
            let cards = requests.other_vendors_devices().saturating_mul(WHOLE_GPU);
            gpus.saturating_add(cards)
        };
        let sum = pods.iter().map(taken).fold(0, u64::saturating_add);
        sum.div_ceil(WHOLE_GPU)
    }

    /// How many devices the pods hold and since when, if none of those has done any work for the agents' set time.
    pub fn idleness(&self, pods: impl IntoIterator<Item = PodId>) -> Option<(usize, Timestamp)> {
        let (mut devices, mut since) = (BTreeSet::new(), None);
        for pod in pods.into_iter().map(|pod| &self[pod]) {
            let has_claimed = pod
                .bound()
                .is_some_and(|own| self.has_claimed(pod, &own.node, GPU_DRIVER));
            if pod.requests.accelerators() == 0 && !has_claimed {
                continue;
            }
            let mut held = self.node(&pod.bound()?.node)?.devices_of(pod).peekable();
            held.peek()?;
            for device in held {
                since = since.max(Some(device.idle_since.as_ref()?.0));
                devices.insert(&device.id);
            }
        }
        Some((devices.len(), since?))
    }
}

//! What must hold once the cluster has come to rest, and once it has been emptied.

use std::collections::{BTreeMap, BTreeSet};

use super::{Checker, GPU, asks, holds_room, is_live};
use crate::soak::history::Pod;

fn has_channel(pod: &Pod) -> bool {
    asks(pod, "oarlock.dev/imex-channel") > 0
}

impl<'a> Checker<'a> {
    pub(super) fn settle(&mut self) {
        self.settled = true;
        for (gang, _) in self.half_started() {
            self.require(0, false, || format!("gang {gang} is half started"));
        }
        let pods: Vec<&Pod> = self.pods.values().copied().collect();
        for pod in &pods {
            self.require(0, !pod.terminating, || {
                format!("{} is terminating", pod.name)
            });
            // One whose node belongs to another domain waits, as it should.
            let contested = !pod.ours && has_channel(pod);
            self.require(
                0,
                !holds_room(pod) || pod.phase == "Running" || contested || self.may_wait(pod),
                || format!("{} has not started", pod.name),
            );
            self.require(0, !self.outstays_a_loss(pod), || {
                format!("gang {} has lost a member, and was not evicted", pod.gang)
            });
            self.require(0, !self.plainly_fits(pod), || {
                format!("gang {} waits, and fits", pod.gang)
            });
        }
        for (node, listed) in self.ledgers.clone() {
            let holders = pods.iter().filter(|pod| {
                pod.node.as_deref() == Some(node)
                    && holds_room(pod)
                    && pod.requests.keys().any(|name| name.starts_with(GPU))
            });
            let (holders, listed): (BTreeSet<_>, BTreeSet<_>) = (
                holders.map(|pod| &pod.uid).collect(),
                listed.iter().collect(),
            );
            self.require(0, holders == listed, || {
                format!("the ledger of {node} has {listed:?}, and its pods are {holders:?}")
            });
        }
        for (node, _, _) in self
            .domains
            .values()
            .copied()
            .flat_map(|domain| &domain.members)
            .collect::<Vec<_>>()
        {
            let used = pods
                .iter()
                .any(|pod| pod.node.as_ref() == Some(node) && holds_room(pod) && has_channel(pod));
            self.require(0, used, || format!("{node} is in a domain with no pod"));
        }
    }

    fn outstays_a_loss(&self, pod: &'a Pod) -> bool {
        let Some(gang) = self.gangs.get(&*pod.gang) else {
            return false;
        };
        let present = self.members(&pod.gang).count() + gang.succeeded - gang.start.earlier;
        pod.evicts_on_loss && is_live(pod) && present < gang.start.needed
    }

    /// Another scheduler's pod has taken its node for another domain, or its own domain has been deleted.
    fn may_wait(&self, pod: &Pod) -> bool {
        let rival = |other: &&Pod| {
            !other.ours && other.node == pod.node && holds_room(other) && has_channel(other)
        };
        has_channel(pod) && self.pods.values().any(rival)
    }

    /// Whether it waits in a gang of whole GPUs that has all its pods, and that one rack's fixed GPUs have room for.
    fn plainly_fits(&self, pod: &'a Pod) -> bool {
        let waiting = self
            .pods
            .values()
            .filter(|other| other.gang == pod.gang && other.node.is_none())
            .count();
        let plain = pod.ours && pod.requests.len() == 1 && asks(pod, GPU) > 0 && pod.node.is_none();
        if !plain
            || self.may_be_held_by_queues(pod)
            || waiting < pod.min
            || self
                .pods
                .values()
                .any(|other| other.gang == pod.gang && holds_room(other))
        {
            return false;
        }
        let mut seats: BTreeMap<&str, u64> = BTreeMap::new();
        for node in self.nodes.values().filter(|node| !node.tainted) {
            let there = self
                .pods
                .values()
                .filter(|other| other.node.as_ref() == Some(&node.name) && holds_room(other));
            *seats.entry(&node.rack).or_default() += node
                .fixed_gpus
                .saturating_sub(there.map(|other| asks(other, GPU)).sum())
                / asks(pod, GPU);
        }
        seats.values().any(|seats| *seats >= pod.min as u64)
    }

    pub(super) fn empty(&mut self) {
        let left = (
            self.pods.len(),
            self.groups.values().copied().collect::<Vec<_>>(),
            self.domains.len(),
        );
        self.require(9, left == (0, Vec::new(), 0), || {
            format!("these pods, groups and domains are left: {left:?}")
        });
        for daemons in self.daemons.clone().into_values() {
            self.require(
                9,
                daemons.pids.is_empty() && daemons.exclusive_gpus == 0,
                || format!("this is left: {daemons:?}"),
            );
        }
    }
}

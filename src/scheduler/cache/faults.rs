//! Which pods a failed device, a lost node or a broken fabric reaches.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;

use itertools::Itertools;

use super::index::NodeId;
use super::node::{Contact, NodeEntry, NodeObject};
use super::pod::{PodEntry, PodId, PodPhase, PodRef};
use super::{Cache, ClusterEvent, Reconcile};
use crate::api::condition::Reason;
use crate::api::key::Key;
use crate::api::node_devices::{Allocation, DeviceStatus, FabricStatus, Health};
use crate::model::list_of;
use crate::vendors;

#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub pod: PodRef,
    pub node: String,
    /// `DeviceFault`, `NodeLost` or `FabricBroken`.
    pub reason: Reason,
    /// Any other may pass.
    pub is_fatal: bool,
    what: String,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (pod, node) = (&self.pod.key.name, &self.node);
        write!(f, "pod {pod} on node {node}: {}", self.what)
    }
}

/// The agent knows no UID for a pod that it has heard of only from the kubelet.
fn is_held_by(held: &Allocation, pod: &PodEntry) -> bool {
    match &held.pod_uid {
        Some(uid) => *uid == pod.uid,
        None => pod.phase == PodPhase::Running && held.pod == pod.key.to_string(),
    }
}

impl NodeEntry {
    pub fn devices_of<'a>(&'a self, pod: &'a PodEntry) -> impl Iterator<Item = &'a DeviceStatus> {
        let devices = self.all_devices().iter();
        devices.filter(|device| device.allocations.iter().any(|held| is_held_by(held, pod)))
    }

    fn has_fabric_trouble(&self) -> bool {
        self.fabric()
            .is_some_and(|fabric| fabric.message.is_some() || !fabric.unreachable.is_empty())
    }

    /// False when nothing on it could be news to a pod's owner.
    pub(super) fn is_troubled(&self) -> bool {
        let is_odd = |own: &DeviceStatus| {
            own.health == Health::Unhealthy
                || own.idle_since.is_some()
                || !own.instance_faults().is_empty()
        };
        !self.pods().is_empty()
            && (self.object().is_none_or(NodeObject::is_lost)
                || self.all_devices().iter().any(is_odd)
                || self.has_fabric_trouble())
    }

    /// Each with whether it is fatal.
    fn own_faults(&self, pod: &PodEntry) -> Vec<(Reason, bool, String)> {
        let lost = match self.object().map(|own| own.contact) {
            None => Some((true, "the node has been deleted")),
            Some(Contact::Silent) => Some((true, "the node has stopped reporting")),
            Some(Contact::NotReady) => Some((false, "the node is not Ready")),
            Some(Contact::Ready) => None,
        };
        let lost = lost.map(|(is_fatal, what)| (Reason::NodeLost, is_fatal, what.into()));
        let unhealthy = self
            .devices_of(pod)
            .filter(|device| device.health == Health::Unhealthy);
        let describe = |device: &DeviceStatus| {
            (
                Reason::DeviceFault,
                vendors::is_fatal(device),
                device.describe_fault(),
            )
        };
        let mut faults = unhealthy.map(describe).collect_vec();
        for device in self.devices_of(pod) {
            let held = device
                .allocations
                .iter()
                .filter(|held| is_held_by(held, pod));
            let slots = held.flat_map(|held| &held.instances).collect_vec();
            let own = device.instance_faults().iter();
            for fault in own.filter(|fault| slots.contains(&&fault.slot)) {
                let what = device.describe_instance_fault(fault);
                faults.push((Reason::DeviceFault, fault.fatal, what));
            }
        }
        faults.extend(lost);
        faults
    }
}

impl Cache {
    /// The worst fault of each of these pods that has one.
    pub fn faults(&self, pods: impl IntoIterator<Item = PodId>) -> Vec<Fault> {
        let (mut faults, mut fabrics) = (Vec::new(), HashMap::new());
        for pod in pods.into_iter().map(|pod| &self[pod]) {
            let Some(node) = pod.bound().and_then(|placed| self.node(&placed.node)) else {
                continue;
            };
            if !pod.is_active() || !node.is_troubled() && pod.domain.is_none() {
                continue;
            }
            let mut own = node.own_faults(pod);
            if let Some(domain) = pod.domain_key() {
                let broken = fabrics
                    .entry(domain)
                    .or_insert_with(|| self.fabric_faults(domain));
                let what = broken.get(node.name()).cloned();
                own.extend(what.map(|what| (Reason::FabricBroken, false, what)));
            }
            let worst = own.into_iter().min_by_key(|(_, is_fatal, _)| !is_fatal);
            faults.extend(worst.map(|(reason, is_fatal, what)| Fault {
                pod: pod.reference(),
                node: node.name().into(),
                reason,
                is_fatal,
                what,
            }));
        }
        faults.sort_by(|a, b| a.pod.key.cmp(&b.pod.key));
        faults
    }

    /// The nodes that break a degraded domain. Both ends of a broken link complain, so it counts against the end that
    /// has more of them, or else the one that has been in the domain longer: that one has seen its peer replaced in vain.
    fn fabric_faults(&self, key: &Key) -> BTreeMap<&str, String> {
        let Some(domain) = self.domain(key).filter(|domain| domain.degraded) else {
            return BTreeMap::new();
        };
        let (mut faults, mut joined) = (BTreeMap::new(), BTreeMap::new());
        let mut ready: BTreeMap<(&str, u32), (&str, &FabricStatus)> = BTreeMap::new();
        for pod in self.pods_of(key).sorted_by_key(|pod| pod.bound_at) {
            let node = pod.bound().and_then(|placed| self.node(&placed.node));
            let Some((node, fabric)) = node.and_then(|node| Some((node, node.fabric()?))) else {
                continue;
            };
            let order = node.devices().and_then(|own| own.spec.fabric.as_ref());
            let Some(order) = order.filter(|_| fabric.domain_uid.as_ref() == Some(&domain.uid))
            else {
                continue;
            };
            joined.entry(node.name()).or_insert(pod.bound_at);
            if let Some(why) = &fabric.message {
                faults.insert(node.name(), format!("its IMEX daemon is failing: {why}"));
            } else if fabric.ready {
                ready.insert((&order.clique_id, order.index), (node.name(), fabric));
            }
        }
        let mut cut_off: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
        for (&(clique, _), &(node, fabric)) in &ready {
            for index in &fabric.unreachable {
                if let Some(&(peer, _)) = ready.get(&(clique, *index)) {
                    cut_off.entry(node).or_default().insert(peer);
                    cut_off.entry(peer).or_default().insert(node);
                }
            }
        }
        let blame = |node: &str| {
            let links = cut_off.get(node).map(BTreeSet::len);
            (links, std::cmp::Reverse(joined.get(node)), node.to_owned())
        };
        for (node, peers) in &cut_off {
            if peers.iter().any(|peer| blame(peer) < blame(node)) {
                let what = format!("it has no IMEX connection to {}", list_of(peers));
                faults.insert(node, what);
            }
        }
        faults
    }

    pub fn lost_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.lost_nodes.iter()
    }

    /// For a node that has changed, and `was_troubled` before that.
    pub(super) fn tell_holders(&mut self, node: NodeId, was_troubled: bool) {
        if !was_troubled && !self[node].is_troubled() {
            return;
        }
        let gangs = self.pods_on(&self[node]).filter_map(PodEntry::gang);
        let gangs: BTreeSet<_> = gangs.collect();
        self.events
            .extend(gangs.into_iter().map(ClusterEvent::GangStatus));
        self.reconcile(Reconcile::Faults(self[node].name().into()));
        for domain in self[node].domains().clone() {
            if self.domain(&domain).is_some_and(|own| own.degraded) {
                self.tell_domain_members(&domain);
            }
        }
    }

    /// Which of a domain's nodes has the fault depends on what all of them say.
    pub(super) fn tell_domain_members(&mut self, domain: &Key) {
        let gangs: BTreeSet<_> = self.pods_of(domain).filter_map(PodEntry::gang).collect();
        let nodes = self.fabric_faults(domain).into_keys().map(String::from);
        let reports = nodes.map(Reconcile::Faults).map(ClusterEvent::Reconcile);
        let events = gangs.into_iter().map(ClusterEvent::GangStatus);
        let events = events.chain(reports).collect_vec();
        self.events.extend(events);
    }
}

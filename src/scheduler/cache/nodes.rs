//! Reading and changing the cache's nodes, and working out their room.

use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;

use super::index::{NodeId, NodeSet};
use super::node::{NodeEntry, NodeObject};
use super::pod::{PodEntry, PodId};
use super::{Cache, ClusterEvent, Reconcile, Subject};
use crate::api::names::{dra, resource};
use crate::api::node_devices::{NodeDevices, Offer};
use crate::model::charge;
use crate::model::dra::own_gpus::offered_forms;
use crate::model::node::{Node, NodeInfo, PodInfo, as_if_idle, still_on_offer};
use crate::model::policy::rules_for;

/// For which moment a node's room is worked out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum When {
    Now,
    /// Once its kubelet and its agent have caught up with the pods that are left out.
    Eventually,
}

impl std::ops::Index<NodeId> for Cache {
    type Output = NodeEntry;

    fn index(&self, id: NodeId) -> &NodeEntry {
        &self.nodes[id.index()]
    }
}

fn offers(published: Option<&NodeDevices>) -> impl Iterator<Item = &Offer> {
    let agent = published.and_then(|published| published.status.as_ref());
    let devices = agent.into_iter().flat_map(|agent| &agent.devices);
    devices.flat_map(|device| &device.offers)
}

impl Cache {
    pub fn node_id(&self, name: &str) -> Option<NodeId> {
        self.node_ids.get(name).copied()
    }

    pub fn node(&self, name: &str) -> Option<&NodeEntry> {
        Some(&self[self.node_id(name)?])
    }

    pub fn nodes_by_name(&self) -> impl Iterator<Item = &NodeEntry> {
        self.nodes
            .iter()
            .map(|(_, entry)| entry)
            .sorted_by_key(|entry| entry.name())
    }

    /// The entries that have a Node.
    pub fn existing_nodes(&self) -> &NodeSet {
        &self.existing_nodes
    }

    pub fn existing_node(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(id.index())?.node()
    }

    pub fn on_demand_nodes(&self) -> &NodeSet {
        &self.on_demand_nodes
    }

    pub fn pods_on<'a>(&'a self, node: &'a NodeEntry) -> impl Iterator<Item = &'a PodEntry> {
        node.pods().iter().map(|id| &self[*id])
    }

    /// The room that a node has with only some of its pods.
    pub fn node_info(&self, id: NodeId, when: When, is_there: impl Fn(PodId) -> bool) -> NodeInfo {
        let entry = &self[id];
        let Some(node) = entry.node() else {
            return NodeInfo::default();
        };
        let present = entry.pods().iter().filter(|pod| is_there(**pod));
        let present: Vec<&PodEntry> = present.map(|pod| &self[*pod]).collect();
        let net = super::expected::net_requests(&present);
        let mut pods: Vec<PodInfo> = present.iter().map(|pod| pod.info()).collect();
        for (at, requests) in &net {
            pods[*at].requests = requests;
        }
        let has_pod = |uid: &str| self.pods_on(entry).any(|pod| pod.uid == uid);
        let devices = entry.devices().map(|own| still_on_offer(own, has_pod));
        let mut info = match devices.as_deref() {
            Some(devices) if when == When::Eventually && self.on_demand_nodes.contains(id) => {
                let (node, devices) = as_if_idle(node, devices);
                NodeInfo::of(&node, Some(&devices), &pods)
            }
            devices => NodeInfo::of(node, devices, &pods),
        };
        if let Some(agent) = entry.agent()
            && entry.trails(
                rules_for(&self.policies, &node.labels),
                &self.may_drain(node).unwrap_or_default(),
            )
        {
            info.changing = agent
                .resources
                .iter()
                .filter(|name| *name != resource::CHANNEL)
                .cloned()
                .collect();
            info.close_to_claims();
        }
        self.take_claimed_gpus(entry, &mut info, when, &is_there);
        self.count_free_devices(node, &mut info, when, &is_there);
        if when == When::Now {
            for gpu in entry.withheld_gpus() {
                info.withhold(gpu);
            }
        }
        info
    }

    /// The pods on the node, or on their way to it, that need one of its MPS or IMEX daemons.
    pub fn daemon_users(&self, node: &str) -> Vec<&PodEntry> {
        let Some(entry) = self.node(node) else {
            return Vec::new();
        };
        let needs_one = |pod: &&PodEntry| {
            let requested = pod.requests.devices.iter().map(|own| own.resource.as_str());
            let has_channel = self.has_claimed(pod, node, dra::CHANNEL_DRIVER);
            let mut resources = requested.chain(has_channel.then_some(resource::CHANNEL));
            // Any claim's configuration may ask for MPS.
            pod.placed.is_some()
                && (resources.any(|name| entry.needs_daemon_for(name))
                    || self.has_claimed(pod, node, dra::GPU_DRIVER))
        };
        self.pods_on(entry).filter(needs_one).collect()
    }

    pub fn set_node(&mut self, name: &str, mut object: Option<NodeObject>) {
        let id = self.node_entry(name);
        if let Some(object) = &mut object {
            self.add_backed_resources(&mut object.node);
        }
        if self[id].object() != object.as_ref() {
            let was_troubled = self[id].is_troubled();
            // Recovering gangs keep off a lost node.
            let was_lost = self.lost_nodes.contains(id);
            if was_lost {
                self.lost_nodes.remove(id);
                self.events.push(ClusterEvent::Freed(id));
            }
            if object.as_ref().is_some_and(NodeObject::is_lost) {
                self.lost_nodes.insert(id);
                if !was_lost {
                    self.wake_reservers(id);
                }
            } else if was_lost && object.is_some() {
                self.events
                    .push(ClusterEvent::Changed(Subject::NodeReturned));
            }
            let before = self.nodes[id.index()]
                .replace_object(object)
                .map(|object| object.node);
            self.count_backed_resources(before.as_ref(), id);
            let after = self.nodes[id.index()].node();
            if before.as_ref() != after {
                if after.is_some() {
                    self.existing_nodes.insert(id);
                } else {
                    self.existing_nodes.remove(id);
                }
                self.indexes.note_node(id, before.as_ref(), after);
                // A full node can grow and still have nothing free, while a preemptor would find more there.
                if after.zip(before.as_ref()).is_some_and(|(after, before)| {
                    after.allocatable.exceeds(&before.allocatable).is_some()
                }) {
                    self.events.push(ClusterEvent::Freed(id));
                }
                self.events.push(ClusterEvent::NodeChanged {
                    id,
                    before: before.map(Box::new),
                });
            }
            self.tell_holders(id, was_troubled);
            self.touch_node(id);
            self.touch_policies();
        }
        self.refresh_and_offer(id);
    }

    /// A gang that has reserved room on the node may have to look for other room.
    fn wake_reservers(&mut self, id: NodeId) {
        let reserved = self.pods_on(&self[id]).filter(|pod| pod.reserved.is_some());
        let gangs: BTreeSet<_> = reserved.filter_map(PodEntry::gang).collect();
        self.events
            .extend(gangs.into_iter().map(ClusterEvent::Gang));
    }

    pub fn set_devices(&mut self, name: &str, devices: Option<Arc<NodeDevices>>) {
        let id = self.node_entry(name);
        let entry = &mut self.nodes[id.index()];
        let progress = |entry: &NodeEntry| {
            Some((
                entry.devices()?.metadata.generation,
                entry.agent().map(|agent| agent.conditions.clone()),
                // A policy's status names their pods.
                entry
                    .all_devices()
                    .iter()
                    .filter(|own| own.awaits_change || own.reason.is_some())
                    .cloned()
                    .collect_vec(),
            ))
        };
        let (before, was_troubled) = (progress(entry), entry.is_troubled());
        // As with a Node that grows, the free room need not show this.
        if entry.devices().is_some() && !offers(entry.devices()).eq(offers(devices.as_deref())) {
            self.events.push(ClusterEvent::Freed(id));
        }
        let [old_forms, new_forms] = [entry.devices(), devices.as_deref()].map(|own| {
            own.into_iter()
                .flat_map(|own| &own.status)
                .flat_map(offered_forms)
        });
        let has_new_forms = !old_forms.eq(new_forms);
        entry.set_devices(devices);
        for (resource, units) in charge::divisions(entry.agent()) {
            let per_gpu = units / resource::compute_slices(resource).unwrap_or(1).max(1);
            if per_gpu > 1 {
                self.histogram.observe_sharing(resource, per_gpu);
            }
        }
        if before != progress(entry) {
            self.touch_policies();
        }
        self.tell_holders(id, was_troubled);
        self.touch_node(id);
        self.refresh_and_offer(id);
        if has_new_forms {
            self.follow_catalogue(name);
        }
    }

    /// Offers again the GPUs that were withheld when this pod left.
    pub fn forget_departed(&mut self, node: &str, uid: &str) {
        if let Some(id) = self.node_id(node) {
            self.nodes[id.index()].forget_departed(uid);
            self.refresh_and_offer(id);
        }
    }

    /// Pods and domains can name a node that does not exist, which then gets an entry too.
    pub(super) fn node_entry(&mut self, name: &str) -> NodeId {
        self.node_id(name).unwrap_or_else(|| {
            let id = NodeId::new(self.nodes.insert(NodeEntry::new(name)));
            self.node_ids.insert(name.into(), id);
            id
        })
    }

    pub fn refresh_stale_nodes(&mut self) {
        for id in std::mem::take(&mut self.stale_nodes).iter() {
            self.refresh(id);
        }
    }

    pub(super) fn refresh_and_offer(&mut self, id: NodeId) {
        if self.refresh(id) {
            self.events.push(ClusterEvent::Freed(id));
        }
    }

    /// Works out a node's room again. True when it changed.
    pub(super) fn refresh(&mut self, id: NodeId) -> bool {
        self.recharge_node(id);
        let info = self.node_info(id, When::Now, |_| true);
        if info.has_rival_offers()
            || info
                .own_gpus
                .iter()
                .any(|gpu| gpu.is_on_both_paths || gpu.is_on_demand)
        {
            self.on_demand_nodes.insert(id);
        } else {
            self.on_demand_nodes.remove(id);
        }
        let entry = &mut self.nodes[id.index()];
        let changed = entry.replace_info(info);
        self.indexes.note_room(
            id,
            entry.node().map(|node| (node, entry.info())),
            &self.histogram,
        );
        if entry.is_unused() {
            self.node_ids.remove(self.nodes.remove(id.index()).name());
        }
        changed
    }

    pub(super) fn reclassify_nodes(&mut self) {
        for id in self.existing_nodes.iter() {
            let entry = &self.nodes[id.index()];
            self.indexes.note_room(
                id,
                entry.node().map(|node| (node, entry.info())),
                &self.histogram,
            );
        }
    }

    /// The node, and every domain that has it or wants it.
    pub(super) fn touch_node(&mut self, id: NodeId) {
        let entry = &self.nodes[id.index()];
        let domains = entry
            .domains()
            .iter()
            .chain(&entry.info().domains)
            .cloned()
            .map(Reconcile::Domain);
        let objects = domains.chain([Reconcile::Node(entry.name().into())]);
        self.events.extend(objects.map(ClusterEvent::Reconcile));
    }
}

//! The cluster, kept compact and updated in place. Each update lists what it may have affected.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::jiff::Timestamp;

use super::domain::DomainEntry;
use super::gang::{GangEntry, GangId, GroupEntry};
use super::node::{NodeEntry, NodeObject};
use super::pod::{Placed, PodEntry};
use super::shortlist::Rankings;
use super::storage::Storage;
use crate::api::condition::Cause;
use crate::api::coscheduling::ForeignGroup;
use crate::api::key::Key;
use crate::api::names::{label, resource};
use crate::api::node_devices::NodeDevices;
use crate::api::sharing_policy::SharingPolicySpec;
use crate::api::workload::{self, DeviceAssignment};
use crate::model::packing::WorkloadHistogram;

use crate::model::constraints::Labels;
use crate::model::node::{Node, NodeInfo, PodInfo};
use crate::model::on_demand;
use crate::model::policy::{Policies, rules_for};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Touched {
    /// Its members or spec changed.
    Gang(GangId),
    /// What its members are told may be out of date.
    Verdict(GangId),
    /// Something changed that could help any waiting gang.
    NodeInfo,
    /// This node may have more room.
    Freed(String),
    /// A pod has left this node's on-demand GPUs before its agent said that it had come.
    Departed(String),
    /// A pod was bound, which could help a gang that wants to be near it or to preempt it.
    Neighbours,
    Domain(Key),
    Node(String),
    Policy(String),
}

/// Read the fields freely; write only through the methods, which keep the cross-references whole.
#[derive(Default)]
pub struct Cache {
    pub nodes: BTreeMap<Arc<str>, NodeEntry>,
    pub pods: HashMap<Key, PodEntry>,
    pub gangs: HashMap<GangId, GangEntry>,
    pub groups: HashMap<Key, GroupEntry>,
    pub domains: HashMap<Key, DomainEntry>,
    /// The pods that ask for a channel, by the domain that they belong to.
    pub domain_pods: HashMap<Key, BTreeSet<Key>>,
    /// The unfinished pods that name a domain and ask for no channel.
    pub channelless: HashMap<Key, BTreeSet<Key>>,
    pub policies: Policies,
    /// How many pods each Job, StatefulSet and ReplicaSet runs at once, by UID.
    pub owner_sizes: HashMap<String, u32>,
    /// The pods on nodes that have required anti-affinity.
    pub repelling: BTreeSet<Key>,
    /// The pods that room is kept for: nominated by another scheduler, or reserved by Oarlock.
    pub expected: BTreeSet<Key>,
    /// How many placed pods have each priority, among those that could be preempted.
    pub priorities: BTreeMap<i32, usize>,
    /// The one gang that reserves nodes because it has waited.
    pub reserver: Option<GangId>,
    /// `scheduling.x-k8s.io` groups, by the PodGroup that is derived from each.
    pub foreign_groups: HashMap<Key, ForeignGroup>,
    pub namespaces: HashMap<Key, Labels>,
    /// Each disruption budget's selector, and how many pods it lets go now.
    pub budgets: HashMap<Key, (LabelSelector, usize)>,
    /// Pods whose eviction was refused, by UID, and until when they are not chosen again.
    pub shielded: HashMap<String, Timestamp>,
    pub storage: Storage,
    pub mix: WorkloadHistogram,
    pub(super) rankings: Rankings,
    owner_gangs: HashMap<String, BTreeMap<GangId, usize>>,
    touched: Vec<Touched>,
}

impl Cache {
    pub fn take_touched(&mut self) -> Vec<Touched> {
        std::mem::take(&mut self.touched)
    }

    pub(super) fn touch(&mut self, touched: Touched) {
        self.touched.push(touched);
    }

    /// Sets an entry of a table that any waiting gang may depend on.
    pub fn put<T: PartialEq>(
        &mut self,
        table: fn(&mut Self) -> &mut HashMap<Key, T>,
        key: &Key,
        value: Option<T>,
    ) {
        if table(self).get(key) != value.as_ref() {
            table(self).remove(key);
            table(self).extend(value.map(|value| (key.clone(), value)));
            self.touched.push(Touched::NodeInfo);
        }
    }

    pub fn set_foreign_group(&mut self, key: &Key, group: Option<ForeignGroup>) {
        let derived = workload::derived_from_foreign(key);
        self.foreign_groups.remove(&derived);
        self.foreign_groups
            .extend(group.map(|group| (derived.clone(), group)));
        self.touched.push(Touched::Gang(GangId::Group(derived)));
    }

    /// Takes a pod from its watch.
    pub fn observe_pod(&mut self, key: &Key, mut pod: Option<PodEntry>) {
        if let Some((new, old)) = pod.as_mut().zip(self.pods.get(key)) {
            // The watch can trail a Binding or an eviction.
            new.terminating |= old.terminating && new.uid == old.uid;
            if new.placed.is_none() && new.uid == old.uid {
                new.placed.clone_from(&old.placed);
                new.reserved = old.reserved.clone().filter(|_| !new.terminating);
            }
            if new == old {
                self.touched.extend(
                    new.gang(key)
                        .filter(|_| new.placed.is_none())
                        .map(Touched::Verdict),
                );
                self.pods.extend(pod.map(|pod| (key.clone(), pod)));
                return;
            }
        }
        if let Some(new) = pod
            .as_ref()
            .filter(|new| self.pods.get(key).is_none_or(|old| old.uid != new.uid))
        {
            let constraints = new
                .unbound
                .as_ref()
                .and_then(|unbound| unbound.constraints.as_deref().ok());
            self.mix
                .observe(&new.requests, constraints, self.nodes.len());
        }
        self.set_pod(key, pod);
    }

    /// Records what the scheduler did with a pod, unless the watch has already told the outcome.
    pub fn place(&mut self, key: &Key, uid: &str, placed: Option<Placed>) {
        if let Some(pod) = self
            .pods
            .get(key)
            .filter(|pod| pod.uid == uid && pod.unbound.is_some())
        {
            self.set_pod(
                key,
                Some(PodEntry {
                    placed,
                    reserved: None,
                    ..pod.clone()
                }),
            );
        }
    }

    pub(super) fn set_pod(&mut self, key: &Key, pod: Option<PodEntry>) {
        let old = self.pods.remove(key);
        let room = |pod: &PodEntry| {
            pod.occupies()
                .map(|node| (node.to_owned(), pod.requests.total.clone()))
        };
        let (before, after) = (old.as_ref().and_then(room), pod.as_ref().and_then(room));
        let looks = |pod: &PodEntry| (pod.placed.is_some(), pod.terminating, pod.labels.clone());
        let changed = old
            .as_ref()
            .zip(pod.as_ref())
            .is_some_and(|(old, new)| old.placed.is_some() && looks(old) != looks(new));
        if let Some((node, _)) = before.as_ref().filter(|_| before != after || changed) {
            self.touched.push(Touched::Freed(node.clone()));
            if let Some(old) = old.as_ref().filter(|_| after.is_none())
                && self
                    .nodes
                    .get_mut(node.as_str())
                    .is_some_and(|entry| entry.note_departure(old))
            {
                self.touched.push(Touched::Departed(node.clone()));
            }
        } else if pod.as_ref().is_some_and(|pod| pod.bound().is_some())
            && old.as_ref().is_none_or(|old| old.bound().is_none())
        {
            self.touched.push(Touched::Neighbours);
        }
        for (entry, present) in [(&old, false), (&pod, true)] {
            if let Some(entry) = entry {
                self.link(key, entry, present);
            }
        }
        self.pods.extend(pod.map(|pod| (key.clone(), pod)));
        if let Some(gang) = old
            .and_then(|old| old.gang(key))
            .filter(|id| self.gangs.get(id).is_some_and(|g| g.members.is_empty()))
        {
            self.gangs.remove(&gang);
        }
        for node in [before, after]
            .into_iter()
            .flatten()
            .map(|(node, _)| node)
            .collect::<BTreeSet<_>>()
        {
            self.refresh(&node);
        }
    }

    /// Adds the pod to every set that lists it, or takes it out of them.
    fn link(&mut self, key: &Key, pod: &PodEntry, present: bool) {
        let mark = |set: &mut BTreeSet<Key>| {
            _ = if present {
                set.insert(key.clone())
            } else {
                set.remove(key)
            }
        };
        if let Some(node) = pod.occupies() {
            mark(&mut self.nodes.entry(node.into()).or_default().pods);
            if !pod.repelling.is_empty() {
                mark(&mut self.repelling);
            }
            if pod.placed.is_none() {
                mark(&mut self.expected);
            } else if !pod.permanent {
                tally(&mut self.priorities, pod.priority, present);
            }
            for claim in &pod.claims {
                enlist(&mut self.storage.users, &claim.key, key, present);
            }
        }
        if let Some(domain) = &pod.domain {
            enlist(&mut self.domain_pods, &domain.key, key, present);
            self.touched.push(Touched::Domain(domain.key.clone()));
            let holders = pod
                .occupies()
                .and_then(|node| self.nodes.get(node))
                .into_iter()
                .flat_map(|node| &node.domains);
            self.touched.extend(holders.cloned().map(Touched::Domain));
        } else if let Some(name) = pod
            .labels
            .get(label::COMPUTE_DOMAIN)
            .filter(|name| !name.is_empty() && !pod.finished())
        {
            let domain = Key::new(&key.namespace, name);
            enlist(&mut self.channelless, &domain, key, present);
            self.touched.push(Touched::Domain(domain));
        }
        let Some(gang) = pod.gang(key) else { return };
        mark(&mut self.gangs.entry(gang.clone()).or_default().members);
        if let Some(owner) = &pod.owner {
            let gangs = self.owner_gangs.entry(owner.clone()).or_default();
            tally(gangs, gang.clone(), present);
            if gangs.is_empty() {
                self.owner_gangs.remove(owner);
            }
        }
        self.touched.push(Touched::Gang(gang));
    }

    /// The room that a node would have with only some of its pods, once its kubelet had caught up with that.
    pub fn eventual_room(&self, node: &str, is_there: &impl Fn(&Key) -> bool) -> NodeInfo {
        let Some((entry, node)) = self
            .nodes
            .get(node)
            .and_then(|entry| Some((entry, entry.node()?)))
        else {
            return NodeInfo::default();
        };
        match entry
            .devices
            .as_deref()
            .filter(|_| entry.room.wholes.is_some())
        {
            Some(devices) => {
                let (node, devices) = on_demand::as_if_idle(node, devices);
                self.room_on(entry, &node, Some(&devices), is_there)
            }
            None => self.room_on(entry, node, entry.devices.as_deref(), is_there),
        }
    }

    /// The room that a node has now for a pod that may overrule some of the others.
    pub fn room(&self, node: &str, is_there: &impl Fn(&Key) -> bool) -> NodeInfo {
        let Some((entry, node)) = self
            .nodes
            .get(node)
            .and_then(|entry| Some((entry, entry.node()?)))
        else {
            return NodeInfo::default();
        };
        let mut room = self.room_on(entry, node, entry.devices.as_deref(), is_there);
        entry
            .departed
            .iter()
            .flat_map(|pod| &pod.gpus)
            .for_each(|gpu| room.withhold(gpu));
        room
    }

    fn room_on(
        &self,
        entry: &NodeEntry,
        node: &Node,
        devices: Option<&NodeDevices>,
        is_there: &impl Fn(&Key) -> bool,
    ) -> NodeInfo {
        let no_note = DeviceAssignment::new();
        let pods = entry
            .pods
            .iter()
            .filter(|key| is_there(key))
            .filter_map(|key| self.pods.get(key))
            .map(|pod| PodInfo {
                uid: &pod.uid,
                requests: &pod.requests,
                note: pod
                    .placed
                    .as_ref()
                    .or(pod.reserved.as_ref())
                    .map_or(&no_note, |placed| &placed.gpus),
                domain: pod.domain.as_ref().map(|domain| &domain.key),
            });
        let mut room = NodeInfo::of(node, devices, &pods.collect::<Vec<_>>());
        if entry.trails(rules_for(&self.policies, &node.labels)) {
            let served = entry.agent().into_iter().flat_map(|agent| &agent.resources);
            room.changing = served
                .filter(|name| *name != resource::CHANNEL)
                .cloned()
                .collect();
        }
        room
    }

    /// The pods on the node, or on their way to it, that need one of its MPS or IMEX daemons.
    pub fn daemon_users(&self, node: &str) -> impl Iterator<Item = &Key> + use<'_> {
        let pods = self
            .nodes
            .get(node)
            .into_iter()
            .flat_map(|entry| entry.pods.iter().map(move |key| (entry, key)));
        let needs_one = |(entry, key): &(&NodeEntry, &Key)| {
            let mut claims = self
                .pods
                .get(*key)
                .filter(|pod| pod.placed.is_some())
                .into_iter()
                .flat_map(|pod| &pod.requests.devices);
            claims.any(|claim| entry.needs_daemon_for(&claim.resource))
        };
        pods.filter(needs_one).map(|(_, key)| key)
    }

    /// Works out a node's room again. True when it changed.
    pub(super) fn refresh(&mut self, name: &str) -> bool {
        let room = self.room(name, &|_| true);
        if let Some((name, _)) = self.nodes.get_key_value(name) {
            self.rankings.note(name, self.nodes.len());
        }
        let Some(entry) = self.nodes.get_mut(name) else {
            return false;
        };
        let changed = std::mem::replace(&mut entry.room, room) != entry.room;
        if entry.is_unused() {
            self.nodes.remove(name);
        }
        changed
    }

    pub fn set_node(&mut self, name: &str, object: Option<NodeObject>) {
        let entry = self.nodes.entry(name.into()).or_default();
        let changed = std::mem::replace(&mut entry.object, object) != entry.object;
        if changed {
            self.touched.push(Touched::Freed(name.into()));
            self.touch_node(name);
            self.touch_policies();
        }
        if changed || self.nodes.get(name).is_some_and(NodeEntry::is_unused) {
            self.refresh(name);
        }
    }

    pub fn forget_departed(&mut self, name: &str, now: Instant) {
        if let Some(entry) = self.nodes.get_mut(name) {
            entry.departed.retain(|pod| pod.until > now);
        }
        self.refresh(name);
    }

    pub fn set_devices(&mut self, name: &str, devices: Option<Arc<NodeDevices>>) {
        let entry = self.nodes.entry(name.into()).or_default();
        let progress = |entry: &NodeEntry| {
            Some((
                entry.devices.as_ref()?.metadata.generation,
                entry.agent().map(|a| a.conditions.clone()),
            ))
        };
        let before = progress(entry);
        entry.set_devices(devices);
        let offers = entry
            .agent()
            .into_iter()
            .flat_map(|agent| &agent.devices)
            .flat_map(|device| &device.offers);
        offers
            .filter(|offer| offer.units > 1)
            .for_each(|offer| self.mix.note_split(&offer.resource, offer.units.into()));
        if before != progress(entry) {
            self.touch_policies();
        }
        self.touch_node(name);
        if self.refresh(name) {
            self.touched.push(Touched::Freed(name.into()));
        }
    }

    /// The node, and every domain that has it or wants it.
    pub(super) fn touch_node(&mut self, name: &str) {
        let Some(entry) = self.nodes.get(name) else {
            return;
        };
        self.touched.push(Touched::Node(name.into()));
        self.touched.extend(
            entry
                .domains
                .iter()
                .chain(&entry.room.domains)
                .cloned()
                .map(Touched::Domain),
        );
    }

    fn touch_policies(&mut self) {
        self.touched
            .extend(self.policies.keys().cloned().map(Touched::Policy));
    }

    pub fn set_group(&mut self, key: &Key, group: Option<GroupEntry>) {
        let id = GangId::Group(key.clone());
        let same = self.groups.get(key) == group.as_ref();
        self.touched.push(if same {
            Touched::Verdict(id)
        } else {
            Touched::Gang(id)
        });
        match group {
            Some(group) => self.groups.insert(key.clone(), group),
            None => self.groups.remove(key),
        };
    }

    pub fn set_policy(&mut self, name: &str, spec: Option<SharingPolicySpec>) {
        let changed = self.policies.get(name) != spec.as_ref();
        self.policies.remove(name);
        self.policies.extend(spec.map(|spec| (name.into(), spec)));
        for node in self
            .nodes
            .keys()
            .filter(|_| changed)
            .map(ToString::to_string)
            .collect::<Vec<_>>()
        {
            if self.refresh(&node) {
                self.touched.push(Touched::Freed(node.clone()));
            }
            self.touched.push(Touched::Node(node));
        }
        self.touch_policies();
    }

    pub fn set_owner_size(&mut self, uid: &str, size: Option<u32>) {
        let old = match size {
            Some(size) => self.owner_sizes.insert(uid.into(), size),
            None => self.owner_sizes.remove(uid),
        };
        if old != size {
            self.touched.extend(
                self.owner_gangs
                    .get(uid)
                    .into_iter()
                    .flat_map(BTreeMap::keys)
                    .cloned()
                    .map(Touched::Gang),
            );
        }
    }

    pub fn set_verdict(&mut self, id: &GangId, verdict: Option<Cause>) {
        if let Some(gang) = self.gangs.get_mut(id) {
            if !gang
                .verdict
                .as_ref()
                .zip(verdict.as_ref())
                .is_some_and(|(old, new)| old.is_same_as(new))
            {
                gang.verdict = verdict;
            }
            self.touched.push(Touched::Verdict(id.clone()));
        }
    }
}

/// Counts one more or one fewer, and keeps no zeros.
fn tally<K: Ord>(counts: &mut BTreeMap<K, usize>, key: K, present: bool) {
    let before = counts.remove(&key).unwrap_or(0);
    counts.extend(
        Some((
            key,
            if present {
                before + 1
            } else {
                before.saturating_sub(1)
            },
        ))
        .filter(|(_, count)| *count > 0),
    );
}

/// Adds a pod to a list or takes it off, and keeps no empty lists.
fn enlist(lists: &mut HashMap<Key, BTreeSet<Key>>, list: &Key, pod: &Key, present: bool) {
    if present {
        lists.entry(list.clone()).or_default().insert(pod.clone());
    } else if lists
        .get_mut(list)
        .is_some_and(|pods| pods.remove(pod) && pods.is_empty())
    {
        lists.remove(list);
    }
}

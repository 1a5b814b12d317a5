//! The cluster, kept compact and updated in place. Each update lists what it may have affected.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use k8s_openapi::jiff::Timestamp;

use super::gang::{GangEntry, GangId, GroupEntry};
use super::node::{NodeEntry, NodeObject};
use super::pod::{Placed, PodEntry};
use crate::api::compute_domain::{ComputeDomain, Member};
use crate::api::condition::Cause;
use crate::api::key::Key;
use crate::api::node_devices::NodeDevices;
use crate::api::sharing_policy::SharingPolicySpec;
use crate::api::workload::GpuNote;
use crate::model::node::{Room, Tenant};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Touched {
    /// Its members or spec changed.
    Gang(GangId),
    /// What its members are told may be out of date.
    Verdict(GangId),
    /// Something changed that could help any waiting gang.
    Room,
    Domain(Key),
    Node(String),
    Policy(String),
}

#[derive(Debug, PartialEq)]
pub struct DomainEntry {
    pub uid: String,
    pub created: Timestamp,
    pub members: Vec<Member>,
    pub hold: bool,
    version: u64,
}

impl DomainEntry {
    pub fn of(domain: &ComputeDomain) -> Self {
        let status = domain.status.clone().unwrap_or_default();
        Self {
            uid: domain.metadata.uid.clone().unwrap_or_default(),
            created: domain.metadata.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default(),
            hold: domain.spec.num_nodes > 0 && !status.started,
            members: status.nodes,
            version: domain.metadata.resource_version.as_ref().and_then(|version| version.parse().ok()).unwrap_or(0),
        }
    }
}

/// Read the fields freely; write only through the methods, which keep the cross-references whole.
#[derive(Default)]
pub struct Index {
    pub nodes: BTreeMap<String, NodeEntry>,
    pub pods: HashMap<Key, PodEntry>,
    pub gangs: HashMap<GangId, GangEntry>,
    pub groups: HashMap<Key, GroupEntry>,
    pub domains: HashMap<Key, DomainEntry>,
    /// The pods that ask for a channel, by the domain that they belong to.
    pub domain_pods: HashMap<Key, BTreeSet<Key>>,
    pub policies: BTreeMap<String, SharingPolicySpec>,
    /// How many pods each Job, StatefulSet and ReplicaSet runs at once, by UID.
    pub owner_sizes: HashMap<String, u32>,
    /// The pods on nodes that have required anti-affinity.
    pub repelling: BTreeSet<Key>,
    owner_gangs: HashMap<String, BTreeMap<GangId, usize>>,
    touched: Vec<Touched>,
}

impl Index {
    pub fn take_touched(&mut self) -> Vec<Touched> {
        std::mem::take(&mut self.touched)
    }

    /// Takes a pod from its watch.
    pub fn observe_pod(&mut self, key: &Key, mut pod: Option<PodEntry>) {
        if let Some((new, old)) = pod.as_mut().zip(self.pods.get(key)) {
            // The watch can trail a Binding.
            if new.placed.is_none() && new.uid == old.uid {
                new.placed.clone_from(&old.placed);
            }
            if new == old {
                self.touched.extend(new.gang(key).filter(|_| new.placed.is_none()).map(Touched::Verdict));
                self.pods.extend(pod.map(|pod| (key.clone(), pod)));
                return;
            }
        }
        self.set_pod(key, pod);
    }

    /// Records what the scheduler did with a pod, unless the watch has already told the outcome.
    pub fn place(&mut self, key: &Key, uid: &str, placed: Option<Placed>) {
        if let Some(pod) = self.pods.get(key).filter(|pod| pod.uid == uid && pod.unbound.is_some()) {
            self.set_pod(key, Some(PodEntry { placed, ..pod.clone() }));
        }
    }

    fn set_pod(&mut self, key: &Key, pod: Option<PodEntry>) {
        let old = self.pods.remove(key);
        let room = |pod: &PodEntry| pod.occupies().map(|node| (node.to_owned(), pod.demand.requests.clone()));
        let (before, after) = (old.as_ref().and_then(room), pod.as_ref().and_then(room));
        if before.is_some() && before != after {
            self.touched.push(Touched::Room);
        }
        for (entry, present) in [(&old, false), (&pod, true)] {
            if let Some(entry) = entry {
                self.link(key, entry, present);
            }
        }
        self.pods.extend(pod.map(|pod| (key.clone(), pod)));
        if let Some(gang) =
            old.and_then(|old| old.gang(key)).filter(|id| self.gangs.get(id).is_some_and(|g| g.members.is_empty()))
        {
            self.gangs.remove(&gang);
        }
        for node in [before, after].into_iter().flatten().map(|(node, _)| node).collect::<BTreeSet<_>>() {
            self.refresh(&node);
        }
    }

    /// Adds the pod to every set that lists it, or takes it out of them.
    fn link(&mut self, key: &Key, pod: &PodEntry, present: bool) {
        let mark = |set: &mut BTreeSet<Key>| _ = if present { set.insert(key.clone()) } else { set.remove(key) };
        if let Some(node) = pod.occupies() {
            mark(&mut self.nodes.entry(node.into()).or_default().pods);
            if !pod.repulsions.is_empty() {
                mark(&mut self.repelling);
            }
        }
        if let Some(domain) = &pod.domain {
            let pods = self.domain_pods.entry(domain.key.clone()).or_default();
            mark(pods);
            if pods.is_empty() {
                self.domain_pods.remove(&domain.key);
            }
            self.touched.push(Touched::Domain(domain.key.clone()));
        }
        let Some(gang) = pod.gang(key) else { return };
        mark(&mut self.gangs.entry(gang.clone()).or_default().members);
        if let Some(owner) = &pod.owner {
            let gangs = self.owner_gangs.entry(owner.clone()).or_default();
            let pods = gangs.entry(gang.clone()).or_default();
            *pods = if present { *pods + 1 } else { pods.saturating_sub(1) };
            if *pods == 0 {
                gangs.remove(&gang);
            }
            if gangs.is_empty() {
                self.owner_gangs.remove(owner);
            }
        }
        self.touched.push(Touched::Gang(gang));
    }

    /// Works out a node's room again. True when it changed.
    fn refresh(&mut self, name: &str) -> bool {
        let Some(entry) = self.nodes.get_mut(name) else { return false };
        let no_note = GpuNote::new();
        let tenants = entry.pods.iter().filter_map(|key| self.pods.get(key)).map(|pod| Tenant {
            uid: &pod.uid,
            demand: &pod.demand,
            note: pod.placed.as_ref().map_or(&no_note, |placed| &placed.gpus),
            domain: pod.domain.as_ref().map(|domain| &domain.key),
        });
        let room = entry
            .node()
            .map(|node| Room::of(node, entry.devices.as_deref(), &tenants.collect::<Vec<_>>()))
            .unwrap_or_default();
        let changed = std::mem::replace(&mut entry.room, room) != entry.room;
        if entry.is_unused() {
            self.nodes.remove(name);
        }
        changed
    }

    pub fn set_node(&mut self, name: &str, object: Option<NodeObject>) {
        let entry = self.nodes.entry(name.into()).or_default();
        if std::mem::replace(&mut entry.object, object) != entry.object {
            self.touched.push(Touched::Room);
            self.touch_node(name);
            self.touch_policies();
        }
        self.refresh(name);
    }

    pub fn set_devices(&mut self, name: &str, devices: Option<NodeDevices>) {
        let entry = self.nodes.entry(name.into()).or_default();
        let progress = |entry: &NodeEntry| {
            Some((entry.devices.as_ref()?.metadata.generation, entry.agent().map(|a| a.conditions.clone())))
        };
        let before = progress(entry);
        entry.devices = devices.map(Box::new);
        if before != progress(entry) {
            self.touch_policies();
        }
        self.touch_node(name);
        if self.refresh(name) {
            self.touched.push(Touched::Room);
        }
    }

    /// The node, and every domain that has it or wants it.
    fn touch_node(&mut self, name: &str) {
        let Some(entry) = self.nodes.get(name) else { return };
        self.touched.push(Touched::Node(name.into()));
        self.touched.extend(entry.domains.iter().chain(&entry.room.domains).cloned().map(Touched::Domain));
    }

    fn touch_policies(&mut self) {
        self.touched.extend(self.policies.keys().cloned().map(Touched::Policy));
    }

    pub fn set_group(&mut self, key: &Key, group: Option<GroupEntry>) {
        let id = GangId::Group(key.clone());
        let same = self.groups.get(key) == group.as_ref();
        self.touched.push(if same { Touched::Verdict(id) } else { Touched::Gang(id) });
        match group {
            Some(group) => self.groups.insert(key.clone(), group),
            None => self.groups.remove(key),
        };
    }

    /// Takes a domain from its watch or from the reply to a write, whichever is newer.
    pub fn set_domain(&mut self, key: &Key, domain: Option<DomainEntry>) {
        self.touched.push(Touched::Domain(key.clone()));
        if domain
            .as_ref()
            .zip(self.domains.get(key))
            .is_some_and(|(new, old)| new.uid == old.uid && new.version < old.version)
        {
            return;
        }
        let names =
            |domain: &DomainEntry| domain.members.iter().map(|member| member.name.clone()).collect::<BTreeSet<_>>();
        let (before, after) =
            (self.domains.remove(key).as_ref().map(names), domain.as_ref().map(names).unwrap_or_default());
        self.domains.extend(domain.map(|domain| (key.clone(), domain)));
        for name in before.unwrap_or_default().union(&after) {
            let domains = &mut self.nodes.entry(name.clone()).or_default().domains;
            if if after.contains(name) { domains.insert(key.clone()) } else { domains.remove(key) } {
                self.touch_node(name);
                self.refresh(name);
            }
            self.touched.push(Touched::Node(name.clone()));
        }
    }

    /// The domain that has the node. Should two list it, the older one has it.
    pub fn domain_of(&self, node: &str) -> Option<(&Key, &DomainEntry)> {
        let listed = self.nodes.get(node)?.domains.iter().filter_map(|key| self.domains.get_key_value(key));
        listed.min_by_key(|(key, domain)| (domain.created, *key))
    }

    pub fn set_policy(&mut self, name: &str, spec: Option<SharingPolicySpec>) {
        if self.policies.get(name) != spec.as_ref() {
            self.touched.extend(self.nodes.keys().cloned().map(Touched::Node));
        }
        match spec {
            Some(spec) => self.policies.insert(name.into(), spec),
            None => self.policies.remove(name),
        };
        self.touch_policies();
    }

    pub fn set_owner_size(&mut self, uid: &str, size: Option<u32>) {
        let old = match size {
            Some(size) => self.owner_sizes.insert(uid.into(), size),
            None => self.owner_sizes.remove(uid),
        };
        if old != size {
            self.touched
                .extend(self.owner_gangs.get(uid).into_iter().flat_map(BTreeMap::keys).cloned().map(Touched::Gang));
        }
    }

    pub fn set_verdict(&mut self, id: &GangId, verdict: Option<Cause>) {
        if let Some(gang) = self.gangs.get_mut(id) {
            gang.verdict = verdict;
            self.touched.push(Touched::Verdict(id.clone()));
        }
    }

    /// Remembers that the gang is whole, so that losing a member later cannot look like half a start.
    pub fn note_start(&mut self, id: &GangId) {
        let started = self.census(id).started.map(|attempt| attempt.id.clone());
        if let Some(gang) = self.gangs.get_mut(id).filter(|_| started.is_some()) {
            gang.started_attempt = started;
        }
    }
}

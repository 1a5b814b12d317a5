//! What the watches have told, and what the scheduler assumes of its own writes. Each change lists its `ClusterEvent`s.

pub mod budget;
mod device_counts;
pub mod domain;
pub mod dra;
pub mod expected;
pub mod faults;
pub mod gangs;
pub mod index;
pub mod node;
mod nodes;
pub mod owner;
pub mod pod;
mod pods;
mod policies;
pub mod queues;
pub mod recent_parts;
mod sources;
pub mod storage;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use slab::Slab;

use self::budget::DisruptionBudget;
use self::domain::DomainEntry;
use self::dra::{Dra, DraUpdate};
use self::index::{Indexes, NodeId, NodeSet};
use self::node::{NodeEntry, NodeObject};
pub use self::nodes::When;
use self::owner::Owners;
use self::pod::{PodEntry, PodId, Presence};
use self::queues::Queues;
pub use self::sources::PriorityClass;
use self::sources::Sources;
use self::storage::{Storage, StorageUpdate};
use super::order::GangId;
use super::source::Description;
use crate::api::compute_domain::ComputeDomain;
use crate::api::key::Key;
use crate::api::node_devices::NodeDevices;
use crate::api::pod_group::PodGroup;
use crate::api::queue::Queue;
use crate::api::sharing_policy::SharingPolicy;
use crate::api::workload::SourceKind;
use crate::client::events::Event;
use crate::model::Labels;
use crate::model::dra::selection::SelectionId;
use crate::model::inter_pod_affinity::PodIdentity;
use crate::model::node::Node;
use crate::model::packing::WorkloadHistogram;
use crate::model::policy::Policies;
use crate::model::quota::Quota;

/// An object as its watch gives it. `None` is one that has gone.
pub enum Update {
    Pod(Option<Box<PodEntry>>),
    Node(Option<Box<NodeObject>>),
    Devices(Option<Arc<NodeDevices>>),
    Group(Option<Arc<PodGroup>>),
    Source(SourceKind, Option<Description>),
    PriorityClass(Option<PriorityClass>),
    Quota(Option<Quota>),
    Queue(Option<Arc<Queue>>),
    /// A pod has shown a mistake that its owner is to hear of.
    Mistake(Box<Event>),
    /// This node's kubelet has refused a pod its GPUs. The Event is for the case that claims took them.
    Refusal {
        node: String,
        event: Box<Event>,
    },
    Domain(Option<Arc<ComputeDomain>>),
    /// From the reply to a write, which the watch may not have shown yet.
    WrittenDomain(Box<ComputeDomain>),
    Policy(Option<Arc<SharingPolicy>>),
    Owner {
        uid: String,
        owner: Option<owner::Owner>,
        /// The gang whose size it adds to, by the label on its template.
        adds_to: Option<Key>,
    },
    Namespace(Option<Labels>),
    Budget(Option<DisruptionBudget>),
    Storage(StorageUpdate),
    Dra(DraUpdate),
}

/// What a change to the cache may mean to a gang or to a controller.
#[derive(Debug)]
pub enum ClusterEvent {
    /// Its members, its spec or its owner changed.
    Gang(GangId),
    /// Only what is reported of it changed.
    GangStatus(GangId),
    /// A Queue's watch has told of it, perhaps only of its status.
    QueueStatus,
    MemberSucceeded {
        gang: GangId,
        attempt: String,
    },
    /// The node may have more room.
    Freed(NodeId),
    /// The node came or went, or its labels, taints or allocatable changed.
    NodeChanged {
        id: NodeId,
        before: Option<Box<Node>>,
    },
    PodAdded(Arc<Presence>),
    PodRemoved(Arc<Presence>),
    /// A Binding has landed, so its pod can now be evicted.
    PodBound {
        priority: i32,
    },
    /// A pod has left the node's on-demand GPUs before its agent said that it had come.
    Departed {
        node: String,
        uid: String,
    },
    Changed(Subject),
    Reconcile(Reconcile),
    Mistake(Box<Event>),
}

/// Something that a gang can wait for, apart from room and from other pods.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    Claim(Key),
    /// The volumes, classes and capacities from which an unbound claim is served.
    FreeStorage,
    Attachments,
    ResourceClaim(Key),
    ClaimTemplate(Key),
    /// The class itself, or the room of its devices that several nodes reach.
    DeviceClass(String),
    /// Its verdicts on more devices.
    Selection(SelectionId),
    /// Any device that a driver publishes.
    Slices,
    Budgets,
    Namespaces,
    /// The ResourceQuotas of this namespace.
    Quotas(String),
    Domain(Key),
    /// This label, on any node.
    NodeLabel(String),
    AnyNodeLabel,
    /// A node that closes to a gang can drop out of its topology spread.
    ClosedNode,
    /// Any lost node's return.
    NodeReturned,
}

/// An object whose controller must look at it again.
#[derive(Clone, Debug, PartialEq)]
pub enum Reconcile {
    Domain(Key),
    Node(String),
    /// The pods on this node may have a fault.
    Faults(String),
    Policy(String),
    /// The DeviceClasses of Oarlock's own drivers.
    Classes,
}

#[derive(Default)]
pub struct Cache {
    nodes: Slab<NodeEntry>,
    node_ids: HashMap<String, NodeId>,
    /// The entries that have a Node.
    existing_nodes: NodeSet,
    lost_nodes: NodeSet,
    /// Those whose allocatable shrinks while a GPU is held in another way: on demand, or by a claim.
    on_demand_nodes: NodeSet,
    pods: Slab<PodEntry>,
    pod_ids: HashMap<Key, PodId>,
    /// The pods that room is kept for: nominated by another scheduler, or reserved by Oarlock.
    nominated: BTreeSet<PodId>,
    /// How many placed pods have each priority, but for static ones.
    priorities: BTreeMap<i32, usize>,
    members: HashMap<GangId, BTreeSet<PodId>>,
    groups: HashMap<Key, Arc<PodGroup>>,
    /// The stand-ins for pods that do not exist yet. They are no members.
    expected: HashMap<GangId, BTreeSet<PodId>>,
    /// The gangs that may have such stand-ins with no room.
    expecting: HashSet<GangId>,
    sources: Sources,
    owners: Owners,
    domains: HashMap<Key, DomainEntry>,
    /// The pods that ask for a channel, by the domain that they belong to.
    domain_pods: HashMap<Key, BTreeSet<PodId>>,
    /// The unfinished pods that name a domain and ask for no channel.
    channelless: HashMap<Key, BTreeSet<PodId>>,
    policies: Policies,
    /// The GPUs that each policy lets drain, by its name and then by their node's.
    draining: HashMap<String, BTreeMap<String, Vec<String>>>,
    namespaces: HashMap<String, Labels>,
    /// By namespace, then by name.
    budgets: HashMap<String, BTreeMap<String, DisruptionBudget>>,
    quotas: HashMap<String, BTreeMap<String, Quota>>,
    queues: Queues,
    storage: Storage,
    dra: Dra,
    histogram: WorkloadHistogram,
    indexes: Indexes,
    /// The nodes whose pods have changed since their room was worked out.
    stale_nodes: NodeSet,
    events: Vec<ClusterEvent>,
}

static NO_LABELS: Labels = Labels::new();

impl Cache {
    pub fn apply(&mut self, key: &Key, update: Update) {
        match update {
            Update::Pod(pod) => self.observe_pod(key, pod.map(|pod| *pod)),
            Update::Node(node) => self.set_node(&key.name, node.map(|node| *node)),
            Update::Devices(devices) => self.set_devices(&key.name, devices),
            Update::Group(group) => self.set_group(key, group),
            Update::Source(kind, description) => self.set_source(kind, key, description),
            Update::PriorityClass(class) => self.set_priority_class(&key.name, class),
            Update::Quota(quota) => self.set_quota(key, quota),
            Update::Queue(queue) => self.set_queue(&key.name, queue),
            Update::Mistake(event) => self.events.push(ClusterEvent::Mistake(event)),
            Update::Refusal { node, event } => self.explain_refusal(&node, event),
            Update::Domain(domain) => self.set_domain(key, domain.as_deref().map(DomainEntry::of)),
            Update::WrittenDomain(domain) => {
                if self
                    .domain(key)
                    .is_some_and(|known| Some(&known.uid) == domain.metadata.uid.as_ref())
                {
                    self.set_domain(key, Some(DomainEntry::of(&domain)));
                }
            }
            Update::Policy(policy) => self.set_policy(&key.name, policy.as_deref()),
            Update::Owner {
                uid,
                owner,
                adds_to,
            } => {
                self.set_owner(&key.namespace, &uid, owner);
                let gangs = self.owners.declare(&uid, adds_to);
                self.events
                    .extend(gangs.into_iter().map(ClusterEvent::Gang));
            }
            Update::Namespace(labels) => self.set_namespace(&key.name, labels),
            Update::Budget(budget) => self.set_budget(key, budget),
            Update::Dra(update) => self.apply_dra(key, update),
            Update::Storage(update) => {
                let changed = self.storage.apply(key, update);
                self.events
                    .extend(changed.into_iter().map(ClusterEvent::Changed));
            }
        }
    }

    pub fn take_events(&mut self) -> Vec<ClusterEvent> {
        std::mem::take(&mut self.events)
    }

    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    pub fn histogram(&self) -> &WorkloadHistogram {
        &self.histogram
    }

    pub fn identity<'a>(&'a self, namespace: &'a str, labels: &'a Labels) -> PodIdentity<'a> {
        let namespace_labels = self.namespaces.get(namespace).unwrap_or(&NO_LABELS);
        PodIdentity {
            namespace,
            namespace_labels,
            labels,
        }
    }

    pub fn budgets(
        &self,
        namespace: &str,
    ) -> impl Iterator<Item = (&String, &DisruptionBudget)> + use<'_> {
        self.budgets.get(namespace).into_iter().flatten()
    }

    pub fn quotas(&self, namespace: &str) -> impl Iterator<Item = (&String, &Quota)> + use<'_> {
        self.quotas.get(namespace).into_iter().flatten()
    }

    fn set_quota(&mut self, key: &Key, quota: Option<Quota>) {
        put_by_namespace(&mut self.quotas, key, quota);
        self.events.push(ClusterEvent::Changed(Subject::Quotas(
            key.namespace.clone(),
        )));
    }

    fn set_namespace(&mut self, name: &str, labels: Option<Labels>) {
        if self.namespaces.get(name) == labels.as_ref() {
            return;
        }
        match labels {
            Some(labels) => self.namespaces.insert(name.into(), labels),
            None => self.namespaces.remove(name),
        };
        self.indexes.forget_counts();
        // Namespaces come and go all day, and while one has no pods its labels mean nothing to any term.
        if self.pods().any(|(_, pod)| pod.key.namespace == name) {
            self.events.push(ClusterEvent::Changed(Subject::Namespaces));
            self.recharge_namespace(name);
        }
    }

    fn set_budget(&mut self, key: &Key, budget: Option<DisruptionBudget>) {
        let known = self.budgets.get(&key.namespace);
        if known.and_then(|own| own.get(&key.name)) != budget.as_ref() {
            self.events.push(ClusterEvent::Changed(Subject::Budgets));
        }
        put_by_namespace(&mut self.budgets, key, budget);
    }

    fn reconcile(&mut self, object: Reconcile) {
        self.events.push(ClusterEvent::Reconcile(object));
    }
}

/// Stores or removes an object, and keeps no empty namespaces.
fn put_by_namespace<T>(all: &mut HashMap<String, BTreeMap<String, T>>, key: &Key, new: Option<T>) {
    let own = all.entry(key.namespace.clone()).or_default();
    match new {
        Some(new) => own.insert(key.name.clone(), new),
        None => own.remove(&key.name),
    };
    if own.is_empty() {
        all.remove(&key.namespace);
    }
}

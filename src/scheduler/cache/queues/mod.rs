//! The Queues, and what each of them uses. Changes are noted as they come, and `settle_queues` takes them in.

mod ledger;
mod terms;
mod tree;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use self::ledger::NodeAccount;
pub use self::ledger::{Changes, Charge, Holding, Ledger, Use};
pub use self::terms::QueueTerms;
pub use self::tree::{Branch, Entry, Pool, PoolId, QueueId, Tree};
use super::expected::net_requests;
use super::index::{NodeId, NodeSet};
use super::pod::{PodEntry, PodId};
use super::{Cache, ClusterEvent};
use crate::api::key::Key;
use crate::api::names::dra::{MIG_CLASS, SHARE_CLASS};
use crate::api::names::resource::{GPU, is_mig, of_class};
use crate::api::queue::Queue;
use crate::api::workload::QueueWish;
use crate::model::charge;
use crate::scheduler::collections::tally;
use crate::scheduler::order::GangId;

#[derive(Default)]
pub(super) struct Queues {
    objects: BTreeMap<String, Arc<Queue>>,
    tree: Tree,
    ledger: Ledger,
    /// For each group, how many of its unfinished members have each wish.
    wishes: HashMap<Key, BTreeMap<Arc<QueueWish>, usize>>,
    /// By resource, the nodes that divide a GPU into so many units of it. Whole GPUs are left out.
    divisions: BTreeMap<String, BTreeMap<u64, NodeSet>>,
    /// The victims of each gang's eviction that has not been answered yet, by UID, with their nodes.
    doomed: HashMap<GangId, HashMap<String, NodeId>>,
    is_tree_stale: bool,
    stale_nodes: NodeSet,
    /// The namespaces whose labels have changed, and so perhaps their queues.
    stale_namespaces: HashSet<String>,
}

impl Cache {
    /// Without any, gangs are served as one line, by priority and age.
    pub fn has_queues(&self) -> bool {
        !self.queues.tree.is_empty()
    }

    pub fn queue_tree(&self) -> &Tree {
        &self.queues.tree
    }

    pub fn ledger(&self) -> &Ledger {
        &self.queues.ledger
    }

    pub fn queue_object(&self, id: QueueId) -> Option<&Arc<Queue>> {
        self.queues.objects.get(&self.queues.tree[id].name)
    }

    /// The queue of a pod that has a node or room on one.
    pub fn queue_of(&self, pod: &PodEntry) -> QueueId {
        let order = pod.reserved.as_ref().and_then(|room| room.order.as_ref());
        match order {
            _ if !self.has_queues() => QueueId::IMPLICIT,
            Some(order) => order.queue,
            None => self.queue_terms(pod).queue,
        }
    }

    /// The lowest priority of a pod that a gang of this queue might preempt.
    pub fn lowest_priority_in(&self, queue: QueueId) -> Option<i32> {
        if self.has_queues() {
            self.ledger().lowest_priority(queue)
        } else {
            self.lowest_priority()
        }
    }

    /// The least that the pod could be charged of the resource, on any node that it may use.
    pub fn least_charge(&self, resource: &str, pod: &PodEntry) -> u64 {
        let finest = |name: &str| {
            let divisions = self.queues.divisions.get(name)?;
            let allowed = pod.constraints().map(|own| self.allowed_nodes(own).0);
            let may_use = |nodes: &NodeSet| {
                allowed
                    .as_ref()
                    .is_none_or(|own| own.nodes.intersects(nodes))
            };
            let usable = divisions.iter().rfind(|(_, nodes)| may_use(nodes));
            let of_any_node = divisions.last_key_value().filter(|_| name != GPU);
            usable.or(of_any_node).map(|(units, _)| *units)
        };
        let devices = self.least_claimed(pod);
        let mut claimed = devices
            .get(resource)
            .saturating_mul(charge::scale(resource));
        if resource == GPU && !devices.is_empty() {
            let shares = devices
                .get(&of_class(SHARE_CLASS))
                .saturating_mul(charge::WHOLE_GPU);
            let units = self
                .queues
                .divisions
                .keys()
                .filter(|name| !is_mig(name))
                .filter_map(|name| finest(name))
                .max();
            claimed = claimed.saturating_add(shares / units.unwrap_or(1).max(1));
            if self.queues.divisions.keys().any(|name| is_mig(name)) {
                let instances = devices.get(&of_class(MIG_CLASS));
                let each = charge::WHOLE_GPU / charge::USUAL_SLICES;
                claimed = claimed.saturating_add(instances.saturating_mul(each));
            }
        }
        charge::with_division(resource, &pod.requests.total, finest).saturating_add(claimed)
    }

    /// Whether a unit of the resource is a GPU or a part of one.
    pub fn is_of_gpus(&self, resource: &str) -> bool {
        resource.starts_with(GPU)
            || is_mig(resource)
            || self.queues.divisions.contains_key(resource)
    }

    fn note_divisions(&mut self, node: NodeId) {
        let divisions = &mut self.queues.divisions;
        for nodes in divisions.values_mut().flat_map(BTreeMap::values_mut) {
            nodes.remove(node);
        }
        let agent = self.nodes.get(node.index()).and_then(|entry| entry.agent());
        for (resource, units) in charge::divisions(agent).filter(|own| *own != (GPU, 1)) {
            let own = divisions.entry(resource.into()).or_default();
            own.entry(units).or_default().insert(node);
        }
    }

    pub(super) fn set_queue(&mut self, name: &str, queue: Option<Arc<Queue>>) {
        let queues = &mut self.queues;
        let old = match queue {
            Some(queue) => queues.objects.insert(name.into(), queue),
            None => queues.objects.remove(name),
        };
        let new = queues.objects.get(name);
        queues.is_tree_stale |= old.as_ref().map(|own| &own.spec) != new.map(|own| &own.spec);
        self.events.push(ClusterEvent::QueueStatus);
    }

    pub(super) fn recharge_node(&mut self, node: NodeId) {
        if self.has_queues() {
            self.queues.stale_nodes.insert(node);
        }
    }

    pub(super) fn recharge_gang(&mut self, gang: &GangId) {
        if self.has_queues() {
            let pods = self.members(gang).chain(self.expected(gang));
            let nodes = pods.filter_map(|pod| self.node_of(&self[pod])).collect();
            self.queues.stale_nodes |= &nodes;
        }
    }

    pub(super) fn recharge_namespace(&mut self, namespace: &str) {
        if self.has_queues() {
            self.queues.stale_namespaces.insert(namespace.into());
        }
    }

    /// From the moment that victims are chosen they count as leaving, or a second claimant would take the same surplus.
    pub fn doom(&mut self, claimant: &GangId, victims: &[PodId]) {
        let victims = victims
            .iter()
            .map(|pod| &self[*pod])
            .filter(|_| self.has_queues());
        let new: HashMap<_, _> = victims
            .filter_map(|pod| Some((pod.uid.clone(), self.node_of(pod)?)))
            .collect();
        let old = self.queues.doomed.remove(claimant).unwrap_or_default();
        self.queues.stale_nodes |= &old.values().chain(new.values()).copied().collect();
        if !new.is_empty() {
            self.queues.doomed.insert(claimant.clone(), new);
        }
    }

    pub fn is_doomed(&self, pod: &PodEntry) -> bool {
        self.queues
            .doomed
            .values()
            .any(|victims| victims.contains_key(&pod.uid))
    }

    /// Counts what a member says about its gang's queue.
    pub(super) fn link_queue_wish(&mut self, pod: &PodEntry, present: bool) {
        let Some(wish) = pod.queue_wish.as_ref().filter(|_| !pod.finished()) else {
            return;
        };
        let Some(GangId::Group(key)) = pod.gang() else {
            return;
        };
        let wishes = self.queues.wishes.entry(key.clone()).or_default();
        let kinds = wishes.len();
        tally(wishes, Arc::clone(wish), present);
        let has_changed = wishes.len() != kinds;
        if wishes.is_empty() {
            self.queues.wishes.remove(&key);
        }
        if has_changed {
            self.recharge_gang(&GangId::Group(key));
        }
    }

    /// Brings the tree and the ledger up to date. A list of a thousand Queues builds the tree once.
    pub fn settle_queues(&mut self) {
        if std::mem::take(&mut self.queues.is_tree_stale) {
            self.rebuild_tree();
        }
        let namespaces = std::mem::take(&mut self.queues.stale_namespaces);
        if !namespaces.is_empty() {
            self.look_again(|pod| namespaces.contains(&pod.key.namespace));
        }
        for node in std::mem::take(&mut self.queues.stale_nodes).iter() {
            let account = self.account(node);
            self.note_divisions(node);
            self.queues.ledger.set(&self.queues.tree, node, account);
        }
    }

    pub fn has_unsettled_queues(&self) -> bool {
        let queues = &self.queues;
        queues.is_tree_stale
            || !queues.stale_nodes.is_empty()
            || !queues.stale_namespaces.is_empty()
    }

    pub fn take_queue_changes(&mut self) -> Changes {
        std::mem::take(&mut self.queues.ledger.changes)
    }

    fn rebuild_tree(&mut self) {
        let Queues { objects, tree, .. } = &mut self.queues;
        let specs = objects.iter().map(|(name, own)| (name.as_str(), &own.spec));
        tree.rebuild(&specs.collect());
        self.queues.ledger = Ledger::default();
        self.queues.ledger.changes.is_new_tree = true;
        self.queues.stale_nodes = self.existing_nodes.clone();
        self.look_again(|_| true);
    }

    /// Has these pods charged anew, and the gangs of those that wait planned again.
    fn look_again(&mut self, is_concerned: impl Fn(&PodEntry) -> bool) {
        let (mut nodes, mut gangs, mut running) =
            (NodeSet::default(), BTreeSet::new(), BTreeSet::new());
        for (_, pod) in self.pods().filter(|(_, pod)| is_concerned(pod)) {
            if let Some(node) = self.node_of(pod) {
                nodes.insert(node);
            }
            if pod.placed.is_none() {
                gangs.extend(pod.gang());
            } else {
                running.extend(pod.gang().filter(|gang| matches!(gang, GangId::Group(_))));
            }
        }
        self.queues.stale_nodes |= &nodes;
        self.events
            .extend(gangs.into_iter().map(ClusterEvent::Gang));
        self.events
            .extend(running.into_iter().map(ClusterEvent::GangStatus));
    }

    /// Pods whose node has gone hold nothing, and neither does another scheduler's nominated pod.
    fn account(&self, id: NodeId) -> NodeAccount {
        let Some(node) = self.existing_node(id).filter(|_| self.has_queues()) else {
            return NodeAccount::default();
        };
        let (entry, pools) = (&self[id], self.queues.tree.pools());
        let pools: Vec<_> = pools.filter(|(_, own)| own.selects(&node.labels)).collect();
        let amounts = |of: &dyn Fn(&str) -> u64| -> Vec<_> {
            let each = pools.iter().map(|(id, pool)| (*id, of(&pool.resource)));
            each.filter(|(_, amount)| *amount > 0).collect()
        };
        let locker = self.locker(id);
        let net = net_requests(&self.pods_on(entry).collect::<Vec<_>>());
        let charge_for = |(at, &pod)| {
            let own: &PodEntry = &self[pod];
            let holding = match (&own.placed, &own.reserved) {
                (Some(_), _) if own.terminating() || self.is_doomed(own) => Holding::Leaving,
                (Some(_), _) => Holding::Running,
                (None, Some(room)) if room.order.is_some() => Holding::Reserved,
                (None, Some(_)) => Holding::Held,
                (None, None) => return None,
            };
            let requests = &net.get(&at).unwrap_or(&own.requests).total;
            let taken = self.with_held_devices(pod, requests, node);
            let terms = self.joint_terms(own, [own].into_iter());
            Some(Charge {
                pod,
                queue: terms.queue,
                terms: (terms.preemptible, terms.max_run),
                holding,
                priority: own.priority,
                created: own.bound().map(|_| own.created),
                amounts: amounts(&|resource| match locker {
                    Some(locker) if resource == GPU && std::ptr::eq(locker, own) => {
                        charge::capacity(GPU, node, entry.agent())
                    }
                    _ => taken.charge(resource, entry.agent()),
                }),
            })
        };
        NodeAccount {
            capacity: amounts(&|resource| self.quota_capacity(resource, node, entry)),
            charges: entry
                .pods()
                .iter()
                .enumerate()
                .filter_map(charge_for)
                .collect(),
        }
    }

    /// The pod that keeps other domains from the node's GPUs, while its own domain uses none of them.
    fn locker(&self, node: NodeId) -> Option<&PodEntry> {
        let joined = || {
            let pods = self.pods_on(&self[node]);
            pods.filter(|pod| pod.domain.is_some())
        };
        let uses_none = |pod: &&PodEntry| {
            let mut peers = joined().filter(|other| other.domain_key() == pod.domain_key());
            peers.all(|other| !self.has_more_than_a_channel(other))
        };
        joined()
            .filter(uses_none)
            .min_by_key(|pod| (pod.placed.is_none(), &pod.key))
    }
}

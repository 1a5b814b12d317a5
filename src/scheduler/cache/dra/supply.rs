//! The pools that each node reaches, and the resources that their classes give it.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;

use super::Dra;
use crate::api::names::dra::{CHANNEL_CLASS, DAEMON_CLASS, GPU_DRIVER};
use crate::api::names::resource;
use crate::api::node_devices::NodeDevicesStatus;
use crate::api::sharing_policy::OfferAs;
use crate::model::dra::claim::Class;
use crate::model::dra::device::{PoolKey, Slice, TaintRule};
use crate::model::dra::extended::Backed;
use crate::model::dra::pool::{NumberedSlice, Pool, PoolDevice};
use crate::model::node::{Node, NodeInfo};
use crate::scheduler::cache::index::NodeId;
use crate::scheduler::cache::node::NodeEntry;
use crate::scheduler::cache::pod::PodId;
use crate::scheduler::cache::{Cache, ClusterEvent, Reconcile, Subject, When};
use crate::scheduler::collections::{enlist, tally};

/// The amount of a class on a node where counting devices sets no bound, as they can be shared or are not its own.
const PLENTY: u64 = 1 << 16;

/// The class behind a resource.
pub(super) struct Served {
    pub class: String,
    /// Those that have some of its devices.
    network_pools: Vec<PoolKey>,
}

impl Dra {
    pub(super) fn local_pools_of(&self, node: &Node) -> impl Iterator<Item = &Pool> + use<'_> {
        let keys = self
            .local_pools
            .get(node.name.as_str())
            .into_iter()
            .flatten();
        keys.filter_map(|key| self.pools.get(key))
    }

    /// The pool's devices of this class, each with its index.
    pub(super) fn of_class<'a>(
        &'a self,
        pool: &'a Pool,
        class: &str,
    ) -> impl Iterator<Item = (usize, &'a PoolDevice)> + use<'a> {
        let selection = self
            .classes
            .get(class)
            .and_then(|class| class.selection(None));
        let verdicts = selection.and_then(|selection| self.judgements.of(selection.id()));
        let devices = verdicts
            .into_iter()
            .flat_map(|_| pool.devices.iter().enumerate());
        devices.filter(move |(_, device)| {
            verdicts.is_some_and(|own| own.matches.contains(device.serial))
        })
    }

    /// A device plugin's resource goes first, on the nodes where it has some, or will once claims give its GPUs back.
    fn backed_on(&self, node: &Node, agent: Option<&NodeDevicesStatus>) -> Vec<(Backed, u64)> {
        let mut backed = Vec::new();
        for (
            resource,
            Served {
                class,
                network_pools,
            },
        ) in &self.served
        {
            if node.allocatable.get(resource) > 0 && !node.is_backed(resource) {
                continue;
            }
            let mut gpus = agent
                .filter(|own| own.resources.contains(resource))
                .into_iter()
                .flat_map(|own| &own.devices);
            if gpus.any(|gpu| gpu.offer_as() == OfferAs::Both) {
                continue;
            }
            let mut afar = network_pools.iter().filter_map(|key| self.pools.get(key));
            let local = self
                .local_pools_of(node)
                .flat_map(|pool| self.of_class(pool, class));
            let each = local.map(|(_, own)| {
                if own.device.traits.is_shareable {
                    PLENTY
                } else {
                    1
                }
            });
            let amount = if afar.any(|pool| pool.is_reached_from(node)) {
                PLENTY
            } else {
                each.sum::<u64>().min(PLENTY)
            };
            if amount > 0 {
                backed.push((
                    Backed {
                        resource: resource.clone(),
                        class: class.clone(),
                    },
                    amount,
                ));
            }
        }
        backed
    }
}

impl Cache {
    /// Each pool that has some device within the node's reach.
    pub fn pools_of<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Pool> {
        let afar = self
            .dra
            .network_pools
            .iter()
            .filter_map(|key| self.dra.pools.get(key));
        (self.dra.local_pools_of(node)).chain(afar.filter(|pool| pool.is_reached_from(node)))
    }

    pub fn network_pool_count(&self) -> usize {
        self.dra.network_pools.len()
    }

    /// Whether some node has the resource only through DRA.
    pub fn is_backed(&self, resource: &str) -> bool {
        self.dra.backed.contains_key(resource)
    }

    pub(super) fn set_slice(&mut self, name: &str, slice: Option<Arc<Slice>>) {
        let dra = &mut self.dra;
        if dra.slices.get(name).map(|own| &own.slice) == slice.as_ref() {
            return;
        }
        let (old, mut pools) = (dra.slices.remove(name), Vec::new());
        if let Some(old) = &old {
            enlist(
                &mut dra.slice_names,
                &old.slice.pool,
                name.to_owned(),
                false,
            );
            pools.push(old.slice.pool.clone());
        }
        if let Some(slice) = slice {
            let first = old
                .filter(|old| old.slice.looks_like(&slice))
                .map_or(dra.next_serial, |old| old.first);
            dra.next_serial = dra.next_serial.max(first + slice.devices.len() as u64);
            enlist(&mut dra.slice_names, &slice.pool, name.to_owned(), true);
            pools.push(slice.pool.clone());
            dra.slices
                .insert(name.into(), NumberedSlice { first, slice });
        }
        pools.dedup();
        self.ask_about_classes();
        self.rebuild_pools(&pools);
    }

    pub(super) fn set_taint_rule(&mut self, name: (String, &'static str), new: Option<TaintRule>) {
        if self.dra.rules.get(&name) == new.as_ref() {
            return;
        }
        let old = self.dra.rules.remove(&name);
        let is_selected = |pool: &&Pool| {
            let selects = |rule: &TaintRule| {
                pool.devices
                    .iter()
                    .any(|own| rule.selects(&pool.key, &own.device.name))
            };
            old.iter().chain(&new).any(selects)
        };
        let pools = self
            .dra
            .pools
            .values()
            .filter(is_selected)
            .map(|pool| pool.key.clone());
        let pools = pools.sorted().collect_vec();
        self.dra.rules.extend(new.map(|rule| (name, rule)));
        self.rebuild_pools(&pools);
    }

    pub(super) fn set_class(&mut self, name: &str, class: Option<Class>) {
        if self.dra.classes.get(name) == class.as_ref() {
            return;
        }
        match class {
            Some(class) => self.dra.classes.insert(name.into(), class),
            None => self.dra.classes.remove(name),
        };
        self.ask_about_classes();
        self.serve_classes();
        self.tell(Subject::DeviceClass(name.into()));
        self.reconcile(Reconcile::Classes);
        if [DAEMON_CLASS, CHANNEL_CLASS].contains(&name) {
            self.touch_nvidia_domains();
        }
        // The same amounts may now be other devices, and count against other quotas.
        self.stale_nodes |= &self.existing_nodes;
    }

    fn rebuild_pools(&mut self, keys: &[PoolKey]) {
        for key in keys {
            self.touch_pool(key, true);
            let dra = &mut self.dra;
            let slices = dra.slice_names.get(key).into_iter().flatten();
            let slices = slices.filter_map(|name| dra.slices.get(name)).collect_vec();
            let new = (!slices.is_empty())
                .then(|| Pool::new(key.clone(), slices, &dra.rules.values().collect_vec()));
            let (old, mut homes) = (dra.pools.remove(key), Vec::new());
            for (pool, present) in [(&old, false), (&new, true)] {
                let Some(pool) = pool else { continue };
                match pool.home() {
                    Some(node) => enlist(&mut dra.local_pools, node, key.clone(), present),
                    None if present => _ = dra.network_pools.insert(key.clone()),
                    None => _ = dra.network_pools.remove(key),
                }
                homes.push(pool.home().cloned());
            }
            dra.pools.extend(new.map(|pool| (key.clone(), pool)));
            dra.supply_version += 1;
            self.follow_homes(homes);
            self.touch_pool(key, true);
        }
        self.tell(Subject::Slices);
    }

    /// Brings up to date the resources of these nodes, where `None` stands for all.
    pub(super) fn follow_homes(&mut self, homes: Vec<Option<Arc<str>>>) {
        match homes.into_iter().unique().collect::<Option<Vec<_>>>() {
            Some(names) => {
                for id in names
                    .iter()
                    .filter_map(|name| self.node_id(name))
                    .collect_vec()
                {
                    self.follow_supply(id);
                }
            }
            None => self.serve_classes(),
        }
    }

    /// The pool's room has changed.
    pub(super) fn touch_pool(&mut self, key: &PoolKey, has_grown: bool) {
        let pool = self.dra.pools.get(key);
        // Claims keep the agent's GPUs from the device plugin, also while a starting kubelet has deleted their slices.
        let home = pool.map_or(
            (&*key.driver == GPU_DRIVER).then_some(&key.name),
            Pool::home,
        );
        match (home.map(|name| self.node_id(name)), pool) {
            (Some(None), _) | (None, None) => {}
            (Some(Some(node)), _) => {
                self.stale_nodes.insert(node);
                self.events
                    .extend(has_grown.then_some(ClusterEvent::Freed(node)));
            }
            (None, Some(pool)) => {
                let classes = self.dra.classes.keys();
                let helped = classes
                    .filter(|class| has_grown && self.dra.of_class(pool, class).next().is_some());
                let events =
                    helped.map(|class| ClusterEvent::Changed(Subject::DeviceClass(class.clone())));
                self.events.extend(events);
            }
        }
    }

    /// Works out which class serves which resource. Of several that name one, the newest wins, and then the first name.
    pub(super) fn serve_classes(&mut self) {
        let dra = &self.dra;
        let mut served = BTreeMap::new();
        let classes = dra.classes.iter().rev().filter(|_| dra.are_claims_listed);
        for (name, class) in classes.sorted_by_key(|(_, class)| class.created) {
            let has_some = |key: &&PoolKey| {
                dra.pools
                    .get(key)
                    .is_some_and(|pool| dra.of_class(pool, name).next().is_some())
            };
            let network_pools = dra
                .network_pools
                .iter()
                .filter(has_some)
                .cloned()
                .collect_vec();
            for resource in class
                .extended_resource
                .iter()
                .cloned()
                .chain([resource::of_class(name)])
            {
                served.insert(
                    resource,
                    Served {
                        class: name.clone(),
                        network_pools: network_pools.clone(),
                    },
                );
            }
        }
        self.dra.served = served;
        for id in self.existing_nodes.clone().iter() {
            self.follow_supply(id);
        }
    }

    fn follow_supply(&mut self, id: NodeId) {
        let Some(object) = self[id].object() else {
            return;
        };
        let node = &object.node;
        let before = node
            .backed
            .iter()
            .map(|own| (own.clone(), node.allocatable.get(&own.resource)));
        if !before.eq(self.dra.backed_on(node, self[id].agent())) {
            self.set_node(&node.name.clone(), Some(object.clone()));
        }
    }

    /// Gives the node the resources that its devices' classes serve, in place of those that it had.
    pub(in crate::scheduler::cache) fn add_backed_resources(&self, node: &mut Node) {
        for Backed { resource, .. } in std::mem::take(&mut node.backed) {
            node.allocatable.set(&resource, 0);
        }
        let agent = self.node(&node.name).and_then(NodeEntry::agent);
        for (backed, amount) in self.dra.backed_on(node, agent) {
            node.allocatable.set(&backed.resource, amount);
            node.backed.push(backed);
        }
    }

    pub(in crate::scheduler::cache) fn count_backed_resources(
        &mut self,
        before: Option<&Node>,
        id: NodeId,
    ) {
        for (node, present) in [(self.nodes[id.index()].node(), true), (before, false)] {
            for backed in node.iter().flat_map(|node| &node.backed) {
                tally(&mut self.dra.backed, backed.resource.clone(), present);
            }
        }
    }

    /// Claims hold those resources, whatever the pods' requests say.
    pub(in crate::scheduler::cache) fn count_free_devices(
        &self,
        node: &Node,
        info: &mut NodeInfo,
        when: When,
        is_there: &dyn Fn(PodId) -> bool,
    ) {
        if node.backed.is_empty() {
            return;
        }
        let pools = self.dra.local_pools_of(node);
        let pools = pools
            .map(|pool| (pool, self.pool_use(pool, when, is_there, &[])))
            .collect_vec();
        for Backed { resource, class } in &node.backed {
            let free = pools.iter().map(|(pool, used)| {
                self.dra
                    .of_class(pool, class)
                    .filter(|(index, _)| used.of(*index).is_none())
                    .filter(|(_, device)| !device.is_withheld || when == When::Eventually)
                    .count() as u64
            });
            let is_counted = node.allocatable.get(resource) < PLENTY;
            info.free
                .set(resource, if is_counted { free.sum() } else { PLENTY });
        }
    }
}

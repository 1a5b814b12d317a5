//! A driver's pool of devices, put together from its slices, and what allocations hold of it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::Nanos;
use super::allocation::Grant;
use super::device::{Device, PoolKey, Reach, Slice, Taint, TaintRule};
use crate::model::node::Node;

/// A slice whose devices have consecutive serial numbers. A device gets a new number whenever a selector might see it
/// differently, so a verdict on a number never has to be taken back.
#[derive(Clone, Debug)]
pub struct NumberedSlice {
    pub first: u64,
    pub slice: Arc<Slice>,
}

pub struct Pool {
    pub key: PoolKey,
    /// It has all its slices, no name twice, and every counter that its devices draw on.
    pub is_usable: bool,
    pub devices: Vec<PoolDevice>,
    /// Indices into the devices, in the order of their names.
    by_name: Vec<usize>,
    reaches: Vec<Reach>,
    counters: Vec<Nanos>,
}

pub struct PoolDevice {
    pub serial: u64,
    pub device: Arc<Device>,
    /// Its own, and those of the DeviceTaintRules.
    pub taints: Vec<Taint>,
    /// By index into the pool's counters.
    pub draws: Vec<(usize, Nanos)>,
    /// No slice lists it while a pod has its GPU in another way.
    pub is_withheld: bool,
    /// See [`Slice::is_from_agent`].
    pub is_from_agent: bool,
}

impl Pool {
    /// Only the slices of the highest generation count.
    pub fn new(key: PoolKey, slices: Vec<&NumberedSlice>, rules: &[&TaintRule]) -> Self {
        let (catalogue, mut slices): (Vec<_>, Vec<_>) =
            slices.into_iter().partition(|own| own.slice.is_catalogue);
        let generation = slices.iter().map(|own| own.slice.generation).max();
        slices.retain(|own| Some(own.slice.generation) == generation);
        let sets = slices.iter().flat_map(|own| &own.slice.counter_sets);
        let mut is_usable = sets.clone().map(|(name, _)| name).all_unique()
            && slices
                .iter()
                .all(|own| usize::try_from(own.slice.siblings) == Ok(slices.len()));
        let (mut counters, mut indices) = (Vec::new(), HashMap::new());
        for (set, own) in sets {
            for (name, amount) in own {
                indices.insert((set, name), counters.len());
                counters.push(*amount);
            }
        }

        let (mut devices, mut reaches) = (Vec::new(), Vec::new());
        let all = slices.iter().flat_map(|own| &own.slice.devices);
        let listed: HashSet<_> = all
            .filter(|_| !catalogue.is_empty())
            .map(|own| &own.name)
            .collect();
        for NumberedSlice { first, slice } in slices.iter().chain(&catalogue) {
            reaches.extend(slice.reach.clone());
            for (serial, device) in (*first..).zip(&slice.devices) {
                if slice.is_catalogue && listed.contains(&device.name) {
                    continue;
                }
                reaches.extend(slice.reach.is_none().then(|| device.reach.clone()));
                let mut draws = Vec::new();
                for (set, own) in &device.draws {
                    for (name, amount) in own {
                        let index = indices.get(&(set, name));
                        is_usable &= index.is_some();
                        draws.extend(index.map(|index| (*index, *amount)));
                    }
                }
                let ruled = rules.iter().filter(|rule| rule.selects(&key, &device.name));
                let taints = device.taints.iter().chain(ruled.map(|rule| &rule.taint));
                devices.push(PoolDevice {
                    serial,
                    device: Arc::clone(device),
                    taints: taints.cloned().collect(),
                    draws,
                    is_withheld: slice.is_catalogue,
                    is_from_agent: slice.is_from_agent,
                });
            }
        }
        reaches.dedup();
        let name = |index: &usize| &devices[*index].device.name;
        let by_name = (0..devices.len()).sorted_by_key(name).collect_vec();
        is_usable &= by_name
            .iter()
            .map(name)
            .tuple_windows()
            .all(|(a, b)| a != b);
        Self {
            key,
            is_usable,
            devices,
            by_name,
            reaches,
            counters,
        }
    }

    /// The node that has all its devices to itself, if there is one.
    pub fn home(&self) -> Option<&Arc<str>> {
        match &self.reaches[..] {
            [Reach::Node(name)] => Some(name),
            _ => None,
        }
    }

    pub fn is_reached_from(&self, node: &Node) -> bool {
        self.reaches.iter().any(|reach| reach.includes(node))
    }

    pub fn position(&self, device: &str) -> Option<usize> {
        let name = |index: &usize| &*self.devices[*index].device.name;
        Some(self.by_name[self.by_name.binary_search_by_key(&device, name).ok()?])
    }
}

#[derive(Clone, Default)]
pub struct PoolUse {
    /// By index into the pool's devices.
    devices: FxHashMap<usize, DeviceUse>,
    drawn: FxHashMap<usize, Nanos>,
}

#[derive(Clone, Default)]
pub struct DeviceUse {
    wholes: usize,
    shares: usize,
    consumed: BTreeMap<String, Nanos>,
}

impl DeviceUse {
    pub fn add(&mut self, consumed: Option<&BTreeMap<String, Nanos>>) {
        let Some(consumed) = consumed else {
            return self.wholes += 1;
        };
        self.shares += 1;
        for (name, amount) in consumed {
            let sum = self.consumed.entry(name.clone()).or_default();
            *sum = sum.saturating_add(*amount);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.wholes + self.shares == 0
    }

    /// Whether more is held of the device than it has.
    pub fn is_overdrawn(&self, device: &Device) -> bool {
        if self.wholes > 0 {
            return self.wholes + self.shares > 1;
        }
        let mut capacity = device.traits.capacity.iter();
        capacity.any(|(name, own)| {
            self.consumed
                .get(&**name)
                .is_some_and(|sum| *sum > own.value)
        })
    }
}

impl PoolUse {
    /// Administrative access holds nothing.
    pub fn add(&mut self, pool: &Pool, grant: &Grant) {
        let Some(index) = pool.position(&grant.device).filter(|_| !grant.is_admin) else {
            return;
        };
        let own = self.devices.entry(index).or_default();
        // A device draws on the counters once, however many share it.
        for (counter, amount) in pool.devices[index].draws.iter().filter(|_| own.is_idle()) {
            let sum = self.drawn.entry(*counter).or_default();
            *sum = sum.saturating_add(*amount);
        }
        own.add(grant.consumed.as_ref());
    }

    pub fn of(&self, device: usize) -> Option<&DeviceUse> {
        self.devices.get(&device)
    }

    pub fn left(&self, pool: &Pool, counter: usize) -> Nanos {
        let drawn = self.drawn.get(&counter).copied().unwrap_or(0);
        pool.counters[counter].saturating_sub(drawn)
    }
}

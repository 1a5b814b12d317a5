//! What keeps a gang out however long it waits: the nodes would be too small, or too few, even if they were empty.

use std::fmt;

use rustc_hash::FxHashMap;

use super::pod_sets::PodSet;
use super::txn::Txn;
use crate::api::names::resource::{class_of, is_accelerator};
use crate::api::node_devices::{DeviceStatus, Vendor};
use crate::api::sharing_policy::Strategy;
use crate::model::charge;
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::cache::node::NodeEntry;

/// Comes before the bound in a message. The command line finds it there again.
pub const NEVER_FITS: &str = "; it can never fit on the present nodes: ";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Bound<'a> {
    /// No node has as much of this as one member asks for.
    Size {
        resource: &'a str,
        largest: u64,
        asked: u64,
    },
    /// The nodes, or those of any one domain of the required label, have room for fewer members than are needed.
    Number {
        most: u64,
        needed: u64,
        within: Option<&'a str>,
    },
}

/// The most that the node can have of a resource, once all its devices are on offer again.
fn most_of(entry: &NodeEntry, resource: &str) -> u64 {
    let (allocatable, impaired) = (
        entry.node().map_or(0, |own| own.allocatable.get(resource)),
        entry.object().map_or(0, |own| own.impaired.get(resource)),
    );
    let (devices, info) = (entry.all_devices(), entry.info());
    let is_served = is_accelerator(resource)
        || class_of(resource).is_some()
        || entry
            .agent()
            .is_some_and(|own| own.resources.iter().any(|name| name == resource));
    let varies = |own: &DeviceStatus| {
        own.reason.is_some()
            || own.awaits_change
            || own.has_other_uses()
            || own.is_cut_on_demand()
            || own.dra.is_some()
    };
    let is_one_unit = |own: &DeviceStatus| {
        own.mig.is_none() && (own.strategy == Strategy::Exclusive || own.on_demand)
    };
    match Vendor::of_whole(resource) {
        Some(vendor) if !devices.is_empty() && devices.iter().all(is_one_unit) => {
            allocatable.max(devices.iter().filter(|own| own.vendor == vendor).count() as u64)
        }
        _ if is_served
            && (devices.iter().any(varies)
                || !info.changing.is_empty()
                || !info.not_ready.is_empty()) =>
        {
            u32::MAX.into()
        }
        // The Node's allocatable trails what the agent offers.
        _ => {
            let offers = devices
                .iter()
                .flat_map(|own| &own.offers)
                .filter(|own| own.resource == resource);
            allocatable
                .max(impaired)
                .max(offers.map(|own| u64::from(own.units)).sum())
        }
    }
}

impl<'a> Bound<'a> {
    /// For a set that lacks room on `nodes`, which are all that its selector allows.
    pub fn of(txn: &Txn<'a>, set: &'a PodSet<'a>, nodes: &NodeSet) -> Option<Self> {
        let (request, asked) = (txn.request, &set.requests.total);
        let others = if set.mandatory {
            0
        } else {
            request.members.len() - set.members.len()
        };
        let needed = request.need.saturating_sub(others).min(set.members.len()) as u64;
        if needed == 0 || nodes.is_empty() {
            return None;
        }
        let key = request.topology.required.as_ref().filter(|_| !set.exempt);
        let (mut largest, mut room) = (
            vec![0; asked.amounts().len()],
            FxHashMap::<_, u64>::default(),
        );
        for node in nodes.iter() {
            let mut members = u64::MAX;
            for ((resource, each), largest) in asked.iter().zip(&mut largest) {
                let most = most_of(&request.cache[node], resource);
                (*largest, members) = (most.max(*largest), members.min(most / each));
            }
            let domain = key.map(|key| key.level.domain_of(node));
            if domain != Some(None) {
                let sum = room.entry(domain).or_default();
                *sum = sum.saturating_add(members);
            }
        }
        let mut sizes = asked.iter().zip(largest);
        if let Some(((resource, asked), largest)) =
            sizes.find(|((_, asked), largest)| asked > largest)
        {
            return Some(Self::Size {
                resource,
                largest,
                asked,
            });
        }
        let (most, within) = (room.into_values().max()?, key.map(|key| key.key.as_str()));
        (most < needed).then_some(Self::Number {
            most,
            needed,
            within,
        })
    }
}

fn such_pods(number: u64) -> String {
    format!("{number} such {}", if number == 1 { "pod" } else { "pods" })
}

impl fmt::Display for Bound<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Size {
                resource,
                largest: 0,
                ..
            } => write!(f, "no node that it may use has {resource}"),
            Self::Size {
                resource,
                largest,
                asked,
            } => {
                let show = |amount: u64| match resource {
                    "cpu" | "memory" | "ephemeral-storage" => charge::show(resource, amount),
                    _ => amount.to_string(),
                };
                write!(
                    f,
                    "the largest node that it may use has {} {resource}, and a pod asks for {}",
                    show(largest),
                    show(asked)
                )
            }
            Self::Number { most: 0, .. } => {
                write!(f, "no node that it may use has all that a pod asks for")
            }
            Self::Number {
                most,
                needed,
                within: Some(key),
            } => {
                write!(
                    f,
                    "the largest {key} holds {} when it is empty, and the gang needs {needed}",
                    such_pods(most)
                )
            }
            Self::Number {
                most,
                needed,
                within: None,
            } => {
                write!(
                    f,
                    "the nodes that it may use hold {} when they are empty, and the gang needs {needed}",
                    such_pods(most)
                )
            }
        }
    }
}

//! Why members are left without a node. Messages are made from this, and never parsed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::bound::{Bound, NEVER_FITS};
use super::caps::Cap;
use super::refusals::{describe, named};
use super::search::Placement;
use super::txn::Txn;
use crate::api::condition::{Cause, Reason};
use crate::api::names::resource::class_of;
use crate::model::fit::FilterFailure;
use crate::model::{Signature, list_of};
use crate::scheduler::cache::index::{NodeId, NodeSet};
use crate::scheduler::cache::queues::Branch;

#[derive(Debug)]
pub enum Diagnosis<'a> {
    /// No node has the required topology's label.
    MissingLabel(&'a str),
    BelowMinResources(&'a str),
    /// The plan ran out of steps.
    TooComplex,
    /// More nodes would not help, as this branch has reached a limit or a guarantee.
    Capped(Branch, Cause),
    NoRoom(Shortfall<'a>),
}

#[derive(Debug)]
pub struct Shortfall<'a> {
    pub placed: usize,
    members: usize,
    /// The required label, and its value where the most members fit.
    domain: Option<(&'a str, &'a str)>,
    nodes: usize,
    /// Why the nodes refuse the next member, the most frequent cause first.
    pub failures: Vec<(FilterFailure<'a>, NodeSet)>,
    /// A resource of which enough is free in total.
    fragmented: Option<&'a str>,
    bound: Option<Bound<'a>>,
}

impl<'a> Diagnosis<'a> {
    /// `None` when every member is placed. The transaction holds the placement.
    pub fn of(txn: &Txn<'a>, placement: &Placement<'a>) -> Option<Self> {
        let request = txn.request;
        let required = request.topology.required.as_ref();
        if request.budget.is_exhausted() {
            return Some(Self::TooComplex);
        }
        let capped = |cap: &Cap| Self::Capped(cap.branch, cap.cause(request.cache));
        if let Some(cap) = placement.cap {
            return Some(capped(cap));
        }
        if let Some(key) = required.filter(|key| key.level.labelled().is_empty()) {
            return Some(Self::MissingLabel(&key.key));
        }
        if let Some(resource) = placement.below_minimum {
            return Some(Self::BelowMinResources(resource));
        }
        let member = request
            .sets
            .iter()
            .flat_map(|set| &set.members)
            .find(|member| !txn.is_placed(**member))?;
        let mut failures: BTreeMap<FilterFailure, NodeSet> = BTreeMap::new();
        for node in request.cache.existing_nodes().iter() {
            let outside = required.map(|key| match key.level.domain_of(node) {
                Some(_) => FilterFailure::Elsewhere(&key.key),
                None => FilterFailure::Unlabelled(&key.key),
            });
            if let Some(failure) = txn.check(*member, node).err().or(outside) {
                failures.entry(failure).or_default().insert(node);
            }
        }
        let refused = failures.get(&FilterFailure::Quota).and_then(NodeSet::first);
        if let Some(cap) = refused.and_then(|node| txn.inescapable_cap(*member, node)) {
            return Some(capped(cap));
        }
        // A taint or a cordon may pass, so those nodes count.
        let (set, mut selected) = (txn.set_of(*member), request.cache.existing_nodes().clone());
        for (failure, nodes) in &failures {
            match failure {
                FilterFailure::Selector => selected -= nodes,
                FilterFailure::Taint(_) => {
                    let is_outside = |id: &NodeId| {
                        request.cache[*id]
                            .node()
                            .is_none_or(|own| !set.constraints.selects(own))
                    };
                    selected -= &nodes.iter().filter(is_outside).collect();
                }
                _ => {}
            }
        }
        let bound = (!placement.is_enough)
            .then(|| Bound::of(txn, set, &selected))
            .flatten();
        let failures = failures
            .into_iter()
            .sorted_by_key(|(_, nodes)| Reverse(nodes.len()))
            .collect_vec();
        let fragmented = failures.iter().find_map(|(failure, _)| match *failure {
            FilterFailure::Short(resource) if is_free_in_total(txn, *member, resource) => {
                Some(resource)
            }
            _ => None,
        });
        Some(Self::NoRoom(Shortfall {
            placed: txn.assignments().len(),
            members: request.members.len(),
            domain: required
                .zip(placement.domain)
                .map(|(key, domain)| (key.key.as_str(), key.level.value(domain))),
            nodes: request.cache.existing_nodes().len(),
            failures,
            fragmented,
            bound,
        }))
    }

    /// Why it would not fit even on empty nodes, where their sizes alone show that.
    pub fn bound(&self) -> Option<String> {
        match self {
            Self::NoRoom(shortfall) => shortfall.bound.map(|own| own.to_string()),
            _ => None,
        }
    }

    pub fn cap(&self) -> Option<Branch> {
        match self {
            Self::Capped(branch, _) => Some(*branch),
            _ => None,
        }
    }

    pub fn failures(&self) -> &[(FilterFailure<'a>, NodeSet)] {
        match self {
            Self::NoRoom(shortfall) => &shortfall.failures,
            _ => &[],
        }
    }

    /// Equal for two that differ only in their counts of nodes, which move with every pod in a busy cluster.
    pub fn gist(&self) -> Signature {
        let Self::NoRoom(Shortfall {
            placed,
            members,
            domain,
            failures,
            fragmented,
            bound,
            ..
        }) = self
        else {
            return Signature::of_debug(self);
        };
        let causes: BTreeSet<_> = failures.iter().map(|(failure, _)| failure).collect();
        Signature::of(&(placed, members, domain, causes, fragmented, bound))
    }

    pub fn cause(&self) -> Cause {
        Reason::Unschedulable.because(match self {
            Self::MissingLabel(key) => format!("no node has the label {key}"),
            Self::BelowMinResources(resource) => format!("less {resource} is free than minResources asks for"),
            Self::TooComplex => "planning it takes too many steps: give it fewer affinity terms, or fewer kinds of member".into(),
            Self::Capped(_, cause) => return cause.clone(),
            Self::NoRoom(shortfall) => shortfall.message(),
        })
    }
}

fn is_free_in_total(txn: &Txn, member: usize, resource: &str) -> bool {
    let (request, allowed) = (txn.request, &txn.set_of(member).allowed.nodes);
    let free = allowed
        .iter()
        .map(|node| txn.info(node).free.get(resource))
        .fold(0, u64::saturating_add);
    let unplaced = (0..request.members.len()).filter(|member| !txn.is_placed(*member));
    free >= unplaced
        .map(|member| txn.set_of(member).requests.total.get(resource))
        .fold(0, u64::saturating_add)
}

impl Shortfall<'_> {
    fn message(&self) -> String {
        let fit = match self.members {
            1 => "the pod does not fit".into(),
            all => format!("{} of {all} members fit", self.placed),
        };
        let nodes = match self.nodes {
            0 => return format!("{fit}: the cluster has no nodes"),
            1 => "1 node".into(),
            all => format!("{all} nodes"),
        };
        let place = self
            .domain
            .map(|(key, value)| format!(" in the best {key} ({value})"))
            .unwrap_or_default();
        let causes =
            list_of(self.failures.iter().map(|(failure, nodes)| {
                format!("{} {}", nodes.len(), describe(failure, nodes.len()))
            }));
        let fragmented = self.fragmented.map(|resource| {
            let (is, it) = if class_of(resource).is_some() {
                ("are", "them")
            } else {
                ("is", "it")
            };
            format!(
                "; enough {} {is} free in total, but not where the members could use {it}",
                named(resource)
            )
        });
        let never = self.bound.map(|bound| format!("{NEVER_FITS}{bound}"));
        format!(
            "{fit}{place}; of {nodes}, {causes}{}{}",
            fragmented.unwrap_or_default(),
            never.unwrap_or_default()
        )
    }
}

//! Turns a gang and the cluster's nodes into a placement, or into the reason why there is none.
//!
//! `arrange` puts the nodes in the order in which the gang would like them. `search` seats the members along
//! that order, and backtracks where that could help.

mod arrange;
mod explain;
pub mod fit;
pub mod ranking;
mod search;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use self::arrange::Arrangement;
pub use self::explain::{Refused, describe};
use self::search::Search;
use super::constraints::Constraints;
use super::inter_pod_affinity::{Tallies, Ties};
use super::node::{Node, NodeInfo};
use super::packing::WorkloadHistogram;
use super::requests::PodRequests;
use super::resources::Resources;
use super::volumes::{Choice, Need};
use crate::api::key::Key;
use crate::api::pod_group::{Placement, Topology};
use crate::api::workload::DeviceAssignment;

#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub node: &'a Node,
    pub room: &'a NodeInfo,
    /// What it costs to use the node, such as the pods that must go first. It outweighs every preference of a member's.
    pub toll: u64,
}

#[derive(PartialEq)]
pub struct Member<'a> {
    pub requests: &'a PodRequests,
    pub constraints: &'a Constraints,
    pub domain: Option<&'a Key>,
    pub ties: Ties,
    pub volumes: Vec<Need<'a>>,
    /// Free of the gang's topology.
    pub exempt: bool,
    /// An index into the gang's segments.
    pub segment: Option<usize>,
}

impl Member<'_> {
    /// Whether its domain has the node with this room already.
    fn doubles(&self, room: &NodeInfo) -> bool {
        self.domain.is_some_and(|own| room.domains.contains(own))
    }
}

pub struct Gang<'a> {
    /// The members that have no node yet, by rank.
    pub members: Vec<Member<'a>>,
    /// How many of them must be placed for any to be.
    pub need: usize,
    pub topology: &'a Topology,
    /// The nodes of the members that are placed already and bound by the topology.
    pub home: Vec<&'a Node>,
    /// The nodes that its ComputeDomain has, which draw it as its own do.
    pub domain_nodes: Vec<&'a Node>,
    /// How many more nodes its members must bring into that domain.
    pub cover: usize,
    /// For each segment, the value of its label where it has members already.
    pub segments: Vec<Option<&'a str>>,
    pub placement: Placement,
    pub min_resources: Resources,
    pub tallies: Tallies<'a>,
    pub mix: &'a WorkloadHistogram,
    /// Whether a shortfall should list the nodes that refuse.
    pub itemize: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Seat {
    /// An index into the gang's members.
    pub member: usize,
    pub node: String,
    pub gpus: DeviceAssignment,
    pub volumes: Vec<Choice>,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// At least `need` seats, or none.
    pub seats: Vec<Seat>,
    /// Why some members have no seat.
    pub shortfall: Option<String>,
    /// How many members could be seated, even if that is too few.
    pub fitted: usize,
    /// Filled in on request.
    pub refusals: Vec<Refused>,
}

/// One value of the required label, or the whole cluster when there is none.
struct Scope<'a> {
    value: Option<&'a str>,
    arrangement: Arrangement,
}

pub fn plan<'a>(gang: &Gang<'a>, nodes: &[Candidate<'a>]) -> Plan {
    if gang.members.is_empty() {
        return Plan::default();
    }
    let waiting = |why| Plan {
        shortfall: Some(why),
        ..Plan::default()
    };
    let mut search = Search::new(gang, nodes);
    let mut scopes = scopes(gang, nodes, &search);
    if scopes.is_empty() {
        return waiting(format!(
            "no node has the label {}",
            gang.topology.required.as_deref().unwrap_or_default()
        ));
    }
    let mut short_of = None;
    scopes.retain(|scope| {
        lacks_minimum(
            gang,
            scope.arrangement.order.iter().map(|&node| nodes[node]),
        )
        .inspect(|name| short_of = Some(*name))
        .is_none()
    });

    let mut best: Option<(&Scope, Vec<(usize, usize)>)> = None;
    for scope in &scopes {
        let mut seating = search.fill(&scope.arrangement);
        if seating.len() < gang.need.max(1) {
            seating = search.backtrack(&scope.arrangement).unwrap_or(seating);
        }
        let whole = seating.len() == gang.members.len();
        if best
            .as_ref()
            .is_none_or(|(_, best)| seating.len() > best.len())
        {
            best = Some((scope, seating));
        }
        if whole {
            break;
        }
    }
    let Some((scope, seating)) = best else {
        return waiting(format!(
            "less {} is free than minResources asks for",
            short_of.unwrap_or_default()
        ));
    };
    let seats = search.replay(&seating);
    let unseated = search.first_unseated().map(|member| {
        (
            member,
            explain::refusals(gang, nodes, &search, scope.value, member),
        )
    });
    Plan {
        shortfall: unseated.as_ref().map(|(member, refusals)| {
            explain::shortfall(gang, nodes, seats.len(), scope.value, *member, refusals)
        }),
        refusals: unseated
            .filter(|_| gang.itemize)
            .map(|(member, refusals)| explain::itemize(&gang.members[member], nodes, &refusals))
            .unwrap_or_default(),
        fitted: seats.len(),
        seats: if seats.len() >= gang.need {
            seats
        } else {
            Vec::new()
        },
    }
}

/// In the order in which they are tried.
fn scopes<'a>(gang: &Gang<'a>, nodes: &[Candidate<'a>], search: &Search) -> Vec<Scope<'a>> {
    let required = gang
        .topology
        .required
        .as_deref()
        .filter(|_| gang.members.iter().any(|member| !member.exempt));
    let mut by_value: BTreeMap<Option<&str>, Vec<usize>> = BTreeMap::new();
    if let Some(key) = required {
        let pinned = gang.home.iter().find_map(|node| node.labels.get(key));
        for (index, value) in nodes
            .iter()
            .enumerate()
            .filter_map(|(index, candidate)| Some((index, candidate.node.labels.get(key)?)))
        {
            if pinned.is_none_or(|pinned| pinned == value) {
                by_value.entry(Some(value)).or_default().push(index);
            }
        }
    } else {
        by_value.insert(None, (0..nodes.len()).collect());
    }
    let arranger = arrange::Arranger::new(gang, nodes, search);
    let mut scopes: Vec<_> = by_value
        .into_iter()
        .map(|(value, inside)| Scope {
            value,
            arrangement: arranger.arrange(&inside),
        })
        .collect();
    scopes.sort_by(|a, b| a.arrangement.merit.cmp(&b.arrangement.merit));
    scopes
}

fn lacks_minimum<'a, 'n>(
    gang: &'a Gang,
    nodes: impl Iterator<Item = Candidate<'n>>,
) -> Option<&'a str> {
    gang.min_resources.iter().next()?;
    let mut free = Resources::default();
    for candidate in nodes.filter(|candidate| {
        gang.members
            .iter()
            .any(|member| fit::allows(member.constraints, candidate.node).is_ok())
    }) {
        free.add(&candidate.room.free);
    }
    gang.min_resources.exceeds(&free)
}

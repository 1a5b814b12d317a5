//! Turns a gang and the cluster's nodes into a placement, or into the reason why there is none.

mod fit;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;

pub use self::fit::CORDON_TAINT;
use self::fit::Refusal;
use super::constraints::Constraints;
use super::demand::Demand;
use super::list_of;
use super::node::{Node, Room};
use super::resources::Resources;
use crate::api::key::Key;
use crate::api::pod_group::Placement;
use crate::api::workload::GpuNote;

#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub node: &'a Node,
    pub room: &'a Room,
}

#[derive(PartialEq)]
pub struct Member<'a> {
    pub demand: &'a Demand,
    pub constraints: &'a Constraints,
    pub domain: Option<&'a Key>,
    /// Node labels, as key and value, that placed pods' anti-affinity keeps this member away from.
    pub barred: Vec<(&'a str, &'a str)>,
    /// Free of the gang's topology.
    pub exempt: bool,
}

pub struct Gang<'a> {
    /// The members that have no node yet.
    pub members: Vec<Member<'a>>,
    /// How many of them must be placed for any to be.
    pub need: usize,
    pub required: Option<&'a str>,
    /// The value of `required` where the gang's bound members are.
    pub pinned: Option<&'a str>,
    pub placement: Placement,
    pub min_resources: Resources,
}

#[derive(Debug, PartialEq)]
pub struct Seat {
    /// An index into the gang's members.
    pub member: usize,
    pub node: String,
    pub gpus: GpuNote,
}

#[derive(Debug)]
pub struct Plan {
    /// At least `need` seats, or none.
    pub seats: Vec<Seat>,
    /// Why some members have no seat.
    pub shortfall: Option<String>,
}

/// One try at seating the gang within one value of its required label.
struct Trial<'a> {
    value: Option<&'a str>,
    seats: Vec<Seat>,
    /// The room left on the nodes that got members, and how many each got.
    used: BTreeMap<usize, (Room, usize)>,
    unseated: Option<usize>,
}

pub fn plan(gang: &Gang, nodes: &[Candidate]) -> Plan {
    let waiting = |why| Plan { seats: Vec::new(), shortfall: Some(why) };
    let mut order: Vec<usize> = (0..gang.members.len()).collect();
    order.sort_by_key(|&member| Reverse(size(gang.members[member].demand)));
    let Some(largest) = order.first().map(|&member| gang.members[member].demand) else {
        return Plan { seats: Vec::new(), shortfall: None };
    };
    let mut nodes = nodes.to_vec();
    nodes.sort_by_cached_key(|candidate| slack(candidate.room, largest));

    let mut best: Option<Trial> = None;
    let mut short_of = None;
    for (value, inside) in domains(gang, &nodes, largest) {
        if let Some(resource) = lacks_minimum(gang, inside.iter().map(|&node| nodes[node])) {
            short_of = Some(resource);
            continue;
        }
        let trial = seat_all(gang, &order, &nodes, value, &inside);
        if best.as_ref().is_none_or(|best| trial.seats.len() > best.seats.len()) {
            best = Some(trial);
        }
        if best.as_ref().is_some_and(|best| best.unseated.is_none()) {
            break;
        }
    }
    match (best, short_of) {
        (Some(best), _) => {
            let shortfall = best.unseated.map(|member| explain(gang, &nodes, &best, &gang.members[member]));
            Plan { seats: if best.seats.len() >= gang.need { best.seats } else { Vec::new() }, shortfall }
        }
        (None, Some(resource)) => waiting(format!("less {resource} is free than minResources asks for")),
        (None, None) => waiting(format!("no node has the label {}", gang.required.unwrap_or_default())),
    }
}

fn size(demand: &Demand) -> (u64, u64, u64) {
    (demand.accelerators(), demand.requests.get("cpu"), demand.requests.get("memory"))
}

/// What is free of the things that the demand is about. A pod with no accelerator counts them all, which
/// steers it away from the nodes that have some.
fn slack(room: &Room, demand: &Demand) -> (u64, u64) {
    let any = demand.accelerators() == 0;
    let relevant =
        |name: &str| crate::api::names::resource::is_accelerator(name) && (any || demand.requests.get(name) > 0);
    let accelerators =
        room.free.iter().filter(|(name, _)| relevant(name)).fold(0_u64, |sum, (_, n)| sum.saturating_add(n));
    (accelerators, room.free.get("cpu"))
}

/// The values of the required label with their nodes. Pack tries the tightest first, so that large ones stay whole.
fn domains<'a>(gang: &Gang, nodes: &[Candidate<'a>], largest: &Demand) -> Vec<(Option<&'a str>, Vec<usize>)> {
    let Some(key) = gang.required else { return vec![(None, (0..nodes.len()).collect())] };
    let mut by_value: BTreeMap<Option<&str>, Vec<usize>> = BTreeMap::new();
    for (index, candidate) in nodes.iter().enumerate() {
        let value = candidate.node.labels.get(key).map(String::as_str);
        if value.is_some() && (gang.pinned.is_none() || gang.pinned == value) {
            by_value.entry(value).or_default().push(index);
        }
    }
    let mut domains: Vec<_> = by_value.into_iter().collect();
    domains.sort_by_cached_key(|(_, inside)| {
        let each = inside.iter().map(|&node| slack(nodes[node].room, largest));
        each.fold((0_u64, 0_u64), |sum, one| (sum.0.saturating_add(one.0), sum.1.saturating_add(one.1)))
    });
    if gang.placement == Placement::Spread {
        domains.reverse();
    }
    domains
}

fn lacks_minimum<'a, 'n>(gang: &'a Gang, nodes: impl Iterator<Item = Candidate<'n>>) -> Option<&'a str> {
    gang.min_resources.iter().next()?;
    let mut free = Resources::default();
    for candidate in nodes.filter(|c| gang.members.iter().any(|member| fit::allows(member, c.node).is_ok())) {
        free.add(&candidate.room.free);
    }
    gang.min_resources.exceeds(&free)
}

fn seat_all<'a>(
    gang: &Gang,
    order: &[usize],
    nodes: &[Candidate],
    value: Option<&'a str>,
    inside: &[usize],
) -> Trial<'a> {
    let mut trial = Trial { value, seats: Vec::new(), used: BTreeMap::new(), unseated: None };
    let everywhere: Vec<usize> =
        if gang.members.iter().any(|m| m.exempt) { (0..nodes.len()).collect() } else { Vec::new() };
    // Room only shrinks, so a node that refused a member refuses the next one of the same shape.
    let mut open: &[usize] = &[];
    let mut previous = None;
    for &index in order {
        let member = &gang.members[index];
        if previous.replace(member) != Some(member) {
            open = if member.exempt { &everywhere } else { inside };
        }
        let fits = |node: usize| {
            let (room, taken) = trial.used.get(&node).map_or((nodes[node].room, 0), |(room, taken)| (room, *taken));
            fit::seat(member, nodes[node].node, room).ok().map(|seated| (node, taken, seated))
        };
        let found = match gang.placement {
            Placement::Pack => {
                let first = open.iter().enumerate().find_map(|(at, &node)| Some((at, fits(node)?)));
                open = first.as_ref().map_or(&[], |(at, _)| &open[*at..]);
                first.map(|(_, found)| found)
            }
            Placement::Spread => open.iter().rev().filter_map(|&node| fits(node)).min_by_key(|(_, taken, _)| *taken),
        };
        match found {
            Some((node, taken, (room, gpus))) => {
                trial.used.insert(node, (room, taken + 1));
                trial.seats.push(Seat { member: index, node: nodes[node].node.name.clone(), gpus });
            }
            None => trial.unseated = trial.unseated.or(Some(index)),
        }
    }
    trial
}

fn explain(gang: &Gang, nodes: &[Candidate], trial: &Trial, member: &Member) -> String {
    let mut refusals: BTreeMap<Refusal, usize> = BTreeMap::new();
    for (index, candidate) in nodes.iter().enumerate() {
        let room = trial.used.get(&index).map_or(candidate.room, |(room, _)| room);
        let refusal = fit::seat(member, candidate.node, room).err().or_else(|| {
            let key = gang.required?;
            Some(if candidate.node.labels.contains_key(key) {
                Refusal::Elsewhere(key)
            } else {
                Refusal::Unlabelled(key)
            })
        });
        if let Some(refusal) = refusal {
            *refusals.entry(refusal).or_default() += 1;
        }
    }
    let fit = match (gang.members.len(), trial.seats.len()) {
        (1, _) => "the pod does not fit".into(),
        (all, seated) => format!("{seated} of {all} members fit"),
    };
    let place =
        gang.required.zip(trial.value).map(|(key, value)| format!(" in the best {key} ({value})")).unwrap_or_default();
    if nodes.is_empty() {
        return format!("{fit}: the cluster has no nodes");
    }
    let in_pieces = refusals.keys().find_map(|refusal| {
        let Refusal::Short(resource) = refusal else { return None };
        let usable = nodes.iter().filter(|c| fit::allows(member, c.node).is_ok());
        let free = usable.fold(0_u64, |sum, c| sum.saturating_add(c.room.free.get(resource)));
        let asked = gang.members.iter().fold(0_u64, |sum, m| sum.saturating_add(m.demand.requests.get(resource)));
        (free >= asked).then(|| format!("; enough {resource} is free in total, but not where the members could use it"))
    });
    let mut refusals: Vec<_> = refusals.into_iter().collect();
    refusals.sort_by_key(|(_, nodes)| Reverse(*nodes));
    let causes = list_of(refusals.iter().map(|(refusal, nodes)| refusal.describe(*nodes)));
    let all = if nodes.len() == 1 { "1 node".into() } else { format!("{} nodes", nodes.len()) };
    format!("{fit}{place}; of {all}, {causes}{}", in_pieces.unwrap_or_default())
}

//! Why a member has no seat, in words.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::fit::{self, Refusal};
use super::search::Search;
use super::{Candidate, Gang, Member};
use crate::api::key::Key;
use crate::model::constraints::CORDON_TAINT;
use crate::model::inter_pod_affinity::Clash;
use crate::model::list_of;
use crate::model::volumes::Obstacle;

/// Nodes that refuse a member for one cause.
#[derive(Debug, Serialize)]
pub struct Refused {
    /// A clause such as "3 have the taint maintenance".
    pub cause: String,
    pub nodes: Vec<String>,
    /// What would let the member onto them.
    pub remedy: String,
}

/// Each with the indices of its nodes, the most frequent first.
type Refusals<'a> = Vec<(Refusal<'a>, Vec<usize>)>;

/// `search` holds the best seating that was found, within the required label's `value`.
pub fn refusals<'a>(
    gang: &Gang<'a>,
    nodes: &[Candidate<'a>],
    search: &Search<'_, 'a>,
    value: Option<&str>,
    member: usize,
) -> Refusals<'a> {
    let required = gang
        .topology
        .required
        .as_deref()
        .filter(|_| value.is_some());
    let mut refusals: BTreeMap<Refusal, Vec<usize>> = BTreeMap::new();
    for (index, candidate) in nodes.iter().enumerate() {
        let outside = |key| {
            if candidate.node.labels.contains_key(key) {
                Refusal::Elsewhere(key)
            } else {
                Refusal::Unlabelled(key)
            }
        };
        if let Some(refusal) = search
            .check(member, index)
            .err()
            .or_else(|| required.map(outside))
        {
            refusals.entry(refusal).or_default().push(index);
        }
    }
    let mut refusals: Vec<_> = refusals.into_iter().collect();
    refusals.sort_by_key(|(_, nodes)| Reverse(nodes.len()));
    refusals
}

pub fn itemize(member: &Member, nodes: &[Candidate], refusals: &Refusals) -> Vec<Refused> {
    let item = |(refusal, own): &(Refusal, Vec<usize>)| Refused {
        cause: describe(refusal, own.len()),
        nodes: own.iter().map(|&at| nodes[at].node.name.clone()).collect(),
        remedy: remedy(
            refusal,
            &own.iter()
                .flat_map(|&at| &nodes[at].room.domains)
                .filter(|key| Some(*key) != member.domain)
                .collect(),
        ),
    };
    refusals.iter().map(item).collect()
}

fn remedy(refusal: &Refusal, domains: &BTreeSet<&Key>) -> String {
    match refusal {
        Refusal::Taint(CORDON_TAINT) => "uncordon them".into(),
        Refusal::Taint(key) => format!("tolerate or remove the taint {key}"),
        Refusal::Selector => "widen the node selector or affinity".into(),
        Refusal::Lacks(resource) => format!("add nodes that offer {resource}"),
        Refusal::Short(resource) | Refusal::InPieces(resource) => {
            format!("free some {resource}, or ask for less")
        }
        Refusal::AgentNotReady => "see the Ready condition in `kubectl get ndev`".into(),
        Refusal::Unsettled(_) => "wait a moment".into(),
        Refusal::Changing => "wait a moment, or see that their agents run".into(),
        Refusal::OverLimit(..) => {
            "ask for less, or raise maxPerContainer in the SharingPolicy".into()
        }
        Refusal::Port(port) => format!("end the pods that use host port {port}"),
        Refusal::OtherDomain => format!("end the pods of ComputeDomain {}", list_of(domains)),
        Refusal::ImexFailing => {
            "mend the daemon; `kubectl get cdom -A -o wide` has its last words".into()
        }
        Refusal::Covered => "add nodes, or lower numNodes".into(),
        Refusal::Neighbours(_) => "relax the rule, or move the pods that it counts".into(),
        Refusal::Volume(_) => "give the claim a volume that these nodes can use".into(),
        Refusal::Unlabelled(key) => format!("label them with {key}"),
        Refusal::Elsewhere(key) => {
            format!("make {key} a preferred topology and not a required one")
        }
    }
}

pub fn shortfall(
    gang: &Gang,
    nodes: &[Candidate],
    seated: usize,
    value: Option<&str>,
    member: usize,
    refusals: &Refusals,
) -> String {
    let required = gang
        .topology
        .required
        .as_deref()
        .filter(|_| value.is_some());
    let fit = match gang.members.len() {
        1 => "the pod does not fit".into(),
        all => format!("{seated} of {all} members fit"),
    };
    if nodes.is_empty() {
        return format!("{fit}: the cluster has no nodes");
    }
    let place = required
        .zip(value)
        .map(|(key, value)| format!(" in the best {key} ({value})"))
        .unwrap_or_default();
    let in_pieces = refusals.iter().find_map(|(refusal, _)| {
        let Refusal::Short(resource) = refusal else {
            return None;
        };
        let usable = nodes.iter().filter(|candidate| {
            fit::allows(gang.members[member].constraints, candidate.node).is_ok()
        });
        let free = usable.fold(0_u64, |sum, candidate| {
            sum.saturating_add(candidate.room.free.get(resource))
        });
        let asked = gang.members.iter().fold(0_u64, |sum, member| {
            sum.saturating_add(member.requests.total.get(resource))
        });
        (free >= asked).then(|| {
            format!("; enough {resource} is free in total, but not where the members could use it")
        })
    });

    let causes = list_of(
        refusals
            .iter()
            .map(|(refusal, nodes)| describe(refusal, nodes.len())),
    );
    let all = if nodes.len() == 1 {
        "1 node".into()
    } else {
        format!("{} nodes", nodes.len())
    };
    format!(
        "{fit}{place}; of {all}, {causes}{}",
        in_pieces.unwrap_or_default()
    )
}

/// A clause such as "3 have the taint maintenance".
pub fn describe(refusal: &Refusal, nodes: usize) -> String {
    let (are, have, s) = if nodes == 1 {
        ("is", "has", "s")
    } else {
        ("are", "have", "")
    };
    let what = match refusal {
        Refusal::Taint(CORDON_TAINT) => format!("{are} cordoned"),
        Refusal::Taint(key) => format!("{have} the taint {key}"),
        Refusal::Selector => format!("{are} outside the node selector or affinity"),
        Refusal::Lacks(resource) => format!("lack{s} {resource}"),
        Refusal::Short(resource) => format!("{have} too little free {resource}"),
        Refusal::AgentNotReady => format!("{have} an agent that is not ready"),
        Refusal::Unsettled(resource) => {
            format!("{are} still handing out {resource} to another scheduler's pod")
        }
        Refusal::Changing => format!("{have} yet to take up a change of SharingPolicy or cordons"),
        Refusal::OverLimit(resource, limit) => {
            format!("give{s} a container at most {limit} {resource}")
        }
        Refusal::InPieces(resource) => format!("{have} no single GPU with enough free {resource}"),
        Refusal::Port(port) => format!("{have} host port {port} in use"),
        Refusal::OtherDomain => format!("{are} in another ComputeDomain"),
        Refusal::ImexFailing => format!("{have} a failing IMEX daemon"),
        Refusal::Covered => {
            format!("{are} in the ComputeDomain already, while its numNodes needs more")
        }
        Refusal::Neighbours(Clash::AntiAffinity) => format!("{are} ruled out by pod anti-affinity"),
        Refusal::Neighbours(Clash::Affinity) => format!("{are} ruled out by pod affinity"),
        Refusal::Neighbours(Clash::Spread) => format!("{are} ruled out by topology spread"),
        Refusal::Volume(Obstacle::OutOfReach) => "cannot reach the pod's volume".into(),
        Refusal::Volume(Obstacle::NoVolume) => format!("{have} no volume for the pod's claim"),
        Refusal::Volume(Obstacle::InUse) => {
            "cannot have a ReadWriteOncePod claim that another pod uses".into()
        }
        Refusal::Volume(Obstacle::AttachLimit) => format!("{are} at the limit of attached volumes"),
        Refusal::Unlabelled(key) => format!("lack{s} the label {key}"),
        Refusal::Elsewhere(key) => format!("{are} in another {key}"),
    };
    format!("{nodes} {what}")
}

//! Why a member has no seat, in words.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::fit::{self, Refusal};
use super::search::Search;
use super::{Candidate, Gang};
use crate::model::constraints::CORDON_TAINT;
use crate::model::list_of;
use crate::model::neighbours::Clash;
use crate::model::volumes::Obstacle;

/// `search` holds the best seating that was found, within the required label's `value`.
pub fn shortfall(gang: &Gang, nodes: &[Candidate], search: &Search, value: Option<&str>, member: usize) -> String {
    let required = gang.topology.required.as_deref().filter(|_| value.is_some());
    let mut refusals: BTreeMap<Refusal, usize> = BTreeMap::new();
    for (index, candidate) in nodes.iter().enumerate() {
        let outside = |key| {
            if candidate.node.labels.contains_key(key) { Refusal::Elsewhere(key) } else { Refusal::Unlabelled(key) }
        };
        if let Some(refusal) = search.check(member, index).err().or_else(|| required.map(outside)) {
            *refusals.entry(refusal).or_default() += 1;
        }
    }
    let fit = match gang.members.len() {
        1 => "the pod does not fit".into(),
        all => format!("{} of {all} members fit", search.seated()),
    };
    if nodes.is_empty() {
        return format!("{fit}: the cluster has no nodes");
    }
    let place = required.zip(value).map(|(key, value)| format!(" in the best {key} ({value})")).unwrap_or_default();
    let in_pieces = refusals.keys().find_map(|refusal| {
        let Refusal::Short(resource) = refusal else { return None };
        let usable = nodes.iter().filter(|candidate| fit::allows(&gang.members[member], candidate.node).is_ok());
        let free = usable.fold(0_u64, |sum, candidate| sum.saturating_add(candidate.room.free.get(resource)));
        let asked =
            gang.members.iter().fold(0_u64, |sum, member| sum.saturating_add(member.demand.requests.get(resource)));
        (free >= asked).then(|| format!("; enough {resource} is free in total, but not where the members could use it"))
    });
    let mut refusals: Vec<_> = refusals.into_iter().collect();
    refusals.sort_by_key(|(_, nodes)| Reverse(*nodes));
    let causes = list_of(refusals.iter().map(|(refusal, nodes)| describe(refusal, *nodes)));
    let all = if nodes.len() == 1 { "1 node".into() } else { format!("{} nodes", nodes.len()) };
    format!("{fit}{place}; of {all}, {causes}{}", in_pieces.unwrap_or_default())
}

/// A clause such as "3 have the taint maintenance".
fn describe(refusal: &Refusal, nodes: usize) -> String {
    let (are, have, s) = if nodes == 1 { ("is", "has", "s") } else { ("are", "have", "") };
    let what = match refusal {
        Refusal::Taint(CORDON_TAINT) => format!("{are} cordoned"),
        Refusal::Taint(key) => format!("{have} the taint {key}"),
        Refusal::Selector => format!("{are} outside the node selector or affinity"),
        Refusal::Lacks(resource) => format!("lack{s} {resource}"),
        Refusal::Short(resource) => format!("{have} too little free {resource}"),
        Refusal::AgentNotReady => format!("{have} an agent that is not ready"),
        Refusal::Unsettled(resource) => format!("{are} still handing out {resource} to another scheduler's pod"),
        Refusal::OverLimit(resource, limit) => format!("give{s} a container at most {limit} {resource}"),
        Refusal::InPieces(resource) => format!("{have} no single GPU with enough free {resource}"),
        Refusal::Port(port) => format!("{have} host port {port} in use"),
        Refusal::OtherDomain => format!("{are} in another ComputeDomain"),
        Refusal::ImexFailing => format!("{have} a failing IMEX daemon"),
        Refusal::Covered => format!("{are} in the ComputeDomain already, while its numNodes needs more"),
        Refusal::Neighbours(Clash::AntiAffinity) => format!("{are} ruled out by pod anti-affinity"),
        Refusal::Neighbours(Clash::Affinity) => format!("{are} ruled out by pod affinity"),
        Refusal::Neighbours(Clash::Spread) => format!("{are} ruled out by topology spread"),
        Refusal::Volume(Obstacle::OutOfReach) => "cannot reach the pod's volume".into(),
        Refusal::Volume(Obstacle::NoVolume) => format!("{have} no volume for the pod's claim"),
        Refusal::Volume(Obstacle::InUse) => "cannot have a ReadWriteOncePod claim that another pod uses".into(),
        Refusal::Volume(Obstacle::AttachLimit) => format!("{are} at the limit of attached volumes"),
        Refusal::Unlabelled(key) => format!("lack{s} the label {key}"),
        Refusal::Elsewhere(key) => format!("{are} in another {key}"),
    };
    format!("{nodes} {what}")
}

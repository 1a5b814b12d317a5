//! Whether one member fits on one node.

use super::Member;
use crate::api::workload::GpuNote;
use crate::model::node::{Node, Room};
use crate::model::shares::{self, Misfit};

pub const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Refusal<'a> {
    Taint(&'a str),
    Selector,
    AntiAffinity,
    Lacks(&'a str),
    Short(&'a str),
    AgentNotReady,
    Unsettled(&'a str),
    OverLimit(&'a str, u64),
    InPieces(&'a str),
    OtherDomain,
    Unlabelled(&'a str),
    Elsewhere(&'a str),
}

impl Refusal<'_> {
    /// A clause such as "3 have the taint maintenance".
    pub fn describe(&self, nodes: usize) -> String {
        let (are, have, s) = if nodes == 1 { ("is", "has", "s") } else { ("are", "have", "") };
        match self {
            Self::Taint(CORDON_TAINT) => format!("{nodes} {are} cordoned"),
            Self::Taint(key) => format!("{nodes} {have} the taint {key}"),
            Self::Selector => format!("{nodes} {are} outside the node selector or affinity"),
            Self::AntiAffinity => format!("{nodes} {are} ruled out by another pod's anti-affinity"),
            Self::Lacks(resource) => format!("{nodes} lack{s} {resource}"),
            Self::Short(resource) => format!("{nodes} {have} too little free {resource}"),
            Self::AgentNotReady => format!("{nodes} {have} an agent that is not ready"),
            Self::Unsettled(resource) => {
                format!("{nodes} {are} still handing out {resource} to another scheduler's pod")
            }
            Self::OverLimit(resource, limit) => format!("{nodes} give{s} a container at most {limit} {resource}"),
            Self::InPieces(resource) => format!("{nodes} {have} no single GPU with enough free {resource}"),
            Self::OtherDomain => format!("{nodes} {are} in another ComputeDomain"),
            Self::Unlabelled(key) => format!("{nodes} lack{s} the label {key}"),
            Self::Elsewhere(key) => format!("{nodes} {are} in another {key}"),
        }
    }
}

/// The checks that do not depend on room.
pub fn allows<'a>(member: &Member, node: &'a Node) -> Result<(), Refusal<'a>> {
    if let Some(taint) = node.taints.iter().find(|taint| !member.constraints.tolerates(taint)) {
        return Err(Refusal::Taint(&taint.key));
    }
    if !member.constraints.selects(&node.name, &node.labels) {
        return Err(Refusal::Selector);
    }
    if member.barred.iter().any(|(key, value)| node.labels.get(*key).is_some_and(|own| own == value)) {
        return Err(Refusal::AntiAffinity);
    }
    Ok(())
}

/// The room that is left with the member on the node, and the GPUs of its shares.
pub fn seat<'a>(member: &Member<'a>, node: &'a Node, room: &Room) -> Result<(Room, GpuNote), Refusal<'a>> {
    allows(member, node)?;
    let requests = &member.demand.requests;
    let asks =
        |resources: &[String]| requests.iter().map(|(name, _)| name).find(|name| resources.iter().any(|r| r == name));
    if asks(&room.not_ready).is_some() {
        return Err(Refusal::AgentNotReady);
    }
    if let Some((resource, _)) = requests.iter().find(|(name, _)| node.allocatable.get(name) == 0) {
        return Err(Refusal::Lacks(resource));
    }
    // Shares go first: "a container gets at most 2" says more than "too little is free".
    let mut shares = room.shares.clone();
    let gpus = shares::place(&member.demand.claims, &mut shares);
    if let Err(Misfit::OverLimit { resource, limit }) = gpus {
        return Err(Refusal::OverLimit(resource, limit));
    }
    if let Some(resource) = requests.exceeds(&room.free) {
        return Err(Refusal::Short(resource));
    }
    if let Some(resource) = asks(&room.unsettled) {
        return Err(Refusal::Unsettled(resource));
    }
    let gpus = gpus
        .map_err(|(Misfit::InPieces { resource } | Misfit::OverLimit { resource, .. })| Refusal::InPieces(resource))?;
    if member.domain.is_some_and(|own| room.domains.iter().any(|other| other != own)) {
        return Err(Refusal::OtherDomain);
    }
    let mut left = Room { shares, ..room.clone() };
    left.free.subtract(requests);
    left.domains.extend(member.domain.filter(|_| room.domains.is_empty()).cloned());
    Ok((left, gpus))
}

//! Whether one member fits on one node.

use crate::api::key::Key;
use crate::api::names::resource;
use crate::api::workload::DeviceAssignment;
use crate::model::constraints::{CORDON_TAINT, Constraints};
use crate::model::inter_pod_affinity::Clash;
use crate::model::node::{Imex, Node, NodeInfo};
use crate::model::on_demand;
use crate::model::requests::PodRequests;
use crate::model::shares::{self, Misfit};
use crate::model::volumes::Obstacle;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Refusal<'a> {
    Taint(&'a str),
    Selector,
    Lacks(&'a str),
    Short(&'a str),
    AgentNotReady,
    Unsettled(&'a str),
    Changing,
    OverLimit(&'a str, u64),
    InPieces(&'a str),
    Port(i32),
    OtherDomain,
    ImexFailing,
    /// The domain has the node, and needs this member on one that it lacks.
    Covered,
    Neighbours(Clash),
    Volume(Obstacle),
    Unlabelled(&'a str),
    Elsewhere(&'a str),
}

/// The checks that do not depend on other pods.
pub fn allows<'a>(constraints: &Constraints, node: &'a Node) -> Result<(), Refusal<'a>> {
    if node.cordoned && !constraints.ignores_cordons() {
        return Err(Refusal::Taint(CORDON_TAINT));
    }
    if let Some(key) = constraints.untolerated(node) {
        return Err(Refusal::Taint(key));
    }
    if constraints.selects(node) {
        Ok(())
    } else {
        Err(Refusal::Selector)
    }
}

/// The GPUs of the pod's shares, if the node has room for it.
pub fn room_for<'a>(
    requests: &'a PodRequests,
    domain: Option<&Key>,
    node: &Node,
    room: &NodeInfo,
) -> Result<DeviceAssignment, Refusal<'a>> {
    let total = &requests.total;
    let asks = |resources: &[String]| {
        total
            .iter()
            .map(|(name, _)| name)
            .find(|name| resources.iter().any(|r| r == name))
    };
    if asks(&room.not_ready).is_some() {
        return Err(Refusal::AgentNotReady);
    }
    let gpus = if requests.devices.is_empty() || room.shares.is_empty() {
        Ok(DeviceAssignment::new())
    } else {
        shares::place(&requests.devices, &mut room.shares.clone())
    };
    // "A container gets at most 2" says more than "too little is free".
    if let Err(Misfit::OverLimit { resource, limit }) = gpus {
        return Err(Refusal::OverLimit(resource, limit));
    }
    if let Some(short) = total.exceeds(&room.free) {
        let lacking = total
            .iter()
            .find(|(name, _)| node.allocatable.get(name) == 0);
        return Err(lacking.map_or(Refusal::Short(short), |(name, _)| Refusal::Lacks(name)));
    }
    if let Some(resource) = asks(&room.unsettled) {
        return Err(Refusal::Unsettled(resource));
    }
    if asks(&room.changing).is_some() {
        return Err(Refusal::Changing);
    }
    if let Some(port) = requests
        .ports
        .iter()
        .find(|port| room.ports.iter().any(|used| used.collides(port)))
    {
        return Err(Refusal::Port(port.number));
    }
    if domain.is_some_and(|own| room.domains.iter().any(|other| other != own)) {
        return Err(Refusal::OtherDomain);
    }
    if domain.is_some() && room.imex == Imex::Failing {
        return Err(Refusal::ImexFailing);
    }
    let mut gpus = gpus.map_err(
        |(Misfit::InPieces { resource } | Misfit::OverLimit { resource, .. })| {
            Refusal::InPieces(resource)
        },
    )?;
    if let Some((wholes, count @ 1..)) = room
        .wholes
        .as_ref()
        .zip(total.get(resource::GPU).try_into().ok())
    {
        let free = wholes
            .iter()
            .filter(|whole| gpus.values().all(|shared| *shared != whole.gpu));
        let chosen =
            on_demand::choose(free.collect(), count).ok_or(Refusal::Short(resource::GPU))?;
        gpus.insert(resource::GPU.into(), chosen.join("+"));
    }
    Ok(gpus)
}

/// About how many such pods a node holds that has room for one. Shares may be in more pieces than it sees.
pub fn capacity(requests: &PodRequests, room: &NodeInfo) -> u64 {
    if requests.ports.is_empty() {
        requests.total.times_in(&room.free)
    } else {
        1
    }
}

pub fn take(
    requests: &PodRequests,
    domain: Option<&Key>,
    gpus: &DeviceAssignment,
    room: &mut NodeInfo,
) {
    room.occupy(requests, domain);
    room.take_gpus(&requests.devices, gpus);
    room.count_gpus();
}

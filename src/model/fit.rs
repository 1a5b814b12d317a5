//! Whether one pod fits on one node, as far as that node alone can tell.

use super::constraints::{CORDON_TAINT, Constraints};
use super::dra::allocate::DeviceConflict;
use super::features::Feature;
use super::node::{Imex, Node, NodeInfo};
use super::on_demand::Candidates;
use super::requests::PodRequests;
use super::shares::{self, Misfit};
use super::volumes::VolumeConflict;
use crate::api::key::Key;
use crate::api::names::resource;
use crate::api::workload::DeviceAssignment;

/// Why a node cannot take a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FilterFailure<'a> {
    Taint(&'a str),
    Selector,
    Feature(Feature),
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
    /// The ComputeDomain has the node, and needs this member on one that it lacks.
    Covered,
    PodAntiAffinity,
    PodAffinity,
    TopologySpread,
    Volume(VolumeConflict),
    Devices(DeviceConflict),
    Unlabelled(&'a str),
    Elsewhere(&'a str),
    /// The member would take its queue above a limit, or above the guarantee that it must keep within.
    Quota,
}

/// The checks that do not depend on other pods.
pub fn allows<'a>(constraints: &Constraints, node: &'a Node) -> Result<(), FilterFailure<'a>> {
    if node.cordoned && !constraints.ignores_cordons() {
        return Err(FilterFailure::Taint(CORDON_TAINT));
    }
    if let Some(key) = constraints.untolerated(node) {
        return Err(FilterFailure::Taint(key));
    }
    if !constraints.selects(node) {
        return Err(FilterFailure::Selector);
    }
    if let Some(feature) = constraints.missing_feature(node) {
        return Err(FilterFailure::Feature(feature));
    }
    Ok(())
}

/// Chooses the pod's GPUs, if the node has room for it. Whole ones are the first that will do.
pub fn assign_devices<'a>(
    requests: &'a PodRequests,
    node: &Node,
    info: &NodeInfo,
) -> Result<DeviceAssignment, FilterFailure<'a>> {
    let total = &requests.total;
    let asked_of = |resources: &[String]| {
        total
            .names()
            .find(|name| resources.iter().any(|other| other == name))
    };
    if asked_of(&info.not_ready).is_some() {
        return Err(FilterFailure::AgentNotReady);
    }
    // "A container gets at most 2" says more than "too little is free".
    if let Some((resource, limit)) = shares::over_limit(&requests.devices, &info.shares) {
        return Err(FilterFailure::OverLimit(resource, limit));
    }
    if let Some(short) = total.exceeds(&info.free) {
        // A profile that is cut on demand has none while other instances cover all its places.
        let is_lacking =
            |name: &&str| node.allocatable.get(name) == 0 && !info.has_instances_of(name);
        let lacking = total.names().find(is_lacking);
        return Err(lacking.map_or(FilterFailure::Short(short), FilterFailure::Lacks));
    }
    if let Some(resource) = asked_of(&info.unsettled) {
        return Err(FilterFailure::Unsettled(resource));
    }
    if asked_of(&info.changing).is_some() {
        return Err(FilterFailure::Changing);
    }

    let mut gpus = DeviceAssignment::new();
    if asks_for_shares(requests, info) {
        gpus = shares::place(&requests.devices, &mut info.shares.clone()).map_err(|misfit| {
            match misfit {
                Misfit::InPieces { resource } => FilterFailure::InPieces(resource),
                Misfit::OverLimit { resource, limit } => FilterFailure::OverLimit(resource, limit),
            }
        })?;
    }
    gpus.extend(
        info.assign_instances(requests)
            .map_err(FilterFailure::InPieces)?,
    );
    if info.wholes.is_some() && total.get(resource::GPU) > 0 && !node.is_backed(resource::GPU) {
        let wholes =
            whole_gpus(requests, info, &gpus).ok_or(FilterFailure::Short(resource::GPU))?;
        gpus.insert(resource::GPU.into(), wholes.first());
    }
    Ok(gpus)
}

/// The whole GPUs that the pod could have beside its own shares, where the scheduler must choose them.
pub fn whole_gpus<'a>(
    requests: &PodRequests,
    info: &'a NodeInfo,
    gpus: &DeviceAssignment,
) -> Option<Candidates<'a>> {
    let wholes = info.wholes.as_ref()?.iter();
    let count = usize::try_from(requests.total.get(resource::GPU)).ok()?;
    let is_shared = |gpu: &String| {
        gpus.iter()
            .any(|(holder, shared)| holder != resource::GPU && shared == gpu)
    };
    Candidates::new(wholes.filter(|whole| !is_shared(&whole.gpu)), count).filter(|_| count > 0)
}

fn asks_for_shares(requests: &PodRequests, info: &NodeInfo) -> bool {
    requests.devices.iter().any(|request| {
        info.shares
            .iter()
            .any(|gpu| gpu.resource == request.resource)
    })
}

/// What a pod cannot share with those on the node: a host port, or the node's one ComputeDomain.
pub fn conflicts(
    requests: &PodRequests,
    domain: Option<&Key>,
    info: &NodeInfo,
) -> Result<(), FilterFailure<'static>> {
    for port in &requests.ports {
        if info.ports.iter().any(|used| used.collides(port)) {
            return Err(FilterFailure::Port(port.number));
        }
    }
    let Some(own) = domain else { return Ok(()) };
    if info.domains.iter().any(|other| other != own) {
        return Err(FilterFailure::OtherDomain);
    }
    if info.imex == Imex::Failing {
        return Err(FilterFailure::ImexFailing);
    }
    Ok(())
}

/// How many such pods the node has room for, up to `limit`.
pub fn capacity(requests: &PodRequests, node: &Node, info: &NodeInfo, limit: u64) -> u64 {
    let limit = if requests.ports.is_empty() {
        limit
    } else {
        limit.min(1)
    };
    let most = requests.total.times_in(&info.free).min(limit);
    if most == 0 || assign_devices(requests, node, info).is_err() {
        return 0;
    }
    let is_counted = !asks_for_shares(requests, info) && info.wanted_instances(requests).is_empty();
    if most == 1 || is_counted {
        return most;
    }
    // Shares may be free in pieces that are too small, and the places of instances overlap.
    let mut left = info.clone();
    for placed in 0..most {
        let Ok(gpus) = assign_devices(requests, node, &left) else {
            return placed;
        };
        take(requests, None, &gpus, &mut left);
    }
    most
}

pub fn take(
    requests: &PodRequests,
    domain: Option<&Key>,
    gpus: &DeviceAssignment,
    info: &mut NodeInfo,
) {
    info.occupy(requests, domain);
    info.take_gpus(&requests.devices, gpus);
    info.take_noted_instances(gpus);
    info.count_gpus();
}

//! The words for why nodes refuse a member, and for what would let it onto them.

use std::collections::BTreeSet;

use crate::api::key::Key;
use crate::api::names::resource::class_of;
use crate::model::constraints::CORDON_TAINT;
use crate::model::dra::allocate::DeviceConflict;
use crate::model::dra::claim::{MOST_CONSUMERS, MOST_DEVICES};
use crate::model::fit::FilterFailure;
use crate::model::list_of;
use crate::model::volumes::VolumeConflict;

/// What so many nodes do, such as "have the taint maintenance".
pub fn describe(failure: &FilterFailure, nodes: usize) -> String {
    let (are, have, s) = if nodes == 1 {
        ("is", "has", "s")
    } else {
        ("are", "have", "")
    };
    match failure {
        FilterFailure::Taint(CORDON_TAINT) => format!("{are} cordoned"),
        FilterFailure::Taint(key) => format!("{have} the taint {key}"),
        FilterFailure::Selector => format!("{are} outside the node selector or affinity"),
        FilterFailure::Feature(feature) => format!("{have} a kubelet without {feature}"),
        FilterFailure::Lacks(resource) => format!("lack{s} {}", named(resource)),
        FilterFailure::Short(resource) if class_of(resource).is_some() => {
            format!("{have} too few free {}", named(resource))
        }
        FilterFailure::Short(resource) => format!("{have} too little free {resource}"),
        FilterFailure::Devices(conflict) => describe_devices(*conflict, have),
        FilterFailure::AgentNotReady => format!("{have} an agent that is not ready"),
        FilterFailure::Unsettled(resource) => {
            format!("{are} still handing out {resource} to another scheduler's pod")
        }
        FilterFailure::Changing => {
            format!("{have} yet to take up a change of SharingPolicy, cordons or pause")
        }
        FilterFailure::OverLimit(resource, limit) => {
            format!("give{s} a container at most {limit} {resource}")
        }
        FilterFailure::InPieces(resource) => {
            format!("{have} no single GPU with enough free {resource}")
        }
        FilterFailure::Port(port) => format!("{have} host port {port} in use"),
        FilterFailure::OtherDomain => format!("{are} in another ComputeDomain"),
        FilterFailure::ImexFailing => format!("{have} a failing IMEX daemon"),
        FilterFailure::Covered => {
            format!("{are} in the ComputeDomain already, while its numNodes needs more")
        }
        FilterFailure::PodAntiAffinity => format!("{are} ruled out by pod anti-affinity"),
        FilterFailure::PodAffinity => format!("{are} ruled out by pod affinity"),
        FilterFailure::TopologySpread => format!("{are} ruled out by topology spread"),
        FilterFailure::Volume(VolumeConflict::OutOfReach) => "cannot reach the pod's volume".into(),
        FilterFailure::Volume(VolumeConflict::NoVolume) => {
            format!("{have} no volume for the pod's claim")
        }
        FilterFailure::Volume(VolumeConflict::NoDriver) => {
            format!("lack{s} the CSI driver of the pod's volume")
        }
        FilterFailure::Volume(VolumeConflict::InUse) => {
            "cannot have a ReadWriteOncePod claim that another pod uses".into()
        }
        FilterFailure::Volume(VolumeConflict::AttachLimit) => {
            format!("{are} at the limit of attached volumes")
        }
        FilterFailure::Unlabelled(key) => format!("lack{s} the label {key}"),
        FilterFailure::Elsewhere(key) => format!("{are} in another {key}"),
        FilterFailure::Quota => format!("{are} beyond the quota of its queue"),
    }
}

pub(super) fn named(resource: &str) -> String {
    class_of(resource).map_or(resource.into(), |class| {
        format!("devices of the class {class}")
    })
}

fn describe_devices(conflict: DeviceConflict, have: &str) -> String {
    match conflict {
        DeviceConflict::NoMatch => format!("{have} too few devices that match the pod's claims"),
        DeviceConflict::UnusablePool => {
            format!("{have} a pool of devices that is incomplete or invalid")
        }
        DeviceConflict::Unsupported(what) => {
            format!("{have} devices with {what}, which Oarlock cannot honour yet")
        }
        DeviceConflict::Tainted => format!("{have} matching devices with a taint"),
        DeviceConflict::InUse => format!("{have} too few matching devices free"),
        DeviceConflict::Constraint => {
            format!("{have} no free devices that meet a claim's constraints")
        }
        DeviceConflict::TooMany => format!("would give a claim more than {MOST_DEVICES} devices"),
        DeviceConflict::TooManyShares(most) => {
            format!("{have} GPUs that give a claim at most {most} of their shares")
        }
        DeviceConflict::TooHard => format!("{have} too many combinations of devices to try"),
        DeviceConflict::OutOfReach => "cannot reach the devices that the pod's claim has".into(),
        DeviceConflict::OutOfService => {
            format!("{have} the GPU of the pod's claim, which has failed or takes no new pods")
        }
        DeviceConflict::TooManyConsumers => {
            format!("would give a claim more than {MOST_CONSUMERS} pods")
        }
        DeviceConflict::UnknownClaim => {
            "cannot be checked, as a later pod's claim or its template is missing or unsupported"
                .into()
        }
    }
}

fn remedy_for_devices(conflict: DeviceConflict) -> &'static str {
    match conflict {
        DeviceConflict::NoMatch | DeviceConflict::Constraint => {
            "compare the claim with `kubectl get resourceslices -o yaml`"
        }
        DeviceConflict::UnusablePool => {
            "see that the devices' driver runs, and has published all its slices"
        }
        DeviceConflict::Unsupported(_) => "use the default scheduler for these devices",
        DeviceConflict::Tainted => "tolerate the taint in the claim, or remove it",
        DeviceConflict::TooManyShares(_) => "ask for fewer shares, or raise maxPerContainer",
        DeviceConflict::InUse => "end the pods that hold them, or ask for fewer",
        DeviceConflict::TooMany | DeviceConflict::TooHard => {
            "ask for fewer devices in one claim, or narrow its selectors"
        }
        DeviceConflict::OutOfReach | DeviceConflict::TooManyConsumers => {
            "give each pod a claim of its own, from a ResourceClaimTemplate"
        }
        DeviceConflict::OutOfService => "end the claim's other pods, so that it gets another GPU",
        DeviceConflict::UnknownClaim => "create the claims and templates that the workload names",
    }
}

/// Whether the nodes refuse it for what other pods hold.
pub fn is_for_want_of_room(failure: &FilterFailure) -> bool {
    matches!(
        failure,
        FilterFailure::Short(_)
            | FilterFailure::InPieces(_)
            | FilterFailure::Port(_)
            | FilterFailure::OtherDomain
            | FilterFailure::Devices(DeviceConflict::InUse)
    )
}

/// Whether the nodes refuse it only until their agents are ready or have caught up.
pub fn is_passing(failure: &FilterFailure) -> bool {
    matches!(
        failure,
        FilterFailure::Changing | FilterFailure::Unsettled(_) | FilterFailure::AgentNotReady
    )
}

/// What would let a member onto nodes that refuse it so. `domains` are the other ComputeDomains that have them.
pub fn remedy(failure: &FilterFailure, domains: &BTreeSet<&Key>) -> String {
    match failure {
        FilterFailure::Taint(CORDON_TAINT) => "uncordon them".into(),
        FilterFailure::Taint(key) => format!("tolerate or remove the taint {key}"),
        FilterFailure::Selector => "widen the node selector or affinity".into(),
        FilterFailure::Feature(feature) => {
            format!("upgrade their kubelets, or turn {feature} on there")
        }
        FilterFailure::Lacks(resource) => format!("add nodes that offer {}", named(resource)),
        FilterFailure::Short(resource) | FilterFailure::InPieces(resource) => {
            format!("free some {}, or ask for less", named(resource))
        }
        FilterFailure::Devices(conflict) => remedy_for_devices(*conflict).into(),
        FilterFailure::AgentNotReady => "see the Ready condition in `kubectl get ndev`".into(),
        FilterFailure::Unsettled(_) => "wait a moment".into(),
        FilterFailure::Changing => "wait a moment, or see that their agents run".into(),
        FilterFailure::OverLimit(..) => {
            "ask for less, or raise maxPerContainer in the SharingPolicy".into()
        }
        FilterFailure::Port(port) => format!("end the pods that use host port {port}"),
        FilterFailure::OtherDomain => format!("end the pods of ComputeDomain {}", list_of(domains)),
        FilterFailure::ImexFailing => {
            "mend the daemon; `kubectl get cdom -A -o wide` has its last words".into()
        }
        FilterFailure::Covered => "add nodes, or lower numNodes".into(),
        FilterFailure::PodAntiAffinity
        | FilterFailure::PodAffinity
        | FilterFailure::TopologySpread => "relax the rule, or move the pods that it counts".into(),
        FilterFailure::Volume(VolumeConflict::NoDriver) => "run the CSI driver on them".into(),
        FilterFailure::Volume(_) => "give the claim a volume that these nodes can use".into(),
        FilterFailure::Quota => {
            "raise the quota for these nodes, or end other gangs of the queue".into()
        }
        FilterFailure::Unlabelled(key) => format!("label them with {key}"),
        FilterFailure::Elsewhere(key) => {
            format!("make {key} a preferred topology and not a required one")
        }
    }
}

//! Why members are left without a node. Messages are made from this, and never parsed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::bound::{Bound, NEVER_FITS};
use super::caps::Cap;
use super::search::Placement;
use super::txn::Txn;
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::names::resource::class_of;
use crate::model::constraints::CORDON_TAINT;
use crate::model::dra::allocate::DeviceConflict;
use crate::model::dra::claim::{MOST_CONSUMERS, MOST_DEVICES};
use crate::model::fit::FilterFailure;
use crate::model::volumes::VolumeConflict;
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

fn named(resource: &str) -> String {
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

//! The scheduler's own reasoning on a cache that no operator runs, for the command line.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

use super::cache::index::{NodeId, NodeSet};
use super::cache::pod::{Placed, PodId};
use super::cache::{Cache, When};
use super::gang::{Admission, GangView, Lifecycle};
use super::order::GangId;
use super::place::refusals::{describe, is_for_want_of_room, is_passing, remedy};
use super::place::{Assignment, Diagnosis, PlacementRequest, Txn, request_for, search};
pub use super::preempt::RunningGang;
use super::preempt::{LowerPriority, VictimPolicy, preempt, reprieve};
use super::quota::{Demand, WaitingGangs};
use super::reserve::{nearest_to_free, passing_pods};
use super::settings::Settings;
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::model::fit::{self, FilterFailure};

/// The gang's state as it is stored, brought up to date.
fn lifecycle(gang: &GangView) -> Lifecycle {
    let stored = gang.group().and_then(|group| group.status.as_ref());
    let mut lifecycle = stored.map(Lifecycle::restore).unwrap_or_default();
    lifecycle.advance(gang, &Settings::default(), Timestamp::now());
    lifecycle
}

/// The gangs that wait for their turn, and those that cannot take one, with the cause.
pub fn waiting_gangs(cache: &Cache) -> (WaitingGangs, Vec<(GangId, Cause)>) {
    let (mut waiting, mut set_aside) = (WaitingGangs::default(), Vec::new());
    for id in cache.gangs().sorted() {
        let gang = GangView::of(cache, id);
        match lifecycle(&gang).admit(&gang) {
            Ok(Some(own)) => waiting.insert(&own.order, Demand::of(&gang, &own), None),
            Ok(None) => {}
            Err(cause) => set_aside.push((id.clone(), cause)),
        }
    }
    (waiting, set_aside)
}

/// As the operator has last foretold it.
pub fn expected_start(cache: &Cache, id: &GangId) -> Option<Timestamp> {
    Some(cache.group(id)?.status.as_ref()?.expected_start.as_ref()?.0)
}

pub(super) fn with_request<T>(
    cache: &Cache,
    id: &GangId,
    ask: impl FnOnce(&PlacementRequest, &Admission) -> T,
) -> Result<T, Cause> {
    let gang = GangView::of(cache, id);
    let Some(admission) = lifecycle(&gang).admit(&gang)? else {
        return Err(
            Reason::WaitingForMembers.because(format!("0 of {} pods exist", gang.spec?.min_member))
        );
    };
    Ok(ask(&request_for(&gang, &admission)?, &admission))
}

/// Has the gang's later stages planned with it, as the scheduler does.
pub fn expect_later_stages(cache: &mut Cache, id: &GangId) {
    let pods = GangView::of(cache, id).stand_ins();
    cache.expect(id, pods);
}

#[derive(Default)]
pub struct Plan {
    pub places: Vec<(PodId, Placed)>,
    /// The pods that must go first.
    pub victims: Vec<Key>,
    /// The existing volumes that its unbound claims get.
    pub volumes: Vec<String>,
}

/// Where the scheduler would put the gang's waiting members. An error says why too few fit.
pub fn plan(cache: &Cache, id: &GangId, may_preempt: bool) -> Result<Plan, Cause> {
    with_request(cache, id, |request, admission| {
        let places = |assignments: &[Assignment]| {
            assignments.iter().map(|own| own.placed(request)).collect()
        };
        let mut txn = Txn::new(request, When::Now);
        let placement = search(&mut txn);
        if placement.is_enough {
            let bindings = txn.assignments().iter().flat_map(|own| &own.volumes);
            return Ok(Plan {
                volumes: bindings
                    .filter_map(|binding| binding.volume.clone())
                    .collect(),
                places: places(txn.assignments()),
                victims: Vec::new(),
            });
        }
        let policy = VictimPolicy {
            preemptor: id,
            eligible: &LowerPriority(cache, admission.priority),
            eviction_backoff: &HashMap::new(),
            now: Timestamp::now(),
        };
        let has_victims = may_preempt
            && cache
                .lowest_priority()
                .is_some_and(|lowest| lowest < admission.priority);
        if has_victims && let Some(found) = preempt(request, &policy, &[]) {
            let victims = found
                .victims
                .iter()
                .map(|pod| cache[*pod].key.clone())
                .collect();
            return Ok(Plan {
                places: places(&found.assignments),
                victims,
                volumes: Vec::new(),
            });
        }
        let diagnosis = Diagnosis::of(&txn, &placement).unwrap_or(Diagnosis::TooComplex);
        Err(request.with_later_stages(diagnosis.cause()))
    })?
}

/// Whether what fits on a node depends on that node alone.
pub fn is_independent(cache: &Cache, id: &GangId) -> bool {
    let is_free = |request: &PlacementRequest, admission: &Admission| {
        let mut limits = cache.queue_tree().limits(admission.order.queue);
        !request.is_entangled()
            && !request.claims_devices
            && admission.quota.within.is_none()
            && limits.next().is_none()
    };
    with_request(cache, id, is_free).unwrap_or(false)
}

/// For each node, how many more such pods it takes if they are counted `singly`, and what would stop the next one if
/// it were alone.
pub fn limits(
    cache: &Cache,
    pod: PodId,
    singly: bool,
    most: u64,
) -> Vec<(NodeId, u64, Option<String>)> {
    let request = PlacementRequest::alone(cache, pod);
    let (txn, requests) = (Txn::new(&request, When::Now), &cache[pod].requests);
    let limit = |id: NodeId| {
        let Some(node) = cache[id].node().filter(|_| !request.members.is_empty()) else {
            return (id, 0, Some("the pod itself".into()));
        };
        let (mut failure, mut more) = (txn.check(0, id).err(), 0);
        let mut info = txn.info(id).clone();
        while singly && failure.is_none() && more < most {
            match fit::assign_devices(requests, node, &info)
                .and_then(|gpus| fit::conflicts(requests, None, &info).map(|()| gpus))
            {
                Ok(gpus) => {
                    fit::take(requests, None, &gpus, &mut info);
                    more += 1;
                }
                Err(own) => failure = Some(own),
            }
        }
        let limit = failure.map(|failure| match failure {
            FilterFailure::Short(resource)
            | FilterFailure::Lacks(resource)
            | FilterFailure::InPieces(resource) => resource.into(),
            other => format!("it {}", describe(&other, 1)),
        });
        (id, more, limit)
    };
    cache.existing_nodes().iter().map(limit).collect()
}

/// Nodes that refuse a member for one cause.
#[derive(Debug, Serialize)]
pub struct Refused {
    /// A clause such as "3 have the taint maintenance".
    pub cause: String,
    pub nodes: Vec<String>,
    /// What would let the member onto them.
    pub remedy: String,
    /// That remedy could not help by itself, since the gang would not fit on empty nodes either.
    #[serde(skip)]
    pub is_futile: bool,
}

#[derive(Default)]
pub struct Findings {
    /// Absent when all its members fit.
    pub cause: Option<Cause>,
    pub refusals: Vec<Refused>,
    /// For a gang that lacks room, the pods whose end would let it in. Absent when no pod's end would.
    pub in_the_way: Option<Vec<Key>>,
    /// The size of the nodes that keeps it out for good.
    pub bound: Option<String>,
    /// Some nodes refuse it only for the moment.
    pub may_pass: bool,
}

pub fn diagnose(cache: &Cache, id: &GangId) -> Findings {
    let found = with_request(cache, id, |request, admission| {
        // A quota would hide that the nodes are too small, until the user had waited for it or had it raised.
        if !request.caps.is_empty()
            && let Ok(mut uncapped) = request_for(&GangView::of(cache, id), admission)
        {
            uncapped.caps.clear();
            let found = findings(&uncapped, admission, id);
            if found.bound.is_some() {
                return found;
            }
        }
        findings(request, admission, id)
    });
    found.unwrap_or_else(|cause| Findings {
        cause: Some(cause),
        ..Findings::default()
    })
}

/// Whether some of the nodes that lack a resource have such devices, and only offer none at present.
fn is_withdrawn(cache: &Cache, failure: &FilterFailure, nodes: &NodeSet) -> bool {
    let FilterFailure::Lacks(resource) = failure else {
        return false;
    };
    let mut objects = nodes.iter().filter_map(|node| cache[node].object());
    objects.any(|own| own.impaired.get(resource) > 0)
}

fn findings(request: &PlacementRequest, admission: &Admission, id: &GangId) -> Findings {
    let cache = request.cache;
    let mut txn = Txn::new(request, When::Now);
    let placement = search(&mut txn);
    let Some(diagnosis) = Diagnosis::of(&txn, &placement) else {
        return Findings {
            cause: admission.held_back.clone(),
            ..Findings::default()
        };
    };
    let own_domain = request.sets.iter().find_map(|set| set.domain);
    let (in_the_way, bound) = (in_the_way(request, id), diagnosis.bound());
    let refused = |(failure, nodes): &(FilterFailure, NodeSet)| {
        let domains: BTreeSet<&Key> = nodes
            .iter()
            .flat_map(|node| &cache[node].info().domains)
            .filter(|key| Some(*key) != own_domain)
            .collect();
        Refused {
            cause: format!("{} {}", nodes.len(), describe(failure, nodes.len())),
            nodes: nodes
                .iter()
                .map(|node| cache[node].name().to_owned())
                .sorted()
                .collect(),
            remedy: if is_withdrawn(cache, failure, nodes) {
                "see that their devices are healthy, and that their device plugin runs".into()
            } else {
                remedy(failure, &domains)
            },
            is_futile: match bound {
                Some(_) => !matches!(
                    failure,
                    FilterFailure::Selector
                        | FilterFailure::Elsewhere(_)
                        | FilterFailure::Unlabelled(_)
                ),
                None => in_the_way.is_none() && is_for_want_of_room(failure),
            },
        }
    };
    Findings {
        cause: Some(request.with_later_stages(diagnosis.cause())),
        refusals: diagnosis.failures().iter().map(refused).collect(),
        in_the_way,
        bound,
        may_pass: diagnosis
            .failures()
            .iter()
            .any(|(own, nodes)| is_passing(own) || is_withdrawn(cache, own, nodes)),
    }
}

/// Pods whose end would make room for the gang. No one of them can be spared.
fn in_the_way(request: &PlacementRequest, id: &GangId) -> Option<Vec<Key>> {
    let cache = request.cache;
    let mut passing = passing_pods(request, id, Timestamp::MIN);
    passing.sort_by_key(|pod| &cache[*pod].key);
    let assignments = nearest_to_free(request, &passing, &NodeSet::default())?;
    let places = assignments
        .iter()
        .map(|own| (own.member, own.node))
        .collect_vec();
    Some(
        reprieve(request, &places, &passing, &[])
            .into_iter()
            .map(|pod| cache[pod].key.clone())
            .sorted()
            .collect(),
    )
}

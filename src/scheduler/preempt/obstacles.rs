//! Where a gang could go if pods left, and which of them are really in its way.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use super::instances::cheapest_room;
use crate::model::charge::USUAL_SLICES;
use crate::scheduler::cache::index::NodeId;
use crate::scheduler::cache::pod::{PodEntry, PodId};
use crate::scheduler::cache::{Cache, When};
use crate::scheduler::place::{Assignment, PlacementRequest, Txn, most_per_node, search};
use crate::scheduler::settings::after;
use crate::timers;

/// What it costs to have one pod go. Finer distinctions count in fractions of it.
pub const POD_COST: u64 = 1 << 20;

/// Members and their nodes, in the order in which they were placed.
pub type Places = [(usize, NodeId)];

/// When a terminating pod is no longer expected to go, as on a node that is cut off.
pub fn stuck_at(pod: &PodEntry) -> Option<Timestamp> {
    Some(after(pod.deletion?, timers::STUCK_AFTER.get()))
}

pub fn is_stuck(pod: &PodEntry, now: Timestamp) -> bool {
    stuck_at(pod).is_some_and(|time| time <= now)
}

/// No one makes way for members beyond the minimum.
pub fn minimum(txn: &Txn) -> Vec<Assignment> {
    let is_mandatory = |assignment: &Assignment| txn.set_of(assignment.member).mandatory;
    let mut optional = txn.request.need.saturating_sub(
        txn.assignments()
            .iter()
            .filter(|own| is_mandatory(own))
            .count(),
    );
    let mut kept = Vec::new();
    for assignment in txn.assignments() {
        if is_mandatory(assignment) {
            kept.push(assignment.clone());
        } else if optional > 0 {
            optional -= 1;
            kept.push(assignment.clone());
        }
    }
    kept
}

/// The assignments that would let the gang start, once these pods have gone.
pub fn place_without<'a>(
    request: &'a PlacementRequest<'a>,
    gone: impl IntoIterator<Item = PodId>,
) -> Option<Vec<Assignment>> {
    let mut txn = Txn::new(request, When::Eventually);
    txn.remove_pods(gone);
    search(&mut txn).is_enough.then(|| minimum(&txn))
}

/// How much room a pod's end gives.
pub fn relief(pod: &PodEntry) -> (u64, u64) {
    (
        pod.requests
            .total
            .slices()
            .saturating_add(pod.device_claims.len() as u64 * USUAL_SLICES),
        pod.requests.total.get("cpu"),
    )
}

fn by_node(cache: &Cache, pods: &[PodId]) -> BTreeMap<NodeId, Vec<PodId>> {
    let mut by_node: BTreeMap<NodeId, Vec<PodId>> = BTreeMap::new();
    for &pod in pods {
        if let Some(node) = cache.node_of(&cache[pod]) {
            by_node.entry(node).or_default().push(pod);
        }
    }
    by_node
}

/// Removes the pods, and gives each of their nodes a cost: about what must go for each member that it could then take.
pub fn set_costs(txn: &mut Txn, removable: &[PodId], cost: impl Fn(PodId) -> u64) {
    let (request, cache) = (txn.request, txn.request.cache);
    let Some(lead) = request.lead().or(request.sets.first()) else {
        return;
    };
    let most = most_per_node(txn, lead, request.need as u64);
    for (node, pods) in by_node(cache, removable) {
        let price = |pod| {
            if txn.is_removed(pod) {
                Some(0)
            } else {
                pods.contains(&pod).then(|| cost(pod))
            }
        };
        if let Some((going, members)) = cheapest_room(cache, node, &lead.requests, most, price) {
            let sum = going
                .into_iter()
                .filter_map(price)
                .fold(0, u64::saturating_add);
            // With a place that is free already, something else is short, and that is counted below.
            if sum > 0 {
                txn.set_cost(node, sum / members);
                continue;
            }
        }
        let members_in = |free: &_| lead.requests.total.times_in(free).min(most);
        let held_by = |pod: PodId| match cache[node].node() {
            Some(node) => {
                cache
                    .with_held_devices(pod, &cache[pod].requests.total, node)
                    .amounts
            }
            None => Cow::Borrowed(&cache[pod].requests.total),
        };
        let without = |pods: &[(u64, PodId)]| {
            let mut free = txn.info(node).free.clone();
            for (_, pod) in pods {
                free.add(&held_by(*pod));
            }
            free
        };
        let pods = pods
            .into_iter()
            .map(|pod| (cost(pod), pod))
            .sorted_by_key(|&(cost, pod)| (cost, Reverse(relief(&cache[pod]))))
            .collect_vec();
        let members = members_in(&without(&pods)).max(1);

        // Either the cheapest pods until there is room, or one that makes room by itself.
        let (mut free, mut sum) = (without(&[]), 0_u64);
        for (cost, pod) in &pods {
            if members_in(&free) >= members {
                break;
            }
            free.add(&held_by(*pod));
            sum = sum.saturating_add(*cost);
        }
        // A node that has the room may still need a pod gone, for its port or its anti-affinity.
        if sum == 0 && txn.check(lead.members[0], node).is_err() {
            sum = pods[0].0;
        }
        let cheaper = pods.iter().take_while(|(cost, _)| *cost < sum);
        let alone = cheaper
            .into_iter()
            .find(|pod| members_in(&without(&[**pod])) >= members);
        txn.set_cost(node, alone.map_or(sum, |(cost, _)| *cost) / members);
    }
    txn.remove_pods(removable.iter().copied());
}

/// Those of the pods that the places cannot do without, given that the `gone` ones go. The first are let off first.
pub fn reprieve<'a>(
    request: &'a PlacementRequest<'a>,
    places: &Places,
    pods: &[PodId],
    gone: &[PodId],
) -> Vec<PodId> {
    let (mut txn, mut victims) = (Txn::new(request, When::Eventually), Vec::new());
    txn.remove_pods(gone.iter().copied());
    let on_node = by_node(request.cache, pods);
    for here in places.chunk_by(|a, b| a.1 == b.1) {
        if !fits(&mut txn, here) {
            let (member, node) = here[0];
            let mut suspects = on_node
                .get(&node)
                .into_iter()
                .flatten()
                .copied()
                .filter(|pod| !txn.is_removed(*pod))
                .collect_vec();
            txn.remove_pods(suspects.iter().copied());
            if !fits(&mut txn, here) {
                request.budget.spend(pods.len() / 4);
                let far = pods
                    .iter()
                    .copied()
                    .filter(|pod| !txn.is_removed(*pod) && bears_on(request, member, node, *pod))
                    .collect_vec();
                txn.remove_pods(far.iter().copied());
                suspects.splice(..0, far);
            }
            // Reprieve each pod in turn. It stays a victim only if the members then stop fitting.
            for pod in suspects {
                txn.add_pods([pod]);
                if !fits(&mut txn, here) {
                    txn.remove_pods([pod]);
                    victims.push(pod);
                }
            }
        }
        if request.budget.is_exhausted() {
            break;
        }
        txn.replay(here.iter().copied());
    }
    victims
}

fn fits(txn: &mut Txn, places: &Places) -> bool {
    let before = txn.assignments().len();
    let fits = txn.replay(places.iter().copied());
    txn.undo_to(before);
    fits
}

/// Whether a pod elsewhere could keep the member off the node, by a rule of affinity, a claim or its quota.
fn bears_on(request: &PlacementRequest, member: usize, node: NodeId, pod: PodId) -> bool {
    if request
        .caps
        .iter()
        .any(|cap| cap.relief(request.cache, pod) > 0)
    {
        return true;
    }
    let (cache, pod) = (request.cache, &request.cache[pod]);
    let identity = cache.identity(&pod.key.namespace, &pod.labels);
    let is_counted = request.counters.iter().any(|counter| {
        let is_near = cache
            .node_of(pod)
            .and_then(|own| counter.level.domain_of(own))
            == counter.level.domain_of(node);
        is_near
            && counter
                .counted
                .includes(identity, &pod.required_anti_affinity, false)
    });
    let may_hold_its_devices =
        request.claims_devices && cache.network_pool_count() > 0 && cache.claims_devices(pod);
    is_counted
        || may_hold_its_devices
        || request.members[member]
            .member
            .claims
            .iter()
            .any(|claim| pod.claims.contains(claim))
}

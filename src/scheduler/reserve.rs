//! Room that is kept for a gang that has waited long. Each pool of nodes has at most one such gang. With Queues it has two
//! for each queue: one of several pods, and one of a single pod.

use std::collections::BTreeMap;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use super::cache::index::{NodeId, NodeSet};
use super::cache::pod::PodId;
use super::cache::{Cache, When};
use super::order::{GangId, QueueOrder};
use super::place::{Assignment, PlacementRequest, Txn, search};
use super::preempt::{POD_COST, is_stuck, minimum, set_costs};
use super::quota::Holder;
use crate::api::pod_group::Reservation;

struct Reserver {
    order: QueueOrder,
    nodes: NodeSet,
    pool: NodeSet,
    /// Set in a cluster with Queues.
    holder: Option<Holder>,
}

/// Whether only one of two gangs may reserve in a pool.
fn are_rivals(one: &QueueOrder, other: &QueueOrder) -> bool {
    (one.queue, one.has_several_pods) == (other.queue, other.has_several_pods)
}

#[derive(Default)]
pub struct Reservers(BTreeMap<GangId, Reserver>);

impl Reservers {
    /// The nodes on which a gang may not reserve: the pools of those ahead of it that have reserved in its own.
    pub fn closed_to(&self, order: &QueueOrder, pool: &NodeSet) -> NodeSet {
        let mut closed = NodeSet::default();
        for other in self.0.values() {
            if other.order.gang != order.gang
                && are_rivals(order, &other.order)
                && other.order < *order
                && other.nodes.intersects(pool)
            {
                closed |= &other.pool;
            }
        }
        closed
    }

    /// Returns the gangs behind this one that must give their reservations up.
    pub fn insert(&mut self, order: QueueOrder, nodes: NodeSet, pool: NodeSet) -> Vec<GangId> {
        self.0.remove(&order.gang);
        let is_displaced = |other: &&Reserver| {
            are_rivals(&order, &other.order)
                && order < other.order
                && nodes.intersects(&other.pool)
                && other.nodes.intersects(&pool)
        };
        let displaced = self
            .0
            .values()
            .filter(is_displaced)
            .map(|other| other.order.gang.clone())
            .collect();
        self.0.insert(
            order.gang.clone(),
            Reserver {
                order,
                nodes,
                pool,
                holder: None,
            },
        );
        displaced
    }

    /// True when that changes what others may do with its room.
    pub fn describe(&mut self, gang: &GangId, holder: Holder) -> bool {
        let Some(own) = self.0.get_mut(gang) else {
            return false;
        };
        let terms = (holder.ready_at, holder.awaits_elders);
        own.holder
            .replace(holder)
            .is_none_or(|old| (old.ready_at, old.awaits_elders) != terms)
    }

    pub fn holder(&self, gang: &GangId) -> Option<&Holder> {
        self.0.get(gang)?.holder.as_ref()
    }

    pub fn holders(&self) -> impl Iterator<Item = (&QueueOrder, &Holder)> {
        self.0
            .values()
            .filter_map(|own| Some((&own.order, own.holder.as_ref()?)))
    }

    /// What they have said was in terms of the last tree.
    pub fn forget_holders(&mut self) {
        self.0.values_mut().for_each(|own| own.holder = None);
    }

    /// True when the gang was one of them.
    pub fn remove(&mut self, gang: &GangId) -> bool {
        self.0.remove(gang).is_some()
    }
}

/// The nodes that could hold one of the gang's members if they were empty. Exempt members go anywhere, and do not count.
pub fn pool(request: &PlacementRequest) -> NodeSet {
    let (cache, mut pool) = (request.cache, NodeSet::default());
    for set in request
        .sets
        .iter()
        .filter(|set| !set.exempt || request.lead().is_none())
    {
        let is_large_enough = |node: &NodeId| {
            cache[*node]
                .node()
                .is_some_and(|node| set.requests.total.exceeds(&node.allocatable).is_none())
        };
        let unknown = &set.nodes - &pool;
        pool |= &unknown
            .iter()
            .filter(|node| is_large_enough(node) || cache.on_demand_nodes().contains(*node))
            .collect::<NodeSet>();
    }
    pool
}

/// The pods on nodes that can be expected to end, but for the gang's own and those that it must be near.
pub fn passing_pods(request: &PlacementRequest, gang: &GangId, now: Timestamp) -> Vec<PodId> {
    let cache = request.cache;
    let own: std::collections::BTreeSet<PodId> = cache
        .members(gang)
        .filter(|pod| !cache[*pod].terminating())
        .collect();
    let is_needed = request.must_be_near();
    let passing = cache.pods().filter(|(id, pod)| {
        pod.placed.is_some()
            && !pod.finished()
            && !own.contains(id)
            && !cache.is_permanent(pod)
            && !is_stuck(pod, now)
            && !is_needed(pod)
    });
    passing.map(|(id, _)| id).collect()
}

/// The assignments that are nearest to being free, if the gang would fit once the `passing` pods have ended. It stays
/// on the nodes that it `holds` where it can, or the room that has come free there would be lost.
pub fn nearest_to_free<'a>(
    request: &'a PlacementRequest<'a>,
    passing: &[PodId],
    holds: &NodeSet,
) -> Option<Vec<Assignment>> {
    let mut txn = Txn::new(request, When::Eventually);
    set_costs(&mut txn, passing, |pod| {
        if request.cache[pod].terminating() {
            0
        } else {
            POD_COST
        }
    });
    for node in (holds & txn.changed()).iter() {
        txn.set_cost(node, 0);
    }
    search(&mut txn).is_enough.then(|| minimum(&txn))
}

/// The nodes that a reservation names. After a restart, only these tell where its room was.
pub fn listed_nodes(cache: &Cache, held: Option<&Reservation>) -> NodeSet {
    let names = held.into_iter().flat_map(|held| &held.nodes);
    names.filter_map(|name| cache.node_id(name)).collect()
}

/// The members that room is kept for, with their nodes.
pub fn reserved_places(request: &PlacementRequest) -> Vec<(usize, NodeId)> {
    let members = request.members.iter().enumerate();
    let places = members.filter_map(|(index, own)| {
        Some((
            index,
            request.cache.node_id(&own.member.reserved.as_ref()?.node)?,
        ))
    });
    places.collect()
}

/// Whether the members' reserved places would let the gang start, once these pods have gone.
pub fn still_holds<'a>(request: &'a PlacementRequest<'a>, gone: &[PodId]) -> bool {
    let mut places = reserved_places(request);
    let mut txn = Txn::new(request, When::Eventually);
    txn.remove_pods(gone.iter().copied());
    // Affinity and spread can need the members in another order than their ranks'.
    loop {
        let before = places.len();
        let mut refused = Vec::new();
        for (member, node) in places {
            if txn.assign(member, node).is_err() {
                refused.push((member, node));
            }
        }
        if refused.is_empty() || refused.len() == before || request.budget.is_low() {
            break;
        }
        places = refused;
    }
    let in_one_domain = request.topology.required.as_ref().is_none_or(|key| {
        let bound = txn
            .assignments()
            .iter()
            .filter(|assignment| !txn.set_of(assignment.member).exempt);
        let mut domains = bound
            .map(|assignment| key.level.domain_of(assignment.node))
            .chain(request.topology.pinned.map(Some));
        matches!(domains.all_equal_value(), Ok(Some(_)))
    });
    txn.has_enough() && in_one_domain
}

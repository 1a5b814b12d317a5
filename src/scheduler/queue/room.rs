//! Whether room that has come free could be enough for a waiting gang.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::context::{HintContext, SHAPES_KEPT};
use super::viewpoint::{FreedNode, Viewpoint};
use crate::api::key::Key;
use crate::model::fit;
use crate::model::node::NodeInfo;
use crate::model::requests::PodRequests;
use crate::model::resources::Amount;
use crate::scheduler::cache::index::{DomainId, NodeId, NodeSet};
use crate::scheduler::cache::{Cache, When};
use crate::scheduler::order::{GangId, QueueOrder};
use crate::scheduler::place::{Check, PlacementRequest, PodSet, Txn, most_per_node};

pub struct RoomHint {
    /// The nodes where more room could matter.
    nodes: NodeSet,
    viewpoint: Viewpoint,
    /// The request that the most of those nodes have no room for. It turns most offers away at a glance.
    bottleneck: Option<Amount>,
    kind: Kind,
}

enum Kind {
    /// Any room for one of these members may help, or any room at all when none is listed.
    Any {
        shapes: Vec<Shape>,
        freed: NodeSet,
    },
    Places(Box<Places>),
}

struct Shape {
    requests: Arc<PodRequests>,
    domain: Option<Key>,
    most_per_node: u64,
}

/// One pod set lacks places, whatever becomes of the others.
struct Places {
    shape: Shape,
    /// How many it needs within one domain of `key`, or in the whole cluster.
    needed: u64,
    /// No domain had that many.
    is_lacking: bool,
    key: Option<String>,
    /// The places that each watched node had when the gang was planned, with no zeros.
    by_node: FxHashMap<NodeId, u64>,
    by_domain: FxHashMap<DomainId, DomainPlaces>,
}

#[derive(Default)]
struct DomainPlaces {
    /// When the gang was planned.
    before: u64,
    /// Since then. Losses are not followed, so this is checked again before it is relied on.
    gained: FxHashMap<NodeId, u64>,
    gained_sum: u64,
}

impl Shape {
    fn of(txn: &Txn, set: &PodSet) -> Self {
        let most_per_node = most_per_node(txn, set, u64::MAX).min(set.members.len() as u64);
        Self {
            requests: Arc::clone(&set.requests),
            domain: set.domain.cloned(),
            most_per_node,
        }
    }

    fn places(&self, cache: &Cache, id: NodeId, info: &NodeInfo) -> u64 {
        match cache[id].node() {
            Some(node) if fit::conflicts(&self.requests, self.domain.as_ref(), info).is_ok() => {
                fit::capacity(&self.requests, node, info, self.most_per_node)
            }
            _ => 0,
        }
    }

    /// The places that the node would have if it were empty.
    fn ceiling(&self, cache: &Cache, id: NodeId) -> u64 {
        match cache[id].node() {
            Some(node) if !cache.on_demand_nodes().contains(id) => self
                .requests
                .total
                .times_in(&node.allocatable)
                .min(self.most_per_node),
            _ => self.most_per_node,
        }
    }
}

/// The nodes that the set could use, however much room they had. Terms that change this wake the gang by themselves.
fn usable_nodes(txn: &Txn, set: &PodSet) -> NodeSet {
    let (request, mut nodes) = (txn.request, set.nodes.clone());
    for check in &set.ties.checks {
        match check {
            Check::Avoid(counter) => nodes -= txn.counts()[*counter].occupied(),
            Check::Attract { counters, .. } => {
                for counter in counters
                    .iter()
                    .map(|&counter| &request.counters[counter])
                    .filter(|counter| !counter.counts_members)
                {
                    nodes = &nodes & counter.counts.occupied();
                }
            }
            Check::Spread { .. } | Check::Prefer { .. } => {}
        }
    }
    match request.topology.required.as_ref().filter(|_| !set.exempt) {
        Some(key) => {
            &nodes
                & request
                    .topology
                    .pinned
                    .map_or(key.level.labelled(), |domain| key.level.nodes(domain))
        }
        None => nodes,
    }
}

/// The nodes to watch, and the places that there are. `None` when not even empty nodes would be enough.
fn count_places(txn: &Txn, set: &PodSet, needed: u64) -> Option<(NodeSet, Places)> {
    let (cache, shape) = (txn.request.cache, Shape::of(txn, set));
    let key = txn
        .request
        .topology
        .required
        .as_ref()
        .filter(|_| !set.exempt);
    let (mut watched, mut by_node) = (NodeSet::default(), FxHashMap::default());
    // For each domain: its places now, and its places when empty.
    let mut domains: FxHashMap<DomainId, (u64, u64)> = FxHashMap::default();
    let domain_of = |node| {
        key.and_then(|key| key.level.domain_of(node))
            .unwrap_or_default()
    };
    for node in usable_nodes(txn, set).iter() {
        let (now, ceiling) = (
            shape.places(cache, node, txn.info(node)),
            shape.ceiling(cache, node),
        );
        let sums = domains.entry(domain_of(node)).or_default();
        *sums = (sums.0 + now, sums.1 + ceiling);
        if now < ceiling {
            watched.insert(node);
            by_node.extend((now > 0).then_some((node, now)));
        }
    }
    domains.retain(|_, (_, ceiling)| *ceiling >= needed);
    if domains.is_empty() {
        return None;
    }
    let is_lacking = domains.values().all(|(now, _)| *now < needed);
    let watched: NodeSet = watched
        .iter()
        .filter(|node| domains.contains_key(&domain_of(*node)))
        .collect();
    by_node.retain(|node, _| watched.contains(*node));
    let can_gain = domains
        .into_iter()
        .filter(|(_, (now, ceiling))| (1..*ceiling).contains(now));
    let by_domain = can_gain
        .map(|(domain, (before, _))| {
            (
                domain,
                DomainPlaces {
                    before,
                    ..DomainPlaces::default()
                },
            )
        })
        .collect();
    let places = Places {
        shape,
        needed,
        is_lacking,
        key: key.map(|key| key.key.clone()),
        by_node,
        by_domain,
    };
    Some((watched, places))
}

fn bottleneck(txn: &Txn, set: &PodSet, watched: &NodeSet) -> Option<Amount> {
    /// It is only a shortcut, so a sample will do.
    const SAMPLE: usize = 32;
    let nodes_short_of = |(resource, amount): &&Amount| {
        let sample = watched.iter().take(SAMPLE);
        sample
            .filter(|node| txn.info(*node).free.get(resource) < *amount)
            .count()
    };
    let requests = set.requests.total.amounts().iter();
    requests.max_by_key(nodes_short_of).cloned()
}

impl RoomHint {
    /// `None` when no room would help. The flag says that evictions might, were they allowed.
    pub(super) fn new<'a>(
        context: &HintContext,
        request: &'a PlacementRequest<'a>,
    ) -> (Option<Self>, bool) {
        let (cache, admission) = (request.cache, context.admission);
        let viewpoint = Viewpoint {
            order: admission.order.clone(),
            priority: admission.priority,
            may_preempt: context.may_preempt,
            kept_off: context.kept_off.map(<[GangId]>::to_vec),
        };
        let has_victims = context.may_preempt
            && cache
                .lowest_priority_in(admission.order.queue)
                .is_some_and(|lowest| lowest < admission.priority);
        let mut txn = Txn::new(
            request,
            if has_victims {
                When::Eventually
            } else {
                When::Now
            },
        );
        if has_victims {
            txn.remove_pods(
                cache
                    .pods()
                    .filter(|(_, pod)| pod.placed.is_some() && viewpoint.sees_through(cache, pod))
                    .map(|(id, _)| id),
            );
        }

        // Its queue's use is what wakes it.
        if txn.hopeless_cap().is_some() {
            return (None, false);
        }

        let is_exact = !context.any_room && !request.budget.is_exhausted();
        for set in request.sets.iter().take(SHAPES_KEPT).filter(|_| is_exact) {
            let others = request.members.len() - set.members.len();
            let needed = if set.mandatory {
                set.members.len()
            } else {
                request.need.saturating_sub(others)
            };
            if needed == 0 {
                continue;
            }
            let Some((nodes, places)) = count_places(&txn, set, needed as u64) else {
                return (None, false);
            };
            // Equal members that did not fit in so many places need at least one more.
            if places.is_lacking
                || (others == 0
                    && !has_victims
                    // Another device may do for a claim where as many did not.
                    && !request.claims_devices
                    && request.min_resources.is_empty()
                    && request.caps.is_empty())
            {
                return (
                    Some(Self {
                        bottleneck: bottleneck(&txn, set, &nodes),
                        nodes,
                        viewpoint,
                        kind: Kind::Places(Box::new(places)),
                    }),
                    false,
                );
            }
        }

        let (mut nodes, mut shapes) = (cache.existing_nodes().clone(), Vec::new());
        if is_exact && request.min_resources.is_empty() && request.sets.len() <= SHAPES_KEPT {
            nodes = NodeSet::default();
            for set in &request.sets {
                nodes |= &set.nodes;
                shapes.push(Shape::of(&txn, set));
            }
        }
        (
            Some(Self {
                nodes,
                viewpoint,
                bottleneck: None,
                kind: Kind::Any {
                    shapes,
                    freed: NodeSet::default(),
                },
            }),
            has_victims,
        )
    }

    pub fn order(&self) -> &QueueOrder {
        &self.viewpoint.order
    }

    /// Whether the gang is known to lack room, whatever else it lacks.
    pub(super) fn is_lacking(&self) -> bool {
        matches!(&self.kind, Kind::Places(places) if places.is_lacking)
    }

    pub fn watches(&self, node: NodeId) -> bool {
        self.nodes.contains(node)
    }

    /// Notes the node's room. True when the gang may now fit.
    pub fn offer(&mut self, node: &mut FreedNode) -> bool {
        let (cache, id) = (node.cache, node.id);
        let is_short = self
            .bottleneck
            .as_ref()
            .zip(node.plain_info(&self.viewpoint))
            .is_some_and(|((resource, amount), info)| info.free.get(resource) < *amount);
        if is_short || !self.nodes.contains(id) {
            return false;
        }
        let info = node.info(&self.viewpoint);
        match &mut self.kind {
            Kind::Any { shapes, freed } => {
                let helps = shapes.is_empty()
                    || shapes.iter().any(|shape| shape.places(cache, id, info) > 0);
                if helps {
                    freed.insert(id);
                }
                helps
            }
            Kind::Places(places) => {
                let gain = places.gain(cache, id, info);
                if gain == 0 {
                    return false;
                }
                let domain = places
                    .key
                    .as_ref()
                    .and_then(|key| cache.level(key).domain_of(id))
                    .unwrap_or_default();
                let own = places.by_domain.entry(domain).or_default();
                own.gained_sum = own.gained_sum + gain - own.gained.insert(id, gain).unwrap_or(0);
                own.before + own.gained_sum >= places.needed
            }
        }
    }

    /// Whether the room that was offered is still there, and enough.
    pub fn is_met(&mut self, cache: &Cache) -> bool {
        let offered: Vec<NodeId> = match &mut self.kind {
            Kind::Any { freed, .. } => std::mem::take(freed).iter().collect(),
            Kind::Places(places) => {
                let hopeful = places.by_domain.values_mut().filter(|own| {
                    own.gained_sum > 0 && own.before + own.gained_sum >= places.needed
                });
                hopeful
                    .flat_map(|own| {
                        std::mem::replace(
                            own,
                            DomainPlaces {
                                before: own.before,
                                ..DomainPlaces::default()
                            },
                        )
                        .gained
                        .into_keys()
                    })
                    .collect()
            }
        };
        let mut is_met = false;
        for mut node in offered
            .into_iter()
            .filter_map(|id| FreedNode::new(cache, id))
        {
            is_met |= self.offer(&mut node);
        }
        is_met
    }
}

impl Places {
    fn gain(&self, cache: &Cache, id: NodeId, info: &NodeInfo) -> u64 {
        match self.shape.places(cache, id, info) {
            0 => 0,
            now => now.saturating_sub(self.by_node.get(&id).copied().unwrap_or(0)),
        }
    }
}

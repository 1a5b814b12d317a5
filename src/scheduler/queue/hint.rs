//! The changes that could help a gang that did not fit. Any other change leaves it asleep.

use std::sync::Arc;

use itertools::Itertools;

use super::context::{HintContext, SHAPES_KEPT};
use super::room::RoomHint;
use crate::model::constraints::Constraints;
use crate::model::fit;
use crate::model::inter_pod_affinity::Term;
use crate::model::node::Node;
use crate::model::requests::PodRequests;
use crate::model::volumes::{ClaimNeed, Source};
use crate::scheduler::cache::index::{Counted, NodeId, NodeSet};
use crate::scheduler::cache::{Cache, Subject};
use crate::scheduler::gang::GangView;
use crate::scheduler::order::QueueOrder;
use crate::scheduler::place::{Check, PlacementRequest};

#[derive(Default)]
pub struct QueueingHint {
    /// Absent for a gang that cannot be planned yet.
    pub order: Option<QueueOrder>,
    pub subjects: Vec<Subject>,
    /// The nodes that it has reserved, where any change matters.
    pub reserved: NodeSet,
    /// Its pool, while a gang ahead keeps it from reserving there.
    pub awaited_pool: Option<NodeSet>,
    pub(super) room: Option<RoomHint>,
    pub(super) nodes: Option<NodeHint>,
    /// Terms of which a matching pod's arrival could help.
    pub(super) arrivals: Vec<Arc<Term>>,
    pub(super) departures: Vec<Arc<Term>>,
    /// Other pods' anti-affinity terms that keep it away.
    pub(super) others_anti_affinity: Vec<Arc<Term>>,
    /// It could evict a pod below this priority once that pod's Binding has landed.
    pub(super) awaits_victims_below: Option<i32>,
}

/// Which changes to a Node object matter.
pub(super) struct NodeHint {
    shapes: Vec<(Arc<Constraints>, Arc<PodRequests>)>,
    /// The labels that its topology, its volumes and its rules about other pods go by.
    keys: Vec<String>,
    any_label: bool,
    /// Its minResources can depend on any resource.
    any_resource: bool,
    /// Even a node that it cannot use counts in its spread.
    has_spread: bool,
}

impl QueueingHint {
    /// For a gang that cannot be planned. All else that it could wait for is an event of the gang's own.
    pub fn for_claims(gang: &GangView) -> Self {
        let (storage, mut subjects) = (gang.cache.storage(), Vec::new());
        for claim in gang
            .pending
            .iter()
            .flat_map(|member| &member.pod.claims)
            .map(|claim| &claim.key)
            .unique()
        {
            subjects.push(Subject::Claim(claim.clone()));
            if storage.claim(claim).is_some_and(|claim| !claim.is_bound())
                && subjects.first() != Some(&Subject::FreeStorage)
            {
                subjects.insert(0, Subject::FreeStorage);
            }
        }
        let of_devices = gang
            .pending
            .iter()
            .flat_map(|member| gang.cache.device_subjects(member.pod));
        subjects.extend(of_devices.unique());
        Self {
            subjects,
            ..Self::default()
        }
    }

    pub fn new<'a>(context: &HintContext, request: &'a PlacementRequest<'a>) -> Self {
        let mut hint = Self::for_claims(context.gang);
        hint.order = Some(context.admission.order.clone());
        let stand_ins = request
            .members
            .iter()
            .filter(|own| own.member.expected.is_some());
        hint.subjects.extend(
            stand_ins
                .flat_map(|own| request.cache.device_subjects(own.member.pod))
                .unique(),
        );
        let (room, victims_are_protected) = RoomHint::new(context, request);
        hint.room = room;
        if victims_are_protected {
            hint.subjects.push(Subject::Budgets);
            hint.awaits_victims_below = Some(context.admission.priority);
        }
        let mut drivers = request
            .claims
            .iter()
            .filter_map(|need| Some(need.attachment.as_ref()?.0))
            .unique();
        // A gang that lacks room is woken when it has that, and only then needs its volumes attached.
        if drivers.any(|driver| request.cache.storage().depends_on_node(driver))
            && hint.room.as_ref().is_some_and(|room| !room.is_lacking())
        {
            hint.subjects.push(Subject::Attachments);
        }
        if request.topology.cover > 0 {
            hint.subjects.extend(
                request
                    .sets
                    .iter()
                    .find_map(|set| set.domain)
                    .cloned()
                    .map(Subject::Domain),
            );
        }
        let keys = hint.note_terms(request);
        let nodes = NodeHint::new(request, keys);
        let selected = request
            .sets
            .iter()
            .flat_map(|set| set.constraints.label_keys());
        let read = selected
            .chain(nodes.keys.iter().map(String::as_str))
            .unique();
        hint.subjects
            .extend(read.map(|key| Subject::NodeLabel(key.into())));
        hint.subjects
            .extend(nodes.has_spread.then_some(Subject::ClosedNode));
        hint.subjects
            .extend(nodes.any_label.then_some(Subject::AnyNodeLabel));
        hint.nodes = Some(nodes);
        hint
    }

    /// Returns the terms' topology keys.
    fn note_terms(&mut self, request: &PlacementRequest) -> Vec<String> {
        let counted = |counter: usize| &request.counters[counter].counted;
        let mut terms = Vec::new();
        for check in request.checks().unique() {
            match check {
                Check::Avoid(counter) => match counted(*counter) {
                    Counted::Holding(term) => self.others_anti_affinity.push(Arc::clone(term)),
                    other => self.departures.push(Arc::clone(other.term())),
                },
                // With the last of its kind gone, a pod may be the first again.
                Check::Attract { counters, .. } => terms.extend(
                    counters
                        .iter()
                        .map(|counter| Arc::clone(counted(*counter).term())),
                ),
                Check::Spread { counter, .. } => terms.push(Arc::clone(counted(*counter).term())),
                Check::Prefer { .. } => {}
            }
        }
        self.departures.extend(terms.iter().cloned());
        self.arrivals = terms;
        let all = self.departures.iter().chain(&self.others_anti_affinity);
        let keys: Vec<String> = all
            .map(|term| &term.topology_key)
            .unique()
            .cloned()
            .collect();
        if !keys.is_empty() {
            self.subjects.push(Subject::Namespaces);
        }
        keys
    }

    pub(super) fn is_helped_by_node(
        &self,
        cache: &Cache,
        id: NodeId,
        before: Option<&Node>,
        watches_its_room: impl Fn() -> bool,
    ) -> bool {
        self.reserved.contains(id)
            || self
                .nodes
                .as_ref()
                .is_some_and(|hint| hint.is_helped(cache, id, before, watches_its_room))
    }
}

/// What changed on a node. `None` when it came, went, opened or grew, which could help any gang.
pub(super) fn subjects_of(before: Option<&Node>, after: Option<&Node>) -> Option<Vec<Subject>> {
    let (before, after) = before.zip(after)?;
    let has_opened = (before.cordoned && !after.cordoned)
        || before
            .taints
            .iter()
            .any(|taint| !after.taints.contains(taint))
        || after
            .features
            .iter()
            .any(|feature| !before.features.contains(feature));
    if has_opened || after.allocatable.exceeds(&before.allocatable).is_some() {
        return None;
    }
    let keys = before.labels.keys().merge(after.labels.keys()).dedup();
    let changed = keys.filter(|key| before.labels.get(*key) != after.labels.get(*key));
    let has_closed = before.cordoned != after.cordoned || before.taints != after.taints;
    let labels = changed.cloned().map(Subject::NodeLabel);
    Some(
        labels
            .chain((before.labels != after.labels).then_some(Subject::AnyNodeLabel))
            .chain(has_closed.then_some(Subject::ClosedNode))
            .collect(),
    )
}

impl NodeHint {
    fn new(request: &PlacementRequest, mut keys: Vec<String>) -> Self {
        keys.extend(request.topology.binding_keys().map(|own| own.key.clone()));
        keys.extend(
            request
                .claims
                .iter()
                .flat_map(ClaimNeed::label_keys)
                .unique()
                .map(String::from),
        );
        if request
            .claims
            .iter()
            .any(|need| matches!(need.source, Source::Unbound { .. }))
        {
            keys.extend(request.cache.storage().capacity_label_keys().cloned());
        }
        // Any label may bring a node within the reach of devices that are not its own.
        let any_label = request.claims_devices && request.cache.network_pool_count() > 0;
        let shapes = request
            .sets
            .iter()
            .unique_by(|set| (set.constraints.signature, set.shape));
        Self {
            shapes: shapes
                .take(SHAPES_KEPT + 1)
                .map(|set| (Arc::clone(set.constraints), Arc::clone(&set.requests)))
                .collect(),
            keys,
            any_label,
            any_resource: !request.min_resources.is_empty(),
            has_spread: request
                .checks()
                .any(|check| matches!(check, Check::Spread { .. })),
        }
    }

    fn is_helped(
        &self,
        cache: &Cache,
        id: NodeId,
        before: Option<&Node>,
        watches_its_room: impl Fn() -> bool,
    ) -> bool {
        let after = cache.existing_node(id);
        let keys_differ = self.keys.iter().any(|key| {
            before.and_then(|node| node.labels.get(key))
                != after.and_then(|node| node.labels.get(key))
        });
        // Its pods are now counted in other domains.
        if self.shapes.len() > SHAPES_KEPT
            || (keys_differ && (self.has_spread || after.is_none() || !cache[id].pods().is_empty()))
        {
            return true;
        }
        self.shapes.iter().any(|(constraints, requests)| {
            let eligibility = |node: Option<&Node>| {
                node.map(|node| {
                    (
                        constraints.selects(node),
                        constraints.untolerated(node).is_some(),
                    )
                })
            };
            if self.has_spread && eligibility(before) != eligibility(after) {
                return true;
            }
            let Some(after) = after.filter(|node| fit::allows(constraints, node).is_ok()) else {
                return false;
            };
            let is_too_small = requests.total.exceeds(&after.allocatable).is_some()
                && !cache.on_demand_nodes().contains(id);
            if is_too_small && !self.any_resource {
                return false;
            }
            let Some(before) = before.filter(|node| fit::allows(constraints, node).is_ok()) else {
                return true;
            };
            let has_grown = after.allocatable.iter().any(|(name, amount)| {
                amount > before.allocatable.get(name)
                    && (self.any_resource || requests.total.get(name) > 0)
            });
            keys_differ
                || (self.any_label && before.labels != after.labels)
                || (has_grown && !watches_its_room())
        })
    }
}

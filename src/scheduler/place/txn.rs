//! An overlay on the cache, in which members are placed and pods removed without changing it.

use rustc_hash::{FxHashMap, FxHashSet};

use super::devices::AssumedDevices;
use super::pod_sets::PodSet;
use super::request::PlacementRequest;
use crate::api::workload::DeviceAssignment;
use crate::model::fit::{self, FilterFailure};
use crate::model::node::NodeInfo;
use crate::model::volumes::{AssumedClaims, VolumeBinding};
use crate::scheduler::cache::When;
use crate::scheduler::cache::dra::ClaimPlan;
use crate::scheduler::cache::index::{DomainId, NodeId, NodeSet, TopologyCounts};
use crate::scheduler::cache::pod::{Placed, PodId};

#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    /// An index into the request's members.
    pub member: usize,
    pub node: NodeId,
    pub gpus: DeviceAssignment,
    pub volumes: Vec<VolumeBinding>,
    pub claims: Vec<ClaimPlan>,
}

impl Assignment {
    /// Its pod, and its place as the cache would keep it.
    pub fn placed(&self, request: &PlacementRequest) -> (PodId, Placed) {
        let placed = Placed {
            node: request.cache[self.node].name().into(),
            gpus: self.gpus.clone(),
            claims: self.claims.as_slice().into(),
            ..Placed::default()
        };
        (request.members[self.member].member.id, placed)
    }
}

/// What it takes to undo one assignment.
struct Undo {
    info: Option<NodeInfo>,
    pinned_segment: Option<usize>,
    doubled: bool,
    claims: Vec<usize>,
    charges: Vec<u64>,
}

pub struct Txn<'a> {
    pub request: &'a PlacementRequest<'a>,
    when: When,
    /// The nodes whose room differs from the cache's.
    infos: FxHashMap<NodeId, NodeInfo>,
    changed: NodeSet,
    removed: FxHashSet<PodId>,
    /// What using a node costs, such as the pods that must go first. It outweighs every preference of a member's.
    costs: FxHashMap<NodeId, u64>,
    counts: Vec<TopologyCounts>,
    claims: AssumedClaims,
    devices: AssumedDevices,
    /// For each of the request's caps.
    cap_use: Vec<u64>,
    segments: Vec<Option<DomainId>>,
    /// How many more members may go on nodes that their ComputeDomain has already.
    spare: usize,
    assignments: Vec<Assignment>,
    trail: Vec<Undo>,
    is_placed: Vec<bool>,
    /// Indices into the assignments.
    by_node: FxHashMap<NodeId, Vec<usize>>,
    used: NodeSet,
}

fn charge(sums: &mut [u64], amounts: impl IntoIterator<Item = u64>, present: bool) {
    for (sum, amount) in sums.iter_mut().zip(amounts) {
        *sum = if present {
            sum.saturating_add(amount)
        } else {
            sum.saturating_sub(amount)
        };
    }
}

impl<'a> Txn<'a> {
    pub fn new(request: &'a PlacementRequest<'a>, when: When) -> Self {
        let joining: usize = request
            .sets
            .iter()
            .filter(|set| set.domain.is_some())
            .map(|set| set.members.len())
            .sum();
        let mut txn = Self {
            request,
            when,
            infos: FxHashMap::default(),
            changed: NodeSet::default(),
            removed: FxHashSet::default(),
            costs: FxHashMap::default(),
            counts: request
                .counters
                .iter()
                .map(|counter| counter.counts.clone())
                .collect(),
            claims: AssumedClaims::default(),
            devices: AssumedDevices::new(request),
            cap_use: request.caps.iter().map(|cap| cap.used).collect(),
            segments: request
                .topology
                .segments
                .as_ref()
                .map(|segments| segments.pinned.clone())
                .unwrap_or_default(),
            spare: joining.saturating_sub(request.topology.cover),
            assignments: Vec::new(),
            trail: Vec::new(),
            is_placed: vec![false; request.members.len()],
            by_node: FxHashMap::default(),
            used: NodeSet::default(),
        };
        if when == When::Eventually {
            for node in request
                .cache
                .on_demand_nodes()
                .iter()
                .chain(request.lapsing_nodes().iter())
            {
                txn.rebuild(node);
            }
        }
        txn.remove_pods(request.ignored.iter().copied());
        txn
    }

    pub fn info(&self, node: NodeId) -> &NodeInfo {
        self.infos
            .get(&node)
            .unwrap_or_else(|| self.request.cache[node].info())
    }

    pub fn changed(&self) -> &NodeSet {
        &self.changed
    }

    /// The nodes that have members.
    pub fn used(&self) -> &NodeSet {
        &self.used
    }

    pub fn counts(&self) -> &[TopologyCounts] {
        &self.counts
    }

    pub fn assignments(&self) -> &[Assignment] {
        &self.assignments
    }

    pub fn members_on(&self, node: NodeId) -> impl ExactSizeIterator<Item = usize> {
        self.by_node
            .get(&node)
            .map(Vec::as_slice)
            .unwrap_or_default()
            .iter()
            .map(|&index| self.assignments[index].member)
    }

    pub fn is_placed(&self, member: usize) -> bool {
        self.is_placed[member]
    }

    pub fn is_removed(&self, pod: PodId) -> bool {
        self.removed.contains(&pod)
    }

    pub fn has_removed_pods(&self) -> bool {
        !self.removed.is_empty() || self.when == When::Eventually
    }

    pub fn segment_domain(&self, segment: usize) -> Option<DomainId> {
        self.segments[segment]
    }

    pub(super) fn assumed_claims(&self) -> &AssumedClaims {
        &self.claims
    }

    pub(super) fn devices(&self) -> &AssumedDevices {
        &self.devices
    }

    pub(super) fn when(&self) -> When {
        self.when
    }

    pub(super) fn cap_use(&self) -> &[u64] {
        &self.cap_use
    }

    pub(super) fn may_double(&self) -> bool {
        self.spare > 0
    }

    pub fn cost(&self, node: NodeId) -> u64 {
        self.costs.get(&node).copied().unwrap_or(0)
    }

    pub fn has_costs(&self) -> bool {
        !self.costs.is_empty()
    }

    /// Only for a node whose pods have been removed.
    pub fn set_cost(&mut self, node: NodeId, cost: u64) {
        self.costs.insert(node, cost);
    }

    /// Enough members are placed for the gang to start.
    pub fn has_enough(&self) -> bool {
        let mut mandatory = self
            .request
            .sets
            .iter()
            .take_while(|set| set.mandatory)
            .flat_map(|set| &set.members);
        self.assignments.len() >= self.request.need
            && mandatory.all(|&member| self.is_placed[member])
    }

    pub fn has_all(&self) -> bool {
        self.assignments.len() == self.request.members.len()
    }

    /// Takes pods off their nodes. Members that were placed before this can no longer be taken back.
    pub fn remove_pods(&mut self, pods: impl IntoIterator<Item = PodId>) {
        self.set_pods(pods, false);
    }

    /// Puts removed pods back, with the same limit.
    pub fn add_pods(&mut self, pods: impl IntoIterator<Item = PodId>) {
        self.set_pods(pods, true);
    }

    fn set_pods(&mut self, pods: impl IntoIterator<Item = PodId>, present: bool) {
        let PlacementRequest {
            cache,
            counters,
            budget,
            caps,
            ..
        } = self.request;
        let mut nodes = NodeSet::default();
        self.devices.forget_uses();
        for id in pods {
            let pod = &cache[id];
            let Some(node) = cache.node_of(pod) else {
                continue;
            };
            let is_change = if present {
                self.removed.remove(&id)
            } else {
                self.removed.insert(id)
            };
            if !is_change || budget.is_exhausted() {
                continue;
            }
            nodes.insert(node);
            budget.spend(counters.len());
            charge(
                &mut self.cap_use,
                caps.iter().map(|cap| cap.relief(cache, id)),
                present,
            );
            for (counter, counts) in counters.iter().zip(&mut self.counts) {
                let identity = cache.identity(&pod.key.namespace, &pod.labels);
                if counter.counted.covers(node)
                    && counter.counted.includes(
                        identity,
                        &pod.required_anti_affinity,
                        pod.terminating(),
                    )
                {
                    counts.change(&counter.level, node, pod.placed.is_none(), present);
                }
            }
        }
        for node in nodes.iter() {
            self.rebuild(node);
        }
    }

    /// Works out the node's room from its pods and its members. From then on the search scores it by itself.
    pub fn rebuild(&mut self, node: NodeId) {
        let cache = self.request.cache;
        self.request.budget.spend(1 + cache[node].pods().len() / 8);
        let mut info = cache.node_info(node, self.when, |pod| !self.removed.contains(&pod));
        for &index in self.by_node.get(&node).into_iter().flatten() {
            self.take_room(&self.assignments[index], &mut info);
        }
        self.infos.insert(node, info);
        self.changed.insert(node);
    }

    fn take_room(&self, assignment: &Assignment, info: &mut NodeInfo) {
        let set = self.set_of(assignment.member);
        fit::take(&set.requests, set.domain, &assignment.gpus, info);
        for plan in &assignment.claims {
            info.take_claimed(self.request.cache[assignment.node].name(), &plan.allocation);
        }
    }

    pub fn set_of(&self, member: usize) -> &'a PodSet<'a> {
        &self.request.sets[self.request.members[member].set]
    }

    /// Places the member on the node, if it fits there.
    pub fn assign(&mut self, member: usize, node: NodeId) -> Result<(), FilterFailure<'a>> {
        let mut assignment = self.check(member, node)?;
        self.choose_linked(&mut assignment);
        let (request, set) = (self.request, self.set_of(member));
        let charges = self.charges(member, node, &assignment.gpus, &assignment.claims);
        self.devices.push(&assignment.claims);
        charge(&mut self.cap_use, charges.iter().copied(), true);
        let mut info = self.info(node).clone();
        let doubled = set.domain.is_some_and(|own| info.domains.contains(own));
        self.spare -= usize::from(doubled);
        self.take_room(&assignment, &mut info);
        self.count_member(set, node, true);

        let mut pinned_segment = None;
        if let Some(segments) = &request.topology.segments
            && let Some(segment) = segments.of_member[member]
            && self.segments[segment].is_none()
        {
            self.segments[segment] = segments.key.level.domain_of(node);
            pinned_segment = Some(segment);
        }
        let mut claims = request.members[member].claims.clone();
        claims.retain(|&claim| !self.claims.contains(request.claims[claim].claim));
        for claim in claims.iter().map(|&claim| request.claims[claim].claim) {
            let binding = assignment
                .volumes
                .iter()
                .find(|binding| binding.claim == *claim);
            self.claims
                .insert(claim, binding.and_then(|binding| binding.volume.clone()));
        }

        self.trail.push(Undo {
            info: self.infos.insert(node, info),
            pinned_segment,
            doubled,
            claims,
            charges,
        });
        self.changed.insert(node);
        self.used.insert(node);
        self.is_placed[member] = true;
        self.by_node
            .entry(node)
            .or_default()
            .push(self.assignments.len());
        self.assignments.push(assignment);
        Ok(())
    }

    /// Takes back the latest assignments, until so many are left.
    pub fn undo_to(&mut self, length: usize) {
        while self.assignments.len() > length
            && let Some((
                Assignment {
                    member,
                    node,
                    claims,
                    ..
                },
                undo,
            )) = self.assignments.pop().zip(self.trail.pop())
        {
            if let Some(info) = undo.info {
                self.infos.insert(node, info);
            } else {
                self.infos.remove(&node);
                self.changed.remove(node);
            }
            let here = self.by_node.entry(node).or_default();
            here.pop();
            if here.is_empty() {
                self.used.remove(node);
            }
            self.devices.pop(&claims);
            charge(&mut self.cap_use, undo.charges, false);
            self.spare += usize::from(undo.doubled);
            self.count_member(self.set_of(member), node, false);
            if let Some(segment) = undo.pinned_segment {
                self.segments[segment] = None;
            }
            for claim in undo.claims {
                self.claims.remove(self.request.claims[claim].claim);
            }
            self.is_placed[member] = false;
        }
    }

    /// Places members where another plan had them. False when one of them no longer fits there.
    pub fn replay(&mut self, places: impl IntoIterator<Item = (usize, NodeId)>) -> bool {
        places
            .into_iter()
            .all(|(member, node)| self.assign(member, node).is_ok())
    }

    pub fn places(&self) -> Vec<(usize, NodeId)> {
        self.assignments
            .iter()
            .map(|assignment| (assignment.member, assignment.node))
            .collect()
    }

    fn count_member(&mut self, set: &PodSet, node: NodeId, present: bool) {
        for &index in &set.ties.counted_in {
            let counter = &self.request.counters[index];
            if counter.counted.covers(node) {
                self.counts[index].change(&counter.level, node, false, present);
            }
        }
    }
}

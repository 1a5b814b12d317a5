//! The part of "fits" that is about resource claims.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::request::PlacementRequest;
use super::txn::{Assignment, Txn};
use crate::api::key::Key;
use crate::api::names::dra::{GPU_DRIVER, SHARE_CLASS};
use crate::api::names::resource;
use crate::api::sharing_policy::SharingRule;
use crate::api::workload::DeviceAssignment;
use crate::model::Signature;
use crate::model::choice;
use crate::model::dra::allocate::{DeviceConflict, allocate};
use crate::model::dra::allocation::Allocation;
use crate::model::dra::claim::MOST_CONSUMERS;
use crate::model::dra::device::{PoolKey, Reach};
use crate::model::dra::extended;
use crate::model::dra::own_gpus::{DeviceName, OwnGpu};
use crate::model::dra::pool::{Pool, PoolUse};
use crate::model::dra::supply::{self, Supply};
use crate::model::node::Node;
use crate::model::on_demand::MOST_GPUS_COMPARED;
use crate::model::requests::PodRequests;
use crate::scheduler::cache::dra::{ClaimKind, ClaimPlan, DeviceNeed};
use crate::scheduler::cache::index::{NodeId, NodeSet, Preference};
use crate::scheduler::cache::pod::{Placed, PodEntry};
use crate::scheduler::cache::{Cache, When};

/// The devices of a transaction's members.
#[derive(Default)]
pub(super) struct AssumedDevices {
    /// Under each pool that they draw on, in the order of their assignments.
    allocations: FxHashMap<PoolKey, Vec<Arc<Allocation>>>,
    /// Each with how many members have it.
    shared: FxHashMap<Key, (Arc<Allocation>, usize)>,
    /// Worked out when first needed, with those allocations.
    uses: RefCell<FxHashMap<PoolKey, Rc<PoolUse>>>,
}

fn pools(allocation: &Allocation) -> impl Iterator<Item = &PoolKey> {
    allocation.grants.iter().map(|grant| &grant.pool).unique()
}

fn shared_claim(plan: &ClaimPlan) -> Option<&Key> {
    plan.claim
        .as_ref()
        .filter(|_| plan.kind == ClaimKind::Shared)
}

impl AssumedDevices {
    /// What members have already stays theirs, even if the pods that share it with them go.
    pub fn new(request: &PlacementRequest) -> Self {
        let mut devices = Self::default();
        let members = request.members.iter().filter(|_| request.claims_devices);
        let needs = members.flat_map(|member| member.needs.iter().flatten());
        for allocation in needs.filter_map(|need| need.allocation.as_ref()) {
            devices.hold(allocation);
        }
        devices
    }

    fn hold(&mut self, allocation: &Arc<Allocation>) {
        for pool in pools(allocation) {
            self.allocations
                .entry(pool.clone())
                .or_default()
                .push(Arc::clone(allocation));
            self.uses.get_mut().remove(pool);
        }
    }

    pub fn push(&mut self, plans: &[ClaimPlan]) {
        for plan in plans {
            self.hold(&plan.allocation);
            if let Some(key) = shared_claim(plan) {
                self.shared
                    .entry(key.clone())
                    .or_insert((Arc::clone(&plan.allocation), 0))
                    .1 += 1;
            }
        }
    }

    /// Takes back the plans that were pushed last.
    pub fn pop(&mut self, plans: &[ClaimPlan]) {
        for plan in plans {
            for pool in pools(&plan.allocation) {
                self.allocations.get_mut(pool).and_then(Vec::pop);
                self.uses.get_mut().remove(pool);
            }
            if let Some(key) = shared_claim(plan)
                && let Some((allocation, members @ 2..)) = self.shared.remove(key)
            {
                self.shared.insert(key.clone(), (allocation, members - 1));
            }
        }
    }

    pub fn forget_uses(&mut self) {
        self.uses.get_mut().clear();
    }

    pub fn has_shared(&self, claim: &Key) -> bool {
        self.shared.contains_key(claim)
    }
}

/// Equal for members whose claims any node treats alike.
pub(super) fn signature(cache: &Cache, pod: &PodEntry, needs: Option<&[DeviceNeed]>) -> Signature {
    if needs.is_some_and(<[_]>::is_empty) {
        return Signature::default();
    }
    let each = needs.into_iter().flatten().map(|need| {
        let shared = need
            .claim
            .as_ref()
            .filter(|_| need.kind == ClaimKind::Shared);
        let reach = need
            .allocation
            .as_ref()
            .map(|own| Signature::of_debug(&own.reach));
        (need.spec.signature, need.kind, shared, reach)
    });
    Signature::of(&(
        each.collect_vec(),
        cache.has_queues().then(|| cache.least_claimed(pod)),
    ))
}

/// The pod's requests, with the free devices of each class that it needs at least.
pub(super) fn requests(pod: &PodEntry, needs: &[DeviceNeed]) -> Arc<PodRequests> {
    let mut requests = Arc::clone(&pod.requests);
    for need in needs {
        if need.kind == ClaimKind::Extended {
            for resource in extended::resources(&pod.requests.devices, &need.spec) {
                Arc::make_mut(&mut requests).total.set(resource, 0);
            }
        }
    }
    let open = needs
        .iter()
        .filter(|need| need.kind == ClaimKind::Own && need.allocation.is_none());
    for (class, devices) in open.flat_map(|need| need.spec.least()) {
        let (resource, total) = (
            resource::of_class(class),
            &mut Arc::make_mut(&mut requests).total,
        );
        total.set(&resource, total.get(&resource).saturating_add(devices));
    }
    requests
}

/// Closes to the `open` claims the shares that the agent would refuse: a pod's are all on one GPU, and each claim is a
/// client of its daemon.
fn narrow_shares(gpus: &mut [OwnGpu], settled: &[DeviceName], open: &[&DeviceNeed]) {
    let parent = settled.iter().find(|name| name.is_share());
    let is_for_shares =
        |need: &&&DeviceNeed| need.spec.least().any(|(class, _)| class == SHARE_CLASS);
    let clients = open.iter().filter(is_for_shares).count();
    for gpu in gpus {
        if parent.is_some_and(|name| name.minor != gpu.minor)
            || (gpu.free_clients as usize) < clients
        {
            gpu.free_clients = 0;
        }
    }
}

impl PlacementRequest<'_> {
    /// Those of the nodes that can reach the devices which are settled already.
    pub(super) fn within_reach(&self, mut nodes: NodeSet, needs: Option<&[DeviceNeed]>) -> NodeSet {
        let Some(needs) = needs else {
            return NodeSet::default();
        };
        for reach in needs
            .iter()
            .filter_map(|need| Some(&need.allocation.as_ref()?.reach))
        {
            match reach {
                Reach::All => {}
                Reach::Node(name) => {
                    nodes = &nodes & &self.cache.node_id(name).into_iter().collect();
                }
                Reach::Selector(_) => {
                    let check = |node: &Node| reach.includes(node).then(Preference::default);
                    let (within, steps) =
                        self.cache
                            .filter(Signature::of_debug(reach), || None, check);
                    self.budget.spend(steps);
                    nodes = &nodes & &within.nodes;
                }
            }
        }
        nodes
    }

    /// The nodes whose devices are about to come free, though no pod there is left to go.
    pub(super) fn lapsing_nodes(&self) -> &NodeSet {
        self.lapsing.get_or_init(|| {
            if !self.claims_devices {
                return NodeSet::default();
            }
            let (nodes, claims) = self.cache.nodes_with_lapsing_claims();
            self.budget.spend(claims / 4);
            nodes
        })
    }

    /// Whether the devices that one member takes can matter to a member on another node.
    pub(super) fn has_common_devices(&self) -> bool {
        let mut needs = self
            .members
            .iter()
            .flat_map(|member| member.needs.iter().flatten());
        self.claims_devices
            && (self.cache.network_pool_count() > 0
                || needs.any(|need| need.kind == ClaimKind::Shared))
    }
}

impl Txn<'_> {
    /// Swaps the GPUs that `check` found, for the device plugin and for claims, for the best linked ones.
    pub(super) fn choose_linked(&self, assignment: &mut Assignment) {
        let positions = &self.info(assignment.node).positions;
        let choose = |free: &[usize], count: usize| {
            let is_affordable = (1..free.len()).contains(&count)
                && positions.len() <= MOST_GPUS_COMPARED
                && self
                    .request
                    .budget
                    .may_compare(choice::combinations(free.len(), count));
            let chosen = is_affordable
                .then(|| choice::choose(&positions.iter().collect_vec(), free, &[], count));
            chosen.flatten().unwrap_or_default()
        };
        let gpus = self.linked_gpus(assignment);
        self.swap(assignment, gpus, None, supply::Preference::Closest(&choose));
    }

    /// Swaps them for those of an earlier plan, if they still will do.
    pub fn keep_planned(&self, assignment: &mut Assignment, planned: &Placed) {
        let names = planned
            .claims
            .iter()
            .flat_map(|plan| DeviceName::held_by(&plan.allocation, &planned.node));
        let gpus = self.kept_gpus(assignment, &planned.gpus);
        let requests = &self.set_of(assignment.member).requests;
        let instances = self
            .info(assignment.node)
            .kept_instances(requests, &planned.gpus);
        self.swap(
            assignment,
            gpus,
            instances,
            supply::Preference::These(&names.collect_vec()),
        );
    }

    /// Changes nothing if the member's claims cannot be met beside those other `gpus` and `instances`.
    fn swap(
        &self,
        assignment: &mut Assignment,
        gpus: Option<String>,
        instances: Option<DeviceAssignment>,
        preference: supply::Preference,
    ) {
        let mut all = assignment.gpus.clone();
        all.extend(gpus.map(|gpus| (resource::GPU.into(), gpus)));
        all.extend(instances.into_iter().flatten());
        let (member, id) = (assignment.member, assignment.node);
        if !assignment.claims.is_empty() && !self.info(id).own_gpus.is_empty() {
            let claims = self.find_devices(member, id, &all, preference);
            let is_within_quota = |claims: &Vec<ClaimPlan>| {
                self.exceeded_by(self.charges(member, id, &all, claims))
                    .is_none()
            };
            let Some(claims) = claims.ok().filter(is_within_quota) else {
                return;
            };
            assignment.claims = claims;
        }
        assignment.gpus = all;
    }

    /// The devices that the member would get on the node, beside these `gpus` from the device plugin.
    pub(super) fn check_devices(
        &self,
        member: usize,
        id: NodeId,
        gpus: &DeviceAssignment,
    ) -> Result<Vec<ClaimPlan>, DeviceConflict> {
        self.find_devices(member, id, gpus, supply::Preference::None)
    }

    fn find_devices(
        &self,
        member: usize,
        id: NodeId,
        gpus: &DeviceAssignment,
        preference: supply::Preference,
    ) -> Result<Vec<ClaimPlan>, DeviceConflict> {
        let (request, own) = (self.request, &self.request.members[member]);
        if !request.claims_devices {
            return Ok(Vec::new());
        }
        let node = request.cache[id].node().ok_or(DeviceConflict::NoMatch)?;
        let (needs, pod) = (
            own.needs.as_deref().ok_or(DeviceConflict::UnknownClaim)?,
            own.member.pod,
        );
        let has_extended = needs.iter().any(|need| need.kind == ClaimKind::Extended);
        let extended = (!has_extended)
            .then(|| Cache::extended_need(pod, node))
            .flatten();

        let (mut plans, mut open) = (Vec::new(), Vec::new());
        for need in needs.iter().chain(&extended) {
            let earlier = need
                .claim
                .as_ref()
                .and_then(|key| self.devices().shared.get(key));
            if let Some(claim) = need
                .claim
                .as_ref()
                .and_then(|key| request.cache.resource_claim(key))
                && !claim.is_reserved_for(&pod.uid)
                && claim.consumers.len() + earlier.map_or(0, |(_, members)| *members)
                    >= MOST_CONSUMERS
            {
                return Err(DeviceConflict::TooManyConsumers);
            }
            match need
                .allocation
                .as_ref()
                .or(earlier.map(|(allocation, _)| allocation))
            {
                Some(settled) if settled.reach.includes(node) => {
                    plans.push(need.met_by(Arc::clone(settled)));
                }
                Some(_) => return Err(DeviceConflict::OutOfReach),
                None => open.push(need),
            }
        }
        let settled = plans
            .iter()
            .flat_map(|plan| DeviceName::held_by(&plan.allocation, &node.name))
            .collect_vec();
        // A GPU that has vanished is not among the agent's own any more.
        let is_in_service = |name: &DeviceName| {
            let mut gpus = self.info(id).own_gpus.iter();
            gpus.any(|gpu| gpu.is_in_service(*name))
        };
        let agent = request.cache[id].agent();
        if !settled.iter().all(is_in_service) && agent.is_some_and(|own| own.has_driver(GPU_DRIVER))
        {
            return Err(DeviceConflict::OutOfService);
        }
        if open.is_empty() {
            return Ok(plans);
        }
        let mut own_gpus = self.info(id).open_to_claims(gpus);
        narrow_shares(&mut own_gpus, &settled, &open);
        let published = request.cache[id].devices();
        let mut rules = published.iter().flat_map(|own| &own.spec.sharing);
        let supply = Supply {
            node,
            pools: request
                .cache
                .pools_of(node)
                .map(|pool| (pool, self.use_of(pool)))
                .collect(),
            verdicts: &|own| request.cache.verdicts(&pod.key.namespace, own),
            own_gpus: &own_gpus,
            expects_own_gpus: rules.any(SharingRule::offers_to_claims),
            preference,
            counts_withheld: self.when() == When::Eventually,
        };
        let (found, looks) = allocate(&open.iter().map(|need| &*need.spec).collect_vec(), &supply);
        request
            .budget
            .spend(1 + (looks + request.cache.network_pool_count()) / 16);
        plans.extend(
            open.into_iter()
                .zip(found?)
                .map(|(need, own)| need.met_by(own.into())),
        );
        Ok(plans)
    }

    fn use_of(&self, pool: &Pool) -> Rc<PoolUse> {
        let (request, devices) = (self.request, self.devices());
        let mut uses = devices.uses.borrow_mut();
        let known = uses.entry(pool.key.clone()).or_insert_with(|| {
            let own = devices
                .allocations
                .get(&pool.key)
                .map_or(&[][..], Vec::as_slice);
            request.budget.spend(pool.devices.len() / 16);
            request
                .cache
                .pool_use(pool, self.when(), &|pod| !self.is_removed(pod), own)
                .into()
        });
        Rc::clone(known)
    }
}

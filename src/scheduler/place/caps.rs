//! A queue's limits and guarantees, as a part of what fits. A plan that removes a pod gets that pod's quota back.

use itertools::Itertools;

use super::pod_sets::PodSet;
use super::request::PlacementRequest;
use super::txn::Txn;
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::names::resource::GPU;
use crate::api::workload::DeviceAssignment;
use crate::model::charge;
use crate::model::constraints::Constraints;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::dra::ClaimPlan;
use crate::scheduler::cache::index::{NodeId, NodeSet};
use crate::scheduler::cache::pod::PodId;
use crate::scheduler::cache::queues::{Branch, Holding, PoolId, Use};
use crate::scheduler::gang::Admission;

/// Comes after a quota that is too small for the gang even when unused. The command line finds it there again.
pub const NEEDS_MORE: &str = "and the gang needs";

/// How many of the nodes that a pod could run on are in a pool.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Overlap {
    None,
    Part,
    All,
}

/// `nodes` are those that the constraints allow.
pub fn overlap(cache: &Cache, pool: PoolId, constraints: &Constraints, nodes: &NodeSet) -> Overlap {
    let (tree, ledger) = (cache.queue_tree(), cache.ledger());
    // This also holds for a node group that an autoscaler has at zero.
    if tree[pool].selects(constraints.selector()) {
        return Overlap::All;
    }
    let Some((inside, all)) = ledger.nodes(pool).zip(ledger.nodes(tree.lead_of(pool))) else {
        return Overlap::None;
    };
    match nodes & all {
        usable if !usable.intersects(inside) => Overlap::None,
        usable if usable.is_subset(inside) => Overlap::All,
        _ => Overlap::Part,
    }
}

/// The most that a branch may have of a pool once the gang is placed.
pub struct Cap {
    pub branch: Branch,
    pool: PoolId,
    kind: Kind,
    most: u64,
    /// Before the plan.
    pub(super) used: u64,
    /// What the gang's minimum adds, wherever it goes.
    least: u64,
    /// Some member has no node to go to that is outside the pool.
    is_inescapable: bool,
}

enum Kind {
    Limit,
    Guarantee,
    /// Nothing is guaranteed beyond these nodes.
    NothingBeyond(NodeSet),
}

impl Cap {
    fn counted(&self) -> &'static [Holding] {
        match self.kind {
            Kind::Limit => Use::ALL,
            Kind::Guarantee => Use::STAYING,
            Kind::NothingBeyond(_) => &[],
        }
    }

    /// What the pod's going would give back.
    pub fn relief(&self, cache: &Cache, pod: PodId) -> u64 {
        let node = cache.node_of(&cache[pod]);
        let charge = node.and_then(|node| cache.ledger().charge(node, pod));
        let counts = charge.filter(|charge| {
            self.counted().contains(&charge.holding)
                && cache.queue_tree()[charge.queue].path.contains(&self.branch)
                && !cache.pays_for_others(pod)
        });
        counts.map_or(0, |charge| charge.amount(self.pool))
    }

    /// It leaves out what is in use, which changes too often to be written.
    pub fn cause(&self, cache: &Cache) -> Cause {
        let tree = cache.queue_tree();
        let (name, pool) = (tree.name(self.branch), &tree[self.pool]);
        let [most, least] = [self.most, self.least].map(|own| charge::show(&pool.resource, own));
        let rest = if self.least > self.most {
            format!("{NEEDS_MORE} {least}")
        } else {
            "of which too little is left".into()
        };
        let pinned = "it is not preemptible, so it starts only within a guarantee";
        match &self.kind {
            Kind::Limit => Reason::QueueLimitReached.because(format!(
                "the Queue {name} has a limit of {most} {pool}, {rest}"
            )),
            Kind::Guarantee => Reason::OutsideGuarantee.because(format!(
                "{pinned}; the Queue {name} is guaranteed {most} {pool}, {rest}"
            )),
            Kind::NothingBeyond(_) if name.is_empty() => {
                Reason::OutsideGuarantee.because(format!("{pinned}, and it is in no Queue"))
            }
            Kind::NothingBeyond(_) => {
                let rest = (self.least > 0).then(|| format!(", {rest}"));
                Reason::OutsideGuarantee.because(format!(
                    "{pinned}; the Queue {name} is guaranteed no {pool} on the nodes that it can use{}",
                    rest.unwrap_or_default()
                ))
            }
        }
    }
}

impl PlacementRequest<'_> {
    /// Keeps only the caps that this gang could reach, so most plans have none.
    pub(super) fn add_caps(&mut self, admission: &Admission) {
        let (cache, tree) = (self.cache, self.cache.queue_tree());
        let limits = tree.limits(admission.order.queue);
        let mut caps = limits
            .map(|(branch, pool, most)| (branch, pool, most, Kind::Limit))
            .collect_vec();
        let uses = |lead: &PoolId| {
            let mut members = self.members.iter();
            members.any(|own| cache.least_charge(&tree[*lead].resource, &own.member) > 0)
        };
        let lead = tree
            .leads()
            .find(uses)
            .filter(|own| tree.is_contested(*own));
        if let Some((branch, lead)) = admission.quota.within.zip(lead) {
            let guarantees = || tree.guarantees(branch);
            caps.extend(guarantees().map(|(pool, most)| (branch, pool, most, Kind::Guarantee)));
            let pools = guarantees().map(|(pool, _)| pool);
            let pools = pools
                .filter(|pool| tree.lead_of(*pool) == lead)
                .collect_vec();
            if let Some(nodes) = self.keep_to(&pools, lead) {
                caps.push((branch, lead, 0, Kind::NothingBeyond(nodes)));
            }
        }
        let caps = caps.into_iter();
        self.caps = caps
            .filter_map(|(branch, pool, most, kind)| self.cap(branch, pool, most, kind))
            .collect();
    }

    /// The pools' nodes, unless the members that use the resource can go nowhere else anyway.
    fn keep_to(&self, pools: &[PoolId], lead: PoolId) -> Option<NodeSet> {
        let (cache, mut nodes) = (self.cache, NodeSet::default());
        let is_inside = |set: &PodSet| {
            let is_all =
                |pool: &PoolId| overlap(cache, *pool, set.constraints, &set.nodes) == Overlap::All;
            self.each(set, lead) == 0 || pools.iter().any(is_all)
        };
        for own in pools.iter().filter_map(|pool| cache.ledger().nodes(*pool)) {
            nodes |= own;
        }
        (!self.sets.iter().all(is_inside)).then_some(nodes)
    }

    /// The least that one member of the set is charged of the pool's resource.
    fn each(&self, set: &PodSet, pool: PoolId) -> u64 {
        let resource = &self.cache.queue_tree()[pool].resource;
        self.cache
            .least_charge(resource, &self.members[set.members[0]].member)
    }

    /// Such a member takes a node for its domain, and with it the node's GPUs.
    fn locks_gpus(&self, set: &PodSet) -> bool {
        let pod = self.members[set.members[0]].member.pod;
        set.domain.is_some() && !self.cache.has_more_than_a_channel(pod)
    }

    fn cap(&self, branch: Branch, pool: PoolId, most: u64, kind: Kind) -> Option<Cap> {
        let (cache, resource) = (self.cache, &self.cache.queue_tree()[pool].resource);
        let (mut unavoidable, mut at_most, mut is_inescapable) = (Vec::new(), 0_u64, false);
        for set in &self.sets {
            let overlap = match &kind {
                Kind::NothingBeyond(nodes) if set.nodes.intersects(nodes) => Overlap::Part,
                _ => overlap(cache, pool, set.constraints, &set.nodes),
            };
            let whole = |name: &str| cache.is_of_gpus(name).then_some(1);
            let each_at_most = match overlap {
                // Which devices a claim gets depends on its node.
                _ if self.claims_devices
                    && set.uses_accelerators
                    && cache.counts_devices(resource) =>
                {
                    u64::MAX
                }
                Overlap::None => 0,
                _ if resource == GPU && self.locks_gpus(set) => u64::MAX,
                _ => charge::with_division(resource, &set.requests.total, whole),
            };
            at_most = at_most.saturating_add(each_at_most.saturating_mul(set.members.len() as u64));
            is_inescapable |= overlap == Overlap::All && each_at_most > 0;
            let each = if overlap == Overlap::All {
                self.each(set, pool)
            } else {
                0
            };
            unavoidable.extend(set.members.iter().map(|_| (!set.mandatory, each)));
        }
        unavoidable.sort_unstable();
        let minimum = unavoidable.iter().take(self.need).map(|(_, each)| *each);
        let mut cap = Cap {
            branch,
            pool,
            kind,
            most,
            used: 0,
            least: minimum.fold(0, u64::saturating_add),
            is_inescapable,
        };
        cap.used = cache.ledger().used(branch, pool).of(cap.counted());
        (at_most > 0 && cap.used.saturating_add(at_most) > most).then_some(cap)
    }
}

impl<'a> Txn<'a> {
    /// What the member would add to each cap on this node.
    pub(super) fn charges(
        &self,
        member: usize,
        id: NodeId,
        gpus: &DeviceAssignment,
        claims: &[ClaimPlan],
    ) -> Vec<u64> {
        let (cache, set) = (self.request.cache, self.set_of(member));
        let Some(node) = cache[id].node().filter(|_| !self.request.caps.is_empty()) else {
            return Vec::new();
        };
        let pays = |claim: &Key| {
            !self.devices().has_shared(claim)
                && cache.payer(claim, |pod| !self.is_removed(pod)).is_none()
        };
        let requests = &self.request.members[member].member.pod.requests.total;
        let taken = cache.with_claimed(requests, gpus, node, claims, pays);
        let is_first = || {
            set.domain
                .is_some_and(|own| !self.info(id).domains.contains(own))
        };
        let charge = |cap: &Cap| {
            let pool = &cache.queue_tree()[cap.pool];
            let is_exempt = matches!(&cap.kind, Kind::NothingBeyond(nodes) if nodes.contains(id));
            if is_exempt || !pool.selects(&node.labels) {
                0
            } else if pool.resource == GPU && self.request.locks_gpus(set) && is_first() {
                charge::capacity(GPU, node, cache[id].agent())
            } else {
                taken.charge(&pool.resource, cache[id].agent())
            }
        };
        self.request.caps.iter().map(charge).collect()
    }

    /// The first cap that these charges would exceed.
    pub(super) fn exceeded_by(&self, charges: impl IntoIterator<Item = u64>) -> Option<&'a Cap> {
        let mut caps = self.request.caps.iter().zip(self.cap_use()).zip(charges);
        let found =
            caps.find(|((cap, used), more)| *more > 0 && used.saturating_add(*more) > cap.most);
        found.map(|((cap, _), _)| cap)
    }

    /// The cap that keeps the gang from starting whatever room there is. No member may be placed yet.
    pub fn hopeless_cap(&self) -> Option<&'a Cap> {
        let caps = &self.request.caps;
        // One that no pod's end would lift comes first.
        let too_small = caps.iter().find(|cap| cap.least > cap.most);
        too_small.or_else(|| self.exceeded_by(caps.iter().map(|cap| cap.least)))
    }

    /// The cap that keeps the member off this node, if no other node would escape it.
    pub(super) fn inescapable_cap(&self, member: usize, node: NodeId) -> Option<&'a Cap> {
        let claims = self
            .check_devices(member, node, &DeviceAssignment::new())
            .unwrap_or_default();
        let charges = self.charges(member, node, &DeviceAssignment::new(), &claims);
        self.exceeded_by(charges).filter(|cap| cap.is_inescapable)
    }
}

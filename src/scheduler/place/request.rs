//! What one plan is asked to place, and on which terms.

use std::cell::OnceCell;

use itertools::Itertools;

use super::affinity::{Check, Counter};
use super::budget::Budget;
use super::caps::Cap;
use super::gang_topology::GangTopology;
use super::pod_sets::{MemberRequest, PodSet};
use crate::api::condition::{Cause, Reason};
use crate::api::pod_group::{Placement, PodGroupSpec};
use crate::model::resources::Resources;
use crate::model::volumes::ClaimNeed;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::cache::pod::{PodEntry, PodId};
use crate::scheduler::gang::{Admission, GangView, Member};
use crate::scheduler::order::QueueOrder;

pub struct PlacementRequest<'a> {
    pub cache: &'a Cache,
    /// By rank.
    pub members: Vec<MemberRequest<'a>>,
    /// In the order in which they are placed: the mandatory ones first, then the largest.
    pub sets: Vec<PodSet<'a>>,
    pub counters: Vec<Counter>,
    pub claims: Vec<ClaimNeed<'a>>,
    /// Some member may get devices through DRA.
    pub claims_devices: bool,
    pub(super) lapsing: OnceCell<NodeSet>,
    /// How many members must be placed for any to be. At least one.
    pub need: usize,
    pub topology: GangTopology,
    pub placement: Placement,
    pub min_resources: Resources,
    /// The pods whose room counts as free: those that the gang overrules or replaces, and its own reserved members.
    pub ignored: Vec<PodId>,
    pub caps: Vec<Cap>,
    /// The nodes on which its later phases were found to fit.
    pub later_nodes: NodeSet,
    /// What it took to choose this request, beside its own budget.
    pub earlier_steps: usize,
    pub budget: Budget,
}

/// Whether a gang need not make way for a pod that room is kept for.
pub fn overrules(cache: &Cache, order: &QueueOrder, priority: i32, pod: &PodEntry) -> bool {
    if cache.queue_of(pod) != order.queue {
        return false;
    }
    let Some(reserved) = &pod.reserved else {
        return pod.priority < priority;
    };
    let is_ahead = reserved.order.as_ref().is_some_and(|holder| order < holder);
    let is_short = (order.short.0 && !reserved.is_for_recovery) || order.half_started.0;
    pod.priority < priority || is_ahead || (is_short && pod.priority == priority)
}

impl<'a> PlacementRequest<'a> {
    pub fn new(gang: &GangView<'a>, admission: &Admission<'a>) -> Result<Self, Cause> {
        Self::of_members(gang, admission, admission.members.clone(), admission.need)
    }

    /// A pod may be given more than once, to stand for those that do not exist yet.
    pub(super) fn of_members(
        gang: &GangView<'a>,
        admission: &Admission<'a>,
        members: Vec<Member<'a>>,
        need: usize,
    ) -> Result<Self, Cause> {
        let (cache, spec) = (gang.cache, gang.spec.as_ref().map_err(Cause::clone)?);
        let uses_accelerators = gang
            .all
            .iter()
            .chain(&members)
            .any(|member| member.uses_accelerators());
        let has_spare_members = members.len() > need;
        let is_mandatory = |pod: &PodEntry| {
            if pod.expected.is_some() {
                has_spare_members && need > 0
            } else if admission.required.is_empty() {
                need > 0 && pod.priority > admission.priority
            } else {
                admission.required.contains(pod.uid.as_str())
            }
        };
        let mut request = Self::build(cache, members, uses_accelerators, is_mandatory);
        let is_own =
            |pod: &PodEntry| pod.reserved.is_some() && pod.gang().as_ref() == Some(gang.id);
        request.ignored = cache
            .nominated()
            .filter(|pod| {
                overrules(cache, &admission.order, admission.priority, &cache[*pod])
                    || is_own(&cache[*pod])
            })
            .chain(admission.quota.ignored.iter().copied())
            .collect();
        request.need = need.max(1);
        request.placement = spec.placement;
        // What is held is planned as stand-ins. Those make up only for pods that do not exist, and not for spare ones.
        let is_held = gang
            .composition
            .source
            .is_some_and(|group| group.holds_min_resources)
            && gang.pending.len() <= admission.need;
        if gang.live.is_empty() {
            request.min_resources = Some(min_resources(spec)?)
                .filter(|_| !is_held)
                .unwrap_or_default();
        }
        let waiting: Vec<_> = request.members.iter().map(|own| own.member).collect();
        request.topology = GangTopology::new(gang, spec, &waiting, uses_accelerators);
        let keys = request
            .affinity_keys()
            .into_iter()
            .map(String::from)
            .collect_vec();
        request.topology.add_affinity_levels(&keys, cache);
        if cache.has_queues() {
            request.add_caps(admission);
        }
        Ok(request)
    }

    /// One pod by itself, against the pods that are on nodes.
    pub fn alone(cache: &'a Cache, id: PodId) -> Self {
        let mut request = Self::build(cache, vec![Member::of(cache, id)], false, |_| false);
        if let Some(node) = cache.node_of(&cache[id]) {
            let is_ignored = |pod: &PodId| *pod == id || cache[*pod].placed.is_none();
            request.ignored = cache[node]
                .pods()
                .iter()
                .copied()
                .filter(is_ignored)
                .collect();
        }
        // Room that is held on other nodes can have devices that this one reaches.
        if request.claims_devices && cache.network_pool_count() > 0 {
            request.ignored.extend(cache.nominated());
        }
        request
    }

    /// Pods that are on nodes, as if they were made again. Each keeps to nodes where its queue is charged the same.
    pub fn for_moving(cache: &'a Cache, pods: &[PodId]) -> Self {
        let members = pods.iter().map(|&id| Member::of(cache, id)).collect();
        let mut request = Self::build(cache, members, false, |_| false);
        (request.need, request.ignored) = (pods.len(), pods.to_vec());
        let typed = cache
            .queue_tree()
            .pools()
            .filter(|(_, pool)| !pool.selector.is_empty());
        for inside in typed.filter_map(|(pool, _)| cache.ledger().nodes(pool)) {
            for set in &mut request.sets {
                let nodes = set
                    .members
                    .iter()
                    .filter_map(|&own| cache.node_of(&request.members[own].member));
                for is_inside in nodes.map(|node| inside.contains(node)).unique() {
                    set.nodes = if is_inside {
                        &set.nodes & inside
                    } else {
                        &set.nodes - inside
                    };
                }
            }
        }
        request
    }

    /// The checks of all its pod sets.
    pub fn checks(&self) -> impl Iterator<Item = &Check> {
        self.sets.iter().flat_map(|set| &set.ties.checks)
    }

    /// The labels by which members require affinity to other members.
    fn affinity_keys(&self) -> Vec<&str> {
        let attracting = self.checks().flat_map(|check| match check {
            Check::Attract { counters, .. } => counters.as_slice(),
            _ => &[],
        });
        let to_members = attracting
            .map(|&counter| &self.counters[counter])
            .filter(|counter| counter.counts_members);
        to_members
            .map(|counter| counter.counted.term().topology_key.as_str())
            .unique()
            .take(2)
            .collect()
    }

    /// Tells the pods without which a member would have no one to be near.
    pub fn must_be_near(&self) -> impl Fn(&PodEntry) -> bool {
        let counters = self.checks().flat_map(|check| match check {
            Check::Attract {
                counters,
                may_be_first: false,
            } => counters.as_slice(),
            _ => &[],
        });
        let counters = counters.copied().unique().collect_vec();
        move |pod| {
            let identity = self.cache.identity(&pod.key.namespace, &pod.labels);
            self.budget.spend(counters.len() / 4);
            !self.budget.is_exhausted()
                && counters
                    .iter()
                    .any(|&counter| self.counters[counter].counted.term().matches(identity))
        }
    }

    /// The largest members that the topology binds. Domains are measured in these.
    pub fn lead(&self) -> Option<&PodSet<'a>> {
        self.sets
            .iter()
            .rev()
            .filter(|set| !set.exempt)
            .max_by_key(|set| set.size())
    }

    pub fn avoid(&mut self, nodes: &NodeSet) {
        for set in &mut self.sets {
            set.nodes -= nodes;
        }
    }

    pub(super) fn confine(&mut self, nodes: &NodeSet) {
        for set in self.sets.iter_mut().filter(|set| !set.exempt) {
            set.nodes = &set.nodes & nodes;
        }
    }

    /// Whether what fits on one node depends on pods on others.
    pub fn is_entangled(&self) -> bool {
        let is_hard = |check: &Check| !matches!(check, Check::Prefer { .. });
        self.checks().any(is_hard)
            || !self.claims.is_empty()
            || self.has_common_devices()
            || !self.min_resources.is_empty()
    }
}

fn min_resources(spec: &PodGroupSpec) -> Result<Resources, Cause> {
    Resources::parse(
        spec.min_resources
            .iter()
            .map(|(name, amount)| (name, &amount.0)),
    )
    .map_err(|error| Reason::InvalidGang.because(format!("minResources: {error}")))
}

//! A gang's waiting members, sorted into pod sets and ready to be planned.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;

use super::affinity::{self, Check, Counter, Ties};
use super::budget::Budget;
use super::caps::Cap;
use super::devices;
use super::gang_topology::GangTopology;
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::pod_group::{Placement, PodGroupSpec};
use crate::model::Signature;
use crate::model::charge::USUAL_SLICES;
use crate::model::constraints::{Constraints, narrowing_labels};
use crate::model::requests::PodRequests;
use crate::model::resources::Resources;
use crate::model::volumes::{ClaimNeed, Reach, Source};
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::dra::DeviceNeed;
use crate::scheduler::cache::index::{NodeFilter, NodeSet, Preference};
use crate::scheduler::cache::pod::{PodEntry, PodId};
use crate::scheduler::gang::{Admission, GangView, Member};
use crate::scheduler::order::QueueOrder;

/// Members that any node treats alike, but for claims of their own.
pub struct PodSet<'a> {
    /// With the devices that their resource claims need at least.
    pub requests: Arc<PodRequests>,
    pub uses_accelerators: bool,
    /// Stands for the requests.
    pub shape: Signature,
    pub constraints: &'a Arc<Constraints>,
    pub domain: Option<&'a Key>,
    pub ties: Arc<Ties>,
    /// The nodes that its constraints allow.
    pub allowed: Arc<NodeFilter>,
    /// Those of them that can reach its volumes, and that the request has not ruled out.
    pub nodes: NodeSet,
    /// Free of the gang's topology.
    pub exempt: bool,
    /// Its priority puts it among the members that make up the minimum.
    pub mandatory: bool,
    /// Indices into the request's members, by rank.
    pub members: Vec<usize>,
}

impl PodSet<'_> {
    fn size(&self) -> (u64, u64, u64) {
        let total = &self.requests.total;
        (
            total
                .slices()
                .saturating_add(total.devices_by_class().saturating_mul(USUAL_SLICES)),
            total.get("cpu"),
            total.get("memory"),
        )
    }
}

pub struct MemberRequest<'a> {
    pub member: Member<'a>,
    pub set: usize,
    /// Indices into the request's claims, the smallest first.
    pub claims: Vec<usize>,
    /// `None` when one of its resource claims is not known.
    pub needs: Option<Vec<DeviceNeed>>,
}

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
        let mut request = Self::build(
            cache,
            vec![Member {
                id,
                pod: &cache[id],
            }],
            false,
            |_| false,
        );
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
        let members = pods
            .iter()
            .map(|&id| Member {
                id,
                pod: &cache[id],
            })
            .collect();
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

    fn build(
        cache: &'a Cache,
        mut members: Vec<Member<'a>>,
        uses_accelerators: bool,
        is_mandatory: impl Fn(&PodEntry) -> bool,
    ) -> Self {
        members.sort_by_key(|member| (member.tier, member.rank, &member.pod.key));
        let members: Vec<(Member, &Arc<Constraints>)> = members
            .into_iter()
            .filter_map(|member| Some((member, member.pod.constraints()?)))
            .collect();
        let budget = Budget::new(members.len(), cache.existing_nodes().len());
        let (counters, ties) = affinity::count(
            cache,
            &members
                .iter()
                .map(|(member, constraints)| (member.pod, &***constraints))
                .collect_vec(),
            &budget,
        );
        let mut request = Self {
            cache,
            members: Vec::with_capacity(members.len()),
            sets: Vec::new(),
            counters,
            claims: Vec::new(),
            claims_devices: false,
            lapsing: OnceCell::new(),
            need: 1,
            topology: GangTopology::default(),
            placement: Placement::Pack,
            min_resources: Resources::default(),
            ignored: Vec::new(),
            caps: Vec::new(),
            later_nodes: NodeSet::default(),
            earlier_steps: 0,
            budget,
        };

        let (mut claim_indices, mut set_indices) = (HashMap::new(), HashMap::new());
        let mut previous = None;
        let mut claimants = std::collections::BTreeSet::new();
        for ((member, constraints), ties) in members.into_iter().zip(ties) {
            let claims = request.claims_of(member.pod, &mut claim_indices);
            let reach: Vec<Signature> = request
                .reaches(&claims)
                .filter_map(|reach| reach.signature)
                .collect();
            let (pod, mandatory) = (member.pod, is_mandatory(member.pod));
            // A rollout plans one pod several times, for those that are to come.
            let is_copy = !pod.device_claims.is_empty() && !claimants.insert(member.id);
            let needs = cache.device_needs(pod, is_copy);
            request.claims_devices |=
                cache.claims_devices(pod) || needs.as_ref().is_some_and(|own| !own.is_empty());
            let key = (
                &pod.requests,
                constraints.signature,
                ties,
                reach,
                pod.domain_key(),
                mandatory,
                devices::signature(cache, pod, needs.as_deref()),
            );
            let set = match &previous {
                Some((last, set)) if *last == key => *set,
                _ => *set_indices.entry(key.clone()).or_insert_with(|| {
                    let (allowed, nodes) = request.nodes_for(constraints, &claims);
                    let nodes = request.within_reach(nodes, needs.as_deref());
                    let requests = devices::requests(pod, needs.as_deref().unwrap_or_default());
                    request.sets.push(PodSet {
                        shape: Signature::of(&requests),
                        requests,
                        uses_accelerators: pod.uses_accelerators(),
                        constraints,
                        domain: pod.domain_key(),
                        ties: Arc::clone(&key.2),
                        allowed,
                        nodes,
                        exempt: uses_accelerators && !pod.uses_accelerators(),
                        mandatory,
                        members: Vec::new(),
                    });
                    request.sets.len() - 1
                }),
            };
            previous = Some((key, set));
            request.sets[set].members.push(request.members.len());
            request.members.push(MemberRequest {
                member,
                set,
                claims,
                needs,
            });
        }

        request
            .sets
            .sort_by_cached_key(|set| Reverse((set.mandatory, set.size())));
        for (index, set) in request.sets.iter().enumerate() {
            for &member in &set.members {
                request.members[member].set = index;
            }
        }
        request
    }

    fn claims_of(&mut self, pod: &'a PodEntry, known: &mut HashMap<&'a Key, usize>) -> Vec<usize> {
        let mut own = Vec::new();
        for claim in &pod.claims {
            if !known.contains_key(&claim.key)
                && !self.budget.is_exhausted()
                && let Some(need) = self.cache.storage().need(&claim.key)
            {
                if matches!(need.source, Source::Unbound { .. }) {
                    self.budget.spend(self.cache.storage().offers() / 16);
                }
                known.insert(&claim.key, self.claims.len());
                self.claims.push(need);
            }
            own.extend(known.get(&claim.key));
        }
        own.sort_by_key(|&claim: &usize| self.claims[claim].size);
        own
    }

    fn reaches(&self, claims: &[usize]) -> impl Iterator<Item = &Reach<'a>> {
        claims
            .iter()
            .filter_map(|&claim| match &self.claims[claim].source {
                Source::Bound(reach) => Some(reach),
                Source::Unbound { .. } => None,
            })
    }

    fn nodes_for(&self, constraints: &Constraints, claims: &[usize]) -> (Arc<NodeFilter>, NodeSet) {
        if self.budget.is_exhausted() {
            return Default::default();
        }
        let (allowed, steps) = self.cache.allowed_nodes(constraints);
        self.budget.spend(steps * constraints.size());
        let mut nodes = allowed.nodes.clone();
        for reach in self.reaches(claims) {
            let Some(signature) = reach.signature else {
                continue;
            };
            let (within, steps) = self.cache.filter(
                signature,
                || narrowing_labels(reach.affinity?),
                |node| reach.includes(node).then(Preference::default),
            );
            self.budget.spend(steps);
            nodes = &nodes & &within.nodes;
        }
        (allowed, nodes)
    }

    /// The labels by which members require affinity to other members.
    pub(super) fn affinity_keys(&self) -> Vec<&str> {
        let attracting = self
            .sets
            .iter()
            .flat_map(|set| &set.ties.checks)
            .flat_map(|check| match check {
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
        let checks = self.sets.iter().flat_map(|set| &set.ties.checks);
        let counters = checks.flat_map(|check| match check {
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
        self.sets
            .iter()
            .flat_map(|set| &set.ties.checks)
            .any(is_hard)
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

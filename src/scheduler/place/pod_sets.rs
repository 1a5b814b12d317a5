//! Sorts a gang's waiting members into sets that any node treats alike.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use itertools::Itertools;

use super::affinity::{self, Ties};
use super::budget::Budget;
use super::devices;
use super::gang_topology::GangTopology;
use super::request::PlacementRequest;
use crate::api::key::Key;
use crate::api::pod_group::Placement;
use crate::model::Signature;
use crate::model::charge::USUAL_SLICES;
use crate::model::constraints::{Constraints, narrowing_labels};
use crate::model::requests::PodRequests;
use crate::model::resources::Resources;
use crate::model::volumes::{Reach, Source};
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::dra::DeviceNeed;
use crate::scheduler::cache::index::{NodeFilter, NodeSet, Preference};
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::gang::Member;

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
    pub(super) fn size(&self) -> (u64, u64, u64) {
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

impl<'a> PlacementRequest<'a> {
    /// A request with its members and their sets, and none of a gang's own terms.
    pub(super) fn build(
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
        let mut claimants = BTreeSet::new();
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
}

//! Where a gang's members must be and would like to be, relative to each other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use itertools::Itertools;

use crate::api::names::label;
use crate::api::pod_group::PodGroupSpec;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::index::{DomainId, Level, NodeSet};
use crate::scheduler::gang::{GangView, Member};

#[derive(Clone)]
pub struct TopologyKey {
    pub key: String,
    pub level: Arc<Level>,
}

impl TopologyKey {
    fn new(cache: &Cache, key: &str) -> Self {
        Self {
            key: key.into(),
            level: cache.level(key),
        }
    }
}

pub struct Segments {
    pub key: TopologyKey,
    pub size: usize,
    /// Each waiting member's segment. An exempt member has none.
    pub of_member: Vec<Option<usize>>,
    /// For each segment, the domain that its placed members are in.
    pub pinned: Vec<Option<DomainId>>,
}

#[derive(Default)]
pub struct GangTopology {
    pub required: Option<TopologyKey>,
    /// The required domain of the members that are placed already.
    pub pinned: Option<DomainId>,
    /// The levels of which the gang uses as few domains as it can, widest first. The segments' is among them.
    pub levels: Vec<TopologyKey>,
    /// The level by which members require affinity to each other.
    pub affinity: Option<TopologyKey>,
    pub segments: Option<Segments>,
    /// The nodes of its placed members and of its ComputeDomain, which draw the others.
    pub home: NodeSet,
    /// How many more nodes its members must bring into that ComputeDomain.
    pub cover: usize,
}

impl GangTopology {
    pub fn new(
        gang: &GangView,
        spec: &PodGroupSpec,
        waiting: &[Member],
        uses_accelerators: bool,
    ) -> Self {
        let (cache, rules) = (gang.cache, spec.topology.clone().unwrap_or_default());
        let is_exempt = |member: &Member| uses_accelerators && !member.uses_accelerators();
        let mut topology = Self::default();
        if spec.topology.is_some() || waiting.iter().any(|member| member.domain.is_some()) {
            topology.home = gang
                .live
                .iter()
                .filter(|member| !is_exempt(member))
                .filter_map(|member| cache.node_of(member))
                .collect();
        }
        if let Some(key) = rules.required.filter(|_| !waiting.iter().all(is_exempt)) {
            let required = TopologyKey::new(cache, &key);
            topology.pinned = topology
                .home
                .iter()
                .find_map(|node| required.level.domain_of(node));
            topology.required = Some(required);
        }

        let mut keys = rules.preferred;
        if let Some(domain) = waiting.iter().find_map(|member| member.pod.domain_key()) {
            if !keys.iter().any(|key| key == label::CLIQUE) {
                keys.insert(
                    keys.iter()
                        .position(|key| key == label::HOSTNAME)
                        .unwrap_or(keys.len()),
                    label::CLIQUE.into(),
                );
            }
            let nodes: NodeSet = cache
                .pods_of(domain)
                .filter(|pod| pod.placed.is_some())
                .filter_map(|pod| cache.node_of(pod))
                .collect();
            let wanted = cache
                .domain(domain)
                .map_or(0, |entry| entry.config.spec.num_nodes as usize);
            topology.cover = wanted.saturating_sub(nodes.len()).min(
                waiting
                    .iter()
                    .filter(|member| member.domain.is_some())
                    .count(),
            );
            topology.home |= &nodes;
        }
        if let Some(rule) = rules.segment {
            let key = TopologyKey::new(cache, &rule.key);
            topology.segments = Some(Segments::new(
                gang,
                key,
                (rule.size as usize).max(1),
                waiting,
                is_exempt,
            ));
            keys.push(rule.key);
        }
        topology.levels = keys
            .iter()
            .unique()
            .map(|key| TopologyKey::new(cache, key))
            .collect();
        topology
    }

    /// The levels whose domains bind a member: the required one, and the segments'.
    pub fn binding_keys(&self) -> impl Iterator<Item = &TopologyKey> {
        let of_segments = self.segments.as_ref().map(|segments| &segments.key);
        self.required.iter().chain(of_segments)
    }

    /// The first member to be placed decides the domain for all, so it must be one that holds them all.
    pub fn add_affinity_levels(&mut self, keys: &[String], cache: &Cache) {
        let levels: Vec<_> = keys
            .iter()
            .map(|key| TopologyKey::new(cache, key))
            .sorted_by_key(|own| own.level.domains().len())
            .collect();
        self.levels.retain(|own| !keys.contains(&own.key));
        self.affinity = levels.last().cloned();
        self.levels.splice(..0, levels);
    }
}

/// What is added to the ranks of each tier, so that they follow on from those of the tier before.
fn tier_offsets<'a, 'm: 'a>(members: impl Iterator<Item = &'a Member<'m>>) -> BTreeMap<u32, u32> {
    let mut tiers = BTreeMap::new();
    for member in members {
        let size = tiers.entry(member.tier).or_insert(0);
        *size = member.rank.unwrap_or(0).saturating_add(1).max(*size);
    }
    let mut next = 0_u32;
    for size in tiers.values_mut() {
        (*size, next) = (next, next.saturating_add(*size));
    }
    tiers
}

impl Segments {
    fn new(
        gang: &GangView,
        key: TopologyKey,
        size: usize,
        waiting: &[Member],
        is_exempt: impl Fn(&Member) -> bool,
    ) -> Self {
        let domain_of = |member: &Member| key.level.domain_of(gang.cache.node_of(member)?);
        let placed = || gang.live.iter().filter(|member| !is_exempt(member));
        let offsets = tier_offsets(
            gang.all
                .iter()
                .chain(waiting)
                .filter(|member| !is_exempt(member)),
        );
        let rank = |member: &Member| Some(member.rank?.saturating_add(*offsets.get(&member.tier)?));
        let ranks: Vec<_> = placed()
            .chain(waiting.iter().filter(|member| !is_exempt(member)))
            .map(rank)
            .collect();
        let distinct: BTreeSet<u32> = ranks.iter().flatten().copied().collect();

        if distinct.len() == ranks.len() {
            // A LeaderWorkerSet whose leader is exempt starts at 1.
            let leader_is_exempt = waiting
                .iter()
                .chain(&gang.live)
                .any(|member| member.rank == Some(0) && is_exempt(member));
            let first = u32::from(leader_is_exempt && !distinct.contains(&0));
            let number =
                |member: &Member| rank(member).unwrap_or(0).saturating_sub(first) as usize / size;
            let mut pins: BTreeMap<usize, Option<DomainId>> = waiting
                .iter()
                .filter(|member| !is_exempt(member))
                .map(|member| (number(member), None))
                .collect();
            pins.extend(placed().map(|member| (number(member), domain_of(member))));
            let numbers: Vec<usize> = pins.keys().copied().collect();
            let segment_of = |member: &Member| {
                numbers
                    .binary_search(&number(member))
                    .ok()
                    .filter(|_| !is_exempt(member))
            };
            return Self {
                of_member: waiting.iter().map(segment_of).collect(),
                pinned: pins.into_values().collect(),
                key,
                size,
            };
        }

        // With no ranks, members first complete the segments that lack some, and then form new ones.
        let (mut pinned, mut places) = (Vec::new(), Vec::new());
        for (domain, members) in placed()
            .map(domain_of)
            .sorted()
            .dedup_with_count()
            .map(|(members, domain)| (domain, members))
        {
            places.extend(std::iter::repeat_n(
                pinned.len(),
                ((size - members % size) % size).min(waiting.len()),
            ));
            pinned.push(domain);
        }
        while places.len() < waiting.len() {
            places.extend(std::iter::repeat_n(pinned.len(), size.min(waiting.len())));
            pinned.push(None);
        }
        let mut places = places.into_iter();
        let of_member = waiting
            .iter()
            .map(|member| {
                if is_exempt(member) {
                    None
                } else {
                    places.next()
                }
            })
            .collect();
        Self {
            key,
            size,
            of_member,
            pinned,
        }
    }
}

//! When a gang would fit, if the running gangs end when they have declared. A gang that has declared nothing never ends.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use rustc_hash::FxHashMap;

use super::cache::Cache;
use super::cache::index::NodeId;
use super::cache::pod::{PodEntry, PodId};
use super::place::{Assignment, PlacementRequest};
use super::preempt::{RunningGang, is_stuck, place_without, reprieve};
use super::settings::after;

/// When each pod's room comes free, where that is known.
pub struct Ends {
    pods: FxHashMap<PodId, Timestamp>,
    leftovers: Vec<Leftover>,
}

/// The room that a pod frees beyond what the gang that follows it takes.
struct Leftover {
    node: NodeId,
    from: Timestamp,
    /// The units of one device resource.
    devices: (String, u64),
}

impl Ends {
    /// A gang that has overrun could end at any time, or never.
    pub fn declared(cache: &Cache, now: Timestamp) -> Self {
        let mut ends = FxHashMap::default();
        for gang in RunningGang::all(cache) {
            if let Some(end) = gang.declared_end(now).filter(|end| *end > now) {
                ends.extend(gang.pods.iter().map(|pod| (*pod, end)));
            }
        }
        let leaving = cache
            .pods()
            .filter(|(_, pod)| pod.occupies().is_some() && !is_stuck(pod, now));
        ends.extend(leaving.filter_map(|(id, pod)| Some((id, pod.deletion?))));
        Self {
            pods: ends,
            leftovers: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.pods.is_empty()
    }

    /// When the last of them has ended.
    pub fn of_all(&self, pods: &[PodId]) -> Option<Timestamp> {
        let ends: Option<Vec<Timestamp>> =
            pods.iter().map(|pod| self.pods.get(pod).copied()).collect();
        ends?.into_iter().max()
    }

    /// Those of the pods that the places cannot do without. Of two that would do, it is the one that ends first.
    pub fn in_the_way(
        &self,
        request: &PlacementRequest,
        places: &[(usize, NodeId)],
        pods: &[PodId],
    ) -> Vec<PodId> {
        let cache = request.cache;
        let is_near = |pod: &PodId| {
            let node = cache.node_of(&cache[*pod]);
            places.iter().any(|(_, own)| Some(*own) == node)
        };
        let is_local = !request.is_entangled() && request.caps.is_empty() && places.len() <= 16;
        let mut pods = pods
            .iter()
            .copied()
            .filter(|pod| !is_local || is_near(pod))
            .collect_vec();
        pods.sort_by_key(|pod| Reverse(self.pods.get(pod).copied().unwrap_or(Timestamp::MAX)));
        reprieve(request, places, &pods, &[])
    }

    /// The gang's first places to come free, and the pods that will have ended by then.
    pub fn first_room(&self, request: &PlacementRequest) -> Option<(Vec<Assignment>, Vec<PodId>)> {
        let in_order = self
            .pods
            .iter()
            .map(|(pod, end)| (*end, *pod))
            .sorted_unstable();
        let pods = in_order.map(|(_, pod)| pod).collect_vec();
        let place = |count: usize| place_without(request, pods[..count].iter().copied());
        // Most gangs wait for few pods, and a plan costs as much as the pods that it removes.
        let (mut too_few, mut enough) = (0, pods.len().min(1));
        let mut found = loop {
            match place(enough) {
                Some(found) => break found,
                None if enough == pods.len() || request.budget.is_exhausted() => return None,
                None => (too_few, enough) = (enough, pods.len().min(enough * 4)),
            }
        };
        while enough - too_few > 1 {
            let middle = usize::midpoint(too_few, enough);
            match place(middle) {
                Some(sooner) => (found, enough) = (sooner, middle),
                None => too_few = middle,
            }
        }
        Some((found, pods[..enough].to_vec()))
    }

    /// For the pods of a gang that has reserved room, and will start there at this time.
    pub fn book_reserved(
        &mut self,
        pods: impl Iterator<Item = PodId>,
        start: Timestamp,
        max_run: Duration,
    ) {
        self.pods
            .extend(pods.map(|pod| (pod, after(start, max_run))));
    }

    /// When the gang would start. The room that it takes then comes free only when it ends itself.
    pub fn book(
        &mut self,
        request: &PlacementRequest,
        max_run: Option<Duration>,
    ) -> Option<Timestamp> {
        let after_pods = self.first_room(request).and_then(|(assignments, ended)| {
            let places = assignments
                .iter()
                .map(|own| (own.member, own.node))
                .collect_vec();
            let replaced = self.in_the_way(request, &places, &ended);
            Some((self.of_all(&replaced)?, places, replaced))
        });
        let latest = after_pods
            .as_ref()
            .map_or(Timestamp::MAX, |(start, ..)| *start);
        if let Some(start) = self.take_leftover(request, latest) {
            return Some(start);
        }
        let (start, places, replaced) = after_pods?;
        self.note_leftovers(request, &places, &replaced, start);
        for pod in replaced {
            match max_run {
                Some(span) => self.pods.insert(pod, after(start, span)),
                None => self.pods.remove(&pod),
            };
        }
        Some(start)
    }

    fn note_leftovers(
        &mut self,
        request: &PlacementRequest,
        places: &[(usize, NodeId)],
        replaced: &[PodId],
        from: Timestamp,
    ) {
        let cache = request.cache;
        let mut left: BTreeMap<(NodeId, &str), u64> = BTreeMap::new();
        for pod in replaced.iter().map(|pod| &cache[*pod]) {
            for (node, (name, units)) in cache
                .node_of(pod)
                .into_iter()
                .cartesian_product(devices(pod))
            {
                *left.entry((node, name)).or_default() += units;
            }
        }
        for &(member, node) in places {
            for (name, units) in devices(&request.members[member].member) {
                left.entry((node, name))
                    .and_modify(|left| *left = left.saturating_sub(units));
            }
        }
        self.leftovers
            .extend(left.into_iter().map(|((node, name), units)| Leftover {
                node,
                from,
                devices: (name.into(), units),
            }));
    }

    /// For a gang that needs only one kind of device, and has no rules about other pods.
    fn take_leftover(
        &mut self,
        request: &PlacementRequest,
        latest: Timestamp,
    ) -> Option<Timestamp> {
        let [set] = &request.sets[..] else {
            return None;
        };
        let [(name, each)] = devices(&request.members[set.members[0]].member)[..] else {
            return None;
        };
        let units = each.saturating_mul(request.need as u64);
        let is_free = request.caps.is_empty() && !request.is_entangled();
        let usable = self.leftovers.iter_mut().filter(|own| {
            is_free
                && own.from <= latest
                && own.devices.0 == name
                && own.devices.1 >= units
                && set.nodes.contains(own.node)
        });
        let first = usable.min_by_key(|own| own.from)?;
        first.devices.1 -= units;
        Some(first.from)
    }
}

fn devices(pod: &PodEntry) -> Vec<(&str, u64)> {
    let requests = pod.requests.total.iter();
    requests
        .filter(|(name, units)| name.contains('/') && *units > 0)
        .collect()
}

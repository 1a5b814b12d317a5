//! When a gang would fit, if the running gangs end when they have declared. A gang that has declared nothing never ends.

use std::cmp::Reverse;
use std::time::Duration;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use rustc_hash::FxHashMap;

use super::cache::Cache;
use super::cache::index::NodeId;
use super::cache::pod::PodId;
use super::place::{Assignment, PlacementRequest};
use super::preempt::{RunningGang, is_stuck, place_without, reprieve};
use super::settings::after;

/// When each pod's room comes free, where that is known.
pub struct Ends(FxHashMap<PodId, Timestamp>);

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
        Self(ends)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// When the last of them has ended.
    pub fn of_all(&self, pods: &[PodId]) -> Option<Timestamp> {
        let ends: Option<Vec<Timestamp>> =
            pods.iter().map(|pod| self.0.get(pod).copied()).collect();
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
        pods.sort_by_key(|pod| Reverse(self.0.get(pod).copied().unwrap_or(Timestamp::MAX)));
        reprieve(request, places, &pods, &[])
    }

    /// The gang's first places to come free, and the pods that will have ended by then.
    pub fn first_room(&self, request: &PlacementRequest) -> Option<(Vec<Assignment>, Vec<PodId>)> {
        let in_order = self
            .0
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

    /// When the gang would start. The room that it takes then comes free only when it ends itself.
    pub fn book(
        &mut self,
        request: &PlacementRequest,
        max_run: Option<Duration>,
    ) -> Option<Timestamp> {
        let (assignments, ended) = self.first_room(request)?;
        let places = assignments
            .iter()
            .map(|own| (own.member, own.node))
            .collect_vec();
        let replaced = self.in_the_way(request, &places, &ended);
        let start = self.of_all(&replaced)?;
        for pod in replaced {
            match max_run {
                Some(span) => self.0.insert(pod, after(start, span)),
                None => self.0.remove(&pod),
            };
        }
        Some(start)
    }
}

//! A gang on nodes, as those see it that want its room.

use std::cmp::Reverse;
use std::time::Duration;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use rustc_hash::FxHashSet;

use crate::scheduler::cache::Cache;
use crate::scheduler::cache::pod::PodId;
use crate::scheduler::cache::queues::QueueTerms;
use crate::scheduler::order::GangId;
use crate::scheduler::settings::after;

/// A pod's times have whole seconds, so it may have started this much later than it says.
const ROUNDING: Duration = Duration::from_secs(1);

pub struct RunningGang<'a> {
    /// `None` for another scheduler's pod.
    pub id: Option<GangId>,
    /// In the order in which it would give up spare members.
    pub pods: Vec<PodId>,
    pub terms: QueueTerms<'a>,
    /// When its first member was bound. `None` while the watch has shown none.
    bound_at: Option<Timestamp>,
}

impl<'a> RunningGang<'a> {
    /// The gangs of these pods, each once.
    pub fn of_pods(cache: &'a Cache, pods: impl IntoIterator<Item = PodId>) -> Vec<Self> {
        let (mut seen, mut gangs) = (FxHashSet::default(), Vec::new());
        for pod in pods {
            if seen.contains(&pod) {
                continue;
            }
            let id = cache[pod].gang();
            let mut pods = match &id {
                Some(gang @ GangId::Group(_)) => cache.members(gang).collect_vec(),
                _ => vec![pod],
            };
            pods.retain(|pod| cache[*pod].placed.is_some() && cache[*pod].is_active());
            pods.sort_by_key(|pod| {
                let own = &cache[*pod];
                (own.priority, Reverse((own.tier, own.rank, &own.key)))
            });
            seen.extend(pods.iter().copied());
            gangs.push(Self {
                bound_at: pods.iter().filter_map(|pod| cache[*pod].bound_at).min(),
                terms: cache.joint_terms(&cache[pod], pods.iter().map(|pod| &cache[*pod])),
                id,
                pods,
            });
        }
        gangs
    }

    pub fn all(cache: &'a Cache) -> Vec<Self> {
        let pods = cache.pods();
        let running = pods.filter(|(_, pod)| pod.placed.is_some() && pod.is_active());
        Self::of_pods(cache, running.map(|(id, _)| id))
    }

    pub fn started(&self, now: Timestamp) -> Timestamp {
        self.bound_at.unwrap_or(now)
    }

    pub fn declared_end(&self, now: Timestamp) -> Option<Timestamp> {
        Some(after(self.started(now), self.terms.max_run? + ROUNDING))
    }

    /// The end of its queue's `minRunSeconds`, while that is still to come.
    pub fn safe_until(&self, cache: &Cache, now: Timestamp) -> Option<Timestamp> {
        let min_run = cache.queue_tree()[self.terms.queue].min_run;
        let end = after(self.started(now), min_run + ROUNDING);
        (!min_run.is_zero() && end > now).then_some(end)
    }

    pub fn has_waited(&self, cache: &Cache) -> bool {
        self.pods.iter().any(|pod| cache[*pod].has_waited())
    }
}

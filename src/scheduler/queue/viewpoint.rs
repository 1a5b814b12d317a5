//! A node's room as a waiting gang sees it, without the pods that are no obstacle to that gang.

use itertools::Itertools;

use crate::model::node::NodeInfo;
use crate::scheduler::cache::index::NodeId;
use crate::scheduler::cache::pod::{PodEntry, PodId};
use crate::scheduler::cache::{Cache, When};
use crate::scheduler::order::{GangId, QueueOrder};
use crate::scheduler::place::overrules;

/// Which pods are no obstacle to a gang.
pub(super) struct Viewpoint {
    pub order: QueueOrder,
    pub priority: i32,
    pub may_preempt: bool,
    pub kept_off: Option<Vec<GangId>>,
}

impl Viewpoint {
    pub(super) fn sees_through(&self, cache: &Cache, pod: &PodEntry) -> bool {
        if pod.placed.is_some() {
            return self.may_preempt
                && pod.priority < self.priority
                && cache.queue_of(pod) == self.order.queue;
        }
        let holder = pod.reserved.as_ref().and_then(|room| room.order.as_ref());
        let may_backfill = holder
            .zip(self.kept_off.as_ref())
            .is_some_and(|(own, closed)| !closed.contains(&own.gang));
        may_backfill
            || overrules(cache, &self.order, self.priority, pod)
            || pod.gang().as_ref() == Some(&self.order.gang)
    }
}

/// A node that may have more room, as it looks to each gang. Most gangs see the same, which is worked out once.
pub struct FreedNode<'a> {
    pub(super) cache: &'a Cache,
    pub(super) id: NodeId,
    lowest_priority: i32,
    has_nominated: bool,
    /// By the pods that are left out.
    views: Vec<(Vec<PodId>, NodeInfo)>,
}

impl<'a> FreedNode<'a> {
    pub fn new(cache: &'a Cache, id: NodeId) -> Option<Self> {
        let pods = || cache.pods_on(&cache[id]);
        cache.existing_nodes().contains(id).then(|| Self {
            lowest_priority: pods().map(|pod| pod.priority).min().unwrap_or(i32::MAX),
            has_nominated: pods().any(|pod| pod.placed.is_none()),
            views: Vec::new(),
            cache,
            id,
        })
    }

    /// Its room as the cache has it, if the gang sees through none of its pods.
    pub(super) fn plain_info(&self, viewpoint: &Viewpoint) -> Option<&'a NodeInfo> {
        let has_victims = viewpoint.may_preempt && self.lowest_priority < viewpoint.priority;
        (!self.has_nominated && !has_victims).then(|| self.cache[self.id].info())
    }

    pub(super) fn info(&mut self, viewpoint: &Viewpoint) -> &NodeInfo {
        let (cache, id) = (self.cache, self.id);
        if let Some(info) = self.plain_info(viewpoint) {
            return info;
        }
        let hidden = cache[id]
            .pods()
            .iter()
            .copied()
            .filter(|pod| viewpoint.sees_through(cache, &cache[*pod]))
            .collect_vec();
        let at = self
            .views
            .iter()
            .position(|(known, _)| *known == hidden)
            .unwrap_or_else(|| {
                let when = if hidden.iter().any(|pod| cache[*pod].placed.is_some()) {
                    When::Eventually
                } else {
                    When::Now
                };
                let info = cache.node_info(id, when, |pod| !hidden.contains(&pod));
                self.views.push((hidden, info));
                self.views.len() - 1
            });
        &self.views[at].1
    }
}

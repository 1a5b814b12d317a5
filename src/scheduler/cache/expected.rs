//! Stand-ins for pods that a gang's later stages will make, or its controllers for evicted ones. They are planned as pods are, and only ever hold room.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use k8s_openapi::api::core::v1::PodSpec;

use super::Cache;
use super::index::NodeSet;
use super::pod::{PodEntry, PodId};
use crate::api::key::Key;
use crate::model::requests::PodRequests;
use crate::model::resources::Resources;
use crate::scheduler::order::GangId;

#[derive(Clone, Debug, PartialEq)]
pub struct Expected {
    /// The phases of the gang in which the pod runs. Phase 0 is now, and the next begins when some role has ended.
    pub phases: Range<u32>,
    /// The roles that will have ended before it comes, so that it can have their room.
    pub replaces: Vec<String>,
    pub kind: Kind,
    pub spec: PodSpec,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A pod of a later stage.
    Likeness,
    /// A part of a quantity.
    Piece,
    /// A pod that comes for one that was evicted. It holds room, and no start waits for it to fit.
    Replacement,
}

impl PodEntry {
    pub fn stands_for(&self, kind: Kind) -> bool {
        self.expected.as_ref().is_some_and(|own| own.kind == kind)
    }
}

impl Cache {
    pub fn expected(&self, gang: &GangId) -> impl Iterator<Item = PodId> + use<'_> {
        self.expected.get(gang).into_iter().flatten().copied()
    }

    /// The members and stand-ins for which room is kept.
    pub fn holders(&self, gang: &GangId) -> impl Iterator<Item = PodId> + use<'_> {
        let all = self.members(gang).chain(self.expected(gang));
        all.filter(|pod| self[*pod].reserved.is_some())
    }

    pub fn held_nodes(&self, gang: &GangId) -> NodeSet {
        let holders = self.holders(gang);
        holders.filter_map(|pod| self.node_of(&self[pod])).collect()
    }

    /// Replaces the gang's stand-ins. Those that stay the same keep their room.
    pub fn expect(&mut self, gang: &GangId, pods: Vec<PodEntry>) {
        if pods.is_empty() && !self.expected.contains_key(gang) {
            return;
        }
        let mut old: HashMap<Key, PodId> = self
            .expected(gang)
            .map(|id| (self[id].key.clone(), id))
            .collect();
        for mut pod in pods {
            match old.remove(&pod.key) {
                Some(id) => {
                    pod.reserved.clone_from(&self[id].reserved);
                    if pod != self[id] {
                        self.replace_pod(id, &pod);
                    }
                }
                None => self.add_pod(pod),
            }
        }
        for id in old.into_values() {
            self.remove_pod(id);
        }
        self.expecting.insert(gang.clone());
        self.refresh_stale_nodes();
    }

    /// One small pod can announce thousands, so a stand-in with no room lasts only while its gang is planned.
    pub fn forget_idle_stand_ins(&mut self) {
        for gang in std::mem::take(&mut self.expecting) {
            let idle: Vec<PodId> = self
                .expected(&gang)
                .filter(|pod| self[*pod].reserved.is_none())
                .collect();
            for id in idle {
                self.remove_pod(id);
            }
        }
    }
}

/// What each stand-in among a node's pods takes beyond the room of the pods that it replaces, by its place in the list.
pub(super) fn net_requests(pods: &[&PodEntry]) -> HashMap<usize, Arc<PodRequests>> {
    let (mut net, mut left) = (HashMap::new(), HashMap::<usize, Resources>::new());
    for (at, pod) in pods.iter().enumerate() {
        let Some(expected) = pod
            .expected
            .as_ref()
            .filter(|expected| !expected.replaces.is_empty())
        else {
            continue;
        };
        let is_replaced = |other: &PodEntry| {
            other.placed.is_some()
                && other.gang() == pod.gang()
                && expected.replaces.iter().any(|role| role == other.role())
        };
        let mut requests = PodRequests::clone(&pod.requests);
        for (other_at, other) in pods
            .iter()
            .enumerate()
            .filter(|(_, other)| is_replaced(other))
        {
            let left = left
                .entry(other_at)
                .or_insert_with(|| other.requests.total.clone());
            let wanted = requests.total.clone();
            requests.total.subtract(left);
            left.subtract(&wanted);
        }
        net.insert(at, Arc::new(requests));
    }
    net
}

//! The SharingPolicies, and the GPUs that each lets drain.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::index::NodeSet;
use super::{Cache, ClusterEvent, Reconcile};
use crate::api::sharing_policy::SharingPolicy;
use crate::model::node::Node;
use crate::model::policy::{Policies, winner};

impl Cache {
    pub fn policies(&self) -> &Policies {
        &self.policies
    }

    /// `None` where no policy covers the node.
    pub fn may_drain(&self, node: &Node) -> Option<Vec<String>> {
        let (policy, _) = winner(&self.policies, &node.labels)?;
        let own = self
            .draining
            .get(policy)
            .and_then(|nodes| nodes.get(&node.name));
        Some(own.cloned().unwrap_or_default())
    }

    fn set_draining(&mut self, name: &str, policy: Option<&SharingPolicy>) {
        let mut new: BTreeMap<String, Vec<String>> = BTreeMap::new();
        let status = policy.and_then(|own| own.status.as_ref());
        for gpu in status.iter().flat_map(|own| &own.draining) {
            new.entry(gpu.node.clone())
                .or_default()
                .push(gpu.id.clone());
        }
        let old = self.draining.remove(name).unwrap_or_default();
        let nodes = old.keys().chain(new.keys());
        let changed = nodes.filter(|node| old.get(*node) != new.get(*node));
        let changed: NodeSet = changed.filter_map(|node| self.node_id(node)).collect();
        if !new.is_empty() {
            self.draining.insert(name.into(), new);
        }
        for id in changed.iter() {
            self.reconcile(Reconcile::Node(self[id].name().into()));
            self.refresh_and_offer(id);
        }
    }

    pub(super) fn set_policy(&mut self, name: &str, policy: Option<&SharingPolicy>) {
        self.set_draining(name, policy);
        let spec = policy.map(|own| own.spec.clone());
        if self.policies.get(name) != spec.as_ref() {
            match spec {
                Some(spec) => self.policies.insert(name.into(), spec),
                None => self.policies.remove(name),
            };
            self.reconcile(Reconcile::Classes);
            for id in self.node_ids.values().copied().sorted() {
                self.reconcile(Reconcile::Node(self[id].name().into()));
                self.refresh_and_offer(id);
            }
        }
        self.touch_policies();
    }

    pub(super) fn touch_policies(&mut self) {
        let policies = self.policies.keys().cloned().map(Reconcile::Policy);
        self.events.extend(policies.map(ClusterEvent::Reconcile));
    }
}

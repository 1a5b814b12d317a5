//! What claims hold of the GPUs that Oarlock's own agents offer.

use crate::api::names::resource;
use crate::api::sharing_policy::Strategy;
use crate::client::events::Event;
use crate::model::dra::allocation::Grant;
use crate::model::dra::own_gpus::{DeviceName, Part, catalogue, pool_of};
use crate::model::node::NodeInfo;
use crate::scheduler::cache::node::NodeEntry;
use crate::scheduler::cache::pod::{PodEntry, PodId};
use crate::scheduler::cache::{Cache, ClusterEvent, When};

impl Cache {
    pub(in crate::scheduler::cache) fn follow_catalogue(&mut self, node: &str) {
        let agent = self.node(node).and_then(NodeEntry::agent);
        let slice = agent.and_then(|own| catalogue(node, own));
        // No real object has a slash in its name.
        self.set_slice(&format!("{node}/catalogue"), slice.map(Into::into));
        self.follow_homes(vec![Some(node.into())]);
        self.refresh_stale_nodes();
    }

    pub(in crate::scheduler::cache) fn take_claimed_gpus(
        &self,
        node: &NodeEntry,
        info: &mut NodeInfo,
        when: When,
        is_there: &dyn Fn(PodId) -> bool,
    ) {
        if info.own_gpus.is_empty() {
            return;
        }
        for allocation in self.allocations_on(&pool_of(node.name()), when, is_there) {
            info.take_claimed(node.name(), allocation);
        }
        if when == When::Eventually {
            return;
        }
        // After a forced deletion a claim is still prepared when the API has let it go.
        for gpu in node.all_devices() {
            let Some(minor) = gpu.dra.map(|dra| dra.minor) else {
                continue;
            };
            for held in gpu.allocations.iter().filter(|held| held.claim.is_some()) {
                let is_whole = gpu.strategy == Strategy::Exclusive
                    || (gpu.on_demand && held.resource == resource::GPU);
                let parts = match &held.instances[..] {
                    [] if is_whole => vec![Part::Whole],
                    [] => vec![Part::Share(0)],
                    slots => slots.iter().copied().map(Part::Instance).collect(),
                };
                for part in parts {
                    info.claim_gpu(DeviceName { minor, part });
                }
            }
        }
    }

    /// Whether the pod's claims have devices that the node's own agent serves as this driver, or are about to.
    pub fn has_claimed(&self, pod: &PodEntry, node: &str, driver: &str) -> bool {
        let mut grants = self.agents_grants(pod, node);
        grants.any(|own| !own.is_admin && *own.pool.driver == *driver)
    }

    /// The pods whose end the node's kubelet must report to the agent.
    pub fn claim_users(&self, node: &str) -> Vec<&PodEntry> {
        let pods = self
            .node(node)
            .into_iter()
            .flat_map(|own| self.pods_on(own));
        pods.filter(|pod| pod.placed.is_some() && self.agents_grants(pod, node).next().is_some())
            .collect()
    }

    fn agents_grants<'a>(
        &'a self,
        pod: &'a PodEntry,
        node: &str,
    ) -> impl Iterator<Item = &'a Grant> + use<'a> {
        let agent = self.node(node).and_then(NodeEntry::agent);
        let claims = pod.device_claims.iter().filter_map(super::PodClaim::claim);
        let made = self.extended_claim(pod).map(|(key, _)| key);
        let allocated = claims.chain(made).filter_map(|key| self.allocation_of(key));
        let planned = pod.claim_plans().iter().map(|plan| &plan.allocation);
        let grants = allocated.chain(planned).flat_map(|own| &own.grants);
        grants.filter(move |grant| agent.is_some_and(|own| own.has_driver(&grant.pool.driver)))
    }

    /// A kubelet has refused a pod for want of GPUs. The Event says why, where claims have taken some that it offered.
    pub(in crate::scheduler::cache) fn explain_refusal(&mut self, node: &str, event: Box<Event>) {
        let Some(entry) = self.node(node) else { return };
        let is_on_both_paths = |name: DeviceName| {
            let mut gpus = entry.info().own_gpus.iter();
            gpus.any(|gpu| gpu.minor == name.minor && gpu.is_on_both_paths)
        };
        let has_lost = self
            .allocations_on(&pool_of(node), When::Now, &|_| true)
            .flat_map(|own| DeviceName::held_by(own, node))
            .any(is_on_both_paths);
        self.events
            .extend(has_lost.then_some(ClusterEvent::Mistake(event)));
    }
}

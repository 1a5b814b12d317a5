//! How devices that come through claims count against a queue's quota.

use std::borrow::Cow;
use std::sync::Arc;

use itertools::Itertools;

use super::{ClaimKind, ClaimPlan, PodClaim};
use crate::api::key::Key;
use crate::api::mig::profile_of;
use crate::api::names::dra::{CHANNEL_CLASS, GPU_CLASS, MIG_CLASS, SHARE_CLASS};
use crate::api::names::resource;
use crate::api::node_devices::{DeviceStatus, NodeDevicesStatus};
use crate::api::workload::DeviceAssignment;
use crate::model::charge;
use crate::model::dra::own_gpus::{DeviceName, Part};
use crate::model::node::Node;
use crate::model::resources::Resources;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::node::NodeEntry;
use crate::scheduler::cache::pod::{PodEntry, PodId};

/// What a pod has on its node, with its claims' devices as resources.
pub struct Taken<'a> {
    pub amounts: Cow<'a, Resources>,
    /// The GPUs decide how much a share is.
    gpus: Cow<'a, DeviceAssignment>,
}

impl Taken<'_> {
    pub fn charge(&self, resource: &str, agent: Option<&NodeDevicesStatus>) -> u64 {
        charge::on_node(resource, &self.amounts, &self.gpus, agent)
    }
}

impl Cache {
    /// As `uses_accelerators`, but a claim on a channel alone does not count.
    pub fn has_more_than_a_channel(&self, pod: &PodEntry) -> bool {
        let is_channel = |own| {
            self.spec_of(own).is_some_and(|spec| {
                spec.alternatives()
                    .all(|request| request.class == CHANNEL_CLASS)
            })
        };
        pod.requests_accelerators() || !pod.device_claims.iter().all(is_channel)
    }

    /// The resources as which a device of the class is counted.
    fn counted_as(&self, class: &str) -> impl Iterator<Item = String> + use<> {
        let named = self
            .dra
            .classes
            .get(class)
            .and_then(|own| own.extended_resource.clone());
        // Its devices are GPUs, also where a feature gate has dropped its `extendedResourceName`.
        let named = named.or_else(|| (class == GPU_CLASS).then(|| resource::GPU.into()));
        named.into_iter().chain([resource::of_class(class)])
    }

    /// Whether devices of some class are counted as this resource.
    pub fn counts_devices(&self, resource: &str) -> bool {
        let mut classes = self.dra.classes.keys();
        classes.any(|class| {
            self.counted_as(class).any(|own| own == resource)
                || ([SHARE_CLASS, MIG_CLASS].contains(&class.as_str()) && self.is_of_gpus(resource))
        })
    }

    fn add_devices(&self, sum: &mut Resources, class: &str, devices: u64) {
        for resource in self.counted_as(class) {
            sum.set(&resource, sum.get(&resource).saturating_add(devices));
        }
    }

    /// The pod that is charged for a claim which several may share: the one that has had it longest.
    pub fn payer(&self, claim: &Key, is_there: impl Fn(PodId) -> bool) -> Option<PodId> {
        let holds = |id: &PodId| {
            self.pod_in_slot(*id).is_some_and(|pod| {
                is_there(*id)
                    && pod.occupies().is_some()
                    && (pod.placed.is_some() || pod.reserved.is_some())
            })
        };
        let listed = self
            .dra
            .claims
            .get(claim)
            .into_iter()
            .flat_map(|own| &own.consumers);
        let users = self.dra.users.get(claim)?;
        let mut listed = listed
            .filter_map(|own| self.consumer(claim, own))
            .filter(|id| users.contains(id));
        listed.find(holds).or_else(|| {
            self.users(claim)
                .filter(holds)
                .min_by_key(|pod| (self[*pod].placed.is_none(), *pod))
        })
    }

    /// Whether a claim that is charged to the pod would pass to another gang's pod if its own gang went.
    pub fn pays_for_others(&self, id: PodId) -> bool {
        self[id].device_claims.iter().any(|own| {
            matches!(own, PodClaim::Named(key) if self.payer(key, |_| true) == Some(id)
                && self.payer(key, |other| self[other].gang() != self[id].gang()).is_some())
        })
    }

    pub(super) fn recharge_users(&mut self, claim: &Key) {
        if self.has_queues() {
            // The pod that is being added or removed is not in the cache at this moment.
            let pods = self.users(claim).filter_map(|pod| self.pod_in_slot(pod));
            for node in pods.filter_map(|pod| self.node_of(pod)).collect_vec() {
                self.recharge_node(node);
            }
        }
    }

    /// The least that its claims add to the pod's charge. Of waiting pods that share a claim, the first bears it.
    pub fn least_claimed(&self, pod: &PodEntry) -> Resources {
        let mut sum = Resources::default();
        for own in &pod.device_claims {
            if let PodClaim::Named(key) = own {
                let first = self.users(key).find(|user| self[*user].is_active());
                let bearer = self.payer(key, |_| true).or(first);
                if bearer.is_some_and(|bearer| self[bearer].key != pod.key) {
                    continue;
                }
            }
            for (class, devices) in self.spec_of(own).iter().flat_map(|spec| spec.least()) {
                self.add_devices(&mut sum, class, devices);
            }
        }
        sum
    }

    /// What a pod is charged for these requests and claims on the node. `pays` tells the shared claims that it bears.
    pub fn with_claimed<'a>(
        &self,
        requests: &'a Resources,
        gpus: &'a DeviceAssignment,
        node: &Node,
        plans: &[ClaimPlan],
        pays: impl Fn(&Key) -> bool,
    ) -> Taken<'a> {
        let (mut sum, mut gpus) = (Cow::Borrowed(requests), Cow::Borrowed(gpus));
        let backed = || {
            node.backed
                .iter()
                .filter(|own| requests.get(&own.resource) > 0)
        };
        for own in backed() {
            sum.to_mut().set(&own.resource, 0);
        }
        for own in backed() {
            self.add_devices(sum.to_mut(), &own.class, requests.get(&own.resource));
        }
        for plan in plans {
            let is_borne = match plan.kind {
                ClaimKind::Own => true,
                ClaimKind::Shared => plan.claim.as_ref().is_some_and(&pays),
                ClaimKind::Extended => false,
            };
            for class in plan.allocation.classes(&plan.spec).filter(|_| is_borne) {
                self.add_devices(sum.to_mut(), class, 1);
            }
            let names = DeviceName::held_by(&plan.allocation, &node.name);
            let is_extended = plan.kind == ClaimKind::Extended;
            for name in names.filter(|name| (is_borne || is_extended) && name.part != Part::Whole) {
                let gpu = self.own_gpu(node, name.minor);
                // No container has such a name.
                gpus.to_mut()
                    .extend(gpu.map(|own| (format!("{}/claimed", name.minor), own.id.clone())));
                let resource = match name.instance() {
                    Some(slot) => match gpu.and_then(|own| profile_of(own.profiles(), slot)) {
                        Some(profile) => &profile.resource,
                        // Another driver's instance, whose size is not known.
                        None => continue,
                    },
                    None => resource_of_shares(gpu),
                };
                // A class that stands for this very resource has been counted above.
                if is_extended
                    && backed().any(|own| self.counted_as(&own.class).any(|name| name == resource))
                {
                    continue;
                }
                let more = sum.get(resource).saturating_add(1);
                sum.to_mut().set(resource, more);
            }
        }
        Taken { amounts: sum, gpus }
    }

    fn own_gpu(&self, node: &Node, minor: u32) -> Option<&DeviceStatus> {
        let mut gpus = self.node(&node.name)?.all_devices().iter();
        gpus.find(|gpu| gpu.dra.is_some_and(|dra| dra.minor == minor))
    }

    /// As `with_claimed`, for a pod that has a node or room on one.
    pub fn with_held_devices<'a>(
        &'a self,
        id: PodId,
        requests: &'a Resources,
        node: &Node,
    ) -> Taken<'a> {
        let pod = &self[id];
        let allocated = pod.device_claims.iter().filter_map(|own| {
            let (key, is_shared) = (own.claim()?, own.template().is_none());
            Some(ClaimPlan {
                claim: Some(key.clone()),
                kind: if is_shared {
                    ClaimKind::Shared
                } else {
                    ClaimKind::Own
                },
                spec: Arc::clone(self.spec_of(own)?),
                allocation: Arc::clone(self.allocation_of(key)?),
            })
        });
        let extended = self.extended_claim(pod).and_then(|(key, claim)| {
            Some(ClaimPlan {
                claim: Some(key.clone()),
                kind: ClaimKind::Extended,
                spec: Arc::clone(&claim.spec),
                allocation: Arc::clone(self.allocation_of(key)?),
            })
        });
        let plans = match pod.claim_plans() {
            [] => Cow::Owned(allocated.chain(extended).collect()),
            planned => Cow::Borrowed(planned),
        };
        self.with_claimed(requests, pod.info().assignment, node, &plans, |claim| {
            self.payer(claim, |_| true) == Some(id)
        })
    }

    /// All that the node has of the resource, in a quota's units. Devices that several nodes reach are no node's.
    pub fn quota_capacity(&self, resource: &str, node: &Node, entry: &NodeEntry) -> u64 {
        let classes = node.backed.iter().map(|own| &own.class).unique();
        let classes = classes
            .filter(|class| self.counted_as(class).any(|own| own == resource))
            .collect_vec();
        let own = if node.is_backed(resource) && entry.info().own_gpus.is_empty() {
            0
        } else {
            charge::capacity(resource, node, entry.agent())
        };
        if own > 0 || classes.is_empty() {
            return own;
        }
        let of_pool = |pool| {
            classes
                .iter()
                .flat_map(move |class| self.dra.of_class(pool, class))
        };
        let devices = self.dra.local_pools_of(node).flat_map(of_pool);
        devices.unique_by(|(_, device)| device.serial).count() as u64 * charge::scale(resource)
    }
}

/// A share that is claimed counts as the same share would from the device plugin.
fn resource_of_shares(gpu: Option<&DeviceStatus>) -> &str {
    let mut offers = gpu
        .into_iter()
        .flat_map(|gpu| gpu.offers.iter().chain(&gpu.dormant_offer));
    let shares = offers.find(|offer| offer.max_per_container.is_some());
    // A GPU that is off offer still says what its holders have.
    let held = || {
        gpu?.allocations
            .iter()
            .find(|held| held.claim.is_some())
            .map(|held| &held.resource)
    };
    shares
        .map(|offer| &offer.resource)
        .or_else(held)
        .map_or(resource::GPU_SHARED, String::as_str)
}

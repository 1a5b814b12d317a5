//! The devices that a claim has been given.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use k8s_openapi::api::resource::v1 as api;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

use super::claim::{ClaimSpec, Class, covers};
use super::device::{BindingConditions, PoolKey, Reach};
use super::{Nanos, nanos, quantity};

#[derive(Debug, PartialEq)]
pub struct Allocation {
    pub grants: Vec<Grant>,
    pub reach: Reach,
    /// When it was written.
    pub time: Option<Timestamp>,
}

/// One device for one request.
#[derive(Debug, PartialEq)]
pub struct Grant {
    pub request: String,
    pub pool: PoolKey,
    pub device: Arc<str>,
    pub is_admin: bool,
    /// Set for a share of a device that allows several allocations.
    pub consumed: Option<BTreeMap<String, Nanos>>,
    pub conditions: Option<Arc<BindingConditions>>,
}

impl Allocation {
    pub fn of(result: api::AllocationResult) -> Self {
        let grant = |own: api::DeviceRequestAllocationResult| {
            let consumed = own.consumed_capacity.into_iter().flatten();
            Grant {
                request: own.request,
                pool: PoolKey {
                    driver: own.driver.into(),
                    name: own.pool.into(),
                },
                device: own.device.into(),
                is_admin: own.admin_access == Some(true),
                consumed: own
                    .share_id
                    .map(|_| consumed.map(|(name, own)| (name, nanos(&own))).collect()),
                conditions: BindingConditions::of(
                    own.binding_conditions,
                    own.binding_failure_conditions,
                ),
            }
        };
        let results = result.devices.and_then(|devices| devices.results);
        Self {
            grants: results.into_iter().flatten().map(grant).collect(),
            reach: Reach::of_selector(result.node_selector),
            time: result.allocation_timestamp.map(|time| time.0),
        }
    }

    pub fn has_the_devices_of(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|own| {
            own.grants
                .iter()
                .map(|own| (&own.request, &own.pool, &own.device))
        });
        own.eq(others) && self.reach == other.reach
    }

    /// The class of each device that it holds.
    pub fn classes<'a>(&'a self, spec: &'a ClaimSpec) -> impl Iterator<Item = &'a str> {
        let held = self.grants.iter().filter(|grant| !grant.is_admin);
        held.filter_map(|grant| Some(&*spec.request(&grant.request)?.class))
    }

    /// As it is written into the claim.
    pub fn result(
        &self,
        spec: &ClaimSpec,
        config: Vec<api::DeviceAllocationConfiguration>,
        now: Timestamp,
        mut new_share_id: impl FnMut() -> String,
    ) -> api::AllocationResult {
        let result = |grant: &Grant| {
            let tolerations = spec
                .request(&grant.request)
                .map(|own| own.tolerations.clone());
            let conditions = grant.conditions.as_deref();
            api::DeviceRequestAllocationResult {
                request: grant.request.clone(),
                driver: grant.pool.driver.to_string(),
                pool: grant.pool.name.to_string(),
                device: grant.device.to_string(),
                admin_access: grant.is_admin.then_some(true),
                tolerations: tolerations.filter(|own| !own.is_empty()),
                binding_conditions: conditions.map(|own| own.ready.clone()),
                binding_failure_conditions: conditions.map(|own| own.failed.clone()),
                share_id: grant.consumed.as_ref().map(|_| new_share_id()),
                consumed_capacity: grant.consumed.as_ref().map(|consumed| {
                    consumed
                        .iter()
                        .map(|(name, amount)| (name.clone(), quantity(*amount)))
                        .collect()
                }),
                skip_node_operations: None,
            }
        };
        api::AllocationResult {
            devices: Some(api::DeviceAllocationResult {
                results: Some(self.grants.iter().map(result).collect()),
                config: Some(config).filter(|config| !config.is_empty()),
            }),
            node_selector: self.reach.selector(),
            allocation_timestamp: Some(Time(now)),
        }
    }

    /// Drivers read their configuration only from the allocation. The classes' entries come first, so that the claim's override them.
    pub fn config(
        &self,
        spec: &ClaimSpec,
        classes: &BTreeMap<String, Class>,
    ) -> Vec<api::DeviceAllocationConfiguration> {
        let names = self.grants.iter().map(|grant| &grant.request).dedup();
        let chosen = names.filter_map(|name| spec.request(name)).collect_vec();
        let mut config = Vec::new();
        for class in chosen.iter().map(|request| &request.class).unique() {
            let users = chosen.iter().filter(|request| request.class == *class);
            let requests = users.map(|request| request.name.clone()).collect_vec();
            for opaque in classes
                .get(class)
                .into_iter()
                .flat_map(|class| &class.config)
            {
                config.push(api::DeviceAllocationConfiguration {
                    source: "FromClass".into(),
                    requests: Some(requests.clone()),
                    opaque: Some(opaque.clone()),
                });
            }
        }
        for entry in &spec.config {
            let listed = entry.requests.as_deref().unwrap_or_default();
            if listed.is_empty() || chosen.iter().any(|request| covers(listed, &request.name)) {
                config.push(api::DeviceAllocationConfiguration {
                    source: "FromClaim".into(),
                    requests: entry.requests.clone(),
                    opaque: entry.opaque.clone(),
                });
            }
        }
        config
    }
}

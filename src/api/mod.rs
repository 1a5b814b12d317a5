//! The `oarlock.dev/v1alpha1` API, and what Oarlock reads from and writes on pods.

pub mod compute_domain;
pub mod condition;
pub mod coscheduling;
#[cfg(test)]
mod crds;
mod device;
pub mod key;
pub mod metrics;
pub mod mig;
pub mod names;
pub mod node_devices;
pub mod nvidia_config;
pub mod nvidia_domain;
pub mod pod_group;
pub mod quantity;
pub mod queue;
pub mod recovery;
pub mod sharing_policy;
mod vendor;
pub mod workload;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

/// As the API server keeps a time. Anything finer would look like a change on every pass.
pub fn whole_seconds(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}

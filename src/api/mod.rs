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

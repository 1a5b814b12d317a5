//! The device plugins that the kubelet calls, one for each resource.

pub mod registration;
mod service;

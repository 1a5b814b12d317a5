//! The Node's condition `DeviceFault`, which sums up the faults of its devices.

use itertools::Itertools;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::jiff::Timestamp;
use kube::api::Patch;
use kube::{Api, Client};
use serde_json::{Value, json};

use crate::api::condition::{Conditions, DEVICE_FAULT, Reason};
use crate::api::node_devices::{DeviceStatus, Health};
use crate::client::{Error, request};
use crate::vendors;

/// The change that the Node's condition needs. With no `devices`, the node has left Oarlock.
pub fn patch(
    current: Option<&Condition>,
    devices: Option<&[DeviceStatus]>,
    now: Timestamp,
) -> Option<Value> {
    let Some(devices) = devices else {
        return current.map(|_| json!({"type": DEVICE_FAULT, "$patch": "delete"}));
    };
    let unhealthy = devices.iter().filter(|own| own.health == Health::Unhealthy);
    let of_instances = devices
        .iter()
        .flat_map(|gpu| gpu.instance_faults().iter().map(move |fault| (gpu, fault)));
    let faults = unhealthy
        .clone()
        .map(DeviceStatus::describe_fault)
        .chain(
            of_instances
                .clone()
                .map(|(gpu, fault)| gpu.describe_instance_fault(fault)),
        )
        .join(". ");
    let cause = if faults.is_empty() {
        Reason::DevicesHealthy.because("no device has a fault")
    } else if unhealthy.into_iter().any(vendors::is_fatal)
        || of_instances.into_iter().any(|(_, fault)| fault.fatal)
    {
        Reason::FatalFault.because(&faults)
    } else {
        Reason::PassingFault.because(&faults)
    };
    let conditions = Conditions {
        previous: current.map_or(&[], std::slice::from_ref),
        generation: None,
        now,
    };
    let wanted = conditions.make(DEVICE_FAULT, !faults.is_empty(), cause);
    (current != Some(&wanted)).then(|| json!(wanted))
}

pub async fn write(client: &Client, node: &str, patch: Value) -> Result<(), Error> {
    let patch = Patch::Strategic(json!({"status": {"conditions": [patch]}}));
    request::patch_status(&Api::<Node>::all(client.clone()), node, &patch).await
}

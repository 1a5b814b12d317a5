//! What a DRA driver publishes, and what users ask of it.

use serde_json::{Value, json};

use super::kube::Kind;

/// A pool of one slice, which has its node's name.
pub fn slice(driver: &str, node: &str, devices: &[Value]) -> Value {
    let pool = json!({"name": node, "generation": 1, "resourceSliceCount": 1});
    json!({"metadata": {"name": node}, "spec": {"driver": driver, "nodeName": node, "pool": pool, "devices": devices}})
}

/// `d0`, `d1`, ... with their number as the attribute `index`.
pub fn devices(count: u32) -> Vec<Value> {
    let device =
        |index| json!({"name": format!("d{index}"), "attributes": {"index": {"int": index}}});
    (0..count).map(device).collect()
}

pub fn selectors(expression: &str) -> Value {
    json!([{"cel": {"expression": expression}}])
}

/// The class of all the driver's devices. It has the driver's name.
pub fn class(driver: &str) -> Value {
    json!({"metadata": {"name": driver}, "spec": {"selectors": selectors(&format!("device.driver == '{driver}'"))}})
}

/// A claim's spec with one request, `r`.
pub fn spec(class: &str, count: u32, selector: Option<&str>) -> Value {
    let exactly =
        json!({"deviceClassName": class, "count": count, "selectors": selector.map(selectors)});
    json!({"devices": {"requests": [{"name": "r", "exactly": exactly}]}})
}

pub fn template(name: &str, spec: &Value) -> Value {
    json!({"metadata": {"name": name}, "spec": {"spec": spec}})
}

/// A pod's `resourceClaims`.
pub fn from_template(name: &str) -> Value {
    json!([{"name": "devices", "resourceClaimTemplateName": name}])
}

/// The claim with this `sharing` for all its GPUs.
pub fn with_gpu_config(mut spec: Value, sharing: &Value) -> Value {
    let parameters = json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing});
    spec["devices"]["config"] =
        json!([{"opaque": {"driver": "gpu.nvidia.com", "parameters": parameters}}]);
    spec
}

/// The claim with all its shares on one GPU, which kube-scheduler must be told.
pub fn on_one_gpu(mut spec: Value) -> Value {
    spec["devices"]["constraints"] = json!([{"matchAttribute": "gpu.nvidia.com/parentUUID"}]);
    spec
}

pub const NVIDIA_DOMAIN: Kind = Kind::Other("apis/resource.nvidia.com/v1beta1", "computedomains");

/// Its template has its name.
pub fn nvidia_domain(name: &str, nodes: u32) -> Value {
    let spec = json!({"numNodes": nodes, "channel": {"resourceClaimTemplate": {"name": name}}});
    json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "ComputeDomain", "metadata": {"name": name}, "spec": spec})
}

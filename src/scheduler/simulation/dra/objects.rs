//! Slices, classes and claims as drivers and users write them.

use serde_json::{Value, from_value, json};

use crate::api::names::resource::GPU;
use crate::model::dra::device::Slice;
use crate::scheduler::simulation::objects::NewPod;
use crate::scheduler::simulation::world::{Object, World};

/// The name of a pod's one entry in `resourceClaims`.
pub const ENTRY: &str = "devices";
/// The label that tells the checkers how many GPUs a pod's claim asks for.
pub const CLAIMED: &str = "claimed";

/// `g0`, `g1`, ... with their number as the attribute `index`.
pub fn gpus(count: u64) -> Vec<Value> {
    let gpu = |index| json!({"name": format!("g{index}"), "attributes": {"index": {"int": index}}});
    (0..count).map(gpu).collect()
}

pub fn claim_spec(count: u64, selector: Option<&str>) -> Value {
    let selectors = selector.map(|text| json!([{"cel": {"expression": text}}]));
    let exactly = json!({"deviceClassName": "gpu", "count": count, "selectors": selectors});
    json!({"devices": {"requests": [{"name": "r", "exactly": exactly}]}})
}

impl NewPod {
    /// Through the template that has the number as its name.
    pub fn claims(self, gpus: u64) -> Self {
        self.claims_from(&gpus.to_string())
            .label(CLAIMED, &gpus.to_string())
    }

    pub fn claims_from(self, template: &str) -> Self {
        self.set(
            "spec.resourceClaims",
            json!([{"name": ENTRY, "resourceClaimTemplateName": template}]),
        )
    }

    pub fn names_claim(self, claim: &str) -> Self {
        self.set(
            "spec.resourceClaims",
            json!([{"name": ENTRY, "resourceClaimName": claim}]),
        )
    }
}

impl World {
    /// The class `gpu`, which also serves `nvidia.com/gpu`, and the templates `1` to `4`.
    pub fn install_a_driver(&mut self) {
        let selectors = json!([{"cel": {"expression": "device.driver == 'gpu.example.com'"}}]);
        let class =
            json!({"metadata": {}, "spec": {"selectors": selectors, "extendedResourceName": GPU}});
        self.put("gpu", Object::DeviceClass(from_value(class).unwrap()));
        for count in 1..=4 {
            self.put_template(&count.to_string(), claim_spec(count, None));
        }
    }

    pub fn put_template(&mut self, name: &str, spec: Value) {
        self.put(name, Object::Template(from_value(spec).unwrap()));
    }

    /// A pool that has the name of its node, or else is reached from all nodes.
    pub fn put_pool(&mut self, name: &str, devices: &[Value]) {
        let is_local = self.node(name).is_some();
        let spec = json!({
            "driver": "gpu.example.com", "pool": {"name": name, "generation": 1, "resourceSliceCount": 1},
            "nodeName": is_local.then_some(name), "allNodes": (!is_local).then_some(true), "devices": devices,
        });
        let slice = from_value(json!({"metadata": {}, "spec": spec})).unwrap();
        self.put(name, Object::Slice(Slice::of(slice).into()));
    }
}

//! Objects as users write them.

use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::{Value, from_value, json};

use crate::api::key::Key;
use crate::api::names::resource::GPU;
use crate::api::names::{annotation, label};
use crate::api::node_devices::NodeDevices;
use crate::api::workload::parse_pairs;
use crate::scheduler::cache::pod::PodEntry;

pub const SHARE: &str = "nvidia.com/gpu.shared";

pub fn key(name: &str) -> Key {
    Key::new("ns", name)
}

pub fn entry(pod: &Pod) -> PodEntry {
    PodEntry::of(pod, &["oarlock".into(), "volcano".into()]).unwrap()
}

#[derive(Clone)]
pub struct NewPod(Value);

/// A pod of one CPU, with its name as its UID and as its label `app`.
pub fn pod(name: &str) -> NewPod {
    let metadata = json!({"namespace": "ns", "name": name, "uid": name, "labels": {"app": name}});
    let container = json!({"name": "c", "resources": {"requests": {"cpu": "1"}}});
    NewPod(
        json!({"metadata": metadata, "spec": {"schedulerName": "oarlock", "containers": [container]}}),
    )
}

impl NewPod {
    /// `path` has dots between its fields.
    pub fn set(mut self, path: &str, value: impl Into<Value>) -> Self {
        *path
            .split('.')
            .fold(&mut self.0, |at, field| &mut at[field]) = value.into();
        self
    }

    pub fn name(&self) -> &str {
        self.0["metadata"]["name"].as_str().unwrap()
    }

    pub fn named(self, name: &str) -> Self {
        self.set("metadata.name", name).set("metadata.uid", name)
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["labels"][key] = value.into();
        self
    }

    pub fn annotate(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][key] = value.into();
        self
    }

    pub fn asks(mut self, resource: &str, amount: u64) -> Self {
        self.0["spec"]["containers"][0]["resources"]["requests"][resource] = amount.into();
        self
    }

    pub fn cpus(self, cpus: u64) -> Self {
        self.asks("cpu", cpus)
    }

    pub fn host_port(mut self, port: u16) -> Self {
        self.0["spec"]["containers"][0]["ports"] = json!([{"containerPort": 1, "hostPort": port}]);
        self
    }

    pub fn priority(self, priority: i32) -> Self {
        self.set("spec.priority", priority)
    }

    pub fn rank(self, rank: usize) -> Self {
        self.label(
            "batch.kubernetes.io/job-completion-index",
            &rank.to_string(),
        )
    }

    pub fn in_group(self, group: &str) -> Self {
        self.label(label::POD_GROUP, group)
    }

    pub fn owned_by(self, uid: &str) -> Self {
        self.set(
            "metadata.ownerReferences",
            json!([{"name": uid, "uid": uid, "controller": true}]),
        )
    }

    /// `kind` is `podAffinity` or `podAntiAffinity`.
    pub fn requires(self, kind: &str, app: &str, key: &str) -> Self {
        let term = json!({"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}});
        self.set(
            &format!("spec.affinity.{kind}.requiredDuringSchedulingIgnoredDuringExecution"),
            json!([term]),
        )
    }

    pub fn spreads(self, app: &str, key: &str) -> Self {
        let selector = json!({"matchLabels": {"app": app}});
        let rule = json!({"topologyKey": key, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": selector});
        self.set("spec.topologySpreadConstraints", json!([rule]))
    }

    pub fn mounts(self, claim: &str) -> Self {
        self.set(
            "spec.volumes",
            json!([{"name": "v", "persistentVolumeClaim": {"claimName": claim}}]),
        )
    }

    /// Bound at second 0 by release 0.1.0, in the attempt `first` of size 2.
    pub fn on(self, node: &str) -> Self {
        self.set("spec.nodeName", node)
            .annotate(annotation::ATTEMPT, "first,1970-01-01T00:00:00Z,2")
    }

    pub fn phase(self, phase: &str) -> Self {
        self.set("status.phase", phase)
    }

    pub fn build(self) -> Pod {
        from_value(self.0).unwrap()
    }
}

/// It has the label `host` too, and room for 99 pods.
pub fn node(name: &str, labels: &str, allocatable: &[(&str, u64)]) -> Node {
    let mut room = json!({"pods": "99"});
    for (resource, amount) in allocatable {
        room[resource] = amount.to_string().into();
    }
    let metadata = json!({"name": name, "labels": parse_pairs(&format!("{labels},host={name}"))});
    from_value(json!({"metadata": metadata, "spec": {}, "status": {"allocatable": room}})).unwrap()
}

/// What an agent reports of GPUs with four shares each. `adjust` changes its status.
pub fn shared_gpus(gpus: usize, adjust: impl FnOnce(&mut Value)) -> NodeDevices {
    let gpu = |index| {
        json!({
            "id": format!("gpu{index}"), "index": index, "vendor": "nvidia", "product": "", "memoryMiB": 1,
            "health": "Healthy", "strategy": "MPS", "offers": [{"resource": SHARE, "units": 4, "maxPerContainer": 4}],
        })
    };
    let ready = json!({"type": "Ready", "status": "True", "reason": "", "message": "", "lastTransitionTime": "1970-01-01T00:00:00Z"});
    let devices: Vec<Value> = (0..gpus).map(gpu).collect();
    let mut status = json!({"resources": [GPU, SHARE], "devices": devices, "conditions": [ready]});
    adjust(&mut status);
    from_value(json!({"metadata": {}, "spec": {}, "status": status})).unwrap()
}

//! Nodes and pods by the thousand, as objects with nothing behind them.

use anyhow::Result;
use serde_json::{Value, json};

use crate::rig::kube::{Kind, Kube, in_parallel};
use crate::rig::kubelet::node_object;

pub const GPU: &str = "nvidia.com/gpu";
pub const SHARED: &str = "nvidia.com/gpu.shared";
pub const HOST: &str = "kubernetes.io/hostname";
pub const ZONE: &str = "topology.kubernetes.io/zone";
pub const BLOCK: &str = "example.com/block";
pub const CLIQUE: &str = "nvidia.com/gpu.clique";

/// Node `n<number>`, in a clique of 18 and a block of 200. It has every label and condition that the operator would
/// give it, since a missing one would add a write for each node to what is measured.
pub fn node(number: u32, gpus: u32) -> Value {
    let labels = json!({
        BLOCK: format!("b{}", number / 200), CLIQUE: format!("c{}.7", number / 18), "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3",
        "nvidia.com/gpu.count": gpus.to_string(), "nvidia.com/gpu.memory": "81559", "nvidia.com/gpu.sharing-strategy": "none",
        "nvidia.com/mig.capable": "false",
    });
    let mut node = node_object(&format!("n{number}"), &labels);
    node["status"]["allocatable"][GPU] = json!(gpus.to_string());
    if let Some(conditions) = node["status"]["conditions"].as_array_mut() {
        conditions.push(json!({
            "type": "DeviceFault", "status": "False", "reason": "DevicesHealthy", "message": "no device has a fault",
            "lastTransitionTime": "2026-01-01T00:00:00Z",
        }));
    }
    node
}

/// What the node's agent would publish. With `on_demand`, each GPU also has 100 shares.
pub fn devices(name: &str, gpus: u64, on_demand: bool) -> Value {
    let shares =
        json!({"resource": SHARED, "units": 100, "maxPerContainer": 100, "maxContainers": 48});
    let offers: Vec<_> = on_demand
        .then_some(shares)
        .into_iter()
        .chain([json!({"resource": GPU, "units": 1})])
        .collect();
    let gpu = |index| {
        json!({
            "id": format!("GPU-{name:0>8}-0000-4000-8000-{index:012}"), "index": index, "vendor": "nvidia", "product": "NVIDIA H100 80GB HBM3",
            "memoryMiB": 81559, "numaNode": index / 4, "health": "Healthy", "strategy": if on_demand { "MPS" } else { "Exclusive" },
            "onDemand": on_demand, "offers": offers,
        })
    };
    let condition = |(kind, reason)| json!({"type": kind, "status": "True", "reason": reason, "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    let conditions = [
        ("Ready", "Serving"),
        ("Configured", "Applied"),
        ("Consistent", "Agreed"),
    ]
    .map(condition);
    let resources: Vec<_> = offers.iter().map(|offer| &offer["resource"]).collect();
    json!({
        "apiVersion": "oarlock.dev/v1alpha1", "kind": "NodeDevices",
        "metadata": {"name": name, "finalizers": ["oarlock.dev/release-devices"]}, "spec": {},
        "status": {"resources": resources, "devices": (0..gpus).map(gpu).collect::<Vec<_>>(), "conditions": conditions},
    })
}

/// A fleet that the operator has taken in already.
pub fn create_nodes(kube: &Kube, nodes: u32, gpus: u32) -> Result<()> {
    create_nodes_with(kube, nodes, gpus, |_, _| {})
}

/// `edit` gets each node with its number, before it is created.
pub fn create_nodes_with(
    kube: &Kube,
    nodes: u32,
    gpus: u32,
    edit: fn(u32, &mut Value),
) -> Result<()> {
    in_parallel(&(0..nodes).collect::<Vec<_>>(), |&number| {
        let name = format!("n{number}");
        let (mut node, devices) = (node(number, gpus), devices(&name, gpus.into(), false));
        edit(number, &mut node);
        kube.create(Kind::Node, &node)?;
        kube.create(Kind::Devices, &devices)?;
        kube.patch(
            Kind::Devices,
            &format!("{name}/status"),
            &json!({"status": devices["status"]}),
        )
    })
}

/// A member of a derived gang.
pub fn member(
    name: &str,
    gang: &str,
    size: u32,
    required: Option<&str>,
    requests: &Value,
) -> Value {
    let mut annotations = json!({"oarlock.dev/min-member": size.to_string()});
    if let Some(key) = required {
        annotations["oarlock.dev/topology-required"] = json!(key);
    }
    let container = json!({"name": "c", "image": "none", "resources": {"limits": requests, "requests": requests}});
    json!({
        "metadata": {"namespace": "default", "name": name, "labels": {"oarlock.dev/pod-group": gang}, "annotations": annotations},
        "spec": {"schedulerName": "oarlock", "containers": [container]},
    })
}

/// Gives the pod one required term of this kind, `podAffinity` or `podAntiAffinity`.
pub fn require(pod: &mut Value, kind: &str, key: &str, labels: &Value) {
    let term = json!({"topologyKey": key, "labelSelector": {"matchLabels": labels}});
    pod["spec"]["affinity"][kind] =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": [term]});
}

pub fn spread(pod: &mut Value, key: &str, labels: &Value, min_domains: u32) {
    pod["spec"]["topologySpreadConstraints"] = json!([{
        "topologyKey": key, "maxSkew": 1, "minDomains": min_domains, "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": labels},
    }]);
}

pub fn mount(pod: &mut Value, claim: &str) {
    pod["spec"]["volumes"] =
        json!([{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]);
}

/// A bound claim for many pods, whose volume can be reached from the nodes that have this label.
pub fn create_shared_volume(kube: &Kube, name: &str, label: &str) -> Result<()> {
    let reach = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": label, "operator": "Exists"}]}]});
    let volume = json!({
        "capacity": {"storage": "1Ti"}, "accessModes": ["ReadWriteMany"], "nodeAffinity": {"required": reach},
        "csi": {"driver": "files.example.com", "volumeHandle": name}, "claimRef": {"namespace": kube.namespace, "name": name},
    });
    let claim = json!({"storageClassName": "", "volumeName": name, "accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Ti"}}});
    for (kind, spec) in [(Kind::Volume, volume), (Kind::Claim, claim)] {
        kube.create(kind, &json!({"metadata": {"name": name}, "spec": spec}))?;
    }
    kube.expect(Kind::Claim, name, &json!({"status": {"phase": "Bound"}}))
        .map(drop)
}

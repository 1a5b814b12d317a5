//! How fast a backlog is bound when the nodes and the pods have what those of a real cluster have.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::backlog::{Binder, each_rate, in_turns, measure_with, medians};
use super::fleet::{self, BLOCK, CLIQUE, GPU, HOST, ZONE};
use super::sized;
use crate::rig::kube::Kube;

const LABELS: usize = 35;
const SHAPES: u32 = 40;
const CLAIM: &str = "datasets";

type Case = (&'static str, Binder, fn(u32, &mut Value));

/// kube-scheduler ignores the annotation that names the levels, so it has less to do than Oarlock.
const CASES: [Case; 3] = [
    (
        "kube-scheduler, rate limit lifted",
        Binder::KubeScheduler,
        full_pod,
    ),
    ("Oarlock", Binder::Oarlock(8), full_pod),
    (
        "Oarlock without the volume, anti-affinity and levels",
        Binder::Oarlock(8),
        plain_pod,
    ),
];

pub fn run(dir: &Path, rounds: usize) -> Result<()> {
    let (nodes, pods) = (sized(2000), sized(500) * 8);
    println!(
        "\nBinding {pods} one-GPU pods to {nodes} tainted nodes with {LABELS} labels, in gangs of 8 of {SHAPES} shapes, with node \
         affinity, a shared volume, anti-affinity by host and two preferred levels; medians of {rounds}"
    );
    let prepare = |kube: &Kube| {
        fleet::create_nodes_with(kube, nodes, 8, dress_node)?;
        fleet::create_shared_volume(kube, CLAIM, ZONE)
    };
    let runs = in_turns(&CASES, rounds, |(_, binder, edit), name| {
        let dir = dir.join(format!("production-{name}"));
        measure_with(&dir, binder, (nodes, pods), prepare, edit)
    })?;
    let (rates, cpu, memory) = (
        medians(&runs, |run| run.rate),
        medians(&runs, |run| run.cpu_ms_per_pod),
        medians(&runs, |run| run.mebibytes),
    );
    for (at, (name, ..)) in CASES.into_iter().enumerate() {
        println!(
            "  {name}: {:.0} pods/s ({}), {:.2} writes and {:.2} ms of CPU a pod, {:.0} MiB",
            rates[at],
            each_rate(&runs[at]),
            medians(&runs, |run| run.writes_per_pod)[at],
            cpu[at],
            memory[at]
        );
    }
    println!(
        "  against kube-scheduler: {:.2} times the rate, 1/{:.1} of the CPU a pod, {:.2} of the memory",
        rates[1] / rates[0],
        cpu[0] / cpu[1],
        memory[1] / memory[0]
    );
    println!(
        "  against its own rate without those three: {:.2}",
        rates[1] / rates[2]
    );
    Ok(())
}

fn dress_node(number: u32, node: &mut Value) {
    node["spec"]["taints"] = json!([{"key": GPU, "value": "present", "effect": "NoSchedule"}]);
    let labels = &mut node["metadata"]["labels"];
    labels[ZONE] = json!(format!("z{}", number / 1000));
    labels["example.com/pool"] = json!(if number % 10 == 9 {
        "serving"
    } else {
        "training"
    });
    for extra in labels.as_object().map_or(0, serde_json::Map::len)..LABELS {
        labels[format!("feature.node.kubernetes.io/feature-{extra}")] = json!("true");
    }
}

fn plain_pod(gang: u32, pod: &mut Value) {
    let shape = gang % SHAPES;
    let requests =
        json!({GPU: 1, "cpu": 1 + shape % 8, "memory": format!("{}Gi", 8 * (1 + shape / 8))});
    let spec = &mut pod["spec"];
    spec["containers"][0]["resources"] = json!({"requests": requests, "limits": requests});
    spec["tolerations"] = json!([{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]);
    let rules = json!([
        {"key": "example.com/pool", "operator": "In", "values": ["training"]},
        {"key": "nvidia.com/gpu.product", "operator": "In", "values": ["NVIDIA-H100-80GB-HBM3"]},
    ]);
    spec["affinity"]["nodeAffinity"] = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": rules}]}});
}

fn full_pod(gang: u32, pod: &mut Value) {
    plain_pod(gang, pod);
    fleet::mount(pod, CLAIM);
    let own_gang = pod["metadata"]["labels"].clone();
    fleet::require(pod, "podAntiAffinity", HOST, &own_gang);
    pod["metadata"]["annotations"]["oarlock.dev/topology-preferred"] =
        json!(format!("{BLOCK},{CLIQUE}"));
}

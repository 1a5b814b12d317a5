//! How fast a backlog of pods is bound, by Oarlock in gangs and by kube-scheduler one at a time.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::rig::kube::{Kind, in_parallel, items};
use crate::rig::kubelet::node_object;
use crate::rig::simulated::Simulated;
use crate::rig::within;

const NODES: u32 = 1000;
const PODS: u32 = 5000;
const GANG: u32 = 8;

pub fn run(dir: &Path) -> Result<()> {
    println!("\nBinding {PODS} waiting one-GPU pods to {NODES} nodes, from the scheduler's start to the last Binding");
    let (theirs, ours) = (rate(&dir.join("theirs"), false)?, rate(&dir.join("ours"), true)?);
    println!("  kube-scheduler, rate limit lifted, no gangs: {theirs:.0} pods/s");
    println!("  Oarlock, gangs of {GANG}: {ours:.0} pods/s ({:.1} times)", ours / theirs);
    Ok(())
}

/// On a fresh control plane.
fn rate(dir: &Path, oarlock: bool) -> Result<f64> {
    let mut cluster = Simulated::start(dir)?;
    cluster.control.scheduler = None;
    let kube = cluster.control.kube.clone();
    in_parallel(&(0..NODES).collect::<Vec<_>>(), |number| {
        let mut node = node_object(&format!("n{number}"), &json!({}));
        node["status"]["allocatable"]["nvidia.com/gpu"] = json!("8");
        kube.create(Kind::Node, &node)
    })?;
    in_parallel(&(0..PODS).collect::<Vec<_>>(), |number| {
        let (labels, annotations) = (
            json!({"oarlock.dev/pod-group": format!("g{}", number / GANG)}),
            json!({"oarlock.dev/min-member": GANG.to_string()}),
        );
        let container = json!({"name": "c", "image": "none", "resources": {"limits": {"nvidia.com/gpu": 1}}});
        let spec =
            json!({"schedulerName": if oarlock { "oarlock" } else { "default-scheduler" }, "containers": [container]});
        kube.create(Kind::Pod, &json!({"metadata": {"name": format!("p{number}"), "labels": labels, "annotations": annotations}, "spec": spec}))
    })?;
    let start = Instant::now();
    let _operator =
        if oarlock { Some(cluster.operator()?) } else { cluster.control.start_scheduler().map(|()| None)? };
    within(Duration::from_mins(10), "the last Binding", || {
        let waiting: Value = serde_json::from_str(&kube.raw("/api/v1/pods?fieldSelector=spec.nodeName%3D&limit=1")?)?;
        ensure!(items(&waiting["items"]).is_empty(), "some pods still wait");
        Ok(f64::from(PODS) / start.elapsed().as_secs_f64())
    })
}

//! `oarlock replay`, for the benchmarks: the scheduler's index and planner with no API server.
//!
//! Each line of the script is a command. `plan` answers with a line of its own.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::Path;
use std::time::Instant;

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::api::key::Key;
use crate::api::node_devices::NodeDevices;
use crate::api::workload::DeviceAssignment;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::node::NodeObject;
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::cache::recent_parts::RecentParts;
use crate::scheduler::offline;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Command {
    Node(Box<Node>),
    Devices(Box<NodeDevices>),
    /// These pods are on their nodes already.
    Pods(Vec<Pod>),
    /// These pods are a gang. Those that do not fit, or only after a preemption, go away.
    Plan(Vec<Pod>),
    /// These pods have ended.
    End(Vec<Key>),
}

#[derive(Serialize)]
struct Answer {
    /// Each pod that fits, with its node and its GPUs.
    places: Vec<(String, String, DeviceAssignment)>,
    /// The pods that would be evicted for that.
    victims: Vec<String>,
    nanos: u128,
}

pub fn run(script: &Path) -> anyhow::Result<()> {
    let (mut cache, mut recent) = (Cache::default(), RecentParts::default());
    let mut output = BufWriter::new(std::io::stdout().lock());
    let mut read = |pods: Vec<Pod>| -> Vec<PodEntry> {
        let entries = pods
            .iter()
            .filter_map(|pod| PodEntry::of(pod, &["oarlock".into()]));
        entries.map(|entry| recent.share(entry)).collect()
    };
    for line in BufReader::new(File::open(script)?).lines() {
        match serde_json::from_str(&line?)? {
            Command::Node(node) => cache.set_node(&node.name_any(), Some(NodeObject::of(&node))),
            Command::Devices(devices) => {
                cache.set_devices(&devices.name_any(), Some(devices.into()));
            }
            Command::Pods(pods) => add(&mut cache, read(pods)),
            Command::End(pods) => pods.iter().for_each(|key| cache.observe_pod(key, None)),
            Command::Plan(pods) => writeln!(
                output,
                "{}",
                serde_json::to_string(&plan(&mut cache, read(pods)))?
            )?,
        }
        cache.take_events();
    }
    Ok(output.flush()?)
}

fn add(cache: &mut Cache, pods: Vec<PodEntry>) {
    for pod in pods {
        cache.observe_pod(&pod.key.clone(), Some(pod));
    }
}

fn plan(cache: &mut Cache, pods: Vec<PodEntry>) -> Answer {
    let keys: Vec<Key> = pods.iter().map(|pod| pod.key.clone()).collect();
    let (began, id) = (Instant::now(), pods.first().and_then(PodEntry::gang));
    add(cache, pods);
    let plan = id
        .and_then(|id| offline::plan(cache, &id, true).ok())
        .unwrap_or_default();
    if plan.victims.is_empty() {
        cache.assume(
            plan.places
                .iter()
                .map(|(pod, place)| (*pod, Some(place.clone()))),
        );
    }
    let nanos = began.elapsed().as_nanos();

    let places = plan
        .places
        .into_iter()
        .map(|(pod, place)| (cache[pod].key.name.clone(), place.node, place.gpus))
        .collect();
    for key in &keys {
        if cache.pod(key).is_some_and(|pod| pod.placed.is_none()) {
            cache.observe_pod(key, None);
        }
    }
    Answer {
        places,
        victims: plan.victims.into_iter().map(|key| key.name).collect(),
        nanos,
    }
}

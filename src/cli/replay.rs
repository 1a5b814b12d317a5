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
use crate::cluster::index::Cache;
use crate::cluster::node::NodeObject;
use crate::cluster::pod::PodEntry;
use crate::scheduler::offline;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Command {
    Node(Box<Node>),
    Devices(Box<NodeDevices>),
    /// These pods are a gang. Those that do not fit go away.
    Plan(Vec<Pod>),
    /// These pods have ended.
    End(Vec<Key>),
}

#[derive(Serialize)]
struct Answer {
    /// Each pod that fits, with its node and its GPUs.
    places: Vec<(String, String, DeviceAssignment)>,
    nanos: u128,
}

pub fn run(script: &Path) -> anyhow::Result<()> {
    let (mut index, mut output, names) = (
        Cache::default(),
        BufWriter::new(std::io::stdout().lock()),
        ["oarlock".into()],
    );
    for line in BufReader::new(File::open(script)?).lines() {
        match serde_json::from_str(&line?)? {
            Command::Node(node) => index.set_node(&node.name_any(), Some(NodeObject::of(&node))),
            Command::Devices(devices) => {
                index.set_devices(&devices.name_any(), Some(devices.into()))
            }
            Command::End(pods) => pods.iter().for_each(|key| index.observe_pod(key, None)),
            Command::Plan(pods) => {
                let pods: Vec<_> = pods
                    .iter()
                    .filter_map(|pod| Some((Key::of(&pod.metadata), PodEntry::of(pod, &names)?)))
                    .collect();
                let (began, id) = (
                    Instant::now(),
                    pods.first().and_then(|(key, pod)| pod.gang(key)),
                );
                for (key, pod) in &pods {
                    index.observe_pod(key, Some(pod.clone()));
                }
                let places = id
                    .and_then(|id| offline::place(&mut index, &id).ok())
                    .unwrap_or_default();
                let nanos = began.elapsed().as_nanos();
                for (key, _) in pods
                    .iter()
                    .filter(|(key, _)| places.iter().all(|(placed, _)| placed != key))
                {
                    index.observe_pod(key, None);
                }
                let places = places
                    .into_iter()
                    .map(|(key, place)| (key.name, place.node, place.gpus))
                    .collect();
                writeln!(
                    output,
                    "{}",
                    serde_json::to_string(&Answer { places, nanos })?
                )?;
            }
        }
        index.take_touched();
    }
    Ok(output.flush()?)
}

//! `oarlock replay-trace`, for the benchmarks: the scheduler's whole core with no API server and no clock.
//!
//! Each line of the input is a command. `until` answers with a line of its own.

use std::io::Write;
use std::sync::Arc;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;

use crate::api::key::Key;
use crate::api::node_devices::NodeDevices;
use crate::api::queue::Queue;
use crate::scheduler::Settings;
use crate::scheduler::cache::Update;
use crate::scheduler::cache::node::NodeObject;
use crate::scheduler::cache::owner::Owner;
use crate::scheduler::ingest::PodReader;
use crate::scheduler::replay::Replay;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Command {
    Node(Box<Node>),
    Devices(Arc<NodeDevices>),
    Queue(Arc<Queue>),
    /// One with no spec has gone.
    Job(Box<Job>),
    Pod(Box<Pod>),
    /// This pod has gone.
    End(Key),
    Until(Timestamp),
    /// Reports take most of a replay's time.
    SkipReports,
}

pub fn run(settings: Settings) -> anyhow::Result<()> {
    let (mut replay, mut output) = (Replay::new(settings), std::io::stdout().lock());
    let mut reader = PodReader::new(vec!["oarlock".into()]);
    for line in std::io::stdin().lines() {
        match serde_json::from_str(&line?)? {
            Command::Node(node) => {
                let object = Box::new(NodeObject::of(&node));
                replay.tell(Key::of(&node.metadata), Update::Node(Some(object)));
            }
            Command::Devices(devices) => {
                replay.tell(Key::of(&devices.metadata), Update::Devices(Some(devices)));
            }
            Command::Queue(queue) => {
                replay.tell(Key::of(&queue.metadata), Update::Queue(Some(queue)));
            }
            Command::Job(job) => {
                let (key, uid) = (
                    Key::of(&job.metadata),
                    job.metadata.uid.clone().unwrap_or_default(),
                );
                let owner = Owner::of_job(*job);
                replay.tell(
                    key,
                    Update::Owner {
                        uid,
                        owner,
                        adds_to: None,
                    },
                );
            }
            Command::Pod(pod) => {
                for update in reader.read(Some(&pod)) {
                    replay.tell(Key::of(&pod.metadata), update);
                }
            }
            Command::End(key) => replay.tell(key, Update::Pod(None)),
            Command::SkipReports => replay.skip_reports(),
            Command::Until(time) => {
                writeln!(
                    output,
                    "{}",
                    serde_json::to_string(&replay.run_until(time))?
                )?;
            }
        }
    }
    Ok(())
}

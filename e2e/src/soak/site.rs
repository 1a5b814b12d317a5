//! What runs on one node: its containers' devices, and its keeper's daemons.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use oarlock_hardware::{Gpu, Sim};
use serde_json::Value;

use super::history::{Daemons, Fact, History, Start};
use crate::rig::kube::text;
use crate::rig::kubelet::Allocation;
use crate::rig::process::run_with;
use crate::rig::simulated::SimulatedNode;

/// Where one node's programs and files are.
pub struct Site {
    name: String,
    address: String,
    root: PathBuf,
    state: PathBuf,
    sim: Sim,
    gpus: Vec<Gpu>,
    pub history: History,
    sampled: Mutex<Option<Daemons>>,
}

impl Site {
    pub fn of(node: &SimulatedNode, history: &History) -> Self {
        let machine = &node.machine;
        Self {
            name: machine.name.clone(),
            address: machine.hardware.address.to_string(),
            root: machine.root(),
            state: machine.dir.join("state"),
            sim: machine.sim.clone(),
            gpus: machine.hardware.gpus.clone(),
            history: history.clone(),
            sampled: Mutex::default(),
        }
    }

    /// Records the daemons when they have changed, and after each start, so that it is known which ones it began under.
    pub fn sample(&self, start: Option<Fact>) {
        let mut last = self.sampled.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(start) = start {
            self.history.add(start);
            *last = None;
        }
        let now = self.daemons();
        if last.replace(now.clone()).as_ref() != Some(&now) {
            self.history.add(Fact::Daemons(now));
        }
    }

    pub fn start(&self, pod: &kube::api::ObjectMeta, held: &[Allocation]) -> Fact {
        let (channels, gpus): (Vec<_>, Vec<_>) = held
            .iter()
            .partition(|held| held.resource.ends_with("channel"));
        let pipes = gpus
            .iter()
            .flat_map(|held| &held.reply.mounts)
            .find(|mount| ["/mps/pipe", "/tmp/nvidia-mps"].contains(&&*mount.container_path));
        let ask = |pipes: &str| {
            let mut control = Command::new(self.root.join("usr/bin/nvidia-cuda-mps-control"));
            run_with(
                control.env("CUDA_MPS_PIPE_DIRECTORY", pipes),
                "get_default_device_pinned_mem_limit 0\n",
            )
            .unwrap_or_default()
            .trim()
            .to_owned()
        };
        let fabric = || {
            serde_json::from_slice::<Value>(
                &std::fs::read(self.state.join("agent/fabric.json")).unwrap_or_default(),
            )
            .unwrap_or_default()
        };
        Fact::Started(Start {
            pod: pod.uid.clone().unwrap_or_default(),
            namespace: pod.namespace.clone().unwrap_or_default(),
            node: self.name.clone(),
            ids: gpus
                .iter()
                .flat_map(|held| &held.ids)
                .map(|id| self.unit(id))
                .collect(),
            mps_limit: pipes.map(|mount| ask(&mount.host_path)),
            domain: channels
                .first()
                .map(|_| text(&fabric()["data"]["domainUID"]).into()),
        })
    }

    /// A claim's device, under the ID that the device plugin has for the same GPU or share.
    fn unit(&self, id: &str) -> String {
        let name = id.replace("-share-", "::");
        let mut gpus = self.gpus.iter();
        let own = gpus.find_map(|gpu| {
            let rest = name.strip_prefix(&format!("gpu-{}", gpu.minor))?;
            Some(format!("{}{rest}", gpu.uuid))
        });
        own.unwrap_or(name)
    }

    fn daemons(&self) -> Daemons {
        let listed = ask_keeper(&self.state.join("keeper/keeper.sock")).unwrap_or_default();
        let running = listed["body"]["daemons"].as_object().into_iter().flatten();
        let pids: BTreeMap<_, _> = running
            .filter_map(|(name, daemon)| {
                Some((
                    name.trim_start_matches("mps-").to_owned(),
                    daemon["pid"].as_u64()?,
                ))
            })
            .collect();
        let hosts = std::fs::read_to_string(self.state.join("imex/hosts")).unwrap_or_default();
        let slot = hosts
            .lines()
            .filter_map(|line| line.split_once(' '))
            .find(|(address, _)| *address == self.address);
        Daemons {
            node: self.name.clone(),
            slot: slot
                .filter(|_| pids.contains_key("imex"))
                .map(|(_, name)| name.into()),
            pids,
            exclusive_gpus: self
                .gpus
                .iter()
                .filter(|gpu| self.sim.compute_mode(&gpu.uuid) != 0)
                .count(),
        }
    }
}

fn ask_keeper(socket: &Path) -> anyhow::Result<Value> {
    let (mut stream, mut line) = (UnixStream::connect(socket)?, String::new());
    stream.set_read_timeout(Some(Duration::from_secs(20)))?;
    stream.write_all(b"{\"version\":1,\"body\":\"list\"}\n")?;
    BufReader::new(stream).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

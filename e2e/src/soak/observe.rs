//! Turns what the API server, the kubelets and the keepers show into facts.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures::StreamExt;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::watcher::{self, Event};
use oarlock_hardware::{Gpu, Sim};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::history::{Daemons, Domain, Fact, Group, History, Pod, Start};
use crate::rig::RUNTIME;
use crate::rig::kube::{Kube, contains, items, text};
use crate::rig::kubelet::Allocation;
use crate::rig::process::run_with;
use crate::rig::simulated::SimulatedNode;

/// The workload's own notes on its pods.
pub const GANG: &str = "soak.example.com/gang";
pub const MIN: &str = "soak.example.com/min";
pub const COMPLETIONS: &str = "soak.example.com/completions";
pub const ON_LOSS: &str = "soak.example.com/on-loss";
pub const ON_FAULT: &str = "soak.example.com/on-fault";
pub const ONE_RACK: &str = "soak.example.com/one-rack";

/// It goes on until the set is dropped.
pub fn start(kube: &Kube, nodes: &[SimulatedNode], history: &History) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    let kinds = [
        ("", "Pod", "pods", pod as fn(&Value) -> Fact),
        ("oarlock.dev", "ComputeDomain", "computedomains", domain),
        ("oarlock.dev", "PodGroup", "podgroups", |group| {
            Fact::Group(Group {
                uid: field(group, "uid"),
                name: field(group, "name"),
                is_recovering: !["", "Ended"]
                    .contains(&text(&group["status"]["recovery"]["stage"])),
            })
        }),
        ("oarlock.dev", "NodeDevices", "nodedevices", ledger),
    ];
    for (group, kind, plural, read) in kinds {
        let kind = GroupVersionKind::gvk(
            group,
            if group.is_empty() { "v1" } else { "v1alpha1" },
            kind,
        );
        let api = Api::all_with(
            kube.client.clone(),
            &ApiResource::from_gvk_with_plural(&kind, plural),
        );
        tasks.spawn_on(follow(api, read, history.clone()), RUNTIME.handle());
    }
    for node in nodes {
        let site = Arc::new(Site::of(node, history));
        let own = Arc::clone(&site);
        node.kubelet.observe(move |pod, held| match held {
            Some(held) => own.sample(Some(own.start(pod, held))),
            None => own
                .history
                .add(Fact::Stopped(pod.uid.clone().unwrap_or_default())),
        });
        let sample = async move {
            loop {
                let site = Arc::clone(&site);
                _ = tokio::task::spawn_blocking(move || site.sample(None)).await;
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        tasks.spawn_on(sample, RUNTIME.handle());
    }
    tasks
}

async fn follow(api: Api<DynamicObject>, read: fn(&Value) -> Fact, history: History) {
    let (mut events, mut known, mut listed) = (
        watcher::watcher(api, watcher::Config::default()).boxed(),
        HashMap::new(),
        Vec::new(),
    );
    while let Some(event) = events.next().await {
        let gone = match event {
            Ok(Event::Apply(object) | Event::InitApply(object)) => {
                let (uid, fact) = (
                    object.metadata.uid.clone().unwrap_or_default(),
                    read(&json!(object)),
                );
                listed.push(uid.clone());
                if known.insert(uid, fact.clone()).as_ref() != Some(&fact) {
                    history.add(fact);
                }
                continue;
            }
            Ok(Event::Init) => {
                history.add(Fact::Relist);
                listed.clear();
                continue;
            }
            Ok(Event::InitDone) => known
                .keys()
                .filter(|uid| !listed.contains(uid))
                .cloned()
                .collect(),
            Ok(Event::Delete(object)) => Vec::from_iter(object.metadata.uid),
            Err(_) => {
                tokio::time::sleep(Duration::from_millis(200)).await;
                continue;
            }
        };
        for uid in gone {
            known.remove(&uid);
            history.add(Fact::Gone(uid));
        }
    }
}

fn field(object: &Value, name: &str) -> String {
    text(&object["metadata"][name]).into()
}

fn pod(object: &Value) -> Fact {
    let (spec, notes) = (&object["spec"], &object["metadata"]["annotations"]);
    let requests = spec["containers"][0]["resources"]["requests"]
        .as_object()
        .into_iter()
        .flatten();
    Fact::Pod(Pod {
        uid: field(object, "uid"),
        namespace: field(object, "namespace"),
        name: field(object, "name"),
        ours: spec["schedulerName"] == "oarlock",
        gang: text(&notes[GANG]).into(),
        min: text(&notes[MIN]).parse().unwrap_or(1),
        completions: text(&notes[COMPLETIONS]).parse().unwrap_or(0),
        evicts_on_loss: notes[ON_LOSS] == "Evict",
        on_fault: text(&notes[ON_FAULT]).into(),
        one_rack: notes[ONE_RACK] == "true",
        urgent: spec["priority"].as_i64() > Some(0),
        requests: requests
            .filter_map(|(name, amount)| Some((name.clone(), text(amount).parse().ok()?)))
            .collect(),
        node: spec["nodeName"].as_str().map(String::from),
        phase: text(&object["status"]["phase"]).into(),
        terminating: object["metadata"]["deletionTimestamp"].is_string(),
        evicted: contains(
            &object["status"],
            &json!({"conditions": [{"reason": "EvictionByEvictionAPI"}]}),
        ),
    })
}

fn domain(object: &Value) -> Fact {
    let member = |row: &Value| {
        (
            text(&row["name"]).into(),
            text(&row["cliqueID"]).into(),
            row["index"].as_u64().unwrap_or(0),
        )
    };
    Fact::Domain(Domain {
        uid: field(object, "uid"),
        namespace: field(object, "namespace"),
        members: items(&object["status"]["nodes"])
            .iter()
            .map(member)
            .collect(),
    })
}

fn ledger(object: &Value) -> Fact {
    let held = items(&object["status"]["devices"])
        .iter()
        .flat_map(|device| items(&device["allocations"]));
    Fact::Ledger {
        node: field(object, "name"),
        pods: held.map(|held| text(&held["podUID"]).into()).collect(),
    }
}

/// Where one node's programs and files are.
struct Site {
    name: String,
    address: String,
    root: PathBuf,
    state: PathBuf,
    sim: Sim,
    gpus: Vec<Gpu>,
    history: History,
    sampled: Mutex<Option<Daemons>>,
}

impl Site {
    fn of(node: &SimulatedNode, history: &History) -> Self {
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
    fn sample(&self, start: Option<Fact>) {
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

    fn start(&self, pod: &kube::api::ObjectMeta, held: &[Allocation]) -> Fact {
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

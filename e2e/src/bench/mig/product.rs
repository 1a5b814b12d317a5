//! The product's own core as the scheduler, with a stand-in for each node's agent that gives a pod the place in its note.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use k8s_openapi::jiff::Timestamp;
use oarlock_hardware::mig::{PROFILES, Profile};
use serde_json::{Value, json};

use super::{GPU_SLICES, NODE_GPUS, Scheduler, Task, profiles};
use crate::bench::core::Core;
use crate::bench::fleet;

struct Held {
    node: String,
    gpu: String,
    profile: &'static Profile,
    start: u32,
}

pub struct Product {
    core: Core,
    held: BTreeMap<usize, Held>,
    /// The nodes whose status is out of date.
    changed: BTreeSet<String>,
}

fn resource(profile: &Profile) -> String {
    format!("nvidia.com/mig-{}", profile.name.replace('+', "."))
}

/// With leading zeros, since the core orders pods of the same second by their names.
fn name(pod: usize) -> String {
    format!("{pod:06}")
}

impl Product {
    pub fn start(nodes: usize) -> Result<Self> {
        let (mut core, mut changed) = (Core::start()?, BTreeSet::new());
        core.send("skipReports", &Value::Null)?;
        for number in 0..nodes {
            let mut node = fleet::node(number.try_into()?, 0);
            for profile in &PROFILES {
                node["status"]["allocatable"][resource(profile)] =
                    json!((NODE_GPUS * profile.starts.len()).to_string());
            }
            core.send("node", &node)?;
            changed.insert(format!("n{number}"));
        }
        Ok(Self {
            core,
            held: BTreeMap::new(),
            changed,
        })
    }

    fn cut(&self, gpu: &mut Value) {
        let held: Vec<_> = self
            .held
            .iter()
            .filter(|(_, own)| gpu["id"] == own.gpu)
            .collect();
        let (mut described, mut offers, mut withdrawn) = (Vec::new(), Vec::new(), Vec::new());
        for profile in &PROFILES {
            let is_withdrawn = |start: &&u32| {
                let mut others = held
                    .iter()
                    .filter(|(_, own)| (own.profile.id, own.start) != (profile.id, **start));
                others.any(|(_, own)| own.profile.span(own.start) & profile.span(**start) != 0)
            };
            let (gone, left): (Vec<&u32>, Vec<_>) = profile.starts.iter().partition(is_withdrawn);
            withdrawn.extend(
                gone.iter()
                    .map(|start| json!({"profile": profile.id, "start": start})),
            );
            offers.extend(
                (!left.is_empty())
                    .then(|| json!({"resource": resource(profile), "units": left.len()})),
            );
            described.push(json!({
                "id": profile.id, "name": profile.name, "resource": resource(profile), "computeSlices": profile.slices, "memorySlices": profile.size,
                "starts": profile.starts, "most": profile.most, "memoryMiB": 0, "multiprocessors": 0,
            }));
        }
        let allocation = |(pod, own): &(&usize, &Held)| {
            let (pod, instances) = (
                name(**pod),
                [json!({"profile": own.profile.id, "start": own.start})],
            );
            json!({"pod": format!("ns/{pod}"), "podUID": pod, "container": "c", "resource": resource(own.profile), "units": 1, "instances": instances})
        };
        gpu["allocations"] = held.iter().map(allocation).collect();
        (gpu["strategy"], gpu["offers"]) = (json!("MIG"), json!(offers));
        gpu["mig"] = json!({"onDemand": true, "computeSlices": GPU_SLICES, "profiles": described, "withdrawn": withdrawn});
    }

    fn publish(&mut self) -> Result<()> {
        for node in std::mem::take(&mut self.changed) {
            let mut devices = fleet::devices(&node, NODE_GPUS as u64, false);
            devices["status"]["resources"] = PROFILES.iter().map(resource).collect();
            for gpu in devices["status"]["devices"]
                .as_array_mut()
                .into_iter()
                .flatten()
            {
                self.cut(gpu);
            }
            self.core.send("devices", &devices)?;
        }
        Ok(())
    }

    fn admit(&mut self, pod: usize, node: String, id: &str) -> Result<()> {
        let (gpu, slot) = id
            .split_once("::mig-")
            .context("the note names no instance")?;
        let (profile, start) = slot.split_once('-').context("the note names no start")?;
        let (profile, start) = (
            Profile::with_id(profile.parse()?).context("no such profile")?,
            start.parse()?,
        );
        let mut others = self.held.values().filter(|own| own.gpu == gpu);
        ensure!(
            profile.starts.contains(&start)
                && others.all(|own| own.profile.span(own.start) & profile.span(start) == 0),
            "pod {pod} was given {id}, which is not free"
        );
        self.changed.insert(node.clone());
        self.held.insert(
            pod,
            Held {
                node,
                gpu: gpu.into(),
                profile,
                start,
            },
        );
        Ok(())
    }
}

impl Scheduler for Product {
    fn submit(&mut self, pod: usize, task: Task) -> Result<()> {
        let metadata = json!({"namespace": "ns", "name": name(pod), "uid": name(pod), "creationTimestamp": Timestamp::from_second(task.arrives)?});
        let container = json!({"name": "c", "resources": {"requests": {resource(&profiles()[task.profile]): "1"}}});
        let spec = json!({"schedulerName": "oarlock", "containers": [container]});
        self.core
            .send("pod", &json!({"metadata": metadata, "spec": spec}))
    }

    fn remove(&mut self, pod: usize) -> Result<()> {
        self.changed
            .extend(self.held.remove(&pod).map(|own| own.node));
        self.core
            .send("end", &json!({"namespace": "ns", "name": name(pod)}))
    }

    fn start(&mut self, now: i64) -> Result<Vec<usize>> {
        let mut started = Vec::new();
        loop {
            self.publish()?;
            let bound = self.core.run_until(now)?.bound;
            if bound.is_empty() {
                return Ok(started);
            }
            for (pod, node, note) in bound {
                let (pod, id) = (
                    pod.parse()?,
                    note.values().next().context("a pod has no note")?,
                );
                self.admit(pod, node, id)?;
                started.push(pod);
            }
        }
    }
}

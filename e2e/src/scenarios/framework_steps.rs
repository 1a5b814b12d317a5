//! Steps that the frameworks' scenarios share.

use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};

use super::Test;
use super::fixtures::{GPU, pod, same};
use super::steps::{has_had_its_turn, is_bound, name_of};
use crate::rig::frameworks::{Controller, crds};
use crate::rig::kube::{Kind, contains, text};
use crate::rig::simulated::Simulated;
use crate::rig::{source, until};

/// The objects of a file in `config/samples/frameworks`.
pub fn sample(name: &str) -> Result<Vec<Value>> {
    let path = source(&format!("config/samples/frameworks/{name}.yaml"));
    Ok(serde_saphyr::from_multiple(&std::fs::read_to_string(
        path,
    )?)?)
}

/// Its last object, which is the workload.
pub fn workload(name: &str) -> Result<Value> {
    sample(name)?.pop().context("the sample is empty")
}

pub fn list(objects: &[Value]) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string()
}

/// Changes each pod template in the object.
pub fn each_template(object: &mut Value, change: &impl Fn(&mut Value)) {
    if object.pointer("/spec/containers").is_some() {
        return change(object);
    }
    match object {
        Value::Object(fields) => fields
            .values_mut()
            .for_each(|field| each_template(field, change)),
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| each_template(item, change)),
        _ => {}
    }
}

impl Test<'_, Simulated> {
    /// Installs the frameworks' CRDs in the shared cluster, whose operator is running by then.
    pub fn with_frameworks(&self) -> Result<()> {
        static INSTALLED: OnceLock<Result<(), String>> = OnceLock::new();
        let install = || {
            let kube = &self.cluster.control.kube;
            kube.apply(include_str!("../../assets/worker-index.yaml"))?;
            crds::FRAMEWORKS
                .iter()
                .try_for_each(|(kind, name)| crds::install(kube, *kind, name))
        };
        INSTALLED
            .get_or_init(|| install().map_err(|error| format!("{error:#}")))
            .clone()
            .map_err(|error| anyhow!(error))
    }

    /// The object, with its pods kept to this test's nodes.
    pub fn confined(&self, mut object: Value) -> Value {
        let selector = json!({"test": self.kube.namespace});
        each_template(&mut object, &|template| {
            template["spec"]["nodeSelector"] = selector.clone();
        });
        if object["kind"] == "SparkApplication" {
            object["spec"]["nodeSelector"] = selector;
        }
        object
    }

    /// Creates a framework's object, and returns its controller.
    pub fn submit(&self, object: Value) -> Result<Controller<'_>> {
        self.with_frameworks()?;
        let (kind, _) = crds::FRAMEWORKS
            .iter()
            .find(|(_, name)| object["kind"] == *name)
            .context("no such framework")?;
        let controller = Controller::new(&self.kube, *kind, name_of(&object));
        self.kube.create(*kind, &self.confined(object))?;
        Ok(controller)
    }

    /// Waits until so many pods lack room, and fails if any but the `running` ones gets a node meanwhile.
    pub fn expect_no_start(
        &self,
        controller: &Controller,
        waiting: usize,
        running: usize,
    ) -> Result<()> {
        let bound = until(&format!("{waiting} pods that lack room"), || {
            controller.sync()?;
            let pods = self.active()?;
            let bound = pods.iter().filter(|pod| is_bound(pod)).count();
            if bound <= running {
                same(
                    pods.iter()
                        .filter(|pod| has_had_its_turn(pod, "Unschedulable"))
                        .count(),
                    waiting + running,
                )?;
            }
            Ok(bound)
        })?;
        same(bound, running)
    }

    /// Waits until just so many active pods have a node, and returns them.
    pub fn expect_placed(&self, controller: &Controller, count: usize) -> Result<Vec<Value>> {
        until(&format!("{count} pods on nodes"), || {
            controller.sync()?;
            let mut pods = self.active()?;
            pods.retain(is_bound);
            same(pods.len(), count).map(|()| pods)
        })
    }

    /// Plays the kubelets, until so many pods run. A pod whose name has `prepare` succeeds.
    pub fn run_until(&self, controller: Option<&Controller>, count: usize) -> Result<()> {
        until(&format!("{count} pods to run"), || {
            controller.map(Controller::sync).transpose()?;
            let pods = self.active()?;
            for pod in pods
                .iter()
                .filter(|pod| is_bound(pod) && pod["status"]["phase"] == "Pending")
            {
                if name_of(pod).contains("prepare") {
                    self.set_phase(name_of(pod), "Succeeded")?;
                } else {
                    self.set_ready(name_of(pod))?;
                }
            }
            same(
                pods.iter()
                    .filter(|pod| pod["status"]["phase"] == "Running")
                    .count(),
                count,
            )
        })
    }

    /// A pod that asks for so many GPUs does not get them, although no pod on a node has them.
    pub fn expect_held(&self, gpus: u32) -> Result<()> {
        self.add(pod("intruder", &json!({GPU: gpus})))?;
        self.expect_turn("intruder")?;
        ensure!(
            !is_bound(&self.kube.get(Kind::Pod, "intruder")?),
            "a newcomer took the room"
        );
        Ok(())
    }

    /// Waits until one of the namespace's gangs matches.
    pub fn expect_gang(&self, pattern: &Value) -> Result<Value> {
        until(&format!("a gang that matches {pattern}"), || {
            let gangs = self.kube.list(Kind::Gang)?;
            gangs
                .iter()
                .find(|gang| contains(gang, pattern))
                .cloned()
                .with_context(|| format!("there are {}", json!(gangs)))
        })
    }

    pub fn rack_of(&self, pod: &Value) -> Result<String> {
        let node = self.kube.get(Kind::Node, text(&pod["spec"]["nodeName"]))?;
        Ok(text(&node["metadata"]["labels"]["rack"]).into())
    }

    /// The JSON report of `oarlock capacity`.
    pub fn capacity(&self, objects: &[Value]) -> Result<Value> {
        let objects: Vec<Value> = objects
            .iter()
            .map(|object| self.confined(object.clone()))
            .collect();
        let words = format!("capacity -f - -o json -n {}", self.kube.namespace);
        Ok(serde_json::from_str(
            &self
                .kube
                .oarlock(&words, &list(&objects))?
                .expect(0, &[])?
                .stdout,
        )?)
    }

    /// Returns once the quota is in force.
    pub fn add_quota(&self, hard: &Value) -> Result<()> {
        let quotas = Kind::Other("api/v1", "resourcequotas");
        self.kube.create(
            quotas,
            &json!({"metadata": {"name": "team"}, "spec": {"hard": hard}}),
        )?;
        self.kube
            .expect(
                quotas,
                "team",
                &json!({"status": {"hard": hard, "used": {}}}),
            )
            .map(drop)
    }
}

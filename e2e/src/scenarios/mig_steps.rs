//! The steps that the scenarios of MIG share.

use anyhow::{Context, Result, ensure};
use oarlock_hardware::Hardware;
use oarlock_hardware::mig::{Instance, capability};
use serde_json::{Value, json};

use super::Test;
use super::fixtures::pod;
use crate::rig::kube::{Kind, condition, items, text};
use crate::rig::machine::Machine;
use crate::rig::simulated::{Simulated, SimulatedNode};

pub const G1: &str = "nvidia.com/mig-1g.10gb";
pub const G2: &str = "nvidia.com/mig-2g.20gb";
pub const G3: &str = "nvidia.com/mig-3g.40gb";
pub const G4: &str = "nvidia.com/mig-4g.40gb";
pub const G7: &str = "nvidia.com/mig-7g.80gb";

/// NVML's ID of a profile, and a start.
pub type Slot = (u32, u32);

pub fn layout(profiles: &Value) -> Value {
    json!([{"strategy": "MIG", "mig": {"profiles": profiles}}])
}

pub fn on_demand() -> Value {
    json!([{"strategy": "MIG", "mig": {"onDemand": true}}])
}

impl Machine {
    pub fn instances(&self, gpu: usize) -> Result<Vec<Instance>> {
        Ok(self.sim.mig(&self.hardware.gpus[gpu])?.instances)
    }

    pub fn slots(&self, gpu: usize) -> Result<Vec<Slot>> {
        let instances = self.instances(gpu)?;
        Ok(instances
            .iter()
            .map(|own| (own.profile, own.start))
            .collect())
    }

    pub fn is_in_mig_mode(&self, gpu: usize) -> Result<bool> {
        Ok(self.sim.mig(&self.hardware.gpus[gpu])?.is_enabled)
    }

    pub fn cut(&self, gpu: usize, (profile, start): Slot) -> Result<String> {
        self.sim.cut(&self.hardware.gpus[gpu], profile, start)
    }

    /// The one instance, with its GPU, whose two device nodes are among these paths.
    pub fn instance_behind(&self, paths: &[&str]) -> Result<(usize, Instance)> {
        let mut found = Vec::new();
        for (index, gpu) in self.hardware.gpus.iter().enumerate() {
            for instance in self.instances(index)? {
                let first = capability(gpu.minor, instance.id);
                let nodes =
                    [first, first + 1].map(|minor| format!("/dev/nvidia-caps/nvidia-cap{minor}"));
                let mut needed = nodes
                    .into_iter()
                    .chain([format!("/dev/nvidia{}", gpu.minor)]);
                if needed.all(|path| paths.contains(&&*path)) {
                    found.push((index, instance));
                }
            }
        }
        ensure!(found.len() == 1, "{paths:?} lead to {found:?}");
        Ok(found.remove(0))
    }
}

impl Test<'_, Simulated> {
    /// A node whose GPUs start in MIG mode, with these instances on each. Oarlock has not been started.
    pub fn cut_node(&self, gpus: &[&[Slot]]) -> Result<SimulatedNode> {
        let count = gpus.len().try_into()?;
        let node = self.bare_node("n", |address| {
            let mut hardware = Hardware::new(address, count, None, 0);
            for (gpu, slots) in hardware.gpus.iter_mut().zip(gpus) {
                gpu.mig = !slots.is_empty();
            }
            hardware
        })?;
        for (index, slots) in gpus.iter().enumerate() {
            slots
                .iter()
                .try_for_each(|slot| node.machine.cut(index, *slot).map(drop))?;
        }
        Ok(node)
    }

    /// A serving node with so many H100s, under these rules.
    pub fn mig_node(&self, gpus: u8, rules: &Value) -> Result<SimulatedNode> {
        let mut node = self.bare_node("n", |address| Hardware::new(address, gpus, None, 0))?;
        node.boot()?;
        node.expect_ready()?;
        self.share_on(node.name(), rules)?;
        self.expect_shared()?;
        Ok(node)
    }

    /// The instance, with its GPU, that the container's UUID or CDI name leads to now.
    pub fn instance_of(
        &self,
        node: &SimulatedNode,
        pod: &str,
        container: &str,
    ) -> Result<(usize, Instance)> {
        let report = self.report(pod, container)?;
        let uuid = report.get("NVIDIA_VISIBLE_DEVICES");
        for gpu in 0..node.machine.hardware.gpus.len() {
            let mut instances = node.machine.instances(gpu)?.into_iter();
            if let Some(own) = instances.find(|own| uuid.starts_with("MIG-") && own.uuid() == uuid)
            {
                return Ok((gpu, own));
            }
        }
        let mut words = report.0.split_whitespace();
        let name = words.find_map(|word| word.strip_prefix("oarlock.dev/mig="));
        let name = name.with_context(|| format!("{pod} has no instance: {}", report.0))?;
        let spec: Value = serde_json::from_slice(&std::fs::read(
            node.machine.dir.join("cdi/oarlock-mig.json"),
        )?)?;
        ensure!(
            spec["containerEdits"]["mounts"]
                .to_string()
                .contains("libcuda"),
            "the spec has no driver: {spec}"
        );
        let named = items(&spec["devices"])
            .iter()
            .find(|own| own["name"] == name);
        let nodes =
            items(&named.context("its name is not in the spec")?["containerEdits"]["deviceNodes"]);
        let paths: Vec<&str> = nodes.iter().map(|own| text(&own["path"])).collect();
        node.machine.instance_behind(&paths)
    }

    /// Adds a pod that asks for one of the resource, and waits until it runs.
    pub fn run_on_instance(
        &self,
        node: &SimulatedNode,
        name: &str,
        resource: &str,
    ) -> Result<(usize, Instance)> {
        self.add(pod(name, &json!({resource: 1})))?;
        self.expect_phase(name, "Running")?;
        self.instance_of(node, name, "main")
    }

    pub fn expect_refusal(&self, reason: &str, message: &str) -> Result<()> {
        let pattern = condition("Ready", false, reason, message);
        self.kube
            .expect(Kind::Policy, &self.kube.namespace, &pattern)
            .map(drop)
    }
}

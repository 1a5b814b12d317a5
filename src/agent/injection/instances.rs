//! Gives each MIG instance a CDI name that depends only on its place. The kubelet gets the name before an instance is
//! cut on demand, and replays it after a reboot, when the instance may have another UUID and other device nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Context;
use serde_json::{Map, Value, json};

use super::spec::{DeviceNode, Edits, SpecDevice};
use super::{Candidate, ClaimInjection, Injections, cdi};
use crate::agent::{Agent, fabric, store};
use crate::api::condition::Reason;
use crate::api::mig::Slot;
use crate::api::node_devices::Vendor;
use crate::keeper::protocol::Absent;
use crate::vendors;
use crate::vendors::injection::{Binding, CDI_VERSION, ContainerRuntime, Method};
use crate::vendors::mig::MigDevice;
use crate::vendors::options::Injection;

const KIND: &str = "oarlock.dev/mig";
const FILE: &str = "oarlock-mig.json";
pub const CAPABILITY_PREFIX: &str = "/dev/nvidia-caps/nvidia-cap";

pub fn name(gpu: &str, slot: Slot) -> String {
    format!("{KIND}={}", slot.id_on(gpu))
}

#[derive(Clone, Default, PartialEq)]
pub struct InstanceNames {
    /// The GPUs that were looked at as being in MIG mode.
    pub gpus: BTreeSet<String>,
    /// What each ID's name leads to.
    pub devices: BTreeMap<String, MigDevice>,
    pub problem: Option<String>,
}

/// What a GPU in MIG mode has to name.
#[derive(PartialEq)]
pub struct Instances {
    pub all: Vec<(Slot, MigDevice)>,
    pub is_on_demand: bool,
    pub is_surveyed: bool,
}

/// The names from before this start must go on resolving until their GPU's instances have been read.
fn unsurveyed_names(file: &Path, gpus: &[&Candidate]) -> Vec<Value> {
    let unsurveyed: BTreeSet<&str> = gpus
        .iter()
        .filter(|gpu| gpu.mig.as_ref().is_some_and(|own| !own.is_surveyed))
        .map(|gpu| gpu.device.id.as_str())
        .collect();
    if unsurveyed.is_empty() {
        return Vec::new();
    }
    let earlier =
        read(file).and_then(|mut spec| serde_json::from_value(spec.remove("devices")?).ok());
    let mut devices: Vec<Value> = earlier.unwrap_or_default();
    devices.retain(|own| {
        own["name"]
            .as_str()
            .and_then(Slot::in_id)
            .is_some_and(|(gpu, _)| unsurveyed.contains(gpu))
    });
    devices
}

fn read(file: &Path) -> Option<Map<String, Value>> {
    serde_json::from_slice(&std::fs::read(file).ok()?).ok()
}

fn has_device_nodes(agent: &Agent, gpu: &Candidate) -> bool {
    let root = agent.options.node.host.nvidia_devices();
    let instances = gpu.mig.iter().flat_map(|own| &own.all);
    let mut minors = instances.flat_map(|(_, own)| own.capabilities);
    minors.all(|minor| root.has(format!("{CAPABILITY_PREFIX}{minor}")))
}

#[derive(Default)]
pub struct InstanceSpec {
    /// The toolkit's spec, for the driver's libraries and hooks. It is slow to make, and no cut changes those.
    toolkits: Option<Map<String, Value>>,
}

impl InstanceSpec {
    async fn common(&mut self, agent: &Agent, mounts: bool) -> anyhow::Result<Map<String, Value>> {
        let (options, backend) = (&agent.options.node, vendors::of(Vendor::Nvidia));
        if mounts {
            let mut edits = Edits::from(backend.edits(options, Method::Mounts, &[], false));
            edits.env.clear();
            let fields = [
                ("cdiVersion", json!(CDI_VERSION)),
                ("containerEdits", json!(edits)),
            ];
            return Ok(fields
                .into_iter()
                .map(|(name, own)| (name.into(), own))
                .collect());
        }
        let file = options.cdi_dir.join(FILE);
        let is_sound = cdi::names_in(options, &file, KIND)
            .values()
            .all(Result::is_ok);
        let spec = match self.toolkits.take().filter(|_| is_sound) {
            Some(spec) => spec,
            // One lost GPU can make the toolkit fail, while what it said before this start still holds.
            None => cdi::toolkits_spec(agent, backend)
                .await
                .or_else(|error| read(&file).filter(|_| is_sound).ok_or(error))?,
        };
        Ok(self.toolkits.insert(spec).clone())
    }

    /// Returns what the names lead to.
    async fn keep(
        &mut self,
        agent: &Agent,
        gpus: &[&Candidate],
        mounts: bool,
    ) -> anyhow::Result<BTreeMap<String, MigDevice>> {
        let options = &agent.options.node;
        let file = options.cdi_dir.join(FILE);
        let (mut named, mut devices) = (BTreeMap::new(), unsurveyed_names(&file, gpus));
        for Candidate {
            device: gpu, mig, ..
        } in gpus
        {
            let Some(mig) = mig.as_ref().filter(|own| !own.all.is_empty()) else {
                continue;
            };
            let major = fabric::capability_major(options)?;
            for (slot, own) in &mig.all {
                let parent = Binding::of(
                    &options.host.nvidia_devices(),
                    &format!("/dev/nvidia{}", gpu.minor),
                );
                let access = own
                    .capabilities
                    .map(|minor| DeviceNode::numbered(CAPABILITY_PREFIX, major, minor));
                let device = SpecDevice {
                    name: slot.id_on(&gpu.id),
                    container_edits: Edits {
                        device_nodes: [parent.into()].into_iter().chain(access).collect(),
                        ..Edits::default()
                    },
                };
                devices.push(json!(device));
                named.insert(slot.id_on(&gpu.id), own.clone());
            }
        }
        if devices.is_empty() {
            return store::remove(&file).map(|()| named);
        }
        let mut spec = self
            .common(agent, mounts)
            .await
            .context("no CDI spec could be written for the MIG instances")?;
        spec.insert("kind".into(), json!(KIND));
        spec.insert("devices".into(), json!(devices));
        cdi::write(&file, &spec.into()).map(|()| named)
    }

    /// Finds the methods that work for each GPU in MIG mode. `Cdi` stands for the names here, and the others give a
    /// container its instance's UUID.
    pub(super) async fn settle(
        &mut self,
        agent: &Agent,
        methods: &Result<Vec<Method>, String>,
        runtime: Option<&ContainerRuntime>,
        gpus: &[&Candidate],
        claims: &mut ClaimInjection,
    ) -> Injections {
        let setting = agent.options.node.injection;
        let has_cdi = claims.is_possible == Some(true) || setting == Injection::Cdi;
        // A runtime that does not describe itself may ignore CDI names, so they are used there only for want of a UUID.
        let is_sure = runtime.is_some()
            || methods
                .as_ref()
                .is_ok_and(|all| all.contains(&Method::Cdi) || all.contains(&Method::Mounts));
        let is_on_demand = |gpu: &Candidate| gpu.mig.as_ref().is_some_and(|own| own.is_on_demand);
        let goes_by_name = |gpu: &Candidate| {
            has_cdi && setting != Injection::Env && (is_sure || is_on_demand(gpu))
        };
        let is_named = |gpu: &&Candidate| {
            goes_by_name(gpu) || (has_cdi && (gpu.is_for_claims || gpu.is_held_by_name))
        };
        let named: Vec<&Candidate> = gpus.iter().copied().filter(is_named).collect();
        let mounts = methods
            .as_ref()
            .is_ok_and(|all| all.first() == Some(&Method::Mounts));
        let written = self.keep(agent, &named, mounts).await;
        // A keeper that has yet to start is no reason to settle for less.
        let is_early = written.as_ref().is_err_and(anyhow::Error::is::<Absent>);
        let problem = written.as_ref().err().map(|error| format!("{error:#}"));
        let mut injections = Injections::new();
        for gpu in gpus {
            let id = &gpu.device.id;
            if gpu.is_for_claims && has_cdi {
                claims
                    .methods
                    .insert(id.clone(), problem.clone().map_or(Ok(Method::Cdi), Err));
            }
            let mut others = methods.clone().unwrap_or_default();
            others.retain(|method| match method {
                _ if is_on_demand(gpu) || is_early => false,
                Method::Cdi => false,
                Method::Mounts => has_device_nodes(agent, gpu),
                Method::Env => true,
            });
            let working = match (methods, &problem) {
                (Err(why), _) => Err(Reason::NoInjection.because(why)),
                (_, None) if goes_by_name(gpu) => Ok(vec![Method::Cdi]),
                _ if !others.is_empty() => Ok(others),
                (_, Some(why)) => Err(Reason::CdiUnresolved.because(why)),
                (_, None) => Err(Reason::NoInjection.because(
                    "an instance that is cut on demand, or has no nodes in /dev/nvidia-caps, reaches its container only through CDI: set enable_cdi in containerd, and do not set the injection to env",
                )),
            };
            injections.insert(id.clone(), working);
        }
        claims.instances = InstanceNames {
            gpus: injections.keys().cloned().collect(),
            devices: written.unwrap_or_default(),
            problem,
        };
        injections
    }
}

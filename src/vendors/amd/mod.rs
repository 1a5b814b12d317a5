//! AMD's GPUs. The images bring ROCm, so a container needs device nodes and nothing else.

mod driver;
mod errors;
mod labels;
mod topology;

use std::path::Path;
use std::sync::Arc;

use itertools::Itertools;
use serde_json::json;

use super::injection::{
    Binding, CDI_VERSION, CdiSource, ContainerRuntime, Edits, Method, cdi_edits,
};
use super::options::{AmdNaming, NodeOptions};
use super::{Backend, Device, Driver, Findings};
use crate::api::names::resource;
use crate::api::node_devices::{DeviceStatus, NodeDevicesStatus};

/// One for the node. The render nodes decide which GPUs it reaches.
const KFD: &str = "/dev/kfd";

pub struct Amd;

/// A GPU is named by its PCI address, and its further partitions by their platform devices.
pub fn is_id(id: &str) -> bool {
    let is_address = id.matches(':').count() == 2
        && id.contains('.')
        && id
            .chars()
            .all(|c| c.is_ascii_hexdigit() || ":.".contains(c));
    is_address || id.starts_with(topology::PARTITION_PREFIX)
}

fn device_nodes(gpu: &Device) -> impl Iterator<Item = String> {
    let card = gpu.card.map(|number| format!("/dev/dri/card{number}"));
    card.into_iter()
        .chain([format!("/dev/dri/renderD{}", gpu.minor)])
}

impl Backend for Amd {
    fn noun(&self) -> &'static str {
        "AMD GPU"
    }

    fn node_prefix(&self) -> &'static str {
        KFD
    }

    fn load(&self, options: &NodeOptions) -> Result<Option<Arc<dyn Driver>>, String> {
        Ok(driver::Gpus::load(options).map(|driver| Arc::new(driver) as _))
    }

    fn methods(
        &self,
        _options: &NodeOptions,
        _runtime: Option<&ContainerRuntime>,
    ) -> Result<Vec<Method>, String> {
        Ok(vec![Method::Env])
    }

    fn runtime_word(&self) -> &'static str {
        "amd"
    }

    fn edits(&self, options: &NodeOptions, method: Method, gpus: &[Device], _all: bool) -> Edits {
        if method == Method::Cdi {
            return Edits::default();
        }
        let paths = [KFD.into()]
            .into_iter()
            .chain(gpus.iter().flat_map(device_nodes));
        Edits {
            device_nodes: paths
                .map(|path| Binding::of(&options.host.root(), &path))
                .collect(),
            ..Edits::default()
        }
    }

    fn cdi_kind<'a>(&self, _options: &'a NodeOptions) -> &'a str {
        resource::AMD_GPU
    }

    fn cdi_file(&self) -> &'static str {
        "oarlock-amd.json"
    }

    fn cdi_source(&self, options: &NodeOptions, gpus: &[&Device], _output: &Path) -> CdiSource {
        let device =
            |gpu: &&Device| json!({"name": gpu.id, "containerEdits": cdi_edits(device_nodes(gpu))});
        CdiSource::Spec(json!({
            "cdiVersion": CDI_VERSION,
            "kind": self.cdi_kind(options),
            "devices": gpus.iter().map(device).collect_vec(),
            "containerEdits": cdi_edits([KFD.into()]),
        }))
    }

    fn labels(
        &self,
        _first: &DeviceStatus,
        gpus: &[&DeviceStatus],
        _status: &NodeDevicesStatus,
    ) -> Vec<(String, String)> {
        labels::of(gpus)
    }

    /// It names each socket after a resource, as in `amd.com_gpu`.
    fn is_own_plugin(&self, socket: &str) -> bool {
        resource::is_amd_gpu(&socket.replacen('_', "/", 1))
    }

    fn link_name(&self, links: usize) -> String {
        if links > 1 { "same" } else { "xgmi" }.into()
    }

    fn examine(
        &self,
        options: &NodeOptions,
        gpus: &[Device],
        _runtime: Option<&ContainerRuntime>,
        findings: &mut Findings,
    ) {
        if !options.host.root().has(KFD) {
            findings.fix(format!(
                "{KFD} is missing, so no container with an AMD GPU can start. Load amdgpu again."
            ));
        }
        let modes = gpus
            .iter()
            .map(|gpu| gpu.amd.as_ref()?.partition_mode.as_ref());
        if options.amd_naming == AmdNaming::Single && !modes.into_iter().all_equal() {
            findings.fix("The AMD GPUs are partitioned differently, so one amd.com/gpu is not like another. Set OARLOCK_AMD_NAMING=mixed.");
        }
    }
}

//! NVIDIA's GPUs.

mod doctor;
mod driver;
mod injection;
mod labels;
mod mig;
mod profile;
mod traits;
mod usage;
mod xids;

use std::path::Path;
use std::sync::Arc;

use super::injection::{CdiSource, ContainerRuntime, Edits, Method};
use super::options::{HealthOptions, NodeOptions};
use super::{Backend, Device, Driver, Fault, Findings};
use crate::api::node_devices::{DeviceStatus, NodeDevicesStatus};
use crate::host::Root;
use crate::model::Labels;

pub struct Nvidia;

impl Backend for Nvidia {
    fn noun(&self) -> &'static str {
        "GPU"
    }

    fn node_prefix(&self) -> &'static str {
        "/dev/nvidia"
    }

    fn driver_root(&self, options: &NodeOptions) -> Root {
        options.host.driver()
    }

    fn load(&self, options: &NodeOptions) -> Result<Option<Arc<dyn Driver>>, String> {
        Ok(driver::Gpus::load(options)?.map(|driver| Arc::new(driver) as _))
    }

    fn judge_event(&self, xid: u64, options: &HealthOptions) -> Option<Fault> {
        let severity = xids::severity(xid, options);
        let fatal = severity == xids::Severity::Fatal;
        (severity != xids::Severity::Harmless)
            .then(|| Fault::new(&format!("Xid{xid}"), &format!("XID {xid}"), fatal))
    }

    fn is_fatal_event(&self, reason: &str) -> bool {
        let xid = reason.strip_prefix("Xid").and_then(|xid| xid.parse().ok());
        xid.is_some_and(xids::needs_a_reset)
    }

    fn methods(
        &self,
        options: &NodeOptions,
        runtime: Option<&ContainerRuntime>,
    ) -> Result<Vec<Method>, String> {
        profile::Profile::find(options, runtime).methods()
    }

    fn runtime_word(&self) -> &'static str {
        "nvidia"
    }

    fn edits(&self, options: &NodeOptions, method: Method, gpus: &[Device], _all: bool) -> Edits {
        injection::edits(&options.host, method, gpus)
    }

    fn cdi_kind<'a>(&self, options: &'a NodeOptions) -> &'a str {
        &options.nvidia_cdi_kind
    }

    fn cdi_file(&self) -> &'static str {
        "oarlock-nvidia.json"
    }

    fn cdi_source(&self, options: &NodeOptions, _gpus: &[&Device], output: &Path) -> CdiSource {
        let host = &options.host;
        if injection::has_control_nodes(host) {
            CdiSource::Program(injection::generate_spec(host, output))
        } else {
            CdiSource::Unprepared {
                call: injection::make_control_nodes(host),
                missing: "/dev/nvidia-uvm",
            }
        }
    }

    fn labels(
        &self,
        first: &DeviceStatus,
        gpus: &[&DeviceStatus],
        status: &NodeDevicesStatus,
    ) -> Vec<(String, String)> {
        labels::of(first, gpus, status).into_iter().collect()
    }

    /// The GPU Operator's upgrade controller sets the first before it restarts the driver's pod. That pod sets the others
    /// just before it unloads the module, also where there is no such controller.
    fn upgrade_label(&self, labels: &Labels) -> Option<&'static str> {
        const PAUSED: &str = "paused-for-driver-upgrade";
        let signs = [
            (
                "nvidia.com/gpu-driver-upgrade-state",
                "pod-restart-required",
            ),
            ("nvidia.com/gpu.deploy.client", PAUSED),
            ("nvidia.com/gpu.deploy.operator-validator", PAUSED),
        ];
        let is_set = |(key, sign): &(&str, &str)| {
            labels.get(*key).is_some_and(|value| value.ends_with(sign))
        };
        signs.into_iter().find(is_set).map(|(key, _)| key)
    }

    fn is_own_plugin(&self, socket: &str) -> bool {
        socket.starts_with("nvidia-gpu")
            || socket.starts_with("nvidia-mig-")
            || socket == "nvidia.sock"
    }

    fn link_name(&self, links: usize) -> String {
        format!("NV{links}")
    }

    fn examine(
        &self,
        options: &NodeOptions,
        gpus: &[Device],
        runtime: Option<&ContainerRuntime>,
        findings: &mut Findings,
    ) {
        doctor::examine(options, gpus, runtime, findings);
    }
}

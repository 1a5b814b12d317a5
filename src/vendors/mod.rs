//! All that differs by vendor, behind one trait. A new vendor is a variant of `Vendor`, and a folder here.

mod amd;
mod config;
mod device;
mod findings;
mod gaudi;
pub mod injection;
pub mod mig;
mod nvidia;
pub mod options;
mod sysfs;

use std::path::Path;
use std::sync::Arc;

pub use self::device::{
    Clique, ComputeMode, Device, Driver, Events, Fault, Symptom, Usage, node_clique,
};
pub use self::findings::Findings;
use self::injection::{CdiSource, ContainerRuntime, Edits, Method};
use self::options::{HealthOptions, NodeOptions};
use crate::api::node_devices::{DeviceStatus, NodeDevicesStatus, Vendor};
use crate::host::Root;
use crate::model::Labels;

/// Each method that takes devices is given only this vendor's.
pub trait Backend: Sync {
    /// What one device is called, such as "GPU".
    fn noun(&self) -> &'static str;

    /// What the paths of its device nodes start with.
    fn node_prefix(&self) -> &'static str;

    /// Where the vendor's driver is installed.
    fn driver_root(&self, options: &NodeOptions) -> Root {
        options.host.root()
    }

    /// `None` when the node has no sign of this vendor.
    fn load(&self, options: &NodeOptions) -> Result<Option<Arc<dyn Driver>>, String>;

    /// What one of the driver's numbered events says of its device. `None` when it is harmless.
    fn judge_event(&self, _code: u64, _options: &HealthOptions) -> Option<Fault> {
        None
    }

    /// The same, for a device's `reason` and with the default settings.
    fn is_fatal_event(&self, _reason: &str) -> bool {
        false
    }

    /// The methods of injection that can work on this node, best first, or why none can.
    /// `runtime` is absent where the container runtime does not describe itself.
    fn methods(
        &self,
        options: &NodeOptions,
        runtime: Option<&ContainerRuntime>,
    ) -> Result<Vec<Method>, String>;

    /// A word in the names of the runtime classes that lead to the vendor's own runtime.
    fn runtime_word(&self) -> &'static str;

    /// What a container is given for these devices, but for their CDI names. With `all`, the node has no others.
    fn edits(&self, options: &NodeOptions, method: Method, devices: &[Device], all: bool) -> Edits;

    /// The CDI kind under which the devices are named by their IDs.
    fn cdi_kind<'a>(&self, options: &'a NodeOptions) -> &'a str;

    /// The name of the CDI spec that Oarlock writes.
    fn cdi_file(&self) -> &'static str;

    /// Where that spec comes from. A program is to write it to `output`.
    fn cdi_source(&self, options: &NodeOptions, devices: &[&Device], output: &Path) -> CdiSource;

    /// The Node labels that describe the devices. `first` is the first that has answered.
    fn labels(
        &self,
        first: &DeviceStatus,
        devices: &[&DeviceStatus],
        status: &NodeDevicesStatus,
    ) -> Vec<(String, String)>;

    /// The Node's label by which the vendor's operator says that it is replacing the driver, if there is one.
    fn upgrade_label(&self, _labels: &Labels) -> Option<&'static str> {
        None
    }

    /// Whether a socket in the kubelet's folder has a name that the vendor's own plugin uses.
    fn is_own_plugin(&self, socket: &str) -> bool;

    /// What the doctor calls so many direct links between two devices.
    fn link_name(&self, links: usize) -> String;

    /// The doctor's look at the vendor's software.
    fn examine(
        &self,
        options: &NodeOptions,
        devices: &[Device],
        runtime: Option<&ContainerRuntime>,
        findings: &mut Findings,
    );
}

pub fn of(vendor: Vendor) -> &'static dyn Backend {
    match vendor {
        Vendor::Nvidia => &nvidia::Nvidia,
        Vendor::Intel => &gaudi::Gaudi,
        Vendor::Amd => &amd::Amd,
    }
}

/// The vendor of a device of which nothing else is known.
pub fn of_id(id: &str) -> Vendor {
    if id.starts_with("GPU-") {
        Vendor::Nvidia
    } else if amd::is_id(id) {
        Vendor::Amd
    } else {
        Vendor::Intel
    }
}

/// Whether an unhealthy device stays so until it is reset or cleared. An earlier release's agent gives only a reason.
pub fn is_fatal(device: &DeviceStatus) -> bool {
    device.fatal.unwrap_or_else(|| {
        let reason = device.reason.as_deref().unwrap_or_default();
        ["DeviceLost", "UncorrectableEcc"].contains(&reason)
            || of(device.vendor).is_fatal_event(reason)
    })
}

//! The terms in which a vendor says how its devices get into a container.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::Device;
pub use crate::api::node_devices::InjectionMethod as Method;
use crate::host::Root;
use crate::keeper::protocol::Call;

/// Of the CDI specs that Oarlock writes.
pub const CDI_VERSION: &str = "0.5.0";

/// The `containerEdits` that give these device nodes.
pub fn cdi_edits(paths: impl IntoIterator<Item = String>) -> Value {
    let node = |path| json!({"path": path, "permissions": "rw"});
    json!({"deviceNodes": paths.into_iter().map(node).collect::<Vec<_>>()})
}

/// What the node's container runtime says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContainerRuntime {
    /// For pods that name no runtime class.
    pub default: Handler,
    pub others: Vec<Handler>,
    /// It reads the specs in the folder that the agent writes to.
    pub has_cdi: bool,
}

/// The program that starts the containers of one runtime class.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Handler {
    pub name: String,
    /// Empty for the runtime's own choice.
    pub program: PathBuf,
}

impl Handler {
    pub fn is_named(&self, word: &str) -> bool {
        self.name.contains(word) || self.program.to_string_lossy().contains(word)
    }

    /// It adds nothing to a container. Any other program may be a wrapper that runs a vendor's hook.
    pub fn is_plain(&self) -> bool {
        let mut program = self.program.file_name().into_iter();
        program.all(|name| name == "runc" || name == "crun")
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Edits {
    pub variables: BTreeMap<&'static str, String>,
    pub device_nodes: Vec<Binding>,
    /// Read-only.
    pub mounts: Vec<Binding>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Binding {
    pub on_host: PathBuf,
    pub in_container: String,
}

impl Binding {
    /// A file of `root`, at the same path in the container.
    pub fn of(root: &Root, path: &str) -> Self {
        Self::at(&root.host_path(path), path)
    }

    pub fn at(on_host: &Path, in_container: &str) -> Self {
        Self {
            on_host: on_host.into(),
            in_container: in_container.into(),
        }
    }
}

pub enum CdiSource {
    Spec(serde_json::Value),
    /// The vendor's tool writes one for all the devices.
    Program(Call),
    /// The tool would leave out something that this call must make first.
    Unprepared {
        call: Call,
        missing: &'static str,
    },
}

/// One value for each device, with commas.
pub fn joined(devices: &[Device], value: impl Fn(&Device) -> String) -> String {
    devices.iter().map(value).collect::<Vec<_>>().join(",")
}

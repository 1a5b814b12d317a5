//! The parts of a CDI spec that Oarlock writes itself.

use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::vendors::injection as vendor;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SpecDevice {
    pub name: String,
    pub container_edits: Edits,
}

#[derive(Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Edits {
    pub env: Vec<String>,
    pub device_nodes: Vec<DeviceNode>,
    pub mounts: Vec<Mount>,
    /// Names from other specs, which go with these edits.
    #[serde(skip)]
    pub names: Vec<String>,
}

#[derive(PartialEq, Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
pub enum DeviceNode {
    OfHost {
        path: String,
        host_path: PathBuf,
    },
    /// The runtime makes it, so the host needs none.
    New {
        path: String,
        r#type: char,
        major: u32,
        minor: u32,
        file_mode: u32,
    },
}

#[derive(PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    host_path: PathBuf,
    container_path: String,
    options: [&'static str; 4],
}

pub fn mount(host: &Path, container: &str, access: &'static str) -> Mount {
    Mount {
        host_path: host.into(),
        container_path: container.into(),
        options: [access, "nosuid", "nodev", "bind"],
    }
}

impl DeviceNode {
    /// The character device whose path is the prefix and its minor number.
    pub fn numbered(prefix: &str, major: u32, minor: u32) -> Self {
        Self::New {
            path: format!("{prefix}{minor}"),
            r#type: 'c',
            major,
            minor,
            file_mode: 0o666,
        }
    }
}

impl From<vendor::Binding> for DeviceNode {
    fn from(node: vendor::Binding) -> Self {
        Self::OfHost {
            path: node.in_container,
            host_path: node.on_host,
        }
    }
}

impl From<vendor::Edits> for Edits {
    fn from(own: vendor::Edits) -> Self {
        let (variables, mounts) = (own.variables.iter(), own.mounts.iter());
        Self {
            env: variables
                .map(|(name, value)| format!("{name}={value}"))
                .collect(),
            mounts: mounts
                .map(|own| mount(&own.on_host, &own.in_container, "ro"))
                .collect(),
            device_nodes: own.device_nodes.into_iter().map(Into::into).collect(),
            names: Vec::new(),
        }
    }
}

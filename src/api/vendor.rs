//! The makers of accelerators, and what a node's status says of one maker's devices only.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::names::resource;

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    #[default]
    Nvidia,
    Intel,
    Amd,
}

impl Vendor {
    pub const ALL: [Self; 3] = [Self::Nvidia, Self::Intel, Self::Amd];

    /// The vendor whose whole devices this resource is.
    pub fn of_whole(name: &str) -> Option<Self> {
        match name {
            resource::GPU => Some(Self::Nvidia),
            resource::GAUDI => Some(Self::Intel),
            _ => resource::is_amd_gpu(name).then_some(Self::Amd),
        }
    }

    /// The usual one.
    pub fn whole_resource(self) -> &'static str {
        match self {
            Self::Nvidia => resource::GPU,
            Self::Intel => resource::GAUDI,
            Self::Amd => resource::AMD_GPU,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AmdTraits {
    /// The address of the GPU, which all its partitions have.
    pub pci_address: String,
    /// Its PCI device ID, such as 74a1.
    pub device_id: String,
    /// Its instruction set as the driver numbers it: 90402 is gfx942. It is 0 on old kernels.
    pub gfx_target: u64,
    /// How many SIMD units it has.
    pub simds: u64,
    /// How many compute units it has.
    pub compute_units: u64,
    /// The GPU's compute and memory modes, joined by an underscore. Absent where it cannot be partitioned.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partition_mode: Option<String>,
    /// The version of amdgpu. The kernel's own driver has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver_version: Option<String>,
}

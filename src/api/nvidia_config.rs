//! The opaque configuration that claims give NVIDIA's DRA drivers. As there, an unknown field is an error.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use super::nvidia_domain::ChannelMode;

const API_VERSION: &str = "resource.nvidia.com/v1beta1";

#[derive(Debug, PartialEq)]
pub enum Config {
    Gpu(GpuConfig),
    Mig(GpuConfig),
    Channel(ChannelConfig),
    /// Another of NVIDIA's kinds, for devices that Oarlock does not publish.
    Other(String),
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GpuConfig {
    pub sharing: Option<GpuSharing>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct GpuSharing {
    pub strategy: GpuStrategy,
    pub time_slicing_config: Option<TimeSlicingConfig>,
    pub mps_config: Option<MpsConfig>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum GpuStrategy {
    TimeSlicing,
    #[serde(rename = "MPS")]
    Mps,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TimeSlicingConfig {
    pub interval: Option<Interval>,
}

/// Each has the number that `nvidia-smi` takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Interval {
    #[default]
    Default = 0,
    Short = 1,
    Medium = 2,
    Long = 3,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct MpsConfig {
    pub default_active_thread_percentage: Option<u32>,
    pub default_pinned_device_memory_limit: Option<Quantity>,
    /// By a GPU's UUID, or by its position among those that the configuration covers.
    pub default_per_device_pinned_memory_limit: Option<BTreeMap<String, Quantity>>,
    /// Oarlock's daemons always serve every user, where the driver can.
    pub multi_user: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ChannelConfig {
    #[serde(rename = "domainID")]
    pub domain_id: Uuid,
    #[serde(default)]
    pub allocation_mode: ChannelMode,
}

impl Config {
    pub fn parse(parameters: &Value) -> Result<Self, String> {
        let mut fields = parameters.as_object().cloned().unwrap_or_default();
        let [version, kind] = ["apiVersion", "kind"].map(|name| fields.remove(name));
        if version.as_ref().and_then(Value::as_str) != Some(API_VERSION) {
            return Err(format!("apiVersion must be {API_VERSION}"));
        }
        match kind.as_ref().and_then(Value::as_str).unwrap_or_default() {
            kind @ "GpuConfig" => read(kind, fields.into()).map(Self::Gpu),
            kind @ "ComputeDomainChannelConfig" => read(kind, fields.into()).map(Self::Channel),
            kind @ "MigDeviceConfig" => read(kind, fields.into()).map(Self::Mig),
            kind @ ("VfioDeviceConfig" | "ComputeDomainDaemonConfig") => {
                Ok(Self::Other(kind.into()))
            }
            kind => Err(format!("the kind \"{kind:.64}\" is unknown")),
        }
    }

    pub fn kind(&self) -> &str {
        match self {
            Self::Gpu(_) => "GpuConfig",
            Self::Mig(_) => "MigDeviceConfig",
            Self::Channel(_) => "ComputeDomainChannelConfig",
            Self::Other(kind) => kind,
        }
    }
}

fn read<T: DeserializeOwned>(kind: &str, fields: Value) -> Result<T, String> {
    serde_path_to_error::deserialize(fields).map_err(|error| format!("{kind}: {error}"))
}

impl ChannelConfig {
    pub fn parameters(self) -> Value {
        json!({
            "apiVersion": API_VERSION,
            "kind": "ComputeDomainChannelConfig",
            "domainID": self.domain_id,
            "allocationMode": self.allocation_mode,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_kind_is_named_at_a_bounded_length() {
        let refusal = |kind: &str| {
            let parameters = json!({"apiVersion": API_VERSION, "kind": kind});
            Config::parse(&parameters).err().unwrap()
        };
        assert_eq!(refusal("GPUConfig"), "the kind \"GPUConfig\" is unknown");
        assert!(refusal(&"k".repeat(5000)).len() < 100);
    }
}

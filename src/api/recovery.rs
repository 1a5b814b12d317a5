//! What a gang may ask to have done about a fault, and the record of that in its status.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    JsonSchema,
    clap::ValueEnum,
    strum::Display,
    strum::EnumString,
)]
#[value(rename_all = "verbatim")]
pub enum OnDeviceFault {
    #[default]
    Report,
    ReplaceMember,
    RestartGang,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Recovery {
    /// How often Oarlock has evicted members of the gang because of a fault.
    pub restarts: u32,
    /// Evicting the members, Replacing them, or Ended. The other fields are of the last time.
    pub stage: RecoveryStage,
    /// The onDeviceFault that it follows.
    pub action: OnDeviceFault,
    /// When it began.
    pub since: MicroTime,
    /// The fault, in words.
    pub cause: String,
    /// How many members the gang had on nodes.
    pub members: u32,
    /// How many devices the evicted members held. They count against the fleet's limit until it has ended.
    pub devices: u32,
    /// Nodes with a broken fabric, which the replacements keep off.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub avoided_nodes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RecoveryStage {
    Evicting,
    Replacing,
    Ended,
}

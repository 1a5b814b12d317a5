use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::quantity::Amount;

/// Who may use the queue, and what it is due.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "oarlock.dev",
    version = "v1alpha1",
    kind = "Queue",
    status = "QueueStatus"
)]
#[kube(plural = "queues", shortname = "oq", category = "oarlock")]
#[kube(
    doc = "A team's part of the cluster: what it is guaranteed, and how much more it may borrow."
)]
#[kube(printcolumn(name = "Parent", type_ = "string", json_path = ".spec.parent"))]
#[kube(printcolumn(
    name = "Used/Guaranteed",
    type_ = "string",
    json_path = ".status.summary"
))]
#[kube(printcolumn(name = "Running", type_ = "integer", json_path = ".status.running"))]
#[kube(printcolumn(name = "Waiting", type_ = "integer", json_path = ".status.waiting"))]
#[kube(printcolumn(
    name = "Weight",
    type_ = "integer",
    priority = 1,
    json_path = ".spec.weight"
))]
#[kube(printcolumn(
    name = "Reason",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Ready\")].reason"
))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
#[kube(printcolumn(
    name = "Message",
    type_ = "string",
    priority = 1,
    json_path = ".status.conditions[?(@.type==\"Ready\")].message"
))]
#[serde(rename_all = "camelCase")]
pub struct QueueSpec {
    /// The queue that this one is a part of. Absent means the top level.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub parent: Option<String>,
    /// The namespaces that may use it. Absent means only the namespace of the same name, and {} means all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<LabelSelector>,
    /// An entry counts what runs on its nodes, and every entry that matches must allow a start.
    /// A resource with no entry has no guarantee and no limit.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub quota: Vec<QuotaEntry>,
    /// Its part of the spare room, beside its siblings. With 0 it gets only what no other queue wants.
    #[serde(default = "one")]
    pub weight: u32,
    /// How long a gang here runs before it may lose its room to another queue. Absent means the parent's, and 0 at the top.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_run_seconds: Option<u32>,
}

fn one() -> u32 {
    1
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct QuotaEntry {
    /// A resource that pods request. Under nvidia.com/gpu, a share counts as its fraction of a GPU.
    #[schemars(length(min = 1, max = 317))]
    pub resource: String,
    /// The labels of the nodes on which it counts, such as a GPU type's. Absent means every node.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,
    /// How much the queue gets back from borrowers whenever it asks. Others may borrow what it leaves idle.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guaranteed: Option<Amount>,
    /// No gang starts that would take the queue above this. Absent means no limit, and 0 stops new starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Amount>,
}

/// What the queue and those below it hold and wait for. Only the operator writes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct QueueStatus {
    /// The generation of the spec that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// An entry for each of the spec's, in the same order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub quota: Vec<QuotaStatus>,
    /// The same use against the guarantees, as one line for kubectl.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub summary: String,
    /// Gangs that have members on nodes. Another scheduler's pod counts as one.
    #[serde(default)]
    pub running: u32,
    /// Gangs that have all their pods, and wait for room or for a limit.
    #[serde(default)]
    pub waiting: u32,
    /// What it has borrowed in the past, which lowers its place among the borrowers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history: Option<History>,
    /// Ready: the queue has a sound place in the tree, and its guarantees can be met; or why not.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct QuotaStatus {
    /// What bound pods take, with the room that is held for gangs which are starting.
    pub used: Figure,
    /// The part of that above the guarantee.
    pub borrowed: Figure,
    /// What the pods that wait would take, if they all ran on the entry's nodes.
    pub waiting: Figure,
    /// The room that is reserved for those, and that others may use meanwhile.
    #[serde(default)]
    pub reserved: Figure,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct History {
    /// When the average was taken. It is written only when the use changes.
    pub at: Time,
    /// The average that was borrowed of each resource, in which older use counts less.
    pub borrowed: BTreeMap<String, Figure>,
}

/// A plain number when it is whole, and else a quantity such as 1500m.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Figure {
    Whole(u64),
    Part(Quantity),
}

impl Default for Figure {
    fn default() -> Self {
        Self::Whole(0)
    }
}

impl JsonSchema for Figure {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Figure".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        Amount::json_schema(generator)
    }
}

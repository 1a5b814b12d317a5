//! The `scheduling.x-k8s.io` PodGroup that Kubeflow, MPI and KubeRay create. Another project owns the kind.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::quantity::Amount;

/// What the gang needs in order to start.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "scheduling.x-k8s.io",
    version = "v1alpha1",
    kind = "PodGroup",
    root = "ForeignGroup",
    plural = "podgroups"
)]
#[kube(
    namespaced,
    status = "ForeignStatus",
    shortname = "pg",
    shortname = "pgs"
)]
#[kube(
    doc = "A gang, in the form that training operators create. Oarlock derives its own PodGroup from it."
)]
#[kube(annotation(
    "api-approved.kubernetes.io",
    "unapproved, a compatible stand-in for the scheduler-plugins CRD"
))]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(name = "Min", type_ = "integer", json_path = ".spec.minMember"))]
#[kube(printcolumn(name = "Running", type_ = "integer", json_path = ".status.running"))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
#[serde(rename_all = "camelCase")]
pub struct ForeignSpec {
    /// How many pods must be placed together. Absent means 1.
    pub min_member: Option<i32>,
    /// The gang does not start until this much is free.
    pub min_resources: Option<BTreeMap<String, Amount>>,
    /// The limit on one attempt to bind the gang. 0 or absent is the default.
    pub schedule_timeout_seconds: Option<i32>,
}

/// Where the gang stands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ForeignStatus {
    /// Pending, Scheduling, Running, Finished or Failed.
    pub phase: Option<String>,
    /// The workload that uses the group. Oarlock leaves it alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub occupied_by: Option<String>,
    /// Members that are running.
    pub running: Option<i32>,
    /// Members that succeeded.
    pub succeeded: Option<i32>,
    /// Members that failed.
    pub failed: Option<i32>,
    /// When the gang joined the queue.
    pub schedule_start_time: Option<Time>,
}

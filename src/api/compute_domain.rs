use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// When the domain's pods may start, and how its daemons run.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "oarlock.dev",
    version = "v1alpha1",
    kind = "ComputeDomain",
    namespaced,
    status = "ComputeDomainStatus"
)]
#[kube(shortname = "cdom", category = "oarlock")]
#[kube(doc = "A multi-node NVLink (IMEX) domain. Its nodes are those where its pods are bound.")]
#[kube(printcolumn(name = "Status", type_ = "string", json_path = ".status.status"))]
#[kube(printcolumn(
    name = "Ready-Nodes",
    type_ = "integer",
    json_path = ".status.readyNodes"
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
#[x_kube(validation = Rule::new("self.peerMode != 'Addresses' || self.numNodes > 0").message("peerMode Addresses needs numNodes"))]
pub struct ComputeDomainSpec {
    /// 0 starts each container as soon as its own node is ready. N holds the first start back until N nodes are.
    #[serde(default)]
    #[schemars(range(max = 4096))]
    pub num_nodes: u32,
    /// HostNames lets nodes come and go under running daemons. Addresses is for drivers before 570.158.01: the daemons start once numNodes nodes have joined, and restart when those change.
    #[serde(default)]
    #[x_kube(validation = Rule::new("self == oldSelf").message("peerMode cannot be changed"))]
    pub peer_mode: PeerMode,
    /// How long a daemon keeps a disconnected peer's memory. Absent or -1 is for ever. A daemon reads it when it starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = -1))]
    pub disconnect_grace_seconds: Option<i32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PeerMode {
    #[default]
    HostNames,
    Addresses,
}

/// The domain's nodes. Only the operator writes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ComputeDomainStatus {
    /// The generation of the spec that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready when the domain has nodes, at least numNodes of them, and all are ready.
    #[serde(default)]
    pub status: Readiness,
    /// How many of the nodes that have a pod are ready.
    #[serde(default)]
    pub ready_nodes: u32,
    /// True from the moment numNodes nodes were ready until the last pod ends.
    #[serde(default)]
    pub started: bool,
    /// The members, by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<Member>,
    /// Ready: as status, with the cause. Degraded: a node cannot join or is lost, its daemon is failing, or a link is broken.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    /// The Node's name.
    pub name: String,
    /// Its NVLink clique. Empty for a node that has none, and so runs no daemon.
    #[serde(rename = "cliqueID", default)]
    pub clique_id: String,
    /// Its place in the clique, fixed while it is a member.
    pub index: u32,
    /// The address at which its peers reach its daemon.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub ip_address: Option<IpAddr>,
    /// Ready when its daemon answers.
    pub status: Readiness,
    /// When its last pod ended. Its daemon stays up for a short time, in case a pod comes back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_since: Option<Time>,
    /// When it was told to leave. It keeps its index until its daemon has stopped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leaving_since: Option<Time>,
}

impl Member {
    /// It has a pod of the domain, and is staying.
    pub fn is_active(&self) -> bool {
        self.idle_since.is_none() && self.leaving_since.is_none()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Readiness {
    Ready,
    #[default]
    NotReady,
}

impl From<bool> for Readiness {
    fn from(ready: bool) -> Self {
        if ready { Self::Ready } else { Self::NotReady }
    }
}

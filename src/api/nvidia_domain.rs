//! NVIDIA's ComputeDomain. NVIDIA owns the kind, and Oarlock backs each one with a domain of its own.

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::compute_domain::Readiness;
use super::key::Key;

/// NVIDIA's controller puts it on each domain that it looks after.
pub const FINALIZER: &str = "resource.nvidia.com/computeDomain";
/// The labels by which that controller knows a domain's template.
pub const DOMAIN_LABEL: &str = "resource.nvidia.com/computeDomain";
pub const TARGET_LABEL: &str = "resource.nvidia.com/computeDomainTarget";
const BACKING_PREFIX: &str = "nvidia-";

/// How the domain's pods get their channels.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "resource.nvidia.com",
    version = "v1beta1",
    kind = "ComputeDomain",
    root = "NvidiaDomain",
    plural = "computedomains"
)]
#[kube(namespaced, status = "NvidiaDomainStatus")]
#[kube(doc = "A multi-node NVLink (IMEX) domain, in the form of NVIDIA's DRA driver.")]
#[kube(printcolumn(name = "Status", type_ = "string", json_path = ".status.status"))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("self == oldSelf").message("the spec cannot be changed"))]
pub struct NvidiaDomainSpec {
    /// The status is Ready only with so many nodes. It holds no pod back.
    #[serde(default)]
    pub num_nodes: u64,
    /// What each pod claims.
    pub channel: Channel,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Channel {
    /// The template that is made for the domain's pods to name.
    pub resource_claim_template: TemplateName,
    /// Single gives a container channel 0, and All every channel.
    #[serde(default)]
    pub allocation_mode: ChannelMode,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TemplateName {
    /// Its name, in the domain's namespace.
    pub name: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ChannelMode {
    #[default]
    #[serde(alias = "")]
    Single,
    All,
}

/// The domain's nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NvidiaDomainStatus {
    /// Ready when it has numNodes nodes or more, and all are ready.
    #[serde(default)]
    pub status: Readiness,
    /// The nodes that have a pod of it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub nodes: Vec<NvidiaMember>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NvidiaMember {
    /// The Node's name.
    pub name: String,
    /// The address at which its peers reach its daemon.
    pub ip_address: String,
    /// Its NVLink clique. Empty for a node that has none.
    #[serde(rename = "cliqueID")]
    pub clique_id: String,
    /// Its place in the clique.
    #[serde(default)]
    pub index: i64,
    /// Ready when its daemon answers.
    #[serde(default)]
    pub status: Readiness,
}

/// Oarlock's domain behind NVIDIA's of this UID. A claim has only the UID, and anyone can write that. Since it leads to a
/// name in the claim's own namespace, it leads to no other tenant's domain.
pub fn backing_key(namespace: &str, uid: Uuid) -> Key {
    Key::new(namespace, &format!("{BACKING_PREFIX}{uid}"))
}

pub fn may_be_backing(domain: &Key) -> bool {
    domain.name.starts_with(BACKING_PREFIX)
}

impl NvidiaDomain {
    pub fn id(&self) -> Option<Uuid> {
        self.metadata.uid.as_ref()?.parse().ok()
    }

    pub fn template_key(&self) -> Key {
        Key::new(
            self.metadata.namespace.as_deref().unwrap_or_default(),
            &self.spec.channel.resource_claim_template.name,
        )
    }
}

use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize};

use super::compute_domain::PeerMode;
pub use super::device::{
    Allocation, CORDONED, DeviceStatus, DraForm, DraOffer, Health, InjectionMethod, Offer,
    RIVAL_PLUGIN, Wiring,
};
use super::names::annotation::PAUSE;
use super::sharing_policy::SharingRule;
pub use super::vendor::{AmdTraits, Vendor};

/// What the node's agent should do. Only the operator writes it.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "oarlock.dev",
    version = "v1alpha1",
    kind = "NodeDevices",
    status = "NodeDevicesStatus"
)]
#[kube(
    plural = "nodedevices",
    singular = "nodedevices",
    shortname = "ndev",
    category = "oarlock"
)]
#[kube(
    doc = "One node's accelerators and who holds them. No person edits it, and deleting it loses nothing."
)]
#[kube(printcolumn(
    name = "Ready",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Ready\")].status"
))]
#[kube(printcolumn(name = "Healthy", type_ = "string", json_path = ".status.healthy"))]
#[kube(printcolumn(
    name = "Product",
    type_ = "string",
    json_path = ".status.devices[0].product"
))]
#[kube(printcolumn(
    name = "Configured",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Configured\")].status"
))]
#[kube(printcolumn(name = "Domain", type_ = "string", json_path = ".spec.fabric.name"))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
#[kube(printcolumn(
    name = "Clique",
    type_ = "string",
    priority = 1,
    json_path = ".status.fabric.cliqueID"
))]
#[serde(rename_all = "camelCase")]
pub struct NodeDevicesSpec {
    /// The rules of the SharingPolicy that applies.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub sharing: Vec<SharingRule>,
    /// Devices taken off offer, from the Node's annotation oarlock.dev/cordoned-devices.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cordoned: Vec<String>,
    /// The GPUs in use that may go off offer for a change of their sharing, by the policy's maxDraining. Absent means all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub may_drain: Option<Vec<String>>,
    /// The Node's annotation oarlock.dev/clear-faults. Each new value clears faults once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clear_faults: Option<String>,
    /// The Node's annotation oarlock.dev/audit. Each new value starts an audit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audit: Option<String>,
    /// The ComputeDomain that the node belongs to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fabric: Option<FabricSpec>,
    /// While this holds, the agent offers nothing and keeps no driver open. From the Node's annotation oarlock.dev/pause, or the labels of a driver upgrade.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause: Option<Pause>,
    /// True when the agent is to serve the channels of NVIDIA's ComputeDomains, as the DRA driver compute-domain.nvidia.com.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub channel_claims: bool,
    /// True when the Node has the labels of NVIDIA's MIG manager. The agent then only reads how the GPUs are cut.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mig_manager: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pause {
    /// What has asked for it, in words.
    pub cause: String,
    /// When it ends by itself, by the node's clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Time>,
}

impl Pause {
    /// A value that is neither a time nor a truth value pauses too, since a GPU may be about to be reset.
    pub fn of_annotation(value: &str) -> Option<Self> {
        let value = value.trim();
        // The API keeps whole seconds, and the spec must read back as it was written.
        let time = value.parse::<Timestamp>().ok();
        let until = time
            .filter(|time| time.as_second() >= 0)
            .and_then(|time| Timestamp::from_second(time.as_second()).ok());
        let cause = match (value.to_lowercase().as_str(), until) {
            ("" | "false", _) => return None,
            (_, Some(time)) => format!("until {time}, as {PAUSE} asks"),
            ("true", None) => format!("until {PAUSE} is removed"),
            (_, None) => format!(
                "until {PAUSE} is removed, since \"{value:.40}\" is no time like 2026-01-31T12:00:00Z"
            ),
        };
        Some(Self {
            cause,
            until: until.map(Time),
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FabricSpec {
    /// The domain's namespace.
    pub namespace: String,
    /// The domain's name.
    pub name: String,
    /// The domain's UID.
    #[serde(rename = "domainUID")]
    pub domain_uid: String,
    /// The clique in which the index holds.
    #[serde(rename = "cliqueID", default)]
    pub clique_id: String,
    /// This node's place in its clique.
    pub index: u32,
    /// How many places the clique has.
    #[schemars(range(min = 1, max = 1024))]
    pub slots: u32,
    /// The clique's members, this node among them.
    #[serde(default)]
    pub peers: Vec<Peer>,
    /// True when containers wait for the domain's numNodes, until the annotation oarlock.dev/domain-started has its UID.
    #[serde(default)]
    pub hold: bool,
    /// The domain's peerMode.
    #[serde(default)]
    pub peer_mode: PeerMode,
    /// True while a domain that lists addresses has fewer than numNodes members.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub incomplete: bool,
    /// The domain's disconnectGraceSeconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disconnect_grace_seconds: Option<i32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Peer {
    /// Its place in the clique.
    pub index: u32,
    /// Its daemon's address.
    #[schemars(with = "String")]
    pub ip_address: IpAddr,
}

/// What the node has. Only its agent writes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeDevicesStatus {
    /// The generation of the spec that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Healthy devices out of all, such as 7/8.
    #[serde(default)]
    pub healthy: String,
    /// The NVIDIA driver's version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nvidia_driver_version: Option<String>,
    /// True when one of the GPUs supports MIG.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mig_capable: bool,
    /// The resources that the agent serves to the kubelet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<String>,
    /// The DRA drivers that the agent is on this node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drivers: Vec<String>,
    /// Every accelerator found, and those that have vanished.
    #[serde(default, deserialize_with = "known_devices")]
    pub devices: Vec<DeviceStatus>,
    /// The node's place in the NVLink fabric. Absent on a node with no NVIDIA GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fabric: Option<FabricStatus>,
    /// The last value of spec.audit for which an audit has finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audited: Option<String>,
    /// Ready: the kubelet is served. Configured: the sharing rules are in force. Consistent: the audit found nothing that it could not repair. Claims, only where DRA is asked for: the drivers are registered and their devices published.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

/// A later release's agent may list a vendor or a strategy that this one does not know. The other devices still count.
fn known_devices<'de, D: Deserializer<'de>>(list: D) -> Result<Vec<DeviceStatus>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Listed {
        Known(Box<DeviceStatus>),
        Unknown(IgnoredAny),
    }
    let known = |listed| match listed {
        Listed::Known(device) => Some(*device),
        Listed::Unknown(_) => None,
    };
    let mut devices: Vec<_> = Vec::deserialize(list)?
        .into_iter()
        .filter_map(known)
        .collect();
    devices.shrink_to_fit();
    Ok(devices)
}

impl NodeDevicesStatus {
    pub fn has_driver(&self, name: &str) -> bool {
        self.drivers.iter().any(|own| own == name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FabricStatus {
    /// The NVLink clique, as cluster UUID, a dot and a number. Empty when the node has none.
    #[serde(rename = "cliqueID", default)]
    pub clique_id: String,
    /// The address at which peers reach this node's daemon.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub ip_address: Option<IpAddr>,
    /// The domain that the node is set up for.
    #[serde(rename = "domainUID", skip_serializing_if = "Option::is_none")]
    pub domain_uid: Option<String>,
    /// True when that domain's daemon answers, or the node needs none.
    #[serde(default)]
    pub ready: bool,
    /// Why the daemon is failing. On a node that is in no domain, why its last one failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The indices of the peers that the daemon has no connection to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unreachable: Vec<u32>,
    /// True when the node is wanted elsewhere, and a container still holds a channel of this domain.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub held: bool,
}

//! What a node's status says of one of its devices.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::resource::v1::DeviceAttribute;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::mig::{self, InstanceFault, MigStatus, Profile, Slot};
use super::sharing_policy::{OfferAs, Strategy};
use super::vendor::{AmdTraits, Vendor};

/// The reason of a device that an admin has taken off offer.
pub const CORDONED: &str = "Cordoned";
/// The reason of a device that another device plugin serves.
pub const RIVAL_PLUGIN: &str = "RivalPlugin";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeviceStatus {
    /// An NVIDIA GPU's UUID, a Gaudi card's serial number, an AMD GPU's PCI address, or the name of a further partition of that.
    pub id: String,
    /// Its index among its vendor's devices.
    pub index: u32,
    /// Who made it.
    pub vendor: Vendor,
    /// Its product name.
    pub product: String,
    /// Its memory.
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u64,
    /// The NUMA node that it is attached to, where that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub numa_node: Option<u32>,
    /// How it is connected to the others. Given only on a node with GPUs that are on demand or offered to claims, where the scheduler chooses among them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wiring: Option<Box<Wiring>>,
    /// A GPU's CUDA compute capability, such as 9.0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_capability: Option<String>,
    /// What only an AMD GPU has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub amd: Option<Box<AmdTraits>>,
    /// Whether it is fit for use.
    pub health: Health,
    /// Why it is unhealthy, or healthy and off offer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The same, in words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// For an unhealthy device: true when it stays so until it is reset or cleared, and false when the fault may pass.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fatal: Option<bool>,
    /// True when the driver no longer shows it. Its other fields are as it was last seen.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub vanished: bool,
    /// Since when it has been held and has done no work, once that is longer than the agent's setting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_since: Option<Time>,
    /// True when the rules want it shared in another way, and that waits for its pods to end.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_change: bool,
    /// How it gets into a container: by variables for the vendor's runtime, by its CDI name, or with the driver's folder mounted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub injection: Option<InjectionMethod>,
    /// How it is shared now.
    #[serde(default)]
    pub strategy: Strategy,
    /// True when it is offered both whole and in shares while idle, and otherwise in the form in which it is held.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub on_demand: bool,
    /// Set for a GPU in MIG mode.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mig: Option<Box<MigStatus>>,
    /// Set when claims can have it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dra: Option<DraOffer>,
    /// What its ResourceSlice lists while it is idle. Given only where a pod can take it in another way, which takes it out of the slice.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dra_forms: Vec<DraForm>,
    /// Its capacity, held units included. Empty while it takes no new pods.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub offers: Vec<Offer>,
    /// For an on-demand GPU that is in use, the offer that returns once it is idle.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dormant_offer: Option<Offer>,
    /// Who holds it. An init container's units may be used again by later containers of its pod.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allocations: Vec<Allocation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DraOffer {
    /// DRA, or Both when the device plugin has its offers too.
    pub offer_as: OfferAs,
    /// The number in the names of its devices, as in gpu-3.
    pub minor: u32,
}

/// A GPU as one device, or as several shares or MIG instances that are alike.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DraForm {
    /// How many shares there are. Absent for the whole GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shares: Option<u32>,
    /// The MIG instances, if those are the devices.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub instances: Vec<Slot>,
    /// The attributes of each device.
    pub attributes: BTreeMap<String, DeviceAttribute>,
    /// The memory of each device, where it is limited.
    #[serde(rename = "memoryMiB", skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<u64>,
}

impl DeviceStatus {
    pub fn offer_as(&self) -> OfferAs {
        self.dra.map(|dra| dra.offer_as).unwrap_or_default()
    }

    pub fn plugin_offers(&self) -> impl Iterator<Item = &Offer> {
        self.offers.iter().filter(|_| self.offer_as().has_plugin())
    }

    /// The device plugin offers it, and a pod can take it in another way too. So the scheduler must say which pod gets it.
    pub fn has_other_uses(&self) -> bool {
        self.offer_as() == OfferAs::Both || (self.on_demand && self.dra.is_none())
    }

    pub fn describe_fault(&self) -> String {
        let (id, index) = (&self.id, self.index);
        let reason = self.reason.as_deref().unwrap_or("Unknown");
        let message = self.message.as_ref().map(|text| format!(": {text}"));
        let message = message.unwrap_or_default();
        format!("device {id} (index {index}) has the fault {reason}{message}")
    }

    /// The MIG profiles that it offers.
    pub fn profiles(&self) -> &[Profile] {
        self.mig.as_ref().map_or(&[], |mig| &mig.profiles)
    }

    pub fn instance_faults(&self) -> &[InstanceFault] {
        self.mig.as_ref().map_or(&[], |mig| &mig.faults)
    }

    pub fn describe_instance_fault(&self, fault: &InstanceFault) -> String {
        let (id, index, instance) = (
            &self.id,
            self.index,
            mig::describe(self.profiles(), fault.slot),
        );
        format!(
            "the MIG instance {instance} of device {id} (index {index}) has the fault {}: {}",
            fault.reason, fault.message
        )
    }

    pub fn is_cut_on_demand(&self) -> bool {
        self.mig.as_ref().is_some_and(|mig| mig.on_demand)
    }

    /// The pods that hold it, as namespace/name.
    pub fn holders(&self) -> BTreeSet<&str> {
        let pods = self.allocations.iter().map(|held| held.pod.as_str());
        pods.filter(|pod| !pod.is_empty()).collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Wiring {
    /// Its PCI address.
    pub pci_address: String,
    /// The host bridge, and then each PCI bridge above it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bridges: Vec<String>,
    /// The ID of its board, if it shares that with another GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub board: Option<u32>,
    /// The PCI address at the far end of each active NVLink.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nvlinks: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum InjectionMethod {
    Env,
    Cdi,
    Mounts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Health {
    #[default]
    Healthy,
    Unhealthy,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Offer {
    /// What pods ask for.
    pub resource: String,
    /// How many units the device has.
    pub units: u32,
    /// The most units that one container may take. Absent for a whole device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_per_container: Option<u32>,
    /// The most containers that may hold units at once, where MPS caps its clients.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_containers: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Allocation {
    /// The pod, as namespace/name. Empty when the holder is unknown.
    pub pod: String,
    /// The pod's UID, where it is known.
    #[serde(rename = "podUID", skip_serializing_if = "Option::is_none")]
    pub pod_uid: Option<String>,
    /// The container.
    pub container: String,
    /// What it asked for.
    pub resource: String,
    /// How many units of this device it holds.
    pub units: u32,
    /// The MIG instances that those units are.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub instances: Vec<Slot>,
    /// The ResourceClaim through which it has them. All who name one claim have the same units.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
}

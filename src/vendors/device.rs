//! A device, what can be wrong with it, and the driver that says so.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::mig::Mig;
use crate::api::mig::Slot;
use crate::api::node_devices::{AmdTraits, Vendor};
use crate::model::topology::Position;

/// It is stored during a pause.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Device {
    pub id: String,
    pub index: u32,
    pub vendor: Vendor,
    /// Empty for a device that has never answered, whose `id` is then made from its index.
    pub product: String,
    pub memory_mib: u64,
    pub minor: u32,
    pub compute_capability: Option<(u32, u32)>,
    pub position: Position,
    /// It is in MIG mode.
    pub mig: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub mig_capable: bool,
    pub clique: Clique,
    /// A Gaudi card's entry in `/dev/infiniband`.
    pub uverbs: Option<String>,
    pub traits: Traits,
    /// The number of an AMD GPU's `/dev/dri/card<N>`. Its `minor` is that of its render node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub card: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub amd: Option<Box<AmdTraits>>,
    /// Set where it is not offered as its vendor's usual resource.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource: Option<String>,
}

/// What only claims select on, in the words of the vendor's own DRA driver. Each is absent where the driver does not say.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Traits {
    pub brand: Option<String>,
    pub architecture: Option<String>,
    pub addressing_mode: Option<String>,
    pub cuda_version: Option<(u32, u32)>,
}

impl Device {
    pub fn unidentified(vendor: Vendor, index: u32) -> Self {
        Self {
            id: format!("{vendor}-{index}").to_lowercase(),
            index,
            vendor,
            ..Self::default()
        }
    }

    pub fn whole_resource(&self) -> &str {
        self.resource
            .as_deref()
            .unwrap_or(self.vendor.whole_resource())
    }

    pub fn is_identified(&self) -> bool {
        !self.product.is_empty()
    }

    /// A GPU that sharing rules can apply to.
    pub fn is_shareable(&self) -> bool {
        self.vendor == Vendor::Nvidia && self.is_identified()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Clique {
    #[default]
    None,
    /// The fabric manager has not finished with it.
    Pending,
    /// The fabric manager has refused it.
    Failed,
    Member(String),
}

impl Clique {
    /// Whether it is known which clique the node is in, if any.
    pub fn is_settled(&self) -> bool {
        matches!(self, Self::None | Self::Member(_))
    }
}

/// The node's clique, which its GPUs must agree on.
pub fn node_clique(devices: &[Device]) -> Clique {
    let mut gpus = devices.iter().filter(|device| device.is_shareable());
    let Some(first) = gpus.next() else {
        return Clique::Pending;
    };
    gpus.fold(first.clique.clone(), |agreed, gpu| {
        match (agreed, &gpu.clique) {
            (Clique::Failed, _) | (_, Clique::Failed) => Clique::Failed,
            (Clique::Pending, _) | (_, Clique::Pending) => Clique::Pending,
            (agreed, own) if agreed == *own => agreed,
            _ => Clique::None,
        }
    })
}

/// Something that a driver reports, or that happens to a call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Symptom {
    /// One of the driver's numbered events, which its vendor judges.
    #[error("event {0}")]
    Event(u64),
    /// An event that reaches one MIG instance only.
    #[error("{1}")]
    InInstance(Slot, Box<Self>),
    #[error("an uncorrectable ECC error")]
    Ecc,
    /// The driver goes on saying this for as long as it holds, so it needs no record that outlasts it.
    #[error("{message}")]
    Defect {
        reason: &'static str,
        message: String,
    },
    #[error("a critical error")]
    Critical,
    #[error("the driver has lost the device")]
    Lost,

    #[error("the card is resetting after a job")]
    Resetting,
    #[error("a driver call has not returned")]
    Hung,
    #[error("{0}")]
    Failed(String),
}

impl Symptom {
    pub fn defect(reason: &'static str, message: impl Into<String>) -> Self {
        Self::Defect {
            reason,
            message: message.into(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    pub reason: String,
    pub message: String,
    /// Lasts until a reboot or an admin clears it. Any other ends after clean checks.
    pub fatal: bool,
}

impl Fault {
    pub fn new(reason: &str, what: &str, fatal: bool) -> Self {
        let remedy = if fatal {
            "; run oarlock pause, reset it, and run oarlock clear-fault, or else reboot"
        } else {
            ""
        };
        Self {
            reason: reason.into(),
            message: format!("{what}{remedy}"),
            fatal,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
pub enum ComputeMode {
    Default,
    ExclusiveProcess,
    Prohibited,
}

/// Each part is absent where the driver does not say.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Usage {
    pub busy_percent: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub celsius: Option<u32>,
    pub milliwatts: Option<u32>,
    /// 1 for each cause that holds the clocks down, and 0 for the others.
    pub throttles: Vec<(&'static str, u64)>,
    /// These two are counts, by their kind.
    pub ecc_errors: Vec<(&'static str, u64)>,
    pub link_errors: Vec<(&'static str, u64)>,
}

/// Waits up to the given time for one device's next event.
pub type Events<'a> = Box<dyn FnMut(Duration) -> Result<Option<Symptom>, Symptom> + 'a>;

/// Any of these calls can block for ever, so none is made on the agent's own thread.
pub trait Driver: Send + Sync {
    fn version(&self) -> Option<String>;
    fn indices(&self) -> Result<Vec<u32>, Symptom>;
    fn describe(&self, index: u32) -> Result<Device, Symptom>;
    /// A cheap call that fails when the device is not working.
    fn check(&self, index: u32) -> Result<(), Symptom>;
    /// What a device that answers says is wrong with it now.
    fn defect(&self, _index: u32) -> Option<Symptom> {
        None
    }
    fn usage(&self, index: u32) -> Usage;
    /// `None` for a device that has no events.
    fn events(&self, index: u32) -> Result<Option<Events<'_>>, Symptom>;
    /// A cheap call, which tells when the device must be described again.
    fn is_in_mig_mode(&self, _index: u32) -> bool {
        false
    }
    fn mig(&self) -> Option<&dyn Mig> {
        None
    }
    /// Returns the mode that the device had, and sets `mode` if one is given.
    fn compute_mode(&self, id: &str, _mode: Option<ComputeMode>) -> Result<ComputeMode, Symptom> {
        Err(Symptom::Failed(format!("{id} has no compute mode")))
    }
}

/// An ID goes into device lists, variables and CDI names, so it must be plain, and leave room for a unit number.
pub(super) fn checked_id(id: String) -> Result<String, Symptom> {
    let plain = (1..=56).contains(&id.len())
        && id
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if plain {
        Ok(id)
    } else {
        Err(Symptom::Failed(format!(
            "the driver gave the unusable ID {id:?}"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_has_a_clique_only_when_its_gpus_agree() {
        let of = |cliques: &[&Clique]| {
            let gpu = |clique: &&Clique| Device {
                product: "H100".into(),
                clique: (*clique).clone(),
                ..Device::default()
            };
            node_clique(
                &cliques
                    .iter()
                    .map(gpu)
                    .chain([Device::unidentified(Vendor::Nvidia, 9)])
                    .collect::<Vec<_>>(),
            )
        };
        let (a, b) = (Clique::Member("a.1".into()), Clique::Member("b.1".into()));
        assert_eq!(
            [
                of(&[&a, &a]),
                of(&[&a, &b, &a]),
                of(&[&a, &Clique::Pending]),
                of(&[&Clique::Failed, &a, &Clique::Pending])
            ],
            [a.clone(), Clique::None, Clique::Pending, Clique::Failed]
        );
    }

    crate::fuzz::fuzz! {
        fn an_id_that_passes_is_safe_in_lists_names_and_share_ids(id in ["GPU-1f0c2a7e-0000-4000-8000-00000000000a", "AN12345678"]) {
            if let Ok(id) = checked_id(id) {

                assert!(id.len() + "::99999".len() <= 63 && !id.contains([':', ',', '+', '=', '/', '\n']), "{id:?}");
            }
        }
    }
}

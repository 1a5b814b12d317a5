//! The node's accelerators: one trait for the vendors' drivers, and the threads that call it.

pub mod gaudi;
pub mod health;
pub mod inventory;
pub mod monitor;
mod nvidia;
mod sysfs;
mod xids;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::options::NodeOptions;
use crate::api::node_devices::Vendor;
use crate::model::topology::Position;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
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
    pub mig: bool,
    pub clique: Clique,
    /// A Gaudi card's entry in `/dev/infiniband`.
    pub uverbs: Option<String>,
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

    pub fn is_identified(&self) -> bool {
        !self.product.is_empty()
    }

    /// A GPU that sharing rules can apply to.
    pub fn is_shareable(&self) -> bool {
        self.vendor == Vendor::Nvidia && self.is_identified() && !self.mig
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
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
    let mut gpus = devices
        .iter()
        .filter(|device| device.vendor == Vendor::Nvidia && device.is_identified());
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
    #[error("XID {0}")]
    Xid(u64),
    #[error("an uncorrectable ECC error")]
    Ecc,
    #[error("a row of its memory waits to be remapped; reset the GPU")]
    RemapPending,
    #[error(
        "a row of its memory could not be remapped; reset the GPU, and replace it if this stays"
    )]
    RemapFailed,
    #[error("the driver asks for {0}")]
    NeedsRecovery(&'static str),
    #[error("it has failed to register with the NVLink fabric; see the fabric manager's log")]
    FabricFailed,
    #[error("a critical error")]
    Critical,
    #[error("the driver has lost the device")]
    Lost,
    #[error("the device's status is {0:?}")]
    Status(String),
    #[error("the card is resetting after a job")]
    Resetting,
    #[error("a driver call has not returned")]
    Hung,
    #[error("{0}")]
    Failed(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
pub enum ComputeMode {
    Default,
    ExclusiveProcess,
    Prohibited,
}

/// Each part is absent where the driver does not say.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub busy_percent: Option<u32>,
    pub memory_bytes: Option<u64>,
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
    /// Returns the mode that the device had, and sets `mode` if one is given.
    fn compute_mode(&self, id: &str, _mode: Option<ComputeMode>) -> Result<ComputeMode, Symptom> {
        Err(Symptom::Failed(format!("{id} has no compute mode")))
    }
}

/// `None` when the node has no sign of this vendor.
pub fn load(vendor: Vendor, options: &NodeOptions) -> Result<Option<Arc<dyn Driver>>, String> {
    Ok(match vendor {
        Vendor::Nvidia => nvidia::Nvidia::load(options)?.map(|driver| Arc::new(driver) as _),
        Vendor::Intel => gaudi::Gaudi::load(options)?.map(|driver| Arc::new(driver) as _),
    })
}

/// An ID goes into device lists, variables and CDI names, so it must be plain, and leave room for a unit number.
fn checked_id(id: String) -> Result<String, Symptom> {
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
                let unit = crate::agent::ledger::unit_id(&id, 99_999);
                assert!(unit.len() <= 63 && crate::agent::ledger::device_of(&unit) == id && !id.contains([',', '+', '=', '/', '\n']), "{id:?}");
            }
        }
    }
}

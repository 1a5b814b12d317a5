//! The terms in which a driver tells how a GPU is cut into MIG instances, and changes that.

use super::Symptom;
use crate::api::mig::{Profile, Slot};

/// A GPU's mode and instances at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    pub is_enabled: bool,
    /// The other mode takes effect at the GPU's next reset.
    pub is_pending: bool,
    /// Some drivers tell none while the mode is off.
    pub profiles: Vec<Profile>,
    /// In the order of their slots.
    pub instances: Vec<Instance>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    pub slot: Slot,
    /// Absent unless one compute instance fills it. A crash can leave it with none, and an admin with several.
    pub device: Option<MigDevice>,
    /// A process runs on it.
    pub is_busy: bool,
}

/// What a container needs to know of an instance. All of it can change when the instance is cut again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MigDevice {
    pub uuid: String,
    /// The minor numbers of the two nodes in `/dev/nvidia-caps` that give access to it.
    pub capabilities: [u32; 2],
}

impl Survey {
    pub fn device(&self, slot: Slot) -> Option<&MigDevice> {
        let instance = self.instances.iter().find(|own| own.slot == slot)?;
        instance.device.as_ref()
    }

    pub fn slots(&self) -> Vec<Slot> {
        self.instances.iter().map(|own| own.slot).collect()
    }

    /// Those that a container can use, each with its device.
    pub fn devices(&self) -> impl Iterator<Item = (Slot, &MigDevice)> {
        let all = self.instances.iter();
        all.filter_map(|own| Some((own.slot, own.device.as_ref()?)))
    }
}

/// Each call takes the GPU's ID, and can block for ever.
pub trait Mig {
    fn survey(&self, gpu: &str) -> Result<Survey, Symptom>;
    /// Only a survey tells whether it has taken effect.
    fn set_mode(&self, gpu: &str, is_enabled: bool) -> Result<(), Symptom>;
    fn cut(&self, gpu: &str, slot: Slot) -> Result<(), Symptom>;
    /// The driver refuses it while a process runs there.
    fn destroy(&self, gpu: &str, slot: Slot) -> Result<(), Symptom>;
}

//! How a GPU is cut into MIG instances, and what the driver refuses.

use std::fs::{self, File};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::{Fault, Gpu, Sim};

pub struct Profile {
    /// What NVML is asked by. Every other call takes the ID.
    pub index: u32,
    pub id: u32,
    pub slices: u32,
    /// In memory slices.
    pub size: u32,
    pub starts: &'static [u32],
    pub most: u32,
    /// On an H100 with 80 GB.
    pub name: &'static str,
}

const fn profile(
    index: u32,
    id: u32,
    [slices, size, most]: [u32; 3],
    starts: &'static [u32],
    name: &'static str,
) -> Profile {
    Profile {
        index,
        id,
        slices,
        size,
        starts,
        most,
        name,
    }
}

/// Those of the A100 and the H100.
pub const PROFILES: [Profile; 7] = [
    profile(0, 19, [1, 1, 7], &[0, 1, 2, 3, 4, 5, 6], "1g.10gb"),
    profile(1, 14, [2, 2, 3], &[0, 2, 4], "2g.20gb"),
    profile(2, 9, [3, 4, 2], &[0, 4], "3g.40gb"),
    profile(3, 5, [4, 4, 1], &[0], "4g.40gb"),
    profile(4, 0, [7, 8, 1], &[0], "7g.80gb"),
    profile(7, 20, [1, 1, 1], &[0, 1, 2, 3, 4, 5, 6], "1g.10gb+me"),
    profile(9, 15, [1, 2, 4], &[0, 2, 4, 6], "1g.20gb"),
];

/// How many IDs there are for GPU instances.
pub(crate) const INSTANCE_IDS: u32 = 15;

impl Profile {
    pub fn with_id(id: u32) -> Option<&'static Self> {
        PROFILES.iter().find(|own| own.id == id)
    }

    /// A bit for each memory slice.
    pub fn span(&self, start: u32) -> u32 {
        ((1 << self.size) - 1) << start
    }

    pub(crate) fn memory_mib(&self, gpu: &Gpu) -> u64 {
        let sizes = if gpu.memory_mib() < 50_000 {
            [4864, 9856, 19968, 40192]
        } else {
            [9984, 20096, 40448, 81152]
        };
        sizes[self.size.ilog2() as usize]
    }
}

/// The minor number of the node that gives access to a GPU instance. Those of its compute instances follow it.
pub fn capability(gpu_minor: u32, instance: u32) -> u32 {
    3 + (gpu_minor * INSTANCE_IDS + instance) * 9
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub id: u32,
    pub profile: u32,
    pub start: u32,
    pub computes: Vec<Compute>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Compute {
    pub id: u32,
    pub slices: u32,
    pub uuid: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mig {
    pub is_enabled: bool,
    /// The mode after the next reset.
    pub pending: bool,
    pub instances: Vec<Instance>,
    /// No UUID is given twice, and IDs go round.
    serial: u32,
    boot_id: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Invalid,
    ModeIsOff,
    NoRoom,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the driver refuses: {self:?}")
    }
}

impl std::error::Error for Refusal {}

impl Instance {
    /// That of its first compute instance.
    pub fn uuid(&self) -> &str {
        self.computes.first().map_or("", |own| &own.uuid)
    }
}

impl Mig {
    /// Instances never outlast a reset. Only Ampere keeps its mode, and elsewhere a boot script may set it.
    pub(crate) fn reset(&mut self, gpu: &Gpu) {
        self.is_enabled = if gpu.is_ampere() {
            self.pending
        } else {
            gpu.mig
        };
        self.pending = self.is_enabled;
        self.instances.clear();
    }

    pub fn instance(&mut self, id: u32) -> Result<&mut Instance, Refusal> {
        self.instances
            .iter_mut()
            .find(|own| own.id == id)
            .ok_or(Refusal::Invalid)
    }

    /// Returns the new instance's ID.
    pub fn create(&mut self, profile: u32, start: u32) -> Result<u32, Refusal> {
        let own = Profile::with_id(profile).filter(|own| own.starts.contains(&start));
        let own = own.ok_or(Refusal::Invalid)?;
        if !self.is_enabled {
            return Err(Refusal::ModeIsOff);
        }
        let overlaps = |other: &Instance| {
            Profile::with_id(other.profile)
                .is_some_and(|its| its.span(other.start) & own.span(start) != 0)
        };
        let alike = self
            .instances
            .iter()
            .filter(|other| other.profile == profile);
        if self.instances.iter().any(overlaps) || alike.count() >= own.most as usize {
            return Err(Refusal::NoRoom);
        }
        self.serial += 1;
        let mut ids = (self.serial..).map(|number| number % INSTANCE_IDS);
        let id = ids.find(|id| self.instances.iter().all(|other| other.id != *id));
        let id = id.ok_or(Refusal::NoRoom)?;
        self.instances.push(Instance {
            id,
            profile,
            start,
            computes: Vec::new(),
        });
        Ok(id)
    }

    /// Returns the new compute instance's ID.
    pub fn create_compute(
        &mut self,
        gpu: &Gpu,
        instance: u32,
        slices: u32,
    ) -> Result<u32, Refusal> {
        self.serial += 1;
        let uuid = format!("MIG-{:08x}{}", self.serial, &gpu.uuid[12..]);
        let instance = self.instance(instance)?;
        let room = Profile::with_id(instance.profile).map_or(0, |own| own.slices);
        if instance.computes.iter().map(|own| own.slices).sum::<u32>() + slices > room {
            return Err(Refusal::NoRoom);
        }
        let id = instance.computes.last().map_or(0, |own| own.id + 1);
        instance.computes.push(Compute { id, slices, uuid });
        Ok(id)
    }
}

impl Sim {
    /// Reads and changes the GPU's state, under a lock that all processes keep to.
    pub fn with_mig<T>(&self, gpu: &Gpu, change: impl FnOnce(&mut Mig) -> T) -> Result<T> {
        let lock = File::options()
            .create(true)
            .append(true)
            .open(self.0.join("mig.lock"))?;
        lock.lock()?;
        let file = self.0.join(format!("mig.{}", gpu.uuid));
        let before = match fs::read(&file) {
            Ok(bytes) => serde_json::from_slice(&bytes)?,
            Err(_) => Mig {
                pending: gpu.mig,
                ..Mig::default()
            },
        };
        let (mut mig, boot_id) = (before.clone(), fs::read_to_string(self.boot_id_file())?);
        if mig.boot_id != boot_id {
            mig.boot_id = boot_id;
            mig.reset(gpu);
        }
        let result = change(&mut mig);
        if mig != before {
            // The agent is killed at any moment, and the driver's state must not tear.
            let draft = self.0.join("mig.draft");
            fs::write(&draft, serde_json::to_vec(&mig)?)?;
            fs::rename(draft, file)?;
        }
        Ok(result)
    }

    /// Its instances are in the order of their starts.
    pub fn mig(&self, gpu: &Gpu) -> Result<Mig> {
        let mut mig = self.with_mig(gpu, |own| own.clone())?;
        mig.instances.sort_by_key(|own| own.start);
        Ok(mig)
    }

    /// As `nvidia-smi mig -cgi PROFILE:START -C`. Returns the UUID.
    pub fn cut(&self, gpu: &Gpu, profile: u32, start: u32) -> Result<String> {
        let slices = Profile::with_id(profile).context("no such profile")?.slices;
        self.with_mig(gpu, |mig| {
            let id = mig.create(profile, start)?;
            mig.create_compute(gpu, id, slices)?;
            Ok(mig.instance(id)?.uuid().into())
        })?
    }

    pub(crate) fn is_busy(&self, compute: &Compute) -> bool {
        self.has(&compute.uuid, Fault::Busy)
    }
}

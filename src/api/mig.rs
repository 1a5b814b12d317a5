//! Multi-Instance GPU: how a rule cuts a GPU into instances, and what a node says of them.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("!has(self.profiles) || !has(self.onDemand) || !self.onDemand").message("set either profiles or onDemand"))]
pub struct MigRule {
    /// A fixed layout: how many instances of each profile the GPU has, as in {3g.40gb: 1, 1g.10gb: 3}.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("minProperties" = 1, "maxProperties" = 16))]
    pub profiles: Option<BTreeMap<String, u32>>,
    /// Cut each instance when a pod asks for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_demand: Option<bool>,
}

/// An instance, or the place for one.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub struct Slot {
    /// The ID of its profile.
    pub profile: u32,
    /// The first of its memory slices.
    pub start: u32,
}

impl Slot {
    /// Its ID for the kubelet and for CDI. Unlike an instance's UUID, this outlasts a reboot.
    pub fn id_on(self, gpu: &str) -> String {
        format!("{gpu}::mig-{self}")
    }

    /// The GPU and the slot in such an ID. What follows an `@` is another name for it.
    pub fn in_id(id: &str) -> Option<(&str, Self)> {
        let (gpu, rest) = id.split_once("::mig-")?;
        Some((gpu, rest.split('@').next()?.parse().ok()?))
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.profile, self.start)
    }
}

impl FromStr for Slot {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (profile, start) = text.split_once('-').ok_or(())?;
        Ok(Self {
            profile: profile.parse().map_err(drop)?,
            start: start.parse().map_err(drop)?,
        })
    }
}

/// A size of instance.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Profile {
    /// The driver's number for it.
    pub id: u32,
    /// Its name, such as 2g.20gb.
    pub name: String,
    /// What pods ask for.
    pub resource: String,
    /// How many of the GPU's compute slices an instance has.
    pub compute_slices: u32,
    /// How many of the GPU's memory slices an instance covers. No two instances cover the same one.
    pub memory_slices: u32,
    /// The memory slices at which an instance can start.
    pub starts: Vec<u32>,
    /// The most instances of it that the GPU can have.
    pub most: u32,
    /// An instance's memory.
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u64,
    /// An instance's streaming multiprocessors.
    pub multiprocessors: u32,
    /// An instance's engines.
    #[serde(default)]
    pub engines: Engines,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Engines {
    /// Copy engines.
    pub copy: u32,
    /// Video decoders.
    pub decoder: u32,
    /// Video encoders.
    pub encoder: u32,
    /// JPEG decoders.
    pub jpeg: u32,
    /// Optical flow accelerators.
    pub ofa: u32,
}

impl Profile {
    pub fn slots(&self) -> impl Iterator<Item = Slot> + Clone {
        self.starts.iter().map(|start| Slot {
            profile: self.id,
            start: *start,
        })
    }

    /// How many instances of it there can be at once.
    pub fn count(&self) -> u32 {
        u32::try_from(self.starts.len()).map_or(self.most, |places| places.min(self.most))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MigStatus {
    /// True when an instance is cut for each pod that asks for one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub on_demand: bool,
    /// How many compute slices the whole GPU has.
    pub compute_slices: u32,
    /// The profiles that pods can ask for. Unless it is cut on demand, their starts are those of the instances that exist.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub profiles: Vec<Profile>,
    /// The instances that exist.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub instances: Vec<InstanceStatus>,
    /// The places that are off offer for as long as pods hold the instances that they overlap.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub withdrawn: Vec<Slot>,
    /// The places that are off offer because of a fault, or of a process that is in no pod.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub closed: Vec<Slot>,
    /// The faults that reach one instance only.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<InstanceFault>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct InstanceStatus {
    /// Its profile and its place.
    pub slot: Slot,
    /// Its UUID, which may change when it is cut again.
    pub uuid: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct InstanceFault {
    /// The instance.
    pub slot: Slot,
    /// Why it is unhealthy.
    pub reason: String,
    /// The same, in words.
    pub message: String,
    /// True when it stays so until it is cleared, and false when the fault may pass.
    pub fatal: bool,
}

pub fn profile_of(profiles: &[Profile], slot: Slot) -> Option<&Profile> {
    profiles.iter().find(|own| own.id == slot.profile)
}

/// For a person: `2g.20gb at slice 4`.
pub fn describe(profiles: &[Profile], slot: Slot) -> String {
    match profile_of(profiles, slot) {
        Some(profile) => format!("{} at slice {}", profile.name, slot.start),
        None => format!("profile {} at slice {}", slot.profile, slot.start),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_reads_back_and_a_shares_does_not_pass_for_one() {
        let slot = Slot {
            profile: 19,
            start: 6,
        };
        let id = slot.id_on("GPU-a");
        assert_eq!(Slot::in_id(&id), Some(("GPU-a", slot)));
        assert_eq!(Slot::in_id(&(id + "@MIG-b-c")), Some(("GPU-a", slot)));
        for other in ["GPU-a", "GPU-a::3", "GPU-a::mig-19", "GPU-a::mig-19-x"] {
            assert_eq!(Slot::in_id(other), None, "{other}");
        }
    }
}

//! What a pod's labels and annotations say about its gang, its domain and its placement.

mod framework;
mod membership;
mod mistakes;
mod queueing;
mod wishes;

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use k8s_openapi::jiff::Timestamp;

pub use self::framework::{SourceKind, SourceRef, is_role_label, role, tier};
pub use self::membership::{
    Link, Membership, Size, Template, derived_from, domain, foreign_group_name, membership,
};
#[cfg(test)]
pub use self::mistakes::KNOWN_KEYS;
pub use self::mistakes::mistakes;
pub use self::queueing::{Admitted, QueueWish, foreign_queue, seconds};
pub use self::wishes::{fill_in, on_device_fault, spec as wishes};
use super::mig::Slot;
use super::names::label::RANKS;
use super::names::resource;

pub fn annotation<'a>(meta: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    meta.annotations
        .as_ref()?
        .get(key)
        .map(|value| value.trim())
}

pub fn label<'a>(meta: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    meta.labels
        .as_ref()?
        .get(key)
        .map(String::as_str)
        .filter(|value| !value.is_empty())
}

pub fn controller(meta: &ObjectMeta) -> Option<&OwnerReference> {
    let mut owners = meta.owner_references.iter().flatten();
    owners.find(|owner| owner.controller == Some(true))
}

pub fn controller_uid(meta: &ObjectMeta) -> Option<&str> {
    controller(meta).map(|owner| &*owner.uid)
}

pub fn internal_address(node: &Node) -> Option<IpAddr> {
    node.status
        .as_ref()?
        .addresses
        .as_ref()?
        .iter()
        .find(|address| address.type_ == "InternalIP")?
        .address
        .parse()
        .ok()
}

pub fn comma_list(text: &str) -> Vec<String> {
    text.split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
        .map(String::from)
        .collect()
}

/// The pod's place among its gang's members, where its controller gives it one.
pub fn rank(meta: &ObjectMeta) -> Option<u32> {
    RANKS
        .into_iter()
        .find_map(|key| label(meta, key)?.parse().ok())
}

/// One try at starting a gang. The start is whole once `size` pods carry its `id`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attempt {
    pub id: String,
    pub time: Timestamp,
    pub size: usize,
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{},{}", self.id, self.time, self.size)
    }
}

impl FromStr for Attempt {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let mut parts = text.split(',');
        let mut next = || parts.next().ok_or(());
        Ok(Self {
            id: next()?.into(),
            time: next()?.parse().map_err(drop)?,
            size: next()?.parse().map_err(drop)?,
        })
    }
}

/// The GPU of each container that takes shares. On a node with on-demand GPUs, the key `nvidia.com/gpu` has all the
/// pod's whole ones, joined by `+`. In the same way, a MIG resource has the IDs of the pod's instances.
pub type DeviceAssignment = BTreeMap<String, String>;

pub fn whole_gpus(note: &DeviceAssignment) -> impl Iterator<Item = &str> {
    note.get(resource::GPU)
        .into_iter()
        .flat_map(|gpus| gpus.split('+'))
}

/// Every GPU that the note names.
pub fn noted_gpus(note: &DeviceAssignment) -> impl Iterator<Item = &str> {
    let ids = note.values().flat_map(|ids| ids.split('+'));
    ids.map(|id| Slot::in_id(id).map_or(id, |(gpu, _)| gpu))
}

/// Each MIG instance that the note names, with its resource and its GPU.
pub fn noted_instances(note: &DeviceAssignment) -> impl Iterator<Item = (&str, &str, Slot)> {
    note.iter().flat_map(|(resource, ids)| {
        let slots = ids.split('+').filter_map(Slot::in_id);
        slots.map(|(gpu, slot)| (resource.as_str(), gpu, slot))
    })
}

/// Reads `a=1,b=2`, passing over what is not a pair.
pub fn parse_pairs(text: &str) -> BTreeMap<String, String> {
    text.split(',')
        .filter_map(|pair| pair.split_once('='))
        .map(|(key, value)| (key.into(), value.into()))
        .collect()
}

pub fn format_pairs(pairs: &BTreeMap<String, String>) -> String {
    pairs
        .iter()
        .map(|(key, value)| format!("{key}={value}"))
        .collect::<Vec<_>>()
        .join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_attempt_reads_back_and_garbage_does_not() {
        let text = "ab12,2026-01-02T03:04:05Z,4";
        assert_eq!(text.parse::<Attempt>().unwrap().to_string(), text);
        assert!("ab12,yesterday,4".parse::<Attempt>().is_err());
    }

    crate::fuzz::fuzz! {
        fn what_is_read_from_a_binding_is_written_back_the_same(
            attempt in ["ab12,2026-01-02T03:04:05.678Z,4"],
            note in ["main=GPU-a,nvidia.com/gpu=GPU-b+GPU-c"]
        ) {
            if let Ok(attempt) = attempt.parse::<Attempt>() {
                assert_eq!(attempt.to_string().parse(), Ok(attempt));
            }
            assert_eq!(parse_pairs(&format_pairs(&parse_pairs(&note))), parse_pairs(&note));
        }
    }
}

//! The kubelet's own file of allocations. It is no public interface, so it is read only for what nothing
//! else tells: init containers whose devices came from another plugin, or whose record was lost.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use crate::agent::ledger::{Holder, Holding};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Checkpoint {
    data: Data,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Data {
    pod_device_entries: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Entry {
    #[serde(rename = "PodUID")]
    pod_uid: String,
    container_name: String,
    resource_name: String,
    /// By NUMA node.
    #[serde(rename = "DeviceIDs")]
    device_ids: BTreeMap<String, Vec<String>>,
}

/// What these containers hold. Nothing, if the file cannot be read.
pub fn holdings(plugin_dir: &Path, of: &[Holder]) -> Vec<Holding> {
    let file = std::fs::read(plugin_dir.join(super::CHECKPOINT)).unwrap_or_default();
    let entries = serde_json::from_slice::<Checkpoint>(&file)
        .map(|file| file.data.pod_device_entries)
        .unwrap_or_default();
    let holding = |entry: Entry| {
        let holder = of.iter().find(|h| {
            h.uid.as_ref() == Some(&entry.pod_uid) && h.container == entry.container_name
        })?;
        let ids = entry.device_ids.into_values().flatten().collect();
        Some(Holding {
            resource: entry.resource_name,
            ids,
            holder: Some(holder.clone()),
            ..Holding::default()
        })
    };
    entries.into_iter().filter_map(holding).collect()
}

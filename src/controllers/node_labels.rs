//! The Node labels that users select on. NVIDIA's feature discovery may be writing the same ones.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::api::names::{annotation, label};
use crate::api::node_devices::{DeviceStatus, NodeDevicesStatus, Vendor};
use crate::api::workload;
use crate::model::Labels;
use crate::vendors;

pub fn wanted(status: &NodeDevicesStatus) -> Labels {
    let mut labels = Labels::new();
    let mut set = |key: &str, value: &str| {
        labels.extend(
            Some(label_value(value))
                .filter(|value| !value.is_empty())
                .map(|value| (key.into(), value)),
        );
    };
    for vendor in Vendor::ALL {
        let devices: Vec<&DeviceStatus> = status
            .devices
            .iter()
            .filter(|device| device.vendor == vendor && !device.vanished)
            .collect();
        // A device that never answered has no product.
        if let Some(first) = devices.iter().find(|device| !device.product.is_empty()) {
            for (key, value) in vendors::of(vendor).labels(first, &devices, status) {
                set(&key, &value);
            }
        }
    }
    set(
        label::CLIQUE,
        status
            .fabric
            .as_ref()
            .map_or("", |fabric| &fabric.clique_id),
    );
    labels
}

fn label_value(text: &str) -> String {
    let kept: String = text
        .chars()
        .filter(|c| c.is_ascii_alphanumeric() || "-_. ".contains(*c))
        .collect();
    let joined: String = kept
        .split_whitespace()
        .collect::<Vec<_>>()
        .join("-")
        .chars()
        .take(63)
        .collect();
    joined
        .trim_matches(|c: char| !c.is_ascii_alphanumeric())
        .into()
}

/// The merge patch for the Node, if it needs one. Oarlock sets a label that is absent, and changes or
/// removes only one that still has the value it gave it.
pub fn patch(current: &Labels, owned: &Labels, wanted: &Labels) -> Option<Value> {
    let is_ours = |key: &String| {
        current
            .get(key)
            .is_none_or(|value| owned.get(key) == Some(value))
    };
    let now_owned: Labels = wanted
        .iter()
        .filter(|(key, _)| is_ours(key))
        .map(|(k, v)| (k.clone(), v.clone()))
        .collect();
    let keys = owned
        .keys()
        .chain(now_owned.keys())
        .filter(|key| is_ours(key) && current.get(*key) != now_owned.get(*key));
    let changes: BTreeMap<_, _> = keys.map(|key| (key, now_owned.get(key))).collect();
    let record = (!now_owned.is_empty()).then(|| workload::format_pairs(&now_owned));
    (!changes.is_empty() || now_owned != *owned)
        .then(|| json!({"metadata": {"labels": changes, "annotations": {annotation::OWNED_LABELS: record}}}))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patched(current: &str, owned: &str, wanted: &str) -> Option<(Value, Value)> {
        let [current, owned, wanted] = [current, owned, wanted].map(workload::parse_pairs);
        let patch = patch(&current, &owned, &wanted)?;
        Some((
            patch["metadata"]["labels"].clone(),
            patch["metadata"]["annotations"][annotation::OWNED_LABELS].clone(),
        ))
    }

    #[test]
    fn own_labels_are_set_changed_and_removed() {
        assert_eq!(
            patched("a=1,b=1", "a=1,b=1", "a=2,c=3"),
            Some((json!({"a": "2", "b": null, "c": "3"}), json!("a=2,c=3")))
        );
        assert_eq!(patched("a=1", "a=1", "a=1"), None);
    }

    #[test]
    fn another_writers_value_is_left_alone() {
        assert_eq!(patched("a=theirs", "", "a=1"), None);
        assert_eq!(
            patched("a=theirs", "a=1", "a=1"),
            Some((json!({}), json!(null)))
        );
        assert_eq!(patched("a=1", "", ""), None);
    }

    #[test]
    fn a_product_name_becomes_a_valid_value() {
        assert_eq!(
            label_value(" NVIDIA  GeForce(R) RTX 4090 (D)"),
            "NVIDIA-GeForceR-RTX-4090-D"
        );
        let stem = "a".repeat(62);
        assert_eq!(label_value(&format!("{stem} b")), stem);
    }
}

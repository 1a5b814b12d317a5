//! The Node labels of AMD's own labeller.

use itertools::Itertools;

use crate::api::node_devices::{AmdTraits, DeviceStatus};

/// The part of a label's name after the slash can be no longer.
const LONGEST_NAME: usize = 63;

fn word(text: &str) -> String {
    let is_kept = |c: &char| c.is_ascii_alphanumeric() || "-_.".contains(*c);
    let kept: String = text
        .split_whitespace()
        .join("_")
        .chars()
        .filter(is_kept)
        .collect();
    kept.trim_matches(|c: char| !c.is_ascii_alphanumeric())
        .into()
}

/// A value that is not known is empty.
fn values(gpu: &DeviceStatus, amd: &AmdTraits) -> [(&'static str, String); 10] {
    let gib = gpu.memory_mib.saturating_add(512) / 1024;
    // Vega, and the Instinct chips that descend from it.
    let is_ai = matches!(
        amd.gfx_target,
        90000 | 90004 | 90006 | 90008 | 90010 | 90400..=90599
    );
    let can_be_partitioned = amd.partition_mode.is_some().to_string();
    [
        ("device-id", amd.device_id.clone()),
        ("product-name", gpu.product.clone()),
        (
            "vram",
            if gib > 0 {
                format!("{gib}G")
            } else {
                String::new()
            },
        ),
        ("simd-count", amd.simds.to_string()),
        ("cu-count", amd.compute_units.to_string()),
        ("family", if is_ai { "AI" } else { "" }.into()),
        (
            "driver-version",
            amd.driver_version.clone().unwrap_or_default(),
        ),
        (
            "compute-memory-partition",
            amd.partition_mode.clone().unwrap_or_default(),
        ),
        ("compute-partitioning-supported", can_be_partitioned.clone()),
        ("memory-partitioning-supported", can_be_partitioned),
    ]
}

/// Where the devices differ, each value goes into a label's name, and the label says how many have it.
pub fn of(gpus: &[&DeviceStatus]) -> Vec<(String, String)> {
    let all = gpus
        .iter()
        .filter_map(|gpu| Some(values(gpu, gpu.amd.as_ref()?)));
    let counts = all
        .flatten()
        .map(|(key, value)| (key, word(&value)))
        .counts();
    let kinds = counts.keys().counts_by(|(key, _)| *key);
    let label = |((key, value), count): (&(&str, String), &usize)| {
        let (name, text) = match kinds[key] {
            1 => (format!("gpu.{key}"), value.clone()),
            _ => (format!("gpu.{key}.{value}"), count.to_string()),
        };
        (!value.is_empty() && name.len() <= LONGEST_NAME).then(|| (format!("amd.com/{name}"), text))
    };
    counts.iter().filter_map(label).collect()
}

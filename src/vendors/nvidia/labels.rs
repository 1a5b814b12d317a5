//! The Node labels of NVIDIA's feature discovery.

use itertools::Itertools;

use crate::api::mig::Profile;
use crate::api::names::resource::GPU;
use crate::api::node_devices::{DeviceStatus, NodeDevicesStatus};
use crate::api::sharing_policy::Strategy;
use crate::model::Labels;

pub fn of(first: &DeviceStatus, gpus: &[&DeviceStatus], status: &NodeDevicesStatus) -> Labels {
    let capability = first.compute_capability.as_deref().unwrap_or_default();
    let (major, minor) = capability.split_once('.').unwrap_or_default();
    let uses = |strategy| gpus.iter().any(|gpu| gpu.strategy == strategy);
    let strategy = if uses(Strategy::Mps) {
        "mps"
    } else if uses(Strategy::TimeSlicing) {
        "time-slicing"
    } else {
        "none"
    };
    let version = status.nvidia_driver_version.clone().unwrap_or_default();
    let mut labels = Labels::from([
        ("nvidia.com/gpu.product".into(), first.product.clone()),
        ("nvidia.com/gpu.count".into(), gpus.len().to_string()),
        ("nvidia.com/gpu.memory".into(), first.memory_mib.to_string()),
        ("nvidia.com/gpu.compute.major".into(), major.into()),
        ("nvidia.com/gpu.compute.minor".into(), minor.into()),
        ("nvidia.com/gpu.sharing-strategy".into(), strategy.into()),
        ("nvidia.com/cuda.driver-version.full".into(), version),
        (
            "nvidia.com/mig.capable".into(),
            status.mig_capable.to_string(),
        ),
    ]);
    labels.extend(of_instances(&first.product, gpus));
    labels
}

/// Where instances are offered as `nvidia.com/gpu`, that resource's labels describe an instance.
fn of_instances(product: &str, gpus: &[&DeviceStatus]) -> Labels {
    let profiles = gpus.iter().flat_map(|gpu| gpu.profiles());
    let by_resource = profiles.into_group_map_by(|own| own.resource.as_str());
    let mut labels = Labels::new();
    for (resource, alike) in &by_resource {
        let (first, count) = (
            alike[0],
            alike.iter().map(|own| u64::from(own.count())).sum(),
        );
        let name = if alike.iter().map(|own| &own.name).all_equal() {
            first.name.replace('+', ".")
        } else {
            "INVALID".into()
        };
        labels.insert(
            format!("{resource}.product"),
            format!("{product}-MIG-{name}"),
        );
        let each =
            figures(first, count).map(|(key, own)| (format!("{resource}.{key}"), own.to_string()));
        labels.extend(each);
    }
    if gpus.iter().any(|gpu| gpu.mig.is_some()) {
        let strategy = if by_resource.contains_key(GPU) {
            "single"
        } else {
            "mixed"
        };
        labels.insert("nvidia.com/mig.strategy".into(), strategy.into());
    }
    labels
}

fn figures(profile: &Profile, count: u64) -> [(&'static str, u64); 10] {
    let engines = profile.engines;
    [
        ("count", count),
        ("memory", profile.memory_mib),
        ("multiprocessors", profile.multiprocessors.into()),
        ("slices.gi", profile.compute_slices.into()),
        ("slices.ci", profile.compute_slices.into()),
        ("engines.copy", engines.copy.into()),
        ("engines.decoder", engines.decoder.into()),
        ("engines.encoder", engines.encoder.into()),
        ("engines.jpeg", engines.jpeg.into()),
        ("engines.ofa", engines.ofa.into()),
    ]
}

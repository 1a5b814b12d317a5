use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::Device;
use kube::ResourceExt;
use serde_json::{Value, json};
use uuid::Uuid;

use super::allocated::Allocated;
use super::slices;
use crate::agent::ledger::{ClaimId, Driver};
use crate::api::key::Key;
use crate::api::names::dra::GPU_DRIVER;

fn config(source: &str, requests: &[&str], sharing: &Value) -> Value {
    let parameters = json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing});
    json!({"source": source, "requests": requests, "opaque": {"driver": GPU_DRIVER, "parameters": parameters}})
}

/// A claim with these requests and devices in the pool `n`.
fn read(devices: &[(&str, &str)], configs: &[Value]) -> Result<Allocated, String> {
    let result = |(request, device): &(&str, &str)| json!({"request": request, "driver": GPU_DRIVER, "pool": "n", "device": device});
    let devices =
        json!({"results": devices.iter().map(result).collect::<Value>(), "config": configs});
    let claim = json!({"metadata": {"uid": Uuid::max()}, "spec": {}, "status": {"allocation": {"devices": devices}}});
    let id = ClaimId {
        driver: Driver::Gpu,
        key: Key::new("team", "c"),
        uid: Uuid::max(),
    };
    Allocated::read(serde_json::from_value(claim).unwrap(), &id, "n")
}

#[test]
fn a_claims_configuration_overrides_its_classes_for_the_requests_that_it_names() {
    let mps = json!({"strategy": "MPS"});
    let configs = [
        config("FromClaim", &["a"], &mps),
        config("FromClass", &[], &mps),
    ];
    let found = read(
        &[("a/large", "gpu-0"), ("b", "gpu-1"), ("c", "gpu-2-share-0")],
        &configs,
    )
    .unwrap();
    let each = found.devices.iter().map(|own| (&*own.request, own.config));
    assert_eq!(
        each.collect::<Vec<_>>(),
        [("a", Some(1)), ("b", Some(0)), ("c", None)]
    );
}

#[test]
fn a_claim_that_cannot_be_served_is_told_why() {
    let mps = |fields: Value| {
        config(
            "FromClaim",
            &[],
            &json!({"strategy": "MPS", "mpsConfig": fields}),
        )
    };
    for (device, config, cause) in [
        ("gpu-vfio-0", mps(json!({})), "has no device gpu-vfio-0"),
        (
            "gpu-0-share-1",
            config("FromClaim", &["r"], &json!({"strategy": "MPS"})),
            "cannot apply to gpu-0-share-1",
        ),
        (
            "gpu-0",
            config("FromClaim", &[], &json!({"strategy": "mps"})),
            "sharing.strategy",
        ),
        ("gpu-0", config("FromClaim", &[], &json!(7)), "sharing"),
        (
            "gpu-0",
            mps(json!({"defaultActiveThreadPercentage": -1})),
            "defaultActiveThreadPercentage",
        ),
    ] {
        let refusal = read(&[("r", device)], &[config]).err().unwrap_or_default();
        assert!(refusal.contains(cause), "{cause}: {refusal}");
    }
}

#[test]
fn a_pool_gets_a_new_generation_only_when_its_devices_change() {
    let node: Node =
        serde_json::from_value(json!({"metadata": {"name": "n".repeat(253), "uid": "u"}})).unwrap();
    let mut existing = std::collections::BTreeMap::new();
    let mut publish = |count: usize| {
        let devices = (0..count).map(|index| Device {
            name: format!("d{index}"),
            ..Device::default()
        });
        let made = slices::pool(Driver::Gpu, &node, &devices.collect::<Vec<_>>(), &existing);
        existing = made
            .iter()
            .map(|own| (own.name_any(), own.clone()))
            .collect();
        assert!(existing.keys().all(|name| name.len() <= 253));
        (
            made[0].spec.pool.generation,
            made[0].spec.pool.resource_slice_count,
            existing.len(),
        )
    };
    assert_eq!(
        [0, 0, 129, 129, 128].map(&mut publish),
        [(1, 1, 1), (1, 1, 1), (2, 2, 2), (2, 2, 2), (3, 1, 1)]
    );
}

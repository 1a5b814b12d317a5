//! Keeps `crds/` equal to the types. `make generate` rewrites the files.

use std::path::Path;

use kube::CustomResourceExt;
use serde_json::{Value, json};

use super::{
    compute_domain, coscheduling, node_devices, nvidia_domain, pod_group, queue, sharing_policy,
};

/// Kubernetes has no unsigned formats, and must refuse what the types could not read back.
fn portable(schema: &mut Value) {
    match schema {
        Value::Object(fields) => {
            let maximum = match fields.get("format").and_then(Value::as_str) {
                Some("uint32") => Some(("int32", Some(i32::MAX))),
                Some("uint64") => Some(("int64", None)),
                _ => None,
            };
            if let Some((format, maximum)) = maximum {
                fields.insert("format".into(), json!(format));
                if let Some(maximum) = maximum {
                    fields.entry("maximum").or_insert(json!(maximum));
                }
            }
            // kubectl's own validation refuses a null among an enum's values.
            if let Some(Value::Array(values)) = fields.get_mut("enum") {
                values.retain(|value| !value.is_null());
            }
            fields.values_mut().for_each(portable);
        }
        Value::Array(items) => items.iter_mut().for_each(portable),
        _ => {}
    }
}

#[test]
fn the_generated_crds_match_the_types() {
    let crds = [
        compute_domain::ComputeDomain::crd(),
        node_devices::NodeDevices::crd(),
        pod_group::PodGroup::crd(),
        queue::Queue::crd(),
        sharing_policy::SharingPolicy::crd(),
    ];
    let optional = [
        ("config/coscheduling", coscheduling::ForeignGroup::crd()),
        ("config/nvidia-domains", nvidia_domain::NvidiaDomain::crd()),
    ];
    for (folder, crd) in crds.into_iter().map(|crd| ("crds", crd)).chain(optional) {
        let path = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join(format!("{folder}/{}.yaml", crd.spec.names.plural));
        let mut value = serde_json::to_value(crd).unwrap();
        portable(&mut value);
        let text = format!(
            "# Generated from src/api by `make generate`.\n{}",
            serde_saphyr::to_string(&value).unwrap()
        );
        if std::env::var_os("UPDATE_GENERATED").is_some() {
            std::fs::write(&path, &text).unwrap();
        }
        assert!(
            std::fs::read_to_string(&path).unwrap() == text,
            "{} is out of date: run `make generate`",
            path.display()
        );
    }
}

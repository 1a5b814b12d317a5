//! The writes that the reconcilers and the scheduler share. Each is conditional on the UID or the version that
//! was read.

use std::collections::BTreeMap;

use kube::api::{DeleteParams, Patch, Preconditions};
use kube::core::FinalizerExt;
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::api::names::label;

use crate::client::watch::Watchable;
use crate::client::{Error, request};

/// The labels of an object that Oarlock makes, and so may delete.
pub fn derived_labels() -> BTreeMap<String, String> {
    [(label::DERIVED.into(), "true".into())].into()
}

pub fn is_derived<K: Watchable>(object: &K) -> bool {
    object.labels().contains_key(label::DERIVED)
}

pub async fn set_finalizer<K: Watchable>(
    api: &Api<K>,
    object: &K,
    finalizer: &str,
    wanted: bool,
) -> Result<(), Error> {
    if object.has_finalizer(finalizer) == wanted {
        return Ok(());
    }
    let mut changed = object.clone();
    if wanted {
        changed.add_finalizer(finalizer);
    } else {
        changed.remove_finalizer(finalizer);
    }
    let metadata = json!({
        "resourceVersion": object.resource_version(),
        "finalizers": changed.finalizers(),
    });
    let patch = Patch::Merge(json!({"metadata": metadata}));
    request::patch(api, &object.name_any(), &patch).await
}

pub async fn delete<K: Watchable>(api: &Api<K>, object: &K) -> Result<(), Error> {
    let params = DeleteParams::default().preconditions(Preconditions {
        uid: object.uid(),
        resource_version: None,
    });
    request::delete(api, &object.name_any(), &params).await
}

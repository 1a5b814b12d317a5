//! The writes that the reconcilers share. Each is conditional on the version that was read.

use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::{Api, ResourceExt};
use serde::Serialize;
use serde_json::json;

use crate::api::names::label;
use crate::client::watch::Watchable;
use crate::client::{Error, call};

pub fn has_finalizer<K: Watchable>(object: &K, finalizer: &str) -> bool {
    object.finalizers().iter().any(|own| own == finalizer)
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
    if has_finalizer(object, finalizer) == wanted {
        return Ok(());
    }
    let others = object
        .finalizers()
        .iter()
        .map(String::as_str)
        .filter(|own| *own != finalizer);
    let finalizers: Vec<_> = others.chain(wanted.then_some(finalizer)).collect();
    let patch = json!({"metadata": {"resourceVersion": object.resource_version(), "finalizers": finalizers}});
    call(api.patch(
        &object.name_any(),
        &PatchParams::default(),
        &Patch::Merge(patch),
    ))
    .await
    .map(drop)
}

pub async fn replace<K: Watchable + Serialize>(api: &Api<K>, object: &K) -> Result<K, Error> {
    call(api.replace(&object.name_any(), &PostParams::default(), object)).await
}

pub async fn replace_status<K: Watchable + Serialize>(
    api: &Api<K>,
    object: &K,
) -> Result<K, Error> {
    call(api.replace_status(&object.name_any(), &PostParams::default(), object)).await
}

pub async fn delete<K: Watchable>(api: &Api<K>, object: &K) -> Result<(), Error> {
    let preconditions = Some(Preconditions {
        uid: object.uid(),
        resource_version: None,
    });
    call(api.delete(
        &object.name_any(),
        &DeleteParams {
            preconditions,
            ..DeleteParams::default()
        },
    ))
    .await
    .map(drop)
}

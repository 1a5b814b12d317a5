//! Calls on one object. kube's own methods fail on a reply that they cannot read whole, even when the write succeeded.
//! These read a reply as a watch does, or not at all.

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{
    DeleteParams, EvictParams, GetParams, ListParams, Patch, PatchParams, PostParams, Preconditions,
};
use kube::core::{Request, request};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::lenient::Lenient;
use super::watch::Watchable;
use super::{Error, call};
use crate::api::names::MANAGER;

type Built = Result<http::Request<Vec<u8>>, request::Error>;

async fn send<K: Watchable, Reply: DeserializeOwned>(
    api: &Api<K>,
    build: impl FnOnce(Request) -> Built,
) -> Result<Reply, Error> {
    let request = build(Request::new(api.resource_url()));
    let client = api.clone().into_client();
    call(async move {
        let request = request.map_err(kube::Error::BuildRequest)?;
        client.request(request).await
    })
    .await
}

async fn read<K: Watchable>(
    api: &Api<K>,
    build: impl FnOnce(Request) -> Built,
) -> Result<K, Error> {
    let Lenient(reply) = send(api, build).await?;
    reply.map_err(|unreadable| Error::Unreadable(unreadable.cause))
}

async fn discard<K: Watchable>(
    api: &Api<K>,
    build: impl FnOnce(Request) -> Built,
) -> Result<(), Error> {
    send::<K, IgnoredAny>(api, build).await.map(drop)
}

fn body(object: &impl Serialize) -> Result<Vec<u8>, request::Error> {
    serde_json::to_vec(object).map_err(request::Error::SerializeBody)
}

pub async fn get<K: Watchable>(api: &Api<K>, name: &str) -> Result<K, Error> {
    read(api, |url| url.get(name, &GetParams::default())).await
}

pub async fn get_opt<K: Watchable>(api: &Api<K>, name: &str) -> Result<Option<K>, Error> {
    match get(api, name).await {
        Err(error) if error.is_not_found() => Ok(None),
        reply => reply.map(Some),
    }
}

/// Fails with "not found" when the API server does not serve the kind.
pub async fn probe<K: Watchable>(api: &Api<K>) -> Result<(), Error> {
    let one = ListParams::default().limit(1);
    discard(api, |url| url.list_metadata(&one)).await
}

pub async fn create<K: Watchable + Serialize>(api: &Api<K>, object: &K) -> Result<(), Error> {
    discard(api, |url| url.create(&PostParams::default(), body(object)?)).await
}

pub async fn create_and_read<K: Watchable + Serialize>(
    api: &Api<K>,
    object: &K,
) -> Result<K, Error> {
    read(api, |url| url.create(&PostParams::default(), body(object)?)).await
}

pub async fn replace<K: Watchable + Serialize>(api: &Api<K>, object: &K) -> Result<K, Error> {
    let name = object.meta().name.as_deref().unwrap_or_default();
    read(api, |url| {
        url.replace(name, &PostParams::default(), body(object)?)
    })
    .await
}

pub async fn replace_status<K: Watchable + Serialize>(
    api: &Api<K>,
    object: &K,
) -> Result<K, Error> {
    let name = object.meta().name.as_deref().unwrap_or_default();
    read(api, |url| {
        url.replace_subresource("status", name, &PostParams::default(), body(object)?)
    })
    .await
}

pub async fn patch<K: Watchable>(
    api: &Api<K>,
    name: &str,
    patch: &Patch<impl Serialize>,
) -> Result<(), Error> {
    discard(api, |url| url.patch(name, &PatchParams::default(), patch)).await
}

pub async fn patch_and_read<K: Watchable>(
    api: &Api<K>,
    name: &str,
    patch: &Patch<impl Serialize>,
) -> Result<K, Error> {
    read(api, |url| url.patch(name, &PatchParams::default(), patch)).await
}

pub async fn patch_status_and_read<K: Watchable>(
    api: &Api<K>,
    name: &str,
    patch: &Patch<impl Serialize>,
) -> Result<K, Error> {
    read(api, |url| {
        url.patch_subresource("status", name, &PatchParams::default(), patch)
    })
    .await
}

/// The same as `patch`, with only the metadata in the reply.
pub async fn patch_metadata<K: Watchable>(
    api: &Api<K>,
    name: &str,
    patch: &Patch<impl Serialize>,
) -> Result<(), Error> {
    discard(api, |url| {
        url.patch_metadata(name, &PatchParams::default(), patch)
    })
    .await
}

pub async fn patch_status<K: Watchable>(
    api: &Api<K>,
    name: &str,
    patch: &Patch<impl Serialize>,
) -> Result<(), Error> {
    discard(api, |url| {
        url.patch_subresource("status", name, &PatchParams::default(), patch)
    })
    .await
}

/// The API server keeps to disruption budgets, and gives the pod the condition `DisruptionTarget`.
pub async fn evict(pods: &Api<Pod>, name: &str, uid: &str, dry_run: bool) -> Result<(), Error> {
    let preconditions = Preconditions {
        uid: Some(uid.into()),
        resource_version: None,
    };
    let params = EvictParams {
        delete_options: Some(DeleteParams::default().preconditions(preconditions)),
        post_options: PostParams {
            dry_run,
            ..PostParams::default()
        },
    };
    call(pods.evict(name, &params)).await.map(drop)
}

/// A server-side apply, which takes the fields from any other manager.
pub async fn apply<K: Watchable>(
    api: &Api<K>,
    name: &str,
    object: &impl Serialize,
) -> Result<K, Error> {
    let params = PatchParams::apply(MANAGER).force();
    read(api, |url| url.patch(name, &params, &Patch::Apply(object))).await
}

pub async fn delete<K: Watchable>(
    api: &Api<K>,
    name: &str,
    params: &DeleteParams,
) -> Result<(), Error> {
    discard(api, |url| url.delete(name, params)).await
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use kube::Client;
    use kube::client::Body;
    use serde_json::{Value, json};

    use super::*;

    fn answering(code: u16, reply: &Value) -> Api<Pod> {
        let reply = reply.to_string().into_bytes();
        let server = tower::service_fn(move |_: http::Request<Body>| {
            let body = Body::from(reply.clone());
            async move { http::Response::builder().status(code).body(body) }
        });
        Api::default_namespaced(Client::new(server, "default"))
    }

    #[tokio::test]
    async fn a_reply_with_an_odd_time_fails_no_call() {
        let metadata = json!({"name": "p", "deletionTimestamp": "9999-12-31T23:59:59Z"});
        let api = answering(200, &json!({"metadata": metadata}));
        assert!(api.get("p").await.is_err());

        let pod = get(&api, "p").await.unwrap();
        assert!(pod.metadata.deletion_timestamp.is_some());
        get_opt(&api, "p").await.unwrap().unwrap();
        probe(&api).await.unwrap();
        create(&api, &pod).await.unwrap();
        create_and_read(&api, &pod).await.unwrap();
        replace(&api, &pod).await.unwrap();
        replace_status(&api, &pod).await.unwrap();
        apply(&api, "p", &pod).await.unwrap();
        let change = Patch::Merge(json!({}));
        patch(&api, "p", &change).await.unwrap();
        patch_and_read(&api, "p", &change).await.unwrap();
        patch_status(&api, "p", &change).await.unwrap();
        patch_status_and_read(&api, "p", &change).await.unwrap();
        patch_metadata(&api, "p", &change).await.unwrap();
        delete(&api, "p", &DeleteParams::default()).await.unwrap();
    }

    #[tokio::test]
    async fn a_disruption_budget_is_known_by_its_cause_and_not_its_words() {
        let refusal = async |message: &str, causes: Value| {
            let status = json!({"code": 429, "message": message, "details": {"causes": causes}});
            get(&answering(429, &status), "p").await.unwrap_err()
        };
        let budget = refusal("no", json!([{"reason": "DisruptionBudget"}])).await;
        assert!(budget.is_disruption_budget());
        let busy = refusal("too busy to look at the disruption budget", json!([])).await;
        assert!(!busy.is_disruption_budget() && busy.is_transient());
    }
}

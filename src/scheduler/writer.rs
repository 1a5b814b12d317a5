//! Bindings and evictions, a bounded number at a time.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use k8s_openapi::api::core::v1::{Binding, ObjectReference, Pod};
use kube::api::{DeleteParams, EvictParams, ObjectMeta, PostParams, Preconditions};
use kube::{Api, Client};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use serde::de::IgnoredAny;
use tokio::sync::Semaphore;

use super::decide::Target;
use crate::api::condition::{Cause, Reason};
use crate::api::names::annotation;
use crate::api::workload;
use crate::client::{self, call};
use crate::cluster::Cluster;
use crate::cluster::pod::Placed;
use crate::telemetry::LabelSet;

const IN_FLIGHT: usize = 32;

pub struct Writer {
    client: Client,
    cluster: Arc<Cluster>,
    permits: Semaphore,
    bindings: Family<LabelSet<1>, Counter>,
}

impl Writer {
    pub fn new(client: Client, cluster: Arc<Cluster>, bindings: Family<LabelSet<1>, Counter>) -> Self {
        Self { client, cluster, permits: Semaphore::new(IN_FLIGHT), bindings }
    }

    fn pods(&self, target: &Target) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &target.key.namespace)
    }

    /// Binds pods that the index has assumed, and gives back the room of each that fails. With
    /// `rehearse`, none is bound unless the API server would accept them all.
    pub async fn bind(&self, pods: &[(Target, Placed)], rehearse: bool) -> Result<(), Cause> {
        let failed = |target: &Target, error| {
            Reason::BindFailed.because(format!("cannot bind pod {}: {error}", target.key.name))
        };
        let settle =
            |target: &Target, placed| self.cluster.update(|index| index.place(&target.key, &target.uid, placed));
        if rehearse {
            let tries = pods
                .iter()
                .map(async |(target, placed)| self.post(target, placed, true).await.map_err(|e| failed(target, e)));
            if let Some(cause) = join_all(tries).await.into_iter().find_map(Result::err) {
                for (target, _) in pods {
                    settle(target, None);
                }
                return Err(cause);
            }
        }
        let binds = pods.iter().map(async |(target, placed)| {
            let result = match self.post(target, placed, false).await {
                // The reply to a Binding that took effect can be lost.
                Err(error) if !self.is_on(target, &placed.node).await => Err(failed(target, error)),
                _ => Ok(()),
            };
            self.bindings.get_or_create(&[("result", if result.is_ok() { "ok" } else { "error" }.into())]).inc();
            settle(target, result.is_ok().then(|| Placed { assumed: false, ..placed.clone() }));
            result
        });
        join_all(binds).await.into_iter().collect()
    }

    async fn post(&self, target: &Target, placed: &Placed, dry_run: bool) -> Result<(), client::Error> {
        let mut annotations = BTreeMap::new();
        annotations.extend(placed.attempt.as_ref().map(|attempt| (annotation::ATTEMPT.into(), attempt.to_string())));
        if !placed.gpus.is_empty() {
            annotations.insert(annotation::GPUS.into(), workload::format_pairs(&placed.gpus));
        }
        let (name, uid) = (Some(target.key.name.clone()), Some(target.uid.clone()));
        let binding = Binding {
            metadata: ObjectMeta { name, uid, annotations: Some(annotations), ..ObjectMeta::default() },
            target: ObjectReference {
                kind: Some("Node".into()),
                name: Some(placed.node.clone()),
                ..ObjectReference::default()
            },
        };
        let _permit = self.permits.acquire().await;
        let params = PostParams { dry_run, ..PostParams::default() };
        call(self.pods(target).create_subresource::<_, IgnoredAny>("binding", &target.key.name, &params, &binding))
            .await
            .map(drop)
    }

    async fn is_on(&self, target: &Target, node: &str) -> bool {
        let _permit = self.permits.acquire().await;
        call(self.pods(target).get(&target.key.name)).await.is_ok_and(|pod| {
            pod.metadata.uid.as_ref() == Some(&target.uid)
                && pod.spec.and_then(|spec| spec.node_name).as_deref() == Some(node)
        })
    }

    pub async fn evict(&self, pods: &[Target]) -> Result<(), Cause> {
        let evictions = pods.iter().map(async |target| {
            let preconditions = Some(Preconditions { uid: Some(target.uid.clone()), resource_version: None });
            let delete_options = Some(DeleteParams { preconditions, ..DeleteParams::default() });
            let _permit = self.permits.acquire().await;
            match call(
                self.pods(target).evict(&target.key.name, &EvictParams { delete_options, ..EvictParams::default() }),
            )
            .await
            {
                Err(error) if !error.is_not_found() && !error.is_conflict() => {
                    let why =
                        format!("the start was not finished, and pod {} cannot be evicted: {error}", target.key.name);
                    Err(Reason::EvictionRefused.because(why))
                }
                _ => Ok(()),
            }
        });
        join_all(evictions).await.into_iter().collect()
    }
}

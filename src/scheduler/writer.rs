//! Bindings, evictions and volume choices, a bounded number at a time.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryFutureExt};
use k8s_openapi::api::core::v1::{
    Binding, ObjectReference, PersistentVolume, PersistentVolumeClaim, Pod,
};
use k8s_openapi::jiff::Timestamp;
use kube::api::{
    DeleteParams, EvictParams, ObjectMeta, Patch, PatchParams, PostParams, Preconditions,
};
use kube::{Api, Client};
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::decide::Target;
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::names::annotation;
use crate::api::workload;
use crate::client::events::Subject;
use crate::client::{self, call};
use crate::cluster::Cluster;
use crate::cluster::gang::GangId;
use crate::cluster::pod::Placed;
use crate::cluster::storage::SELECTED_NODE;
use crate::model::volumes::Choice;

const RETRY_MILLIS: [u64; 5] = [100, 200, 400, 1000, 3000];

pub struct Writer {
    client: Client,
    cluster: Arc<Cluster>,
    permits: Semaphore,
    connections: usize,
    turn: tokio::sync::Mutex<()>,
    /// The Bindings that have not been answered.
    backlog: Mutex<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Why {
    Preemption,
    RollBack,
}

impl Writer {
    pub fn new(client: Client, cluster: Arc<Cluster>, connections: usize) -> Self {
        Self {
            client,
            cluster,
            permits: Semaphore::new(connections),
            connections,
            turn: tokio::sync::Mutex::default(),
            backlog: Mutex::default(),
        }
    }

    fn pods(&self, target: &Target) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &target.key.namespace)
    }

    /// Other writes yield from when the Bindings fill every connection until few are left.
    fn count_backlog(&self, more: usize, fewer: usize) {
        let mut backlog = self.backlog.lock().unwrap_or_else(PoisonError::into_inner);
        *backlog = *backlog + more - fewer;
        self.cluster.binding.send_if_modified(|binding| {
            let now = *backlog
                > if *binding {
                    self.connections / 4
                } else {
                    self.connections
                };
            std::mem::replace(binding, now) != now
        });
    }

    /// Binds pods that the index has assumed. Those that fail stay assumed. With `rehearse`, none is bound
    /// unless the API server would accept them all.
    pub async fn bind(&self, pods: &[(Target, Placed)], rehearse: bool) -> Result<(), Cause> {
        let failed = |target: &Target, error| {
            Reason::BindFailed.because(format!("cannot bind pod {}: {error}", target.key.name))
        };
        if rehearse {
            let tries = pods.iter().map(async |(target, placed)| {
                let _permit = self.permits.acquire().await;
                self.post(target, placed, true)
                    .await
                    .map_err(|error| failed(target, error))
            });
            join_all(tries)
                .await
                .into_iter()
                .collect::<Result<(), _>>()?;
        }
        let began = Instant::now();
        self.count_backlog(pods.len(), 0);
        let bind = async |(target, placed): &(Target, Placed), permit: Option<SemaphorePermit>| {
            let first = self.post(target, placed, false).await;
            drop(permit);
            self.count_backlog(0, 1);
            // One whose outcome is unknown may still land, so its seat must not go to another pod.
            let posted = self
                .persist(
                    first,
                    || self.post(target, placed, false),
                    client::Error::is_transient,
                )
                .await;
            let result = match posted {
                // The reply to a Binding that took effect can be lost.
                Err(error) if !self.is_on(target, &placed.node).await => Err(failed(target, error)),
                _ => Ok(()),
            };
            self.cluster
                .metrics
                .bindings
                .add(&[if result.is_ok() { "ok" } else { "error" }], 1);
            result.map(|()| {
                self.cluster.update(|index| {
                    index.place(
                        &target.key,
                        &target.uid,
                        Some(Placed {
                            assumed: false,
                            ..placed.clone()
                        }),
                    );
                });
            })
        };
        // A call is made only when it has its connection: so gangs are bound in their order, and a backlog takes little memory.
        let (turn, mut calls, mut outcome) =
            (self.turn.lock().await, FuturesUnordered::new(), Ok(()));
        let mut waiting = pods.iter().peekable();
        while waiting.peek().is_some() {
            tokio::select! {
                Some(result) = calls.next() => outcome = outcome.and(result),
                permit = self.permits.acquire() => calls.extend(waiting.next().map(|pod| Box::pin(bind(pod, permit.ok())))),
            }
        }
        drop(turn);
        while let Some(result) = calls.next().await {
            outcome = outcome.and(result);
        }
        outcome.inspect(|()| {
            self.cluster
                .metrics
                .bind_duration
                .observe(began.elapsed().as_secs_f64());
        })
    }

    /// Repeats a call for a few seconds while it fails in a way that may pass.
    async fn persist<F: Future<Output = Result<(), client::Error>>>(
        &self,
        mut result: Result<(), client::Error>,
        again: impl Fn() -> F,
        passes: fn(&client::Error) -> bool,
    ) -> Result<(), client::Error> {
        for millis in RETRY_MILLIS {
            if !result.as_ref().is_err_and(passes) {
                break;
            }
            tokio::time::sleep(Duration::from_millis(millis).mul_f64(rand::random_range(0.5..1.0)))
                .await;
            let _permit = self.permits.acquire().await;
            result = Box::pin(again()).await;
        }
        result
    }

    async fn post(
        &self,
        target: &Target,
        placed: &Placed,
        dry_run: bool,
    ) -> Result<(), client::Error> {
        let mut annotations = BTreeMap::new();
        annotations.extend(
            placed
                .attempt
                .as_ref()
                .map(|attempt| (annotation::ATTEMPT.into(), attempt.to_string())),
        );
        if !placed.gpus.is_empty() {
            annotations.insert(
                annotation::GPUS.into(),
                workload::format_pairs(&placed.gpus),
            );
        }
        let (name, uid) = (Some(target.key.name.clone()), Some(target.uid.clone()));
        let binding = Binding {
            metadata: ObjectMeta {
                name,
                uid,
                annotations: Some(annotations),
                ..ObjectMeta::default()
            },
            target: ObjectReference {
                kind: Some("Node".into()),
                name: Some(placed.node.clone()),
                ..ObjectReference::default()
            },
        };
        let params = PostParams {
            dry_run,
            ..PostParams::default()
        };
        call(self.pods(target).create_subresource::<_, IgnoredAny>(
            "binding",
            &target.key.name,
            &params,
            &binding,
        ))
        .await
        .map(drop)
    }

    /// The seat stays taken while the answer is unknown. An outage longer than these tries costs the Lease anyway.
    async fn is_on(&self, target: &Target, node: &str) -> bool {
        let _permit = self.permits.acquire().await;
        for _ in 0..15 {
            if let Ok(pod) =
                crate::client::request::get_opt(&self.pods(target), &target.key.name).await
            {
                let same = pod.filter(|pod| pod.metadata.uid.as_ref() == Some(&target.uid));
                return same.and_then(|pod| pod.spec?.node_name).as_deref() == Some(node);
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        false
    }

    /// A preemption evicts none unless the API server would let them all go.
    pub async fn evict(&self, pods: &[Target], why: Why, gang: &GangId) -> Result<(), Cause> {
        let (label, reason, note) = match why {
            Why::Preemption => (
                "preemption",
                "Preempted",
                format!("evicted to make room for {gang}"),
            ),
            Why::RollBack => (
                "rollback",
                "GangRolledBack",
                format!("evicted because {gang} was not whole in time"),
            ),
        };
        if why == Why::Preemption {
            join_all(pods.iter().map(|target| self.evict_one(target, true)))
                .await
                .into_iter()
                .collect::<Result<(), _>>()?;
            self.cluster.metrics.preemptions.inc();
        }
        let evict = async |target: &Target| {
            self.evict_one(target, false).await?;
            self.cluster.metrics.evictions.add(&[label], 1);
            self.cluster
                .announce(Subject::new::<Pod>(&target.key, &target.uid).warning(reason, &note));
            Ok(())
        };
        join_all(pods.iter().map(evict)).await.into_iter().collect()
    }

    async fn evict_one(&self, target: &Target, dry_run: bool) -> Result<(), Cause> {
        let preconditions = Some(Preconditions {
            uid: Some(target.uid.clone()),
            resource_version: None,
        });
        let delete_options = Some(DeleteParams {
            preconditions,
            ..DeleteParams::default()
        });
        let params = EvictParams {
            delete_options,
            post_options: PostParams {
                dry_run,
                ..PostParams::default()
            },
        };
        let (pods, permit) = (self.pods(target), self.permits.acquire().await);
        let evict = || call(pods.evict(&target.key.name, &params)).map_ok(drop);
        let first = evict().await;
        drop(permit);
        // A disruption budget's refusal has the code of a busy server.
        match self
            .persist(first, evict, |error| {
                error.is_transient() && !error.is_disruption_budget()
            })
            .await
        {
            Err(error) if !error.is_not_found() => {
                self.cluster
                    .update(|index| index.shield(&target.uid, Timestamp::now()));
                return Err(Reason::EvictionRefused
                    .because(format!("cannot evict pod {}: {error}", target.key)));
            }
            _ if dry_run => {}
            _ => self
                .cluster
                .update(|index| index.note_evicted(&target.key, &target.uid)),
        }
        Ok(())
    }

    /// Points each claim at its volume or its node. The volume controller or a provisioner does the rest.
    pub async fn settle_claims(&self, choices: &[(Choice, String)]) -> Result<(), Cause> {
        let settle = async |(Choice { claim, volume }, node): &(Choice, String)| {
            let versions = self.cluster.read(|index| {
                let volume = volume.as_ref().and_then(|volume| {
                    index
                        .storage
                        .volumes
                        .get(&Key::new("", volume))?
                        .resource_version
                        .clone()
                });
                index
                    .storage
                    .claims
                    .get(claim)
                    .map(|claim| (claim.uid.clone(), claim.resource_version.clone(), volume))
            });
            let Some((uid, claim_version, volume_version)) = versions else {
                return Ok(());
            };
            let (_permit, params) = (self.permits.acquire().await, PatchParams::default());
            let written = if let Some(volume) = volume {
                let metadata = json!({"resourceVersion": volume_version, "annotations": {"pv.kubernetes.io/bound-by-controller": "yes"}});
                let to = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": claim.namespace, "name": claim.name, "uid": uid});
                let patch = Patch::Merge(json!({"metadata": metadata, "spec": {"claimRef": to}}));
                call(
                    Api::<PersistentVolume>::all(self.client.clone())
                        .patch(volume, &params, &patch),
                )
                .await
                .map(drop)
            } else {
                let patch = Patch::Merge(
                    json!({"metadata": {"resourceVersion": claim_version, "annotations": {SELECTED_NODE: node}}}),
                );
                call(
                    Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), &claim.namespace)
                        .patch(&claim.name, &params, &patch),
                )
                .await
                .map(drop)
            };
            written.map_err(|error| {
                Reason::WaitingForVolumes.because(format!(
                    "cannot give the claim {} a volume: {error}",
                    claim.name
                ))
            })
        };
        join_all(choices.iter().map(settle))
            .await
            .into_iter()
            .collect()
    }
}

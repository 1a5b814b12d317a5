//! Carries out the core's writes. The core bounds how many there are, so each is sent at once.

mod claims;
mod evict;
mod status;

use std::collections::BTreeMap;
use std::sync::Arc;

use backon::{ExponentialBuilder, Retryable};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{
    self as core, ObjectReference, PersistentVolume, PersistentVolumeClaim, Pod,
};
use kube::api::{ObjectMeta, Patch, PostParams};
use kube::{Api, Client};
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::Semaphore;
use tracing::Instrument;

use super::cache::storage::SELECTED_NODE;
use super::effect::{BindError, Binding, ClaimBinding, ClaimTarget, Milestone, Outcome, Write};
use super::metrics::Metrics;
use super::order::GangId;
use super::selectors;
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::names::annotation;
use crate::api::queue::Queue;
use crate::api::workload;
use crate::client::events::Event;
use crate::client::{Error, call, request};
use crate::timers;

/// How many evictions and writes to claims are on their way at once, for one gang and for all.
const CALLS_OF_ONE_GANG: usize = 32;
const CALLS: usize = 128;
/// How many selectors are evaluated at once.
const EVALUATIONS: usize = 2;

pub struct Executor {
    client: Client,
    metrics: Arc<Metrics>,
    permits: Semaphore,
    evaluators: Semaphore,
    /// Set when gangs that lack room ask for it through ProvisioningRequests.
    provisioning_class: Option<String>,
}

/// Repeats a call for a few seconds.
fn retries() -> ExponentialBuilder {
    timers::doubling(timers::FIRST_CALL_RETRY, timers::LONGEST_CALL_RETRY)
        .with_jitter()
        .with_max_times(5)
}

impl Executor {
    pub fn new(client: Client, metrics: Arc<Metrics>, provisioning_class: Option<String>) -> Self {
        Self {
            provisioning_class,
            client,
            metrics,
            permits: Semaphore::new(CALLS),
            evaluators: Semaphore::new(EVALUATIONS),
        }
    }

    pub fn note(&self, gang: &GangId, milestone: &Milestone) {
        match milestone {
            Milestone::Planned { waited } => self.metrics.queue_wait.observe(waited.as_secs_f64()),
            Milestone::Bound { took } => self.metrics.bind_duration.observe(took.as_secs_f64()),
            Milestone::Reserved(held) => tracing::info_span!("reserve", %gang).in_scope(|| {
                tracing::info!(reason = ?held.reason, nodes = held.node_count, until = %held.ends(), "reserved room");
            }),
            Milestone::Released => tracing::info_span!("reserve", %gang).in_scope(|| tracing::info!("gave up its reservation")),
            Milestone::Idle(devices) => self.metrics.set_idle_devices(gang.key(), *devices),
            Milestone::Failed(cause) => tracing::warn!("{gang}: {}", cause.message),
        }
    }

    pub async fn execute(&self, write: Write, announce: impl Fn(Event) + Sync) -> Outcome {
        match write {
            Write::Bind(binding) => {
                let span = tracing::info_span!("bind", gang = %binding.gang);
                let result = self.bind(&binding).instrument(span).await;
                Outcome::Bound {
                    gang: binding.gang,
                    index: binding.index,
                    result,
                }
            }
            Write::Evict(eviction) => {
                let span = tracing::info_span!("evict", gang = %eviction.gang);
                let (evicted, result) = Box::pin(self.evict(&eviction, announce))
                    .instrument(span)
                    .await;
                Outcome::Evicted {
                    gang: eviction.gang,
                    evicted,
                    result,
                }
            }
            Write::BindClaims { gang, claims } => {
                let results: Vec<_> = stream::iter(claims)
                    .map(|claim| self.bind_claim(claim))
                    .buffer_unordered(CALLS_OF_ONE_GANG)
                    .collect()
                    .await;
                Outcome::ClaimsBound {
                    gang,
                    result: results.into_iter().collect(),
                }
            }
            Write::Claim(gang, write) => {
                let (claim, result) = Box::pin(self.write_claim(&write)).await;
                Outcome::ClaimWritten {
                    gang,
                    claim: claim.map(|claim| (write.claim, claim)),
                    result,
                }
            }
            Write::ReleaseClaims { gang, claims } => {
                let (claims, result) = Box::pin(self.release_claims(claims)).await;
                Outcome::ClaimsReleased {
                    gang,
                    claims,
                    result,
                }
            }
            Write::Evaluate(evaluation) => {
                let (_permit, own) = (self.evaluators.acquire().await, evaluation.clone());
                let verdicts = tokio::task::spawn_blocking(move || selectors::evaluate(&own)).await;
                Outcome::Evaluated(evaluation, verdicts.unwrap_or_default())
            }
            Write::Group { gang, write } => {
                let result = Box::pin(self.write_group(gang.key(), write)).await;
                self.metrics
                    .count_reconcile("PodGroup", gang.key(), result.as_ref().err());
                Outcome::GroupWritten {
                    gang,
                    crd_is_old: result.unwrap_or(false),
                }
            }
            Write::Queue(queue) => {
                let queues = Api::<Queue>::all(self.client.clone());
                let result = Box::pin(request::replace_status(&queues, &*queue)).await;
                let key = Key::of(&queue.metadata);
                self.metrics
                    .count_reconcile("Queue", &key, result.as_ref().err());
                Outcome::QueueWritten {
                    name: key.name,
                    failed: result.is_err(),
                }
            }
            Write::Report { gang, pods, cause } => Outcome::Reported {
                failed: !Box::pin(self.report(&gang, &pods, &cause)).await,
                gang,
            },
        }
    }

    fn pods(&self, pod: &Key) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &pod.namespace)
    }

    async fn bind(&self, binding: &Binding) -> Result<(), BindError> {
        // One whose outcome is unknown may still land, so its room must not go to another pod.
        let mut result = (|| self.post(binding))
            .retry(retries())
            .sleep(tokio::time::sleep)
            .when(Error::is_transient)
            .await;
        if !binding.dry_run {
            // The reply to a Binding that took effect can be lost.
            if result.is_err() && Box::pin(self.has_landed(binding)).await {
                result = Ok(());
            }
            self.metrics
                .bindings
                .add(&[if result.is_ok() { "ok" } else { "error" }], 1);
            if result.is_ok() {
                tracing::info!(pod = %binding.pod.key, node = binding.placed.node, "bound");
            }
        }
        result.map_err(|error| BindError {
            cause: Reason::BindFailed
                .because(format!("cannot bind pod {}: {error}", binding.pod.key.name)),
            refused_node: (!error.is_transient() && !error.is_conflict() && !error.is_not_found())
                .then(|| binding.placed.node.clone()),
        })
    }

    async fn post(
        &self,
        Binding {
            pod,
            placed,
            domain,
            dry_run,
            ..
        }: &Binding,
    ) -> Result<(), Error> {
        let annotations = [
            (
                annotation::ATTEMPT,
                placed.attempt.as_ref().map(ToString::to_string),
            ),
            (annotation::NEXT_MEMBER, placed.next_member.clone()),
            (
                annotation::ADMITTED,
                placed.admitted.as_ref().map(ToString::to_string),
            ),
            (annotation::DERIVED_DOMAIN, domain.clone()),
            (
                annotation::GPUS,
                (!placed.gpus.is_empty()).then(|| workload::format_pairs(&placed.gpus)),
            ),
        ];
        let annotations: BTreeMap<_, _> = annotations
            .into_iter()
            .filter_map(|(key, value)| Some((key.into(), value?)))
            .collect();
        let binding = core::Binding {
            metadata: ObjectMeta {
                name: Some(pod.key.name.clone()),
                uid: Some(pod.uid.clone()),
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
            dry_run: *dry_run,
            ..PostParams::default()
        };
        call(self.pods(&pod.key).create_subresource::<_, IgnoredAny>(
            "binding",
            &pod.key.name,
            &params,
            &binding,
        ))
        .await
        .map(drop)
    }

    /// The room stays taken while the answer is unknown. An outage longer than these tries costs the Lease anyway.
    async fn has_landed(&self, Binding { pod, placed, .. }: &Binding) -> bool {
        let pods = self.pods(&pod.key);
        let found = (|| request::get_opt(&pods, &pod.key.name))
            .retry(retries().with_max_times(10))
            .sleep(tokio::time::sleep)
            .await;
        let same = found
            .ok()
            .flatten()
            .filter(|found| found.metadata.uid.as_ref() == Some(&pod.uid));
        same.and_then(|found| found.spec?.node_name).as_ref() == Some(&placed.node)
    }

    async fn bind_claim(
        &self,
        ClaimBinding { claim, uid, target }: ClaimBinding,
    ) -> Result<(), Cause> {
        let _permit = self.permits.acquire().await;
        let written = match target {
            ClaimTarget::Volume { name, version } => {
                let metadata = json!({"resourceVersion": version, "annotations": {"pv.kubernetes.io/bound-by-controller": "yes"}});
                let to = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": claim.namespace, "name": claim.name, "uid": uid});
                let patch = Patch::Merge(json!({"metadata": metadata, "spec": {"claimRef": to}}));
                request::patch(
                    &Api::<PersistentVolume>::all(self.client.clone()),
                    &name,
                    &patch,
                )
                .await
            }
            ClaimTarget::Node { name, version } => {
                let patch = Patch::Merge(
                    json!({"metadata": {"resourceVersion": version, "annotations": {SELECTED_NODE: name}}}),
                );
                request::patch(
                    &Api::<PersistentVolumeClaim>::namespaced(
                        self.client.clone(),
                        &claim.namespace,
                    ),
                    &claim.name,
                    &patch,
                )
                .await
            }
        };
        written.map_err(|error| {
            Reason::WaitingForVolumes.because(format!(
                "cannot give the claim {} a volume: {error}",
                claim.name
            ))
        })
    }
}

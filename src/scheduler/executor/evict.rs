//! Evicts pods through the API server, which gives each its whole grace period and keeps to disruption budgets.

use backon::Retryable;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::api::Patch;
use serde_json::json;

use super::{CALLS_OF_ONE_GANG, Executor, retries};
use crate::api::condition::Reason;
use crate::client::events::{Event, Subject};
use crate::client::{Error, request};
use crate::scheduler::cache::pod::PodRef;
use crate::scheduler::effect::{Binding, EvictError, Eviction, EvictionCause, Ground};

/// The metric's label, and what the victims are told beside whom they make room for.
fn describe(ground: Ground) -> (&'static str, &'static str) {
    match ground {
        Ground::Priority => ("preemption", ""),
        Ground::Guarantee => ("reclaim", ", whose queue takes back its guarantee"),
        Ground::FairShare => ("reclaim", ", whose queue has borrowed less for its weight"),
        Ground::Backfill => ("backfill", ", which was waiting before it started"),
        Ground::Consolidation => ("consolidation", ", as there is room for it on other nodes"),
    }
}

impl Executor {
    /// Returns the pods that have gone.
    pub(super) async fn evict(
        &self,
        Eviction {
            gang,
            why,
            pods,
            one_of_each_owner,
        }: &Eviction,
        announce: impl Fn(Event),
    ) -> (Vec<PodRef>, Result<(), EvictError>) {
        let (label, reason, note) = match why {
            EvictionCause::RollBack => (
                "rollback",
                "GangRolledBack",
                format!("evicted because {gang} was not whole in time"),
            ),
            EvictionCause::Recovery(fault) => (
                "recovery",
                "EvictedForFault",
                format!("evicted so that {gang} can recover from a fault: {fault}"),
            ),
            EvictionCause::NodeLost => return self.fail_all(pods, announce).await,
            EvictionCause::Preemption(bindings, ground) => {
                if let Err(error) = self.dry_run(bindings, pods).await {
                    return (Vec::new(), Err(error));
                }
                self.metrics.preemptions.inc();
                let (label, why) = describe(*ground);
                (
                    label,
                    "Preempted",
                    format!("evicted to make room for {gang}{why}"),
                )
            }
        };
        let owners = Box::pin(self.owners_of(one_of_each_owner)).await;
        let (evicted, result) = self.evict_all(pods, false).await;
        for (pod, owner) in owners.into_iter().filter(|(pod, _)| evicted.contains(pod)) {
            announce(owner.warning(reason, &format!("its pod {} was {note}", pod.key.name)));
        }
        for pod in &evicted {
            tracing::info!(pod = %pod.key, "{note}");
            self.metrics.evictions.add(&[label], 1);
            announce(Subject::new::<Pod>(&pod.key, &pod.uid).warning(reason, &note));
        }
        (evicted, result)
    }

    /// Says of evicted pods what their kubelet would have, as Kubernetes does once their Node is deleted.
    async fn fail_all(
        &self,
        pods: &[PodRef],
        announce: impl Fn(Event),
    ) -> (Vec<PodRef>, Result<(), EvictError>) {
        let note = "marked as failed, since its node is lost and its grace period has passed";
        for (done, pod) in pods.iter().enumerate() {
            let status = json!({"phase": "Failed", "reason": "NodeLost", "message": note});
            let patch = Patch::Merge(json!({"metadata": {"uid": pod.uid}, "status": status}));
            match request::patch_status(&self.pods(&pod.key), &pod.key.name, &patch).await {
                Ok(()) => announce(
                    Subject::new::<Pod>(&pod.key, &pod.uid)
                        .warning("NodeLost", note)
                        .once(),
                ),
                Err(error) if error.is_not_found() => {}
                Err(error) => {
                    let why = format!("cannot mark pod {} as failed: {error}", pod.key);
                    let refusal = EvictError::Refused {
                        pods: pods[done..].to_vec(),
                        cause: Reason::EvictionRefused.because(why),
                    };
                    return (pods[..done].to_vec(), Err(refusal));
                }
            }
        }
        (pods.to_vec(), Ok(()))
    }

    async fn dry_run(&self, bindings: &[Binding], victims: &[PodRef]) -> Result<(), EvictError> {
        let bind = async |index: usize| {
            let _permit = self.permits.acquire().await;
            self.bind(&bindings[index])
                .await
                .map_err(EvictError::Binding)
        };
        stream::iter(0..bindings.len())
            .map(Ok)
            .try_for_each_concurrent(CALLS_OF_ONE_GANG, bind)
            .await?;
        self.evict_all(victims, true).await.1
    }

    async fn evict_all(
        &self,
        pods: &[PodRef],
        dry_run: bool,
    ) -> (Vec<PodRef>, Result<(), EvictError>) {
        let evict = async |index: usize| (index, self.evict_one(&pods[index], dry_run).await);
        let results: Vec<_> = stream::iter(0..pods.len())
            .map(evict)
            .buffered(CALLS_OF_ONE_GANG)
            .collect()
            .await;
        let (mut evicted, mut refused, mut first_cause) = (Vec::new(), Vec::new(), None);
        for (index, result) in results {
            let pod = pods[index].clone();
            match result {
                Err(error) if !error.is_not_found() => {
                    first_cause.get_or_insert_with(|| {
                        Reason::EvictionRefused
                            .because(format!("cannot evict pod {}: {error}", pod.key))
                    });
                    refused.push(pod);
                }
                _ => evicted.push(pod),
            }
        }
        (
            evicted,
            first_cause.map_or(Ok(()), |cause| {
                Err(EvictError::Refused {
                    pods: refused,
                    cause,
                })
            }),
        )
    }

    async fn evict_one(&self, pod: &PodRef, dry_run: bool) -> Result<(), Error> {
        let (pods, _permit) = (self.pods(&pod.key), self.permits.acquire().await);
        let may_pass = |error: &Error| error.is_transient() && !error.is_disruption_budget();
        (|| request::evict(&pods, &pod.key.name, &pod.uid, dry_run))
            .retry(retries())
            .sleep(tokio::time::sleep)
            .when(may_pass)
            .await
    }

    /// The cache keeps only the UID of a bound pod's controller. An Event is not worth failing for.
    async fn owners_of<'a>(&self, pods: &'a [PodRef]) -> Vec<(&'a PodRef, Subject)> {
        let owner = async |index: usize| {
            let (pod, _permit) = (&pods[index], self.permits.acquire().await);
            let found = request::get(&self.pods(&pod.key), &pod.key.name)
                .await
                .ok()?;
            Some((pod, Subject::controller_of(&found.metadata)?))
        };
        let owners = stream::iter(0..pods.len())
            .map(owner)
            .buffered(CALLS_OF_ONE_GANG);
        owners
            .collect::<Vec<_>>()
            .await
            .into_iter()
            .flatten()
            .collect()
    }
}

//! Writes allocations into ResourceClaims, and takes them out again.

use backon::Retryable;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::PodExtendedResourceClaimStatus;
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{DeleteParams, Patch, Preconditions};
use serde_json::json;

use super::{CALLS_OF_ONE_GANG, Executor, retries};
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::workload;
use crate::client::{Error, request};
use crate::model::dra::extended;
use crate::model::dra::status::{self, Claim, Consumer, FINALIZER, StatusChange};
use crate::scheduler::cache::dra::{ClaimOrigin, ClaimRelease, ClaimWrite};

/// The claim as it was last seen, and whether the work is done.
type Reply = (Option<Box<Claim>>, Result<(), Cause>);

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Call(#[from] Error),
    #[error("{0}")]
    Futile(&'static str),
}

impl Failure {
    /// Each try reads the claim first, so one that repeats a write which had landed changes nothing.
    fn is_worth_a_retry(&self) -> bool {
        matches!(self, Self::Call(error) if error.is_transient() || error.is_conflict())
    }
}

fn new_share_id() -> String {
    uuid::Builder::from_random_bytes(rand::random())
        .into_uuid()
        .to_string()
}

impl Executor {
    fn claims(&self, claim: &Key) -> Api<ResourceClaim> {
        Api::namespaced(self.client.clone(), &claim.namespace)
    }

    pub(super) async fn write_claim(&self, write: &ClaimWrite) -> Reply {
        let result = (|| self.reserve(write))
            .retry(retries())
            .sleep(tokio::time::sleep)
            .when(Failure::is_worth_a_retry)
            .await;
        let verb = format!("cannot allocate the ResourceClaim {}", write.claim.name);
        self.reply(&write.claim, result.map(Some), &verb).await
    }

    /// After a failure the core must still learn what has landed, or it would give those devices away.
    async fn reply(
        &self,
        key: &Key,
        result: Result<Option<ResourceClaim>, Failure>,
        verb: &str,
    ) -> Reply {
        let (claim, result) = match result {
            Ok(claim) => (claim, Ok(())),
            Err(failure) => (
                request::get(&self.claims(key), &key.name).await.ok(),
                Err(Reason::BindFailed.because(format!("{verb}: {failure}"))),
            ),
        };
        (claim.map(|claim| Claim::of(claim).into()), result)
    }

    async fn reserve(&self, write: &ClaimWrite) -> Result<ResourceClaim, Failure> {
        let mut claim = self.protect(write).await?;
        let wanted = write.allocation.result(
            &write.spec,
            write.config.clone(),
            Timestamp::now(),
            new_share_id,
        );
        if let Some(change) =
            status::to_reserve(&claim, &wanted, &write.pods).map_err(Failure::Futile)?
        {
            claim = self.change_status(&claim, change).await?;
        }
        if let ClaimOrigin::Extended(status) = &write.origin {
            for pod in &write.pods {
                self.name_extended_claim(&write.claim, pod, Some(status))
                    .await?;
            }
        }
        Ok(claim)
    }

    /// Reads the claim. One that is to be allocated gets its finalizer, which a write to the status cannot add.
    async fn protect(&self, write: &ClaimWrite) -> Result<ResourceClaim, Failure> {
        let (claims, name) = (self.claims(&write.claim), &write.claim.name);
        let claim = match &write.origin {
            ClaimOrigin::Existing { uid } if !write.is_allocated => {
                let patch =
                    Patch::Strategic(json!({"metadata": {"uid": uid, "finalizers": [FINALIZER]}}));
                request::patch_and_read(&claims, name, &patch).await?
            }
            ClaimOrigin::Existing { .. } => request::get(&claims, name).await?,
            ClaimOrigin::Extended(_) => {
                if !write.is_allocated
                    && let Err(error) =
                        request::create(&claims, &extended::claim(name, &write.spec, &write.pods))
                            .await
                    && !error.is_conflict()
                {
                    return Err(error.into());
                }
                request::get(&claims, name).await?
            }
        };
        let is_the_same = match &write.origin {
            ClaimOrigin::Existing { uid } => claim.metadata.uid.as_ref() == Some(uid),
            ClaimOrigin::Extended(_) => {
                workload::controller_uid(&claim.metadata) == write.pods.first().map(|pod| &*pod.uid)
                    && (write.is_allocated || claim.spec == Some(extended::api_spec(&write.spec)))
            }
        };
        if is_the_same {
            Ok(claim)
        } else {
            Err(Failure::Futile("another claim has its name"))
        }
    }

    /// A patch leaves alone the fields of a later Kubernetes.
    async fn change_status(
        &self,
        claim: &ResourceClaim,
        change: StatusChange,
    ) -> Result<ResourceClaim, Error> {
        let status = match change {
            StatusChange::Allocate(allocation, pods) => {
                json!({"allocation": allocation, "reservedFor": pods})
            }
            StatusChange::SetConsumers(pods) => json!({"reservedFor": pods}),
            StatusChange::Deallocate => {
                json!({"allocation": null, "reservedFor": null, "devices": null})
            }
        };
        let (key, version) = (Key::of(&claim.metadata), &claim.metadata.resource_version);
        let patch =
            Patch::Merge(json!({"metadata": {"resourceVersion": version}, "status": status}));
        request::patch_status_and_read(&self.claims(&key), &key.name, &patch).await
    }

    async fn name_extended_claim(
        &self,
        claim: &Key,
        pod: &Consumer,
        status: Option<&PodExtendedResourceClaimStatus>,
    ) -> Result<(), Failure> {
        let patch = json!({"metadata": {"uid": pod.uid}, "status": {"extendedResourceClaimStatus": status}});
        let pod =
            request::patch_status_and_read(&self.pods(claim), &pod.name, &Patch::Merge(patch))
                .await?;
        if pod
            .status
            .and_then(|own| own.extended_resource_claim_status)
            .as_ref()
            == status
        {
            Ok(())
        } else {
            Err(Failure::Futile(
                "the cluster has the feature gate DRAExtendedResource off",
            ))
        }
    }

    /// With the claims as they were last seen.
    pub(super) async fn release_claims(
        &self,
        releases: Vec<ClaimRelease>,
    ) -> (Vec<(Key, Box<Claim>)>, Result<(), Cause>) {
        let each = stream::iter(releases).map(|release| async move {
            let _permit = self.permits.acquire().await;
            let result = (|| self.release(&release))
                .retry(retries())
                .sleep(tokio::time::sleep)
                .when(Failure::is_worth_a_retry)
                .await;
            let verb = format!(
                "cannot give back the devices of the ResourceClaim {}",
                release.claim.name
            );
            let (claim, result) = self.reply(&release.claim, result, &verb).await;
            (claim.map(|claim| (release.claim, claim)), result)
        });
        let (claims, results): (Vec<_>, Vec<_>) =
            each.buffer_unordered(CALLS_OF_ONE_GANG).unzip().await;
        (
            claims.into_iter().flatten().collect(),
            results.into_iter().collect(),
        )
    }

    async fn release(&self, release: &ClaimRelease) -> Result<Option<ResourceClaim>, Failure> {
        let (key, claims) = (&release.claim, self.claims(&release.claim));
        let found = request::get_opt(&claims, &key.name).await?;
        let Some(mut claim) = found.filter(|own| own.metadata.uid.as_ref() == Some(&release.uid))
        else {
            return Ok(None);
        };
        // The pods' watch may be behind, and a pod that has a node must keep its devices.
        let mut unbound = Vec::new();
        for consumer in &release.pods {
            let found = request::get_opt(&self.pods(key), &consumer.name).await?;
            let same = found.filter(|pod| pod.metadata.uid.as_ref() == Some(&consumer.uid));
            match same.map(|pod| pod.spec.and_then(|spec| spec.node_name)) {
                Some(Some(_)) => continue,
                Some(None) if release.is_extended => {
                    self.name_extended_claim(key, consumer, None).await?;
                }
                Some(None) | None => {}
            }
            unbound.push(consumer.clone());
        }
        if let Some(change) = status::to_release(&claim, &unbound) {
            claim = self.change_status(&claim, change).await?;
        }
        if release.is_extended && !unbound.is_empty() {
            let uid = Some(release.uid.clone());
            let params = DeleteParams::default().preconditions(Preconditions {
                uid,
                resource_version: None,
            });
            match request::delete(&claims, &key.name, &params).await {
                Err(error) if !error.is_not_found() => return Err(error.into()),
                _ => return Ok(request::get_opt(&claims, &key.name).await?),
            }
        }
        Ok(Some(claim))
    }
}

//! The writes that say how a gang stands.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use serde_json::json;

use super::Executor;
use crate::api::condition::Cause;
use crate::api::key::Key;
use crate::api::names::{autoscaler, finalizer};
use crate::api::pod_group::PodGroup;
use crate::client::{Error, call, request, write};
use crate::scheduler::cache::pod::Report;
use crate::scheduler::effect::Provisioning;
use crate::scheduler::gang::status::{GroupWrite, derived_group};
use crate::scheduler::order::GangId;
use crate::scheduler::source::StatusPatch;

/// How many of the fields that some release's CRD lacks are set.
fn newer_fields(PodGroup { spec, status, .. }: &PodGroup) -> usize {
    let of_the_status = status.iter().flat_map(|own| {
        let since = own
            .reservation
            .as_ref()
            .and_then(|held| held.since.as_ref());
        [
            own.state.is_some(),
            own.queue.is_some(),
            own.position.is_some(),
            since.is_some(),
            own.trouble.is_some(),
            own.recovery.is_some(),
        ]
    });
    let of_the_spec = [
        spec.queue.is_some(),
        spec.on_device_fault.is_some(),
        spec.max_run_seconds.is_some(),
        spec.preemptible.is_some(),
    ];
    of_the_status
        .chain(of_the_spec)
        .filter(|is_set| *is_set)
        .count()
}

fn report_if_dropped(sent: &PodGroup, stored: &PodGroup) -> bool {
    let was_dropped = newer_fields(stored) < newer_fields(sent);
    if was_dropped {
        warn_of_old_crd();
    }
    was_dropped
}

fn warn_of_old_crd() {
    tracing::warn!(
        "the PodGroup CRD is out of date, so gangs' states are not stored: apply the CRDs and restart the operator"
    );
}

impl Executor {
    /// True when the API server dropped fields, since its CRD is older than they are.
    pub(super) async fn write_group(&self, key: &Key, change: GroupWrite) -> Result<bool, Error> {
        let groups = Api::<PodGroup>::namespaced(self.client.clone(), &key.namespace);
        match change {
            GroupWrite::Create(spec) => {
                let group = derived_group(&key.name, *spec);
                request::create(&groups, &group).await?;
            }
            GroupWrite::Finalizer(group, wanted) => {
                write::set_finalizer(&groups, &*group, finalizer::GANG, wanted).await?;
            }
            GroupWrite::Delete(group) => write::delete(&groups, &*group).await?,
            GroupWrite::Spec(group) => {
                let stored = request::replace(&groups, &*group).await?;
                return Ok(report_if_dropped(&group, &stored));
            }
            GroupWrite::Status(group) => {
                return match request::replace_status(&groups, &*group).await {
                    Ok(stored) => Ok(report_if_dropped(&group, &stored)),
                    Err(Error::Refused {
                        code: 422, message, ..
                    }) if message.contains("reservation.until: Required")
                        || message.contains("Unsupported value") =>
                    {
                        warn_of_old_crd();
                        Ok(true)
                    }
                    Err(error) => Err(error),
                };
            }
            GroupWrite::Source(StatusPatch {
                api,
                key,
                has_subresource,
                body,
            }) => {
                let kind = ApiResource::from_gvk_with_plural(
                    &GroupVersionKind::gvk(api.group, api.version, api.kind),
                    api.plural,
                );
                let api = Api::<DynamicObject>::namespaced_with(
                    self.client.clone(),
                    &key.namespace,
                    &kind,
                );
                let (params, patch) = (PatchParams::default(), Patch::Merge(body));
                if has_subresource {
                    call(api.patch_status(&key.name, &params, &patch)).await?;
                } else {
                    call(api.patch(&key.name, &params, &patch)).await?;
                }
            }
        }
        Ok(false)
    }

    /// False when some pod could not be told.
    pub(super) async fn report(
        &self,
        gang: &GangId,
        pods: &[(Key, Report, Provisioning)],
        cause: &Cause,
    ) -> bool {
        let mut told_all = true;
        for (key, old, provisioning) in pods {
            let mut condition = json!({"type": "PodScheduled", "status": "False", "reason": cause.reason.name(), "message": cause.message});
            if old.reason.is_none() {
                condition["lastTransitionTime"] = json!(Time(Timestamp::now()));
            }
            // The version keeps this from landing on a pod that has been bound meanwhile.
            let mut patch = json!({"metadata": {"resourceVersion": old.resource_version}, "status": {"conditions": [condition]}});
            if *provisioning != Provisioning::Unchanged {
                let class = self
                    .provisioning_class
                    .as_ref()
                    .filter(|_| *provisioning == Provisioning::JoinsTheRequest);
                let request = class.map(|_| &gang.key().name);
                patch["metadata"]["annotations"] =
                    json!({autoscaler::CONSUME: request, autoscaler::CLASS: class});
            }
            match request::patch_status(&self.pods(key), &key.name, &Patch::Strategic(patch)).await
            {
                Err(error) if error.is_conflict() => told_all = false,
                Err(error) if !error.is_not_found() => {
                    tracing::warn!("cannot tell pod {key} why it waits: {error}");
                    return false;
                }
                _ => {}
            }
        }
        told_all
    }
}

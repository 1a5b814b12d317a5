//! The writes that say how a gang stands.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use serde_json::json;

use super::Executor;
use crate::api::condition::Cause;
use crate::api::key::Key;
use crate::api::names::{autoscaler, finalizer, label};
use crate::api::pod_group::PodGroup;
use crate::client::{Error, call, request, write};
use crate::scheduler::cache::pod::Report;
use crate::scheduler::effect::Provisioning;
use crate::scheduler::gang::status::GroupWrite;
use crate::scheduler::order::GangId;
use crate::scheduler::source::StatusPatch;

impl Executor {
    /// True when the API server dropped the gang's state from its status.
    pub(super) async fn write_group(&self, key: &Key, change: GroupWrite) -> Result<bool, Error> {
        let groups = Api::<PodGroup>::namespaced(self.client.clone(), &key.namespace);
        match change {
            GroupWrite::Create(spec) => {
                let mut group = PodGroup::new(&key.name, *spec);
                group.metadata.labels = Some([(label::DERIVED.into(), "true".into())].into());
                group.metadata.finalizers = Some(vec![finalizer::GANG.into()]);
                request::create(&groups, &group).await?;
            }
            GroupWrite::Finalizer(group, wanted) => {
                write::set_finalizer(&groups, &*group, finalizer::GANG, wanted).await?;
            }
            GroupWrite::Delete(group) => write::delete(&groups, &*group).await?,
            GroupWrite::Spec(group) => _ = request::replace(&groups, &*group).await?,
            GroupWrite::Status(group) => {
                let has_state = |group: &PodGroup| {
                    group
                        .status
                        .as_ref()
                        .is_some_and(|status| status.state.is_some())
                };
                let stored = request::replace_status(&groups, &*group).await?;
                if has_state(&group) && !has_state(&stored) {
                    tracing::warn!(
                        "the PodGroup CRD is out of date, so gangs' states are not stored: apply the CRDs and restart the operator"
                    );
                    return Ok(true);
                }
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

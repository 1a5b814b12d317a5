//! Creates the DeviceClasses of Oarlock's own drivers, once they are asked for. One that exists is the admin's to edit.

use std::sync::Arc;

use k8s_openapi::api::resource::v1::{
    CELDeviceSelector, DeviceClass, DeviceClassSpec, DeviceSelector,
};
use kube::api::ObjectMeta;
use kube::{Api, ResourceExt};

use super::{Context, nvidia_domains};
use crate::api::names::dra::{
    CHANNEL_CLASS, CHANNEL_DRIVER, GPU_CLASS, GPU_DRIVER, MIG_CLASS, SHARE_CLASS,
};
use crate::api::names::resource;
use crate::api::sharing_policy::SharingRule;
use crate::client::{request, write};
use crate::scheduler::cache::Cache;
use crate::timers;

pub async fn run(context: Arc<Context>) {
    let (queue, mode) = (&context.scheduler.queues.classes, context.nvidia_domains);
    let api = Api::all(context.client.clone());
    loop {
        queue.pop().await;
        let mut has_failed = false;
        for class in context
            .scheduler
            .read(move |cache| missing(cache, mode))
            .await
        {
            if let Err(error) = request::create(&api, &class).await
                && !error.is_conflict()
            {
                tracing::warn!(
                    "cannot create the DeviceClass {}: {error}",
                    class.name_any()
                );
                has_failed = true;
            }
        }
        if has_failed {
            tokio::time::sleep(timers::RECONCILE_RETRY.get()).await;
            queue.push(());
        }
    }
}

fn missing(cache: &Cache, mode: nvidia_domains::Mode) -> Vec<DeviceClass> {
    let mut rules = cache.policies().values().flat_map(|policy| &policy.sharing);
    let mut wanted = Vec::new();
    if rules.any(SharingRule::offers_to_claims) {
        wanted.push(class(GPU_CLASS, GPU_DRIVER, "gpu", Some(resource::GPU)));
        wanted.push(class(MIG_CLASS, GPU_DRIVER, "mig", None));
        wanted.push(class(SHARE_CLASS, GPU_DRIVER, "share", None));
    }
    if mode.is_on(cache) {
        wanted.push(class(CHANNEL_CLASS, CHANNEL_DRIVER, "channel", None));
    }
    wanted.retain(|class| cache.lacks_class(&class.name_any()));
    wanted
}

fn class(name: &str, driver: &str, kind: &str, extended_resource: Option<&str>) -> DeviceClass {
    let attributes = format!("device.attributes['{driver}']");
    let mut expression = format!("device.driver == '{driver}' && {attributes}.type == '{kind}'");
    // A node that is still NVIDIA's may list other channels.
    if driver == CHANNEL_DRIVER {
        expression = format!("{expression} && {attributes}.id == 0");
    }
    DeviceClass {
        metadata: ObjectMeta {
            name: Some(name.into()),
            labels: Some(write::derived_labels()),
            ..ObjectMeta::default()
        },
        spec: Some(DeviceClassSpec {
            selectors: Some(vec![DeviceSelector {
                cel: Some(CELDeviceSelector { expression }),
            }]),
            extended_resource_name: extended_resource.map(String::from),
            ..DeviceClassSpec::default()
        }),
    }
}

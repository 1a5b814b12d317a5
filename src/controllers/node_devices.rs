use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::jiff::Timestamp;
use kube::api::Patch;
use kube::core::FinalizerExt;
use kube::runtime::controller::Action;
use kube::{Api, ResourceExt};

use super::{Context, Outcome, node_condition, node_labels};
use crate::api::condition::{self, READY, Reason};
use crate::api::names::{annotation, finalizer, label};
use crate::api::node_devices::{NodeDevices, NodeDevicesSpec};
use crate::client::request;
use crate::client::write;
use crate::model::Labels;
use crate::model::constraints::has_all;
use crate::model::policy::rules_for;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::node::NodeObject;
use crate::timers;

enum Step {
    Spec(Box<NodeDevicesSpec>),
    Delete,
    AwaitAgent(Duration),
    Release,
    /// The Node has not been seen, or is gone and the garbage collector is on its way.
    AwaitNode,
}

pub async fn reconcile(devices: Arc<NodeDevices>, context: Arc<Context>) -> Outcome {
    let (api, name) = (Api::all(context.client.clone()), devices.name_any());
    let own = (Arc::clone(&devices), Arc::clone(&context));
    let read = context.scheduler.read(move |cache| {
        let (devices, context) = own;
        let node = cache
            .node(&devices.name_any())
            .and_then(|entry| entry.object());
        let selected = |node: &NodeObject| {
            context
                .agent_selector
                .as_ref()
                .is_none_or(|wanted| has_all(&node.node.labels, wanted))
        };
        let labels = node.and_then(|node| {
            let wanted = if selected(node) {
                node_labels::wanted(devices.status.as_ref()?)
            } else {
                Labels::new()
            };
            node_labels::patch(&node.node.labels, &node.owned_labels, &wanted)
        });
        let condition = node.and_then(|node| {
            let stays = selected(node) && devices.metadata.deletion_timestamp.is_none();
            let all = if stays {
                Some(&devices.status.as_ref()?.devices[..])
            } else {
                None
            };
            node_condition::patch(node.device_fault.as_deref(), all, Timestamp::now())
        });
        (
            decide(&devices, cache, node, node.is_some_and(selected), &context),
            labels,
            condition,
        )
    });
    let (step, labels, condition) = read.await;
    // Someone's admission policy may refuse the labels or the condition. They are tried again, but nothing waits for them.
    let labelled = match labels {
        Some(patch) => {
            let nodes = Api::<Node>::all(context.client.clone());
            request::patch_metadata(&nodes, &name, &Patch::Merge(patch)).await
        }
        None => Ok(()),
    };
    let reported = match condition {
        Some(patch) => node_condition::write(&context.client, &name, patch).await,
        None => Ok(()),
    };
    let mut next = Action::await_change();
    match step {
        Step::Spec(spec) => {
            let updated = with_spec(&devices, *spec);
            if updated.spec != devices.spec || updated.metadata != devices.metadata {
                request::replace(&api, &updated).await?;
            }
        }
        Step::Delete => write::delete(&api, &*devices).await?,
        Step::AwaitAgent(left) => next = Action::requeue(left),
        Step::Release => write::set_finalizer(&api, &*devices, finalizer::DEVICES, false).await?,
        Step::AwaitNode => {}
    }
    labelled.and(reported)?;
    Ok(next)
}

fn decide(
    devices: &NodeDevices,
    cache: &Cache,
    node: Option<&NodeObject>,
    selected: bool,
    context: &Context,
) -> Step {
    if let Some(deleted) = &devices.metadata.deletion_timestamp {
        let ready = devices
            .status
            .as_ref()
            .and_then(|status| condition::find(&status.conditions, READY));
        let released = ready.is_some_and(|ready| {
            [Reason::Released, Reason::Left]
                .map(Reason::name)
                .contains(&ready.reason)
        });
        let left = timers::RELEASE_PATIENCE
            .get()
            .saturating_sub(Timestamp::now().duration_since(deleted.0).unsigned_abs());
        return if released || node.is_none() || left.is_zero() {
            Step::Release
        } else {
            Step::AwaitAgent(left)
        };
    }
    match node {
        None => Step::AwaitNode,
        Some(_) if !selected => Step::Delete,
        Some(node) => Step::Spec(Box::new(NodeDevicesSpec {
            sharing: rules_for(cache.policies(), &node.node.labels).into(),
            may_drain: cache.may_drain(&node.node),
            cordoned: node.cordoned_devices.clone(),
            clear_faults: node.clear_faults.clone(),
            audit: node.audit.clone(),
            pause: node.pause.as_deref().cloned(),
            fabric: cache.fabric(&node.node.name, context.domains.clique_size),
            mig_manager: label::MIG_MANAGER
                .iter()
                .any(|key| node.node.labels.contains_key(*key)),
            channel_claims: context.nvidia_domains.is_on(cache),
        })),
    }
}

fn with_spec(devices: &NodeDevices, spec: NodeDevicesSpec) -> NodeDevices {
    let mut updated = NodeDevices {
        spec,
        ..devices.clone()
    };
    // One write for both: the agent takes the finalizer as the sign that the spec is real.
    updated.add_finalizer(finalizer::DEVICES);
    // An operator that runs again calls off an uninstall that was cut short.
    updated
        .metadata
        .annotations
        .iter_mut()
        .for_each(|annotations| _ = annotations.remove(annotation::LEAVE));
    let both = updated
        .spec
        .fabric
        .as_mut()
        .zip(devices.spec.fabric.as_ref());
    let released =
        both.filter(|(new, old)| new.domain_uid == old.domain_uid && old.hold && !new.hold);
    if let Some(uid) = released.map(|(new, _)| {
        new.hold = true;
        new.domain_uid.clone()
    }) {
        updated
            .annotations_mut()
            .insert(annotation::DOMAIN_STARTED.into(), uid);
    } else if let Some(annotations) = &mut updated.metadata.annotations {
        annotations.remove(annotation::DOMAIN_STARTED);
    }
    updated
}

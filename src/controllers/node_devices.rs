use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::runtime::controller::Action;
use kube::{Api, ResourceExt};

use super::{Context, Outcome, node_labels, sharing_policy, write};
use crate::api::condition::{self, READY, Reason};
use crate::api::names::finalizer;
use crate::api::node_devices::{FabricSpec, NodeDevices, NodeDevicesSpec, Peer};
use crate::client::call;
use crate::cluster::index::Index;
use crate::cluster::node::NodeObject;
use crate::model::constraints::{Labels, has_all};

/// How long a deleted NodeDevices waits for its agent.
const RELEASE_PATIENCE: Duration = Duration::from_mins(1);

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
    let (step, labels) = context.cluster.read(|index| {
        let node = index.nodes.get(&name).and_then(|entry| entry.object.as_ref());
        let selected =
            |node: &NodeObject| context.agent_selector.as_ref().is_none_or(|wanted| has_all(&node.node.labels, wanted));
        let labels = node.and_then(|node| {
            let wanted = if selected(node) { node_labels::wanted(devices.status.as_ref()?) } else { Labels::new() };
            node_labels::patch(&node.node.labels, &node.owned_labels, &wanted)
        });
        (decide(&devices, index, node, node.is_some_and(selected), context.clique_slots), labels)
    });
    if let Some(patch) = labels {
        call(Api::<Node>::all(context.client.clone()).patch_metadata(
            &name,
            &PatchParams::default(),
            &Patch::Merge(patch),
        ))
        .await?;
    }
    match step {
        Step::Spec(spec) => {
            // One write for both: the agent takes the finalizer as the sign that the spec is real.
            let adopted = write::has_finalizer(&*devices, finalizer::DEVICES);
            if *spec != devices.spec || !adopted {
                let mut updated = NodeDevices { spec: *spec, ..NodeDevices::clone(&devices) };
                updated.finalizers_mut().extend((!adopted).then(|| finalizer::DEVICES.into()));
                write::replace(&api, &updated).await?;
            }
        }
        Step::Delete => write::delete(&api, &*devices).await?,
        Step::AwaitAgent(left) => return Ok(Action::requeue(left)),
        Step::Release => write::set_finalizer(&api, &*devices, finalizer::DEVICES, false).await?,
        Step::AwaitNode => {}
    }
    Ok(Action::await_change())
}

fn decide(devices: &NodeDevices, index: &Index, node: Option<&NodeObject>, selected: bool, slots: u32) -> Step {
    if let Some(deleted) = &devices.metadata.deletion_timestamp {
        let ready = devices.status.as_ref().and_then(|status| condition::find(&status.conditions, READY));
        let released = ready.is_some_and(|ready| ready.reason == Reason::Released.name());
        let left = RELEASE_PATIENCE.saturating_sub(Timestamp::now().duration_since(deleted.0).unsigned_abs());
        return if released || node.is_none() || left.is_zero() { Step::Release } else { Step::AwaitAgent(left) };
    }
    match node {
        None => Step::AwaitNode,
        Some(_) if !selected => Step::Delete,
        Some(node) => Step::Spec(Box::new(NodeDevicesSpec {
            sharing: sharing_policy::winner(index, &node.node.labels)
                .map(|(_, spec)| spec.sharing.clone())
                .unwrap_or_default(),
            cordoned: node.cordoned_devices.clone(),
            clear_faults: node.clear_faults.clone(),
            audit: node.audit.clone(),
            fabric: fabric(index, &node.node.name, slots),
        })),
    }
}

fn fabric(index: &Index, node: &str, slots: u32) -> Option<FabricSpec> {
    let (key, domain) = index.domain_of(node)?;
    let own = domain.members.iter().find(|member| member.name == node)?;
    let clique = domain.members.iter().filter(|member| !own.clique_id.is_empty() && member.clique_id == own.clique_id);
    let mut peers: Vec<_> =
        clique.filter_map(|member| Some(Peer { index: member.index, ip_address: member.ip_address? })).collect();
    peers.sort_by_key(|peer| peer.index);
    Some(FabricSpec {
        namespace: key.namespace.clone(),
        name: key.name.clone(),
        domain_uid: domain.uid.clone(),
        clique_id: own.clique_id.clone(),
        index: own.index,
        slots,
        peers,
        hold: domain.hold,
    })
}

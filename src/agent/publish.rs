//! The agent's NodeDevices: creating it, following its spec, and writing its status.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, ObjectReference};
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use kube::{Api, Client, Resource, ResourceExt};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Agent;
use super::state::Mode;
use crate::api::names::finalizer;
use crate::api::node_devices::{Health, NodeDevices, NodeDevicesSpec, NodeDevicesStatus};
use crate::api::workload;
use crate::client::call;
use crate::client::watch::{Change, changes};
use crate::model::constraints::has_all;

/// Changes that come this close together share one write.
const COALESCE: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(2);
/// How long a new node waits for its rules before it offers every GPU whole.
const OPERATOR_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
enum Own {
    #[default]
    Unknown,
    Missing,
    Present(Box<NodeDevices>),
}

pub struct Publisher {
    agent: Arc<Agent>,
    client: Client,
    own: watch::Sender<Own>,
}

/// Reads this agent's Node, and takes its address from it.
pub async fn read_node(agent: &Agent, client: &Client) -> anyhow::Result<Node> {
    let name = &agent.options.node_name;
    let node = call(Api::<Node>::all(client.clone()).get(name))
        .await
        .with_context(|| format!("cannot read the Node {name} (--node-name)"))?;
    let mut addresses = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    agent.set(
        |state| &mut state.address,
        addresses.find(|address| address.type_ == "InternalIP").and_then(|ip| ip.address.parse().ok()),
    );
    Ok(node)
}

pub fn belongs(agent: &Agent, node: &Node) -> bool {
    has_all(node.labels(), &workload::parse_pairs(&agent.options.leave_unless_labelled))
}

impl Publisher {
    pub fn new(agent: Arc<Agent>, client: Client) -> Self {
        Self { agent, client, own: watch::Sender::default() }
    }

    pub async fn run(self: Arc<Self>) {
        tokio::join!(self.follow(), self.write(), self.join_without_operator());
    }

    async fn follow(&self) {
        let name = format!("metadata.name={}", self.agent.options.node_name);
        let mut changes = std::pin::pin!(changes::<NodeDevices>(Api::all(self.client.clone()), Some(&name)));
        while let Some(change) = changes.next().await {
            match change {
                Change::Apply(object) => {
                    self.take_spec(&object);
                    self.own.send_replace(Own::Present(Box::new(object)));
                }
                Change::Synced if !matches!(*self.own.borrow(), Own::Unknown) => {}
                Change::Delete(_) | Change::Synced => _ = self.own.send_replace(Own::Missing),
            }
        }
    }

    fn take_spec(&self, object: &NodeDevices) {
        // A new object's spec is empty until the operator fills it, and says nothing about the node's rules.
        let filled = object.finalizers().iter().any(|name| name == finalizer::DEVICES)
            || object.spec != NodeDevicesSpec::default();
        self.agent.update(|state| {
            if state.mode == Mode::Leaving {
                return;
            }
            state.mode = if object.metadata.deletion_timestamp.is_some() { Mode::Releasing } else { Mode::Serving };
            if filled {
                state.spec = Some(object.spec.clone());
            }
            state.generation = object.metadata.generation.filter(|_| state.spec.as_ref() == Some(&object.spec));
        });
        self.agent.save_or_warn();
    }

    async fn join_without_operator(&self) {
        _ = self.own.subscribe().wait_for(|own| matches!(own, Own::Present(_))).await;
        if timeout(OPERATOR_PATIENCE, self.agent.until(|state| state.spec.is_some())).await.is_err() {
            tracing::warn!("the operator has not given this node its rules; offering every device whole");
            self.agent.update(|state| state.spec = Some(NodeDevicesSpec::default()));
        }
    }

    async fn write(&self) {
        self.agent.until(|state| state.discovered).await;
        let (mut state, mut own) = (self.agent.state.subscribe(), self.own.subscribe());
        let (mut node, mut last_error) = (None, String::new());
        loop {
            state.mark_unchanged();
            own.mark_unchanged();
            if let Err(error) = self.write_once(&mut node).await {
                let error = format!("{error:#}");
                if error != last_error {
                    tracing::warn!("{error}");
                }
                last_error = error;
                _ = timeout(RETRY.mul_f64(rand::random_range(0.5..1.5)), own.changed()).await;
                continue;
            }
            last_error.clear();
            tokio::select! {
                _ = state.changed() => {}
                _ = own.changed() => {}
            }
            sleep(COALESCE).await;
        }
    }

    /// The object with the status that it should have, if that differs.
    fn outdated(&self) -> Option<(NodeDevices, Option<NodeDevicesStatus>)> {
        let Own::Present(mut object) = self.own.borrow().clone() else { return None };
        let status = Some(self.agent.state.borrow().status(object.status.as_ref(), Timestamp::now()));
        let previous = std::mem::replace(&mut object.status, status);
        (object.status != previous).then_some((*object, previous))
    }

    /// Returns once the API server has the current status.
    pub async fn flushed(&self) {
        while self.outdated().is_some() {
            sleep(COALESCE).await;
        }
    }

    async fn write_once(&self, node: &mut Option<ObjectReference>) -> anyhow::Result<()> {
        let api: Api<NodeDevices> = Api::all(self.client.clone());
        let (name, params) = (&self.agent.options.node_name, PostParams::default());
        let missing = matches!(*self.own.borrow(), Own::Missing);
        if missing || node.is_none() {
            let own_node = read_node(&self.agent, &self.client).await?;
            *node = Some(own_node.object_ref(&()));
            if missing {
                anyhow::ensure!(belongs(&self.agent, &own_node), "the Node is no longer labelled for an agent");
                let mut object = NodeDevices::new(name, NodeDevicesSpec::default());
                object.owner_references_mut().extend(own_node.owner_ref(&()));
                return match call(api.create(&params, &object)).await {
                    Err(error) if !error.is_conflict() => Err(error).context("cannot create the NodeDevices"),
                    _ => Ok(()),
                };
            }
        }
        if let Some((object, previous)) = self.outdated() {
            let written = match call(api.replace_status(name, &params, &object)).await {
                // The watch is about to deliver the newer object.
                Err(error) if error.is_conflict() => {
                    return Ok(_ = timeout(RETRY, self.own.subscribe().changed()).await);
                }
                written => written.context("cannot write the NodeDevices status")?,
            };
            self.own.send_if_modified(|own| {
                let unchanged =
                    matches!(own, Own::Present(cached) if cached.resource_version() == object.resource_version());
                if unchanged {
                    *own = Own::Present(Box::new(written));
                }
                unchanged
            });
            self.announce(previous.as_ref(), object.status.as_ref(), node.clone().unwrap_or_default());
        }
        let present = matches!(*self.own.borrow(), Own::Present(_));
        self.agent.set(|state| &mut state.published, present);
        Ok(())
    }

    /// An Event on the Node for each device whose health changed.
    fn announce(&self, before: Option<&NodeDevicesStatus>, after: Option<&NodeDevicesStatus>, node: ObjectReference) {
        let fault = |device: &crate::api::node_devices::DeviceStatus| {
            device.reason.clone().filter(|_| device.health == Health::Unhealthy)
        };
        let mut events = Vec::new();
        for device in after.iter().flat_map(|status| &status.devices) {
            let old = before.iter().flat_map(|status| &status.devices).find(|old| old.id == device.id).and_then(fault);
            let (type_, reason, what) = match fault(device) {
                new if new == old => continue,
                Some(reason) => (
                    EventType::Warning,
                    "DeviceUnhealthy",
                    format!("{reason}: {}", device.message.as_deref().unwrap_or_default()),
                ),
                None => (EventType::Normal, "DeviceHealthy", "back in service".into()),
            };
            let note = format!("{} (index {}): {what}", device.id, device.index).chars().take(250).collect();
            events.push(Event {
                type_,
                reason: reason.into(),
                note: Some(note),
                action: "CheckHealth".into(),
                secondary: None,
            });
        }
        let reporter =
            Reporter { controller: "oarlock.dev/agent".into(), instance: Some(self.agent.options.node_name.clone()) };
        let client = self.client.clone();
        tokio::spawn(async move {
            for event in events {
                // A recorder would fold events about different devices into one series.
                if let Err(error) = call(Recorder::new(client.clone(), reporter.clone()).publish(&event, &node)).await {
                    tracing::warn!("cannot record an Event: {error}");
                }
            }
        });
    }
}

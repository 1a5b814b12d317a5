//! The agent's NodeDevices: creating it, following its spec, and writing its status.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::jiff::Timestamp;

use kube::{Api, Resource, ResourceExt};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Agent;
use super::orders::{Mode, Orders};
use super::state::Owner;
use crate::api::condition::{READY, Reason};

use crate::api::node_devices::{
    DeviceStatus, Health, NodeDevices, NodeDevicesSpec, NodeDevicesStatus,
};
use crate::api::workload;
use crate::client::events::{Event, Subject};
use crate::client::watch::{Change, changes};
use crate::client::{self, request};
use crate::model::constraints::has_all;
use crate::timers;

#[derive(Clone, Default)]
enum Own {
    #[default]
    Unknown,
    Missing,
    Present(Box<NodeDevices>),
}

pub struct Publisher {
    agent: Arc<Agent>,
    own: watch::Sender<Own>,
    orders: Owner<Orders>,
    published: AtomicBool,
}

pub fn belongs(agent: &Agent, node: &Node) -> bool {
    has_all(
        node.labels(),
        &workload::parse_pairs(&agent.options.leave_unless_labelled),
    )
}

impl Publisher {
    pub fn new(agent: Arc<Agent>, orders: Owner<Orders>) -> Self {
        Self {
            agent,
            own: watch::Sender::default(),
            orders,
            published: AtomicBool::new(false),
        }
    }

    pub fn has_published(&self) -> bool {
        self.published.load(Ordering::Relaxed)
    }

    pub fn announce_stop(&self) {
        self.orders.edit(|orders| orders.stopping = true);
    }

    pub fn leave(&self) {
        self.orders.edit(|orders| orders.mode = Mode::Leaving);
        self.agent.save_or_warn();
    }

    /// Reads this agent's Node, and takes its address from it.
    pub async fn read_node(&self) -> anyhow::Result<Node> {
        let name = &self.agent.options.node_name;
        let node = request::get(&Api::<Node>::all(self.agent.client.clone()), name)
            .await
            .with_context(|| format!("cannot read the Node {name} (--node-name)"))?;
        self.orders
            .edit(|orders| orders.address = workload::internal_address(&node));
        Ok(node)
    }

    pub async fn run(self: Arc<Self>) {
        tokio::join!(
            self.follow(),
            self.write(),
            self.join_without_operator(),
            self.end_pause()
        );
    }

    /// By the node's own clock, so that it needs neither the operator nor the API server.
    async fn end_pause(&self) {
        loop {
            self.agent
                .state
                .until(|state| state.orders.pause().is_some())
                .await;
            sleep(timers::PAUSE_POLL.get()).await;
            self.orders
                .edit(|orders| orders.note_time(Timestamp::now()));
        }
    }

    async fn follow(&self) {
        let name = format!("metadata.name={}", self.agent.options.node_name);
        let mut changes = std::pin::pin!(changes::<NodeDevices>(
            Api::all(self.agent.client.clone()),
            Some(&name)
        ));
        while let Some(change) = changes.next().await {
            match change {
                Change::Apply(object) => {
                    self.orders
                        .edit(|orders| orders.take(&object, Timestamp::now()));
                    self.agent.save_or_warn();
                    self.own.send_replace(Own::Present(Box::new(object)));
                }
                Change::Synced if !matches!(*self.own.borrow(), Own::Unknown) => {}
                Change::Delete(_) | Change::Synced => _ = self.own.send_replace(Own::Missing),
            }
        }
    }

    async fn join_without_operator(&self) {
        _ = self
            .own
            .subscribe()
            .wait_for(|own| matches!(own, Own::Present(_)))
            .await;
        if timeout(
            timers::OPERATOR_PATIENCE.get(),
            self.agent.state.until(|state| state.orders.spec.is_some()),
        )
        .await
        .is_err()
        {
            tracing::warn!(
                "the operator has not given this node its rules; offering every device whole"
            );
            self.orders
                .edit(|orders| orders.spec = Some(NodeDevicesSpec::default()));
        }
    }

    async fn write(&self) {
        self.agent
            .state
            .until(|state| state.hardware.discovered)
            .await;
        let mut own = self.own.subscribe();
        let (mut node, mut last_error) = (None, String::new());
        loop {
            // Which parts the status reads depends on the last one too.
            let last = match &*own.borrow_and_update() {
                Own::Present(object) => object.status.clone(),
                Own::Unknown | Own::Missing => None,
            };
            let (_, sources) = self
                .agent
                .state
                .observe(|state| state.status(last.as_ref(), Timestamp::now()));
            let health = self.agent.state.read().hardware.health.clone();
            if let Err(error) = self.write_once(&mut node).await {
                // After a conflict the watch usually has a newer object at once, but nothing promises one.
                let expected = error.downcast_ref().is_some_and(client::Error::is_conflict);
                let error = format!("{error:#}");
                if error != last_error && !expected {
                    tracing::warn!("{error}");
                }
                last_error = error;
                _ = timeout(
                    timers::STATUS_RETRY
                        .get()
                        .mul_f64(rand::random_range(0.5..1.5)),
                    own.changed(),
                )
                .await;
                continue;
            }
            last_error.clear();
            tokio::select! {
                () = sources.changed() => {}
                _ = own.changed() => {}
            }
            // A whole gang may hang until its operator hears of a fault.
            if self
                .agent
                .state
                .read()
                .hardware
                .health
                .has_faults_beyond(&health)
            {
                continue;
            }
            sleep(timers::STATUS_COALESCE.get()).await;
            _ = timeout(
                timers::JOIN_PATIENCE.get(),
                self.agent
                    .state
                    .until(|state| !state.is_joining() || state.orders.stopping),
            )
            .await;
        }
    }

    /// The object with the status that it should have, if that differs.
    fn outdated(&self) -> Option<(NodeDevices, Option<NodeDevicesStatus>)> {
        let Own::Present(mut object) = self.own.borrow().clone() else {
            return None;
        };
        let status = Some(
            self.agent
                .state
                .read()
                .status(object.status.as_ref(), Timestamp::now()),
        );
        let previous = std::mem::replace(&mut object.status, status);
        (object.status != previous).then_some((*object, previous))
    }

    /// Returns once the API server has the current status.
    pub async fn flushed(&self) {
        while self.outdated().is_some() {
            sleep(timers::STATUS_COALESCE.get()).await;
        }
    }

    async fn write_once(&self, node: &mut Option<Subject>) -> anyhow::Result<()> {
        let api: Api<NodeDevices> = Api::all(self.agent.client.clone());
        let name = &self.agent.options.node_name;
        let missing = matches!(*self.own.borrow(), Own::Missing);
        if missing || node.is_none() {
            let own_node = self.read_node().await?;
            *node = Some(Subject::of(&own_node));
            if missing {
                anyhow::ensure!(
                    self.agent.state.read().orders.mode != Mode::Leaving,
                    "this node has left Oarlock"
                );
                anyhow::ensure!(
                    belongs(&self.agent, &own_node),
                    "the Node is no longer labelled for an agent"
                );
                let mut object = NodeDevices::new(name, NodeDevicesSpec::default());
                object
                    .owner_references_mut()
                    .extend(own_node.owner_ref(&()));
                return request::create(&api, &object)
                    .await
                    .context("cannot create the NodeDevices");
            }
        }
        if let Some((object, previous)) = self.outdated() {
            let mut written = request::replace_status(&api, &object)
                .await
                .context("cannot write the NodeDevices status")?;
            // An outdated CRD drops the fields that it does not know. Writing them again would never end.
            let kept = std::mem::replace(&mut written.status, object.status.clone());
            if kept.map(|kept| kept.devices).as_ref()
                != object.status.as_ref().map(|sent| &sent.devices)
            {
                tracing::warn!(
                    "the NodeDevices CRD is outdated and drops part of the status; apply the new CRDs"
                );
            }
            self.own.send_if_modified(|own| {
                let unchanged =
                    matches!(own, Own::Present(cached) if cached.resource_version() == object.resource_version());
                if unchanged {
                    *own = Own::Present(Box::new(written));
                }
                unchanged
            });
            if let Some((after, node)) = object.status.as_ref().zip(node.as_ref()) {
                self.announce(events(&previous.unwrap_or_default(), after, node));
            }
        }
        let present = matches!(*self.own.borrow(), Own::Present(_));
        self.published.store(present, Ordering::Relaxed);
        Ok(())
    }

    fn announce(&self, events: Vec<Event>) {
        let (client, node) = (
            self.agent.client.clone(),
            self.agent.options.node_name.clone(),
        );
        tokio::spawn(async move {
            for event in events {
                event.send(&client, "agent", &node).await;
            }
        });
    }
}

/// An Event on the Node for each device whose health changed, and for each new trouble with its rules or its ledger.
fn events(before: &NodeDevicesStatus, after: &NodeDevicesStatus, node: &Subject) -> Vec<Event> {
    let fault = |device: &DeviceStatus| {
        device
            .reason
            .clone()
            .filter(|_| device.health == Health::Unhealthy)
    };
    let health = after.devices.iter().filter_map(|device| {
        let old = before
            .devices
            .iter()
            .find(|old| old.id == device.id)
            .and_then(fault);
        let (which, why) = (
            format!("{} (index {})", device.id, device.index),
            device.message.as_deref().unwrap_or_default(),
        );
        match fault(device) {
            new if new == old => None,
            Some(reason) => Some(
                node.clone()
                    .warning("DeviceUnhealthy", &format!("{which}: {reason}: {why}")),
            ),
            None => Some(
                node.clone()
                    .normal("DeviceHealthy", &format!("{which}: back in service")),
            ),
        }
    });
    let troubles = after.conditions.iter().filter(|new| {
        let known = before.conditions.iter().any(|old| old.reason == new.reason);
        new.status == "False"
            && new.type_ != READY
            && ![Reason::Draining, Reason::Starting]
                .map(Reason::name)
                .contains(&new.reason)
            && !known
    });
    health
        .chain(troubles.map(|trouble| node.clone().warning(&trouble.reason, &trouble.message)))
        .collect()
}

//! Keeps each resource registered with the kubelet.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, bail};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::UnixListenerStream;

use super::service::{Plugin, Session};
use crate::agent::Agent;
use crate::agent::kubelet::proto::plugin::device_plugin_server::DevicePluginServer;
use crate::agent::kubelet::proto::plugin::registration_client::RegistrationClient;
use crate::agent::kubelet::proto::plugin::{DevicePluginOptions, RegisterRequest};
use crate::agent::kubelet::{self, SOCKET_PREFIX, rival};
use crate::agent::orders::Mode;
use crate::agent::state::{Owner, Readiness, State};
use crate::api::key::digest;
use crate::timers;

/// One resource's connection to the kubelet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Link {
    Down(String),
    Registering,
    Serving,
}

/// By resource.
pub type Links = BTreeMap<String, Link>;

pub fn endpoint(resource: &str) -> String {
    format!("{SOCKET_PREFIX}{}.sock", digest(resource))
}

pub async fn run(agent: Arc<Agent>, links: Owner<Links>) {
    let links = Arc::new(links);
    warm_up(&agent).await;
    let (mut started, mut tasks) = (BTreeSet::new(), JoinSet::new());
    loop {
        let name = agent
            .state
            .next(|state| {
                state
                    .resources()
                    .into_iter()
                    .find(|name| !started.contains(*name))
                    .map(String::from)
            })
            .await;
        started.insert(name.clone());
        tasks.spawn(keep_registered(
            Arc::clone(&agent),
            Arc::clone(&links),
            name,
        ));
    }
}

/// Waits until a list of the devices would be right. A node that has never joined offers nothing.
pub async fn warm_up(agent: &Agent) {
    agent
        .state
        .until(|state| {
            state.hardware.discovered && state.orders.spec.is_some() && state.rivals.is_some()
        })
        .await;
    agent.state.until(State::are_injections_known).await;
    _ = timeout(timers::WARM_UP.get(), agent.state.until(is_warm)).await;
}

fn is_warm(state: &State) -> bool {
    let probed = |gpu: &str| {
        state
            .shared
            .activity
            .get(gpu)
            .is_some_and(|activity| activity.daemon != Readiness::Starting)
    };
    let mut daemons = state
        .hardware
        .devices
        .iter()
        .filter(|gpu| state.due_daemon(&gpu.id).is_some());
    let mut gpus = state.hardware.devices.iter();
    let are_cut = state.are_gpus_surveyed() && !gpus.any(|gpu| state.needs_cutting(&gpu.id, false));
    state.allocations.synced && state.pods.synced && are_cut && daemons.all(|gpu| probed(&gpu.id))
}

async fn keep_registered(agent: Arc<Agent>, links: Arc<Owner<Links>>, resource: String) {
    let mut last_error = String::new();
    loop {
        agent
            .state
            .until(|state| {
                state.rival_for(&resource).is_none() && state.orders.mode != Mode::Leaving
            })
            .await;
        let session = watch::Sender::new(Session::default());
        let why = match serve(&agent, &links, &resource, &session).await {
            Ok(why) => why.to_owned(),
            Err(error) => format!("{error:#}"),
        };
        session.send_modify(|session| session.ended = true);
        if agent.state.read().links.get(&resource) == Some(&Link::Serving) || why != last_error {
            tracing::warn!("{resource}: {why}");
        }
        set_link(&links, &resource, Link::Down(why.clone()));
        last_error = why;
        sleep(timers::REGISTRATION_RETRY.get()).await;
    }
}

fn set_link(links: &Owner<Links>, resource: &str, link: Link) {
    links.edit(|links| links.insert(resource.into(), link));
}

/// Registers, and returns why it must be done again.
async fn serve(
    agent: &Arc<Agent>,
    links: &Owner<Links>,
    resource: &str,
    session: &watch::Sender<Session>,
) -> anyhow::Result<&'static str> {
    let node = &agent.options.node;
    // A starting kubelet wipes the folder before it listens, so the plugin's socket is made after this.
    let kubelet = kubelet::connect(
        kubelet::registration_socket(node),
        timers::REGISTRATION_DEADLINE.get(),
    )
    .await?;
    let turn = rival::look(agent).await;
    if agent.state.read().rival_for(resource).is_some() {
        bail!("another plugin serves it");
    }
    set_link(links, resource, Link::Registering);
    drop(turn);
    let endpoint = endpoint(resource);
    let socket = kubelet::plugin_dir(node).join(&endpoint);
    let listener = kubelet::listen(&socket)?;
    let options = DevicePluginOptions {
        pre_start_required: agent.state.read().needs_pre_start(resource),
        get_preferred_allocation_available: true,
    };
    let plugin = Plugin {
        agent: Arc::clone(agent),
        resource: resource.into(),
        options,
        session: session.clone(),
    };
    let server = tonic::transport::Server::builder().serve_with_incoming(
        DevicePluginServer::new(plugin),
        UnixListenerStream::new(listener),
    );

    let register = async {
        let request = RegisterRequest {
            version: "v1beta1".into(),
            endpoint,
            resource_name: resource.into(),
            options: Some(options),
        };
        let refused = |status: tonic::Status| {
            anyhow::anyhow!("the kubelet refused to register it: {}", status.message())
        };
        RegistrationClient::new(kubelet)
            .register(request)
            .await
            .map_err(refused)?;
        let mut streams = session.subscribe();
        _ = timeout(
            timers::REGISTRATION_DEADLINE.get(),
            streams.wait_for(|session| session.streams > 0),
        )
        .await
        .context("the kubelet did not ask for the device list")?;
        tracing::info!("{resource}: registered");
        set_link(links, resource, Link::Serving);
        // Hanging up while a rival is registered would make the kubelet drop the rival.
        let rival_left = async {
            agent
                .state
                .until(|state| state.is_contested(resource))
                .await;
            agent
                .state
                .until(|state| !state.is_contested(resource))
                .await;
        };
        let found_stale = |state: &State| state.audit.stale.get(resource).copied();
        let stale_before = found_stale(&agent.state.read());
        let outdated = agent.state.until(|state| {
            let changed = state.needs_pre_start(resource) != options.pre_start_required
                || found_stale(state) != stale_before;
            changed && !state.is_contested(resource)
        });
        Ok(tokio::select! {
            _ = streams.wait_for(|session| session.streams == 0) => "the kubelet hung up",
            // At once, so that the hang-up comes before the vendor's plugin registers and cannot take it along.
            () = agent.state.until(|state| state.orders.mode == Mode::Leaving) => "the node is leaving",
            () = kubelet::wiped(&socket) => "the socket was removed",
            () = rival_left => "another plugin came and went",
            () = outdated => "the kubelet's view is out of date",
        })
    };
    tokio::select! {
        why = register => why,
        ended = server => ended.map(|()| "the server stopped").context("the server failed"),
    }
}

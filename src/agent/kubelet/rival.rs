//! Notices another device plugin that serves the same devices.
//!
//! The rival is never called: a second ListAndWatch can take health events away from the kubelet's.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::net::UnixStream;
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::{REGISTRATION_SOCKET, SOCKET_PREFIX, pod_resources};
use crate::agent::Agent;
use crate::agent::ledger::device_of;
use crate::agent::plugin::registration::Link;
use crate::agent::state::Owner;
use crate::api::node_devices::Vendor;
use crate::timers;
use crate::vendors::options::NodeOptions;
use crate::vendors::{self, Device};

/// Each rival's socket, and when it last answered.
type Sightings = BTreeMap<Vendor, (String, Instant)>;

/// The rivals' sockets, by the vendor whose devices they serve.
pub type Rivals = BTreeMap<Vendor, String>;

pub struct Lookout {
    own: Owner<Option<Rivals>>,
    seen: Mutex<Sightings>,
}

impl Lookout {
    pub fn new(own: Owner<Option<Rivals>>) -> Self {
        Self {
            own,
            seen: Mutex::default(),
        }
    }
}

/// `ours` are the resources that this agent has registered.
pub async fn find(options: &NodeOptions, devices: &[Device], ours: &[String]) -> Rivals {
    let mut strangers = Vec::new();
    for entry in std::fs::read_dir(super::plugin_dir(options))
        .into_iter()
        .flatten()
        .flatten()
    {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name == REGISTRATION_SOCKET
            || name.starts_with(SOCKET_PREFIX)
            || UnixStream::connect(entry.path()).await.is_err()
        {
            continue;
        }
        strangers.push(name);
    }
    strangers.sort();
    let mut rivals = Rivals::new();
    for vendor in Vendor::ALL {
        let own: Vec<_> = strangers
            .extract_if(.., |name| vendors::of(vendor).is_own_plugin(name))
            .collect();
        rivals.extend((!own.is_empty()).then(|| (vendor, own.join(" and "))));
    }
    // A plugin under any other name shows by its devices, which the kubelet lists only while it is connected.
    let is_ours = |device: &Device| ours.iter().any(|name| name == device.whole_resource());
    if !strangers.is_empty() && !devices.iter().all(is_ours) {
        let served = pod_resources::allocatable(options)
            .await
            .unwrap_or_default();
        for (resource, ids) in served
            .iter()
            .filter(|(resource, _)| !ours.contains(resource))
        {
            let contested = |device: &&Device| {
                device.whole_resource() == resource
                    || ids.iter().any(|id| device_of(id) == device.id)
            };
            if let Some(device) = devices.iter().find(contested) {
                rivals
                    .entry(device.vendor)
                    .or_insert_with(|| strangers.join(" or "));
            }
        }
    }
    rivals
}

/// Updates the state. While the returned turn is held no other look runs, so a resource that is marked
/// as registering under it cannot pass for a rival's.
pub async fn look(agent: &Agent) -> MutexGuard<'_, Sightings> {
    let mut seen = agent.lookout.seen.lock().await;
    let (devices, ours) = {
        let state = agent.state.read();
        let registered = state
            .links
            .iter()
            .filter(|(_, link)| !matches!(link, Link::Down(_)));
        (
            state.hardware.devices.clone(),
            registered.map(|(name, _)| name.clone()).collect::<Vec<_>>(),
        )
    };
    let found = find(&agent.options.node, &devices, &ours).await;
    seen.extend(
        found
            .into_iter()
            .map(|(vendor, socket)| (vendor, (socket, Instant::now()))),
    );
    // With the kubelet down, every plugin's socket is about to be wiped and made again.
    if !seen.is_empty()
        && UnixStream::connect(super::registration_socket(&agent.options.node))
            .await
            .is_err()
    {
        seen.values_mut().for_each(|(_, at)| *at = Instant::now());
    }
    seen.retain(|_, (_, at)| at.elapsed() < timers::RIVAL_LINGER.get());
    let sockets = seen
        .iter()
        .map(|(vendor, (socket, _))| (*vendor, socket.clone()));
    agent
        .lookout
        .own
        .edit(|rivals| *rivals = Some(sockets.collect()));
    seen
}

pub async fn run(agent: Arc<Agent>) {
    agent.state.until(|state| state.hardware.discovered).await;
    loop {
        drop(look(&agent).await);
        tokio::time::sleep(timers::RIVAL_POLL.get()).await;
    }
}

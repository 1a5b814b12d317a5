//! Checks that the kubelet and the Node count what the agent offers. The ledger's own repairs, and the
//! search for vanished devices and unknown holders, go on all the time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::kubelet::pod_resources;
use super::plugin::registration::Link;
use super::publish::Publisher;
use super::state::{Owner, State};
use super::{Agent, allocations};
use crate::api::condition::{Cause, Reason};
use crate::model::list_of;
use crate::model::resources::Resources;
use crate::timers;

#[derive(Clone, Default, PartialEq)]
pub struct Audit {
    /// The state files that could not be read.
    pub losses: Vec<String>,
    pub finding: Option<Cause>,
    /// The last request that was met.
    pub audited: Option<String>,
    /// How often the kubelet's list of each resource was found wrong. Registering again replaces it.
    pub stale: BTreeMap<String, u64>,
}

type Offered = BTreeMap<String, BTreeSet<String>>;

fn offered(state: &State) -> Offered {
    let served = state
        .links
        .iter()
        .filter(|(name, link)| **link == Link::Serving && !state.is_contested(name));
    served
        .map(|(name, _)| {
            (
                name.clone(),
                state
                    .units(name)
                    .into_iter()
                    .filter(|unit| unit.healthy)
                    .map(|unit| unit.id)
                    .collect(),
            )
        })
        .collect()
}

fn request(state: &State) -> Option<String> {
    state.orders.spec.as_ref()?.audit.clone()
}

pub async fn run(agent: Arc<Agent>, publisher: Arc<Publisher>, own: Owner<Audit>) {
    let period = Duration::from_secs(agent.options.audit_seconds.into());
    let before_this_start = agent
        .state
        .next(|state| state.orders.spec.as_ref().map(|spec| spec.audit.clone()))
        .await;
    let mut done = None;
    loop {
        let pause = if agent.state.read().audit.finding.is_some() {
            timers::AUDIT_RECHECK.get()
        } else {
            period.mul_f64(rand::random_range(0.9..1.1))
        };
        _ = timeout(
            pause,
            agent
                .state
                .until(|state| request(state).is_some_and(|new| Some(new) != done)),
        )
        .await;
        done = request(&agent.state.read());
        let (finding, stale) = audit(&agent, &publisher).await.unzip();
        own.edit(|audit| {
            // Asking for an audit accepts a lost state file: all that could be rebuilt has been.
            if done.is_some() && done != before_this_start {
                audit.losses.clear();
            }
            audit.finding = finding;
            audit.audited.clone_from(&done);
            for resource in stale.into_iter().flatten() {
                *audit.stale.entry(resource).or_default() += 1;
            }
        });
    }
}

/// A difference counts once it has outlasted the lag with the offer unchanged.
async fn audit(agent: &Agent, publisher: &Publisher) -> Option<(Cause, Vec<String>)> {
    let (mut offer, mut since) = (offered(&agent.state.read()), Instant::now());
    loop {
        let found = compare(agent, publisher, &offer).await?;
        let now_offered = offered(&agent.state.read());
        if now_offered != offer {
            offer = now_offered;
            since = Instant::now();
        } else if since.elapsed() >= timers::AUDIT_LAG.get() {
            return Some(found);
        }
        sleep(timers::AUDIT_RECHECK.get()).await;
    }
}

/// What differs, and the resources that registering again would mend.
async fn compare(
    agent: &Agent,
    publisher: &Publisher,
    offer: &Offered,
) -> Option<(Cause, Vec<String>)> {
    let kubelet = async {
        allocations::sync(agent).await?;
        pod_resources::allocatable(&agent.options.node).await
    };
    let kubelet = match kubelet.await {
        Ok(kubelet) => kubelet,
        Err(error) => {
            return Some((
                Reason::KubeletUnreachable.because(format!("{error:#}")),
                Vec::new(),
            ));
        }
    };
    let node = publisher
        .read_node()
        .await
        .ok()
        .map(|node| Resources::of(node.status.and_then(|status| status.allocatable).as_ref()));
    let (mut differences, mut stale) = (Vec::new(), Vec::new());
    for (name, ids) in offer {
        let (listed, counted) = (
            kubelet.get(name).cloned().unwrap_or_default(),
            node.as_ref().map(|node| node.get(name)),
        );
        if listed != *ids {
            differences.push(format!(
                "the agent offers {} of {name}, and the kubelet lists {} that are not the same",
                ids.len(),
                listed.len()
            ));
            stale.push(name.clone());
        } else if let Some(counted) = counted.filter(|counted| *counted != ids.len() as u64) {
            differences.push(format!(
                "the agent offers {} of {name}, and the Node's allocatable is {counted}",
                ids.len()
            ));
        }
    }
    (!differences.is_empty()).then(|| {
        (
            Reason::AllocatableDiffers.because(list_of(differences)),
            stale,
        )
    })
}

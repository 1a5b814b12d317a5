//! Checks that the kubelet and the Node count what the agent offers. The ledger's own repairs, and the
//! search for vanished devices and unknown holders, go on all the time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kube::Client;
use tokio::time::{Instant, sleep, timeout};

use super::Agent;
use super::kubelet::pod_resources;
use super::publish::read_node;
use super::state::{Link, State};
use crate::api::condition::{Cause, Reason};
use crate::model::list_of;
use crate::model::resources::Resources;
use crate::timers;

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
    state.spec.as_ref()?.audit.clone()
}

pub async fn run(agent: Arc<Agent>, client: Client) {
    let period = Duration::from_secs(agent.options.audit_seconds.into());
    let before_this_start = agent
        .next(|state| state.spec.as_ref().map(|spec| spec.audit.clone()))
        .await;
    let mut done = None;
    loop {
        let pause = if agent.state.borrow().audit_finding.is_some() {
            timers::AUDIT_RECHECK.get()
        } else {
            period.mul_f64(rand::random_range(0.9..1.1))
        };
        _ = timeout(
            pause,
            agent.until(|state| request(state).is_some_and(|new| Some(new) != done)),
        )
        .await;
        done = request(&agent.state.borrow());
        let finding = audit(&agent, &client).await;
        agent.update(|state| {
            // Asking for an audit accepts a lost state file: all that could be rebuilt has been.
            if done.is_some() && done != before_this_start {
                state.losses.clear();
            }
            state.audit_finding = finding;
            state.audited.clone_from(&done);
        });
    }
}

/// A difference counts once it has outlasted the lag with the offer unchanged.
async fn audit(agent: &Agent, client: &Client) -> Option<Cause> {
    let (mut offer, mut since) = (offered(&agent.state.borrow()), Instant::now());
    loop {
        let (finding, stale) = compare(agent, client, &offer).await?;
        let now_offered = offered(&agent.state.borrow());
        if now_offered != offer {
            offer = now_offered;
            since = Instant::now();
        } else if since.elapsed() >= timers::AUDIT_LAG.get() {
            agent.update(|state| {
                state
                    .links
                    .extend(stale.into_iter().map(|name| (name, Link::Stale)));
            });
            return Some(finding);
        }
        sleep(timers::AUDIT_RECHECK.get()).await;
    }
}

/// What differs, and the resources that registering again would mend.
async fn compare(agent: &Agent, client: &Client, offer: &Offered) -> Option<(Cause, Vec<String>)> {
    let kubelet = async {
        pod_resources::sync(agent).await?;
        pod_resources::allocatable(&agent.options.node.kubelet_dir).await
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
    let node = read_node(agent, client)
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

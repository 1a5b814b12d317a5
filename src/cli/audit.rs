//! `oarlock audit`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::{StreamExt as _, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ListParams, Patch};
use kube::{Api, Client, ResourceExt};
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::connection::Connection;
use super::node_choice::Nodes;
use super::output::{Output, counted};
use crate::api::condition::{self, CONSISTENT, READY, Reason};
use crate::api::names::{annotation, resource};
use crate::api::node_devices::{NodeDevices, NodeDevicesStatus};
use crate::client::{request, watch};
use crate::model::count;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::node::NodeEntry;
use crate::scheduler::cache::pod::PodPhase;
use crate::scheduler::ingest::{self, Extent};
use crate::timers;

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    nodes: Nodes,
    /// Only these resources, with commas.
    #[arg(long, env = "OARLOCK_RESOURCE", value_delimiter = ',')]
    resource: Vec<String>,
    /// Have the agents rebuild their ledgers from their kubelets first, and list what remains.
    #[arg(long, env = "OARLOCK_FIX")]
    fix: bool,
    /// How long --fix waits for the agents.
    #[arg(long, env = "OARLOCK_TIMEOUT_SECONDS", default_value_t = 60)]
    timeout_seconds: u32,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Audit {
    nodes: usize,
    differences: Vec<Difference>,
}

#[derive(PartialEq, Serialize)]
struct Difference {
    node: String,
    /// Absent when it is about the node as a whole.
    resource: Option<String>,
    reason: String,
    message: String,
}

pub async fn run(options: Options, connection: Connection) -> anyhow::Result<bool> {
    let client = &connection.client;
    let mut chosen = options.nodes.choose(client).await?;
    let look = async || {
        ingest::snapshot(client, Vec::new(), Extent::Fleet)
            .await
            .map(|(cache, _)| cache)
    };
    let mut cache = look().await?;
    chosen.retain(|name| {
        options.nodes.is_named(name)
            || cache
                .node(name)
                .is_some_and(|node| node.devices().is_some())
    });
    let mut silent = BTreeSet::new();
    if options.fix {
        let agents = chosen.iter().filter(|name| {
            cache
                .node(name)
                .is_some_and(|node| node.devices().is_some())
        });
        silent = rebuild(client, agents.cloned().collect(), options.timeout_seconds).await?;
        cache = look().await?;
    }
    let compare = |cache: &Cache| {
        let all = chosen
            .iter()
            .filter_map(|name| Some(differences(cache, name, cache.node(name)?, &connection)))
            .flatten();
        let is_asked =
            |name: &String| options.resource.is_empty() || options.resource.contains(name);
        all.filter(|difference| difference.resource.as_ref().is_none_or(is_asked))
            .collect::<Vec<_>>()
    };
    let mut differences = compare(&cache);
    if !differences.is_empty() {
        sleep(timers::AUDIT_SECOND_LOOK.get()).await;
        let again = compare(&look().await?);
        differences.retain(|difference| again.contains(difference));
    }
    let unanswered = "the agent did not finish the audit in time: check it and the operator";
    differences.extend(silent.into_iter().map(|node| Difference {
        node,
        resource: None,
        reason: "NoAnswer".into(),
        message: unanswered.into(),
    }));

    let audit = Audit {
        nodes: chosen.len(),
        differences,
    };
    options.output.print(&audit, |audit, page| {
        if !audit.differences.is_empty() {
            let rows = audit.differences.iter().map(|d| {
                [
                    d.node.clone(),
                    d.resource.clone().unwrap_or_default(),
                    d.reason.clone(),
                    d.message.clone(),
                ]
            });
            page.table(["NODE", "RESOURCE", "DIFFERENCE", ""], rows);
        }
        let found = counted(count(audit.differences.len()), "difference", "differences");
        page.say(format!(
            "{found} on {}",
            counted(count(audit.nodes), "node", "nodes")
        ));
    })?;
    Ok(audit.differences.is_empty())
}

/// Returns the nodes that did not answer.
async fn rebuild(
    client: &Client,
    mut nodes: BTreeSet<String>,
    seconds: u32,
) -> anyhow::Result<BTreeSet<String>> {
    let (api, value) = (
        Api::<Node>::all(client.clone()),
        Timestamp::now().to_string(),
    );
    let patch = Patch::Merge(json!({"metadata": {"annotations": {annotation::AUDIT: value}}}));
    let ask = async |name: &String| request::patch_metadata(&api, name, &patch).await;
    stream::iter(&nodes)
        .map(Ok)
        .try_for_each_concurrent(16, ask)
        .await
        .map_err(|error| error.about::<Node>("patch"))?;
    let deadline = Instant::now() + Duration::from_secs(seconds.into());
    while !nodes.is_empty() && Instant::now() < deadline {
        sleep(timers::AUDIT_FIX_POLL.get()).await;
        let note = |devices: NodeDevices| {
            if devices
                .status
                .as_ref()
                .is_some_and(|status| status.audited.as_ref() == Some(&value))
            {
                nodes.remove(&devices.name_any());
            }
        };
        watch::list(Api::all(client.clone()), ListParams::default(), note).await?;
    }
    Ok(nodes)
}

fn differences(
    cache: &Cache,
    name: &str,
    node: &NodeEntry,
    connection: &Connection,
) -> Vec<Difference> {
    let mut found = Vec::new();
    let mut add = |resource: Option<&str>, reason: &str, message: String| {
        found.push(Difference {
            node: name.into(),
            resource: resource.map(String::from),
            reason: reason.into(),
            message,
        });
    };
    let Some(agent) = node.agent() else {
        add(
            None,
            "NoLedger",
            "no agent has reported from this node".into(),
        );
        return found;
    };
    // The agent alone can ask the kubelet who holds what.
    let own = [READY, CONSISTENT]
        .into_iter()
        .filter_map(|kind| condition::find_unmet(&agent.conditions, kind));
    for finding in own.filter(|finding| finding.reason != Reason::NoDevices.name()) {
        add(None, &finding.reason, finding.message.clone());
    }

    // For each pod, container and resource: the units in the ledger, and those of a pod that has been admitted.
    let mut holdings: BTreeMap<(String, &str, &str), (u64, Option<u64>)> = BTreeMap::new();
    let all = agent.devices.iter().flat_map(|device| &device.allocations);
    for held in all.clone().filter(|held| held.claim.is_none()) {
        holdings
            .entry((held.pod.clone(), &held.container, &held.resource))
            .or_default()
            .0 += u64::from(held.units);
    }
    for pod in cache.pods_on(node).filter(|pod| pod.placed.is_some()) {
        // Such a claim may stand for the pod's requests.
        let has_claim = all
            .clone()
            .any(|held| held.claim.is_some() && held.pod_uid.as_ref() == Some(&pod.uid));
        for claim in pod.requests.devices.iter().filter(|claim| {
            claim.resource != resource::CHANNEL && agent.resources.contains(&claim.resource)
        }) {
            let which = (pod.key.to_string(), &*claim.container, &*claim.resource);
            if (pod.phase == PodPhase::Running && !pod.terminating() && !has_claim)
                || holdings.contains_key(&which)
            {
                holdings.entry(which).or_default().1 = Some(claim.units);
            }
        }
    }
    for ((pod, container, resource), (held, asked)) in holdings {
        let who = if pod.is_empty() {
            "an unknown container".into()
        } else {
            format!("container {container} of pod {pod}")
        };
        match asked {
            _ if pod
                .split_once('/')
                .is_some_and(|(namespace, _)| !connection.covers(namespace)) => {}
            None => {
                add(
                    Some(resource),
                    "NoSuchPod",
                    format!("the ledger gives {held} to {who}, which is not on the node"),
                );
            }
            Some(asked) if asked != held => {
                add(
                    Some(resource),
                    "LedgerDiffers",
                    format!("{who} runs with {asked}, and the ledger gives it {held}"),
                );
            }
            Some(_) => {}
        }
    }
    for resource in agent
        .resources
        .iter()
        .filter(|name| *name != resource::CHANNEL)
    {
        let (counted, offered) = (
            node.node().map_or(0, |node| node.allocatable.get(resource)),
            offered(agent, resource),
        );
        if !offered.contains(&counted) {
            add(
                Some(resource),
                "AllocatableDiffers",
                format!(
                    "the ledger offers {}, and the kubelet counts {counted}",
                    offered.end()
                ),
            );
        }
    }
    found
}

/// The least and the most that the kubelet should count. A device that is off offer or full may list its held units.
fn offered(agent: &NodeDevicesStatus, resource: &str) -> std::ops::RangeInclusive<u64> {
    agent.devices.iter().fold(0..=0, |sum, device| {
        let held: u64 = device
            .allocations
            .iter()
            .filter(|held| held.resource == resource && held.claim.is_none())
            .map(|held| u64::from(held.units))
            .sum();
        let is_claimed = device.allocations.iter().any(|held| held.claim.is_some());
        let (least, most) = match device
            .plugin_offers()
            .find(|offer| offer.resource == resource && !is_claimed)
        {
            Some(offer)
                if offer
                    .max_containers
                    .is_some_and(|cap| device.allocations.len() >= cap as usize) =>
            {
                (0, offer.units.into())
            }
            Some(offer) => (offer.units.into(), offer.units.into()),
            None => (0, held),
        };
        sum.start() + least..=sum.end() + most
    })
}

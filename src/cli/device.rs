//! `oarlock cordon`, `uncordon` and `clear-fault`, which set the Node's annotations.

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ListParams, Patch};
use kube::{Api, Client, ResourceExt};
use serde::Serialize;
use serde_json::json;

use super::connection::Connection;
use super::output::Output;
use crate::api::condition::{self, CONSISTENT};
use crate::api::names::annotation::{CLEAR_FAULTS, CORDONED_DEVICES};
use crate::api::node_devices::{Health, NodeDevices, NodeDevicesStatus};
use crate::api::workload;
use crate::client::{request, watch};
use crate::model::list_of;

const TRIES: usize = 5;

#[derive(Debug, clap::Args)]
pub struct Options {
    node: String,
    /// The device's index, or its UUID or serial number.
    device: String,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Cordon,
    Uncordon,
    ClearFault,
}

#[derive(Serialize)]
pub struct Done<'a> {
    node: &'a str,
    device: String,
    action: Action,
    changed: bool,
}

pub async fn run(options: Options, action: Action, connection: Connection) -> anyhow::Result<bool> {
    let done = apply(&connection.client, &options.node, &options.device, action).await?;
    let what = match (action, done.changed) {
        (Action::ClearFault, _) => "has its faults cleared",
        (Action::Cordon, true) => "cordoned",
        (Action::Cordon, false) => "was cordoned already",
        (Action::Uncordon, true) => "uncordoned",
        (Action::Uncordon, false) => "was not cordoned",
    };
    options.output.print(&done, |done, page| {
        page.say(format!("{} on {} {what}", done.device, done.node));
    })?;
    Ok(true)
}

pub async fn apply<'a>(
    client: &Client,
    name: &'a str,
    given: &str,
    action: Action,
) -> anyhow::Result<Done<'a>> {
    let nodes = Api::<Node>::all(client.clone());
    for _ in 0..TRIES {
        let node = request::get_opt(&nodes, name)
            .await
            .map_err(|error| error.about::<Node>("get"))?;
        let node = node.with_context(|| format!("there is no node {name}"))?;
        let status = agent_status(client, name).await?;
        let status = status.with_context(|| format!("node {name} has no Oarlock agent"))?;
        let read = |key| {
            workload::annotation(&node.metadata, key)
                .map(workload::comma_list)
                .unwrap_or_default()
        };
        let mut cordoned = read(CORDONED_DEVICES);
        let device =
            resolve(&status, &cordoned, given).with_context(|| format!("on node {name}"))?;
        let (key, values, changed) = if action == Action::ClearFault {
            // An earlier request that the agent has not met yet is repeated, or this one would take its place.
            let faulty = |id: &String| {
                status.devices.iter().any(|known| {
                    known.id == *id
                        && (known.health == Health::Unhealthy
                            || !known.instance_faults().is_empty())
                })
            };
            let mut earlier = read(CLEAR_FAULTS);
            let recent = earlier
                .last()
                .and_then(|time| time.parse::<Timestamp>().ok())
                .is_some_and(|at| Timestamp::now().duration_since(at).as_secs() < 10);
            earlier.retain(|id| recent && faulty(id) && *id != device);
            (
                CLEAR_FAULTS,
                [earlier, vec![device.clone(), Timestamp::now().to_string()]].concat(),
                true,
            )
        } else {
            let changed = cordoned.contains(&device) != (action == Action::Cordon);
            cordoned.retain(|id| *id != device);
            cordoned.extend((action == Action::Cordon).then(|| device.clone()));
            (CORDONED_DEVICES, cordoned, changed)
        };
        let value = Some(values.join(",")).filter(|value| !value.is_empty());
        let patch = Patch::Merge(
            json!({"metadata": {"resourceVersion": node.resource_version(), "annotations": {key: value}}}),
        );
        if changed {
            match request::patch(&nodes, name, &patch).await {
                Err(error) if error.is_conflict() => continue,
                written => written.map_err(|error| error.about::<Node>("patch"))?,
            }
        }
        return Ok(Done {
            node: name,
            device,
            action,
            changed,
        });
    }
    bail!("node {name} keeps changing; try again")
}

/// `None` where no agent has reported from the node.
pub async fn agent_status(
    client: &Client,
    node: &str,
) -> anyhow::Result<Option<NodeDevicesStatus>> {
    let own = ListParams::default().fields(&format!("metadata.name={node}"));
    let mut found = watch::list_all::<NodeDevices>(Api::all(client.clone()), own).await?;
    Ok(found.pop().and_then(|devices| devices.status))
}

/// A device that has gone is still known by the ID that is cordoned, or that the agent misses.
pub fn resolve(
    status: &NodeDevicesStatus,
    cordoned: &[String],
    given: &str,
) -> anyhow::Result<String> {
    let meant: Vec<_> = status
        .devices
        .iter()
        .filter(|device| device.id == given || given.parse() == Ok(device.index))
        .collect();
    let missed = condition::find(&status.conditions, CONSISTENT)
        .is_some_and(|found| found.message.contains(&format!("shows {given} (")));
    match meant[..] {
        [device] => Ok(device.id.clone()),
        [] if missed || cordoned.iter().any(|id| id == given) => Ok(given.into()),
        [] => bail!(
            "there is no device {given}; the indices are {}",
            list_of(status.devices.iter().map(|device| device.index))
        ),
        _ => bail!(
            "index {given} could be {}: give the ID",
            list_of(meant.iter().map(|device| &device.id))
        ),
    }
}

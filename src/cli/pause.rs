//! `oarlock pause` and `resume`, which set the Node's annotation and wait for its agent.

use anyhow::Context;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::Api;
use kube::api::Patch;
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::connection::Connection;
use super::output::Output;
use crate::api::condition::{self, READY, Reason};
use crate::api::names::annotation::PAUSE;
use crate::api::node_devices::NodeDevices;
use crate::client::request;
use crate::timers;

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// After this time the agent takes the driver back by itself.
    #[arg(long, env = "OARLOCK_MINUTES", default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..))]
    minutes: u16,
}

#[derive(Debug, clap::Args)]
pub struct Target {
    node: String,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Outcome<'a> {
    node: &'a str,
    done: bool,
    reason: String,
    message: String,
}

pub async fn pause(options: Options, connection: Connection) -> anyhow::Result<bool> {
    let until = Timestamp::now() + SignedDuration::from_mins(options.minutes.into());
    let until = Timestamp::from_second(until.as_second())?;
    set(&options.target, Some(until), connection).await
}

pub async fn resume(target: Target, connection: Connection) -> anyhow::Result<bool> {
    set(&target, None, connection).await
}

/// False when the agent has not done it in time.
async fn set(
    target: &Target,
    until: Option<Timestamp>,
    connection: Connection,
) -> anyhow::Result<bool> {
    let (name, client) = (&target.node, connection.client);
    let all = Api::<NodeDevices>::all(client.clone());
    let read = async || {
        let found = request::get_opt(&all, name)
            .await
            .map_err(|error| error.about::<NodeDevices>("get"))?;
        found.with_context(|| format!("there is no node {name} with an Oarlock agent"))
    };
    read().await?;
    let patch = json!({"metadata": {"annotations": {PAUSE: until.map(|time| time.to_string())}}});
    request::patch(&Api::<Node>::all(client), name, &Patch::Merge(patch))
        .await
        .map_err(|error| error.about::<Node>("patch"))?;
    let deadline = Instant::now() + timers::PAUSE_DEADLINE.get();
    let outcome = loop {
        let outcome = progress(name, &read().await?, until.is_some());
        if outcome.done || Instant::now() >= deadline {
            break outcome;
        }
        sleep(timers::PAUSE_POLL.get()).await;
    };
    target.output.print(&outcome, |outcome, page| {
        page.say(format!("{name} ({}): {}", outcome.reason, outcome.message));
        if !outcome.done {
            page.say("That is not what was asked for. The request stands; see that the operator and the agent run, and that they and the CRDs are up to date.");
        }
    })?;
    Ok(outcome.done)
}

fn progress<'a>(node: &'a str, devices: &NodeDevices, wants_pause: bool) -> Outcome<'a> {
    let status = devices.status.as_ref();
    let ready = status.and_then(|status| condition::find(&status.conditions, READY));
    let (reason, message) = ready
        .map(|ready| (ready.reason.clone(), ready.message.clone()))
        .unwrap_or_default();
    let is_current =
        status.is_some_and(|status| status.observed_generation == devices.metadata.generation);
    let done = if wants_pause {
        reason == Reason::Paused.name()
    } else {
        let on_the_way = [
            Reason::Pausing,
            Reason::Paused,
            Reason::Resuming,
            Reason::Starting,
        ];
        devices.spec.pause.is_none() && !on_the_way.map(Reason::name).contains(&reason)
    };
    Outcome {
        node,
        done: done && is_current,
        reason,
        message,
    }
}

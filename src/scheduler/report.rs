//! Tells each waiting pod why, in its `PodScheduled` condition, and its gang in an Event.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::Patch;
use kube::{Api, Client};
use serde_json::json;

use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::pod_group::PodGroup;
use crate::client::events::{Event, Subject};
use crate::cluster::Cluster;
use crate::cluster::gang::GangId;
use crate::cluster::index::Cache;
use crate::cluster::pod::Report;

/// Most verdicts last only until the gang's next pod is created, and are not worth a write.
const SETTLE: Duration = Duration::from_millis(500);
/// A large gang gets this many writes in a round, so that it delays neither other gangs nor Bindings. Its
/// pods' own changes ask for the next round.
const ROUND: usize = 50;
const RETRY: Duration = Duration::from_secs(5);

pub async fn run(client: Client, cluster: Arc<Cluster>) {
    loop {
        let first = cluster.reports.pop().await;
        tokio::time::sleep(SETTLE).await;
        let mut gangs: Vec<_> = std::iter::from_fn(|| cluster.reports.try_pop())
            .chain([first])
            .collect();
        gangs.sort();
        gangs.dedup();
        for id in gangs {
            cluster.yield_to_bindings().await;
            if let Some(notice) = cluster.update(|index| news(index, &id)) {
                cluster.announce(notice);
            }
            for (key, report, cause) in cluster.read(|index| outdated(index, &id)) {
                if let Err(error) = write(&client, &key, &report, &cause).await
                    && !error.is_not_found()
                {
                    cluster.reports.push_after(RETRY, id.clone());
                    if !error.is_conflict() {
                        tracing::warn!("cannot tell pod {key} why it waits: {error}");
                        break;
                    }
                }
            }
        }
    }
}

/// An Event on the PodGroup, or on a pod that has none, when it waits for a new reason.
fn news(index: &mut Cache, id: &GangId) -> Option<Event> {
    let subject = match id {
        GangId::Group(key) => Subject::new::<PodGroup>(key, &index.groups.get(key)?.uid),
        GangId::Pod(key) => Subject::new::<Pod>(key, &index.pods.get(key)?.uid),
    };
    let gang = index.gangs.get_mut(id)?;
    let before = std::mem::replace(
        &mut gang.announced,
        gang.verdict.as_ref().map(|cause| cause.reason),
    );
    let cause = gang
        .verdict
        .as_ref()
        .filter(|cause| Some(cause.reason) != before)?;
    let expected = matches!(cause.reason, Reason::WaitingForMembers | Reason::Preempting);
    Some(
        if expected {
            Subject::normal
        } else {
            Subject::warning
        }(subject, &cause.reason.name(), &cause.message)
        .once(),
    )
}

fn outdated(index: &Cache, id: &GangId) -> Vec<(Key, Report, Cause)> {
    let Some(cause) = index.gangs.get(id).and_then(|gang| gang.verdict.as_ref()) else {
        return Vec::new();
    };
    let told = |report: &Report| {
        report.reason == Some(cause.reason.name())
            && report.message.as_ref() == Some(&cause.message)
    };
    let waiting = index
        .census(id)
        .pending
        .into_iter()
        .filter_map(|(key, pod)| Some((key, pod.unbound.as_ref()?)));
    let untold = waiting.filter(|(_, pod)| pod.gates.is_empty() && !told(&pod.report));
    untold
        .take(ROUND)
        .map(|(key, pod)| (key.clone(), pod.report.clone(), cause.clone()))
        .collect()
}

async fn write(
    client: &Client,
    key: &Key,
    old: &Report,
    cause: &Cause,
) -> Result<(), crate::client::Error> {
    let mut condition = json!({"type": "PodScheduled", "status": "False", "reason": cause.reason.name(), "message": cause.message});
    if old.reason.is_none() {
        condition["lastTransitionTime"] = json!(Time(Timestamp::now()));
    }
    // The version keeps this from landing on a pod that has been bound meanwhile.
    let patch = json!({"metadata": {"resourceVersion": old.resource_version}, "status": {"conditions": [condition]}});
    let pods: Api<Pod> = Api::namespaced(client.clone(), &key.namespace);
    crate::client::request::patch_status(&pods, &key.name, &Patch::Strategic(patch)).await
}

//! The operator's Events.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;

use super::Context;
use crate::api::key::Key;
use crate::api::names::{label, resource};
use crate::client::events::{Event, Subject};
use crate::cluster::index::Cache;
use crate::cluster::metrics;

/// A domain is often created a moment after its pods.
const SETTLE: Duration = Duration::from_secs(1);
/// The pods of one gang are all wrong in the same way.
const PODS_TOLD: usize = 50;

pub async fn send(context: Arc<Context>) {
    let instance = std::env::var("HOSTNAME").unwrap_or_else(|_| "operator".into());
    loop {
        let notice = context.cluster.notices.pop().await;
        context.cluster.yield_to_bindings().await;
        notice.send(&context.client, "operator", &instance).await;
    }
}

/// Tells pods of any scheduler what keeps them out of the domain that they name.
pub async fn about_domains(context: Arc<Context>) {
    let (cluster, mut told) = (&context.cluster, HashMap::<Key, HashSet<Event>>::new());
    loop {
        let first = cluster.domain_names.pop().await;
        tokio::time::sleep(SETTLE).await;
        for domain in std::iter::from_fn(|| cluster.domain_names.try_pop()).chain([first]) {
            let (before, now) = (
                told.remove(&domain).unwrap_or_default(),
                cluster.read(|index| mistakes(index, &domain)),
            );
            now.difference(&before)
                .for_each(|notice| cluster.announce(notice.clone().once()));
            told.extend((!now.is_empty()).then_some((domain, now)));
        }
        let degraded = cluster.read(|index| {
            index
                .domains
                .values()
                .filter(|domain| domain.degraded)
                .count()
        });
        metrics::set(&cluster.metrics.degraded_domains, degraded);
    }
}

fn mistakes(index: &Cache, domain: &Key) -> HashSet<Event> {
    let channelless = index
        .channelless
        .get(domain)
        .into_iter()
        .flatten()
        .filter_map(|pod| index.pods.get_key_value(pod));
    let channelless = channelless.map(|(key, pod)| {
        let (label, channel) = (label::COMPUTE_DOMAIN, resource::CHANNEL);
        let note =
            format!("the label {label} has no effect, because no container asks for {channel}");
        Subject::new::<Pod>(key, &pod.uid).warning("ChannelNotRequested", &note)
    });
    let orphans = index.pods_of(domain).filter(|(_, pod)| {
        !index.domains.contains_key(domain)
            && !pod.terminating
            && pod.domain.as_ref().is_some_and(|link| !link.derived)
    });
    let orphans = orphans.map(|(key, pod)| {
        let note = format!(
            "ComputeDomain {domain} does not exist, and the pod cannot start until it does"
        );
        Subject::new::<Pod>(key, &pod.uid).warning("ComputeDomainMissing", &note)
    });
    channelless
        .take(PODS_TOLD)
        .chain(orphans.take(PODS_TOLD))
        .collect()
}

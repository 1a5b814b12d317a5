//! The operator's Events.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;

use super::Context;
use crate::api::key::Key;
use crate::api::names::{label, resource};
use crate::client::events::{Event, Subject};
use crate::scheduler::cache::Cache;
use crate::scheduler::metrics;

use crate::timers;

/// The pods of one gang are all wrong in the same way.
const PODS_TOLD: usize = 50;

pub async fn send(context: Arc<Context>) {
    let instance = std::env::var("HOSTNAME").unwrap_or_else(|_| "operator".into());
    loop {
        let event = context.scheduler.queues.events.pop().await;
        event.send(&context.client, "operator", &instance).await;
    }
}

/// Tells pods of any scheduler what keeps them out of the domain that they name.
pub async fn about_domains(context: Arc<Context>) {
    let (scheduler, mut told) = (&context.scheduler, HashMap::<Key, HashSet<Event>>::new());
    let queue = &scheduler.queues.domain_names;
    loop {
        let first = queue.pop().await;
        tokio::time::sleep(timers::DOMAIN_EVENT_SETTLE.get()).await;
        for domain in std::iter::from_fn(|| queue.try_pop()).chain([first]) {
            let (before, key) = (told.remove(&domain).unwrap_or_default(), domain.clone());
            let now = scheduler.read(move |cache| mistakes(cache, &key)).await;
            for event in now.difference(&before) {
                scheduler.announce(event.clone().once());
            }
            if !now.is_empty() {
                told.insert(domain, now);
            }
        }
        let degraded = scheduler.read(|cache| {
            cache
                .domains()
                .filter(|(_, domain)| domain.degraded)
                .count()
        });
        metrics::set(&scheduler.metrics.degraded_domains, degraded.await);
    }
}

fn mistakes(cache: &Cache, domain: &Key) -> HashSet<Event> {
    let channelless = cache.channelless(domain).map(|pod| {
        let (label, channel) = (label::COMPUTE_DOMAIN, resource::CHANNEL);
        let note =
            format!("the label {label} has no effect, because no container asks for {channel}");
        Subject::new::<Pod>(&pod.key, &pod.uid).warning("ChannelNotRequested", &note)
    });
    let orphans = cache.pods_of(domain).filter(|pod| {
        cache.domain(domain).is_none()
            && !pod.terminating()
            && pod.domain.as_ref().is_some_and(|link| !link.derived)
    });
    let orphans = orphans.map(|pod| {
        let note = format!(
            "ComputeDomain {domain} does not exist, and the pod cannot start until it does"
        );
        Subject::new::<Pod>(&pod.key, &pod.uid).warning("ComputeDomainMissing", &note)
    });
    channelless
        .take(PODS_TOLD)
        .chain(orphans.take(PODS_TOLD))
        .collect()
}

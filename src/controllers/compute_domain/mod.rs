//! The only writer of a domain's members and indices.

mod members;
mod status;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::core::FinalizerExt;
use kube::runtime::controller::Action;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Context, Outcome};
use crate::api::compute_domain::{ComputeDomain, ComputeDomainStatus, Member, Readiness};
use crate::api::condition::{self, DEGRADED};
use crate::api::key::Key;
use crate::api::names::finalizer;
use crate::client::events::Subject;
use crate::client::request;
use crate::client::write;
use crate::model::count;
use crate::scheduler::cache::domain::version;
use crate::scheduler::cache::{Cache, Update};
use crate::timers;

#[derive(Clone, Copy, Debug, clap::Args)]
#[group(skip)]
pub struct Settings {
    /// The most nodes of one clique that a domain can have.
    #[arg(long, env = "OARLOCK_CLIQUE_SIZE", default_value_t = 18, value_parser = clap::value_parser!(u32).range(1..=1024))]
    pub clique_size: u32,
    /// How long a node stays in its domain after its last pod, unless another domain wants it.
    #[arg(long, env = "OARLOCK_DOMAIN_LEAVE_SECONDS", default_value_t = 15)]
    pub domain_leave_seconds: u32,
}

/// Times that are finer than a status holds, by the domain's UID.
#[derive(Default)]
pub struct Clocks(Mutex<HashMap<String, Clock>>);

#[derive(Default)]
struct Clock {
    unwritten_since: Option<Instant>,
    forming_since: Option<Instant>,
}

impl Clocks {
    fn with<T>(&self, domain: &ComputeDomain, read: impl FnOnce(&mut Clock) -> T) -> T {
        let uid = domain.metadata.uid.clone().unwrap_or_default();
        let mut all = self.0.lock();
        let mut clock = all.remove(&uid).unwrap_or_default();
        let result = read(&mut clock);
        let running = clock.unwritten_since.or(clock.forming_since).is_some()
            && domain.metadata.deletion_timestamp.is_none();
        if running {
            all.insert(uid, clock);
        }
        result
    }
}

#[derive(Debug, PartialEq)]
enum Step {
    /// The cache has the reply to a write that the watch has not delivered yet.
    AwaitWatch,
    SetFinalizer(bool),
    Delete,
    Status {
        status: ComputeDomainStatus,
        /// How long the write may wait for more changes.
        window: Duration,
        next: Option<Timestamp>,
    },
}

pub async fn reconcile(domain: Arc<ComputeDomain>, context: Arc<Context>) -> Outcome {
    let (key, now) = (Key::of(&domain.metadata), Timestamp::now());
    let api = Api::namespaced(context.client.clone(), &key.namespace);
    let (own, settings) = (Arc::clone(&domain), context.domains);
    match context
        .scheduler
        .read(move |cache| decide(&own, cache, settings, now))
        .await
    {
        Step::AwaitWatch => {}
        Step::SetFinalizer(wanted) => {
            write::set_finalizer(&api, &*domain, finalizer::DOMAIN, wanted).await?;
        }
        Step::Delete => write::delete(&api, &*domain).await?,
        Step::Status {
            status,
            window,
            next,
        } => {
            let (old, changed) = (
                domain.status.clone().unwrap_or_default(),
                domain.status.as_ref() != Some(&status),
            );
            let left = context.clocks.with(&domain, |clock| {
                let has_pods = status.nodes.iter().any(Member::is_active);
                clock.forming_since = clock
                    .forming_since
                    .or((!old.started).then(Instant::now))
                    .filter(|_| has_pods);
                clock.unwritten_since = clock
                    .unwritten_since
                    .or(Some(Instant::now()))
                    .filter(|_| changed);
                let left = window.saturating_sub(clock.unwritten_since?.elapsed());
                clock
                    .unwritten_since
                    .take_if(|_| left.is_zero())
                    .is_none()
                    .then_some(left)
            });
            if let Some(left) = left.filter(|_| domain.metadata.deletion_timestamp.is_none()) {
                return Ok(Action::requeue(left));
            }
            if changed {
                let updated = ComputeDomain {
                    status: Some(status),
                    ..ComputeDomain::clone(&domain)
                };
                note_written(
                    &request::replace_status(&api, &updated).await?,
                    &old,
                    &context,
                )
                .await;
            } else if let Some(next) = next {
                return Ok(Action::requeue(next.duration_since(now).unsigned_abs()));
            }
        }
    }
    Ok(Action::await_change())
}

async fn note_written(domain: &ComputeDomain, old: &ComputeDomainStatus, context: &Context) {
    let (key, cluster) = (Key::of(&domain.metadata), &context.scheduler);
    // The next domain must see these nodes as taken, even if the watch is slow.
    cluster
        .update(key, Update::WrittenDomain(Box::new(domain.clone())))
        .await;
    let Some(new) = &domain.status else { return };
    if let Some(since) = context.clocks.with(domain, |clock| {
        clock
            .forming_since
            .take_if(|_| new.status == Readiness::Ready)
    }) {
        cluster
            .metrics
            .domain_formation
            .observe(since.elapsed().as_secs_f64());
    }
    let [before, after] =
        [old, new].map(|status| condition::find_true(&status.conditions, DEGRADED));
    match after {
        Some(fault) if before.is_none_or(|old| old.reason != fault.reason) => {
            cluster.announce(Subject::of(domain).warning(&fault.reason, &fault.message));
        }
        None if before.is_some() => {
            cluster.announce(Subject::of(domain).normal("Healed", "no node has a fault"));
        }
        _ => {}
    }
}

fn decide(domain: &ComputeDomain, cache: &Cache, settings: Settings, now: Timestamp) -> Step {
    let (key, deleting) = (
        Key::of(&domain.metadata),
        domain.metadata.deletion_timestamp.is_some(),
    );
    if cache
        .domain(&key)
        .is_some_and(|known| known.version > version(domain))
    {
        return Step::AwaitWatch;
    }
    if !deleting && !domain.has_finalizer(finalizer::DOMAIN) {
        return Step::SetFinalizer(true);
    }
    let observed = members::observe(domain, cache, settings, now);
    if observed.members.is_empty() && deleting {
        return Step::SetFinalizer(false);
    }
    if observed.members.is_empty()
        && write::is_derived(domain)
        && cache.domain_members(&key).next().is_none()
    {
        return Step::Delete;
    }
    let next = observed.next;
    let status = status::status(
        domain,
        observed,
        &cache.channelless(&key).map(|pod| &*pod.key.name).collect(),
        settings.clique_size,
        now,
    );
    let old = domain.status.clone().unwrap_or_default();
    let unbound = || {
        cache
            .pods_of(&key)
            .filter(|pod| pod.bound().is_none() && !pod.terminating())
    };
    let grew = status.nodes.len() > old.nodes.len();
    let window = if grew && unbound().any(|pod| pod.placed.is_some()) {
        timers::BIND_WINDOW.get()
    } else if grew && unbound().next().is_some() {
        timers::JOIN_WINDOW.get()
    } else if is_mere_progress(&old, &status) {
        timers::PROGRESS_WINDOW.get() * count(old.nodes.len())
    } else {
        Duration::ZERO
    };
    Step::Status {
        status,
        window,
        next,
    }
}

/// More nodes are ready, or more are idle, and that changes nothing for any agent or in any condition's reason.
fn is_mere_progress(old: &ComputeDomainStatus, new: &ComputeDomainStatus) -> bool {
    let gist = |status: &ComputeDomainStatus| {
        let members = status.nodes.iter().map(|member| Member {
            status: Readiness::Ready,
            idle_since: None,
            ..member.clone()
        });
        let reasons: Vec<_> = status
            .conditions
            .iter()
            .map(|condition| condition.reason.clone())
            .collect();
        (
            status.observed_generation,
            status.started,
            reasons,
            members.collect::<Vec<_>>(),
        )
    };
    gist(old) == gist(new)
}

//! One reconciler for each kind. Each observes the index, decides in a pure function, and writes only a change.

pub mod admission;
pub mod compute_domain;
pub mod daemon_sets;
mod derive;
mod keepers;
pub mod leader;
mod node_devices;
pub mod node_labels;
mod notices;
mod pod_group;
mod sharing_policy;
pub mod write;

use std::sync::Arc;

use futures::StreamExt;
use kube::Client;
use kube::runtime::controller::{Action, Config, Controller};
use kube::runtime::reflector::Store;
use tokio::task::JoinSet;

use crate::api::key::Key;
use crate::client::Error;
use crate::client::watch::Watchable;
use crate::cluster::queue::Queue;
use crate::cluster::{Cluster, Stores, reference};
use crate::model::constraints::Labels;
use crate::timers;

pub struct Context {
    pub client: Client,
    pub cluster: Arc<Cluster>,
    pub domains: compute_domain::Settings,
    pub clocks: compute_domain::Clocks,
    /// The nodes that should have an agent, when Oarlock runs the agents itself.
    pub agent_selector: Option<Labels>,
}

type Outcome = Result<Action, Error>;

pub fn start(context: &Arc<Context>, stores: Stores, tasks: &mut JoinSet<()>) {
    let cluster = &context.cluster;
    for queue in [&cluster.derivable_groups, &cluster.derivable_domains] {
        tasks.spawn(derive::run(Arc::clone(context), Arc::clone(queue)));
    }
    tasks.spawn(notices::send(Arc::clone(context)));
    tasks.spawn(notices::about_domains(Arc::clone(context)));
    tasks.spawn(control(
        context,
        stores.groups,
        &cluster.groups,
        16,
        pod_group::reconcile,
    ));
    // One at a time, so that two domains cannot both take a free node.
    tasks.spawn(control(
        context,
        stores.domains,
        &cluster.domains,
        1,
        compute_domain::reconcile,
    ));
    tasks.spawn(control(
        context,
        stores.devices,
        &cluster.nodes,
        16,
        node_devices::reconcile,
    ));
    tasks.spawn(control(
        context,
        stores.policies,
        &cluster.policies,
        1,
        sharing_policy::reconcile,
    ));
}

fn control<K: Watchable, F: Future<Output = Outcome> + Send + 'static>(
    context: &Arc<Context>,
    store: Store<K>,
    queue: &Arc<Queue<Key>>,
    concurrency: u16,
    reconcile: fn(Arc<K>, Arc<Context>) -> F,
) -> impl Future<Output = ()> + Send + use<K, F> {
    let counted = move |object, context: Arc<Context>| async move {
        let outcome = reconcile(object, Arc::clone(&context)).await;
        let result = match &outcome {
            Ok(_) => "ok",
            Err(error) if is_stale(error) => "stale",
            Err(_) => "error",
        };
        context
            .cluster
            .metrics
            .reconciles
            .add(&[&K::kind(&()), result], 1);
        outcome
    };
    let retry = |object: Arc<K>, error: &Error, _| {
        if !is_stale(error) {
            tracing::warn!(
                "reconciling {} {}: {error}",
                K::kind(&()),
                Key::of(object.meta())
            );
        }
        Action::requeue(timers::RECONCILE_RETRY.get())
    };
    // The index hears of every change first, and says through the queue which objects it concerns.
    Controller::for_stream(futures::stream::pending(), store)
        .reconcile_on(queue.stream().map(|key| reference(&key)))
        .with_config(Config::default().concurrency(concurrency))
        .run(counted, retry, Arc::clone(context))
        .for_each(async |_| ())
}

/// The cache was behind. The watch event that is on its way starts another pass.
fn is_stale(error: &Error) -> bool {
    error.is_conflict() || error.is_not_found()
}

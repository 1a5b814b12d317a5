//! One reconciler for each kind. Each observes the cache, decides in a pure function, and writes only a change.

pub mod admission;
pub mod compute_domain;
pub mod daemon_sets;
mod derive;
mod device_classes;
mod draining;
mod events;
mod faults;
mod keepers;
pub mod leader;
pub mod node_condition;
mod node_devices;
pub mod node_labels;
pub mod nvidia_domains;
pub mod provisioning;
mod sharing_policy;

use std::sync::Arc;

use futures::StreamExt;
use kube::Client;
use kube::runtime::controller::{Action, Config, Controller};
use kube::runtime::reflector::Store;
use tokio::task::JoinSet;

use crate::api::key::Key;
use crate::client::Error;
use crate::client::watch::Watchable;
use crate::model::Labels;
use crate::scheduler::Scheduler;
use crate::scheduler::ingest::{Stores, reference};
use crate::scheduler::work_queue::WorkQueue;
use crate::timers;

pub struct Context {
    pub client: Client,
    pub scheduler: Arc<Scheduler>,
    pub domains: compute_domain::Settings,
    pub nvidia_domains: nvidia_domains::Mode,
    pub clocks: compute_domain::Clocks,
    /// The nodes that should have an agent, when Oarlock runs the agents itself.
    pub agent_selector: Option<Labels>,
}

type Outcome = Result<Action, Error>;

pub fn start(context: &Arc<Context>, stores: Stores, tasks: &mut JoinSet<()>) {
    let queues = &context.scheduler.queues;
    tasks.spawn(derive::run(Arc::clone(context)));
    tasks.spawn(device_classes::run(Arc::clone(context)));
    tasks.spawn(nvidia_domains::run(
        Arc::clone(context),
        stores.domains.clone(),
    ));
    tasks.spawn(events::send(Arc::clone(context)));
    tasks.spawn(events::about_domains(Arc::clone(context)));
    tasks.spawn(faults::tell_holders(Arc::clone(context)));
    // One at a time, so that two domains cannot both take a free node.
    tasks.spawn(control(
        context,
        stores.domains,
        &queues.domains,
        1,
        compute_domain::reconcile,
    ));
    tasks.spawn(control(
        context,
        stores.devices,
        &queues.nodes,
        16,
        node_devices::reconcile,
    ));
    tasks.spawn(control(
        context,
        stores.policies,
        &queues.policies,
        1,
        sharing_policy::reconcile,
    ));
}

fn control<K: Watchable, F: Future<Output = Outcome> + Send + 'static>(
    context: &Arc<Context>,
    store: Store<K>,
    queue: &Arc<WorkQueue<Key>>,
    concurrency: u16,
    reconcile: fn(Arc<K>, Arc<Context>) -> F,
) -> impl Future<Output = ()> + Send + use<K, F> {
    let counted = move |object: Arc<K>, context: Arc<Context>| async move {
        let key = Key::of(object.meta());
        let outcome = reconcile(object, Arc::clone(&context)).await;
        context
            .scheduler
            .metrics
            .count_reconcile(&K::kind(&()), &key, outcome.as_ref().err());
        outcome
    };
    let retry = |_, _: &Error, _| Action::requeue(timers::RECONCILE_RETRY.get());
    // The cache hears of every change first, and says through the queue which objects it concerns.
    Controller::for_stream(futures::stream::pending(), store)
        .reconcile_on(queue.stream().map(|key| reference(&key)))
        .with_config(Config::default().concurrency(concurrency))
        .run(counted, retry, Arc::clone(context))
        .for_each(async |_| ())
}

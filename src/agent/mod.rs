//! The node agent. Its tasks share one `State`: each waits for the parts that concern it, decides in a pure function,
//! acts, and writes what it found into the part that it owns.

mod allocate;
mod allocations;
mod audit;

mod devices;
pub mod doctor;
mod dra;
mod fabric;
mod injection;
mod kubelet;
mod ledger;
mod metrics;
mod mig;
mod offers;
pub mod options;
mod orders;
mod pause;
mod plugin;
mod pods;
mod publish;
pub mod release;
mod sharing;
mod state;
mod status;
mod store;
#[cfg(test)]
mod stored_forms;
mod taken;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::bail;
use kube::Client;

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::allocations::Bookkeeper;
use self::kubelet::rival::Lookout;
use self::options::Options;
use self::publish::Publisher;
use self::state::{Shared, State};
use self::store::Store;
use crate::keeper::protocol::Keeper;
use crate::telemetry;
use crate::timers;
use crate::vendors::Driver;

struct Agent {
    options: Options,
    client: Client,
    state: Shared,
    store: Store,
    keeper: Keeper,
    nvidia: OnceLock<Arc<dyn Driver>>,
    bookkeeper: Bookkeeper,
    lookout: Lookout,
}

impl Agent {
    fn save(&self) -> anyhow::Result<()> {
        self.state.read().save(&self.store)
    }

    fn save_or_warn(&self) {
        if let Err(error) = self.save() {
            tracing::error!("{error:#}");
        }
    }
}

pub async fn run(
    options: Options,
    client: Client,
    shutdown: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    // After a pause the kernel would call the process "exe", by the link that started it.
    _ = rustix::thread::set_name(c"oarlock");
    let state_dir = &options.node.host.state_dir;
    anyhow::ensure!(
        state_dir.is_absolute(),
        "--state-dir must be an absolute path, since containers mount folders in it"
    );
    let (store, keeper) = (Store::new(state_dir), Keeper::new(state_dir));
    let (state, owners) = State::load(&store, &options.node).share();
    let agent = Arc::new(Agent {
        options,
        client,
        state,
        store,
        keeper,
        nvidia: OnceLock::new(),
        bookkeeper: Bookkeeper::new(owners.allocations),
        lookout: Lookout::new(owners.rivals),
    });
    let publisher = Arc::new(Publisher::new(Arc::clone(&agent), owners.orders));
    let mut tasks = JoinSet::new();
    let handle = || Arc::clone(&agent);
    tasks.spawn(devices::inventory::run(
        handle(),
        owners.hardware,
        owners.usage,
    ));
    tasks.spawn(allocations::run(handle()));
    tasks.spawn(kubelet::rival::run(handle()));
    tasks.spawn(plugin::registration::run(handle(), owners.links));
    tasks.spawn(injection::run(handle(), owners.injection, owners.cdi));
    tasks.spawn(sharing::run(handle(), owners.shared));
    tasks.spawn(fabric::run(handle(), owners.domain));
    tasks.spawn(dra::run(handle(), owners.drivers));
    let jitter =
        Duration::from_millis(rand::random_range(0..=agent.options.start_jitter_ms).into());
    tracing::info!("first API call in {jitter:?}");
    let with_the_api = futures::future::join3(
        Arc::clone(&publisher).run(),
        pods::run(handle(), owners.pods),
        audit::run(handle(), Arc::clone(&publisher), owners.audit),
    );
    tasks.spawn(async move {
        sleep(jitter).await;
        Box::pin(with_the_api).await;
    });

    let mut registry = telemetry::registry();
    registry.register_collector(Box::new(metrics::Devices(agent.state.clone())));
    // A node with no device is ready too, or it would hold up a rolling update for ever.
    let published = Arc::clone(&publisher);
    let ready = move || {
        if published.has_published() {
            Ok(())
        } else {
            Err("the NodeDevices is not published yet".into())
        }
    };
    tokio::select! {
        result = telemetry::serve(agent.options.metrics_addr, registry, ready) => return result,
        ended = tasks.join_next() => bail!("a task ended: {ended:?}"),
        () = shutdown => {}
        result = let_go(&agent, &publisher) => return result,
    }
    stop(&agent, &publisher).await;
    Ok(())
}

/// Waits for a pause, and returns only on failure.
async fn let_go(agent: &Agent, publisher: &Publisher) -> anyhow::Result<()> {
    agent.state.until(State::must_restart).await;
    tracing::info!("starting again, to let go of the drivers");

    agent.save_or_warn();
    _ = timeout(timers::PAUSE_NOTICE.get(), publisher.flushed()).await;
    pause::restart()
}

/// Tells the scheduler first. A restart changes nothing else; a node that is leaving is put back as it was.
async fn stop(agent: &Agent, publisher: &Publisher) {
    publisher.announce_stop();
    if !agent.options.leave_unless_labelled.is_empty()
        && let Ok(Ok(node)) = timeout(timers::AGENT_STOP_STEP.get(), publisher.read_node()).await
        && !publish::belongs(agent, &node)
    {
        tracing::info!("this node is leaving Oarlock");
        publisher.leave();
        if timeout(
            timers::LEAVE_DEADLINE.get(),
            agent.state.until(State::is_released),
        )
        .await
        .is_err()
        {
            tracing::error!(
                "some GPUs could not be put back as they were; the state folder keeps their compute modes"
            );
        }
    }
    _ = timeout(timers::AGENT_STOP_STEP.get(), publisher.flushed()).await;
}

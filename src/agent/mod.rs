//! The node agent. Its tasks share one `State` in a watch channel: each waits for the part that
//! concerns it, decides in a pure function, acts, and writes back what it found.

mod allocate;
mod audit;
mod cdi;
mod devices;
pub mod doctor;
mod fabric;
mod inject;
mod kubelet;
mod ledger;
mod metrics;
mod offers;
pub mod options;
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

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::bail;
use kube::Client;
use tokio::sync::{Mutex, Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::devices::Driver;
use self::options::Options;
use self::publish::Publisher;
use self::state::{Mode, State};
use self::store::Store;
use crate::keeper::protocol::{DaemonStatus, Keeper};
use crate::telemetry;
use crate::timers;

struct Agent {
    options: Options,
    state: watch::Sender<State>,
    store: Store,
    keeper: Keeper,
    nvidia: OnceLock<Arc<dyn Driver>>,
    ledger_due: Notify,
    ledger_turn: Mutex<()>,
    rivals_seen: Mutex<kubelet::rival::Sightings>,
}

impl Agent {
    /// Changes the state and wakes every task. A loop that waits on the state uses `set`.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut result = None;
        self.state.send_modify(|state| result = Some(change(state)));
        result.unwrap_or_else(|| unreachable!("send_modify calls its closure"))
    }

    /// Sets one field, and wakes the tasks only if that changed it.
    fn set<T: PartialEq>(&self, field: impl FnOnce(&mut State) -> &mut T, value: T) {
        self.state.send_if_modified(|state| {
            let field = field(state);
            std::mem::replace(field, value) != *field
        });
    }

    /// Waits until the state yields a value.
    async fn next<T>(&self, mut find: impl FnMut(&State) -> Option<T>) -> T {
        let mut states = self.state.subscribe();
        loop {
            if let Some(found) = find(&states.borrow_and_update()) {
                return found;
            }
            // The sender is `self`, so the channel cannot close.
            _ = states.changed().await;
        }
    }

    async fn until(&self, holds: impl Fn(&State) -> bool) {
        self.next(|state| holds(state).then_some(())).await;
    }

    /// Adds the keeper's restarts of a daemon since it was `seen` last. Those before the first look are not this agent's to count.
    fn count_restarts(
        &self,
        gpu: Option<&str>,
        seen: &mut Option<u32>,
        status: Option<&DaemonStatus>,
    ) {
        let now = status.map_or(0, |status| status.restarts);
        self.add_restarts(gpu, now.saturating_sub(seen.replace(now).unwrap_or(now)));
    }

    fn add_restarts(&self, gpu: Option<&str>, more: u32) {
        // Only a scrape reads it, so no task is woken.
        self.state.send_if_modified(|state| {
            *state.restarts.entry(gpu.map(String::from)).or_default() += u64::from(more);
            false
        });
    }

    fn leave(&self) {
        self.update(|state| state.mode = Mode::Leaving);
        self.save_or_warn();
    }

    fn save(&self) -> anyhow::Result<()> {
        self.state.borrow().save(&self.store)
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
    let state_dir = &options.node.host.state_dir;
    anyhow::ensure!(
        state_dir.is_absolute(),
        "--state-dir must be an absolute path, since containers mount folders in it"
    );
    let (store, keeper) = (Store::new(state_dir), Keeper::new(state_dir));
    let agent = Arc::new(Agent {
        state: watch::Sender::new(State::load(&store, &options.node)),
        options,
        store,
        keeper,
        nvidia: OnceLock::new(),
        ledger_due: Notify::new(),
        ledger_turn: Mutex::default(),
        rivals_seen: Mutex::default(),
    });
    let publisher = Arc::new(Publisher::new(Arc::clone(&agent), client.clone()));
    let mut tasks = start(&agent, &client, &publisher);

    let mut registry = telemetry::registry();
    registry.register_collector(Box::new(metrics::Devices(agent.state.subscribe())));
    // A node with no device is ready too, or it would hold up a rolling update for ever.
    let states = agent.state.subscribe();
    let ready = move || {
        if states.borrow().published {
            Ok(())
        } else {
            Err("the NodeDevices is not published yet".into())
        }
    };
    tokio::select! {
        result = telemetry::serve(agent.options.metrics_addr, registry, ready) => return result,
        ended = tasks.join_next() => bail!("a task ended: {ended:?}"),
        () = shutdown => {}
    }
    stop(&agent, &client, &publisher).await;
    Ok(())
}

fn start(agent: &Arc<Agent>, client: &Client, publisher: &Arc<Publisher>) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    tasks.spawn(devices::inventory::run(Arc::clone(agent)));
    tasks.spawn(kubelet::pod_resources::run(Arc::clone(agent)));
    tasks.spawn(kubelet::rival::run(Arc::clone(agent)));
    tasks.spawn(plugin::registration::run(Arc::clone(agent)));
    tasks.spawn(cdi::run(Arc::clone(agent)));
    tasks.spawn(sharing::run(Arc::clone(agent)));
    tasks.spawn(fabric::run(Arc::clone(agent)));
    let jitter =
        Duration::from_millis(rand::random_range(0..=agent.options.start_jitter_ms).into());
    let (agent, client, publisher) = (Arc::clone(agent), client.clone(), Arc::clone(publisher));
    tasks.spawn(async move {
        tracing::info!("first API call in {jitter:?}");
        sleep(jitter).await;
        tokio::join!(
            publisher.run(),
            pods::run(Arc::clone(&agent), client.clone()),
            audit::run(agent, client)
        );
    });
    tasks
}

/// Tells the scheduler first. A restart changes nothing else; a node that is leaving is put back as it was.
async fn stop(agent: &Agent, client: &Client, publisher: &Publisher) {
    agent.update(|state| state.stopping = true);
    if !agent.options.leave_unless_labelled.is_empty()
        && let Ok(Ok(node)) = timeout(
            timers::AGENT_STOP_STEP.get(),
            publish::read_node(agent, client),
        )
        .await
        && !publish::belongs(agent, &node)
    {
        tracing::info!("this node is leaving Oarlock");
        agent.leave();
        if timeout(
            timers::LEAVE_DEADLINE.get(),
            agent.until(State::is_released),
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

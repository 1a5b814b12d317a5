//! Runs the core on a thread of its own. Everything else reaches it by message, so no plan can hold up the Lease.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::cache::{Cache, Reconcile, Update};
use super::core::{Core, Event};
use super::effect::Effect;
use super::executor::Executor;
use super::ingest::{self, Stores};
use super::metrics::{self, Metrics};
use super::settings::Settings;
use super::work_queue::WorkQueue;
use crate::api::key::Key;
use crate::api::nvidia_domain;
use crate::client::events;

/// The watches wait while so many of their events have not been taken in.
const INBOX: usize = 512;
/// Events are dropped when the API server cannot keep up with them.
const EVENT_BACKLOG: usize = 1000;

enum Message {
    Event(Event),
    Read(Box<dyn FnOnce(&Cache) + Send>),
}

impl From<(Key, Update)> for Message {
    fn from((key, update): (Key, Update)) -> Self {
        Self::Event(Event::Watch(key, update))
    }
}

/// The objects that their controllers must look at again, and the Events that are to be sent.
#[derive(Default)]
pub struct WorkQueues {
    pub domains: Arc<WorkQueue<Key>>,
    /// The same, for those who also care about domains that do not exist.
    pub derivable_domains: Arc<WorkQueue<Key>>,
    pub domain_names: Arc<WorkQueue<Key>>,
    /// Those of them that may back one of NVIDIA's.
    pub backing_domains: Arc<WorkQueue<Key>>,
    pub classes: Arc<WorkQueue<()>>,
    pub nodes: Arc<WorkQueue<Key>>,
    /// By the node's name.
    pub faults: Arc<WorkQueue<String>>,
    pub policies: Arc<WorkQueue<Key>>,
    pub events: Arc<WorkQueue<events::Event>>,
}

pub struct Scheduler {
    inbox: mpsc::Sender<Message>,
    pub queues: WorkQueues,
    pub metrics: Arc<Metrics>,
}

impl Scheduler {
    /// Starts the watches and the core, and returns once the cache holds all that exists.
    pub async fn start(
        client: &Client,
        settings: Settings,
        names: Vec<String>,
        provisioning_class: Option<String>,
        metrics: Arc<Metrics>,
        tasks: &mut JoinSet<()>,
    ) -> anyhow::Result<(Arc<Self>, Stores)> {
        let settings = Settings {
            asks_for_room: provisioning_class.is_some(),
            ..settings
        };
        let (inbox, messages) = mpsc::channel(INBOX);
        let executor = Arc::new(Executor::new(
            client.clone(),
            Arc::clone(&metrics),
            provisioning_class,
        ));
        let scheduler = Arc::new(Self {
            inbox,
            queues: WorkQueues::default(),
            metrics,
        });
        let thread = CoreThread {
            scheduler: Arc::clone(&scheduler),
            executor,
            runtime: Handle::current(),
            clock: Builder::new_current_thread().enable_time().build()?,
            core: Core::new(settings, rand::random()),
        };
        std::thread::Builder::new()
            .name("scheduler".into())
            .spawn(move || thread.run(messages))?;
        let inbox = scheduler.inbox.clone();
        tasks.spawn(async move { inbox.closed().await });

        let stores = ingest::watch(
            client,
            &scheduler.inbox,
            names,
            ingest::Extent::Everything,
            tasks,
        )
        .await;
        scheduler.send(Message::Event(Event::Synced)).await;
        Ok((scheduler, stores))
    }

    /// If the core has ended, so is the process about to.
    async fn send(&self, message: Message) {
        _ = self.inbox.send(message).await;
    }

    /// Runs `read` on the core's thread, between two of its cycles.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Cache) -> T + Send + 'static,
    ) -> T {
        let (reply, result) = oneshot::channel();
        self.send(Message::Read(Box::new(move |cache| {
            _ = reply.send(read(cache));
        })))
        .await;
        match result.await {
            Ok(result) => result,
            Err(_) => std::future::pending().await,
        }
    }

    /// Any later `read` sees it.
    pub async fn update(&self, key: Key, update: Update) {
        self.send((key, update).into()).await;
    }

    pub fn announce(&self, event: events::Event) {
        if self.queues.events.len() < EVENT_BACKLOG {
            self.queues.events.push(event);
        }
    }
}

struct CoreThread {
    core: Core,
    scheduler: Arc<Scheduler>,
    executor: Arc<Executor>,
    runtime: Handle,
    /// The thread outlives `runtime` as the process ends, and a timer of that one would then panic.
    clock: Runtime,
}

impl CoreThread {
    fn run(mut self, mut inbox: mpsc::Receiver<Message>) {
        let mut messages = Vec::new();
        loop {
            let wait = self.core.next_tick().map(|time| {
                time.duration_since(Timestamp::now())
                    .try_into()
                    .unwrap_or_default()
            });
            // Whatever the watches have told is taken in before the next decision.
            let receive = inbox.recv_many(&mut messages, INBOX);
            self.clock.block_on(async {
                match wait {
                    Some(Duration::ZERO) => _ = receive.now_or_never(),
                    Some(wait) => _ = tokio::time::timeout(wait, receive).await,
                    None => _ = receive.await,
                }
            });
            for message in messages.drain(..) {
                match message {
                    Message::Event(event) => self.handle(event),
                    Message::Read(read) => read(self.core.cache()),
                }
            }
            self.tick();
        }
    }

    fn tick(&mut self) {
        let (began, cycles) = (Instant::now(), self.core.totals().cycles);
        self.handle(Event::Tick);
        let (totals, metrics) = (self.core.totals(), &self.scheduler.metrics);
        if totals.cycles > cycles {
            metrics.plan_duration.observe(began.elapsed().as_secs_f64());
        }
        metrics::set(&metrics.waiting_gangs, totals.waiting_gangs);
        metrics::set(&metrics.waiting_pods, totals.waiting_pods);
        metrics::set(&metrics.faulty_gangs, totals.stricken_gangs);
        metrics::set(&metrics.recovering_gangs, totals.recovering_gangs);
    }

    fn handle(&mut self, event: Event) {
        let queues = &self.scheduler.queues;
        for effect in self.core.handle(event, Timestamp::now()) {
            match effect {
                Effect::Record(event) => self.scheduler.announce(event),
                Effect::Queues(reports) => self.scheduler.metrics.queues.set(reports),
                Effect::Note(gang, milestone) => self.executor.note(&gang, &milestone),
                Effect::Reconcile(Reconcile::Node(name)) => queues.nodes.push(Key::new("", &name)),
                Effect::Reconcile(Reconcile::Faults(node)) => queues.faults.push(node),
                Effect::Reconcile(Reconcile::Policy(name)) => {
                    queues.policies.push(Key::new("", &name));
                }
                Effect::Reconcile(Reconcile::Classes) => queues.classes.push(()),
                Effect::Reconcile(Reconcile::Domain(key)) => {
                    if nvidia_domain::may_be_backing(&key) {
                        queues.backing_domains.push(key.clone());
                    }
                    for queue in [
                        &queues.derivable_domains,
                        &queues.domain_names,
                        &queues.domains,
                    ] {
                        queue.push(key.clone());
                    }
                }
                Effect::Write(write) => {
                    let (scheduler, executor) =
                        (Arc::clone(&self.scheduler), Arc::clone(&self.executor));
                    self.runtime.spawn(async move {
                        let outcome = executor
                            .execute(write, |event| scheduler.announce(event))
                            .await;
                        scheduler
                            .send(Message::Event(Event::Outcome(outcome)))
                            .await;
                    });
                }
            }
        }
    }
}

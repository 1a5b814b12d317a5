//! The scheduling cycle: take the gangs that something happened to, decide, assume, write.

mod decide;
pub mod report;
mod writer;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::time::Instant;

use self::decide::Moment;
use self::writer::Writer;
use crate::api::condition::Cause;
use crate::cluster::gang::GangId;
use crate::cluster::{Cluster, Replan};
use crate::telemetry::LabelSet;

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub struct Metrics {
    waiting: Gauge,
    bindings: Family<LabelSet<1>, Counter>,
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        registry.register("waiting_gangs", "Gangs with members that wait for a node", metrics.waiting.clone());
        registry.register("bindings", "Bindings posted, by result", metrics.bindings.clone());
        metrics
    }
}

/// What the scheduler remembers about a gang between cycles.
#[derive(Default)]
struct Progress {
    writing: bool,
    /// Writes that failed since the last whole bind. After one, Bindings are rehearsed first.
    failures: u32,
    resting_until: Option<Instant>,
    alarm: Option<Timestamp>,
}

enum Written {
    Bound,
    Evicted,
    Failed(Cause),
}

pub struct Scheduler {
    cluster: Arc<Cluster>,
    writer: Arc<Writer>,
    metrics: Metrics,
    max_timeout: Duration,
    waiting: HashSet<GangId>,
    progress: HashMap<GangId, Progress>,
    writes: FuturesUnordered<BoxFuture<'static, (GangId, Written)>>,
}

impl Scheduler {
    pub fn new(client: Client, cluster: Arc<Cluster>, metrics: Metrics, max_timeout: Duration) -> Self {
        let writer = Arc::new(Writer::new(client, Arc::clone(&cluster), metrics.bindings.clone()));
        Self {
            cluster,
            writer,
            metrics,
            max_timeout,
            waiting: HashSet::new(),
            progress: HashMap::new(),
            writes: FuturesUnordered::new(),
        }
    }

    pub async fn run(mut self) {
        loop {
            tokio::select! {
                Some((id, written)) = self.writes.next() => self.finish(id, written),
                first = self.cluster.replans.pop() => {
                    for id in self.due(first) {
                        self.step(&id);
                        tokio::task::coop::consume_budget().await;
                    }
                    self.metrics.waiting.set(self.waiting.len().try_into().unwrap_or(i64::MAX));
                }
            }
        }
    }

    /// Drains the queue, in the order in which the gangs get their turn.
    fn due(&self, first: Replan) -> Vec<GangId> {
        // Under the index's lock, so that room which has been freed is offered to all who wait for it.
        self.cluster.read(|index| {
            let mut due = HashSet::new();
            for replan in std::iter::from_fn(|| self.cluster.replans.try_pop()).chain([first]) {
                match replan {
                    Replan::Gang(id) => _ = due.insert(id),
                    Replan::AllWaiting => due.extend(self.waiting.iter().cloned()),
                }
            }
            let mut due: Vec<_> = due.into_iter().collect();
            due.sort_by_cached_key(|id| (decide::rank(index, id), id.clone()));
            due
        })
    }

    fn step(&mut self, id: &GangId) {
        let progress = self.progress.entry(id.clone()).or_default();
        if progress.writing || progress.resting_until.is_some_and(|until| Instant::now() < until) {
            return;
        }
        let moment = Moment {
            now: Timestamp::now(),
            max_timeout: self.max_timeout,
            attempt_id: format!("{:016x}", rand::random::<u64>()),
        };
        let (decision, exists) = self.cluster.update(|index| {
            index.note_start(id);
            let decision = decide::decide(index, id, &moment);
            for (target, placed) in &decision.bind {
                index.place(&target.key, &target.uid, Some(placed.clone()));
            }
            // While a write is tried again, why it failed last time is the best that is known.
            if progress.failures == 0 || decision.bind.is_empty() && decision.evict.is_empty() {
                index.set_verdict(id, decision.verdict.clone());
            }
            (decision, index.gangs.contains_key(id))
        });
        if decision.verdict.is_some() {
            self.waiting.insert(id.clone());
        } else {
            self.waiting.remove(id);
        }
        if let Some(deadline) = decision.deadline.filter(|deadline| progress.alarm != Some(*deadline)) {
            progress.alarm = Some(deadline);
            let delay = deadline.duration_since(moment.now).unsigned_abs() + FIRST_BACKOFF;
            self.cluster.replans.push_after(delay, Replan::Gang(id.clone()));
        }
        if decision.bind.is_empty() && decision.evict.is_empty() {
            if !exists || (progress.failures == 0 && decision.deadline.is_none()) {
                self.progress.remove(id);
            }
            return;
        }
        progress.writing = true;
        let (writer, rehearse, id) = (Arc::clone(&self.writer), progress.failures > 0, id.clone());
        let write = tokio::spawn(async move {
            let written = if decision.evict.is_empty() {
                writer.bind(&decision.bind, rehearse).await.map(|()| Written::Bound)
            } else {
                writer.evict(&decision.evict).await.map(|()| Written::Evicted)
            };
            written.unwrap_or_else(Written::Failed)
        });
        let finished =
            write.map(|written| (id, written.unwrap_or_else(|panic| std::panic::resume_unwind(panic.into_panic()))));
        self.writes.push(finished.boxed());
    }

    fn finish(&mut self, id: GangId, written: Written) {
        let progress = self.progress.entry(id.clone()).or_default();
        progress.writing = false;
        progress.failures = if matches!(written, Written::Bound) { 0 } else { progress.failures.saturating_add(1) };
        match written {
            Written::Bound => {
                self.cluster.update(|index| index.note_start(&id));
                return self.cluster.replans.push(Replan::Gang(id));
            }
            Written::Evicted => tracing::warn!("{id}: evicted a start that was not finished"),
            Written::Failed(cause) => {
                tracing::warn!("{id}: {}", cause.message);
                self.cluster.update(|index| index.set_verdict(&id, Some(cause)));
            }
        }
        let backoff = FIRST_BACKOFF.saturating_mul(1 << progress.failures.min(8)).min(LONGEST_BACKOFF);
        let rest = backoff.mul_f64(rand::random_range(0.5..1.0));
        progress.resting_until = Some(Instant::now() + rest);
        self.cluster.replans.push_after(rest, Replan::Gang(id));
    }
}

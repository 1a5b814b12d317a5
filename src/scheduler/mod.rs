//! The scheduling cycle: take the gangs that something happened to, decide, assume, write.

mod clearing;
mod decide;
mod problem;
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
use tokio::time::Instant;

pub use self::decide::Settings;
use self::decide::{Moment, Write};
use self::writer::Writer;
use crate::api::condition::Cause;
use crate::cluster::gang::GangId;
use crate::cluster::{Cluster, Replan};

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);

/// What the scheduler remembers about a gang between cycles.
#[derive(Default)]
struct Progress {
    writing: bool,
    /// Writes that failed since the last whole bind. After one, Bindings are rehearsed first.
    failures: u32,
    /// The last write was Bindings.
    tried_binding: bool,
    resting_until: Option<Instant>,
    alarm: Option<Timestamp>,
}

impl Progress {
    /// The end of its write, or of its rest, queues the gang again.
    fn is_busy(&self) -> bool {
        self.writing || self.resting_until.is_some_and(|until| Instant::now() < until)
    }
}

enum Written {
    Bound,
    RolledBack,
    /// The gang waits on, for victims or for volumes.
    Prepared,
    Failed(Cause),
}

pub struct Scheduler {
    cluster: Arc<Cluster>,
    writer: Arc<Writer>,
    settings: Settings,
    /// The gangs that have members waiting, and whether another pod's arrival could help each.
    waiting: HashMap<GangId, bool>,
    progress: HashMap<GangId, Progress>,
    writes: FuturesUnordered<BoxFuture<'static, (GangId, Written)>>,
}

impl Scheduler {
    pub fn new(client: Client, cluster: Arc<Cluster>, settings: Settings) -> Self {
        let writer = Arc::new(Writer::new(client, Arc::clone(&cluster)));
        Self {
            cluster,
            writer,
            settings,
            waiting: HashMap::new(),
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
                    crate::cluster::metrics::set(&self.cluster.metrics.waiting_gangs, self.waiting.len());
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
                    Replan::AllWaiting => due.extend(self.waiting.keys().cloned()),
                    Replan::AwaitingOthers => {
                        due.extend(self.waiting.iter().filter(|(_, awaits)| **awaits).map(|(id, _)| id.clone()));
                    }
                }
            }
            let mut due: Vec<_> =
                due.into_iter().filter(|id| self.progress.get(id).is_none_or(|progress| !progress.is_busy())).collect();
            due.sort_by_cached_key(|id| (decide::rank(index, id), id.clone()));
            due
        })
    }

    fn step(&mut self, id: &GangId) {
        let progress = self.progress.entry(id.clone()).or_default();

        let moment = Moment {
            now: Timestamp::now(),
            settings: self.settings,
            bind_failed: progress.tried_binding && progress.failures > 0,
            attempt_id: format!("{:016x}", rand::random::<u64>()),
        };
        let (decision, exists) = self.cluster.update(|index| {
            index.note_members(id, moment.now);
            let decision = decide::decide(index, id, &moment);
            decision.assume(index, id);
            // While a write is tried again, why it failed last time is the best that is known.
            if progress.failures == 0 || decision.write.is_none() {
                index.set_verdict(id, decision.verdict.clone());
            }
            (decision, index.gangs.contains_key(id))
        });
        self.waiting.remove(id);
        self.waiting.extend(decision.verdict.map(|_| (id.clone(), decision.awaits_others)));
        if let Some(time) = decision.wake_at.filter(|time| progress.alarm != Some(*time)) {
            progress.alarm = Some(time);
            // A little late, since the timer's clock is not the wall's.
            let delay = time.duration_since(moment.now).try_into().unwrap_or(Duration::ZERO) + FIRST_BACKOFF;
            self.cluster.replans.push_after(delay, Replan::Gang(id.clone()));
        }
        let Some(write) = decision.write else {
            if !exists || (progress.failures == 0 && decision.wake_at.is_none()) {
                self.progress.remove(id);
            }
            return;
        };
        (progress.writing, progress.tried_binding) = (true, matches!(write, Write::Bind(_)));
        let (writer, rehearse, id) = (Arc::clone(&self.writer), progress.failures > 0, id.clone());
        let task = tokio::spawn(async move {
            let written = match write {
                Write::Bind(pods) => writer.bind(&pods, rehearse).await.map(|()| Written::Bound),
                Write::RollBack(pods) => writer.evict(&pods, false).await.map(|()| Written::RolledBack),
                Write::Preempt(pods) => writer.evict(&pods, true).await.map(|()| Written::Prepared),
                Write::Volumes(choices) => writer.settle_claims(&choices).await.map(|()| Written::Prepared),
            };
            written.unwrap_or_else(Written::Failed)
        });
        self.writes.push(
            task.map(|written| (id, written.unwrap_or_else(|panic| std::panic::resume_unwind(panic.into_panic()))))
                .boxed(),
        );
    }

    fn finish(&mut self, id: GangId, written: Written) {
        let progress = self.progress.entry(id.clone()).or_default();
        progress.writing = false;
        progress.failures = if matches!(written, Written::Bound) {
            0
        } else {
            progress.failures.saturating_add((!matches!(written, Written::Prepared)).into())
        };
        match written {
            Written::Bound => {
                self.cluster.update(|index| index.note_members(&id, Timestamp::now()));
                return self.cluster.replans.push(Replan::Gang(id));
            }
            Written::Prepared => {}
            Written::RolledBack => tracing::warn!("{id}: evicted its members, as it was not whole in time"),
            Written::Failed(cause) => {
                tracing::warn!("{id}: {}", cause.message);
                self.cluster.update(|index| {
                    index.unassume(&id, Timestamp::now().checked_add(LONGEST_BACKOFF * 2).unwrap_or(Timestamp::MAX));
                    index.set_verdict(&id, Some(cause));
                });
            }
        }
        // After a write that succeeded, this also lets the watches catch up with it.
        let backoff = FIRST_BACKOFF.saturating_mul(1 << progress.failures.min(8)).min(LONGEST_BACKOFF);
        let rest = backoff.mul_f64(rand::random_range(0.5..1.0));
        progress.resting_until = Some(Instant::now() + rest);
        self.cluster.replans.push_after(rest, Replan::Gang(id));
    }
}

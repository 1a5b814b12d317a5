//! The scheduling cycle: take the gangs that something happened to, decide, assume, write.

mod alarms;
mod bounds;
mod clearing;
mod decide;
pub mod offline;
mod problem;
pub mod report;
mod waiting;
mod writer;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use tokio::time::Instant;

use self::alarms::Alarms;
use self::decide::{Decision, Moment, Rank, Write};
pub use self::decide::{GANG_LIMIT, Settings};
use self::waiting::{Waiter, Waiting};
use self::writer::{Why, Writer};
use crate::api::condition::Cause;
use crate::cluster::gang::GangId;
use crate::cluster::{Cluster, Replan, metrics};

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);
/// Bringing verdicts up to date rests this many times as long as it works.
const REVIEW_REST: u32 = 19;
const TURNS_PER_ROUND: u8 = 2;

/// What the scheduler remembers about a gang between cycles.
#[derive(Default)]
struct Progress {
    writing: bool,
    /// Writes that failed since the last whole bind. After one, Bindings are rehearsed first.
    failures: u32,
    /// The last write was Bindings.
    tried_binding: bool,
    resting_until: Option<Instant>,
}

impl Progress {
    /// The end of its write, or of its rest, queues the gang again.
    fn is_busy(&self) -> bool {
        self.writing
            || self
                .resting_until
                .is_some_and(|until| Instant::now() < until)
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
    waiting: Waiting,
    alarms: Alarms,
    /// When the next gang whose verdict may be stale gets its turn.
    review_at: Instant,
    progress: HashMap<GangId, Progress>,
    writes: FuturesUnordered<BoxFuture<'static, (GangId, Written)>>,
}

impl Scheduler {
    pub fn new(
        client: Client,
        cluster: Arc<Cluster>,
        settings: Settings,
        connections: usize,
    ) -> Self {
        let writer = Arc::new(Writer::new(client, Arc::clone(&cluster), connections));
        Self {
            cluster,
            writer,
            settings,
            waiting: Waiting::default(),
            alarms: Alarms::default(),
            review_at: Instant::now(),
            progress: HashMap::new(),
            writes: FuturesUnordered::new(),
        }
    }

    pub async fn run(mut self) {
        loop {
            let now = Timestamp::now();
            while let Some(id) = self.alarms.ring(now) {
                self.cluster.replans.push(Replan::Gang(id));
            }
            let alarm = self
                .alarms
                .next()
                .map(|time| time.duration_since(now).unsigned_abs());
            tokio::select! {
                biased;
                Some((id, written)) = self.writes.next() => self.finish(id, written),
                first = self.cluster.replans.pop() => self.serve(first).await,
                () = tokio::time::sleep_until(self.review_at), if self.waiting.has_stale() => self.review(),
                () = tokio::time::sleep(alarm.unwrap_or_default()), if alarm.is_some() => {}
            }
            self.publish();
        }
    }

    /// Room can come free in the middle of a round, and must then go to the first who waits for it, not the next.
    async fn serve(&mut self, first: Replan) {
        let (mut round, mut turns, mut later) =
            (BTreeSet::new(), HashMap::<GangId, u8>::new(), Vec::new());
        let mut news = Some(first);
        loop {
            round.extend(
                news.take()
                    .or_else(|| self.cluster.replans.try_pop())
                    .map(|first| self.due(first))
                    .unwrap_or_default(),
            );
            let Some((_, id)) = round.pop_first() else {
                break;
            };
            let taken = turns.entry(id.clone()).or_default();
            *taken = taken.saturating_add(1);
            // A cluster that never rests must not keep the end of the queue from its turn.
            if *taken > TURNS_PER_ROUND {
                later.push(id);
            } else if self
                .progress
                .get(&id)
                .is_none_or(|progress| !progress.is_busy())
            {
                self.step(&id);
            }
            tokio::task::yield_now().await;
            while let Some(Some((id, written))) = self.writes.next().now_or_never() {
                self.finish(id, written);
            }
            if round.is_empty() {
                break;
            }
        }
        for id in later {
            self.cluster.replans.push(Replan::Gang(id));
        }
    }

    fn publish(&self) {
        metrics::set(&self.cluster.metrics.waiting_gangs, self.waiting.gangs());
        metrics::set(&self.cluster.metrics.waiting_pods, self.waiting.pods);
    }

    fn review(&mut self) {
        let began = Instant::now();
        if let Some(id) = self.waiting.next_stale().filter(|id| {
            self.progress
                .get(id)
                .is_none_or(|progress| !progress.is_busy())
        }) {
            self.step(&id);
        }
        self.review_at = Instant::now() + began.elapsed() * REVIEW_REST;
    }

    /// Drains the queue.
    fn due(&mut self, first: Replan) -> Vec<(Rank, GangId)> {
        // Under the index's lock, so that room which has been freed is offered to all who wait for it.
        self.cluster.update(|index| {
            let (mut due, mut freed) = (HashSet::new(), Vec::new());
            for replan in std::iter::from_fn(|| self.cluster.replans.try_pop()).chain([first]) {
                match replan {
                    Replan::Gang(id) => _ = due.insert(id),
                    Replan::AllWaiting => due.extend(self.waiting.all()),
                    Replan::AwaitingOthers => due.extend(self.waiting.awaiting_others()),
                    Replan::Freed(node) => freed.push(node),
                    Replan::Departed(node) => {
                        index.forget_departed(&node, std::time::Instant::now());
                        freed.push(node);
                    }
                }
            }
            self.waiting.offer(index, &freed, &mut due);
            let idle = due.into_iter().filter(|id| {
                self.progress
                    .get(id)
                    .is_none_or(|progress| !progress.is_busy())
            });
            idle.map(|id| (decide::rank(index, &id), id)).collect()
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
        let (began, metrics) = (Instant::now(), &self.cluster.metrics);
        let (decision, pods) = self.cluster.update(|index| {
            index.note_members(id, moment.now);
            let decision = decide::decide(index, id, &moment);
            if let Some(Write::Bind(pods)) = &decision.write {
                let oldest = pods
                    .iter()
                    .filter_map(|(target, _)| Some(index.pods.get(&target.key)?.created))
                    .min();
                metrics.queue_wait.observe(
                    moment
                        .now
                        .duration_since(oldest.unwrap_or(moment.now))
                        .as_secs_f64()
                        .max(0.0),
                );
            }
            decision.assume(index, id);
            // While a write is tried again, why it failed last time is the best that is known.
            if progress.failures == 0 || decision.write.is_none() {
                index.set_verdict(id, decision.verdict.clone());
            }
            let pods = if decision.verdict.is_some() {
                index.census(id).pending.len()
            } else {
                0
            };
            (decision, index.gangs.contains_key(id).then_some(pods))
        });
        if decision.write.is_some() || decision.verdict.is_some() {
            metrics.plan_duration.observe(began.elapsed().as_secs_f64());
        }
        let (
            exists,
            Decision {
                hope,
                awaits_others,
                ..
            },
        ) = (pods.is_some(), &decision);
        self.waiting.set(
            id,
            decision.verdict.as_ref().and(pods).map(|pods| Waiter {
                hope: hope.clone(),
                awaits_others: *awaits_others,
                pods,
            }),
        );
        self.alarms.set(id, decision.wake_at);
        let Some(write) = decision.write else {
            if !exists || progress.failures == 0 {
                self.progress.remove(id);
            }
            return;
        };
        (progress.writing, progress.tried_binding) = (true, matches!(write, Write::Bind(_)));
        let (writer, rehearse, id) = (Arc::clone(&self.writer), progress.failures > 0, id.clone());
        let task = tokio::spawn(async move {
            let written = match write {
                Write::Bind(pods) => writer.bind(&pods, rehearse).await.map(|()| Written::Bound),
                Write::RollBack(pods) => writer
                    .evict(&pods, Why::RollBack, &id)
                    .await
                    .map(|()| Written::RolledBack),
                Write::Preempt(pods) => writer
                    .evict(&pods, Why::Preemption, &id)
                    .await
                    .map(|()| Written::Prepared),
                Write::Volumes(choices) => writer
                    .settle_claims(&choices)
                    .await
                    .map(|()| Written::Prepared),
            };
            (id, written.unwrap_or_else(Written::Failed))
        });
        self.writes.push(
            task.map(|ended| {
                ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic.into_panic()))
            })
            .boxed(),
        );
    }

    fn finish(&mut self, id: GangId, written: Written) {
        let progress = self.progress.entry(id.clone()).or_default();
        progress.writing = false;
        progress.failures = if matches!(written, Written::Bound) {
            0
        } else {
            progress
                .failures
                .saturating_add((!matches!(written, Written::Prepared)).into())
        };
        match written {
            Written::Bound => {
                self.cluster
                    .update(|index| index.note_members(&id, Timestamp::now()));
                return self.cluster.replans.push(Replan::Gang(id));
            }
            Written::Prepared => {}
            Written::RolledBack => {
                tracing::warn!("{id}: evicted its members, as it was not whole in time")
            }
            Written::Failed(cause) => {
                tracing::warn!("{id}: {}", cause.message);
                self.cluster.update(|index| {
                    index.unassume(
                        &id,
                        Timestamp::now()
                            .checked_add(LONGEST_BACKOFF * 2)
                            .unwrap_or(Timestamp::MAX),
                    );
                    index.set_verdict(&id, Some(cause));
                });
            }
        }
        // After a write that succeeded, this also lets the watches catch up with it.
        let backoff = FIRST_BACKOFF
            .saturating_mul(1 << progress.failures.min(8))
            .min(LONGEST_BACKOFF);
        let rest = backoff.mul_f64(rand::random_range(0.5..1.0));
        progress.resting_until = Some(Instant::now() + rest);
        self.cluster.replans.push_after(rest, Replan::Gang(id));
    }
}

//! The scheduler's core. It does no I/O and reads no clock: `Core::handle` takes an event and the time, and returns effects.

mod binder;
mod carry_out;
mod cycle;
mod deadlines;
mod decide;
mod decide_in_queue;
mod decision;
mod device_claims;
mod later_stages;
mod make_room;
mod outcomes;
mod publish;
mod queue_status;
pub mod record;
mod recover;
mod reserve_in_queue;
mod roll_back;
mod startup;
mod storms;
mod turns;

use std::collections::HashMap;
use std::time::Duration;

use indexmap::IndexMap;
use k8s_openapi::jiff::Timestamp;

use self::binder::Binder;
use self::deadlines::{Alarm, Deadlines};
use self::publish::Publisher;
use self::queue_status::QueuePublisher;
use self::record::GangRecord;
use self::startup::Startup;
use self::storms::Recoveries;
use self::turns::ClaimsReview;
use super::cache::index::NodeSet;
use super::cache::{Cache, ClusterEvent, Subject, Update};
use super::effect::{Effect, Outcome};
use super::order::GangId;
use super::queue::{ActiveQueue, UnschedulablePool};
use super::quota::{FairOrder, UsageHistory, WaitingGangs};
use super::reserve::Reservers;
use super::settings::{Settings, after};
use crate::api::key::Key;
use crate::timers;

pub enum Event {
    Watch(Key, Update),
    /// The watches have told of all that exists. Nothing is decided before that.
    Synced,
    Outcome(Outcome),
    /// Does the work that is due: every deadline and change of state, and one gang's scheduling cycle.
    Tick,
}

/// Figures for the metrics.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub waiting_gangs: usize,
    pub waiting_pods: usize,
    pub stricken_gangs: usize,
    pub recovering_gangs: usize,
    pub cycles: u64,
}

pub struct Core {
    settings: Settings,
    cache: Cache,
    startup: Startup,
    /// False only in a replay that asks for nothing but the decisions.
    keeps_reports_fresh: bool,
    gangs: HashMap<GangId, Box<GangRecord>>,
    /// The gangs whose state must be brought up to date, and whether each must be planned again too.
    changed: IndexMap<GangId, bool>,
    /// The nodes that may have more room than the waiting gangs have been offered.
    freed: NodeSet,
    active: ActiveQueue,
    unschedulable: UnschedulablePool,
    reservers: Reservers,
    /// With Queues or consolidation, what the gangs that wait for a turn or for room ask for.
    waiting: WaitingGangs,
    fair_order: FairOrder,
    /// The gangs whose reservations are so far only in their statuses.
    to_restore: Vec<GangId>,
    history: UsageHistory,
    claims: ClaimsReview,
    queue_publisher: QueuePublisher,
    recoveries: Recoveries,
    /// With how many devices each holds.
    idle_gangs: HashMap<GangId, usize>,
    /// Pods whose eviction was refused, by UID, and until when they are not chosen again.
    eviction_backoff: HashMap<String, Timestamp>,
    binder: Binder,
    publisher: Publisher,
    deadlines: Deadlines,
    /// The gangs that came during a backlog of Bindings and have not been looked at, the latest last.
    unseen: Vec<GangId>,
    /// How many of the waiting gangs' messages may be out of date, and where in the pool the next one is.
    review: (usize, usize),
    /// For attempts' IDs and the back-offs' jitter.
    seed: u64,
    totals: Totals,
    effects: Vec<Effect>,
}

impl Core {
    /// `seed` must differ between processes.
    pub fn new(settings: Settings, seed: u64) -> Self {
        Self {
            cache: Cache::default(),
            startup: Startup::Listing,
            keeps_reports_fresh: true,
            gangs: HashMap::new(),
            changed: IndexMap::new(),
            freed: NodeSet::default(),
            active: ActiveQueue::default(),
            unschedulable: UnschedulablePool::default(),
            reservers: Reservers::default(),
            waiting: WaitingGangs::default(),
            fair_order: FairOrder::default(),
            to_restore: Vec::new(),
            history: UsageHistory::new(settings.usage_half_life()),
            claims: ClaimsReview::default(),
            queue_publisher: QueuePublisher::default(),
            recoveries: Recoveries::default(),
            idle_gangs: HashMap::new(),
            eviction_backoff: HashMap::new(),
            binder: Binder::new(settings.bind_concurrency.into()),
            publisher: Publisher::default(),
            deadlines: Deadlines::default(),
            unseen: Vec::new(),
            review: (0, 0),
            totals: Totals::default(),
            effects: Vec::new(),
            settings,
            seed,
        }
    }

    /// Leaves out the Queues' statuses, the expected starts and the review of messages, on which no decision depends.
    pub fn skip_reports(&mut self) {
        self.keeps_reports_fresh = false;
    }

    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn handle(&mut self, event: Event, now: Timestamp) -> Vec<Effect> {
        match event {
            Event::Watch(key, update) => self.cache.apply(&key, update),
            Event::Synced => self.finish_listing(now),
            Event::Outcome(outcome) => self.take_outcome(outcome, now),
            Event::Tick if self.may_plan(now) => self.tick(now),
            Event::Tick => {}
        }
        self.take_cluster_events(now);
        std::mem::take(&mut self.effects)
    }

    /// When the next `Tick` is due, if no other event comes first. Any other event calls for one at once.
    pub fn next_tick(&self) -> Option<Timestamp> {
        match self.startup {
            Startup::Listing => return None,
            Startup::Evaluating(until) => return Some(until),
            Startup::Done => {}
        }
        let has_a_turn = self
            .first_gang()
            .is_some_and(|order| self.binder.has_room_for(order));
        let has_work = has_a_turn
            || !self.changed.is_empty()
            || self.active.has_changed()
            || self.cache.has_unsettled_queues()
            || !self.freed.is_empty()
            || self.publisher.has_work();
        if has_work {
            Some(Timestamp::MIN)
        } else {
            self.deadlines.next()
        }
    }

    fn tick(&mut self, now: Timestamp) {
        self.follow_queues(now);
        while let Some(alarm) = self.deadlines.ring(now) {
            self.ring(alarm, now);
        }
        // A start that is given up frees room, and its gang must be back in the queue before that is given out.
        self.dispatch(now);
        loop {
            self.follow_queues(now);
            self.take_cluster_events(now);
            if self.changed.is_empty() {
                break;
            }
            for (gang, replan) in std::mem::take(&mut self.changed) {
                self.reconcile(&gang, replan, now);
            }
        }
        self.unschedulable.offer_room(
            &self.cache,
            &std::mem::take(&mut self.freed),
            &mut self.active,
        );

        if let Some(gang) = self.next_gang(now) {
            self.run_cycle(&gang, now);
        }
        self.cache.forget_idle_stand_ins();
        self.dispatch(now);
        self.publish(now);
        self.start_evaluations();
    }

    fn ring(&mut self, alarm: Alarm, now: Timestamp) {
        match alarm {
            Alarm::Advance(gang) => self.reconcile(&gang, false, now),
            Alarm::Replan(gang) | Alarm::Recovery(gang) => self.touch(gang, true),
            Alarm::Faults => self.review_faults(now),
            Alarm::Report(gang) => self.publisher.report(gang),
            Alarm::Rewrite(gang) => self.publisher.rewrite(gang),
            Alarm::Departed { node, uid } => self.cache.forget_departed(&node, &uid),
            Alarm::Review | Alarm::Queues if !self.keeps_reports_fresh => {}
            Alarm::Review => self.review(now),
            Alarm::Preview => self.preview(now),
            Alarm::Claims => self.review_claims(now),
            Alarm::Queues => self.report_queues(now),
        }
    }

    /// While a gang's Bindings go out, its state is looked at by the clock and at their end, and not for each of them.
    fn touch(&mut self, gang: GangId, replan: bool) {
        if !self.binder.contains(&gang) {
            *self.changed.entry(gang).or_default() |= replan;
        }
    }

    fn take_cluster_events(&mut self, now: Timestamp) {
        for event in self.cache.take_events() {
            let helped = match event {
                ClusterEvent::Gang(gang) => vec![gang],
                ClusterEvent::GangStatus(gang) => {
                    self.touch(gang, false);
                    continue;
                }
                ClusterEvent::QueueStatus => {
                    self.report_queues_soon(now);
                    continue;
                }
                ClusterEvent::MemberSucceeded { gang, attempt } => {
                    if let Some(record) = self.gangs.get_mut(&gang) {
                        record.lifecycle.note_success(&attempt);
                    }
                    continue;
                }
                ClusterEvent::Freed(node) => {
                    self.freed.insert(node);
                    self.review_claims_soon(now);
                    self.outdate_messages(now);
                    continue;
                }
                ClusterEvent::NodeChanged { id, before } => {
                    self.outdate_messages(now);
                    self.unschedulable
                        .helped_by_node(&self.cache, id, before.as_deref())
                }
                ClusterEvent::PodAdded(pod) => {
                    self.unschedulable.helped_by_pod(&self.cache, &pod, true)
                }
                ClusterEvent::PodRemoved(pod) => {
                    self.unschedulable.helped_by_pod(&self.cache, &pod, false)
                }
                ClusterEvent::PodBound { priority } => {
                    self.review_claims_soon(now);
                    self.unschedulable.helped_by_victim(priority)
                }
                ClusterEvent::Changed(subject) => {
                    if subject == Subject::Budgets {
                        self.review_claims_soon(now);
                    }
                    self.unschedulable.helped_by(&subject)
                }
                ClusterEvent::Departed { node, uid } => {
                    self.deadlines.set(
                        Alarm::Departed { node, uid },
                        after(now, timers::DEPARTURE_LAG.get()),
                    );
                    continue;
                }
                ClusterEvent::Mistake(event) => {
                    self.effects.push(Effect::Record(*event));
                    continue;
                }
                ClusterEvent::Reconcile(object) => {
                    self.effects.push(Effect::Reconcile(object));
                    continue;
                }
            };
            for gang in helped {
                self.touch(gang, true);
            }
        }
    }

    /// The waiting gangs still cannot start, but what they are told may have changed.
    fn outdate_messages(&mut self, now: Timestamp) {
        if self.review.0 == 0 && self.unschedulable.len() > 0 {
            self.deadlines
                .set(Alarm::Review, after(now, self.review_interval()));
        }
        self.review.0 = self.unschedulable.len();
    }

    /// One review looks at every node, so this keeps them to a small part of a core whatever the cluster's size.
    fn review_interval(&self) -> Duration {
        let nodes = crate::model::count(self.cache.existing_nodes().len());
        timers::REVIEW_FOR_EACH_NODE
            .get()
            .saturating_mul(nodes)
            .max(timers::REVIEW_INTERVAL.get())
    }

    fn review(&mut self, now: Timestamp) {
        let (left, position) = self.review;
        self.review = (left.saturating_sub(1), position.wrapping_add(1));
        if let Some(gang) = self.unschedulable.nth(position).cloned() {
            self.refresh_message(&gang, now);
        }
        if self.review.0 > 0 {
            self.deadlines
                .set(Alarm::Review, after(now, self.review_interval()));
        }
    }

    fn preview(&mut self, now: Timestamp) {
        while let Some(gang) = self.unseen.pop() {
            if self.active.contains(&gang) {
                self.refresh_message(&gang, now);
                return self
                    .deadlines
                    .set(Alarm::Preview, after(now, timers::PREVIEW_INTERVAL.get()));
            }
        }
    }

    fn next_random(&mut self) -> u64 {
        self.seed = self.seed.wrapping_add(1);
        rand::RngExt::random(
            &mut <rand::rngs::SmallRng as rand::SeedableRng>::seed_from_u64(self.seed),
        )
    }
}

#[cfg(test)]
impl Core {
    pub fn record(&self, gang: &GangId) -> Option<&GangRecord> {
        self.gangs.get(gang).map(|record| &**record)
    }
}

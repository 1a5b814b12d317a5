//! Says how the queues stand, and when their first gangs will start. Both follow changes, so nothing is written at rest.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use super::Core;
use super::cycle::rested_at;
use super::deadlines::Alarm;
use crate::api::condition::{self, READY};
use crate::api::queue::Queue;
use crate::scheduler::effect::{Effect, Write};
use crate::scheduler::forecast::Ends;
use crate::scheduler::gang::GangView;
use crate::scheduler::gang::status::Outlook;
use crate::scheduler::order::{GangId, QueueOrder};
use crate::scheduler::place::request_for;
use crate::scheduler::quota::report::{self, QueueReport};
use crate::scheduler::settings::after;
use crate::timers;

/// Every start moves all the gangs behind it, so only so many in each queue are told their place.
const POSITIONS: usize = 10;
/// How many Queues are written in one round, and while Bindings wait.
const WRITES: usize = 32;
const WRITES_IN_A_BACKLOG: usize = 2;
/// One round's forecasts stop after so many steps. The gangs that are left get only a position.
const FORECAST_STEPS: usize = 300_000;

#[derive(Default)]
pub(super) struct QueuePublisher {
    writing: HashSet<String>,
    /// The next round begins behind this one, so that a busy queue keeps no other from being written.
    last_written: String,
    rests_until: Timestamp,
    /// The gangs that have an outlook.
    pub told: BTreeSet<GangId>,
}

impl Core {
    pub(super) fn report_queues_soon(&mut self, now: Timestamp) {
        let publisher = &self.queue_publisher;
        if self.cache.has_queues()
            || !publisher.last_written.is_empty()
            || !publisher.told.is_empty()
        {
            let time = after(now, timers::QUEUE_REPORT.get()).max(publisher.rests_until);
            self.deadlines.set(Alarm::Queues, time);
        }
    }

    pub(super) fn finish_queue_write(&mut self, name: &str, failed: bool, now: Timestamp) {
        self.queue_publisher.writing.remove(name);
        // After a success, the watch brings the next round.
        if failed {
            self.deadlines
                .set(Alarm::Queues, after(now, timers::RECONCILE_RETRY.get()));
        }
    }

    pub(super) fn report_queues(&mut self, now: Timestamp) {
        let reports = report::reports(&self.cache, &self.waiting, &self.history);
        let mut steps = 4 * self.cache.pod_count() + 40 * reports.len();
        // The window has room for a moment after each answer.
        let in_a_backlog =
            self.binder.is_full() || (self.binder.is_busy() && !self.active.is_empty());
        let is_done = self.write_queues(
            &reports,
            if in_a_backlog {
                WRITES_IN_A_BACKLOG
            } else {
                WRITES
            },
            now,
        );
        self.effects.push(Effect::Queues(Arc::from(reports)));
        if !in_a_backlog {
            steps += self.forecast(now);
        }
        self.queue_publisher.rests_until = rested_at(now, steps);
        if in_a_backlog || !is_done {
            self.report_queues_soon(now);
        }
    }

    /// False when some are left for the next round.
    fn write_queues(&mut self, reports: &[QueueReport], most: usize, now: Timestamp) -> bool {
        let publisher = &mut self.queue_publisher;
        let outdated = reports.iter().filter_map(|report| {
            let queue = self.cache.queue_object(report.id)?;
            Some((
                report,
                queue,
                report.next_status(queue, &self.history, now)?,
            ))
        });
        let in_turn = outdated.sorted_by_key(|(report, queue, new)| {
            let stored = queue
                .status
                .as_ref()
                .and_then(|own| condition::find(&own.conditions, READY));
            let is_routine =
                stored == new.conditions.first() || (stored.is_none() && report.fault.is_none());
            (
                is_routine,
                report.name <= publisher.last_written,
                &report.name,
            )
        });
        let mut is_done = true;
        for (report, queue, status) in in_turn {
            if publisher.writing.len() >= most || !publisher.writing.insert(report.name.clone()) {
                is_done = false;
                continue;
            }
            publisher.last_written.clone_from(&report.name);
            self.effects
                .push(Effect::Write(Write::Queue(Box::new(Queue {
                    status: Some(status),
                    ..Queue::clone(queue)
                }))));
        }
        is_done
    }

    /// Gives the first gangs of each queue their outlook, and returns the steps that it took.
    fn forecast(&mut self, now: Timestamp) -> usize {
        let (mut firsts, shares) = (Vec::new(), self.shares(now));
        for queue in self.waiting.queues().filter(|_| self.cache.has_queues()) {
            let in_order = (1..).zip(self.waiting.in_queue(queue).take(POSITIONS));
            for (position, (order, waiter)) in
                in_order.filter(|(_, (_, own))| own.obstacle.is_some())
            {
                let top = self.cache.queue_tree()[queue].path.last().copied();
                let rank = top.map_or(0.0, |top| shares.rank(top, waiter.demand.lead));
                firsts.push((
                    !waiter.demand.is_covered(&self.cache),
                    rank,
                    position,
                    order.clone(),
                ));
            }
        }
        firsts.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)).then(a.2.cmp(&b.2)));
        let mut ends = (!firsts.is_empty()).then(|| self.ends(now));
        let (mut steps, mut before) = (0, std::mem::take(&mut self.queue_publisher.told));
        for (_, _, position, order) in firsts {
            let ends = ends
                .as_mut()
                .filter(|ends| !ends.is_empty() && steps < FORECAST_STEPS);
            let start = match self.reservers.holder(&order.gang) {
                Some(holder) => holder.ready_at,
                None => ends.and_then(|ends| self.expected_start(&order, ends, &mut steps, now)),
            };
            before.remove(&order.gang);
            self.tell(
                &order.gang,
                Some(position),
                start.filter(|time| *time > now),
                now,
            );
            self.queue_publisher.told.insert(order.gang);
        }
        for gang in before {
            self.tell(&gang, None, None, now);
        }
        steps
    }

    fn ends(&self, now: Timestamp) -> Ends {
        let mut ends = Ends::declared(&self.cache, now);
        for (order, holder) in self.reservers.holders() {
            let max_run = self
                .cache
                .queue_terms_of(&order.gang)
                .and_then(|own| own.max_run);
            if let Some((start, max_run)) = holder.ready_at.zip(max_run) {
                ends.book_reserved(self.cache.holders(&order.gang), start, max_run);
            }
        }
        ends
    }

    fn expected_start(
        &mut self,
        order: &QueueOrder,
        ends: &mut Ends,
        steps: &mut usize,
        now: Timestamp,
    ) -> Option<Timestamp> {
        self.expect_later_pods(&order.gang, now);
        let gang = GangView::of(&self.cache, &order.gang);
        let admission = self.gangs.get(&order.gang)?.lifecycle.admit(&gang).ok()??;
        let request = request_for(&gang, &admission).ok()?;
        let start = ends.book(&request, admission.max_run);
        *steps += request.budget.spent() + self.cache.pod_count();
        start
    }

    fn tell(
        &mut self,
        id: &GangId,
        position: Option<u32>,
        start: Option<Timestamp>,
        now: Timestamp,
    ) {
        let Some(record) = self.gangs.get_mut(id) else {
            return;
        };
        let outlook = Outlook {
            position,
            expected_start: record.outlook.settled(start, now),
        };
        if let Some(time) = outlook.expected_start {
            self.deadlines
                .set(Alarm::Queues, after(time, timers::QUEUE_REPORT.get()));
        }
        if std::mem::replace(&mut record.outlook, outlook) != outlook {
            self.publisher.note(id);
        }
    }
}

//! The times at which the core must act though nothing happens. Each alarm has one time, and rings once.

use std::collections::{BTreeSet, HashMap};

use k8s_openapi::jiff::Timestamp;

use crate::scheduler::order::GangId;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Alarm {
    /// The gang's state may have changed.
    Advance(GangId),
    /// It is to be planned again.
    Replan(GangId),
    /// The same, at a time that its plans do not move: its recovery may go on, or its owner may have gone.
    Recovery(GangId),
    /// The gangs that have faults are held against the limit on recoveries.
    Faults,
    /// Its pods are to be told why they wait.
    Report(GangId),
    /// The watch has shown nothing of the last write to its PodGroup.
    Rewrite(GangId),
    Departed {
        node: String,
        uid: String,
    },
    /// The next waiting gang's message is brought up to date.
    Review,
    /// The next gang behind a backlog of Bindings is told if it would not fit.
    Preview,
    /// The waiting gangs are held against the queues' use.
    Claims,
    /// The Queues' statuses and the expected starts are brought up to date.
    Queues,
}

#[derive(Default)]
pub struct Deadlines {
    times: HashMap<Alarm, Timestamp>,
    order: BTreeSet<(Timestamp, Alarm)>,
}

impl Deadlines {
    /// Unless the alarm is set to ring sooner.
    pub fn set(&mut self, alarm: Alarm, time: Timestamp) {
        if self.times.get(&alarm).is_some_and(|known| *known <= time) {
            return;
        }
        self.cancel(&alarm);
        self.order.insert((time, alarm.clone()));
        self.times.insert(alarm, time);
    }

    pub fn cancel(&mut self, alarm: &Alarm) {
        if let Some((alarm, time)) = self.times.remove_entry(alarm) {
            self.order.remove(&(time, alarm));
        }
    }

    pub fn next(&self) -> Option<Timestamp> {
        self.order.first().map(|(time, _)| *time)
    }

    pub fn ring(&mut self, now: Timestamp) -> Option<Alarm> {
        self.next().filter(|time| *time <= now)?;
        let (_, alarm) = self.order.pop_first()?;
        self.times.remove(&alarm);
        Some(alarm)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_alarm_rings_once_at_its_earliest_time_unless_it_is_cancelled() {
        let (mut deadlines, at) = (Deadlines::default(), |second| {
            Timestamp::from_second(second).unwrap()
        });
        for second in [9, 5, 7] {
            deadlines.set(Alarm::Review, at(second));
        }
        assert_eq!(
            [4, 5, 9].map(|second| deadlines.ring(at(second))),
            [None, Some(Alarm::Review), None]
        );
        deadlines.set(Alarm::Review, at(9));
        deadlines.cancel(&Alarm::Review);
        assert!(deadlines.times.is_empty() && deadlines.order.is_empty());
    }
}

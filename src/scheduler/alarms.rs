//! When each gang must be decided again. A gang has one alarm, which goes with it.

use std::collections::{BTreeSet, HashMap};

use k8s_openapi::jiff::Timestamp;

use crate::cluster::gang::GangId;

#[derive(Default)]
pub struct Alarms {
    /// One that has rung stays here, so that the same time cannot ring twice.
    times: HashMap<GangId, Timestamp>,
    waiting: BTreeSet<(Timestamp, GangId)>,
}

impl Alarms {
    pub fn set(&mut self, id: &GangId, time: Option<Timestamp>) {
        if self.times.get(id) == time.as_ref() {
            return;
        }
        if let Some((id, old)) = self.times.remove_entry(id) {
            self.waiting.remove(&(old, id));
        }
        self.times.extend(time.map(|time| (id.clone(), time)));
        self.waiting.extend(time.map(|time| (time, id.clone())));
    }

    pub fn next(&self) -> Option<Timestamp> {
        self.waiting.first().map(|(time, _)| *time)
    }

    pub fn ring(&mut self, now: Timestamp) -> Option<GangId> {
        self.next().filter(|time| *time <= now)?;
        self.waiting.pop_first().map(|(_, id)| id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::key::Key;

    #[test]
    fn only_a_gangs_latest_alarm_rings_and_only_once() {
        let (mut alarms, id) = (Alarms::default(), GangId::Pod(Key::new("ns", "p")));
        let at = |second| Timestamp::from_second(second).unwrap();
        alarms.set(&id, Some(at(1)));
        alarms.set(&id, Some(at(5)));
        assert_eq!(
            [alarms.ring(at(4)), alarms.ring(at(5))],
            [None, Some(id.clone())]
        );
        alarms.set(&id, Some(at(5)));
        assert_eq!(alarms.next(), None);
        alarms.set(&id, Some(at(9)));
        alarms.set(&id, None);
        assert!(alarms.times.is_empty() && alarms.waiting.is_empty());
    }
}

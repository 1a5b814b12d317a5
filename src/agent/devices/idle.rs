//! Which devices are held and do no work.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::jiff::Timestamp;

use crate::agent::state::State;
use crate::api::key::Key;

#[derive(Clone, Debug, PartialEq)]
pub struct Idle {
    pub since: Timestamp,
    holders: Holders,
}

/// Each pod with its UID.
type Holders = BTreeSet<(Key, Option<String>)>;

pub fn holders(state: &State, device: &str) -> Holders {
    let known = state
        .allocations
        .ledger
        .on(device)
        .flat_map(|own| state.holders_of(own));
    known.map(|own| (own.pod, own.uid)).collect()
}

impl Idle {
    /// A pod that has come since has not been idle for that long.
    pub fn holds_for(&self, holders: &Holders) -> bool {
        !holders.is_empty() && holders.is_subset(&self.holders)
    }
}

/// By the device's ID.
#[derive(Default)]
pub struct IdleClocks(BTreeMap<String, Idle>);

impl IdleClocks {
    /// Takes a measurement, and answers once the device has been idle for so many `seconds`. With 0 it never does.
    pub fn measure(
        &mut self,
        device: &str,
        busy_percent: Option<u32>,
        holders: Holders,
        seconds: u32,
        now: Timestamp,
    ) -> Option<Idle> {
        let known = self.0.remove(device).filter(|own| own.holds_for(&holders));
        if busy_percent != Some(0) || holders.is_empty() || seconds == 0 {
            return None;
        }
        let since = crate::api::whole_seconds(now).0;
        let idle = known.unwrap_or(Idle { since, holders });
        self.0.insert(device.into(), idle.clone());
        (now.duration_since(idle.since).as_secs() >= seconds.into()).then_some(idle)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_a_new_holder_or_a_silent_driver_starts_the_clock_afresh() {
        let mut clocks = IdleClocks::default();
        let mut since = |second, busy, pods: &str| {
            let holders = pods
                .chars()
                .map(|pod| (Key::new("ns", &pod.to_string()), None));
            let now = Timestamp::from_second(second).unwrap();
            let idle = clocks.measure("gpu", busy, holders.collect(), 10, now);
            idle.map(|own| own.since.as_second())
        };
        let steps = [
            (0, Some(0), "", None),
            (20, Some(0), "ab", None),
            (30, Some(0), "a", Some(20)),
            (31, Some(0), "ac", None),
            (40, Some(1), "ac", None),
            (45, Some(0), "ac", None),
            (55, Some(0), "ac", Some(45)),
            (56, None, "ac", None),
            (57, Some(0), "ac", None),
        ];
        for (second, busy, pods, expected) in steps {
            assert_eq!(since(second, busy, pods), expected, "at {second}");
        }
    }
}

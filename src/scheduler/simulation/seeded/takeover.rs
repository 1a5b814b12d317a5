//! What must hold when a new leader takes over a copy of the API server.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;

use super::{LULL, Run, SETTINGS};
use crate::api::pod_group::GangState;
use crate::scheduler::core::Event;
use crate::scheduler::order::GangId;
use crate::scheduler::simulation::world::World;
use crate::scheduler::simulation::{Simulation, quota_checker};

impl Run {
    /// The two leaders can be compared only when the old one has heard of all that happened.
    pub(super) fn check_the_order_after_a_takeover(&mut self) {
        let old = &self.simulation;
        let before = queue(old);
        if before.is_empty() {
            return;
        }
        let mut new = Simulation::new(old.world.clone(), SETTINGS);
        // It has only selectors evaluated before its first turn.
        while !new.writes.is_empty() {
            new.answer_all();
        }
        new.handle(Event::Tick);
        let after = queue(&new);
        // Within one second, only a status can tell which gang came first.
        for (gang, time) in &before {
            let Some(new_time) = after.get(gang) else {
                continue;
            };
            let is_stored = is_stored(&old.world, gang, *time);
            assert!(
                new_time == time
                    || (!is_stored && old.is_writing_a_status())
                    || (!is_stored && new_time.as_second() == time.as_second()),
                "{gang} moves from {time} to {new_time}"
            );
            self.places_compared += 1;
        }
    }

    pub(super) fn check_a_takeover(&self) {
        let mut checker = self.checker.clone();
        let mut new = Simulation::new(self.simulation.world.clone(), SETTINGS);
        new.run_until(new.world.now + LULL, |world, write| {
            checker.check_write(world, write);
            quota_checker::check_guarantees(world, write);
        });
        checker.check_no_gang_is_half_started(&new.world);
    }
}

/// Whether the gang's status has this place. A pod that has gone may have had one at the very time at which its successor
/// got a new one, and that does not count.
fn is_stored(world: &World, gang: &GangId, time: Timestamp) -> bool {
    let group = world.group(&gang.key().name);
    let Some(status) = group.and_then(|group| group.status.as_ref()) else {
        return false;
    };
    let is_new_place = world
        .pods()
        .filter(|pod| pod.gang().as_ref() == Some(gang))
        .all(|pod| {
            status.queued_by.as_ref() != Some(&pod.uid)
                && pod.created.as_second() == time.as_second()
        });
    !is_new_place && status.queued_at.as_ref().is_some_and(|own| own.0 == time)
}

/// The places of the gangs that wait for their turn.
fn queue(simulation: &Simulation) -> BTreeMap<GangId, Timestamp> {
    let core = &simulation.core;
    let lifecycles = core
        .cache()
        .gangs()
        .filter_map(|gang| Some((gang, &core.record(gang)?.lifecycle)));
    lifecycles
        .filter(|(_, own)| own.state() == GangState::Queued)
        .map(|(gang, own)| (gang.clone(), own.queued_at()))
        .collect()
}

impl Simulation {
    fn is_writing_a_status(&self) -> bool {
        !self.outcomes.is_empty() || !self.writes.is_empty()
    }
}

//! What a new leader must know before it plans anything.

use k8s_openapi::jiff::Timestamp;

use super::Core;
use crate::scheduler::settings::after;
use crate::timers;

#[derive(Clone, Copy)]
pub(super) enum Startup {
    Listing,
    /// It waits until then for the selectors' verdicts. Without them it would give away room that gangs have reserved.
    Evaluating(Timestamp),
    Done,
}

impl Core {
    pub(super) fn finish_listing(&mut self, now: Timestamp) {
        self.cache.ask_about_waiting_pods();
        self.startup = Startup::Evaluating(after(now, timers::FIRST_VERDICTS.get()));
        self.may_plan(now);
    }

    pub(super) fn may_plan(&mut self, now: Timestamp) -> bool {
        if let Startup::Evaluating(until) = self.startup {
            self.start_evaluations();
            if !self.cache.is_evaluating() || now >= until {
                self.startup = Startup::Done;
            }
        }
        matches!(self.startup, Startup::Done)
    }
}

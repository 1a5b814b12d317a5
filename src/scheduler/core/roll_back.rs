//! Evicts the bound members of a gang that was not whole in time.

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use super::Core;
use super::deadlines::Alarm;
use super::decision::Action;
use crate::api::condition::Reason;
use crate::api::pod_group::GangState;
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::effect::{Effect, Eviction, EvictionCause, Write};
use crate::scheduler::gang::GangView;
use crate::scheduler::order::GangId;
use crate::scheduler::settings::after;
use crate::timers;

impl Core {
    /// Even past its deadline a gang gets one try at Bindings that would make it whole.
    pub(super) fn mend_or_roll_back(&mut self, id: &GangId, now: Timestamp) {
        self.active.remove(id);
        self.unschedulable.remove(id);
        let may_try = self
            .gangs
            .get(id)
            .is_some_and(|record| !record.last_binding_failed);
        if may_try
            && let Ok(Some(turn)) = self.decide(id, "", &NodeSet::default(), false, now)
            && matches!(turn.decision.action, Some(Action::Bind { .. }))
        {
            return self.carry_out(id, turn, now);
        }
        self.release(id);
        self.stop_waiting(id, now);
        let reason = self
            .gangs
            .get(id)
            .and_then(|record| record.unschedulable_reason.as_ref());
        let was_refused =
            reason.is_some_and(|reason| reason.cause.reason == Reason::EvictionRefused);
        // A budget can hold the eviction up for ever, and the waiting members need no devices meanwhile.
        if was_refused {
            self.give_back_claims(id);
        }
        let record = self.gangs.get_mut(id).filter(|record| !record.is_writing);
        let (Some(record), gang) = (record, GangView::of(&self.cache, id)) else {
            return;
        };
        let members = record.lifecycle.members_to_evict(&gang);
        let pods = members
            .iter()
            .map(|member| member.reference())
            .collect_vec();
        let cause = if record.lifecycle.is_half_started() {
            let size = members
                .iter()
                .filter_map(|member| member.attempt())
                .map(|attempt| attempt.size)
                .min()
                .unwrap_or(0);
            Reason::StartTimedOut.because(format!(
                "only {} of {size} members were bound; evicting them",
                pods.len()
            ))
        } else {
            Reason::MembersMissing
                .because("a lost member was not replaced in time; evicting the rest")
        };

        // Evictions destroy what the pods show of the start, so the decision is stored first, if the API server lets it be.
        let stored = gang.group().and_then(|group| group.status.as_ref()?.state);
        let patience = after(record.lifecycle.since(), timers::STORE_PATIENCE.get());
        let waits = record.lifecycle.is_half_started()
            && gang.group().is_some()
            && stored != Some(GangState::Evicting)
            && !self.publisher.crd_is_old()
            && now < patience;
        if waits {
            self.deadlines.set(Alarm::Replan(id.clone()), patience);
        } else {
            record.is_writing = true;
            self.effects.push(Effect::Write(Write::Evict(Eviction {
                gang: id.clone(),
                why: EvictionCause::RollBack,
                pods,
                one_of_each_owner: Vec::new(),
            })));
        }
        if !was_refused {
            self.set_reason(id, Some(cause.into()), now);
        }
    }
}

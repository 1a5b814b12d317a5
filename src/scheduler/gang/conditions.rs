//! The conditions of a gang's status.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::Lifecycle;
use super::members::GangView;
use super::status::Remarks;
use crate::api::condition::{Cause, Conditions, DEGRADED, HONOURED, IDLE, Reason, SCHEDULED};
use crate::api::pod_group::{Phase, Trouble};

impl Lifecycle {
    pub(super) fn conditions(
        &self,
        conditions: &Conditions,
        gang: &GangView,
        remarks: Remarks,
        phase: Phase,
        min: u32,
    ) -> (Vec<Condition>, Option<Trouble>) {
        let (missing, idle) = (self.missing(gang, min as usize), self.idle_cause());
        let degraded = self.degradation(remarks, missing, min);
        let is_short = missing > 0 || !self.is_started();
        let trouble = if remarks.was_preempted && is_short && phase != Phase::Finished {
            Some(Trouble::Preempted)
        } else if degraded.is_some() {
            Some(Trouble::Degraded)
        } else {
            idle.as_ref().map(|_| Trouble::Idle)
        };

        let is_bound = self.is_started() || self.is_over(gang);
        let scheduled = match &degraded {
            _ if !is_bound => self.why_not_bound(gang, remarks, min),
            Some(cause) => Reason::Bound.because(format!("it is degraded: {}", cause.message)),
            None => Reason::Bound.because("the gang was bound whole"),
        };
        let whole = || Reason::Whole.because("no member has been lost");
        let mut all = vec![
            conditions.make(SCHEDULED, is_bound, scheduled),
            conditions.make(DEGRADED, degraded.is_some(), degraded.unwrap_or_else(whole)),
        ];
        let not_honoured = gang.not_honoured();
        all.extend(not_honoured.map(|cause| conditions.make(HONOURED, false, cause)));
        all.extend(idle.map(|cause| conditions.make(IDLE, true, cause)));
        (all, trouble)
    }

    fn why_not_bound(&self, gang: &GangView, remarks: Remarks, min: u32) -> Cause {
        match remarks.unschedulable_reason {
            Some(cause) => cause.clone(),
            None if !gang.live.is_empty() => Reason::Binding.because("the members are being bound"),
            None if !gang.pending.is_empty() => Reason::Queued.because("waiting for the scheduler"),
            None if self.recovery().is_some() => {
                Reason::Recovering.because("waiting for its pods to be made again")
            }
            None => Reason::WaitingForMembers.because(format!("0 of {min} pods exist")),
        }
    }

    /// How many members a started gang lacks.
    fn missing(&self, gang: &GangView, min: usize) -> usize {
        let Some(run) = self.run.as_ref().filter(|_| self.is_started()) else {
            return 0;
        };
        if gang.owners.revision.is_some() || gang.composition.stages.is_some() {
            return run.lost(gang);
        }
        // A raised minMember leaves the gang short too, though nothing is evicted for that.
        let wanted = min.saturating_sub(run.done(gang));
        let wanted = wanted.min(gang.owners.target(min));
        run.lost(gang).max(wanted.saturating_sub(gang.live.len()))
    }

    fn degradation(&self, remarks: Remarks, missing: usize, min: u32) -> Option<Cause> {
        let why = remarks
            .unschedulable_reason
            .map_or("no replacement exists yet", |cause| &cause.message);
        let lack = (missing > 0).then(|| format!("{missing} of {min} members are missing: {why}"));
        let (cause, remark) = match (self.health.cause(), self.recovery()) {
            (Some(fault), None) => (fault, self.health.obstacle.clone()),
            (Some(fault), Some(recovery)) => {
                let under_way = || format!("{} is under way", recovery.action);
                (
                    fault,
                    Some(self.health.obstacle.clone().unwrap_or_else(under_way)),
                )
            }
            (None, Some(recovery)) => {
                let message = format!("{} is under way, for {}", recovery.action, recovery.cause);
                (Reason::Recovering.because(message), None)
            }
            (None, None) => return lack.map(|text| Reason::MembersMissing.because(text)),
        };
        let parts = [Some(cause.message), remark, lack].into_iter().flatten();
        Some(cause.reason.because(parts.collect::<Vec<_>>().join(". ")))
    }

    pub fn idle_cause(&self) -> Option<Cause> {
        let (devices, since) = self.health.idleness?;
        Some(Reason::NoUtilisation.because(format!(
            "none of its {devices} devices has done any work since {since}, which is how a hung run looks"
        )))
    }
}

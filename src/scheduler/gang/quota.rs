//! Tells when a ResourceQuota keeps a gang's missing pods from being created.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::members::{GangView, Member};
use crate::api::condition::{Cause, Reason};
use crate::model::quota::{Limit, Usage};

fn usage<'a>(member: &Member<'a>) -> Option<&'a Usage> {
    Some(&member.pod.unbound.as_ref()?.details.usage)
}

impl GangView<'_> {
    /// For a gang that waits for so many pods. Those whose template is not known are taken to be like the ones that exist.
    pub(super) fn quota_against_missing(&self, missing: usize) -> Option<Cause> {
        self.cache.quotas(&self.id.key().namespace).next()?;
        let waiting = self.pending.iter().counts_by(|member| member.pod.role());
        let mut pods = Vec::new();
        for role in &self.composition.roles {
            let lacking = role
                .short
                .saturating_sub(waiting.get(role.name).copied().unwrap_or(0));
            pods.extend(role.usage.map(|usage| (usage, lacking)));
        }
        let (like, unclaimed) = (
            self.pending.iter().filter_map(usage).next_back()?,
            self.unclaimed(),
        );
        let (quantity, known) = (
            like.with_requests(unclaimed),
            pods.iter().map(|(_, count)| count).sum(),
        );
        if quantity.requests.is_empty() {
            pods.push((like, missing.saturating_sub(known)));
        } else {
            pods.push((&quantity, 1));
        }
        self.quota_against(&pods, true)
    }

    /// Room is neither taken nor held for later stages that could not be created. A quota counts a pod before the
    /// watch brings it, so once they may be coming, they are no longer counted `beside` what is used.
    pub fn quota_against_later_stages(&self, beside: bool) -> Option<Cause> {
        self.cache.quotas(&self.id.key().namespace).next()?;
        let Some(stages) = &self.composition.stages else {
            let like = self
                .pending
                .iter()
                .find_map(usage)
                .cloned()
                .unwrap_or_default();
            return self.quota_against(&[(&like.with_requests(self.unclaimed()), 1)], beside);
        };
        let mut by_phase: BTreeMap<u32, Vec<_>> = BTreeMap::new();
        for later in &stages.later {
            by_phase
                .entry(later.phases.start)
                .or_default()
                .push((&later.role.usage, later.ranks.len()));
        }
        by_phase
            .into_iter()
            .find_map(|(phase, pods)| self.quota_against(&pods, beside && phase == 0))
    }

    /// Pods that come only after others have ended need not fit `beside` what is used now.
    fn quota_against(&self, missing: &[(&Usage, usize)], beside: bool) -> Option<Cause> {
        let existing = self
            .pending
            .iter()
            .filter(|_| beside)
            .filter_map(usage)
            .map(|usage| (usage, 1))
            .collect_vec();
        for (name, quota) in self.cache.quotas(&self.id.key().namespace) {
            let taken = quota.demands(&existing);
            let own = |limit: &Limit| {
                let same = taken.iter().find(|(other, _)| other.name == limit.name);
                same.map_or(0, |(_, amount)| *amount)
            };
            // The quota's watch can trail that of the pods which it has counted.
            let left = |limit: &Limit| limit.left().min(limit.hard.saturating_sub(own(limit)));
            let is_over = |(limit, amount): &(&Limit, u64)| {
                *amount > if beside { left(limit) } else { limit.hard }
            };
            let Some((limit, amount)) = quota.demands(missing).into_iter().find(is_over) else {
                continue;
            };
            let whole = amount.saturating_add(own(limit));
            let advice = if whole > limit.hard {
                format!(
                    "the whole gang needs {}, so raise the quota or make the gang smaller",
                    limit.show(whole)
                )
            } else {
                "pods that wait count against it too, so gangs that each have some of their pods can wait for ever: \
                 suspend or delete another workload, or raise the quota"
                    .into()
            };
            return Some(Reason::ResourceQuotaExceeded.because(format!(
                "the ResourceQuota {name} has {} of {} {} left, and the pods that are still to be created need {}; {advice}",
                limit.show(left(limit)),
                limit.show(limit.hard),
                limit.name,
                limit.show(amount),
            )));
        }
        None
    }
}

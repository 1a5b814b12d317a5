//! The faults under a gang's members, and how long each has lasted.

use std::collections::HashMap;

use k8s_openapi::jiff::Timestamp;

use super::members::{GangView, Member};
use crate::api::condition::Cause;
use crate::api::recovery::OnDeviceFault;
use crate::scheduler::cache::faults::Fault;
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::settings::{Settings, after};

/// How many members' faults a message names.
const FAULTS_NAMED: usize = 3;

/// A new leader finds all this again, and lets a passing fault have its whole grace once more.
#[derive(Clone, Debug, Default)]
pub struct Health {
    /// Each with the time from which it counts as lasting.
    faults: Vec<(Fault, Timestamp)>,
    /// How many devices the gang holds and since when, while none of them does any work.
    pub idleness: Option<(usize, Timestamp)>,
    /// Why nothing is evicted for the faults, or not yet.
    pub obstacle: Option<String>,
}

impl Health {
    /// A fault often ends its member. It then counts as lasting, for as long as the gang `is_short` of members or the
    /// others are owed a restart.
    pub(super) fn follow(
        &mut self,
        gang: &GangView,
        is_short: bool,
        last_restart: Option<Timestamp>,
        settings: &Settings,
        now: Timestamp,
    ) {
        let live = || gang.live.iter().map(|member| member.id);
        self.idleness = gang.cache.idleness(live());
        let known = std::mem::take(&mut self.faults).into_iter();
        let mut known: HashMap<_, _> = known.map(|own| (own.0.pod.uid.clone(), own)).collect();
        for fault in gang.cache.faults(live()) {
            let lasts_from = if fault.is_fatal {
                now
            } else {
                after(now, settings.fault_grace())
            };
            let before = known.remove(&fault.pod.uid);
            let lasts_from = before.map_or(lasts_from, |(_, time)| time.min(lasts_from));
            self.faults.push((fault, lasts_from));
        }
        for (fault, mut time) in known.into_values() {
            let pod = gang.cache.find(&fault.pod).map(|pod| &gang.cache[pod]);
            if pod.is_some_and(|pod| pod.is_active() || gang.cache.has_succeeded(pod)) {
                continue;
            }
            if pod.is_some_and(PodEntry::finished) {
                time = time.min(now);
            }
            let owes_a_restart = gang.on_device_fault(settings) == OnDeviceFault::RestartGang
                && last_restart < Some(time)
                && gang.live.iter().any(|own| own.bound_at <= Some(time));
            if time <= now && (is_short || owes_a_restart) {
                self.faults.push((fault, time));
            }
        }
        self.faults.sort_by(|a, b| a.0.pod.key.cmp(&b.0.pod.key));
        if self.faults.is_empty() {
            self.obstacle = None;
        }
    }

    pub fn has_faults(&self) -> bool {
        !self.faults.is_empty()
    }

    /// When the first of the faults counts as lasting.
    pub fn lasts_from(&self) -> Option<Timestamp> {
        self.faults.iter().map(|(_, time)| *time).min()
    }

    pub fn lasting(&self, now: Timestamp) -> impl Iterator<Item = &Fault> {
        let lasting = self.faults.iter().filter(move |(_, time)| *time <= now);
        lasting.map(|(fault, _)| fault)
    }

    /// The members on nodes that have a lasting fault.
    pub fn stricken<'a>(&self, gang: &GangView<'a>, now: Timestamp) -> Vec<Member<'a>> {
        let cache = gang.cache;
        let pods = self.lasting(now).filter_map(|own| cache.find(&own.pod));
        let members = pods.map(|id| Member::of(cache, id));
        members.filter(|member| member.is_active()).collect()
    }

    /// The faults in words, the worst first.
    pub fn cause(&self) -> Option<Cause> {
        let mut faults: Vec<&Fault> = self.faults.iter().map(|(fault, _)| fault).collect();
        faults.sort_by_key(|fault| !fault.is_fatal);
        let named = faults.iter().take(FAULTS_NAMED).map(ToString::to_string);
        let rest = faults.len().saturating_sub(FAULTS_NAMED);
        let rest = (rest > 0).then(|| format!("And {rest} more have faults"));
        let message = named.chain(rest).collect::<Vec<_>>().join(". ");
        Some(faults.first()?.reason.because(message))
    }
}

impl<'a> GangView<'a> {
    /// A PodDisruptionBudget that would not let all the `victims` go.
    pub fn forbidding_budget(&self, victims: &[Member]) -> Option<&'a String> {
        let mut budgets = self.cache.budgets(&self.id.key().namespace);
        let forbidding = budgets.find(|(_, budget)| {
            let is_counted =
                |own: &&Member| budget.covers(own) && (own.ready || !budget.lets_unready_go);
            victims.iter().filter(is_counted).count() > budget.allowed
        });
        forbidding.map(|(name, _)| name)
    }

    /// The PodGroup has the last word, and then the pods. The cluster's default is only for pods that would come back.
    pub fn on_device_fault(&self, settings: &Settings) -> OnDeviceFault {
        let stated = self.spec.as_ref().ok().and_then(|own| own.on_device_fault);
        let members = if self.live.is_empty() {
            &self.pending
        } else {
            &self.live
        };
        let wished = || members.iter().filter_map(|own| own.on_device_fault).max();
        let has_owners = members.iter().all(|member| member.owner.is_some());
        let default = has_owners.then_some(settings.on_device_fault);
        stated.or_else(wished).or(default).unwrap_or_default()
    }
}

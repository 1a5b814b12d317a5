//! Which pods have ended by themselves of late. Where room keeps coming free, an eviction can wait.
//!
//! It only delays evictions, so it is not stored.

use std::collections::VecDeque;

use k8s_openapi::jiff::Timestamp;
use rustc_hash::FxHashMap;

use crate::scheduler::cache::queues::{Branch, PoolId};
use crate::scheduler::settings::after;
use crate::timers;

#[derive(Clone, Copy)]
struct End {
    created: Timestamp,
    ended: Timestamp,
}

/// For each branch and resource, the ends that no older pod's end has followed. So both of their times rise.
#[derive(Default)]
pub struct Turnover(FxHashMap<(Branch, PoolId), VecDeque<End>>);

impl Turnover {
    pub fn note_end(&mut self, path: &[Branch], lead: PoolId, created: Timestamp, now: Timestamp) {
        for &branch in path.iter().chain([&Branch::ROOT]) {
            let ends = self.0.entry((branch, lead)).or_default();
            ends.truncate(ends.partition_point(|end| end.created < created));
            ends.drain(
                ..ends.partition_point(|end| {
                    after(end.ended, timers::FAIR_SHARE_PATIENCE.get()) <= now
                }),
            );
            ends.push_back(End {
                created,
                ended: now,
            });
        }
    }

    /// Until this time a gang waits for room to come free at no one's cost.
    pub fn hopes_until(&self, lead: PoolId, waits_since: Timestamp) -> Option<Timestamp> {
        let last = self.0.get(&(Branch::ROOT, lead))?.back()?;
        Some(
            after(waits_since, timers::RECLAIM_PATIENCE.get())
                .min(after(last.ended, timers::TURNOVER.get())),
        )
    }

    /// A branch whose pods are ending comes down to its share by itself, since others go first. Until this time a gang
    /// leaves it to do so. Pods that are younger than the gang's wait do not count, or one CronJob would shield it for ever.
    pub fn shrinks_until(
        &self,
        branch: Branch,
        lead: PoolId,
        waits_since: Timestamp,
    ) -> Option<Timestamp> {
        let ends = self.0.get(&(branch, lead))?;
        let older = ends.partition_point(|end| end.created < waits_since);
        Some(after(
            ends[older.checked_sub(1)?].ended,
            timers::FAIR_SHARE_PATIENCE.get(),
        ))
    }
}

//! What a search for victims is told of the pods that it may take.

use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::RunningGang;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::pod::PodId;
use crate::scheduler::effect::Ground;

#[derive(Clone, Copy, Debug)]
pub struct Victim {
    /// No pod goes where those of a lower tier would be enough.
    pub tier: i32,
    /// What it costs beside the others of its tier.
    pub weight: u64,
}

impl Victim {
    pub const USUAL_WEIGHT: u64 = 256;
    /// A gang of this age is taken to have half as much unsaved work as an old one.
    const MIDDLE_AGE: Duration = Duration::from_mins(30);

    pub fn of_tier(tier: i32) -> Self {
        Self {
            tier,
            weight: Self::USUAL_WEIGHT,
        }
    }

    /// An eviction costs a restart, and the work of so many accelerators since their last checkpoint. It gains little
    /// from a gang that will soon end anyway.
    pub fn of_work(accelerators: u64, gang: &RunningGang, now: Timestamp) -> Self {
        let part = |span: SignedDuration| {
            let seconds = span.as_secs().max(0).unsigned_abs();
            Self::USUAL_WEIGHT * seconds / (seconds + Self::MIDDLE_AGE.as_secs())
        };
        let unsaved = part(now.duration_since(gang.started(now)));
        let left = gang
            .declared_end(now)
            .filter(|end| *end > now)
            .map_or(Self::USUAL_WEIGHT, |end| part(end.duration_since(now)));
        let soon = Self::USUAL_WEIGHT - left;
        Self {
            tier: 0,
            weight: Self::USUAL_WEIGHT
                + 2 * soon
                + accelerators.clamp(1, 64) * (Self::USUAL_WEIGHT / 8 + unsaved / 2),
        }
    }
}

pub trait Eligibility {
    /// `None` for a pod that must stay.
    fn victim(&self, pod: PodId) -> Option<Victim>;

    /// Empty when these victims may all go together. Otherwise the candidates that the next round is to leave alone.
    fn refuse(&self, victims: &[PodId], candidates: &[PodId], round: usize) -> Vec<PodId>;

    fn ground(&self, victims: &[PodId]) -> Ground;
}

/// Every pod below a priority, as in a cluster with no Queues.
pub struct LowerPriority<'a>(pub &'a Cache, pub i32);

impl Eligibility for LowerPriority<'_> {
    fn victim(&self, pod: PodId) -> Option<Victim> {
        let priority = self.0[pod].priority;
        (priority < self.1).then(|| Victim::of_tier(priority))
    }

    fn refuse(&self, _: &[PodId], _: &[PodId], _: usize) -> Vec<PodId> {
        Vec::new()
    }

    fn ground(&self, _: &[PodId]) -> Ground {
        Ground::Priority
    }
}

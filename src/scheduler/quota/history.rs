//! What each branch has borrowed in the past. Use is constant between two changes, so nothing is sampled.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use rustc_hash::FxHashMap;

use super::share::borrowed_now;
use super::turnover::Turnover;
use crate::api::names::resource::GPU;
use crate::api::queue::History;
use crate::model::charge;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::queues::{Branch, Holding, QueueId};

/// An average in which older values count less.
#[derive(Clone, Copy)]
struct Average {
    value: f64,
    at: Timestamp,
    /// What has been borrowed since then.
    current: u64,
}

/// GPU-seconds, which go on growing at a rate.
#[derive(Clone, Copy, Debug, Default)]
pub struct Meter {
    total: f64,
    at: Timestamp,
    gpus: f64,
}

fn seconds_between(earlier: Timestamp, later: Timestamp) -> f64 {
    later.duration_since(earlier).as_secs_f64().max(0.0)
}

impl Meter {
    pub fn read(&self, now: Timestamp) -> f64 {
        self.total + self.gpus * seconds_between(self.at, now)
    }
}

#[derive(Default)]
pub struct UsageHistory {
    half_life: Duration,
    averages: FxHashMap<Branch, BTreeMap<String, Average>>,
    meters: FxHashMap<Branch, Meter>,
    pub turnover: Turnover,
}

#[allow(
    clippy::cast_precision_loss,
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "an average of amounts, which only orders the queues"
)]
impl UsageHistory {
    pub fn new(half_life: Duration) -> Self {
        Self {
            half_life,
            ..Self::default()
        }
    }

    fn value(&self, average: &Average, now: Timestamp) -> f64 {
        if self.half_life.is_zero() {
            return 0.0;
        }
        let kept = 0.5_f64.powf(seconds_between(average.at, now) / self.half_life.as_secs_f64());
        average.value * kept + average.current as f64 * (1.0 - kept)
    }

    pub fn average(&self, branch: Branch, resource: &str, now: Timestamp) -> u64 {
        let average = self.averages.get(&branch).and_then(|own| own.get(resource));
        average.map_or(0, |average| self.value(average, now) as u64)
    }

    pub fn meter(&self, branch: Branch) -> Meter {
        self.meters.get(&branch).copied().unwrap_or_default()
    }

    /// Takes in what the queue and its ancestors use from now on.
    pub fn follow(&mut self, cache: &Cache, queue: QueueId, now: Timestamp) {
        let tree = cache.queue_tree();
        for &branch in &tree[queue].path {
            for lead in tree.leads() {
                let resource = &tree[lead].resource;
                self.set(branch, resource, borrowed_now(cache, branch, lead), now);
                if resource == GPU {
                    let used = cache.ledger().used(branch, lead);
                    let bound = used.of(&[Holding::Running, Holding::Leaving]);
                    let meter = self.meters.entry(branch).or_default();
                    *meter = Meter {
                        total: meter.read(now),
                        at: now,
                        gpus: charge::number(GPU, bound),
                    };
                }
            }
        }
    }

    fn set(&mut self, branch: Branch, resource: &str, current: u64, now: Timestamp) {
        let known = self.averages.get(&branch).and_then(|own| own.get(resource));
        if known.map_or(0, |known| known.current) != current {
            let value = known.map_or(0.0, |known| self.value(known, now));
            let average = Average {
                value,
                at: now,
                current,
            };
            self.averages
                .entry(branch)
                .or_default()
                .insert(resource.into(), average);
        }
    }

    /// Forgets the queues that have gone, and takes over what the last leader stored of the others. That was written
    /// when their use last changed, so it has been the same since.
    pub fn follow_tree(&mut self, cache: &Cache, now: Timestamp) {
        let tree = cache.queue_tree();
        let exists = |branch: &Branch| {
            let (Branch::Own(id) | Branch::Whole(id)) = *branch;
            id == QueueId::IMPLICIT || cache.queue_object(id).is_some()
        };
        self.averages.retain(|branch, _| exists(branch));
        self.meters.retain(|branch, _| exists(branch));
        self.turnover = Turnover::default();
        for id in tree.queues() {
            let status = cache.queue_object(id).and_then(|own| own.status.as_ref());
            let Some(stored) = status.and_then(|status| status.history.as_ref()) else {
                continue;
            };
            let averages = tree.leads().filter_map(|lead| {
                let resource = &tree[lead].resource;
                let average = Average {
                    value: charge::of_figure(resource, stored.borrowed.get(resource)?) as f64,
                    at: stored.at.0.min(now),
                    current: borrowed_now(cache, Branch::Whole(id), lead),
                };
                Some((resource.clone(), average))
            });
            self.averages
                .entry(Branch::Whole(id))
                .or_insert_with(|| averages.collect());
        }
        for id in tree.queues().into_iter().chain([QueueId::IMPLICIT]) {
            self.follow(cache, id, now);
        }
    }

    /// `None` for a queue that has never borrowed.
    pub fn to_store(&self, queue: QueueId, now: Timestamp) -> Option<History> {
        let at = Timestamp::from_second(now.as_second()).ok()?;
        let averages = self.averages.get(&Branch::Whole(queue))?.iter();
        let borrowed = averages.map(|(resource, average)| {
            let amount = self.value(average, at) as u64;
            (resource.clone(), charge::figure(resource, amount))
        });
        Some(History {
            at: Time(at),
            borrowed: borrowed.collect(),
        })
    }
}

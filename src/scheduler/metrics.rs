//! The operator's metrics.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric as Series, Registry};

use super::quota::metrics::QueueMetrics;
use crate::api::key::Key;
use crate::api::metrics::{self as names, Metric};
use crate::client::Error;

/// A counter with a fixed set of labels.
#[derive(Clone)]
pub struct Counters {
    labels: &'static [&'static str],
    family: Family<Vec<(&'static str, String)>, Counter>,
}

impl Counters {
    pub fn add(&self, values: &[&str], amount: usize) {
        let labels = self
            .labels
            .iter()
            .copied()
            .zip(values.iter().map(|&value| value.into()))
            .collect();
        self.family.get_or_create(&labels).inc_by(amount as u64);
    }
}

pub struct Metrics {
    pub leader: Gauge,
    pub waiting_gangs: Gauge,
    pub waiting_pods: Gauge,
    pub queue_wait: Histogram,
    pub plan_duration: Histogram,
    pub bind_duration: Histogram,
    pub bindings: Counters,
    pub preemptions: Counter,
    pub evictions: Counters,
    pub faulty_gangs: Gauge,
    pub recovering_gangs: Gauge,
    idle_devices: Family<Vec<(&'static str, String)>, Gauge>,
    pub reconciles: Counters,
    pub domain_formation: Histogram,
    pub degraded_domains: Gauge,
    pub pending_keepers: Gauge,
    pub queues: QueueMetrics,
}

pub fn set(gauge: &Gauge, count: usize) {
    gauge.set(count.try_into().unwrap_or(i64::MAX));
}

fn add<T: Series + Clone>(registry: &mut Registry, metric: Metric, series: T) -> T {
    registry.register(metric.name, metric.help, series.clone());
    series
}

/// The `known` series start at zero, so that a rate sees their first step.
fn counters(registry: &mut Registry, metric: Metric, known: &[&str]) -> Counters {
    let counters = Counters {
        labels: metric.labels,
        family: add(registry, metric, Family::default()),
    };
    for value in known {
        counters.add(&[value], 0);
    }
    counters
}

impl Metrics {
    /// Counts one pass over an object, and logs it if it failed.
    pub fn count_reconcile(&self, kind: &str, key: &Key, error: Option<&Error>) {
        let result = match error {
            None => "ok",
            // The cache was behind. The watch event that is on its way starts another pass.
            Some(error) if error.is_conflict() || error.is_not_found() => "stale",
            Some(error) => {
                tracing::warn!("reconciling {kind} {key}: {error}");
                "error"
            }
        };
        self.reconciles.add(&[kind, result], 1);
    }

    /// Only an idle gang has a series.
    pub fn set_idle_devices(&self, gang: &Key, devices: Option<usize>) {
        let values = [gang.namespace.clone(), gang.name.clone()];
        let labels = names::GANG_IDLE_DEVICES.labels.iter().copied();
        let labels = labels.zip(values).collect();
        match devices {
            Some(devices) => set(&self.idle_devices.get_or_create(&labels), devices),
            None => _ = self.idle_devices.remove(&labels),
        }
    }

    pub fn register(registry: &mut Registry) -> Self {
        let seconds = |least, factor| Histogram::new(exponential_buckets(least, factor, 12));
        Self {
            leader: add(registry, names::LEADER, Gauge::default()),
            waiting_gangs: add(registry, names::WAITING_GANGS, Gauge::default()),
            waiting_pods: add(registry, names::WAITING_PODS, Gauge::default()),
            queue_wait: add(registry, names::QUEUE_WAIT, seconds(1.0, 3.0)),
            plan_duration: add(registry, names::PLAN_DURATION, seconds(0.0001, 3.0)),
            bind_duration: add(registry, names::BIND_DURATION, seconds(0.005, 2.5)),
            bindings: counters(registry, names::BINDINGS, &["ok", "error"]),
            preemptions: add(registry, names::PREEMPTIONS, Counter::default()),
            evictions: counters(
                registry,
                names::EVICTIONS,
                &[
                    "preemption",
                    "reclaim",
                    "backfill",
                    "consolidation",
                    "rollback",
                    "recovery",
                ],
            ),
            faulty_gangs: add(registry, names::FAULTY_GANGS, Gauge::default()),
            recovering_gangs: add(registry, names::RECOVERING_GANGS, Gauge::default()),
            idle_devices: add(registry, names::GANG_IDLE_DEVICES, Family::default()),
            reconciles: counters(registry, names::RECONCILES, &[]),
            domain_formation: add(registry, names::DOMAIN_FORMATION, seconds(0.125, 2.0)),
            degraded_domains: add(registry, names::DEGRADED_DOMAINS, Gauge::default()),
            pending_keepers: add(registry, names::PENDING_KEEPERS, Gauge::default()),
            queues: QueueMetrics::register(registry),
        }
    }
}

//! The metrics by queue. They are read from the core's last report, so a queue that has gone leaves no series behind.

use std::fmt;
use std::sync::Arc;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::registry::Registry;

use super::report::{QueueReport, Row};
use crate::api::metrics as names;
use crate::api::workload::format_pairs;
use crate::model::charge;
use crate::telemetry::encode_series;

#[derive(Clone, Debug, Default)]
pub struct QueueMetrics(Arc<Mutex<Arc<[QueueReport]>>>);

impl QueueMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        registry.register_collector(Box::new(metrics.clone()));
        metrics
    }

    pub fn set(&self, reports: Arc<[QueueReport]>) {
        *self.0.lock() = reports;
    }
}

fn by_entry(reports: &[QueueReport], amount: fn(&Row) -> Option<u64>) -> Vec<(Vec<String>, f64)> {
    let rows = reports
        .iter()
        .flat_map(|report| report.rows.iter().map(move |row| (report, row)));
    let series = rows.filter_map(|(report, row)| {
        let (resource, nodes) = (&row.pool.resource, format_pairs(&row.pool.selector));
        let labels = vec![report.name.clone(), resource.clone(), nodes];
        Some((labels, charge::number(resource, amount(row)?)))
    });
    // Two entries may count the same pool.
    series.unique_by(|(labels, _)| labels.clone()).collect()
}

impl Collector for QueueMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (reports, now) = (Arc::clone(&self.0.lock()), Timestamp::now());
        let by_queue = |value: &dyn Fn(&QueueReport) -> f64| {
            let each = reports
                .iter()
                .map(|own| (vec![own.name.clone()], value(own)));
            each.collect_vec()
        };
        let waited = |since| now.duration_since(since).as_secs_f64().max(0.0);
        for (metric, rows) in [
            (names::QUEUE_USED, by_entry(&reports, |row| Some(row.used))),
            (
                names::QUEUE_GUARANTEED,
                by_entry(&reports, |row| row.guaranteed),
            ),
            (names::QUEUE_LIMIT, by_entry(&reports, |row| row.limit)),
            (
                names::QUEUE_BORROWED,
                by_entry(&reports, |row| Some(row.borrowed)),
            ),
            (
                names::QUEUE_WAITING,
                by_entry(&reports, |row| Some(row.waiting)),
            ),
            (
                names::QUEUE_WAITING_GANGS,
                by_queue(&|own| own.waiting.into()),
            ),
            (
                names::QUEUE_UNSERVED_GANGS,
                by_queue(&|own| own.unserved.into()),
            ),
            (
                names::QUEUE_OLDEST_WAIT,
                by_queue(&|own| own.oldest_wait.map_or(0.0, waited)),
            ),
            (
                names::QUEUE_GPU_SECONDS,
                by_queue(&|own| own.gpu_seconds.read(now)),
            ),
            (
                names::QUEUE_READY,
                by_queue(&|own| own.fault.is_none().into()),
            ),
        ] {
            encode_series(&mut encoder, metric, rows)?;
        }
        Ok(())
    }
}

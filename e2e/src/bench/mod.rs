//! `make bench`.

mod agent;
mod backlog;
mod claims;
mod core;
mod domains;
mod events;
mod fleet;
mod frameworks;
mod large;
pub mod mig;
pub mod packing;
mod planner;
mod plot;
mod production;
mod queue;
mod queues;
pub mod recovery;
pub mod replay;
mod throughput;
mod top;
pub mod trace;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

use crate::rig::built;
use crate::rig::kube::{Kube, sum};
use crate::rig::process::Process;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Part {
    Agent,
    Domains,
    Throughput,
    Claims,
    Frameworks,
    Scale,
    Production,
    Queue,
    Queues,
    Trace,
    Events,
    Planner,
    Large,
    Packing,
    Mig,
    Top,
}

pub fn run(dir: &Path, parts: &[Part], rounds: usize) -> Result<()> {
    let all = <Part as clap::ValueEnum>::value_variants();
    all.iter()
        .filter(|part| parts.is_empty() || parts.contains(part))
        .try_for_each(|part| match part {
            Part::Agent => agent::run(&dir.join("agent")),
            Part::Domains => domains::run(dir),
            Part::Throughput => throughput::compare(dir, rounds),
            Part::Claims => claims::compare(dir, rounds),
            Part::Frameworks => frameworks::compare(dir, rounds),
            Part::Scale => throughput::scale(dir, rounds),
            Part::Queue => queue::run(&dir.join("queue")),
            Part::Queues => queues::compare(dir, rounds),
            Part::Trace => trace::run(),
            Part::Production => production::run(dir, rounds),
            Part::Events => events::run(&dir.join("events"), rounds),
            Part::Planner => planner::run(rounds),
            Part::Large => large::run(rounds),
            Part::Packing => packing::run(),
            Part::Mig => mig::run(),
            Part::Top => top::run(&dir.join("top")),
        })
}

/// A part's size. `OARLOCK_E2E_SHRINK=10` divides it by ten, to try the part out.
fn sized(full: u32) -> u32 {
    let divisor = std::env::var("OARLOCK_E2E_SHRINK").ok();
    full / divisor
        .and_then(|text| text.parse().ok())
        .unwrap_or(1)
        .max(1)
}

fn baselines() -> Result<PathBuf> {
    let path = built("oarlock")?.with_file_name("examples/baselines");
    ensure!(
        path.exists(),
        "{} is not built: run `make bench`",
        path.display()
    );
    Ok(path)
}

fn read_csv<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let rows = csv::Reader::from_path(path).and_then(|mut reader| reader.deserialize().collect());
    rows.with_context(|| format!("cannot read {}", path.display()))
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

fn mebibytes(process: &Process, field: &str) -> Result<f64> {
    Ok(f64::from(process.kibibytes(field)?) / 1024.0)
}

fn cpu_seconds(process: &Process) -> Result<f64> {
    let threads = std::fs::read_dir(format!("/proc/{}/task", process.id()))?.flatten();
    let nanos = threads.filter_map(|thread| {
        std::fs::read_to_string(thread.path().join("schedstat"))
            .ok()?
            .split(' ')
            .next()?
            .parse::<f64>()
            .ok()
    });
    Ok(nanos.sum::<f64>() / 1e9)
}

/// The API server's own counts, of the series that have these parts.
#[derive(Clone, Copy)]
struct Traffic {
    writes: f64,
    /// For each of the two kinds in a domain: the events sent, those encoded, and the bytes encoded.
    watched: [[f64; 3]; 2],
}

impl Traffic {
    fn of(kube: &Kube, parts: &[&str]) -> Result<Self> {
        let page = kube.raw("/metrics")?;
        let verbs =
            ["POST", "PUT", "PATCH", "APPLY", "DELETE"].map(|verb| format!("verb=\"{verb}\""));
        let requests = |verb: &str, more: &[&str]| {
            sum(
                &page,
                "apiserver_request_total",
                &[parts, more, &[verb]].concat(),
            )
        };
        let writes = verbs
            .iter()
            .map(|verb| requests(verb, &[]) - requests(verb, &["resource=\"leases\""]))
            .sum();
        let watched = ["computedomains", "nodedevices"].map(|plural| {
            ["total", "sizes_count", "sizes_sum"].map(|figure| {
                sum(
                    &page,
                    &format!("apiserver_watch_events_{figure}"),
                    &[plural],
                )
            })
        });
        Ok(Self { writes, watched })
    }

    fn since(self, earlier: Self) -> Self {
        let watched = [0, 1].map(|kind| {
            [0, 1, 2].map(|figure| self.watched[kind][figure] - earlier.watched[kind][figure])
        });
        Self {
            writes: self.writes - earlier.writes,
            watched,
        }
    }

    /// The API server sizes an event once, however many watch it.
    fn watch_bytes(self) -> f64 {
        self.watched
            .iter()
            .map(|[sent, encoded, bytes]| sent * bytes / encoded.max(1.0))
            .sum()
    }
}

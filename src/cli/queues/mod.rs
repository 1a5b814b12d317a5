//! `oarlock queues`.

pub mod published;

use std::collections::HashMap;

use anyhow::ensure;
use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

use super::connection::{Connection, Schedulers};
use super::output::{Output, Page, span};
use super::view::{View, describe_unseen, if_allowed};
use crate::api::condition::Reason;
use crate::api::key::Key;
use crate::api::names::resource::GPU;
use crate::model::{Labels, charge};
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::pod::PodId;
use crate::scheduler::cache::queues::{Branch, Pool, QueueId};
use crate::scheduler::ingest::Extent;
use crate::scheduler::offline::{self, RunningGang};
use crate::scheduler::order::GangId;
use crate::scheduler::quota::report::{self, QueueReport, Row};
use crate::scheduler::quota::{UsageHistory, WaitingGangs};

/// How many running and how many waiting gangs of each queue the text shows.
const SHOWN: usize = 10;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Show only this queue and those below it.
    queue: Option<String>,
    #[command(flatten)]
    schedulers: Schedulers,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Overview {
    /// Each before those below it.
    queues: Vec<Queue>,
    /// The gangs whose queue is missing, closed to them or not ready.
    refused: Vec<Gang>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unseen: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct Queue {
    /// Empty for the gangs that are in no Queue.
    name: String,
    parent: Option<String>,
    #[serde(skip)]
    depth: usize,
    /// Absent where the user may not read the Queue.
    weight: Option<u32>,
    /// Why it is not ready.
    problem: Option<String>,
    /// With what is below it.
    quota: Vec<Quota>,
    running: Vec<Gang>,
    /// In order.
    waiting: Vec<Gang>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Quota {
    resource: String,
    node_selector: Labels,
    used: f64,
    guaranteed: Option<f64>,
    limit: Option<f64>,
    borrowed: f64,
    waiting: f64,
    /// The same for a person, with the pool first.
    #[serde(skip)]
    cells: [String; 6],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Gang {
    kind: &'static str,
    namespace: String,
    name: String,
    priority: i32,
    pods: usize,
    gpus: f64,
    /// When it started, or took its place in the queue.
    since: Timestamp,
    expected_start: Option<Timestamp>,
    /// Why it waits.
    reason: Option<String>,
    message: Option<String>,
}

pub async fn run(options: Options, connection: Connection) -> anyhow::Result<bool> {
    // A snapshot would take a missing CRD or permission for a cluster with no Queues.
    let (objects, names) = (
        if_allowed(published::list(&connection.client).await)?,
        options.schedulers.names,
    );
    let view = match objects {
        Some(_) => View::read(&connection, names, Extent::Everything).await?,
        None => View::narrow(&connection, names).await?,
    };
    let (top, now) = (options.queue.as_deref(), Timestamp::now());
    if let Some((name, objects)) = top.zip(objects.as_ref()) {
        ensure!(
            objects.iter().any(|own| own.name_any() == name),
            "there is no Queue {name}"
        );
    }
    let mut overview = if view.is_narrow {
        published::overview(&view, objects.as_deref(), top, now)
    } else {
        let top = top.and_then(|name| view.cache.queue_tree().find(name));
        survey(&view.cache, top.unwrap_or(QueueId::IMPLICIT), now)
    };
    let queues = overview.queues.iter_mut();
    let lists = queues.flat_map(|own| [&mut own.running, &mut own.waiting]);
    for gangs in lists.chain([&mut overview.refused]) {
        gangs.retain(|gang| connection.covers(&gang.namespace));
    }
    options
        .output
        .print(&overview, |overview, page| describe(overview, page, now))?;
    Ok(true)
}

fn survey(cache: &Cache, top: QueueId, now: Timestamp) -> Overview {
    let (tree, (waiting, set_aside)) = (cache.queue_tree(), offline::waiting_gangs(cache));
    let mut running: HashMap<QueueId, Vec<Gang>> = HashMap::new();
    for own in RunningGang::all(cache) {
        let first = &cache[own.pods[0]];
        if !cache.is_permanent(first) {
            let id = own
                .id
                .clone()
                .unwrap_or_else(|| GangId::Pod(first.key.clone()));
            let gang = Gang::of(cache, &id, &own.pods, own.started(now));
            running.entry(own.terms.queue).or_default().push(gang);
        }
    }
    let is_everything = top == QueueId::IMPLICIT;
    let reports = report::reports(cache, &waiting, &UsageHistory::default()).into_iter();
    let below =
        reports.filter(|own| is_everything || tree[own.id].path.contains(&Branch::Whole(top)));
    let queues = below.map(|own| {
        Queue::of(
            cache,
            &own,
            running.remove(&own.id).unwrap_or_default(),
            &waiting,
        )
    });

    let refusals = [
        Reason::QueueMissing,
        Reason::QueueClosed,
        Reason::QueueNotReady,
    ];
    let refused = set_aside
        .into_iter()
        .filter(|(_, cause)| is_everything && refusals.contains(&cause.reason));
    let refused = refused.map(|(id, cause)| {
        let created = cache.members(&id).map(|pod| cache[pod].created).min();
        Gang {
            reason: Some(cause.reason.name()),
            message: Some(cause.message),
            ..Gang::waiting(cache, &id, created.unwrap_or(now))
        }
    });
    Overview {
        queues: queues.collect(),
        refused: refused.collect(),
        unseen: Vec::new(),
    }
}

impl Queue {
    fn of(
        cache: &Cache,
        report: &QueueReport,
        mut running: Vec<Gang>,
        waiting: &WaitingGangs,
    ) -> Self {
        let (tree, own) = (cache.queue_tree(), &cache.queue_tree()[report.id]);
        // Most pods of a cluster are in no Queue, and use no GPU.
        running.retain(|gang| report.id != QueueId::IMPLICIT || gang.gpus > 0.0);
        running.sort_by(|a, b| {
            b.gpus
                .total_cmp(&a.gpus)
                .then((a.since, &a.name).cmp(&(b.since, &b.name)))
        });
        let waiting = waiting.in_queue(report.id);
        let quota = |row: &Row| {
            Quota::of(
                &row.pool,
                row.used,
                row.guaranteed,
                row.limit,
                row.borrowed,
                row.waiting,
            )
        };
        Self {
            name: report.name.clone(),
            parent: Some(tree[own.parent].name.clone()).filter(|name| !name.is_empty()),
            depth: own.path.len().saturating_sub(2),
            weight: Some(own.weight),
            problem: report
                .fault
                .as_ref()
                .map(|cause| format!("{}: {}", cause.reason.name(), cause.message)),
            quota: report.rows.iter().map(quota).collect(),
            running,
            waiting: waiting
                .map(|(order, _)| Gang::waiting(cache, &order.gang, order.queued_at))
                .collect(),
        }
    }

    fn title(&self) -> &str {
        if self.name.is_empty() {
            "(no queue)"
        } else {
            &self.name
        }
    }
}

impl Quota {
    /// The amounts are in the quota's units.
    fn of(
        pool: &Pool,
        used: u64,
        guaranteed: Option<u64>,
        limit: Option<u64>,
        borrowed: u64,
        waiting: u64,
    ) -> Self {
        let number = |amount| charge::number(&pool.resource, amount);
        let show = |amount: Option<u64>| {
            amount.map_or("-".into(), |own| charge::show(&pool.resource, own))
        };
        Self {
            resource: pool.resource.clone(),
            node_selector: pool.selector.clone(),
            used: number(used),
            guaranteed: guaranteed.map(number),
            limit: limit.map(number),
            borrowed: number(borrowed),
            waiting: number(waiting),
            cells: [
                pool.to_string(),
                show(Some(used)),
                show(guaranteed),
                show(limit),
                show(Some(borrowed)),
                show(Some(waiting)),
            ],
        }
    }
}

impl Gang {
    fn of(cache: &Cache, id: &GangId, pods: &[PodId], since: Timestamp) -> Self {
        let (tree, Key { namespace, name }) = (cache.queue_tree(), id.key().clone());
        let all_gpus = tree.leads().find(|lead| tree[*lead].resource == GPU);
        let gpus = pods.iter().map(|&pod| {
            let charged = cache
                .node_of(&cache[pod])
                .and_then(|node| cache.ledger().charge(node, pod));
            match charged.zip(all_gpus) {
                Some((charged, pool)) => charged.amount(pool),
                None => cache.least_charge(GPU, &cache[pod]),
            }
        });
        Self {
            kind: if matches!(id, GangId::Group(_)) {
                "PodGroup"
            } else {
                "Pod"
            },
            namespace,
            name,
            priority: pods
                .iter()
                .map(|pod| cache[*pod].priority)
                .max()
                .unwrap_or(0),
            pods: pods.len(),
            gpus: (charge::number(GPU, gpus.fold(0, u64::saturating_add)) * 1000.0).round()
                / 1000.0,
            since,
            expected_start: None,
            reason: None,
            message: None,
        }
    }

    fn waiting(cache: &Cache, id: &GangId, since: Timestamp) -> Self {
        let is_waiting = |pod: &PodId| cache[*pod].unbound.is_some() && cache[*pod].is_active();
        let pods = cache.members(id).filter(is_waiting).collect_vec();
        let told = pods
            .iter()
            .find_map(|pod| Some(&cache[*pod].unbound.as_ref()?.report));
        Self {
            expected_start: offline::expected_start(cache, id),
            reason: told.and_then(|own| own.reason.clone()),
            message: told.and_then(|own| own.message.clone()),
            ..Self::of(cache, id, &pods, since)
        }
    }

    fn cells(&self, now: Timestamp) -> [String; 5] {
        [
            format!("{}/{}", self.namespace, self.name),
            self.priority.to_string(),
            self.pods.to_string(),
            self.gpus.to_string(),
            span(self.since, now),
        ]
    }
}

fn describe(overview: &Overview, page: &mut Page, now: Timestamp) {
    if overview.queues.is_empty() {
        page.say(
            if overview.unseen.iter().any(|own| own == published::QUEUES) {
                "No PodGroup here runs or waits in a Queue."
            } else {
                "There are no Queues, so all gangs wait in one line. `oarlock status` lists them."
            },
        );
    } else {
        let rows = tree_rows(&overview.queues);
        if !rows.is_empty() {
            page.table(TREE_COLUMNS, rows);
        }
        describe_gangs(&overview.queues, page, now);
    }
    let problems = overview.queues.iter().filter_map(|own| {
        Some(format!(
            "The Queue {} is not ready. {}",
            own.name,
            own.problem.as_ref()?
        ))
    });
    let refused = overview.refused.iter().map(|own| {
        format!(
            "{}/{} waits: {}",
            own.namespace,
            own.name,
            own.message.as_deref().unwrap_or_default()
        )
    });
    for (at, line) in problems.chain(refused).enumerate() {
        if at == 0 {
            page.gap();
        }
        page.say(line);
    }
    describe_unseen(&overview.unseen, page);
}

pub const TREE_COLUMNS: [&str; 8] = [
    "QUEUE",
    "WEIGHT",
    "RESOURCE",
    "USED",
    "GUARANTEED",
    "LIMIT",
    "BORROWED",
    "WAITING",
];

pub fn tree_rows(queues: &[Queue]) -> Vec<[String; 8]> {
    let rows = queues.iter().flat_map(|queue| {
        queue.quota.iter().enumerate().map(move |(at, quota)| {
            let [pool, used, guaranteed, limit, borrowed, waiting] = quota.cells.clone();
            let [name, weight] = match at {
                0 => [
                    "  ".repeat(queue.depth) + queue.title(),
                    queue.weight.map(|own| own.to_string()).unwrap_or_default(),
                ],
                _ => Default::default(),
            };
            [
                name, weight, pool, used, guaranteed, limit, borrowed, waiting,
            ]
        })
    });
    rows.collect()
}

fn describe_gangs(queues: &[Queue], page: &mut Page, now: Timestamp) {
    let most = if page.wide { usize::MAX } else { SHOWN };
    let (mut running, mut waiting, mut left_out) = (Vec::new(), Vec::new(), 0);
    for queue in queues {
        left_out +=
            queue.running.len().saturating_sub(most) + queue.waiting.len().saturating_sub(most);
        for gang in queue.running.iter().take(most) {
            let [name, priority, pods, gpus, age] = gang.cells(now);
            running.push([name, queue.title().into(), priority, pods, gpus, age]);
        }
        for gang in queue.waiting.iter().take(most) {
            let [name, priority, pods, gpus, age] = gang.cells(now);
            let start = gang
                .expected_start
                .map_or("-".into(), |time| span(now, time));
            let reason = gang.reason.clone().unwrap_or_default();
            waiting.push([
                name,
                queue.title().into(),
                priority,
                pods,
                gpus,
                age,
                start,
                reason,
            ]);
        }
    }
    if !running.is_empty() {
        page.gap();
        page.table(
            ["RUNNING", "QUEUE", "PRIORITY", "PODS", "GPUS", "AGE"],
            running,
        );
    }
    if !waiting.is_empty() {
        page.gap();
        page.table(
            [
                "WAITING, IN ORDER",
                "QUEUE",
                "PRIORITY",
                "PODS",
                "GPUS",
                "AGE",
                "STARTS IN",
                "REASON",
            ],
            waiting,
        );
    }
    if left_out > 0 {
        page.say(format!("-o wide shows {left_out} more."));
    }
}

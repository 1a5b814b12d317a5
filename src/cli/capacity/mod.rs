//! `oarlock capacity`.

mod companions;
mod fields;
mod fill;
mod spark;
mod template;
mod train_job;
mod unit;
mod workload;

use std::path::PathBuf;

use anyhow::ensure;
use itertools::Itertools;
use serde::Serialize;

use self::unit::Unit;
use self::workload::{KINDS, Workload};
use super::connection::{self, Connection};
use super::manifest;
use super::output::{Output, Page, counted, percent};
use crate::api::key::Key;
use crate::model::list_of;
use crate::scheduler::cache::Cache;
use crate::scheduler::ingest::{self, Extent};

/// Nodes beyond this many are listed only by `-o wide`.
const ROWS: usize = 50;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A manifest, or - for standard input. Each of its workloads is counted by itself, unless several are one gang.
    #[arg(
        short,
        long,
        env = "OARLOCK_FILENAME",
        required = true,
        value_name = "FILE"
    )]
    filename: Vec<PathBuf>,
    /// Exit with 1 when no copy of some workload fits, or a TrainJob or a SparkApplication cannot be counted.
    #[arg(long, env = "OARLOCK_EXIT_CODE")]
    exit_code: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Report {
    workloads: Vec<Count>,
    skipped: Vec<Skipped>,
}

#[derive(Serialize)]
struct Skipped {
    kind: String,
    name: String,
    reason: String,
}

impl Skipped {
    fn new(document: &manifest::Document, reason: &str) -> Self {
        Self {
            kind: document.kind().into(),
            name: document.name().into(),
            reason: reason.into(),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Count {
    kind: String,
    name: String,
    pods_per_copy: u32,
    copies: u64,
    pods: u64,
    notes: Vec<String>,
    nodes: Vec<NodeCount>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NodeCount {
    name: String,
    pods: u64,
    /// The resource that runs out first, or else the rule that keeps more pods away.
    limited_by: String,
    usage: f64,
    /// The part of the node that one pod takes.
    share: f64,
}

pub async fn run(options: Options, connection: &connection::Options) -> anyhow::Result<bool> {
    let documents = options
        .filename
        .iter()
        .map(|file| manifest::read(file))
        .collect::<anyhow::Result<Vec<_>>>()?;
    let documents: Vec<_> = documents.into_iter().flatten().collect();
    // A mistake in the file is named before any cluster is asked.
    let (mut workloads, mut others) = (Vec::new(), Vec::new());
    for document in documents
        .iter()
        .filter(|document| !has_no_template(document))
    {
        match Workload::of(document)? {
            Some(workload) => workloads.push(workload),
            None => others.push(document),
        }
    }
    let indirect = documents
        .iter()
        .filter(|document| has_no_template(document))
        .collect_vec();
    let files = list_of(options.filename.iter().map(|file| file.display()));
    let kinds = list_of(
        others
            .iter()
            .map(|document| &document.value["kind"])
            .unique(),
    );
    ensure!(
        !workloads.is_empty() || !indirect.is_empty(),
        "{files} has no {KINDS}{}{kinds}",
        if kinds.is_empty() { "" } else { ", only " }
    );

    let connection = connection.open().await?;
    let (mut cache, _) =
        ingest::snapshot(&connection.client, Vec::new(), Extent::Everything).await?;
    let is_reserved = cache.groups().any(|(_, group)| {
        group
            .status
            .as_ref()
            .is_some_and(|status| status.reservation.is_some())
    });
    let (job_sets, mut skipped) = as_job_sets(&indirect, &documents, &connection).await;
    for set in &job_sets {
        match Workload::of(set)? {
            Some(workload) => workloads.push(workload),
            None => others.push(set),
        }
    }
    ensure!(
        !workloads.is_empty(),
        "{files} has nothing to count: {}",
        list_of(
            skipped
                .iter()
                .map(|job| format!("for {} {}, {}", job.kind, job.name, job.reason))
        )
    );
    let has_counted_all = skipped.is_empty();
    for document in others {
        if !companions::add(
            &mut cache,
            &Key::new(&namespace(document, &connection), document.name()),
            document,
        )? {
            skipped.push(Skipped::new(
                document,
                "it makes no pods that Oarlock can count",
            ));
        }
    }

    let units = units(workloads, &documents, &cache, &connection).await?;
    let mut workloads = units
        .into_iter()
        .map(|unit| fill::count(&mut cache, unit))
        .collect_vec();
    for count in workloads.iter_mut().filter(|_| is_reserved) {
        count
            .notes
            .push("some of this room is reserved for a gang that waits".into());
    }
    let report = Report { workloads, skipped };
    options.output.print(&report, describe)?;
    Ok(!options.exit_code
        || (has_counted_all && report.workloads.iter().all(|count| count.copies > 0)))
}

async fn as_job_sets(
    indirect: &[&manifest::Document],
    documents: &[manifest::Document],
    connection: &Connection,
) -> (Vec<manifest::Document>, Vec<Skipped>) {
    let (mut skipped, mut job_sets) = (Vec::new(), Vec::new());
    for job in indirect {
        let set = match job.kind() {
            "TrainJob" => {
                train_job::as_job_set(
                    job,
                    &namespace(job, connection),
                    documents,
                    &connection.client,
                )
                .await
            }
            _ => spark::as_job_set(job),
        };
        match set {
            Ok(set) => job_sets.push(set),
            Err(reason) => skipped.push(Skipped::new(job, &reason)),
        }
    }
    (job_sets, skipped)
}

fn has_no_template(document: &manifest::Document) -> bool {
    ["TrainJob", "SparkApplication"].contains(&document.kind())
}

fn namespace(document: &manifest::Document, connection: &Connection) -> String {
    let own = document.value["metadata"]["namespace"]
        .as_str()
        .filter(|_| connection.namespace.is_none());
    own.unwrap_or(connection.workload_namespace()).to_owned()
}

async fn units(
    workloads: Vec<Workload<'_>>,
    documents: &[manifest::Document],
    cache: &Cache,
    connection: &Connection,
) -> anyhow::Result<Vec<Unit>> {
    let quotas = documents
        .iter()
        .filter(|document| document.kind() == "ResourceQuota");
    let (quotas, mut units) = (
        quotas.map(manifest::Document::name).collect_vec(),
        Vec::new(),
    );
    for (number, workload) in workloads.into_iter().enumerate() {
        let mut admitted = Vec::new();
        for template in &workload.templates {
            admitted.push(
                template
                    .admitted(
                        &connection.client,
                        &namespace(workload.document, connection),
                    )
                    .await?,
            );
        }
        let mut unit = Unit::of(number, workload, &admitted, &quotas);
        unit.leave_missing_volcano_groups(cache);
        unit.join(&mut units);
    }
    Ok(units)
}

fn describe(report: &Report, page: &mut Page) {
    for count in &report.workloads {
        let fit = counted(count.copies, "more copy fits", "more copies fit");
        let pods = format!(
            ", of {} pods each; {} in all",
            count.pods_per_copy,
            counted(count.pods, "pod", "pods")
        );
        page.gap();
        page.say(format!(
            "{} {}: {fit}{}",
            count.kind,
            count.name,
            if count.pods_per_copy == 1 { "" } else { &pods }
        ));
        count
            .notes
            .iter()
            .for_each(|note| page.say(format!("Note: {note}")));
        let shown =
            &count.nodes[..count
                .nodes
                .len()
                .min(if page.wide { usize::MAX } else { ROWS })];
        let rows = shown.iter().map(|n| {
            [
                n.name.clone(),
                n.pods.to_string(),
                n.limited_by.clone(),
                percent(n.usage),
                percent(n.share),
            ]
        });
        let [node, pods, limit] = ["NODE", "MORE PODS", "WHAT STOPS THE NEXT"];
        if page.wide {
            page.table([node, pods, limit, "USAGE", "ONE POD TAKES"], rows);
        } else {
            page.table(
                [node, pods, limit],
                rows.map(|[node, pods, limit, ..]| [node, pods, limit]),
            );
        }
        if shown.len() < count.nodes.len() {
            page.say(format!(
                "and {} more nodes, which -o wide lists",
                count.nodes.len() - shown.len()
            ));
        }
    }
    let by_reason = report
        .skipped
        .iter()
        .into_group_map_by(|skipped| (&skipped.kind, &skipped.reason));
    for ((kind, reason), all) in by_reason.into_iter().sorted_by_key(|(key, _)| *key) {
        let names = page.list(&all.iter().map(|skipped| skipped.name.clone()).collect_vec());
        page.gap();
        page.say(format!("Skipped {kind} {names}: {reason}"));
    }
}

//! `oarlock capacity`.

mod fill;
mod workload;

use std::path::PathBuf;

use anyhow::ensure;
use serde::Serialize;

use self::workload::{KINDS, Workload};
use super::output::{Output, Page, counted, percent};
use super::{connection, manifest};
use crate::api::compute_domain::ComputeDomain;
use crate::api::coscheduling::ForeignGroup;
use crate::api::key::Key;
use crate::api::pod_group::PodGroup;
use crate::scheduler::cache::domain::DomainEntry;

use crate::scheduler::cache::Cache;
use crate::scheduler::ingest::{self, Extent};

/// Nodes beyond this many are listed only by `-o wide`.
const ROWS: usize = 50;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A manifest, or - for standard input. Each of its workloads is counted by itself.
    #[arg(
        short,
        long,
        env = "OARLOCK_FILENAME",
        required = true,
        value_name = "FILE"
    )]
    filename: Vec<PathBuf>,
    /// Exit with 1 when no copy of some workload fits.
    #[arg(long, env = "OARLOCK_EXIT_CODE")]
    exit_code: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Report {
    workloads: Vec<Count>,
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
    let workloads = documents
        .iter()
        .filter_map(|document| Workload::of(document).transpose())
        .collect::<anyhow::Result<Vec<_>>>()?;
    let files = crate::model::list_of(options.filename.iter().map(|file| file.display()));
    let others = crate::model::list_of(documents.iter().map(|document| &document.value["kind"]));
    ensure!(
        !workloads.is_empty(),
        "{files} has no {KINDS}{}{others}",
        if others.is_empty() { "" } else { ", only " }
    );

    let connection = connection.open().await?;
    let namespace = |document: &manifest::Document| {
        let own = document.value["metadata"]["namespace"]
            .as_str()
            .filter(|_| connection.namespace.is_none());
        own.unwrap_or(connection.workload_namespace()).to_owned()
    };
    let (mut cache, _) =
        ingest::snapshot(&connection.client, Vec::new(), Extent::Everything).await?;
    for document in &documents {
        add_companion(
            &mut cache,
            &Key::new(&namespace(document), document.name()),
            document,
        )?;
    }
    let reserved = cache.groups().any(|(_, group)| {
        group
            .status
            .as_ref()
            .is_some_and(|status| status.reservation.is_some())
    });
    let mut report = Report {
        workloads: Vec::new(),
    };
    for workload in workloads {
        let (pod, note) = workload
            .admitted(&connection.client, &namespace(workload.document))
            .await?;
        let mut count = fill::count(&mut cache, &workload, pod);
        count.notes.extend(
            note.into_iter().chain(
                reserved.then(|| "some of this room is reserved for a gang that waits".into()),
            ),
        );
        report.workloads.push(count);
    }
    options.output.print(&report, describe)?;
    Ok(!options.exit_code || report.workloads.iter().all(|count| count.copies > 0))
}

/// A group or a domain that is in the file counts as if it had been applied.
fn add_companion(
    cache: &mut Cache,
    key: &Key,
    document: &manifest::Document,
) -> anyhow::Result<()> {
    let (group, spec) = (
        document.value["apiVersion"]
            .as_str()
            .and_then(|text| text.split('/').next()),
        ["spec".into()],
    );
    match (group, document.kind()) {
        (Some("oarlock.dev"), "PodGroup") => {
            cache.set_group(key, Some(PodGroup::new("", document.typed(&spec)?).into()));
        }
        (Some("oarlock.dev"), "ComputeDomain") if cache.domain(key).is_none() => {
            let spec = document
                .has(&spec)
                .then(|| document.typed(&spec))
                .transpose()?
                .unwrap_or_default();
            cache.set_domain(key, Some(DomainEntry::of(&ComputeDomain::new("", spec))));
        }
        (Some("scheduling.x-k8s.io"), "PodGroup") => {
            cache.set_foreign_group(key, Some(ForeignGroup::new("", document.typed(&spec)?)));
        }
        _ => {}
    }
    Ok(())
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
        page.table(
            ["NODE", "PODS", "LIMITED BY", "USAGE", "ONE POD TAKES"],
            rows,
        );
        if shown.len() < count.nodes.len() {
            page.say(format!(
                "and {} more nodes, which -o wide lists",
                count.nodes.len() - shown.len()
            ));
        }
    }
}

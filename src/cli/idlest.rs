//! `oarlock idlest`.

use std::collections::BTreeSet;

use anyhow::bail;
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde::Serialize;

use super::connection::Connection;
use super::output::{Output, percent};
use super::usage;
use crate::client::watch;
use crate::model::list_of;
use crate::scheduler::ingest::{self, Extent};

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Nodes {
    /// The nodes to look at. By default all.
    #[arg(value_name = "NODE")]
    names: Vec<String>,
    /// Only the nodes with these labels, as in kubectl.
    #[arg(short = 'l', long, env = "OARLOCK_SELECTOR")]
    selector: Option<String>,
}

impl Nodes {
    pub async fn choose(&self, client: &Client) -> anyhow::Result<BTreeSet<String>> {
        let (params, mut found) = (
            ListParams {
                label_selector: self.selector.clone(),
                ..ListParams::default()
            },
            BTreeSet::new(),
        );
        watch::list(Api::all(client.clone()), params, |node: Node| {
            _ = found.insert(node.name_any());
        })
        .await?;
        let unknown = list_of(self.names.iter().filter(|name| !found.contains(*name)));
        if !unknown.is_empty() {
            bail!(
                "there is no node {unknown}{}",
                self.selector
                    .as_ref()
                    .map(|labels| format!(" with {labels}"))
                    .unwrap_or_default()
            );
        }
        Ok(if self.names.is_empty() {
            found
        } else {
            self.names.iter().cloned().collect()
        })
    }

    pub fn is_named(&self, node: &str) -> bool {
        self.names.iter().any(|name| name == node)
    }
}

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    nodes: Nodes,
    /// How many to list. 0 is all.
    #[arg(long, env = "OARLOCK_LIMIT", default_value_t = 10)]
    limit: usize,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Ranking {
    nodes: Vec<Row>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    name: String,
    usage: f64,
    accelerators_used: u64,
    accelerators: u64,
    pods: usize,
    cordoned: bool,
}

pub async fn run(options: Options, connection: Connection) -> anyhow::Result<bool> {
    let chosen = options.nodes.choose(&connection.client).await?;
    let (cache, _) = ingest::snapshot(&connection.client, Vec::new(), Extent::Fleet).await?;
    let row = |name: String| {
        let entry = cache.node(&name)?;
        let (node, mut requested) = (entry.node()?, usage::requested(&cache, entry));
        let mut allocatable = node.allocatable.clone();
        usage::add_claimable_gpus(&cache, entry, &mut requested, &mut allocatable);
        Some(Row {
            name,
            usage: usage::part_of_node(&requested, &allocatable, entry),
            accelerators_used: requested.accelerators(),
            accelerators: allocatable.accelerators(),
            pods: entry.pods().len(),
            cordoned: node.cordoned,
        })
    };
    let mut nodes: Vec<Row> = chosen.into_iter().filter_map(row).collect();
    nodes.sort_by(|a, b| a.usage.total_cmp(&b.usage));
    nodes.truncate(if options.limit == 0 {
        usize::MAX
    } else {
        options.limit
    });
    options.output.print(&Ranking { nodes }, |ranking, page| {
        let rows = ranking.nodes.iter().map(|row| {
            let (units, note) = (
                format!("{}/{}", row.accelerators_used, row.accelerators),
                if row.cordoned { "cordoned" } else { "" },
            );
            [
                row.name.clone(),
                percent(row.usage),
                units,
                row.pods.to_string(),
                note.into(),
            ]
        });
        page.table(["NODE", "USAGE", "ACCELERATOR UNITS", "PODS", ""], rows);
    })?;
    Ok(true)
}

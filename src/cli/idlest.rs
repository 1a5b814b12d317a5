//! `oarlock idlest`.

use serde::Serialize;

use super::connection::Connection;
use super::node_choice::Nodes;
use super::output::{Output, percent};
use super::usage;
use crate::scheduler::ingest::{self, Extent};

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

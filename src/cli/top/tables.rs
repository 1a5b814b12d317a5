//! What `top` shows, as text. The rows are those of `status` and `queues`.

use itertools::Itertools;

use crate::api::queue::Queue;
use crate::cli::connection::Connection;
use crate::cli::output::{counted, line};
use crate::cli::queues::{TREE_COLUMNS, published, tree_rows};
use crate::cli::status::{gangs, nodes};
use crate::model::count;
use crate::scheduler::cache::Cache;

pub struct Table {
    pub title: &'static str,
    pub columns: &'static [&'static str],
    pub rows: Vec<Row>,
    /// What to say when there is no row.
    pub when_empty: &'static str,
}

pub struct Row {
    pub cells: Vec<String>,
    pub has_problem: bool,
}

pub struct Tables {
    pub summary: String,
    pub all: [Table; 3],
}

fn row<const N: usize>(cells: [String; N], has_problem: bool) -> Row {
    let cells = cells.map(|cell| line(&cell)).into();
    Row { cells, has_problem }
}

impl Tables {
    pub fn of(cache: &Cache, queues: &[Queue], connection: &Connection) -> Self {
        let all = cache
            .nodes_by_name()
            .filter_map(|entry| nodes::node(cache, entry));
        // Among thousands of nodes, those with a problem must not need a search.
        let all = all
            .map(|(_, node)| node)
            .sorted_by_key(|node| node.problems.is_empty())
            .collect_vec();
        let devices = || all.iter().flat_map(|node| &node.devices);
        let (used, unhealthy) = (
            devices().filter(|own| own.used > 0).count(),
            devices().filter(|own| !own.healthy).count(),
        );
        let idle: usize = all.iter().map(nodes::Node::idle_devices).sum();

        let here = cache
            .gangs()
            .filter(|id| connection.covers(&id.key().namespace));
        let waiting = here.filter_map(|id| gangs::waiting(cache, id));
        let waiting = waiting
            .map(|own| own.cells())
            .sorted()
            .map(|cells| row(cells, false))
            .collect_vec();
        let summary = format!(
            "{}, {}: {used} in use, {idle} idle, {unhealthy} unhealthy. {}.",
            counted(count(all.len()), "node", "nodes"),
            counted(count(devices().count()), "device", "devices"),
            counted(count(waiting.len()), "gang waits", "gangs wait"),
        );
        let fleet = Table {
            title: "Nodes",
            columns: &nodes::COLUMNS,
            rows: all
                .iter()
                .map(|node| row(node.cells(), !node.problems.is_empty()))
                .collect(),
            when_empty: "No node has accelerators.",
        };
        let teams = Table {
            title: "Queues",
            columns: &TREE_COLUMNS,
            rows: tree_rows(&published::tree(queues, None))
                .into_iter()
                .map(|cells| row(cells, false))
                .collect(),
            when_empty: "There are no Queues with a quota.",
        };
        let waiting = Table {
            title: "Waiting",
            columns: &["GANG", "PODS", "REASON", "MESSAGE"],
            rows: waiting,
            when_empty: "No gang is waiting.",
        };
        Self {
            summary,
            all: [fleet, teams, waiting],
        }
    }
}

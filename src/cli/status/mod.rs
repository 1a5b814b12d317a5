//! `oarlock status`.

pub mod gangs;
pub mod nodes;

use std::collections::BTreeMap;

use serde::Serialize;

use self::gangs::Trouble;
use self::nodes::Node;
use super::connection::{Connection, Schedulers};
use super::leader;
use super::output::{Output, Page, counted};
use super::view::{View, describe_unseen};
use crate::api::names::object::FLEET_VIEW;
use crate::model::count;
use crate::scheduler::ingest::Extent;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Exit with 1 when no operator leads, a gang waits, or a gang, a node or a domain has a problem.
    #[arg(long, env = "OARLOCK_EXIT_CODE")]
    exit_code: bool,
    #[command(flatten)]
    schedulers: Schedulers,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Fleet {
    cliques: Vec<Clique>,
    waiting: Vec<Trouble>,
    degraded_gangs: Vec<Trouble>,
    degraded_domains: Vec<Trouble>,
    /// Absent where the user may not read the Lease.
    #[serde(skip_serializing_if = "Option::is_none")]
    has_leader: Option<bool>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unseen: Vec<String>,
}

#[derive(Serialize)]
struct Clique {
    /// Empty for the nodes that are in none.
    id: String,
    nodes: Vec<Node>,
}

pub async fn run(options: Options, connection: Connection) -> anyhow::Result<bool> {
    let view = View::read(&connection, options.schedulers.names, Extent::Fleet).await?;
    // A check of the whole fleet must not pass for want of rights.
    anyhow::ensure!(
        !(options.exit_code && view.is_narrow && connection.namespace.is_none()),
        "a permission is missing: --exit-code needs the ClusterRole {FLEET_VIEW}, or -n to check one namespace's gangs"
    );
    let (cache, has_leader) = (&view.cache, leader::is_there(&connection.client).await?);
    let mut cliques: BTreeMap<(bool, String), Vec<Node>> = BTreeMap::new();
    for (clique, node) in cache
        .nodes_by_name()
        .filter_map(|entry| nodes::node(cache, entry))
    {
        cliques
            .entry((clique.is_empty(), clique))
            .or_default()
            .push(node);
    }
    let mut fleet = Fleet {
        cliques: cliques
            .into_iter()
            .map(|((_, id), nodes)| Clique { id, nodes })
            .collect(),
        waiting: cache
            .gangs()
            .filter_map(|id| gangs::waiting(cache, id))
            .collect(),
        degraded_gangs: cache
            .groups()
            .filter_map(|(key, _)| gangs::degraded_gang(cache, key))
            .collect(),
        degraded_domains: view
            .domains
            .iter()
            .flatten()
            .filter_map(|own| gangs::degraded_domain(cache, own))
            .collect(),
        has_leader,
        unseen: view.unseen.clone(),
    };
    fleet
        .unseen
        .extend(has_leader.is_none().then(|| leader::UNSEEN.into()));
    let mut is_sound = has_leader != Some(false);
    for list in [
        &mut fleet.waiting,
        &mut fleet.degraded_gangs,
        &mut fleet.degraded_domains,
    ] {
        list.retain(|trouble| connection.covers(&trouble.namespace));
        list.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
        is_sound &= list.is_empty();
    }
    options
        .output
        .print(&fleet, |fleet, page| describe(fleet, view.is_narrow, page))?;
    let mut nodes = fleet.cliques.iter().flat_map(|clique| &clique.nodes);
    Ok(!options.exit_code || (is_sound && nodes.all(|node| node.problems.is_empty())))
}

fn describe(fleet: &Fleet, is_narrow: bool, page: &mut Page) {
    if fleet.has_leader == Some(false) {
        page.say(leader::NO_LEADER);
    }
    for clique in &fleet.cliques {
        let idle: usize = clique.nodes.iter().map(Node::idle_devices).sum();
        let devices: usize = clique.nodes.iter().map(|node| node.devices.len()).sum();
        let title = if clique.id.is_empty() {
            "No clique".into()
        } else {
            format!("Clique {}", clique.id)
        };
        page.gap();
        page.say(format!(
            "{title}: {}, {idle} of {devices} devices idle",
            counted(count(clique.nodes.len()), "node", "nodes")
        ));
        page.table(nodes::COLUMNS, clique.nodes.iter().map(Node::cells));
    }
    if !fleet.cliques.is_empty() {
        page.say(format!("({})", nodes::LEGEND));
    } else if !is_narrow {
        page.say("No node has accelerators.");
    }
    if fleet.waiting.is_empty() {
        page.gap();
        page.say("No gang is waiting.");
    }
    for (title, troubles) in [
        ("WAITING", &fleet.waiting),
        ("DEGRADED GANG", &fleet.degraded_gangs),
        ("DEGRADED DOMAIN", &fleet.degraded_domains),
    ] {
        if !troubles.is_empty() {
            page.gap();
            page.table(
                [title, "PODS", "REASON", "MESSAGE"],
                troubles.iter().map(Trouble::cells),
            );
        }
    }
    describe_unseen(&fleet.unseen, page);
}

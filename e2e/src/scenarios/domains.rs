//! ComputeDomains, with daemons that really connect.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use oarlock_hardware::{Fault, Hardware, NODE};
use serde_json::{Value, json};

use super::fixtures::{CHANNEL, GPU, IMEX_DAEMON, Pod, ours, pod, same};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition, items, text};
use crate::rig::process::run;
use crate::rig::simulated::{Simulated, SimulatedNode};
use crate::rig::{throughout, until};

scenarios! { Simulated:
    nineteen_nodes_in_two_cliques_are_ready,
    a_node_that_joins_reaches_its_peers_without_restarting_them,
    a_node_with_no_clique_is_a_member_with_no_daemon,
    a_gang_covers_num_nodes_in_as_few_cliques_as_it_can,
    a_node_is_replaced_while_the_others_keep_running,
    a_pod_that_cannot_join_is_told_why,
    an_old_driver_lists_addresses_and_restarts_when_they_change,
    a_full_clique_says_so_and_takes_the_node_when_a_place_is_free,
    a_deleted_domain_waits_for_its_pods_and_then_its_daemons,
}

impl Test<'_, Simulated> {
    /// Starts a worker of the domain on each node, named after the two, and waits until their daemons have met.
    pub fn form(&self, domain: &str, nodes: &[&SimulatedNode]) -> Result<()> {
        self.add_domain(domain, 0)?;
        for (number, node) in nodes.iter().enumerate() {
            self.add(worker(&format!("{domain}{number}"), domain, node))?;
            self.expect_phase(&format!("{domain}{number}"), "Running")?;
        }
        expect_connected(nodes)
    }

    pub fn expect_members(&self, domain: &str, members: &[(&SimulatedNode, u32)]) -> Result<()> {
        let wanted: Vec<_> = members
            .iter()
            .map(|(node, index)| json!([node.name(), index, "Ready"]))
            .collect();
        until("the members", || {
            let status = self.kube.check(
                Kind::Domain,
                domain,
                &json!({"status": {"status": "Ready"}}),
            )?["status"]
                .take();
            same(
                &items(&status["nodes"])
                    .iter()
                    .map(|m| json!([m["name"], m["index"], m["status"]]))
                    .collect::<Vec<_>>(),
                &wanted,
            )
        })
    }
}

pub fn expect_connected(nodes: &[&SimulatedNode]) -> Result<()> {
    nodes.iter().try_for_each(|node| {
        until("the daemons to connect", || {
            same(slots(node, "CONNECTED")?.len(), nodes.len())
        })
    })
}

pub fn daemons(nodes: &[&SimulatedNode]) -> Vec<u32> {
    nodes
        .iter()
        .flat_map(|node| node.daemons(IMEX_DAEMON))
        .collect()
}

pub fn worker(name: &str, domain: &str, node: &SimulatedNode) -> Pod {
    pod(name, &json!({CHANNEL: 1}))
        .domain(domain)
        .on(node.name())
}

/// The slots to which the node's daemon has a connection with this status.
pub fn slots(node: &SimulatedNode, status: &str) -> Result<Vec<String>> {
    let mut ctl = Command::new(node.machine.root().join("usr/bin/nvidia-imex-ctl"));
    let report: Value = serde_json::from_str(&run(ctl
        .arg("-c")
        .arg(node.machine.dir.join("state/imex/config"))
        .args(["-N", "-j"]))?)?;
    let own = node.expect(&json!({"spec": {"fabric": {}}}))?["spec"]["fabric"].take();
    let line = if own["peerMode"] == "Addresses" {
        json!(
            items(&own["peers"])
                .iter()
                .position(|peer| peer["index"] == own["index"])
        )
    } else {
        own["index"].clone()
    };
    let connections = &report["nodes"][line.to_string()]["connections"];
    let slots = connections.as_object().into_iter().flatten();
    Ok(slots
        .filter(|(_, peer)| peer["status"] == status)
        .map(|(slot, _)| slot.clone())
        .collect())
}

pub fn held_back(message: &str) -> Value {
    json!({"status": {"containerStatuses": [{"state": {"waiting": {"message": format!("~{message}")}}}]}})
}

fn a_node_that_joins_reaches_its_peers_without_restarting_them(
    test: &Test<Simulated>,
) -> Result<()> {
    let (first, second) = (test.node("b", Some(1))?, test.node("a", Some(1))?);
    test.add_domain("d", 0)?;
    test.add(worker("first", "d", &first))?;
    test.expect_phase("first", "Running")?;
    let daemon = first.daemons(IMEX_DAEMON);
    test.add(worker("second", "d", &second).by_default_scheduler())?;
    let members = json!([{"name": first.name(), "index": 0, "status": "Ready"}, {"name": second.name(), "index": 1, "status": "Ready"}]);
    test.kube.expect(
        Kind::Domain,
        "d",
        &json!({"status": {"status": "Ready", "readyNodes": 2, "nodes": members}}),
    )?;
    [&first, &second].iter().try_for_each(|node| {
        until("the daemons to connect", || {
            same(slots(node, "CONNECTED")?, ["0", "1"])
        })
    })?;
    same((daemon.len(), &daemon), (1, &first.daemons(IMEX_DAEMON)))
}

fn a_node_with_no_clique_is_a_member_with_no_daemon(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", None)?;
    test.add(pod("p", &json!({CHANNEL: 1})))?;
    same(test.report("p", "main")?.0.contains("channel0"), false)?;
    let ready =
        json!({"status": {"status": "Ready", "nodes": [{"name": node.name(), "cliqueID": ""}]}});
    test.kube
        .expect(Kind::Domain, &test.kube.only(Kind::Domain)?, &ready)?;
    same(node.daemons(IMEX_DAEMON).len(), 0)
}

fn a_deleted_domain_waits_for_its_pods_and_then_its_daemons(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", Some(1))?;
    node.machine.sim.inject(NODE, Fault::ImexIgnoresTerm)?;
    test.add_domain("d", 0)?;
    test.add(worker("p", "d", &node))?;
    test.expect_phase("p", "Running")?;
    test.kube.delete(Kind::Domain, "d")?;
    test.kube.expect(
        Kind::Domain,
        "d",
        &condition("Ready", true, "Deleting", "waiting for the pods"),
    )?;
    same(node.daemons(IMEX_DAEMON).len(), 1)?;
    test.remove("p")?;
    test.kube.expect_gone(Kind::Domain, "d")?;
    same(node.daemons(IMEX_DAEMON).len(), 0)
}

fn nineteen_nodes_in_two_cliques_are_ready(test: &Test<Simulated>) -> Result<()> {
    let boot = |number: u8| {
        let mut node = test.bare_node(&format!("n{number}"), |address| {
            Hardware::new(address, 1, Some(1 + number / 18), 0)
        })?;
        node.boot().map(|()| node)
    };
    let nodes = (0..19).map(boot).collect::<Result<Vec<_>>>()?;
    test.add_domain("d", 19)?;
    for number in 0..19 {
        test.add(
            pod(&format!("p{number}"), &json!({GPU: 1, CHANNEL: 1}))
                .domain("d")
                .gang("g")
                .annotation("oarlock.dev/min-member", "19"),
        )?;
    }
    (0..19).try_for_each(|number| {
        test.expect_phase(&format!("p{number}"), "Running")
            .map(drop)
    })?;
    let domain = test.kube.expect(
        Kind::Domain,
        "d",
        &json!({"status": {"status": "Ready", "readyNodes": 19}}),
    )?;
    let mut indices: Vec<_> = items(&domain["status"]["nodes"])
        .iter()
        .filter_map(|member| member["index"].as_u64())
        .collect();
    indices.sort_unstable();
    same(indices, [0].into_iter().chain(0..18).collect::<Vec<_>>())?;
    expect_connected(&nodes[..18].iter().collect::<Vec<_>>())?;
    expect_connected(&[&nodes[18]])
}

fn a_gang_covers_num_nodes_in_as_few_cliques_as_it_can(test: &Test<Simulated>) -> Result<()> {
    let nodes = [("a", 1), ("b", 2), ("c", 1), ("d", 2), ("e", 2)]
        .map(|(name, rack)| test.node(name, Some(rack)));
    let nodes = nodes.into_iter().collect::<Result<Vec<_>>>()?;
    for node in &nodes {
        test.kube.expect(
            Kind::Node,
            node.name(),
            &json!({"metadata": {"labels": {"nvidia.com/gpu.clique": "~"}}}),
        )?;
    }
    let member = |name: &str, size: &str| {
        pod(name, &json!({GPU: 1, CHANNEL: 1}))
            .gang(&name[..1])
            .annotation("oarlock.dev/min-member", size)
    };
    (0..6).try_for_each(|rank| test.add(member(&format!("w{rank}"), "6").domain("wide")))?;
    test.expect_waiting("w0", "ComputeDomainMissing", "wide does not exist")?;
    test.add_domain("wide", 3)?;
    let places = (0..6).map(|rank| {
        test.expect_phase(&format!("w{rank}"), "Running")
            .map(|pod| text(&pod["spec"]["nodeName"]).to_owned())
    });
    // The three nodes are alike, so which gets the first ranks depends on the slots that the cache had free.
    let places = places.collect::<Result<Vec<_>>>()?;
    let mut pairs: Vec<_> = places.chunks(2).collect();
    pairs.sort_unstable();
    same(
        pairs.concat(),
        [1, 1, 3, 3, 4, 4].map(|at| nodes[at].name()),
    )?;
    same(daemons(&[&nodes[1], &nodes[3], &nodes[4]]).len(), 3)?;

    // The first domain's nodes have the tightest room, and are not the second's to take.
    test.add(member("x0", "1"))?;
    test.expect_phase("x0", "Running")?;
    ensure!(
        [nodes[0].name(), nodes[2].name()].contains(&&*test.node_of("x0")?),
        "it is on a node of the other domain"
    );
    Ok(())
}

fn a_node_is_replaced_while_the_others_keep_running(test: &Test<Simulated>) -> Result<()> {
    let [a, b, c] = [
        test.node("a", Some(1))?,
        test.node("b", Some(1))?,
        test.node("c", Some(1))?,
    ];
    test.form("d", &[&a, &b, &c])?;
    let (before, spare) = (daemons(&[&a, &c]), test.node("spare", Some(1))?);
    test.remove("d1")?;
    test.expect_members("d", &[(&a, 0), (&c, 2)])?;
    same(daemons(&[&b]).len(), 0)?;
    test.add(worker("again", "d", &spare))?;
    test.expect_members("d", &[(&a, 0), (&c, 2), (&spare, 1)])?;
    expect_connected(&[&a, &c, &spare])?;
    same((before.len(), &before), (2, &daemons(&[&a, &c])))
}

fn a_pod_that_cannot_join_is_told_why(test: &Test<Simulated>) -> Result<()> {
    let (taken, free) = (test.node("taken", Some(1))?, test.node("free", Some(1))?);
    test.add_domain("older", 0)?;
    test.form("running", &[&taken])?;
    let before = daemons(&[&taken]);
    test.add(worker("late", "older", &taken).by_default_scheduler())?;
    test.add(worker("lost", "absent", &free).by_default_scheduler())?;
    test.add_domain("empty", 0)?;
    test.add(pod("labelled", &json!({})).domain("empty"))?;

    test.kube
        .expect_event("labelled", "ChannelNotRequested", CHANNEL)?;
    test.kube.expect(
        Kind::Domain,
        "empty",
        &condition("Ready", false, "NoMembers", &format!("{CHANNEL}: labelled")),
    )?;
    test.kube
        .expect_event("lost", "ComputeDomainMissing", "absent does not exist")?;
    test.kube.expect(
        Kind::Domain,
        "older",
        &condition("Degraded", true, "NodeContested", "/running"),
    )?;
    test.kube.expect(
        Kind::Pod,
        "late",
        &held_back("belongs to another ComputeDomain"),
    )?;
    test.kube
        .expect(Kind::Pod, "lost", &held_back("check that it exists"))?;
    same(daemons(&[&taken]), before)?;

    test.add_domain("absent", 0)?;
    test.remove("running0")?;
    ["late", "lost"]
        .into_iter()
        .try_for_each(|pod| test.expect_phase(pod, "Running").map(drop))
}

fn an_old_driver_lists_addresses_and_restarts_when_they_change(
    test: &Test<Simulated>,
) -> Result<()> {
    let boot = |name| {
        let mut node = test.bare_node(name, |address| Hardware::new(address, 1, Some(1), 0))?;
        node.machine.sim.inject(NODE, Fault::OldDriver)?;
        node.boot()?;
        node.expect_ready().map(|_| node)
    };
    let (mut a, b, c) = (boot("a")?, boot("b")?, boot("c")?);
    test.add_domain("names", 0)?;
    test.add(worker("named", "names", &a))?;
    test.kube.expect(
        Kind::Domain,
        "names",
        &condition(
            "Ready",
            false,
            "DaemonFailing",
            "driver 565.57.01 is too old",
        ),
    )?;
    test.remove("named")?;

    let spec = json!({"numNodes": 2, "peerMode": "Addresses", "disconnectGraceSeconds": 45});
    test.kube
        .create(Kind::Domain, &ours("ComputeDomain", "d", &spec))?;
    test.add(worker("first", "d", &a))?;
    test.kube.expect(
        Kind::Domain,
        "d",
        &condition(
            "Ready",
            false,
            "WaitingForNodes",
            "1 of 2 nodes have joined",
        ),
    )?;
    throughout(
        Duration::from_secs(2),
        "no daemon before all have joined",
        || same(daemons(&[&a]).len(), 0),
    )?;
    test.add(worker("second", "d", &b))?;
    test.expect_phase("first", "Running")?;
    expect_connected(&[&a, &b])?;
    let config = std::fs::read_to_string(a.machine.dir.join("state/imex/config"))?;
    ensure!(
        config.contains("IMEX_NODE_DISCONNECTED_GRACE_TIME=45\n"),
        "{config}"
    );

    let before = daemons(&[&a]);
    a.start_agent()?;
    test.remove("second")?;
    until("the second node to leave", || same(daemons(&[&b]).len(), 0))?;
    same(&daemons(&[&a]), &before)?;
    test.add(worker("third", "d", &c))?;
    expect_connected(&[&c, &a])?;
    ensure!(daemons(&[&a]) != before, "the daemon was not restarted");
    let refusal = test.kube.patch(
        Kind::Domain,
        "d",
        &json!({"spec": {"peerMode": "HostNames"}}),
    );
    ensure!(
        refusal.is_err_and(|error| error.to_string().contains("cannot be changed")),
        "the mode was changed"
    );
    Ok(())
}

fn a_full_clique_says_so_and_takes_the_node_when_a_place_is_free(
    test: &Test<Simulated>,
) -> Result<()> {
    test.alone(|test| {
        let _operator = test
            .cluster
            .operator_with(&["--clique-size=1", "--domain-leave-seconds=3600"])?;
        let (a, b) = (test.node("a", Some(1))?, test.node("b", Some(1))?);
        test.form("d", &[&a])?;
        test.add(worker("extra", "d", &b))?;
        test.kube.expect(
            Kind::Domain,
            "d",
            &condition("Degraded", true, "CliqueFull", b.name()),
        )?;
        test.kube.expect_event("d", "CliqueFull", b.name())?;
        test.remove("d0")?;
        test.expect_members("d", &[(&b, 0)])
    })
}

//! ComputeDomains, with daemons that really connect.

use std::process::Command;

use anyhow::Result;
use oarlock_hardware::{Fault, NODE};
use serde_json::{Value, json};

use super::fixtures::{CHANNEL, IMEX_DAEMON, Pod, pod, same};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition};
use crate::rig::process::run;
use crate::rig::simulated::{Simulated, SimulatedNode};
use crate::rig::until;

scenarios! { Simulated:
    a_node_that_joins_reaches_its_peers_without_restarting_them,
    a_node_with_no_clique_is_a_member_with_no_daemon,
    a_daemon_that_exits_at_start_leaves_its_last_words,
    a_deleted_domain_waits_for_its_pods_and_then_its_daemons,
    a_domain_whose_node_is_gone_can_be_deleted,
}

pub fn worker(name: &str, domain: &str, node: &SimulatedNode) -> Pod {
    pod(name, &json!({CHANNEL: 1})).domain(domain).on(node.name())
}

/// The slots that the node's daemon says it is connected to.
pub fn connected(node: &SimulatedNode) -> Result<Vec<String>> {
    let mut ctl = Command::new(node.machine.root().join("usr/bin/nvidia-imex-ctl"));
    let report: Value =
        serde_json::from_str(&run(ctl.arg("-c").arg(node.machine.dir.join("state/imex/config")).args(["-N", "-j"]))?)?;
    let slots = report["nodes"].as_object().into_iter().flatten();
    Ok(slots.filter(|(_, peer)| peer["status"] == "READY").map(|(slot, _)| slot.clone()).collect())
}

pub fn held_back(message: &str) -> Value {
    json!({"status": {"containerStatuses": [{"state": {"waiting": {"message": format!("~{message}")}}}]}})
}

fn a_node_that_joins_reaches_its_peers_without_restarting_them(test: &Test<Simulated>) -> Result<()> {
    let (first, second) = (test.node("b", Some(1))?, test.node("a", Some(1))?);
    test.add_domain("d", 0)?;
    test.add(worker("first", "d", &first))?;
    test.expect_phase("first", "Running")?;
    let daemon = first.daemons(IMEX_DAEMON);
    test.add(worker("second", "d", &second).by_default_scheduler())?;
    let members = json!([{"name": first.name(), "index": 0, "status": "Ready"}, {"name": second.name(), "index": 1, "status": "Ready"}]);
    test.kube.expect(Kind::Domain, "d", &json!({"status": {"status": "Ready", "readyNodes": 2, "nodes": members}}))?;
    [&first, &second]
        .iter()
        .try_for_each(|node| until("the daemons to connect", || same(connected(node)?, ["0", "1"])))?;
    same((daemon.len(), &daemon), (1, &first.daemons(IMEX_DAEMON)))
}

fn a_node_with_no_clique_is_a_member_with_no_daemon(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", None)?;
    test.add(pod("p", &json!({CHANNEL: 1})))?;
    same(test.report("p", "main")?.0.contains("channel0"), false)?;
    let ready = json!({"status": {"status": "Ready", "nodes": [{"name": node.name(), "cliqueID": ""}]}});
    test.kube.expect(Kind::Domain, &test.kube.only(Kind::Domain)?, &ready)?;
    same(node.daemons(IMEX_DAEMON).len(), 0)
}

fn a_daemon_that_exits_at_start_leaves_its_last_words(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", Some(1))?;
    node.machine.sim.inject(NODE, Fault::ImexExits)?;
    test.add_domain("d", 0)?;
    test.add(worker("p", "d", &node))?;
    test.kube.expect(Kind::Domain, "d", &condition("Ready", false, "DaemonFailing", "version is not matching"))?;
    test.kube.expect(Kind::Pod, "p", &held_back("version is not matching"))?;
    node.machine.sim.clear(NODE, Fault::ImexExits)?;
    test.expect_phase("p", "Running").map(drop)
}

fn a_deleted_domain_waits_for_its_pods_and_then_its_daemons(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", Some(1))?;
    node.machine.sim.inject(NODE, Fault::ImexIgnoresTerm)?;
    test.add_domain("d", 0)?;
    test.add(worker("p", "d", &node))?;
    test.expect_phase("p", "Running")?;
    test.kube.delete(Kind::Domain, "d")?;
    test.kube.expect(Kind::Domain, "d", &condition("Ready", true, "Deleting", "waiting for the pods"))?;
    same(node.daemons(IMEX_DAEMON).len(), 1)?;
    test.remove("p")?;
    test.kube.expect_gone(Kind::Domain, "d")?;
    same(node.daemons(IMEX_DAEMON).len(), 0)
}

fn a_domain_whose_node_is_gone_can_be_deleted(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", Some(1))?;
    test.add_domain("d", 0)?;
    test.add(worker("p", "d", &node))?;
    test.expect_phase("p", "Running")?;
    let name = node.name().to_owned();
    drop(node);
    test.kube.delete(Kind::Domain, "d")?;
    test.kube.expect_gone(Kind::Domain, "d")?;
    test.kube.expect_gone(Kind::Devices, &name)
}

//! ComputeDomains when daemons, links, nodes and watches fail.

use std::time::Duration;

use anyhow::Context;
use anyhow::Result;
use oarlock_hardware::{Fault, Hardware, IMEX_RECOVERY_FILE, NODE};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::domains::{daemons, expect_connected, held_back, slots, worker};
use super::fixtures::{CHANNEL, GPU, device, pod, same};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition, items, sum};
use crate::rig::simulated::{Simulated, scrape};
use crate::rig::{throughout, until};

scenarios! { Simulated:
    a_broken_link_and_a_lost_node_are_named,
    a_hidden_command_port_is_no_broken_link,
    a_killed_daemon_does_not_wait_for_ever_for_an_importer_that_has_left,
    a_failed_fabric_registration_is_a_fault_and_not_a_node_without_a_clique,
    a_late_clean_up_leaves_the_nodes_next_domain_alone,
    a_force_deleted_pods_replacement_finds_the_same_daemon,
    a_daemon_that_ignores_sigterm_is_killed_before_its_successor_starts,
    a_lagging_pod_watch_prunes_and_renumbers_no_one,
    an_address_that_another_domain_reuses_does_not_connect,
    a_daemon_that_exits_at_start_leaves_its_last_words,
    a_port_that_the_host_holds_is_named_and_its_node_avoided,
    a_node_that_comes_back_with_another_address_or_clique_appears_once,
    a_domain_whose_node_is_gone_can_be_deleted,
}

fn a_broken_link_and_a_lost_node_are_named(test: &Test<Simulated>) -> Result<()> {
    let [a, b, mut c] = [
        test.node("a", Some(1))?,
        test.node("b", Some(1))?,
        test.node("c", Some(1))?,
    ];
    test.form("d", &[&a, &b, &c])?;
    let (cut, whole) = (
        b.machine.hardware.address.to_string(),
        condition("Degraded", false, "Whole", ""),
    );
    a.machine.sim.inject(&cut, Fault::LinkCut)?;
    test.kube.expect(
        Kind::Domain,
        "d",
        &condition(
            "Degraded",
            true,
            "LinkBroken",
            &format!("between {} and {}", a.name(), b.name()),
        ),
    )?;
    test.kube
        .check(Kind::Domain, "d", &json!({"status": {"status": "Ready"}}))?;
    a.machine.sim.clear(&cut, Fault::LinkCut)?;
    test.kube.expect(Kind::Domain, "d", &whole)?;

    (c.agent, c.keeper) = (None, None);
    test.kube.expect(
        Kind::Domain,
        "d",
        &condition("Degraded", true, "NodeLost", c.name()),
    )?;
    test.kube.check(
        Kind::Domain,
        "d",
        &json!({"status": {"readyNodes": 2, "nodes": [{"name": c.name(), "status": "NotReady"}]}}),
    )?;
    c.reboot_with(|_| {})?;
    test.kube.expect(Kind::Domain, "d", &whole)?;
    test.expect_members("d", &[(&a, 0), (&b, 1), (&c, 2)])?;

    let unknown = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    test.kube
        .patch(Kind::Node, &format!("{}/status", a.name()), &unknown)?;
    test.kube
        .expect(
            Kind::Domain,
            "d",
            &condition("Ready", false, "NodeLost", a.name()),
        )
        .map(drop)
}

fn a_hidden_command_port_is_no_broken_link(test: &Test<Simulated>) -> Result<()> {
    let [a, b, c] = [
        test.node("a", Some(1))?,
        test.node("b", Some(1))?,
        test.node("c", Some(1))?,
    ];
    test.form("d", &[&a, &b, &c])?;
    let [of_b, of_c] = [&b, &c].map(|node| node.machine.hardware.address.to_string());
    a.machine.sim.inject(&of_b, Fault::CommandPortHidden)?;
    // The cut shows that the agent has looked, and for long enough.
    a.machine.sim.inject(&of_c, Fault::LinkCut)?;
    until("only the cut link to be reported", || {
        let devices = test.kube.get(Kind::Devices, a.name())?;
        same(&devices["status"]["fabric"]["unreachable"], &json!([2]))
    })
}

fn a_killed_daemon_does_not_wait_for_ever_for_an_importer_that_has_left(
    test: &Test<Simulated>,
) -> Result<()> {
    let (mut stays, leaves) = (test.node("stays", Some(1))?, test.node("leaves", Some(1))?);
    let importer = leaves.machine.hardware.address.to_string();
    stays.machine.sim.inject(&importer, Fault::Imports)?;
    test.form("d", &[&stays, &leaves])?;
    let file = stays.machine.root().join(IMEX_RECOVERY_FILE);
    until("the importer to be recorded", || same(file.exists(), true))?;
    test.remove("d1")?;
    test.expect_members("d", &[(&stays, 0)])?;

    // The daemon dies with its keeper, under the container of d0, and the agent that began the next one is replaced.
    let old = daemons(&[&stays]);
    stays.start_keeper()?;
    until("the next daemon", || {
        let new = daemons(&[&stays]);
        same(!new.is_empty() && new != old, true)
    })?;
    stays.start_agent()?;
    test.kube.expect(
        Kind::Domain,
        "d",
        &condition("Ready", false, "DaemonFailing", "not ready"),
    )?;
    test.expect_members("d", &[(&stays, 0)])
}

fn a_failed_fabric_registration_is_a_fault_and_not_a_node_without_a_clique(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, 2, Some(1), 0))?;
    let (sim, gpu) = (node.machine.sim.clone(), node.machine.gpu(1).to_owned());
    let failed = device(1, json!({"health": "Unhealthy", "reason": "FabricFailed"}));
    sim.inject(&gpu, Fault::FabricFails)?;
    node.boot()?;
    node.expect_ready()?;
    let status = node.expect(&failed)?["status"].take();
    same(
        (&status["resources"], status["fabric"].is_null()),
        (&json!([GPU]), true),
    )?;

    sim.clear(&gpu, Fault::FabricFails)?;
    node.expect_allocatable(GPU, 2)?;
    test.form("d", &[&node])?;
    let daemon = daemons(&[&node]);
    // With the keeper stopped, the GPU's fault is published well before the domain's.
    let keeper = node.keeper.as_ref().context("no keeper is running")?;
    keeper.signal(Signal::STOP)?;
    let stays = |what: &str, pattern: &Value| {
        node.expect(pattern)?;
        throughout(Duration::from_secs(1), what, || {
            test.kube
                .check(Kind::Devices, node.name(), pattern)
                .map(drop)
        })
    };
    stays(
        "a ready node",
        &json!({"status": {"fabric": {"ready": true}}}),
    )?;
    sim.inject(&gpu, Fault::FabricFails)?;
    stays("the GPU's fault", &failed)?;
    keeper.signal(Signal::CONT)?;
    test.kube.expect(
        Kind::Domain,
        "d",
        &condition("Ready", false, "DaemonFailing", "failed to register"),
    )?;
    sim.clear(&gpu, Fault::FabricFails)?;
    test.expect_members("d", &[(&node, 0)])?;
    same(daemons(&[&node]), daemon)
}

fn a_late_clean_up_leaves_the_nodes_next_domain_alone(test: &Test<Simulated>) -> Result<()> {
    let (shared, slow) = (test.node("shared", Some(1))?, test.node("slow", Some(1))?);
    test.form("a", &[&shared, &slow])?;
    slow.signal_agent(Signal::STOP)?;
    test.kube.delete(Kind::Domain, "a")?;
    ["a0", "a1"]
        .into_iter()
        .try_for_each(|pod| test.remove(pod))?;
    test.form("b", &[&shared])?;
    let before = daemons(&[&shared]);
    test.kube.check(
        Kind::Domain,
        "a",
        &condition("Ready", false, "Deleting", "waiting for the daemons"),
    )?;
    slow.signal_agent(Signal::CONT)?;
    test.kube.expect_gone(Kind::Domain, "a")?;
    test.expect_members("b", &[(&shared, 0)])?;
    throughout(
        Duration::from_secs(1),
        "only the second domain's daemon",
        || same(&daemons(&[&shared, &slow]), &before),
    )
}

fn a_force_deleted_pods_replacement_finds_the_same_daemon(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", Some(1))?;
    // The domain is derived, and for a moment has no pod at all.
    let member = |name| {
        pod(name, &json!({CHANNEL: 1}))
            .gang("g")
            .annotation("oarlock.dev/min-member", "1")
    };
    test.add(member("first"))?;
    test.expect_phase("first", "Running")?;
    let (before, domain) = (daemons(&[&node]), test.kube.only(Kind::Domain)?);
    test.kube.force_delete("first")?;
    test.kube.expect(
        Kind::Domain,
        &domain,
        &json!({"status": {"nodes": [{"idleSince": "~"}]}}),
    )?;
    test.add(member("second"))?;
    test.expect_phase("second", "Running")?;
    test.expect_members(&domain, &[(&node, 0)])?;
    same(daemons(&[&node]), before)?;
    test.remove("second")?;
    test.kube.expect_gone(Kind::Domain, &domain)?;
    same(daemons(&[&node]).len(), 0)
}

fn a_daemon_that_ignores_sigterm_is_killed_before_its_successor_starts(
    test: &Test<Simulated>,
) -> Result<()> {
    let node = test.node("n", Some(1))?;
    node.machine.sim.inject(NODE, Fault::ImexIgnoresTerm)?;
    test.form("a", &[&node])?;
    let old = daemons(&[&node]);
    test.remove("a0")?;
    test.form("b", &[&node])?;
    let log = std::fs::read_to_string(node.machine.dir.join("keeper.log"))?;
    same(
        (
            daemons(&[&node]).len(),
            daemons(&[&node]) == old,
            log.contains("cannot bind"),
        ),
        (1, false, false),
    )?;
    same(
        log.contains("imex: [INFO] Identified this node as ID 0"),
        true,
    )
}

fn a_lagging_pod_watch_prunes_and_renumbers_no_one(test: &Test<Simulated>) -> Result<()> {
    test.alone(|test| {
        let (proxy, kubeconfig) = test.cluster.proxy(&test.cluster.operator_config, 0)?;
        let start = || {
            test.cluster
                .operator_through(&kubeconfig, &["--domain-leave-seconds=0"])
        };
        let first = start()?;
        let (b, a) = (test.node("b", Some(1))?, test.node("a", Some(1))?);
        test.form("d", &[&b, &a])?;
        let before = daemons(&[&a, &b]);
        let unchanged = || {
            test.expect_members("d", &[(&a, 1), (&b, 0)])?;
            same(&daemons(&[&a, &b]), &before)
        };
        proxy.set(|faults| (faults.stalled, faults.relists) = (vec!["pods"], 1));
        test.kube
            .patch(Kind::Domain, "d", &json!({"spec": {"numNodes": 2}}))?;
        test.kube.expect(
            Kind::Domain,
            "d",
            &json!({"status": {"observedGeneration": 2}}),
        )?;
        unchanged()?;
        // A new leader has every other kind at once, and no pods for a while.
        first.process.terminate()?;
        let _second = start()?;
        throughout(Duration::from_secs(3), "the same members", unchanged)?;
        proxy.set(|faults| faults.stalled.clear());
        test.kube
            .patch(Kind::Domain, "d", &json!({"spec": {"numNodes": 1}}))?;
        test.kube.expect(
            Kind::Domain,
            "d",
            &json!({"status": {"observedGeneration": 3}}),
        )?;
        unchanged()
    })
}

fn an_address_that_another_domain_reuses_does_not_connect(test: &Test<Simulated>) -> Result<()> {
    let (stale, moved) = (test.node("stale", Some(1))?, test.node("moved", Some(1))?);
    test.form("a", &[&stale, &moved])?;
    stale.signal_agent(Signal::STOP)?;
    test.remove("a1")?;
    test.form("b", &[&moved])?;
    until("the old peer to be refused", || {
        same(slots(&stale, "MISMATCH")?, ["1"])
    })?;
    same(
        [slots(&stale, "CONNECTED")?, slots(&moved, "CONNECTED")?],
        [["0"], ["0"]],
    )
}

fn a_port_that_the_host_holds_is_named_and_its_node_avoided(test: &Test<Simulated>) -> Result<()> {
    let (held, sound) = (test.node("held", Some(1))?, test.node("sound", Some(1))?);
    let service = std::net::TcpListener::bind((held.machine.hardware.address, 50000))?;
    test.add_domain("d", 0)?;
    test.add(worker("pinned", "d", &held))?;
    test.kube.expect(
        Kind::Domain,
        "d",
        &condition("Degraded", true, "DaemonFailing", "nvidia-imex.service"),
    )?;
    test.add(pod("free", &json!({GPU: 1, CHANNEL: 1})).domain("d"))?;
    same(test.node_of("free")?, sound.name())?;
    drop(service);
    test.expect_members("d", &[(&held, 0), (&sound, 1)])?;
    same(
        sum(
            &scrape(held.machine.hardware.address, "metrics")?,
            "oarlock_daemon_restarts_total",
            &["imex"],
        ) >= 1.0,
        true,
    )
}

fn a_node_that_comes_back_with_another_address_or_clique_appears_once(
    test: &Test<Simulated>,
) -> Result<()> {
    let (steady, mut mover) = (test.node("a", Some(1))?, test.node("b", Some(1))?);
    test.form("d", &[&steady, &mover])?;
    let (before, address) = (daemons(&[&steady]), test.cluster.address()?);
    mover.reboot_with(|hardware| hardware.address = address)?;
    let addresses = json!({"status": {"addresses": [{"type": "InternalIP", "address": address}]}});
    test.kube
        .patch(Kind::Node, &format!("{}/status", mover.name()), &addresses)?;
    expect_connected(&[&mover, &steady])?;

    mover.reboot_with(|hardware| hardware.gpus.iter_mut().for_each(|gpu| gpu.rack = Some(2)))?;
    test.expect_members("d", &[(&steady, 0), (&mover, 0)])?;
    let domain = test.kube.get(Kind::Domain, "d")?;
    same(
        items(&domain["status"]["nodes"])[1]["cliqueID"]
            .as_str()
            .map(|id| &id[..4]),
        Some("0202"),
    )?;
    expect_connected(&[&mover])?;
    same(daemons(&[&steady]), before)
}

fn a_daemon_that_exits_at_start_leaves_its_last_words(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", Some(1))?;
    node.machine.sim.inject(NODE, Fault::ImexExits)?;
    test.add_domain("d", 0)?;
    test.add(worker("p", "d", &node))?;
    test.kube.expect(
        Kind::Domain,
        "d",
        &condition("Ready", false, "DaemonFailing", "version is not matching"),
    )?;
    test.kube
        .expect(Kind::Pod, "p", &held_back("version is not matching"))?;
    node.machine.sim.clear(NODE, Fault::ImexExits)?;
    test.expect_phase("p", "Running").map(drop)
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

//! An upgrade from the previous release's own program and manifests, on real kubelets.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use super::fixtures::{CHANNEL, GPU, IMEX_DAEMON, MPS_DAEMON, REPORT, SHARED, STAY, pod, same};
use super::real_path::MPS_REPORT;
use super::{Test, scenarios};
use crate::rig::kube::{Kind, text};
use crate::rig::real::{Real, RealNode, SYSTEM};
use crate::rig::{throughout, until};

scenarios! { Real: an_upgrade_disturbs_no_sharer_no_domain_and_no_place_in_the_queue }

const IMAGE: &str = concat!("oarlock:", env!("CARGO_PKG_VERSION"));

fn is_new(test: &Test<Real>, node: &RealNode, component: &str) -> Result<bool> {
    let name = test.cluster.system_pod(node, component)?;
    let pod = test.kube.in_namespace(SYSTEM).get(Kind::Pod, &name)?;
    Ok(pod["spec"]["containers"][0]["image"] == IMAGE)
}

fn an_upgrade_disturbs_no_sharer_no_domain_and_no_place_in_the_queue(
    test: &Test<Real>,
) -> Result<()> {
    let nodes = &test.cluster.nodes;
    test.share(
        &json!({}),
        &json!([{"devices": {"indices": [0]}, "strategy": "MPS", "shares": 4}]),
    )?;
    test.expect_shared()?;
    let worker = |name| pod(name, &json!({GPU: 3, CHANNEL: 1})).min_member("all");
    test.kube.create(Kind::Job, &worker("train").job(2, 2))?;
    for node in nodes {
        test.add(&pod(node.name(), &json!({SHARED: 1})).on(node.name()))?;
    }
    let (gang, domain) = (test.kube.only(Kind::Gang)?, test.kube.only(Kind::Domain)?);
    let whole = json!({"status": {"phase": "Running", "running": 2}});
    let ready = json!({"status": {"status": "Ready", "readyNodes": 2}});
    test.kube.expect(Kind::Gang, &gang, &whole)?;
    test.kube.expect(Kind::Domain, &domain, &ready)?;
    until("the sharers to be bound", || same(test.bound()?.len(), 4))?;
    let pods = test.bound()?;
    pods.iter()
        .try_for_each(|pod| test.expect_phase(pod, "Running").map(drop))?;
    // By their names they would start in the other order.
    for name in ["older", "newer"] {
        test.add_gang(name, &json!({"minMember": 2}))?;
        for member in [format!("{name}-0"), format!("{name}-1")] {
            test.add(&pod(&member, &json!({GPU: 3})).gang(name))?;
        }
        test.expect_waiting(&format!("{name}-1"), "Unschedulable", GPU)?;
    }
    let daemons = || {
        let each = nodes
            .iter()
            .map(|node| Ok([node.pids(MPS_DAEMON)?, node.pids(IMEX_DAEMON)?].concat()));
        each.collect::<Result<Vec<_>>>()
    };
    let before = daemons()?;
    ensure!(
        before.iter().all(|own| own.len() == 2),
        "the daemons are {before:?}"
    );
    same(is_new(test, &nodes[0], "agent")?, false)?;

    let undisturbed = || {
        same(&daemons()?, &before)?;
        pods.iter().try_for_each(|pod| test.expect_undisturbed(pod))
    };
    test.cluster.kube().apply_folder("config/default")?;
    for node in nodes {
        until("the new agent", || same(is_new(test, node, "agent")?, true))?;
    }
    test.cluster.expect_serving()?;
    throughout(
        Duration::from_secs(15),
        "all to stay as it was",
        undisturbed,
    )?;
    test.kube.check(Kind::Gang, &gang, &whole)?;
    test.kube.check(Kind::Domain, &domain, &ready)?;
    until("a clean audit", || {
        test.kube.oarlock("audit", "")?.expect(0, &[])
    })?;

    // The new agent works with the old keeper's daemon.
    let late = pod("late", &json!({SHARED: 1})).on(nodes[0].name());
    test.add(&late.script(&format!("{MPS_REPORT}; {REPORT}; {STAY}")))?;
    same(test.report("late", "main")?.get("THREADS"), "25.0")?;
    same(is_new(test, &nodes[0], "keeper")?, false)?;
    undisturbed()?;
    let events = test.kube.kubectl(&[
        "get",
        "events",
        "--field-selector=reason=Killing",
        "-o",
        "name",
    ])?;
    same(events.trim(), "")?;

    test.kube
        .kubectl(&["delete", "job", "train", "--cascade=foreground"])?;
    test.kube.expect(Kind::Gang, "older", &whole)?;
    same(
        text(&test.kube.get(Kind::Gang, "newer")?["status"]["phase"]),
        "Pending",
    )?;
    for name in ["late", nodes[0].name(), nodes[1].name()] {
        test.remove(name)?;
    }
    for node in nodes {
        until("the new keeper", || {
            same(is_new(test, node, "keeper")?, true)
        })?;
    }
    Ok(())
}

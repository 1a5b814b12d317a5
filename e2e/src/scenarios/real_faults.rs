//! A power cut, a partition and a full disk, on real kubelets.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use super::fixtures::{CHANNEL, IMEX_DAEMON, MPS_DAEMON, REPORT, SHARED, STAY, pod, same};
use super::real_path::MPS_REPORT;
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition, items};
use crate::rig::real::{Real, RealNode};
use crate::rig::{throughout, until};

scenarios! { Real:
    a_domain_and_its_sharers_outlast_a_partition_and_return_after_a_power_cut,
    a_full_state_folder_stops_no_pod_and_is_written_once_it_has_room,
    only_the_keepers_own_user_can_reach_its_socket,
}

fn daemons(node: &RealNode) -> Result<Vec<String>> {
    Ok([node.pids(MPS_DAEMON)?, node.pids(IMEX_DAEMON)?].concat())
}

fn sharer(name: &str, node: &RealNode) -> super::fixtures::Pod {
    pod(name, &json!({SHARED: 1, CHANNEL: 1}))
        .domain("d")
        .on(node.name())
        .script(&format!("{MPS_REPORT}; {REPORT}; {STAY}"))
}

fn expect_served(test: &Test<Real>, name: &str) -> Result<()> {
    let report = test.report(name, "main")?;
    ensure!(
        report.get("APP").ends_with("with 40779M and 50%")
            && report.get("DEVICES").contains("channel0"),
        "{}",
        report.0
    );
    Ok(())
}

fn a_domain_and_its_sharers_outlast_a_partition_and_return_after_a_power_cut(
    test: &Test<Real>,
) -> Result<()> {
    let [steady, victim] = &test.cluster.nodes;
    test.share(
        &json!({}),
        &json!([{"devices": {"indices": [0]}, "strategy": "MPS", "shares": 2}]),
    )?;
    test.add_domain("d", 0)?;
    for node in [steady, victim] {
        test.add(&sharer(node.name(), node))?;
        expect_served(test, node.name())?;
    }
    let whole = json!({"status": {"readyNodes": 2, "nodes": [{"name": victim.name(), "index": 1}], "conditions": [{"type": "Degraded", "status": "False"}]}});
    test.kube.expect(Kind::Domain, "d", &whole)?;
    let before = [daemons(steady)?, daemons(victim)?];

    victim.set_link(false)?;
    let marked = test.kube.expect(
        Kind::Domain,
        "d",
        &condition("Degraded", true, "NodeLost", victim.name()),
    );
    victim.set_link(true)?;
    marked?;
    test.kube.expect(Kind::Domain, "d", &whole)?;
    same([daemons(steady)?, daemons(victim)?], before.clone())?;
    [steady, victim]
        .into_iter()
        .try_for_each(|node| test.expect_undisturbed(node.name()))?;

    victim
        .machine
        .sim
        .set_compute_mode(victim.machine.gpu(0), 0)?;
    victim.power_on()?;
    test.expect_phase(victim.name(), "Failed")?;
    test.cluster.expect_serving()?;
    test.add(&sharer("again", victim))?;
    expect_served(test, "again")?;
    test.kube.expect(Kind::Domain, "d", &whole)?;
    same(
        (
            daemons(steady)?,
            victim.machine.sim.compute_mode(victim.machine.gpu(0)),
        ),
        (before[0].clone(), 3),
    )?;
    until("the ledger to have only the new pod", || {
        let devices = test.kube.check(
            Kind::Devices,
            victim.name(),
            &condition("Consistent", true, "Agreed", ""),
        )?;
        same(
            items(&devices["status"]["devices"][0]["allocations"]).len(),
            1,
        )
    })
}

fn a_full_state_folder_stops_no_pod_and_is_written_once_it_has_room(
    test: &Test<Real>,
) -> Result<()> {
    let (node, folder) = (&test.cluster.nodes[0], "/var/lib/oarlock/agent");
    test.share_on(
        node.name(),
        &json!([{"devices": {"indices": [0]}, "strategy": "MPS", "shares": 2}]),
    )?;
    test.add_domain("d", 0)?;
    test.add(&sharer("first", node))?;
    expect_served(test, "first")?;
    let before = daemons(node)?;
    node.shell(&format!(
        "cp -a {folder} /run/saved; mount -t tmpfs -o size=64k small {folder}; cp /run/saved/* {folder}; rm -r /run/saved; cat /dev/zero > {folder}/fill || true"
    ))?;
    let outcome = (|| {
        test.add(&sharer("second", node))?;
        expect_served(test, "second")?;
        test.cluster.replace_agent(node)?;
        let both = json!({"status": {"devices": [{"allocations": [{"pod": "~/first"}, {"pod": "~/second"}]}]}});
        test.kube.expect(Kind::Devices, node.name(), &both)?;
        throughout(Duration::from_secs(1), "the same daemons", || {
            same(&daemons(node)?, &before)
        })?;
        node.shell(&format!(
            "! grep -q second {folder}/ledger.json && rm {folder}/fill"
        ))?;
        until("the ledger to be written", || {
            node.shell(&format!("grep -q second {folder}/ledger.json"))
        })
    })();
    node.shell(&format!(
        "rm -f {folder}/fill; cp -a {folder} /run/saved; umount {folder}; cp /run/saved/* {folder}; rm -r /run/saved"
    ))?;
    outcome.map(drop)
}

fn only_the_keepers_own_user_can_reach_its_socket(test: &Test<Real>) -> Result<()> {
    let look = |user: u32| {
        test.cluster.nodes[0].shell(&format!(
            "setpriv --reuid {user} test -S /var/lib/oarlock/keeper/keeper.sock"
        ))
    };
    same((look(0).is_ok(), look(1000).is_ok()), (true, false))
}

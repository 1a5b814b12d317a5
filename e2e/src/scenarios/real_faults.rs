//! A failed GPU, a power cut, a partition and a full disk, on real kubelets.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use oarlock_hardware::Event;
use serde_json::json;

use super::fixtures::{CHANNEL, GPU, IMEX_DAEMON, MPS_DAEMON, REPORT, SHARED, STAY, pod, same};
use super::real_path::MPS_REPORT;
use super::recovery::strict_job;
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition, items};
use crate::rig::real::{Real, RealNode};
use crate::rig::{throughout, until};

scenarios! { Real:
    a_domain_and_its_sharers_outlast_a_partition_and_return_after_a_power_cut,
    a_full_state_folder_stops_no_pod_and_is_written_once_it_has_room,
    only_the_keepers_own_user_can_reach_its_socket,
    a_gang_restarts_on_sound_gpus_after_a_fatal_xid,
}

impl Test<'_, Real> {
    /// Runs a gang of two, fails one of its GPUs, and mends that once the gang has recovered. Returns when the Job was
    /// submitted, and when the GPU failed.
    pub fn heal(&self, action: &str) -> Result<(Instant, Instant)> {
        let worker = pod("train", &json!({GPU: 2})).annotation("oarlock.dev/placement", "Spread");
        let (job, submitted) = (strict_job(worker, 2, action), Instant::now());
        self.kube.create(Kind::Job, &job)?;
        let before = self.running("train", 2)?;
        let gpus_of = |pod: &str| {
            let node = self.cluster.node_of(&self.kube.get(Kind::Pod, pod)?)?;
            let indices = self.report(pod, "main")?.gpus(&node.machine)?;
            anyhow::Ok((
                node,
                indices
                    .into_iter()
                    .map(|gpu| node.machine.gpu(gpu))
                    .collect::<Vec<_>>(),
            ))
        };
        let (node, gpus) = gpus_of(&before[0].0)?;
        self.kube.expect(
            Kind::Gang,
            &self.kube.only(Kind::Gang)?,
            &json!({"status": {"running": 2}}),
        )?;
        let failed = Instant::now();
        node.machine.sim.emit(gpus[0], Event::Xid(79))?;

        let after = self.recovered(2);
        let sound = after.and_then(|after| {
            same(after.contains(&before[1]), action == "ReplaceMember")?;
            after
                .iter()
                .try_for_each(|(pod, _)| same(gpus_of(pod)?.1.contains(&gpus[0]), false))
        });
        self.kube
            .oarlock(&format!("clear-fault {} {}", node.name(), gpus[0]), "")?
            .expect(0, &[])?;
        sound.map(|()| (submitted, failed))
    }
}

fn a_gang_restarts_on_sound_gpus_after_a_fatal_xid(test: &Test<Real>) -> Result<()> {
    test.heal("RestartGang").map(drop)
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

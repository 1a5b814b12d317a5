//! MIG instances on real kubelets.

use std::time::Duration;

use anyhow::{Result, ensure};
use oarlock_hardware::mig::Instance;
use serde_json::json;

use super::fixtures::{GPU, REPORT, Report, STAY, container, pod, same};
use super::mig_steps::{G1, G2, G3, G7};
use super::{Test, scenarios};
use crate::rig::kube::Kind;
use crate::rig::machine::Machine;
use crate::rig::real::Real;
use crate::rig::within;

scenarios! { Real:
    instances_are_cut_for_containers_and_again_after_a_power_cut,
}

impl Report {
    /// The one instance that a real container can use, with its GPU.
    pub fn instance(&self, machine: &Machine) -> Result<(usize, Instance)> {
        let paths: Vec<&str> = self.get("DEVICES").split(' ').collect();
        let (gpu, instance) = machine.instance_behind(&paths)?;
        same(self.gpus(machine)?, [gpu])?;
        same(
            paths
                .iter()
                .filter(|path| path.contains("/nvidia-caps/"))
                .count(),
            2,
        )?;
        Ok((gpu, instance))
    }
}

fn instances_are_cut_for_containers_and_again_after_a_power_cut(test: &Test<Real>) -> Result<()> {
    let node = &test.cluster.nodes[1];
    let machine = &node.machine;
    let rules = json!([
        {"devices": {"indices": [0]}, "strategy": "MIG", "mig": {"onDemand": true}},
        {"devices": {"indices": [1]}, "strategy": "MIG", "mig": {"profiles": {"1g.20gb": 4}}},
    ]);
    test.share_on(node.name(), &rules)?;
    test.expect_shared()?;
    let script = format!("{REPORT}; {STAY}");
    let containers = [
        ("main", G1),
        ("half", G3),
        ("fixed", "nvidia.com/mig-1g.20gb"),
    ];
    let specs = containers.map(|(name, resource)| container(name, &json!({resource: 1}), &script));
    let init = [container("init", &json!({G2: 1}), "true")];
    test.add(
        &pod("p", &json!({}))
            .spec("containers", json!(specs))
            .spec("initContainers", json!(init))
            .spec("restartPolicy", json!("Always")),
    )?;
    let instances = |pod: &str, names: &[&str]| -> Result<Vec<(usize, Instance)>> {
        names
            .iter()
            .map(|name| test.report(pod, name)?.instance(machine))
            .collect()
    };
    let before = instances("p", &["main", "half", "fixed"])?;
    same(
        before
            .iter()
            .map(|(gpu, own)| (*gpu, own.profile))
            .collect::<Vec<_>>(),
        [(0, 19), (0, 9), (1, 15)],
    )?;

    // These wait for the idle instances to be merged, and the second for the first.
    for name in ["large", "last"] {
        test.add(&pod(name, &json!({G7: 1})).spec("restartPolicy", json!("Always")))?;
    }
    test.cluster.replace_agent(node)?;
    same(&instances("p", &["main", "half", "fixed"])?, &before)?;
    test.remove("p")?;
    let [(_, large)] = &instances("large", &["main"])?[..] else {
        anyhow::bail!("not one instance")
    };
    same(machine.slots(0)?, [(0, 0)])?;

    // The kubelet may refuse a pod before the agent is back. Then the one that waits takes its place.
    node.power_on()?;
    let runs_again =
        json!({"status": {"containerStatuses": [{"restartCount": 1, "state": {"running": {}}}]}});
    let name = within(
        Duration::from_mins(3),
        "a pod to run on the instance again",
        || {
            let restarted = test
                .kube
                .check(Kind::Pod, "large", &runs_again)
                .map(|_| "large");
            restarted.or_else(|_| {
                test.kube
                    .check(Kind::Pod, "last", &json!({"status": {"phase": "Running"}}))
                    .map(|_| "last")
            })
        },
    )?;
    let (_, again) = test.report(name, "main")?.instance(machine)?;
    ensure!(
        again.uuid() != large.uuid(),
        "the instance outlasted the power cut"
    );
    test.expect_allocatable(node, "nvidia.com/mig-1g.20gb", 4)?;

    ["last", "large"]
        .into_iter()
        .try_for_each(|name| test.remove(name))?;
    test.unshare()?;
    test.expect_allocatable(node, GPU, 4)?;
    same(
        [machine.is_in_mig_mode(0)?, machine.is_in_mig_mode(1)?],
        [false; 2],
    )
}

//! From `kubectl apply` to running containers, and back to nothing, on real kubelets.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use oarlock_hardware::{CHANNEL_MAJOR, Fault, NODE};
use serde_json::{Value, json};

use super::fixtures::{
    CHANNEL, GPU, IMEX_DAEMON, MPS_DAEMON, Pod, REPORT, SHARED, STAY, pod, same,
};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition, text};
use crate::rig::real::{Real, RealNode};
use crate::rig::{source, throughout, until};

scenarios! { Real:
    a_job_runs_as_a_gang_in_a_derived_domain,
    a_job_runs_in_a_hand_written_group_and_domain,
    a_gang_that_does_not_fit_holds_nothing_and_starts_when_room_appears,
    two_pods_share_a_gpu_under_the_limits_of_its_daemon,
    a_pod_from_another_namespace_never_gets_a_channel,
}

/// Asks the daemon for its own limits and attaches as a CUDA process would.
pub const MPS_REPORT: &str = "ask() { echo $1 | nvidia-cuda-mps-control; }; echo THREADS=$(ask get_default_active_thread_percentage); \
    echo MEMORY=$(ask 'get_default_device_pinned_mem_limit 0'); echo APP=$(cuda-app)";

impl Test<'_, Real> {
    pub fn add(&self, pod: &Pod) -> Result<()> {
        self.kube.create(Kind::Pod, &pod.0)
    }

    pub fn expect_allocatable(&self, node: &RealNode, resource: &str, units: u32) -> Result<()> {
        self.kube
            .expect(
                Kind::Node,
                node.name(),
                &json!({"status": {"allocatable": {resource: units.to_string()}}}),
            )
            .map(drop)
    }
}

pub fn expect_untouched(node: &RealNode) -> Result<()> {
    until(&format!("{} to be as it was", node.name()), || {
        same(
            [node.pids(MPS_DAEMON)?, node.pids(IMEX_DAEMON)?]
                .concat()
                .len(),
            0,
        )?;
        same(
            node.machine
                .hardware
                .gpus
                .iter()
                .map(|gpu| node.machine.sim.compute_mode(&gpu.uuid))
                .max(),
            Some(0),
        )?;
        same(
            node.shell(
                "ls /var/lib/oarlock/mps /var/lib/oarlock/imex/* 2> /dev/null | grep -v : || true",
            )?
            .trim(),
            "",
        )
    })
}

/// Deletes what a scenario made, and checks that the nodes return to how they were.
pub fn clear(test: &Test<Real>) -> Result<()> {
    _ = test.unshare();
    test.kube
        .kubectl(&["delete", "jobs,pods,cdom", "--all", "--wait=false"])?;
    until("the pods to go", || {
        same(test.kube.list(Kind::Pod)?.len(), 0)
    })?;
    for node in &test.cluster.nodes {
        expect_untouched(node)?;
        test.expect_allocatable(node, GPU, 4)?;
    }
    Ok(())
}

pub fn train_job() -> Result<Value> {
    Ok(serde_saphyr::from_str(&std::fs::read_to_string(source(
        "e2e/assets/train.yaml",
    ))?)?)
}

/// Runs the job with the second node's daemon held back, and checks what each worker saw.
fn run_train_job(
    test: &Test<Real>,
    job: &Value,
    while_held: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let slow = &test.cluster.nodes[1].machine.sim;
    slow.inject(NODE, Fault::ImexStaysUnready)?;
    let earlier = test
        .cluster
        .nodes
        .each_ref()
        .map(|node| node.machine.sim.noted("imex ready").len());
    test.kube.apply(&job.to_string())?;
    let held = (|| {
        test.kube.expect(
            Kind::Domain,
            &test.kube.only(Kind::Domain)?,
            &condition("Ready", false, "WaitingForDaemons", "waiting for node-2"),
        )?;
        while_held()
    })();
    slow.clear(NODE, Fault::ImexStaysUnready)?;
    held?;
    test.kube.expect(
        Kind::Job,
        "train",
        &json!({"status": {"succeeded": 2, "failed": null}}),
    )?;
    let pods = test.kube.list(Kind::Pod)?;
    same(pods.len(), 2)?;
    for (node, earlier) in test.cluster.nodes.iter().zip(earlier) {
        let pod = pods
            .iter()
            .find(|pod| pod["spec"]["nodeName"] == node.name())
            .context("a node got no worker")?;
        let report = test.report(text(&pod["metadata"]["name"]), "worker")?;
        same(report.gpus(&node.machine)?, [0, 1, 2, 3])?;
        same(
            report.get("DEVICES"),
            "/dev/nvidia0 /dev/nvidia1 /dev/nvidia2 /dev/nvidia3",
        )?;
        same(
            report.get("CHANNEL"),
            format!("character special file {CHANNEL_MAJOR:x}:0 666"),
        )?;
        let ready = *node
            .machine
            .sim
            .noted("imex ready")
            .get(earlier)
            .context("no daemon came up")?
            / 1000;
        ensure!(
            report.get("STARTED").parse::<u64>()? >= ready,
            "the worker on {} started before its daemon",
            node.name()
        );
    }
    test.kube
        .expect(
            Kind::Gang,
            &test.kube.only(Kind::Gang)?,
            &json!({"status": {"phase": "Finished", "succeeded": 2}}),
        )
        .map(drop)
}

fn started_on(test: &Test<Real>) -> Result<Vec<String>> {
    let pods = test.kube.list(Kind::Pod)?;
    Ok(pods
        .iter()
        .filter(|pod| pod["status"]["phase"] != "Pending")
        .map(|pod| text(&pod["spec"]["nodeName"]).into())
        .collect())
}

fn a_job_runs_as_a_gang_in_a_derived_domain(test: &Test<Real>) -> Result<()> {
    run_train_job(test, &train_job()?, || {
        until("the first node's worker", || {
            same(started_on(test)?, ["node-1"])
        })?;
        throughout(
            Duration::from_secs(2),
            "the second to wait for its daemon",
            || same(started_on(test)?, ["node-1"]),
        )
    })?;
    test.kube.delete(Kind::Job, "train")?;
    until("the derived objects to go", || {
        same(
            [test.kube.list(Kind::Gang)?, test.kube.list(Kind::Domain)?]
                .concat()
                .len(),
            0,
        )
    })
}

fn a_job_runs_in_a_hand_written_group_and_domain(test: &Test<Real>) -> Result<()> {
    test.add_gang(
        "train",
        &json!({"minMember": 2, "topology": {"required": "nvidia.com/gpu.clique"}}),
    )?;
    test.add_domain("train", 2)?;
    let mut job = train_job()?;
    job["spec"]["template"]["metadata"] = json!({"labels": {"oarlock.dev/pod-group": "train", "oarlock.dev/compute-domain": "train"}});
    run_train_job(test, &job, || {
        test.kube
            .expect(Kind::Domain, "train", &json!({"status": {"readyNodes": 1}}))?;
        throughout(Duration::from_secs(4), "numNodes to hold both back", || {
            same(started_on(test)?.len(), 0)
        })
    })?;
    test.kube
        .kubectl(&["delete", "gang/train", "cdom/train", "--timeout=60s"])
        .map(drop)
}

fn a_gang_that_does_not_fit_holds_nothing_and_starts_when_room_appears(
    test: &Test<Real>,
) -> Result<()> {
    test.add(&pod("blocker", &json!({GPU: 1})).by_default_scheduler())?;
    test.expect_phase("blocker", "Running")?;
    test.kube.apply(&train_job()?.to_string())?;
    test.kube.expect(
        Kind::Gang,
        &test.kube.only(Kind::Gang)?,
        &condition("Scheduled", false, "Unschedulable", "1 of 2 members fit"),
    )?;
    same(test.bound()?, ["blocker"])?;
    test.remove("blocker")?;
    test.kube
        .expect(
            Kind::Job,
            "train",
            &json!({"status": {"succeeded": 2, "failed": null}}),
        )
        .map(drop)
}

fn two_pods_share_a_gpu_under_the_limits_of_its_daemon(test: &Test<Real>) -> Result<()> {
    test.share(
        &json!({}),
        &json!([{"devices": {"indices": [1]}, "strategy": "MPS", "shares": 4, "memoryPerShare": "18Gi"}]),
    )?;
    for node in &test.cluster.nodes {
        // Two users, since one user's clients wait for another's unless the daemon is told otherwise.
        let name = |user: u32| format!("{}-user-{user}", node.name());
        for user in [0, 1000] {
            let sharer = pod(&name(user), &json!({SHARED: 1}))
                .on(node.name())
                .script(&format!("{MPS_REPORT}; {REPORT}; {STAY}"));
            test.add(&sharer.spec("securityContext", json!({"runAsUser": user})))?;
        }
        let gpu = node.machine.gpu(1);
        for user in [0, 1000] {
            let report = test.report(&name(user), "main")?;
            same(report.gpus(&node.machine)?, [1])?;
            let given = [
                "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT",
                "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
            ]
            .map(|name| report.get(name));
            same(given, ["0=18432M", "25"])?;
            same(
                (report.get("MEMORY"), report.get("THREADS")),
                ("18G", "25.0"),
            )?;
            same(
                report.get("APP"),
                format!("attached to {gpu} with 18432M and 25%"),
            )?;
        }
        same(
            [0, 1].map(|index| node.machine.sim.compute_mode(node.machine.gpu(index))),
            [0, 3],
        )?;
        test.expect_allocatable(node, GPU, 3)?;
        let number = |script| anyhow::Ok(node.shell(script)?.trim().parse::<u64>()?);
        let shm = number(
            "awk '/oarlock.*shm/ { sub(/.*size=/, \"\"); sub(/k.*/, \"\"); print; exit }' /proc/mounts",
        )?;
        let memory = number("awk '/MemTotal/ { print $2 }' /proc/meminfo")?;
        ensure!(
            shm * 4 <= memory / 2,
            "four tmpfs of {shm} KiB could take over half of {memory} KiB"
        );
    }
    Ok(())
}

fn a_pod_from_another_namespace_never_gets_a_channel(test: &Test<Real>) -> Result<()> {
    let member = pod("p", &json!({CHANNEL: 1}))
        .domain("d")
        .on("node-1")
        .by_default_scheduler();
    test.add_domain("d", 0)?;
    test.add(&member)?;
    ensure!(
        test.report("p", "main")?
            .get("DEVICES")
            .contains("channel0"),
        "the member has no channel"
    );

    // The same names, first with no domain behind them and then with one of its own.
    let other = Test {
        cluster: test.cluster,
        kube: test
            .kube
            .new_namespace(&format!("{}-other", test.kube.namespace))?,
    };
    let refused = (|| {
        other.add(&member)?;
        other
            .kube
            .expect_event("p", "ComputeDomainMissing", "does not exist")?;
        other.add_domain("d", 0)?;
        other.kube.expect(
            Kind::Domain,
            "d",
            &condition("Ready", false, "NodeContested", &test.kube.namespace),
        )?;
        other.kube.expect(
            Kind::Pod,
            "p",
            &super::domains::held_back("belongs to another ComputeDomain"),
        )?;
        other
            .kube
            .check(Kind::Pod, "p", &json!({"status": {"phase": "Pending"}}))
    })();
    other.kube.kubectl(&["delete", "pods,cdom", "--all"])?;
    refused.map(drop)
}

//! GPUs, nodes and links fail under real Jobs.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use oarlock_hardware::{Event, Fault, Hardware};
use serde_json::{Value, json};

use super::fixtures::{CHANNEL, GPU, Pod, SHARED, device, pod, same};
use super::steps::{gpu_pod, name_of};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition, sum, text};
use crate::rig::simulated::{Simulated, SimulatedNode, scrape};
use crate::rig::until;

scenarios! { Simulated:
    a_gpu_that_vanishes_is_reported_everywhere_and_evicts_nothing,
    the_gpus_that_move_up_into_a_vanished_ones_index_stay_healthy,
    a_shared_gpus_fault_reaches_all_its_holders,
    a_member_is_replaced_on_the_spare_that_was_held_for_it,
    a_gang_restarts_in_another_clique_where_its_own_has_no_spare,
    a_job_gets_over_a_lost_node_whose_pod_never_ends,
    a_node_that_is_cut_off_from_its_domain_is_replaced,
    a_gpu_that_keeps_failing_stays_out_until_it_is_cleared,
    a_gang_whose_gpus_all_do_nothing_is_idle_until_one_works,
}

const ON_FAULT: &str = "oarlock.dev/on-device-fault";

/// It fails at the first pod that ends without the condition `DisruptionTarget`.
pub fn strict_job(worker: Pod, pods: usize, action: &str) -> Value {
    let worker = worker.min_member("all").annotation(ON_FAULT, action);
    let mut job = worker.job(pods, pods);
    let rule = json!({"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]});
    job["spec"]["podFailurePolicy"] = json!({"rules": [rule]});
    job["spec"]["backoffLimit"] = json!(0);
    job
}

/// A whole node in a domain.
fn worker() -> Pod {
    pod("train", &json!({GPU: 4, CHANNEL: 1}))
        .annotation("oarlock.dev/topology-required", "nvidia.com/gpu.clique")
}

/// A running pod's name, and its node's.
pub type Places = Vec<(String, String)>;

impl<C> Test<'_, C> {
    /// Waits until just so many of the Job's pods are active, and all of them run. They are in their nodes' order.
    pub fn running(&self, job: &str, count: usize) -> Result<Places> {
        until(&format!("{count} pods of {job} to run"), || {
            let mut pods = self.active()?;
            pods.retain(|pod| pod["metadata"]["labels"]["job-name"] == job);
            let phases: Vec<_> = pods
                .iter()
                .map(|pod| text(&pod["status"]["phase"]))
                .collect();
            same(phases, vec!["Running"; count])?;
            let place = |pod| {
                (
                    name_of(pod).to_owned(),
                    text(&pod["spec"]["nodeName"]).to_owned(),
                )
            };
            let mut places: Places = pods.iter().map(place).collect();
            places.sort_by(|a, b| a.1.cmp(&b.1));
            Ok(places)
        })
    }

    /// Waits until the namespace's one gang has recovered once, and returns where the Job `train` runs then.
    pub fn recovered(&self, count: usize) -> Result<Places> {
        let recovery = json!({"restarts": 1, "stage": "Ended"});
        let status =
            json!({"status": {"recovery": recovery, "trouble": null, "reservation": null}});
        self.kube
            .expect(Kind::Gang, &self.kube.only(Kind::Gang)?, &status)?;
        self.running("train", count)
    }
}

impl Test<'_, Simulated> {
    /// Nodes whose GPUs are in these cliques, or in none.
    pub fn fleet(&self, cliques: &[Option<u8>]) -> Result<Vec<SimulatedNode>> {
        let mut nodes = Vec::new();
        for (number, clique) in cliques.iter().enumerate() {
            let hardware = |address| Hardware::new(address, 4, *clique, 0);
            nodes.push(self.bare_node(&format!("n{number}"), hardware)?);
            nodes[number].boot()?;
        }
        for (node, clique) in nodes.iter().zip(cliques) {
            node.expect_ready()?;
            node.expect_allocatable(GPU, 4)?;
            let labels =
                json!({"metadata": {"labels": {"nvidia.com/gpu.clique": clique.map(|_| "~")}}});
            self.kube.expect(Kind::Node, node.name(), &labels)?;
        }
        Ok(nodes)
    }
}

pub fn named<'a>(nodes: &'a [SimulatedNode], name: &str) -> Result<&'a SimulatedNode> {
    let node = nodes.iter().find(|node| node.name() == name);
    node.with_context(|| format!("{name} is not a node of this test"))
}

fn fail(node: &SimulatedNode, gpu: usize) -> Result<()> {
    Ok(node
        .machine
        .sim
        .emit(node.machine.gpu(gpu), Event::Xid(79))?)
}

fn a_gpu_that_vanishes_is_reported_everywhere_and_evicts_nothing(
    test: &Test<Simulated>,
) -> Result<()> {
    let (kube, mut nodes) = (&test.kube, test.fleet(&[None; 3])?);
    test.add_workload(Kind::Job, gpu_pod("train", 4).min_member("all").job(2, 2))?;
    let (before, gang) = (test.running("train", 2)?, kube.only(Kind::Gang)?);
    let (member, name) = &before[0];
    let node = nodes
        .iter_mut()
        .find(|own| own.name() == name)
        .context("no node")?;
    let gpu = node.machine.gpu(1).to_owned();
    node.machine.sim.inject(&gpu, Fault::Vanished)?;

    let cause = format!("pod {member} on node {name}: device {gpu} (index 1) has the fault");
    for agent in ["the same", "a new one"] {
        kube.expect(
            Kind::Gang,
            &gang,
            &condition("Degraded", true, "DeviceFault", &cause),
        )?;
        let gone = json!({"id": gpu, "vanished": true, "fatal": true, "offers": null});
        node.expect(&json!({"status": {"healthy": "3/4", "devices": [gone]}}))?;
        until(&format!("the metric of {agent}"), || {
            let page = scrape(node.machine.hardware.address, "metrics")?;
            let series = page
                .lines()
                .find(|line| line.starts_with("oarlock_device_healthy") && line.contains(&gpu));
            ensure!(
                series.is_some_and(|line| line.ends_with(" 0.0")),
                "it is {series:?}"
            );
            same(sum(&page, "oarlock_device_healthy", &[]), 3.0)
        })?;
        node.start_agent()?;
    }
    for object in [member, "train", &gang] {
        kube.expect_event(object, "DeviceFault", &cause)?;
    }
    kube.expect(
        Kind::Node,
        name,
        &condition("DeviceFault", true, "FatalFault", &gpu),
    )?;
    ensure!(kube.kubectl(&["get", "gangs"])?.contains(" Degraded "));
    let namespace = &kube.namespace;
    kube.oarlock(&format!("status -n {namespace}"), "")?
        .expect(0, &["DEGRADED GANG", &cause])?;
    kube.oarlock(&format!("explain -n {namespace} {gang}"), "")?
        .expect(0, &["It is degraded", &cause])?;
    same(&test.running("train", 2)?, &before)?;

    node.machine.sim.clear(&gpu, Fault::Vanished)?;
    node.expect(&json!({"status": {"devices": [{"id": gpu, "vanished": null}]}}))?;
    kube.oarlock(&format!("clear-fault {name} {gpu}"), "")?
        .expect(0, &[])?;
    kube.expect(Kind::Gang, &gang, &json!({"status": {"trouble": null}}))?;
    kube.expect(
        Kind::Node,
        name,
        &condition("DeviceFault", false, "DevicesHealthy", ""),
    )
    .map(drop)
}

fn the_gpus_that_move_up_into_a_vanished_ones_index_stay_healthy(
    test: &Test<Simulated>,
) -> Result<()> {
    let (kube, node) = (&test.kube, test.node("n", None)?);
    for job in ["a", "b", "c", "d"] {
        test.add_workload(Kind::Job, strict_job(gpu_pod(job, 1), 1, "ReplaceMember"))?;
        test.running(job, 1)?;
    }
    let gpu = node.machine.gpu(1);
    node.machine.sim.inject(gpu, Fault::Vanished)?;
    let moved = json!({"id": node.machine.gpu(3), "index": 2, "health": "Healthy"});
    let devices = json!([moved, {"id": gpu, "vanished": true}]);
    node.expect(&json!({"status": {"healthy": "3/4", "devices": devices}}))?;
    until("one gang alone to have been evicted", || {
        let gangs = kube.kubectl(&["get", "gangs", "-o", "jsonpath={..recovery.cause}"])?;
        same(
            (gangs.matches("has the fault").count(), gangs.contains(gpu)),
            (1, true),
        )
    })?;
    kube.oarlock(&format!("drain {} 1 --dry-run", node.name()), "")?
        .expect(2, &["give the ID"])
        .map(drop)
}

fn a_shared_gpus_fault_reaches_all_its_holders(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("n", None)?;
    let rule = json!({"devices": {"indices": [0]}, "strategy": "MPS", "shares": 4});
    test.share_on(node.name(), &json!([rule]))?;
    node.expect_allocatable(SHARED, 4)?;
    let sharer = |name| pod(name, &json!({SHARED: 1}));
    let pods = [
        sharer("alone"),
        sharer("foreign").by_default_scheduler(),
        sharer("asks").annotation(ON_FAULT, "ReplaceMember"),
        gpu_pod("bystander", 1).annotation(ON_FAULT, "ReplaceMember"),
    ];
    for pod in pods {
        test.add(pod.clone())?;
        test.expect_phase(name_of(&pod.0), "Running")?;
    }
    fail(&node, 0)?;
    for pod in ["alone", "foreign"] {
        test.kube.expect_event(pod, "DeviceFault", "Xid79")?;
    }
    test.kube.expect_event("asks", "EvictedForFault", "Xid79")?;
    test.kube.expect_gone(Kind::Pod, "asks")?;
    same(test.bound()?, ["alone", "bystander", "foreign"])
}

fn a_member_is_replaced_on_the_spare_that_was_held_for_it(test: &Test<Simulated>) -> Result<()> {
    let (kube, nodes) = (&test.kube, test.fleet(&[Some(0x71); 3])?);
    test.add_workload(Kind::Job, strict_job(worker(), 2, "ReplaceMember"))?;
    let (before, gang) = (test.running("train", 2)?, kube.only(Kind::Gang)?);
    fail(named(&nodes, &before[0].1)?, 2)?;
    let held = json!({"spec": {"onDeviceFault": "ReplaceMember"}, "status": {"reservation": {"reason": "Recovery", "nodeCount": 1}}});
    kube.expect(Kind::Gang, &gang, &held)?;
    test.add(gpu_pod("rival", 4))?;
    test.expect_waiting("rival", "Unschedulable", "")?;

    let after = test.recovered(2)?;
    ensure!(
        after.contains(&before[1]) && after.iter().all(|own| own.1 != before[0].1),
        "{after:?}"
    );
    kube.expect_event("train", "EvictedForFault", &before[0].0)?;
    kube.expect(
        Kind::Domain,
        &gang,
        &json!({"status": {"status": "Ready", "readyNodes": 2}}),
    )?;
    test.expect_waiting("rival", "Unschedulable", "")
}

fn a_gang_restarts_in_another_clique_where_its_own_has_no_spare(
    test: &Test<Simulated>,
) -> Result<()> {
    let nodes = test.fleet(&[0x72, 0x72, 0x73, 0x73].map(Some))?;
    test.add_workload(Kind::Job, strict_job(worker(), 2, "RestartGang"))?;
    let (before, gang) = (test.running("train", 2)?, test.kube.only(Kind::Gang)?);
    let uid = test.kube.get(Kind::Gang, &gang)?["metadata"]["uid"].clone();
    fail(named(&nodes, &before[1].1)?, 0)?;
    let after = test.recovered(2)?;
    let used: BTreeSet<_> = before.iter().chain(&after).map(|(_, node)| node).collect();
    same(used.len(), 4)?;
    test.kube
        .check(Kind::Gang, &gang, &json!({"metadata": {"uid": uid}}))?;
    test.kube
        .expect_event(&gang, "Recovering", "RestartGang, number 1")
}

fn a_job_gets_over_a_lost_node_whose_pod_never_ends(test: &Test<Simulated>) -> Result<()> {
    let nodes = test.fleet(&[None; 3])?;
    test.add_workload(Kind::Job, strict_job(gpu_pod("train", 4), 2, "RestartGang"))?;
    let before = test.running("train", 2)?;
    let (stranded, lost) = &before[0];
    named(&nodes, lost)?.kubelet.stop();
    let silent = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    test.kube
        .patch(Kind::Node, &format!("{lost}/status"), &silent)?;

    let after = test.recovered(2)?;
    let used: Vec<_> = after.iter().map(|(_, node)| node).collect();
    ensure!(
        used.contains(&&before[1].1) && !used.contains(&lost),
        "{after:?}"
    );
    test.kube
        .expect_event(stranded, "NodeLost", "marked as failed")?;
    test.kube.force_delete(stranded)
}

fn a_node_that_is_cut_off_from_its_domain_is_replaced(test: &Test<Simulated>) -> Result<()> {
    let nodes = test.fleet(&[Some(0x74); 4])?;
    test.add_workload(Kind::Job, strict_job(worker(), 3, "ReplaceMember"))?;
    let before = test.running("train", 3)?;
    // Ties go against the last node, so the first is blamed only for its number of broken links.
    let cut = named(&nodes, &before[0].1)?;
    for peer in nodes.iter().filter(|node| node.name() != cut.name()) {
        for (from, to) in [(cut, peer), (peer, cut)] {
            let address = to.machine.hardware.address.to_string();
            from.machine.sim.inject(&address, Fault::LinkCut)?;
        }
    }
    let after = test.recovered(3)?;
    ensure!(
        before[1..].iter().all(|own| after.contains(own)),
        "{after:?}"
    );
    ensure!(
        after.iter().all(|(_, node)| node != cut.name()),
        "{after:?}"
    );
    test.kube
        .expect_event(&before[0].0, "FabricBroken", "no IMEX connection")
}

fn a_gpu_that_keeps_failing_stays_out_until_it_is_cleared(test: &Test<Simulated>) -> Result<()> {
    let mut node = test.node("n", None)?;
    let (sim, gpu) = (node.machine.sim.clone(), node.machine.gpu(0).to_owned());
    for _ in 0..3 {
        sim.inject(&gpu, Fault::CallsFail)?;
        node.expect(&device(0, json!({"reason": "DriverError", "fatal": false})))?;
        test.kube.expect(
            Kind::Node,
            node.name(),
            &condition("DeviceFault", true, "PassingFault", &gpu),
        )?;
        sim.clear(&gpu, Fault::CallsFail)?;
        node.expect(&device(0, json!({"health": "Healthy"})))?;
    }
    sim.emit(&gpu, Event::Xid(74))?;
    let out = device(0, json!({"reason": "Flapping", "fatal": true}));
    node.expect(&out)?;
    node.stop_agent()?;
    node.reboot_with(|_| {})?;
    node.expect_ready()?;
    node.expect(&out)?;
    test.kube
        .oarlock(&format!("clear-fault {} 0", node.name()), "")?
        .expect(0, &[])?;
    node.expect_allocatable(GPU, 4)
}

fn a_gang_whose_gpus_all_do_nothing_is_idle_until_one_works(test: &Test<Simulated>) -> Result<()> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, 2, None, 0))?;
    node.env.push(("OARLOCK_IDLE_SECONDS", "1".into()));
    node.boot()?;
    test.add_workload(Kind::Job, strict_job(gpu_pod("train", 1), 2, "RestartGang"))?;
    let (before, gang) = (test.running("train", 2)?, test.kube.only(Kind::Gang)?);
    let (sim, gpus) = (&node.machine.sim, [0, 1].map(|gpu| node.machine.gpu(gpu)));
    gpus.iter()
        .try_for_each(|gpu| sim.inject(gpu, Fault::Idle))?;
    test.kube.expect(
        Kind::Gang,
        &gang,
        &condition("Idle", true, "NoUtilisation", "none of its 2 devices"),
    )?;
    test.kube.expect_event(&gang, "Idle", "hung run")?;
    ensure!(test.kube.kubectl(&["get", "gangs"])?.contains(" Idle "));

    sim.clear(gpus[1], Fault::Idle)?;
    test.kube
        .expect(Kind::Gang, &gang, &json!({"status": {"trouble": null}}))?;
    node.expect(&device(0, json!({"idleSince": "~"})))?;
    same(test.running("train", 2)?, before)
}

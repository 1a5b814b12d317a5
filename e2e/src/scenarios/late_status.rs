//! A node's slices or allocatable reach the scheduler before the agent's status that explains them.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use oarlock_hardware::Hardware;
use serde_json::json;

use super::fixtures::{GPU, GPU_CLASS, SHARE_CLASS, SHARED, claimant, pod, same};
use super::gpu_claims::{ALL_FOUR, bridged_node};
use super::mig_steps::{G1, G7, on_demand};
use super::{Test, scenarios};
use crate::rig::proxy::Proxy;
use crate::rig::simulated::{Simulated, SimulatedNode};
use crate::rig::{dra, throughout, until};

scenarios! { Simulated:
    a_claim_waits_for_the_links_of_a_new_nodes_gpus,
    claims_wait_to_learn_which_shares_are_of_one_gpu,
    a_pod_waits_for_the_limits_of_a_new_nodes_shares,
    pods_wait_to_learn_which_new_mig_instances_overlap,
}

/// Stands between an agent and the API server, and can refuse the writes of its status.
struct Gate(Proxy);

impl Gate {
    fn before(test: &Test<Simulated>, node: &mut SimulatedNode) -> Result<Self> {
        let (proxy, _) = test.cluster.proxy_for_agent(node, 0)?;
        Ok(Self(proxy))
    }

    fn close(&self) {
        self.0
            .set(|faults| faults.conflicts = vec!["/status"; 10_000]);
    }

    /// No pod may be bound until then.
    fn open_later(&self, test: &Test<Simulated>) -> Result<()> {
        throughout(Duration::from_secs(1), "the pods to wait", || {
            let bound = test.bound()?;
            ensure!(bound.is_empty(), "{bound:?} are bound");
            Ok(())
        })?;
        self.0.set(|faults| faults.conflicts.clear());
        Ok(())
    }
}

fn boot_without_status(test: &Test<Simulated>, node: &mut SimulatedNode) -> Result<Gate> {
    let gate = Gate::before(test, node)?;
    gate.close();
    node.boot().map(|()| gate)
}

fn a_claim_waits_for_the_links_of_a_new_nodes_gpus(test: &Test<Simulated>) -> Result<()> {
    let mut node = bridged_node(test)?;
    test.offer_to_claims(&node, &json!([{"offerAs": "DRA"}]))?;
    test.add(claimant("early", "two"))?;
    let gate = boot_without_status(test, &mut node)?;
    test.expect_published(node.name(), &ALL_FOUR)?;
    gate.open_later(test)?;
    same(test.devices_of("early")?, ["gpu-3", "gpu-0"])
}

/// The first three devices that the second claim finds in the slice are shares of two GPUs.
fn claims_wait_to_learn_which_shares_are_of_one_gpu(test: &Test<Simulated>) -> Result<()> {
    let mut node = bridged_node(test)?;
    let rule = json!({"strategy": "MPS", "shares": 4, "maxPerContainer": 3, "offerAs": "DRA"});
    test.offer_to_claims(&node, &json!([rule]))?;
    test.add_claim_template("three", &dra::spec(SHARE_CLASS, 3, None))?;
    let pods = ["first", "second"];
    for pod in pods {
        test.add(claimant(pod, "three"))?;
    }
    let gate = boot_without_status(test, &mut node)?;
    until("the slice", || {
        same(test.published(node.name(), GPU_CLASS)?.len(), 16)
    })?;
    gate.open_later(test)?;
    for pod in pods {
        let shares = test.devices_of(pod)?;
        let gpus: BTreeSet<_> = shares
            .iter()
            .map(|own| own.split("-share-").next())
            .collect();
        ensure!(gpus.len() == 1, "{pod} has {shares:?}");
        test.expect_phase(pod, "Running")?;
    }
    Ok(())
}

fn a_pod_waits_for_the_limits_of_a_new_nodes_shares(test: &Test<Simulated>) -> Result<()> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, 1, None, 0))?;
    test.share_on(node.name(), &json!([{"strategy": "MPS", "shares": 4}]))?;
    test.add(pod("greedy", &json!({SHARED: 2})))?;
    test.add(pod("modest", &json!({SHARED: 1})))?;
    let gate = boot_without_status(test, &mut node)?;
    node.expect_allocatable(SHARED, 4)?;
    gate.open_later(test)?;
    test.expect_phase("modest", "Running")?;
    test.expect_waiting("greedy", "Unschedulable", "at most 1")
}

fn pods_wait_to_learn_which_new_mig_instances_overlap(test: &Test<Simulated>) -> Result<()> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, 1, None, 0))?;
    let gate = Gate::before(test, &mut node)?;
    node.boot()?;
    node.expect_ready()?;
    node.expect_allocatable(GPU, 1)?;
    test.add(pod("large", &json!({G7: 1})))?;
    test.add(pod("small", &json!({G1: 1})))?;
    gate.close();
    test.share_on(node.name(), &on_demand())?;
    node.expect_allocatable(G1, 7)?;
    node.expect_allocatable(G7, 1)?;
    gate.open_later(test)?;
    let first = until("either pod", || test.bound()?.pop().context("none"))?;
    test.expect_phase(&first, "Running")?;
    same(test.bound()?, [first])
}

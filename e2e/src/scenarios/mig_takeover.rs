//! MIG on a node where NVIDIA's own programs run, or have run.

use std::time::Duration;

use anyhow::{Context, Result};
use oarlock_hardware::mig::Instance;
use serde_json::{Value, json};

use super::fixtures::{device, pod, same};
use super::mig_steps::{G1, G2, G3, G7, layout, on_demand};
use super::{Test, scenarios};
use crate::rig::kube::Kind;
use crate::rig::simulated::{Simulated, SimulatedNode};
use crate::rig::{throughout, until};

scenarios! { Simulated:
    beside_nvidias_mig_manager_the_agent_only_reads,
    a_pod_keeps_the_instance_that_nvidias_plugin_gave_it,
    an_instance_that_another_plugin_has_time_sliced_is_not_cut_away,
    a_divided_instance_that_a_pod_holds_keeps_a_new_layout_waiting,
    a_divided_instance_that_a_pod_holds_is_not_cut_again_for_its_layout,
    a_divided_instance_that_a_pod_holds_is_not_merged_on_demand,
}

fn beside_nvidias_mig_manager_the_agent_only_reads(test: &Test<Simulated>) -> Result<()> {
    let mut node = test.cut_node(&[&[(9, 0)]])?;
    let label = |value: Value| {
        let patch = json!({"metadata": {"labels": {"nvidia.com/mig.config": value}}});
        test.kube.patch(Kind::Node, &test.node_name("n"), &patch)
    };
    label(json!("custom"))?;
    node.boot()?;
    test.share_on(node.name(), &layout(&json!({"1g.10gb": 7})))?;
    test.expect_refusal("InvalidRule", "NVIDIA's MIG manager")?;
    node.machine.cut(0, (14, 4))?;
    node.expect_allocatable(G2, 1)?;
    same(node.machine.slots(0)?, [(9, 0), (14, 4)])?;
    label(Value::Null)?;
    node.expect_allocatable(G1, 7)?;

    // The mode was on before, and stays on.
    test.unshare()?;
    node.expect(&device(0, json!({"strategy": "Exclusive", "reason": null})))?;
    same(node.machine.slots(0)?.len(), 7)
}

fn a_pod_keeps_the_instance_that_nvidias_plugin_gave_it(test: &Test<Simulated>) -> Result<()> {
    let mut node = test.cut_node(&[&[(9, 0), (9, 4)]])?;
    let [free, held] = <[Instance; 2]>::try_from(node.machine.instances(0)?)
        .ok()
        .context("not two")?;
    node.kubelet.plant("old", G3, Some(held.uuid()));
    test.share_on(node.name(), &on_demand())?;
    node.boot()?;
    node.expect_ready()?;
    test.expect_shared()?;
    node.expect_allocatable(G1, 4)?;
    let free_id = format!("{}::mig-9-0", node.machine.gpu(0));
    until("both halves to be listed", || {
        same(node.kubelet.plugin(G3)?.healthy(), [&free_id, held.uuid()])
    })?;
    same(test.run_on_instance(&node, "new", G3)?.1, free)?;
    test.remove("new")?;
    test.add(pod("large", &json!({G7: 1})))?;
    test.expect_waiting("large", "Unschedulable", G7)?;
    expect_to_stay(&node, &held)?;
    end(test, &node, "old", G3)?;
    test.expect_phase("large", "Running").map(drop)
}

fn expect_to_stay(node: &SimulatedNode, instance: &Instance) -> Result<()> {
    throughout(Duration::from_secs(2), "the instance to stay", || {
        same(node.machine.instances(0)?.contains(instance), true)
    })
}

/// Ends a planted pod. It has no object, so only an audit shows that it has gone.
fn end(test: &Test<Simulated>, node: &SimulatedNode, pod: &str, resource: &str) -> Result<()> {
    node.kubelet.plant(pod, resource, None);
    test.kube
        .annotate_node(node.name(), "oarlock.dev/audit", Some(pod))
}

/// While the agent is away, an admin halves the GPU's one instance, and another plugin gives a half to the pod `old`.
fn divide_and_give_away(node: &mut SimulatedNode) -> Result<Instance> {
    node.agent = None;
    let (machine, gpu) = (&node.machine, &node.machine.hardware.gpus[0]);
    machine.sim.with_mig(gpu, |mig| {
        mig.instances[0].computes.clear();
        let id = mig.instances[0].id;
        mig.create_compute(gpu, id, 1)
            .and(mig.create_compute(gpu, id, 1))
    })??;
    let divided = machine.instances(0)?.remove(0);
    node.kubelet.plant("old", G1, Some(divided.uuid()));
    Ok(divided)
}

fn is_divided() -> Value {
    device(0, json!({"message": "~divided further"}))
}

fn an_instance_that_another_plugin_has_time_sliced_is_not_cut_away(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.cut_node(&[&[(9, 0)]])?;
    let held = node.machine.instances(0)?.remove(0);
    node.kubelet
        .plant("old", G3, Some(&format!("{}::3", held.uuid())));
    node.boot()?;
    test.share_on(node.name(), &layout(&json!({"7g.80gb": 1})))?;
    node.expect(&device(
        0,
        json!({"reason": "Draining", "allocations": [{"instances": [{"profile": 9, "start": 0}]}]}),
    ))?;
    expect_to_stay(&node, &held)?;
    end(test, &node, "old", G3)?;
    node.expect_allocatable(G7, 1)
}

fn a_divided_instance_that_a_pod_holds_keeps_a_new_layout_waiting(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.cut_node(&[&[(14, 0)]])?;
    let held = divide_and_give_away(&mut node)?;
    node.boot()?;
    test.share_on(node.name(), &layout(&json!({"7g.80gb": 1})))?;
    node.expect(&json!({"spec": {"sharing": [{"strategy": "MIG"}]}}))?;
    node.expect(&is_divided())?;
    expect_to_stay(&node, &held)?;
    end(test, &node, "old", G1)?;
    node.expect_allocatable(G7, 1)
}

fn a_divided_instance_that_a_pod_holds_is_not_cut_again_for_its_layout(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.mig_node(1, &layout(&json!({"2g.20gb": 1})))?;
    node.expect_allocatable(G2, 1)?;
    let held = divide_and_give_away(&mut node)?;
    node.expect_allocatable(G2, 0)?;
    node.start_agent()?;
    node.expect(&is_divided())?;
    expect_to_stay(&node, &held)?;
    end(test, &node, "old", G1)?;
    test.run_on_instance(&node, "new", G2).map(drop)
}

fn a_divided_instance_that_a_pod_holds_is_not_merged_on_demand(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.mig_node(1, &on_demand())?;
    test.run_on_instance(&node, "first", G2)?;
    test.remove("first")?;
    let held = divide_and_give_away(&mut node)?;
    node.expect_allocatable(G2, 0)?;
    node.start_agent()?;
    node.expect_allocatable(G2, 2)?;
    test.add(pod("large", &json!({G7: 1})))?;
    test.expect_waiting("large", "Unschedulable", G7)?;
    expect_to_stay(&node, &held)?;
    end(test, &node, "old", G1)?;
    test.expect_phase("large", "Running").map(drop)
}

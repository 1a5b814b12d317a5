//! MIG on a node where NVIDIA's own programs run, or have run.

use std::time::Duration;

use anyhow::{Context, Result};
use oarlock_hardware::mig::Instance;
use serde_json::{Value, json};

use super::fixtures::{device, pod, same};
use super::mig::{G1, G2, G3, G7, layout};
use super::{Test, scenarios};
use crate::rig::kube::Kind;
use crate::rig::simulated::Simulated;
use crate::rig::throughout;

scenarios! { Simulated:
    beside_nvidias_mig_manager_the_agent_only_reads,
    a_pod_keeps_the_instance_that_nvidias_plugin_gave_it,
    an_instance_that_another_plugin_has_time_sliced_or_divided_is_not_cut_away,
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
    test.share_on(
        node.name(),
        &json!([{"strategy": "MIG", "mig": {"onDemand": true}}]),
    )?;
    node.boot()?;
    test.expect_shared()?;
    node.expect_allocatable(G1, 4)?;
    let listed = node.kubelet.plugin(G3)?.healthy();
    same(
        listed,
        [&format!("{}::mig-9-0", node.machine.gpu(0)), held.uuid()],
    )?;
    same(test.run_on_instance(&node, "new", G3)?.1, free)?;
    test.add(pod("large", &json!({G7: 1})))?;
    test.remove("new")?;
    test.expect_waiting("large", "Unschedulable", G7)?;
    node.kubelet.plant("old", G3, None);
    test.kube
        .annotate_node(node.name(), "oarlock.dev/audit", Some("now"))?;
    test.expect_phase("large", "Running").map(drop)
}

fn an_instance_that_another_plugin_has_time_sliced_or_divided_is_not_cut_away(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.cut_node(&[&[(9, 0)]])?;
    let sliced = format!("{}::3", node.machine.instances(0)?[0].uuid());
    node.kubelet.plant("sliced", G3, Some(&sliced));
    node.kubelet.plant(
        "divided",
        G1,
        Some("MIG-00000000-0000-0000-0000-000000000000"),
    );
    node.boot()?;
    node.expect(&device(
        0,
        json!({"allocations": [{"instances": [{"profile": 9, "start": 0}]}]}),
    ))?;
    test.share_on(node.name(), &layout(&json!({"7g.80gb": 1})))?;
    let end = |pod, resource| {
        node.kubelet.plant(pod, resource, None);
        test.kube
            .annotate_node(node.name(), "oarlock.dev/audit", Some(pod))
    };
    end("sliced", G3)?;
    node.expect(&device(
        0,
        json!({"reason": "Draining", "allocations": null}),
    ))?;
    throughout(Duration::from_secs(2), "the instance to stay", || {
        same(node.machine.slots(0)?, [(9, 0)])
    })?;
    end("divided", G1)?;
    node.expect_allocatable(G7, 1)
}

//! MIG instances that are cut for the pods that ask for them.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use oarlock_hardware::{Fault, NODE};
use serde_json::{Value, json};

use super::domains::held_back;
use super::fixtures::{GPU, container, device, pod, same, typed};
use super::mig_steps::{G1, G2, G3, G4, G7, on_demand};
use super::{Test, scenarios};
use crate::bench::mig::{MIXES, Workload};
use crate::rig::kube::{Kind, condition};
use crate::rig::kubelet::proto::{AllocateRequest, ContainerAllocateRequest};
use crate::rig::simulated::Simulated;
use crate::rig::{RUNTIME, throughout, until};

scenarios! { Simulated:
    instances_are_cut_beside_running_ones_and_merged_once_idle,
    a_job_of_mixed_profiles_churns_with_no_refusal,
    a_pod_of_another_scheduler_gets_places_that_suit_all_its_containers,
    a_container_waits_for_a_cut_that_fails_and_holds_up_no_other,
    an_instance_that_a_stranger_uses_is_not_merged,
    a_large_profile_preempts_only_the_instances_in_its_way,
    preemption_takes_the_place_that_has_the_fewest_pods,
    a_gang_of_small_and_large_instances_fills_its_gpus,
    queues_and_capacity_count_an_instance_as_its_part_of_the_gpu,
    the_replay_of_a_mix_fills_more_slices_than_a_fixed_layout,
}

fn instances_are_cut_beside_running_ones_and_merged_once_idle(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.mig_node(1, &on_demand())?;
    for (resource, places) in [(G1, 7), (G2, 3), (G3, 2), (G7, 1), (GPU, 0)] {
        node.expect_allocatable(resource, places)?;
    }
    same(node.machine.slots(0)?, [])?;
    let (_, first) = test.run_on_instance(&node, "first", G1)?;
    let (_, second) = test.run_on_instance(&node, "second", G2)?;
    // The small ones have left the half that a 4g needs.
    test.run_on_instance(&node, "third", G4)?;
    same(
        &node.machine.instances(0)?[1..],
        &[second, first.clone()][..],
    )?;
    node.expect_allocatable(G3, 0)?;

    // The kubelet can choose from a list that is out of date.
    let devices_ids = vec![format!("{}::mig-9-4", node.machine.gpu(0))];
    let container_requests = vec![ContainerAllocateRequest { devices_ids }];
    let reply = RUNTIME.block_on(
        node.kubelet
            .plugin(G3)?
            .client
            .allocate(AllocateRequest { container_requests }),
    );
    ensure!(
        reply.as_ref().is_err_and(|own| own
            .message()
            .contains("taken the room of the instance 3g.40gb at slice 4")),
        "{reply:?}"
    );

    test.add(pod("whole", &json!({G7: 1})))?;
    test.expect_waiting("whole", "Unschedulable", &format!("too little free {G7}"))?;
    // The names that the toolkit has helped to write outlast its failure and a restart.
    node.machine.sim.inject(NODE, Fault::ToolkitFails)?;
    node.start_agent()?;
    throughout(Duration::from_secs(1), "the pod's name to resolve", || {
        test.instance_of(&node, "first", "main").map(drop)
    })?;
    ["second", "third"]
        .into_iter()
        .try_for_each(|name| test.remove(name))?;
    node.expect_allocatable(G3, 1)?;
    same(test.instance_of(&node, "first", "main")?.1, first.clone())?;

    test.run_on_instance(&node, "later", G1)?;
    test.remove("later")?;
    node.machine.sim.clear(NODE, Fault::ToolkitFails)?;

    // After a reboot only what pods hold is cut again.
    node.reboot_with(|_| {})?;
    until("the pod's instance", || {
        same(
            test.instance_of(&node, "first", "main")?.1.start,
            first.start,
        )
    })?;
    same(node.machine.slots(0)?, [(19, 6)])?;
    test.remove("first")?;
    test.expect_phase("whole", "Running")?;
    same(node.machine.slots(0)?, [(0, 0)])?;
    node.expect(&condition("Consistent", true, "Agreed", ""))
        .map(drop)
}

fn a_job_of_mixed_profiles_churns_with_no_refusal(test: &Test<Simulated>) -> Result<()> {
    let _node = test.mig_node(2, &on_demand())?;
    let jobs = [
        ("a", G1, 4, 12),
        ("b", G2, 3, 6),
        ("c", G3, 2, 4),
        ("d", G4, 2, 3),
        ("e", G7, 1, 2),
    ];
    for (name, resource, parallelism, completions) in jobs {
        let template =
            pod(name, &json!({resource: 1})).annotation("sim.oarlock.dev/run-seconds", "1");
        let template = if name == "c" {
            template.min_member("2")
        } else {
            template
        };
        test.add_workload(Kind::Job, template.job(parallelism, completions))?;
    }
    for (name, .., completions) in jobs {
        test.kube.expect(
            Kind::Job,
            name,
            &json!({"status": {"succeeded": completions, "failed": null}}),
        )?;
    }
    Ok(())
}

fn a_pod_of_another_scheduler_gets_places_that_suit_all_its_containers(
    test: &Test<Simulated>,
) -> Result<()> {
    let node = test.mig_node(1, &on_demand())?;
    [(G1, 7), (G2, 3), (G3, 2)]
        .into_iter()
        .try_for_each(|(resource, places)| node.expect_allocatable(resource, places))?;
    // Each at its own best place, the first two would leave none for the third.
    let asked = [("a", G1), ("b", G1), ("c", G2), ("d", G3)];
    let containers = asked.map(|(name, resource)| container(name, &json!({resource: 1}), "true"));
    let init = [container("init", &json!({G1: 1}), "true")];
    test.add(
        pod("p", &json!({}))
            .spec("containers", json!(containers))
            .spec("initContainers", json!(init))
            .by_default_scheduler(),
    )?;
    test.expect_phase("p", "Running")?;
    let each = asked
        .iter()
        .map(|(name, _)| Ok(test.instance_of(&node, "p", name)?.1.id));
    same(each.collect::<Result<BTreeSet<_>>>()?.len(), 4)
}

fn a_container_waits_for_a_cut_that_fails_and_holds_up_no_other(
    test: &Test<Simulated>,
) -> Result<()> {
    let node = test.mig_node(1, &on_demand())?;
    let (sim, gpu) = (&node.machine.sim, node.machine.gpu(0));
    sim.inject(gpu, Fault::CutFails(3))?;
    test.add(pod("unlucky", &json!({G3: 1})))?;
    node.expect(&condition(
        "Configured",
        false,
        "ApplyFailed",
        "cannot cut 3g.40gb at slice 4",
    ))?;
    test.run_on_instance(&node, "other", G2)?;
    let waiting = held_back("cannot cut 3g.40gb");
    test.kube.expect(Kind::Pod, "unlucky", &waiting)?;

    // The toolkit was needed for the first instance only.
    sim.inject(NODE, Fault::ToolkitFails)?;
    sim.clear(gpu, Fault::CutFails(3))?;
    test.expect_phase("unlucky", "Running")?;
    same(test.instance_of(&node, "unlucky", "main")?.1.profile, 9)?;
    test.expect_shared()
}

fn an_instance_that_a_stranger_uses_is_not_merged(test: &Test<Simulated>) -> Result<()> {
    let node = test.mig_node(1, &on_demand())?;
    let strangers = node.machine.cut(0, (19, 1))?;
    node.machine.sim.inject(&strangers, Fault::Busy)?;
    node.expect_allocatable(G4, 0)?;
    test.add(pod("p", &json!({G4: 1})))?;
    test.expect_waiting("p", "Unschedulable", G4)?;
    node.expect(&device(
        0,
        json!({"mig": {"instances": [{"uuid": strangers}]}}),
    ))?;
    node.machine.sim.clear(&strangers, Fault::Busy)?;
    test.expect_phase("p", "Running")?;
    same(node.machine.slots(0)?, [(5, 0)])
}

fn a_large_profile_preempts_only_the_instances_in_its_way(test: &Test<Simulated>) -> Result<()> {
    let node = test.mig_node(1, &on_demand())?;
    for (name, resource) in [("spared", G3), ("a", G2), ("b", G1)] {
        test.run_on_instance(&node, name, resource)?;
    }
    test.add(test.with_priority(pod("urgent", &json!({G4: 1})), 100)?)?;
    test.expect_phase("urgent", "Running")?;
    same(test.bound()?, ["spared", "urgent"])?;
    same(node.machine.slots(0)?, [(5, 0), (9, 4)])
}

fn preemption_takes_the_place_that_has_the_fewest_pods(test: &Test<Simulated>) -> Result<()> {
    let node = test.mig_node(2, &on_demand())?;
    // By their names the first two would be let off, and the three on the other GPU would go.
    for (name, resource) in [("a", G4), ("b", G3), ("c", G3), ("d", G2), ("e", G2)] {
        test.run_on_instance(&node, name, resource)?;
    }
    test.add(test.with_priority(pod("urgent", &json!({G7: 1})), 100)?)?;
    test.expect_phase("urgent", "Running")?;
    same(test.bound()?, ["c", "d", "e", "urgent"])?;
    test.add(test.with_priority(pod("urgent-too", &json!({G3: 1})), 50)?)?;
    test.expect_phase("urgent-too", "Running")?;
    same(test.bound()?, ["d", "e", "urgent", "urgent-too"])
}

fn a_gang_of_small_and_large_instances_fills_its_gpus(test: &Test<Simulated>) -> Result<()> {
    let node = test.mig_node(2, &on_demand())?;
    // Placed in this order, the small ones would leave no GPU with the half that a 4g needs.
    let members = [G1, G1, G1, G1, G2, G4, G4];
    test.add_gang("gang", &json!({"minMember": members.len()}))?;
    for (at, resource) in members.into_iter().enumerate() {
        test.add(pod(&format!("m{at}"), &json!({resource: 1})).gang("gang"))?;
    }
    test.expect_all_bound(members.len())?;
    until("every instance", || {
        same(
            node.machine.slots(0)?.len() + node.machine.slots(1)?.len(),
            members.len(),
        )
    })
}

fn queues_and_capacity_count_an_instance_as_its_part_of_the_gpu(
    test: &Test<Simulated>,
) -> Result<()> {
    let node = test.mig_node(2, &on_demand())?;
    test.run_on_instance(&node, "a", G3)?;
    node.expect_allocatable(G2, 5)?;
    node.expect(&device(0, json!({"allocations": [{"resource": G3}]})))?;
    // Three of fourteen slices, beside idle CPUs and memory.
    test.kube
        .oarlock(&format!("idlest {}", node.name()), "")?
        .expect(0, &["21.0%"])?;
    // Two more fit beside the 3g, and three on the other GPU.
    let manifest = typed(pod("p", &json!({G2: 1})).on(node.name()).0, "v1", "Pod");
    let report = test
        .kube
        .oarlock("capacity -f - -o json", &manifest.to_string())?
        .expect(0, &[])?;
    same(
        &serde_json::from_str::<Value>(&report.stdout)?["workloads"][0]["pods"],
        5,
    )?;

    let queue = &test.kube.namespace;
    test.add_queue(queue, json!({"limit": 1}))?;
    test.kube.expect(
        Kind::Queue,
        queue,
        &json!({"status": {"quota": [{"used": "429m"}]}}),
    )?;
    test.run_on_instance(&node, "b", G4)?;
    test.kube.expect(
        Kind::Queue,
        queue,
        &json!({"status": {"quota": [{"used": 1}]}}),
    )?;
    test.add(pod("c", &json!({G1: 1})))?;
    test.expect_waiting("c", "QueueLimitReached", "")?;
    test.remove("a")?;
    test.expect_phase("c", "Running").map(drop)
}

fn the_replay_of_a_mix_fills_more_slices_than_a_fixed_layout(_: &Test<Simulated>) -> Result<()> {
    let workload = Workload::new(MIXES[1].1, 1, 4, 0);
    let (own, (fixed, _)) = (workload.on_demand()?, workload.best_layout()?);
    ensure!(own.in_use > fixed.in_use, "{own:?} against {fixed:?}");
    Ok(())
}

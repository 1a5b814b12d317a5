//! Who is evicted for a gang of higher priority, and where room is reserved for one that waits.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::fixtures::{GPU, Pod, same};
use super::steps::{gpu_pod, is_terminating};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, items, text};
use crate::rig::simulated::Simulated;
use crate::rig::{throughout, until};

scenarios! { Simulated:
    victims_are_chosen_by_their_highest_priority_and_then_by_their_number,
    an_elastic_gang_loses_its_highest_rank,
    an_owner_of_the_kind_daemonset_does_not_protect_a_pod,
    another_victim_goes_when_a_deleted_pod_is_stuck,
    a_budget_that_always_allows_it_lets_an_unready_pod_be_evicted,
    a_reservation_leaves_a_node_that_is_unreachable_or_has_lost_a_gpu,
    blocked_gangs_in_two_pools_each_have_a_reservation,
}

fn add_preemptor(test: &Test<Simulated>, pod: Pod) -> Result<()> {
    test.add(test.with_priority(pod, 2000)?)
}

fn await_victims(test: &Test<Simulated>, count: usize) -> Result<Vec<String>> {
    until(&format!("{count} victims"), || {
        let victims = test.terminating()?;
        ensure!(victims.len() >= count, "they are {victims:?}");
        Ok(victims)
    })
}

/// Fills two nodes of a new rack with pods of these priorities, and has a pod ask for a whole one.
fn expect_cleared(
    test: &Test<Simulated>,
    rack: &str,
    nodes: [&[i32]; 2],
    cheaper: usize,
) -> Result<()> {
    for (at, priorities) in nodes.into_iter().enumerate() {
        let node = test.add_plain_node(&format!("{rack}-{at}"), rack, 2)?;
        for (number, &priority) in priorities.iter().enumerate() {
            let gpus = if priorities.len() == 1 { 2 } else { 1 };
            let pod = gpu_pod(&format!("{rack}-{at}-{number}"), gpus).on(&node);
            test.run_pods(&[test.with_priority(pod, priority)?])?;
        }
    }
    add_preemptor(test, gpu_pod(rack, 2).in_rack(rack))?;
    let first = await_victims(test, 1)?;
    ensure!(
        first[0].starts_with(&format!("{rack}-{cheaper}-")),
        "of nodes with the priorities {nodes:?}, the other was cleared"
    );
    for victim in await_victims(test, nodes[cheaper].len())? {
        test.kube.force_delete(&victim)?;
    }
    same(
        test.node_of(rack)?,
        test.node_name(&format!("{rack}-{cheaper}")),
    )?;
    same(test.terminating()?, [""; 0])
}

fn victims_are_chosen_by_their_highest_priority_and_then_by_their_number(
    test: &Test<Simulated>,
) -> Result<()> {
    let cases: [(&[i32], &[i32]); 4] = [
        (&[600], &[1000]),
        (&[-10], &[0]),
        (&[600, 600], &[1000]),
        (&[600], &[600, 600]),
    ];
    // Both ways round, so that the nodes' names decide nothing.
    for (case, (cheap, dear)) in cases.into_iter().enumerate() {
        expect_cleared(test, &format!("a{case}"), [cheap, dear], 0)?;
        expect_cleared(test, &format!("b{case}"), [dear, cheap], 1)?;
    }
    Ok(())
}

fn an_elastic_gang_loses_its_highest_rank(test: &Test<Simulated>) -> Result<()> {
    for name in ["a", "b", "c"] {
        test.add_plain_node(name, "r", 1)?;
    }
    let mut job = gpu_pod("j", 1).min_member("2").job(3, 3);
    job["spec"]["completionMode"] = json!("Indexed");
    test.add_workload(Kind::Job, job)?;
    for pod in test.expect_all_bound(3)? {
        test.set_phase(&pod, "Running")?;
    }
    add_preemptor(test, gpu_pod("urgent", 1))?;
    await_victims(test, 1)?;
    throughout(Duration::from_secs(1), "one victim", || {
        let pods = test.kube.list(Kind::Pod)?;
        let ranks: Vec<_> = pods
            .iter()
            .filter(|pod| is_terminating(pod))
            .map(|pod| {
                text(&pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"])
            })
            .collect();
        same(ranks, ["2"])
    })
}

fn an_owner_of_the_kind_daemonset_does_not_protect_a_pod(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 1)?;
    let mut squatter = gpu_pod("squatter", 1);
    // The garbage collector cannot look up an owner of a version that is not served, so it leaves the pod.
    squatter.0["metadata"]["ownerReferences"] = json!([{
        "apiVersion": "apps/v0", "kind": "DaemonSet", "name": "none", "controller": true,
        "uid": "00000000-0000-4000-8000-000000000000",
    }]);
    test.run_pods(&[squatter])?;
    add_preemptor(test, gpu_pod("urgent", 1))?;
    let evicted = json!({"status": {"conditions": [{"type": "DisruptionTarget"}]}});
    test.kube.expect(Kind::Pod, "squatter", &evicted)?;
    test.kube.force_delete("squatter")?;
    test.expect_bound(&["urgent"])
}

fn another_victim_goes_when_a_deleted_pod_is_stuck(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("a", "r", 1)?;
    test.add_plain_node("b", "r", 1)?;
    test.run_pods(&[gpu_pod("stuck", 1), gpu_pod("other", 1)])?;
    // No kubelet finishes the deletion.
    test.kube.delete(Kind::Pod, "stuck")?;
    add_preemptor(test, gpu_pod("urgent", 1))?;
    test.expect_waiting("urgent", "Preempting", "")?;
    same(test.terminating()?, ["stuck"])?;
    same(await_victims(test, 2)?, ["other", "stuck"])?;
    test.kube.force_delete("other")?;
    test.expect_bound(&["urgent"])
}

fn a_budget_that_always_allows_it_lets_an_unready_pod_be_evicted(
    test: &Test<Simulated>,
) -> Result<()> {
    test.add_plain_node("n", "r", 2)?;
    // The ready pod would be the cheaper victim, but for the budget.
    let unready = test.with_priority(gpu_pod("unready", 1), 10)?;
    test.run_pods(&[gpu_pod("ready", 1), unready].map(|pod| pod.label("app", "kept")))?;
    test.set_ready("ready")?;
    let spec = json!({"minAvailable": 2, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": {"matchLabels": {"app": "kept"}}});
    test.kube.create(
        Kind::Budget,
        &json!({"metadata": {"name": "b"}, "spec": spec}),
    )?;
    let counted =
        json!({"status": {"expectedPods": 2, "currentHealthy": 1, "disruptionsAllowed": 0}});
    test.kube.expect(Kind::Budget, "b", &counted)?;
    add_preemptor(test, gpu_pod("urgent", 1))?;
    same(await_victims(test, 1)?, ["unready"])
}

/// Waits until the gang has reserved one node, which is none of those that it has `left`.
fn reserved_node(test: &Test<Simulated>, gang: &str, left: &[&str]) -> Result<String> {
    until(
        &format!("{gang} to reserve a node other than {left:?}"),
        || {
            let group = test.kube.get(Kind::Gang, gang)?;
            let nodes = items(&group["status"]["reservation"]["nodes"]);
            let node = text(nodes.first().context("it has no reservation")?);
            ensure!(
                nodes.len() == 1 && !left.contains(&node),
                "it has {nodes:?}"
            );
            Ok(node.into())
        },
    )
}

/// A node of two GPUs, one of them taken by a pod with the node's short name.
fn add_half_full_node(test: &Test<Simulated>, name: &str, rack: &str) -> Result<String> {
    let node = test.add_plain_node(name, rack, 2)?;
    test.run_pods(&[gpu_pod(name, 1).on(&node)])?;
    Ok(node)
}

fn a_reservation_leaves_a_node_that_is_unreachable_or_has_lost_a_gpu(
    test: &Test<Simulated>,
) -> Result<()> {
    test.alone(|test| {
        let _operator = test.cluster.operator_with(&["--reserve-after-seconds=1"])?;
        for name in ["a", "b", "c"] {
            add_half_full_node(test, name, "r")?;
        }
        test.add_gang("g", &json!({"minMember": 1}))?;
        test.add(gpu_pod("large", 2).gang("g"))?;
        test.expect_waiting("large", "Unschedulable", "is reserved")?;
        let first = reserved_node(test, "g", &[])?;
        let taint = json!({"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"});
        test.kube
            .patch(Kind::Node, &first, &json!({"spec": {"taints": [taint]}}))?;
        let second = reserved_node(test, "g", &[&first])?;
        test.set_allocatable(&second, GPU, 1)?;
        let third = reserved_node(test, "g", &[&first, &second])?;
        for name in ["a", "b", "c"] {
            test.kube.force_delete(name)?;
        }
        same(test.node_of("large")?, third)
    })
}

fn blocked_gangs_in_two_pools_each_have_a_reservation(test: &Test<Simulated>) -> Result<()> {
    test.alone(|test| {
        let _operator = test.cluster.operator_with(&["--reserve-after-seconds=1"])?;
        let pools = ["a", "b"];
        for pool in pools {
            let node = add_half_full_node(test, pool, pool)?;
            test.add_gang(pool, &json!({"minMember": 1}))?;
            test.add(
                gpu_pod(&format!("large-{pool}"), 2)
                    .gang(pool)
                    .in_rack(pool),
            )?;
            same(reserved_node(test, pool, &[])?, node)?;
        }
        for pool in pools {
            test.add(gpu_pod(&format!("small-{pool}"), 1).in_rack(pool))?;
        }
        test.expect_held_back(&["a", "b", "large-a", "large-b"], 2, "Unschedulable")?;
        test.kube.force_delete("b")?;
        test.expect_bound(&["a", "large-b"])
    })
}

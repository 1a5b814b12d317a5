//! Where a gang's pods go, and Bindings that are slow or refused.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::fixtures::{pod, same};
use super::gangs::member;
use super::steps::{ANY_REASON, gpu_pod, has_had_its_turn, is_bound, name_of};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition, in_parallel};
use crate::rig::simulated::Simulated;
use crate::rig::{throughout, until};

scenarios! { Simulated:
    a_backlog_of_bindings_heeds_a_cordon_and_lets_an_urgent_pod_pass,
    another_node_is_tried_when_bindings_to_one_are_refused,
    a_gang_whose_bindings_are_refused_evicts_at_most_once,
    pods_with_affinity_to_each_other_find_the_rack_that_holds_them_all,
    the_members_of_highest_priority_make_up_the_minimum,
}

fn a_backlog_of_bindings_heeds_a_cordon_and_lets_an_urgent_pod_pass(
    test: &Test<Simulated>,
) -> Result<()> {
    /// The Bindings that are on their way, and those that are sent before the watch tells.
    const SLACK: usize = 12;
    test.alone(|test| {
        let closing = test.add_plain_node("closing", "closing", 40)?;
        test.add_plain_node("open", "open", 41)?;
        in_parallel(&(0..40).collect::<Vec<_>>(), |number| {
            test.add(gpu_pod(&format!("p{number:02}-closing"), 1).in_rack("closing"))?;
            test.add(gpu_pod(&format!("p{number:02}-open"), 1).in_rack("open"))
        })?;
        let urgent = test.with_priority(gpu_pod("urgent", 1).in_rack("open"), 1000)?;
        let (proxy, kubeconfig) = test.cluster.proxy(&test.cluster.operator_config, 0)?;
        proxy.set(|faults| faults.binding_delay = Duration::from_millis(200));
        let _operator = test
            .cluster
            .operator_through(&kubeconfig, &["--bind-concurrency=2"])?;
        let bindings = || {
            let mut writes = proxy.writes();
            writes.retain(|write| write.ends_with("/binding"));
            writes
        };
        until("the first Bindings", || same(bindings().len() >= 4, true))?;

        let cordon = json!({"spec": {"unschedulable": true}});
        test.kube.patch(Kind::Node, &closing, &cordon)?;
        test.add(urgent)?;
        let earlier = bindings().len();
        until("every pod's turn", || {
            for pod in test.active()? {
                let may_wait = name_of(&pod).ends_with("closing");
                let settled = is_bound(&pod) || (may_wait && has_had_its_turn(&pod, ANY_REASON));
                ensure!(settled, "{} has had none", name_of(&pod));
            }
            Ok(())
        })?;

        let all = bindings();
        let landed = all[earlier..]
            .iter()
            .filter(|write| write.contains("-closing/"))
            .count();
        let place = all.iter().position(|write| write.contains("/urgent/"));
        let passed = place.context("no urgent Binding")?.saturating_sub(earlier);
        ensure!(
            landed <= SLACK && passed <= SLACK,
            "{landed} pods landed on the cordoned node, and {passed} went before the urgent one"
        );
        Ok(())
    })
}

fn another_node_is_tried_when_bindings_to_one_are_refused(test: &Test<Simulated>) -> Result<()> {
    // It is the tightest fit and the preferred node, so it is tried first.
    let refused = test.add_plain_node("a", "liked", 2)?;
    for name in ["b", "c", "d", "e", "f"] {
        test.add_plain_node(name, "r", 4)?;
    }
    test.refuse_bindings_to(&refused)?;
    let liked = json!({"weight": 100, "preference": {"matchExpressions": [{"key": "rack", "operator": "In", "values": ["liked"]}]}});
    let affinity =
        json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [liked]}});
    test.add(gpu_pod("lone", 1).spec("affinity", affinity.clone()))?;
    test.expect_bound(&["lone"])?;
    for name in ["m0", "m1"] {
        test.add(
            member(name, "g")
                .min_member("2")
                .spec("affinity", affinity.clone()),
        )?;
    }
    test.expect_bound(&["lone", "m0", "m1"])
}

fn a_gang_whose_bindings_are_refused_evicts_at_most_once(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 2)?;
    test.refuse_bindings()?;
    test.run_pods(&[gpu_pod("low0", 2)])?;
    for name in ["refused0", "refused1"] {
        test.add(test.with_priority(member(name, "g").min_member("2"), 1000)?)?;
    }
    // Plays the kubelet and the victim's owner, and counts the victims.
    let mut evictions = 0;
    let mut replace_victims = || {
        for victim in test.terminating()? {
            test.kube.force_delete(&victim)?;
            evictions += 1;
            test.add(gpu_pod(&format!("low{evictions}"), 2))?;
        }
        anyhow::Ok(evictions)
    };
    let refused = condition("PodScheduled", false, "BindFailed", "not today");
    let so_far = until("the refusal", || {
        let so_far = replace_victims()?;
        test.kube.check(Kind::Pod, "refused0", &refused)?;
        Ok(so_far)
    })?;
    // A scheduler that evicts before it asks needs several back-offs to show whether it does so again.
    let watch = Duration::from_secs(if so_far == 0 { 3 } else { 45 });
    throughout(watch, "at most one round of evictions", || {
        let victims = replace_victims()?;
        ensure!(victims <= 1, "there were {victims}");
        Ok(())
    })
}

fn pods_with_affinity_to_each_other_find_the_rack_that_holds_them_all(
    test: &Test<Simulated>,
) -> Result<()> {
    for (rack, nodes) in [("five", 5), ("six", 6)] {
        for number in 0..nodes {
            test.add_plain_node(&format!("{rack}{number}"), rack, 8)?;
        }
    }
    let term = json!({"topologyKey": "rack", "labelSelector": {"matchLabels": {"oarlock.dev/pod-group": "g"}}});
    let affinity =
        json!({"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    for number in 0..6 {
        let pod = gpu_pod(&format!("p{number}"), 8).gang("g").min_member("6");
        test.add(pod.spec("affinity", affinity.clone()))?;
    }
    for pod in test.expect_all_bound(6)? {
        let node = test.node_of(&pod)?;
        ensure!(node.contains("-six"), "{pod} is on {node}");
    }
    Ok(())
}

fn the_members_of_highest_priority_make_up_the_minimum(test: &Test<Simulated>) -> Result<()> {
    let node = test.add_plain_node("n", "r", 0)?;
    test.set_allocatable(&node, "cpu", 8)?;
    let members = [
        ("worker0", 4, 10),
        ("worker1", 4, 10),
        ("coordinator", 2, 1000),
    ];
    for (name, cpus, priority) in members {
        let member = pod(name, &json!({"cpu": cpus})).gang("g");
        test.add(test.with_priority(member, priority)?)?;
    }
    // The group comes last, so that all three are there to choose from.
    test.expect_waiting("coordinator", "PodGroupMissing", "")?;
    test.add_gang("g", &json!({"minMember": 2}))?;
    let bound = until("two members to be bound", || {
        let bound = test.bound()?;
        same(bound.len(), 2).map(|()| bound)
    })?;
    ensure!(bound.contains(&"coordinator".into()), "{bound:?} are bound");
    Ok(())
}

//! A gang from one run to the next: waves, retries, a raised minimum, and new leaders.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use super::fixtures::{GPU, pod, same};
use super::gangs::member;
use super::steps::{ANY_REASON, gpu_pod};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition, in_parallel};
use crate::rig::real::SYSTEM;
use crate::rig::simulated::Simulated;
use crate::rig::{throughout, until};

scenarios! { Simulated:
    a_jobs_second_wave_waits_until_all_of_it_fits,
    a_jobs_next_wave_is_bound_whole_when_pods_succeed_one_at_a_time,
    a_retry_is_bound_after_the_pod_that_succeeded_is_deleted,
    a_gang_whose_minimum_was_raised_runs_on_after_a_restart,
    the_pods_that_a_raised_minimum_adds_start_together,
    workers_that_are_recreated_apart_return_to_a_rack_that_holds_both,
    a_group_that_is_used_again_joins_the_end_of_the_queue,
    a_gang_that_started_ahead_of_a_backlog_outlives_its_leader_and_a_member,
}

fn a_jobs_second_wave_waits_until_all_of_it_fits(test: &Test<Simulated>) -> Result<()> {
    let node = test.add_plain_node("n", "r", 4)?;
    test.add_workload(Kind::Job, gpu_pod("j", 1).min_member("all").job(4, 8))?;
    let first = test.expect_all_bound(4)?;
    // It names its node, so that it has the GPUs the moment they are free.
    test.add(gpu_pod("blocker", 3).spec("nodeName", json!(node)))?;
    in_parallel(&first, |pod| test.set_phase(pod, "Succeeded"))?;
    test.expect_held_back(&["blocker"], 4, "Unschedulable")?;
    test.kube.force_delete("blocker")?;
    test.expect_all_bound(4).map(drop)
}

fn a_jobs_next_wave_is_bound_whole_when_pods_succeed_one_at_a_time(
    test: &Test<Simulated>,
) -> Result<()> {
    test.add_plain_node("n", "r", 2)?;
    test.add_workload(Kind::Job, gpu_pod("j", 1).min_member("all").job(2, 5))?;
    let first = test.expect_all_bound(2)?;
    test.set_phase(&first[0], "Succeeded")?;
    test.expect_held_back(&[&first[1]], 1, ANY_REASON)?;
    test.set_phase(&first[1], "Succeeded")?;
    for pod in test.expect_all_bound(2)? {
        test.set_phase(&pod, "Succeeded")?;
    }
    // One completion is left, so the last wave is whole with one pod.
    let last = test.expect_all_bound(1)?;
    test.set_phase(&last[0], "Succeeded")?;
    let done = json!({"status": {"succeeded": 5, "failed": null}});
    test.kube.expect(Kind::Job, "j", &done).map(drop)
}

fn a_retry_is_bound_after_the_pod_that_succeeded_is_deleted(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 2)?;
    test.add_workload(Kind::Job, gpu_pod("j", 1).min_member("all").job(2, 2))?;
    let pods = test.expect_all_bound(2)?;
    test.set_phase(&pods[0], "Succeeded")?;
    test.kube
        .expect(Kind::Job, "j", &json!({"status": {"succeeded": 1}}))?;
    test.kube.force_delete(&pods[0])?;
    test.kube.expect_gone(Kind::Pod, &pods[0])?;
    // The Job controller's back-off runs from this time, so it is over already.
    let ended = json!({"terminated": {"exitCode": 1, "finishedAt": "2020-01-01T00:00:00Z"}});
    let main = json!({"name": "main", "image": "none", "imageID": "", "ready": false, "restartCount": 0, "state": ended});
    test.kube.patch(
        Kind::Pod,
        &format!("{}/status", pods[1]),
        &json!({"status": {"phase": "Failed", "containerStatuses": [main]}}),
    )?;
    test.expect_all_bound(1).map(drop)
}

fn raise_minimum(test: &Test<Simulated>, size: u32) -> Result<()> {
    test.kube
        .expect(Kind::Gang, "g", &json!({"status": {"phase": "Running"}}))?;
    test.kube
        .patch(Kind::Gang, "g", &json!({"spec": {"minMember": size}}))?;
    let seen = json!({"status": {"observedGeneration": 2}});
    test.kube.expect(Kind::Gang, "g", &seen).map(drop)
}

fn a_gang_whose_minimum_was_raised_runs_on_after_a_restart(test: &Test<Simulated>) -> Result<()> {
    test.alone(|test| {
        let first = test.cluster.operator()?;
        test.add_plain_node("n", "r", 2)?;
        test.add_gang("g", &json!({"minMember": 2, "onMemberLoss": "Evict"}))?;
        test.run_pods(&[member("a", "g"), member("b", "g")])?;
        raise_minimum(test, 3)?;
        test.add(member("c", "g"))?;
        test.expect_waiting("c", "Unschedulable", "too little free")?;
        first.process.terminate()?;

        let _second = test
            .cluster
            .operator_with(&["--max-schedule-timeout-seconds=1"])?;
        test.add(gpu_pod("probe", 1))?;
        test.expect_turn("probe")?;
        throughout(
            Duration::from_secs(3),
            "both to outlast the timeout",
            || same(test.bound()?, ["a", "b"]),
        )
    })
}

fn the_pods_that_a_raised_minimum_adds_start_together(test: &Test<Simulated>) -> Result<()> {
    let node = test.add_plain_node("n", "r", 3)?;
    test.add_gang("g", &json!({"minMember": 2}))?;
    test.run_pods(&[member("a", "g"), member("b", "g")])?;
    raise_minimum(test, 4)?;
    test.add(member("c", "g"))?;
    test.add(member("d", "g"))?;
    test.expect_held_back(&["a", "b"], 2, "Unschedulable")?;
    test.set_allocatable(&node, GPU, 4)?;
    test.expect_bound(&["a", "b", "c", "d"])
}

fn workers_that_are_recreated_apart_return_to_a_rack_that_holds_both(
    test: &Test<Simulated>,
) -> Result<()> {
    test.add_plain_node("a", "small", 1)?;
    let large = [
        test.add_plain_node("b", "large", 1)?,
        test.add_plain_node("c", "large", 1)?,
    ];
    test.add_gang(
        "g",
        &json!({"minMember": 3, "topology": {"required": "rack"}}),
    )?;
    let launcher = pod("launcher", &json!({"cpu": 1})).gang("g");
    test.run_pods(&[launcher, member("old0", "g"), member("old1", "g")])?;
    test.kube
        .expect(Kind::Gang, "g", &json!({"status": {"phase": "Running"}}))?;
    test.kube.force_delete("old0")?;
    test.kube.force_delete("old1")?;

    test.add(member("new0", "g"))?;
    test.expect_turn("new0")?;
    test.add(member("new1", "g"))?;
    for worker in ["new0", "new1"] {
        let node = test.node_of(worker)?;
        ensure!(large.contains(&node), "{worker} is in the small rack");
    }
    Ok(())
}

fn a_group_that_is_used_again_joins_the_end_of_the_queue(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 1)?;
    test.add_gang("g", &json!({"minMember": 1}))?;
    test.run_pods(&[member("first", "g")])?;
    test.set_phase("first", "Succeeded")?;
    test.kube
        .expect(Kind::Gang, "g", &json!({"status": {"phase": "Finished"}}))?;
    test.run_pods(&[gpu_pod("blocker", 1)])?;
    for pod in [gpu_pod("older", 1), member("newer", "g")] {
        // Creation times are whole seconds.
        std::thread::sleep(Duration::from_secs(1));
        test.add(pod)?;
    }
    test.expect_held_back(&["blocker"], 2, "Unschedulable")?;

    test.kube.force_delete("first")?;
    test.kube.force_delete("blocker")?;
    let bound = until("a pod to take the GPU", || {
        let bound = test.bound()?;
        same(bound.len(), 1).map(|()| bound)
    })?;
    same(bound, ["older"])
}

fn a_gang_that_started_ahead_of_a_backlog_outlives_its_leader_and_a_member(
    test: &Test<Simulated>,
) -> Result<()> {
    const BACKLOG: usize = 80;
    test.alone(|test| {
        test.add_plain_node("n", "r", 100)?;
        test.add_gang("g", &json!({"minMember": 2}))?;
        for name in ["lost", "stays"] {
            test.add(test.with_priority(member(name, "g"), 1000)?)?;
        }
        in_parallel(&(0..BACKLOG).collect::<Vec<_>>(), |number| {
            test.add(member(&format!("p{number}"), &format!("g{}", number / 2)).min_member("2"))
        })?;
        let (proxy, kubeconfig) = test.cluster.proxy(&test.cluster.operator_config, 0)?;
        proxy.set(|faults| faults.binding_delay = Duration::from_millis(500));
        let first = test
            .cluster
            .operator_through(&kubeconfig, &["--bind-concurrency=2"])?;
        // Twelve more Bindings take 3 s, which is how long the gang has been whole by then.
        until("the backlog to move", || {
            same(test.bound()?.len() >= 14, true)
        })?;
        drop(first);
        let bound = test.bound()?;
        ensure!(
            bound.len() < BACKLOG
                && bound.contains(&"lost".into())
                && bound.contains(&"stays".into()),
            "the gang did not start ahead of a backlog: {bound:?}"
        );
        test.kube.force_delete("lost")?;

        // This spares the wait for the dead leader's Lease.
        test.kube
            .in_namespace(SYSTEM)
            .delete(Kind::Lease, "oarlock")?;
        // The timeout is of no account to a gang that has started, and ends half a start at once.
        test.kube.patch(
            Kind::Gang,
            "g",
            &json!({"spec": {"scheduleTimeoutSeconds": 1}}),
        )?;
        let _second = test.cluster.operator()?;
        let degraded = condition("Degraded", true, "MembersMissing", "");
        until("the new leader to judge the gang", || {
            if test.terminating()?.is_empty() {
                test.kube.check(Kind::Gang, "g", &degraded)?;
            }
            Ok(())
        })?;
        throughout(Duration::from_secs(2), "no eviction", || {
            same(test.terminating()?, [""; 0])
        })?;
        test.expect_all_bound(BACKLOG + 1).map(drop)
    })
}

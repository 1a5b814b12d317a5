//! Drains and changes of sharing, under running work.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::fixtures::{SHARED, device, is_invalid, pod, same};
use super::recovery::{named, strict_job};
use super::steps::gpu_pod;
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition, contains, items, text};
use crate::rig::process::Outcome;
use crate::rig::simulated::Simulated;
use crate::rig::until;

scenarios! { Simulated:
    a_drain_says_where_gangs_would_go_and_moves_only_those_that_have_room,
    a_drain_begins_no_restart_that_a_budget_would_stop_halfway,
    a_drain_leaves_a_gang_that_tolerates_its_cordon,
    a_drain_of_one_gpu_can_wait_for_its_pod_to_end,
    a_gang_that_kubectl_drains_of_a_member_shows_as_degraded,
    a_change_of_shares_rolls_through_busy_gpus_so_that_a_rollout_ends,
    max_draining_is_a_number_or_a_percentage,
}

fn drain(test: &Test<Simulated>, words: &str) -> Result<Outcome> {
    test.kube.oarlock(&format!("drain {words}"), "")
}

fn a_drain_says_where_gangs_would_go_and_moves_only_those_that_have_room(
    test: &Test<Simulated>,
) -> Result<()> {
    let (kube, nodes) = (&test.kube, test.fleet(&[None; 2])?);
    let (full, spare) = (nodes[0].name(), nodes[1].name());
    test.add(gpu_pod("neighbour", 2).on(spare))?;
    test.expect_phase("neighbour", "Running")?;
    kube.kubectl(&["cordon", spare])?;
    for job in ["first", "second"] {
        test.add_workload(Kind::Job, strict_job(gpu_pod(job, 1), 2, "RestartGang"))?;
        test.running(job, 2)?;
    }
    kube.kubectl(&["uncordon", spare])?;

    // The spare has room for one of the two.
    let plan = drain(test, &format!("{full} --dry-run -o json"))?.expect(0, &[])?;
    let plan: Value = serde_json::from_str(&plan.stdout)?;
    let expected = json!([{"name": "~first", "outlook": "Moves", "restartsWhole": true}, {"name": "~second", "outlook": "NoRoom"}]);
    ensure!(contains(&plan["gangs"], &expected), "{plan}");
    drain(test, &format!("{full} --dry-run"))?
        .expect(0, &[&format!("moves to {spare}"), "no room for it"])?;
    drain(test, &format!("{spare} --dry-run"))?.expect(0, &["has no controller"])?;
    kube.check(Kind::Node, full, &json!({"spec": {"unschedulable": null}}))?;

    let stays = test.running("second", 2)?;
    drain(test, &format!("{full} --timeout-seconds 6"))?.expect(
        1,
        &["Evicted 2 pods", "--force evicts it", "stays cordoned"],
    )?;
    ensure!(
        test.running("first", 2)?
            .iter()
            .all(|(_, node)| node == spare)
    );
    same(test.running("second", 2)?, stays)?;
    let status = kube.oarlock("status", "")?.stdout;
    ensure!(
        status
            .lines()
            .any(|line| line.starts_with(full) && line.contains("cordoned")),
        "{status}"
    );
    drain(test, &format!("{full} --force"))?.expect(0, &["is drained"])?;
    drain(test, "nowhere")?
        .expect(2, &["there is no node nowhere"])
        .map(drop)
}

/// On a busy machine a drain's time can run out before it has said what it waits for, so it is run again.
fn expect_to_give_up(test: &Test<Simulated>, words: &str, why: &str) -> Result<()> {
    until(why, || {
        drain(test, &format!("{words} --timeout-seconds 6"))?.expect(1, &[why])
    })
    .map(drop)
}

fn a_drain_begins_no_restart_that_a_budget_would_stop_halfway(
    test: &Test<Simulated>,
) -> Result<()> {
    let (kube, _nodes) = (&test.kube, test.fleet(&[None; 3])?);
    test.add_workload(Kind::Job, strict_job(gpu_pod("train", 4), 2, "RestartGang"))?;
    let before = test.running("train", 2)?;
    let budget = "create pdb one --selector=job-name=train --min-available=1";
    kube.kubectl(&budget.split(' ').collect::<Vec<_>>())?;
    until("the budget to allow one", || {
        let allowed = "jsonpath={.status.disruptionsAllowed}";
        same(
            kube.kubectl(&["get", "pdb", "one", "-o", allowed])?.trim(),
            "1",
        )
    })?;
    let why = "PodDisruptionBudget one does not let it restart whole";
    expect_to_give_up(test, &before[1].1, why)?;
    same(test.running("train", 2)?, before)
}

fn a_drain_leaves_a_gang_that_tolerates_its_cordon(test: &Test<Simulated>) -> Result<()> {
    let _nodes = test.fleet(&[None; 2])?;
    let mut job = strict_job(gpu_pod("train", 1), 1, "Report");
    job["spec"]["template"]["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    test.add_workload(Kind::Job, job)?;
    let before = test.running("train", 1)?;
    expect_to_give_up(test, &before[0].1, "it tolerates the cordon")?;
    same(test.running("train", 1)?, before)
}

fn a_drain_of_one_gpu_can_wait_for_its_pod_to_end(test: &Test<Simulated>) -> Result<()> {
    let (kube, node) = (&test.kube, test.node("n", None)?);
    for job in ["long", "other"] {
        test.add_workload(Kind::Job, strict_job(gpu_pod(job, 1), 1, "Report"))?;
    }
    let (long, other) = (test.running("long", 1)?, test.running("other", 1)?);
    let index = until("the ledger", || {
        let status = kube.get(Kind::Devices, node.name())?;
        let holds = json!({"allocations": [{"pod": format!("~/{}", long[0].0)}]});
        let mut gpus = items(&status["status"]["devices"]).iter();
        gpus.position(|gpu| contains(gpu, &holds))
            .context("no GPU has the pod")
    })?;
    let target = format!("{} {index}", node.name());
    let moves = format!("it moves to {}", node.name());
    drain(test, &format!("{target} --dry-run"))?.expect(0, &[&long[0].0, &moves])?;
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| drain(test, &format!("{target} --wait --timeout-seconds 80")));
        node.expect(&device(index, json!({"reason": "Cordoned"})))?;
        kube.oarlock("status", "")?
            .expect(0, &[&format!("device {index} cordoned")])?;
        expect_to_give_up(test, &format!("{target} --wait"), "1 pod to go")?;
        same(&test.running("long", 1)?, &long)?;
        kube.delete(Kind::Job, "long")?;
        _ = kube.delete(Kind::Pod, &long[0].0);
        waiting
            .join()
            .ok()
            .context("it panicked")??
            .expect(0, &["is drained"])
    })?;
    same(test.running("other", 1)?, other)?;
    drain(test, &format!("{} 9", node.name()))?
        .expect(2, &["there is no device 9"])
        .map(drop)
}

fn a_gang_that_kubectl_drains_of_a_member_shows_as_degraded(test: &Test<Simulated>) -> Result<()> {
    let (kube, nodes) = (&test.kube, test.fleet(&[None; 2])?);
    test.add_workload(Kind::Job, strict_job(gpu_pod("train", 4), 2, "Report"))?;
    let node = named(&nodes, &test.running("train", 2)?[0].1)?;
    kube.kubectl(&["drain", node.name(), "--timeout=80s"])?;
    until("the table", || {
        let table = kube.kubectl(&["get", "gangs", "-o", "wide"])?;
        ensure!(
            table.contains(" Degraded ") && table.contains("1 of 2 members are missing"),
            "{table}"
        );
        same(table.contains("bound whole"), false)
    })
}

fn a_change_of_shares_rolls_through_busy_gpus_so_that_a_rollout_ends(
    test: &Test<Simulated>,
) -> Result<()> {
    let (kube, node) = (&test.kube, test.node("n", None)?);
    let share =
        |shares: u32| test.share_on(node.name(), &json!([{"strategy": "MPS", "shares": shares}]));
    share(4)?;
    node.expect_allocatable(SHARED, 16)?;
    test.add_workload(
        Kind::Deployment,
        pod("serve", &json!({SHARED: 1})).deployment(16),
    )?;
    test.expect_rolled_out("serve", || Ok(()))?;

    share(8)?;
    let told = "maxDraining keeps 3 more on offer";
    let policy = kube.expect(
        Kind::Policy,
        &kube.namespace,
        &condition("Ready", false, "Draining", told),
    )?;
    let [gpu] = items(&policy["status"]["draining"]) else {
        anyhow::bail!("not one GPU drains: {policy}");
    };
    let (holder, index) = (text(&gpu["pods"][0]), &gpu["index"]);
    kube.expect(
        Kind::Policy,
        &kube.namespace,
        &condition("Ready", false, "Draining", holder),
    )?;
    kube.oarlock("status", "")?
        .expect(0, &[&format!("device {index} draining")])?;
    test.add(pod("extra", &json!({SHARED: 1})))?;
    test.expect_waiting("extra", "Unschedulable", "")?;
    kube.oarlock(&format!("explain -n {} extra", kube.namespace), "")?
        .expect(
            0,
            &[
                holder,
                &format!("GPU {index} on {} takes no pods", node.name()),
            ],
        )?;
    test.remove("extra")?;

    // New pods can land on GPUs whose turn is still to come, so it may take several rollouts.
    for version in 0..5 {
        test.change_template(
            "serve",
            &json!({"metadata": {"labels": {"version": version.to_string()}}}),
        )?;
        let mut most = 0;
        test.expect_rolled_out("serve", || {
            let status = kube.get(Kind::Devices, node.name())?;
            let busy = json!({"reason": "Draining", "allocations": [{}]});
            let gpus = items(&status["status"]["devices"]).iter();
            most = gpus.filter(|gpu| contains(gpu, &busy)).count().max(most);
            Ok(())
        })?;
        ensure!(most <= 1, "{most} GPUs in use drained at once");
        if kube
            .check(
                Kind::Policy,
                &kube.namespace,
                &condition("Ready", true, "Applied", ""),
            )
            .is_ok()
        {
            break;
        }
    }
    node.expect_allocatable(SHARED, 32)
}

fn max_draining_is_a_number_or_a_percentage(test: &Test<Simulated>) -> Result<()> {
    let (kube, nodes) = (&test.kube, test.fleet(&[None; 2])?);
    test.add_workload(Kind::Deployment, gpu_pod("busy", 1).deployment(8))?;
    test.expect_rolled_out("busy", || Ok(()))?;
    test.share(
        &json!({"test": kube.namespace}),
        &json!([{"strategy": "TimeSlicing", "shares": 2}]),
    )?;
    let set = |limit: Value| {
        kube.patch(
            Kind::Policy,
            &kube.namespace,
            &json!({"spec": {"maxDraining": limit}}),
        )
    };
    for (limit, gpus) in [
        (json!(null), 1),
        (json!(5), 5),
        (json!("30%"), 2),
        (json!(0), 0),
        (json!("100%"), 8),
    ] {
        set(limit.clone())?;
        until(&format!("{gpus} GPUs to drain under {limit}"), || {
            let mut draining = 0;
            for node in &nodes {
                let status = kube.get(Kind::Devices, node.name())?;
                let all = items(&status["status"]["devices"]).iter();
                draining += all.filter(|gpu| gpu["reason"] == "Draining").count();
            }
            same(draining, gpus)
        })?;
    }
    for bad in [json!(-1), json!("101%"), json!("half")] {
        let result = set(bad.clone());
        ensure!(is_invalid(&result), "{bad} gave {result:?}");
    }
    Ok(())
}

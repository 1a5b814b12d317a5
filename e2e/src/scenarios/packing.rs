//! On-demand GPUs, and the packing policy.

use std::time::Duration;

use anyhow::{Result, ensure};
use oarlock_hardware::{Fault, Hardware};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::domains::held_back;
use super::fixtures::{GPU, MPS_DAEMON, SHARED, device, pod, same};
use super::{Test, scenarios};
use crate::bench::packing::{Machine, Task, experiment};
use crate::rig::kube::Kind;
use crate::rig::simulated::{Simulated, SimulatedNode};
use crate::rig::{throughout, until};

scenarios! { Simulated:
    an_on_demand_gpu_takes_the_form_of_its_first_use_until_it_is_idle,
    a_gang_of_both_forms_gets_the_gpus_that_were_planned,
    a_whole_container_waits_until_the_daemon_has_gone,
    every_pod_that_fits_is_placed_and_less_is_wasted_than_by_best_fit,
}

fn on_demand(test: &Test<Simulated>, gpus: u8) -> Result<SimulatedNode> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, gpus, None, 0))?;
    node.boot()?;
    test.share_on(
        node.name(),
        &json!([{"strategy": "MPS", "shares": 4, "maxPerContainer": 4, "onDemand": true}]),
    )?;
    node.expect_allocatable(SHARED, 4 * u32::from(gpus))?;
    node.expect_ready().map(|_| node)
}

fn an_on_demand_gpu_takes_the_form_of_its_first_use_until_it_is_idle(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = on_demand(test, 1)?;
    let mps = |node: &SimulatedNode| {
        (
            node.daemons(MPS_DAEMON).len(),
            node.machine.sim.compute_mode(node.machine.gpu(0)),
        )
    };
    same(mps(&node), (0, 0))?;
    test.add(pod("share", &json!({SHARED: 1})))?;
    test.expect_phase("share", "Running")?;
    same(mps(&node), (1, 3))?;
    node.expect_allocatable(GPU, 0)?;
    test.add(pod("whole", &json!({GPU: 1})))?;
    test.expect_waiting("whole", "Unschedulable", GPU)?;
    let daemon = node.daemons(MPS_DAEMON);
    node.start_agent()?;
    throughout(
        Duration::from_secs(2),
        "the daemon to outlive the agent",
        || same(&node.daemons(MPS_DAEMON), &daemon),
    )?;

    test.remove("share")?;
    test.expect_phase("whole", "Running")?;
    same(
        (
            mps(&node),
            test.report("whole", "main")?.get("CUDA_MPS_PIPE_DIRECTORY"),
        ),
        ((0, 0), ""),
    )?;
    node.expect_allocatable(SHARED, 0)?;
    test.remove("whole")?;
    node.expect(&device(
        0,
        json!({"onDemand": true, "offers": [{"resource": GPU}, {"resource": SHARED}]}),
    ))?;
    node.expect_allocatable(SHARED, 4)
}

fn a_gang_of_both_forms_gets_the_gpus_that_were_planned(test: &Test<Simulated>) -> Result<()> {
    let _node = on_demand(test, 4)?;
    let members = [
        ("a", SHARED, 3),
        ("b", GPU, 2),
        ("c", SHARED, 3),
        ("d", SHARED, 1),
    ];
    for (name, resource, units) in members {
        test.add(
            pod(name, &json!({resource: units}))
                .gang("g")
                .annotation("oarlock.dev/min-member", "4"),
        )?;
    }
    for (name, ..) in members {
        let planned =
            test.expect_phase(name, "Running")?["metadata"]["annotations"]["oarlock.dev/gpus"]
                .to_string();
        let given = test
            .report(name, "main")?
            .get("NVIDIA_VISIBLE_DEVICES")
            .replace(',', "+");
        ensure!(
            planned.ends_with(&format!("={given}\"")),
            "{name} was planned on {planned} and given {given}"
        );
    }
    Ok(())
}

fn a_whole_container_waits_until_the_daemon_has_gone(test: &Test<Simulated>) -> Result<()> {
    let node = on_demand(test, 1)?;
    let (sim, gpu) = (&node.machine.sim, node.machine.gpu(0));
    test.add(pod("share", &json!({SHARED: 1})))?;
    test.expect_phase("share", "Running")?;
    sim.inject(gpu, Fault::MpsIgnoresQuit)?;
    test.add(pod("whole", &json!({GPU: 1})))?;
    test.remove("share")?;
    until("the whole pod to run", || {
        let (pod, daemons) = (
            test.kube.get(Kind::Pod, "whole")?,
            node.daemons(MPS_DAEMON).len(),
        );
        let runs = pod["status"]["phase"] == "Running";
        same(runs, true).map(|()| same((daemons, sim.compute_mode(gpu)), (0, 0)))
    })??;

    // And a sharer waits for a daemon that does not come.
    sim.inject(gpu, Fault::MpsExits)?;
    test.add(pod("again", &json!({SHARED: 1})))?;
    test.remove("whole")?;
    test.kube
        .expect(Kind::Pod, "again", &held_back("waiting for the MPS daemon"))?;
    sim.clear(gpu, Fault::MpsExits)?;
    test.expect_phase("again", "Running").map(drop)
}

/// A made-up fleet and mix, with none of the published trace in it.
fn every_pod_that_fits_is_placed_and_less_is_wasted_than_by_best_fit(
    _: &Test<Simulated>,
) -> Result<()> {
    let mut random = StdRng::seed_from_u64(8);
    let machine = |number: u32| {
        let (gpu, cpus) = [(2, 48), (4, 40), (8, 96)][number as usize % 3];
        Machine {
            cpu_milli: cpus * 1000,
            memory_mib: cpus * 5000,
            gpu,
            model: format!("m{}", number % 2),
        }
    };
    let task = |_| {
        let &(num_gpu, gpu_milli, cpus) = [
            (0, 0, 12),
            (1, 250, 2),
            (1, 400, 8),
            (1, 650, 4),
            (1, 1000, 8),
            (1, 1000, 20),
            (2, 1000, 24),
        ]
        .choose(&mut random)?;
        let gpu_spec = if random.random_bool(0.1) { "m1" } else { "" }.into();
        Some(Task {
            cpu_milli: cpus * 1000,
            memory_mib: cpus * 4000,
            num_gpu,
            gpu_milli,
            gpu_spec,
        })
    };
    let tasks: Vec<_> = (0..500).filter_map(task).collect();
    let [at_random, best_fit, oarlock] = experiment((0..90).map(machine).collect(), &tasks, 1)?;
    ensure!(
        oarlock > best_fit.max(at_random),
        "Oarlock allocated {oarlock}, best fit {best_fit} and random {at_random}"
    );
    Ok(())
}

//! The agent's memory at rest, and how soon the kubelet hears of a change.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use oarlock_hardware::{Event, Fault, Hardware};
use serde_json::json;

use super::mebibytes;
use crate::rig::RUNTIME;
use crate::rig::simulated::{Simulated, SimulatedNode, scrape};

const GPUS: u8 = 8;
const ROUNDS: usize = 20;
const REST: Duration = Duration::from_secs(30);

pub fn run(dir: &Path) -> Result<()> {
    let cluster = Simulated::start(dir)?;
    let _operator = cluster.operator()?;
    let mut node = cluster.bare_node(
        "bench",
        &json!({}),
        Hardware::new(cluster.address()?, GPUS, Some(1), 0),
    )?;
    node.env.push(("OARLOCK_RECOVERY_SECONDS", "1".into()));
    // One GPU fails in every round.
    node.env.push(("OARLOCK_FLAP_LIMIT", "0".into()));
    node.boot()?;
    node.expect_ready()?;
    scrape(node.machine.hardware.address, "metrics")?;
    std::thread::sleep(REST);
    report_memory(&node, "at rest")?;

    let (sim, all) = (&node.machine.sim, usize::from(GPUS));
    let gpu = node.machine.gpu(3);
    let xid = rounds(|| {
        let time = time_to(&node, all - 1, || Ok(sim.emit(gpu, Event::Xid(74))?))?;
        time_to(&node, all, || Ok(())).map(|_| time)
    })?;
    let failing = rounds(|| {
        let time = time_to(&node, all - 1, || Ok(sim.inject(gpu, Fault::CallsFail)?))?;
        time_to(&node, all, || Ok(sim.clear(gpu, Fault::CallsFail)?)).map(|_| time)
    })?;
    let restart = rounds(|| time_to(&node, all, || node.kubelet.restart()))?;
    println!("\nTime to the new device list, over {ROUNDS} rounds");
    for (event, times) in [
        ("an XID", xid),
        ("a GPU that stops answering", failing),
        ("a kubelet restart", restart),
    ] {
        println!(
            "  after {event}: median {} ms, slowest {} ms",
            times[ROUNDS / 2].as_millis(),
            times[ROUNDS - 1].as_millis()
        );
    }
    report_memory(&node, "after those rounds")
}

/// What is not private is code, which the page cache shares and can drop.
fn report_memory(node: &SimulatedNode, when: &str) -> Result<()> {
    let agent = node.agent.as_ref().context("no agent")?;
    let (resident, private) = (mebibytes(agent, "VmRSS:")?, mebibytes(agent, "RssAnon:")?);
    println!(
        "\nThe agent with {GPUS} GPUs, {when}: {resident:.1} MiB resident, {private:.1} of it private"
    );
    Ok(())
}

/// Sorted. Each round starts at a random point of the agent's timers.
fn rounds(round: impl Fn() -> Result<Duration>) -> Result<Vec<Duration>> {
    let shifted = |_| {
        std::thread::sleep(Duration::from_millis(rand::random_range(0..500)));
        round()
    };
    let mut times = (0..ROUNDS).map(shifted).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times)
}

/// From the start of `cause` until the kubelet holds a list with this many healthy GPUs.
fn time_to(
    node: &SimulatedNode,
    healthy: usize,
    cause: impl FnOnce() -> Result<()>,
) -> Result<Duration> {
    let (start, mut plugins) = (Instant::now(), node.kubelet.plugins.subscribe());
    cause()?;
    RUNTIME.block_on(async {
        let listed = plugins.wait_for(|all| {
            all.get("nvidia.com/gpu")
                .is_some_and(|plugin| plugin.healthy().len() == healthy)
        });
        tokio::time::timeout(Duration::from_secs(30), listed)
            .await
            .context("the list did not change")??;
        Ok(start.elapsed())
    })
}

//! Sharing under load and under faults, on real kubelets.

use anyhow::{Context, Result, ensure};
use oarlock_hardware::{Event, Fault, GPU_MEMORY_MIB};
use serde_json::{Value, json};

use super::fixtures::{
    CHANNEL, GPU, IMEX_DAEMON, MPS_DAEMON, REPORT, SHARED, STAY, device, pod, same,
};
use super::real_path::MPS_REPORT;
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition};
use crate::rig::real::{Real, RealNode};
use crate::rig::until;

scenarios! { Real:
    daemons_outlive_the_agent_and_a_killed_one_returns_alone,
    a_change_that_fails_at_any_step_ends_in_the_old_state_or_the_new,
    sharing_is_edited_in_place_and_turned_off_also_after_a_crash,
    pods_admitted_in_the_reverse_of_their_planned_order_get_their_own_limits,
}

fn mps(indices: &[u32], shares: u32) -> Value {
    json!([{"devices": {"indices": indices}, "strategy": "MPS", "shares": shares}])
}

fn kill_agent(node: &RealNode) -> Result<()> {
    node.shell(&format!(
        "kill -9 {}",
        until("an agent", || node
            .pids("oarlock agent")?
            .pop()
            .context("none is running"))?
    ))
    .map(drop)
}

/// Asks a GPU's daemon for its memory limit.
fn daemon_limit(node: &RealNode, gpu: &str) -> Result<Option<(String, String)>> {
    for pid in node.pids(MPS_DAEMON)? {
        let environment =
            super::fixtures::Report(node.shell(&format!("tr '\\0' '\\n' < /proc/{pid}/environ"))?);
        if environment.get("CUDA_VISIBLE_DEVICES") == gpu {
            let pipes = environment.get("CUDA_MPS_PIPE_DIRECTORY");
            let limit = node.shell(&format!("echo get_default_device_pinned_mem_limit 0 | CUDA_MPS_PIPE_DIRECTORY={pipes} timeout 2 nvidia-cuda-mps-control"))?;
            return Ok(Some((pid, limit.trim().into())));
        }
    }
    Ok(None)
}

fn daemons_outlive_the_agent_and_a_killed_one_returns_alone(test: &Test<Real>) -> Result<()> {
    let node = &test.cluster.nodes[0];
    test.share_on(node.name(), &mps(&[0, 1], 2))?;
    test.expect_allocatable(node, SHARED, 4)?;
    let looping = format!("{REPORT}; trap exit TERM; while :; do cuda-app; sleep 0.3; done");
    test.add(&pod("p", &json!({SHARED: 1, CHANNEL: 1})).script(&looping))?;
    test.expect_phase("p", "Running")?;
    let daemons = || anyhow::Ok([node.pids(MPS_DAEMON)?, node.pids(IMEX_DAEMON)?].concat());
    let (before, old_agent) = (daemons()?, node.pids("oarlock agent")?);
    kill_agent(node)?;
    until("a new agent", || {
        same(
            node.pids("oarlock agent")?
                .iter()
                .any(|pid| !old_agent.contains(pid)),
            true,
        )
    })?;
    test.cluster.expect_serving()?;
    test.cluster.replace_agent(node)?;
    test.expect_allocatable(node, SHARED, 4)?;
    same((before.len(), &before), (3, &daemons()?))?;
    test.expect_undisturbed("p")?;
    ensure!(
        !test.kube.logs("p", "main")?.contains("no daemon"),
        "the pod lost its daemon"
    );

    // The pod takes the GPU whose daemon the scheduler sees up first.
    let given = test.report("p", "main")?.gpus(&node.machine)?;
    let (own, other) = match given[..] {
        [0] => (0, 1),
        [1] => (1, 0),
        _ => anyhow::bail!("the pod has the GPUs {given:?}"),
    };
    let (gpu, sim) = (node.machine.gpu(own), &node.machine.sim);
    let (victim, bystander) = (
        daemon_limit(node, gpu)?.context("no daemon")?.0,
        daemon_limit(node, node.machine.gpu(other))?,
    );
    sim.inject(gpu, Fault::MpsExits)?;
    node.shell(&format!("kill -9 {victim}"))?;
    let down = test.kube.expect(
        Kind::Devices,
        node.name(),
        &device(
            own,
            json!({"reason": "MpsDown", "message": "~Failed to start"}),
        ),
    );
    sim.clear(gpu, Fault::MpsExits)?;
    same(&down?["status"]["devices"][other]["offers"][0]["units"], 2)?;
    test.kube.expect(
        Kind::Devices,
        node.name(),
        &device(own, json!({"offers": [{"units": 2}]})),
    )?;
    same(daemon_limit(node, node.machine.gpu(other))?, bystander)?;
    until("the pod to reach the new daemon", || {
        let log = test.kube.logs("p", "main")?;
        same(
            (log.contains("no daemon"), log.lines().last()),
            (
                true,
                Some(&*format!("attached to {gpu} with 40779M and 50%")),
            ),
        )
    })
}

/// Waits until GPU 0 is wholly in one state: its mode, its daemon, its folders and its offer.
fn expect_state(test: &Test<Real>, node: &RealNode, shares: Option<u64>) -> Result<()> {
    let gpu = node.machine.gpu(0);
    let offer = json!({"resource": shares.map_or(GPU, |_| SHARED), "units": shares.unwrap_or(1)});
    until(&format!("GPU 0 to have {shares:?} shares"), || {
        test.kube.check(
            Kind::Devices,
            node.name(),
            &device(0, json!({"offers": [offer]})),
        )?;
        same(
            daemon_limit(node, gpu)?.map(|(_, limit)| limit),
            shares.map(|shares| format!("{}G", GPU_MEMORY_MIB / shares / 1024)),
        )?;
        same(node.machine.sim.compute_mode(gpu), shares.map_or(0, |_| 3))?;
        same(
            node.shell("ls /var/lib/oarlock/mps 2> /dev/null | wc -l")?
                .trim(),
            shares.map_or("0", |_| "1"),
        )
    })
}

fn a_change_that_fails_at_any_step_ends_in_the_old_state_or_the_new(
    test: &Test<Real>,
) -> Result<()> {
    enum Break {
        ReadOnly(&'static str),
        Device(Fault),
    }
    let node = &test.cluster.nodes[0];
    let (sim, gpu) = (&node.machine.sim, node.machine.gpu(0));
    let switch = |broken: &Break, on: bool| {
        match broken {
        Break::ReadOnly(folder) if on => node.shell(&format!("d=/var/lib/oarlock/{folder}; mkdir -p $d /run/ro; mount --bind -o ro $d /run/ro; mount --bind /run/ro $d")).map(drop),
        Break::ReadOnly(folder) => node.shell(&format!("umount /var/lib/oarlock/{folder} /run/ro")).map(drop),
        Break::Device(fault) => Ok(if on { sim.inject(gpu, *fault) } else { sim.clear(gpu, *fault) }?),
    }
    };
    let set = |shares: Option<u64>| {
        test.share_on(
            node.name(),
            &shares.map_or(Ok(json!([])), |shares| {
                shares.try_into().map(|shares| mps(&[0], shares))
            })?,
        )
    };
    let steps = [
        (None, Some(4), Break::ReadOnly("agent"), "cannot write"),
        (
            None,
            Some(4),
            Break::Device(Fault::ComputeModeFails),
            "cannot set the compute mode",
        ),
        (None, Some(4), Break::ReadOnly("mps"), "cannot make"),
        (
            None,
            Some(4),
            Break::Device(Fault::MpsExits),
            "Failed to start",
        ),
        (
            None,
            Some(4),
            Break::Device(Fault::MpsRejectsLimits),
            "did not take the limits",
        ),
        (
            None,
            Some(4),
            Break::Device(Fault::MpsHangs),
            "did not answer",
        ),
        (Some(4), Some(2), Break::ReadOnly("agent"), "cannot write"),
        (
            Some(4),
            None,
            Break::Device(Fault::ComputeModeFails),
            "cannot restore the compute mode",
        ),
        (Some(4), None, Break::ReadOnly("agent"), "cannot write"),
    ];
    for (old, new, broken, cause) in steps {
        set(old)?;
        test.expect_shared()?;
        switch(&broken, true)?;
        set(new)?;
        let failed = test.kube.expect(
            Kind::Devices,
            node.name(),
            &condition("Configured", false, "ApplyFailed", cause),
        );
        let rolled_back = failed.and_then(|_| expect_state(test, node, old));
        switch(&broken, false)?;
        rolled_back
            .and_then(|()| expect_state(test, node, new))
            .with_context(|| format!("from {old:?} to {new:?}, failing with {cause:?}"))?;
    }

    // A daemon that will not quit does not fail the change.
    sim.inject(gpu, Fault::MpsIgnoresQuit)?;
    [Some(4), None]
        .into_iter()
        .try_for_each(|shares| set(shares).and_then(|()| expect_state(test, node, shares)))?;
    sim.clear(gpu, Fault::MpsIgnoresQuit)?;

    // The agent dies with the mode set and the daemon started, and the rule is gone when it returns.
    sim.inject(gpu, Fault::MpsHangs)?;
    set(Some(4))?;
    until("the change to be half done", || {
        same(node.pids(MPS_DAEMON)?.len(), 1)
    })?;
    kill_agent(node)?;
    set(None)?;
    sim.clear(gpu, Fault::MpsHangs)?;
    test.expect_shared()?;
    expect_state(test, node, None)?;
    test.cluster.replace_agent(node)
}

fn sharing_is_edited_in_place_and_turned_off_also_after_a_crash(test: &Test<Real>) -> Result<()> {
    let node = &test.cluster.nodes[0];
    node.shell("mkdir -p /var/lib/oarlock/mps; chmod 700 /var/lib/oarlock /var/lib/oarlock/mps")?;
    let agent = node.pids("oarlock agent")?;
    for shares in [2, 4] {
        test.share_on(node.name(), &mps(&[0], shares))?;
        expect_state(test, node, Some(shares.into()))?;
    }
    same(node.pids("oarlock agent")?, agent)?;
    for user in [0, 1000] {
        let (name, script) = (
            format!("user-{user}"),
            format!("{MPS_REPORT}; {REPORT}; {STAY}"),
        );
        test.add(
            &pod(&name, &json!({SHARED: 1}))
                .script(&script)
                .spec("securityContext", json!({"runAsUser": user})),
        )?;
        same(
            test.report(&name, "main")?.get("APP"),
            format!("attached to {} with 20389M and 25%", node.machine.gpu(0)),
        )?;
    }
    node.shell("setpriv --reuid 1000 ls /var/lib/oarlock/mps/*/pipe/control")?;

    // A pod leaves links to a file of the host's where the daemon writes, and then the daemon restarts.
    node.shell("echo precious > /var/lib/precious")?;
    let plant = format!(
        "ln -sf /var/lib/precious /mps/pipe/nvidia-cuda-mps-control.pid; ln -s /var/lib /dev/shm/link; {REPORT}"
    );
    test.add(&pod("links", &json!({SHARED: 1})).script(&plant))?;
    test.expect_phase("links", "Succeeded")?;
    node.shell(&format!("kill -9 {}", node.pids(MPS_DAEMON)?.concat()))?;
    expect_state(test, node, Some(4))?;

    node.machine.sim.emit(node.machine.gpu(0), Event::Xid(79))?;
    test.kube.expect(
        Kind::Node,
        node.name(),
        &json!({"status": {"capacity": {SHARED: "4"}, "allocatable": {SHARED: "0"}}}),
    )?;
    test.kube
        .annotate_node(node.name(), "oarlock.dev/clear-faults", Some("once"))?;
    test.kube.kubectl(&["delete", "pods", "--all"])?;
    let crashed = [node.pids("oarlock agent")?, node.pids("oarlock keeper")?].concat();
    node.shell(&format!("kill -9 {}", crashed.join(" ")))?;
    test.unshare()?;
    expect_state(test, node, None)?;
    same(node.shell("cat /var/lib/precious")?, "precious\n")?;
    test.cluster.replace_agent(node)
}

/// A real kubelet admits pods as their Bindings arrive, so the first one's Binding is held up.
fn pods_admitted_in_the_reverse_of_their_planned_order_get_their_own_limits(
    test: &Test<Real>,
) -> Result<()> {
    let node = &test.cluster.nodes[0];
    test.share_on(
        node.name(),
        &json!([{"devices": {"indices": [0, 1]}, "strategy": "MPS", "shares": 4, "maxPerContainer": 3}]),
    )?;
    test.expect_allocatable(node, SHARED, 8)?;
    test.expect_shared()?;
    test.refuse_bindings()?;
    for (name, shares) in [("refused-large", 3), ("small", 2)] {
        test.add(
            &pod(name, &json!({SHARED: shares}))
                .gang("pair")
                .annotation("oarlock.dev/min-member", "2"),
        )?;
    }
    for (name, index, memory) in [("small", 1, "0=40778M"), ("refused-large", 0, "0=61167M")] {
        let report = test.report(name, "main")?;
        same(
            (
                report.get("NVIDIA_VISIBLE_DEVICES"),
                report.get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"),
            ),
            (node.machine.gpu(index), memory),
        )?;
        test.kube.kubectl(&[
            "delete",
            "validatingadmissionpolicybinding",
            &test.kube.namespace,
            "--ignore-not-found",
        ])?;
    }
    Ok(())
}

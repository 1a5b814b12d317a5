//! Sharing under load and under faults, on real kubelets.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use oarlock_hardware::{Event, Fault, GPU_MEMORY_MIB};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::fixtures::{
    CHANNEL, GIB, GPU, IMEX_DAEMON, MPS_DAEMON, Pod, REPORT, SHARED, STAY, container, device, pod, same,
};
use super::real_path::MPS_REPORT;
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition, items, text};
use crate::rig::real::{Real, RealNode};
use crate::rig::{until, within};

scenarios! { Real:
    daemons_outlive_the_agent_and_a_killed_one_returns_alone,
    a_change_that_fails_at_any_step_ends_in_the_old_state_or_the_new,
    sharing_is_edited_in_place_and_turned_off_also_after_a_crash,
    pods_admitted_in_the_reverse_of_their_planned_order_get_their_own_limits,
    two_hundred_mixed_pods_churn_within_their_limits,
}

fn mps(indices: &[u32], shares: u32) -> Value {
    json!([{"devices": {"indices": indices}, "strategy": "MPS", "shares": shares}])
}

fn kill_agent(node: &RealNode) -> Result<()> {
    node.shell(&format!(
        "kill -9 {}",
        until("an agent", || node.pids("oarlock agent")?.pop().context("none is running"))?
    ))
    .map(drop)
}

/// Asks a GPU's daemon for its memory limit.
fn daemon_limit(node: &RealNode, gpu: &str) -> Result<Option<(String, String)>> {
    for pid in node.pids(MPS_DAEMON)? {
        let environment = super::fixtures::Report(node.shell(&format!("tr '\\0' '\\n' < /proc/{pid}/environ"))?);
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
    until("a new agent", || same(node.pids("oarlock agent")?.iter().any(|pid| !old_agent.contains(pid)), true))?;
    test.cluster.expect_serving()?;
    test.cluster.replace_agent(node)?;
    test.expect_allocatable(node, SHARED, 4)?;
    same((before.len(), &before), (3, &daemons()?))?;
    test.expect_undisturbed("p")?;
    ensure!(!test.kube.logs("p", "main")?.contains("no daemon"), "the pod lost its daemon");

    let (gpu, sim) = (node.machine.gpu(0), &node.machine.sim);
    let (victim, bystander) =
        (daemon_limit(node, gpu)?.context("no daemon")?.0, daemon_limit(node, node.machine.gpu(1))?);
    sim.inject(gpu, Fault::MpsExits)?;
    node.shell(&format!("kill -9 {victim}"))?;
    let down = test.kube.expect(
        Kind::Devices,
        node.name(),
        &device(0, json!({"reason": "MpsDown", "message": "~Failed to start"})),
    );
    sim.clear(gpu, Fault::MpsExits)?;
    same(&down?["status"]["devices"][1]["offers"][0]["units"], 2)?;
    test.kube.expect(Kind::Devices, node.name(), &device(0, json!({"offers": [{"units": 2}]})))?;
    same(daemon_limit(node, node.machine.gpu(1))?, bystander)?;
    until("the pod to reach the new daemon", || {
        let log = test.kube.logs("p", "main")?;
        same(
            (log.contains("no daemon"), log.lines().last()),
            (true, Some(&*format!("attached to {gpu} with 40779M and 50%"))),
        )
    })
}

/// Waits until GPU 0 is wholly in one state: its mode, its daemon, its folders and its offer.
fn expect_state(test: &Test<Real>, node: &RealNode, shares: Option<u64>) -> Result<()> {
    let gpu = node.machine.gpu(0);
    let offer = json!({"resource": shares.map_or(GPU, |_| SHARED), "units": shares.unwrap_or(1)});
    until(&format!("GPU 0 to have {shares:?} shares"), || {
        test.kube.check(Kind::Devices, node.name(), &device(0, json!({"offers": [offer]})))?;
        same(
            daemon_limit(node, gpu)?.map(|(_, limit)| limit),
            shares.map(|shares| format!("{}G", GPU_MEMORY_MIB / shares / 1024)),
        )?;
        same(node.machine.sim.compute_mode(gpu), shares.map_or(0, |_| 3))?;
        same(node.shell("ls /var/lib/oarlock/mps 2> /dev/null | wc -l")?.trim(), shares.map_or("0", |_| "1"))
    })
}

fn a_change_that_fails_at_any_step_ends_in_the_old_state_or_the_new(test: &Test<Real>) -> Result<()> {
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
            &shares.map_or(Ok(json!([])), |shares| shares.try_into().map(|shares| mps(&[0], shares)))?,
        )
    };
    let steps = [
        (None, Some(4), Break::ReadOnly("agent"), "cannot write"),
        (None, Some(4), Break::Device(Fault::ComputeModeFails), "cannot set the compute mode"),
        (None, Some(4), Break::ReadOnly("mps"), "cannot make"),
        (None, Some(4), Break::Device(Fault::MpsExits), "Failed to start"),
        (None, Some(4), Break::Device(Fault::MpsRejectsLimits), "did not take the limits"),
        (None, Some(4), Break::Device(Fault::MpsHangs), "did not answer"),
        (Some(4), Some(2), Break::ReadOnly("agent"), "cannot write"),
        (Some(4), None, Break::Device(Fault::ComputeModeFails), "cannot restore the compute mode"),
        (Some(4), None, Break::ReadOnly("agent"), "cannot write"),
    ];
    for (old, new, broken, cause) in steps {
        set(old)?;
        test.expect_shared()?;
        switch(&broken, true)?;
        set(new)?;
        let failed =
            test.kube.expect(Kind::Devices, node.name(), &condition("Configured", false, "ApplyFailed", cause));
        let rolled_back = failed.and_then(|_| expect_state(test, node, old));
        switch(&broken, false)?;
        rolled_back
            .and_then(|()| expect_state(test, node, new))
            .with_context(|| format!("from {old:?} to {new:?}, failing with {cause:?}"))?;
    }

    // A daemon that will not quit does not fail the change.
    sim.inject(gpu, Fault::MpsIgnoresQuit)?;
    [Some(4), None].into_iter().try_for_each(|shares| set(shares).and_then(|()| expect_state(test, node, shares)))?;
    sim.clear(gpu, Fault::MpsIgnoresQuit)?;

    // The agent dies with the mode set and the daemon started, and the rule is gone when it returns.
    sim.inject(gpu, Fault::MpsHangs)?;
    set(Some(4))?;
    until("the change to be half done", || same(node.pids(MPS_DAEMON)?.len(), 1))?;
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
        let (name, script) = (format!("user-{user}"), format!("{MPS_REPORT}; {REPORT}; {STAY}"));
        test.add(&pod(&name, &json!({SHARED: 1})).script(&script).spec("securityContext", json!({"runAsUser": user})))?;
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
    test.kube.annotate_node(node.name(), "oarlock.dev/clear-faults", Some("once"))?;
    test.kube.kubectl(&["delete", "pods", "--all"])?;
    let crashed = [node.pids("oarlock agent")?, node.pids("oarlock keeper")?].concat();
    node.shell(&format!("kill -9 {}", crashed.join(" ")))?;
    test.unshare()?;
    expect_state(test, node, None)?;
    same(node.shell("cat /var/lib/precious")?, "precious\n")?;
    test.cluster.replace_agent(node)
}

/// A real kubelet admits pods as their Bindings arrive, so the first one's Binding is held up.
fn pods_admitted_in_the_reverse_of_their_planned_order_get_their_own_limits(test: &Test<Real>) -> Result<()> {
    let node = &test.cluster.nodes[0];
    test.share_on(
        node.name(),
        &json!([{"devices": {"indices": [0, 1]}, "strategy": "MPS", "shares": 4, "maxPerContainer": 3}]),
    )?;
    test.expect_allocatable(node, SHARED, 8)?;
    test.refuse_bindings()?;
    for (name, shares) in [("refused-large", 3), ("small", 2)] {
        test.add(&pod(name, &json!({SHARED: shares})).gang("pair").annotation("oarlock.dev/min-member", "2"))?;
    }
    for (name, index, memory) in [("small", 1, "0=40778M"), ("refused-large", 0, "0=61167M")] {
        let report = test.report(name, "main")?;
        same(
            (report.get("NVIDIA_VISIBLE_DEVICES"), report.get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT")),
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

/// Reports, with the node's clock before and after. A sidecar stays until it is told to end.
fn churn_pod(number: usize, random: &mut StdRng, last: bool) -> Pod {
    let (resource, most) = if random.random_bool(0.5) { (SHARED, 3) } else { (GIB, 30) };
    let mut holder = |name: &str, rest: &str| {
        let clock = |label| format!("echo {label}=$(cut -d' ' -f1 /proc/uptime)");
        let script = format!(
            "end() {{ {}; exit; }}; trap end TERM; {}; echo APP=$(cuda-app); {REPORT}; {rest}; end",
            clock("END"),
            clock("START")
        );
        container(name, &json!({resource: random.random_range(1..=most)}), &script)
    };
    let work = if last { "sleep 3600 & wait" } else { "sleep 0.5" };
    let (mut early, mut main) = (Vec::new(), vec![holder("main", work)]);
    match number % 5 {
        0 => early.push(holder("init", "true")),
        1 => main.push(holder("second", work)),
        2 => {
            early.push(holder("sidecar", "sleep 3600 & wait"));
            early[0]["restartPolicy"] = json!("Always");
        }
        _ => {}
    }
    pod(&format!("p{number}"), &json!({}))
        .spec("containers", main.into())
        .spec("initContainers", early.into())
        .spec("terminationGracePeriodSeconds", json!(20))
}

fn two_hundred_mixed_pods_churn_within_their_limits(test: &Test<Real>) -> Result<()> {
    const PODS: usize = 200;
    let rules = json!([
        {"devices": {"indices": [0, 1]}, "strategy": "MPS", "shares": 6, "maxPerContainer": 3},
        {"strategy": "MPS", "byMemory": true, "maxPerContainer": 30},
    ]);
    test.share(&json!({}), &rules)?;
    test.expect_shared()?;
    let mut random = StdRng::seed_from_u64(4);
    (0..PODS).try_for_each(|number| test.add(&churn_pod(number, &mut random, false)))?;
    let pods = within(Duration::from_mins(15), "every pod to end", || {
        std::thread::sleep(Duration::from_secs(2));
        let pods = test.kube.list(Kind::Pod)?;
        same(pods.iter().filter(|pod| !["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"]))).count(), 0)
            .map(|()| pods)
    })?;
    // Each container's own words: when it ran, and under which limit on which GPU.
    let mut steps: BTreeMap<String, Vec<(u64, i64)>> = BTreeMap::new();
    for pod in &pods {
        let name = text(&pod["metadata"]["name"]);
        ensure!(pod["status"]["phase"] == "Succeeded", "{name} failed: {}", pod["status"]);
        for container in items(&pod["spec"]["containers"]).iter().chain(items(&pod["spec"]["initContainers"])) {
            let report = test.report(name, text(&container["name"]))?;
            let (gpu, limit) = (
                report.get("NVIDIA_VISIBLE_DEVICES"),
                report.get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT").trim_start_matches("0="),
            );
            let units = |resource| text(&container["resources"]["limits"][resource]).parse::<u64>().unwrap_or(0);
            let memory = units(SHARED) * (GPU_MEMORY_MIB / 6) + units(GIB) * 1024;
            same(limit, format!("{memory}M"))?;
            ensure!(
                !gpu.contains(',') && report.get("APP").starts_with(&format!("attached to {gpu} with {limit}")),
                "{name}: {}",
                report.0
            );
            let time = |label| {
                report
                    .get(label)
                    .replace('.', "")
                    .parse::<u64>()
                    .with_context(|| format!("{name} has no {label}: {}", report.0))
            };
            steps
                .entry(gpu.into())
                .or_default()
                .extend([(time("START")?, i64::try_from(memory)?), (time("END")?, -i64::try_from(memory)?)]);
        }
    }
    same((pods.len(), steps.len()), (PODS, 8))?;
    for (gpu, mut steps) in steps {
        steps.sort_unstable();
        let peak = steps
            .iter()
            .scan(0, |held, (_, change)| Some(*held + change).inspect(|now| *held = *now))
            .max()
            .unwrap_or(0);
        ensure!(peak.unsigned_abs() <= GPU_MEMORY_MIB, "{gpu} had {peak} MiB of limits at once");
    }
    for number in PODS..PODS + 5 {
        test.add(&churn_pod(number, &mut random, true))?;
        test.expect_phase(&format!("p{number}"), "Running")?;
    }
    let holdings = test
        .cluster
        .nodes
        .iter()
        .map(|node| until("the ledger to equal the kubelet's record", || compare_records(test, node)));
    same(holdings.sum::<Result<usize>>()?, 8)
}

/// Compares NodeDevices with the kubelet's checkpoint file, and returns how many containers both list.
fn compare_records(test: &Test<Real>, node: &RealNode) -> Result<usize> {
    let running: Vec<_> = test
        .kube
        .list(Kind::Pod)?
        .into_iter()
        .filter(|pod| pod["status"]["phase"] == "Running")
        .map(|pod| pod["metadata"]["uid"].clone())
        .collect();
    let checkpoint: Value =
        serde_json::from_str(&node.shell("cat /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")?)?;
    // The checkpoint keeps pods that have ended until the next allocation.
    let entries =
        items(&checkpoint["Data"]["PodDeviceEntries"]).iter().filter(|entry| running.contains(&entry["PodUID"]));
    let of_kubelet = entries.map(|entry| {
        let ids: Vec<_> =
            entry["DeviceIDs"].as_object().into_iter().flatten().flat_map(|(_, ids)| items(ids)).collect();
        let gpus: BTreeSet<_> = ids.iter().filter_map(|id| text(id).split("::").next()).collect();
        format!("{} {} {} {} {gpus:?}", entry["PodUID"], entry["ContainerName"], entry["ResourceName"], ids.len())
    });
    let status = test.kube.get(Kind::Devices, node.name())?["status"].take();
    let of_ledger = items(&status["devices"]).iter().flat_map(|gpu| {
        items(&gpu["allocations"]).iter().map(|held| {
            format!("{} {} {} {} {{{}}}", held["podUID"], held["container"], held["resource"], held["units"], gpu["id"])
        })
    });
    let (of_kubelet, of_ledger): (BTreeSet<_>, BTreeSet<_>) = (of_kubelet.collect(), of_ledger.collect());
    same(&of_ledger, &of_kubelet).map(|()| of_ledger.len())
}

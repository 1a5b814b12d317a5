//! How fast a backlog of pods is bound.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::fleet::{self, BLOCK, GPU};
use super::{Traffic, baselines, cpu_seconds, mebibytes, median, plot};
use crate::rig::kube::{Kind, Kube, contains, in_parallel, items, text};
use crate::rig::process::Process;
use crate::rig::simulated::Simulated;

const PATIENCE: Duration = Duration::from_mins(20);
const PAUSE: Duration = Duration::from_millis(40);

#[derive(Clone, Copy)]
pub enum Binder {
    KubeScheduler,
    BareLoop,
    /// With gangs of this size. Those of 1,000 require a block.
    Oarlock(u32),
}

const BINDERS: [(&str, Binder); 4] = [
    ("kube-scheduler, rate limit lifted", Binder::KubeScheduler),
    ("a bare loop", Binder::BareLoop),
    ("Oarlock, gangs of 8", Binder::Oarlock(8)),
    ("Oarlock, gangs of 1,000", Binder::Oarlock(1000)),
];

pub struct Run {
    pub rate: f64,
    pub mebibytes: f64,
    pub writes_per_pod: f64,
    pub cpu_ms_per_pod: f64,
    /// The time from the last Binding to the last status, as a part of the time to the last Binding.
    status_lag: f64,
}

/// Each binder's runs. They take turns, so that a slow spell of the machine falls on all. `measure` gets a name for the run.
pub fn in_turns<const N: usize>(
    binders: &[(&str, Binder); N],
    rounds: usize,
    measure: impl Fn(Binder, &str) -> Result<Run>,
) -> Result<[Vec<Run>; N]> {
    let mut runs = [const { Vec::new() }; N];
    for round in 0..rounds {
        for (at, (_, binder)) in binders.iter().enumerate() {
            runs[at].push(measure(*binder, &format!("{round}-{at}"))?);
        }
    }
    Ok(runs)
}

pub fn compare(dir: &Path, rounds: usize) -> Result<()> {
    println!(
        "\nBinding 5,000 waiting one-GPU pods to 1,000 nodes, from the binder's start to the last Binding; medians of {rounds}"
    );
    let runs = in_turns(&BINDERS, rounds, |binder, name| {
        measure(&dir.join(format!("bind-{name}")), binder, 1000, 5000)
    })?;
    let of = |figure: fn(&Run) -> f64| runs.each_ref().map(|own| median(own.iter().map(figure)));
    let (rates, memory) = (of(|run| run.rate), of(|run| run.mebibytes));
    for (at, (name, _)) in BINDERS.iter().enumerate() {
        println!(
            "  {name}: {:.0} pods/s ({}), {:.2} of kube-scheduler and {:.2} of the loop; {:.0} MiB, {:.2} of kube-scheduler; \
             {:.2} writes and {:.2} ms of CPU a pod; statuses {:.2} as long again",
            rates[at],
            each_rate(&runs[at]),
            rates[at] / rates[0],
            rates[at] / rates[1],
            memory[at],
            memory[at] / memory[0],
            of(|run| run.writes_per_pod)[at],
            of(|run| run.cpu_ms_per_pod)[at],
            of(|run| run.status_lag)[at],
        );
    }
    plot::write(
        &BINDERS.map(|(name, _)| name),
        &[("pods a second", &rates), ("peak memory, MiB", &memory)],
    )
}

pub fn scale(dir: &Path, rounds: usize) -> Result<()> {
    println!("\nOarlock with gangs of 8, at two sizes; medians of {rounds}");
    let (sizes, mut runs) = ([(1000, 5000), (5000, 50_000)], <[Vec<Run>; 2]>::default());
    for round in 0..rounds {
        for (own, (nodes, pods)) in runs.iter_mut().zip(sizes) {
            own.push(measure(
                &dir.join(format!("scale-{round}-{nodes}")),
                Binder::Oarlock(8),
                nodes,
                pods,
            )?);
        }
    }
    let of = |figure: fn(&Run) -> f64| runs.each_ref().map(|own| median(own.iter().map(figure)));
    let (rates, memory) = (of(|run| run.rate), of(|run| run.mebibytes));
    for (at, (nodes, pods)) in sizes.into_iter().enumerate() {
        println!(
            "  {nodes} nodes, {pods} pods: {:.0} pods/s ({}), {:.2} of the first; {:.0} MiB, {:.1} times; statuses {:.2} as long again",
            rates[at],
            each_rate(&runs[at]),
            rates[at] / rates[0],
            memory[at],
            memory[at] / memory[0],
            of(|run| run.status_lag)[at],
        );
    }
    Ok(())
}

pub fn each_rate(runs: &[Run]) -> String {
    runs.iter()
        .map(|run| format!("{:.0}", run.rate))
        .collect::<Vec<_>>()
        .join(" ")
}

fn measure(dir: &Path, binder: Binder, nodes: u32, pods: u32) -> Result<Run> {
    // A node has eight GPUs, or as many more as it takes to hold the pods.
    let prepare = |kube: &Kube| fleet::create_nodes(kube, nodes, pods.div_ceil(nodes).max(8));
    measure_with(dir, binder, (nodes, pods), prepare, |_, _| {})
}

/// On a fresh control plane, in which `prepare` makes the nodes. `edit` gets each pod with its gang's number.
pub fn measure_with(
    dir: &Path,
    binder: Binder,
    (nodes, pods): (u32, u32),
    prepare: impl FnOnce(&Kube) -> Result<()>,
    edit: fn(u32, &mut Value),
) -> Result<Run> {
    let mut cluster = Simulated::start(dir)?;
    cluster.control.scheduler = None;
    let kube = cluster.control.kube.clone();
    let size = if let Binder::Oarlock(size) = binder {
        size
    } else {
        8
    };
    prepare(&kube)?;
    in_parallel(&(0..pods).collect::<Vec<_>>(), |number| {
        let mut pod = fleet::member(
            &format!("p{number:05}"),
            &format!("g{:05}", number / size),
            size,
            (size == 1000).then_some(BLOCK),
            &json!({GPU: 1}),
        );
        edit(number / size, &mut pod);
        if matches!(binder, Binder::KubeScheduler) {
            pod["spec"]["schedulerName"] = json!("default-scheduler");
        }
        kube.create(Kind::Pod, &pod)
    })?;

    await_claims(&kube, pods)?;

    let before = Traffic::of(&kube, &[])?;
    let start = Instant::now();
    let process = match binder {
        Binder::KubeScheduler => cluster
            .control
            .start_scheduler()
            .map(|()| cluster.control.scheduler.take())?
            .context("no scheduler")?,
        Binder::BareLoop => Process::start(
            Command::new(baselines()?)
                .args(["bind", &nodes.to_string()])
                .env("KUBECONFIG", &kube.kubeconfig),
            &dir.join("loop.log"),
        )?,
        // With the same credentials as the other two, which spares all three the API server's flow control.
        Binder::Oarlock(_) => cluster.operator_through(&kube.kubeconfig, &[])?.process,
    };
    await_bindings(&kube, pods)?;
    let bound = start.elapsed();
    if matches!(binder, Binder::Oarlock(_)) {
        await_statuses(&kube, pods / size, size)?;
    }
    let (status_lag, pods) = (
        start.elapsed().div_duration_f64(bound) - 1.0,
        f64::from(pods),
    );
    let run = Run {
        rate: pods / bound.as_secs_f64(),
        mebibytes: mebibytes(&process, "VmHWM:")?,
        writes_per_pod: Traffic::of(&kube, &[])?.since(before).writes / pods,
        cpu_ms_per_pod: cpu_seconds(&process)? * 1000.0 / pods,
        status_lag,
    };
    drop((process, cluster));
    std::fs::remove_dir_all(dir.join("etcd"))?;
    Ok(run)
}

fn poll(mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !holds()? {
        ensure!(
            start.elapsed() < PATIENCE,
            "it did not finish in {PATIENCE:?}"
        );
        std::thread::sleep(PAUSE);
    }
    Ok(())
}

/// The controller manager's work on the pods' templates is no part of a binder's time.
fn await_claims(kube: &Kube, pods: u32) -> Result<()> {
    let is_served = |pod: &Value| {
        pod["spec"]["resourceClaims"].is_null() || pod["status"]["resourceClaimStatuses"].is_array()
    };
    let last = format!("p{:05}", pods - 1);
    if kube.get(Kind::Pod, &last)?["spec"]["resourceClaims"].is_null() {
        return Ok(());
    }
    poll(|| Ok(is_served(&kube.get(Kind::Pod, &last)?)))?;
    poll(|| Ok(kube.list(Kind::Pod)?.iter().all(is_served)))
}

/// Listing the pods would slow their Bindings, so between lists this looks at the last one that waited.
fn await_bindings(kube: &Kube, pods: u32) -> Result<()> {
    let mut late = Some(format!("p{:05}", pods - 1));
    while let Some(name) = late {
        poll(|| Ok(kube.get(Kind::Pod, &name)?["spec"]["nodeName"].is_string()))?;
        // From the API server's cache, which has an index for this, and can err only towards a longer time.
        let waiting: Value = serde_json::from_str(
            &kube.raw("/api/v1/pods?fieldSelector=spec.nodeName%3D&resourceVersion=0")?,
        )?;
        late = items(&waiting["items"])
            .iter()
            .map(|pod| text(&pod["metadata"]["name"]))
            .max()
            .map(String::from);
    }
    Ok(())
}

/// Listing every group would slow their writes, so between lists this looks at one, or at how many there are.
fn await_statuses(kube: &Kube, groups: u32, size: u32) -> Result<()> {
    let whole = json!({"status": {"scheduled": size, "conditions": [{"type": "Scheduled", "status": "True"}]}});
    poll(|| {
        let page: Value =
            serde_json::from_str(&kube.raw("/apis/oarlock.dev/v1alpha1/podgroups?limit=1")?)?;
        Ok(
            page["metadata"]["remainingItemCount"].as_u64().unwrap_or(0) + 1 >= groups.into()
                && !items(&page["items"]).is_empty(),
        )
    })?;
    while let Some(late) = kube
        .list(Kind::Gang)?
        .iter()
        .rfind(|group| !contains(group, &whole))
    {
        poll(|| {
            Ok(contains(
                &kube.get(Kind::Gang, text(&late["metadata"]["name"]))?,
                &whole,
            ))
        })?;
    }
    Ok(())
}

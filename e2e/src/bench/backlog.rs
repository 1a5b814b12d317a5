//! Times one program as it binds a backlog of pods, for the benchmarks that compare rates.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::fleet::{self, BLOCK, GPU};
use super::{Traffic, baselines, cpu_seconds, mebibytes, median};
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

pub struct Run {
    pub rate: f64,
    pub mebibytes: f64,
    pub writes_per_pod: f64,
    pub cpu_ms_per_pod: f64,
    /// The time from the last Binding to the last status, as a part of the time to the last Binding.
    pub status_lag: f64,
}

/// Each case's runs. They take turns, so that a slow spell of the machine falls on all. `measure` gets a name for the run.
pub fn in_turns<Case: Copy, const N: usize>(
    cases: &[Case; N],
    rounds: usize,
    measure: impl Fn(Case, &str) -> Result<Run>,
) -> Result<[Vec<Run>; N]> {
    let mut runs = [const { Vec::new() }; N];
    for round in 0..rounds {
        for (at, case) in cases.iter().enumerate() {
            runs[at].push(measure(*case, &format!("{round}-{at}"))?);
        }
    }
    Ok(runs)
}

/// The backlog of [`without_and_with`].
pub const GANGS: u32 = 625;
pub const GANG_SIZE: u32 = 8;

/// Oarlock with 625 gangs of 8 on 1,000 nodes: first as they are, then with what `add` creates and `join` puts in each pod.
pub fn without_and_with(
    dir: &Path,
    rounds: usize,
    add: fn(&Kube) -> Result<()>,
    join: fn(u32, &mut Value),
) -> Result<[Vec<Run>; 2]> {
    let (binder, size) = (Binder::Oarlock(GANG_SIZE), (1000, GANGS * GANG_SIZE));
    in_turns(&[false, true], rounds, |has_more, name| {
        let dir = dir.join(name);
        let nodes = |kube: &Kube| fleet::create_nodes(kube, size.0, 8);
        if has_more {
            let with_more = |kube: &Kube| nodes(kube).and_then(|()| add(kube));
            measure_with(&dir, binder, size, with_more, join)
        } else {
            measure_with(&dir, binder, size, nodes, |_, _| {})
        }
    })
}

/// The median of one figure for each case.
pub fn medians<const N: usize>(runs: &[Vec<Run>; N], figure: fn(&Run) -> f64) -> [f64; N] {
    runs.each_ref().map(|own| median(own.iter().map(figure)))
}

pub fn each_rate(runs: &[Run]) -> String {
    runs.iter()
        .map(|run| format!("{:.0}", run.rate))
        .collect::<Vec<_>>()
        .join(" ")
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

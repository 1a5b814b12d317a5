//! The cluster tests. Those of one kind share a cluster, and each has a namespace of its own.

mod access;
mod amd;
mod autoscaler;
mod capacity;
mod capacity_files;
mod claims;
mod cli;
mod devices;
pub mod differential;
mod domain_faults;
mod domains;
pub mod fixtures;
mod framework_steps;
mod frameworks;
mod gangs;
mod gpu_claim_contests;
mod gpu_claim_faults;
mod gpu_claims;
mod guard_rails;
mod input;
mod kubernetes_groups;
mod late_status;
mod layouts;
mod ledger;
mod maintenance;
mod members;
mod mig;
mod mig_claims;
mod mig_on_demand;
mod mig_records;
mod mig_steps;
mod mig_takeover;
mod monitoring;
mod nvidia_domains;
mod operator;
mod own_cluster;
mod owners;
mod packing;
mod pauses;
mod placement;
mod preemption;
mod queue;
mod real_churn;
mod real_claims;
mod real_faults;
mod real_install;
mod real_mig;
mod real_node;
mod real_path;
mod real_profiles;
mod real_sharing;
mod real_upgrade;
mod real_workloads;
mod recovery;
mod refusals;
mod rollouts;
mod runs;
mod samples;
mod selection;
mod sharing;
mod stages;
mod steps;
mod teams;
mod tenants;
mod top;
mod upgrade;
mod volcano;

use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use libtest_mimic::{Arguments, Trial};

pub use self::real_path::clear as clear_real_nodes;
pub use self::selection::Selection;
use crate::rig::control_plane::ControlPlane;
use crate::rig::kube::{Kind, Kube};
use crate::rig::process::tail;
use crate::rig::real::{Real, SYSTEM};
use crate::rig::simulated::Simulated;

/// One scenario's view of its cluster.
pub struct Test<'a, C> {
    pub cluster: &'a C,
    /// Its namespace, whose name also labels the nodes that it makes.
    pub kube: Kube,
}

type Scenario<C> = (&'static str, fn(&Test<C>) -> Result<()>);

/// Lists a module's scenarios under their own names.
macro_rules! scenarios {
    ($cluster:ty: $($name:ident),* $(,)?) => {
        pub const ALL: &[super::Scenario<$cluster>] = &[$((concat!(module_path!(), "::", stringify!($name)), $name)),*];
    };
}
use scenarios;

const SIMULATED: &[&[Scenario<Simulated>]] = &[
    operator::ALL,
    gangs::ALL,
    queue::ALL,
    runs::ALL,
    rollouts::ALL,
    placement::ALL,
    preemption::ALL,
    teams::ALL,
    recovery::ALL,
    maintenance::ALL,
    tenants::ALL,
    upgrade::ALL,
    frameworks::ALL,
    differential::ALL,
    claims::ALL,
    nvidia_domains::ALL,
    amd::ALL,
    mig::ALL,
    mig_on_demand::ALL,
    mig_claims::ALL,
    mig_records::ALL,
    mig_takeover::ALL,
    gpu_claims::ALL,
    gpu_claim_contests::ALL,
    gpu_claim_faults::ALL,
    late_status::ALL,
    kubernetes_groups::ALL,
    autoscaler::ALL,
    samples::ALL,
    owners::ALL,
    stages::ALL,
    volcano::ALL,
    guard_rails::ALL,
    capacity_files::ALL,
    domains::ALL,
    domain_faults::ALL,
    devices::ALL,
    layouts::ALL,
    pauses::ALL,
    ledger::ALL,
    sharing::ALL,
    packing::ALL,
    cli::ALL,
    members::ALL,
    top::ALL,
    capacity::ALL,
    input::ALL,
    access::ALL,
    monitoring::ALL,
];

const REAL: &[&[Scenario<Real>]] = &[
    real_path::ALL,
    real_workloads::ALL,
    real_node::ALL,
    real_profiles::ALL,
    real_sharing::ALL,
    real_faults::ALL,
    real_churn::ALL,
    real_claims::ALL,
    real_mig::ALL,
    real_install::ALL,
];

pub fn simulated_names(selection: &Selection) -> Result<Vec<&'static str>> {
    let chosen = selection.choose(SIMULATED)?;
    Ok(chosen.iter().map(|(name, _)| *name).collect())
}

pub fn real_names(selection: &Selection) -> Result<Vec<&'static str>> {
    let chosen = selection.choose(REAL)?;
    Ok(chosen.iter().map(|(name, _)| *name).collect())
}

pub fn run_simulated(dir: &Path, selection: &Selection) -> Result<bool> {
    let chosen = selection.choose(SIMULATED)?;
    let cluster = Simulated::start(dir)?;
    // Nothing restarts this operator, so it must keep its Lease however busy the machine is.
    let _operator = cluster.operator_with(&[
        "--domain-leave-seconds=6",
        "--lease-seconds=60",
        "--fault-grace-seconds=8",
        // The scenarios' gangs are not to wait for each other.
        "--max-recovering-percent=100",
        "--scheduler-names=oarlock,volcano",
    ])?;
    Ok(run(
        cluster,
        |cluster| &cluster.control,
        &chosen,
        4,
        |_| Ok(()),
    ))
}

pub fn run_real(dir: &Path, selection: &Selection) -> Result<bool> {
    let chosen = selection.choose(REAL)?;
    let cluster = Real::start(dir).inspect_err(|_| eprintln!("{}", logs(dir, "")))?;
    // They share two nodes, so they take turns, and each leaves the nodes empty.
    Ok(run(
        cluster,
        |cluster| &cluster.control,
        &chosen,
        1,
        real_path::clear,
    ))
}

pub fn run_upgrade(dir: &Path, previous: &Path) -> Result<bool> {
    let cluster =
        Real::start_with_previous(dir, previous).inspect_err(|_| eprintln!("{}", logs(dir, "")))?;
    Ok(run(
        cluster,
        |cluster| &cluster.control,
        real_upgrade::ALL,
        1,
        real_path::clear,
    ))
}

fn run<C: Send + Sync + 'static>(
    cluster: C,
    control: fn(&C) -> &ControlPlane,
    scenarios: &[Scenario<C>],
    threads: usize,
    tidy: fn(&Test<C>) -> Result<()>,
) -> bool {
    let cluster = Arc::new(cluster);
    let (timed, times) = mpsc::channel();
    let trial = |(number, &(name, scenario)): (usize, &Scenario<C>)| {
        let (cluster, timed) = (Arc::clone(&cluster), timed.clone());
        Trial::test(name, move || {
            let began = Instant::now();
            let control = control(&cluster);
            let test = Test {
                cluster: &*cluster,
                kube: control.kube.new_namespace(&format!("t{number}"))?,
            };
            let result = scenario(&test)
                .map_err(|error| format!("{error:#}\n\n{}", state(&test.kube, &control.dir)));
            let tidied = tidy(&test).map_err(|error| format!("while tidying up: {error:#}"));
            _ = test.unshare();
            _ = test.kube.delete(Kind::Queue, &test.kube.namespace);
            _ = test.kube.delete(Kind::Namespace, &test.kube.namespace);
            let result = result.and(tidied);
            _ = timed.send((began.elapsed(), name, result.clone().err()));
            Ok(result?)
        })
    };
    let arguments = Arguments {
        test_threads: Some(threads),
        ..Arguments::default()
    };
    let trials = scenarios.iter().enumerate().map(trial).collect();
    let conclusion = libtest_mimic::run(&arguments, trials);
    print_summary(times.try_iter().collect());
    !conclusion.has_failed()
}

/// The causes come last, since the end of a long log may be all that is kept.
fn print_summary(mut runs: Vec<(Duration, &str, Option<String>)>) {
    runs.sort_unstable();
    println!("The slowest:");
    for (time, name, _) in runs.iter().rev().take(5) {
        println!("{:>5} s  {name}", time.as_secs());
    }
    for (_, name, failure) in &runs {
        if let Some(cause) = failure.as_ref().and_then(|text| text.lines().next()) {
            println!("{name} failed: {cause:.600}");
        }
    }
}

/// What a person would look at first.
fn state(kube: &Kube, dir: &Path) -> String {
    let ask =
        |kube: &Kube, args: &[&str]| kube.kubectl(args).unwrap_or_else(|error| error.to_string());
    let (own, system) = (format!("{}-", kube.namespace), kube.in_namespace(SYSTEM));
    [
        ask(kube, &["get", "pods,oarlock", "-o", "wide"]),
        ask(
            kube,
            &[
                "get",
                "pods",
                "-o",
                "custom-columns=POD:.metadata.name,WHY:.status.conditions[0].message",
            ],
        ),
        ask(kube, &["get", "events", "--field-selector=type=Warning"]),
        ask(
            &system,
            &[
                "logs",
                "--selector=app.kubernetes.io/name=oarlock",
                "--prefix",
                "--tail=12",
            ],
        ),
        logs(dir, &own),
    ]
    .join("\n")
}

/// The end of the operator's log, and of the logs of the nodes whose names start so.
fn logs(dir: &Path, prefix: &str) -> String {
    let folders = std::fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let nodes = folders.filter(|folder| {
        std::fs::read_to_string(folder.join("name")).is_ok_and(|name| name.starts_with(prefix))
    });
    let files = nodes.flat_map(|node| {
        ["agent.log", "keeper.log", "node.log", "kubelet.log"].map(|log| node.join(log))
    });
    let present = files
        .chain([dir.join("operator.log")])
        .filter(|log| log.exists());
    present
        .map(|log| format!("--- {}\n{}\n", log.display(), tail(&log, 12)))
        .collect::<Vec<_>>()
        .concat()
}

//! Oarlock's local cluster: its scenarios, its demo and its benchmarks.

mod bench;
mod demo;
mod fault;
mod manifests;
mod packaging;
mod release;
mod rig;
mod scenarios;
mod soak;
mod tutorial;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;

use self::rig::{control_plane, guard, real};
use self::scenarios::Selection;

#[derive(Parser)]
enum Verb {
    /// Show Oarlock on simulated nodes.
    Demo {
        /// Keep the cluster up until Ctrl-C.
        #[arg(long)]
        stay: bool,
        /// Only start the cluster, as the tutorial needs it, and keep it up.
        #[arg(long)]
        empty: bool,
    },
    /// Run the tutorial's commands on the demo's cluster, and compare what they print.
    Tutorial,
    /// Fail a GPU of the demo's cluster.
    Fault(fault::Options),
    /// Run the scenarios that use simulated nodes.
    Simulated(Selection),
    /// Run the scenarios that use real kubelets, which need root.
    Real(Selection),
    /// Compare Oarlock with kube-scheduler on generated cases.
    Differential {
        /// The cases from 1000000 on have resource claims.
        #[arg(long, default_value_t = 0)]
        first_seed: u64,
        #[arg(long, default_value_t = 2000)]
        cases: u64,
    },
    /// Run seeded workloads under faults, and check the invariants.
    Soak(soak::Options),
    /// Run the benchmarks: all, or those named.
    Bench {
        parts: Vec<bench::Part>,
        /// How many times each binder runs.
        #[arg(long, default_value_t = 3)]
        rounds: usize,
    },
    /// Time a gang's recovery from a fault on real kubelets, which need root.
    BenchRecovery {
        #[arg(long, default_value_t = 5)]
        rounds: usize,
    },
    /// Check the chart, the bundle and the monitoring files.
    Manifests {
        /// Rewrite those that are generated, and check nothing.
        #[arg(long)]
        write: bool,
    },
    /// Install the crate in each of cargo's ways.
    Packaging,
    /// Upgrade real kubelets, which need root, from an earlier release under running pods.
    Upgrade {
        /// The folder with that release's `source` and its `debug/oarlock`.
        previous: PathBuf,
    },
    /// Write a release's files for this registry, beside the archives that are in the folder.
    Release(release::Options),
    /// Act as another device plugin, on a real node.
    #[command(hide = true)]
    Rival { gpus: Vec<String> },
}

fn main() -> ExitCode {
    match run(Verb::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// The benchmarks get nothing that would flatter them. Only the simulated scenarios shrink the timers, since a real
/// kubelet needs the real ones, and the soak's faults are timed against them.
fn environment(verb: &Verb) -> &'static [(&'static str, &'static str)] {
    // No test cuts etcd's power, and waiting for a busy disk stalls every write.
    const NO_FSYNC: (&str, &str) = ("ETCD_UNSAFE_NO_FSYNC", "true");
    // The Go programs trade memory for a fifth of their CPU time, which is what the simulated nodes lack.
    const LESS_GC: (&str, &str) = ("GOGC", "400");
    match verb {
        Verb::Simulated(_) => &[NO_FSYNC, LESS_GC, ("OARLOCK_TIMER_DIVISOR", "3")],
        Verb::Soak(_) | Verb::Differential { .. } => &[NO_FSYNC, LESS_GC],
        Verb::Real(_) | Verb::Upgrade { .. } => &[NO_FSYNC],
        _ => &[],
    }
}

fn run(verb: Verb) -> Result<bool> {
    match verb {
        Verb::Rival { gpus } => return rig::rival::serve(gpus).map(|()| true),
        Verb::Fault(options) => return fault::run(&options).map(|()| true),
        Verb::Manifests { write } => return manifests::run(write),
        Verb::Release(options) => return release::run(&options).map(|()| true),
        Verb::Packaging => return packaging::run().map(|()| true),
        Verb::Simulated(selection) if selection.list => {
            println!("{}", scenarios::simulated_names(&selection)?.join("\n"));
            return Ok(true);
        }
        Verb::Real(selection) if selection.list => {
            println!("{}", scenarios::real_names(&selection)?.join("\n"));
            return Ok(true);
        }
        _ => {}
    }
    let Some(dir) = guard::work_dir()? else {
        let real_nodes = matches!(
            verb,
            Verb::Real { .. } | Verb::Upgrade { .. } | Verb::BenchRecovery { .. }
        );
        if real_nodes && !rustix::process::geteuid().is_root() {
            ensure!(
                std::env::var("CI").as_deref() != Ok("true"),
                "the tests on real nodes need root, and CI may not skip them"
            );
            println!("SKIPPED: the tests on real nodes need root.");
            return Ok(true);
        }
        eprintln!("Checking for etcd and the Kubernetes programs; the first run fetches them");
        control_plane::fetch()?;
        if real_nodes {
            real::fetch()?;
        } else if matches!(verb, Verb::Simulated { .. }) {
            rig::tools::PROMETHEUS.main()?;
            rig::tools::TMUX.main()?;
        }
        return guard::run_guarded(real_nodes, environment(&verb));
    };
    match verb {
        Verb::Demo { empty: true, .. } => demo::on_its_cluster(&dir, demo::stay).map(|()| true),
        Verb::Demo { stay, .. } => {
            demo::on_its_cluster(&dir, |kube| demo::run(kube, stay)).map(|()| true)
        }
        Verb::Tutorial => demo::on_its_cluster(&dir, tutorial::run).map(|()| true),
        Verb::Simulated(selection) => scenarios::run_simulated(&dir, &selection),
        Verb::Real(selection) => scenarios::run_real(&dir, &selection),
        Verb::Upgrade { previous } => scenarios::run_upgrade(&dir, &previous.canonicalize()?),
        Verb::Differential { first_seed, cases } => {
            scenarios::differential::run(&dir, first_seed, cases).map(|()| true)
        }
        Verb::Soak(options) => soak::run(&dir, &options),
        Verb::Bench { parts, rounds } => bench::run(&dir, &parts, rounds).map(|()| true),
        Verb::BenchRecovery { rounds } => bench::recovery::run(&dir, rounds).map(|()| true),
        Verb::Fault(_)
        | Verb::Rival { .. }
        | Verb::Manifests { .. }
        | Verb::Packaging
        | Verb::Release(_) => Ok(false),
    }
}

//! `oarlock-e2e fault`, which fails a GPU of the demo's cluster.

use std::path::PathBuf;

use anyhow::{Context, Result};
use oarlock_hardware::{Event, Fault, Sim};

#[derive(clap::Args)]
pub struct Options {
    node: String,
    /// The GPU's index, as it was at the start.
    gpu: usize,
    #[arg(value_enum, default_value = "fatal")]
    kind: Kind,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    /// XID 79, which lasts until `oarlock clear-fault`.
    Fatal,
    /// XID 74, which ends by itself.
    Passing,
    /// The driver no longer shows the GPU.
    Vanish,
    /// Every driver call on the GPU fails.
    Broken,
    /// The GPU is at no utilisation.
    Idle,
    /// Undoes the last three.
    Mend,
}

/// The demo keeps its nodes' folders beside its kubeconfig.
pub fn run(options: &Options) -> Result<()> {
    let config = std::env::var_os("KUBECONFIG").map(PathBuf::from);
    let dir = config.as_deref().and_then(std::path::Path::parent);
    let dir = dir.context("set KUBECONFIG as `make demo STAY=1` says")?;
    let mut folders = std::fs::read_dir(dir)?.flatten().map(|entry| entry.path());
    let is_named = |folder: &PathBuf| {
        std::fs::read_to_string(folder.join("name")).is_ok_and(|name| name == options.node)
    };
    let folder = folders.find(is_named).with_context(|| {
        format!(
            "there is no simulated node {} in {}",
            options.node,
            dir.display()
        )
    })?;
    let sim = Sim(folder.join("root/usr/sim"));
    let gpus = sim.hardware()?.gpus;
    let gpu = gpus.get(options.gpu);
    let gpu = &gpu
        .with_context(|| format!("the node has {} GPUs", gpus.len()))?
        .uuid;
    match options.kind {
        Kind::Fatal => sim.emit(gpu, Event::Xid(79))?,
        Kind::Passing => sim.emit(gpu, Event::Xid(74))?,
        Kind::Vanish => sim.inject(gpu, Fault::Vanished)?,
        Kind::Broken => sim.inject(gpu, Fault::CallsFail)?,
        Kind::Idle => sim.inject(gpu, Fault::Idle)?,
        Kind::Mend => {
            for fault in [Fault::Vanished, Fault::CallsFail, Fault::Idle] {
                if sim.has(gpu, fault) {
                    sim.clear(gpu, fault)?;
                }
            }
        }
    }
    println!("Done, to the simulated {gpu} on {}.", options.node);
    Ok(())
}

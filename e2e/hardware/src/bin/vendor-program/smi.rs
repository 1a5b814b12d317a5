//! The one command of `nvidia-smi` that has no call in NVML.

use anyhow::{Context, bail, ensure};
use oarlock_hardware::{Fault, Sim};

pub fn run(sim: &Sim, args: &[&str]) -> anyhow::Result<()> {
    let ["compute-policy", "-i", gpu, "--set-timeslice", interval] = args[..] else {
        bail!("Invalid combination of input arguments")
    };
    let is_there = sim.hardware()?.gpus.iter().any(|own| own.uuid == gpu);
    ensure!(
        is_there && !sim.has(gpu, Fault::Lost),
        "No devices were found"
    );
    let interval = interval.parse().ok().filter(|number| *number <= 3);
    Ok(sim.set_time_slice(gpu, interval.context("Invalid time slice")?)?)
}

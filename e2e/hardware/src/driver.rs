//! NVIDIA's kernel driver: who has it open, and the two things that it refuses meanwhile.

use std::fs::{self, File};
use std::os::fd::IntoRawFd;

use anyhow::{Context, ensure};

use crate::{Fault, NODE, Sim};

impl Sim {
    pub(crate) fn users_file(&self, subject: &str) -> std::path::PathBuf {
        self.0.join(format!("open.{subject}"))
    }

    /// Opens one GPU, or with `NODE` all of them, for the rest of the process's life. Neither a shutdown of the library
    /// nor an exec closes it, since nothing promises that they do.
    pub fn open_driver(&self, subject: &str) -> anyhow::Result<()> {
        ensure!(
            !self.has(NODE, Fault::DriverNotLoaded),
            "the NVIDIA driver is not loaded"
        );
        let file = File::open(self.users_file(subject))?;
        file.lock_shared()?;
        rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::empty())?;
        _ = file.into_raw_fd();
        Ok(())
    }

    pub(crate) fn ensure_unused(&self, subject: &str) -> anyhow::Result<()> {
        let unused = File::open(self.users_file(subject))?.try_lock();
        unused
            .ok()
            .with_context(|| format!("a process has the driver open ({subject})"))
    }

    /// As `nvidia-smi --gpu-reset`.
    pub fn reset_gpu(&self, gpu: &str) -> anyhow::Result<()> {
        self.ensure_unused(NODE)?;
        self.ensure_unused(gpu)?;
        for defect in [Fault::RemapPending, Fault::AsksForReset] {
            _ = fs::remove_file(self.fault_file(gpu, defect));
        }
        for own in self.hardware()?.gpus.iter().filter(|own| own.uuid == gpu) {
            self.with_mig(own, |mig| mig.reset(own))?;
        }
        Ok(self.set_compute_mode(gpu, 0)?)
    }

    /// As `rmmod nvidia`. Clearing `DriverNotLoaded` loads it again.
    pub fn unload_driver(&self) -> anyhow::Result<()> {
        let gpus = self.hardware()?.gpus;
        gpus.iter()
            .try_for_each(|gpu| self.ensure_unused(&gpu.uuid))?;
        gpus.iter().try_for_each(|gpu| self.reset_gpu(&gpu.uuid))?;
        Ok(self.inject(NODE, Fault::DriverNotLoaded)?)
    }
}

//! Letting go of the drivers, so that one can be unloaded or a GPU reset, and taking them back.
//!
//! Nothing promises that a vendor's library closes its files when it is shut down, or can then be replaced by another
//! version, and a thread in a hung call cannot be stopped. So the agent starts itself again, and that process loads no
//! driver until the pause has ended.

use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;

use anyhow::Context;
use rustix::io::FdFlags;

use super::state::State;
use crate::api::condition::{Cause, Reason};

use crate::api::node_devices::Vendor;
use crate::model::list_of;
use crate::vendors::Device;

impl State {
    /// From the start of a pause until the device's driver is back.
    pub fn is_suspended(&self, device: &Device) -> bool {
        self.orders.pause().is_some() || self.hardware.is_awaited(device.vendor)
    }

    /// The same for the MPS and IMEX daemons' driver, also when no GPU is known.
    pub fn are_gpus_suspended(&self) -> bool {
        self.orders.pause().is_some() || self.hardware.is_awaited(Vendor::Nvidia)
    }

    fn may_have_daemon(&self, gpu: &str) -> bool {
        let is_stopped = self
            .shared
            .activity
            .get(gpu)
            .is_some_and(|activity| activity.suspended);
        self.shared
            .records
            .get(gpu)
            .is_some_and(|record| record.touched)
            && !is_stopped
    }

    /// Whether a suspended GPU has an MPS daemon that no pod uses.
    pub fn has_idle_daemon(&self, gpu: &str) -> bool {
        self.may_have_daemon(gpu)
            && self.allocations.synced
            && !self.allocations.ledger.is_held(gpu)
    }

    /// Not before the devices are known, since the next process cannot find them.
    pub fn must_restart(&self) -> bool {
        self.orders.pause().is_some() && self.hardware.has_drivers && self.hardware.discovered
    }

    pub fn why_suspended(&self) -> Option<Cause> {
        let Some(pause) = self.orders.pause() else {
            let problem = self.hardware.driver_problems.values().next();
            let problem = problem.map(|why| format!(": {why}")).unwrap_or_default();
            return (!self.hardware.awaited.is_empty()).then(|| {
                Reason::Resuming.because(format!(
                    "the pause has ended, and the driver is not back yet{problem}"
                ))
            });
        };
        let pause = &pause.cause;
        let (mut busy, mut stopping) = (Vec::new(), false);
        for id in self
            .shared
            .records
            .keys()
            .filter(|id| self.may_have_daemon(id))
        {
            if self.allocations.ledger.is_held(id) {
                let name = self
                    .device(id)
                    .map_or_else(|| id.clone(), |gpu| format!("GPU {}", gpu.index));
                busy.push(format!("the MPS daemon of {name}"));
            } else {
                stopping = true;
            }
        }
        match &self.domain.fabric {
            Some(fabric) if fabric.clique_id.is_empty() => {}
            Some(_) if self.fabric_in_use() => busy.push("the IMEX daemon".into()),
            Some(_) => stopping = true,
            None => {}
        }
        if self.hardware.has_drivers || stopping {
            return Some(
                Reason::Pausing.because(format!("the agent is letting go of the driver {pause}")),
            );
        }
        let rest = if busy.is_empty() {
            String::new()
        } else {
            format!("; pods still use {}", list_of(busy))
        };
        Some(Reason::Paused.because(format!("the agent has let go of the driver {pause}{rest}")))
    }
}

/// Replaces this process by a new one with the same arguments and none of its open files. Returns only on failure.
pub fn restart() -> anyhow::Result<()> {
    let files = std::fs::read_dir("/proc/self/fd").context("cannot list the open files")?;
    let numbers = files
        .flatten()
        .filter_map(|file| file.file_name().to_str()?.parse::<RawFd>().ok());
    for number in numbers.filter(|number| *number > 2) {
        // SAFETY: one flag is set, which does no harm even if another thread has closed the file or reused its number.
        #[allow(unsafe_code)]
        let file = unsafe { BorrowedFd::borrow_raw(number) };
        _ = rustix::io::fcntl_setfd(file, FdFlags::CLOEXEC);
    }
    let mut args = std::env::args_os();
    // The link still leads to this program after its file has been replaced.
    let mut command = std::process::Command::new("/proc/self/exe");
    let error = command
        .arg0(args.next().unwrap_or_default())
        .args(args)
        .exec();
    Err(error).context("cannot start the agent again")
}

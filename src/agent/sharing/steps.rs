//! The steps that put MPS on a GPU and take it off. Each can be repeated, and what must be undone is
//! stored before it is done, so a crash at any point leaves a state that the next start can finish.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio::time::{Instant, sleep, timeout};

use super::mps::{self, DaemonLimits, Folders, ShmSize};
use super::{GpuActivity, GpuRecord, SharedGpus, time_slice};
use crate::agent::Agent;
use crate::agent::state::Owner;
use crate::api::mig::Slot;
use crate::api::nvidia_config::Interval;
use crate::model::sharing::{Division, SharingConfig};
use crate::timers;
use crate::vendors::{ComputeMode, Driver};

pub struct Gpu {
    pub agent: Arc<Agent>,
    pub own: Arc<Owner<SharedGpus>>,
    pub id: String,
    pub daemon_name: String,
    pub folders: Folders,
    /// A driver call is under way. A hung one must not be overtaken by the call that undoes it.
    in_driver: Arc<AtomicBool>,
}

impl Gpu {
    pub fn new(agent: Arc<Agent>, own: Arc<Owner<SharedGpus>>, id: String) -> Self {
        let folders = Folders::of(&agent.options.node.host.state_dir, &id);
        Self {
            daemon_name: mps::daemon_name(&id),
            folders,
            agent,
            own,
            id,
            in_driver: Arc::default(),
        }
    }

    /// Returns the places of a fixed MIG layout.
    pub async fn converge(&self, division: &Division) -> anyhow::Result<Vec<Slot>> {
        if let Some(config) = division.mig() {
            self.stop_mps().await?;
            return self.start_mig(config).await;
        }
        self.stop_mig().await?;
        let sharing = division.shares().filter(|sharing| !sharing.on_demand);
        match sharing.and_then(SharingConfig::daemon_limits) {
            Some(limits) => self.start_mps(&DaemonLimits::of(&self.id, limits)).await?,
            None => self.stop_mps().await?,
        }
        Ok(Vec::new())
    }

    pub fn set_activity(&self, edit: impl FnOnce(&mut GpuActivity)) {
        self.own
            .edit(|own| edit(own.activity.entry(self.id.clone()).or_default()));
    }

    pub fn add_restarts(&self, more: u64) {
        self.own
            .edit(|own| *own.restarts.entry(self.id.clone()).or_default() += more);
    }

    pub fn record(&self) -> GpuRecord {
        self.agent
            .state
            .read()
            .shared
            .records
            .get(&self.id)
            .cloned()
            .unwrap_or_default()
    }

    /// In memory only. A record with nothing left in it is dropped.
    pub(super) fn edit_record(&self, edit: impl FnOnce(&mut GpuRecord)) {
        self.own.edit(|own| {
            edit(own.records.entry(self.id.clone()).or_default());
            own.records
                .retain(|_, record| *record != GpuRecord::default());
        });
    }

    pub fn store(&self, edit: impl FnOnce(&mut GpuRecord)) -> anyhow::Result<()> {
        self.edit_record(edit);
        // A GPU whose sharing config has MPS has its record on disk already, and must get its daemon back even if the disk has failed since.
        self.agent.save().or_else(|error| {
            self.record()
                .sharing
                .and_then(|sharing| sharing.mps)
                .map(drop)
                .ok_or(error)
        })
    }

    pub async fn start_mps(&self, limits: &DaemonLimits) -> anyhow::Result<()> {
        let (keeper, options) = (&self.agent.keeper, &self.agent.options);
        let daemon = self.folders.daemon(keeper, limits).await?;
        self.store(|record| record.touched = true)?;
        self.make_exclusive().await?;
        let gpus = self
            .agent
            .state
            .read()
            .hardware
            .devices
            .iter()
            .filter(|device| device.is_shareable())
            .count();
        let size = options
            .shm_mib
            .map_or(ShmSize::SharedBy(gpus), ShmSize::Mib);
        // A container's own /sys does not have this mount.
        self.folders.make(
            options.mount_shm.then_some(size),
            options.node.host.root().has("/sys/fs/selinux/enforce"),
        )?;
        let in_use = self.agent.state.read().allocations.ledger.is_held(&self.id);
        if !in_use || keeper.status(&self.daemon_name).await?.is_none() {
            keeper.ensure(&self.daemon_name, daemon).await?;
        }
        let deadline = Instant::now() + timers::MPS_START_DEADLINE.get();
        loop {
            let Err(error) = self.folders.enforce(keeper, limits).await else {
                return Ok(());
            };
            if let Some(words) = keeper
                .status(&self.daemon_name)
                .await?
                .and_then(|status| status.last_words.filter(|_| status.pid.is_none()))
            {
                bail!("the MPS daemon ended, {words}");
            }
            if Instant::now() >= deadline {
                return Err(error);
            }
            sleep(timers::MPS_START_POLL.get()).await;
        }
    }

    /// For a GPU that another one's daemon serves.
    pub async fn join_mps(&self) -> anyhow::Result<()> {
        self.store(|record| record.touched = true)?;
        self.make_exclusive().await
    }

    pub async fn make_exclusive(&self) -> anyhow::Result<()> {
        // A later probe sets it once the driver is back.
        if !self.agent.options.set_compute_mode || self.agent.state.read().are_gpus_suspended() {
            return Ok(());
        }
        if self.record().original_mode.is_none() {
            let original = self
                .compute_mode(None)
                .await
                .context("cannot read the compute mode")?;
            self.store(|record| record.original_mode = Some(original))?;
        }
        self.compute_mode(Some(ComputeMode::ExclusiveProcess))
            .await
            .map(drop)
            .context("cannot set the compute mode")
    }

    /// Tries every step, whichever fails.
    pub async fn stop_mps(&self) -> anyhow::Result<()> {
        if !self.record().touched {
            return Ok(());
        }
        let stopped = self.agent.keeper.stop(&self.daemon_name).await;
        stopped
            .and(self.restore_mode().await)
            .and(self.folders.remove())?;
        // A record that is stored late only makes the next start repeat these steps.
        _ = self.store(|record| record.touched = false);
        Ok(())
    }

    /// The claim sets its own interval, since it must do that again after a reboot.
    pub async fn follow_time_slice(&self, is_wanted: bool) -> anyhow::Result<()> {
        if !is_wanted {
            time_slice::set(&self.agent.keeper, &self.id, Interval::Default).await?;
        }
        self.store(|record| record.sliced = is_wanted)
    }

    pub async fn restore_mode(&self) -> anyhow::Result<()> {
        if let Some(mode) = self.record().original_mode {
            self.compute_mode(Some(mode))
                .await
                .context("cannot restore the compute mode")?;
            _ = self.store(|record| record.original_mode = None);
        }
        Ok(())
    }

    async fn compute_mode(&self, mode: Option<ComputeMode>) -> anyhow::Result<ComputeMode> {
        let patience = Duration::from_secs(self.agent.options.health.driver_timeout_seconds.into());
        self.with_driver(patience, move |driver, id| {
            Ok(driver.compute_mode(id, mode)?)
        })
        .await
    }

    /// Runs `call` with the GPU's ID, off the agent's own thread.
    pub async fn with_driver<T: Send + 'static>(
        &self,
        patience: Duration,
        call: impl FnOnce(&dyn Driver, &str) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let driver = Arc::clone(self.agent.nvidia.get().context("NVML is not loaded")?);
        ensure!(
            !self.in_driver.swap(true, Ordering::SeqCst),
            "an earlier driver call has not returned"
        );
        let (id, in_driver) = (self.id.clone(), Arc::clone(&self.in_driver));
        let call = tokio::task::spawn_blocking(move || {
            let result = call(&*driver, &id);
            in_driver.store(false, Ordering::SeqCst);
            result
        });
        timeout(patience, call)
            .await
            .ok()
            .context("the driver call has not returned")??
    }
}

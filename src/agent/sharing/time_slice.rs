//! How long each process has a GPU before the next one's turn. Only a claim asks for another than the default.

use anyhow::{Context, ensure};

use crate::agent::ledger::{Holding, Setup};
use crate::agent::state::State;
use crate::api::nvidia_config::Interval;
use crate::keeper::protocol::{Call, Keeper, Program};

impl State {
    pub fn is_sliced(&self, gpu: &str) -> bool {
        self.shared.records.get(gpu).is_some_and(|own| own.sliced)
    }

    /// Whether a claim wants an interval of its own, if the record says otherwise.
    pub(super) fn pending_time_slice(&self, gpu: &str) -> Option<bool> {
        let mut holdings = self.allocations.ledger.on(gpu);
        // Nothing says what an adopted claim has asked for.
        if !self.allocations.synced || holdings.clone().any(Holding::is_adopted) {
            return None;
        }
        let is_wanted = holdings.any(|own| matches!(own.setup(), Some(Setup::TimeSlice(_))));
        (is_wanted != self.is_sliced(gpu)).then_some(is_wanted)
    }
}

/// NVML has no call for it.
pub async fn set(keeper: &Keeper, gpu: &str, interval: Interval) -> anyhow::Result<()> {
    let number = (interval as u8).to_string();
    let call = Call::new(
        Program::Smi,
        &["compute-policy", "-i", gpu, "--set-timeslice", &number],
    );
    let output = keeper.run(call).await;
    let output = output.context("cannot run nvidia-smi, which needs this release's keeper")?;
    ensure!(
        output.success,
        "cannot set the time slice of {gpu}: {}",
        output.text.trim()
    );
    Ok(())
}

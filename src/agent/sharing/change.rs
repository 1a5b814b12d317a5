//! The transaction that takes one GPU from one division to another.

use super::mps::DaemonLimits;
use super::steps::Gpu;
use super::{GpuActivity, Work, next_work};
use crate::agent::allocations;
use crate::agent::mig::reshape::NeedsReset;
use crate::agent::state::Readiness;
use crate::api::mig::Slot;
use crate::model::mig::layout::{Layout, MigConfig};
use crate::model::sharing::{Division, SharingConfig};

/// Ends in the new division or in the old one, or else waits for a reset. True when it ends in the new one.
pub async fn change(gpu: &Gpu, wanted: Division) -> bool {
    let (agent, id) = (&gpu.agent, &gpu.id);
    if let Err(error) = check(gpu, &wanted).await {
        tracing::warn!("{id}: cannot change its sharing: {error:#}");
        gpu.set_activity(|activity| {
            (activity.failure, activity.needs_reset) =
                (Some((wanted, format!("{error:#}"))), false);
        });
        return false;
    }
    // The ledger can be seconds old, and another plugin may have given the GPU out since.
    _ = allocations::sync(agent).await;
    // From this step on Allocate refuses the GPU, so it stays idle.
    let old = gpu.own.update(|state, own| {
        (next_work(state, id, true) == Some(Work::Change(wanted.clone()))).then(|| {
            own.activity.entry(id.clone()).or_default().changing = true;
            state.division(id)
        })
    });
    let Some(old) = old else { return true };
    let old_slots = gpu.record().slots;
    let in_use = || agent.state.read().allocations.ledger.is_held(id);
    let converged = match &wanted {
        // A daemon that is adopted for an on-demand GPU has clients, and stays.
        Division::Shares(sharing) if sharing.on_demand && in_use() => Ok(Vec::new()),
        // So do instances that are adopted.
        Division::Mig(config) if in_use() => Ok(adopted_slots(gpu, config)),
        _ => gpu.converge(&wanted).await,
    };
    let mut after = GpuActivity {
        daemon: Readiness::Ready,
        ..GpuActivity::default()
    };
    match converged.and_then(|slots| commit(gpu, &wanted, slots)) {
        Ok(()) => tracing::info!("{id}: now {}", describe(&wanted)),
        Err(error) => {
            tracing::warn!("{id}: cannot change its sharing: {error:#}");
            after.needs_reset = error.is::<NeedsReset>();
            after.failure = Some((wanted, format!("{error:#}")));
            if after.needs_reset {
                // Nothing is left of the old division, and going back would call off what the reset is to do.
                _ = commit(gpu, &Division::Whole, Vec::new());
            } else {
                // A daemon that was being adopted has clients, and must be left as it is.
                if !in_use()
                    && let Err(error) = go_back(gpu, &old).await
                {
                    tracing::error!("{id}: cannot go back to how it was shared: {error:#}");
                    after.daemon = Readiness::Failing(format!("{error:#}"));
                }
                _ = commit(gpu, &old, old_slots);
            }
        }
    }
    let succeeded = after.failure.is_none();
    // A claim may start a daemon on a whole GPU, and must wait for it.
    if after.daemon == Readiness::Ready && agent.state.read().sharing(id).is_none() {
        after.daemon = Readiness::Starting;
    }
    gpu.set_activity(|activity| *activity = after);
    succeeded
}

/// A missing keeper or program, or a state folder that cannot be written, is found with the GPU still on offer.
async fn check(gpu: &Gpu, wanted: &Division) -> anyhow::Result<()> {
    if let Some(limits) = wanted.shares().and_then(SharingConfig::daemon_limits) {
        let limits = DaemonLimits::of(&gpu.id, limits);
        gpu.folders.daemon(&gpu.agent.keeper, &limits).await?;
    }
    gpu.agent.save()
}

fn adopted_slots(gpu: &Gpu, config: &MigConfig) -> Vec<Slot> {
    let state = gpu.agent.state.read();
    match (&config.layout, state.findings(&gpu.id)) {
        (Layout::Fixed(_), Some(findings)) => findings.survey.slots(),
        _ => Vec::new(),
    }
}

/// The GPU's task cuts what an old MIG layout lacks, in its old places.
async fn go_back(gpu: &Gpu, old: &Division) -> anyhow::Result<()> {
    match old {
        Division::Mig(_) => gpu.stop_mps().await,
        _ => gpu.converge(old).await.map(drop),
    }
}

fn commit(gpu: &Gpu, division: &Division, slots: Vec<Slot>) -> anyhow::Result<()> {
    gpu.edit_record(|record| {
        record.sharing = division.shares().cloned();
        (record.mig, record.slots) = (division.mig().cloned(), slots);
    });
    gpu.agent.save()
}

fn describe(division: &Division) -> String {
    match division {
        Division::Whole => "whole".into(),
        Division::Shares(sharing) => format!("{} of {}", sharing.units, sharing.resource),
        Division::Mig(_) => "offered in MIG instances".into(),
    }
}

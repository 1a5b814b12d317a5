//! Holds a container back until its GPU is as it needs it. A sharer that could not reach its daemon would run with no
//! limits, and the holder of a whole GPU could not use it past one.

use std::collections::BTreeSet;

use anyhow::{Context, anyhow};
use tokio::time::timeout;

use super::mps::{DaemonLimits, Folders};
use crate::agent::ledger::device_of;
use crate::agent::state::{Readiness, State};
use crate::agent::{Agent, mig};
use crate::api::mig::Slot;
use crate::model::sharing::SharingConfig;
use crate::timers;

/// Lets a container on these IDs start.
pub async fn admit(agent: &Agent, ids: &BTreeSet<String>) -> anyhow::Result<()> {
    let gpu = ids
        .first()
        .map(|id| device_of(id))
        .context("the request names no unit")?;
    if ids.iter().any(|id| Slot::in_id(id).is_some()) {
        return mig::admit(agent, ids).await;
    }
    if ids.contains(gpu) {
        return await_no_daemon(agent, ids).await;
    }
    let limits = agent
        .state
        .read()
        .sharing(gpu)
        .map(SharingConfig::daemon_limits);
    match limits.with_context(|| format!("{gpu} is not shared by Oarlock on this node"))? {
        Some(limits) => await_daemon(agent, &DaemonLimits::of(gpu, limits)).await,
        None => Ok(()),
    }
}

async fn await_no_daemon(agent: &Agent, gpus: &BTreeSet<String>) -> anyhow::Result<()> {
    let lingering = |state: &State| gpus.iter().find(|gpu| state.is_touched(gpu));
    _ = timeout(
        timers::SHARE_ADMIT_DEADLINE.get(),
        agent.state.until(|state| lingering(state).is_none()),
    )
    .await;
    lingering(&agent.state.read()).map_or(Ok(()), |gpu| {
        Err(anyhow!("waiting for the MPS daemon of {gpu} to stop"))
    })
}

pub async fn await_daemon(agent: &Agent, limits: &DaemonLimits) -> anyhow::Result<()> {
    let unready = |state: &State| {
        let each = limits
            .gpus
            .iter()
            .map(|gpu| state.shared.activity.get(&gpu.id));
        each.map(|activity| activity.map(|own| own.daemon.clone()).unwrap_or_default())
            .find(|daemon| *daemon != Readiness::Ready)
    };
    let gpu = limits.first_gpu();
    let up = async {
        agent.state.until(|state| unready(state).is_none()).await;
        let folders = Folders::of(&agent.options.node.host.state_dir, gpu);
        folders.enforce(&agent.keeper, limits).await
    };
    timeout(timers::SHARE_ADMIT_DEADLINE.get(), up)
        .await
        .unwrap_or_else(|_| match unready(&agent.state.read()) {
            Some(Readiness::Failing(why)) => Err(anyhow!(why)),
            _ => Err(anyhow!("it has not answered yet")),
        })
        .with_context(|| format!("waiting for the MPS daemon of {gpu}"))
}

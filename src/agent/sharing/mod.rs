//! Brings each GPU to the sharing config that the rules want, as a transaction, and keeps its daemon well.
//! Every GPU has its own task, so that one GPU's trouble delays no other.

mod admit;
mod change;
pub mod mps;
mod probe;
mod record;
mod steps;
pub mod time_slice;

use std::collections::BTreeSet;
use std::sync::Arc;

use backon::BackoffBuilder;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

pub use self::admit::{admit, await_daemon};
use self::change::change;
use self::probe::Probe;
pub use self::record::{GpuActivity, GpuRecord, SharedGpus};
pub use self::steps::Gpu;
use super::Agent;
use super::ledger::{Driver, Holding};
use super::orders::Mode;
use super::pods::Stage;
use super::state::{Owner, Readiness, State};
use crate::api::node_devices::Vendor;
use crate::vendors::ComputeMode;
use crate::vendors::Device;

use crate::model::sharing::Division;
use crate::timers;

#[derive(Debug, PartialEq)]
enum Work {
    Change(Division),
    /// The GPU's MIG instances are not known, or not since its mode changed.
    Survey,
    /// A pod has been given an instance that does not exist yet, or a reboot has taken some.
    Cut,
    /// The node is leaving with this GPU in use, and no one will be here to do it later.
    RestoreMode,
    /// An on-demand GPU has lost its last share, or a claim is done with its daemon.
    Rest,
    /// The node is paused, and the daemon would keep the driver open.
    Suspend,
    /// A claim sets the GPU's time slice, or is done with it.
    TimeSlice(bool),
}

fn needs_rest(state: &State, gpu: &str) -> bool {
    let ledger = &state.allocations.ledger;
    let stirred = state
        .shared
        .activity
        .get(gpu)
        .is_some_and(|activity| activity.daemon != Readiness::Starting);
    // Nothing says whether an adopted claim uses a daemon.
    (state.is_on_demand(gpu) || (state.sharing(gpu).is_none() && ledger.is_claimed(gpu)))
        && !ledger.on(gpu).any(Holding::is_adopted)
        && state.due_daemon(gpu).is_none()
        && (state.is_touched(gpu) || stirred)
        && state.allocations.synced
        && state.pods.synced
}

fn next_work(state: &State, gpu: &str, may_retry: bool) -> Option<Work> {
    if state.are_gpus_suspended() {
        return state.has_idle_daemon(gpu).then_some(Work::Suspend);
    }
    let device = state.device(gpu)?;
    if state.needs_a_survey(device) {
        return Some(Work::Survey);
    }
    let time_slice = state.pending_time_slice(gpu).filter(|_| may_retry);
    // A pod waits for a time slice to be set. Undoing one comes last, so that its failure holds nothing up.
    match time_slice {
        Some(true) => Some(Work::TimeSlice(true)),
        undo => sharing_work(state, device, may_retry)
            .or_else(|| state.needs_cutting(gpu, may_retry).then_some(Work::Cut))
            .or(undo.map(Work::TimeSlice)),
    }
}

fn sharing_work(state: &State, device: &Device, may_retry: bool) -> Option<Work> {
    let gpu = device.id.as_str();
    let in_use = state.allocations.ledger.is_held(gpu);
    if state.orders.mode == Mode::Leaving && in_use {
        return state
            .shared
            .records
            .get(gpu)?
            .original_mode
            .filter(|_| may_retry)
            .map(|_| Work::RestoreMode);
    }
    let leftovers = state.has_leftovers(gpu);
    let failed = state.failed_change(gpu);
    if needs_rest(state, gpu) && may_retry {
        return Some(Work::Rest);
    }
    let wanted = state
        .pending_division(gpu)
        .or_else(|| leftovers.then(|| state.division(gpu)))?;
    // Each try takes the GPU off offer, so none is repeated under a pod that is about to be admitted.
    let admitting = || {
        state
            .pods
            .all
            .values()
            .any(|pod| pod.stage == Stage::Bound && !pod.requests.is_empty())
    };
    if failed.is_some_and(|(sharing, _)| *sharing == wanted) && (!may_retry || admitting()) {
        return None;
    }
    // Holders that fit the new sharing config can stay: pods from an earlier plugin's time slicing, or from a daemon whose record was lost.
    let keeps_its_shares = state.sharing(gpu).is_none()
        && !state.is_mig(device)
        && wanted.shares().is_some_and(|sharing| {
            let shares_held = state
                .allocations
                .ledger
                .on(gpu)
                .any(|holding| holding.resource == sharing.resource);
            let has_daemon = sharing.mps.is_some() && (!sharing.on_demand || shares_held);
            has_daemon == leftovers && state.holders_fit(device, Some(sharing))
        });
    let adoptable = keeps_its_shares || state.is_cut_to_suit(device, &wanted);
    let free_to_act = state.allocations.synced
        && state.pods.synced
        && state.orders.spec.is_some()
        && state.rivals.is_some()
        && !(state.is_mig(device) && state.allocations.has_unknown_instances)
        && (wanted == Division::Whole || state.rival(Vendor::Nvidia).is_none())
        && (wanted == Division::Whole
            || !state.offer_as(device).has_claims()
            || state.has_no_rival(Driver::Gpu)
            || state.cdi.is_possible == Some(false));
    let is_idle = !in_use && !state.waits_for_its_turn(gpu);
    (free_to_act && (is_idle || adoptable)).then_some(Work::Change(wanted))
}

pub async fn run(agent: Arc<Agent>, own: Owner<SharedGpus>) {
    let own = Arc::new(own);
    let (mut started, mut tasks) = (BTreeSet::new(), JoinSet::new());
    loop {
        let new = |state: &State| {
            let devices = state.hardware.devices.iter();
            let gpus = devices
                .filter(|device| device.is_shareable())
                .map(|gpu| &gpu.id);
            // An agent that starts in a pause may know of a daemon only by its record.
            let recorded = state
                .shared
                .records
                .keys()
                .filter(|_| state.orders.pause().is_some());
            gpus.chain(recorded)
                .find(|id| !started.contains(*id))
                .cloned()
        };
        let id = agent.state.next(new).await;
        started.insert(id.clone());
        tasks.spawn(tend(Gpu::new(Arc::clone(&agent), Arc::clone(&own), id)));
    }
}

async fn tend(gpu: Gpu) {
    let (agent, id) = (&gpu.agent, &gpu.id);
    // A daemon with no record means that the record was lost, or could not be written.
    let recorded = agent.state.read().is_touched(id);
    if !recorded && matches!(agent.keeper.status(&gpu.daemon_name).await, Ok(Some(_))) {
        gpu.own.edit(|own| {
            let record = own.records.entry(id.clone()).or_default();
            record.touched = true;
            record.original_mode = agent
                .options
                .set_compute_mode
                .then_some(ComputeMode::Default);
        });
    }
    let policy = timers::doubling(timers::FIRST_SHARING_RETRY, timers::LONGEST_SHARING_RETRY);
    let mut backoffs = policy.build();
    let (mut retry_at, mut survey_at) = (Instant::now(), Instant::now());
    let mut probe = Probe::default();
    loop {
        let limits = agent.state.read().due_daemon(id);
        if let Some(limits) = limits
            .as_ref()
            .filter(|_| agent.state.read().orders.mode != Mode::Leaving)
        {
            let health = probe.check(&gpu, limits).await;
            gpu.set_activity(|activity| activity.daemon = health);
        }
        let is_surveyed = {
            let state = agent.state.read();
            state.device(id).is_some_and(|own| state.is_surveyed(own))
        };
        if is_surveyed && Instant::now() >= survey_at {
            gpu.survey().await;
            survey_at = Instant::now() + timers::MIG_SURVEY.get();
        }
        let may_retry = Instant::now() >= retry_at;
        let pause = if limits.is_some() || !may_retry {
            timers::MPS_POLL.get()
        } else if is_surveyed {
            timers::MIG_SURVEY.get()
        } else {
            timers::LONGEST_SHARING_RETRY.get()
        };
        let news = agent.state.next(|state| {
            next_work(state, id, may_retry)
                .map(Some)
                .or((state.due_daemon(id) != limits).then_some(None))
        });
        let Ok(Some(work)) = timeout(pause, news).await else {
            continue;
        };
        let succeeded = match work {
            Work::RestoreMode => gpu
                .restore_mode()
                .await
                .inspect_err(|error| tracing::error!("{id}: {error:#}"))
                .is_ok(),
            Work::Change(wanted) => change(&gpu, wanted).await,
            Work::Survey => {
                gpu.survey().await;
                continue;
            }
            Work::Cut => {
                let is_cut = gpu.cut_needed().await;
                // Bringing back an old layout is no reason to try sooner the change that failed.
                let state = agent.state.read();
                if is_cut && state.failed_change(id).is_some() {
                    continue;
                }
                is_cut
            }
            Work::TimeSlice(is_wanted) => gpu
                .follow_time_slice(is_wanted)
                .await
                .inspect_err(|error| tracing::warn!("{id}: {error:#}"))
                .is_ok(),
            Work::Rest => rest(&gpu).await,
            Work::Suspend => suspend(&gpu).await,
        };
        probe = Probe::default();
        retry_at = Instant::now();
        if succeeded {
            backoffs = policy.build();
        } else {
            retry_at += backoffs
                .next()
                .unwrap_or(timers::LONGEST_SHARING_RETRY.get());
        }
    }
}

/// The record and the folders stay, so the daemon comes back as it was.
async fn suspend(gpu: &Gpu) -> bool {
    gpu.set_activity(|activity| activity.daemon = Readiness::Starting);
    if let Err(error) = gpu.agent.keeper.stop(&gpu.daemon_name).await {
        tracing::warn!("{}: cannot stop its MPS daemon: {error:#}", gpu.id);
        tokio::time::sleep(timers::MPS_POLL.get()).await;
        return false;
    }
    gpu.set_activity(|activity| activity.suspended = true);
    true
}

/// The GPU stays on offer both ways meanwhile. Whoever takes it waits in PreStartContainer.
async fn rest(gpu: &Gpu) -> bool {
    // In one step with the decision, so that no container is admitted to a daemon that is about to stop.
    let due = gpu.own.update(|state, own| {
        let due = needs_rest(state, &gpu.id);
        if let Some(activity) = own
            .activity
            .get_mut(&gpu.id)
            .filter(|activity| due && activity.daemon == Readiness::Ready)
        {
            activity.daemon = Readiness::Starting;
        }
        due
    });
    let stopped = if due {
        gpu.stop_mps().await
    } else {
        return true;
    };
    let daemon = stopped.as_ref().map_or_else(
        |error| Readiness::Failing(format!("{error:#}")),
        |()| Readiness::Starting,
    );
    gpu.set_activity(|activity| activity.daemon = daemon);
    stopped.is_ok()
}

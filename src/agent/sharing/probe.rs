//! Watches a running MPS daemon. The keeper restarts one that exits; this restarts one that hangs.

use tokio::time::Instant;

use super::mps::DaemonLimits;
use super::steps::Gpu;
use crate::agent::state::Readiness;
use crate::keeper::protocol::RestartCount;
use crate::timers;

#[derive(Default)]
pub struct Probe {
    /// The process whose limits were last read back, and when.
    verified: Option<(u32, Instant)>,
    /// The process that is failing its probes, and since when.
    failing: Option<(u32, Instant)>,
    /// When a GPU that has no daemon of its own last had its compute mode set.
    joined: Option<Instant>,
    restarts: u32,
    /// The keeper's count of them.
    exits: RestartCount,
}

impl Probe {
    pub async fn check(&mut self, gpu: &Gpu, limits: &DaemonLimits) -> Readiness {
        if limits.first_gpu() != gpu.id {
            return self.check_follower(gpu).await;
        }
        let keeper = &gpu.agent.keeper;
        let status = keeper.status(&gpu.daemon_name).await.ok().flatten();
        gpu.add_restarts(self.exits.more(status.as_ref()));
        let pid = status.as_ref().and_then(|status| status.pid);
        if self.verified.is_some_and(|(verified, at)| {
            Some(verified) == pid && at.elapsed() < timers::MPS_PROBE.get()
        }) {
            return Readiness::Ready;
        }
        if self
            .verified
            .take()
            .is_some_and(|(verified, _)| Some(verified) != pid)
        {
            gpu.set_activity(|activity| activity.daemon = Readiness::Starting);
        }
        let result = match status {
            Some(status) if status.pid.is_none() => Err(anyhow::anyhow!(
                "the MPS daemon ended, {}",
                status.last_words.unwrap_or_default()
            )),
            Some(_) => gpu.folders.enforce(keeper, limits).await,
            None => gpu.start_mps(limits).await,
        };
        let since = |pid| {
            self.failing
                .filter(|(failing, _)| *failing == pid)
                .unwrap_or((pid, Instant::now()))
        };
        self.failing = pid.filter(|_| result.is_err()).map(since);
        if self.failing.is_some_and(|(_, since)| {
            since.elapsed() > timers::MPS_PATIENCE.get() * (1 << self.restarts.min(4))
        }) {
            tracing::warn!(
                "{}: restarting its MPS daemon, which fails its probes",
                gpu.id
            );
            self.restarts += 1;
            gpu.add_restarts(1);
            _ = keeper.restart(&gpu.daemon_name).await;
        }
        // A reset of the GPU puts its compute mode back to the default.
        let result = match result {
            Ok(()) => {
                self.restarts = 0;
                gpu.make_exclusive().await
            }
            failed => failed,
        };
        self.verified = pid
            .filter(|_| result.is_ok())
            .map(|pid| (pid, Instant::now()));
        readiness(result)
    }

    async fn check_follower(&mut self, gpu: &Gpu) -> Readiness {
        if self
            .joined
            .is_some_and(|at| at.elapsed() < timers::MPS_PROBE.get())
        {
            return Readiness::Ready;
        }
        let result = gpu.join_mps().await;
        self.joined = result.is_ok().then(Instant::now);
        readiness(result)
    }
}

fn readiness(result: anyhow::Result<()>) -> Readiness {
    result.map_or_else(
        |error| Readiness::Failing(format!("{error:#}")),
        |()| Readiness::Ready,
    )
}

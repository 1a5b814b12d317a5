//! Starts the IMEX daemon, probes it, and tells it of its peers.

use std::net::SocketAddr;

use anyhow::{Context, ensure};
use futures::future::join_all;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::imex::{self, Files};
use super::links::Links;
use super::{DAEMON, Membership, own_peer};
use crate::agent::Agent;
use crate::agent::state::{Owner, Readiness};
use crate::api::compute_domain::PeerMode;
use crate::api::node_devices::{FabricSpec, Peer};
use crate::keeper::protocol::{DaemonStatus, Output, RestartCount};
use crate::timers;

pub struct DaemonWatch<'a> {
    own: &'a Owner<Membership>,
    written: Option<FabricSpec>,
    /// The process that last answered, and when.
    answered: Option<(u32, Instant)>,
    /// The process that runs, and when this agent first saw it.
    running: Option<(u32, Instant)>,
    silent_since: Instant,
    reloads_owed: u8,
    reload_at: Instant,
    links: Links,
    restarts: RestartCount,
    hangs: u32,
}

impl<'a> DaemonWatch<'a> {
    pub fn new(own: &'a Owner<Membership>) -> Self {
        let now = Instant::now();
        Self {
            own,
            written: None,
            answered: None,
            running: None,
            silent_since: now,
            reloads_owed: 0,
            reload_at: now,
            links: Links::default(),
            restarts: RestartCount::default(),
            hangs: 0,
        }
    }

    pub async fn tend(
        &mut self,
        agent: &Agent,
        files: &Files,
        fabric: &FabricSpec,
    ) -> anyhow::Result<Readiness> {
        let mut status = agent.keeper.status(DAEMON).await?;
        let restarts = self.restarts.more(status.as_ref());
        self.add_restarts(restarts);
        // While a list of addresses lacks a member, a daemon that runs keeps the list that it has.
        if !fabric.incomplete {
            status = self.configure(agent, files, fabric, status).await?;
        }
        let Some(status) = status else {
            return Ok(Readiness::Starting);
        };
        let Some(pid) = status.pid else {
            return Ok(Readiness::Failing(why_ended(fabric, &status).await));
        };
        if self.running.is_none_or(|(running, _)| running != pid) {
            self.running = Some((pid, Instant::now()));
        }
        if self.answered.is_none_or(|(answered, at)| {
            answered != pid || at.elapsed() >= timers::IMEX_PROBE.get()
        }) {
            let reply = agent
                .keeper
                .run(files.query(&["-q"]))
                .await
                .unwrap_or_else(|error| Output {
                    success: false,
                    text: format!("{error:#}"),
                });
            if !reply.success || !reply.text.lines().any(|line| line.trim() == "READY") {
                self.answered = None;
                self.restart_if_hung(agent, files, fabric).await?;
                return Ok(match agent.state.read().domain.imex.clone() {
                    // Between two exits the cause is still the last one's.
                    failing @ Readiness::Failing(_) if status.last_words.is_some() => failing,
                    _ if self.silent_since.elapsed() > timers::IMEX_START_DEADLINE.get() => {
                        Readiness::Failing(format!(
                            "the daemon is not ready: {}",
                            reply.text.trim()
                        ))
                    }
                    _ => Readiness::Starting,
                });
            }
            if self.answered.is_none_or(|(answered, _)| answered != pid) {
                files.note_ready(Some(pid));
            }
            (self.answered, self.silent_since, self.hangs) =
                (Some((pid, Instant::now())), Instant::now(), 0);
        }
        // Only now: the signal would kill a daemon that has not set up its handler.
        if self.reloads_owed > 0 && Instant::now() >= self.reload_at {
            agent.keeper.reload(DAEMON).await?;
            self.reloads_owed -= 1;
            self.reload_at = Instant::now() + timers::IMEX_RELOAD_SPACING.get();
        }
        if self.links.is_due(fabric, Instant::now()) {
            // A question that hangs or fails says nothing about the links.
            let reply = agent
                .keeper
                .run(files.query(&["-N", "-j"]))
                .await
                .map(|reply| reply.text)
                .unwrap_or_default();
            let unreachable = self.links.observe(fabric, &reply, Instant::now());
            self.own.edit(|own| own.unreachable = unreachable);
        }
        Ok(Readiness::Ready)
    }

    fn add_restarts(&self, more: u64) {
        self.own
            .edit(|own| *own.restarts.get_or_insert_default() += more);
    }

    /// Never one that may be serving a container. The patience doubles with each try.
    async fn restart_if_hung(
        &mut self,
        agent: &Agent,
        files: &Files,
        fabric: &FabricSpec,
    ) -> anyhow::Result<()> {
        let patience = timers::IMEX_START_DEADLINE.get() * (2 << self.hangs.min(16));
        if self.silent_since.elapsed() <= patience {
            return Ok(());
        }
        let in_use = agent.state.read().fabric_in_use();
        let is_stuck_at_start = self.running.is_some_and(|(pid, since)| {
            since.elapsed() > patience && files.has_never_been_ready(pid)
        });
        if in_use && !(is_stuck_at_start && awaits_a_leaver(agent, fabric).await) {
            return Ok(());
        }
        tracing::warn!("restarting the IMEX daemon, which does not become ready");
        self.hangs += 1;
        self.add_restarts(1);
        imex::forget_importers(&agent.options.node);
        agent.keeper.restart(DAEMON).await
    }

    /// Writes what has changed, and has the right daemon run. Returns that daemon's status.
    async fn configure(
        &mut self,
        agent: &Agent,
        files: &Files,
        fabric: &FabricSpec,
        status: Option<DaemonStatus>,
    ) -> anyhow::Result<Option<DaemonStatus>> {
        let daemon = files.daemon(fabric);
        let is_own = own_peer(fabric).is_some();
        let current = status.filter(|status| !is_own || status.daemon == daemon);
        if current.is_some() && (self.written.as_ref() == Some(fabric) || !is_own) {
            return Ok(current);
        }
        ensure!(is_own, "the Node has no InternalIP for its peers to reach");
        let by_name = fabric.peer_mode == PeerMode::HostNames;
        if by_name {
            imex::check_driver(agent.state.read().hardware.nvidia_version.as_deref())?;
        }
        imex::make_device_nodes(&agent.options.node)?;
        files.write(fabric)?;
        let peers_changed = self
            .written
            .replace(fabric.clone())
            .is_none_or(|written| written.peers != fabric.peers);
        if current.is_some() {
            // Twice, in case an earlier agent's signal was less than 5 s ago.
            self.reloads_owed = if by_name && peers_changed {
                2
            } else {
                self.reloads_owed
            };
            return Ok(current);
        }
        *self = Self {
            written: self.written.take(),
            ..Self::new(self.own)
        };
        files.note_ready(None);
        if !agent.state.read().fabric_in_use() {
            imex::forget_importers(&agent.options.node);
        }
        agent
            .keeper
            .ensure(DAEMON, daemon)
            .await
            .context("cannot start the daemon")?;
        agent.keeper.status(DAEMON).await
    }
}

async fn why_ended(fabric: &FabricSpec, status: &DaemonStatus) -> String {
    let ended = format!(
        "the daemon ended, {}",
        status.last_words.as_deref().unwrap_or_default()
    );
    let Some(own) = own_peer(fabric) else {
        return ended;
    };
    // The agent has a network of its own, so it can tell that the host's port is taken only by calling it.
    if !answers(own).await {
        return ended;
    }
    format!(
        "another process holds port {}: stop and disable the host's nvidia-imex.service; {ended}",
        imex::PORT
    )
}

/// With every present peer within reach, an importer that the daemon still waits for has left the domain.
async fn awaits_a_leaver(agent: &Agent, fabric: &FabricSpec) -> bool {
    let others = fabric
        .peers
        .iter()
        .filter(|peer| peer.index != fabric.index);
    imex::remembers_importers(&agent.options.node)
        && join_all(others.map(answers))
            .await
            .into_iter()
            .all(|answered| answered)
}

async fn answers(peer: &Peer) -> bool {
    let call = TcpStream::connect(SocketAddr::new(peer.ip_address, imex::PORT));
    matches!(
        timeout(timers::IMEX_PORT_DEADLINE.get(), call).await,
        Ok(Ok(_))
    )
}

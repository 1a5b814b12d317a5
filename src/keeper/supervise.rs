//! Keeps one named daemon running.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use backon::BackoffBuilder;
use futures::{Stream, StreamExt};
use rustix::process::{Pid, Signal};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::Child;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::launch::Launcher;
use super::protocol::{Daemon, DaemonStatus};
use crate::timers;

const LINE_LIMIT: u64 = 4096;
const LAST_LINES: usize = 3;

/// A value, and the number of the order that it answers to.
type Numbered<T> = (u64, Option<T>);

#[derive(Clone)]
pub struct Supervisor {
    config: watch::Sender<Numbered<Daemon>>,
    status: watch::Receiver<Numbered<DaemonStatus>>,
}

impl Supervisor {
    pub fn spawn(name: &str, launcher: Arc<Launcher>) -> Self {
        let (config, mut inbox) = watch::channel((0, None));
        let (report, status) = watch::channel((0, None));
        let name = name.to_owned();
        tokio::spawn(async move {
            loop {
                let (order, daemon) = inbox.borrow_and_update().clone();
                let next_order = async { _ = inbox.changed().await };
                if let Some(daemon) = daemon {
                    let publish = |status: &DaemonStatus| {
                        _ = report.send_replace((order, Some(status.clone())));
                    };
                    keep(&name, daemon, &launcher, publish, next_order).await;
                } else {
                    report.send_replace((order, None));
                    next_order.await;
                }
                if inbox.has_changed().is_err() {
                    return;
                }
            }
        });
        Self { config, status }
    }

    pub fn status(&self) -> Option<DaemonStatus> {
        self.status.borrow().1.clone()
    }

    /// Returns once any other daemon has gone, and this one has been started.
    pub async fn order(&self, daemon: Option<Daemon>, restart: bool) {
        self.config.send_if_modified(|(order, current)| {
            let new = restart || *current != daemon;
            (*order, *current) = (*order + u64::from(new), daemon);
            new
        });
        let order = self.config.borrow().0;
        _ = self
            .status
            .clone()
            .wait_for(|(answered, _)| *answered >= order)
            .await;
    }
}

async fn keep(
    name: &str,
    daemon: Daemon,
    launcher: &Launcher,
    publish: impl Fn(&DaemonStatus),
    stop: impl Future<Output = ()>,
) {
    let mut stop = std::pin::pin!(stop);
    let mut status = DaemonStatus {
        daemon: daemon.clone(),
        pid: None,
        restarts: 0,
        last_words: None,
    };
    let policy = timers::doubling(timers::FIRST_DAEMON_RESTART, timers::LONGEST_DAEMON_RESTART);
    let mut backoffs = policy.build();
    loop {
        let began = Instant::now();
        let last_words = match start(&daemon, launcher) {
            Ok(mut child) => {
                status.pid = child.id();
                publish(&status);
                tracing::info!(
                    "{name}: started, as process {}",
                    status.pid.unwrap_or_default()
                );
                let output =
                    futures::stream::select(lines(child.stdout.take()), lines(child.stderr.take()));
                let log = tokio::spawn(forward(name.to_owned(), output));
                let exit = tokio::select! {
                    exit = child.wait() => exit,
                    never = set_up(&daemon, launcher) => match never {},
                    () = &mut stop => return end(name, &daemon, launcher, child).await,
                };
                // Its helpers would hold the GPU or the port.
                signal_group(status.pid, Signal::KILL);
                let tail = timeout(timers::DAEMON_LOG_DEADLINE.get(), log)
                    .await
                    .ok()
                    .and_then(Result::ok)
                    .unwrap_or_default();
                format!(
                    "{}: {tail}",
                    exit.map_or_else(|error| error.to_string(), |exit| exit.to_string())
                )
            }
            Err(error) => format!("{error:#}"),
        };
        if began.elapsed() > timers::LONGEST_DAEMON_RESTART.get() {
            backoffs = policy.build();
        }
        let backoff = backoffs
            .next()
            .unwrap_or(timers::LONGEST_DAEMON_RESTART.get());
        tracing::warn!("{name}: ended, and restarts in {backoff:?}: {last_words}");
        status.pid = None;
        status.last_words = Some(last_words);
        publish(&status);
        if timeout(backoff, &mut stop).await.is_ok() {
            return;
        }
        status.restarts = status.restarts.saturating_add(1);
    }
}

fn start(daemon: &Daemon, launcher: &Launcher) -> anyhow::Result<Child> {
    let mut command = launcher.command(&daemon.call)?;
    if let Some(pipes) = &daemon.call.pipes {
        empty(pipes).with_context(|| format!("cannot empty {}", pipes.display()))?;
    }
    command.spawn().context("cannot start it")
}

/// The folder itself stays, because running containers have it mounted.
fn empty(folder: &Path) -> std::io::Result<()> {
    std::fs::read_dir(folder)?.try_for_each(|entry| {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            std::fs::remove_dir_all(entry.path())
        } else {
            std::fs::remove_file(entry.path())
        }
    })
}

async fn set_up(daemon: &Daemon, launcher: &Launcher) -> std::convert::Infallible {
    if let Some(call) = &daemon.after_start {
        let until_it_works = async {
            while !launcher.run(call).await.is_ok_and(|output| output.success) {
                sleep(timers::DAEMON_SETUP_POLL.get()).await;
            }
        };
        _ = timeout(timers::DAEMON_SETUP_DEADLINE.get(), until_it_works).await;
    }
    std::future::pending().await
}

async fn end(name: &str, daemon: &Daemon, launcher: &Launcher, mut child: Child) {
    let group = child.id();
    if let Some(call) = &daemon.before_stop
        && let Ok(Err(error)) = timeout(timers::DAEMON_STOP_GRACE.get(), launcher.run(call)).await
    {
        tracing::warn!("{name}: {error:#}");
    }
    // The second signal also goes out after a clean exit, for whatever the daemon left behind.
    for signal in [Signal::TERM, Signal::KILL] {
        signal_group(group, signal);
        _ = timeout(timers::DAEMON_STOP_GRACE.get(), child.wait()).await;
    }
    tracing::info!("{name}: stopped");
}

pub fn pid(id: Option<u32>) -> Option<Pid> {
    Pid::from_raw(id?.try_into().ok()?)
}

fn signal_group(leader: Option<u32>, signal: Signal) {
    // The only failure is that the group is gone already.
    _ = pid(leader).map(|leader| rustix::process::kill_process_group(leader, signal));
}

fn lines(pipe: Option<impl AsyncRead + Unpin + Send>) -> impl Stream<Item = String> + Send {
    futures::stream::unfold(pipe.map(BufReader::new), async |reader| {
        let (mut reader, mut line) = (reader?, Vec::new());
        (&mut reader)
            .take(LINE_LIMIT)
            .read_until(b'\n', &mut line)
            .await
            .ok()
            .filter(|read| *read > 0)?;
        Some((
            String::from_utf8_lossy(&line).trim_end().to_owned(),
            Some(reader),
        ))
    })
}

/// Logs every line, and returns the last few.
async fn forward(name: String, output: impl Stream<Item = String>) -> String {
    let mut output = std::pin::pin!(output);
    let mut last = VecDeque::new();
    while let Some(line) = output.next().await {
        tracing::info!("{name}: {line}");
        last.push_back(line);
        last.drain(..last.len().saturating_sub(LAST_LINES));
    }
    Vec::from(last).join(" / ")
}

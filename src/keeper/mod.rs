//! The parent of the node's daemons, so that they outlive the agent. It decides nothing: replacing it
//! stops every daemon, so all logic that can live in the agent does.

mod launch;
pub mod protocol;
mod supervise;

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::sync::Arc;

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use rustix::process::{Signal, geteuid};
use tokio::net::{UnixListener, UnixStream};

pub use self::launch::Exec;
use self::launch::Launcher;
use self::protocol::{Reply, Request};
use self::supervise::Supervisor;
use crate::host::Host;
use crate::timers;

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    host: Host,
    /// Run each program in the driver root, with mounts of its own. It needs root, and is the default for root.
    #[arg(long, env = "OARLOCK_ISOLATE")]
    isolate: Option<bool>,
}

struct Server {
    launcher: Arc<Launcher>,
    daemons: Mutex<BTreeMap<String, Supervisor>>,
}

pub async fn run(options: Options, shutdown: impl Future<Output = ()>) -> anyhow::Result<()> {
    let socket = protocol::socket(&options.host.state_dir);
    let folder = socket.parent().unwrap_or(&socket);
    let listen = || {
        DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(folder)?;
        std::fs::set_permissions(folder, Permissions::from_mode(0o700))?;
        let lock = File::create(folder.join("lock"))?;
        lock.try_lock().context("another keeper is using it")?;
        _ = std::fs::remove_file(&socket);
        anyhow::Ok((lock, UnixListener::bind(&socket)?))
    };
    let (_lock, listener) =
        listen().with_context(|| format!("cannot listen on {}", socket.display()))?;
    let launcher = Launcher {
        host: options.host,
        isolate: options.isolate.unwrap_or_else(|| geteuid().is_root()),
    };
    let server = Arc::new(Server {
        launcher: Arc::new(launcher),
        daemons: Mutex::default(),
    });
    tracing::info!("listening on {}", socket.display());
    let accept = async {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => _ = tokio::spawn(Arc::clone(&server).serve(stream)),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(timers::KEEPER_ACCEPT_RETRY.get()).await;
                }
            }
        }
    };
    tokio::select! {
        () = accept => {}
        () = shutdown => {}
    }
    futures::future::join_all(
        server
            .all()
            .values()
            .map(|daemon| daemon.order(None, false)),
    )
    .await;
    Ok(())
}

impl Server {
    fn all(&self) -> BTreeMap<String, Supervisor> {
        self.daemons.lock().clone()
    }

    async fn serve(self: Arc<Self>, mut stream: UnixStream) {
        let reply = async {
            ensure!(
                stream.peer_cred()?.uid() == geteuid().as_raw(),
                "only the keeper's own user may ask"
            );
            let request = tokio::time::timeout(
                timers::KEEPER_REQUEST_DEADLINE.get(),
                protocol::receive(&mut stream),
            )
            .await??;
            self.answer(request).await
        };
        let reply = reply
            .await
            .unwrap_or_else(|error| Reply::Refused(format!("{error:#}")));
        // An agent that has gone needs no reply.
        _ = tokio::time::timeout(
            timers::KEEPER_REQUEST_DEADLINE.get(),
            protocol::send(&mut stream, reply),
        )
        .await;
    }

    async fn answer(&self, request: Request) -> anyhow::Result<Reply> {
        let running = |name: &str| {
            let found = self
                .all()
                .remove(name)
                .and_then(|daemon| Some((daemon.status()?, daemon)));
            found.with_context(|| format!("there is no daemon {name}"))
        };
        match request {
            Request::List => {
                return Ok(Reply::Daemons(
                    self.all()
                        .into_iter()
                        .filter_map(|(name, d)| Some((name, d.status()?)))
                        .collect(),
                ));
            }
            Request::Run(call) => return self.launcher.run(&call).await.map(Reply::Output),
            Request::Ensure { name, daemon } => {
                self.launcher.command(&daemon.call)?;
                let spawn = |name: &String| Supervisor::spawn(name, Arc::clone(&self.launcher));
                let supervisor = self
                    .daemons
                    .lock()
                    .entry(name)
                    .or_insert_with_key(spawn)
                    .clone();
                supervisor.order(Some(*daemon), false).await;
            }
            Request::Restart { name } => {
                let (status, supervisor) = running(&name)?;
                supervisor.order(Some(status.daemon), true).await;
            }
            Request::Reload { name } => {
                let pid = supervise::pid(running(&name)?.0.pid)
                    .with_context(|| format!("{name} is not running"))?;
                rustix::process::kill_process(pid, Signal::USR1)?;
            }
            Request::Stop { name } => {
                if let Some(supervisor) = self.all().get(&name) {
                    supervisor.order(None, false).await;
                }
            }
        }
        Ok(Reply::Done)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    crate::fuzz::fuzz! {
        fn any_bytes_on_the_socket_get_an_answer_and_run_no_unknown_program(request in [
            r#"{"version":1,"body":"list"}"#,
            r#"{"version":1,"body":{"stop":{"name":"imex"}}}"#,
            r#"{"version":1,"body":{"run":{"program":"sh","args":["-c","true"],"env":{},"stdin":"","timeoutSeconds":5}}}"#,
            r#"{"version":1,"body":{"run":{"program":"imex-ctl","args":[],"env":{},"stdin":"","timeoutSeconds":5,"hosts":"/etc/hosts"}}}"#,
        ]) {
            let host = Host { host_root: "/nonexistent".into(), driver_root: None, state_dir: "/state".into() };
            let server = Arc::new(Server { launcher: Arc::new(Launcher { host, isolate: true }), daemons: Mutex::default() });
            let reply = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                let (mut ours, theirs) = UnixStream::pair().unwrap();
                tokio::io::AsyncWriteExt::write_all(&mut ours, format!("{request}\n").as_bytes()).await.unwrap();
                server.serve(theirs).await;
                protocol::receive::<Reply>(&mut ours).await.unwrap()
            });
            assert!(matches!(reply, Reply::Refused(_)) || !request.contains("\"run\""), "{reply:?}");
        }
    }
}

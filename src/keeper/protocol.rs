//! What the agent asks of the keeper: one line of JSON each way, on a socket in the state folder.
//!
//! A keeper outlives many agents. Add only optional fields and new requests; anything else needs a new version.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::timers;
use anyhow::{Context, anyhow, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

pub const VERSION: u32 = 1;
const MESSAGE_LIMIT: u64 = 1 << 20;

pub fn socket(state_dir: &Path) -> PathBuf {
    state_dir.join("keeper/keeper.sock")
}

/// The only programs that the keeper runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Program {
    MpsControl,
    Imex,
    ImexCtl,
    Toolkit,
    Smi,
}

impl Program {
    pub fn file_name(self) -> &'static str {
        match self {
            Self::MpsControl => "nvidia-cuda-mps-control",
            Self::Imex => "nvidia-imex",
            Self::ImexCtl => "nvidia-imex-ctl",
            Self::Toolkit => "nvidia-ctk",
            Self::Smi => "nvidia-smi",
        }
    }
}

/// One run of a program. Its paths must be inside the state folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Call {
    pub program: Program,
    pub args: Vec<String>,
    /// Only `CUDA_*` variables.
    pub env: BTreeMap<String, String>,
    pub stdin: String,
    /// Ignored for a daemon.
    pub timeout_seconds: u64,
    /// The file that it sees as `/etc/hosts`.
    pub hosts: Option<PathBuf>,
    /// The folder that it sees as `/dev/shm`.
    pub shm: Option<PathBuf>,
    /// A folder that pods can write. No link in it is followed, and it is emptied before a daemon starts.
    pub pipes: Option<PathBuf>,
}

impl Call {
    pub fn new(program: Program, args: &[&str]) -> Self {
        let args = args.iter().map(|&arg| arg.into()).collect();
        Self {
            program,
            args,
            env: BTreeMap::new(),
            stdin: String::new(),
            timeout_seconds: 5,
            hosts: None,
            shm: None,
            pipes: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Daemon {
    pub call: Call,
    /// Repeated after every start until it exits with 0, so that a restart needs no agent.
    pub after_start: Option<Call>,
    /// Tried before any signal.
    pub before_stop: Option<Call>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DaemonStatus {
    pub daemon: Daemon,
    /// Absent between an exit and the next start.
    pub pid: Option<u32>,
    pub restarts: u32,
    /// How it last ended, with its last lines of output.
    pub last_words: Option<String>,
}

/// Follows the keeper's count of one daemon's restarts.
#[derive(Default)]
pub struct RestartCount(Option<u32>);

impl RestartCount {
    /// How many there have been since the last look. Those before the first look are not counted.
    pub fn more(&mut self, status: Option<&DaemonStatus>) -> u64 {
        let now = status.map_or(0, |status| status.restarts);
        now.saturating_sub(self.0.replace(now).unwrap_or(now))
            .into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Output {
    pub success: bool,
    /// Standard output, then standard error.
    pub text: String,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Request {
    List,
    /// Keeps this daemon running under the name. A different one of that name is stopped first.
    Ensure {
        name: String,
        daemon: Box<Daemon>,
    },
    Restart {
        name: String,
    },
    /// Sends SIGUSR1.
    Reload {
        name: String,
    },
    Stop {
        name: String,
    },
    Run(Call),
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reply {
    Done,
    Daemons(BTreeMap<String, DaemonStatus>),
    Output(Output),
    Refused(String),
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u32,
    body: T,
}

pub async fn send(stream: &mut UnixStream, body: impl Serialize) -> anyhow::Result<()> {
    let mut line = serde_json::to_vec(&Envelope {
        version: VERSION,
        body,
    })?;
    line.push(b'\n');
    Ok(stream.write_all(&line).await?)
}

pub async fn receive<T: DeserializeOwned>(stream: &mut UnixStream) -> anyhow::Result<T> {
    let mut line = Vec::new();
    BufReader::new(stream.take(MESSAGE_LIMIT))
        .read_until(b'\n', &mut line)
        .await?;
    let Envelope { version, body } = serde_json::from_slice::<Envelope<serde_json::Value>>(&line)
        .context("unreadable message")?;
    if version != VERSION {
        bail!("protocol version {version} is not {VERSION}: replace this node's keeper pod");
    }
    serde_json::from_value(body).context("unknown message")
}

/// The agent's end.
pub struct Keeper(PathBuf);

#[derive(Debug, thiserror::Error)]
#[error("the keeper is not running on this node")]
pub struct Absent;

impl Keeper {
    pub fn new(state_dir: &Path) -> Self {
        Self(socket(state_dir))
    }

    async fn ask(&self, request: Request) -> anyhow::Result<Reply> {
        let own_time = Duration::from_secs(if let Request::Run(call) = &request {
            call.timeout_seconds
        } else {
            0
        });
        let exchange = async {
            let mut stream =
                UnixStream::connect(&self.0)
                    .await
                    .map_err(|error| match error.kind() {
                        ErrorKind::NotFound | ErrorKind::ConnectionRefused => anyhow!(Absent),
                        _ => anyhow!("cannot reach the keeper at {}: {error}", self.0.display()),
                    })?;
            send(&mut stream, &request).await?;
            receive(&mut stream).await.context("the keeper's reply")
        };
        match tokio::time::timeout(own_time + timers::KEEPER_REPLY_DEADLINE.get(), exchange)
            .await
            .context("the keeper did not answer")??
        {
            Reply::Refused(why) => bail!(why),
            reply => Ok(reply),
        }
    }

    pub async fn status(&self, name: &str) -> anyhow::Result<Option<DaemonStatus>> {
        match self.ask(Request::List).await? {
            Reply::Daemons(mut daemons) => Ok(daemons.remove(name)),
            other => bail!("the keeper answered {other:?}"),
        }
    }

    pub async fn ensure(&self, name: &str, daemon: Daemon) -> anyhow::Result<()> {
        self.ask(Request::Ensure {
            name: name.into(),
            daemon: Box::new(daemon),
        })
        .await
        .map(drop)
    }

    pub async fn restart(&self, name: &str) -> anyhow::Result<()> {
        self.ask(Request::Restart { name: name.into() })
            .await
            .map(drop)
    }

    pub async fn reload(&self, name: &str) -> anyhow::Result<()> {
        self.ask(Request::Reload { name: name.into() })
            .await
            .map(drop)
    }

    /// Daemons end with their keeper, so where there is none there is nothing to stop.
    pub async fn stop(&self, name: &str) -> anyhow::Result<()> {
        match self.ask(Request::Stop { name: name.into() }).await {
            Err(error) if !error.is::<Absent>() => Err(error),
            _ => Ok(()),
        }
    }

    pub async fn run(&self, call: Call) -> anyhow::Result<Output> {
        match self.ask(Request::Run(call)).await? {
            Reply::Output(output) => Ok(output),
            other => bail!("the keeper answered {other:?}"),
        }
    }
}

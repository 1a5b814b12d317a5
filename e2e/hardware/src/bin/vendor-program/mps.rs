//! `nvidia-cuda-mps-control`, with the habits of driver 580's, and an application that uses it.

use std::env::var;
use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use oarlock_hardware::{Fault, GPU_MEMORY_MIB, NODE, Sim};

const SERVER_PID: &str = "4242";

fn socket() -> PathBuf {
    PathBuf::from(var("CUDA_MPS_PIPE_DIRECTORY").unwrap_or_else(|_| "/tmp/nvidia-mps".into()))
        .join("control")
}

fn ask(command: &str) -> anyhow::Result<String> {
    let mut stream = UnixStream::connect(socket())
        .ok()
        .context("Cannot find MPS control daemon process")?;
    stream.write_all(command.as_bytes())?;
    stream.shutdown(Shutdown::Write)?;
    Ok(std::io::read_to_string(stream)?)
}

/// A rejected command still exits with 0.
pub fn control() -> anyhow::Result<()> {
    std::io::stdin()
        .lines()
        .try_for_each(|line| ask(&line?).map(|reply| print!("{reply}")))
}

/// Prints the limits that a CUDA process would run under. Its variables can only lower the server's.
pub fn application() -> anyhow::Result<()> {
    let Ok(reply) = ask("attach") else {
        return writeln!(std::io::stdout(), "no daemon: running with no limits")
            .map_err(Into::into);
    };
    reply.lines().try_for_each(attach)
}

/// The daemon has a line for each of its GPUs.
fn attach(line: &str) -> anyhow::Result<()> {
    let [gpu, memory, threads] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        bail!("{line}")
    };
    let own_memory = var("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT")
        .ok()
        .and_then(|limit| mebibytes(limit.strip_prefix("0=")?));
    let own_threads = var("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
        .ok()
        .and_then(|percent| percent.parse().ok());
    let lower = |server: &str, own: Option<u64>| {
        server
            .parse::<u64>()
            .map(|server| server.min(own.unwrap_or(server)))
    };
    println!(
        "attached to {gpu} with {}M and {}%",
        lower(memory, own_memory)?,
        lower(threads, own_threads)?
    );
    Ok(())
}

fn mebibytes(text: &str) -> Option<u64> {
    let in_unit = |unit, size: u64| Some(text.strip_suffix(unit)?.parse::<u64>().ok()? * size);
    in_unit('M', 1).or_else(|| in_unit('G', 1024))
}

#[derive(Clone)]
struct Limits {
    /// By the GPU's ordinal among those that the daemon sees.
    memory: Vec<Option<u64>>,
    threads: u64,
}

impl Limits {
    fn of(&mut self, ordinal: &str) -> Option<&mut Option<u64>> {
        self.memory.get_mut(ordinal.parse::<usize>().ok()?)
    }
}

struct Daemon<'a> {
    sim: &'a Sim,
    /// The first of them, whose faults it has.
    gpu: String,
    gpus: Vec<String>,
    multi_user: bool,
    defaults: Limits,
    /// Started for the first application, with the defaults of that moment, for that UID.
    server: Option<(Limits, u32)>,
}

pub fn daemon(sim: &Sim, args: &[&str]) -> anyhow::Result<()> {
    let modern = !sim.has(NODE, Fault::MpsSingleUser);
    if args
        .iter()
        .any(|arg| *arg != "-f" && !(modern && *arg == "-multiuser-server"))
    {
        println!(
            "OPTIONS:\n  -h,--help\n  -f,--forground{}",
            if modern {
                "\n  -M,--multiuser-server"
            } else {
                ""
            }
        );
        return Ok(());
    }
    let visible = var("CUDA_VISIBLE_DEVICES")
        .context("the simulated daemon serves only the GPUs in CUDA_VISIBLE_DEVICES")?;
    let (gpus, known) = (
        visible.split(',').map(String::from).collect::<Vec<_>>(),
        sim.hardware()?.gpus,
    );
    let gpu = gpus[0].clone();
    ensure!(
        gpus.iter()
            .all(|gpu| known.iter().any(|known| known.uuid == *gpu)),
        "no CUDA-capable device is detected"
    );
    ensure!(
        !sim.has(&gpu, Fault::MpsExits),
        "Failed to start: unknown error"
    );
    ensure!(
        UnixStream::connect(socket()).is_err(),
        "An instance of this daemon is already running"
    );
    gpus.iter()
        .try_for_each(|gpu| crate::cuda::attach(sim, gpu))?;
    if sim.has(&gpu, Fault::MpsIgnoresQuit) {
        signal_hook::flag::register(signal_hook::consts::SIGTERM, Arc::default())?;
    }
    _ = fs::remove_file(socket());
    let listener = UnixListener::bind(socket())?;
    fs::set_permissions(socket(), Permissions::from_mode(0o666))?;
    fs::write(
        socket().with_file_name("nvidia-cuda-mps-control.pid"),
        std::process::id().to_string(),
    )?;
    println!(
        "[Control] Starting control daemon using socket {}",
        socket().display()
    );
    // Only the thread limit is taken from the environment.
    let threads = var("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
        .ok()
        .and_then(|percent| percent.parse().ok())
        .unwrap_or(100);
    let mut daemon = Daemon {
        sim,
        gpu,
        multi_user: args.contains(&"-multiuser-server"),
        defaults: Limits {
            memory: vec![None; gpus.len()],
            threads,
        },
        gpus,
        server: None,
    };
    for mut stream in listener.incoming().flatten() {
        sim.stall(&daemon.gpu, Fault::MpsHangs);
        let mut command = String::new();
        _ = stream.read_to_string(&mut command);
        let uid = rustix::net::sockopt::socket_peercred(&stream)?.uid.as_raw();
        let Some(reply) = daemon.answer(&command, uid) else {
            break;
        };
        _ = stream.write_all(reply.as_bytes());
    }
    println!("[Control] Exit with status 0");
    Ok(())
}

impl Daemon<'_> {
    /// `None` to exit.
    fn answer(&mut self, command: &str, uid: u32) -> Option<String> {
        let words: Vec<&str> = command.split_whitespace().collect();
        let privileged = uid == 0 || uid == rustix::process::geteuid().as_raw();
        let reply = match words[..] {
            [verb, ..] if !privileged && (verb.starts_with("set_") || verb == "quit") => {
                format!("Insufficient privileges for UID {uid}.")
            }
            [verb, ..]
                if verb.contains("_mem_limit")
                    && self.sim.has(&self.gpu, Fault::MpsRejectsLimits) =>
            {
                format!("Unknown command \"{verb}\"")
            }
            // Without a time limit it waits for its clients.
            ["quit"] if self.server.is_some() => String::new(),
            ["quit", ..] => {
                return self
                    .sim
                    .has(&self.gpu, Fault::MpsIgnoresQuit)
                    .then(String::new);
            }
            ["set_default_active_thread_percentage", percent] => {
                self.defaults.threads = percent
                    .parse()
                    .ok()
                    .filter(|percent| (1..=100).contains(percent))
                    .unwrap_or(self.defaults.threads);
                format!("{}.0", self.defaults.threads)
            }
            ["get_default_active_thread_percentage"] => format!("{}.0", self.defaults.threads),
            ["set_default_device_pinned_mem_limit", device, size] => {
                if let Some(limit) = self.defaults.of(device) {
                    *limit = mebibytes(size).or(*limit);
                }
                String::new()
            }
            ["set_device_pinned_mem_limit", SERVER_PID, device, size] => {
                if let Some(limit) = self
                    .server
                    .as_mut()
                    .and_then(|(limits, _)| limits.of(device))
                {
                    *limit = mebibytes(size);
                }
                String::new()
            }
            ["get_default_device_pinned_mem_limit", device] => {
                match self.defaults.of(device).and_then(|limit| *limit) {
                    Some(size @ 1024..) => format!("{}G", size / 1024),
                    size => size.map(|size| format!("{size}M")).unwrap_or_default(),
                }
            }
            ["get_server_list"] => self
                .server
                .as_ref()
                .map(|_| SERVER_PID.into())
                .unwrap_or_default(),
            ["attach"] => match self.server.get_or_insert((self.defaults.clone(), uid)) {
                (_, owner) if *owner != uid && !self.multi_user => {
                    "waiting for another user's server to end".into()
                }
                (limits, _) => {
                    let line = |(gpu, memory): (&String, &Option<u64>)| {
                        format!(
                            "{gpu} {} {}",
                            memory.unwrap_or(GPU_MEMORY_MIB),
                            limits.threads
                        )
                    };
                    self.gpus
                        .iter()
                        .zip(&limits.memory)
                        .map(line)
                        .collect::<Vec<_>>()
                        .join("\n")
                }
            },
            _ => format!("Unknown command \"{}\"", words.first().unwrap_or(&"")),
        };
        Some(if reply.is_empty() {
            reply
        } else {
            reply + "\n"
        })
    }
}

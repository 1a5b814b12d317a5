//! Starting a host program. The keeper starts itself again as `keeper-exec`, which prepares and then
//! becomes the program, so that no code has to run between fork and exec.

use std::ffi::OsString;
use std::os::unix::process::CommandExt as _;
use std::path::{Component, Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::process::Signal;
use rustix::thread::UnshareFlags;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::protocol::{Call, Output, Program};
use crate::host::{Host, Root};

const LONGEST_CALL: u64 = 120;
const OUTPUT_LIMIT: usize = 64 << 10;

pub struct Launcher {
    pub host: Host,
    pub isolate: bool,
}

impl Launcher {
    /// Fails when the call is not allowed, or its program is not installed.
    pub fn command(&self, call: &Call) -> anyhow::Result<Command> {
        if let Some(name) = call.env.keys().find(|name| !name.starts_with("CUDA_")) {
            anyhow::bail!("the variable {name} is not allowed");
        }
        let state_dir = &self.host.state_dir;
        let paths = [
            ("--hosts", &call.hosts),
            ("--shm", &call.shm),
            ("--pipes", &call.pipes),
        ];
        for path in paths.iter().filter_map(|(_, path)| path.as_ref()) {
            let inside = path
                .strip_prefix(state_dir)
                .is_ok_and(|rest| rest.components().all(|c| matches!(c, Component::Normal(_))));
            ensure!(
                inside && path != state_dir,
                "{} is not inside {}",
                path.display(),
                state_dir.display()
            );
        }
        // The container toolkit is installed on the host even where the driver is in a container.
        let root = if call.program == Program::Toolkit {
            self.host.root()
        } else {
            self.host.driver()
        };
        let name = call.program.file_name();
        let program = root
            .program(name)
            .with_context(|| format!("{name} is not installed under {}", root.on_host.display()))?;

        let mut command = Command::new("/proc/self/exe");
        command.arg0("oarlock").arg("keeper-exec");
        if self.isolate {
            let (flag, folder) = if root.is_bare() {
                ("--host", &self.host.host_root)
            } else {
                ("--root", &root.seen)
            };
            command
                .arg(flag)
                .arg(folder)
                .arg("--state-dir")
                .arg(state_dir);
            command.args(
                paths
                    .iter()
                    .filter_map(|(flag, path)| Some([flag.as_ref(), path.as_ref()?.as_os_str()]))
                    .flatten(),
            );
        }
        command
            .arg("--")
            .arg(if self.isolate && !root.is_bare() {
                program
            } else {
                root.resolve(program)
            })
            .args(&call.args);
        command
            .env_clear()
            .envs(search_paths(&root))
            .envs(&call.env);
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .kill_on_drop(true);
        Ok(command)
    }

    pub async fn run(&self, call: &Call) -> anyhow::Result<Output> {
        let name = call.program.file_name();
        let mut child = self
            .command(call)?
            .stdin(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot start {name}"))?;
        let finish = async move {
            if let Some(mut stdin) = child.stdin.take() {
                // A program that exits without reading says why in its output.
                _ = stdin.write_all(call.stdin.as_bytes()).await;
            }
            child.wait_with_output().await
        };
        let seconds = call.timeout_seconds.min(LONGEST_CALL);
        let output = tokio::time::timeout(Duration::from_secs(seconds), finish)
            .await
            .ok();
        let output =
            output.with_context(|| format!("{name} did not answer within {seconds} s"))??;
        let mut text = [output.stdout, output.stderr].concat();
        text.truncate(OUTPUT_LIMIT);
        Ok(Output {
            success: output.status.success(),
            text: String::from_utf8_lossy(&text).into(),
        })
    }
}

/// Where a program of this root finds other programs, and libraries.
fn search_paths(root: &Root) -> Vec<(&'static str, OsString)> {
    const PATH: &str = "/usr/local/nvidia/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    if root.is_bare() {
        let mut path = root.resolve("bin").into_os_string();
        path.push(format!(":{PATH}"));
        return vec![
            ("PATH", path),
            ("LD_LIBRARY_PATH", root.resolve("lib64").into()),
        ];
    }
    // Outside a chroot, the driver's libraries may be on this process's own search path.
    let own = std::env::var_os("LD_LIBRARY_PATH").filter(|_| root.seen == Path::new("/"));
    let libraries = own.map(|path| ("LD_LIBRARY_PATH", path));
    [("PATH", PATH.into())]
        .into_iter()
        .chain(libraries)
        .collect()
}

#[derive(Debug, clap::Args)]
pub struct Exec {
    /// The folder to run in, as its root.
    #[arg(long, requires = "state_dir")]
    root: Option<PathBuf>,
    /// Run in the keeper's own root, with the devices and sockets of the host that is seen here.
    #[arg(long, requires = "state_dir", conflicts_with = "root")]
    host: Option<PathBuf>,
    #[arg(long)]
    state_dir: Option<PathBuf>,
    #[arg(long)]
    hosts: Option<PathBuf>,
    #[arg(long)]
    shm: Option<PathBuf>,
    #[arg(long)]
    pipes: Option<PathBuf>,
    program: PathBuf,
    args: Vec<OsString>,
}

impl Exec {
    /// Returns only on failure.
    pub fn run(self) -> anyhow::Result<()> {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
            .context("cannot tie the program to the keeper")?;
        if let Some(state_dir) = &self.state_dir {
            let seen = self.root.clone().unwrap_or_else(|| "/".into());
            self.enter(
                &Root {
                    on_host: PathBuf::new(),
                    seen,
                },
                state_dir,
            )?;
        }
        let error = std::process::Command::new(&self.program)
            .args(&self.args)
            .exec();
        Err(error).with_context(|| format!("cannot run {}", self.program.display()))
    }

    #[allow(unsafe_code)]
    fn enter(&self, root: &Root, state_dir: &Path) -> anyhow::Result<()> {
        // SAFETY: only unsharing the file table is unsafe, and this unshares mounts alone.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }
            .context("cannot make a mount namespace (see --isolate)")?;
        // Downstream and not private, so that the daemon does not pin the volumes of pods that have ended.
        mount::mount_change(
            "/",
            MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
        )?;
        let bind = |from: &Path, to: &Path| {
            mount::mount_bind_recursive(from, root.resolve(to))
                .with_context(|| format!("cannot mount {} on {}", from.display(), to.display()))
        };
        // The keeper's own /dev is a copy, which lacks the nodes of a driver that came after it.
        if let Some(host) = self.host.as_ref().filter(|host| *host != Path::new("/")) {
            bind(&host.join("dev"), "/dev".as_ref())?;
            bind(&host.join("run"), "/run".as_ref())?;
        }
        std::fs::create_dir_all(root.resolve(state_dir))
            .context("cannot make the state folder in the driver root")?;
        bind(state_dir, state_dir)?;
        if let Some(hosts) = &self.hosts {
            bind(hosts, "/etc/hosts".as_ref())?;
        }
        let shm = self.shm.as_deref().map(|shm| (shm, Path::new("/dev/shm")));
        for (from, to) in shm
            .into_iter()
            .chain(self.pipes.as_deref().map(|pipes| (pipes, pipes)))
        {
            bind(from, to)?;
            mount::mount_remount(
                root.resolve(to),
                MountFlags::BIND | MountFlags::NOSYMFOLLOW | MountFlags::NOSUID | MountFlags::NODEV,
                "",
            )?;
        }
        rustix::process::chroot(&root.seen)
            .with_context(|| format!("cannot enter {}", root.seen.display()))?;
        Ok(std::env::set_current_dir("/")?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_outside_the_state_folder_and_foreign_variables_are_refused() {
        let host = Host {
            host_root: "/nonexistent".into(),
            driver_root: None,
            state_dir: "/state".into(),
        };
        let refusal = |edit: fn(&mut Call)| {
            let mut call = Call::new(Program::Imex, &[]);
            edit(&mut call);
            Launcher {
                host: host.clone(),
                isolate: true,
            }
            .command(&call)
            .unwrap_err()
            .to_string()
        };
        assert!(
            refusal(|call| call.pipes = Some("/state/../etc".into())).contains("is not inside")
        );
        assert!(refusal(|call| call.pipes = Some("/state".into())).contains("is not inside"));
        assert!(refusal(|call| call.hosts = Some("/other".into())).contains("is not inside"));
        assert!(refusal(|call| call.shm = Some("/other".into())).contains("is not inside"));
        assert!(
            refusal(|call| _ = call.env.insert("LD_PRELOAD".into(), "x".into()))
                .contains("LD_PRELOAD")
        );
        assert_eq!(refusal(|_| {}), "nvidia-imex is not installed under /");
    }
}

//! Cleans up whatever happens. The work runs in a child with a process group and a folder of its own,
//! and this process removes both when the child ends or a signal comes.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal};
use tokio::signal::unix::{SignalKind, signal};

use super::{RUNTIME, within};

const WORK_DIR: &str = "OARLOCK_E2E_WORK_DIR";
/// Set it to keep the folder, with every log in it.
const KEEP: &str = "OARLOCK_E2E_KEEP";

/// In the child, its folder. The child also ends its group should the guard be killed outright.
pub fn work_dir() -> Result<Option<PathBuf>> {
    let Some(dir) = std::env::var_os(WORK_DIR) else {
        return Ok(None);
    };
    let _runtime = RUNTIME.enter();
    let mut orphaned = signal(SignalKind::hangup())?;
    rustix::process::set_parent_process_death_signal(Some(Signal::HUP))?;
    RUNTIME.spawn(async move {
        orphaned.recv().await;
        _ = rustix::process::kill_current_process_group(Signal::KILL);
    });
    Ok(Some(dir.into()))
}

/// Runs this program again with the same arguments. With `namespaces` it gets its own network, mounts and
/// PIDs, so that nothing it makes touches the machine or outlives it. Every process of the rig inherits `env`.
pub fn run_guarded(namespaces: bool, env: &[(&str, &str)]) -> Result<bool> {
    let mut dir = tempfile::Builder::new()
        .prefix("oarlock-")
        .rand_bytes(4)
        .tempdir()?;
    let mut command = Command::new(if namespaces {
        "setpriv".into()
    } else {
        std::env::current_exe()?
    });
    if namespaces {
        command
            .args([
                "--pdeathsig=KILL",
                "unshare",
                "--net",
                "--mount",
                "--pid",
                "--fork",
                "--kill-child",
                "--mount-proc",
            ])
            .arg(std::env::current_exe()?);
    }
    command
        .args(std::env::args_os().skip(1))
        .envs(env.iter().copied())
        .env(WORK_DIR, dir.path())
        .process_group(0);
    let cgroups_before = container_cgroups();
    // Orphans come to this process, so that it can tell when the last has gone.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let (group, passed) = RUNTIME.block_on(async {
        let [interrupt, terminate, hangup] = [
            SignalKind::interrupt(),
            SignalKind::terminate(),
            SignalKind::hangup(),
        ]
        .map(signal);
        let (mut interrupt, mut terminate, mut hangup) = (interrupt?, terminate?, hangup?);
        let mut child = tokio::process::Command::from(command)
            .spawn()
            .context("cannot start the rig")?;
        let group = Pid::from_raw(child.id().context("no PID")?.try_into()?).context("no PID")?;
        let passed = tokio::select! {
            status = child.wait() => status?.success(),
            _ = interrupt.recv() => false,
            _ = terminate.recv() => false,
            _ = hangup.recv() => false,
        };
        anyhow::Ok((group, passed))
    })?;
    _ = rustix::process::kill_process_group(group, Signal::KILL);
    within(
        Duration::from_secs(30),
        "the rig's processes to end",
        || {
            while let Ok(reaped) = rustix::process::wait(rustix::process::WaitOptions::NOHANG) {
                ensure!(reaped.is_some(), "some are still running");
            }
            Ok(())
        },
    )?;
    // Only an empty cgroup can be removed. The reverse order takes children first.
    for cgroup in container_cgroups()
        .iter()
        .rev()
        .filter(|cgroup| namespaces && !cgroups_before.contains(*cgroup))
    {
        _ = std::fs::remove_dir(cgroup);
    }
    if std::env::var_os(KEEP).is_some() {
        dir.disable_cleanup(true);
        eprintln!("The logs are in {}", dir.path().display());
    }
    Ok(passed)
}

fn container_cgroups() -> BTreeSet<PathBuf> {
    let folders = |parent: &Path| {
        std::fs::read_dir(parent)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
            .filter(|path| path.is_dir())
    };
    let root = Path::new("/sys/fs/cgroup");
    let parents = folders(root)
        .chain([root.into()])
        .map(|hierarchy| hierarchy.join("k8s.io"))
        .filter(|path| path.exists());
    parents
        .flat_map(|parent| folders(&parent).chain([parent.clone()]).collect::<Vec<_>>())
        .collect()
}

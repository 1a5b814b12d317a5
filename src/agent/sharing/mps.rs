//! An MPS control daemon: its folders, its launch, and its limits.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use itertools::Itertools;
use rustix::mount::{MountFlags, UnmountFlags};
use serde::{Deserialize, Serialize};

use crate::api::key::digest;
use crate::keeper::protocol::{Call, Daemon, Keeper, Program};
use crate::model::sharing::Limits;

const PIPE_VARIABLE: &str = "CUDA_MPS_PIPE_DIRECTORY";
const THREAD_VARIABLE: &str = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";
const SOCKET_PATH_LIMIT: usize = 107;
const SELINUX_LABEL: &[u8] = b"system_u:object_r:container_file_t:s0";

pub fn daemon_name(gpu: &str) -> String {
    format!("mps-{gpu}")
}

/// What a container needs to reach a daemon whose folder it has at `pipes`, and to keep below that daemon's limits.
pub fn client_variables(
    pipes: &str,
    limits: Option<Limits>,
) -> impl Iterator<Item = (&'static str, String)> {
    let own = limits.map(|limits| {
        [
            (
                "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT",
                format!("0={}M", limits.memory_mib),
            ),
            (THREAD_VARIABLE, limits.thread_percent.to_string()),
        ]
    });
    own.into_iter()
        .flatten()
        .chain([(PIPE_VARIABLE, pipes.into())])
}

/// The GPUs that a daemon serves, and what it lets each process have. It has the first one's name and folders.
/// Only a claim's daemon can have several, since a container reaches no more than one daemon.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DaemonLimits {
    pub gpus: Vec<GpuLimit>,
    pub thread_percent: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuLimit {
    pub id: String,
    pub memory_mib: Option<u64>,
}

impl DaemonLimits {
    pub fn of(gpu: &str, limits: Limits) -> Self {
        Self {
            gpus: vec![GpuLimit {
                id: gpu.into(),
                memory_mib: Some(limits.memory_mib),
            }],
            thread_percent: limits.thread_percent,
        }
    }

    pub fn first_gpu(&self) -> &str {
        self.gpus.first().map_or("", |gpu| &gpu.id)
    }

    /// Each with its GPU's ordinal. The daemon sees only its own GPUs, and numbers them in this order.
    fn memory(&self) -> impl Iterator<Item = (usize, u64)> + Clone {
        let gpus = self.gpus.iter().enumerate();
        gpus.filter_map(|(ordinal, gpu)| Some((ordinal, gpu.memory_mib?)))
    }
}

/// The limit on one daemon's tmpfs, which is also its containers' `/dev/shm`.
#[derive(Clone, Copy)]
pub enum ShmSize {
    Mib(u32),
    /// The kernel's default is half of the memory. This many GPUs share that half.
    SharedBy(usize),
}

impl ShmSize {
    fn mount_option(self) -> String {
        match self {
            Self::Mib(mib) => format!("size={mib}m"),
            Self::SharedBy(gpus) => format!("size={}%", 50 / gpus.clamp(1, 50)),
        }
    }
}

pub struct Folders {
    own: PathBuf,
    pub pipes: PathBuf,
    pub shm: PathBuf,
    logs: PathBuf,
}

impl Folders {
    pub fn of(state_dir: &Path, gpu: &str) -> Self {
        // A whole UUID would use up much of the length that a socket's path may have.
        let own = state_dir.join("mps").join(digest(gpu));
        Self {
            pipes: own.join("pipe"),
            shm: own.join("shm"),
            logs: own.join("log"),
            own,
        }
    }

    /// Leaves what is there alone, since running containers have it mounted.
    pub fn make(&self, tmpfs: Option<ShmSize>, selinux: bool) -> anyhow::Result<()> {
        let socket = self.pipes.join("control_privileged");
        ensure!(
            socket.as_os_str().len() <= SOCKET_PATH_LIMIT,
            "{} is too long for a socket: use a shorter --state-dir",
            socket.display()
        );
        for folder in [&self.pipes, &self.shm, &self.logs] {
            fs::create_dir_all(folder)
                .with_context(|| format!("cannot make {}", folder.display()))?;
        }
        if let Some(size) = tmpfs.filter(|_| !self.is_shm_mounted()) {
            let options = CString::new(size.mount_option())?;
            let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
            rustix::mount::mount("tmpfs", &self.shm, "tmpfs", flags, &*options)
                .with_context(|| format!("cannot mount {}", self.shm.display()))?;
        }
        // Clients and servers of any UID go through every parent, up to the state folder.
        let modes = self
            .pipes
            .ancestors()
            .take(4)
            .map(|folder| (folder, 0o755))
            .chain([(&*self.shm, 0o1777), (&*self.logs, 0o755)]);
        for (folder, mode) in modes {
            fs::set_permissions(folder, Permissions::from_mode(mode))
                .with_context(|| format!("cannot open up {}", folder.display()))?;
        }
        for folder in [&self.pipes, &self.shm].into_iter().filter(|_| selinux) {
            rustix::fs::lsetxattr(
                folder,
                "security.selinux",
                SELINUX_LABEL,
                rustix::fs::XattrFlags::empty(),
            )
            .with_context(|| format!("cannot give {} its SELinux label", folder.display()))?;
        }
        Ok(())
    }

    fn is_shm_mounted(&self) -> bool {
        let device = |path: &Path| fs::symlink_metadata(path).map(|meta| meta.dev()).ok();
        device(&self.shm)
            .zip(device(&self.own))
            .is_some_and(|(shm, parent)| shm != parent)
    }

    /// Follows no link that a pod may have left.
    pub fn remove(&self) -> anyhow::Result<()> {
        if self.is_shm_mounted() {
            rustix::mount::unmount(&self.shm, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)
                .context("cannot unmount the daemon's shm")?;
        }
        match fs::remove_dir_all(&self.own) {
            Err(error)
                if ![ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) =>
            {
                Err(error).with_context(|| format!("cannot remove {}", self.own.display()))
            }
            _ => Ok(()),
        }
    }

    fn client(&self, commands: String) -> Call {
        let env = [
            (PIPE_VARIABLE, &self.pipes),
            ("CUDA_MPS_LOG_DIRECTORY", &self.logs),
        ];
        let env = env
            .into_iter()
            .map(|(name, path)| (name.into(), path.display().to_string()))
            .collect();
        Call {
            env,
            stdin: commands,
            pipes: Some(self.pipes.clone()),
            ..Call::new(Program::MpsControl, &[])
        }
    }

    /// The daemon takes the thread limit from its environment, but a memory limit only as a command.
    fn set_limits(&self, limits: &DaemonLimits) -> Call {
        let mut memory = limits
            .memory()
            .map(|(gpu, mib)| format!("set_default_device_pinned_mem_limit {gpu} {mib}M\n"));
        self.client(format!(
            "{}set_default_active_thread_percentage {}\n",
            memory.join(""),
            limits.thread_percent
        ))
    }

    pub async fn daemon(&self, keeper: &Keeper, limits: &DaemonLimits) -> anyhow::Result<Daemon> {
        let mut call = Call {
            shm: Some(self.shm.clone()),
            ..self.client(String::new())
        };
        call.env.extend([
            (
                "CUDA_VISIBLE_DEVICES".into(),
                limits.gpus.iter().map(|gpu| &gpu.id).join(","),
            ),
            (THREAD_VARIABLE.into(), limits.thread_percent.to_string()),
        ]);
        call.args.push("-f".into());
        // An older driver answers an option that it lacks by printing its help and exiting with 0.
        if keeper
            .run(Call::new(Program::MpsControl, &["-h"]))
            .await?
            .text
            .contains("multiuser-server")
        {
            call.args.push("-multiuser-server".into());
        }
        Ok(Daemon {
            call,
            after_start: Some(self.set_limits(limits)),
            before_stop: Some(self.client("quit -t 2\n".into())),
        })
    }

    /// Sets the limits and reads them back, on the daemon and on any server that it started before they were set.
    pub async fn enforce(&self, keeper: &Keeper, limits: &DaemonLimits) -> anyhow::Result<()> {
        let mut call = self.set_limits(limits);
        let questions = limits
            .memory()
            .map(|(gpu, _)| format!("get_default_device_pinned_mem_limit {gpu}\n"));
        call.stdin
            .extend(questions.chain(["get_server_list\n".into()]));
        let output = keeper.run(call).await?;
        ensure!(
            output.success,
            "the MPS daemon does not answer: {}",
            output.text.trim()
        );
        let servers = check_reply(&output.text, limits)?
            .into_iter()
            .cartesian_product(limits.memory())
            .map(|(pid, (gpu, mib))| format!("set_device_pinned_mem_limit {pid} {gpu} {mib}M\n"))
            .join("");
        if !servers.is_empty() {
            keeper.run(self.client(servers)).await?;
        }
        Ok(())
    }
}

/// The reply holds the thread limit, each memory limit, and the servers' PIDs. A rejected command still
/// exits with 0, so only this shows that the limits took.
fn check_reply(reply: &str, limits: &DaemonLimits) -> anyhow::Result<Vec<u32>> {
    let mut lines = reply.lines().map(str::trim).filter(|line| !line.is_empty());
    let threads = lines.next().and_then(|line| line.parse::<f64>().ok());
    let shows = |line: &str, mib: u64| {
        let digits = line.trim_end_matches(char::is_alphabetic);
        let unit = [("M", 1), ("G", 1 << 10), ("T", 1 << 20)]
            .into_iter()
            .find(|(name, _)| line[digits.len()..].starts_with(name))?
            .1;
        // The daemon rounds down to its largest unit: 2000M reads back as 1G.
        Some(digits.parse::<u64>().ok()? == mib / unit && mib >= unit)
    };
    let has_memory = limits
        .memory()
        .all(|(_, mib)| lines.next().and_then(|line| shows(line, mib)) == Some(true));
    if !has_memory
        || !threads.is_some_and(|threads| (threads - f64::from(limits.thread_percent)).abs() < 0.5)
    {
        bail!(
            "the MPS daemon did not take the limits of {}{}%: it replied {:?}",
            limits
                .memory()
                .map(|(_, mib)| format!("{mib} MiB and "))
                .join(""),
            limits.thread_percent,
            reply.trim()
        );
    }
    Ok(lines.filter_map(|line| line.parse().ok()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quarter() -> DaemonLimits {
        DaemonLimits::of(
            "GPU-a",
            Limits {
                memory_mib: 20389,
                thread_percent: 25,
            },
        )
    }

    #[test]
    fn only_a_reply_that_shows_both_limits_passes() {
        let check = |reply| check_reply(reply, &quarter()).ok();
        assert_eq!(check("25.0\n19G\n691\n"), Some(vec![691]));
        assert_eq!(check("25\r\n20389M\r\n"), Some(vec![]));
        for reply in [
            "",
            "25.0\n",
            "25.0\n691\n",
            "100.0\n19G\n",
            "25.0\n20G\n",
            "Unknown command \"set\"\n25.0\n19G\n",
            "25.0\n19é\n",
        ] {
            assert_eq!(check(reply), None, "{reply}");
        }
    }

    #[test]
    fn folders_open_up_a_private_parent_and_go_without_following_links() {
        let dir = tempfile::tempdir().unwrap();
        fs::set_permissions(dir.path(), Permissions::from_mode(0o700)).unwrap();
        let folders = Folders::of(dir.path(), "GPU-a");
        folders.make(None, false).unwrap();
        assert_eq!(fs::metadata(dir.path()).unwrap().mode() & 0o777, 0o755);
        fs::create_dir_all(dir.path().join("precious/inside")).unwrap();
        std::os::unix::fs::symlink(dir.path().join("precious"), folders.pipes.join("link"))
            .unwrap();
        folders.remove().unwrap();
        assert!(!folders.own.exists() && dir.path().join("precious/inside").exists());
    }

    crate::fuzz::fuzz! {
        fn no_reply_passes_without_both_limits(reply in ["25.0\n19G\n691\n", "25\n20389M\n"]) {
            if check_reply(&reply, &quarter()).is_ok() {
                assert!(reply.contains("19G") || reply.contains("20389M"), "{reply:?}");
                let threads: f64 = reply.split_whitespace().next().unwrap().parse().unwrap();
                assert!((threads - 25.0).abs() < 0.5, "{reply:?}");
            }
        }

        fn any_id_gives_a_folder_inside_the_state_folder(gpu in ["GPU-1f0c2a7e"]) {
            let own = Folders::of(Path::new("/state"), &gpu).own;
            assert!(own.parent() == Some(Path::new("/state/mps")) && own.file_name().unwrap().len() == 10);
        }
    }
}

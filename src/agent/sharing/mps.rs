//! One GPU's MPS control daemon: its folders, its launch, and its limits.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use rustix::mount::{MountFlags, UnmountFlags};

use crate::api::key::digest;
use crate::keeper::protocol::{Call, Daemon, Keeper, Program};
use crate::model::sharing::Limits;

pub const PIPE_VARIABLE: &str = "CUDA_MPS_PIPE_DIRECTORY";
pub const THREAD_VARIABLE: &str = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";
const SOCKET_PATH_LIMIT: usize = 107;
const SELINUX_LABEL: &[u8] = b"system_u:object_r:container_file_t:s0";

pub fn daemon_name(gpu: &str) -> String {
    format!("mps-{gpu}")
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

    /// The daemon sees only its own GPU, which is therefore ordinal 0. It takes the thread limit from its
    /// environment, but the memory limit only as a command.
    pub fn set_limits(&self, limits: Limits) -> Call {
        let Limits {
            memory_mib,
            thread_percent,
        } = limits;
        self.client(format!("set_default_device_pinned_mem_limit 0 {memory_mib}M\nset_default_active_thread_percentage {thread_percent}\n"))
    }

    pub async fn daemon(
        &self,
        keeper: &Keeper,
        gpu: &str,
        limits: Limits,
    ) -> anyhow::Result<Daemon> {
        let mut call = Call {
            shm: Some(self.shm.clone()),
            ..self.client(String::new())
        };
        call.env.extend([
            ("CUDA_VISIBLE_DEVICES".into(), gpu.into()),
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
    pub async fn enforce(&self, keeper: &Keeper, limits: Limits) -> anyhow::Result<()> {
        let mut call = self.set_limits(limits);
        call.stdin += "get_default_device_pinned_mem_limit 0\nget_server_list\n";
        let output = keeper.run(call).await?;
        ensure!(
            output.success,
            "the MPS daemon does not answer: {}",
            output.text.trim()
        );
        let limit_server = |pid: &u32| {
            format!(
                "set_device_pinned_mem_limit {pid} 0 {}M\n",
                limits.memory_mib
            )
        };
        let servers: String = check_reply(&output.text, limits)?
            .iter()
            .map(limit_server)
            .collect();
        if !servers.is_empty() {
            keeper.run(self.client(servers)).await?;
        }
        Ok(())
    }
}

/// The reply holds the thread limit, the memory limit, and the servers' PIDs. A rejected command still
/// exits with 0, so only this shows that the limits took.
fn check_reply(reply: &str, limits: Limits) -> anyhow::Result<Vec<u32>> {
    let mut lines = reply.lines().map(str::trim).filter(|line| !line.is_empty());
    let threads = lines.next().and_then(|line| line.parse::<f64>().ok());
    let memory = lines.next().and_then(|line| {
        let digits = line.trim_end_matches(char::is_alphabetic);
        let unit = [("M", 1), ("G", 1 << 10), ("T", 1 << 20)]
            .into_iter()
            .find(|(name, _)| line[digits.len()..].starts_with(name))?
            .1;
        // The daemon rounds down to its largest unit: 2000M reads back as 1G.
        Some(digits.parse::<u64>().ok()? == limits.memory_mib / unit && limits.memory_mib >= unit)
    });
    if memory != Some(true)
        || !threads.is_some_and(|threads| (threads - f64::from(limits.thread_percent)).abs() < 0.5)
    {
        bail!(
            "the MPS daemon did not take the limits of {} MiB and {}%: it replied {:?}",
            limits.memory_mib,
            limits.thread_percent,
            reply.trim()
        );
    }
    Ok(lines.filter_map(|line| line.parse().ok()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_reply_that_shows_both_limits_passes() {
        let check = |reply| {
            check_reply(
                reply,
                Limits {
                    memory_mib: 20389,
                    thread_percent: 25,
                },
            )
            .ok()
        };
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
            if check_reply(&reply, Limits { memory_mib: 20389, thread_percent: 25 }).is_ok() {
                assert!(reply.contains("19G") || reply.contains("20389M") , "{reply:?}");
            }
        }

        fn any_id_gives_a_folder_inside_the_state_folder(gpu in ["GPU-1f0c2a7e"]) {
            let own = Folders::of(Path::new("/state"), &gpu).own;
            assert!(own.parent() == Some(Path::new("/state/mps")) && own.file_name().unwrap().len() == 10);
        }
    }
}

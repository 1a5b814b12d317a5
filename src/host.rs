//! Finding the driver's files on the host, from a process that may see the host under a folder.

use std::path::{Component, Path, PathBuf};

pub const NVML: &str = "libnvidia-ml.so.1";
pub const IMEX_RECOVERY_FILE: &str = "/var/run/nvidia-imex/persist.dat";
pub const DRIVER_CONTAINER_ROOT: &str = "/run/nvidia/driver";
const GKE_DRIVER_ROOT: &str = "/home/kubernetes/bin/nvidia";
const PROGRAM_DIRS: [&str; 8] = [
    "/usr/bin",
    "/usr/sbin",
    "/bin",
    "/sbin",
    "/usr/local/bin",
    "/usr/local/sbin",
    "/usr/local/nvidia/bin",
    "/usr/local/nvidia/toolkit",
];
const LINK_LIMIT: usize = 40;

#[derive(Clone, Debug, clap::Args)]
#[allow(
    clippy::struct_field_names,
    reason = "the fields are named as their flags"
)]
pub struct Host {
    /// Where this process sees the host's root folder.
    #[arg(long, env = "OARLOCK_HOST_ROOT", default_value = "/")]
    pub host_root: PathBuf,
    /// The host folder that holds NVIDIA's driver. By default /run/nvidia/driver or /home/kubernetes/bin/nvidia if the driver is there, else /.
    #[arg(long, env = "OARLOCK_DRIVER_ROOT")]
    pub driver_root: Option<PathBuf>,
    /// The folder for state files, daemon folders and the keeper's socket. It has the same path on the host.
    #[arg(long, env = "OARLOCK_STATE_DIR", default_value = "/var/lib/oarlock")]
    pub state_dir: PathBuf,
}

/// A folder that acts as `/` for the paths inside it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Root {
    pub on_host: PathBuf,
    pub seen: PathBuf,
}

impl Host {
    pub fn root(&self) -> Root {
        Root {
            on_host: "/".into(),
            seen: self.host_root.clone(),
        }
    }

    /// Worked out on each call, since a driver container can start at any time.
    pub fn driver(&self) -> Root {
        let at = |path: &Path| Root {
            on_host: path.into(),
            seen: self.root().resolve(path),
        };
        match &self.driver_root {
            Some(path) => at(path),
            None => [DRIVER_CONTAINER_ROOT, GKE_DRIVER_ROOT]
                .into_iter()
                .map(|path| at(path.as_ref()))
                .find(|root| root.library(NVML).is_some())
                .unwrap_or_else(|| self.root()),
        }
    }

    /// The root whose `/dev` and `/run` the driver's programs use.
    pub fn of_daemons(&self) -> Root {
        Some(self.driver())
            .filter(|root| !root.is_bare())
            .unwrap_or_else(|| self.root())
    }

    /// The root whose `/dev` has NVIDIA's device nodes. A driver container makes them in its own.
    pub fn nvidia_devices(&self) -> Root {
        Some(self.driver())
            .filter(|root| root.has("/dev/nvidiactl"))
            .unwrap_or_else(|| self.root())
    }
}

impl Root {
    /// Where this process finds `path`. Links are followed as they would be inside the root.
    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        let mut inside = PathBuf::new();
        self.walk(&mut inside, path.as_ref(), &mut 0);
        self.seen.join(inside)
    }

    fn walk(&self, inside: &mut PathBuf, path: &Path, links: &mut usize) {
        for component in path.components() {
            match component {
                Component::RootDir => inside.clear(),
                Component::ParentDir => _ = inside.pop(),
                Component::CurDir | Component::Prefix(_) => {}
                Component::Normal(name) => {
                    match std::fs::read_link(self.seen.join(&inside).join(name)) {
                        Ok(target) if *links < LINK_LIMIT => {
                            *links += 1;
                            self.walk(inside, &target, links);
                        }
                        _ => inside.push(name),
                    }
                }
            }
        }
    }

    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        self.resolve(path).exists()
    }

    /// A folder of programs and libraries alone. Nothing can run with it as its root.
    pub fn is_bare(&self) -> bool {
        self.on_host != Path::new("/")
            && self.has("/lib64")
            && !self.has("/dev")
            && !self.has("/etc")
    }

    /// What the host calls `path`.
    pub fn host_path(&self, path: &str) -> PathBuf {
        self.on_host.join(path.trim_start_matches('/'))
    }

    /// A shared library, as this process can load it.
    pub fn library(&self, name: &str) -> Option<PathBuf> {
        self.library_for(name, std::env::consts::ARCH)
    }

    fn library_for(&self, name: &str, arch: &str) -> Option<PathBuf> {
        let debian = format!("/usr/lib/{arch}-linux-gnu");
        let dirs = [
            "/usr/lib64",
            &debian,
            &debian["/usr".len()..],
            "/lib64",
            "/usr/local/nvidia/lib64",
            "/usr/lib/habanalabs",
            "/usr/lib",
        ];
        dirs.into_iter()
            .map(|dir| self.resolve(Path::new(dir).join(name)))
            .find(|path| path.is_file())
    }

    /// A program, by its path inside the root.
    pub fn program(&self, name: &str) -> Option<PathBuf> {
        let path = std::env::var_os("PATH")
            .filter(|_| self.seen == Path::new("/"))
            .unwrap_or_default();
        let dirs = std::env::split_paths(&path)
            .filter(|dir| dir.is_absolute())
            .chain(PROGRAM_DIRS.map(PathBuf::from));
        dirs.map(|dir| dir.join(name))
            .find(|path| self.resolve(path).is_file())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn host(files: &[&str]) -> (tempfile::TempDir, Host) {
        let dir = tempfile::tempdir().unwrap();
        for file in files.iter().map(|file| dir.path().join(file)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
        }
        let host = Host {
            host_root: dir.path().into(),
            driver_root: None,
            state_dir: PathBuf::new(),
        };
        (dir, host)
    }

    #[test]
    fn an_absolute_link_stays_inside_the_root_and_a_loop_ends() {
        let (dir, host) = host(&["opt/real.so", "usr/lib64/keep"]);
        std::os::unix::fs::symlink("/../opt/real.so", dir.path().join("usr/lib64").join(NVML))
            .unwrap();
        std::os::unix::fs::symlink("loop", dir.path().join("usr/lib64/loop")).unwrap();
        assert_eq!(
            host.root().library(NVML),
            Some(dir.path().join("opt/real.so"))
        );
        assert_eq!(host.root().library("loop"), None);
    }

    #[test]
    fn a_driver_container_is_preferred_once_it_has_the_library() {
        assert_eq!(
            host(&["run/nvidia/driver/empty"]).1.driver().on_host,
            Path::new("/")
        );
        let (_dir, host) = host(&["run/nvidia/driver/usr/lib64/libnvidia-ml.so.1"]);
        assert_eq!(
            host.driver().host_path("/dev/nvidia0"),
            Path::new("/run/nvidia/driver/dev/nvidia0")
        );
    }

    #[test]
    fn each_architecture_finds_its_own_library() {
        for (own, other) in [("aarch64", "x86_64"), ("x86_64", "aarch64")] {
            let file = format!("usr/lib/{own}-linux-gnu/{NVML}");
            let (dir, host) = host(&[file.as_str()]);
            assert_eq!(
                host.root().library_for(NVML, own),
                Some(dir.path().join(&file))
            );
            assert_eq!(host.root().library_for(NVML, other), None);
        }
    }
}

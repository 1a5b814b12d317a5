//! Finds a package's programs on the machine, or fetches them.

use std::env::var_os;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::Package;
use crate::rig::process::run;

/// Where packages keep their programs.
const SUBFOLDERS: [&str; 5] = ["bin", "usr/bin", "lib/cni", "usr/lib/cni", ""];
const DEBIAN_SUITE: &str = "trixie";

fn cache() -> Result<PathBuf> {
    let user = || {
        var_os("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(PathBuf::from(var_os("HOME")?).join(".cache")))
    };
    var_os("OARLOCK_E2E_CACHE")
        .map(PathBuf::from)
        .or_else(|| Some(user()?.join("oarlock-e2e")))
        .context("set OARLOCK_E2E_CACHE or HOME")
}

fn search_path() -> Vec<PathBuf> {
    var_os("KUBEBUILDER_ASSETS")
        .map(PathBuf::from)
        .into_iter()
        .chain(std::env::split_paths(&var_os("PATH").unwrap_or_default()))
        .collect()
}

/// The first `major.minor` in the text.
fn version_in(text: &str) -> Option<(u32, u32)> {
    text.split(|c: char| !c.is_ascii_digit() && c != '.')
        .find_map(|word| {
            let mut parts = word.split('.').map(str::parse);
            Some((parts.next()?.ok()?, parts.next()?.ok()?))
        })
}

type Route = fn(&Package, &Path) -> Result<()>;

impl Package {
    /// The path of the package's first program.
    pub fn main(&self) -> Result<PathBuf> {
        self.program(self.programs[0])
    }

    pub fn program(&self, name: &str) -> Result<PathBuf> {
        let suits = |path: &PathBuf| {
            self.installed.is_some_and(|(flag, oldest)| {
                path.is_file()
                    && run(Command::new(path).args(flag.split(' ')))
                        .ok()
                        .and_then(|text| version_in(&text))
                        .is_some_and(|found| found >= oldest)
            })
        };
        if let Some(path) = search_path()
            .iter()
            .map(|folder| folder.join(name))
            .find(suits)
        {
            return Ok(path);
        }
        let folder = cache()?.join(format!("{}-{}", self.name, self.version));
        self.fetch(&folder)?;
        find(&folder, name).with_context(|| {
            format!(
                "{name} is missing from {}: delete that folder",
                folder.display()
            )
        })
    }

    fn fetch(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(cache()?)?;
        let lock = File::create(cache()?.join("lock"))?;
        lock.lock()?;
        let done = folder.join("complete");
        let mut failures = String::new();
        for (source, route) in [
            ("conda-forge", Self::conda as Route),
            ("Debian", Self::debian),
            ("its makers", Self::release),
        ] {
            if done.exists() {
                break;
            }
            _ = fs::remove_dir_all(folder);
            match route(self, folder).and_then(|()| {
                self.programs.iter().try_for_each(|name| {
                    find(folder, name).map(drop).context("a program is missing")
                })
            }) {
                Ok(()) => {
                    eprintln!("Fetched {} from {source}", self.name);
                    fs::write(&done, source)?;
                }
                Err(error) => failures = format!("{failures}\n  from {source}: {error:#}"),
            }
        }
        ensure!(
            done.exists(),
            "cannot get {}. Put {} on PATH, or mend one of these:{failures}",
            self.name,
            self.programs.join(", ")
        );
        Ok(())
    }

    fn conda(&self, folder: &Path) -> Result<()> {
        ensure!(self.conda, "it has no package");
        let installed = |name: &&str| {
            search_path()
                .iter()
                .any(|folder| folder.join(name).is_file())
        };
        let client = ["micromamba", "mamba", "conda"]
            .into_iter()
            .find(installed)
            .context("micromamba is not on PATH")?;
        let mut command = Command::new(client);
        command
            .args([
                "create",
                "--yes",
                "--quiet",
                "--override-channels",
                "--channel=conda-forge",
                "--prefix",
            ])
            .arg(folder);
        command
            .arg(format!("{}={}", self.name, self.version))
            .env("MAMBA_ROOT_PREFIX", cache()?.join("conda"));
        run(command.env("CONDA_PKGS_DIRS", cache()?.join("conda/pkgs"))).map(drop)
    }

    /// Asks the machine's own Debian mirror, with lists of its own, so that apt checks the signatures and the system is not touched.
    fn debian(&self, folder: &Path) -> Result<()> {
        let (package, version) = self.debian.context("it has no package")?;
        let mirrors = run(Command::new("apt-get").args([
            "indextargets",
            "--no-release-info",
            "--format",
            "$(REPO_URI)",
        ]))?;
        let mirror = mirrors
            .lines()
            .find(|uri| uri.ends_with("/debian/"))
            .context("apt has no Debian mirror")?;
        let state = cache()?.join("apt");
        fs::create_dir_all(state.join("lists/partial"))?;
        fs::create_dir_all(folder)?;
        let keyring = "/usr/share/keyrings/debian-archive-keyring.gpg";
        fs::write(
            state.join("sources.list"),
            format!("deb [signed-by={keyring}] {mirror} {DEBIAN_SUITE} main\n"),
        )?;
        let apt = |args: &[&str]| {
            let places = [
                ("Etc::SourceList", "sources.list"),
                ("Etc::SourceParts", "none"),
                ("State::Lists", "lists"),
                ("State::Status", "status"),
                ("Cache", ""),
            ];
            let mut command = Command::new("apt-get");
            command.args(
                places.map(|(key, path)| format!("-oDir::{key}={}", state.join(path).display())),
            );
            run(command
                .arg("-oAPT::Update::Error-Mode=any")
                .args(args)
                .current_dir(folder))
        };
        fs::write(state.join("status"), "")?;
        apt(&["update"])?;
        apt(&["download", &format!("{package}={version}*")])?;
        let archive = fs::read_dir(folder)?
            .next()
            .context("nothing was downloaded")??
            .path();
        run(Command::new("dpkg-deb")
            .arg("--extract")
            .arg(&archive)
            .arg(folder))?;
        Ok(fs::remove_file(archive)?)
    }

    fn release(&self, folder: &Path) -> Result<()> {
        let (url, checksums) = self.release.context("they publish no build")?;
        let arch = if cfg!(target_arch = "aarch64") {
            "arm64"
        } else {
            "amd64"
        };
        fs::create_dir_all(folder)?;
        for program in self.programs {
            if find(folder, program).is_none() {
                let fill = |text: &str| {
                    text.replace("{v}", self.version)
                        .replace("{arch}", arch)
                        .replace("{machine}", std::env::consts::ARCH)
                        .replace("{program}", program)
                };
                download(&fill(url), &fill(checksums), folder, program)?;
            }
        }
        Ok(())
    }
}

fn find(folder: &Path, program: &str) -> Option<PathBuf> {
    let nested = fs::read_dir(folder)
        .ok()?
        .flatten()
        .map(|entry| entry.path());
    SUBFOLDERS
        .iter()
        .map(|sub| folder.join(sub))
        .chain(nested)
        .map(|sub| sub.join(program))
        .find(|path| path.is_file())
}

/// Fetches a program or an archive, and checks it against the checksum file beside it.
fn download(url: &str, checksums: &str, folder: &Path, program: &str) -> Result<()> {
    let (base, file) = url.rsplit_once('/').context("not a URL")?;
    let curl = || {
        let mut command = Command::new("curl");
        command.args([
            "--fail",
            "--silent",
            "--show-error",
            "--location",
            "--connect-timeout",
            "20",
            "--max-time",
            "900",
        ]);
        command
    };
    let (sums, path) = (
        run(curl().arg(format!("{base}/{checksums}")))?,
        folder.join("download"),
    );
    run(curl().arg(url).arg("--output").arg(&path))?;
    let actual = run(Command::new("sha256sum").arg(&path))?;
    let vouches = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [sum] => actual.split(' ').next() == Some(sum),
        [sum, name] => actual.split(' ').next() == Some(sum) && name.ends_with(file),
        _ => false,
    };
    if !sums.lines().any(vouches) {
        bail!("{file} does not match {checksums}");
    }
    if file.ends_with("gz") {
        run(Command::new("tar")
            .arg("-xzf")
            .arg(&path)
            .arg("-C")
            .arg(folder))?;
        return Ok(fs::remove_file(path)?);
    }
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
    Ok(fs::rename(path, folder.join(program))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_download_is_installed_only_when_its_checksum_matches() {
        let (site, folder) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let script = "mkdir v1; echo a > v1/tool; tar -czf t.tar.gz v1; echo b > plain; sha256sum t.tar.gz plain > SUMS; echo c > plain";
        run(Command::new("sh").args(["-ec", script]).current_dir(&site)).unwrap();
        let get = |file: &str, program| {
            download(
                &format!("file://{}/{file}", site.path().display()),
                "SUMS",
                folder.path(),
                program,
            )
        };
        get("t.tar.gz", "tool").unwrap();
        assert_eq!(
            get("plain", "plain").unwrap_err().to_string(),
            "plain does not match SUMS"
        );
        assert!(find(folder.path(), "tool").is_some() && find(folder.path(), "plain").is_none());
    }

    #[test]
    fn versions_are_read_from_each_programs_own_words() {
        assert_eq!(
            version_in("containerd github.com/containerd/containerd 1.6.20~ds1"),
            Some((1, 6))
        );
        assert_eq!(version_in("Client Version: v1.34.3"), Some((1, 34)));
    }
}

//! A real terminal: a tmux server of its own, with one shell in it.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::process::run;
use super::{built, tools, until};

pub struct Terminal {
    socket_folder: TempDir,
}

impl Terminal {
    /// The shell has `oarlock` on its PATH.
    pub fn open(kubeconfig: &Path) -> Result<Self> {
        let this = Self {
            socket_folder: tempfile::tempdir()?,
        };
        let variables = [
            format!("KUBECONFIG={}", kubeconfig.display()),
            format!(
                "PATH={}:/usr/bin:/bin",
                built("oarlock")?.with_file_name("").display()
            ),
        ];
        this.tmux(&[
            "new-session",
            "-d",
            "-x",
            "140",
            "-y",
            "30",
            "env",
            &variables[0],
            &variables[1],
            "sh",
        ])?;
        Ok(this)
    }

    pub fn tmux(&self, args: &[&str]) -> Result<String> {
        let mut command = Command::new(tools::TMUX.main()?);
        command
            .args(["-u", "-f", "/dev/null", "-S"])
            .arg(self.socket_folder.path().join("socket"));
        run(command.args(args).env("LC_ALL", "C.UTF-8"))
    }

    /// Each is the name of a key, or else text.
    pub fn press(&self, keys: &[&str]) -> Result<()> {
        self.tmux(&[&["send-keys"], keys].concat()).map(drop)
    }

    pub fn screen(&self) -> Result<String> {
        self.tmux(&["capture-pane", "-p", "-J"])
    }

    /// Waits until the screen has all the `parts` and none of the `absent`.
    pub fn expect(&self, parts: &[&str], absent: &[&str]) -> Result<()> {
        until(&format!("{parts:?} without {absent:?}"), || {
            let screen = self.screen()?;
            let is_shown = |part: &&str| screen.contains(*part);
            ensure!(
                parts.iter().all(is_shown) && !absent.iter().any(is_shown),
                "the screen is:\n{screen}"
            );
            Ok(())
        })
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        _ = self.tmux(&["kill-server"]);
    }
}

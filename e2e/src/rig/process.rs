//! Starts, runs and finds processes.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal};

/// A child that logs to a file, and is killed when dropped.
pub struct Process {
    child: Child,
    pub log: PathBuf,
}

impl Process {
    pub fn start(command: &mut Command, log: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(log)?;
        let child = command
            .stdin(Stdio::null())
            .stdout(file.try_clone()?)
            .stderr(file)
            .spawn();
        Ok(Self {
            child: child
                .with_context(|| format!("cannot start {}", command.get_program().display()))?,
            log: log.into(),
        })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// A figure of `/proc/PID/status`, such as `VmRSS:`.
    pub fn kibibytes(&self, field: &str) -> Result<u32> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id()))?;
        let figure = status.lines().find_map(|line| line.strip_prefix(field));
        let figure = figure.with_context(|| format!("the process has no {field} figure"))?;
        Ok(figure.trim_end_matches("kB").trim().parse()?)
    }

    pub fn descriptors(&self) -> Result<u32> {
        let open = fs::read_dir(format!("/proc/{}/fd", self.id()))?;
        Ok(open.count().try_into()?)
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(rustix::process::kill_process(
            Pid::from_child(&self.child),
            signal,
        )?)
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().is_ok_and(|status| status.is_some())
    }

    pub fn exit(&mut self) -> Result<ExitStatus> {
        super::until("the process to exit", || {
            self.child.try_wait()?.context("it is still running")
        })
    }

    /// Stops it as the kubelet would.
    pub fn terminate(mut self) -> Result<()> {
        self.signal(Signal::TERM)?;
        let status = self.exit()?;
        ensure!(
            status.success(),
            "it ended with {status}:\n{}",
            tail(&self.log, 10)
        );
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

pub fn tail(log: &Path, lines: usize) -> String {
    let text = String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into_owned();
    let all: Vec<_> = text
        .lines()
        .map(|line| &line[..line.floor_char_boundary(400)])
        .collect();
    all[all.len().saturating_sub(lines)..].join("\n")
}

/// Runs a command to its end and returns its standard output.
pub fn run(command: &mut Command) -> Result<String> {
    run_with(command, "")
}

pub fn run_with(command: &mut Command, input: &str) -> Result<String> {
    let Outcome {
        code,
        stdout,
        stderr,
    } = outcome(command, input)?;
    ensure!(
        code == Some(0),
        "{command:?} ended with {code:?}:\n{stdout}{stderr}"
    );
    Ok(stdout)
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn outcome(command: &mut Command, input: &str) -> Result<Outcome> {
    let child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn();
    let mut child =
        child.with_context(|| format!("cannot start {}", command.get_program().display()))?;
    _ = child
        .stdin
        .take()
        .map(|mut stdin| stdin.write_all(input.as_bytes()));
    let (output, text) = (child.wait_with_output()?, |bytes: &[u8]| {
        String::from_utf8_lossy(bytes).into()
    });
    Ok(Outcome {
        code: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    })
}

impl Outcome {
    /// Fails unless it ended with this code and printed all these parts.
    pub fn expect(self, code: i32, parts: &[&str]) -> Result<Self> {
        let printed = |part: &&str| self.stdout.contains(part) || self.stderr.contains(part);
        ensure!(
            self.code == Some(code) && parts.iter().all(printed),
            "expected {code} and {parts:?}, and got {:?}:\n{}{}",
            self.code,
            self.stdout,
            self.stderr
        );
        Ok(self)
    }
}

/// The PIDs of the processes whose command line or environment has this text.
pub fn pids_with(text: &str) -> Vec<u32> {
    let all = fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    all.filter(|pid| {
        let read = |file| {
            String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default())
                .replace('\0', " ")
        };
        let line = read("cmdline") + &read("environ");
        !line.contains("keeper-exec") && line.contains(text)
    })
    .collect()
}

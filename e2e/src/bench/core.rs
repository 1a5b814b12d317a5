//! The product's own core, in a process of its own and on a clock that the benchmark moves.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use anyhow::{Context, Result};
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::rig::built;

#[derive(Deserialize)]
pub struct Answer {
    pub now: Timestamp,
    /// Each pod with its node and the note of its GPUs.
    pub bound: Vec<(String, String, BTreeMap<String, String>)>,
    pub evicted: Vec<String>,
    pub expected: Vec<(String, Timestamp)>,
}

pub struct Core {
    process: Child,
    commands: BufWriter<ChildStdin>,
    answers: BufReader<ChildStdout>,
}

impl Core {
    pub fn start() -> Result<Self> {
        let mut process = Command::new(built("oarlock")?)
            .arg("replay-trace")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        Ok(Self {
            commands: BufWriter::new(process.stdin.take().context("no input")?),
            answers: BufReader::new(process.stdout.take().context("no output")?),
            process,
        })
    }

    pub fn send(&mut self, command: &str, value: &Value) -> Result<()> {
        Ok(writeln!(self.commands, "{{\"{command}\":{value}}}")?)
    }

    /// It stops early after an eviction, and before the clock moves on from a Binding.
    pub fn run_until(&mut self, second: i64) -> Result<Answer> {
        self.send("until", &json!(Timestamp::from_second(second)?))?;
        self.commands.flush()?;
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        serde_json::from_str(&line).context("the replay gave no answer")
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

//! Drives the product's own index and planner, with no API server.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::Command;

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use super::fleet;
use crate::rig::built;
use crate::rig::kube::text;
use crate::rig::process::run;

pub struct Script(std::io::BufWriter<tempfile::NamedTempFile>);

#[derive(Deserialize)]
pub struct Answer {
    /// Each pod that fits, with its node and its GPUs.
    pub places: Vec<(String, String, BTreeMap<String, String>)>,
    /// The pods that must go first.
    #[serde(default)]
    pub victims: Vec<String>,
    pub nanos: f64,
}

impl Script {
    pub fn new() -> Result<Self> {
        Ok(Self(std::io::BufWriter::new(
            tempfile::NamedTempFile::new()?
        )))
    }

    pub fn add(&mut self, command: &str, value: &Value) -> Result<()> {
        Ok(writeln!(self.0, "{{\"{command}\":{value}}}")?)
    }

    /// Nodes of eight GPUs, each with what its agent would publish.
    pub fn add_fleet(&mut self, nodes: impl Iterator<Item = Value>) -> Result<()> {
        // Filling in the name is many times faster than making each object anew.
        let devices = fleet::devices("NODENAME", 8, false).to_string();
        let parts: Vec<&str> = devices.split("NODENAME").collect();
        for node in nodes {
            self.add("node", &node)?;
            let devices = parts.join(text(&node["metadata"]["name"]));
            writeln!(self.0, "{{\"devices\":{devices}}}")?;
        }
        Ok(())
    }

    pub fn plan(&mut self, pods: Vec<Value>) -> Result<()> {
        self.add_pods("plan", pods)
    }

    /// Pods that are on their nodes already.
    pub fn place(&mut self, pods: Vec<Value>) -> Result<()> {
        self.add_pods("pods", pods)
    }

    fn add_pods(&mut self, command: &str, mut pods: Vec<Value>) -> Result<()> {
        for pod in &mut pods {
            pod["metadata"]["uid"] = pod["metadata"]["name"].clone();
        }
        self.add(command, &Value::Array(pods))
    }

    /// An answer for each plan, from a new process each time.
    pub fn run(&mut self) -> Result<Vec<Answer>> {
        self.0.flush()?;
        let answers = run(Command::new(built("oarlock")?)
            .arg("replay")
            .arg(self.0.get_ref().path()))?;
        Ok(answers
            .lines()
            .map(serde_json::from_str)
            .collect::<Result<_, _>>()?)
    }
}

#[allow(clippy::cast_precision_loss, reason = "small counts")]
pub fn mean_micros(answers: &[Answer]) -> f64 {
    answers.iter().map(|answer| answer.nanos).sum::<f64>() / 1000.0 / answers.len() as f64
}

//! Drives the product's own index and planner, with no API server.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::Command;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::rig::built;
use crate::rig::process::run;

pub struct Script(std::io::BufWriter<tempfile::NamedTempFile>);

#[derive(Deserialize)]
pub struct Answer {
    /// Each pod that fits, with its node and its GPUs.
    pub places: Vec<(String, String, BTreeMap<String, String>)>,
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

    pub fn plan(&mut self, mut pods: Vec<Value>) -> Result<()> {
        for pod in &mut pods {
            pod["metadata"]["uid"] = pod["metadata"]["name"].clone();
        }
        self.add("plan", &json!(pods))
    }

    /// An answer for each plan.
    pub fn run(mut self) -> Result<Vec<Answer>> {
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

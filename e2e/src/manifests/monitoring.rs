//! The alert rules and the dashboard.

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::Programs;
use super::objects::{read_one, read_text, text};
use crate::rig::kube::items;
use crate::rig::process::run;
use crate::rig::source;

pub const RULES: &str = "config/monitoring/rules.yaml";
pub const DASHBOARD: &str = "config/monitoring/dashboard.json";
const TESTS: &str = "config/monitoring/rules.test.yaml";
const PAGE: &str = "docs/reference/alerts.md";

fn rules() -> Result<Vec<Value>> {
    Ok(items(&read_one(RULES)?["groups"])
        .iter()
        .flat_map(|group| items(&group["rules"]))
        .cloned()
        .collect())
}

/// Every query of the rules and the panels, as Prometheus would get it with all nodes chosen.
pub fn expressions() -> Result<Vec<String>> {
    let dashboard: Value = serde_json::from_str(&read_text(DASHBOARD)?)?;
    let targets = items(&dashboard["panels"])
        .iter()
        .flat_map(|panel| items(&panel["targets"]));
    let fill = |query| {
        Ok(text(query, "/expr")?
            .replace("$__rate_interval", "5m")
            .replace("$node", ".*"))
    };
    rules()?.iter().chain(targets).map(fill).collect()
}

pub fn rules_pass(programs: &Programs) -> Result<()> {
    run(Command::new(&programs.promtool)
        .args(["check", "rules"])
        .arg(source(RULES)))?;
    run(Command::new(&programs.promtool)
        .args(["test", "rules"])
        .arg(source(TESTS)))
    .map(drop)
}

pub fn alerts_are_covered(_: &Programs) -> Result<()> {
    let (tests, page) = (read_one(TESTS)?, read_text(PAGE)?);
    let cases: Vec<_> = items(&tests["tests"])
        .iter()
        .flat_map(|test| items(&test["alert_rule_test"]))
        .collect();
    for rule in rules()? {
        let alert = text(&rule, "/alert")?;
        for (quiet, state) in [(true, "quiet"), (false, "firing")] {
            let shows = |case: &&Value| {
                case["alertname"] == alert && items(&case["exp_alerts"]).is_empty() == quiet
            };
            ensure!(cases.iter().any(shows), "{TESTS} never has {alert} {state}");
        }
        let row = format!("| `{alert}` | {} |", text(&rule, "/labels/severity")?);
        ensure!(
            page.contains(&row),
            "{PAGE} has no row that starts with {row}"
        );
    }
    Ok(())
}

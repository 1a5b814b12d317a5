//! The Spark operator with its Volcano backend, and the driver, which makes the executors one at a time.

use anyhow::Result;
use serde_json::json;

use super::{Round, VOLCANO_ANNOTATION, number};
use crate::rig::kube::Kind;

/// A heap of `1g`, with Spark's least overhead.
const MEMORY: &str = "1408Mi";

pub fn sync(round: &Round) -> Result<()> {
    let (spec, name) = (&round.object["spec"], round.name());
    let group = format!("spark-{name}-pg");
    round.ensure_volcano_group(
        &group,
        &round.object,
        &json!({"minMember": 1, "minResources": spec["batchSchedulerOptions"]["resources"]}),
    )?;
    let pod = |role: &str| {
        let mut limits = json!({"cpu": spec[role]["cores"], "memory": MEMORY});
        if let Some(gpu) = spec[role]["gpu"]["name"].as_str() {
            limits[gpu] = spec[role]["gpu"]["quantity"].clone();
        }
        let container =
            json!({"name": role, "image": spec["image"], "resources": {"limits": limits}});
        json!({
            "metadata": {"labels": {"spark-role": role, "sparkoperator.k8s.io/app-name": name}, "annotations": {VOLCANO_ANNOTATION: group}},
            "spec": {"schedulerName": spec["batchScheduler"], "restartPolicy": "Never", "nodeSelector": spec["nodeSelector"], "containers": [container]},
        })
    };
    let driver = format!("{name}-driver");
    round.ensure(Kind::Pod, &driver, &round.object, pod("driver"))?;
    let Some(driver) = round
        .pod(&driver)
        .filter(|driver| driver["status"]["phase"] == "Running")
    else {
        return Ok(());
    };
    let mut names =
        (1..=number(&spec["executor"]["instances"], 1)).map(|id| format!("{name}-exec-{id}"));
    names
        .find(|name| round.pod(name).is_none())
        .map_or(Ok(()), |next| {
            round.ensure(Kind::Pod, &next, driver, pod("executor"))
        })
}

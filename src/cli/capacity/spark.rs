//! A SparkApplication has no pod template. Its pods follow from Spark's own settings.

use serde_json::{Value, json};

use super::fields;
use crate::api::names::annotation;
use crate::cli::manifest::Document;

const MIB: u64 = 1 << 20;
const LEAST_OVERHEAD: u64 = 384 * MIB;

/// The application with the spec of a JobSet that has the same pods.
pub fn as_job_set(application: &Document) -> Result<Document, String> {
    check_types(&application.value)?;
    let spec = &application.value["spec"];
    let executors = if spec["dynamicAllocation"]["enabled"] == true {
        let counts = [
            &spec["executor"]["instances"],
            &spec["dynamicAllocation"]["initialExecutors"],
            &spec["dynamicAllocation"]["minExecutors"],
        ];
        counts
            .into_iter()
            .filter_map(Value::as_u64)
            .max()
            .unwrap_or(0)
    } else {
        spec["executor"]["instances"].as_u64().unwrap_or(1)
    };
    let sets_sizes = |key: &&String| {
        ["memory", "cores", "instances"]
            .iter()
            .any(|part| key.contains(part))
            && (key.starts_with("spark.driver.") || key.starts_with("spark.executor."))
    };
    if let Some(key) = spec["sparkConf"]
        .as_object()
        .into_iter()
        .flat_map(serde_json::Map::keys)
        .find(sets_sizes)
    {
        return Err(format!(
            "its sparkConf has {key}, and only the driver's and the executor's own fields are read"
        ));
    }
    let mut jobs = Vec::new();
    for (role, count) in [("driver", 1), ("executor", executors)] {
        let job = json!({"parallelism": count, "template": template(spec, &spec[role])?});
        jobs.push(json!({"name": role, "template": {"spec": job}}));
    }
    let mut document = application.clone();
    document.value["spec"] = json!({"replicatedJobs": jobs});
    Ok(document)
}

fn check_types(application: &Value) -> Result<(), String> {
    let counts = [
        "spec.executor.instances",
        "spec.dynamicAllocation.initialExecutors",
        "spec.dynamicAllocation.minExecutors",
    ];
    let sizes = [
        "spec.driver.memory",
        "spec.driver.memoryOverhead",
        "spec.executor.memory",
        "spec.executor.memoryOverhead",
    ];
    fields::check::<u32>(application, &counts)?;
    fields::check::<String>(application, &sizes)?;
    fields::check::<bool>(application, &["spec.dynamicAllocation.enabled"])
}

fn template(spec: &Value, role: &Value) -> Result<Value, String> {
    let heap = bytes(role["memory"].as_str().unwrap_or("1g"))?;
    let usual_percent = if ["Python", "R"].contains(&spec["type"].as_str().unwrap_or_default()) {
        40
    } else {
        10
    };
    let overhead = match role["memoryOverhead"].as_str() {
        Some(text) => bytes(text)?,
        None if spec["memoryOverheadFactor"].is_null() => {
            ((heap / MIB).saturating_mul(usual_percent) / 100)
                .saturating_mul(MIB)
                .max(LEAST_OVERHEAD)
        }
        None => {
            return Err("it has a memoryOverheadFactor: give each role's memoryOverhead".into());
        }
    };
    let either = |field: &str| role.get(field).unwrap_or(&spec[field]).clone();
    let cpu = role
        .get("coreRequest")
        .or(role.get("cores"))
        .cloned()
        .unwrap_or(json!(1));
    let mut resources =
        json!({"requests": {"cpu": cpu, "memory": heap.saturating_add(overhead).to_string()}});
    if let Some(gpu) = role["gpu"]["name"].as_str() {
        resources["limits"] = json!({gpu: role["gpu"]["quantity"]});
    }
    let mut pod = json!({"nodeSelector": either("nodeSelector"), "tolerations": role["tolerations"], "affinity": role["affinity"]});
    pod["containers"] = json!([{"name": "spark", "image": "spark", "resources": resources}]);
    // Only a batch scheduler makes its pods a gang.
    let annotations = if spec["batchScheduler"].is_string() {
        json!({annotation::MIN_MEMBER: "all"})
    } else {
        json!({})
    };
    Ok(json!({"metadata": {"annotations": annotations}, "spec": pod}))
}

/// Spark's sizes are binary, and in MiB where they have no unit.
fn bytes(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_lowercase();
    let (number, unit) = lower.split_at(
        lower
            .find(|c: char| !c.is_ascii_digit())
            .unwrap_or(lower.len()),
    );
    let shift = match unit {
        "b" => Some(0),
        "k" | "kb" => Some(10),
        "" | "m" | "mb" => Some(20),
        "g" | "gb" => Some(30),
        "t" | "tb" => Some(40),
        _ => None,
    };
    let size = number
        .parse::<u64>()
        .ok()
        .zip(shift)
        .and_then(|(number, shift)| number.checked_mul(1 << shift));
    size.ok_or_else(|| format!("{text:?} is not one of Spark's sizes, such as 512m or 4g"))
}

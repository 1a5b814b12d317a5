//! A Kubeflow TrainJob has no pod template. Its JobSet is its runtime's, with the TrainJob's changes.

use kube::Client;
use serde_json::{Value, json};

use super::fields;
use crate::cli::manifest::Document;
use crate::client::call;

const API: &str = "trainer.kubeflow.org/v1alpha1";
const STEP: &str = "trainer.kubeflow.org/trainjob-ancestor-step";

/// The TrainJob with the spec of its JobSet. The runtime is one of the `documents`, or else the cluster's.
pub async fn as_job_set(
    job: &Document,
    namespace: &str,
    documents: &[Document],
    client: &Client,
) -> Result<Document, String> {
    let reference = &job.value["spec"]["runtimeRef"];
    let name = reference["name"].as_str().ok_or("it names no runtime")?;
    let kind = reference["kind"]
        .as_str()
        .unwrap_or("ClusterTrainingRuntime");
    let runtime = if let Some(own) = documents
        .iter()
        .find(|own| own.kind() == kind && own.name() == name)
    {
        own.value.clone()
    } else {
        let collection = if kind == "TrainingRuntime" {
            format!("namespaces/{namespace}/trainingruntimes")
        } else {
            "clustertrainingruntimes".into()
        };
        let unknown = |error: &dyn std::fmt::Display| {
            format!(
                "its {kind} {name} is not in the file, and cannot be read from the cluster: {error}"
            )
        };
        let request = kube::core::Request::new(format!("/apis/{API}/{collection}"))
            .get(name, &kube::api::GetParams::default());
        call(client.request(request.map_err(|error| unknown(&error))?))
            .await
            .map_err(|error| unknown(&error))?
    };
    fields::check::<u32>(&job.value, &["spec.trainer.numNodes"])?;
    fields::check::<u32>(&runtime, &["spec.mlPolicy.numNodes"])?;
    fields::check::<bool>(&runtime, &["spec.mlPolicy.mpi.runLauncherAsNode"])?;
    let mut set = job_set(&job.value["spec"], &runtime["spec"]);
    merge(
        &mut set,
        &json!({"kind": "TrainJob", "metadata": {"name": job.name(), "namespace": namespace}}),
    );
    let mut document = job.clone();
    document.value = set;
    Ok(document)
}

fn job_set(job: &Value, runtime: &Value) -> Value {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let one_job = |name: &Value, spec: Value| json!({"spec": {"replicatedJobs": [{"name": name, "template": {"spec": spec}}]}});
    let mut set = runtime["template"].clone();

    // Trainer 2.2 has the patches, and earlier releases the overrides.
    for patch in list(&job["runtimePatches"]) {
        merge(&mut set, &patch["trainingRuntimeSpec"]["template"]);
    }
    for change in list(&job["podTemplateOverrides"]) {
        for target in list(&change["targetJobs"]) {
            let template = json!({"metadata": change["metadata"], "spec": change["spec"]});
            merge(
                &mut set,
                &one_job(&target["name"], json!({"template": template})),
            );
        }
    }

    let nodes = job["trainer"]["numNodes"]
        .as_u64()
        .or(runtime["mlPolicy"]["numNodes"].as_u64())
        .unwrap_or(1);
    let launcher_is_a_node = runtime["mlPolicy"]["mpi"]["runLauncherAsNode"] == true;
    let container = json!({"name": "node", "resources": job["trainer"]["resourcesPerNode"]});
    for own in list(&set["spec"]["replicatedJobs"]) {
        let is_trainer = own["template"]["metadata"]["labels"][STEP] == "trainer";
        let is_launcher = own["name"] == "launcher";
        if own["name"] == "node" || (is_trainer && !is_launcher) {
            let count = nodes.saturating_sub(launcher_is_a_node.into()).max(1);
            merge(
                &mut set,
                &one_job(
                    &own["name"],
                    json!({"parallelism": count, "completions": count}),
                ),
            );
        } else if !(is_launcher && launcher_is_a_node) {
            continue;
        }
        merge(
            &mut set,
            &one_job(
                &own["name"],
                json!({"template": {"spec": {"containers": [container]}}}),
            ),
        );
    }
    set
}

/// A strategic merge, as far as these patches need one: the items of a list are matched by their names.
fn merge(into: &mut Value, patch: &Value) {
    match (into, patch) {
        (_, Value::Null) => {}
        (Value::Object(fields), Value::Object(changes)) => {
            for (name, change) in changes.iter().filter(|(_, change)| !change.is_null()) {
                merge(fields.entry(name).or_insert(Value::Null), change);
            }
        }
        (Value::Array(items), Value::Array(changes))
            if changes.iter().all(|change| change["name"].is_string()) =>
        {
            for change in changes {
                match items.iter_mut().find(|item| item["name"] == change["name"]) {
                    Some(item) => merge(item, change),
                    None => items.push(change.clone()),
                }
            }
        }
        (into, patch) => into.clone_from(patch),
    }
}

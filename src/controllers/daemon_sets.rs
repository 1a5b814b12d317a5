//! The agent's and the keeper's DaemonSets. An OLM bundle cannot hold one, so the operator applies them.

use std::path::PathBuf;

use anyhow::Context;
use futures::StreamExt;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::RETRY;
use crate::api::names::MANAGER;
use crate::api::workload;
use crate::client::call;
use crate::client::watch::{self, Change};
use crate::model::constraints::Labels;

const DEPLOYMENT: &str = "oarlock-operator";
/// Its keys become the environment of all three processes.
const SETTINGS: &str = "oarlock-settings";

pub struct Settings {
    pub namespace: String,
    /// The operator's own, when absent.
    pub image: Option<String>,
    pub selector: Labels,
    pub kubelet_dir: PathBuf,
    pub state_dir: PathBuf,
}

/// Applies both, and again whenever one is edited or deleted.
pub async fn run(client: Client, settings: Settings) {
    let api: Api<DaemonSet> = Api::namespaced(client.clone(), &settings.namespace);
    let sets = loop {
        match render(&client, &settings).await {
            Ok(sets) => break sets,
            Err(error) => tracing::warn!("cannot describe the DaemonSets: {error:#}"),
        }
        tokio::time::sleep(RETRY).await;
    };
    let mut generations = std::collections::HashMap::new();
    let mut changes = std::pin::pin!(watch::changes::<DaemonSet>(Api::namespaced(client, &settings.namespace), None));
    while let Some(change) = changes.next().await {
        for (name, set) in &sets {
            let due = match &change {
                Change::Apply(seen) if seen.metadata.name.as_deref() == Some(name) => {
                    generations.get(name).is_some_and(|applied| *applied < seen.metadata.generation)
                }
                Change::Apply(_) => false,
                Change::Delete(key) => key.name == *name,
                Change::Synced => true,
            };
            if !due {
                continue;
            }
            let applied = loop {
                match call(api.patch(name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(set))).await {
                    Ok(applied) => break applied,
                    Err(error) => tracing::warn!("cannot apply the DaemonSet {name}: {error}"),
                }
                tokio::time::sleep(RETRY).await;
            };
            generations.insert(*name, applied.metadata.generation);
        }
    }
}

async fn render(client: &Client, settings: &Settings) -> anyhow::Result<[(&'static str, Value); 2]> {
    let operator = call(Api::<Deployment>::namespaced(client.clone(), &settings.namespace).get_opt(DEPLOYMENT)).await?;
    let own = operator.as_ref().and_then(|operator| operator.spec.template.spec.as_ref());
    let image = settings.image.clone().or_else(|| own?.containers.first()?.image.clone()).with_context(|| {
        format!(
            "there is no Deployment {DEPLOYMENT} to take the image from: pass --image, or --manage-daemonsets=false"
        )
    })?;
    // They have no owner: replacing the Deployment must not stop the daemons under running pods.
    Ok([("oarlock-agent", agent(settings)), ("oarlock-keeper", keeper(settings))].map(|(name, mut spec)| {
        let labels = json!({"app.kubernetes.io/name": "oarlock", "app.kubernetes.io/component": name.trim_start_matches("oarlock-")});
        spec["selector"] = json!({"matchLabels": labels});
        spec["template"]["metadata"] = json!({"labels": labels});
        let pod = &mut spec["template"]["spec"];
        pod["nodeSelector"] = json!(settings.selector);
        pod["tolerations"] = json!([{"operator": "Exists"}]);
        pod["priorityClassName"] = json!("system-node-critical");
        pod["imagePullSecrets"] = json!(own.and_then(|own| own.image_pull_secrets.clone()).unwrap_or_default());
        let container = &mut pod["containers"][0];
        container["image"] = json!(image);
        container["envFrom"] = json!([{"configMapRef": {"name": SETTINGS, "optional": true}}]);
        container["securityContext"] = json!({"privileged": true, "runAsUser": 0, "runAsGroup": 0});
        container["resources"] = json!({"requests": {"cpu": "10m", "memory": "32Mi"}});
        let metadata = json!({"name": name, "labels": labels});
        (name, json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec}))
    }))
}

/// Volumes and their mounts, from name, host path, container path and propagation.
fn host_paths(paths: &[(&str, Value, Value, &str)]) -> (Vec<Value>, Vec<Value>) {
    let pair = |(name, host, inside, propagation): &(&str, Value, Value, &str)| {
        let volume = json!({"name": name, "hostPath": {"path": host, "type": "DirectoryOrCreate"}});
        (volume, json!({"name": name, "mountPath": inside, "mountPropagation": propagation}))
    };
    paths.iter().map(pair).unzip()
}

fn agent(settings: &Settings) -> Value {
    let same = |name, path: Value, propagation| (name, path.clone(), path, propagation);
    let (volumes, mounts) = host_paths(&[
        ("host", json!("/"), json!("/host"), "HostToContainer"),
        // A privileged container's own /dev is a copy, which would miss a driver that comes later.
        same("dev", json!("/dev"), "None"),
        same("device-plugins", json!(settings.kubelet_dir.join("device-plugins")), "None"),
        same("pod-resources", json!(settings.kubelet_dir.join("pod-resources")), "None"),
        same("cdi", json!("/var/run/cdi"), "None"),
        // The kubelet and the keeper must see the tmpfs of each MPS daemon.
        same("state", json!(settings.state_dir), "Bidirectional"),
    ]);
    let probe = |path| json!({"httpGet": {"path": path, "port": "metrics"}, "periodSeconds": 5, "failureThreshold": 6, "timeoutSeconds": 5});
    let container = json!({
        "name": "agent",
        "args": [
            "agent",
            "--host-root=/host",
            "--metrics-addr=[::]:8080",
            "--mount-shm=true",
            format!("--kubelet-dir={}", settings.kubelet_dir.display()),
            format!("--state-dir={}", settings.state_dir.display()),
            format!("--leave-unless-labelled={}", workload::format_pairs(&settings.selector)),
        ],
        "env": [{"name": "OARLOCK_NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
        "ports": [{"name": "metrics", "containerPort": 8080}],
        "livenessProbe": probe("/healthz"),
        "readinessProbe": probe("/readyz"),
        "terminationMessagePath": "/termination-log",
        "volumeMounts": mounts,
    });
    json!({
        // No surge: an old plugin that exits after its successor registered takes the successor with it.
        "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": "10%"}},
        "template": {"spec": {"serviceAccountName": "oarlock-agent", "containers": [container], "volumes": volumes}},
    })
}

fn keeper(settings: &Settings) -> Value {
    let (volumes, mounts) = host_paths(&[
        ("host", json!("/"), json!("/host"), "HostToContainer"),
        ("state", json!(settings.state_dir), json!(settings.state_dir), "HostToContainer"),
    ]);
    let args =
        ["keeper", "--host-root=/host", &format!("--state-dir={}", settings.state_dir.display())].map(String::from);
    json!({
        // Replacing a keeper stops its daemons, under the workloads that use them.
        "updateStrategy": {"type": "OnDelete"},
        "template": {"spec": {
            "serviceAccountName": "oarlock-keeper",
            "automountServiceAccountToken": false,
            "hostNetwork": true,
            "hostPID": true,
            "containers": [{"name": "keeper", "args": args, "volumeMounts": mounts}],
            "volumes": volumes,
        }},
    })
}

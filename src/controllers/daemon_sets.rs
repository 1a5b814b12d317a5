//! The agent's and the keeper's DaemonSets. An OLM bundle cannot hold one, so the operator applies them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context as _;
use futures::StreamExt;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::core::v1::Toleration;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::{Context, RETRY, keepers};
use crate::api::key::digest;
use crate::api::names::{MANAGER, annotation, object};
use crate::api::workload;
use crate::client::call;
use crate::client::watch::{self, Change};
use crate::model::constraints::Labels;

#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub struct Options {
    /// The DaemonSets' image. By default the operator's own.
    #[arg(long, env = "OARLOCK_IMAGE")]
    image: Option<String>,
    /// The labels of the nodes that get an agent, as key=value with commas. Empty is every node.
    #[arg(long, env = "OARLOCK_AGENT_NODE_SELECTOR", default_value = "oarlock.dev/agent=true", value_parser = selector)]
    pub agent_node_selector: Labels,
    /// The agents' and the keepers' tolerations, as a JSON list.
    #[arg(long, env = "OARLOCK_AGENT_TOLERATIONS", default_value = r#"[{"operator":"Exists"}]"#, value_parser = tolerations)]
    agent_tolerations: Value,
    /// The runtime class of their pods.
    #[arg(long, env = "OARLOCK_RUNTIME_CLASS")]
    runtime_class: Option<String>,
    /// The kubelet's root folder on the nodes.
    #[arg(long, env = "OARLOCK_KUBELET_DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// Oarlock's state folder on the nodes.
    #[arg(long, env = "OARLOCK_STATE_DIR", default_value = "/var/lib/oarlock")]
    state_dir: PathBuf,
}

fn selector(text: &str) -> Result<Labels, String> {
    let pair = |item: &String| {
        item.split_once('=')
            .map(|(key, value)| (key.trim().into(), value.trim().into()))
            .ok_or(format!("{item:?} is not key=value"))
    };
    workload::comma_list(text).iter().map(pair).collect()
}

fn tolerations(text: &str) -> serde_json::Result<Value> {
    serde_json::to_value(serde_json::from_str::<Vec<Toleration>>(text)?)
}

pub struct Settings {
    pub namespace: String,
    pub options: Options,
    /// The variables that the agent and the keeper will get from the ConfigMap, as this process got them. A change
    /// to them replaces the pods.
    pub environments: [Vec<String>; 2],
}

/// Applies both, and again whenever one is edited or deleted.
pub async fn run(context: Arc<Context>, settings: Settings) {
    let sets = loop {
        match render(&context.client, &settings).await {
            Ok(sets) => break sets,
            Err(error) => tracing::warn!("cannot describe the DaemonSets: {error:#}"),
        }
        tokio::time::sleep(RETRY).await;
    };
    tokio::join!(
        keep_applied(&context.client, &settings.namespace, &sets),
        keepers::upgrade(&context, &settings.namespace)
    );
}

async fn keep_applied(client: &Client, namespace: &str, sets: &[(&'static str, Value); 2]) {
    let (api, mut generations) = (
        Api::<DaemonSet>::namespaced(client.clone(), namespace),
        HashMap::new(),
    );
    let mut changes = std::pin::pin!(watch::changes::<DaemonSet>(
        Api::namespaced(client.clone(), namespace),
        None
    ));
    while let Some(change) = changes.next().await {
        for (name, set) in sets {
            let due = match &change {
                Change::Apply(seen) if seen.metadata.name.as_deref() == Some(name) => generations
                    .get(name)
                    .is_some_and(|applied| *applied < seen.metadata.generation),
                Change::Apply(_) => false,
                Change::Delete(key) => key.name == *name,
                Change::Synced => true,
            };
            if !due {
                continue;
            }
            let applied = loop {
                match call(api.patch(
                    name,
                    &PatchParams::apply(MANAGER).force(),
                    &Patch::Apply(set),
                ))
                .await
                {
                    Ok(applied) => break applied,
                    Err(error) => tracing::warn!("cannot apply the DaemonSet {name}: {error}"),
                }
                tokio::time::sleep(RETRY).await;
            };
            generations.insert(*name, applied.metadata.generation);
        }
    }
}

async fn render(
    client: &Client,
    settings: &Settings,
) -> anyhow::Result<[(&'static str, Value); 2]> {
    let (options, [of_agent, of_keeper]) = (&settings.options, &settings.environments);
    let operator = call(
        Api::<Deployment>::namespaced(client.clone(), &settings.namespace)
            .get_opt(object::OPERATOR),
    )
    .await?;
    let own = operator
        .as_ref()
        .and_then(|operator| operator.spec.template.spec.as_ref());
    let image = options.image.clone().or_else(|| own?.containers.first()?.image.clone()).with_context(|| {
        format!(
            "there is no Deployment {} to take the image from: pass --image, or --manage-daemonsets=false",
            object::OPERATOR
        )
    })?;
    // They have no owner: replacing the Deployment must not stop the daemons under running pods.
    Ok([(object::AGENT, agent(options), of_agent), (object::KEEPER, keeper(options), of_keeper)].map(|(name, mut spec, environment)| {
        let labels = json!({"app.kubernetes.io/name": "oarlock", "app.kubernetes.io/component": name.trim_start_matches("oarlock-")});
        spec["selector"] = json!({"matchLabels": labels});
        let pod = &mut spec["template"]["spec"];
        pod["runtimeClassName"] = json!(options.runtime_class.as_ref().filter(|name| !name.is_empty()));
        pod["priorityClassName"] = json!("system-node-critical");
        let container = &mut pod["containers"][0];
        container["image"] = json!(image);
        container["envFrom"] = json!([{"configMapRef": {"name": object::SETTINGS, "optional": true}}]);
        container["securityContext"] = json!({"privileged": true, "runAsUser": 0, "runAsGroup": 0});
        container["resources"] = json!({"requests": {"cpu": "10m", "memory": "32Mi"}});
        // What follows says only where the pods go and how they are pulled, which is no reason to replace a keeper.
        let revision = digest(&format!("{pod}{environment:?}"));
        pod["nodeSelector"] = json!(options.agent_node_selector);
        pod["tolerations"] = options.agent_tolerations.clone();
        pod["imagePullSecrets"] = json!(own.and_then(|own| own.image_pull_secrets.clone()).unwrap_or_default());
        pod["containers"][0]["imagePullPolicy"] = json!(own.and_then(|own| own.containers.first()?.image_pull_policy.clone()));
        spec["template"]["metadata"] = json!({"labels": labels, "annotations": {annotation::REVISION: revision}});
        let metadata = json!({"name": name, "labels": labels});
        (name, json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec}))
    }))
}

/// Volumes and their mounts, from name, host path, container path and propagation.
fn host_paths(paths: &[(&str, Value, Value, &str)]) -> (Vec<Value>, Vec<Value>) {
    let pair = |(name, host, inside, propagation): &(&str, Value, Value, &str)| {
        let volume = json!({"name": name, "hostPath": {"path": host, "type": "DirectoryOrCreate"}});
        (
            volume,
            json!({"name": name, "mountPath": inside, "mountPropagation": propagation}),
        )
    };
    paths.iter().map(pair).unzip()
}

fn agent(settings: &Options) -> Value {
    let same = |name, path: Value, propagation| (name, path.clone(), path, propagation);
    let (volumes, mounts) = host_paths(&[
        ("host", json!("/"), json!("/host"), "HostToContainer"),
        // A privileged container's own /dev is a copy, which would miss a driver that comes later.
        same("dev", json!("/dev"), "None"),
        same(
            "device-plugins",
            json!(settings.kubelet_dir.join("device-plugins")),
            "None",
        ),
        same(
            "pod-resources",
            json!(settings.kubelet_dir.join("pod-resources")),
            "None",
        ),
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
            format!("--leave-unless-labelled={}", workload::format_pairs(&settings.agent_node_selector)),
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

fn keeper(settings: &Options) -> Value {
    let (volumes, mounts) = host_paths(&[
        ("host", json!("/"), json!("/host"), "HostToContainer"),
        (
            "state",
            json!(settings.state_dir),
            json!(settings.state_dir),
            "HostToContainer",
        ),
    ]);
    let args = [
        "keeper",
        "--host-root=/host",
        &format!("--state-dir={}", settings.state_dir.display()),
    ]
    .map(String::from);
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

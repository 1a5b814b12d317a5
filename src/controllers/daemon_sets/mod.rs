//! The agent's and the keeper's DaemonSets. An OLM bundle cannot hold one, so the operator applies them.

mod manifests;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::core::v1::Toleration;
use kube::{Api, Client};

use self::manifests::Manifests;
use super::{Context, keepers};
use crate::api::names::object;
use crate::api::workload;
use crate::client::request;
use crate::client::watch::{self, Change};
use crate::model::Labels;
use crate::timers;

/// Under this name clap takes the list as one value.
type Tolerations = Vec<Toleration>;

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
    agent_tolerations: Tolerations,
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

fn tolerations(text: &str) -> serde_json::Result<Tolerations> {
    serde_json::from_str(text)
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
        tokio::time::sleep(timers::RECONCILE_RETRY.get()).await;
    };
    tokio::join!(
        keep_applied(&context.client, &settings.namespace, &sets),
        keepers::upgrade(&context, &settings.namespace)
    );
}

async fn keep_applied(client: &Client, namespace: &str, sets: &[(&'static str, DaemonSet)]) {
    let api = Api::<DaemonSet>::namespaced(client.clone(), namespace);
    let mut generations = HashMap::new();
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
                match request::apply(&api, name, set).await {
                    Ok(applied) => break applied,
                    Err(error) => tracing::warn!("cannot apply the DaemonSet {name}: {error}"),
                }
                tokio::time::sleep(timers::RECONCILE_RETRY.get()).await;
            };
            generations.insert(*name, applied.metadata.generation);
        }
    }
}

async fn render(
    client: &Client,
    settings: &Settings,
) -> anyhow::Result<Vec<(&'static str, DaemonSet)>> {
    let options = &settings.options;
    let [of_agent, of_keeper] = &settings.environments;
    let operator = request::get_opt(
        &Api::<Deployment>::namespaced(client.clone(), &settings.namespace),
        object::OPERATOR,
    )
    .await?;
    let own = operator
        .as_ref()
        .and_then(|operator| operator.spec.template.spec.as_ref());
    let own_image = own.and_then(|pod| pod.containers.first()?.image.clone());
    let Some(image) = options.image.clone().or(own_image) else {
        anyhow::bail!(
            "there is no Deployment {} to take the image from: pass --image, or --manage-daemonsets=false",
            object::OPERATOR
        );
    };
    let manifests = Manifests {
        options,
        image: &image,
        operator: own,
    };
    Ok(vec![
        (object::AGENT, manifests.agent(of_agent)),
        (object::KEEPER, manifests.keeper(of_keeper)),
    ])
}

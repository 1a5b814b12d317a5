//! Puts the nodes back as they were: through their agents, or else through a pod that needs no API access.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Namespace, Pod, PodSpec};
use kube::api::{DeleteParams, ListParams, Patch};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::time::Instant;

use super::{Uninstall, done};
use crate::api::condition::{self, READY, Reason};
use crate::api::names::{annotation, object};
use crate::api::node_devices::{NodeDevices, NodeDevicesStatus};
use crate::api::sharing_policy::Strategy;
use crate::client::{request, watch};
use crate::timers;

const COMPONENT: &str = "app.kubernetes.io/component";
/// For the pods, when Oarlock's own namespace has gone.
pub const SPARE_NAMESPACE: &str = "oarlock-uninstall";

impl Uninstall {
    /// Returns the nodes that could not be put back, each with the cause.
    pub(super) async fn release_nodes(
        &self,
        nodes: &BTreeSet<String>,
    ) -> anyhow::Result<Vec<(String, String)>> {
        let (api, sets) = (
            Api::<NodeDevices>::all(self.client.clone()),
            self.own::<DaemonSet>(),
        );
        let leave = Patch::Merge(json!({"metadata": {"annotations": {annotation::LEAVE: "true"}}}));
        for name in nodes {
            done::<NodeDevices, _>("patch", request::patch_metadata(&api, name, &leave).await)?;
        }
        let mut unfinished = nodes.clone();
        let have_answered = async || {
            let mut silent = 0;
            for devices in self.all::<NodeDevices>().await? {
                let status = devices.status.as_ref().filter(|status| {
                    condition::find(&status.conditions, READY)
                        .is_some_and(|ready| ready.reason == Reason::Left.name())
                });
                silent += usize::from(status.is_none() && nodes.contains(&devices.name_any()));
                if status.is_some_and(|status| !keeps_daemons(status)) {
                    unfinished.remove(&devices.name_any());
                }
            }
            Ok(silent == 0)
        };
        super::wait(
            self.deadline
                .min(Instant::now() + timers::UNINSTALL_AGENT_DEADLINE.get()),
            have_answered,
        )
        .await?;

        // The keepers take their daemons with them.
        let agent = done::<DaemonSet, _>("get", request::get(&sets, object::AGENT).await)?
            .and_then(|set| set.spec.template.spec);
        for name in [object::AGENT, object::KEEPER] {
            done::<DaemonSet, _>(
                "delete",
                request::delete(&sets, name, &DeleteParams::background()).await,
            )?;
        }
        let lingering = self
            .await_pods(&self.namespace, "agent,keeper", self.halfway(), |_| false)
            .await?;
        let stuck: BTreeSet<String> = lingering
            .into_iter()
            .filter_map(|pod| pod.spec?.node_name)
            .collect();
        let mut failures = self.release_by_pod(&(&unfinished - &stuck), agent).await?;
        failures.extend(
            stuck
                .into_iter()
                .map(|node| (node, "its agent or its keeper has not stopped".into())),
        );
        Ok(failures)
    }

    /// Waits until the pods of these components are gone or `settled`, and returns those that are there.
    pub(super) async fn await_pods(
        &self,
        namespace: &str,
        components: &str,
        deadline: Instant,
        settled: fn(&Pod) -> bool,
    ) -> anyhow::Result<Vec<Pod>> {
        let params = ListParams::default().labels(&format!(
            "app.kubernetes.io/name=oarlock,{COMPONENT} in ({components})"
        ));
        let mut pods = Vec::new();
        let look = async || {
            pods.clear();
            let api = Api::namespaced(self.client.clone(), namespace);
            watch::list(api, params.clone(), |pod| pods.push(pod)).await?;
            Ok(pods.iter().all(settled))
        };
        super::wait(deadline, look).await?;
        Ok(pods)
    }

    async fn release_by_pod(
        &self,
        nodes: &BTreeSet<String>,
        agent: Option<PodSpec>,
    ) -> anyhow::Result<Vec<(String, String)>> {
        let all_fail = |why: &str| {
            Ok(nodes
                .iter()
                .map(|node| (node.clone(), why.into()))
                .collect())
        };
        let container = agent.as_ref().and_then(|agent| agent.containers.first());
        let Some(image) = self
            .options
            .image
            .as_ref()
            .or(container.and_then(|own| own.image.as_ref()))
            .filter(|_| !nodes.is_empty())
        else {
            return all_fail(
                "its agent could not put it back, and there is no --image to run in its place",
            );
        };
        let given = container.and_then(|own| {
            own.args
                .iter()
                .flatten()
                .find_map(|arg| arg.strip_prefix("--state-dir="))
        });
        let state_dir = given.unwrap_or(&self.options.state_dir);
        let namespace = self.namespace_for_pods().await?;
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        for node in nodes {
            let pod = release_pod(node, image, state_dir, agent.as_ref())?;
            // A new namespace takes no pod until it has its service account.
            let mut outcome = Ok(());
            let create = async || {
                outcome = request::create(&pods, &pod).await;
                Ok(outcome.is_ok() || namespace != SPARE_NAMESPACE)
            };
            super::wait(self.deadline, create).await?;
            outcome.map_err(|error| error.about::<Pod>("create"))?;
        }
        // A node counts as put back only once its pod has been seen to succeed.
        let unseen = |node: &String| {
            (
                node.clone(),
                "the pod that should put it back has gone".to_owned(),
            )
        };
        let mut failures: BTreeMap<String, String> = nodes.iter().map(unseen).collect();
        for pod in self
            .await_pods(namespace, "release", self.deadline, |pod| {
                ["Succeeded", "Failed"].contains(&phase(pod))
            })
            .await?
        {
            done::<Pod, _>(
                "delete",
                request::delete(
                    &pods,
                    &pod.name_any(),
                    &DeleteParams::default().grace_period(0),
                )
                .await,
            )?;
            let node = pod
                .spec
                .as_ref()
                .and_then(|spec| spec.node_name.clone())
                .unwrap_or_default();
            if phase(&pod) == "Succeeded" {
                failures.remove(&node);
            } else if let Some(why) = failures.get_mut(&node) {
                *why = why_failed(&pod);
            }
        }
        if namespace == SPARE_NAMESPACE {
            done::<Namespace, _>(
                "delete",
                request::delete(
                    &Api::<Namespace>::all(self.client.clone()),
                    namespace,
                    &DeleteParams::default(),
                )
                .await,
            )?;
        }
        Ok(failures.into_iter().collect())
    }

    async fn namespace_for_pods(&self) -> anyhow::Result<&str> {
        let api = Api::<Namespace>::all(self.client.clone());
        if done::<Namespace, _>("get", request::get(&api, &self.namespace).await)?
            .is_some_and(|own| own.metadata.deletion_timestamp.is_none())
        {
            return Ok(&self.namespace);
        }
        let metadata = json!({"name": SPARE_NAMESPACE, "labels": {"pod-security.kubernetes.io/enforce": "privileged"}});
        let spare = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata});
        done::<Namespace, _>(
            "create",
            request::apply(&api, SPARE_NAMESPACE, &spare).await,
        )?;
        Ok(SPARE_NAMESPACE)
    }
}

/// An agent leaves the daemons that are in use, so their folders and mounts can go only after the keeper has.
fn keeps_daemons(status: &NodeDevicesStatus) -> bool {
    status
        .fabric
        .as_ref()
        .is_some_and(|fabric| fabric.domain_uid.is_some())
        || status
            .devices
            .iter()
            .any(|device| device.strategy == Strategy::Mps)
}

fn phase(pod: &Pod) -> &str {
    pod.status
        .as_ref()
        .and_then(|status| status.phase.as_deref())
        .unwrap_or_default()
}

/// Runs `oarlock release` on the node, as its agent ran.
fn release_pod(
    node: &str,
    image: &str,
    state_dir: &str,
    agent: Option<&PodSpec>,
) -> serde_json::Result<Pod> {
    let mounts = [
        ("host", "/", "/host", "HostToContainer"),
        ("state", state_dir, state_dir, "Bidirectional"),
    ];
    let pod = json!({
        "metadata": {"generateName": "oarlock-release-", "labels": {"app.kubernetes.io/name": "oarlock", COMPONENT: "release"}},
        "spec": {
            "nodeName": node,
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "tolerations": [{"operator": "Exists"}],
            "imagePullSecrets": agent.and_then(|agent| agent.image_pull_secrets.as_ref()),
            "runtimeClassName": agent.and_then(|agent| agent.runtime_class_name.as_ref()),
            "volumes": mounts.map(|(name, path, ..)| json!({"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}})),
            "containers": [{
                "name": "release",
                "image": image,
                "args": ["release", "--host-root=/host", format!("--state-dir={state_dir}")],
                "envFrom": [{"configMapRef": {"name": object::SETTINGS, "optional": true}}],
                "securityContext": {"privileged": true, "runAsUser": 0},
                "terminationMessagePolicy": "FallbackToLogsOnError",
                "volumeMounts": mounts.map(|(name, _, path, propagation)| json!({"name": name, "mountPath": path, "mountPropagation": propagation})),
            }],
        },
    });
    serde_json::from_value(pod)
}

fn why_failed(pod: &Pod) -> String {
    let statuses = pod
        .status
        .iter()
        .flat_map(|status| &status.container_statuses);
    statuses
        .flatten()
        .find_map(|status| status.state.as_ref()?.terminated.as_ref()?.message.clone())
        .unwrap_or_else(|| "the pod that should put it back did not finish in time".into())
}

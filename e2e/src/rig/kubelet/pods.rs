//! Admits pods one at a time, and takes each through its phases.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::proto::{
    AllocateRequest, ContainerAllocateRequest, ContainerPreferredAllocationRequest,
    PreStartContainerRequest, PreferredAllocationRequest,
};
use super::{Allocation, Kubelet, claims, lock};

/// A pod with this annotation succeeds after that many seconds. Any other runs until it is deleted.
const RUN_SECONDS: &str = "sim.oarlock.dev/run-seconds";
/// A pod with this annotation is admitted only after the pod that it names.
pub const ADMIT_AFTER: &str = "sim.oarlock.dev/admit-after";
/// How often a kubelet goes over the statuses of all its pods.
const STATUS_SYNC: Duration = Duration::from_secs(10);

fn has_ended(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|own| own.phase.as_deref());
    matches!(phase, Some("Succeeded" | "Failed"))
}

fn key(pod: &Pod) -> (String, String) {
    (pod.namespace().unwrap_or_default(), pod.name_any())
}

/// Outlasts a restart of the API server. A refusal means that the pod has gone.
async fn insist<T, F: Future<Output = kube::Result<T>>>(call: impl Fn() -> F) {
    while call()
        .await
        .is_err_and(|error| !matches!(error, kube::Error::Api(status) if [404, 409, 422].contains(&status.code)))
    {
        sleep(Duration::from_millis(200)).await;
    }
}

/// With every container in this state.
fn status(pod: &Pod, phase: &str, state: &Value) -> Value {
    let (ready, now) = (phase == "Running", Time(Timestamp::now()));
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let each = containers.map(|c| json!({"name": c.name, "image": c.image, "imageID": "", "restartCount": 0, "ready": ready, "state": state}));
    let conditions = ["Ready", "ContainersReady"].map(|kind| {
        json!({"type": kind, "status": if ready { "True" } else { "False" }, "lastTransitionTime": now})
    });
    json!({"phase": phase, "conditions": conditions, "containerStatuses": each.collect::<Vec<_>>()})
}

pub async fn run(kubelet: Arc<Kubelet>) {
    let own = watcher::Config::default().fields(&format!("spec.nodeName={}", kubelet.name));
    let mut events = watcher::watcher(Api::<Pod>::all(kubelet.client.clone()), own)
        .default_backoff()
        .boxed();
    // Dropping a pod's set of tasks ends its life.
    let mut lives: HashMap<Option<String>, JoinSet<()>> = HashMap::new();
    let mut deferred: HashMap<String, Pod> = HashMap::new();
    let mut ending = JoinSet::new();
    let mut sweeps: HashMap<Option<String>, JoinSet<()>> = HashMap::new();
    while let Some(event) = events.next().await {
        let (pod, gone) = match event {
            Ok(Event::Apply(pod) | Event::InitApply(pod)) => (pod, false),
            Ok(Event::Delete(pod)) => (pod, true),
            _ => continue,
        };
        if gone || pod.metadata.deletion_timestamp.is_some() {
            if let Some(mut life) = lives.remove(&pod.uid()) {
                life.shutdown().await;
                kubelet.release(&pod);
            }
            if gone {
                sweeps.remove(&pod.uid());
            } else if pod.metadata.deletion_grace_period_seconds == Some(0) && has_ended(&pod) {
                let sweep = Arc::clone(&kubelet).sweep(pod.clone());
                sweeps.entry(pod.uid()).or_default().spawn(sweep);
            }
            let has_claims = claims::has_any(&pod);
            let end = Arc::clone(&kubelet).end(pod, gone);
            // A driver that is down keeps this pod from ending, and no other.
            if has_claims {
                ending.spawn(end);
            } else {
                end.await;
            }
            while ending.try_join_next().is_some() {}
        } else if let Some(first) = pod.annotations().get(ADMIT_AFTER) {
            deferred.insert(first.clone(), pod);
        } else if !lives.contains_key(&pod.uid()) {
            let next = deferred.remove(&pod.name_any());
            for pod in [pod].into_iter().chain(next) {
                lives.insert(pod.uid(), kubelet.start_pod(pod).await);
            }
        }
    }
}

impl Kubelet {
    fn api(&self, pod: &Pod) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &key(pod).0)
    }

    async fn report(&self, pod: &Pod, status: Value) {
        let patch = Patch::Strategic(json!({"metadata": {"uid": pod.uid()}, "status": status}));
        let (api, name, params) = (self.api(pod), pod.name_any(), PatchParams::default());
        insist(|| api.patch_status(&name, &params, &patch)).await;
    }

    fn tell(&self, pod: &Pod, held: Option<&[Allocation]>) {
        if let Some(observer) = self.observer.get() {
            tokio::task::block_in_place(|| observer(&pod.metadata, held));
        }
    }

    fn release(&self, pod: &Pod) {
        self.tell(pod, None);
        lock(&self.pods).remove(&key(pod));
    }

    async fn delete(&self, pod: &Pod) {
        let now = DeleteParams::default()
            .grace_period(0)
            .preconditions(Preconditions {
                uid: pod.uid(),
                resource_version: None,
            });
        let (api, name) = (self.api(pod), pod.name_any());
        insist(|| api.delete(&name, &now)).await;
    }

    /// The API server deletes an ended pod in two steps, and leaves out the second if its caller dies between them.
    async fn sweep(self: Arc<Self>, pod: Pod) {
        sleep(STATUS_SYNC).await;
        self.delete(&pod).await;
    }

    async fn end(self: Arc<Self>, pod: Pod, is_gone: bool) {
        self.unprepare_claims(&pod).await;
        if !is_gone && pod.metadata.deletion_grace_period_seconds != Some(0) {
            // It may have succeeded since the watch brought it, and a kubelet never takes that back.
            let latest = self.api(&pod).get(&pod.name_any()).await.ok();
            // A Job that has a podFailurePolicy keeps the pod until it has ended.
            if !has_ended(latest.as_ref().unwrap_or(&pod)) {
                let killed = json!({"terminated": {"exitCode": 143, "reason": "Error"}});
                self.report(&pod, status(&pod, "Failed", &killed)).await;
            }
            self.delete(&pod).await;
        }
    }

    async fn start_pod(self: &Arc<Self>, pod: Pod) -> JoinSet<()> {
        let mut life = JoinSet::new();
        match self.admit(&pod).await {
            Ok(()) => _ = life.spawn(Arc::clone(self).live(pod)),
            Err(error) => {
                lock(&self.pods).remove(&key(&pod));
                self.report(
                    &pod,
                    json!({"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": format!("{error:#}")}),
                )
                .await;
            }
        }
        life
    }

    async fn admit(&self, pod: &Pod) -> Result<()> {
        lock(&self.pods).insert(key(pod), Vec::new());
        let spec = pod.spec.as_ref().context("no spec")?;
        let early = spec
            .init_containers
            .iter()
            .flatten()
            .map(|container| (container, container.restart_policy.is_none()));
        for (container, init) in
            early.chain(spec.containers.iter().map(|container| (container, false)))
        {
            let limits = container
                .resources
                .iter()
                .flat_map(|resources| resources.limits.iter().flatten());
            let is_the_plugins =
                |name: &str| name.contains('/') && !claims::stands_for(pod, &container.name, name);
            for (resource, amount) in limits.filter(|(name, _)| is_the_plugins(name)) {
                let (mut plugin, size) = (self.plugin(resource)?, amount.0.parse::<u16>()?);
                let (held, mut reusable) = self.held(pod, resource);
                reusable.truncate(size.into());
                let available: Vec<_> = plugin
                    .healthy()
                    .into_iter()
                    .filter(|id| !held.contains(id))
                    .chain(reusable.clone())
                    .collect();
                ensure!(
                    available.len() >= size.into(),
                    "{size} of {resource} requested, {} available",
                    available.len()
                );
                let request = ContainerPreferredAllocationRequest {
                    available_device_ids: available.clone(),
                    must_include_device_ids: reusable,
                    allocation_size: size.into(),
                };
                let mut preferred = plugin
                    .client
                    .get_preferred_allocation(PreferredAllocationRequest {
                        container_requests: vec![request],
                    })
                    .await?
                    .into_inner();
                let ids = preferred
                    .container_responses
                    .pop()
                    .context("no preference")?
                    .device_ids;
                ensure!(
                    ids.len() == usize::from(size) && ids.iter().all(|id| available.contains(id)),
                    "the plugin preferred {ids:?}"
                );
                let mut replies = plugin
                    .client
                    .allocate(AllocateRequest {
                        container_requests: vec![ContainerAllocateRequest {
                            devices_ids: ids.clone(),
                        }],
                    })
                    .await?
                    .into_inner();
                let reply = replies.container_responses.pop().context("no reply")?;
                let allocation = Allocation {
                    container: container.name.clone(),
                    init,
                    resource: resource.clone(),
                    ids,
                    reply,
                };
                lock(&self.pods)
                    .entry(key(pod))
                    .or_default()
                    .push(allocation);
            }
        }
        Ok(())
    }

    /// Every held ID, and those that only this pod's init containers hold.
    fn held(&self, pod: &Pod, resource: &str) -> (Vec<String>, Vec<String>) {
        let pods = lock(&self.pods);
        let ids = |all: &[Allocation], init: bool| -> Vec<String> {
            all.iter()
                .filter(|held| held.resource == resource && held.init == init)
                .flat_map(|held| held.ids.clone())
                .collect()
        };
        let own = pods.get(&key(pod)).map(Vec::as_slice).unwrap_or_default();
        let reusable: std::collections::BTreeSet<_> = ids(own, true)
            .into_iter()
            .filter(|id| !ids(own, false).contains(id))
            .collect();
        (
            pods.values()
                .flat_map(|all| [ids(all, true), ids(all, false)].concat())
                .filter(|id| !lock(&self.forgotten).contains(id))
                .collect(),
            reusable.into_iter().collect(),
        )
    }

    async fn live(self: Arc<Self>, pod: Pod) {
        let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
        let mut creating = status(
            &pod,
            "Pending",
            &json!({"waiting": {"reason": "ContainerCreating"}}),
        );
        creating["startTime"] = json!(Time(Timestamp::now()));
        self.report(&pod, creating).await;
        let status = |phase: &str, state: Value| status(&pod, phase, &state);
        let claimed = loop {
            match self.prepare_claims(&pod).await {
                Ok(claimed) => break claimed,
                // The real one records an Event, and tries again only after a minute.
                Err(error) => {
                    let waiting = json!({"waiting": {"reason": "ContainerCreating", "message": format!("{error:#}")}});
                    self.report(&pod, status("Pending", waiting)).await;
                    sleep(Duration::from_secs(1)).await;
                }
            }
        };
        let mut allocations = lock(&self.pods)
            .get(&key(&pod))
            .cloned()
            .unwrap_or_default();
        for held in &allocations {
            while let Ok(mut plugin) = self.plugin(&held.resource)
                && plugin.options.pre_start_required
                && let Err(error) = plugin
                    .client
                    .pre_start_container(PreStartContainerRequest {
                        devices_ids: held.ids.clone(),
                    })
                    .await
            {
                self.report(
                    &pod,
                    status(
                        "Pending",
                        json!({"waiting": {"reason": "CreateContainerConfigError", "message": error.message()}}),
                    ),
                )
                .await;
                sleep(Duration::from_secs(1)).await;
            }
        }
        allocations.extend(claimed);
        self.tell(&pod, Some(&allocations));
        for container in containers {
            let log = describe(
                allocations
                    .iter()
                    .filter(|held| held.container == container.name),
            );
            lock(&self.logs).insert(
                format!("{}/{}/{}", key(&pod).0, pod.name_any(), container.name),
                log,
            );
        }
        self.report(
            &pod,
            status(
                "Running",
                json!({"running": {"startedAt": Time(Timestamp::now())}}),
            ),
        )
        .await;
        if let Some(seconds) = pod
            .annotations()
            .get(RUN_SECONDS)
            .and_then(|seconds| seconds.parse().ok())
        {
            sleep(Duration::from_secs(seconds)).await;
            self.release(&pod);
            self.unprepare_claims(&pod).await;
            self.report(
                &pod,
                status(
                    "Succeeded",
                    json!({"terminated": {"exitCode": 0, "reason": "Completed"}}),
                ),
            )
            .await;
        }
    }
}

fn describe<'a>(allocations: impl Iterator<Item = &'a Allocation>) -> String {
    let mut log =
        String::from("(simulated: the container was not run, and would have been given this)\n");
    for reply in allocations.map(|held| &held.reply) {
        let mut lines: Vec<_> = reply
            .envs
            .iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect();
        lines.sort();
        let mut list = |label: &str, paths: Vec<&str>| {
            lines.extend((!paths.is_empty()).then(|| format!("{label}: {}", paths.join(" "))));
        };
        list(
            "devices",
            reply
                .devices
                .iter()
                .map(|node| &*node.container_path)
                .chain(reply.cdi_devices.iter().map(|cdi| &*cdi.name))
                .collect(),
        );
        list(
            "mounts",
            reply
                .mounts
                .iter()
                .map(|mount| &*mount.container_path)
                .collect(),
        );
        for line in lines {
            _ = writeln!(log, "{line}");
        }
    }
    log
}

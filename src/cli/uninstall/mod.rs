//! `oarlock uninstall`. Each step can be repeated, and none needs the operator.

mod nodes;

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod, ResourceQuota};
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim};
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ListParams, Patch};
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, ResourceExt};
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::connection::Connection;
use super::output::{Output, Page, counted};
use crate::api::compute_domain::ComputeDomain;
use crate::api::condition::Reason;
use crate::api::key::Key;
use crate::api::names::{annotation, dra, finalizer, object};
use crate::api::node_devices::NodeDevices;
use crate::api::pod_group::PodGroup;
use crate::api::sharing_policy::Strategy;
use crate::client::watch::{self, Watchable};
use crate::client::write;
use crate::client::{Error, request};
use crate::controllers::{node_condition, node_labels};
use crate::model::Labels;
use crate::model::count;
use crate::model::dra::status::Claim;
use crate::scheduler::cache::dra::DraUpdate;
use crate::scheduler::cache::node::{NodeEntry, NodeObject};
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::cache::{Cache, Update};
use crate::timers;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Only list the nodes, and the pods that would lose their daemons.
    #[arg(long, env = "OARLOCK_DRY_RUN")]
    dry_run: bool,
    /// Oarlock's image, for nodes whose agent does not answer. By default the agents'.
    #[arg(long, env = "OARLOCK_IMAGE")]
    image: Option<String>,
    /// Oarlock's state folder on the nodes, once the agents' DaemonSet is no longer there to say.
    #[arg(long, env = "OARLOCK_STATE_DIR", default_value = "/var/lib/oarlock")]
    state_dir: String,
    /// How long to wait for the nodes.
    #[arg(long, env = "OARLOCK_TIMEOUT_SECONDS", default_value_t = 120)]
    timeout_seconds: u32,
    #[command(flatten)]
    output: Output,
}

struct Uninstall {
    options: Options,
    client: Client,
    namespace: String,
    deadline: Instant,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Outcome {
    dry_run: bool,
    /// The namespace has the operator's Deployment.
    found_operator: bool,
    nodes: BTreeSet<String>,
    /// The GPUs that were seen to keep a MIG mode or layout of Oarlock's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    still_cut: Vec<String>,
    /// The pods that use an MPS or IMEX daemon.
    disturbed_pods: Vec<String>,
    /// The pods with a claim on one of the agents' drivers.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    claiming_pods: Vec<String>,
    failures: Vec<Failure>,
}

#[derive(Serialize)]
struct Failure {
    node: String,
    message: String,
}

pub async fn run(options: Options, connection: Connection) -> anyhow::Result<bool> {
    let deadline = Instant::now() + Duration::from_secs(options.timeout_seconds.into());
    let this = Uninstall {
        options,
        namespace: connection.own_namespace().into(),
        client: connection.client,
        deadline,
    };
    let (cache, dry_run) = (this.observe().await?, this.options.dry_run);
    let nodes = cache
        .nodes_by_name()
        .filter(|node| node.devices().is_some() && node.object().is_some());
    let nodes: BTreeSet<String> = nodes.map(|node| node.name().to_owned()).collect();
    let claiming_pods = nodes
        .iter()
        .flat_map(|node| cache.claim_users(node))
        .map(|pod| pod.key.to_string())
        .collect();
    let deployment = request::get(&this.own::<Deployment>(), object::OPERATOR).await;
    let found_operator = done::<Deployment, _>("get", deployment)?.is_some();
    let (mut failures, mut still_cut) = (Vec::new(), Vec::new());
    if !dry_run {
        this.stop_operator().await?;
        failures.extend(
            this.release_nodes(&nodes)
                .await?
                .into_iter()
                .map(|(node, message)| Failure { node, message }),
        );
        still_cut = this
            .all::<NodeDevices>()
            .await?
            .iter()
            .flat_map(gpus_still_cut)
            .collect();
        this.remove_objects(&failures).await?;
    }
    let disturbed = nodes.iter().flat_map(|node| cache.daemon_users(node));
    let disturbed_pods = disturbed.map(|pod| pod.key.to_string()).collect();
    let outcome = Outcome {
        dry_run,
        found_operator,
        nodes,
        still_cut,
        disturbed_pods,
        claiming_pods,
        failures,
    };
    this.options.output.print(&outcome, describe)?;
    Ok(outcome.failures.is_empty())
}

/// An agent that leaves does not touch instances that pods hold, and cannot reset a GPU.
fn gpus_still_cut(node: &NodeDevices) -> impl Iterator<Item = String> {
    let gpus = node.status.iter().flat_map(|own| &own.devices);
    let cut = gpus.filter(|own| {
        own.strategy == Strategy::Mig || own.reason == Some(Reason::ResetRequired.name())
    });
    cut.map(|gpu| format!("GPU {} on {}", gpu.index, node.name_any()))
}

/// What is gone needs nothing done to it.
fn done<K: Watchable, T>(verb: &str, result: Result<T, Error>) -> anyhow::Result<Option<T>> {
    result.map(Some).or_else(|error| {
        if error.is_not_found() {
            Ok(None)
        } else {
            Err(error.about::<K>(verb))
        }
    })
}

/// Returns at the deadline too.
async fn wait(
    deadline: Instant,
    mut holds: impl AsyncFnMut() -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    while !holds().await? && Instant::now() < deadline {
        sleep(timers::UNINSTALL_POLL.get()).await;
    }
    Ok(())
}

impl Uninstall {
    fn own<K: Watchable + kube::Resource<Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// So that one dead node cannot use up the time of the steps that follow.
    fn halfway(&self) -> Instant {
        Instant::now() + self.deadline.saturating_duration_since(Instant::now()) / 2
    }

    /// Empty when the kind's CRD has gone.
    async fn all<K: Watchable>(&self) -> anyhow::Result<Vec<K>> {
        let api = Api::<K>::all(self.client.clone());
        if done::<K, _>("list", request::probe(&api).await)?.is_none() {
            return Ok(Vec::new());
        }
        watch::list_all::<K>(Api::all(self.client.clone()), ListParams::default()).await
    }

    async fn observe(&self) -> anyhow::Result<Cache> {
        let mut cache = Cache::default();
        for node in self.all::<Node>().await? {
            cache.set_node(&node.name_any(), Some(NodeObject::of(&node)));
        }
        for devices in self.all::<NodeDevices>().await? {
            cache.set_devices(&devices.name_any(), Some(devices.into()));
        }
        let has_drivers = cache
            .nodes_by_name()
            .filter_map(NodeEntry::agent)
            .any(|agent| !agent.drivers.is_empty());
        if has_drivers {
            for claim in self.all::<ResourceClaim>().await? {
                let key = Key::of(&claim.metadata);
                cache.apply(
                    &key,
                    Update::Dra(DraUpdate::Claim(Some(Claim::of(claim).into()))),
                );
            }
        }
        let take = |pod: Pod| cache.observe_pod(&Key::of(&pod.metadata), PodEntry::of(&pod, &[]));
        watch::list(Api::all(self.client.clone()), ListParams::default(), take).await?;
        Ok(cache)
    }

    async fn stop_operator(&self) -> anyhow::Result<()> {
        let patch = Patch::Merge(json!({"spec": {"replicas": 0}}));
        if done::<Deployment, _>(
            "patch",
            request::patch(&self.own::<Deployment>(), object::OPERATOR, &patch).await,
        )?
        .is_none()
        {
            // Going on in the wrong namespace would leave the real operator fighting every step.
            let (params, mut elsewhere) = (
                ListParams::default().labels("app.kubernetes.io/name=oarlock"),
                None,
            );
            watch::list(Api::all(self.client.clone()), params, |pod: Pod| {
                elsewhere = pod
                    .namespace()
                    .filter(|own| *own != self.namespace && own != nodes::SPARE_NAMESPACE)
                    .or(elsewhere.take());
            })
            .await?;
            if let Some(namespace) = elsewhere {
                anyhow::bail!(
                    "Oarlock runs in namespace {namespace}, not {}: pass -n {namespace}",
                    self.namespace
                );
            }
        }
        let left = self
            .await_pods(&self.namespace, "operator", self.halfway(), |_| false)
            .await?;
        anyhow::ensure!(
            left.iter()
                .all(|pod| pod.metadata.deletion_timestamp.is_some()),
            "something keeps the operator running: delete its Subscription, or pause what applies its manifests"
        );
        anyhow::ensure!(
            !self.is_lease_renewed().await?,
            "an operator still leads, and would bring the agents back: stop it yourself, wherever it runs"
        );
        Ok(())
    }

    /// An operator that was killed leaves its name in the Lease, so only a renewal shows that one runs.
    async fn is_lease_renewed(&self) -> anyhow::Result<bool> {
        let read = async || {
            let lease = request::get(&self.own::<Lease>(), object::LEASE).await;
            let spec = done::<Lease, _>("get", lease)?.and_then(|lease| lease.spec);
            anyhow::Ok(spec.filter(|spec| spec.holder_identity.is_some()))
        };
        let Some(before) = read().await? else {
            return Ok(false);
        };
        // A leader renews it more than twice in that part of its duration.
        let seconds = before.lease_duration_seconds.unwrap_or(0).unsigned_abs();
        let patience = Duration::from_secs(seconds.into()) / 3;
        let mut is_renewed = false;
        let look = async || {
            is_renewed = read().await?.is_some_and(|now| now != before);
            Ok(is_renewed)
        };
        wait(self.halfway().min(Instant::now() + patience), look).await?;
        Ok(is_renewed)
    }

    /// A node that failed keeps its NodeDevices, by which the next run finds it.
    async fn remove_objects(&self, failures: &[Failure]) -> anyhow::Result<()> {
        let client = || self.client.clone();
        self.release::<PodGroup>(finalizer::GANG, write::is_derived, |namespace| {
            Api::namespaced(client(), namespace)
        })
        .await?;
        self.release::<ComputeDomain>(finalizer::DOMAIN, write::is_derived, |namespace| {
            Api::namespaced(client(), namespace)
        })
        .await?;
        self.release::<NodeDevices>(
            finalizer::DEVICES,
            |devices| {
                failures
                    .iter()
                    .all(|failure| failure.node != devices.name_any())
            },
            |_| Api::all(client()),
        )
        .await?;
        for node in self.all::<Node>().await? {
            let own = NodeObject::of(&node);
            let mut patch = node_labels::patch(&own.node.labels, &own.owned_labels, &Labels::new())
                .unwrap_or_default();
            if let Some(change) =
                node_condition::patch(own.device_fault.as_deref(), None, Timestamp::now())
            {
                let written = node_condition::write(&self.client, &own.node.name, change).await;
                done::<Node, _>("patch", written)?;
            }
            // Cordons stay, as the admin's own word about the hardware.
            for request in [annotation::AUDIT, annotation::CLEAR_FAULTS]
                .into_iter()
                .filter(|key| node.annotations().contains_key(*key))
            {
                patch["metadata"]["annotations"][request] = json!(null);
            }
            if !patch.is_null() {
                done::<Node, _>(
                    "patch",
                    request::patch_metadata(
                        &Api::<Node>::all(client()),
                        &node.name_any(),
                        &Patch::Merge(patch),
                    )
                    .await,
                )?;
            }
        }
        done::<Lease, _>(
            "delete",
            request::delete(
                &self.own::<Lease>(),
                object::LEASE,
                &DeleteParams::default(),
            )
            .await,
        )?;
        for name in [object::AGENT, object::OPERATOR, object::WORKLOADS] {
            delete_if_made(Api::<ValidatingAdmissionPolicyBinding>::all(client()), name).await?;
            delete_if_made(Api::<ValidatingAdmissionPolicy>::all(client()), name).await?;
        }
        for name in [
            dra::GPU_CLASS,
            dra::MIG_CLASS,
            dra::SHARE_CLASS,
            dra::CHANNEL_CLASS,
        ] {
            delete_if_made(Api::<DeviceClass>::all(client()), name).await?;
        }
        delete_if_made(self.own::<ResourceQuota>(), object::QUOTA).await
    }

    /// Takes the finalizer off every object of the kind, and deletes those that are `ours`.
    async fn release<K: Watchable>(
        &self,
        finalizer: &str,
        ours: impl Fn(&K) -> bool,
        api: impl Fn(&str) -> Api<K>,
    ) -> anyhow::Result<()> {
        let mut left = 0;
        let pass = async || {
            left = 0;
            for object in self.all::<K>().await? {
                let api = api(&object.namespace().unwrap_or_default());
                match write::set_finalizer(&api, &object, finalizer, false).await {
                    Err(error) if error.is_conflict() => left += 1,
                    released => {
                        if done::<K, _>("patch", released)?.is_some() && ours(&object) {
                            done::<K, _>("delete", write::delete(&api, &object).await)?;
                        }
                    }
                }
            }
            Ok(left == 0)
        };
        wait(
            Instant::now() + timers::UNINSTALL_CONFLICT_DEADLINE.get(),
            pass,
        )
        .await?;
        anyhow::ensure!(
            left == 0,
            "{left} {} keep changing: is an operator still running?",
            K::plural(&())
        );
        Ok(())
    }
}

async fn delete_if_made<K: Watchable>(api: Api<K>, name: &str) -> anyhow::Result<()> {
    let found = done::<K, _>("get", request::get(&api, name).await)?;
    if let Some(object) = found.filter(write::is_derived) {
        done::<K, _>("delete", write::delete(&api, &object).await)?;
    }
    Ok(())
}

fn describe(outcome: &Outcome, page: &mut Page) {
    page.say(match (outcome.found_operator, outcome.dry_run) {
        (false, _) => "The operator's Deployment is not in this namespace. If an operator runs in another way, stop it yourself.",
        (true, true) => "The operator would be stopped.",
        (true, false) => "The operator's Deployment is scaled to 0.",
    });
    let would = if outcome.dry_run { "would be " } else { "" };
    let restored = outcome
        .nodes
        .iter()
        .filter(|node| outcome.failures.iter().all(|own| own.node != **node));
    page.say(match (outcome.nodes.len(), count(restored.count())) {
        (0, _) => "No node has a NodeDevices, so none was looked at.".into(),
        (all, restored) => format!(
            "{} {would}put back, of {all}.",
            counted(restored, "node", "nodes")
        ),
    });
    if !outcome.still_cut.is_empty() {
        page.say(format!(
            "These were last seen in MIG mode, which `nvidia-smi -mig 0` ends once they are idle: {}",
            outcome.still_cut.join(", ")
        ));
    }
    if !outcome.disturbed_pods.is_empty() {
        page.say(format!(
            "These pods may use MPS or IMEX daemons, which {} with their keepers: {}",
            if outcome.dry_run {
                "would be stopped"
            } else {
                "end"
            },
            outcome.disturbed_pods.join(", ")
        ));
    }
    if !outcome.claiming_pods.is_empty() {
        page.say(format!(
            "These pods have claims, and cannot finish terminating without an agent: {}",
            outcome.claiming_pods.join(", ")
        ));
    }
    for Failure { node, message } in &outcome.failures {
        page.say(format!(
            "Run this again, or `oarlock release` on {node}: {message}"
        ));
    }
}

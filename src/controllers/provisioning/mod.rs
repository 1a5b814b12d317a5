//! Asks the cluster's autoscaler for all of a waiting gang's room at once, and withdraws the request afterwards.
//!
//! A request has its gang's name. Its spec cannot change, so one that is out of date is deleted and made again.

mod wanted;

use std::collections::HashMap;
use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Pod, PodSpec, PodTemplate, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, OwnerReference};
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ObjectMeta};
use kube::{Api, Client, CustomResource, Resource, ResourceExt};
use serde::{Deserialize, Serialize};

use self::wanted::{Model, Wanted};
use super::Context;
use crate::api::key::Key;
use crate::api::names::{annotation, label};
use crate::api::pod_group::PodGroup;
use crate::client::events::Subject;
use crate::client::watch::{self, Change};
use crate::client::{Error, request, write};
use crate::timers;

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
#[kube(
    group = "autoscaling.x-k8s.io",
    version = "v1",
    kind = "ProvisioningRequest",
    namespaced,
    status = "RequestStatus",
    schema = "disabled"
)]
#[serde(rename_all = "camelCase")]
pub struct RequestSpec {
    provisioning_class_name: String,
    pod_sets: Vec<PodSetSpec>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodSetSpec {
    pod_template_ref: TemplateRef,
    count: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct TemplateRef {
    name: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RequestStatus {
    #[serde(default)]
    conditions: Vec<Condition>,
}

impl ProvisioningRequest {
    /// The condition by which the autoscaler has done all that it will for this request.
    fn ending(&self) -> Option<&Condition> {
        let ends = |own: &&Condition| {
            own.status == "True"
                && ["Failed", "BookingExpired", "CapacityRevoked"].contains(&&*own.type_)
        };
        self.status.as_ref()?.conditions.iter().find(ends)
    }

    fn serves(&self, wanted: &Wanted, class: &str, now: Timestamp) -> bool {
        let is_spent = self.ending().is_some_and(|ending| {
            let age = now.duration_since(ending.last_transition_time.0);
            age.unsigned_abs() >= timers::PROVISIONING_RETRY.get()
        });
        let revision = self.annotations().get(annotation::REVISION);
        !is_spent
            && self.spec.provisioning_class_name == class
            && revision == Some(&wanted.revision())
    }
}

pub async fn run(context: Arc<Context>, class: String) {
    let client = &context.client;
    let mut has_warned = false;
    while let Err(error) = request::probe(&Api::<ProvisioningRequest>::all(client.clone())).await {
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!(
                "no room is asked for until ProvisioningRequests can be listed: {error}"
            );
        }
        tokio::time::sleep(timers::OPTIONAL_KIND_POLL.get()).await;
    }
    let mut changes = watch::changes::<ProvisioningRequest>(Api::all(client.clone()), None).boxed();
    let (mut requests, mut is_synced) = (HashMap::new(), false);
    let mut rounds = tokio::time::interval(timers::PROVISIONING_POLL.get());
    rounds.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            Some(change) = changes.next() => match change {
                Change::Apply(request) if write::is_derived(&request) => {
                    announce_failure(&context, &request);
                    requests.insert(Key::of(&request.metadata), request);
                }
                Change::Apply(_) => {}
                Change::Delete(key) => _ = requests.remove(&key),
                Change::Synced => is_synced = true,
            },
            _ = rounds.tick(), if is_synced => reconcile(&context, &class, &requests).await,
        }
    }
}

fn announce_failure(context: &Context, request: &ProvisioningRequest) {
    if let Some((ending, gang)) = request.ending().zip(request.owner_references().first()) {
        let note = format!(
            "the autoscaler's answer to its ProvisioningRequest is {}: {}",
            ending.type_, ending.message
        );
        let subject = Subject::new::<PodGroup>(&Key::of(&request.metadata), &gang.uid);
        context
            .scheduler
            .announce(subject.warning("ProvisioningFailed", &note).once());
    }
}

async fn reconcile(context: &Context, class: &str, requests: &HashMap<Key, ProvisioningRequest>) {
    let (client, now) = (&context.client, Timestamp::now());
    let wanted = context.scheduler.read(wanted::all).await;
    let wanted: HashMap<&Key, &Wanted> = wanted.iter().map(|own| (&own.gang, own)).collect();
    let count = |key: &Key, result: &Result<(), Error>| {
        context.scheduler.metrics.count_reconcile(
            "ProvisioningRequest",
            key,
            result.as_ref().err(),
        );
    };
    for (key, request) in requests {
        if !wanted
            .get(key)
            .is_some_and(|wanted| request.serves(wanted, class, now))
        {
            count(key, &withdraw(client, request).await);
        }
    }
    for (key, wanted) in wanted.iter().filter(|(key, _)| !requests.contains_key(key)) {
        let result = Box::pin(ask(client, wanted, class)).await;
        count(key, &result);
        let subject = Subject::new::<PodGroup>(key, &wanted.gang_uid);
        let pods: usize = wanted.sets.iter().map(|set| set.count).sum();
        let event = match result {
            Ok(()) => subject.normal(
                "ProvisioningRequested",
                &format!("asked the autoscaler for room for {pods} pods"),
            ),
            Err(error) if error.is_conflict() || error.is_transient() => continue,
            Err(error) => subject.warning(
                "ProvisioningFailed",
                &format!("cannot make its ProvisioningRequest: {error}"),
            ),
        };
        context.scheduler.announce(event.once());
    }
}

async fn ask(client: &Client, wanted: &Wanted, class: &str) -> Result<(), Error> {
    let (namespace, revision) = (&wanted.gang.namespace, wanted.revision());
    let metadata = |name: &str| ObjectMeta {
        name: Some(name.into()),
        labels: Some([(label::DERIVED.into(), "true".into())].into()),
        annotations: Some([(annotation::REVISION.into(), revision.clone())].into()),
        owner_references: Some(vec![OwnerReference {
            api_version: PodGroup::api_version(&()).into(),
            kind: PodGroup::kind(&()).into(),
            name: wanted.gang.name.clone(),
            uid: wanted.gang_uid.clone(),
            ..OwnerReference::default()
        }]),
        ..ObjectMeta::default()
    };
    let (pods, templates) = (
        Api::<Pod>::namespaced(client.clone(), namespace),
        Api::namespaced(client.clone(), namespace),
    );
    let mut pod_sets = Vec::new();
    for (index, set) in wanted.sets.iter().enumerate() {
        let name = format!("oarlock-{revision}-{index}");
        let template = match &set.model {
            Model::Pod(name) => template_of(request::get(&pods, name).await?, None),
            Model::Spec(spec) => {
                template_of(request::get(&pods, &wanted.sample).await?, Some(spec))
            }
        };
        match request::create(
            &templates,
            &PodTemplate {
                metadata: metadata(&name),
                template: Some(template),
            },
        )
        .await
        {
            Err(error) if !error.is_conflict() => return Err(error),
            _ => pod_sets.push(PodSetSpec {
                pod_template_ref: TemplateRef { name },
                count: set.count,
            }),
        }
    }
    let request = ProvisioningRequest {
        metadata: metadata(&wanted.gang.name),
        spec: RequestSpec {
            provisioning_class_name: class.into(),
            pod_sets,
        },
        status: None,
    };
    request::create(&Api::namespaced(client.clone(), namespace), &request).await
}

/// The pod as a template, or a `later` pod's spec with the pod's image where it has none.
fn template_of(pod: Pod, later: Option<&PodSpec>) -> PodTemplateSpec {
    let own = pod.spec.unwrap_or_default();
    let Some(mut spec) = later.cloned() else {
        let metadata = ObjectMeta {
            labels: pod.metadata.labels,
            ..ObjectMeta::default()
        };
        let spec = PodSpec {
            ephemeral_containers: None,
            scheduling_group: None,
            ..own
        };
        return PodTemplateSpec {
            metadata: Some(metadata),
            spec: Some(spec),
        };
    };
    for container in spec
        .containers
        .iter_mut()
        .filter(|container| container.image.is_none())
    {
        container.image = own.containers.first().and_then(|first| first.image.clone());
    }
    PodTemplateSpec {
        metadata: None,
        spec: Some(spec),
    }
}

/// The templates go first, as nothing would name them afterwards.
async fn withdraw(client: &Client, request: &ProvisioningRequest) -> Result<(), Error> {
    let namespace = request.namespace().unwrap_or_default();
    let templates = Api::<PodTemplate>::namespaced(client.clone(), &namespace);
    // A tenant may be able to write a request, and must not get other templates deleted through it.
    for set in request
        .spec
        .pod_sets
        .iter()
        .filter(|set| set.pod_template_ref.name.starts_with("oarlock-"))
    {
        match request::delete(
            &templates,
            &set.pod_template_ref.name,
            &DeleteParams::default(),
        )
        .await
        {
            Err(error) if !error.is_not_found() => return Err(error),
            _ => {}
        }
    }
    write::delete(&Api::namespaced(client.clone(), &namespace), request).await
}

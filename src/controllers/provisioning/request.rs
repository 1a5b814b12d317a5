//! The autoscaler's ProvisioningRequest, and the PodTemplates that it names.

use k8s_openapi::api::core::v1::{
    EmptyDirVolumeSource, Pod, PodSpec, PodTemplate, PodTemplateSpec, Volume,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, OwnerReference};
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ObjectMeta};
use kube::{Api, Client, CustomResource, Resource, ResourceExt};
use serde::{Deserialize, Serialize};

use super::wanted::{Model, PodSet, Wanted};
use crate::api::condition;
use crate::api::names::annotation;
use crate::api::pod_group::PodGroup;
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

    /// That, or the condition by which it has found no room yet, and goes on trying.
    pub fn setback(&self) -> Option<&Condition> {
        let provisioned = condition::find(&self.status.as_ref()?.conditions, "Provisioned");
        self.ending()
            .or(provisioned.filter(|own| own.status == "False"))
    }

    pub fn serves(&self, wanted: &Wanted, class: &str, now: Timestamp) -> bool {
        let is_spent = self.ending().is_some_and(|ending| {
            let age = now.duration_since(ending.last_transition_time.0);
            let wait = if ending.type_ == "Failed" {
                timers::PROVISIONING_RETRY
            } else {
                timers::UNUSED_BOOKING_RETRY
            };
            age.unsigned_abs() >= wait.get()
        });
        let revision = self.annotations().get(annotation::REVISION);
        !is_spent
            && self.spec.provisioning_class_name == class
            && revision == Some(&wanted.revision())
    }
}

pub async fn ask(client: &Client, wanted: &Wanted, class: &str) -> Result<(), Error> {
    let (namespace, revision) = (&wanted.gang.namespace, wanted.revision());
    let metadata = |name: &str| ObjectMeta {
        name: Some(name.into()),
        labels: Some(write::derived_labels()),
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
        let name = template_name(&revision, index);
        let sample = match &set.model {
            Model::Pod(name) => name,
            Model::Template(_) => &wanted.sample,
        };
        let template = template_of(request::get(&pods, sample).await?, set);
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

/// The pod as a template, or a `later` pod's template with the pod's image where it has none.
fn template_of(pod: Pod, set: &PodSet) -> PodTemplateSpec {
    let own = pod.spec.unwrap_or_default();
    if let Model::Template(later) = &set.model {
        let mut template = PodTemplateSpec::clone(later);
        for container in template
            .spec
            .iter_mut()
            .flat_map(|spec| &mut spec.containers)
        {
            container.image = container
                .image
                .take()
                .or_else(|| own.containers.first()?.image.clone());
        }
        return template;
    }
    let mut spec = PodSpec {
        ephemeral_containers: None,
        scheduling_group: None,
        ..own
    };
    // One pod's own claim would tie all the copies to its volume.
    let is_own = |volume: &&mut Volume| {
        volume.ephemeral.is_some()
            || (volume.persistent_volume_claim.is_some() && !set.shares_claims)
    };
    for volume in spec.volumes.iter_mut().flatten().filter(is_own) {
        *volume = Volume {
            name: volume.name.clone(),
            empty_dir: Some(EmptyDirVolumeSource::default()),
            ..Volume::default()
        };
    }
    for container in spec
        .containers
        .iter_mut()
        .chain(spec.init_containers.iter_mut().flatten())
    {
        container.volume_devices = None;
    }
    PodTemplateSpec {
        metadata: Some(ObjectMeta {
            labels: pod.metadata.labels,
            ..ObjectMeta::default()
        }),
        spec: Some(spec),
    }
}

fn template_name(revision: &str, index: usize) -> String {
    format!("oarlock-{revision}-{index}")
}

/// For a request that could not be made, or that is about to go.
pub async fn delete_templates(
    client: &Client,
    namespace: &str,
    revision: &str,
    count: usize,
) -> Result<(), Error> {
    let templates = Api::<PodTemplate>::namespaced(client.clone(), namespace);
    for index in 0..count {
        match request::delete(
            &templates,
            &template_name(revision, index),
            &DeleteParams::default(),
        )
        .await
        {
            Err(error) if !error.is_not_found() => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// The templates go first, as nothing would name them afterwards.
pub async fn withdraw(client: &Client, request: &ProvisioningRequest) -> Result<(), Error> {
    let namespace = request.namespace().unwrap_or_default();
    // A tenant may be able to write a request, and this becomes a part of a path.
    let revision = request
        .annotations()
        .get(annotation::REVISION)
        .filter(|text| text.chars().all(|c| c.is_ascii_hexdigit()));
    if let Some(revision) = revision {
        delete_templates(client, &namespace, revision, request.spec.pod_sets.len()).await?;
    }
    write::delete(&Api::namespaced(client.clone(), &namespace), request).await
}

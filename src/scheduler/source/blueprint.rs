//! The pods that a framework's object makes, and the order in which they come.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, PodTemplateSpec};
use kube::api::ObjectMeta;

use crate::api::names::annotation;
use crate::api::pod_group::PodGroupSpec;
use crate::api::workload;
use crate::model::quota::Usage;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Blueprint {
    /// Each waits only for earlier ones.
    pub roles: Vec<Role>,
    /// It is suspended or has ended, so no more of its pods will come.
    pub is_stopped: bool,
}

/// Pods from one template.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Role {
    /// As `workload::role` reads it from a pod.
    pub name: String,
    /// Where the template is in the object, with dots between the steps.
    pub path: String,
    /// It has so many Jobs, each of `size` pods. A role that is not made of Jobs counts as one.
    pub jobs: u32,
    pub size: u32,
    /// The Jobs that have completed.
    pub finished_jobs: u32,
    /// The tier of its first Job, and the rank of each Job's first pod.
    pub first_tier: u32,
    pub first_rank: u32,
    /// Its pods are made only once those of these roles are ready.
    pub after_ready: Vec<usize>,
    /// And once these have completed.
    pub after_end: Vec<usize>,
    pub colocation: Option<Colocation>,
    /// Its template has `min-member: all`.
    pub asks_for_all: bool,
    /// The coscheduling or Volcano group that its template names.
    pub group: Option<String>,
    /// What its template's annotations ask of the gang, where they ask anything.
    pub wishes: Option<Box<PodGroupSpec>>,
    pub usage: Usage,
    /// What decides where a pod fits. It is kept only for pods that come in a later stage.
    pub pod: Option<Arc<Pod>>,
    /// The size of that, as text.
    pub(super) pod_bytes: usize,
}

/// A framework's exclusive placement, with its node label.
#[derive(Clone, Debug, PartialEq)]
pub enum Colocation {
    /// Each Job has a domain to itself. Its other pods are made once its first is bound.
    EachJob(String),
    /// The pods follow the gang's leader into its domain.
    WithLeader(String),
}

impl Role {
    pub(super) fn new(name: &str, path: String, size: u32, template: &PodTemplateSpec) -> Self {
        let metadata = template.metadata.clone().unwrap_or_default();
        let pod = Pod {
            metadata: ObjectMeta {
                labels: metadata.labels.clone(),
                ..ObjectMeta::default()
            },
            spec: Some(for_placement(template.spec.clone().unwrap_or_default())),
            status: None,
        };
        Self {
            name: name.into(),
            path,
            jobs: 1,
            size,
            asks_for_all: workload::annotation(&metadata, annotation::MIN_MEMBER) == Some("all"),
            group: workload::foreign_group_name(&metadata),
            wishes: workload::wishes(&metadata, 0)
                .ok()
                .filter(|spec| *spec != PodGroupSpec::default())
                .map(Box::new),
            usage: Usage::of(&pod),
            pod: Some(Arc::new(pod)),
            ..Self::default()
        }
    }

    pub fn count(&self) -> usize {
        (self.jobs as usize).saturating_mul(self.size as usize)
    }

    pub fn waits(&self) -> bool {
        !self.after_ready.is_empty() || !self.after_end.is_empty()
    }

    fn comes_in_stages(&self) -> bool {
        self.waits() || self.colocation.is_some()
    }
}

impl Blueprint {
    pub(super) fn new(mut roles: Vec<Role>, is_stopped: bool) -> Self {
        for role in &mut roles {
            if is_stopped || !role.comes_in_stages() {
                role.pod = None;
            }
            role.pod_bytes = role
                .pod
                .as_ref()
                .and_then(|pod| serde_json::to_vec(pod).ok())
                .map_or(0, |text| text.len());
        }
        Self { roles, is_stopped }
    }

    /// For each role, whether its template `joins` a gang. Where none does, admission must have changed them all.
    pub fn joining(&self, joins: impl Fn(&Role) -> bool) -> Vec<bool> {
        let none = !self.roles.iter().any(&joins);
        self.roles.iter().map(|role| none || joins(role)).collect()
    }

    /// How many pods ask for `min-member: all`.
    pub fn size_of_all(&self) -> usize {
        let roles = self
            .roles
            .iter()
            .zip(self.joining(|role| role.asks_for_all));
        roles
            .filter(|(_, joins)| *joins)
            .map(|(role, _)| role.count())
            .fold(0, usize::saturating_add)
    }

    /// Each Job that has a domain to itself needs its own copy of its template, and a tenant chooses both sizes.
    pub fn is_too_large_to_plan(&self) -> bool {
        const MOST_BYTES: usize = 8 << 20;
        let colocated = self.roles.iter().filter(|role| role.colocation.is_some());
        let sizes = colocated.map(|role| role.pod_bytes.saturating_mul(role.jobs as usize));
        sizes.fold(0, usize::saturating_add) > MOST_BYTES
    }

    pub fn has_stages(&self) -> bool {
        self.roles.iter().any(Role::comes_in_stages)
    }
}

/// Volumes and named resource claims are left out, as they are often made with a later pod.
fn for_placement(mut spec: PodSpec) -> PodSpec {
    fill_in_requests(&mut spec);
    if let Some(claims) = &mut spec.resource_claims {
        claims.retain(|claim| claim.resource_claim_template_name.is_some());
    }
    let slim = |container: Container| Container {
        name: container.name,
        image: container.image,
        resources: container.resources,
        ports: container.ports,
        restart_policy: container.restart_policy,
        ..Container::default()
    };
    PodSpec {
        containers: spec.containers.into_iter().map(slim).collect(),
        init_containers: spec
            .init_containers
            .map(|all| all.into_iter().map(slim).collect()),
        volumes: None,
        scheduling_gates: None,
        node_name: None,
        ..spec
    }
}

/// As the API server does for a pod: a limit with no request is the request too.
pub fn fill_in_requests(spec: &mut PodSpec) {
    let containers = spec
        .containers
        .iter_mut()
        .chain(spec.init_containers.iter_mut().flatten());
    for resources in containers.filter_map(|container| container.resources.as_mut()) {
        let mut requests = resources.limits.clone().unwrap_or_default();
        requests.extend(resources.requests.take().unwrap_or_default());
        resources.requests = Some(requests);
    }
}

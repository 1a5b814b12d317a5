//! What the frameworks' labels say about a pod: whose it is, and its role there.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::{annotation, controller, label};
use crate::api::names::{jobset, kubeflow, leader_worker, ray, volcano};

/// Another project's kind that describes a gang.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
pub enum SourceKind {
    #[strum(to_string = "scheduling.x-k8s.io PodGroup")]
    CoschedulingGroup,
    #[strum(to_string = "scheduling.volcano.sh PodGroup")]
    VolcanoGroup,
    #[strum(to_string = "scheduling.k8s.io PodGroup")]
    KubernetesGroup,
    #[strum(to_string = "scheduling.k8s.io Workload")]
    KubernetesWorkload,
    JobSet,
    LeaderWorkerSet,
    PyTorchJob,
    #[strum(to_string = "MPIJob")]
    MpiJob,
    RayCluster,
}

/// An object of such a kind, in the pod's namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SourceRef {
    pub kind: SourceKind,
    /// A gang of a Kubernetes 1.35 Workload is `workload/group/replica key`.
    pub name: String,
}

impl SourceRef {
    pub fn new(kind: SourceKind, name: &str) -> Self {
        Self {
            kind,
            name: name.into(),
        }
    }

    pub fn object_name(&self) -> &str {
        self.name.split('/').next().unwrap_or_default()
    }

    /// The entry of a Workload's `podGroups`.
    pub fn entry(&self) -> &str {
        self.name.split('/').nth(1).unwrap_or_default()
    }
}

/// A TrainJob's pods are its JobSet's, and a RayJob's are its RayCluster's.
pub(super) fn workload(meta: &ObjectMeta) -> Option<SourceRef> {
    let by_label = |kind, key| Some(SourceRef::new(kind, label(meta, key)?));
    let by_owner = controller(meta).and_then(|owner| {
        let kind = match owner.kind.as_str() {
            "PyTorchJob" => SourceKind::PyTorchJob,
            "MPIJob" => SourceKind::MpiJob,
            "RayCluster" => SourceKind::RayCluster,
            _ => return None,
        };
        Some(SourceRef::new(kind, &owner.name))
    });
    // A launcher's owner is a Job.
    let is_mpi = label(meta, kubeflow::OPERATOR) == Some("mpi-operator");
    by_owner
        .or_else(|| by_label(SourceKind::MpiJob, kubeflow::JOB).filter(|_| is_mpi))
        .or_else(|| by_label(SourceKind::JobSet, jobset::NAME))
        .or_else(|| by_label(SourceKind::LeaderWorkerSet, leader_worker::NAME))
}

const ROLE_LABELS: [&str; 4] = [
    jobset::REPLICATED_JOB,
    kubeflow::REPLICA_TYPE,
    kubeflow::ROLE,
    ray::GROUP,
];

/// Whether the label has one value for each role of a workload.
pub fn is_role_label(key: &str) -> bool {
    ROLE_LABELS.contains(&key)
}

/// The part that the pod plays in its gang, such as `worker`.
pub fn role(meta: &ObjectMeta) -> Option<&str> {
    let of_leader_worker = || match label(meta, leader_worker::INDEX)? {
        "0" => Some("leader"),
        _ => Some("worker"),
    };
    annotation(meta, volcano::TASK)
        .or_else(|| ROLE_LABELS.into_iter().find_map(|key| label(meta, key)))
        .or_else(of_leader_worker)
}

/// Ranks begin anew in each of a JobSet's Jobs, and after a PyTorchJob's master. This orders those parts.
pub fn tier(meta: &ObjectMeta) -> u32 {
    match label(meta, jobset::JOB_INDEX) {
        Some(index) => index.parse().unwrap_or(0),
        None => (label(meta, kubeflow::REPLICA_TYPE) == Some("worker")).into(),
    }
}

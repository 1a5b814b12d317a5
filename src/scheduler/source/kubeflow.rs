//! Kubeflow's PyTorchJob and MPIJob.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde::Deserialize;

use super::{ApiName, Blueprint, Description, GangSource, NoStatus, Object, Role, amount};
use crate::api::workload::SourceKind;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ReplicaSpec {
    replicas: Option<i32>,
    template: PodTemplateSpec,
}

impl ReplicaSpec {
    /// The pods have the name in lower case.
    fn role(&self, field: &str, name: &str, default_replicas: u32) -> Role {
        let path = format!("spec.{field}.{name}.template");
        Role::new(
            &name.to_lowercase(),
            path,
            amount(self.replicas, default_replicas),
            &self.template,
        )
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PyTorchJob {
    pytorch_replica_specs: BTreeMap<String, ReplicaSpec>,
}

impl GangSource for PyTorchJob {
    const API: ApiName = ApiName {
        group: "kubeflow.org",
        version: "v1",
        kind: "PyTorchJob",
        plural: "pytorchjobs",
    };
    const KIND: SourceKind = SourceKind::PyTorchJob;
    type Status = NoStatus;

    fn describe(object: Object<Self>) -> Description {
        let role = |(name, spec): (&String, &ReplicaSpec)| Role {
            first_tier: name.eq_ignore_ascii_case("worker").into(),
            ..spec.role("pytorchReplicaSpecs", name, 1)
        };
        let roles = object.spec.pytorch_replica_specs.iter().map(role).collect();
        Description::Workload(Blueprint::new(roles, false))
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MpiJob {
    mpi_replica_specs: BTreeMap<String, ReplicaSpec>,
    launcher_creation_policy: String,
    run_launcher_as_worker: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct MpiStatus {
    conditions: Vec<JobCondition>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct JobCondition {
    r#type: String,
    status: String,
}

impl GangSource for MpiJob {
    const API: ApiName = ApiName {
        group: "kubeflow.org",
        version: "v2beta1",
        kind: "MPIJob",
        plural: "mpijobs",
    };
    const KIND: SourceKind = SourceKind::MpiJob;
    type Status = MpiStatus;

    fn describe(Object { spec, status, .. }: Object<Self>) -> Description {
        let role = |name, default_replicas| {
            Some(
                spec.mpi_replica_specs
                    .get(name)?
                    .role("mpiReplicaSpecs", name, default_replicas),
            )
        };
        let mut roles = Vec::new();
        if let Some(workers) = role("Worker", 0) {
            roles.push(Role {
                first_rank: spec.run_launcher_as_worker.into(),
                ..workers
            });
        }
        if let Some(mut launcher) = role("Launcher", 1) {
            if spec.launcher_creation_policy == "WaitForWorkersReady" && !roles.is_empty() {
                launcher.after_ready.push(0);
            }
            // The workers can outlast the launcher's pod.
            let is_success = |own: &JobCondition| own.r#type == "Succeeded" && own.status == "True";
            launcher.finished_jobs = status.conditions.iter().any(is_success).into();
            roles.push(launcher);
        }
        Description::Workload(Blueprint::new(roles, false))
    }
}

//! JobSet, which also runs Kubeflow's TrainJob.

use std::collections::HashMap;

use k8s_openapi::api::batch::v1::JobTemplateSpec;
use kube::api::ObjectMeta;
use serde::Deserialize;

use super::{ApiName, Blueprint, Colocation, Description, GangSource, Object, Role, amount};
use crate::api::names::jobset::{EXCLUSIVE, NODE_SELECTOR};
use crate::api::workload::{SourceKind, annotation};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct JobSet {
    replicated_jobs: Vec<ReplicatedJob>,
    startup_policy: StartupPolicy,
    suspend: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ReplicatedJob {
    name: String,
    replicas: Option<i32>,
    depends_on: Vec<Dependency>,
    template: JobTemplateSpec,
}

#[derive(Clone, Debug, Deserialize)]
struct Dependency {
    name: String,
    status: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StartupPolicy {
    startup_policy_order: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    terminal_state: String,
    replicated_jobs_status: Vec<JobsStatus>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct JobsStatus {
    name: String,
    succeeded: u32,
}

impl GangSource for JobSet {
    const API: ApiName = ApiName {
        group: "jobset.x-k8s.io",
        version: "v1alpha2",
        kind: "JobSet",
        plural: "jobsets",
    };
    const KIND: SourceKind = SourceKind::JobSet;
    type Status = Status;

    fn describe(
        Object {
            metadata,
            spec,
            status,
        }: Object<Self>,
    ) -> Description {
        let statuses = status.replicated_jobs_status.iter();
        let finished: HashMap<&str, u32> =
            statuses.map(|jobs| (&*jobs.name, jobs.succeeded)).collect();
        let (mut roles, mut earlier, mut first_tier) = (Vec::new(), HashMap::new(), 0_u32);
        for (index, jobs) in spec.replicated_jobs.into_iter().enumerate() {
            let job = jobs.template.spec.unwrap_or_default();
            let size = amount(job.parallelism, 1).min(amount(job.completions, u32::MAX));
            let path = format!("spec.replicatedJobs.{index}.template.spec.template");
            let mut role = Role {
                jobs: amount(jobs.replicas, 1),
                finished_jobs: finished.get(&*jobs.name).copied().unwrap_or(0),
                first_tier,
                colocation: exclusive_key(&metadata, &jobs.template.metadata.unwrap_or_default())
                    .map(Colocation::EachJob),
                ..Role::new(&jobs.name, path, size, &job.template)
            };
            for dependency in &jobs.depends_on {
                let list = if dependency.status == "Complete" {
                    &mut role.after_end
                } else {
                    &mut role.after_ready
                };
                list.extend(earlier.get(&dependency.name));
            }
            if spec.startup_policy.startup_policy_order == "InOrder" {
                role.after_ready.extend(index.checked_sub(1));
            }
            first_tier = first_tier.saturating_add(role.jobs);
            earlier.insert(jobs.name, index);
            roles.push(role);
        }
        Description::Workload(Blueprint::new(
            roles,
            spec.suspend || !status.terminal_state.is_empty(),
        ))
    }
}

/// With the node selector strategy, an admin has labelled each Job's nodes, and all its pods come at once.
fn exclusive_key(set: &ObjectMeta, job: &ObjectMeta) -> Option<String> {
    let meta = [job, set]
        .into_iter()
        .find(|meta| annotation(meta, EXCLUSIVE).is_some())?;
    let key = annotation(meta, EXCLUSIVE).filter(|_| annotation(meta, NODE_SELECTOR).is_none())?;
    Some(key.into())
}

//! LeaderWorkerSet. The blueprint is that of one of its groups.

use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde::Deserialize;

use super::{
    ApiName, Blueprint, Colocation, Description, GangSource, NoStatus, Object, Role, amount,
};
use crate::api::names::leader_worker::EXCLUSIVE;
use crate::api::workload::{SourceKind, annotation};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LeaderWorkerSet {
    leader_worker_template: Templates,
    startup_policy: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Templates {
    size: Option<i32>,
    leader_template: Option<PodTemplateSpec>,
    worker_template: PodTemplateSpec,
}

impl GangSource for LeaderWorkerSet {
    const API: ApiName = ApiName {
        group: "leaderworkerset.x-k8s.io",
        version: "v1",
        kind: "LeaderWorkerSet",
        plural: "leaderworkersets",
    };
    const KIND: SourceKind = SourceKind::LeaderWorkerSet;
    type Status = NoStatus;

    fn describe(Object { metadata, spec, .. }: Object<Self>) -> Description {
        let templates = spec.leader_worker_template;
        let path = |field| format!("spec.leaderWorkerTemplate.{field}");
        let leader = match &templates.leader_template {
            Some(template) => Role::new("leader", path("leaderTemplate"), 1, template),
            None => Role::new(
                "leader",
                path("workerTemplate"),
                1,
                &templates.worker_template,
            ),
        };
        let size = amount(templates.size, 1).saturating_sub(1);
        let mut workers = Role {
            first_rank: 1,
            colocation: annotation(&metadata, EXCLUSIVE)
                .map(|key| Colocation::WithLeader(key.into())),
            ..Role::new(
                "worker",
                path("workerTemplate"),
                size,
                &templates.worker_template,
            )
        };
        if spec.startup_policy == "LeaderReady" || workers.colocation.is_some() {
            workers.after_ready.push(0);
        }
        Description::Workload(Blueprint::new(vec![leader, workers], false))
    }
}

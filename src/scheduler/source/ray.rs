//! KubeRay's RayCluster, which also runs a RayJob.

use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde::Deserialize;

use super::{ApiName, Blueprint, Description, GangSource, NoStatus, Object, Role, amount};
use crate::api::workload::SourceKind;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RayCluster {
    head_group_spec: HeadGroup,
    worker_group_specs: Vec<WorkerGroup>,
    enable_in_tree_autoscaling: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct HeadGroup {
    template: PodTemplateSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WorkerGroup {
    group_name: String,
    replicas: Option<i32>,
    min_replicas: Option<i32>,
    max_replicas: Option<i32>,
    num_of_hosts: Option<i32>,
    suspend: bool,
    template: PodTemplateSpec,
}

impl WorkerGroup {
    /// What Ray's autoscaler adds to the minimum is placed as room allows.
    fn size(&self, autoscales: bool) -> u32 {
        let least = amount(self.min_replicas, 0);
        let replicas = if self.suspend {
            0
        } else if autoscales {
            least
        } else {
            amount(self.replicas, 0)
                .max(least)
                .min(amount(self.max_replicas, u32::MAX))
        };
        replicas.saturating_mul(amount(self.num_of_hosts, 1).max(1))
    }
}

impl GangSource for RayCluster {
    const API: ApiName = ApiName {
        group: "ray.io",
        version: "v1",
        kind: "RayCluster",
        plural: "rayclusters",
    };
    const KIND: SourceKind = SourceKind::RayCluster;
    type Status = NoStatus;

    fn describe(Object { spec, .. }: Object<Self>) -> Description {
        let head = &spec.head_group_spec.template;
        let mut roles = vec![Role::new(
            "headgroup",
            "spec.headGroupSpec.template".into(),
            1,
            head,
        )];
        for (index, group) in spec.worker_group_specs.iter().enumerate() {
            let path = format!("spec.workerGroupSpecs.{index}.template");
            let size = group.size(spec.enable_in_tree_autoscaling);
            roles.push(Role::new(&group.group_name, path, size, &group.template));
        }
        Description::Workload(Blueprint::new(roles, false))
    }
}

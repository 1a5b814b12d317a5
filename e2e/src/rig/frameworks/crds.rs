//! The other projects' CRDs: the real ones where they are at hand, and else ones that take any fields.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::json;

use crate::rig::kube::{Kind, Kube};
use crate::rig::until;

/// A folder with the real CRDs, in files named `<group>_<plural>.yaml`.
const FOLDER: &str = "OARLOCK_E2E_CRDS";

pub const JOB_SET: Kind = Kind::Other("apis/jobset.x-k8s.io/v1alpha2", "jobsets");
pub const LEADER_WORKER_SET: Kind =
    Kind::Other("apis/leaderworkerset.x-k8s.io/v1", "leaderworkersets");
pub const PYTORCH_JOB: Kind = Kind::Other("apis/kubeflow.org/v1", "pytorchjobs");
pub const MPI_JOB: Kind = Kind::Other("apis/kubeflow.org/v2beta1", "mpijobs");
pub const TRAIN_JOB: Kind = Kind::Other("apis/trainer.kubeflow.org/v1alpha1", "trainjobs");
pub const RUNTIME: Kind = Kind::Other(
    "apis/trainer.kubeflow.org/v1alpha1",
    "clustertrainingruntimes",
);
pub const RAY_CLUSTER: Kind = Kind::Other("apis/ray.io/v1", "rayclusters");
pub const RAY_JOB: Kind = Kind::Other("apis/ray.io/v1", "rayjobs");
pub const SPARK: Kind = Kind::Other("apis/sparkoperator.k8s.io/v1beta2", "sparkapplications");
pub const VOLCANO_GROUP: Kind = Kind::Other("apis/scheduling.volcano.sh/v1beta1", "podgroups");
pub const PROVISIONING: Kind = Kind::Other("apis/autoscaling.x-k8s.io/v1", "provisioningrequests");

pub const FRAMEWORKS: [(Kind, &str); 10] = [
    (JOB_SET, "JobSet"),
    (LEADER_WORKER_SET, "LeaderWorkerSet"),
    (PYTORCH_JOB, "PyTorchJob"),
    (MPI_JOB, "MPIJob"),
    (TRAIN_JOB, "TrainJob"),
    (RUNTIME, "ClusterTrainingRuntime"),
    (RAY_CLUSTER, "RayCluster"),
    (RAY_JOB, "RayJob"),
    (SPARK, "SparkApplication"),
    (VOLCANO_GROUP, "PodGroup"),
];

/// Returns once the kind is served.
pub fn install(kube: &Kube, kind: Kind, name: &str) -> Result<()> {
    let Kind::Other(api, plural) = kind else {
        anyhow::bail!("{kind:?} is built in");
    };
    let (group, version) = api
        .trim_start_matches("apis/")
        .split_once('/')
        .context("no version")?;
    let file = std::env::var_os(FOLDER)
        .map(|folder| PathBuf::from(folder).join(format!("{group}_{plural}.yaml")));
    if let Some(file) = file.filter(|file| file.exists()) {
        kube.kubectl(&["apply", "--server-side", "-f", &file.to_string_lossy()])?;
    } else {
        println!(
            "SKIPPED the real schema of {plural}.{group}, as {FOLDER} does not have it; using one that takes any fields."
        );
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let subresources = if kind == VOLCANO_GROUP {
            json!({})
        } else {
            json!({"status": {}})
        };
        let crd = json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{group}"), "annotations": {"api-approved.kubernetes.io": "unapproved, for a test"}},
            "spec": {
                "group": group, "scope": if kind == RUNTIME { "Cluster" } else { "Namespaced" },
                "names": {"kind": name, "plural": plural},
                "versions": [{"name": version, "served": true, "storage": true, "schema": schema, "subresources": subresources}],
            },
        });
        kube.apply(&crd.to_string())?;
    }
    until(&format!("{plural} to be served"), || {
        kube.raw(&format!("/{api}/{plural}"))
    })
    .map(drop)
}

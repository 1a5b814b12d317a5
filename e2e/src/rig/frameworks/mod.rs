//! Stand-ins for the frameworks' controllers. Each makes its objects in the order, and with the labels, that the real
//! one does. Jobs and StatefulSets are left to Kubernetes' own controllers.
//!
//! They act only when a test calls `sync`, so that it can look at the time between two stages.

pub mod crds;
mod job_set;
mod kubeflow;
mod leader_worker;
mod ray;
mod spark;

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::kube::{Kind, Kube, contains, text};

const VOLCANO_ANNOTATION: &str = "scheduling.k8s.io/group-name";

/// One object's controller.
pub struct Controller<'a> {
    kube: &'a Kube,
    kind: Kind,
    name: String,
    /// The framework's own switch for Volcano is on.
    pub with_volcano: bool,
}

/// What one round of a controller sees.
struct Round<'a> {
    kube: &'a Kube,
    object: Value,
    pods: Vec<Value>,
    with_volcano: bool,
}

impl<'a> Controller<'a> {
    pub fn new(kube: &'a Kube, kind: Kind, name: &str) -> Self {
        Self {
            kube,
            kind,
            name: name.into(),
            with_volcano: false,
        }
    }

    /// Makes what is due.
    pub fn sync(&self) -> Result<()> {
        let round = Round {
            kube: self.kube,
            object: self.kube.get(self.kind, &self.name)?,
            pods: self.kube.list(Kind::Pod)?,
            with_volcano: self.with_volcano,
        };
        match text(&round.object["kind"]) {
            "JobSet" => job_set::sync(&round),
            "LeaderWorkerSet" => leader_worker::sync(&round),
            "PyTorchJob" => kubeflow::sync_pytorch_job(&round),
            "MPIJob" => kubeflow::sync_mpi_job(&round),
            "TrainJob" => kubeflow::sync_train_job(&round),
            "RayCluster" => ray::sync_cluster(&round),
            "RayJob" => ray::sync_job(&round),
            "SparkApplication" => spark::sync(&round),
            other => bail!("there is no stand-in for {other}"),
        }
    }
}

impl Round<'_> {
    fn name(&self) -> &str {
        text(&self.object["metadata"]["name"])
    }

    fn pod(&self, name: &str) -> Option<&Value> {
        self.pods.iter().find(|pod| pod["metadata"]["name"] == name)
    }

    fn pods_with(&self, labels: &Value) -> Vec<&Value> {
        self.pods
            .iter()
            .filter(|pod| contains(&pod["metadata"]["labels"], labels))
            .collect()
    }

    /// Creates the object under this owner, unless it exists.
    fn ensure(&self, kind: Kind, name: &str, owner: &Value, mut object: Value) -> Result<()> {
        if kind == Kind::Pod && self.pod(name).is_some() {
            return Ok(());
        }
        let [api_version, owner_kind] = ["apiVersion", "kind"].map(|field| owner[field].as_str());
        object["metadata"]["name"] = name.into();
        object["metadata"]["ownerReferences"] = json!([{
            "apiVersion": api_version.unwrap_or("v1"), "kind": owner_kind.unwrap_or("Pod"),
            "name": owner["metadata"]["name"], "uid": owner["metadata"]["uid"], "controller": true,
        }]);
        match self.kube.create(kind, &object) {
            Err(error) if error.to_string().contains(": 409 ") => Ok(()),
            result => result,
        }
    }

    fn ensure_volcano_group(&self, name: &str, owner: &Value, spec: &Value) -> Result<()> {
        let group = json!({"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup", "spec": spec});
        self.ensure(crds::VOLCANO_GROUP, name, owner, group)
    }

    /// The template, as a member of this Volcano group if the switch is on.
    fn member(&self, template: &Value, group: &str, task: Option<&str>) -> Value {
        let mut template = template.clone();
        if self.with_volcano {
            template["spec"]["schedulerName"] = "volcano".into();
            template["metadata"]["annotations"][VOLCANO_ANNOTATION] = group.into();
            if let Some(task) = task {
                template["metadata"]["annotations"]["volcano.sh/task-spec"] = task.into();
            }
        }
        template
    }

    /// The value of a label of the pod's node, once it has one.
    fn domain_of(&self, pod: &Value, key: &str) -> Result<Option<Value>> {
        let node = pod["spec"]["nodeName"]
            .as_str()
            .map(|node| self.kube.get(Kind::Node, node));
        Ok(node
            .transpose()?
            .map(|mut node| node["metadata"]["labels"][key].take()))
    }
}

/// Adds labels or annotations, each with this prefix.
fn mark(object: &mut Value, field: &str, prefix: &str, pairs: &[(&str, &str)]) {
    for (key, value) in pairs {
        object["metadata"][field][format!("{prefix}{key}")] = (*value).into();
    }
}

fn number(value: &Value, default: u64) -> u64 {
    value.as_u64().unwrap_or(default)
}

fn is_ready(pod: &Value) -> bool {
    contains(
        pod,
        &json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}),
    )
}

/// The terms that the webhooks give the first pod under exclusive placement.
fn exclusive_affinity(key: &str, label: &str, value: &str) -> Value {
    let term = |rules: Value| json!({"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": key, "labelSelector": {"matchExpressions": rules}}]});
    json!({
        "podAffinity": term(json!([{"key": label, "operator": "In", "values": [value]}])),
        "podAntiAffinity": term(json!([{"key": label, "operator": "Exists"}, {"key": label, "operator": "NotIn", "values": [value]}])),
    })
}

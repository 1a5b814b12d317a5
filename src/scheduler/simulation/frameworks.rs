//! The frameworks' objects and pods, for the cases with stages.

use serde_json::{Value, from_value, json};

use super::objects::{NewPod, pod};
use super::scene::Scene;
use super::world::Object;
use crate::api::names::{annotation, jobset, leader_worker};
use crate::scheduler::source::jobset::JobSet;
use crate::scheduler::source::leader_worker::LeaderWorkerSet;
use crate::scheduler::source::{self, GangSource};

impl Scene {
    pub(super) fn source<S: GangSource>(self, spec: &Value) -> Self {
        self.object::<S>(json!({"spec": spec}))
    }

    pub(super) fn object<S: GangSource>(mut self, object: Value) -> Self {
        let object: source::Object<S> = from_value(object).unwrap();
        self.0
            .world
            .put("set", Object::Source(S::KIND, S::describe(object)));
        self
    }
}

pub(super) fn template(cpus: u64) -> Value {
    json!({"spec": {"containers": [{"name": "c", "resources": {"limits": {"cpu": cpus}}}]}})
}

/// A leader of one CPU, and two workers of two that come once it is ready.
pub(super) fn leader_ready(cpus: &[u64]) -> Scene {
    let templates =
        json!({"size": 3, "leaderTemplate": template(1), "workerTemplate": template(2)});
    Scene::new(cpus).source::<LeaderWorkerSet>(
        &json!({"startupPolicy": "LeaderReady", "leaderWorkerTemplate": templates}),
    )
}

pub(super) fn member(index: u64) -> NewPod {
    pod(&format!("m{index}"))
        .cpus(index.min(1) + 1)
        .annotate(annotation::MIN_MEMBER, "all")
        .annotate(leader_worker::SIZE, "3")
        .label(leader_worker::NAME, "set")
        .label(leader_worker::GROUP, "key")
        .label(leader_worker::INDEX, &index.to_string())
}

pub(super) fn replicated_job(name: &str, cpus: u64, pods: u64, after: &[(&str, &str)]) -> Value {
    let after: Vec<_> = after
        .iter()
        .map(|(name, status)| json!({"name": name, "status": status}))
        .collect();
    json!({"name": name, "dependsOn": after, "template": {"spec": {"parallelism": pods, "template": template(cpus)}}})
}

pub(super) fn of_job_set(name: &str, role: &str, index: usize) -> NewPod {
    let own = pod(name)
        .annotate(annotation::MIN_MEMBER, "all")
        .label(jobset::NAME, "set");
    own.label(jobset::REPLICATED_JOB, role)
        .label(jobset::JOB_INDEX, &index.to_string())
        .owned_by(role)
}

pub(super) fn job_set(cpus: &[u64], jobs: &[Value]) -> Scene {
    Scene::new(cpus).source::<JobSet>(&json!({"replicatedJobs": jobs}))
}

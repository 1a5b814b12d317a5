//! A small cluster for one case.

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, from_value, json};

use super::objects::{NewPod, key, node};
use super::world::{Kind, World};
use super::{Settings, Simulation};
use crate::api::pod_group::PodGroup;
use crate::scheduler::core::record::GangRecord;
use crate::scheduler::order::GangId;

pub const NOTHING: &str = "";

/// Time starts at second 0. A pod is in the hand-written gang that its name's first letter names, if there is one.
pub(super) struct Scene(pub(super) Simulation);

impl Scene {
    /// Nodes `n0`, `n1`, ... with so many CPUs, in racks of their own.
    pub fn new(cpus: &[u64]) -> Self {
        let mut world = World::default();
        for (number, cpus) in cpus.iter().enumerate() {
            world.put_node(node(
                &format!("n{number}"),
                &format!("rack=n{number}"),
                &[("cpu", *cpus)],
            ));
        }
        Self(Simulation::new(
            world,
            Settings {
                reserve_for_seconds: 1000,
                ..Settings::default()
            },
        ))
    }

    /// Creates the group with this status, or else changes its spec.
    pub fn group(mut self, name: &str, spec: &Value, status: &Value) -> Self {
        let new = PodGroup {
            status: from_value(status.clone()).unwrap(),
            ..PodGroup::new(name, from_value(spec.clone()).unwrap())
        };
        let old = self.0.world.group(name).cloned();
        self.0.world.put_group(PodGroup {
            spec: new.spec.clone(),
            ..old.unwrap_or(new)
        });
        self
    }

    pub fn gang(self, name: &str, min: u32) -> Self {
        self.group(name, &json!({"minMember": min}), &Value::Null)
    }

    fn id(&self, name: &str) -> GangId {
        match self.0.world.group(&name[..1]) {
            Some(_) => GangId::Group(key(&name[..1])),
            None => GangId::Pod(key(name)),
        }
    }

    pub fn with(mut self, pods: impl IntoIterator<Item = NewPod>) -> Self {
        for pod in pods {
            let pod = match self.id(pod.name()) {
                GangId::Group(group) => pod.in_group(&group.name),
                GangId::Pod(_) => pod,
            };
            self.0.world.create_pod(pod);
        }
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.0.world.remove(Kind::Pod, name);
        self
    }

    /// A leader begins at this second.
    pub fn begins_at(mut self, second: i64) -> Self {
        self.0.world.now = Timestamp::from_second(second).unwrap();
        self.0.restart();
        self
    }

    /// The Bindings and evictions from now to the middle of this second.
    pub fn until(&mut self, second: i64) -> String {
        self.0.run_until(
            Timestamp::from_millisecond(second * 1000 + 500).unwrap(),
            |_, _| {},
        );
        self.0.log.drain(..).join(", ")
    }

    pub fn cycles(&self) -> u64 {
        self.0.core.totals().cycles
    }

    pub fn record(&self, name: &str) -> &GangRecord {
        self.0.core.record(&self.id(name)).unwrap()
    }

    pub fn reason(&self, name: &str) -> &str {
        &self
            .record(name)
            .unschedulable_reason
            .as_ref()
            .unwrap()
            .cause
            .message
    }
}

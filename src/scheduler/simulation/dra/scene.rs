//! The steps that the cases with resource claims share.

use itertools::Itertools;
use serde_json::{Value, from_value, json};

use super::objects::gpus;
use crate::scheduler::simulation::objects::NewPod;
use crate::scheduler::simulation::scene::Scene;

impl Scene {
    /// Nodes whose driver publishes so many GPUs.
    pub(super) fn with_driver(counts: &[u64]) -> Self {
        let mut scene = Self::new(&vec![16; counts.len()]);
        scene.0.world.install_a_driver();
        for (number, count) in counts.iter().enumerate() {
            scene.0.world.put_pool(&format!("n{number}"), &gpus(*count));
        }
        scene
    }

    pub(super) fn claim(mut self, name: &str, spec: &Value) -> Self {
        let claim = json!({"metadata": {"name": name}, "spec": spec});
        self.0.world.put_resource_claim(from_value(claim).unwrap());
        self
    }

    /// What happens in so many seconds, while the controller manager tends the claims.
    pub(super) fn pass(&mut self, seconds: i64) -> String {
        let first = self.0.world.now.as_second() + 1;
        let each = (first..first + seconds).map(|second| {
            while self.0.world.tend_claims() {}
            self.until(second)
        });
        each.filter(|log| !log.is_empty()).join(", ")
    }

    /// The scene, once these pods have started.
    pub(super) fn running(mut self, pods: impl IntoIterator<Item = NewPod>) -> Self {
        for pod in pods {
            self = self.with([pod]);
            assert!(self.pass(1).contains("bind"));
        }
        self
    }

    pub(super) fn queue(mut self, name: &str, quota: &Value) -> Self {
        self.0
            .world
            .put_queue(name, json!({"namespaceSelector": {}, "quota": [quota]}));
        self
    }
}

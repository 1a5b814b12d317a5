//! PodDisruptionBudgets, as the API server applies them to an eviction.

use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::core::{Selector, SelectorExt};

use super::pod::{PodEntry, PodPhase};

#[derive(Clone, Debug, PartialEq)]
pub struct DisruptionBudget {
    selector: Selector,
    /// How many pods it lets go now.
    pub allowed: usize,
    /// A pod that is not ready may go without using any of those.
    pub lets_unready_go: bool,
}

impl DisruptionBudget {
    /// `None` for one that selects no pod.
    pub fn of(budget: PodDisruptionBudget) -> Option<Self> {
        let (spec, status) = (budget.spec?, budget.status.unwrap_or_default());
        let desired = status.desired_healthy.unwrap_or(0);
        let is_met = desired > 0 && status.current_healthy.unwrap_or(0) >= desired;
        let is_current = status.observed_generation >= budget.metadata.generation;
        let allowed = status
            .disruptions_allowed
            .filter(|_| is_current)
            .unwrap_or(0);
        Some(Self {
            selector: spec.selector?.try_into().ok()?,
            allowed: allowed.try_into().unwrap_or(0),
            lets_unready_go: is_met
                || spec.unhealthy_pod_eviction_policy.as_deref() == Some("AlwaysAllow"),
        })
    }

    /// No budget covers a pod that has not begun to run.
    pub fn covers(&self, pod: &PodEntry) -> bool {
        pod.phase == PodPhase::Running && self.selects(pod)
    }

    pub fn selects(&self, pod: &PodEntry) -> bool {
        self.selector.matches(&pod.labels)
    }
}

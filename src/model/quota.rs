//! What a ResourceQuota has left, and what pods would take of it.

use k8s_openapi::api::core::v1::{
    PersistentVolumeClaimSpec, Pod, ResourceQuota, ScopedResourceSelectorRequirement,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::quantity;
use super::requests::PodRequests;
use super::resources::Resources;
use super::volumes::requested_size;

const OF_CLASS: &str = ".storageclass.storage.k8s.io/";

/// One pod, as a quota sees it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Usage {
    pub requests: Resources,
    limits: Resources,
    priority_class: Option<String>,
    has_deadline: bool,
}

impl Usage {
    pub fn of(pod: &Pod) -> Self {
        let Some(spec) = &pod.spec else {
            return Self::default();
        };
        let mut limits = Resources::default();
        for resources in spec
            .containers
            .iter()
            .filter_map(|container| container.resources.as_ref())
        {
            limits.add(&Resources::of(resources.limits.as_ref()));
        }
        Self {
            requests: PodRequests::of(pod).total,
            limits,
            priority_class: spec
                .priority_class_name
                .clone()
                .filter(|name| !name.is_empty()),
            has_deadline: spec.active_deadline_seconds.is_some(),
        }
    }

    /// For a claim that is made with the pod.
    pub fn add_claim(&mut self, claim: &PersistentVolumeClaimSpec) {
        let size = requested_size(claim);
        let mut amounts = Resources::default();
        amounts.set("storage", size);
        amounts.set("persistentvolumeclaims", 1);
        if let Some(class) = &claim.storage_class_name {
            amounts.set(&format!("{class}{OF_CLASS}requests.storage"), size);
            amounts.set(&format!("{class}{OF_CLASS}persistentvolumeclaims"), 1);
        }
        self.requests.add(&amounts);
    }

    /// For pods of which only the sum is known. They are taken to be in this one's scopes.
    pub fn with_requests(&self, requests: Resources) -> Self {
        Self {
            limits: requests.clone(),
            requests,
            ..self.clone()
        }
    }

    fn is_in(&self, scope: &ScopedResourceSelectorRequirement) -> bool {
        let is_best_effort = self.requests.get("cpu") == 0 && self.requests.get("memory") == 0;
        let is_listed = scope
            .values
            .iter()
            .flatten()
            .any(|name| Some(name) == self.priority_class.as_ref());
        match (scope.scope_name.as_str(), scope.operator.as_str()) {
            ("Terminating", _) => self.has_deadline,
            ("NotTerminating", _) => !self.has_deadline,
            ("BestEffort", _) => is_best_effort,
            ("NotBestEffort", _) => !is_best_effort,
            ("PriorityClass", "In") => is_listed,
            ("PriorityClass", "NotIn") => !is_listed,
            ("PriorityClass", "Exists") => self.priority_class.is_some(),
            ("PriorityClass", _) => self.priority_class.is_none(),
            _ => false,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Quota {
    limits: Vec<Limit>,
    scopes: Vec<ScopedResourceSelectorRequirement>,
}

/// One line of a quota. CPU is in thousandths.
#[derive(Clone, Debug, PartialEq)]
pub struct Limit {
    /// As the quota has it, such as `requests.nvidia.com/gpu`.
    pub name: String,
    pub hard: u64,
    pub used: u64,
}

impl Limit {
    fn resource(&self) -> &str {
        let prefixes = ["requests.", "limits.", "count/"];
        let bare = prefixes
            .into_iter()
            .find_map(|prefix| self.name.strip_prefix(prefix));
        bare.unwrap_or(&self.name)
    }

    fn taken_by(&self, pod: &Usage) -> u64 {
        let resource = self.resource();
        // Kubernetes counts an extended resource only under `requests.`.
        match self.name.strip_suffix(resource) {
            Some("" | "limits.") if resource.contains('/') && !resource.contains(OF_CLASS) => 0,
            Some("limits.") => pod.limits.get(resource),
            _ => pod.requests.get(resource),
        }
    }

    pub fn left(&self) -> u64 {
        self.hard.saturating_sub(self.used)
    }

    /// An amount of this resource, as a manifest would have it.
    pub fn show(&self, amount: u64) -> String {
        const MIB: u64 = 1 << 20;
        match self.resource() {
            "cpu" if amount.is_multiple_of(1000) => (amount / 1000).to_string(),
            "cpu" => format!("{amount}m"),
            name if name == "memory" || name.ends_with("storage") => {
                format!("{}Mi", amount.div_ceil(MIB))
            }
            _ => amount.to_string(),
        }
    }
}

impl Quota {
    /// Admission goes by the status, which the quota controller copies from the spec.
    pub fn of(quota: ResourceQuota) -> Self {
        let (spec, status) = (
            quota.spec.unwrap_or_default(),
            quota.status.unwrap_or_default(),
        );
        let used = status.used.unwrap_or_default();
        let mut limits = Vec::new();
        for (name, hard) in status.hard.or(spec.hard).unwrap_or_default() {
            let mut limit = Limit {
                name,
                hard: 0,
                used: 0,
            };
            let parse = if limit.resource() == "cpu" {
                quantity::millis
            } else {
                quantity::units
            };
            let amount = |Quantity(text): &Quantity| parse(text).unwrap_or(u64::MAX);
            (limit.hard, limit.used) = (amount(&hard), used.get(&limit.name).map_or(0, amount));
            limits.push(limit);
        }
        let plain =
            spec.scopes
                .into_iter()
                .flatten()
                .map(|scope_name| ScopedResourceSelectorRequirement {
                    scope_name,
                    operator: "Exists".into(),
                    values: None,
                });
        let selected = spec
            .scope_selector
            .and_then(|selector| selector.match_expressions);
        Self {
            limits,
            scopes: plain.chain(selected.into_iter().flatten()).collect(),
        }
    }

    /// The quota as it will be once this manifest of it is applied. A new line starts at what the `pods` take.
    pub fn after_applying(manifest: ResourceQuota, before: Option<&Self>, pods: &Usage) -> Self {
        let mut quota = Self::of(ResourceQuota {
            status: None,
            ..manifest
        });
        for limit in &mut quota.limits {
            let known = before
                .and_then(|before| before.limits.iter().find(|known| known.name == limit.name));
            limit.used = known.map_or(limit.taken_by(pods), |known| known.used);
        }
        quota
    }

    /// What so many of each of these pods take of each line, where that is anything.
    pub fn demands<'a>(&'a self, pods: &[(&Usage, usize)]) -> Vec<(&'a Limit, u64)> {
        let covered = || {
            pods.iter()
                .filter(|(pod, _)| self.scopes.iter().all(|scope| pod.is_in(scope)))
        };
        let demand = |limit: &'a Limit| {
            let amounts =
                covered().map(|(pod, count)| limit.taken_by(pod).saturating_mul(*count as u64));
            (limit, amounts.fold(0, u64::saturating_add))
        };
        self.limits
            .iter()
            .map(demand)
            .filter(|(_, amount)| *amount > 0)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn demands(spec: &Value) -> Vec<String> {
        let resources = json!({"requests": {"cpu": "500m", "nvidia.com/gpu": "2"}, "limits": {"cpu": "2", "nvidia.com/gpu": "2"}});
        let pod = json!({"spec": {"priorityClassName": "high", "containers": [{"resources": resources}]}});
        let (pod, quota) = (
            Usage::of(&from_value(pod).unwrap()),
            Quota::of(from_value(json!({"spec": spec})).unwrap()),
        );
        let demands = quota.demands(&[(&pod, 3)]);
        demands
            .iter()
            .map(|(limit, amount)| format!("{}={}", limit.name, limit.show(*amount)))
            .collect()
    }

    #[test]
    fn each_line_counts_what_kubernetes_counts_under_its_name() {
        let hard = json!({
            "cpu": "0", "limits.cpu": "9", "count/pods": "9", "count/jobs.batch": "9",
            "requests.nvidia.com/gpu": "9", "limits.nvidia.com/gpu": "9",
        });
        assert_eq!(
            demands(&json!({"hard": hard})),
            [
                "count/pods=3",
                "cpu=1500m",
                "limits.cpu=6",
                "requests.nvidia.com/gpu=6"
            ]
        );
    }

    #[test]
    fn a_quota_counts_only_the_pods_in_its_scopes() {
        let of_class = |name| {
            let scope = json!({"scopeName": "PriorityClass", "operator": "In", "values": [name]});
            demands(&json!({"hard": {"pods": "1"}, "scopeSelector": {"matchExpressions": [scope]}}))
        };
        assert_eq!((of_class("high").len(), of_class("low").len()), (1, 0));
        assert!(demands(&json!({"hard": {"pods": "1"}, "scopes": ["Terminating"]})).is_empty());
    }
}

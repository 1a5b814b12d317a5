//! Which nodes a pod may use, apart from room.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, PodSpec, Taint, Toleration, Volume};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Constraints {
    selector: Labels,
    affinity: Option<NodeSelector>,
    tolerations: Vec<Toleration>,
}

impl Constraints {
    /// The error names a constraint that Oarlock cannot check, and so must not pass over.
    pub fn of(spec: &PodSpec) -> Result<Self, &'static str> {
        if let Some(what) = unsupported(spec) {
            return Err(what);
        }
        let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
        Ok(Self {
            selector: spec.node_selector.clone().unwrap_or_default(),
            affinity: affinity.and_then(|node| node.required_during_scheduling_ignored_during_execution.clone()),
            tolerations: spec.tolerations.clone().unwrap_or_default(),
        })
    }

    pub fn selects(&self, name: &str, labels: &Labels) -> bool {
        let meets = |rule: &NodeSelectorRequirement, value: Option<&str>| {
            requirement_holds(&rule.operator, rule.values.as_deref().unwrap_or_default(), value)
        };
        has_all(labels, &self.selector)
            && self.affinity.as_ref().is_none_or(|affinity| {
                affinity.node_selector_terms.iter().any(|term| {
                    let by_label = term
                        .match_expressions
                        .iter()
                        .flatten()
                        .map(|r| meets(r, labels.get(&r.key).map(String::as_str)));
                    let by_field =
                        term.match_fields.iter().flatten().map(|r| r.key == "metadata.name" && meets(r, Some(name)));
                    // An empty term matches no node.
                    by_label.chain(by_field).reduce(|a, b| a && b).unwrap_or(false)
                })
            })
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        let text = |field: &Option<String>| field.clone().unwrap_or_default();
        let covers =
            |field: &Option<String>, actual: &str| field.as_deref().is_none_or(|f| f.is_empty() || f == actual);
        taint.effect == "PreferNoSchedule"
            || self.tolerations.iter().any(|toleration| {
                covers(&toleration.effect, &taint.effect)
                    && covers(&toleration.key, &taint.key)
                    && match toleration.operator.as_deref() {
                        Some("Exists") => true,
                        None | Some("" | "Equal") => text(&toleration.value) == text(&taint.value),
                        Some(_) => false,
                    }
            })
    }
}

fn unsupported(spec: &PodSpec) -> Option<&'static str> {
    fn any<T>(list: Option<&Vec<T>>) -> bool {
        list.is_some_and(|list| !list.is_empty())
    }
    let affinity = spec.affinity.as_ref();
    let attracts =
        affinity.and_then(|a| a.pod_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref());
    let repels = affinity
        .and_then(|a| a.pod_anti_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref());
    let mut ports =
        spec.containers.iter().chain(spec.init_containers.iter().flatten()).flat_map(|c| c.ports.iter().flatten());
    let mut spread = spec.topology_spread_constraints.iter().flatten();
    [
        (any(attracts), "required pod affinity"),
        (any(repels), "required pod anti-affinity"),
        (spread.any(|rule| rule.when_unsatisfiable != "ScheduleAnyway"), "a DoNotSchedule topology spread constraint"),
        (ports.any(|port| port.host_port.is_some_and(|port| port > 0)), "a host port"),
        (spec.volumes.iter().flatten().any(needs_scheduling), "a persistent or attached volume"),
        (any(spec.resource_claims.as_ref()), "a DRA resource claim"),
        (spec.scheduling_group.is_some(), "spec.schedulingGroup"),
    ]
    .into_iter()
    .find_map(|(used, what)| used.then_some(what))
}

/// Volumes that have a zone, an attach limit or an exclusive mode.
fn needs_scheduling(volume: &Volume) -> bool {
    volume.persistent_volume_claim.is_some()
        || volume.ephemeral.is_some()
        || volume.aws_elastic_block_store.is_some()
        || volume.azure_disk.is_some()
        || volume.azure_file.is_some()
        || volume.cinder.is_some()
        || volume.gce_persistent_disk.is_some()
        || volume.iscsi.is_some()
        || volume.portworx_volume.is_some()
        || volume.rbd.is_some()
        || volume.vsphere_volume.is_some()
}

/// A placed pod's required anti-affinity: it keeps matching pods out of its own topology domain.
#[derive(Clone, Debug, PartialEq)]
pub struct Repulsion {
    pub topology_key: String,
    selector: LabelSelector,
    /// `None` is every namespace. A namespace selector counts as that, which errs towards waiting.
    namespaces: Option<Vec<String>>,
}

impl Repulsion {
    pub fn all_of(spec: &PodSpec, namespace: &str) -> Vec<Self> {
        let rules = spec.affinity.as_ref().and_then(|affinity| affinity.pod_anti_affinity.as_ref());
        let terms =
            rules.iter().flat_map(|rules| rules.required_during_scheduling_ignored_during_execution.iter().flatten());
        terms
            .filter_map(|term| {
                let listed = term.namespaces.clone().filter(|list| !list.is_empty());
                Some(Self {
                    topology_key: term.topology_key.clone(),
                    selector: term.label_selector.clone()?,
                    namespaces: term
                        .namespace_selector
                        .is_none()
                        .then(|| listed.unwrap_or_else(|| vec![namespace.into()])),
                })
            })
            .collect()
    }

    pub fn repels(&self, namespace: &str, labels: &Labels) -> bool {
        self.namespaces.as_ref().is_none_or(|list| list.iter().any(|n| n == namespace))
            && selector_matches(&self.selector, labels)
    }
}

pub fn has_all(labels: &Labels, wanted: &Labels) -> bool {
    wanted.iter().all(|(key, value)| labels.get(key) == Some(value))
}

pub fn selector_matches(selector: &LabelSelector, labels: &Labels) -> bool {
    selector.match_labels.as_ref().is_none_or(|wanted| has_all(labels, wanted))
        && selector.match_expressions.iter().flatten().all(|rule| {
            requirement_holds(
                &rule.operator,
                rule.values.as_deref().unwrap_or_default(),
                labels.get(&rule.key).map(String::as_str),
            )
        })
}

fn requirement_holds(operator: &str, values: &[String], actual: Option<&str>) -> bool {
    let listed = actual.is_some_and(|actual| values.iter().any(|value| value == actual));
    let numbers = || Some((actual?.parse::<i64>().ok()?, values.first()?.parse::<i64>().ok()?));
    match operator {
        "In" => listed,
        "NotIn" => !listed,
        "Exists" => actual.is_some(),
        "DoesNotExist" => actual.is_none(),
        "Gt" => numbers().is_some_and(|(actual, bound)| actual > bound),
        "Lt" => numbers().is_some_and(|(actual, bound)| actual < bound),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn constraints(spec: Value) -> Result<Constraints, &'static str> {
        Constraints::of(&from_value(spec).unwrap())
    }

    #[test]
    fn any_term_may_match_and_an_empty_one_never_does() {
        let selects = |terms: Value| {
            let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
            constraints(json!({"affinity": {"nodeAffinity": required}}))
                .unwrap()
                .selects("n1", &[("gen".into(), "9".into())].into())
        };
        let term = |operator: &str, value: &str| json!({"matchExpressions": [{"key": "gen", "operator": operator, "values": [value]}]});
        assert!(selects(json!([term("Lt", "9"), term("Gt", "8")])));
        assert!(!selects(json!([term("NotIn", "9"), {}])));
        assert!(selects(json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}])));
    }

    #[test]
    fn a_toleration_must_match_key_value_and_effect() {
        let taint: Taint = from_value(json!({"key": "k", "value": "v", "effect": "NoSchedule"})).unwrap();
        let tolerates =
            |toleration: Value| constraints(json!({"tolerations": [toleration]})).unwrap().tolerates(&taint);
        assert!(tolerates(json!({"operator": "Exists"})));
        assert!(tolerates(json!({"key": "k", "value": "v"})));
        assert!(!tolerates(json!({"key": "k", "value": "w"})));
        assert!(!tolerates(json!({"key": "k", "operator": "Exists", "effect": "NoExecute"})));
    }

    #[test]
    fn a_constraint_that_cannot_be_checked_is_named() {
        let port = json!({"containers": [{"name": "c", "ports": [{"containerPort": 1, "hostPort": 1}]}]});
        assert_eq!(constraints(port), Err("a host port"));
        assert!(constraints(json!({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}]})).is_err());
        assert!(constraints(json!({"schedulingGroup": {}})).is_err());
        assert!(constraints(json!({"volumes": [{"name": "v", "emptyDir": {}}]})).is_ok());
    }
}

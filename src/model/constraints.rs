//! Which nodes a pod may use and which it likes, apart from room.

use k8s_openapi::api::core::v1::{
    Affinity, NodeAffinity, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PodSpec,
    PreferredSchedulingTerm, Taint, Toleration, Volume,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};

use super::features::{self, Feature};
use super::inter_pod_affinity::Rules;
use super::node::Node;
use super::{Labels, Signature};

pub const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";
const SOFT: &str = "PreferNoSchedule";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Constraints {
    selector: Labels,
    affinity: Option<NodeSelector>,
    preferred: Vec<PreferredSchedulingTerm>,
    tolerations: Vec<Toleration>,
    features: Vec<Feature>,
    pub rules: Rules,
    /// Of all but the rules, so of which nodes the pod may use and which it prefers.
    pub signature: Signature,
}

impl Constraints {
    /// The error names a constraint that Oarlock cannot check, and so must not pass over.
    pub fn of(spec: &PodSpec, namespace: &str, labels: &Labels) -> Result<Self, &'static str> {
        let unsupported = [
            (
                spec.volumes.iter().flatten().any(is_inline_disk),
                "an in-tree disk volume that is not behind a claim",
            ),
            (
                spec.resource_claims.iter().flatten().any(|own| {
                    own.resource_claim_name.is_none() && own.resource_claim_template_name.is_none()
                }),
                "a resource claim of an unknown kind",
            ),
        ];
        if let Some((_, what)) = unsupported.into_iter().find(|(used, _)| *used) {
            return Err(what);
        }
        let affinity = spec
            .affinity
            .as_ref()
            .and_then(|affinity| affinity.node_affinity.clone())
            .unwrap_or_default();
        let mut constraints = Self {
            selector: spec.node_selector.clone().unwrap_or_default(),
            affinity: affinity.required_during_scheduling_ignored_during_execution,
            preferred: affinity
                .preferred_during_scheduling_ignored_during_execution
                .unwrap_or_default(),
            tolerations: spec.tolerations.clone().unwrap_or_default(),
            features: features::needed_by(spec),
            rules: Rules::of(spec, namespace, labels),
            signature: Signature::default(),
        };
        let Self {
            selector,
            affinity,
            preferred,
            tolerations,
            features,
            ..
        } = &constraints;
        constraints.signature =
            Signature::of_debug(&(selector, affinity, preferred, tolerations, features));
        Ok(constraints)
    }

    pub fn selector(&self) -> &Labels {
        &self.selector
    }

    /// Whether other pods bear on where it may go.
    pub fn has_rules(&self) -> bool {
        self.rules != Rules::default()
    }

    /// Only the part that says which nodes the pod may use, by their labels.
    pub fn selection(&self) -> Self {
        Self {
            selector: self.selector.clone(),
            affinity: self.affinity.clone(),
            ..Self::default()
        }
    }

    /// A spec that may use the same nodes.
    pub fn node_rules(&self) -> PodSpec {
        let node_affinity = NodeAffinity {
            required_during_scheduling_ignored_during_execution: self.affinity.clone(),
            ..NodeAffinity::default()
        };
        PodSpec {
            node_selector: Some(self.selector.clone()),
            affinity: Some(Affinity {
                node_affinity: Some(node_affinity),
                ..Affinity::default()
            }),
            tolerations: Some(self.tolerations.clone()),
            ..PodSpec::default()
        }
    }

    /// What checking one node costs, where a usual pod's constraints cost 1.
    pub fn size(&self) -> usize {
        let required = self
            .affinity
            .iter()
            .flat_map(|affinity| &affinity.node_selector_terms);
        let terms = required.chain(self.preferred.iter().map(|term| &term.preference));
        let rules = terms.flat_map(|term| {
            term.match_expressions
                .iter()
                .chain(&term.match_fields)
                .flatten()
        });
        let values: usize = rules
            .map(|rule| 8 + rule.values.as_ref().map_or(0, Vec::len))
            .sum();
        1 + (values + 2 * self.tolerations.len()) / 64
    }

    /// Labels of which every node that the pod may use has one, if its selection names such.
    pub fn narrowing_labels(&self) -> Option<Vec<(&str, &str)>> {
        match self.selector.first_key_value() {
            Some((key, value)) => Some(vec![(key, value)]),
            None => narrowing_labels(self.affinity.as_ref()?),
        }
    }

    /// The keys of the node labels that decide which nodes the pod may use.
    pub fn label_keys(&self) -> impl Iterator<Item = &str> {
        let selected = self.selector.keys().map(String::as_str);
        selected.chain(self.affinity.iter().flat_map(label_keys))
    }

    pub fn selects(&self, node: &Node) -> bool {
        has_all(&node.labels, &self.selector)
            && self
                .affinity
                .as_ref()
                .is_none_or(|affinity| node_matches(affinity, node))
    }

    /// The key of a taint that keeps the pod off the node.
    pub fn untolerated<'a>(&self, node: &'a Node) -> Option<&'a str> {
        node.taints
            .iter()
            .find(|taint| taint.effect != SOFT && !self.tolerates(taint))
            .map(|taint| &*taint.key)
    }

    pub fn missing_feature(&self, node: &Node) -> Option<Feature> {
        let mut needed = self.features.iter().copied();
        needed.find(|feature| !node.features.contains(feature))
    }

    pub fn ignores_cordons(&self) -> bool {
        self.tolerates(&Taint {
            key: CORDON_TAINT.into(),
            effect: "NoSchedule".into(),
            ..Taint::default()
        })
    }

    pub fn soft_taints(&self, node: &Node) -> usize {
        node.taints
            .iter()
            .filter(|taint| taint.effect == SOFT && !self.tolerates(taint))
            .count()
    }

    /// The weights of the preferred node affinity terms that the node meets.
    pub fn affinity_score(&self, node: &Node) -> i64 {
        self.preferred
            .iter()
            .filter(|term| term_matches(&term.preference, node))
            .map(|term| i64::from(term.weight))
            .sum()
    }

    fn tolerates(&self, taint: &Taint) -> bool {
        let covers = |field: &Option<String>, actual: &str| {
            field
                .as_deref()
                .is_none_or(|field| field.is_empty() || field == actual)
        };
        let actual = taint.value.as_deref().unwrap_or_default();
        self.tolerations.iter().any(|toleration| {
            let value = toleration.value.as_deref().unwrap_or_default();
            let numbers = || plain_integer(actual).zip(plain_integer(value));
            covers(&toleration.effect, &taint.effect)
                && covers(&toleration.key, &taint.key)
                && match toleration.operator.as_deref() {
                    Some("Exists") => true,
                    None | Some("" | "Equal") => actual == value,
                    Some("Gt") => numbers().is_some_and(|(actual, bound)| actual > bound),
                    Some("Lt") => numbers().is_some_and(|(actual, bound)| actual < bound),
                    Some(_) => false,
                }
        })
    }
}

/// In a taint or a toleration, Kubernetes takes no plus sign and no leading zero.
fn plain_integer(text: &str) -> Option<i64> {
    text.parse()
        .ok()
        .filter(|number: &i64| number.to_string() == text)
}

/// These have attach limits and conflicts of their own.
fn is_inline_disk(volume: &Volume) -> bool {
    volume.aws_elastic_block_store.is_some()
        || volume.azure_disk.is_some()
        || volume.azure_file.is_some()
        || volume.cinder.is_some()
        || volume.gce_persistent_disk.is_some()
        || volume.iscsi.is_some()
        || volume.portworx_volume.is_some()
        || volume.rbd.is_some()
        || volume.vsphere_volume.is_some()
}

pub fn has_all(labels: &Labels, wanted: &Labels) -> bool {
    wanted
        .iter()
        .all(|(key, value)| labels.get(key) == Some(value))
}

pub fn node_matches(selector: &NodeSelector, node: &Node) -> bool {
    selector
        .node_selector_terms
        .iter()
        .any(|term| term_matches(term, node))
}

pub fn label_keys(selector: &NodeSelector) -> impl Iterator<Item = &str> {
    let terms = selector.node_selector_terms.iter();
    let rules = terms.flat_map(|term| term.match_expressions.iter().flatten());
    rules.map(|rule| rule.key.as_str())
}

/// Labels of which every node that matches has one, if each term names such.
pub fn narrowing_labels(selector: &NodeSelector) -> Option<Vec<(&str, &str)>> {
    let mut labels = Vec::new();
    for term in &selector.node_selector_terms {
        let rule = term
            .match_expressions
            .iter()
            .flatten()
            .find(|rule| rule.operator == "In")?;
        labels.extend(
            rule.values
                .iter()
                .flatten()
                .map(|value| (rule.key.as_str(), value.as_str())),
        );
    }
    Some(labels)
}

/// An empty term matches no node.
fn term_matches(term: &NodeSelectorTerm, node: &Node) -> bool {
    let meets = |rule: &NodeSelectorRequirement, value| {
        requirement_holds(
            &rule.operator,
            rule.values.as_deref().unwrap_or_default(),
            value,
        )
    };
    let by_label = term
        .match_expressions
        .iter()
        .flatten()
        .map(|rule| meets(rule, node.labels.get(&rule.key)));
    let by_field = term
        .match_fields
        .iter()
        .flatten()
        .map(|rule| rule.key == "metadata.name" && meets(rule, Some(&node.name)));
    by_label
        .chain(by_field)
        .reduce(|a, b| a && b)
        .unwrap_or(false)
}

pub fn selector_matches(selector: &LabelSelector, labels: &Labels) -> bool {
    Selector::try_from(selector.clone()).is_ok_and(|selector| selector.matches(labels))
}

fn requirement_holds(operator: &str, values: &[String], actual: Option<&String>) -> bool {
    let listed = actual.is_some_and(|actual| values.contains(actual));
    let numbers = || {
        Some((
            actual?.parse::<i64>().ok()?,
            values.first()?.parse::<i64>().ok()?,
        ))
    };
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
        Constraints::of(&from_value(spec).unwrap(), "ns", &Labels::new())
    }

    #[test]
    fn any_term_may_match_and_an_empty_one_never_does() {
        let node = Node {
            name: "n1".into(),
            labels: [("gen".into(), "9".into())].into(),
            ..Node::default()
        };
        let selects = |terms: Value| {
            let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
            constraints(json!({"affinity": {"nodeAffinity": required}}))
                .unwrap()
                .selects(&node)
        };
        let term = |operator: &str, value: &str| json!({"matchExpressions": [{"key": "gen", "operator": operator, "values": [value]}]});
        assert!(selects(json!([term("Lt", "9"), term("Gt", "8")])));
        assert!(!selects(json!([term("NotIn", "9"), {}])));
        assert!(selects(
            json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}])
        ));
    }

    #[test]
    fn a_toleration_must_match_key_value_and_effect() {
        let taint: Taint =
            from_value(json!({"key": "k", "value": "v", "effect": "NoSchedule"})).unwrap();
        let tolerates = |toleration: Value| {
            constraints(json!({"tolerations": [toleration]}))
                .unwrap()
                .tolerates(&taint)
        };
        assert!(tolerates(json!({"operator": "Exists"})));
        assert!(tolerates(json!({"key": "k", "value": "v"})));
        assert!(!tolerates(json!({"key": "j", "value": "v"})));
        assert!(!tolerates(json!({"key": "k", "value": "w"})));
        assert!(!tolerates(
            json!({"key": "k", "operator": "Exists", "effect": "NoExecute"})
        ));
    }

    #[test]
    fn a_constraint_that_cannot_be_checked_is_named() {
        assert_eq!(
            constraints(json!({"resourceClaims": [{"name": "gpu"}]})),
            Err("a resource claim of an unknown kind")
        );
        assert_eq!(
            constraints(json!({"volumes": [{"name": "v", "gcePersistentDisk": {"pdName": "d"}}]})),
            Err("an in-tree disk volume that is not behind a claim")
        );
        assert!(constraints(json!({"volumes": [{"name": "v", "emptyDir": {}}]})).is_ok());
    }

    #[test]
    fn gt_and_lt_hold_the_taints_number_against_the_tolerations() {
        let tolerates = |actual: &str, operator: &str, bound: &str| {
            let taint = json!({"key": "sla", "value": actual, "effect": "NoSchedule"});
            let toleration = json!({"key": "sla", "operator": operator, "value": bound});
            let constraints = constraints(json!({"tolerations": [toleration]})).unwrap();
            constraints.tolerates(&from_value(taint).unwrap())
        };
        assert!(tolerates("1000", "Gt", "950") && tolerates("-1", "Lt", "0"));
        for (actual, operator) in [
            ("950", "Gt"),
            ("950", "Lt"),
            ("1000", "Lt"),
            ("01000", "Gt"),
            ("high", "Gt"),
            ("", "Lt"),
        ] {
            assert!(!tolerates(actual, operator, "950"), "{actual} {operator}");
        }
    }
}

//! Rules about other pods: affinity, anti-affinity and topology spread, with kube-scheduler's meaning.

use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;
use k8s_openapi::api::core::v1::{PodAffinityTerm, PodSpec, TopologySpreadConstraint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Expression, Selector, SelectorExt};

use super::{Labels, Signature};

/// What the rules can see of a pod.
#[derive(Clone, Copy)]
pub struct PodIdentity<'a> {
    pub namespace: &'a str,
    pub namespace_labels: &'a Labels,
    pub labels: &'a Labels,
}

/// Something that a pod has, and that a term can be looked up by.
#[derive(Clone, Copy, Hash)]
pub enum Anchor<'a> {
    Label(&'a str, &'a str),
    LabelKey(&'a str),
    Namespace(&'a str),
    NamespaceLabel(&'a str, &'a str),
    NamespaceLabelKey(&'a str),
    /// Every pod has this one.
    Any,
}

impl<'a> PodIdentity<'a> {
    pub fn anchors(self) -> impl Iterator<Item = Anchor<'a>> {
        let own = self
            .labels
            .iter()
            .flat_map(|(key, value)| [Anchor::Label(key, value), Anchor::LabelKey(key)]);
        let inherited = self.namespace_labels.iter().flat_map(|(key, value)| {
            [
                Anchor::NamespaceLabel(key, value),
                Anchor::NamespaceLabelKey(key),
            ]
        });
        own.chain(inherited)
            .chain([Anchor::Namespace(self.namespace), Anchor::Any])
    }
}

#[derive(Debug)]
struct PodSelector {
    /// Absent matches no pod.
    labels: Option<Vec<Expression>>,
    namespaces: Vec<String>,
    namespace_labels: Option<Vec<Expression>>,
}

fn expressions(selector: Option<&LabelSelector>) -> Option<Vec<Expression>> {
    Some(
        Selector::try_from(selector?.clone())
            .ok()?
            .into_iter()
            .collect(),
    )
}

fn all_match(expressions: Option<&[Expression]>, labels: &Labels) -> bool {
    expressions.is_some_and(|all| all.iter().all(|expression| expression.matches(labels)))
}

/// For each expression that asks for a label, the anchors of which a matching object has one.
fn anchors_of<'a>(
    expressions: Option<&'a [Expression]>,
    by_value: fn(&'a str, &'a str) -> Anchor<'a>,
    by_key: fn(&'a str) -> Anchor<'a>,
) -> impl Iterator<Item = Vec<Anchor<'a>>> {
    expressions
        .into_iter()
        .flatten()
        .filter_map(move |expression| match expression {
            Expression::Equal(key, value) => Some(vec![by_value(key, value)]),
            Expression::In(key, values) => {
                Some(values.iter().map(|value| by_value(key, value)).collect())
            }
            Expression::Exists(key) => Some(vec![by_key(key)]),
            _ => None,
        })
}

impl PodSelector {
    fn of(term: &PodAffinityTerm, namespace: &str) -> Self {
        let mut namespaces = term.namespaces.clone().unwrap_or_default();
        if namespaces.is_empty() && term.namespace_selector.is_none() {
            namespaces.push(namespace.into());
        }
        Self {
            labels: expressions(term.label_selector.as_ref()),
            namespaces,
            namespace_labels: expressions(term.namespace_selector.as_ref()),
        }
    }

    fn has_in_scope(&self, pod: PodIdentity) -> bool {
        self.namespaces
            .iter()
            .any(|namespace| namespace == pod.namespace)
            || all_match(self.namespace_labels.as_deref(), pod.namespace_labels)
    }

    fn matches(&self, pod: PodIdentity) -> bool {
        self.has_in_scope(pod) && all_match(self.labels.as_deref(), pod.labels)
    }
}

/// Some pods, counted by the value of a node label.
#[derive(Debug)]
pub struct Term {
    pub topology_key: String,
    pub signature: Signature,
    /// A pod must match all of them.
    selectors: Arc<[PodSelector]>,
}

impl PartialEq for Term {
    fn eq(&self, other: &Self) -> bool {
        self.signature == other.signature
    }
}

impl Term {
    fn new(topology_key: &str, selectors: Arc<[PodSelector]>) -> Arc<Self> {
        let signature = Signature::of_debug(&(topology_key, &selectors));
        Arc::new(Self {
            topology_key: topology_key.into(),
            signature,
            selectors,
        })
    }

    fn of(term: &PodAffinityTerm, namespace: &str) -> Arc<Self> {
        Self::new(
            &term.topology_key,
            [PodSelector::of(term, namespace)].into(),
        )
    }

    /// A pod's required anti-affinity, which binds other pods too once it is placed.
    pub fn required_anti_affinity(spec: &PodSpec, namespace: &str) -> Arc<[Arc<Self>]> {
        let rules = spec
            .affinity
            .as_ref()
            .and_then(|affinity| affinity.pod_anti_affinity.as_ref());
        let Some(terms) = rules.and_then(|rules| {
            rules
                .required_during_scheduling_ignored_during_execution
                .as_ref()
        }) else {
            return Arc::default();
        };
        terms
            .iter()
            .map(|term| Self::of(term, namespace))
            .unique_by(|term| term.signature)
            .collect()
    }

    pub fn matches(&self, pod: PodIdentity) -> bool {
        self.selectors.iter().all(|selector| selector.matches(pod))
    }

    /// False when it matches no pod that differs from this one only in the `varying` labels.
    pub fn may_match(&self, pod: PodIdentity, varying: &BTreeSet<&str>) -> bool {
        let may_hold = |expression: &Expression| {
            let (Expression::In(key, _)
            | Expression::NotIn(key, _)
            | Expression::Equal(key, _)
            | Expression::NotEqual(key, _)
            | Expression::Exists(key)
            | Expression::DoesNotExist(key)) = expression;
            varying.contains(key.as_str()) || expression.matches(pod.labels)
        };
        self.selectors.iter().all(|selector| {
            selector.has_in_scope(pod)
                && selector
                    .labels
                    .as_ref()
                    .is_some_and(|all| all.iter().all(may_hold))
        })
    }

    /// What one call of `matches` costs, at most.
    pub fn size(&self) -> usize {
        self.selectors
            .iter()
            .map(|selector| 1 + selector.labels.as_ref().map_or(0, Vec::len))
            .sum()
    }

    /// Ways to look the term up. A pod that matches has one anchor of each list, so any one list will do.
    pub fn anchors(&self) -> Vec<Vec<Anchor<'_>>> {
        let Some(selector) = self
            .selectors
            .first()
            .filter(|selector| selector.labels.is_some())
        else {
            return vec![Vec::new()];
        };
        let mut lists: Vec<_> =
            anchors_of(selector.labels.as_deref(), Anchor::Label, Anchor::LabelKey).collect();
        let listed = || {
            selector
                .namespaces
                .iter()
                .map(|name| Anchor::Namespace(name))
        };
        if selector.namespace_labels.is_none() {
            lists.push(listed().collect());
        }
        for by_label in anchors_of(
            selector.namespace_labels.as_deref(),
            Anchor::NamespaceLabel,
            Anchor::NamespaceLabelKey,
        ) {
            lists.push(listed().chain(by_label).collect());
        }
        if lists.is_empty() {
            lists.push(vec![Anchor::Any]);
        }
        lists
    }
}

#[derive(Clone, Debug, PartialEq)]
#[allow(
    clippy::struct_excessive_bools,
    reason = "each is a field of the constraint"
)]
pub struct Spread {
    pub term: Arc<Term>,
    /// `DoNotSchedule`, as opposed to `ScheduleAnyway`.
    pub required: bool,
    pub max_skew: i64,
    pub min_domains: usize,
    pub honours_node_affinity: bool,
    pub honours_taints: bool,
    /// Whether the pod adds to the skew that it is checked against.
    pub selects_itself: bool,
}

impl Spread {
    fn of(rule: &TopologySpreadConstraint, namespace: &str, labels: &Labels) -> Self {
        let mut wanted = expressions(rule.label_selector.as_ref());
        if let Some(wanted) = &mut wanted {
            for key in rule.match_label_keys.iter().flatten() {
                wanted.extend(
                    labels
                        .get(key)
                        .map(|value| Expression::Equal(key.clone(), value.clone())),
                );
            }
        }
        let selects_itself = all_match(wanted.as_deref(), labels);
        // kube-scheduler counts no pod for an empty selector.
        let selector = PodSelector {
            labels: wanted.filter(|wanted| !wanted.is_empty()),
            namespaces: vec![namespace.into()],
            namespace_labels: None,
        };
        Self {
            term: Term::new(&rule.topology_key, [selector].into()),
            required: rule.when_unsatisfiable != "ScheduleAnyway",
            max_skew: rule.max_skew.into(),
            min_domains: rule.min_domains.unwrap_or(1).try_into().unwrap_or(1),
            honours_node_affinity: rule.node_affinity_policy.as_deref() != Some("Ignore"),
            honours_taints: rule.node_taints_policy.as_deref() == Some("Honor"),
            selects_itself,
        }
    }
}

/// A waiting pod's rules, but for its required anti-affinity.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    /// One for each topology key. Each counts only the pods that match all of the pod's terms.
    pub required_affinity: Vec<Arc<Term>>,
    /// With their weights, which are negative for anti-affinity.
    pub preferred: Vec<(i64, Arc<Term>)>,
    pub spread: Vec<Spread>,
}

impl Rules {
    pub fn of(spec: &PodSpec, namespace: &str, labels: &Labels) -> Self {
        let mut rules = Self::default();
        for rule in spec.topology_spread_constraints.iter().flatten() {
            rules.spread.push(Spread::of(rule, namespace, labels));
        }
        let Some(affinity) = &spec.affinity else {
            return rules;
        };
        if let Some(near) = &affinity.pod_affinity {
            let terms = near
                .required_during_scheduling_ignored_during_execution
                .as_deref()
                .unwrap_or_default();
            let selectors: Arc<[PodSelector]> = terms
                .iter()
                .map(|term| PodSelector::of(term, namespace))
                .collect();
            let shared = Signature::of_debug(&selectors);
            for key in terms.iter().map(|term| &term.topology_key).unique() {
                let (signature, selectors) =
                    (Signature::of(&(shared, key)), Arc::clone(&selectors));
                rules.required_affinity.push(Arc::new(Term {
                    topology_key: key.clone(),
                    signature,
                    selectors,
                }));
            }
            for term in near
                .preferred_during_scheduling_ignored_during_execution
                .iter()
                .flatten()
            {
                rules.preferred.push((
                    term.weight.into(),
                    Term::of(&term.pod_affinity_term, namespace),
                ));
            }
        }
        if let Some(apart) = &affinity.pod_anti_affinity {
            for term in apart
                .preferred_during_scheduling_ignored_during_execution
                .iter()
                .flatten()
            {
                rules.preferred.push((
                    -i64::from(term.weight),
                    Term::of(&term.pod_affinity_term, namespace),
                ));
            }
        }
        rules
    }
}

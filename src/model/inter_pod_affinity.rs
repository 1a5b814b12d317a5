//! Rules about other pods: affinity, anti-affinity and topology spread, with kube-scheduler's meaning.
//!
//! Each distinct rule becomes one tally of pods by topology value. Seating a member updates the tallies
//! that count it, so members see each other as they would see pods that were placed earlier.

use std::collections::{BTreeMap, HashMap, HashSet};

use k8s_openapi::api::core::v1::{
    PodAffinityTerm, PodSpec, TopologySpreadConstraint, WeightedPodAffinityTerm,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::constraints::{Constraints, Labels, selector_matches};
use super::node::Node;

/// What the rules can see of a pod.
#[derive(Clone, Copy)]
pub struct Identity<'a> {
    pub namespace: &'a str,
    pub namespace_labels: &'a Labels,
    pub labels: &'a Labels,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Term {
    key: String,
    selector: Option<LabelSelector>,
    namespaces: Vec<String>,
    namespace_selector: Option<LabelSelector>,
}

impl Term {
    fn of(term: &PodAffinityTerm, namespace: &str) -> Self {
        let mut namespaces = term.namespaces.clone().unwrap_or_default();
        if namespaces.is_empty() && term.namespace_selector.is_none() {
            namespaces.push(namespace.into());
        }
        let (key, selector) = (term.topology_key.clone(), term.label_selector.clone());
        Self {
            key,
            selector,
            namespaces,
            namespace_selector: term.namespace_selector.clone(),
        }
    }

    /// A pod's required anti-affinity, which binds other pods too once it is placed.
    pub fn repelling(spec: &PodSpec, namespace: &str) -> Vec<Self> {
        let rules = spec
            .affinity
            .as_ref()
            .and_then(|affinity| affinity.pod_anti_affinity.as_ref());
        let terms = rules.iter().flat_map(|rules| {
            rules
                .required_during_scheduling_ignored_during_execution
                .iter()
                .flatten()
        });
        terms.map(|term| Self::of(term, namespace)).collect()
    }

    fn matches(&self, pod: Identity) -> bool {
        let in_scope = self
            .namespaces
            .iter()
            .any(|namespace| namespace == pod.namespace)
            || self
                .namespace_selector
                .as_ref()
                .is_some_and(|selector| selector_matches(selector, pod.namespace_labels));
        in_scope
            && self
                .selector
                .as_ref()
                .is_some_and(|selector| selector_matches(selector, pod.labels))
    }
}

/// A waiting pod's other rules.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    attracting: Vec<Term>,
    /// Preferred terms. Anti-affinity has negative weights.
    weighted: Vec<(i64, Term)>,
    spread: Vec<TopologySpreadConstraint>,
}

impl Rules {
    pub fn of(spec: &PodSpec, namespace: &str, labels: &Labels) -> Self {
        let affinity = spec.affinity.clone().unwrap_or_default();
        let (near, apart) = (
            affinity.pod_affinity.unwrap_or_default(),
            affinity.pod_anti_affinity.unwrap_or_default(),
        );
        let weigh = |terms: Option<Vec<WeightedPodAffinityTerm>>, sign: i64| {
            terms.into_iter().flatten().map(move |term| {
                (
                    sign * i64::from(term.weight),
                    Term::of(&term.pod_affinity_term, namespace),
                )
            })
        };
        let mut spread = spec.topology_spread_constraints.clone().unwrap_or_default();
        for rule in &mut spread {
            let own = rule
                .match_label_keys
                .take()
                .into_iter()
                .flatten()
                .filter_map(|key| Some((key.clone(), labels.get(&key)?.clone())));
            for (key, value) in own {
                rule.label_selector.iter_mut().for_each(|selector| {
                    _ = selector
                        .match_labels
                        .get_or_insert_default()
                        .insert(key.clone(), value.clone());
                });
            }
        }
        Self {
            attracting: near
                .required_during_scheduling_ignored_during_execution
                .iter()
                .flatten()
                .map(|term| Term::of(term, namespace))
                .collect(),
            weighted: weigh(near.preferred_during_scheduling_ignored_during_execution, 1)
                .chain(weigh(
                    apart.preferred_during_scheduling_ignored_during_execution,
                    -1,
                ))
                .collect(),
            spread,
        }
    }

    /// Whether another pod's arrival can let this one in.
    pub fn awaits_others(&self) -> bool {
        !self.attracting.is_empty() || self.spread.iter().any(is_hard)
    }
}

fn is_hard(rule: &TopologySpreadConstraint) -> bool {
    rule.when_unsatisfiable != "ScheduleAnyway"
}

/// A pod that is on a node, or that one is being kept for.
#[derive(Clone, Copy)]
pub struct Neighbour<'a> {
    pub identity: Identity<'a>,
    pub repelling: &'a [Term],
    pub node: &'a Node,
    pub terminating: bool,
    /// It may never come, so nothing can rely on it.
    pub expected: bool,
}

#[derive(Clone, Copy)]
pub struct Newcomer<'a> {
    pub identity: Identity<'a>,
    pub repelling: &'a [Term],
    pub constraints: &'a Constraints,
}

/// Which pods a tally counts.
#[derive(Clone, Copy, PartialEq)]
enum Counted<'a> {
    Matching(&'a Term),
    /// Required affinity counts only the pods that match all of its terms.
    MatchingAll(&'a [Term]),
    /// The pods that have this anti-affinity term.
    Owning(&'a Term),
    Spread(&'a TopologySpreadConstraint, &'a str, &'a Constraints),
}

impl Counted<'_> {
    fn includes(self, pod: Identity, repelling: &[Term]) -> bool {
        match self {
            Self::Matching(term) => term.matches(pod),
            Self::MatchingAll(terms) => terms.iter().all(|term| term.matches(pod)),
            Self::Owning(term) => repelling.contains(term),
            Self::Spread(rule, namespace, _) => {
                let selective = |s: &&LabelSelector| {
                    s.match_labels.iter().any(|l| !l.is_empty())
                        || s.match_expressions.iter().any(|e| !e.is_empty())
                };
                namespace == pod.namespace
                    && rule
                        .label_selector
                        .as_ref()
                        .filter(selective)
                        .is_some_and(|s| selector_matches(s, pod.labels))
            }
        }
    }
}

#[derive(Clone, Debug, Default)]
struct Tally<'a> {
    key: &'a str,
    counts: HashMap<&'a str, i64>,
    /// How many values have each count.
    levels: BTreeMap<i64, usize>,
    /// Pods that room is kept for, by node. They count only against their own node.
    expected: HashMap<&'a str, i64>,
    /// The only nodes that count, for topology spread.
    eligible: Option<HashSet<&'a str>>,
}

impl<'a> Tally<'a> {
    fn value(&self, node: &'a Node) -> Option<&'a String> {
        node.labels.get(self.key).filter(|_| {
            self.eligible
                .as_ref()
                .is_none_or(|nodes| nodes.contains(&*node.name))
        })
    }

    fn add(&mut self, node: &'a Node, pods: i64) {
        let Some(value) = self.value(node) else {
            return;
        };
        let before = self.counts.get(value.as_str()).copied();
        if let Some((level, values)) = before.and_then(|level| self.levels.remove_entry(&level)) {
            self.levels
                .extend((values > 1).then_some((level, values - 1)));
        }
        let after = before.unwrap_or(0) + pods;
        self.counts.insert(value, after);
        *self.levels.entry(after).or_default() += 1;
    }

    /// `None` for a node without the label.
    fn at(&self, node: &Node) -> Option<i64> {
        node.labels
            .get(self.key)
            .map(|value| self.counts.get(value.as_str()).copied().unwrap_or(0))
    }

    fn expected_at(&self, node: &Node) -> i64 {
        self.expected.get(&*node.name).copied().unwrap_or(0)
    }

    /// How far the node's value is above the lowest, with the pods that are expected on the node.
    fn skew(&self, node: &Node, min_domains: usize) -> Option<i64> {
        let (own, expected) = (self.at(node)?, self.expected_at(node));
        let others = self
            .levels
            .iter()
            .find(|(level, values)| expected == 0 || **level != own || **values > 1);
        let least = others.map_or(own + expected, |(level, _)| (own + expected).min(*level));
        Some(
            own + expected
                - if self.counts.len() < min_domains {
                    0
                } else {
                    least
                },
        )
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Check {
    Avoid(usize),
    /// The first of a set of pods that want to be near each other has no one to be near.
    Attract {
        tallies: Vec<usize>,
        may_be_first: bool,
    },
    Spread {
        tally: usize,
        allowance: i64,
        min_domains: usize,
    },
    Prefer(usize, i64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Clash {
    AntiAffinity,
    Affinity,
    Spread,
}

/// One member's part in the tallies.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ties {
    checks: Vec<Check>,
    counted_in: Vec<usize>,
}

impl Ties {
    pub fn is_free(&self) -> bool {
        self.checks
            .iter()
            .all(|check| matches!(check, Check::Prefer(..)))
    }

    /// Whether a node that refuses it can accept it after another member is seated.
    pub fn depends_on_order(&self) -> bool {
        self.checks
            .iter()
            .any(|check| matches!(check, Check::Attract { .. } | Check::Spread { .. }))
    }

    pub fn has_preferences(&self) -> bool {
        self.checks
            .iter()
            .any(|check| matches!(check, Check::Prefer(..)))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Tallies<'a>(Vec<Tally<'a>>);

impl<'a> Tallies<'a> {
    /// `repellers` are the neighbours with anti-affinity. `everyone` is called only if a rule needs the rest.
    pub fn count<All: Iterator<Item = Neighbour<'a>>>(
        members: &[Newcomer<'a>],
        nodes: &[&'a Node],
        repellers: &[Neighbour<'a>],
        everyone: impl Fn() -> All,
    ) -> (Self, Vec<Ties>) {
        let mut repelling: Vec<&Term> = Vec::new();
        for term in repellers
            .iter()
            .flat_map(|pod| pod.repelling)
            .chain(members.iter().flat_map(|member| member.repelling))
        {
            if !repelling.contains(&term) {
                repelling.push(term);
            }
        }
        let mut wanted: Vec<(Counted, &str)> = Vec::new();
        let checks: Vec<_> = members
            .iter()
            .map(|member| checks(member, &repelling, &mut wanted))
            .collect();
        let counted_in = |member: &Newcomer| {
            (0..wanted.len())
                .filter(|&at| wanted[at].0.includes(member.identity, member.repelling))
                .collect()
        };
        let ties = members
            .iter()
            .zip(checks)
            .map(|(member, checks)| Ties {
                checks,
                counted_in: counted_in(member),
            })
            .collect();

        let tally = |&(counted, key): &(Counted<'a>, &'a str)| {
            let mut tally = Tally {
                key,
                ..Tally::default()
            };
            if let Counted::Spread(rule, _, constraints) = counted {
                tally.eligible = Some(
                    nodes
                        .iter()
                        .filter(|node| spreads_over(rule, constraints, node))
                        .map(|node| &*node.name)
                        .collect(),
                );
                for node in nodes {
                    tally.add(node, 0);
                }
            }
            let mut add = |pod: Neighbour<'a>| {
                if (pod.terminating && matches!(counted, Counted::Spread(..)))
                    || !counted.includes(pod.identity, pod.repelling)
                {
                    return;
                }
                if !pod.expected {
                    tally.add(pod.node, 1);
                } else if tally.value(pod.node).is_some() {
                    *tally.expected.entry(&pod.node.name).or_default() += 1;
                }
            };
            if matches!(counted, Counted::Owning(_)) {
                repellers.iter().copied().for_each(&mut add);
            } else {
                everyone().for_each(&mut add);
            }
            tally
        };
        (Self(wanted.iter().map(tally).collect()), ties)
    }

    /// With -1, takes the member off again.
    pub fn seat(&mut self, ties: &Ties, node: &'a Node, pods: i64) {
        for &tally in &ties.counted_in {
            self.0[tally].add(node, pods);
        }
    }

    pub fn allow(&self, ties: &Ties, node: &Node) -> Result<(), Clash> {
        ties.checks.iter().try_for_each(|check| match check {
            Check::Avoid(tally)
                if self.0[*tally].at(node) > Some(0) || self.0[*tally].expected_at(node) > 0 =>
            {
                Err(Clash::AntiAffinity)
            }
            Check::Attract {
                tallies,
                may_be_first,
            } => {
                let first = *may_be_first
                    && tallies
                        .iter()
                        .all(|&tally| self.0[tally].levels.keys().all(|pods| *pods == 0));
                let near =
                    |&tally: &usize| self.0[tally].at(node).is_some_and(|pods| first || pods > 0);
                tallies
                    .iter()
                    .all(near)
                    .then_some(())
                    .ok_or(Clash::Affinity)
            }
            Check::Spread {
                tally,
                allowance,
                min_domains,
            } => self.0[*tally]
                .skew(node, *min_domains)
                .filter(|skew| skew <= allowance)
                .map(drop)
                .ok_or(Clash::Spread),
            Check::Avoid(_) | Check::Prefer(..) => Ok(()),
        })
    }

    /// Greater is better.
    pub fn liking(&self, ties: &Ties, node: &Node) -> i64 {
        let each = ties.checks.iter().map(|check| {
            if let Check::Prefer(tally, weight) = check {
                weight * self.0[*tally].at(node).unwrap_or(0)
            } else {
                0
            }
        });
        each.sum()
    }
}

fn checks<'a>(
    member: &Newcomer<'a>,
    repelling: &[&'a Term],
    wanted: &mut Vec<(Counted<'a>, &'a str)>,
) -> Vec<Check> {
    let mut tally = |counted: Counted<'a>, key: &'a str| {
        wanted
            .iter()
            .position(|known| *known == (counted, key))
            .unwrap_or_else(|| {
                wanted.push((counted, key));
                wanted.len() - 1
            })
    };
    let (rules, identity) = (&member.constraints.rules, member.identity);
    let mut checks: Vec<_> = member
        .repelling
        .iter()
        .map(|term| Check::Avoid(tally(Counted::Matching(term), &term.key)))
        .collect();
    checks.extend(
        repelling
            .iter()
            .filter(|term| term.matches(identity))
            .map(|term| Check::Avoid(tally(Counted::Owning(term), &term.key))),
    );
    if !rules.attracting.is_empty() {
        let all = Counted::MatchingAll(&rules.attracting);
        let tallies = rules
            .attracting
            .iter()
            .map(|term| tally(all, &term.key))
            .collect();
        checks.push(Check::Attract {
            tallies,
            may_be_first: all.includes(identity, &[]),
        });
    }
    checks.extend(
        rules.weighted.iter().map(|(weight, term)| {
            Check::Prefer(tally(Counted::Matching(term), &term.key), *weight)
        }),
    );
    for rule in &rules.spread {
        let tally = tally(
            Counted::Spread(rule, identity.namespace, member.constraints),
            &rule.topology_key,
        );
        let itself = rule
            .label_selector
            .as_ref()
            .is_some_and(|selector| selector_matches(selector, identity.labels));
        let (allowance, min_domains) = (
            i64::from(rule.max_skew) - i64::from(itself),
            rule.min_domains.unwrap_or(1).try_into().unwrap_or(1),
        );
        checks.push(if is_hard(rule) {
            Check::Spread {
                tally,
                allowance,
                min_domains,
            }
        } else {
            Check::Prefer(tally, -1)
        });
    }
    checks
}

fn spreads_over(rule: &TopologySpreadConstraint, constraints: &Constraints, node: &Node) -> bool {
    let mut alike = constraints
        .rules
        .spread
        .iter()
        .filter(|other| is_hard(other) == is_hard(rule));
    alike.all(|other| node.labels.contains_key(&other.topology_key))
        && (rule.node_affinity_policy.as_deref() == Some("Ignore") || constraints.selects(node))
        && (rule.node_taints_policy.as_deref() != Some("Honor")
            || constraints.untolerated(node).is_none())
}

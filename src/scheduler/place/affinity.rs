//! Turns the members' affinity and spread rules into counters of pods by domain, and checks against those.
//!
//! Placing a member updates the counters that count it, so members see each other as they see earlier pods.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::budget::Budget;
use crate::model::Signature;
use crate::model::constraints::Constraints;
use crate::model::fit::FilterFailure;
use crate::model::inter_pod_affinity::{Spread, Term};
use crate::model::node::Node;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::index::{
    Counted, Level, NodeId, Preference, TermIndex, TopologyCounts,
};
use crate::scheduler::cache::pod::PodEntry;

pub struct Counter {
    pub counted: Counted,
    pub level: Arc<Level>,
    /// Before any member is placed.
    pub counts: TopologyCounts,
    pub counts_members: bool,
}

/// Each names its counters by their indices.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Check {
    Avoid(usize),
    /// The first of a set of pods that want to be near each other has no one to be near.
    Attract {
        counters: Vec<usize>,
        may_be_first: bool,
    },
    Spread {
        counter: usize,
        allowance: i64,
        min_domains: usize,
    },
    Prefer {
        counter: usize,
        weight: i64,
    },
}

impl Check {
    /// Whether a node that it refuses can pass after another member is placed.
    pub fn depends_on_order(&self) -> bool {
        matches!(self, Self::Attract { .. } | Self::Spread { .. })
    }

    pub fn run(
        &self,
        node: NodeId,
        counters: &[Counter],
        counts: &[TopologyCounts],
    ) -> Result<(), FilterFailure<'static>> {
        let domain = |counter: usize| counters[counter].level.domain_of(node);
        let pods = |counter: usize| domain(counter).map(|domain| counts[counter].in_domain(domain));
        match *self {
            Self::Avoid(counter)
                if pods(counter) > Some(0) || counts[counter].nominated_on(node) > 0 =>
            {
                Err(FilterFailure::PodAntiAffinity)
            }
            Self::Attract {
                counters: ref own,
                may_be_first,
            } => {
                let is_first = may_be_first
                    && own
                        .iter()
                        .all(|&counter| counts[counter].occupied().is_empty());
                let is_near = own
                    .iter()
                    .all(|&counter| pods(counter).is_some_and(|pods| is_first || pods > 0));
                is_near.then_some(()).ok_or(FilterFailure::PodAffinity)
            }
            Self::Spread {
                counter,
                allowance,
                min_domains,
            } => {
                let skew = domain(counter).and_then(|domain| {
                    i64::try_from(counts[counter].skew(domain, node, min_domains)).ok()
                });
                skew.is_some_and(|skew| skew <= allowance)
                    .then_some(())
                    .ok_or(FilterFailure::TopologySpread)
            }
            Self::Avoid(_) | Self::Prefer { .. } => Ok(()),
        }
    }
}

/// One member's part in the counters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ties {
    pub checks: Vec<Check>,
    pub counted_in: Vec<usize>,
}

struct Builder<'a> {
    cache: &'a Cache,
    budget: &'a Budget,
    counters: Vec<Counter>,
    known: FxHashMap<Signature, usize>,
}

/// The counters that the members need, and each member's ties to them. Incomplete once the budget is exhausted.
pub fn count(
    cache: &Cache,
    members: &[(&PodEntry, &Constraints)],
    budget: &Budget,
) -> (Vec<Counter>, Vec<Arc<Ties>>) {
    let mut builder = Builder {
        cache,
        budget,
        counters: Vec::new(),
        known: FxHashMap::default(),
    };
    // Most members differ from the one before in nothing that a rule can see.
    let alike = |a: &(&PodEntry, &Constraints), b: &(&PodEntry, &Constraints)| {
        Arc::ptr_eq(&a.0.labels, &b.0.labels)
            && std::ptr::eq(a.1, b.1)
            && a.0.required_anti_affinity == b.0.required_anti_affinity
    };
    let runs: Vec<_> = members.chunk_by(alike).collect();

    // The terms that may keep a member away: those of pods on nodes, and the members' own.
    let identities: Vec<_> = runs
        .iter()
        .map(|run| cache.identity(&run[0].0.key.namespace, &run[0].0.labels))
        .collect();
    let mut anti_affinity = TermIndex::default();
    for term in cache.terms_against(&identities) {
        anti_affinity.insert(&term, ());
    }
    for terms in runs.chunk_by(|a, b| {
        Arc::ptr_eq(
            &a[0].0.required_anti_affinity,
            &b[0].0.required_anti_affinity,
        )
    }) {
        for term in terms[0][0].0.required_anti_affinity.iter() {
            anti_affinity.insert(term, ());
        }
    }
    let checks: Vec<Vec<Check>> = runs
        .iter()
        .map(|run| builder.checks(run[0].0, run[0].1, &anti_affinity))
        .collect();
    let mut ties: Vec<Arc<Ties>> = Vec::with_capacity(members.len());
    for (run, checks) in runs.iter().zip(checks) {
        let own = Ties {
            checks,
            counted_in: builder.counted_in(run[0].0),
        };
        let own = ties
            .last()
            .filter(|last| ***last == own)
            .cloned()
            .unwrap_or_else(|| Arc::new(own));
        ties.extend(std::iter::repeat_n(own, run.len()));
    }
    (builder.counters, ties)
}

impl Builder<'_> {
    fn counter(&mut self, counted: Counted) -> usize {
        match self.known.entry(counted.signature()) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                let level = self.cache.level(&counted.term().topology_key);
                let mut counts = TopologyCounts::default();
                if !self.budget.is_exhausted() {
                    let steps;
                    (counts, steps) = self.cache.topology_counts(&counted, &level);
                    self.budget.spend(steps);
                }
                self.counters.push(Counter {
                    counted,
                    level,
                    counts,
                    counts_members: false,
                });
                *new.insert(self.counters.len() - 1)
            }
        }
    }

    fn matching(&mut self, term: &Arc<Term>) -> usize {
        self.counter(Counted::Matching(Arc::clone(term)))
    }

    fn checks(
        &mut self,
        pod: &PodEntry,
        constraints: &Constraints,
        anti_affinity: &TermIndex<()>,
    ) -> Vec<Check> {
        let mut checks = Vec::new();
        if self.budget.is_exhausted() {
            return checks;
        }
        let (identity, rules) = (
            self.cache.identity(&pod.key.namespace, &pod.labels),
            &constraints.rules,
        );
        for term in pod.required_anti_affinity.iter() {
            checks.push(Check::Avoid(self.matching(term)));
        }
        let (terms, tried) = anti_affinity.matching(identity);
        self.budget.spend(tried);
        for term in terms {
            checks.push(Check::Avoid(self.counter(Counted::Holding(term))));
        }
        checks.dedup();
        if let Some(first) = rules.required_affinity.first() {
            let counters = rules
                .required_affinity
                .iter()
                .map(|term| self.matching(term))
                .collect();
            checks.push(Check::Attract {
                counters,
                may_be_first: first.matches(identity),
            });
        }
        for (weight, term) in &rules.preferred {
            checks.push(Check::Prefer {
                counter: self.matching(term),
                weight: *weight,
            });
        }
        for rule in &rules.spread {
            let counter = self.spread(rule, constraints);
            checks.push(if rule.required {
                Check::Spread {
                    counter,
                    allowance: rule.max_skew - i64::from(rule.selects_itself),
                    min_domains: rule.min_domains,
                }
            } else {
                Check::Prefer {
                    counter,
                    weight: -1,
                }
            });
        }
        self.budget.spend(checks.len());
        checks
    }

    fn spread(&mut self, rule: &Spread, constraints: &Constraints) -> usize {
        let alike = constraints
            .rules
            .spread
            .iter()
            .filter(|other| other.required == rule.required);
        let keys: Vec<&String> = alike.map(|other| &other.term.topology_key).collect();
        let is_eligible = |node: &Node| {
            keys.iter().all(|key| node.labels.contains_key(*key))
                && (!rule.honours_node_affinity || constraints.selects(node))
                && (!rule.honours_taints || constraints.untolerated(node).is_none())
        };
        let eligibility = Signature::of(&(
            constraints.signature,
            &keys,
            rule.honours_node_affinity,
            rule.honours_taints,
        ));
        if self.budget.is_exhausted() {
            return self.matching(&rule.term);
        }
        let (eligible, steps) = self.cache.filter(
            eligibility,
            || None,
            |node| is_eligible(node).then(Preference::default),
        );
        self.budget.spend(steps);
        self.counter(Counted::Spread {
            term: Arc::clone(&rule.term),
            eligible,
            eligibility,
        })
    }

    fn counted_in(&mut self, pod: &PodEntry) -> Vec<usize> {
        let (identity, mut counted_in) = (
            self.cache.identity(&pod.key.namespace, &pod.labels),
            Vec::new(),
        );
        for (index, counter) in self.counters.iter_mut().enumerate() {
            if self.budget.is_exhausted() {
                break;
            }
            self.budget.spend(counter.counted.term().size());
            if counter
                .counted
                .includes(identity, &pod.required_anti_affinity, false)
            {
                counter.counts_members = true;
                counted_in.push(index);
            }
        }
        counted_in
    }
}

//! The nodes in the order in which a number of equal pods would take them. It is kept up to date node by node, so that
//! the planner can be given the few that matter and not the whole cluster.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::arrange::Dislike;
use super::{Candidate, fit};
use crate::api::key::Key;
use crate::model::constraints::Constraints;
use crate::model::packing::WorkloadHistogram;
use crate::model::requests::PodRequests;

#[derive(Clone, Debug, PartialEq)]
pub struct Question {
    pub requests: Arc<PodRequests>,
    pub constraints: Constraints,
    pub pods: u64,
    /// The label of which they want as few values as possible.
    pub level: Option<String>,
}

/// Less is better, as in the planner's own order.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Standing {
    dislike: Dislike,
    /// How many of the pods it holds.
    holds: Reverse<u64>,
    fit: (i64, i64, u64),
    name: Arc<str>,
    capacity: u64,
}

/// A value of the level's label. It is empty when there is no level.
type Value = Arc<str>;

#[derive(Default)]
struct Group {
    nodes: BTreeSet<Standing>,
    capacity: u64,
}

pub struct Ranking {
    pub question: Question,
    standings: HashMap<Arc<str>, (Value, Standing)>,
    groups: BTreeMap<Value, Group>,
    by_capacity: BTreeSet<(u64, Value)>,
    /// How many nodes the pods have a liking or a dislike for.
    particular: usize,
}

impl Ranking {
    pub fn new(question: Question) -> Self {
        Self {
            question,
            standings: HashMap::new(),
            groups: BTreeMap::new(),
            by_capacity: BTreeSet::new(),
            particular: 0,
        }
    }

    pub fn size(&self) -> usize {
        self.standings.len()
    }

    /// `None` is a node that has gone.
    pub fn update(
        &mut self,
        name: &Arc<str>,
        candidate: Option<Candidate>,
        mix: &WorkloadHistogram,
    ) {
        if let Some((value, old)) = self.standings.remove(name) {
            self.particular -= usize::from(old.dislike != Dislike::default());
            self.change(value, |group| {
                group.capacity -= group.nodes.take(&old).map_or(0, |old| old.capacity)
            });
        }
        if let Some((value, new)) = candidate.and_then(|candidate| self.stand(name, candidate, mix))
        {
            self.particular += usize::from(new.dislike != Dislike::default());
            self.standings
                .insert(Arc::clone(name), (Arc::clone(&value), new.clone()));
            self.change(value, |group| {
                group.capacity += new.capacity;
                group.nodes.insert(new);
            });
        }
    }

    fn change(&mut self, value: Value, change: impl FnOnce(&mut Group)) {
        let group = self.groups.entry(Arc::clone(&value)).or_default();
        self.by_capacity
            .remove(&(group.capacity, Arc::clone(&value)));
        change(group);
        if group.nodes.is_empty() {
            self.groups.remove(&value);
        } else {
            self.by_capacity.insert((group.capacity, value));
        }
    }

    fn stand(
        &self,
        name: &Arc<str>,
        candidate: Candidate,
        mix: &WorkloadHistogram,
    ) -> Option<(Value, Standing)> {
        let (
            Question {
                requests,
                constraints,
                pods,
                level,
            },
            Candidate { node, room, .. },
        ) = (&self.question, candidate);
        // Most nodes of a busy cluster fail this, and it is the cheapest.
        let capacity = Some(fit::capacity(requests, room).min(u32::MAX.into()))
            .filter(|capacity| *capacity > 0)?;
        let value = level
            .as_ref()
            .map_or(Some(""), |key| node.labels.get(key).map(String::as_str))?;
        fit::allows(constraints, node).ok()?;
        // A domain that has no node yet.
        fit::room_for(
            requests,
            requests.wants_channel().then(Key::default).as_ref(),
            node,
            room,
        )
        .ok()?;
        let (dislike, holds) = (
            Dislike::of(requests, constraints, candidate),
            capacity.min(*pods),
        );
        let value = self
            .groups
            .get_key_value(value)
            .map_or_else(|| value.into(), |(known, _)| Arc::clone(known));
        Some((
            value,
            Standing {
                dislike,
                holds: Reverse(holds),
                fit: mix.fit(requests, holds, node, room),
                name: Arc::clone(name),
                capacity,
            },
        ))
    }

    /// The nodes that the pods would take, with how many of them each gets. Under a level these are the nodes of the
    /// tightest value that holds them all. `None` where that takes more than this ranking knows.
    pub fn best(&self) -> Option<Vec<(Arc<str>, u64)>> {
        let (_, value) = self
            .by_capacity
            .range((self.question.pods, Value::default())..)
            .next()?;
        let (nodes, mut left) = (self.groups.get(value)?.nodes.iter(), self.question.pods);
        let share = |node: &Standing| {
            let share = node.holds.0.min(left);
            left -= share;
            (Arc::clone(&node.name), share)
        };
        match self.question.level {
            Some(_) => (self.particular == 0).then(|| nodes.map(share).collect()),
            None => Some(
                nodes
                    .map(share)
                    .take_while(|(_, share)| *share > 0)
                    .collect(),
            ),
        }
    }

    pub fn may_hold_all(&self) -> bool {
        self.by_capacity
            .last()
            .is_some_and(|(most, _)| *most >= self.question.pods)
    }

    /// The best node for all the pods, but for those that are `taken`.
    pub fn next_best(&self, taken: impl Fn(&str) -> bool) -> Option<Arc<str>> {
        self.groups
            .values()
            .next()?
            .nodes
            .iter()
            .find(|node| !taken(&node.name))
            .map(|node| Arc::clone(&node.name))
    }
}

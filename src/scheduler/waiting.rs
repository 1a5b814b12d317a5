//! The gangs that wait, and which of them a change could let in.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::bounds::Bounds;
use crate::cluster::gang::GangId;
use crate::cluster::index::Cache;
use crate::model::constraints::Constraints;
use crate::model::planner::fit;
use crate::model::planner::ranking::Question;
use crate::model::requests::PodRequests;

/// What more room on one node means to a waiting gang.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Hope {
    /// It may help in ways that are not worth predicting.
    #[default]
    Any,
    /// The gang waits for something else.
    None,
    /// It helps once the nodes that have gained room hold this many members between them.
    Seats {
        shapes: Vec<(Arc<PodRequests>, Constraints)>,
        lacking: u64,
        /// And then only if the cluster as a whole holds this.
        least: Option<Box<Question>>,
        priority: i32,
    },
}

pub struct Waiter {
    pub hope: Hope,
    /// Another pod's arrival could help it.
    pub awaits_others: bool,
    pub pods: usize,
}

#[derive(Default)]
pub struct Waiting {
    gangs: HashMap<GangId, Waiter>,
    /// They still cannot start, but what they are told may be out of date.
    stale: BTreeSet<GangId>,
    last_reviewed: Option<GangId>,
    pub pods: usize,
}

impl Waiting {
    pub fn gangs(&self) -> usize {
        self.gangs.len()
    }

    pub fn set(&mut self, id: &GangId, waiter: Option<Waiter>) {
        self.stale.remove(id);
        self.pods = self.pods + waiter.as_ref().map_or(0, |new| new.pods)
            - self.gangs.remove(id).map_or(0, |old| old.pods);
        self.gangs.extend(waiter.map(|waiter| (id.clone(), waiter)));
    }

    pub fn all(&self) -> impl Iterator<Item = GangId> {
        self.gangs.keys().cloned()
    }

    pub fn awaiting_others(&self) -> impl Iterator<Item = GangId> {
        self.gangs
            .iter()
            .filter(|(_, waiter)| waiter.awaits_others)
            .map(|(id, _)| id.clone())
    }

    /// Adds to `due` the gangs that may fit now that these nodes have changed.
    pub fn offer(&mut self, index: &Cache, freed: &[String], due: &mut HashSet<GangId>) {
        let nodes: Vec<_> = freed
            .iter()
            .filter_map(|name| index.nodes.get(name.as_str()))
            .collect();
        // Some gangs may overrule what is kept for others, and see more room than the index does.
        let kept = nodes
            .iter()
            .any(|entry| entry.pods.iter().any(|pod| index.expected.contains(pod)));
        let lowest = index.priorities.keys().next().copied().unwrap_or(i32::MAX);
        let mut bounds = Bounds::new(index);
        for (id, waiter) in self.gangs.iter_mut().filter(|_| !freed.is_empty()) {
            let may_fit = match &mut waiter.hope {
                Hope::Any => true,
                Hope::None => continue,
                Hope::Seats {
                    shapes,
                    lacking,
                    least,
                    priority,
                } => {
                    for (entry, (requests, constraints)) in nodes
                        .iter()
                        .flat_map(|entry| shapes.iter().map(move |shape| (entry, shape)))
                    {
                        let seats = requests.total.times_in(&entry.room.free);
                        if seats > 0
                            && entry
                                .node()
                                .is_some_and(|node| fit::allows(constraints, node).is_ok())
                        {
                            *lacking = lacking.saturating_sub(seats);
                        }
                    }
                    let preempts = Some(*priority).filter(|priority| lowest < *priority);
                    let hopeful = *lacking == 0 || kept || preempts.is_some();
                    let shortfall =
                        Option::as_deref(least)
                            .filter(|_| hopeful)
                            .map_or(0, |least| {
                                // A ranking is exact, and dear for each new shape.
                                match bounds.shortfall(least, preempts) {
                                    0 if preempts.is_none() && index.expected.is_empty() => {
                                        (!index.may_hold(least)).into()
                                    }
                                    shortfall => shortfall,
                                }
                            });
                    *lacking = shortfall.max(*lacking);
                    hopeful && shortfall == 0
                }
            };
            if may_fit {
                due.insert(id.clone());
            } else if !self.stale.contains(id) {
                self.stale.insert(id.clone());
            }
        }
    }

    pub fn has_stale(&self) -> bool {
        !self.stale.is_empty()
    }

    /// In turn, so that a busy cluster leaves none out.
    pub fn next_stale(&mut self) -> Option<GangId> {
        let later = self
            .last_reviewed
            .as_ref()
            .and_then(|last| self.stale.range(last..).find(|id| *id != last));
        self.last_reviewed = later.or(self.stale.first()).cloned();
        self.stale.take(self.last_reviewed.as_ref()?)
    }
}

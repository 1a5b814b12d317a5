//! Keeps a ranking of the nodes for each kind of gang that has been planned lately.

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use super::index::Cache;
use crate::model::planner::Candidate;
use crate::model::planner::ranking::{Question, Ranking};

const KEPT: usize = 128;
/// All the rankings together hold at most this many times the cluster's nodes, at about 300 bytes each.
const KEPT_NODES: usize = 16;

#[derive(Default)]
pub struct Rankings {
    /// The nodes that changed, latest last.
    changed: VecDeque<Arc<str>>,
    /// How many changes there have been.
    changes: usize,
    /// The most recently used first. Reading the index brings them up to date.
    kept: RefCell<VecDeque<Kept>>,
}

struct Kept {
    ranking: Ranking,
    changes: usize,
    epoch: u64,
}

impl Rankings {
    /// A ranking that has missed more changes than there are nodes is cheaper to make again.
    pub fn note(&mut self, node: &Arc<str>, nodes: usize) {
        self.changed.push_back(Arc::clone(node));
        self.changes += 1;
        self.changed
            .drain(..self.changed.len().saturating_sub(nodes));
    }
}

impl Cache {
    /// The nodes among which the planner finds the place that it would find in the whole cluster.
    pub fn shortlist(&self, question: Question) -> Option<BTreeSet<Arc<str>>> {
        let best = self.with_ranking(&question, Ranking::best)?;
        let (last, pods) = best
            .last()
            .cloned()
            .filter(|(_, rest)| question.level.is_none() && *rest < question.pods)
            .unzip();
        let mut names: BTreeSet<_> = best.into_iter().map(|(name, _)| name).collect();
        // The pods that are left over after the fullest nodes have a best node of their own.
        if let Some(pods) = pods {
            let taken = |name: &str| names.contains(name) && Some(name) != last.as_deref();
            let tail = self.with_ranking(&Question { pods, ..question }, |ranking| {
                ranking.next_best(taken)
            });
            names.extend(tail);
        }
        Some(names)
    }

    /// False when the pods are sure not to fit.
    pub fn may_hold(&self, question: &Question) -> bool {
        self.with_ranking(question, Ranking::may_hold_all)
    }

    fn with_ranking<T>(&self, question: &Question, read: impl FnOnce(&Ranking) -> T) -> T {
        let (
            Rankings {
                changed,
                changes,
                kept,
            },
            epoch,
        ) = (&self.rankings, self.mix.epoch);
        let mut kept = kept.borrow_mut();
        let known = kept
            .iter()
            .position(|kept| kept.ranking.question == *question)
            .and_then(|at| kept.remove(at));
        let known =
            known.filter(|known| known.epoch == epoch && changes - known.changes <= changed.len());
        let (mut ranking, stale): (_, BTreeSet<&Arc<str>>) = match known {
            Some(known) => (
                known.ranking,
                changed.iter().rev().take(changes - known.changes).collect(),
            ),
            None => (Ranking::new(question.clone()), self.nodes.keys().collect()),
        };
        for name in stale {
            let candidate = self.nodes.get(name).and_then(|entry| {
                Some(Candidate {
                    node: entry.node()?,
                    room: &entry.room,
                    toll: 0,
                })
            });
            ranking.update(name, candidate, &self.mix);
        }
        let result = read(&ranking);
        kept.push_front(Kept {
            ranking,
            changes: *changes,
            epoch,
        });
        let mut room = KEPT_NODES * self.nodes.len().max(4096);
        let fitting = kept.iter().take(KEPT).take_while(|kept| {
            room.checked_sub(kept.ranking.size())
                .inspect(|left| room = *left)
                .is_some()
        });
        let fitting = fitting.count();
        kept.truncate(fitting);
        result
    }
}

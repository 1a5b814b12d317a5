//! Looks for any placement of enough members, where the greedy pass could have missed one.

use std::collections::HashSet;

use itertools::Itertools;

use super::affinity::Check;
use super::greedy::Scope;
use super::txn::Txn;
use crate::model::resources::Resources;
use crate::scheduler::cache::index::NodeId;

/// A case with no more placements than this is searched to the end: 6 members on 6 nodes, or 3 on 48.
const EXACT_LIMIT: u64 = 120_000;
/// The assignments that backtracking may try in all the larger cases of one search.
pub const TRIES: usize = 20_000;
/// Each level of backtracking is a stack frame, and the tries would not reach back this far anyway.
const DEPTH_LIMIT: usize = 256;

struct Backtracker<'t, 'a> {
    txn: &'t mut Txn<'a>,
    /// By segment, then by set.
    order: Vec<usize>,
    /// For each set, the nodes that have room for one of its members.
    options: Vec<Vec<NodeId>>,
    tries: usize,
}

/// Equal members that are free of each other are placed as well as they can be by the greedy pass.
pub fn may_help(txn: &Txn) -> bool {
    let request = txn.request;
    let is_simple =
        request.sets.len() == 1 && request.topology.segments.is_none() && !request.is_entangled();
    !is_simple && (2..=DEPTH_LIMIT).contains(&request.members.len())
}

/// Starts from a transaction with no member placed, and leaves it so when it finds nothing.
pub fn backtrack(txn: &mut Txn, scope: Scope, tries: &mut usize) -> bool {
    let request = txn.request;
    if request.budget.is_low() {
        return false;
    }
    let mut options = Vec::new();
    for set in &request.sets {
        let nodes = &set.nodes & scope.region(txn, set);
        request.budget.spend(nodes.len());
        options.push(
            nodes
                .iter()
                .filter(|node| set.requests.total.exceeds(&txn.info(*node).free).is_none())
                .collect_vec(),
        );
    }
    if is_hopeless(txn, &options) {
        return false;
    }
    let segment = |member: usize| {
        request
            .topology
            .segments
            .as_ref()
            .and_then(|segments| segments.of_member[member])
    };
    let order = (0..request.members.len())
        .sorted_by_key(|&member| {
            (
                segment(member).unwrap_or(usize::MAX),
                request.members[member].set,
            )
        })
        .collect();
    let ways = request.members.iter().try_fold(1_u64, |ways, member| {
        ways.checked_mul(options[member.set].len() as u64 + 1)
    });
    let is_exact = ways.is_some_and(|ways| ways <= EXACT_LIMIT);

    let mut backtracker = Backtracker {
        txn,
        order,
        options,
        tries: if is_exact { usize::MAX } else { *tries },
    };
    let found = if request.checks().any(Check::depends_on_order) {
        backtracker.in_any_order(&mut HashSet::new())
    } else {
        backtracker.in_order(0, 0)
    };
    if !is_exact {
        *tries = backtracker.tries;
    }
    found
}

/// Whether too few members have any node, or those that must be placed ask for more than all their nodes have.
fn is_hopeless(txn: &Txn, options: &[Vec<NodeId>]) -> bool {
    let request = txn.request;
    if request
        .members
        .iter()
        .filter(|member| !options[member.set].is_empty())
        .count()
        < request.need
    {
        return true;
    }
    let (mut free, mut asked) = (Resources::default(), Resources::default());
    for node in options.iter().flatten().unique() {
        free.add(&txn.info(*node).free);
    }
    for member in &request.members {
        asked.add(&request.sets[member.set].requests.total);
    }
    request.need == request.members.len() && asked.exceeds(&free).is_some()
}

impl Backtracker<'_, '_> {
    fn spend(&mut self) -> bool {
        if self.tries == 0 || self.txn.request.budget.is_exhausted() {
            return false;
        }
        self.tries -= 1;
        true
    }

    /// Whether swapping the two would change nothing.
    fn are_twins(&self, a: usize, b: usize) -> bool {
        let request = self.txn.request;
        let segments = request.topology.segments.as_ref();
        let (first, second) = (&request.members[a], &request.members[b]);
        first.set == second.set
            && first.claims == second.claims
            && segments.is_none_or(|segments| segments.of_member[a] == segments.of_member[b])
    }

    /// `from` is where the member's options begin: of two twins, the second never sits before the first.
    fn in_order(&mut self, at: usize, from: usize) -> bool {
        let placed = self.txn.assignments().len();
        if self.txn.has_enough() {
            return true;
        }
        if at == self.order.len() || placed + self.order.len() - at < self.txn.request.need {
            return false;
        }
        let member = self.order[at];
        let set = self.txn.request.members[member].set;
        let has_twin = self
            .order
            .get(at + 1)
            .is_some_and(|&next| self.are_twins(member, next));
        for option in from..self.options[set].len() {
            if !self.spend() {
                return false;
            }
            if self.txn.assign(member, self.options[set][option]).is_ok()
                && self.in_order(at + 1, if has_twin { option } else { 0 })
            {
                return true;
            }
            self.txn.undo_to(placed);
        }
        !self.txn.set_of(member).mandatory
            && self.in_order(at + 1, if has_twin { usize::MAX } else { 0 })
    }

    fn in_any_order(&mut self, seen: &mut HashSet<Vec<(usize, NodeId)>>) -> bool {
        if self.txn.has_enough() {
            return true;
        }
        let placed = self.txn.assignments().len();
        for at in 0..self.order.len() {
            let member = self.order[at];
            let twin_waits = at > 0
                && self.are_twins(self.order[at - 1], member)
                && !self.txn.is_placed(self.order[at - 1]);
            if self.txn.is_placed(member) || twin_waits {
                continue;
            }
            let set = self.txn.request.members[member].set;
            for option in 0..self.options[set].len() {
                if !self.spend() {
                    return false;
                }
                if self.txn.assign(member, self.options[set][option]).is_err() {
                    continue;
                }
                if seen.insert(self.txn.places().into_iter().sorted().collect())
                    && self.in_any_order(seen)
                {
                    return true;
                }
                self.txn.undo_to(placed);
            }
        }
        false
    }
}

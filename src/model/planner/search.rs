//! Seats members on nodes, in steps that can be taken back.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};

use super::arrange::{Arrangement, Dislike, size};
use super::fit::{self, Refusal};
use super::{Candidate, Gang, Seat};
use crate::api::key::Key;
use crate::api::pod_group::Placement;
use crate::api::workload::DeviceAssignment;
use crate::model::inter_pod_affinity::Tallies;
use crate::model::node::NodeInfo;
use crate::model::resources::Resources;
use crate::model::volumes::{self, Choice, Taken};

/// A case with no more seatings than this is searched to the end: 6 members on 6 nodes, or 3 on 48.
const EXACT_LIMIT: u64 = 120_000;
/// The seats that backtracking may try in all the larger cases of one plan.
const BUDGET: u64 = 20_000;
/// Each level of backtracking is a stack frame, and the budget would not reach back this far anyway.
const DEPTH_LIMIT: usize = 256;

/// Members and their nodes, in the order in which they were seated.
type Seating = Vec<(usize, usize)>;

struct Step {
    node: usize,
    seat: Seat,
    before: Option<(NodeInfo, usize)>,
    pinned_segment: bool,
    doubled: bool,
    claims: Vec<Key>,
}

pub struct Search<'g, 'a> {
    gang: &'g Gang<'a>,
    nodes: &'g [Candidate<'a>],
    /// By segment, then largest first, then by rank.
    order: Vec<usize>,
    everywhere: Vec<usize>,
    /// The room left on the nodes that got members, and how many each got.
    rooms: HashMap<usize, (NodeInfo, usize)>,
    tallies: Tallies<'a>,
    segments: Vec<Option<&'a str>>,
    claims: Taken,
    trail: Vec<Step>,
    node_of: Vec<Option<usize>>,
    budget: u64,
    /// How many more members may go on nodes that their domain has already.
    spare: usize,
}

impl<'g, 'a> Search<'g, 'a> {
    pub fn new(gang: &'g Gang<'a>, nodes: &'g [Candidate<'a>]) -> Self {
        let mut order: Vec<usize> = (0..gang.members.len()).collect();
        order.sort_by_cached_key(|&member| {
            (
                gang.members[member].segment.unwrap_or(usize::MAX),
                Reverse(size(&gang.members[member])),
            )
        });
        Self {
            gang,
            nodes,
            order,
            everywhere: if gang.members.iter().any(|member| member.exempt) {
                (0..nodes.len()).collect()
            } else {
                Vec::new()
            },
            rooms: HashMap::new(),
            tallies: gang.tallies.clone(),
            segments: gang.segments.clone(),
            claims: Taken::new(),
            trail: Vec::new(),
            node_of: vec![None; gang.members.len()],
            budget: BUDGET,
            spare: gang
                .members
                .iter()
                .filter(|member| member.domain.is_some())
                .count()
                .saturating_sub(gang.cover),
        }
    }

    pub fn seated(&self) -> usize {
        self.trail.len()
    }

    pub fn first_unseated(&self) -> Option<usize> {
        self.order
            .iter()
            .copied()
            .find(|&member| self.node_of[member].is_none())
    }

    fn room(&self, node: usize) -> (&NodeInfo, usize) {
        self.rooms
            .get(&node)
            .map_or((self.nodes[node].room, 0), |(room, members)| {
                (room, *members)
            })
    }

    fn segment_value(&self, node: usize) -> Option<&'a str> {
        self.nodes[node]
            .node
            .labels
            .get(&self.gang.topology.segment.as_ref()?.key)
            .map(String::as_str)
    }

    /// Whether the member can be seated there next.
    pub fn check(
        &self,
        member: usize,
        index: usize,
    ) -> Result<(DeviceAssignment, Vec<Choice>), Refusal<'a>> {
        let (member, node, (room, _)) = (
            &self.gang.members[member],
            self.nodes[index].node,
            self.room(index),
        );
        fit::allows(member.constraints, node)?;
        let gpus = fit::room_for(member.requests, member.domain, node, room)?;
        if self.spare == 0 && member.doubles(room) {
            return Err(Refusal::Covered);
        }
        self.tallies
            .allow(&member.ties, node)
            .map_err(Refusal::Neighbours)?;
        let volumes = volumes::choose(&member.volumes, node, &room.attached, &self.claims)
            .map_err(Refusal::Volume)?;
        if let Some((segment, rule)) = member.segment.zip(self.gang.topology.segment.as_ref()) {
            let value = self
                .segment_value(index)
                .ok_or(Refusal::Unlabelled(&rule.key))?;
            if self.segments[segment].is_some_and(|pinned| pinned != value) {
                return Err(Refusal::Elsewhere(&rule.key));
            }
        }
        Ok((gpus, volumes))
    }

    pub fn dislike(&self, member: usize, index: usize) -> Dislike {
        let (member, candidate) = (&self.gang.members[member], self.nodes[index]);
        let mut dislike = Dislike::of(member.requests, member.constraints, candidate);
        dislike.weight -= self.tallies.liking(&member.ties, candidate.node);
        // No arrangement orders the nodes for it, so this steers it to where it is least in the way.
        dislike.wasted += if member.exempt {
            candidate.room.free.accelerators()
        } else {
            0
        };
        dislike
    }

    fn push(&mut self, index: usize, node: usize) -> bool {
        let Ok((gpus, volumes)) = self.check(index, node) else {
            return false;
        };
        let (member, (room, members)) = (&self.gang.members[index], self.room(node));
        let (doubled, mut room) = (member.doubles(room), room.clone());
        self.spare -= usize::from(doubled);
        fit::take(member.requests, member.domain, &gpus, &mut room);
        volumes::attach(&member.volumes, &mut room.attached);
        self.tallies.seat(&member.ties, self.nodes[node].node, 1);
        let value = self.segment_value(node);
        let pinned_segment = member
            .segment
            .is_some_and(|segment| std::mem::replace(&mut self.segments[segment], value).is_none());
        let claims: Vec<Key> = member
            .volumes
            .iter()
            .map(|need| need.claim)
            .filter(|claim| !self.claims.contains_key(claim))
            .cloned()
            .collect();
        let volume_of = |claim: &Key| {
            volumes
                .iter()
                .find(|choice| choice.claim == *claim)
                .and_then(|choice| choice.volume.clone())
        };
        self.claims
            .extend(claims.iter().map(|claim| (claim.clone(), volume_of(claim))));
        self.node_of[index] = Some(node);
        let seat = Seat {
            member: index,
            node: self.nodes[node].node.name.clone(),
            gpus,
            volumes,
        };
        self.trail.push(Step {
            node,
            seat,
            before: self.rooms.insert(node, (room, members + 1)),
            pinned_segment,
            doubled,
            claims,
        });
        true
    }

    fn pop_to(&mut self, length: usize) {
        for step in self.trail.split_off(length).into_iter().rev() {
            let member = &self.gang.members[step.seat.member];
            self.rooms.remove(&step.node);
            self.spare += usize::from(step.doubled);
            self.rooms
                .extend(step.before.map(|before| (step.node, before)));
            self.tallies
                .seat(&member.ties, self.nodes[step.node].node, -1);
            if let Some(segment) = member.segment.filter(|_| step.pinned_segment) {
                self.segments[segment] = None;
            }
            for claim in &step.claims {
                self.claims.remove(claim);
            }
            self.node_of[step.seat.member] = None;
        }
    }

    fn take_seating(&mut self) -> Seating {
        let seating = self
            .trail
            .iter()
            .map(|step| (step.seat.member, step.node))
            .collect();
        self.pop_to(0);
        seating
    }

    /// Leaves the search holding this seating.
    pub fn replay(&mut self, seating: &Seating) -> Vec<Seat> {
        for &(member, node) in seating {
            self.push(member, node);
        }
        self.trail.iter().map(|step| step.seat.clone()).collect()
    }

    /// Gives each member that has no seat the best node that is left, and never goes back.
    pub fn fill(&mut self, arrangement: &Arrangement) -> Seating {
        let (gang, order) = (self.gang, self.order.clone());
        let again = gang
            .members
            .iter()
            .any(|member| member.ties.depends_on_order());
        loop {
            let before = self.seated();
            for run in order.chunk_by(|&a, &b| gang.members[a].segment == gang.members[b].segment) {
                match gang.members[run[0]].segment {
                    Some(segment) if self.segments[segment].is_none() => {
                        self.fill_segment(run, arrangement)
                    }
                    _ => self.fill_run(run, &arrangement.order, arrangement.chosen),
                }
            }
            if !again || self.seated() == before {
                return self.take_seating();
            }
        }
    }

    /// In the first value of the segment's label that holds all of it, or else the one that holds most.
    fn fill_segment(&mut self, run: &[usize], arrangement: &Arrangement) {
        let mut values: Vec<(&str, Vec<usize>)> = Vec::new();
        for (value, node) in arrangement
            .order
            .iter()
            .filter_map(|&node| Some((self.segment_value(node)?, node)))
        {
            match values.iter_mut().rev().find(|(known, _)| *known == value) {
                Some((_, nodes)) => nodes.push(node),
                None => values.push((value, vec![node])),
            }
        }
        let (start, mut best) = (self.seated(), (0, &[][..]));
        for (_, nodes) in &values {
            self.fill_run(run, nodes, nodes.len());
            let seated = self.seated() - start;
            if seated == run.len() {
                return;
            }
            best = if seated > best.0 {
                (seated, nodes)
            } else {
                best
            };
            self.pop_to(start);
        }
        self.fill_run(run, best.1, best.1.len());
    }

    fn fill_run(&mut self, run: &[usize], order: &[usize], chosen: usize) {
        // The nodes that a member of the current shape may still fit on, best first.
        let mut open = BTreeSet::new();
        let mut previous = None;
        for &index in run {
            let member = &self.gang.members[index];
            if self.node_of[index].is_some() {
                continue;
            }
            // Where there are preferred levels, the arrangement has weighed them against the largest shape's dislikes.
            let weighed = !self.gang.topology.preferred.is_empty()
                && !member.exempt
                && !member.ties.has_preferences()
                && size(member) == size(&self.gang.members[self.order[0]]);
            let standing = |search: &Self, at: usize, node: usize| {
                let dislike = if weighed {
                    Dislike::default()
                } else {
                    search.dislike(index, node)
                };
                let crowding = match (search.gang.placement, search.room(node).1) {
                    (Placement::Spread, members) => members,
                    (Placement::Pack, members) if search.gang.cover > 1 => {
                        members * search.gang.cover / search.order.len()
                    }
                    (Placement::Pack, _) => 0,
                };
                (at >= chosen && !member.exempt, dislike, crowding, at, node)
            };
            // Preferences about other pods change with every seat.
            if previous.replace(member) != Some(member) || member.ties.has_preferences() {
                let nodes = if member.exempt {
                    &self.everywhere[..]
                } else {
                    order
                };
                open = nodes
                    .iter()
                    .enumerate()
                    .map(|(at, &node)| standing(self, at, node))
                    .collect();
            }
            let mut for_now = Vec::new();
            while let Some(best @ (.., at, node)) = open.pop_first() {
                if self.push(index, node) {
                    open.insert(standing(self, at, node));
                    break;
                }
                // Room only shrinks, so any other refusal holds for the next member of this shape too.
                if member.ties.depends_on_order()
                    && matches!(self.check(index, node), Err(Refusal::Neighbours(_)))
                {
                    for_now.push(best);
                }
            }
            open.extend(for_now);
        }
    }

    /// Looks for any seating of `need` members, where `fill` could have missed one.
    pub fn backtrack(&mut self, arrangement: &Arrangement) -> Option<Seating> {
        let members = &self.gang.members;
        let simple = members.iter().all(|member| {
            *member == members[0]
                && member.ties.is_free()
                && member.segment.is_none()
                && member.volumes.is_empty()
        });
        if simple
            || members.len() == 1
            || members.len() > DEPTH_LIMIT
            || self.is_hopeless(arrangement)
        {
            return None;
        }
        let reach = |member: usize| {
            if members[member].exempt {
                &self.everywhere
            } else {
                &arrangement.order
            }
        };
        let allowed = |member: usize| {
            reach(member)
                .iter()
                .copied()
                .filter(|&node| {
                    fit::allows(members[member].constraints, self.nodes[node].node).is_ok()
                })
                .collect()
        };
        let options: Vec<Vec<usize>> = (0..members.len()).map(allowed).collect();
        let seatings = options.iter().try_fold(1_u64, |ways, nodes| {
            ways.checked_mul(nodes.len() as u64 + 1)
        });
        let (exact, shared_budget) = (
            seatings.is_some_and(|ways| ways <= EXACT_LIMIT),
            self.budget,
        );
        if exact {
            self.budget = u64::MAX;
        }
        let found = if members.iter().any(|member| member.ties.depends_on_order()) {
            self.in_any_order(&options, &mut HashSet::new())
        } else {
            self.in_order(0, 0, &options)
        };
        if exact {
            self.budget = shared_budget;
        }
        // Members beyond the minimum get what is left.
        found.then(|| self.fill(arrangement))
    }

    /// Whether the members that must be seated ask for more than all the nodes have.
    fn is_hopeless(&self, arrangement: &Arrangement) -> bool {
        let (mut free, mut asked) = (Resources::default(), Resources::default());
        arrangement
            .order
            .iter()
            .for_each(|&node| free.add(&self.nodes[node].room.free));
        self.gang
            .members
            .iter()
            .filter(|member| !member.exempt)
            .for_each(|member| asked.add(&member.requests.total));
        self.gang.need == self.gang.members.len() && asked.exceeds(&free).is_some()
    }

    fn spend(&mut self) -> bool {
        self.budget
            .checked_sub(1)
            .inspect(|left| self.budget = *left)
            .is_some()
    }

    /// `from` is where the member's options begin: of two equal members, the second never sits before the first.
    fn in_order(&mut self, at: usize, from: usize, options: &[Vec<usize>]) -> bool {
        let (target, length) = (self.gang.need.max(1), self.seated());
        if length >= target || length + self.order.len() - at < target {
            return length >= target;
        }
        let member = self.order[at];
        let twin = self
            .order
            .get(at + 1)
            .is_some_and(|&next| self.gang.members[next] == self.gang.members[member]);
        for (option, &node) in options[member].iter().enumerate().skip(from) {
            if !self.spend() {
                return false;
            }
            if self.push(member, node)
                && self.in_order(at + 1, if twin { option } else { 0 }, options)
            {
                return true;
            }
            self.pop_to(length);
        }
        self.in_order(at + 1, if twin { usize::MAX } else { 0 }, options)
    }

    fn in_any_order(
        &mut self,
        options: &[Vec<usize>],
        seen: &mut HashSet<Vec<Option<usize>>>,
    ) -> bool {
        let length = self.seated();
        if length >= self.gang.need.max(1) {
            return true;
        }
        for member in self.order.clone() {
            for &node in &options[member] {
                if self.node_of[member].is_some() || !self.spend() {
                    break;
                }
                if self.push(member, node)
                    && seen.insert(self.node_of.clone())
                    && self.in_any_order(options, seen)
                {
                    return true;
                }
                self.pop_to(length);
            }
        }
        false
    }
}

//! The gangs that did not fit, indexed by the changes that could help them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use indexmap::IndexMap;

use super::hint::{QueueingHint, subjects_of};
use super::room::RoomHint;
use super::viewpoint::FreedNode;
use super::{ActiveQueue, Due};
use crate::model::Signature;
use crate::model::node::Node;
use crate::scheduler::cache::index::{NodeId, NodeSet, TermIndex};
use crate::scheduler::cache::pod::Presence;
use crate::scheduler::cache::{Cache, Subject};
use crate::scheduler::collections::enlist;
use crate::scheduler::order::GangId;
use crate::scheduler::reserve::Reservers;

#[derive(Default)]
pub struct UnschedulablePool {
    hints: IndexMap<GangId, QueueingHint>,
    /// Apart from the rest of the hints, since every freed node is held against each of them.
    rooms: IndexMap<GangId, RoomHint>,
    subjects: HashMap<Subject, BTreeSet<GangId>>,
    arrivals: TermIndex<GangId>,
    departures: TermIndex<GangId>,
    others_anti_affinity: HashMap<Signature, BTreeSet<GangId>>,
    reserving: BTreeSet<GangId>,
    awaiting_victims: BTreeMap<GangId, i32>,
}

impl UnschedulablePool {
    pub fn insert(&mut self, gang: &GangId, mut hint: QueueingHint) {
        self.remove(gang);
        self.link(gang, &hint, true);
        if let Some(room) = hint.room.take() {
            self.rooms.insert(gang.clone(), room);
        }
        self.hints.insert(gang.clone(), hint);
    }

    pub fn remove(&mut self, gang: &GangId) {
        if let Some(hint) = self.hints.swap_remove(gang) {
            self.rooms.swap_remove(gang);
            self.link(gang, &hint, false);
        }
    }

    fn link(&mut self, gang: &GangId, hint: &QueueingHint, present: bool) {
        for subject in &hint.subjects {
            enlist(&mut self.subjects, subject, gang.clone(), present);
        }
        for term in &hint.others_anti_affinity {
            enlist(
                &mut self.others_anti_affinity,
                &term.signature,
                gang.clone(),
                present,
            );
        }
        for (index, terms) in [
            (&mut self.arrivals, &hint.arrivals),
            (&mut self.departures, &hint.departures),
        ] {
            for term in terms {
                if present {
                    index.insert(term, gang.clone());
                } else {
                    index.remove(term, gang);
                }
            }
        }
        if present {
            self.reserving
                .extend((!hint.reserved.is_empty()).then(|| gang.clone()));
            self.awaiting_victims.extend(
                hint.awaits_victims_below
                    .map(|priority| (gang.clone(), priority)),
            );
        } else {
            self.reserving.remove(gang);
            self.awaiting_victims.remove(gang);
        }
    }

    /// The gang at this position, counted round and round.
    pub fn nth(&self, position: usize) -> Option<&GangId> {
        Some(
            self.hints
                .get_index(position.checked_rem(self.hints.len())?)?
                .0,
        )
    }

    pub fn len(&self) -> usize {
        self.hints.len()
    }

    /// Gives a turn to each gang for which these nodes may now have room.
    pub fn offer_room(&mut self, cache: &Cache, freed: &NodeSet, active: &mut ActiveQueue) {
        for id in freed.iter() {
            let Some(mut node) = FreedNode::new(cache, id) else {
                continue;
            };
            for room in self.rooms.values_mut() {
                if room.offer(&mut node) {
                    active.push(room.order(), Due::IfStillFree);
                }
            }
        }
        for hint in self
            .reserving
            .iter()
            .filter_map(|gang| self.hints.get(gang))
        {
            if let Some(order) = &hint.order
                && hint.reserved.intersects(freed)
            {
                active.push(order, Due::Always);
            }
        }
    }

    /// Gives a turn to each gang that another's reservation kept from reserving.
    pub fn offer_pools(&self, active: &mut ActiveQueue) {
        for hint in self
            .hints
            .values()
            .filter(|hint| hint.awaited_pool.is_some())
        {
            if let Some(order) = &hint.order {
                active.push(order, Due::IfStillFree);
            }
        }
    }

    /// Whether what the gang was offered is still there at its turn.
    pub fn is_still_free(&mut self, gang: &GangId, cache: &Cache, reservers: &Reservers) -> bool {
        let Some(hint) = self.hints.get(gang) else {
            return true;
        };
        let can_reserve = hint
            .order
            .as_ref()
            .zip(hint.awaited_pool.as_ref())
            .is_some_and(|(order, pool)| !pool.is_subset(&reservers.closed_to(order, pool)));
        can_reserve
            || self
                .rooms
                .get_mut(gang)
                .is_some_and(|room| room.is_met(cache))
    }

    pub fn helped_by_node(&self, cache: &Cache, id: NodeId, before: Option<&Node>) -> Vec<GangId> {
        let watches_its_room =
            |gang: &GangId| self.rooms.get(gang).is_some_and(|room| room.watches(id));
        let concerned: Vec<&GangId> = match subjects_of(before, cache.existing_node(id)) {
            Some(subjects) => {
                let readers = subjects
                    .iter()
                    .filter_map(|subject| self.subjects.get(subject));
                readers.flatten().chain(&self.reserving).collect()
            }
            None => self.hints.keys().collect(),
        };
        let helped = concerned.into_iter().filter(|gang| {
            self.hints.get(*gang).is_some_and(|hint| {
                hint.is_helped_by_node(cache, id, before, || watches_its_room(gang))
            })
        });
        helped.cloned().collect()
    }

    pub fn helped_by_pod(&self, cache: &Cache, pod: &Presence, has_come: bool) -> Vec<GangId> {
        let index = if has_come {
            &self.arrivals
        } else {
            &self.departures
        };
        let (terms, _) = index.matching(cache.identity(&pod.namespace, &pod.labels));
        let mut helped: Vec<GangId> = terms
            .iter()
            .flat_map(|term| index.holders(term))
            .cloned()
            .collect();
        if !has_come && !self.others_anti_affinity.is_empty() {
            helped.extend(
                pod.required_anti_affinity
                    .iter()
                    .filter_map(|term| self.others_anti_affinity.get(&term.signature))
                    .flatten()
                    .cloned(),
            );
        }
        helped
    }

    pub fn helped_by_victim(&self, priority: i32) -> Vec<GangId> {
        self.awaiting_victims
            .iter()
            .filter(|(_, own)| priority < **own)
            .map(|(gang, _)| gang.clone())
            .collect()
    }

    pub fn helped_by(&self, subject: &Subject) -> Vec<GangId> {
        self.subjects
            .get(subject)
            .into_iter()
            .flatten()
            .cloned()
            .collect()
    }
}

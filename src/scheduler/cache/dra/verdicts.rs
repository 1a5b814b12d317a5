//! What is known of the selectors' verdicts, and which evaluations are due. Each namespace has one at a time, so a
//! tenant's slow selectors hold up only that tenant.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};

use indexmap::IndexMap;
use itertools::Itertools;

use crate::model::dra::claim::Request;
use crate::model::dra::selection::{Evaluation, Selection, SelectionId, Verdicts};
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::cache::{Cache, Subject};

/// The lane of the classes' own selectors. No namespace has this name.
const CLASSES: &str = "";
/// Verdicts that no claim needs any more are dropped when there are this many more than twice the needed ones.
const SPARE: usize = 256;

#[derive(Default)]
pub(super) struct Judgements {
    known: HashMap<SelectionId, Verdicts>,
    /// By namespace. A plan that lacks a verdict leaves a note here.
    asked: RefCell<BTreeMap<String, IndexMap<SelectionId, Selection>>>,
    running: HashMap<String, SelectionId>,
    needed: usize,
}

impl Judgements {
    pub fn of(&self, id: SelectionId) -> Option<&Verdicts> {
        self.known.get(&id)
    }
}

impl Cache {
    pub(super) fn selection(&self, request: &Request) -> Option<Selection> {
        self.dra
            .classes
            .get(&request.class)?
            .selection(Some(request))
    }

    /// What is known for the request so far. What is missing will be evaluated.
    pub fn verdicts(&self, namespace: &str, request: &Request) -> Option<&Verdicts> {
        self.ask(namespace, self.selection(request)?)
    }

    /// Whether there are devices that the selection has not seen.
    fn is_behind(&self, known: Option<&Verdicts>) -> bool {
        known.is_none_or(|known| known.end < self.dra.next_serial)
    }

    fn class_selections(&self) -> impl Iterator<Item = Selection> {
        self.dra
            .classes
            .values()
            .filter_map(|class| class.selection(None))
    }

    fn ask(&self, namespace: &str, selection: Selection) -> Option<&Verdicts> {
        let judgements = &self.dra.judgements;
        let known = judgements.of(selection.id());
        if self.is_behind(known) {
            let lane = if selection.own.is_some() {
                namespace
            } else {
                CLASSES
            };
            let mut asked = judgements.asked.borrow_mut();
            asked
                .entry(lane.into())
                .or_default()
                .insert(selection.id(), selection);
        }
        known
    }

    /// Nodes' resources depend on these, so they are kept up whether or not a pod waits.
    pub(super) fn ask_about_classes(&self) {
        for selection in self.class_selections() {
            self.ask(CLASSES, selection);
        }
    }

    /// Those of the pod's selections that have not seen every device yet. They will be evaluated.
    pub fn awaited_selections(&self, pod: &PodEntry) -> Vec<SelectionId> {
        if pod.placed.is_some() || !pod.is_active() || self.dra.classes.is_empty() {
            return Vec::new();
        }
        self.ask_about(pod)
    }

    /// The same for any pod, also one that has a node and is to be planned again.
    pub fn ask_about(&self, pod: &PodEntry) -> Vec<SelectionId> {
        let specs = pod.device_claims.iter().filter_map(|own| self.spec_of(own));
        let of_claims = specs
            .flat_map(|spec| spec.alternatives())
            .filter_map(|own| self.selection(own));
        let served = pod
            .requests
            .devices
            .iter()
            .filter_map(|own| self.dra.served.get(&own.resource));
        let of_classes = served.filter_map(|own| self.dra.classes.get(&own.class)?.selection(None));
        let is_awaited =
            |selection: &Selection| self.is_behind(self.ask(&pod.key.namespace, selection.clone()));
        of_claims
            .chain(of_classes)
            .filter(is_awaited)
            .map(|own| own.id())
            .collect()
    }

    pub fn ask_about_waiting_pods(&self) {
        for (_, pod) in self.pods().filter(|(_, pod)| pod.constraints().is_some()) {
            self.awaited_selections(pod);
        }
    }

    pub fn is_evaluating(&self) -> bool {
        !self.dra.judgements.running.is_empty()
    }

    /// Each must be answered with `finish_evaluation`.
    pub fn start_evaluations(&mut self) -> Vec<Evaluation> {
        let Judgements {
            known,
            asked,
            running,
            ..
        } = &mut self.dra.judgements;
        let mut evaluations = Vec::new();
        for (lane, selections) in asked.get_mut().iter_mut() {
            while !running.contains_key(lane)
                && let Some((id, selection)) = selections.swap_remove_index(0)
            {
                let from = known.get(&id).map(|known| known.end);
                if from >= Some(self.dra.next_serial) || running.values().contains(&id) {
                    continue;
                }
                running.insert(lane.clone(), id);
                let slices = self
                    .dra
                    .slices
                    .values()
                    .filter(|own| Some(own.first) >= from);
                evaluations.push(Evaluation {
                    selection,
                    slices: slices.cloned().sorted_by_key(|own| own.first).collect(),
                    end: self.dra.next_serial,
                });
            }
        }
        asked
            .get_mut()
            .retain(|_, selections| !selections.is_empty());
        evaluations
    }

    pub fn finish_evaluation(&mut self, evaluation: &Evaluation, verdicts: Verdicts) {
        let (id, judgements) = (evaluation.selection.id(), &mut self.dra.judgements);
        judgements.running.retain(|_, own| *own != id);
        judgements.known.entry(id).or_default().extend(verdicts);
        if judgements.known.len() > 2 * judgements.needed + SPARE {
            self.forget_verdicts();
        }
        self.tell(Subject::Selection(id));
        if evaluation.selection.own.is_none() {
            let keys = evaluation
                .slices
                .iter()
                .map(|own| &own.slice.pool)
                .unique()
                .collect_vec();
            let pools = keys.iter().filter_map(|key| self.dra.pools.get(key));
            self.follow_homes(pools.map(|pool| pool.home().cloned()).collect());
            for key in keys {
                self.touch_pool(key, true);
            }
            self.ask_about_classes();
            self.refresh_stale_nodes();
        }
    }

    fn forget_verdicts(&mut self) {
        let specs = self
            .dra
            .claims
            .values()
            .map(|claim| &claim.spec)
            .chain(self.dra.templates.values());
        let of_requests = specs
            .flat_map(|spec| spec.alternatives())
            .filter_map(|own| self.selection(own));
        let needed: HashSet<SelectionId> = of_requests
            .chain(self.class_selections())
            .map(|own| own.id())
            .collect();
        let judgements = &mut self.dra.judgements;
        judgements.known.retain(|id, _| needed.contains(id));
        judgements.needed = judgements.known.len();
    }
}

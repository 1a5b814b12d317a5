//! The nodes by what they have free. Nodes in one state hold the same pods and waste the same, so a plan scores the state.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use rustc_hash::FxHashMap;
use slab::Slab;

use super::node_set::{NodeId, NodeSet};
use crate::model::constraints::Constraints;
use crate::model::node::{Imex, Node, NodeInfo};
use crate::model::packing::{PackingScore, WorkloadHistogram};
use crate::model::requests::PodRequests;
use crate::model::{Signature, fit};
use crate::scheduler::cache::Cache;

/// About 3 MiB.
const KEPT_FITS: usize = 28_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StateId(usize);

/// How well some equal pods suit a node.
#[derive(Clone, Copy, Debug, Default)]
pub struct NodeFit {
    /// How many of them it holds.
    pub capacity: u64,
    pub packing: PackingScore,
    pub has_accelerators: bool,
    pub free_accelerators: u64,
    pub imex_failed: bool,
}

impl NodeFit {
    pub fn of(
        requests: &PodRequests,
        pods: u64,
        node: &Node,
        info: &NodeInfo,
        histogram: &WorkloadHistogram,
    ) -> Self {
        let capacity = fit::capacity(requests, node, info, pods);
        if capacity == 0 {
            return Self::default();
        }
        Self {
            capacity,
            packing: histogram.score(requests, capacity, histogram.selections_met(node), info),
            has_accelerators: has_accelerators(node, info),
            free_accelerators: info.free.accelerators(),
            imex_failed: info.imex == Imex::Failed,
        }
    }
}

struct FreeState {
    signature: Signature,
    accelerators: u64,
    nodes: NodeSet,
}

#[derive(Default)]
pub(super) struct FreeStates {
    states: Slab<FreeState>,
    ids: HashMap<Signature, StateId>,
    by_node: Vec<Option<StateId>>,
    /// By their free accelerator units.
    buckets: BTreeMap<u64, std::collections::BTreeSet<StateId>>,
    /// The histogram's node selections, by which the nodes were classified.
    selections: Vec<Constraints>,
    /// By the pods' requests, their number and the state.
    fits: RefCell<FxHashMap<(Signature, u64, Signature), NodeFit>>,
}

fn has_accelerators(node: &Node, info: &NodeInfo) -> bool {
    node.allocatable.accelerators() > 0 || !info.own_gpus.is_empty()
}

/// Stands for all that `NodeFit::of` reads of a node.
fn signature(node: &Node, info: &NodeInfo, histogram: &WorkloadHistogram) -> Signature {
    let shares: Vec<_> = info
        .shares
        .iter()
        .map(|gpu| {
            (
                &gpu.resource,
                gpu.units,
                gpu.idle,
                gpu.free_units,
                gpu.free_containers,
                gpu.max_per_container,
            )
        })
        .collect();
    let wholes = info.wholes.as_ref().map(Vec::len);
    let withheld = (&info.not_ready, &info.unsettled, &info.changing, info.imex);
    let kind = (has_accelerators(node, info), histogram.selections_met(node));
    let migs: Vec<_> = info.migs.iter().map(|gpu| &gpu.room).collect();
    Signature::of(&(&info.free, shares, wholes, migs, withheld, kind))
}

impl FreeStates {
    pub fn classify(
        &mut self,
        node: NodeId,
        room: Option<(&Node, &NodeInfo)>,
        histogram: &WorkloadHistogram,
    ) {
        if self.by_node.len() <= node.index() {
            self.by_node.resize(node.index() + 1, None);
        }
        if let Some(id) = self.by_node[node.index()].take() {
            self.leave(node, id);
        }
        let Some((object, info)) = room else { return };
        let signature = signature(object, info, histogram);
        let id = *self.ids.entry(signature).or_insert_with(|| {
            let accelerators = info.free.accelerators();
            let id = StateId(self.states.insert(FreeState {
                signature,
                accelerators,
                nodes: NodeSet::default(),
            }));
            self.buckets.entry(accelerators).or_default().insert(id);
            id
        });
        self.states[id.0].nodes.insert(node);
        self.by_node[node.index()] = Some(id);
    }

    fn leave(&mut self, node: NodeId, id: StateId) {
        self.states[id.0].nodes.remove(node);
        if !self.states[id.0].nodes.is_empty() {
            return;
        }
        let state = self.states.remove(id.0);
        self.ids.remove(&state.signature);
        if let Some(bucket) = self.buckets.get_mut(&state.accelerators) {
            bucket.remove(&id);
            if bucket.is_empty() {
                self.buckets.remove(&state.accelerators);
            }
        }
    }

    /// Forgets the scores of the last table. True when the nodes must be classified again.
    pub fn follow(&mut self, histogram: &WorkloadHistogram) -> bool {
        self.fits.get_mut().clear();
        let changed = self.selections != histogram.selections();
        self.selections = histogram.selections().into();
        changed
    }
}

impl Cache {
    /// The states that have at least so many accelerator units free, and how many those are.
    pub fn free_states(&self, accelerators: u64) -> (impl Iterator<Item = StateId>, usize) {
        let buckets = self
            .indexes
            .states
            .buckets
            .range(accelerators..)
            .map(|(_, states)| states);
        (
            buckets.clone().flatten().copied(),
            buckets.map(std::collections::BTreeSet::len).sum(),
        )
    }

    pub fn state_of(&self, node: NodeId) -> Option<StateId> {
        *self.indexes.states.by_node.get(node.index())?
    }

    pub fn nodes_in(&self, state: StateId) -> &NodeSet {
        &self.indexes.states.states[state.0].nodes
    }

    /// `shape` stands for the requests.
    pub fn fit_in(
        &self,
        state: StateId,
        requests: &PodRequests,
        shape: Signature,
        pods: u64,
    ) -> NodeFit {
        let FreeStates { states, fits, .. } = &self.indexes.states;
        let (state, mut fits) = (&states[state.0], fits.borrow_mut());
        if fits.len() >= KEPT_FITS.max(4 * states.len()) {
            fits.clear();
        }
        *fits
            .entry((shape, pods, state.signature))
            .or_insert_with(|| {
                let fit = |entry: &crate::scheduler::cache::node::NodeEntry| {
                    Some(NodeFit::of(
                        requests,
                        pods,
                        entry.node()?,
                        entry.info(),
                        &self.histogram,
                    ))
                };
                state
                    .nodes
                    .first()
                    .and_then(|id| fit(&self[id]))
                    .unwrap_or_default()
            })
    }
}

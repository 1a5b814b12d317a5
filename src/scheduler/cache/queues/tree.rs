//! The Queues as a tree. A fault in one Queue stays with it and with those below it.

use std::collections::BTreeMap;
use std::time::Duration;

use indexmap::IndexSet;
use itertools::Itertools;
use kube::core::{Selector, SelectorExt};

use crate::api::condition::{Cause, Reason};
use crate::api::names::resource::{AMD_GPU, GAUDI, GPU};
use crate::api::quantity::Amount;
use crate::api::queue::{QueueSpec, QuotaEntry};
use crate::model::constraints::has_all;
use crate::model::{Labels, charge, count};

const DEEPEST: usize = 16;

/// A name keeps its ID for the life of the process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueId(u32);

impl QueueId {
    /// The queue of the gangs that have no other. It is also the root, which stands for the whole cluster.
    pub const IMPLICIT: Self = Self(0);
}

/// A part of the tree whose use is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Branch {
    /// The gangs in the queue itself. They compete with its children as one more child, which has no guarantee.
    Own(QueueId),
    /// The queue with all below it.
    Whole(QueueId),
}

impl Branch {
    pub const ROOT: Self = Self::Whole(QueueId::IMPLICIT);
}

/// It holds only until the tree is built again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PoolId(pub(super) usize);

/// One resource on the nodes that have these labels.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pool {
    pub resource: String,
    pub selector: Labels,
}

impl Pool {
    pub fn selects(&self, labels: &Labels) -> bool {
        has_all(labels, &self.selector)
    }
}

impl std::fmt::Display for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.resource)?;
        if self.selector.is_empty() {
            return Ok(());
        }
        let labels = crate::api::workload::format_pairs(&self.selector);
        write!(f, " on nodes with {labels}")
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub pool: PoolId,
    pub guaranteed: Option<u64>,
    pub limit: Option<u64>,
}

enum Access {
    OwnName,
    Selected(Selector),
    Nobody,
}

pub struct TreeNode {
    pub name: String,
    /// From its own gangs upwards, without the root.
    pub path: Vec<Branch>,
    pub parent: QueueId,
    pub children: Vec<QueueId>,
    /// The spec's, and after those the sum of its children's guarantees for each pool where it states none.
    pub entries: Vec<Entry>,
    /// How many are the spec's.
    pub stated: usize,
    pub weight: u32,
    pub min_run: Duration,
    /// Why no gang may start in it.
    pub fault: Option<Cause>,
    access: Access,
}

impl TreeNode {
    pub fn admits(&self, namespace: &str, labels: &Labels) -> bool {
        match &self.access {
            Access::OwnName => self.name == namespace,
            Access::Selected(selector) => selector.matches(labels),
            Access::Nobody => false,
        }
    }

    pub fn stated_entries(&self) -> &[Entry] {
        &self.entries[..self.stated]
    }
}

pub struct Tree {
    names: IndexSet<String>,
    /// By ID, with `None` for a queue that has gone.
    nodes: Vec<Option<TreeNode>>,
    root: TreeNode,
    /// The first `leads` have no selector, and are in the order in which they stand for a pod: accelerators first.
    pools: IndexSet<Pool>,
    leads: usize,
    /// The first so many of those are accelerators, or have a guarantee somewhere.
    contested: usize,
}

impl Default for Tree {
    fn default() -> Self {
        Self {
            names: [String::new()].into(),
            nodes: Vec::new(),
            root: TreeNode {
                name: String::new(),
                path: vec![Branch::Own(QueueId::IMPLICIT)],
                parent: QueueId::IMPLICIT,
                children: Vec::new(),
                entries: Vec::new(),
                stated: 0,
                weight: 1,
                min_run: Duration::ZERO,
                fault: None,
                access: Access::Nobody,
            },
            pools: IndexSet::new(),
            leads: 0,
            contested: 0,
        }
    }
}

/// A queue that has gone reads as the implicit one.
impl std::ops::Index<QueueId> for Tree {
    type Output = TreeNode;

    fn index(&self, id: QueueId) -> &TreeNode {
        let node = self.nodes.get(id.0 as usize).and_then(Option::as_ref);
        node.unwrap_or(&self.root)
    }
}

impl std::ops::Index<PoolId> for Tree {
    type Output = Pool;

    fn index(&self, id: PoolId) -> &Pool {
        &self.pools[id.0]
    }
}

type Specs<'a> = BTreeMap<&'a str, &'a QueueSpec>;

/// The queue's ancestors, the nearest first.
fn ancestors<'a>(specs: &Specs<'a>, name: &'a str) -> Result<Vec<&'a str>, Cause> {
    let (mut line, mut child) = (Vec::new(), name);
    while let Some(parent) = specs[child].parent.as_deref().filter(|own| !own.is_empty()) {
        if !specs.contains_key(parent) {
            return Err(Reason::ParentMissing
                .because(format!("the parent of {child}, {parent}, does not exist")));
        }
        if parent == name || line.contains(&parent) {
            return Err(Reason::ParentCycle.because(format!("{parent} is its own ancestor")));
        }
        if line.len() + 1 >= DEEPEST {
            return Err(
                Reason::InvalidQueue.because(format!("a tree may have at most {DEEPEST} levels"))
            );
        }
        line.push(parent);
        child = parent;
    }
    Ok(line)
}

fn amount(entry: &QuotaEntry, amount: Option<&Amount>) -> Result<Option<u64>, Cause> {
    let parsed = amount.map(|amount| charge::parse(&entry.resource, &amount.0));
    parsed.transpose().map_err(|error| {
        Reason::InvalidQueue.because(format!("in the quota for {}, {error}", entry.resource))
    })
}

impl Tree {
    pub fn rebuild(&mut self, specs: &Specs) {
        *self = Self {
            names: std::mem::take(&mut self.names),
            ..Self::default()
        };
        if specs.is_empty() {
            return;
        }
        self.names.extend(specs.keys().map(|&name| name.to_owned()));
        self.nodes.resize_with(self.names.len(), || None);

        let entries = || specs.values().flat_map(|spec| &spec.quota);
        let guaranteed = entries().filter(|entry| entry.guaranteed.is_some());
        let guaranteed = guaranteed.map(|entry| entry.resource.as_str());
        let devices_first = guaranteed.sorted_by_key(|name| (!name.contains('/'), *name));
        self.contested = self.add_leads([GPU, GAUDI, AMD_GPU].into_iter().chain(devices_first));
        let others = entries().map(|entry| entry.resource.as_str()).sorted();
        self.leads = self.add_leads(["cpu"].into_iter().chain(others));

        let mut deepest_first = Vec::new();
        for name in specs.keys() {
            let (id, node) = (self.id_of(name), self.read(specs, name));
            deepest_first.push((std::cmp::Reverse(node.path.len()), id));
            self.nodes[id.0 as usize] = Some(node);
        }
        deepest_first.sort();
        for (_, id) in deepest_first {
            self.link_to_parent(id);
        }
    }

    /// Returns how many pools there are then.
    fn add_leads<'a>(&mut self, resources: impl Iterator<Item = &'a str>) -> usize {
        self.pools.extend(resources.map(|resource| Pool {
            resource: resource.into(),
            selector: Labels::new(),
        }));
        self.pools.len()
    }

    fn id_of(&self, name: &str) -> QueueId {
        QueueId(count(self.names.get_index_of(name).unwrap_or(0)))
    }

    /// A queue with no sound line of ancestors stands at the top level, so that its running gangs keep their guarantee.
    fn read(&mut self, specs: &Specs, name: &str) -> TreeNode {
        let (spec, id) = (specs[name], self.id_of(name));
        let (line, mut fault) = match ancestors(specs, name) {
            Ok(line) => (line, None),
            Err(cause) => (Vec::new(), Some(cause)),
        };
        let mut entries = Vec::new();
        for entry in &spec.quota {
            let (pool, _) = self.pools.insert_full(Pool {
                resource: entry.resource.clone(),
                selector: entry.node_selector.clone(),
            });
            let [guaranteed, limit] = [&entry.guaranteed, &entry.limit].map(|own| {
                amount(entry, own.as_ref()).unwrap_or_else(|cause| {
                    fault = Some(cause);
                    Some(0)
                })
            });
            entries.push(Entry {
                pool: PoolId(pool),
                guaranteed,
                limit,
            });
        }
        let access = match spec.namespace_selector.clone().map(Selector::try_from) {
            None => Access::OwnName,
            Some(Ok(selector)) => Access::Selected(selector),
            Some(Err(error)) => {
                fault = Some(Reason::InvalidQueue.because(format!("namespaceSelector: {error}")));
                Access::Nobody
            }
        };
        let upwards = || [name].into_iter().chain(line.iter().copied());
        let wholes = upwards().map(|name| Branch::Whole(self.id_of(name)));
        let min_run = upwards().find_map(|name| specs[name].min_run_seconds);
        TreeNode {
            name: name.into(),
            path: [Branch::Own(id)].into_iter().chain(wholes).collect(),
            parent: line.first().map_or(QueueId::IMPLICIT, |up| self.id_of(up)),
            children: Vec::new(),
            stated: entries.len(),
            entries,
            weight: spec.weight,
            min_run: Duration::from_secs(min_run.unwrap_or(0).into()),
            fault,
            access,
        }
    }

    fn link_to_parent(&mut self, id: QueueId) {
        let (parent, entries) = (self[id].parent, self[id].entries.clone());
        let Some(parent) = self.nodes[parent.0 as usize].as_mut() else {
            return self.root.children.push(id);
        };
        parent.children.push(id);
        for entry in entries {
            let Some(amount) = entry.guaranteed else {
                continue;
            };
            let is_same = |own: &Entry| own.pool == entry.pool && own.guaranteed.is_some();
            match parent.entries.iter().position(is_same) {
                Some(at) if at < parent.stated => {}
                Some(at) => {
                    let sum = &mut parent.entries[at].guaranteed;
                    *sum = sum.map(|sum| sum.saturating_add(amount));
                }
                None => parent.entries.push(Entry {
                    limit: None,
                    ..entry
                }),
            }
        }
    }

    /// No Queue exists.
    pub fn is_empty(&self) -> bool {
        self.root.children.is_empty()
    }

    pub fn find(&self, name: &str) -> Option<QueueId> {
        let id = self.id_of(name);
        self.nodes.get(id.0 as usize)?.as_ref().map(|_| id)
    }

    /// Each queue before those below it, and siblings by name. The implicit one is left out.
    pub fn queues(&self) -> Vec<QueueId> {
        let (mut queues, mut to_visit) = (Vec::new(), vec![QueueId::IMPLICIT]);
        while let Some(id) = to_visit.pop() {
            queues.extend((id != QueueId::IMPLICIT).then_some(id));
            let mut children = self[id].children.clone();
            children.sort_by_key(|child| std::cmp::Reverse(&self[*child].name));
            to_visit.extend(children);
        }
        queues
    }

    pub fn pools(&self) -> impl Iterator<Item = (PoolId, &Pool)> {
        (0..).map(PoolId).zip(&self.pools)
    }

    /// The pools that are all of one resource.
    pub fn leads(&self) -> impl Iterator<Item = PoolId> + use<> {
        (0..self.leads).map(PoolId)
    }

    pub fn is_lead(&self, pool: PoolId) -> bool {
        pool.0 < self.leads
    }

    /// Whether queues evict each other's gangs for this resource.
    pub fn is_contested(&self, lead: PoolId) -> bool {
        lead.0 < self.contested
    }

    /// The pool that is all of this one's resource.
    pub fn lead_of(&self, pool: PoolId) -> PoolId {
        let mut leads = self.leads();
        let lead = leads.find(|lead| self[*lead].resource == self[pool].resource);
        lead.unwrap_or(pool)
    }

    pub fn entries(&self, branch: Branch) -> &[Entry] {
        match branch {
            Branch::Own(_) => &[],
            Branch::Whole(id) => &self[id].entries,
        }
    }

    pub fn guarantees(&self, branch: Branch) -> impl Iterator<Item = (PoolId, u64)> + use<'_> {
        let entries = self.entries(branch).iter();
        entries.filter_map(|entry| Some((entry.pool, entry.guaranteed?)))
    }

    /// Those of the queue and of its ancestors.
    pub fn limits(&self, queue: QueueId) -> impl Iterator<Item = (Branch, PoolId, u64)> + use<'_> {
        self[queue].path.iter().flat_map(|&branch| {
            let entries = self.entries(branch).iter();
            entries.filter_map(move |entry| Some((branch, entry.pool, entry.limit?)))
        })
    }

    pub fn weight(&self, branch: Branch) -> u32 {
        match branch {
            Branch::Own(_) => 1,
            Branch::Whole(id) => self[id].weight,
        }
    }

    pub fn name(&self, branch: Branch) -> &str {
        let (Branch::Own(id) | Branch::Whole(id)) = branch;
        &self[id].name
    }

    pub fn parent(&self, branch: Branch) -> Branch {
        match branch {
            Branch::Own(id) => Branch::Whole(id),
            Branch::Whole(id) => Branch::Whole(self[id].parent),
        }
    }

    /// The parts of two queues' paths below the branch that they share. Each ends where the two are compared.
    pub fn parting(&self, one: QueueId, other: QueueId) -> (&[Branch], &[Branch]) {
        let (one, other) = (&self[one].path, &self[other].path);
        let from_the_top = one.iter().rev().zip(other.iter().rev());
        let shared = from_the_top.take_while(|(a, b)| a == b).count();
        (&one[..one.len() - shared], &other[..other.len() - shared])
    }
}

//! What each part of the tree uses of each pool. It is worked out node by node, so it cannot drift from the pods.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use rustc_hash::FxHashMap;

use super::tree::{Branch, PoolId, QueueId, Tree};
use crate::scheduler::cache::index::{NodeId, NodeSet};
use crate::scheduler::cache::pod::PodId;
use crate::scheduler::collections::tally;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holding {
    Running,
    /// Bound and terminating.
    Leaving,
    /// Room that no one else may use, for a gang that is about to start.
    Held,
    /// Room for a gang that has waited, which others may use meanwhile.
    Reserved,
}

/// A sum for each kind of holding.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Use([u64; 4]);

impl Use {
    /// What counts against a guarantee.
    pub const STAYING: &[Holding] = &[Holding::Running, Holding::Held];
    /// What a queue is said to use.
    pub const CHARGED: &[Holding] = &[Holding::Running, Holding::Held, Holding::Leaving];
    pub const ALL: &[Holding] = &[
        Holding::Running,
        Holding::Held,
        Holding::Leaving,
        Holding::Reserved,
    ];

    pub fn of(self, kinds: &[Holding]) -> u64 {
        let each = kinds.iter().map(|kind| self.0[*kind as usize]);
        each.fold(0, u64::saturating_add)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Charge {
    pub pod: PodId,
    pub queue: QueueId,
    pub holding: Holding,
    pub priority: i32,
    /// `None` while its Binding may still fail.
    pub created: Option<Timestamp>,
    /// Whether it is preemptible, and its declared run. The waiting gangs must hear of a change in these too.
    pub terms: (bool, Option<Duration>),
    /// In the pools' order, with no zeros. So the first is the resource that stands for the pod.
    pub amounts: Vec<(PoolId, u64)>,
}

impl Charge {
    pub fn amount(&self, pool: PoolId) -> u64 {
        let own = self.amounts.iter().find(|(own, _)| *own == pool);
        own.map_or(0, |(_, amount)| *amount)
    }

    pub fn lead(&self) -> Option<PoolId> {
        self.amounts.first().map(|(pool, _)| *pool)
    }
}

#[derive(Default, PartialEq)]
pub(super) struct NodeAccount {
    pub capacity: Vec<(PoolId, u64)>,
    /// In the order of the pods' IDs.
    pub charges: Vec<Charge>,
}

/// What has changed since it was last asked.
#[derive(Default)]
pub struct Changes {
    /// The tree was built again, so every pool's ID is new.
    pub is_new_tree: bool,
    pub capacity: bool,
    pub queues: BTreeSet<QueueId>,
    /// Those of them that gave something up.
    pub relieved: BTreeSet<QueueId>,
    /// For each pod that has ended by itself: its queue, the resource that stood for it, and when it was created.
    pub ended: BTreeSet<(QueueId, PoolId, Timestamp)>,
}

#[derive(Default)]
pub struct Ledger {
    accounts: BTreeMap<NodeId, NodeAccount>,
    used: FxHashMap<(Branch, PoolId), Use>,
    /// The nodes that have some of the pool, and the sum of that.
    pools: FxHashMap<PoolId, (NodeSet, u64)>,
    /// How many running pods of each queue have each priority.
    priorities: BTreeMap<(QueueId, i32), usize>,
    /// What those use of each pool.
    by_priority: BTreeMap<(QueueId, PoolId, i32), u64>,
    pub(super) changes: Changes,
}

fn add(sum: &mut u64, amount: u64, present: bool) {
    *sum = if present {
        sum.saturating_add(amount)
    } else {
        sum.saturating_sub(amount)
    };
}

impl Ledger {
    pub(super) fn set(&mut self, tree: &Tree, node: NodeId, new: NodeAccount) {
        let old = self.accounts.remove(&node).unwrap_or_default();
        if old.capacity != new.capacity {
            self.changes.capacity = true;
            for (pool, amount) in &old.capacity {
                let (nodes, sum) = self.pools.entry(*pool).or_default();
                nodes.remove(node);
                add(sum, *amount, false);
            }
            for (pool, amount) in &new.capacity {
                let (nodes, sum) = self.pools.entry(*pool).or_default();
                nodes.insert(node);
                add(sum, *amount, true);
            }
        }
        for (own, other, present) in [(&old, &new, false), (&new, &old, true)] {
            for charge in &own.charges {
                if other.charge(charge.pod) != Some(charge) {
                    self.count(tree, charge, present);
                }
            }
        }
        let has_ended =
            |own: &&Charge| own.holding == Holding::Running && new.charge(own.pod).is_none();
        let ended = old.charges.iter().filter(has_ended);
        self.changes
            .ended
            .extend(ended.filter_map(|own| Some((own.queue, own.lead()?, own.created?))));
        if new != NodeAccount::default() {
            self.accounts.insert(node, new);
        }
    }

    fn count(&mut self, tree: &Tree, charge: &Charge, present: bool) {
        self.changes.queues.insert(charge.queue);
        if !present {
            self.changes.relieved.insert(charge.queue);
        }
        if charge.holding == Holding::Running {
            tally(
                &mut self.priorities,
                (charge.queue, charge.priority),
                present,
            );
            for &(pool, amount) in &charge.amounts {
                let key = (charge.queue, pool, charge.priority);
                add(self.by_priority.entry(key).or_default(), amount, present);
            }
        }
        for &branch in tree[charge.queue].path.iter().chain([&Branch::ROOT]) {
            for &(pool, amount) in &charge.amounts {
                let sums = self.used.entry((branch, pool)).or_default();
                add(&mut sums.0[charge.holding as usize], amount, present);
            }
        }
    }

    pub fn used(&self, branch: Branch, pool: PoolId) -> Use {
        self.used.get(&(branch, pool)).copied().unwrap_or_default()
    }

    pub fn capacity(&self, pool: PoolId) -> u64 {
        self.pools.get(&pool).map_or(0, |(_, sum)| *sum)
    }

    /// `None` when no node has any of it.
    pub fn nodes(&self, pool: PoolId) -> Option<&NodeSet> {
        self.pools.get(&pool).map(|(nodes, _)| nodes)
    }

    pub fn charge(&self, node: NodeId, pod: PodId) -> Option<&Charge> {
        self.accounts.get(&node)?.charge(pod)
    }

    /// Node by node.
    pub fn charges(&self) -> impl Iterator<Item = (NodeId, &[Charge])> {
        let accounts = self.accounts.iter();
        accounts.map(|(node, account)| (*node, &account.charges[..]))
    }

    /// What the queue's own running pods use that have a lower priority than this.
    pub fn running_below(&self, queue: QueueId, pool: PoolId, priority: i32) -> u64 {
        let lower = self
            .by_priority
            .range((queue, pool, i32::MIN)..(queue, pool, priority));
        lower.map(|(_, sum)| *sum).fold(0, u64::saturating_add)
    }

    pub fn lowest_priority(&self, queue: QueueId) -> Option<i32> {
        let mut own = self.priorities.range((queue, i32::MIN)..=(queue, i32::MAX));
        own.next().map(|((_, priority), _)| *priority)
    }
}

impl NodeAccount {
    fn charge(&self, pod: PodId) -> Option<&Charge> {
        let at = self.charges.binary_search_by_key(&pod, |own| own.pod);
        self.charges.get(at.ok()?)
    }
}

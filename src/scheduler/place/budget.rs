//! The steps that one plan may take. A step is about one look at one node.

use std::cell::Cell;

const BASE: usize = 600_000;
const FOR_EACH_MEMBER_AND_NODE: usize = 200;
const GPU_SETS: u64 = 50_000;
const GPU_SETS_FOR_EACH_MEMBER: u64 = 100;

pub struct Budget {
    spent: Cell<usize>,
    limit: usize,
    gpu_sets_left: Cell<u64>,
}

impl Budget {
    pub fn new(members: usize, nodes: usize) -> Self {
        Self {
            spent: Cell::new(0),
            limit: BASE + FOR_EACH_MEMBER_AND_NODE * (members + nodes),
            gpu_sets_left: Cell::new(GPU_SETS + GPU_SETS_FOR_EACH_MEMBER * members as u64),
        }
    }

    pub fn spend(&self, steps: usize) {
        self.spent.set(self.spent().saturating_add(steps));
    }

    /// Comparing sets of GPUs only makes a plan better. So it has an allowance of its own, and never costs a gang its plan.
    pub fn may_compare(&self, gpu_sets: u64) -> bool {
        let left = self.gpu_sets_left.get().checked_sub(gpu_sets);
        left.inspect(|left| self.gpu_sets_left.set(*left)).is_some()
    }

    pub fn spent(&self) -> usize {
        self.spent.get()
    }

    /// From here on the plan takes the first place that fits, and no longer looks for a better one.
    pub fn is_low(&self) -> bool {
        self.spent() > self.limit / 2
    }

    pub fn is_exhausted(&self) -> bool {
        self.spent() > self.limit
    }
}

//! The steps that one plan may take. A step is about one look at one node.

use std::cell::Cell;

const BASE: usize = 600_000;
const FOR_EACH_MEMBER_AND_NODE: usize = 200;

pub struct Budget {
    spent: Cell<usize>,
    limit: usize,
}

impl Budget {
    pub fn new(members: usize, nodes: usize) -> Self {
        Self {
            spent: Cell::new(0),
            limit: BASE + FOR_EACH_MEMBER_AND_NODE * (members + nodes),
        }
    }

    pub fn spend(&self, steps: usize) {
        self.spent.set(self.spent().saturating_add(steps));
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

//! What a claim takes or leaves as one.

use crate::scheduler::cache::queues::{Charge, PoolId, QueueId};

/// Pods that go together: a whole gang, or one spare member.
pub(super) struct Unit<'a> {
    pub charges: Vec<&'a Charge>,
    /// The gang has passed the claimant, and is on its reserved nodes past the end that it declared.
    pub has_overrun: bool,
    pub has_waited: bool,
}

impl<'a> Unit<'a> {
    pub fn queue(&self) -> QueueId {
        self.charges[0].queue
    }

    /// A launcher that uses no GPU is judged with the workers that do.
    pub fn lead(&self) -> Option<PoolId> {
        self.charges.iter().filter_map(|own| own.lead()).min()
    }

    pub fn amount(&self, pool: PoolId) -> u64 {
        let amounts = self.charges.iter().map(|own| own.amount(pool));
        amounts.fold(0, u64::saturating_add)
    }

    pub fn size(&self) -> u64 {
        self.lead().map_or(0, |lead| self.amount(lead))
    }

    pub fn part(&self, charges: Vec<&'a Charge>) -> Self {
        Self { charges, ..*self }
    }
}

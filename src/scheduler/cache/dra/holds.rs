//! Who holds which device: a claim that is allocated, or a pod for which an allocation is planned.

use std::sync::Arc;

use itertools::Itertools;

use super::ClaimKind;
use crate::api::key::Key;
use crate::model::dra::allocation::{Allocation, Grant};
use crate::model::dra::device::PoolKey;
use crate::model::dra::pool::{DeviceUse, Pool, PoolDevice, PoolUse};
use crate::model::dra::status::{Claim, Consumer, is_pod};
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::cache::pod::{PodEntry, PodId};
use crate::scheduler::cache::{Cache, Subject, When};
use crate::scheduler::collections::enlist;

#[derive(Clone, PartialEq)]
pub(super) enum Holder {
    Claim(Key),
    /// With the claim, whose own allocation replaces the plan.
    Plan(PodId, Option<Key>),
}

pub(super) struct Hold {
    holder: Holder,
    allocation: Arc<Allocation>,
    grant: usize,
}

impl Hold {
    fn grant(&self) -> &Grant {
        &self.allocation.grants[self.grant]
    }
}

impl Cache {
    pub(super) fn link_holds(
        &mut self,
        holder: &Holder,
        allocation: &Arc<Allocation>,
        present: bool,
    ) {
        for (index, grant) in allocation.grants.iter().enumerate() {
            let pool = self.dra.holds.entry(grant.pool.clone()).or_default();
            let holds = pool.entry(Arc::clone(&grant.device)).or_default();
            if present {
                holds.push(Hold {
                    holder: holder.clone(),
                    allocation: Arc::clone(allocation),
                    grant: index,
                });
            } else {
                holds.retain(|hold| hold.holder != *holder);
            }
            if holds.is_empty() {
                pool.remove(&grant.device);
            }
            if pool.is_empty() {
                self.dra.holds.remove(&grant.pool);
            }
        }
        if !self.is_replaced(holder) {
            self.touch_pools_of(allocation, !present);
        }
    }

    fn touch_pools_of(&mut self, allocation: &Allocation, has_grown: bool) {
        for pool in allocation.grants.iter().map(|grant| &grant.pool).dedup() {
            self.touch_pool(pool, has_grown);
        }
    }

    fn is_replaced(&self, holder: &Holder) -> bool {
        matches!(holder, Holder::Plan(_, Some(claim)) if self.allocation_of(claim).is_some())
    }

    pub(super) fn allocation_of(&self, claim: &Key) -> Option<&Arc<Allocation>> {
        self.dra.claims.get(claim)?.allocation.as_ref()
    }

    /// The claim's allocation has changed, and with it whether the plans for it hold anything.
    pub(super) fn touch_plans_for(&mut self, claim: &Key) {
        let actual = self.allocation_of(claim);
        let plans = self.users(claim).flat_map(|pod| self[pod].claim_plans());
        let others = plans.filter(|plan| {
            plan.claim.as_ref() == Some(claim)
                && actual.is_none_or(|own| !own.has_the_devices_of(&plan.allocation))
        });
        for allocation in others
            .map(|plan| Arc::clone(&plan.allocation))
            .collect_vec()
        {
            self.touch_pools_of(&allocation, true);
        }
    }

    /// Follows a pod that comes, changes or goes.
    pub(in crate::scheduler::cache) fn link_claims(
        &mut self,
        id: PodId,
        old: Option<&PodEntry>,
        new: Option<&PodEntry>,
    ) {
        let [claims, new_claims] =
            [old, new].map(|pod| pod.map_or(&[][..], |pod| &pod.device_claims));
        let [plans, new_plans] = [old, new].map(|pod| pod.map_or(&[][..], PodEntry::claim_plans));
        for (own, present) in [(claims, false), (new_claims, true)] {
            for claim in own
                .iter()
                .filter_map(super::PodClaim::claim)
                .filter(|_| claims != new_claims)
            {
                enlist(&mut self.dra.users, claim, id, present);
            }
        }
        for (own, present) in [(plans, false), (new_plans, true)] {
            for plan in own.iter().filter(|_| plans != new_plans) {
                self.link_holds(
                    &Holder::Plan(id, plan.claim.clone()),
                    &plan.allocation,
                    present,
                );
            }
        }
        // Other gangs' pods that share such a claim were bound to its plan.
        for plan in plans
            .iter()
            .filter(|plan| plan.kind == ClaimKind::Shared && !new_plans.contains(plan))
        {
            if let Some(key) = plan
                .claim
                .as_ref()
                .filter(|key| self.allocation_of(key).is_none())
            {
                let has_others = self.users(key).any(|user| {
                    user != id
                        && self.pod_in_slot(user).map(PodEntry::gang) != old.map(PodEntry::gang)
                });
                if has_others && old.is_some_and(|pod| pod.placed.is_some()) {
                    self.tell(Subject::ResourceClaim(key.clone()));
                }
            }
        }
        if let (Some(pod), None) = (old, new) {
            self.forget_unseen_claim(&pod.uid);
        }
        // Another pod may now be the one that is charged for a claim that they share.
        for claim in claims
            .iter()
            .chain(new_claims)
            .filter_map(super::PodClaim::claim)
        {
            self.recharge_users(claim);
        }
    }

    fn holds_on<'a>(
        &'a self,
        pool: &PoolKey,
        when: When,
        is_there: &dyn Fn(PodId) -> bool,
    ) -> impl Iterator<Item = &'a Hold> {
        let counts = move |hold: &&Hold| match &hold.holder {
            Holder::Claim(key) => !self
                .dra
                .claims
                .get(key)
                .is_some_and(|own| self.lapses(key, own, when, is_there)),
            Holder::Plan(pod, _) => is_there(*pod) && !self.is_replaced(&hold.holder),
        };
        let holds = self.dra.holds.get(pool).into_iter();
        holds.flat_map(|own| own.values().flatten()).filter(counts)
    }

    /// Each allocation that has some of the pool's devices, whether or not a slice lists those now.
    pub(super) fn allocations_on<'a>(
        &'a self,
        pool: &PoolKey,
        when: When,
        is_there: &dyn Fn(PodId) -> bool,
    ) -> impl Iterator<Item = &'a Allocation> {
        let holds = self.holds_on(pool, when, is_there);
        holds
            .map(|hold| &*hold.allocation)
            .unique_by(|own| std::ptr::from_ref(*own))
    }

    /// What is held of the pool while only some pods are there, together with `more`.
    pub fn pool_use(
        &self,
        pool: &Pool,
        when: When,
        is_there: &dyn Fn(PodId) -> bool,
        more: &[Arc<Allocation>],
    ) -> PoolUse {
        let more = more
            .iter()
            .flat_map(|own| &own.grants)
            .filter(|own| own.pool == pool.key);
        let mut used = PoolUse::default();
        // Pods that share a claim have one allocation.
        for grant in self
            .holds_on(&pool.key, when, is_there)
            .map(Hold::grant)
            .chain(more)
            .unique_by(|own| std::ptr::from_ref(*own))
        {
            used.add(pool, grant);
        }
        used
    }

    pub(super) fn consumer(&self, claim: &Key, consumer: &Consumer) -> Option<PodId> {
        let id = *self
            .pod_ids
            .get(&Key::new(&claim.namespace, &consumer.name))?;
        (self.pod_in_slot(id)?.uid == consumer.uid).then_some(id)
    }

    /// Whether the controller manager will deallocate the claim, as none of its pods is left. For pods that really have
    /// gone, it is only about to.
    fn lapses(
        &self,
        key: &Key,
        claim: &Claim,
        when: When,
        is_there: &dyn Fn(PodId) -> bool,
    ) -> bool {
        let has_gone = |consumer: &Consumer| {
            is_pod(consumer)
                && match self
                    .consumer(key, consumer)
                    .filter(|id| !self[*id].finished())
                {
                    Some(id) => self[id].placed.is_some() && !is_there(id),
                    None => when == When::Eventually,
                }
        };
        claim.has_finalizer && !claim.consumers.is_empty() && claim.consumers.iter().all(has_gone)
    }

    /// The nodes that are about to get devices back from pods that have gone, and how many claims were looked at.
    pub fn nodes_with_lapsing_claims(&self) -> (NodeSet, usize) {
        let lapsing = self
            .dra
            .claims
            .iter()
            .filter(|(key, claim)| self.lapses(key, claim, When::Eventually, &|_| true));
        let grants = lapsing
            .flat_map(|(_, claim)| &claim.allocation)
            .flat_map(|own| &own.grants);
        let nodes =
            grants.filter_map(|grant| self.node_id(self.dra.pools.get(&grant.pool)?.home()?));
        (nodes.collect(), self.dra.claims.len())
    }

    /// `None` when no slice lists it now.
    pub(super) fn device_of(&self, grant: &Grant) -> Option<&PoolDevice> {
        let pool = self.dra.pools.get(&grant.pool)?;
        Some(&pool.devices[pool.position(&grant.device)?])
    }

    /// Whether the claims together hold more of this device than it has. The API server does not prevent that.
    pub(super) fn is_contested(&self, grant: &Grant) -> bool {
        let Some(device) = self.device_of(grant).filter(|_| !grant.is_admin) else {
            return false;
        };
        let mut used = DeviceUse::default();
        for hold in self
            .dra
            .holds
            .get(&grant.pool)
            .and_then(|own| own.get(&grant.device))
            .into_iter()
            .flatten()
        {
            if matches!(hold.holder, Holder::Claim(_)) && !hold.grant().is_admin {
                used.add(hold.grant().consumed.as_ref());
            }
        }
        used.is_overdrawn(&device.device)
    }
}

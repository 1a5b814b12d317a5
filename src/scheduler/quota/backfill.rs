//! Which room that is kept for other gangs a gang may use.

use k8s_openapi::jiff::Timestamp;

use super::demand::Demand;
use super::share::Shares;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::pod::PodId;
use crate::scheduler::cache::queues::{Branch, Holding, Use};
use crate::scheduler::gang::{Admission, QuotaView};
use crate::scheduler::order::{GangId, QueueOrder};
use crate::scheduler::reserve::Reservers;
use crate::scheduler::settings::after;

/// What a gang that has reserved room tells the others.
#[derive(Clone, Debug)]
pub struct Holder {
    pub demand: Demand,
    /// It may evict smaller gangs that start from then on.
    pub since: Timestamp,
    pub may_evict: bool,
    /// When it last chose its room.
    pub moved_at: Timestamp,
    /// When the pods in its way will have ended, if they have all declared that.
    pub ready_at: Option<Timestamp>,
    /// Some pod in its way is older than the reservation.
    pub awaits_elders: bool,
}

impl Holder {
    /// Whether the holder, once it is ready, could evict a gang that starts now. `Claim` decides that in the end.
    pub fn could_evict(&self, cache: &Cache, order: &QueueOrder, other: &Demand) -> bool {
        let tree = cache.queue_tree();
        let (ours, theirs) = tree.parting(order.queue, other.queue);
        let has_the_right = match ours.last() {
            None => other.priority <= self.demand.priority,
            Some(side) => {
                let is_covered = |branch: &Branch| other.is_covered_but_for_juniors(cache, *branch);
                tree.weight(*side) > 0 && !theirs.iter().any(is_covered)
            }
        };
        self.may_evict
            && has_the_right
            && other.lead == self.demand.lead
            && other
                .lead
                .is_some_and(|lead| tree.is_contested(lead) && other.all(lead) < self.demand.size)
    }
}

/// The ways in which a gang may be planned, beyond taking room that is simply free.
pub struct Views {
    /// Within each guarantee that may cover it, the nearest first.
    pub covered: Vec<QuotaView>,
    pub borrowing: QuotaView,
    /// The gangs whose reserved room it may not use in any of these.
    pub kept_off: Vec<GangId>,
    /// When it may use some of that.
    pub opens_at: Option<Timestamp>,
}

struct Candidate<'a> {
    shares: Shares<'a>,
    admission: &'a Admission<'a>,
    demand: &'a Demand,
}

impl Views {
    /// A gang that `has_own_claims` may be covered once it has evicted pods of its own queue, or counts its held room
    /// once. One that `is_preempting` has cleared its room already, and makes way for no reservation.
    pub fn of(
        shares: Shares,
        admission: &Admission,
        demand: &Demand,
        reservers: &Reservers,
        [has_own_claims, is_preempting]: [bool; 2],
    ) -> Self {
        let (cache, candidate) = (
            shares.cache,
            Candidate {
                shares,
                admission,
                demand,
            },
        );
        let may_cover = |branch: &Branch| {
            let is_allowed = !demand.is_pinned || Some(*branch) == admission.quota.within;
            is_allowed
                && (demand.is_covered_by(cache, *branch)
                    || (has_own_claims && demand.could_be_covered_by(cache, *branch)))
        };
        let path = cache.queue_tree()[demand.queue].path.iter().copied();
        let covered = path.filter(may_cover).map(|branch| QuotaView {
            within: Some(branch),
            ignored: candidate.held_by_borrowers(branch),
        });
        let mut views = Self {
            covered: covered.collect(),
            borrowing: admission.quota.clone(),
            kept_off: Vec::new(),
            opens_at: None,
        };
        for (order, holder) in reservers
            .holders()
            .filter(|(own, _)| own.gang != admission.order.gang)
        {
            let is_open = is_preempting || candidate.may_backfill(order, holder);
            let overrules = |view: &&mut QuotaView| {
                is_open
                    || view
                        .within
                        .is_some_and(|own| candidate.overrules(own, order, holder))
            };
            let mut is_kept_off = !is_open;
            for view in views.covered.iter_mut().filter(overrules) {
                view.ignored.extend(cache.holders(&order.gang));
                is_kept_off = false;
            }
            if is_open {
                views.borrowing.ignored.extend(cache.holders(&order.gang));
            } else if shares.now < holder.since {
                views.opens_at = views.opens_at.into_iter().chain([holder.since]).min();
            }
            views
                .kept_off
                .extend(is_kept_off.then(|| order.gang.clone()));
        }
        views
    }

    pub fn all(&self) -> impl Iterator<Item = &QuotaView> {
        self.covered.iter().chain([&self.borrowing])
    }

    /// All the room that any of them has.
    pub fn widest(&self) -> QuotaView {
        QuotaView {
            within: self.borrowing.within,
            ignored: self.all().flat_map(|view| &view.ignored).copied().collect(),
        }
    }
}

impl Candidate<'_> {
    fn may_backfill(&self, order: &QueueOrder, holder: &Holder) -> bool {
        let (Shares { cache, now, .. }, demand) = (self.shares, self.demand);
        let is_over_by_then = |span| {
            holder
                .ready_at
                .is_some_and(|ready| after(now, span) <= ready)
        };
        let is_rival = order.queue != demand.queue;
        // A smaller gang would pass the holder for ever. Any other is no more likely to fit, so their queues' turns decide.
        if is_rival && demand.lead == holder.demand.lead && demand.size >= holder.demand.size {
            let goes_first =
                !holder.demand.is_covered(cache) && self.shares.is_not_behind(demand, order.queue);
            if goes_first {
                return true;
            }
        }
        if demand.is_pinned || now < holder.since {
            return false;
        }
        let min_run = cache.queue_tree()[demand.queue].min_run;
        // Where no one knows when the holder is ready, one minimum run is a small price for not leaving its nodes idle.
        let ripens_in_time =
            is_over_by_then(min_run) || (holder.ready_at.is_none() && holder.awaits_elders);
        let is_evictable = holder.could_evict(cache, order, demand)
            && (!is_rival || min_run.is_zero() || ripens_in_time)
            && !self.has_a_budget();
        is_evictable || self.admission.max_run.is_some_and(is_over_by_then)
    }

    fn has_a_budget(&self) -> bool {
        let mut budgets = self
            .shares
            .cache
            .budgets(&self.admission.order.gang.key().namespace);
        budgets.any(|(_, budget)| self.admission.members.iter().any(|pod| budget.selects(pod)))
    }

    /// A guarantee goes before a borrower's reservation, and before that of a younger gang.
    fn overrules(&self, within: Branch, order: &QueueOrder, holder: &Holder) -> bool {
        let cache = self.shares.cache;
        let (ours, theirs) = cache.queue_tree().parting(self.demand.queue, order.queue);
        let is_covered = |branch: &Branch| holder.demand.is_covered_by(cache, *branch);
        if order.queue == self.demand.queue {
            // Any other can pass it as a backfill.
            return self.demand.is_pinned && !holder.demand.could_be_covered_by(cache, within);
        }
        ours.contains(&within)
            && (self.admission.order.queued_at < order.queued_at || !theirs.iter().any(is_covered))
    }

    /// The room that is held for other queues' gangs beyond their guarantees, as for a later stage.
    fn held_by_borrowers(&self, within: Branch) -> Vec<PodId> {
        let (cache, tree) = (self.shares.cache, self.shares.cache.queue_tree());
        let is_borrowed = |pod: &PodId| {
            let node = cache.node_of(&cache[*pod]);
            let charge = node.and_then(|node| cache.ledger().charge(node, *pod));
            charge
                .filter(|own| own.holding == Holding::Held)
                .is_some_and(|charge| {
                    let (ours, theirs) = tree.parting(self.demand.queue, charge.queue);
                    let used = |branch, pool| cache.ledger().used(branch, pool).of(Use::STAYING);
                    ours.contains(&within)
                        && charge.lead() == self.demand.lead
                        && super::claim::borrows(tree, charge, theirs, used)
                })
        };
        cache.nominated().filter(is_borrowed).collect()
    }
}

//! Makes room for a blocked gang by evicting gangs that all fit elsewhere.

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use rustc_hash::FxHashMap;

use super::{Eligibility, RunningGang, Victim, place_without};
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::cache::pod::PodId;
use crate::scheduler::cache::queues::Holding;
use crate::scheduler::cache::{Cache, When};
use crate::scheduler::effect::Ground;
use crate::scheduler::gang::{Admission, GangView};
use crate::scheduler::place::{PlacementRequest, Txn, search};

pub struct Consolidation<'a> {
    request: &'a PlacementRequest<'a>,
    leaving: &'a [PodId],
    victims: FxHashMap<PodId, Victim>,
    /// When a gang that must stay now may be moved.
    pub ripens_at: Option<Timestamp>,
}

/// Whether the gang would come back, and could be told to fit by its pods' own constraints.
fn is_movable(cache: &Cache, gang: &RunningGang) -> bool {
    let Some(id) = gang
        .id
        .as_ref()
        .filter(|_| gang.terms.preemptible && gang.terms.refusal.is_none())
    else {
        return false;
    };
    let mut limits = cache.queue_tree().limits(gang.terms.queue);
    let is_within_limits = limits.all(|(branch, pool, limit)| {
        cache.ledger().used(branch, pool).of(&[Holding::Running]) <= limit
    });
    let is_free = || {
        let view = GangView::of(cache, id);
        let is_bound =
            |own: &crate::api::pod_group::Topology| own.required.is_some() || own.segment.is_some();
        view.pending.is_empty()
            && view.composition.stages.is_none()
            && view.spec.is_ok_and(|spec| {
                spec.min_resources.is_empty() && !spec.topology.iter().any(is_bound)
            })
    };
    let comes_back = |pod: &PodId| cache[*pod].movable.is_some() && cache[*pod].owner.is_some();
    is_within_limits && gang.pods.iter().all(comes_back) && is_free()
}

impl<'a> Consolidation<'a> {
    pub fn new(
        request: &'a PlacementRequest<'a>,
        admission: &Admission,
        leaving: &'a [PodId],
        now: Timestamp,
    ) -> Self {
        let cache = request.cache;
        let (mut victims, mut ripens_at) = (FxHashMap::default(), None);
        for gang in RunningGang::all(cache) {
            let is_above = |pod: &PodId| cache[*pod].priority > admission.priority;
            let goes_first =
                gang.terms.queue == admission.order.queue && gang.pods.iter().any(is_above);
            if goes_first || !is_movable(cache, &gang) {
                continue;
            }
            if let Some(time) = gang.safe_until(cache, now) {
                ripens_at = ripens_at.into_iter().chain([time]).min();
                continue;
            }
            let victim = |pod: &PodId| {
                (
                    *pod,
                    Victim::of_work(cache[*pod].requests.accelerators(), &gang, now),
                )
            };
            victims.extend(gang.pods.iter().map(victim));
        }
        Self {
            request,
            leaving,
            victims,
            ripens_at,
        }
    }
}

impl Eligibility for Consolidation<'_> {
    fn victim(&self, pod: PodId) -> Option<Victim> {
        self.victims.get(&pod).copied()
    }

    /// Those that find no room. The blocked gang's nodes are left to it whole.
    fn refuse(&self, victims: &[PodId], _: &[PodId], _: usize) -> Vec<PodId> {
        let gone = self.leaving.iter().chain(victims).copied();
        let Some(assignments) = place_without(self.request, gone) else {
            return victims.to_vec();
        };
        let mut moved = PlacementRequest::for_moving(self.request.cache, victims);
        moved.avoid(&assignments.iter().map(|own| own.node).collect::<NodeSet>());
        let mut txn = Txn::new(&moved, When::Now);
        let is_enough = search(&mut txn).is_enough;
        self.request.budget.spend(moved.budget.spent());
        let members = moved.members.iter().enumerate();
        let stranded = members
            .filter(|(at, _)| !txn.is_placed(*at))
            .map(|(_, own)| own.member.id);
        match stranded.collect_vec() {
            none if none.is_empty() && !is_enough => victims.to_vec(),
            stranded => stranded,
        }
    }

    fn ground(&self, _: &[PodId]) -> Ground {
        Ground::Consolidation
    }
}

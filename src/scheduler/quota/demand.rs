//! What a waiting gang asks of its queue. It answers at a glance, and never says no where a plan would say yes.

use std::time::Duration;

use itertools::Itertools;

use crate::model::Signature;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::queues::{Branch, PoolId, QueueId, Use};
use crate::scheduler::gang::{Admission, GangView, Member};
use crate::scheduler::place::{Overlap, overlap};

#[derive(Clone, Debug)]
pub struct Demand {
    pub queue: QueueId,
    /// All of the resource that stands for the gang: its accelerator, if it uses one.
    pub lead: Option<PoolId>,
    /// How much of that its minimum takes.
    pub size: u64,
    pub priority: i32,
    /// It starts only within its queue's guarantee.
    pub is_pinned: bool,
    /// Equal for two gangs of which either could evict what the other could.
    pub shape: Signature,
    /// The shorter it is, the more reserved room the gang may use.
    pub max_run: Duration,
    needs: Vec<Need>,
}

#[derive(Clone, Debug)]
struct Need {
    pool: PoolId,
    /// What the gang's minimum takes of it, wherever it goes.
    least: u64,
    /// What all its waiting members would take, if they went there.
    all: u64,
}

impl Demand {
    pub fn of(gang: &GangView, admission: &Admission) -> Self {
        let (cache, queue) = (gang.cache, admission.order.queue);
        let tree = cache.queue_tree();
        let is_alike = |a: &Member, b: &Member| {
            a.requests == b.requests
                && a.constraints() == b.constraints()
                && cache.least_claimed(a) == cache.least_claimed(b)
        };
        let runs = admission.members.chunk_by(is_alike).collect_vec();
        let entries = tree[queue].path.iter().flat_map(|own| tree.entries(*own));
        let pools = tree.leads().chain(entries.map(|entry| entry.pool)).unique();
        let needs = pools
            .map(|pool| Need::of(cache, pool, &runs, admission.need.max(1)))
            .filter(|need| need.all > 0)
            .collect_vec();
        let lead = needs.first();
        let is_contested = lead.is_some_and(|lead| tree.is_contested(lead.pool));
        Self {
            queue,
            lead: lead.map(|lead| lead.pool),
            size: lead.map_or(0, |lead| lead.least),
            priority: admission.priority,
            is_pinned: admission.quota.within.is_some() && is_contested,
            shape: shape(gang, admission, &runs),
            max_run: admission.max_run.unwrap_or(Duration::MAX),
            needs,
        }
    }

    fn need(&self, pool: PoolId) -> Option<&Need> {
        self.needs.iter().find(|need| need.pool == pool)
    }

    pub fn least(&self, pool: PoolId) -> u64 {
        self.need(pool).map_or(0, |need| need.least)
    }

    pub fn all(&self, pool: PoolId) -> u64 {
        self.need(pool).map_or(0, |need| need.all)
    }

    /// Whether the gang fits in what is left of the branch's guarantee.
    pub fn is_covered_by(&self, cache: &Cache, branch: Branch) -> bool {
        self.fits_guarantee(cache, branch, |pool| {
            cache.ledger().used(branch, pool).of(Use::STAYING)
        })
    }

    /// Whether it would, if its queue's lower priorities did not run.
    pub fn is_covered_but_for_juniors(&self, cache: &Cache, branch: Branch) -> bool {
        self.fits_guarantee(cache, branch, |pool| {
            let juniors = cache
                .ledger()
                .running_below(self.queue, pool, self.priority);
            cache
                .ledger()
                .used(branch, pool)
                .of(Use::STAYING)
                .saturating_sub(juniors)
        })
    }

    /// Whether it would, if nothing else ran there.
    pub fn could_be_covered_by(&self, cache: &Cache, branch: Branch) -> bool {
        self.fits_guarantee(cache, branch, |_| 0)
    }

    fn fits_guarantee(&self, cache: &Cache, branch: Branch, used: impl Fn(PoolId) -> u64) -> bool {
        let (tree, mut room) = (cache.queue_tree(), 0_u64);
        for (pool, guaranteed) in tree.guarantees(branch) {
            let left = guaranteed.saturating_sub(used(pool));
            if self.least(pool) > left {
                return false;
            }
            if self.all(pool) > 0 && Some(tree.lead_of(pool)) == self.lead {
                room = room.saturating_add(left);
            }
        }
        room >= self.size.max(1)
    }

    pub fn is_covered(&self, cache: &Cache) -> bool {
        let mut path = cache.queue_tree()[self.queue].path.iter();
        path.any(|branch| self.is_covered_by(cache, *branch))
    }

    /// A guarantee covers it, and no limit stops it.
    pub fn is_due(&self, cache: &Cache) -> bool {
        self.is_covered(cache) && self.fits_limits(cache)
    }

    pub fn fits_limits(&self, cache: &Cache) -> bool {
        self.fits_limits_of(cache, |_| true)
    }

    /// Under an ancestor's limit, it could still make room by evicting a sibling's gangs.
    pub fn fits_own_limits(&self, cache: &Cache) -> bool {
        self.fits_limits_of(cache, |branch| branch == Branch::Whole(self.queue))
    }

    fn fits_limits_of(&self, cache: &Cache, counts: impl Fn(Branch) -> bool) -> bool {
        let limits = cache.queue_tree().limits(self.queue);
        let fits = limits
            .filter(|(branch, ..)| counts(*branch))
            .all(|(branch, pool, limit)| {
                let used = cache.ledger().used(branch, pool).of(Use::CHARGED);
                self.least(pool) <= limit.saturating_sub(used)
            });
        fits && (!self.is_pinned || self.is_covered_by(cache, Branch::Whole(self.queue)))
    }
}

impl Need {
    fn of(cache: &Cache, pool: PoolId, runs: &[&[Member]], need: usize) -> Self {
        let (resource, mut all) = (&cache.queue_tree()[pool].resource, 0_u64);
        let mut unavoidable = Vec::new();
        for run in runs {
            let each = cache.least_charge(resource, &run[0]);
            let overlap = match run[0].constraints() {
                _ if each == 0 => Overlap::None,
                Some(own) if !cache.queue_tree().is_lead(pool) => {
                    overlap(cache, pool, own, &cache.allowed_nodes(own).0.nodes)
                }
                _ => Overlap::All,
            };
            if overlap != Overlap::None {
                all = all.saturating_add(each.saturating_mul(run.len() as u64));
            }
            let each = if overlap == Overlap::All { each } else { 0 };
            unavoidable.extend(run.iter().map(|_| each));
        }
        unavoidable.sort_unstable();
        let minimum = unavoidable.into_iter().take(need);
        Self {
            pool,
            least: minimum.fold(0, u64::saturating_add),
            all,
        }
    }
}

fn shape(gang: &GangView, admission: &Admission, runs: &[&[Member]]) -> Signature {
    let is_particular = |member: &Member| {
        let has_rules = member.constraints().is_none_or(|own| own.has_rules());
        has_rules
            || !member.claims.is_empty()
            || !member.device_claims.is_empty()
            || member.domain.is_some()
            || member.never_preempts
            || !member.required_anti_affinity.is_empty()
    };
    let spec = gang.spec.as_ref().ok();
    let is_plain = gang.live.is_empty()
        && gang.composition.stages.is_none()
        && admission.rollout.is_none()
        && spec.is_some_and(|spec| spec.min_resources.is_empty())
        && !admission.members.iter().any(is_particular);
    if !is_plain {
        return Signature::of(gang.id);
    }
    let runs = runs.iter().map(|run| {
        let nodes = run[0].constraints().map(|own| own.signature);
        (&run[0].requests, nodes, run.len())
    });
    let topology = spec.and_then(|spec| spec.topology.as_ref());
    Signature::of(&(
        (admission.order.queue, admission.priority, admission.need),
        admission.quota.within,
        (topology.map(Signature::of_debug), runs.collect_vec()),
    ))
}

//! How each queue stands. Its status, its metrics and `oarlock queues` are all made from this.

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use rustc_hash::FxHashMap;

use super::history::{Meter, UsageHistory};
use super::share::borrowed_now;
use super::waiting::WaitingGangs;
use crate::api::condition::{Cause, Conditions, READY, Reason};
use crate::api::names::resource::GPU;
use crate::api::queue::{Queue, QueueStatus, QuotaStatus};
use crate::model::charge;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::queues::{Branch, Entry, Holding, Pool, PoolId, QueueId, Use};
use crate::scheduler::preempt::RunningGang;

/// A queue with all below it. The implicit one has only its own gangs.
#[derive(Debug)]
pub struct QueueReport {
    pub id: QueueId,
    /// Empty for the implicit queue.
    pub name: String,
    /// A row for each entry of the spec, and then one for all GPUs unless an entry is that.
    pub rows: Vec<Row>,
    pub stated: usize,
    pub running: u32,
    pub waiting: u32,
    /// The waiting gangs that a guarantee covers.
    pub unserved: u32,
    pub oldest_wait: Option<Timestamp>,
    pub gpu_seconds: Meter,
    /// Why it is not ready.
    pub fault: Option<Cause>,
}

/// In the quota's units.
#[derive(Debug)]
pub struct Row {
    pub pool: Pool,
    pool_id: PoolId,
    pub guaranteed: Option<u64>,
    pub limit: Option<u64>,
    pub used: u64,
    pub borrowed: u64,
    pub waiting: u64,
    pub reserved: u64,
}

fn branch_of(id: QueueId) -> Branch {
    if id == QueueId::IMPLICIT {
        Branch::Own(id)
    } else {
        Branch::Whole(id)
    }
}

/// The queues in the tree's order, and then the implicit one.
pub fn reports(cache: &Cache, waiting: &WaitingGangs, history: &UsageHistory) -> Vec<QueueReport> {
    let tree = cache.queue_tree();
    let ids = tree
        .queues()
        .into_iter()
        .chain([QueueId::IMPLICIT])
        .filter(|_| cache.has_queues());
    let mut reports = ids
        .map(|id| QueueReport::of(cache, id, history))
        .collect_vec();
    let places: FxHashMap<Branch, usize> = reports
        .iter()
        .map(|own| branch_of(own.id))
        .zip(0..)
        .collect();
    let line = |queue: QueueId| {
        tree[queue]
            .path
            .iter()
            .filter_map(|own| places.get(own).copied())
    };

    let is_running = |gang: &&RunningGang| {
        let first = &cache[gang.pods[0]];
        !cache.is_permanent(first)
            && cache
                .node_of(first)
                .is_some_and(|node| cache.existing_node(node).is_some())
    };
    for gang in RunningGang::all(cache).iter().filter(is_running) {
        line(gang.terms.queue).for_each(|at| reports[at].running += 1);
    }
    for (order, waiter) in waiting.all() {
        let is_covered = waiter.demand.is_due(cache);
        for at in line(order.queue) {
            let report = &mut reports[at];
            report.waiting += 1;
            report.unserved += u32::from(is_covered);
            report.oldest_wait = report
                .oldest_wait
                .into_iter()
                .chain([order.queued_at])
                .min();
            for row in &mut report.rows {
                let more = waiter.demand.all(row.pool_id);
                row.waiting = row.waiting.saturating_add(more);
            }
        }
    }
    for parent in tree.queues().into_iter().chain([QueueId::IMPLICIT]) {
        for (child, cause) in overcommitted(cache, parent) {
            if let Some(at) = places.get(&Branch::Whole(child)) {
                reports[*at].fault.get_or_insert(cause);
            }
        }
    }
    reports
}

/// The children whose guarantees do not fit beside those of their older siblings.
fn overcommitted(cache: &Cache, parent: QueueId) -> Vec<(QueueId, Cause)> {
    let tree = cache.queue_tree();
    let created = |id: &&QueueId| {
        let object = cache.queue_object(**id);
        (
            object.and_then(|own| own.metadata.creation_timestamp.clone()),
            &tree[**id].name,
        )
    };
    // A derived guarantee is the children's sum, so only the cluster can be too small for it.
    let stated = |pool| {
        let mut entries = tree[parent].stated_entries().iter();
        entries.find_map(|own| own.guaranteed.filter(|_| own.pool == pool))
    };
    let (mut promised, mut found) = (FxHashMap::<PoolId, u64>::default(), Vec::new());
    for &child in tree[parent].children.iter().sorted_by_cached_key(created) {
        let guarantees = || {
            tree.guarantees(Branch::Whole(child))
                .unique_by(|(pool, _)| *pool)
        };
        let excess = guarantees().find_map(|(pool, own)| {
            let (there_is, whose) = match stated(pool) {
                Some(amount) => (
                    amount,
                    format!("its parent {} is guaranteed", tree[parent].name),
                ),
                None => (cache.ledger().capacity(pool), "the cluster has".into()),
            };
            let before = promised.get(&pool).copied().unwrap_or(0);
            let show = |amount| charge::show(&tree[pool].resource, amount);
            let others = (before > 0)
                .then(|| format!(", of which older queues are guaranteed {}", show(before)));
            (own > there_is.saturating_sub(before)).then(|| {
                let (own, there_is, others) =
                    (show(own), show(there_is), others.unwrap_or_default());
                format!(
                    "it is guaranteed {own} {}, but {whose} {there_is}{others}",
                    tree[pool]
                )
            })
        });
        match excess {
            Some(why) => found.push((child, Reason::Overcommitted.because(why))),
            None => guarantees().for_each(|(pool, own)| *promised.entry(pool).or_default() += own),
        }
    }
    found
}

impl QueueReport {
    fn of(cache: &Cache, id: QueueId, history: &UsageHistory) -> Self {
        let (tree, branch) = (cache.queue_tree(), branch_of(id));
        let row = |entry: &Entry| {
            let used = cache.ledger().used(branch, entry.pool);
            let charged = used.of(Use::CHARGED);
            Row {
                pool: tree[entry.pool].clone(),
                pool_id: entry.pool,
                guaranteed: entry.guaranteed,
                limit: entry.limit,
                used: charged,
                borrowed: match entry.guaranteed {
                    None if tree.is_lead(entry.pool) => borrowed_now(cache, branch, entry.pool),
                    guaranteed => charged.saturating_sub(guaranteed.unwrap_or(0)),
                },
                waiting: 0,
                reserved: used.of(&[Holding::Reserved]),
            }
        };
        let stated = tree[id].stated_entries();
        let is_unstated_gpus = |lead: &PoolId| {
            tree[*lead].resource == GPU && stated.iter().all(|own| own.pool != *lead)
        };
        let all_gpus = tree.leads().find(is_unstated_gpus).map(|pool| Entry {
            pool,
            guaranteed: tree
                .guarantees(branch)
                .find(|(own, _)| *own == pool)
                .map(|(_, sum)| sum),
            limit: None,
        });
        Self {
            id,
            name: tree[id].name.clone(),
            rows: stated.iter().chain(&all_gpus).map(row).collect(),
            stated: stated.len(),
            running: 0,
            waiting: 0,
            unserved: 0,
            oldest_wait: None,
            gpu_seconds: history.meter(branch),
            fault: tree[id].fault.clone(),
        }
    }

    /// Use against guarantee, such as `96/64 nvidia.com/gpu (H100)`.
    pub fn summary(&self) -> String {
        let rows = self.rows.iter().take(self.stated.max(1)).map(|row| {
            let (resource, types) = (&row.pool.resource, row.pool.selector.values().join(", "));
            let guaranteed = row
                .guaranteed
                .map_or("-".into(), |own| charge::show(resource, own));
            let types = if types.is_empty() {
                types
            } else {
                format!(" ({types})")
            };
            format!(
                "{}/{guaranteed} {resource}{types}",
                charge::show(resource, row.used)
            )
        });
        rows.collect_vec().join(", ")
    }

    /// `None` when the stored one is up to date. The history's mere ageing is no change.
    pub fn next_status(
        &self,
        queue: &Queue,
        history: &UsageHistory,
        now: Timestamp,
    ) -> Option<QueueStatus> {
        let stored = queue.status.as_ref();
        let conditions = Conditions {
            previous: stored.map_or(&[], |own| &own.conditions),
            generation: queue.metadata.generation,
            now,
        };
        let cause = self
            .fault
            .clone()
            .unwrap_or_else(|| Reason::Active.because("it takes gangs"));
        let quota = self.rows.iter().take(self.stated).map(|row| {
            let figure = |amount| charge::figure(&row.pool.resource, amount);
            QuotaStatus {
                used: figure(row.used),
                borrowed: figure(row.borrowed),
                waiting: figure(row.waiting),
                reserved: figure(row.reserved),
            }
        });
        let status = QueueStatus {
            observed_generation: queue.metadata.generation,
            quota: quota.collect(),
            summary: self.summary(),
            running: self.running,
            waiting: self.waiting,
            history: stored.and_then(|own| own.history.clone()),
            conditions: vec![conditions.make(READY, self.fault.is_none(), cause)],
        };
        (stored != Some(&status)).then(|| QueueStatus {
            history: history.to_store(self.id, now),
            ..status
        })
    }
}

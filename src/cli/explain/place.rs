//! Where a waiting gang stands in its queue.

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

use crate::cli::output::{Page, span};
use crate::model::charge;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::queues::Use;
use crate::scheduler::offline;
use crate::scheduler::order::GangId;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Place {
    /// Empty when it is in no Queue.
    name: String,
    position: usize,
    /// The gangs before it in its queue, in order.
    ahead: Vec<String>,
    /// Its queue's guarantee has room for it, so it may evict borrowers.
    /// Absent where that could not be worked out.
    within_guarantee: Option<bool>,
    /// The limits that leave too little for it, each as a clause.
    binding_limits: Vec<String>,
    expected_start: Option<Timestamp>,
}

impl Place {
    /// `None` in a cluster with no Queues, and for a gang that is not ready to take its turn.
    pub fn of(cache: &Cache, id: &GangId) -> Option<Self> {
        let (tree, (waiting, _)) = (cache.queue_tree(), offline::waiting_gangs(cache));
        let (order, waiter) = waiting.get(id).filter(|_| cache.has_queues())?;
        let ahead = waiting
            .in_queue(order.queue)
            .take_while(|(other, _)| *other < order);
        let ahead: Vec<_> = ahead
            .map(|(other, _)| other.gang.key().to_string())
            .collect();
        let binding = tree.limits(order.queue).filter_map(|(branch, pool, limit)| {
            let (used, needed) = (cache.ledger().used(branch, pool).of(Use::CHARGED), waiter.demand.least(pool));
            let is_binding = needed > limit.saturating_sub(used);
            let [used, limit, needed] = [used, limit, needed].map(|own| charge::show(&tree[pool].resource, own));
            let (name, pool) = (tree.name(branch), &tree[pool]);
            is_binding.then(|| format!("the Queue {name} uses {used} of its limit of {limit} {pool}, and the gang needs {needed}"))
        });
        Some(Self {
            name: tree[order.queue].name.clone(),
            position: ahead.len() + 1,
            ahead,
            within_guarantee: Some(waiter.demand.is_due(cache)),
            binding_limits: binding.collect(),
            expected_start: offline::expected_start(cache, id),
        })
    }

    /// As the operator has put it in the PodGroup's status, which it does only near the head of a queue.
    pub fn published(cache: &Cache, id: &GangId) -> Option<Self> {
        let status = cache.group(id)?.status.as_ref()?;
        Some(Self {
            name: status.queue.clone().unwrap_or_default(),
            position: status.position? as usize,
            ahead: Vec::new(),
            within_guarantee: None,
            binding_limits: Vec::new(),
            expected_start: offline::expected_start(cache, id),
        })
    }

    pub fn describe_limits(&self, page: &mut Page) {
        for limit in &self.binding_limits {
            page.say(format!("A limit binds: {limit}."));
        }
    }

    pub fn describe(&self, page: &mut Page) {
        let queue = match self.name.as_str() {
            "" => "among the gangs that are in no Queue".into(),
            name => format!("in the Queue {name}"),
        };
        page.gap();
        page.say(match self.position {
            1 => format!("It is the first {queue}."),
            position if self.ahead.is_empty() => format!("It is number {position} {queue}."),
            position => format!(
                "It is number {position} {queue}, behind {}.",
                page.list(&self.ahead)
            ),
        });
        if self.within_guarantee == Some(true) && self.binding_limits.is_empty() {
            page.say("A guarantee covers it, so it evicts other queues' borrowers as soon as that would make room.");
        } else if self.within_guarantee == Some(false) && self.binding_limits.is_empty() {
            page.say("No guarantee covers it now, so it would have to borrow.");
        }
        self.describe_limits(page);
        if let Some(time) = self.expected_start {
            let left = span(Timestamp::now(), time);
            page.say(format!(
                "By the declared run times it starts in {left}, at {time}."
            ));
        }
    }
}

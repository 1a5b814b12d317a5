//! A cheap proof that a gang cannot fit. Waiting gangs differ in many ways, but little in the devices that a member
//! takes, so one pass over the nodes answers for thousands of them.

use std::collections::HashMap;

use crate::cluster::index::Cache;
use crate::cluster::node::NodeEntry;
use crate::model::planner::ranking::Question;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Want<'a> {
    resource: &'a str,
    each: u64,
    /// The label of which all must share one value.
    level: Option<&'a str>,
    /// Absent when no pod has a lower one.
    priority: Option<i32>,
}

/// Upper bounds on the seats in one state of the index.
pub struct Bounds<'a> {
    index: &'a Cache,
    known: HashMap<Want<'a>, u64>,
}

impl<'a> Bounds<'a> {
    pub fn new(index: &'a Cache) -> Self {
        Self {
            index,
            known: HashMap::new(),
        }
    }

    /// At least this many of the pods find no seat, even if all that make way for their priority do so.
    pub fn shortfall(&mut self, question: &'a Question, priority: Option<i32>) -> u64 {
        let (
            index,
            Question {
                requests,
                level,
                pods,
                ..
            },
        ) = (self.index, question);
        let telling = |name: &str| {
            if requests.devices.is_empty() {
                name == "cpu"
            } else {
                name.contains('/')
            }
        };
        let seats =
            requests
                .total
                .iter()
                .filter(|(name, _)| telling(name))
                .map(|(resource, each)| {
                    let want = Want {
                        resource,
                        each,
                        level: level.as_deref(),
                        priority,
                    };
                    *self.known.entry(want).or_insert_with(|| most(index, want))
                });
        seats.min().map_or(0, |seats| pods.saturating_sub(seats))
    }
}

fn most(index: &Cache, want: Want) -> u64 {
    let mut by_value: HashMap<&str, u64> = HashMap::new();
    for (entry, node) in index
        .nodes
        .values()
        .filter_map(|entry| Some((entry, entry.node()?)))
    {
        let Some(value) = want
            .level
            .map_or(Some(""), |key| node.labels.get(key).map(String::as_str))
        else {
            continue;
        };
        let room = match &entry.room.wholes {
            _ if !may_clear(index, entry, want.priority) => entry.room.free.get(want.resource),
            None => node.allocatable.get(want.resource),
            // An on-demand GPU that is in use is not allocatable in its other form.
            Some(_) => u64::MAX,
        };
        let seats = by_value.entry(value).or_default();
        *seats = seats.saturating_add(room.checked_div(want.each).unwrap_or(u64::MAX));
    }
    by_value.into_values().max().unwrap_or(0)
}

/// Whether the gang might count on room that a pod of this node has now.
fn may_clear(index: &Cache, entry: &NodeEntry, priority: Option<i32>) -> bool {
    let gives_way = |key| {
        let is_lower = |priority| {
            index
                .pods
                .get(key)
                .is_some_and(|pod| pod.terminating || pod.priority < priority)
        };
        index.expected.contains(key) || priority.is_some_and(is_lower)
    };
    (priority.is_some() || !index.expected.is_empty()) && entry.pods.iter().any(gives_way)
}

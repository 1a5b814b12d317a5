//! A gang's identity, and its place in the queue.

use std::cmp::Reverse;
use std::fmt;

use k8s_openapi::jiff::Timestamp;

use super::cache::queues::QueueId;
use crate::api::key::Key;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum GangId {
    Group(Key),
    /// A gang of one.
    Pod(Key),
}

impl GangId {
    pub fn key(&self) -> &Key {
        let (Self::Group(key) | Self::Pod(key)) = self;
        key
    }
}

impl fmt::Display for GangId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Group(key) => write!(f, "gang {key}"),
            Self::Pod(key) => write!(f, "pod {key}"),
        }
    }
}

/// Less goes first, field by field.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueOrder {
    /// A start that is half done goes before everything else.
    pub half_started: Reverse<bool>,
    pub priority: Reverse<i32>,
    /// A started gang that is short of members goes before those that have not started.
    pub short: Reverse<bool>,
    pub queued_at: Timestamp,
    pub gang: GangId,
    /// Only gangs of one queue are compared.
    pub queue: QueueId,
    /// In a cluster with Queues, gangs of several pods reserve room apart from those of one.
    pub has_several_pods: bool,
}

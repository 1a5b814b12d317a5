//! The operator's view of the cluster: an index, the watches that feed it, and the queues that it wakes.

pub mod domain;
mod feed;
pub mod gang;
pub mod index;
pub mod metrics;
pub mod node;
pub mod pod;
pub mod queue;
mod reservations;
mod shortlist;
pub mod storage;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::watch;

pub use self::feed::{Extent, Stores, feed, reference, snapshot};
use self::gang::GangId;
use self::index::{Cache, Touched};
use self::metrics::Metrics;
use self::node::DEPARTURE_LAG;
use self::queue::Queue;
use crate::api::key::Key;
use crate::client::events::Event;

const NOTICE_BACKLOG: usize = 1000;
/// The longest that one write yields to Bindings.
const YIELD_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Replan {
    Gang(GangId),
    AllWaiting,
    AwaitingOthers,
    Freed(String),
    Departed(String),
}

/// An object that pods may need Oarlock to create.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Derivable {
    Group(Key),
    Domain(Key),
}

#[derive(Default)]
pub struct Cluster {
    index: Mutex<Cache>,
    pub replans: Arc<Queue<Replan>>,
    pub reports: Arc<Queue<GangId>>,
    pub derivable_groups: Arc<Queue<Derivable>>,
    pub derivable_domains: Arc<Queue<Derivable>>,
    pub groups: Arc<Queue<Key>>,
    pub domains: Arc<Queue<Key>>,
    /// The same, for a reader that also cares about domains that do not exist.
    pub domain_names: Arc<Queue<Key>>,
    pub nodes: Arc<Queue<Key>>,
    pub policies: Arc<Queue<Key>>,
    pub notices: Arc<Queue<Event>>,
    pub metrics: Metrics,
    /// True while more Bindings wait than can be on their way.
    pub binding: watch::Sender<bool>,
}

impl Cluster {
    pub fn new(metrics: Metrics) -> Self {
        Self {
            metrics,
            ..Self::default()
        }
    }

    /// Writes that can wait call this first, and so leave the API server to a backlog of Bindings.
    pub async fn yield_to_bindings(&self) {
        _ = tokio::time::timeout(
            YIELD_LIMIT,
            self.binding.subscribe().wait_for(|binding| !binding),
        )
        .await;
    }

    /// Drops the notice when the API server cannot keep up with them.
    pub fn announce(&self, notice: Event) {
        if self.notices.len() < NOTICE_BACKLOG {
            self.notices.push(notice);
        }
    }

    pub fn read<T>(&self, read: impl FnOnce(&Cache) -> T) -> T {
        self.update(|index| read(index))
    }

    /// Changes the index and wakes whoever the change concerns.
    pub fn update<T>(&self, change: impl FnOnce(&mut Cache) -> T) -> T {
        let mut index = self.index.lock().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut index);
        index
            .take_touched()
            .into_iter()
            .for_each(|touched| self.wake(touched));
        result
    }

    fn wake(&self, touched: Touched) {
        match touched {
            Touched::Gang(id) => {
                if let GangId::Group(key) = &id {
                    self.groups.push(key.clone());
                    self.derivable_groups.push(Derivable::Group(key.clone()));
                }
                self.replans.push(Replan::Gang(id));
            }
            Touched::Verdict(id) => {
                if let GangId::Group(key) = &id {
                    self.groups.push(key.clone());
                }
                self.reports.push(id);
            }
            Touched::NodeInfo => self.replans.push(Replan::AllWaiting),
            Touched::Neighbours => self.replans.push(Replan::AwaitingOthers),
            Touched::Domain(key) => {
                self.derivable_domains.push(Derivable::Domain(key.clone()));
                self.domain_names.push(key.clone());
                self.domains.push(key);
            }
            Touched::Node(name) => self.nodes.push(Key::new("", &name)),
            Touched::Policy(name) => self.policies.push(Key::new("", &name)),
            Touched::Freed(node) => self.replans.push(Replan::Freed(node)),
            Touched::Departed(node) => self
                .replans
                .push_after(DEPARTURE_LAG, Replan::Departed(node)),
        }
    }
}

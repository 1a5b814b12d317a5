//! What happened in one run, in the order in which it was seen. It is all that the checker knows.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use anyhow::Result;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Fact {
    Node(Node),
    Pod(Pod),
    Domain(Domain),
    /// A PodGroup, a ComputeDomain or a pod, by its UID.
    Gone(String),
    Group(Group),
    Queue(Queue),
    /// A kubelet starts a pod's container.
    Started(Start),
    /// A kubelet lets go of a pod, by its UID.
    Stopped(String),
    Daemons(Daemons),
    /// The pods that a node's NodeDevices lists, by UID.
    Ledger {
        node: String,
        pods: Vec<String>,
    },
    /// A user is about to delete this gang's Job.
    JobDeleted(String),
    Write(String),
    /// A watch lists again, so what follows at once may be out of order.
    Relist,
    /// The rig did this on purpose.
    Fault(String),
    KeeperKilled(String),
    /// A GPU of this node has failed.
    GpuFailed(String),
    Mark(Mark),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mark {
    /// No fault is in force from here on.
    Calm,
    /// The cluster has had its time to converge.
    Settled,
    /// The workload's namespaces have been deleted, and have had their time to go.
    Emptied,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub rack: String,
    pub tainted: bool,
    /// The most that it ever offers of each resource.
    pub most: BTreeMap<String, u64>,
    /// Its whole GPUs are the same all the time, and are never shared.
    pub fixed_gpus: u64,
}

/// It takes the pods of the namespace that has its name. Its amounts are GPUs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Queue {
    pub name: String,
    pub guaranteed: u64,
    pub limit: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct Pod {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    /// Oarlock is its scheduler.
    pub ours: bool,
    /// One life of a gang, whose name may be used again.
    pub gang: String,
    pub min: usize,
    /// How many pods its Job needs to succeed, or 0 if it has no Job.
    pub completions: usize,
    /// Its gang asks to be evicted when it loses a member.
    pub evicts_on_loss: bool,
    /// Its gang's onDeviceFault.
    pub on_fault: String,
    pub one_rack: bool,
    pub urgent: bool,
    pub requests: BTreeMap<String, u64>,
    pub node: Option<String>,
    pub phase: String,
    pub terminating: bool,
    pub evicted: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Domain {
    pub uid: String,
    pub namespace: String,
    /// Each member's node, clique and index.
    pub members: Vec<(String, String, u64)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub uid: String,
    pub name: String,
    #[serde(default)]
    pub is_recovering: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Start {
    pub pod: String,
    pub namespace: String,
    pub node: String,
    /// The IDs of its GPUs or shares.
    pub ids: Vec<String>,
    /// For a sharer, what its GPU's daemon says its memory limit is. Empty when it has none or does not answer.
    pub mps_limit: Option<String>,
    /// For a container with a channel, the UID of the domain that the node is set up for, or an empty one.
    pub domain: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Daemons {
    pub node: String,
    /// By the GPU of an MPS daemon, or `imex`.
    pub pids: BTreeMap<String, u64>,
    /// The name of the slot that the IMEX daemon has, which is the same on all its peers.
    pub slot: Option<String>,
    pub exclusive_gpus: usize,
}

/// Each fact with its millisecond.
pub type Facts = Vec<(u64, Fact)>;

#[derive(Clone)]
pub struct History {
    began: Instant,
    facts: Arc<Mutex<Facts>>,
}

impl History {
    pub fn new() -> Self {
        Self {
            began: Instant::now(),
            facts: Arc::default(),
        }
    }

    pub fn add(&self, fact: Fact) {
        let mut facts = self.facts.lock().unwrap_or_else(PoisonError::into_inner);
        facts.push((
            self.began
                .elapsed()
                .as_millis()
                .try_into()
                .unwrap_or(u64::MAX),
            fact,
        ));
    }

    /// Adds the mark only if the history passes the test, with no other fact in between.
    pub fn mark_if(&self, mark: Mark, test: impl FnOnce(&Facts) -> bool) -> bool {
        let mut facts = self.facts.lock().unwrap_or_else(PoisonError::into_inner);
        let passes = test(&facts);
        if passes {
            let time = facts.last().map_or(0, |(time, _)| *time);
            facts.push((time, Fact::Mark(mark)));
        }
        passes
    }

    pub fn facts(&self) -> Facts {
        self.facts
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }
}

pub fn save(facts: &Facts, path: &Path) -> Result<()> {
    let lines = facts
        .iter()
        .map(|fact| serde_json::to_string(fact).map(|line| line + "\n"));
    Ok(std::fs::write(path, lines.collect::<Result<String, _>>()?)?)
}

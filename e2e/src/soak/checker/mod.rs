//! Judges a history by the invariants of `docs/reference/guarantees.md`. It shares no code with the product.

mod nodes;
mod queues;
mod rest;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use super::history::{Daemons, Domain, Fact, Mark, Node, Pod, Queue, Start};

/// The cap on a gang's timeout in these runs.
pub const GANG_TIMEOUT_SECONDS: u64 = 2;
/// The time after that within which half a start is finished or evicted, once a leader can reach the API server.
const ROLLBACK_MILLIS: u64 = 20_000;
/// Another scheduler's pod must have been there this long before Oarlock is held to have seen it.
const WATCH_LAG_MILLIS: u64 = 5000;
/// A daemon that was killed this shortly before a container starts may still have been up when the agent looked.
const KILL_MILLIS: u64 = 2000;
const GPU: &str = "nvidia.com/gpu";

/// The invariant's number, or 0 for a cluster that has not converged, and the evidence.
pub type Violation = (u8, String);

#[derive(Default)]
struct Checker<'a> {
    now: u64,
    nodes: BTreeMap<&'a str, &'a Node>,
    pods: BTreeMap<&'a str, &'a Pod>,
    bound_at: BTreeMap<&'a str, u64>,
    gangs: BTreeMap<&'a str, Gang>,
    groups: BTreeMap<&'a str, &'a str>,
    domains: BTreeMap<&'a str, &'a Domain>,
    running: BTreeMap<&'a str, Running<'a>>,
    daemons: BTreeMap<&'a str, &'a Daemons>,
    ledgers: BTreeMap<&'a str, &'a Vec<String>>,
    queues: BTreeMap<&'a str, &'a Queue>,
    /// When each queue was last above its guarantee, and when each pod last waited.
    borrowed_at: BTreeMap<&'a str, u64>,
    waited_at: BTreeMap<&'a str, (&'a Pod, u64)>,
    keeper_killed: BTreeMap<&'a str, u64>,
    /// The nodes on which a GPU has failed.
    stricken: BTreeSet<&'a str>,
    relisted_at: Option<u64>,
    calm_since: Option<u64>,
    settled: bool,
    found: BTreeSet<Violation>,
}

#[derive(Default)]
struct Gang {
    start: GangStart,
    /// The members that have succeeded in this wave.
    done: usize,
    /// The nodes that it has been on.
    nodes: BTreeSet<String>,
    /// Over all its waves: the pods that were made, those that were bound, and those that succeeded.
    made: usize,
    bound: usize,
    succeeded: usize,
    /// Only the Job says that there are waves, and its pods outlast it by a moment.
    has_lost_its_job: bool,
}

/// A start begins with a Binding while no member is on a node, or while the last wave lacks none.
#[derive(Default)]
struct GangStart {
    began: u64,
    /// How many members make it whole, and how many it has bound.
    needed: usize,
    bound: usize,
    /// Members that had succeeded before it began.
    earlier: usize,
    whole: bool,
    lost_a_member: bool,
}

struct Running<'a> {
    start: &'a Start,
    since: u64,
    /// The daemons that it depends on, once each has been seen.
    pids: BTreeMap<&'a str, u64>,
}

pub fn check(facts: &[(u64, Fact)]) -> BTreeSet<Violation> {
    let mut checker = Checker::default();
    for (time, fact) in facts {
        checker.now = *time;
        checker.take(fact);
        checker.check_half_starts();
    }
    // A start is judged by what the whole history says of its domain, as the watch may bring that later.
    let homes: BTreeMap<_, _> = facts
        .iter()
        .filter_map(|(_, fact)| {
            if let Fact::Domain(d) = fact {
                Some((&d.uid, &d.namespace))
            } else {
                None
            }
        })
        .collect();
    for (_, fact) in facts {
        if let Fact::Started(
            start @ Start {
                domain: Some(domain),
                ..
            },
        ) = fact
        {
            let home = homes.get(domain);
            checker.require(5, home == Some(&&start.namespace), || {
                format!(
                    "a pod of {} got a channel of {home:?} on {}",
                    start.namespace, start.node
                )
            });
        }
    }
    checker.found
}

fn gpu_of(id: &str) -> &str {
    id.split("::").next().unwrap_or(id)
}

fn holds_room(pod: &Pod) -> bool {
    pod.node.is_some() && !["Succeeded", "Failed"].contains(&pod.phase.as_str())
}

fn is_live(pod: &Pod) -> bool {
    holds_room(pod) && !pod.terminating
}

fn asks(pod: &Pod, resource: &str) -> u64 {
    pod.requests.get(resource).copied().unwrap_or(0)
}

impl<'a> Checker<'a> {
    fn require(&mut self, invariant: u8, holds: bool, evidence: impl FnOnce() -> String) {
        self.found.extend((!holds).then(|| (invariant, evidence())));
    }

    fn take(&mut self, fact: &'a Fact) {
        match fact {
            Fact::Node(node) => _ = self.nodes.insert(&node.name, node),
            Fact::Pod(pod) => self.pod(pod),
            Fact::Domain(domain) => self.domain(domain),
            Fact::Group(group) => _ = self.groups.insert(&group.uid, &group.name),
            Fact::Queue(queue) => _ = self.queues.insert(&queue.name, queue),
            Fact::Gone(uid) => {
                self.note_state_of(uid);
                if let Some(pod) = self.pods.remove(&**uid).filter(|pod| is_live(pod)) {
                    self.gangs.entry(&pod.gang).or_default().start.lost_a_member = true;
                }
                self.domains.remove(&**uid);
                self.groups.remove(&**uid);
            }
            Fact::Started(start) => self.start(start),
            Fact::Stopped(pod) => _ = self.running.remove(&**pod),
            Fact::Daemons(daemons) => self.daemons(daemons),
            Fact::Ledger { node, pods } => _ = self.ledgers.insert(node, pods),
            Fact::Write(what) => self.require(8, !self.settled, || {
                format!("at rest there was the write {what}")
            }),
            Fact::JobDeleted(gang) => self.gangs.entry(gang).or_default().has_lost_its_job = true,
            Fact::Fault(_) => {}
            Fact::GpuFailed(node) => _ = self.stricken.insert(node),
            Fact::Relist => self.relisted_at = Some(self.now),
            Fact::KeeperKilled(node) => _ = self.keeper_killed.insert(node, self.now),
            Fact::Mark(Mark::Calm) => self.calm_since = Some(self.now),
            Fact::Mark(Mark::Settled) => self.settle(),
            Fact::Mark(Mark::Emptied) => self.empty(),
        }
    }

    fn members(&self, gang: &'a str) -> impl Iterator<Item = &'a Pod> {
        self.pods
            .values()
            .copied()
            .filter(move |pod| pod.gang == gang && is_live(pod))
    }

    fn is_in_order(&self) -> bool {
        self.relisted_at
            .is_none_or(|at| at + WATCH_LAG_MILLIS < self.now)
    }

    fn note_state_of(&mut self, uid: &str) {
        if let Some(pod) = self.pods.get(uid).copied() {
            self.note_queue(pod);
            self.note_waiting(pod);
        }
    }

    fn pod(&mut self, pod: &'a Pod) {
        self.note_state_of(&pod.uid);
        self.note_waiting(pod);
        let live = self.members(&pod.gang).count();
        let before = self.pods.insert(&pod.uid, pod);
        let newly_bound = pod.node.is_some() && !self.bound_at.contains_key(&*pod.uid);
        if newly_bound {
            self.bound_at.insert(&pod.uid, self.now);
        }
        if !pod.ours {
            return;
        }
        if before.is_none() {
            self.gangs.entry(&pod.gang).or_default().made += 1;
        }
        if pod.evicted && before.is_some_and(|before| !before.evicted) {
            self.check_eviction(pod);
        }
        if let Some(node) = pod.node.as_deref().filter(|_| newly_bound) {
            self.check_binding(pod, node);
            self.check_limit(pod);
            self.count_binding(pod, live);
        }
        let gang = self.gangs.entry(&pod.gang).or_default();
        if pod.phase == "Succeeded" {
            if before.is_none_or(|before| before.phase != "Succeeded") {
                gang.done += 1;
                gang.succeeded += 1;
            }
        } else if !is_live(pod) && (newly_bound || before.is_some_and(is_live)) {
            gang.start.lost_a_member = true;
        }
    }

    /// Without Queues nothing outranks an urgent gang, so no eviction of a member can be a preemption.
    fn check_eviction(&mut self, pod: &'a Pod) {
        let Gang { start, nodes, .. } = &*self.gangs.entry(&pod.gang).or_default();
        let has_failed = |node: &String| self.stricken.contains(&**node);
        let recovers = match &*pod.on_fault {
            "ReplaceMember" => pod.node.iter().any(has_failed),
            "RestartGang" => nodes.iter().any(has_failed),
            _ => false,
        };
        let asked_for = recovers || (pod.evicts_on_loss && start.lost_a_member);
        let is_preempted = start.whole && !asked_for;
        if self.queues.contains_key(&*pod.namespace) {
            return self.require(11, !is_preempted || self.may_lose_its_room(pod), || {
                format!("{} was evicted from a queue within its guarantee", pod.name)
            });
        }
        self.require(3, !(is_preempted && pod.urgent), || {
            format!("{} was evicted from a gang that had started", pod.name)
        });
    }

    /// `live` members of the gang were on nodes before this one.
    fn count_binding(&mut self, pod: &'a Pod, live: usize) {
        let in_order = self.is_in_order();
        let standing = self
            .pods
            .values()
            .filter(|other| other.gang == pod.gang && other.node.is_some() && !other.evicted)
            .count();
        let gang = self.gangs.entry(&pod.gang).or_default();
        let next_wave = gang.start.whole && gang.done > 0 && live + gang.done >= pod.min;
        // A Job with waves makes a pod for each that has succeeded, so with none running it has a whole wave again.
        let whole_wave = pod.min.min(pod.completions.saturating_sub(gang.succeeded));
        let starts_over =
            live == 0 && pod.completions > pod.min && gang.made - gang.bound >= whole_wave;
        let mut premature = false;
        if next_wave || live == 0 {
            if next_wave || starts_over {
                gang.done = 0;
            }
            // Work that has succeeded needs no replacement, and a Job's last wave is what is neither done nor running.
            let mut needed = pod.min.saturating_sub(gang.done);
            if pod.completions > 0 {
                needed = needed.min(pod.completions.saturating_sub(gang.succeeded + live));
            }
            premature =
                next_wave && in_order && !gang.has_lost_its_job && gang.made - gang.bound < needed;
            gang.start = GangStart {
                began: self.now,
                needed,
                earlier: gang.succeeded,
                ..GangStart::default()
            };
        }
        gang.bound += 1;
        gang.nodes.extend(pod.node.clone());
        let start = &mut gang.start;
        start.bound += 1;
        start.whole |= start.bound >= start.needed && standing >= start.needed + start.earlier;
        self.require(3, !premature, || {
            format!("{} was bound before the rest of its wave existed", pod.name)
        });
    }

    fn check_binding(&mut self, pod: &'a Pod, name: &str) {
        let Some(node) = self.nodes.get(name).copied().filter(|node| !node.tainted) else {
            return self.require(2, false, || {
                format!("{} was bound to {name}, which it may not use", pod.name)
            });
        };
        for (resource, most) in &node.most {
            let known = |other: &&&Pod| {
                other.ours
                    || self
                        .bound_at
                        .get(&*other.uid)
                        .is_some_and(|at| at + WATCH_LAG_MILLIS < self.now)
            };
            let there = self
                .pods
                .values()
                .filter(|other| other.node.as_deref() == Some(name) && holds_room(other))
                .filter(known);
            let held: u64 = there.map(|other| asks(other, resource)).sum();
            self.require(2, asks(pod, resource) == 0 || held <= *most, || {
                format!(
                    "with {}, {name} has {held} of its {most} {resource} taken",
                    pod.name
                )
            });
        }
        let racks: BTreeSet<_> = self
            .members(&pod.gang)
            .filter_map(|member| Some(&self.nodes.get(member.node.as_deref()?)?.rack))
            .collect();
        self.require(2, !pod.one_rack || racks.len() <= 1, || {
            format!("gang {} spans {racks:?}", pod.gang)
        });
    }

    fn half_started(&self) -> Vec<(&'a str, u64)> {
        let unfinished = self
            .gangs
            .iter()
            .filter(|(name, gang)| !gang.start.whole && self.members(name).next().is_some());
        unfinished
            .map(|(name, gang)| (*name, gang.start.began))
            .collect()
    }

    fn check_half_starts(&mut self) {
        let Some(calm) = self.calm_since else { return };
        for (gang, began) in self.half_started() {
            let in_time =
                self.now <= began.max(calm) + GANG_TIMEOUT_SECONDS * 1000 + ROLLBACK_MILLIS;
            self.require(3, in_time, || format!("gang {gang} stayed half started"));
        }
    }
}

//! Which nodes a domain has, and which are joining, lingering or leaving.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

use super::Settings;
use crate::api::compute_domain::{ComputeDomain, Member};
use crate::api::key::Key;
use crate::api::names::dra::CHANNEL_DRIVER;
use crate::api::node_devices::FabricStatus;
use crate::api::whole_seconds;
use crate::model::domain::assign_indices;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::node::NodeEntry;
use crate::scheduler::cache::pod::{PodEntry, PodPhase};
use crate::timers;

#[derive(Default)]
pub struct ObservedMembers<'a> {
    /// Sorted by name.
    pub members: Vec<Member>,
    /// Each node, with the domain that has it.
    pub contested: Vec<(&'a str, &'a Key)>,
    pub turned_away: Vec<String>,
    /// Nodes that cannot join yet: their agent has not reported, or their last domain is leaving.
    pub pending: Vec<&'a str>,
    /// What the members' agents say about this domain.
    pub reports: BTreeMap<&'a str, &'a FabricStatus>,
    pub lost: BTreeSet<&'a str>,
    /// When a member's grace or patience ends.
    pub next: Option<Timestamp>,
}

struct Observer<'a> {
    domain: &'a ComputeDomain,
    key: Key,
    cache: &'a Cache,
    settings: Settings,
    now: Timestamp,
    found: ObservedMembers<'a>,
}

pub fn observe<'a>(
    domain: &'a ComputeDomain,
    cache: &'a Cache,
    settings: Settings,
    now: Timestamp,
) -> ObservedMembers<'a> {
    let (key, previous) = (
        Key::of(&domain.metadata),
        domain
            .status
            .as_ref()
            .map_or(&[][..], |status| &status.nodes),
    );
    // For each node, whether it has a pod of the domain, and whether one of those runs.
    let mut nodes: BTreeMap<&str, Option<bool>> = previous
        .iter()
        .map(|member| (&*member.name, None))
        .collect();
    for (pod, node) in cache
        .pods_of(&key)
        .filter_map(|pod| Some((pod, &*pod.bound()?.node)))
    {
        if !nodes.contains_key(node)
            && !cache
                .node(node)
                .is_some_and(|node| gives_its_channel(node, pod))
        {
            continue;
        }
        *nodes.entry(node).or_default().get_or_insert(false) |= pod.phase == PodPhase::Running;
    }
    let mut observer = Observer {
        domain,
        key,
        cache,
        settings,
        now,
        found: ObservedMembers::default(),
    };
    let applicants = nodes.into_iter().filter_map(|(name, running)| {
        let member = previous
            .binary_search_by_key(&name, |member| &member.name)
            .ok()
            .map(|at| &previous[at]);
        observer.consider(name, member, running)
    });
    let mut assigned = assign_indices(previous, applicants.collect(), settings.clique_size);
    for newcomer in assigned.turned_away {
        let mut clique = assigned
            .members
            .iter_mut()
            .filter(|member| member.clique_id == newcomer.clique_id);
        if let Some(idle) = clique.find(|member| !member.is_active()) {
            idle.leaving_since.get_or_insert(whole_seconds(now));
        }
        observer.found.turned_away.push(newcomer.name);
    }
    ObservedMembers {
        members: assigned.members,
        ..observer.found
    }
}

/// A claimed channel may come from NVIDIA's own driver, which then runs the node's daemon too.
fn gives_its_channel(node: &NodeEntry, pod: &PodEntry) -> bool {
    pod.requests.wants_channel()
        || node
            .agent()
            .is_some_and(|agent| agent.has_driver(CHANNEL_DRIVER))
}

impl<'a> Observer<'a> {
    /// `running` is absent for a node with no pod of the domain.
    fn consider(
        &mut self,
        name: &'a str,
        member: Option<&Member>,
        running: Option<bool>,
    ) -> Option<Member> {
        let node = self.cache.node(name)?;
        let object = node.object()?;
        let deleting = self.domain.metadata.deletion_timestamp.is_some();
        let report = node
            .fabric()
            .filter(|fabric| fabric.domain_uid == self.domain.metadata.uid);
        let held = report.is_some_and(|report| report.held);
        let holder = self
            .cache
            .domain_of(name)
            .map(|(key, _)| key)
            .filter(|other| **other != self.key);
        let started = member.is_some() && (held || running == Some(true));
        let rival = self.rival(node, running.is_some()).filter(|_| !started);
        if let Some(other) = holder.or(rival).filter(|_| running.is_some() && !deleting) {
            if node.info().domains.contains(other) {
                self.found.contested.push((name, other));
            } else {
                self.found.pending.push(name);
            }
        }
        if holder.is_some() || (member.is_none() && (deleting || rival.is_some())) {
            return None;
        }
        // A member whose NodeDevices is gone for the moment still runs its daemon, with its cache.
        let Some(clique) = node
            .fabric()
            .map(|fabric| &fabric.clique_id)
            .or(member.map(|member| &member.clique_id))
        else {
            self.found.pending.push(name);
            return None;
        };

        let since =
            |known: Option<&Time>| known.cloned().unwrap_or_else(|| whole_seconds(self.now));
        let idle_since = running
            .is_none()
            .then(|| since(member.and_then(|member| member.idle_since.as_ref())));
        let leaving_since = since(member.and_then(|member| member.leaving_since.as_ref()));
        let told = running.is_none() && member.is_some_and(|member| member.leaving_since.is_some());
        let grace = Duration::from_secs(self.settings.domain_leave_seconds.into());
        let leaves = told
            || rival.is_some()
            || idle_since
                .as_ref()
                .is_some_and(|idle| deleting || self.is_past(idle, grace));
        if leaves {
            // Its report counts only once it has seen the order to leave.
            let stopped = report.is_none()
                && member.is_some_and(|member| member.leaving_since.is_some())
                && node.devices().is_some_and(|devices| {
                    let ordered = devices.spec.fabric.as_ref().is_none_or(|fabric| {
                        Some(&fabric.domain_uid) != self.domain.metadata.uid.as_ref()
                    });
                    ordered
                        && node.agent().is_some_and(|agent| {
                            agent.observed_generation == devices.metadata.generation
                        })
                });
            if stopped
                || object.is_lost()
                || self.is_past(
                    &leaving_since,
                    if held {
                        timers::MEMBER_HELD_PATIENCE.get()
                    } else {
                        timers::MEMBER_STOP_PATIENCE.get()
                    },
                )
            {
                return None;
            }
        }
        // What it said of its place in another clique is out of date.
        let report = report.filter(|_| member.is_some_and(|member| member.clique_id == *clique));
        self.found
            .reports
            .extend(report.map(|report| (name, report)));
        self.found.lost.extend(object.is_lost().then_some(name));
        Some(Member {
            name: name.into(),
            clique_id: clique.clone(),
            index: 0,
            ip_address: object
                .address
                .or(node.fabric().and_then(|fabric| fabric.ip_address)),
            status: (report.is_some_and(|report| report.ready) && !object.is_lost()).into(),
            idle_since,
            leaving_since: leaves.then_some(leaving_since),
        })
    }

    /// A domain with a pod on the node and a better claim to it: an older one, or any where this has no pod.
    fn rival(&self, node: &'a NodeEntry, has_pod: bool) -> Option<&'a Key> {
        let pods = self
            .cache
            .pods_on(node)
            .filter(|pod| pod.bound().is_some() && gives_its_channel(node, pod));
        let domains =
            pods.filter_map(|pod| Some((pod.domain_key()?, self.cache.domain(pod.domain_key()?)?)));
        let others = domains.filter(|(key, other)| **key != self.key && !other.deleting);
        let own = self
            .domain
            .metadata
            .creation_timestamp
            .as_ref()
            .map(|time| time.0)
            .unwrap_or_default();
        let (created, oldest) = others.map(|(key, other)| (other.created, key)).min()?;
        (!has_pod || (created, oldest) < (own, &self.key)).then_some(oldest)
    }

    /// If not, notes when it will be.
    fn is_past(&mut self, start: &Time, span: Duration) -> bool {
        let end = start.0.checked_add(span).unwrap_or(Timestamp::MAX);
        self.found.next = self
            .found
            .next
            .into_iter()
            .chain((end > self.now).then_some(end))
            .min();
        end <= self.now
    }
}

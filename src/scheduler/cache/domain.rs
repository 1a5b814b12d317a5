//! What the cache keeps of a ComputeDomain, and how its changes reach nodes and other domains.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::jiff::Timestamp;

use super::pod::{PodEntry, PodId};
use super::{Cache, ClusterEvent, Reconcile};
use crate::api::compute_domain::{ComputeDomain, ComputeDomainSpec, PeerMode};
use crate::api::condition::{self, DEGRADED};
use crate::api::key::Key;
use crate::api::node_devices::{FabricSpec, Peer};

#[derive(Debug)]
pub struct DomainEntry {
    pub uid: String,
    pub created: Timestamp,
    pub deleting: bool,
    pub degraded: bool,
    pub version: u64,
    pub config: DomainConfig,
}

/// All that the members' agents are told. Their readiness is no part of it.
#[derive(Debug, PartialEq)]
pub struct DomainConfig {
    pub spec: ComputeDomainSpec,
    hold: bool,
    incomplete: bool,
    /// Each member's clique and index, or nothing once it is leaving.
    members: BTreeMap<String, Option<(String, u32)>>,
    peers: BTreeMap<String, Vec<Peer>>,
}

impl DomainEntry {
    pub fn of(domain: &ComputeDomain) -> Self {
        let (spec, status) = (
            domain.spec.clone(),
            domain.status.clone().unwrap_or_default(),
        );
        let by_address = spec.peer_mode == PeerMode::Addresses;
        // A list of addresses is changed once, when a member is replaced, and not as the old one goes as well.
        let listed = || {
            status
                .nodes
                .iter()
                .filter(|member| !by_address || member.is_active())
        };
        let mut peers: BTreeMap<String, Vec<Peer>> = BTreeMap::new();
        for member in listed().filter(|member| !member.clique_id.is_empty()) {
            let peer = member.ip_address.map(|ip_address| Peer {
                index: member.index,
                ip_address,
            });
            peers
                .entry(member.clique_id.clone())
                .or_default()
                .extend(peer);
        }
        for clique in peers.values_mut() {
            clique.sort_by_key(|peer| peer.index);
        }
        let members = status.nodes.iter().map(|member| {
            (
                member.name.clone(),
                member
                    .leaving_since
                    .is_none()
                    .then(|| (member.clique_id.clone(), member.index)),
            )
        });
        Self {
            uid: domain.metadata.uid.clone().unwrap_or_default(),
            created: domain
                .metadata
                .creation_timestamp
                .as_ref()
                .map(|time| time.0)
                .unwrap_or_default(),
            deleting: domain.metadata.deletion_timestamp.is_some(),
            degraded: condition::is_true(&status.conditions, DEGRADED),
            version: version(domain),
            config: DomainConfig {
                hold: spec.num_nodes > 0 && !status.started,
                incomplete: by_address && listed().count() < spec.num_nodes as usize,
                members: members.collect(),
                peers,
                spec,
            },
        }
    }
}

pub fn version(domain: &ComputeDomain) -> u64 {
    domain
        .metadata
        .resource_version
        .as_ref()
        .and_then(|version| version.parse().ok())
        .unwrap_or(0)
}

impl Cache {
    /// Takes a domain from its watch or from the reply to a write, whichever is newer.
    pub fn set_domain(&mut self, key: &Key, domain: Option<DomainEntry>) {
        self.reconcile(Reconcile::Domain(key.clone()));
        let both = domain
            .as_ref()
            .zip(self.domains.get(key))
            .filter(|(new, old)| new.uid == old.uid);
        if both.is_some_and(|(new, old)| new.version < old.version) {
            return;
        }
        let same_config = both.is_some_and(|(new, old)| new.config == old.config);
        let same_terms = both.is_some_and(|(new, old)| {
            new.config.spec == old.config.spec && new.deleting == old.deleting
        });
        let is_new = both.is_none() && domain.is_some();
        let was_degraded = self.domain(key).is_some_and(|old| old.degraded);
        let names = |domain: &DomainEntry| {
            domain
                .config
                .members
                .keys()
                .cloned()
                .collect::<BTreeSet<_>>()
        };
        let before = self
            .domains
            .remove(key)
            .as_ref()
            .map(names)
            .unwrap_or_default();
        let after = domain.as_ref().map(names).unwrap_or_default();
        self.domains
            .extend(domain.map(|domain| (key.clone(), domain)));
        if is_new {
            self.join_claimants(key);
        }
        if was_degraded || self.domain(key).is_some_and(|new| new.degraded) {
            self.tell_domain_members(key);
        }
        if !same_terms {
            // Its pods may be waiting for it, and the domains on their nodes may have to make way.
            let waiting: BTreeSet<_> = self
                .pods_of(key)
                .filter(|pod| pod.placed.is_none())
                .filter_map(PodEntry::gang)
                .collect();
            self.events
                .extend(waiting.into_iter().map(ClusterEvent::Gang));
            for node in self
                .pods_of(key)
                .filter_map(|pod| self.node_of(pod))
                .collect::<BTreeSet<_>>()
            {
                self.touch_node(node);
            }
        }
        if same_config {
            return;
        }
        for name in before.union(&after) {
            let node = self.node_entry(name);
            if self.nodes[node.index()].set_domain(key, after.contains(name)) {
                self.touch_node(node);
                self.refresh(node);
            }
            self.reconcile(Reconcile::Node(name.clone()));
        }
    }

    pub fn domain(&self, key: &Key) -> Option<&DomainEntry> {
        self.domains.get(key)
    }

    pub fn domains(&self) -> impl Iterator<Item = (&Key, &DomainEntry)> {
        self.domains.iter()
    }

    /// The domain's pods, finished ones included.
    pub fn domain_members(&self, domain: &Key) -> impl Iterator<Item = PodId> + use<'_> {
        self.domain_pods.get(domain).into_iter().flatten().copied()
    }

    /// The domain's pods that have not finished.
    pub fn pods_of(&self, domain: &Key) -> impl Iterator<Item = &PodEntry> + use<'_> {
        self.domain_members(domain)
            .map(|pod| &self[pod])
            .filter(|pod| !pod.finished())
    }

    /// The unfinished pods that name the domain and ask for no channel.
    pub fn channelless(&self, domain: &Key) -> impl Iterator<Item = &PodEntry> + use<'_> {
        self.channelless
            .get(domain)
            .into_iter()
            .flatten()
            .map(|pod| &self[*pod])
    }

    /// The domain that has the node. Should two list it, the older one has it.
    pub fn domain_of(&self, node: &str) -> Option<(&Key, &DomainEntry)> {
        let listed = self
            .node(node)?
            .domains()
            .iter()
            .filter_map(|key| self.domains.get_key_value(key));
        listed.min_by_key(|(key, domain)| (domain.created, *key))
    }

    /// What the node's agent is to set up.
    pub fn fabric(&self, node: &str, slots: u32) -> Option<FabricSpec> {
        let (key, DomainEntry { uid, config, .. }) = self.domain_of(node)?;
        let (clique_id, index) = config.members.get(node)?.clone()?;
        Some(FabricSpec {
            namespace: key.namespace.clone(),
            name: key.name.clone(),
            domain_uid: uid.clone(),
            peers: config.peers.get(&clique_id).cloned().unwrap_or_default(),
            clique_id,
            index,
            slots,
            hold: config.hold,
            peer_mode: config.spec.peer_mode,
            incomplete: config.incomplete,
            disconnect_grace_seconds: config.spec.disconnect_grace_seconds,
        })
    }
}

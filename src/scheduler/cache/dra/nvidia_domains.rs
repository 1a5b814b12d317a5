//! NVIDIA's ComputeDomains, and how a claim on one's channel makes its pod a member of the domain behind it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use itertools::Itertools;
use uuid::Uuid;

use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::names::dra::{CHANNEL_CLASS, DAEMON_CLASS};
use crate::api::nvidia_domain::{NvidiaDomain, backing_key};
use crate::api::workload::Link;
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::cache::{Cache, Reconcile, Subject};
use crate::scheduler::collections::enlist;

/// A domain is known here by the key of the one that backs it.
#[derive(Default)]
pub(super) struct NvidiaDomains {
    are_listed: bool,
    all: BTreeMap<Key, Arc<NvidiaDomain>>,
    /// By its own key.
    backing: HashMap<Key, Key>,
    /// The claims on each one's channels.
    claims: HashMap<Key, BTreeSet<Key>>,
}

impl Cache {
    /// Whether the cluster serves their kind, and the claims that they need.
    pub fn can_have_nvidia_domains(&self) -> bool {
        self.dra.nvidia.are_listed && self.dra.are_claims_listed
    }

    pub fn has_nvidias_driver(&self) -> bool {
        self.dra.classes.contains_key(DAEMON_CLASS)
    }

    /// The CRD alone says nothing, since NVIDIA's chart leaves it behind. The class stays when the last domain goes.
    pub fn has_had_nvidia_domains(&self) -> bool {
        !self.dra.nvidia.all.is_empty() || self.dra.classes.contains_key(CHANNEL_CLASS)
    }

    pub fn nvidia_domain(&self, backing: &Key) -> Option<&Arc<NvidiaDomain>> {
        self.dra.nvidia.all.get(backing)
    }

    pub(super) fn note_nvidia_domains_listed(&mut self) {
        self.dra.nvidia.are_listed = true;
        self.touch_nvidia_domains();
    }

    /// Whether Oarlock serves them may have changed.
    pub(super) fn touch_nvidia_domains(&mut self) {
        if !self.can_have_nvidia_domains() {
            return;
        }
        let domains = self.dra.nvidia.all.keys().cloned().map(Reconcile::Domain);
        let nodes = self.node_ids.keys().sorted().cloned().map(Reconcile::Node);
        for object in domains
            .chain(nodes)
            .chain([Reconcile::Classes])
            .collect_vec()
        {
            self.reconcile(object);
        }
    }

    pub(super) fn set_nvidia_domain(&mut self, key: &Key, domain: Option<Arc<NvidiaDomain>>) {
        let had_some = self.has_had_nvidia_domains();
        let nvidia = &mut self.dra.nvidia;
        let old = nvidia.backing.remove(key);
        if let Some(old) = &old {
            nvidia.all.remove(old);
        }
        let new = domain.and_then(|domain| {
            let backing = backing_key(&key.namespace, domain.id()?);
            nvidia.backing.insert(key.clone(), backing.clone());
            nvidia.all.insert(backing.clone(), domain);
            Some(backing)
        });
        for backing in [&old, &new].into_iter().flatten().filter(|_| old != new) {
            for claim in self.channel_claims(backing) {
                self.tell(Subject::ResourceClaim(claim));
            }
        }
        if let Some(backing) = new {
            self.reconcile(Reconcile::Domain(backing));
        }
        if had_some != self.has_had_nvidia_domains() {
            self.touch_nvidia_domains();
        }
    }

    pub(super) fn touch_owners_of_template(&mut self, template: &Key) {
        let all = self
            .dra
            .nvidia
            .all
            .range(Key::new(&template.namespace, "")..);
        let owners = all
            .take_while(|(backing, _)| backing.namespace == template.namespace)
            .filter(|(_, domain)| domain.template_key() == *template);
        for backing in owners.map(|(backing, _)| backing.clone()).collect_vec() {
            self.reconcile(Reconcile::Domain(backing));
        }
    }

    fn channel_claims(&self, backing: &Key) -> Vec<Key> {
        let claims = self.dra.nvidia.claims.get(backing);
        claims.into_iter().flatten().cloned().collect()
    }

    /// Follows a claim that comes or goes, with the domain that it named before and names now.
    pub(super) fn link_channel_claim(&mut self, claim: &Key, [old, new]: [Option<Uuid>; 2]) {
        if old == new {
            return;
        }
        for (uid, present) in [(old, false), (new, true)] {
            if let Some(backing) = uid.map(|uid| backing_key(&claim.namespace, uid)) {
                enlist(
                    &mut self.dra.nvidia.claims,
                    &backing,
                    claim.clone(),
                    present,
                );
            }
        }
        self.join_users(claim);
    }

    /// For a domain that has just been made.
    pub(in crate::scheduler::cache) fn join_claimants(&mut self, domain: &Key) {
        for claim in self.channel_claims(domain) {
            self.join_users(&claim);
        }
        self.refresh_stale_nodes();
    }

    fn join_users(&mut self, claim: &Key) {
        for id in self.users(claim).collect_vec() {
            let pod = self.pod_in_slot(id).filter(|pod| pod.domain.is_none());
            if let Some((pod, link)) = pod.and_then(|pod| Some((pod, self.claimed_link(pod)?))) {
                let joined = PodEntry {
                    domain: Some(link),
                    ..pod.clone()
                };
                self.replace_pod(id, &joined);
            }
        }
    }

    fn claimed_domains<'a>(&'a self, pod: &'a PodEntry) -> impl Iterator<Item = Key> {
        let uids = pod
            .device_claims
            .iter()
            .filter_map(|own| self.spec_of(own)?.domain);
        uids.map(|uid| backing_key(&pod.key.namespace, uid))
    }

    /// `None` too where NVIDIA's own driver serves the domain, since nothing backs it then.
    pub fn claimed_link(&self, pod: &PodEntry) -> Option<Link> {
        let key = self
            .claimed_domains(pod)
            .find(|key| self.domain(key).is_some())?;
        Some(Link {
            key,
            derived: false,
        })
    }

    /// No driver would prepare such a claim, and the pod would hold its GPUs meanwhile.
    pub(super) fn check_claimed_domains(&self, pod: &PodEntry) -> Result<(), Cause> {
        let name = &pod.key.name;
        for key in self.claimed_domains(pod) {
            if self.dra.nvidia.are_listed && self.nvidia_domain(&key).is_none() {
                return Err(Reason::ComputeDomainMissing.because(format!(
                    "pod {name} claims a channel of a ComputeDomain that does not exist in its namespace"
                )));
            }
            if pod.domain_key().is_some_and(|own| *own != key) {
                return Err(Reason::InvalidRequest.because(format!(
                    "pod {name} asks for channels of two ComputeDomains, and a node can be in one only"
                )));
            }
        }
        Ok(())
    }
}

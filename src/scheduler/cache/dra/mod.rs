//! The objects of Dynamic Resource Allocation, and what they come to for nodes and pods.
//!
//! A node gets a resource for each DeviceClass of which it has devices, and a pod's claims add to its requests of those.
//! That bounds the room from above, so the planner's indexes serve claims as they are. The allocator has the last word.

mod charges;
mod checks;
mod holds;
mod needs;
mod nvidia_domains;
mod own_gpus;
mod supply;
mod verdicts;
mod writes;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use self::holds::{Hold, Holder};
pub use self::needs::{ClaimKind, ClaimPlan, DeviceNeed, PodClaim};
use self::nvidia_domains::NvidiaDomains;
use self::supply::Served;
use self::verdicts::Judgements;
pub use self::writes::{ClaimOrigin, ClaimRelease, ClaimWrite};
use super::pod::PodId;
use super::{Cache, ClusterEvent, Reconcile, Subject};
use crate::api::key::Key;
use crate::api::nvidia_domain::NvidiaDomain;
use crate::model::dra::claim::{ClaimSpec, Class};
use crate::model::dra::device::{PoolKey, Slice, TaintRule};
use crate::model::dra::pool::{NumberedSlice, Pool};
use crate::model::dra::status::Claim;

pub enum DraUpdate {
    Slice(Option<Arc<Slice>>),
    Class(Option<Class>),
    /// With its API version. A cluster may serve one rule under several.
    TaintRule(&'static str, Option<TaintRule>),
    Template(Option<Arc<ClaimSpec>>),
    Claim(Option<Box<Claim>>),
    /// From the reply to a write, which the watch may not have shown yet.
    WrittenClaim(Box<Claim>),
    /// Until all claims are known, no device is known to be free.
    ClaimsListed,
    NvidiaDomain(Option<Arc<NvidiaDomain>>),
    /// The cluster has that kind.
    NvidiaDomainsListed,
}

#[derive(Default)]
pub(super) struct Dra {
    slices: HashMap<String, NumberedSlice>,
    slice_names: HashMap<PoolKey, BTreeSet<String>>,
    next_serial: u64,
    /// Counts the changes to the pools.
    supply_version: u64,
    rules: BTreeMap<(String, &'static str), TaintRule>,
    pools: HashMap<PoolKey, Pool>,
    /// By the name of the one node that reaches them.
    local_pools: HashMap<Arc<str>, BTreeSet<PoolKey>>,
    network_pools: BTreeSet<PoolKey>,
    classes: BTreeMap<String, Class>,
    /// By the resource's name.
    served: BTreeMap<String, Served>,
    /// How many nodes have each resource only through DRA.
    backed: BTreeMap<String, usize>,
    judgements: Judgements,
    templates: HashMap<Key, Arc<ClaimSpec>>,
    claims: HashMap<Key, Claim>,
    are_claims_listed: bool,
    /// The claims that a reply has shown in a later state than their watch.
    ahead: HashSet<Key>,
    /// Those of them that the scheduler has made, and that the watch has not shown at all.
    unseen: HashSet<Key>,
    /// The claims that stand for extended resources, by their pods' UIDs.
    extended: HashMap<String, Key>,
    /// The pods that name each claim.
    users: HashMap<Key, BTreeSet<PodId>>,
    /// By pool, and then by device.
    holds: HashMap<PoolKey, BTreeMap<Arc<str>, Vec<Hold>>>,
    nvidia: NvidiaDomains,
}

impl Cache {
    pub(super) fn apply_dra(&mut self, key: &Key, update: DraUpdate) {
        match update {
            DraUpdate::Slice(slice) => self.set_slice(&key.name, slice),
            DraUpdate::Class(class) => self.set_class(&key.name, class),
            DraUpdate::TaintRule(version, rule) => {
                self.set_taint_rule((key.name.clone(), version), rule);
            }
            DraUpdate::Template(spec) => {
                match spec {
                    Some(spec) => self.dra.templates.insert(key.clone(), spec),
                    None => self.dra.templates.remove(key),
                };
                self.tell(Subject::ClaimTemplate(key.clone()));
                self.touch_owners_of_template(key);
            }
            DraUpdate::Claim(claim) => {
                self.dra.unseen.remove(key);
                let known = self
                    .dra
                    .claims
                    .get(key)
                    .filter(|_| self.dra.ahead.contains(key));
                let is_dated = (known.zip(claim.as_deref())).is_some_and(|(known, new)| {
                    known.uid == new.uid && new.version < known.version
                });
                if !is_dated {
                    self.dra.ahead.remove(key);
                    self.set_claim(key, claim.map(|claim| *claim));
                }
            }
            DraUpdate::WrittenClaim(claim) => {
                let known = self.dra.claims.get(key);
                let is_newer = known
                    .is_some_and(|known| known.uid == claim.uid && known.version < claim.version);
                let is_unseen =
                    known.is_none() && claim.is_extended && self.has_pod_of(key, &claim);
                self.dra.unseen.extend(is_unseen.then(|| key.clone()));
                if is_newer || is_unseen {
                    self.dra.ahead.insert(key.clone());
                    self.set_claim(key, Some(*claim));
                }
            }
            DraUpdate::ClaimsListed => {
                self.dra.are_claims_listed = true;
                self.serve_classes();
                self.tell(Subject::Slices);
                self.reconcile(Reconcile::Classes);
                self.touch_nvidia_domains();
            }
            DraUpdate::NvidiaDomain(domain) => self.set_nvidia_domain(key, domain),
            DraUpdate::NvidiaDomainsListed => self.note_nvidia_domains_listed(),
        }
        self.refresh_stale_nodes();
    }

    fn has_pod_of(&self, key: &Key, claim: &Claim) -> bool {
        claim
            .consumers
            .iter()
            .any(|own| self.consumer(key, own).is_some())
    }

    /// For a pod that has gone, or has given its claim back. A watch that breaks off may never tell of that claim.
    pub fn forget_unseen_claim(&mut self, pod_uid: &str) {
        if let Some(key) = self.dra.extended.get(pod_uid).cloned()
            && self.dra.unseen.remove(&key)
        {
            self.dra.ahead.remove(&key);
            self.set_claim(&key, None);
        }
    }

    fn tell(&mut self, subject: Subject) {
        self.events.push(ClusterEvent::Changed(subject));
    }

    pub fn resource_claim(&self, key: &Key) -> Option<&Claim> {
        self.dra.claims.get(key)
    }

    pub fn claim_template(&self, key: &Key) -> Option<&ClaimSpec> {
        self.dra.templates.get(key).map(|spec| &**spec)
    }

    /// Whether the cluster has DRA, and no class of this name.
    pub fn lacks_class(&self, name: &str) -> bool {
        self.dra.are_claims_listed && !self.dra.classes.contains_key(name)
    }

    fn set_claim(&mut self, key: &Key, new: Option<Claim>) {
        let old = self.dra.claims.remove(key);
        let is_change = old
            .as_ref()
            .zip(new.as_ref())
            .is_none_or(|(old, new)| !old.is_like(new));
        let [before, after] = [&old, &new].map(|claim| claim.as_ref()?.allocation.clone());
        let domains = [&old, &new].map(|claim| claim.as_ref()?.spec.domain);
        let [old_pod, new_pod] = [&old, &new].map(|claim| {
            claim
                .as_ref()
                .filter(|claim| claim.is_extended)?
                .owner
                .clone()
        });
        if let Some(pod) = old_pod.filter(|pod| self.dra.extended.get(pod) == Some(key)) {
            self.dra.extended.remove(&pod);
        }
        self.dra
            .extended
            .extend(new_pod.map(|pod| (pod, key.clone())));

        if let Some(mut new) = new {
            // Plans and holds tell allocations apart by their addresses.
            if before == after {
                new.allocation.clone_from(&before);
            }
            self.dra.claims.insert(key.clone(), new);
        }
        if before != after {
            for (allocation, present) in [(before, false), (after, true)] {
                if let Some(allocation) = allocation {
                    self.link_holds(&Holder::Claim(key.clone()), &allocation, present);
                }
            }
            self.touch_plans_for(key);
        }
        self.link_channel_claim(key, domains);
        if is_change {
            self.recharge_users(key);
            self.tell(Subject::ResourceClaim(key.clone()));
        }
    }

    fn users(&self, claim: &Key) -> impl Iterator<Item = PodId> + use<'_> {
        self.dra.users.get(claim).into_iter().flatten().copied()
    }
}

//! Claims, volumes and storage classes, and what they come to for one pod.

mod entries;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;

pub use self::entries::{
    Attachment, CapacityEntry, ClaimEntry, ClassEntry, DriverEntry, NodeDrivers, SELECTED_NODE,
    VolumeEntry,
};
use super::Subject;
use super::pod::{PodEntry, PodId, VolumeClaim};
use crate::api::key::Key;
use crate::model::volumes::{ClaimNeed, Provision, Source, VolumeBinding};
use crate::scheduler::collections::{enlist, tally};

const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";

pub enum StorageUpdate {
    Claim(Option<Box<ClaimEntry>>),
    Volume(Option<Box<VolumeEntry>>),
    Class(Option<ClassEntry>),
    Capacity(Option<CapacityEntry>),
    Driver(Option<DriverEntry>),
    NodeDrivers(Option<NodeDrivers>),
    Attachment(Option<Attachment>),
}

/// Objects that have no namespace are kept by name.
#[derive(Default)]
pub struct Storage {
    claims: HashMap<Key, Box<ClaimEntry>>,
    volumes: HashMap<String, Box<VolumeEntry>>,
    /// The volumes' names, by the claim that each is bound to or kept for, if any.
    volumes_by_claim: HashMap<Option<Key>, BTreeSet<String>>,
    classes: HashMap<String, ClassEntry>,
    drivers: HashMap<String, DriverEntry>,
    capacities: HashMap<Key, CapacityEntry>,
    /// How many of those go by each node label.
    capacity_label_keys: BTreeMap<String, usize>,
    node_drivers: HashMap<String, NodeDrivers>,
    attachments: HashMap<String, Attachment>,
    /// The names of each node's attachments.
    attachments_by_node: HashMap<String, BTreeSet<String>>,
    /// The pods that hold room on a node, by the claims that they use.
    pub(super) users: HashMap<Key, BTreeSet<PodId>>,
}

/// True when that is a change.
fn put<K: Clone + Eq + Hash, T: PartialEq>(
    table: &mut HashMap<K, T>,
    key: &K,
    value: Option<T>,
) -> bool {
    let changed = table.get(key) != value.as_ref();
    match value {
        Some(value) => table.insert(key.clone(), value),
        None => table.remove(key),
    };
    changed
}

impl Storage {
    /// Returns what has changed for gangs that wait.
    pub(super) fn apply(&mut self, key: &Key, update: StorageUpdate) -> Vec<Subject> {
        let (name, mut subjects) = (&key.name, vec![Subject::FreeStorage]);
        let changed = match update {
            StorageUpdate::Claim(claim) => {
                subjects = vec![Subject::Claim(key.clone())];
                put(&mut self.claims, key, claim)
            }
            StorageUpdate::Volume(volume) => {
                let versions = self.volumes.get(name).into_iter().chain(&volume);
                subjects = versions
                    .map(|volume| volume.claim().map_or(Subject::FreeStorage, Subject::Claim))
                    .collect();
                for (own, present) in [(self.volumes.get(name), false), (volume.as_ref(), true)] {
                    if let Some(own) = own {
                        enlist(
                            &mut self.volumes_by_claim,
                            &own.claim(),
                            name.clone(),
                            present,
                        );
                    }
                }
                put(&mut self.volumes, name, volume)
            }
            StorageUpdate::Class(class) => put(&mut self.classes, name, class),
            StorageUpdate::Capacity(capacity) => {
                for (own, present) in [(self.capacities.get(key), false), (capacity.as_ref(), true)]
                {
                    for label in own.iter().flat_map(|own| &own.label_keys) {
                        tally(&mut self.capacity_label_keys, label.clone(), present);
                    }
                }
                put(&mut self.capacities, key, capacity)
            }
            StorageUpdate::Driver(driver) => {
                subjects.push(Subject::Attachments);
                put(&mut self.drivers, name, driver)
            }
            StorageUpdate::NodeDrivers(drivers) => {
                subjects = vec![Subject::Attachments];
                put(&mut self.node_drivers, name, drivers)
            }
            StorageUpdate::Attachment(attachment) => {
                subjects = vec![Subject::Attachments];
                for (own, present) in [
                    (self.attachments.get(name), false),
                    (attachment.as_ref(), true),
                ] {
                    if let Some(own) = own {
                        enlist(
                            &mut self.attachments_by_node,
                            &own.node,
                            name.clone(),
                            present,
                        );
                    }
                }
                put(&mut self.attachments, name, attachment)
            }
        };
        if changed { subjects } else { Vec::new() }
    }

    pub fn claim(&self, key: &Key) -> Option<&ClaimEntry> {
        self.claims.get(key).map(|claim| &**claim)
    }

    pub fn volume(&self, name: &str) -> Option<&VolumeEntry> {
        self.volumes.get(name).map(|volume| &**volume)
    }

    /// Whether the class binds a claim only once its pod has a node.
    pub fn waits_for_consumer(&self, class: &str) -> bool {
        self.classes
            .get(class)
            .is_some_and(|class| class.waits_for_consumer)
    }

    /// How many volumes and capacities an unbound claim is held against.
    pub fn offers(&self) -> usize {
        self.volumes_by_claim.get(&None).map_or(0, BTreeSet::len) + self.capacities.len()
    }

    pub fn capacity_label_keys(&self) -> impl Iterator<Item = &String> {
        self.capacity_label_keys.keys()
    }

    pub fn users(&self, claim: &Key) -> impl Iterator<Item = PodId> + use<'_> {
        self.users.get(claim).into_iter().flatten().copied()
    }

    /// Whether a node can refuse the driver's volumes: it lacks the driver, or can attach only so many.
    pub fn depends_on_node(&self, driver: &str) -> bool {
        let mut nodes = self.node_drivers.values();
        self.is_required(driver) || nodes.any(|node| node.limit(driver).is_some())
    }

    fn is_required(&self, driver: &str) -> bool {
        self.drivers
            .get(driver)
            .is_some_and(|driver| driver.is_required)
    }

    /// Whether the driver keeps its pods off the node, where it has not registered.
    pub fn is_missing(&self, node: &str, driver: &str) -> bool {
        self.is_required(driver)
            && !self
                .node_drivers
                .get(node)
                .is_some_and(|node| node.has(driver))
    }

    pub fn attach_limit(&self, node: &str, driver: &str) -> Option<usize> {
        self.node_drivers.get(node)?.limit(driver)
    }

    /// The volumes that are attached to the node, each with its driver, whether or not a pod still uses them.
    pub fn attached(&self, node: &str) -> impl Iterator<Item = (&str, String)> + use<'_> {
        let attachments = self
            .attachments_by_node
            .get(node)
            .into_iter()
            .flatten()
            .filter_map(|name| self.attachments.get(name));
        attachments.filter_map(|attachment| self.attachment_of_volume(&attachment.volume))
    }

    pub fn is_exclusive(&self, claim: &Key) -> bool {
        self.claim(claim).is_some_and(|claim| {
            claim
                .spec
                .access_modes
                .iter()
                .flatten()
                .any(|mode| mode == "ReadWriteOncePod")
        })
    }

    fn class_of(&self, claim: &ClaimEntry) -> Option<&ClassEntry> {
        self.classes.get(claim.spec.storage_class_name.as_ref()?)
    }

    /// Whether the API has this binding already.
    pub fn has_recorded(&self, binding: &VolumeBinding) -> bool {
        self.claims
            .get(&binding.claim)
            .is_some_and(|claim| match &binding.volume {
                Some(volume) => self
                    .volumes
                    .get(volume)
                    .is_some_and(|volume| volume.is_kept_for(&binding.claim, claim)),
                None => claim.selected_node.is_some(),
            })
    }

    fn attachment_of_volume(&self, name: &str) -> Option<(&str, String)> {
        Some((self.volumes.get(name)?.driver()?, name.into()))
    }

    /// The CSI driver of the claim's volume, and a name for the volume among those that it attaches.
    pub fn attachment(&self, key: &Key) -> Option<(&str, String)> {
        let claim = self.claims.get(key)?;
        match claim
            .spec
            .volume_name
            .as_ref()
            .filter(|name| self.volumes.contains_key(*name))
        {
            Some(volume) => self.attachment_of_volume(volume),
            None => Some((&self.class_of(claim)?.provisioner, key.to_string())),
        }
    }

    /// Why no node would do for the claim yet, if so.
    pub fn check(
        &self,
        pod: &PodEntry,
        VolumeClaim { key, ephemeral }: &VolumeClaim,
    ) -> Result<(), &'static str> {
        let claim = self.claims.get(key).ok_or("does not exist")?;
        if claim.deleting {
            return Err("is being deleted");
        }
        if claim.lost {
            return Err("has lost its volume");
        }
        if *ephemeral && claim.owner.as_ref() != Some(&pod.uid) {
            return Err("was not made for this pod");
        }
        match &claim.spec.volume_name {
            Some(volume) if claim.bound && self.volumes.contains_key(volume) => Ok(()),
            Some(_) if claim.bound => Err("is bound to a volume that does not exist"),
            None if self
                .class_of(claim)
                .is_some_and(|class| class.waits_for_consumer) =>
            {
                Ok(())
            }
            _ => Err("is not bound yet"),
        }
    }

    /// What a claim that has passed `check` asks of its node.
    pub fn need<'a>(&'a self, key: &'a Key) -> Option<ClaimNeed<'a>> {
        let claim = self.claims.get(key)?;
        let source = match &claim.spec.volume_name {
            Some(volume) => Source::Bound(self.volumes.get(volume)?.reach()),
            None => self.unbound(key, claim, self.class_of(claim)?),
        };
        Some(ClaimNeed {
            claim: key,
            size: claim.size(),
            exclusive: self.is_exclusive(key),
            attachment: self.attachment(key),
            source,
        })
    }

    fn unbound<'a>(
        &'a self,
        key: &Key,
        claim: &'a ClaimEntry,
        class: &'a ClassEntry,
    ) -> Source<'a> {
        let names = [None, Some(key.clone())]
            .into_iter()
            .filter_map(|claim| self.volumes_by_claim.get(&claim))
            .flatten();
        let mut volumes: Vec<_> = names
            .filter_map(|name| Some((name, self.volume(name)?)))
            .filter(|(_, volume)| claim.selected_node.is_none() && volume.could_hold(claim))
            .collect();
        let kept = |(_, volume): &(&String, &VolumeEntry)| volume.is_kept_for(key, claim);
        if volumes.iter().any(kept) {
            volumes.retain(kept);
        } else {
            volumes.retain(|(_, volume)| volume.is_open_to(claim));
        }
        volumes.sort_by_key(|(name, volume)| (volume.size(), *name));
        let has_room = |capacity: &&CapacityEntry| {
            Some(&capacity.class) == claim.spec.storage_class_name.as_ref()
                && capacity.largest >= claim.size()
        };
        let reports_capacity = self
            .drivers
            .get(&class.provisioner)
            .is_some_and(|driver| driver.reports_capacity);
        let provision = (class.provisioner != NO_PROVISIONER).then(|| Provision {
            topologies: &class.topologies,
            room: reports_capacity.then(|| {
                self.capacities
                    .values()
                    .filter(has_room)
                    .map(|capacity| &capacity.nodes)
                    .collect()
            }),
            // Several members can share a volume that is being made for one of their nodes.
            node: claim.selected_node.as_deref().filter(|_| {
                !claim
                    .spec
                    .access_modes
                    .iter()
                    .flatten()
                    .any(|mode| mode.ends_with("Many"))
            }),
        });
        Source::Unbound {
            volumes: volumes
                .into_iter()
                .map(|(name, volume)| (name.as_str(), volume.reach()))
                .collect(),
            provision,
        }
    }
}

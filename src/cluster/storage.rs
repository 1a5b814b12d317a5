//! Claims, volumes and storage classes, and what they come to for one pod.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use k8s_openapi::api::core::v1::{
    PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimSpec, PersistentVolumeSpec,
};
use k8s_openapi::api::storage::v1::{CSIStorageCapacity, StorageClass};

use super::pod::{PodEntry, VolumeClaim};
use crate::api::key::Key;
use crate::api::workload;
use crate::model::constraints::{Labels, selector_matches};
use crate::model::quantity;
use crate::model::resources::Resources;
use crate::model::volumes::{Choice, Need, Provision, Reach, Source};

pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";

#[derive(Debug, PartialEq)]
pub struct ClaimEntry {
    pub uid: String,
    pub resource_version: Option<String>,
    spec: PersistentVolumeClaimSpec,
    owner: Option<String>,
    selected_node: Option<String>,
    bound: bool,
    deleting: bool,
    lost: bool,
}

impl ClaimEntry {
    pub fn of(claim: PersistentVolumeClaim) -> Self {
        let (meta, mut spec) = (&claim.metadata, claim.spec.unwrap_or_default());
        spec.volume_name = spec.volume_name.filter(|name| !name.is_empty());
        let old_style =
            workload::annotation(meta, "volume.beta.kubernetes.io/storage-class").map(String::from);
        spec.storage_class_name = old_style.or(spec.storage_class_name);
        Self {
            uid: meta.uid.clone().unwrap_or_default(),
            resource_version: meta.resource_version.clone(),
            owner: workload::controller_uid(meta).map(String::from),
            selected_node: workload::annotation(meta, SELECTED_NODE).map(String::from),
            bound: spec.volume_name.is_some()
                && workload::annotation(meta, "pv.kubernetes.io/bind-completed").is_some(),
            deleting: meta.deletion_timestamp.is_some(),
            lost: claim
                .status
                .and_then(|status| status.phase)
                .is_some_and(|phase| phase == "Lost"),
            spec,
        }
    }

    fn size(&self) -> u64 {
        Resources::of(
            self.spec
                .resources
                .as_ref()
                .and_then(|resources| resources.requests.as_ref()),
        )
        .get("storage")
    }
}

#[derive(Debug, PartialEq)]
pub struct VolumeEntry {
    pub resource_version: Option<String>,
    spec: PersistentVolumeSpec,
    labels: Labels,
    available: bool,
    deleting: bool,
}

impl VolumeEntry {
    pub fn of(volume: PersistentVolume) -> Self {
        Self {
            resource_version: volume.metadata.resource_version,
            spec: volume.spec.unwrap_or_default(),
            labels: volume.metadata.labels.unwrap_or_default(),
            available: volume
                .status
                .and_then(|status| status.phase)
                .is_some_and(|phase| phase == "Available"),
            deleting: volume.metadata.deletion_timestamp.is_some(),
        }
    }

    fn reach(&self) -> Reach<'_> {
        Reach {
            affinity: self
                .spec
                .node_affinity
                .as_ref()
                .and_then(|affinity| affinity.required.as_ref()),
            labels: &self.labels,
        }
    }

    fn size(&self) -> u64 {
        Resources::of(self.spec.capacity.as_ref()).get("storage")
    }

    /// In-tree disks are attached by the CSI drivers that replaced them.
    fn driver(&self) -> Option<&str> {
        let spec = &self.spec;
        let migrated = [
            (spec.aws_elastic_block_store.is_some(), "ebs.csi.aws.com"),
            (spec.gce_persistent_disk.is_some(), "pd.csi.storage.gke.io"),
            (spec.azure_disk.is_some(), "disk.csi.azure.com"),
            (spec.cinder.is_some(), "cinder.csi.openstack.org"),
        ];
        spec.csi.as_ref().map(|csi| &*csi.driver).or_else(|| {
            migrated
                .into_iter()
                .find_map(|(is, driver)| is.then_some(driver))
        })
    }

    fn is_kept_for(&self, key: &Key, claim: &ClaimEntry) -> bool {
        self.spec.claim_ref.as_ref().is_some_and(|to| {
            (to.namespace.as_ref(), to.name.as_ref()) == (Some(&key.namespace), Some(&key.name))
                && to
                    .uid
                    .as_ref()
                    .is_none_or(|uid| uid.is_empty() || *uid == claim.uid)
        })
    }

    fn could_hold(&self, claim: &ClaimEntry) -> bool {
        let text =
            |field: &Option<String>, default: &str| field.clone().unwrap_or_else(|| default.into());
        let (own, wanted) = (&self.spec, &claim.spec);
        !self.deleting
            && own.storage_class_name == wanted.storage_class_name
            && self.size() >= claim.size()
            && text(&own.volume_mode, "Filesystem") == text(&wanted.volume_mode, "Filesystem")
            && text(&own.volume_attributes_class_name, "")
                == text(&wanted.volume_attributes_class_name, "")
    }

    fn is_open_to(&self, claim: &ClaimEntry) -> bool {
        let modes = self.spec.access_modes.as_deref().unwrap_or_default();
        self.available
            && self.spec.claim_ref.is_none()
            && claim
                .spec
                .selector
                .as_ref()
                .is_none_or(|selector| selector_matches(selector, &self.labels))
            && claim
                .spec
                .access_modes
                .iter()
                .flatten()
                .all(|mode| modes.contains(mode))
    }
}

#[derive(Default)]
pub struct Storage {
    pub claims: HashMap<Key, ClaimEntry>,
    pub volumes: HashMap<Key, VolumeEntry>,
    pub classes: HashMap<Key, StorageClass>,
    /// By CSI driver: whether it reports its capacity.
    pub drivers: HashMap<Key, bool>,
    pub capacities: HashMap<Key, CSIStorageCapacity>,
    /// By node: how many volumes each driver can attach.
    pub limits: HashMap<Key, BTreeMap<String, usize>>,
    /// Each VolumeAttachment's node and volume.
    pub attachments: HashMap<Key, (String, Key)>,
    /// The pods that hold room on a node, by the claims that they use.
    pub users: HashMap<Key, BTreeSet<Key>>,
}

impl Storage {
    fn volume_of(&self, claim: &ClaimEntry) -> Option<(&Key, &VolumeEntry)> {
        self.volumes
            .get_key_value(&Key::new("", claim.spec.volume_name.as_deref()?))
    }

    fn class_of(&self, claim: &ClaimEntry) -> Option<&StorageClass> {
        self.classes
            .get(&Key::new("", claim.spec.storage_class_name.as_deref()?))
    }

    /// Whether the API has this choice already.
    pub fn has_recorded(&self, choice: &Choice) -> bool {
        self.claims
            .get(&choice.claim)
            .is_some_and(|claim| match &choice.volume {
                Some(volume) => self
                    .volumes
                    .get(&Key::new("", volume))
                    .is_some_and(|volume| volume.is_kept_for(&choice.claim, claim)),
                None => claim.selected_node.is_some(),
            })
    }

    /// Where the claim's volume can be used, once it has one.
    fn reach(&self, key: &Key) -> Option<Reach<'_>> {
        Some(
            self.volume_of(self.claims.get(key).filter(|claim| claim.bound)?)?
                .1
                .reach(),
        )
    }

    pub fn attachment_of_volume(&self, volume: &Key) -> Option<(&str, String)> {
        Some((self.volumes.get(volume)?.driver()?, volume.name.clone()))
    }

    pub fn attachment(&self, key: &Key) -> Option<(&str, String)> {
        let claim = self.claims.get(key)?;
        match self.volume_of(claim) {
            Some((volume, _)) => self.attachment_of_volume(volume),
            None => Some((&self.class_of(claim)?.provisioner, key.to_string())),
        }
    }

    /// What each of the pod's claims needs, smallest first, or why no node would do yet.
    pub fn needs<'a>(
        &'a self,
        pod: &'a PodEntry,
        is_there: impl Fn(&Key) -> bool,
    ) -> Result<Vec<Need<'a>>, String> {
        let mut needs = Vec::new();
        for VolumeClaim { key, ephemeral } in &pod.claims {
            let problem = |what: &str| format!("the PersistentVolumeClaim {} {what}", key.name);
            let claim = self
                .claims
                .get(key)
                .ok_or_else(|| problem("does not exist"))?;
            let faults = [
                (claim.deleting, "is being deleted"),
                (claim.lost, "has lost its volume"),
                (
                    *ephemeral && claim.owner.as_ref() != Some(&pod.uid),
                    "was not made for this pod",
                ),
            ];
            if let Some((_, what)) = faults.iter().find(|(holds, _)| *holds) {
                return Err(problem(what));
            }
            let source = if claim.bound {
                Source::Bound(
                    self.reach(key)
                        .ok_or_else(|| problem("is bound to a volume that does not exist"))?,
                )
            } else {
                let waits = |class: &&StorageClass| {
                    class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer")
                        && claim.spec.volume_name.is_none()
                };
                self.unbound(
                    key,
                    claim,
                    self.class_of(claim)
                        .filter(waits)
                        .ok_or_else(|| problem("is not bound yet"))?,
                )
            };
            let exclusive = claim
                .spec
                .access_modes
                .iter()
                .flatten()
                .any(|mode| mode == "ReadWriteOncePod");
            let exclusive =
                exclusive.then(|| self.users.get(key).into_iter().flatten().any(&is_there));
            needs.push((
                claim.size(),
                Need {
                    claim: key,
                    exclusive,
                    attachment: self.attachment(key),
                    source,
                },
            ));
        }
        needs.sort_by_key(|(size, _)| *size);
        Ok(needs.into_iter().map(|(_, need)| need).collect())
    }

    fn unbound<'a>(
        &'a self,
        key: &Key,
        claim: &'a ClaimEntry,
        class: &'a StorageClass,
    ) -> Source<'a> {
        let mut volumes: Vec<_> = self
            .volumes
            .iter()
            .filter(|(_, volume)| claim.selected_node.is_none() && volume.could_hold(claim))
            .collect();
        let kept = |(_, volume): &(&Key, &VolumeEntry)| volume.is_kept_for(key, claim);
        if volumes.iter().any(kept) {
            volumes.retain(kept);
        } else {
            volumes.retain(|(_, volume)| volume.is_open_to(claim));
        }
        volumes.sort_by_key(|(name, volume)| (volume.size(), *name));
        let has_room = |capacity: &&CSIStorageCapacity| {
            let most = capacity
                .maximum_volume_size
                .as_ref()
                .or(capacity.capacity.as_ref());
            Some(&capacity.storage_class_name) == class.metadata.name.as_ref()
                && most
                    .and_then(|most| quantity::units(&most.0).ok())
                    .is_some_and(|most| most >= claim.size())
        };
        let reports_capacity = self.drivers.get(&Key::new("", &class.provisioner)) == Some(&true);
        let provision = (class.provisioner != NO_PROVISIONER).then(|| Provision {
            topologies: class.allowed_topologies.as_deref().unwrap_or_default(),
            room: reports_capacity.then(|| {
                self.capacities
                    .values()
                    .filter(has_room)
                    .filter_map(|c| c.node_topology.as_ref())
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
                .map(|(name, volume)| (&*name.name, volume.reach()))
                .collect(),
            provision,
        }
    }
}

//! The little that the cache keeps of claims, volumes, classes and capacities.

use k8s_openapi::api::core::v1::{
    PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimSpec, PersistentVolumeSpec,
    TopologySelectorTerm,
};
use k8s_openapi::api::storage::v1::{CSIDriver, CSINode, CSIStorageCapacity, StorageClass};
use kube::core::{Selector, SelectorExt};

use crate::api::key::Key;
use crate::api::workload;
use crate::model::Labels;
use crate::model::Signature;
use crate::model::quantity;
use crate::model::resources::Resources;
use crate::model::volumes::{Reach, requested_size};

pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

/// An object's version, which alone is no change to it.
#[derive(Clone, Debug)]
pub struct Version(pub Option<String>);

impl PartialEq for Version {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

#[derive(Debug, PartialEq)]
pub struct ClaimEntry {
    pub uid: String,
    pub version: Version,
    pub(super) spec: PersistentVolumeClaimSpec,
    pub(super) selector: Option<Selector>,
    pub(super) owner: Option<String>,
    pub(super) selected_node: Option<String>,
    pub(super) bound: bool,
    pub(super) deleting: bool,
    pub(super) lost: bool,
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
            version: Version(meta.resource_version.clone()),
            selector: spec
                .selector
                .clone()
                .and_then(|selector| selector.try_into().ok()),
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

    pub fn is_bound(&self) -> bool {
        self.bound
    }

    pub(super) fn size(&self) -> u64 {
        requested_size(&self.spec)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct VolumeEntry {
    pub version: Version,
    pub(super) spec: PersistentVolumeSpec,
    pub(super) labels: Labels,
    pub(super) reach: Option<Signature>,
    pub(super) available: bool,
    pub(super) deleting: bool,
}

impl VolumeEntry {
    pub fn of(volume: PersistentVolume) -> Self {
        let (spec, labels) = (
            volume.spec.unwrap_or_default(),
            volume.metadata.labels.unwrap_or_default(),
        );
        let affinity = spec
            .node_affinity
            .as_ref()
            .and_then(|affinity| affinity.required.as_ref());
        Self {
            version: Version(volume.metadata.resource_version),
            reach: Reach::signature_of(affinity, &labels),
            spec,
            labels,
            available: volume
                .status
                .and_then(|status| status.phase)
                .is_some_and(|phase| phase == "Available"),
            deleting: volume.metadata.deletion_timestamp.is_some(),
        }
    }

    pub(super) fn reach(&self) -> Reach<'_> {
        Reach {
            affinity: self
                .spec
                .node_affinity
                .as_ref()
                .and_then(|affinity| affinity.required.as_ref()),
            labels: &self.labels,
            signature: self.reach,
        }
    }

    pub(super) fn size(&self) -> u64 {
        Resources::of(self.spec.capacity.as_ref()).get("storage")
    }

    /// In-tree disks are attached by the CSI drivers that replaced them.
    pub(super) fn driver(&self) -> Option<&str> {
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

    /// The claim that it is bound to, or kept for.
    pub(super) fn claim(&self) -> Option<Key> {
        let to = self.spec.claim_ref.as_ref()?;
        Some(Key::new(to.namespace.as_deref()?, to.name.as_deref()?))
    }

    pub(super) fn is_kept_for(&self, key: &Key, claim: &ClaimEntry) -> bool {
        self.spec.claim_ref.as_ref().is_some_and(|to| {
            (to.namespace.as_ref(), to.name.as_ref()) == (Some(&key.namespace), Some(&key.name))
                && to
                    .uid
                    .as_ref()
                    .is_none_or(|uid| uid.is_empty() || *uid == claim.uid)
        })
    }

    pub(super) fn could_hold(&self, claim: &ClaimEntry) -> bool {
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

    pub(super) fn is_open_to(&self, claim: &ClaimEntry) -> bool {
        let modes = self.spec.access_modes.as_deref().unwrap_or_default();
        self.available
            && self.spec.claim_ref.is_none()
            && claim
                .selector
                .as_ref()
                .is_none_or(|selector| selector.matches(&self.labels))
            && claim
                .spec
                .access_modes
                .iter()
                .flatten()
                .all(|mode| modes.contains(mode))
    }
}

#[derive(Debug, PartialEq)]
pub struct ClassEntry {
    pub(super) provisioner: String,
    pub(super) waits_for_consumer: bool,
    pub(super) topologies: Vec<TopologySelectorTerm>,
}

impl ClassEntry {
    pub fn of(class: StorageClass) -> Self {
        Self {
            provisioner: class.provisioner,
            waits_for_consumer: class.volume_binding_mode.as_deref()
                == Some("WaitForFirstConsumer"),
            topologies: class.allowed_topologies.unwrap_or_default(),
        }
    }
}

/// The largest volume of a class that can be made for some nodes.
#[derive(Debug, PartialEq)]
pub struct CapacityEntry {
    pub(super) class: String,
    pub(super) largest: u64,
    pub(super) nodes: Selector,
    /// Those of `nodes`.
    pub(super) label_keys: Vec<String>,
}

impl CapacityEntry {
    pub fn of(capacity: CSIStorageCapacity) -> Option<Self> {
        let nodes = capacity.node_topology?;
        let labels = nodes.match_labels.iter().flatten().map(|(key, _)| key);
        let rules = nodes
            .match_expressions
            .iter()
            .flatten()
            .map(|rule| &rule.key);
        Some(Self {
            label_keys: labels.chain(rules).cloned().collect(),
            class: capacity.storage_class_name,
            largest: quantity::units(&capacity.maximum_volume_size.or(capacity.capacity)?.0)
                .ok()?,
            nodes: nodes.try_into().ok()?,
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Attachment {
    pub node: String,
    pub volume: String,
}

#[derive(Debug, PartialEq)]
pub struct DriverEntry {
    pub(super) reports_capacity: bool,
    /// Its pods may go only to nodes where it has registered.
    pub(super) is_required: bool,
}

impl DriverEntry {
    pub fn of(CSIDriver { spec, .. }: CSIDriver) -> Self {
        Self {
            reports_capacity: spec.storage_capacity == Some(true),
            is_required: spec.prevent_pod_scheduling_if_missing == Some(true),
        }
    }
}

/// The CSI drivers that have registered on a node, each with the most volumes that it can attach there.
#[derive(Debug, PartialEq)]
pub struct NodeDrivers(Vec<(String, Option<usize>)>);

impl NodeDrivers {
    pub fn of(node: CSINode) -> Self {
        let drivers = node.spec.drivers.into_iter().map(|driver| {
            let count = driver.allocatable.and_then(|allocatable| allocatable.count);
            (driver.name, count.and_then(|count| count.try_into().ok()))
        });
        Self(drivers.collect())
    }

    pub(super) fn has(&self, driver: &str) -> bool {
        self.0.iter().any(|(name, _)| name == driver)
    }

    pub(super) fn limit(&self, driver: &str) -> Option<usize> {
        self.0.iter().find(|(name, _)| name == driver)?.1
    }
}

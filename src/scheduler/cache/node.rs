//! The little that the cache keeps of a Node.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;

use super::pod::{PodEntry, PodId};
use crate::api::condition::{DEVICE_FAULT, READY};
use crate::api::key::Key;
use crate::api::names::{annotation, resource};
use crate::api::node_devices::{
    DeviceStatus, FabricStatus, NodeDevices, NodeDevicesStatus, Pause, Vendor,
};
use crate::api::sharing_policy::{SharingRule, Strategy};
use crate::api::workload;
use crate::model::Labels;
use crate::model::node::{Node, NodeInfo};
use crate::model::resources::Resources;
use crate::vendors;

/// Everything known under one node name. Pods and domains can name a node that does not exist.
#[derive(Default)]
pub struct NodeEntry {
    name: String,
    object: Option<NodeObject>,
    devices: Option<Arc<NodeDevices>>,
    /// In order of their IDs.
    pods: Vec<PodId>,
    /// The domains whose status lists the node.
    domains: BTreeSet<Key>,
    info: NodeInfo,
    departed: Vec<Departed>,
    /// The last pods that the agent has shown to leave, whose own watch may say so later.
    released: Vec<String>,
    /// The generation of the NodeDevices in which its rules, cordons or pause last changed.
    reconfigured: Option<i64>,
}

/// A pod that came to on-demand GPUs and went again, while the agent's status showed neither. A status that offers
/// those GPUs both ways may be from before it came.
struct Departed {
    uid: String,
    gpus: Vec<String>,
}

const RELEASES_KEPT: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct NodeObject {
    pub node: Node,
    /// The capacity of each extended resource of which not all is allocatable. One that is listed with none has lost its
    /// device plugin, which may come back with any amount.
    pub impaired: Resources,
    pub address: Option<IpAddr>,
    pub contact: Contact,
    /// The condition that Oarlock has given it.
    pub device_fault: Option<Box<Condition>>,
    pub cordoned_devices: Vec<String>,
    pub clear_faults: Option<String>,
    pub audit: Option<String>,
    pub pause: Option<Box<Pause>>,
    pub owned_labels: Labels,
}

/// What a Node's Ready condition says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contact {
    Ready,
    /// Its kubelet says so, as it also does for a moment when it starts.
    NotReady,
    /// Kubernetes has waited for its kubelet in vain.
    Silent,
}

impl NodeObject {
    pub fn is_lost(&self) -> bool {
        self.contact != Contact::Ready
    }

    pub fn of(node: &core::Node) -> Self {
        let annotation = |key| workload::annotation(&node.metadata, key);
        let spec = node.spec.clone().unwrap_or_default();
        let condition = |kind: &str| {
            let conditions = node.status.as_ref()?.conditions.as_ref()?;
            conditions.iter().find(|own| own.type_ == kind)
        };
        let declared = node
            .status
            .iter()
            .flat_map(|status| status.declared_features.iter().flatten());
        let status = node.status.as_ref();
        let allocatable = Resources::of(status.and_then(|own| own.allocatable.as_ref()));
        let listed = status.and_then(|own| own.capacity.as_ref());
        let (capacity, mut impaired) = (Resources::of(listed), Resources::default());
        for name in listed
            .into_iter()
            .flat_map(|own| own.keys())
            .filter(|name| name.contains('/'))
        {
            match capacity.get(name) {
                0 => impaired.set(name, u32::MAX.into()),
                all if all > allocatable.get(name) => impaired.set(name, all),
                _ => {}
            }
        }
        Self {
            impaired,
            address: workload::internal_address(node),
            contact: match condition(READY).map(|own| own.status.as_str()) {
                None | Some("True") => Contact::Ready,
                Some("Unknown") => Contact::Silent,
                Some(_) => Contact::NotReady,
            },
            device_fault: condition(DEVICE_FAULT).map(|own| {
                Box::new(Condition {
                    type_: own.type_.clone(),
                    status: own.status.clone(),
                    reason: own.reason.clone().unwrap_or_default(),
                    message: own.message.clone().unwrap_or_default(),
                    last_transition_time: own
                        .last_transition_time
                        .clone()
                        .unwrap_or(Time(Timestamp::UNIX_EPOCH)),
                    observed_generation: None,
                })
            }),
            node: Node {
                name: node.metadata.name.clone().unwrap_or_default(),
                labels: node.metadata.labels.clone().unwrap_or_default(),
                cordoned: spec.unschedulable == Some(true),
                taints: spec.taints.unwrap_or_default(),
                features: declared.filter_map(|name| name.parse().ok()).collect(),
                allocatable,
                backed: Vec::new(),
            },
            cordoned_devices: annotation(annotation::CORDONED_DEVICES)
                .map(workload::comma_list)
                .unwrap_or_default(),
            clear_faults: annotation(annotation::CLEAR_FAULTS).map(String::from),
            audit: annotation(annotation::AUDIT).map(String::from),
            pause: pause(&node.metadata).map(Box::new),
            owned_labels: annotation(annotation::OWNED_LABELS)
                .map(workload::parse_pairs)
                .unwrap_or_default(),
        }
    }
}

/// An upgrade comes first, since the annotation's time may be long past.
fn pause(node: &ObjectMeta) -> Option<Pause> {
    let labels = node.labels.as_ref();
    let upgrade = Vendor::ALL
        .into_iter()
        .find_map(|vendor| vendors::of(vendor).upgrade_label(labels?));
    match upgrade {
        Some(label) => Some(Pause {
            cause: format!("for its upgrade, as the label {label} asks"),
            until: None,
        }),
        None => Pause::of_annotation(workload::annotation(node, annotation::PAUSE)?),
    }
}

impl NodeEntry {
    pub(super) fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            ..Self::default()
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn object(&self) -> Option<&NodeObject> {
        self.object.as_ref()
    }

    pub fn devices(&self) -> Option<&NodeDevices> {
        self.devices.as_deref()
    }

    pub fn pods(&self) -> &[PodId] {
        &self.pods
    }

    pub fn domains(&self) -> &BTreeSet<Key> {
        &self.domains
    }

    /// Its room, with all its pods.
    pub fn info(&self) -> &NodeInfo {
        &self.info
    }

    pub fn node(&self) -> Option<&Node> {
        self.object.as_ref().map(|object| &object.node)
    }

    pub fn agent(&self) -> Option<&NodeDevicesStatus> {
        self.devices.as_ref()?.status.as_ref()
    }

    pub fn all_devices(&self) -> &[DeviceStatus] {
        self.agent().map_or(&[], |agent| &agent.devices)
    }

    pub fn fabric(&self) -> Option<&FabricStatus> {
        self.agent()?.fabric.as_ref()
    }

    /// The agent's offers are from before these rules, or before the Node's cordons or pause. The kubelet would refuse a pod
    /// that was bound for an offer that the agent then withdrew.
    pub(super) fn trails(&self, rules: &[SharingRule], may_drain: &[String]) -> bool {
        let Some((devices, object)) = self.devices.as_ref().zip(self.object.as_ref()) else {
            return false;
        };
        // One with a time stays on the Node after that, and an outdated CRD would never take it into the spec.
        let awaits_pause = devices.spec.pause.is_none()
            && object
                .pause
                .as_ref()
                .is_some_and(|pause| pause.until.is_none());
        let observed = self.agent().and_then(|agent| agent.observed_generation);
        devices.spec.sharing != rules
            || devices.spec.cordoned != object.cordoned_devices
            || (!may_drain.is_empty() && devices.spec.may_drain.as_deref() != Some(may_drain))
            || awaits_pause
            || observed.is_some_and(|observed| Some(observed) < self.reconfigured)
    }

    /// With no word from the agent, any of Oarlock's resources may.
    pub(super) fn needs_daemon_for(&self, name: &str) -> bool {
        let Some(agent) = self.agent() else {
            return name == resource::CHANNEL || name.starts_with(resource::GPU);
        };
        if name == resource::CHANNEL {
            return self
                .fabric()
                .is_none_or(|fabric| !fabric.clique_id.is_empty());
        }
        let mut shared = agent
            .devices
            .iter()
            .filter(|device| device.strategy == Strategy::Mps);
        shared.any(|gpu| {
            let mut forms = gpu
                .offers
                .iter()
                .map(|offer| &offer.resource)
                .chain(gpu.allocations.iter().map(|held| &held.resource));
            !(gpu.on_demand && name == resource::GPU) && forms.any(|form| form == name)
        })
    }

    /// The UIDs of the pods that hold devices, as the agent says.
    fn ledger_uids(&self) -> impl Iterator<Item = &str> {
        let held = self.all_devices().iter().flat_map(|own| &own.allocations);
        held.filter_map(|held| held.pod_uid.as_deref())
    }

    fn ledger_has(&self, uid: &str) -> bool {
        self.ledger_uids().any(|own| own == uid)
    }

    pub(super) fn set_devices(&mut self, devices: Option<Arc<NodeDevices>>) {
        let held: BTreeSet<String> = self
            .ledger_uids()
            .filter(|_| self.info.has_rival_offers())
            .map(String::from)
            .collect();
        if let Some(new) = &devices
            && self.devices.as_ref().is_none_or(|old| {
                let (old, new) = (&old.spec, &new.spec);
                let drains_more = new
                    .may_drain
                    .iter()
                    .flatten()
                    .any(|gpu| old.may_drain.as_ref().is_some_and(|own| !own.contains(gpu)));
                drains_more
                    || (&old.sharing, &old.cordoned, &old.pause)
                        != (&new.sharing, &new.cordoned, &new.pause)
            })
        {
            self.reconfigured = new.metadata.generation;
        }
        self.devices = devices;
        let released: Vec<String> = held
            .into_iter()
            .filter(|uid| !self.ledger_has(uid))
            .collect();
        self.released.extend(released);
        self.released
            .drain(..self.released.len().saturating_sub(RELEASES_KEPT));
        self.departed = std::mem::take(&mut self.departed)
            .into_iter()
            .filter(|pod| !self.ledger_has(&pod.uid))
            .collect();
    }

    /// True when the pod's GPUs must be withheld for a time.
    pub(super) fn note_departure(&mut self, pod: &PodEntry) -> bool {
        let shown = self.released.contains(&pod.uid) || self.ledger_has(&pod.uid);
        let Some(placed) = pod
            .bound()
            .filter(|_| self.info.has_rival_offers() && !shown && pod.requests.accelerators() > 0)
        else {
            return false;
        };
        let mut gpus: Vec<String> = workload::noted_gpus(&placed.gpus)
            .map(String::from)
            .collect();
        if gpus.is_empty() {
            gpus.extend(self.info.shares.iter().map(|shared| shared.gpu.clone()));
            if !self.info.wanted_instances(&pod.requests).is_empty() {
                gpus.extend(self.info.migs.iter().map(|gpu| gpu.id.clone()));
            }
        }
        self.departed.push(Departed {
            uid: pod.uid.clone(),
            gpus,
        });
        true
    }

    pub(super) fn withheld_gpus(&self) -> impl Iterator<Item = &String> {
        self.departed.iter().flat_map(|pod| &pod.gpus)
    }

    pub(super) fn forget_departed(&mut self, uid: &str) {
        self.departed.retain(|pod| pod.uid != uid);
    }

    pub(super) fn replace_object(&mut self, object: Option<NodeObject>) -> Option<NodeObject> {
        std::mem::replace(&mut self.object, object)
    }

    /// True when it changed.
    pub(super) fn replace_info(&mut self, info: NodeInfo) -> bool {
        std::mem::replace(&mut self.info, info) != self.info
    }

    pub(super) fn set_pod(&mut self, pod: PodId, present: bool) {
        match (self.pods.binary_search(&pod), present) {
            (Err(at), true) => self.pods.insert(at, pod),
            (Ok(at), false) => _ = self.pods.remove(at),
            _ => {}
        }
    }

    /// True when that is a change.
    pub(super) fn set_domain(&mut self, domain: &Key, listed: bool) -> bool {
        if listed {
            self.domains.insert(domain.clone())
        } else {
            self.domains.remove(domain)
        }
    }

    pub(super) fn is_unused(&self) -> bool {
        self.object.is_none()
            && self.devices.is_none()
            && self.pods.is_empty()
            && self.domains.is_empty()
    }
}

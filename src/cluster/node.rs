//! The little that the index keeps of a Node.

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::api::core::v1 as core;

use crate::api::key::Key;
use crate::api::names::annotation;
use crate::api::node_devices::{FabricStatus, NodeDevices, NodeDevicesStatus};
use crate::api::workload;
use crate::model::constraints::Labels;
use crate::model::node::{Node, Room};

use crate::model::resources::Resources;

/// Everything known under one node name. Pods and domains can name a node that does not exist.
#[derive(Default)]
pub struct NodeEntry {
    pub object: Option<NodeObject>,
    pub devices: Option<Box<NodeDevices>>,
    pub pods: BTreeSet<Key>,
    /// The domains whose status lists the node.
    pub domains: BTreeSet<Key>,
    pub room: Room,
}

#[derive(Debug, PartialEq)]
pub struct NodeObject {
    pub node: Node,
    pub address: Option<IpAddr>,
    /// Kubernetes says that it is not Ready.
    pub lost: bool,
    pub cordoned_devices: Vec<String>,
    pub clear_faults: Option<String>,
    pub audit: Option<String>,
    pub owned_labels: Labels,
}

impl NodeObject {
    pub fn of(node: &core::Node) -> Self {
        let annotation = |key| workload::annotation(&node.metadata, key);
        let spec = node.spec.clone().unwrap_or_default();
        let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
        Self {
            address: workload::internal_address(node),
            lost: conditions.any(|condition| condition.type_ == "Ready" && condition.status != "True"),
            node: Node {
                name: node.metadata.name.clone().unwrap_or_default(),
                labels: node.metadata.labels.clone().unwrap_or_default(),
                cordoned: spec.unschedulable == Some(true),
                taints: spec.taints.unwrap_or_default(),
                allocatable: Resources::of(node.status.as_ref().and_then(|status| status.allocatable.as_ref())),
            },
            cordoned_devices: annotation(annotation::CORDONED_DEVICES).map(workload::comma_list).unwrap_or_default(),
            clear_faults: annotation(annotation::CLEAR_FAULTS).map(String::from),
            audit: annotation(annotation::AUDIT).map(String::from),
            owned_labels: annotation(annotation::OWNED_LABELS).map(workload::parse_pairs).unwrap_or_default(),
        }
    }
}

impl NodeEntry {
    pub fn node(&self) -> Option<&Node> {
        self.object.as_ref().map(|object| &object.node)
    }

    pub fn agent(&self) -> Option<&NodeDevicesStatus> {
        self.devices.as_ref()?.status.as_ref()
    }

    pub fn fabric(&self) -> Option<&FabricStatus> {
        self.agent()?.fabric.as_ref()
    }

    pub(super) fn is_unused(&self) -> bool {
        self.object.is_none() && self.devices.is_none() && self.pods.is_empty() && self.domains.is_empty()
    }
}

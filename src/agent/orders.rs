//! What the cluster wants of this node.

use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::core::FinalizerExt;

use crate::api::names::{annotation, finalizer};
use crate::api::node_devices::{NodeDevices, NodeDevicesSpec, Pause};

#[derive(Clone, Default, PartialEq)]
pub struct Orders {
    /// Absent until the node has joined for the first time.
    pub spec: Option<NodeDevicesSpec>,
    pub generation: Option<i64>,
    pub mode: Mode,
    /// The time of the spec's pause has passed.
    pause_is_over: bool,
    pub stopping: bool,
    pub address: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Serving,
    /// The NodeDevices is being deleted: what is idle is given back.
    Releasing,
    /// The node is leaving Oarlock, and its keeper with it.
    Leaving,
}

impl Orders {
    pub fn stored(spec: Option<NodeDevicesSpec>, now: Timestamp) -> Self {
        let mut orders = Self {
            spec,
            ..Self::default()
        };
        orders.note_time(now);
        orders
    }

    /// The spec, unless the node is giving its devices back.
    pub fn spec_in_force(&self) -> Option<&NodeDevicesSpec> {
        self.spec.as_ref().filter(|_| self.mode == Mode::Serving)
    }

    /// A node that is giving its devices back needs the drivers for that.
    pub fn pause(&self) -> Option<&Pause> {
        let pause = self.spec_in_force()?.pause.as_ref();
        pause.filter(|_| !self.pause_is_over)
    }

    pub fn note_time(&mut self, now: Timestamp) {
        let end = self
            .spec
            .as_ref()
            .and_then(|spec| spec.pause.as_ref()?.until.as_ref());
        self.pause_is_over = end.is_some_and(|end| end.0 <= now);
    }

    pub fn take(&mut self, object: &NodeDevices, now: Timestamp) {
        if object.annotations().contains_key(annotation::LEAVE) {
            self.spec.get_or_insert_default();
            self.mode = Mode::Leaving;
            return;
        }
        if self.mode == Mode::Leaving && self.stopping {
            return;
        }
        self.mode = if object.metadata.deletion_timestamp.is_some() {
            Mode::Releasing
        } else {
            Mode::Serving
        };
        let mut spec = object.spec.clone();
        if let Some(fabric) = &mut spec.fabric {
            fabric.hold &=
                object.annotations().get(annotation::DOMAIN_STARTED) != Some(&fabric.domain_uid);
        }
        // A new object's spec is empty until the operator fills it, and says nothing about the node's rules.
        if object.has_finalizer(finalizer::DEVICES) || object.spec != NodeDevicesSpec::default() {
            self.spec = Some(spec.clone());
            self.note_time(now);
        }
        self.generation = object
            .metadata
            .generation
            .filter(|_| self.spec.as_ref() == Some(&spec));
    }
}

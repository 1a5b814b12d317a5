//! A node as the planner sees it: what it is, and the room that its pods leave.

mod offers;

use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;
use k8s_openapi::api::core::v1::Taint;

pub use self::offers::{as_if_idle, still_on_offer};
use self::offers::{capacity, served, shared_devices, whole};
use super::Labels;
use super::dra::allocation::Allocation;
use super::dra::extended::Backed;
use super::dra::own_gpus::{DeviceName, OwnGpu, Usage};
use super::features::Feature;
use super::mig::{self, MigGpu};
use super::on_demand::Whole;
use super::requests::{DeviceRequest, HostPort, PodRequests};
use super::resources::Resources;
use super::shares::{self, SharedDevice};
use super::topology::Position;
use crate::api::condition::{self, READY};
use crate::api::key::Key;
use crate::api::names::{dra, resource};
use crate::api::node_devices::{DeviceStatus, NodeDevices};
use crate::api::sharing_policy::Strategy;
use crate::api::workload::{DeviceAssignment, noted_gpus, whole_gpus};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub name: String,
    pub labels: Labels,
    pub cordoned: bool,
    pub taints: Vec<Taint>,
    pub features: Vec<Feature>,
    /// With the resources that are `backed`.
    pub allocatable: Resources,
    /// The resources that it has only through DRA.
    pub backed: Vec<Backed>,
}

impl Node {
    pub fn is_backed(&self, resource: &str) -> bool {
        self.backed.iter().any(|own| own.resource == resource)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeInfo {
    pub free: Resources,
    pub shares: Vec<SharedDevice>,
    /// Present on a node where the device plugin has GPUs with other uses: on demand, or offered to claims too.
    pub wholes: Option<Vec<Whole>>,
    /// The GPUs whose MIG instances the scheduler must choose among.
    pub migs: Vec<MigGpu>,
    /// The GPUs that its agent offers to claims.
    pub own_gpus: Vec<OwnGpu>,
    /// Where each device sits, on a node that has `wholes` or `own_gpus`.
    pub positions: Arc<[Position]>,
    /// Resources that the node's agent serves while it is not ready.
    pub not_ready: Vec<String>,
    /// Resources whose room is not known, since a pod holds a GPU that is not known yet.
    pub unsettled: Vec<String>,
    /// Resources whose offer a new sharing rule or cordon is about to change.
    pub changing: Vec<String>,
    /// The domains of the pods here that ask for a channel.
    pub domains: Vec<Key>,
    pub imex: Imex,
    pub ports: Vec<HostPort>,
}

/// How the node's IMEX daemon has fared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Imex {
    #[default]
    Sound,
    /// In the node's last domain. Only another try can show whether it has been mended.
    Failed,
    Failing,
}

/// A pod that holds room on a node.
pub struct PodInfo<'a> {
    pub uid: &'a str,
    pub requests: &'a PodRequests,
    pub assignment: &'a DeviceAssignment,
    pub domain: Option<&'a Key>,
}

impl NodeInfo {
    pub fn of(node: &Node, published: Option<&NodeDevices>, pods: &[PodInfo]) -> Self {
        let agent = published.and_then(|published| published.status.as_ref());
        let mut info = Self {
            free: node.allocatable.clone(),
            ..Self::default()
        };
        let devices = agent.map_or(&[][..], |agent| &agent.devices);
        // Either of the Node's allocatable and the agent's status can trail the other, so the lower counts.
        for resource in published.into_iter().flat_map(|own| served(node, own)) {
            let units = devices.iter().map(|own| capacity(own, resource, pods));
            info.free.lower(resource, units.sum());
        }
        if let Some(agent) = agent {
            if let Some(fabric) = agent
                .fabric
                .as_ref()
                .filter(|fabric| fabric.message.is_some())
            {
                info.imex = if fabric.domain_uid.is_some() {
                    Imex::Failing
                } else {
                    Imex::Failed
                };
            }
            info.shares = devices.iter().flat_map(shared_devices).collect();
            info.migs = mig::node::gpus_of(devices);
            let can_be_whole = |gpu: &&DeviceStatus| {
                gpu.mig.is_none() && (gpu.on_demand || gpu.strategy == Strategy::Exclusive)
            };
            if devices
                .iter()
                .filter(can_be_whole)
                .any(DeviceStatus::has_other_uses)
            {
                info.wholes = Some(devices.iter().enumerate().filter_map(whole).collect());
            }
            if agent.has_driver(dra::GPU_DRIVER) {
                info.own_gpus = devices.iter().enumerate().filter_map(OwnGpu::of).collect();
            }
            if !condition::is_true(&agent.conditions, READY) {
                info.not_ready.clone_from(&agent.resources);
                info.close_to_claims();
            }
            if info.wholes.is_some() || !info.own_gpus.is_empty() {
                info.positions = devices.iter().map(Position::of_status).collect();
            }
        }
        for pod in pods {
            info.occupy(pod.requests, pod.domain);
            info.take_held_gpus(pod, devices);
        }
        for pod in pods {
            info.take_held_instances(pod, devices);
        }
        info.count_gpus();
        info
    }

    /// Whether a pod's GPUs can keep others off offer in a way that the Node's counts do not show.
    pub fn has_rival_offers(&self) -> bool {
        self.wholes.is_some() || !self.migs.is_empty()
    }

    /// Takes all that the pod holds but its shares.
    pub fn occupy(&mut self, requests: &PodRequests, domain: Option<&Key>) {
        self.free.subtract(&requests.total);
        self.ports.extend_from_slice(&requests.ports);
        self.domains.extend(
            domain
                .filter(|domain| !self.domains.contains(domain))
                .cloned(),
        );
    }

    pub fn take_gpus(&mut self, device_requests: &[DeviceRequest], assignment: &DeviceAssignment) {
        shares::take(device_requests, assignment, &mut self.shares);
        if let Some(wholes) = &mut self.wholes {
            wholes.retain(|whole| noted_gpus(assignment).all(|gpu| gpu != whole.gpu));
        }
        close_noted(&mut self.own_gpus, assignment);
    }

    /// Takes the GPUs that a claim has on this node.
    pub fn take_claimed(&mut self, node: &str, allocation: &Allocation) {
        if self.own_gpus.is_empty() {
            return;
        }
        let names = DeviceName::held_by(allocation, node);
        // A claim is one client of a GPU's daemon, however many shares it has.
        for name in names.unique_by(|name| (name.minor, name.instance())) {
            if let Some(gpu) = self.claim_gpu(name) {
                gpu.free_clients = gpu.free_clients.saturating_sub(1);
            }
        }
    }

    /// The device plugin loses all of a GPU that a claim has any of.
    pub fn claim_gpu(&mut self, name: DeviceName) -> Option<&mut OwnGpu> {
        let at = self
            .own_gpus
            .iter()
            .position(|gpu| gpu.minor == name.minor)?;
        let id = &self.own_gpus[at].id;
        if let Some(wholes) = &mut self.wholes {
            wholes.retain(|whole| whole.gpu != *id);
        }
        for shared in self.shares.iter_mut().filter(|shared| shared.gpu == *id) {
            (shared.idle, shared.free_units) = (false, 0);
        }
        for gpu in self.migs.iter_mut().filter(|gpu| gpu.id == *id) {
            gpu.room.close();
        }
        self.count_gpus();
        let gpu = &mut self.own_gpus[at];
        gpu.claim(name.part);
        Some(gpu)
    }

    /// The GPUs that claims can have now, beside these that the pod gets from the device plugin.
    pub fn open_to_claims(&self, assignment: &DeviceAssignment) -> Vec<OwnGpu> {
        let mut gpus = self.own_gpus.clone();
        close_noted(&mut gpus, assignment);
        // A pod whose GPU is not known yet may have any of these.
        for gpu in gpus.iter_mut().filter(|_| !self.unsettled.is_empty()) {
            if gpu.is_on_both_paths && gpu.usage == Usage::Idle {
                gpu.usage = Usage::Closed;
            }
        }
        gpus
    }

    pub(super) fn close_gpu_to_claims(&mut self, id: &str) {
        for gpu in self.own_gpus.iter_mut().filter(|gpu| gpu.id == id) {
            gpu.usage = Usage::Closed;
        }
    }

    pub fn close_to_claims(&mut self) {
        for gpu in &mut self.own_gpus {
            gpu.usage = Usage::Closed;
        }
    }

    /// Lets no form of the GPUs that have several have more room than the GPUs themselves.
    pub fn count_gpus(&mut self) {
        self.count_instances();
        match &self.wholes {
            Some(wholes) => self.free.lower(resource::GPU, wholes.len() as u64),
            None if self.own_gpus.is_empty() => return,
            None => {}
        }
        for shared in &self.shares {
            let alike = self
                .shares
                .iter()
                .filter(|other| other.resource == shared.resource);
            self.free
                .lower(&shared.resource, alike.map(|other| other.free_units).sum());
        }
    }

    /// Keeps everyone off an on-demand GPU that looks idle, and that the kubelet may still offer in one form only.
    pub fn withhold(&mut self, gpu: &str) {
        if let Some(own) = self.migs.iter_mut().find(|own| own.id == gpu) {
            own.room.close();
            self.count_instances();
        }
        if self
            .shares
            .iter()
            .any(|shared| shared.idle && shared.gpu == gpu)
        {
            self.take_gpus(&[], &[(resource::GPU.into(), gpu.into())].into());
            self.count_gpus();
        }
    }

    fn take_held_gpus(&mut self, pod: &PodInfo, devices: &[DeviceStatus]) {
        if self.shares.is_empty() && self.wholes.is_none() {
            return;
        }
        // What the kubelet gave overrides what the scheduler chose.
        let (mut assignment, mut given) = (pod.assignment.clone(), BTreeSet::new());
        let mut claimed = BTreeSet::new();
        for device in devices.iter().filter(|device| device.mig.is_none()) {
            for held in device
                .allocations
                .iter()
                .filter(|held| held.pod_uid.as_deref() == Some(pod.uid))
            {
                // A claim can stand for a request of whole GPUs. One on shares leaves the GPU open to other claims.
                if held.resource == resource::GPU && self.wholes.is_some() {
                    let gpus = if held.claim.is_some() {
                        &mut claimed
                    } else {
                        &mut given
                    };
                    gpus.insert(&*device.id);
                } else if held.claim.is_none() {
                    assignment.insert(held.container.clone(), device.id.clone());
                }
            }
        }
        let wanted = pod.requests.total.get(resource::GPU);
        if (given.len() as u64) < wanted {
            given.extend(whole_gpus(pod.assignment));
        }
        given.extend(claimed);
        let all_known = given.len() as u64 >= wanted;
        assignment.extend(
            (!given.is_empty()).then(|| (resource::GPU.into(), Vec::from_iter(given).join("+"))),
        );
        self.take_gpus(&pod.requests.devices, &assignment);

        let unknown = pod
            .requests
            .devices
            .iter()
            .filter(|request| !assignment.contains_key(&request.container));
        let shared = unknown.filter(|request| {
            self.shares
                .iter()
                .any(|shared| shared.resource == request.resource)
        });
        self.unsettled
            .extend(shared.map(|request| request.resource.clone()));
        if self.wholes.is_some() && !(all_known && self.unsettled.is_empty()) {
            self.unsettled = self
                .shares
                .iter()
                .map(|shared| shared.resource.clone())
                .chain([resource::GPU.into()])
                .collect();
        }
    }
}

fn close_noted(gpus: &mut [OwnGpu], assignment: &DeviceAssignment) {
    for gpu in gpus {
        if noted_gpus(assignment).any(|id| id == gpu.id) {
            gpu.usage = Usage::Closed;
        }
    }
}

#[cfg(test)]
mod tests;

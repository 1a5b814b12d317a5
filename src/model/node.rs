//! A node as the planner sees it: what it is, and the room that its pods leave.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Taint;

use super::Labels;
use super::dra::extended::Backed;
use super::features::Feature;
use super::on_demand::Whole;
use super::requests::{DeviceRequest, HostPort, PodRequests, peak};
use super::resources::Resources;
use super::shares::{self, SharedDevice};
use super::topology::Position;
use crate::api::condition::{self, READY};
use crate::api::key::Key;
use crate::api::names::resource;
use crate::api::node_devices::{Allocation, DeviceStatus, NodeDevices};
use crate::api::sharing_policy::{SharingRule, Strategy};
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
    /// Present on a node that has on-demand GPUs.
    pub wholes: Option<Vec<Whole>>,
    /// Where each device of such a node sits.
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

/// The node with both offers of every on-demand GPU. Each pod that stays then withdraws the other one again.
pub fn as_if_idle(node: &Node, devices: &NodeDevices) -> (Node, NodeDevices) {
    let (mut node, mut devices) = (node.clone(), devices.clone());
    for gpu in devices
        .status
        .iter_mut()
        .flat_map(|status| &mut status.devices)
        .filter(|device| device.on_demand)
    {
        gpu.offers.extend(gpu.dormant_offer.take());
        // The offers alone then set the limit.
        gpu.offers
            .iter()
            .for_each(|offer| node.allocatable.set(&offer.resource, u32::MAX.into()));
    }
    (node, devices)
}

/// A GPU that awaits a change of its sharing goes off offer with its last pod. A pod that was bound for it in that
/// moment would be refused by the kubelet. `is_there` says of a UID whether the node has that pod.
pub fn still_on_offer(
    devices: &NodeDevices,
    is_there: impl Fn(&str) -> bool,
) -> Cow<'_, NodeDevices> {
    let is_about_to_change = |gpu: &DeviceStatus| {
        let stays = |held: &Allocation| held.pod_uid.as_deref().is_none_or(&is_there);
        gpu.awaits_change && !gpu.offers.is_empty() && !gpu.allocations.iter().any(stays)
    };
    if !devices
        .status
        .iter()
        .flat_map(|own| &own.devices)
        .any(is_about_to_change)
    {
        return Cow::Borrowed(devices);
    }
    let mut devices = devices.clone();
    let all = devices.status.iter_mut().flat_map(|own| &mut own.devices);
    for gpu in all.filter(|gpu| is_about_to_change(gpu)) {
        gpu.offers.clear();
    }
    Cow::Owned(devices)
}

impl NodeInfo {
    pub fn of(node: &Node, published: Option<&NodeDevices>, pods: &[PodInfo]) -> Self {
        let agent = published.and_then(|published| published.status.as_ref());
        let mut info = Self {
            free: node.allocatable.clone(),
            ..Self::default()
        };
        let devices = agent.map_or(&[][..], |agent| &agent.devices);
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
            if !condition::is_true(&agent.conditions, READY) {
                info.not_ready.clone_from(&agent.resources);
            }
            // Either of the Node's allocatable and the agent's status can trail the other, so the lower counts.
            let serves_gpus = agent.resources.iter().any(|name| name == resource::GPU);
            let coming = published
                .iter()
                .flat_map(|published| &published.spec.sharing)
                .filter(|_| serves_gpus)
                .map(SharingRule::resource);
            for resource in agent
                .resources
                .iter()
                .map(String::as_str)
                .chain(coming)
                .filter(|name| *name != resource::CHANNEL)
            {
                let units = devices
                    .iter()
                    .map(|device| capacity(device, resource, pods))
                    .sum();
                info.free.lower(resource, units);
            }
            info.shares = devices.iter().flat_map(shared_devices).collect();
            if devices.iter().any(|device| device.on_demand) {
                info.wholes = Some(devices.iter().enumerate().filter_map(whole).collect());
                info.positions = devices.iter().map(Position::of_status).collect();
            }
        }
        for pod in pods {
            info.occupy(pod.requests, pod.domain);
            info.take_held_gpus(pod, devices);
        }
        info.count_gpus();
        info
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
    }

    /// Lets neither form of the on-demand GPUs have more room than the GPUs themselves.
    pub fn count_gpus(&mut self) {
        let Some(wholes) = &self.wholes else { return };
        self.free.lower(resource::GPU, wholes.len() as u64);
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
        for device in devices {
            for held in device
                .allocations
                .iter()
                .filter(|held| held.pod_uid.as_deref() == Some(pod.uid))
            {
                if held.resource == resource::GPU && self.wholes.is_some() {
                    given.insert(&*device.id);
                } else {
                    assignment.insert(held.container.clone(), device.id.clone());
                }
            }
        }
        let wanted = pod.requests.total.get(resource::GPU);
        if (given.len() as u64) < wanted {
            given.extend(whole_gpus(pod.assignment));
        }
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

/// A device that is off offer counts only for what pods still hold, so that they strand nothing else.
fn capacity(device: &DeviceStatus, resource: &str, pods: &[PodInfo]) -> u64 {
    if let Some(offer) = device
        .offers
        .iter()
        .find(|offer| offer.resource == resource)
    {
        return offer.units.into();
    }
    let held_by = |pod: &PodInfo| {
        let held = || {
            device
                .allocations
                .iter()
                .filter(|a| a.resource == resource && a.pod_uid.as_deref() == Some(pod.uid))
        };
        let units = |request: &DeviceRequest| {
            held()
                .filter(|a| a.container == request.container)
                .map(|a| u64::from(a.units))
                .sum()
        };
        peak(
            pod.requests
                .devices
                .iter()
                .filter(|request| request.resource == resource),
            units,
        )
    };
    if device.allocations.is_empty() {
        0
    } else {
        pods.iter().map(held_by).sum()
    }
}

fn whole((at, device): (usize, &DeviceStatus)) -> Option<Whole> {
    let offered = device
        .offers
        .iter()
        .any(|offer| offer.resource == resource::GPU);
    offered.then(|| Whole {
        gpu: device.id.clone(),
        at,
        on_demand: device.on_demand,
    })
}

fn shared_devices(device: &DeviceStatus) -> impl Iterator<Item = SharedDevice> {
    device
        .offers
        .iter()
        .filter(|_| device.strategy != Strategy::Exclusive)
        .filter(|offer| !device.on_demand || offer.resource != resource::GPU)
        .map(|offer| SharedDevice {
            units: offer.units.into(),
            idle: device.on_demand && device.offers.len() > 1,
            gpu: device.id.clone(),
            resource: offer.resource.clone(),
            free_units: offer.units.into(),
            free_containers: offer.max_containers.unwrap_or(offer.units).into(),
            max_per_container: offer.max_per_container.unwrap_or(1).into(),
        })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn room(
        resource: &str,
        allocatable: u64,
        devices: &[Value],
        assignment: &DeviceAssignment,
    ) -> NodeInfo {
        let device = |(index, extra): (usize, &Value)| {
            let mut device = json!({"id": format!("g{index}"), "index": index, "vendor": "nvidia", "product": "", "memoryMiB": 1, "health": "Healthy"});
            device
                .as_object_mut()
                .unwrap()
                .extend(extra.as_object().unwrap().clone());
            device
        };
        let devices: Vec<_> = devices.iter().enumerate().map(device).collect();
        let agent =
            from_value(json!({"metadata": {}, "spec": {}, "status": {"resources": [resource], "devices": devices}}))
                .unwrap();
        let pod = json!({"spec": {"containers": [{"name": "c", "resources": {"requests": {resource: "1"}}}]}});
        let pod = PodInfo {
            uid: "u",
            requests: &PodRequests::of(&from_value(pod).unwrap()),
            assignment,
            domain: None,
        };
        NodeInfo::of(
            &Node {
                allocatable: [(resource, allocatable)].into(),
                ..Node::default()
            },
            Some(&agent),
            &[pod],
        )
    }

    fn held(uid: &str) -> Value {
        json!([{"pod": "n/p", "podUID": uid, "container": "c", "resource": "x/r", "units": 1}])
    }

    #[test]
    fn a_cordoned_device_is_not_free_once_its_holder_has_gone() {
        let open = json!({"offers": [{"resource": "x/r", "units": 1}]});
        let free = |holder| {
            room(
                "x/r",
                2,
                &[json!({"allocations": held(holder)}), open.clone()],
                &DeviceAssignment::new(),
            )
            .free
            .get("x/r")
        };
        assert_eq!((free("u"), free("gone")), (1, 0));
    }

    #[test]
    fn a_gpu_that_awaits_a_change_takes_pods_only_while_it_has_one() {
        let gpu = json!({"id": "g", "index": 0, "vendor": "nvidia", "product": "", "memoryMiB": 1, "health": "Healthy", "awaitsChange": true, "offers": [{"resource": "x/r", "units": 4}], "allocations": held("u")});
        let devices =
            from_value(json!({"metadata": {}, "spec": {}, "status": {"devices": [gpu]}})).unwrap();
        let offers = |pod: &str| {
            let status = still_on_offer(&devices, |uid| uid == pod)
                .into_owned()
                .status;
            status.unwrap().devices[0].offers.len()
        };
        assert_eq!((offers("u"), offers("another")), (1, 0));
    }

    #[test]
    fn the_ledger_overrides_the_note_and_a_pod_with_neither_blocks_the_resource() {
        let shared = |allocations| json!({"strategy": "MPS", "offers": [{"resource": "x/r", "units": 4}], "allocations": allocations});
        let noted = room(
            "x/r",
            8,
            &[shared(json!([])), shared(held("u"))],
            &[("c".into(), "g0".into())].into(),
        );
        assert_eq!(
            noted
                .shares
                .iter()
                .map(|shared| shared.free_units)
                .collect::<Vec<_>>(),
            [4, 3]
        );
        assert!(noted.unsettled.is_empty());
        assert_eq!(
            room("x/r", 4, &[shared(json!([]))], &DeviceAssignment::new()).unsettled,
            ["x/r"]
        );
    }

    #[test]
    fn allocatable_below_what_is_held_leaves_nothing() {
        let info = room(
            "x/r",
            0,
            &[json!({"offers": [{"resource": "x/r", "units": 1}]})],
            &DeviceAssignment::new(),
        );
        assert_eq!((info.free.get("x/r"), info.not_ready.len()), (0, 1));
    }
}

//! A model of a node's agent and kubelet, for whole GPUs. Like the agent of release 0.1.0, it gives a fault only a reason.

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::objects::shared_gpus;
use super::world::{Kind, Object, World};
use crate::api::names::resource::GPU;
use crate::api::node_devices::{Allocation, DeviceStatus, Health, NodeDevices, Offer};
use crate::api::sharing_policy::Strategy;
use crate::scheduler::cache::pod::PodEntry;

fn whole() -> Vec<Offer> {
    vec![Offer {
        resource: GPU.into(),
        units: 1,
        max_per_container: None,
        max_containers: None,
    }]
}

impl World {
    /// Empty for a node whose GPUs are shared, or that has no agent.
    pub fn gpus(&self, node: &str) -> Vec<DeviceStatus> {
        let Some(Object::Devices(own)) = self.get(Kind::Devices, node) else {
            return Vec::new();
        };
        let all = own.status.iter().flat_map(|status| status.devices.clone());
        all.filter(|gpu| gpu.strategy == Strategy::Exclusive)
            .collect()
    }

    fn publish(&mut self, node: &str, gpus: Vec<DeviceStatus>) {
        let mut object: NodeDevices = shared_gpus(0, |_| {});
        let status = object.status.as_mut().unwrap();
        (status.resources, status.devices) = (vec![GPU.into()], gpus);
        self.put(node, Object::Devices(object.into()));
    }

    pub fn start_agent(&mut self, node: &str, gpus: u32) {
        let gpu = |index| DeviceStatus {
            id: format!("{node}-gpu{index}"),
            index,
            offers: whole(),
            ..DeviceStatus::default()
        };
        self.publish(node, (0..gpus).map(gpu).collect());
    }

    /// With no reason, the GPU is healthy again.
    pub fn set_fault(&mut self, node: &str, index: usize, reason: Option<&str>) {
        let mut gpus = self.gpus(node);
        (gpus[index].health, gpus[index].offers) = match reason {
            Some(_) => (Health::Unhealthy, Vec::new()),
            None => (Health::Healthy, whole()),
        };
        gpus[index].reason = reason.map(String::from);
        let healthy = gpus.iter().filter(|gpu| gpu.reason.is_none()).count();
        self.publish(node, gpus);
        self.change_node(node, |node| {
            let status = node.status.get_or_insert_default();
            let allocatable = status.allocatable.get_or_insert_default();
            allocatable.insert(GPU.into(), Quantity(healthy.to_string()));
        });
    }

    /// Takes back the GPUs of the pods that have ended, and gives the new ones theirs or fails them. True for a change.
    pub fn admit_pods(&mut self, node: &str) -> bool {
        let (before, is_here) = (self.gpus(node), |pod: &&PodEntry| {
            pod.occupies() == Some(node)
        });
        let pods: Vec<PodEntry> = self.pods().filter(is_here).cloned().collect();
        let mut gpus = before.clone();
        let is_of = |held: &Allocation, pod: &PodEntry| held.pod_uid.as_ref() == Some(&pod.uid);
        for gpu in &mut gpus {
            gpu.allocations
                .retain(|held| pods.iter().any(|pod| is_of(held, pod)));
        }
        for pod in pods.iter().filter(|_| !before.is_empty()) {
            if gpus
                .iter()
                .flat_map(|gpu| &gpu.allocations)
                .any(|held| is_of(held, pod))
            {
                continue;
            }
            let wanted = usize::try_from(pod.requests.total.get(GPU)).unwrap();
            let free = gpus
                .iter_mut()
                .filter(|gpu| gpu.reason.is_none() && gpu.allocations.is_empty());
            let free: Vec<_> = free.take(wanted).collect();
            if free.len() < wanted {
                self.set_phase(&pod.key.name, "Failed");
                continue;
            }
            for gpu in free {
                gpu.allocations.push(Allocation {
                    instances: Vec::new(),
                    claim: None,
                    pod: pod.key.to_string(),
                    pod_uid: Some(pod.uid.clone()),
                    container: "c".into(),
                    resource: GPU.into(),
                    units: 1,
                });
            }
        }
        let has_changed = gpus != before;
        if has_changed {
            self.publish(node, gpus);
        }
        has_changed
    }

    pub fn holds_a_failed_gpu(&self, pod: &PodEntry) -> bool {
        let gpus = pod
            .occupies()
            .map(|node| self.gpus(node))
            .unwrap_or_default();
        let failed = gpus.iter().filter(|gpu| gpu.reason.is_some());
        let mut held = failed.flat_map(|gpu| &gpu.allocations);
        held.any(|held| held.pod_uid.as_ref() == Some(&pod.uid))
    }
}

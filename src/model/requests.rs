//! What a pod takes from its node.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::resources::Resources;
use crate::api::names::{annotation, resource};
use crate::api::node_devices::Vendor;
use crate::api::workload::{self, DeviceAssignment};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PodRequests {
    /// The pod's effective request, with one of `pods`.
    pub total: Resources,
    /// Each container's extended resources, in the order in which the kubelet allocates them.
    pub devices: Vec<DeviceRequest>,
    pub ports: Vec<HostPort>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort {
    pub number: i32,
    protocol: String,
    /// Absent for every address.
    address: Option<String>,
}

impl HostPort {
    pub fn collides(&self, other: &Self) -> bool {
        (self.number, &self.protocol) == (other.number, &other.protocol)
            && self
                .address
                .as_ref()
                .zip(other.address.as_ref())
                .is_none_or(|(a, b)| a == b)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DeviceRequest {
    pub container: String,
    pub resource: String,
    pub units: u64,
    /// An ordinary init container: it ends before the next container starts, which may reuse its units.
    pub init: bool,
}

impl PodRequests {
    pub fn of(pod: &Pod) -> Self {
        let Some(spec) = &pod.spec else {
            return Self::default();
        };
        let early = spec
            .init_containers
            .iter()
            .flatten()
            .map(|c| (c, c.restart_policy.as_deref() != Some("Always")));
        let mut requests = Self::default();
        let mut running = Resources::default();
        for (container, init) in early.chain(spec.containers.iter().map(|c| (c, false))) {
            let mut own = container_requests(pod, container);
            requests
                .devices
                .extend(
                    own.iter()
                        .filter(|(name, _)| name.contains('/'))
                        .map(|(name, units)| DeviceRequest {
                            container: container.name.clone(),
                            resource: name.into(),
                            units,
                            init,
                        }),
                );
            own.add(&running);
            requests.total.raise_to(&own);
            if !init {
                running = own;
                requests
                    .ports
                    .extend(container.ports.iter().flatten().filter_map(|port| {
                        Some(HostPort {
                            number: port.host_port.filter(|number| *number > 0)?,
                            protocol: port.protocol.clone().unwrap_or_else(|| "TCP".into()),
                            address: port
                                .host_ip
                                .clone()
                                .filter(|address| !["", "0.0.0.0"].contains(&address.as_str())),
                        })
                    }));
            }
        }
        let pod_level = pod.status.as_ref().map(|status| Resized {
            allocated: status.allocated_resources.as_ref(),
            actual: status.resources.as_ref(),
        });
        // Without pod-level resources, the pod's status only sums up its containers.
        if spec.resources.is_some() {
            let held = held(pod, spec.resources.as_ref(), pod_level);
            requests.total.raise_to(&held);
        }
        requests.total.add(&Resources::of(spec.overhead.as_ref()));
        requests.total.set("pods", 1);
        requests
    }

    pub fn wants_channel(&self) -> bool {
        self.total.get(resource::CHANNEL) > 0
    }

    pub fn accelerators(&self) -> u64 {
        self.total.accelerators()
    }

    /// The pod's device assignment. Its owner can write that too, so it names no more than the pod asks for.
    pub fn device_assignment(&self, meta: &ObjectMeta) -> DeviceAssignment {
        let mut assignment = workload::annotation(meta, annotation::GPUS)
            .map(workload::parse_pairs)
            .unwrap_or_default();
        let takes_shares = |request: &&DeviceRequest| {
            Vendor::of_whole(&request.resource).is_none() && request.resource != resource::CHANNEL
        };
        assignment.retain(|key, gpus| {
            let most = match key.as_str() {
                name if name == resource::GPU || resource::is_mig(name) => self.total.get(name),
                container => self
                    .devices
                    .iter()
                    .filter(takes_shares)
                    .any(|request| request.container == container)
                    .into(),
            };
            gpus.split('+').count() as u64 <= most
        });
        assignment
    }

    /// Why no node could ever serve this pod.
    pub fn mistake(&self) -> Option<String> {
        let is_gpu = |request: &&DeviceRequest| request.resource.starts_with(resource::GPU);
        self.devices.iter().filter(is_gpu).find_map(|request| {
            let DeviceRequest { container, resource, units, .. } = request;
            if resource == resource::GPU_GIB && *units >= 1 << 20 {
                return Some(format!(
                    "container {container} asks for {units} of {resource}, which is counted in GiB: write 20, not 20Gi"
                ));
            }
            let other =
                self.devices.iter().filter(is_gpu).find(|c| c.container == *container && c.resource != *resource)?;
            Some(format!(
                "container {container} asks for both {resource} and {}; it can use one kind of GPU",
                other.resource
            ))
        })
    }
}

fn container_requests(pod: &Pod, container: &Container) -> Resources {
    let mut statuses = pod
        .status
        .iter()
        .flat_map(|status| {
            status
                .container_statuses
                .iter()
                .chain(&status.init_container_statuses)
        })
        .flatten();
    let own = statuses.find(|status| status.name == container.name);
    let resized = own.map(|status| Resized {
        allocated: status.allocated_resources.as_ref(),
        actual: status.resources.as_ref(),
    });
    held(pod, container.resources.as_ref(), resized)
}

/// What the kubelet says of the size of a container, or of a whole pod.
#[derive(Clone, Copy)]
struct Resized<'a> {
    allocated: Option<&'a BTreeMap<String, Quantity>>,
    actual: Option<&'a ResourceRequirements>,
}

/// During an in-place resize, the larger of the old and the new size is held.
fn held(pod: &Pod, asked: Option<&ResourceRequirements>, resized: Option<Resized>) -> Resources {
    let requests = |resources: Option<&ResourceRequirements>| {
        Resources::of(resources.and_then(|resources| resources.requests.as_ref()))
    };
    let mut held = requests(asked);
    let Some(Resized { allocated, actual }) = resized else {
        return held;
    };
    // A size that the kubelet has refused will never be held.
    if actual.is_some() && is_resize_infeasible(pod) {
        held.set("cpu", 0);
        held.set("memory", 0);
    }
    held.raise_to(&Resources::of(allocated));
    held.raise_to(&requests(actual));
    held
}

fn is_resize_infeasible(pod: &Pod) -> bool {
    let mut conditions = pod
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| {
        condition.type_ == "PodResizePending" && condition.reason.as_deref() == Some("Infeasible")
    })
}

/// The most that these requests hold at one moment, by `measure`.
pub fn peak<'a>(
    device_requests: impl IntoIterator<Item = &'a DeviceRequest>,
    measure: impl Fn(&DeviceRequest) -> u64,
) -> u64 {
    let (mut running, mut peak) = (0_u64, 0);
    for request in device_requests {
        let now = running.saturating_add(measure(request));
        peak = peak.max(now);
        if !request.init {
            running = now;
        }
    }
    peak
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn container(requests: &Value) -> Value {
        json!({"name": "c", "resources": {"requests": requests}})
    }

    fn requests_of(pod: Value) -> PodRequests {
        PodRequests::of(&serde_json::from_value(pod).unwrap())
    }

    #[test]
    fn sidecars_count_beside_the_containers_and_beside_later_init_containers() {
        let mut sidecar = container(&json!({"cpu": "250m", "memory": "1"}));
        sidecar["restartPolicy"] = json!("Always");
        let spec = json!({
            "initContainers": [sidecar, container(&json!({"cpu": "1", "memory": "10"}))],
            "containers": [container(&json!({"cpu": "4", "memory": "2"}))],
            "overhead": {"cpu": "5m"},
        });
        assert_eq!(
            requests_of(json!({"spec": spec})).total,
            [("cpu", 4255), ("memory", 11), ("pods", 1)].into()
        );
    }

    #[test]
    fn a_shrinking_container_holds_its_old_size() {
        let status =
            json!({"containerStatuses": [{"name": "c", "allocatedResources": {"cpu": "2"}}]});
        let pod =
            json!({"spec": {"containers": [container(&json!({"cpu": "1"}))]}, "status": status});
        assert_eq!(requests_of(pod).total.get("cpu"), 2000);
    }

    #[test]
    fn requests_that_no_node_could_serve_are_explained() {
        let mistake = |requests| {
            requests_of(json!({"spec": {"containers": [container(&requests)]}})).mistake()
        };
        assert!(
            mistake(json!({resource::GPU_GIB: "20Gi"}))
                .unwrap()
                .contains("write 20, not 20Gi")
        );
        assert!(
            mistake(json!({resource::GPU: "1", resource::GPU_SHARED: "1"}))
                .unwrap()
                .contains("one kind")
        );
        assert_eq!(
            mistake(json!({resource::GPU_GIB: "20", resource::CHANNEL: "1"})),
            None
        );
    }

    #[test]
    fn a_note_claims_no_gpu_that_the_pod_does_not_ask_for() {
        let meta = serde_json::from_value(
            json!({"annotations": {annotation::GPUS: "c=a,other=b,nvidia.com/gpu=c+d"}}),
        )
        .unwrap();
        let assignment = |requests| {
            workload::format_pairs(
                &requests_of(json!({"spec": {"containers": [container(&requests)]}}))
                    .device_assignment(&meta),
            )
        };
        let notes = [
            json!({"cpu": "1"}),
            json!({resource::GPU: "1"}),
            json!({resource::GPU: "2"}),
            json!({resource::GPU_SHARED: "1"}),
        ]
        .map(assignment);
        assert_eq!(notes, ["", "", "nvidia.com/gpu=c+d", "c=a"]);
    }

    #[test]
    fn a_pod_that_is_resized_as_a_whole_holds_its_largest_size_unless_that_is_refused() {
        let cpus = |[asked, allocated, actual]: [u64; 3], reason: &str| {
            let spec = json!({"containers": [container(&json!({}))], "resources": {"requests": {"cpu": asked}}});
            let status = json!({
                "allocatedResources": {"cpu": allocated}, "resources": {"requests": {"cpu": actual}},
                "conditions": [{"type": "PodResizePending", "status": "True", "reason": reason}],
            });
            requests_of(json!({"spec": spec, "status": status}))
                .total
                .get("cpu")
                / 1000
        };
        for sizes in [[8, 2, 2], [2, 8, 2], [2, 2, 8]] {
            assert_eq!(cpus(sizes, "Deferred"), 8, "{sizes:?}");
        }
        assert_eq!(cpus([8, 2, 2], "Infeasible"), 2);
    }
}

//! What a container is given for its IDs. The kubelet replays a reply after restarts and reboots, so
//! every name and path in one is stable.

use std::path::Path;

use super::Injections;
use crate::agent::allocate::Grant;
use crate::agent::fabric::CHANNEL_DEVICE;
use crate::agent::kubelet::proto::plugin::{
    CdiDevice, ContainerAllocateResponse, DeviceSpec, Mount,
};
use crate::agent::sharing::mps::{self, Folders};
use crate::vendors::injection::{Binding, Method};
use crate::vendors::options::NodeOptions;
use crate::vendors::{self, Device};

const PIPES_IN_CONTAINER: &str = "/mps/pipe";

pub fn to(
    grant: &Grant,
    injections: &Injections,
    options: &NodeOptions,
) -> ContainerAllocateResponse {
    match grant {
        Grant::Whole { devices, all } => for_devices(devices, *all, injections, options),
        Grant::Shares {
            gpu,
            sharing,
            units,
        } => {
            let mut reply = for_devices(std::slice::from_ref(gpu), false, injections, options);
            if let Some(limits) = sharing.limits(*units) {
                let folders = Folders::of(&options.host.state_dir, &gpu.id);
                let variables = [
                    (mps::PIPE_VARIABLE, PIPES_IN_CONTAINER.into()),
                    (
                        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT",
                        format!("0={}M", limits.memory_mib),
                    ),
                    (mps::THREAD_VARIABLE, limits.thread_percent.to_string()),
                ];
                reply
                    .envs
                    .extend(variables.map(|(name, value)| (name.into(), value)));
                reply.mounts.extend([
                    mount(&folders.pipes, PIPES_IN_CONTAINER, false),
                    mount(&folders.shm, "/dev/shm", false),
                ]);
            }
            reply
        }
        Grant::Channel { in_clique: true } => ContainerAllocateResponse {
            devices: vec![node(Binding::of(
                &options.host.nvidia_devices(),
                CHANNEL_DEVICE,
            ))],
            ..ContainerAllocateResponse::default()
        },
        Grant::Channel { in_clique: false } => ContainerAllocateResponse::default(),
    }
}

fn for_devices(
    devices: &[Device],
    all: bool,
    injections: &Injections,
    options: &NodeOptions,
) -> ContainerAllocateResponse {
    let Some(first) = devices.first() else {
        return ContainerAllocateResponse::default();
    };
    // Only CDI can fail for one device alone, and the method that it then falls back on suits the others too.
    let methods = devices
        .iter()
        .filter_map(|device| injections.get(&device.id)?.as_ref().ok());
    let method = methods
        .copied()
        .find(|method| *method != Method::Cdi)
        .unwrap_or(Method::Cdi);
    let backend = vendors::of(first.vendor);
    let edits = backend.edits(options, method, devices, all);
    let name = |device: &Device| CdiDevice {
        name: format!("{}={}", backend.cdi_kind(options), device.id),
    };
    ContainerAllocateResponse {
        envs: edits
            .variables
            .into_iter()
            .map(|(name, value)| (name.into(), value))
            .collect(),
        devices: edits.device_nodes.into_iter().map(node).collect(),
        mounts: edits
            .mounts
            .iter()
            .map(|files| mount(&files.on_host, &files.in_container, true))
            .collect(),
        cdi_devices: devices
            .iter()
            .filter(|_| method == Method::Cdi)
            .map(name)
            .collect(),
        ..ContainerAllocateResponse::default()
    }
}

fn mount(host: &Path, container: &str, read_only: bool) -> Mount {
    Mount {
        container_path: container.into(),
        host_path: host.display().to_string(),
        read_only,
    }
}

fn node(binding: Binding) -> DeviceSpec {
    DeviceSpec {
        container_path: binding.in_container,
        host_path: binding.on_host.display().to_string(),
        permissions: "rw".into(),
    }
}

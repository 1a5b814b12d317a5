//! What a container is given for its IDs. The kubelet replays a reply after restarts and reboots, so
//! every name and path in one is stable.

use std::path::Path;

use super::allocate::Grant;
use super::cdi::{GAUDI_KIND, gaudi_nodes};
use super::devices::Device;
use super::devices::gaudi::runtime;
use super::fabric::CHANNEL_DEVICE;
use super::kubelet::proto::plugin::{CdiDevice, ContainerAllocateResponse, DeviceSpec, Mount};
use super::options::{Injection, NodeOptions};
use super::sharing::mps::{self, Folders};
use crate::api::node_devices::Vendor;
use crate::host::Root;

const NVIDIA_CONTROL_NODES: [&str; 4] = [
    "/dev/nvidiactl",
    "/dev/nvidia-uvm",
    "/dev/nvidia-uvm-tools",
    "/dev/nvidia-modeset",
];
const PIPES_IN_CONTAINER: &str = "/mps/pipe";

pub fn reply(grant: &Grant, options: &NodeOptions) -> ContainerAllocateResponse {
    match grant {
        Grant::Whole { devices, all }
            if devices.iter().any(|device| device.vendor == Vendor::Intel) =>
        {
            gaudi(devices, *all, options)
        }
        Grant::Whole { devices, .. } => nvidia(devices, options),
        Grant::Shares {
            gpu,
            sharing,
            units,
        } => {
            let mut reply = nvidia(std::slice::from_ref(gpu), options);
            if let Some(limits) = sharing.limits(*units) {
                let folders = Folders::of(&options.host.state_dir, &gpu.id);
                reply
                    .envs
                    .insert(mps::PIPE_VARIABLE.into(), PIPES_IN_CONTAINER.into());
                reply.envs.insert(
                    "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT".into(),
                    format!("0={}M", limits.memory_mib),
                );
                reply.envs.insert(
                    mps::THREAD_VARIABLE.into(),
                    limits.thread_percent.to_string(),
                );
                reply.mounts = vec![
                    mount(&folders.pipes, PIPES_IN_CONTAINER, false),
                    mount(&folders.shm, "/dev/shm", false),
                ];
            }
            reply
        }
        Grant::Channel { in_clique: true } => ContainerAllocateResponse {
            devices: vec![node(&options.host.nvidia_devices(), CHANNEL_DEVICE)],
            ..ContainerAllocateResponse::default()
        },
        Grant::Channel { in_clique: false } => ContainerAllocateResponse::default(),
    }
}

fn mount(host: &Path, container: &str, read_only: bool) -> Mount {
    Mount {
        container_path: container.into(),
        host_path: host.display().to_string(),
        read_only,
    }
}

fn node(root: &Root, path: &str) -> DeviceSpec {
    DeviceSpec {
        container_path: path.into(),
        host_path: root.host_path(path).display().to_string(),
        permissions: "rw".into(),
    }
}

fn joined(devices: &[Device], value: impl Fn(&Device) -> String) -> String {
    devices.iter().map(value).collect::<Vec<_>>().join(",")
}

fn cdi_names(kind: &str, devices: &[Device]) -> Vec<CdiDevice> {
    devices
        .iter()
        .map(|device| CdiDevice {
            name: format!("{kind}={}", device.id),
        })
        .collect()
}

fn nvidia(gpus: &[Device], options: &NodeOptions) -> ContainerAllocateResponse {
    let mut reply = ContainerAllocateResponse::default();
    let visible = match options.injection {
        Injection::Env => {
            let root = options.host.nvidia_devices();
            let own = gpus.iter().map(|gpu| format!("/dev/nvidia{}", gpu.minor));
            reply.devices = own
                .chain(NVIDIA_CONTROL_NODES.map(String::from))
                .filter(|path| root.has(path))
                .map(|path| node(&root, &path))
                .collect();
            joined(gpus, |gpu| gpu.id.clone())
        }
        Injection::Cdi => {
            reply.cdi_devices = cdi_names(&options.nvidia_cdi_kind, gpus);
            // CUDA images set this to `all`, which NVIDIA's runtime would act on.
            "void".into()
        }
    };
    reply.envs.insert("NVIDIA_VISIBLE_DEVICES".into(), visible);
    reply
}

fn gaudi(cards: &[Device], all: bool, options: &NodeOptions) -> ContainerAllocateResponse {
    let (mut reply, root) = (ContainerAllocateResponse::default(), options.host.root());
    let modules = (!all).then(|| {
        (
            "HABANA_VISIBLE_MODULES",
            joined(cards, |card| {
                card.position.module.unwrap_or_default().to_string()
            }),
        )
    });
    let variables = [
        (
            "HABANA_VISIBLE_DEVICES",
            joined(cards, |card| card.minor.to_string()),
        ),
        (
            "HL_VISIBLE_DEVICES",
            joined(cards, |card| format!("/dev/accel/accel{}", card.minor)),
        ),
        (
            "HL_VISIBLE_DEVICES_UUID",
            joined(cards, |card| card.id.clone()),
        ),
    ];
    reply.envs = variables
        .into_iter()
        .chain(modules)
        .map(|(name, value)| (name.into(), value))
        .collect();
    match options.injection {
        Injection::Env => {
            reply.devices = cards
                .iter()
                .flat_map(|card| gaudi_nodes(card, &root))
                .map(|path| node(&root, &path))
                .collect();
            let network = runtime::network_file(&root);
            reply
                .mounts
                .extend(network.map(|path| mount(path.as_ref(), path, true)));
        }
        Injection::Cdi => reply.cdi_devices = cdi_names(GAUDI_KIND, cards),
    }
    reply
}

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
    runtime_class: Option<&str>,
    injections: &Injections,
    options: &NodeOptions,
) -> ContainerAllocateResponse {
    let for_devices = |devices: &[Device], all| {
        for_devices(
            devices,
            all,
            choose(devices, runtime_class, injections),
            options,
        )
    };
    match grant {
        Grant::Whole { devices, all } => for_devices(devices, *all),
        Grant::Shares {
            gpu,
            sharing,
            units,
        } => {
            let mut reply = for_devices(std::slice::from_ref(gpu), false);
            if let Some(limits) = sharing.limits(*units) {
                let folders = Folders::of(&options.host.state_dir, &gpu.id);
                let variables = mps::client_variables(PIPES_IN_CONTAINER, Some(limits));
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

/// A pod that names the vendor's runtime gets the variables where they work, since that runtime acts on others of the
/// pod's own, such as `NVIDIA_MOFED`, only beside them. Any other gets the best method that suits all its devices.
fn choose(devices: &[Device], runtime_class: Option<&str>, injections: &Injections) -> Method {
    let working = |device: &Device| {
        injections
            .get(&device.id)
            .and_then(|found| found.as_deref().ok())
            .unwrap_or_default()
    };
    let Some(first) = devices.first() else {
        return Method::Env;
    };
    let names_it =
        runtime_class.is_some_and(|class| class.contains(vendors::of(first.vendor).runtime_word()));
    let mut wanted = names_it
        .then_some(&Method::Env)
        .into_iter()
        .chain(working(first));
    let suits_all = |method: &&Method| {
        devices
            .iter()
            .all(|device| working(device).contains(method))
    };
    wanted.find(suits_all).copied().unwrap_or(Method::Env)
}

fn for_devices(
    devices: &[Device],
    all: bool,
    method: Method,
    options: &NodeOptions,
) -> ContainerAllocateResponse {
    let Some(first) = devices.first() else {
        return ContainerAllocateResponse::default();
    };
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

//! What a container is given for its IDs. The kubelet replays a reply after restarts and reboots, so
//! every name and path in one is stable.

use std::path::Path;

use itertools::Itertools;

use super::{Injections, instances};
use crate::agent::allocate::Grant;
use crate::agent::fabric::CHANNEL_DEVICE;
use crate::agent::kubelet::proto::plugin::{
    CdiDevice, ContainerAllocateResponse, DeviceSpec, Mount,
};
use crate::agent::mig::GivenInstance;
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
        Grant::Instances(given) => {
            let gpus = given.iter().map(|own| own.gpu.clone()).collect_vec();
            for_instances(given, choose(&gpus, runtime_class, injections), options)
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

fn for_instances(
    given: &[GivenInstance],
    method: Method,
    options: &NodeOptions,
) -> ContainerAllocateResponse {
    // The vendor's runtime takes an instance's UUID where it takes a GPU's.
    let as_device = |own: &GivenInstance| Device {
        id: own
            .device
            .as_ref()
            .map(|own| own.uuid.clone())
            .unwrap_or_default(),
        ..own.gpu.clone()
    };
    let mut reply = for_devices(
        &given.iter().map(as_device).collect_vec(),
        false,
        method,
        options,
    );
    if method == Method::Cdi {
        let names = given
            .iter()
            .map(|own| instances::name(&own.gpu.id, own.slot));
        reply.cdi_devices = names.map(|name| CdiDevice { name }).collect();
        return reply;
    }
    let root = options.host.nvidia_devices();
    let minors = given
        .iter()
        .filter_map(|own| own.device.as_ref())
        .flat_map(|own| own.capabilities);
    let paths = minors.map(|minor| format!("{}{minor}", instances::CAPABILITY_PREFIX));
    reply.devices.dedup();
    reply.devices.extend(
        paths
            .filter(|path| root.has(path))
            .map(|path| node(Binding::of(&root, &path))),
    );
    reply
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

//! What a container is given for its GPUs.

use std::path::Path;

use crate::host::Host;
use crate::keeper::protocol::{Call, Program};
use crate::vendors::Device;
use crate::vendors::injection::{Binding, Edits, Method, joined};

const VISIBLE: &str = "NVIDIA_VISIBLE_DEVICES";
const CONTROL_NODES: [&str; 4] = [
    "/dev/nvidiactl",
    "/dev/nvidia-uvm",
    "/dev/nvidia-uvm-tools",
    "/dev/nvidia-modeset",
];
/// From the driver's folder to the container, as on GKE. CUDA images look for libraries and programs in the first.
const DRIVER_MOUNTS: [(&str, &str); 2] = [
    (".", "/usr/local/nvidia"),
    ("vulkan/icd.d", "/etc/vulkan/icd.d"),
];
const CDI_HOOK: &str = "nvidia-cdi-hook";

pub fn edits(host: &Host, method: Method, gpus: &[Device]) -> Edits {
    let mut edits = Edits::default();
    if method == Method::Cdi {
        // CUDA images set this to `all`, which NVIDIA's runtime would act on.
        edits.variables.insert(VISIBLE, "void".into());
        return edits;
    }
    edits
        .variables
        .insert(VISIBLE, joined(gpus, |gpu| gpu.id.clone()));
    let root = host.nvidia_devices();
    let own = gpus.iter().map(|gpu| format!("/dev/nvidia{}", gpu.minor));
    edits.device_nodes = own
        .chain(CONTROL_NODES.map(String::from))
        .filter(|path| root.has(path))
        .map(|path| Binding::of(&root, &path))
        .collect();
    if method == Method::Mounts {
        let driver = host.driver();
        edits.mounts = DRIVER_MOUNTS
            .into_iter()
            .filter(|(from, _)| driver.has(from))
            .map(|(from, to)| Binding::at(driver.host_path(from).components().as_path(), to))
            .collect();
    }
    edits
}

/// CUDA cannot start without this one. It is made on first use, which a CDI spec and a mount do not count as.
pub fn has_control_nodes(host: &Host) -> bool {
    host.nvidia_devices().has("/dev/nvidia-uvm")
}

pub fn make_control_nodes(host: &Host) -> Call {
    toolkit(
        host,
        &[
            "system",
            "create-device-nodes",
            "--control-devices",
            "--load-kernel-modules",
        ],
    )
}

pub fn generate_spec(host: &Host, output: &Path) -> Call {
    let mut call = toolkit(
        host,
        &[
            "cdi",
            "generate",
            "--format=json",
            "--device-name-strategy=uuid",
        ],
    );
    // The toolkit takes its hook to be in /usr/bin, and the GPU Operator puts it elsewhere.
    let hook = host.root().program(CDI_HOOK);
    call.args
        .extend(hook.map(|path| format!("--nvidia-cdi-hook-path={}", path.display())));
    call.args.push(format!("--output={}", output.display()));
    call
}

fn toolkit(host: &Host, args: &[&str]) -> Call {
    let mut call = Call::new(Program::Toolkit, args);
    call.timeout_seconds = 60;
    let (driver, devices) = (host.driver().on_host, host.nvidia_devices().on_host);
    call.args
        .push(format!("--driver-root={}", driver.display()));
    // Older toolkits lack this flag, so it is given only where its default is wrong.
    if devices != driver {
        call.args.push(format!("--dev-root={}", devices.display()));
    }
    call
}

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

/// The flags that older toolkits lack are given only where the defaults are wrong.
pub fn generate_spec(host: &Host, output: &Path) -> Call {
    let mut call = Call::new(
        Program::Toolkit,
        &[
            "cdi",
            "generate",
            "--format=json",
            "--device-name-strategy=uuid",
        ],
    );
    call.timeout_seconds = 60;
    let (driver, devices) = (host.driver().on_host, host.nvidia_devices().on_host);
    // The toolkit takes its hook to be in /usr/bin, and the GPU Operator puts it elsewhere.
    let paths = [
        (
            "--dev-root",
            Some(devices).filter(|devices| *devices != driver),
        ),
        ("--driver-root", Some(driver)),
        ("--nvidia-cdi-hook-path", host.root().program(CDI_HOOK)),
        ("--output", Some(output.into())),
    ];
    for (flag, path) in paths {
        call.args
            .extend(path.map(|path| format!("{flag}={}", path.display())));
    }
    call
}

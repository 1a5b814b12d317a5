//! How NVIDIA's software is installed on this node, and so which methods of injection can work.

use std::path::{Path, PathBuf};

use crate::host::{DRIVER_CONTAINER_ROOT, Root};
use crate::vendors::config::{read_toml, setting};
use crate::vendors::injection::{ContainerRuntime, Handler, Method};
use crate::vendors::options::NodeOptions;

const RUNTIME: &str = "nvidia-container-runtime";
const HOST_CONFIG: &str = "/etc/nvidia-container-runtime/config.toml";
/// The GPU Operator keeps the toolkit's configuration beside its programs.
const CONFIG_BESIDE: &str = ".config/nvidia-container-runtime/config.toml";
const OPERATORS_TOOLKIT: &str = "/usr/local/nvidia/toolkit";
const MANAGEMENT_SPEC: &str = "management.nvidia.com-gpu.yaml";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Profile {
    pub driver: DriverPlace,
    pub nvidias_runtime: NvidiasRuntime,
    pub has_cdi: bool,
    pub has_control_nodes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DriverPlace {
    Host,
    Container,
    /// Only `bin` and `lib64`, as on GKE's Container-Optimized OS.
    BareFolder,
}

/// Which pods are started by a runtime that acts on the UUIDs in `NVIDIA_VISIBLE_DEVICES`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NvidiasRuntime {
    All,
    ThoseOfItsClass,
    None,
}

impl Profile {
    pub fn find(options: &NodeOptions, runtime: Option<&ContainerRuntime>) -> Self {
        let (root, driver) = (options.host.root(), options.host.driver());
        let driver = if driver.is_bare() {
            DriverPlace::BareFolder
        } else if driver.on_host == Path::new(DRIVER_CONTAINER_ROOT) {
            DriverPlace::Container
        } else {
            DriverPlace::Host
        };
        let nvidias_runtime = match runtime {
            Some(runtime) => reach_of_nvidias(runtime, |handler| takes_uuids(&root, handler)),
            None if lacks_a_runtime(&root, driver) => NvidiasRuntime::None,
            // The GPU Operator writes this spec where it relies on CDI.
            None if options.cdi_dir.join(MANAGEMENT_SPEC).exists() => {
                NvidiasRuntime::ThoseOfItsClass
            }
            // With no sign against it, the node is taken to be set up as NVIDIA's own plugin needs.
            None => NvidiasRuntime::All,
        };
        Self {
            driver,
            nvidias_runtime,
            // Of the runtimes that do not say, CRI-O is the usual one, and it always has CDI.
            has_cdi: runtime.is_none_or(|runtime| runtime.has_cdi),
            has_control_nodes: super::injection::has_control_nodes(&options.host),
        }
    }

    pub fn methods(self) -> Result<Vec<Method>, String> {
        match (self.nvidias_runtime, self.has_cdi) {
            // CDI is for the pods that do not name the class.
            (NvidiasRuntime::ThoseOfItsClass, true) => Ok(vec![Method::Cdi, Method::Env]),
            (NvidiasRuntime::All | NvidiasRuntime::ThoseOfItsClass, _) => Ok(vec![Method::Env]),
            (NvidiasRuntime::None, _) if self.driver == DriverPlace::BareFolder => {
                if self.has_control_nodes {
                    Ok(vec![Method::Mounts])
                } else {
                    Err("the driver's installer has not made /dev/nvidia-uvm yet".into())
                }
            }
            (NvidiasRuntime::None, true) => Ok(vec![Method::Cdi]),
            (NvidiasRuntime::None, false) => Err(
                "containers would get no driver libraries, since containerd has CDI off and no NVIDIA runtime that takes GPUs by UUID: \
                 set enable_cdi in containerd, with the agent's CDI folder among its cdi_spec_dirs, or run nvidia-ctk runtime configure --set-as-default"
                    .into(),
            ),
        }
    }
}

/// What the files show, where the container runtime does not describe itself.
fn lacks_a_runtime(root: &Root, driver: DriverPlace) -> bool {
    let operators = Handler {
        program: Path::new(OPERATORS_TOOLKIT).join(RUNTIME),
        ..Handler::default()
    };
    if root.has(&operators.program) {
        return !takes_uuids(root, &operators);
    }
    // The GPU Operator's toolkit comes after its driver, and GKE has none.
    driver != DriverPlace::Host && root.program(RUNTIME).is_none()
}

fn reach_of_nvidias(
    runtime: &ContainerRuntime,
    takes_uuids: impl Fn(&Handler) -> bool,
) -> NvidiasRuntime {
    let serves = |handler: &Handler| handler.is_named("nvidia") && takes_uuids(handler);
    let default = &runtime.default;
    let may_wrap_it = !default.is_plain() && !default.is_named("nvidia");
    if serves(default) || may_wrap_it {
        NvidiasRuntime::All
    } else if runtime.others.iter().any(serves) {
        NvidiasRuntime::ThoseOfItsClass
    } else {
        NvidiasRuntime::None
    }
}

/// The GPU Operator's runtime can look names up in a spec for its own pods, whose only name is `all`.
fn takes_uuids(root: &Root, handler: &Handler) -> bool {
    // containerd's configuration can outlast the toolkit.
    if handler.program.is_absolute() && !root.has(&handler.program) {
        return false;
    }
    let beside = handler.program.with_file_name(CONFIG_BESIDE);
    let config = read_toml(root, first_config(root, beside)).unwrap_or_default();
    let text = |key| setting(&config, key).and_then(toml::Value::as_str);
    let is_in_cdi_mode = text("nvidia-container-runtime.mode") == Some("cdi")
        || handler.program.extension() == Some("cdi".as_ref());
    let kind = text("nvidia-container-runtime.modes.cdi.default-kind");
    !(is_in_cdi_mode && kind.is_some_and(|kind| kind.starts_with("management.")))
}

fn first_config(root: &Root, preferred: PathBuf) -> PathBuf {
    if root.has(&preferred) {
        preferred
    } else {
        HOST_CONFIG.into()
    }
}

/// The toolkit's configuration file, if there is one.
pub fn toolkit_config(root: &Root) -> Option<PathBuf> {
    let operators = Path::new(OPERATORS_TOOLKIT).join(CONFIG_BESIDE);
    Some(first_config(root, operators)).filter(|path| root.has(path))
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::vendors::injection::Method::{Cdi, Env, Mounts};

    const ON_HOST: &str = "/usr/bin/nvidia-container-runtime";
    const OPERATORS: &str = "/usr/local/nvidia/toolkit/nvidia-container-runtime";
    const COS: (&str, &str) = ("home/kubernetes/bin/nvidia/lib64/libnvidia-ml.so.1", "");
    const UVM: (&str, &str) = ("dev/nvidia-uvm", "");
    const DRIVER_CONTAINER: (&str, &str) = ("run/nvidia/driver/usr/lib64/libnvidia-ml.so.1", "");
    const MANAGEMENT: (&str, &str) = ("cdi/management.nvidia.com-gpu.yaml", "");
    const OPERATORS_CONFIG: &str =
        "usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml";
    const CDI_MODE: (&str, &str) = (
        OPERATORS_CONFIG,
        "[nvidia-container-runtime]\nmode = 'cdi'\nmodes.cdi.default-kind = 'management.nvidia.com/gpu'",
    );
    const AUTO_MODE: (&str, &str) = (
        OPERATORS_CONFIG,
        "[nvidia-container-runtime]\nmode = 'auto'\nmodes.cdi.default-kind = 'management.nvidia.com/gpu'",
    );

    /// The first of the programs is the default one. With none, the runtime does not describe itself.
    fn methods(files: &[(&str, &str)], programs: &[&str], has_cdi: bool) -> Vec<Method> {
        #[derive(Parser)]
        struct Flags {
            #[command(flatten)]
            node: NodeOptions,
        }
        let dir = tempfile::tempdir().unwrap();
        let installed = programs
            .iter()
            .filter_map(|path| Some((path.strip_prefix('/')?, "")));
        for (file, text) in files.iter().copied().chain(installed) {
            std::fs::create_dir_all(dir.path().join(file).parent().unwrap()).unwrap();
            std::fs::write(dir.path().join(file), text).unwrap();
        }
        let root = dir.path().display();
        let flags = Flags::parse_from([
            String::new(),
            format!("--host-root={root}"),
            format!("--cdi-dir={root}/cdi"),
        ]);
        let mut handlers = programs.iter().map(|program| Handler {
            name: "class".into(),
            program: program.into(),
        });
        let runtime = handlers.next().map(|default| ContainerRuntime {
            default,
            others: handlers.collect(),
            has_cdi,
        });
        Profile::find(&flags.node, runtime.as_ref())
            .methods()
            .unwrap_or_default()
    }

    #[test]
    fn variables_stay_wherever_they_served_every_pod() {
        assert_eq!(methods(&[], &[ON_HOST, ""], true), [Env]);
        assert_eq!(methods(&[AUTO_MODE, MANAGEMENT], &[OPERATORS], true), [Env]);
        assert_eq!(methods(&[CDI_MODE], &[ON_HOST], true), [Env]);
        assert_eq!(methods(&[COS], &[ON_HOST], true), [Env]);
        assert_eq!(methods(&[], &["/usr/bin/some-wrapper"], true), [Env]);
        assert_eq!(methods(&[], &[], false), [Env]);
    }

    #[test]
    fn a_runtime_class_is_relied_on_only_for_want_of_cdi() {
        assert_eq!(methods(&[], &["", ON_HOST], true), [Cdi, Env]);
        assert_eq!(methods(&[], &["/usr/bin/crun", ON_HOST], false), [Env]);
        assert_eq!(methods(&[MANAGEMENT], &[], false), [Cdi, Env]);
    }

    #[test]
    fn the_gpu_operators_runtime_for_its_own_pods_is_no_help() {
        assert_eq!(methods(&[CDI_MODE], &["", OPERATORS], true), [Cdi]);
        assert_eq!(methods(&[CDI_MODE], &[OPERATORS], true), [Cdi]);
        assert_eq!(
            methods(&[AUTO_MODE], &[&format!("{OPERATORS}.cdi")], true),
            [Cdi]
        );
        assert_eq!(methods(&[CDI_MODE], &["", OPERATORS], false), []);
    }

    #[test]
    fn the_gpu_operators_node_is_known_without_an_answer_from_the_runtime() {
        let program = (&OPERATORS[1..], "");
        assert_eq!(methods(&[DRIVER_CONTAINER], &[], true), [Cdi]);
        assert_eq!(
            methods(&[DRIVER_CONTAINER, program, CDI_MODE], &[], true),
            [Cdi]
        );
        assert_eq!(methods(&[program, CDI_MODE, MANAGEMENT], &[], true), [Cdi]);
        assert_eq!(
            methods(&[DRIVER_CONTAINER, program, AUTO_MODE], &[], true),
            [Env]
        );
    }

    #[test]
    fn only_a_bare_folder_can_do_without_both() {
        assert_eq!(methods(&[COS, UVM], &[""], true), [Mounts]);
        assert_eq!(methods(&[COS, UVM], &[""], false), [Mounts]);
        assert_eq!(methods(&[COS, UVM], &[], false), [Mounts]);
        assert_eq!(methods(&[COS], &[""], true), []);
        assert_eq!(methods(&[], &[""], false), []);
    }
}

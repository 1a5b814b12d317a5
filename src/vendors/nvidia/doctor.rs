//! The doctor's look at NVIDIA's software.

use super::profile::{self, DriverPlace, NvidiasRuntime, Profile};
use crate::host::IMEX_RECOVERY_FILE;
use crate::keeper::protocol::Program;
use crate::vendors::config::{read_toml, setting};
use crate::vendors::injection::ContainerRuntime;
use crate::vendors::options::NodeOptions;
use crate::vendors::{Clique, Device, Findings, node_clique};

pub fn examine(
    options: &NodeOptions,
    gpus: &[Device],
    runtime: Option<&ContainerRuntime>,
    findings: &mut Findings,
) {
    let profile = Profile::find(options, runtime);
    let driver = match profile.driver {
        DriverPlace::Host => "a host driver",
        DriverPlace::Container => "the GPU Operator's driver container",
        DriverPlace::BareFolder => "a bare driver folder, as on GKE's COS",
    };
    let nvidias = match profile.nvidias_runtime {
        NvidiasRuntime::All if runtime.is_none() => "taken to have NVIDIA's runtime as the default",
        NvidiasRuntime::All => "with NVIDIA's runtime as the default",
        NvidiasRuntime::ThoseOfItsClass => "with NVIDIA's runtime for pods that name its class",
        NvidiasRuntime::None => "with no NVIDIA runtime for workloads",
    };
    findings.found("Profile", format!("{driver}, {nvidias}"));
    let clique = node_clique(gpus);
    programs(options, &clique, findings);
    if options.host.of_daemons().has(IMEX_RECOVERY_FILE) {
        findings.found("IMEX", format!("{IMEX_RECOVERY_FILE} lists earlier importers; the agent clears it where it would block"));
    }
    toolkit(options, &clique, findings);
}

fn programs(options: &NodeOptions, clique: &Clique, findings: &mut Findings) {
    match clique {
        Clique::Member(name) => findings.found("Clique", name),
        Clique::None => findings.found("Clique", "none: no multi-node NVLink"),
        Clique::Failed => findings.found("Clique", "a GPU has failed to register with the fabric"),
        Clique::Pending => {
            findings.found("Clique", "not set up yet");
            findings.fix("The NVLink fabric is not ready. Check the fabric manager.");
        }
    }
    let in_clique = matches!(clique, Clique::Member(_));
    let root = options.host.driver();
    for (topic, program, needed) in [
        ("MPS", Program::MpsControl, true),
        ("IMEX", Program::Imex, in_clique),
        ("IMEX", Program::ImexCtl, in_clique),
    ] {
        let (name, path) = (program.file_name(), root.program(program.file_name()));
        findings.found(
            topic,
            path.as_ref().map_or_else(
                || format!("{name} is not installed"),
                |path| path.display().to_string(),
            ),
        );
        if path.is_none() && needed {
            findings.fix(format!(
                "Install {name} with the driver, or {topic} cannot be used here."
            ));
        }
    }
}

fn toolkit(options: &NodeOptions, clique: &Clique, findings: &mut Findings) {
    const KEY: &str = "features.ignore-imex-channel-requests";
    let root = options.host.root();
    let Some(path) = profile::toolkit_config(&root) else {
        return findings.found("Toolkit", "no configuration of NVIDIA's container toolkit");
    };
    let (config, path) = (read_toml(&root, &path), path.display());
    let config = match config {
        Ok(config) => config,
        Err(error) => {
            findings.found("Toolkit", format!("{path}: unreadable"));
            return findings.fix(format!("{error}."));
        }
    };
    let ignores = setting(&config, KEY).and_then(toml::Value::as_bool) == Some(true);
    findings.found(
        "Toolkit",
        format!("{path}: ignore-imex-channel-requests = {ignores}"),
    );
    if !ignores && matches!(clique, Clique::Member(_)) {
        findings.fix(format!(
            "Set {KEY} = true in {path}, or any pod can give itself an IMEX channel."
        ));
    }
}

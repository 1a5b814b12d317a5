//! `oarlock doctor`: what the agent would find on this node, and what to fix. It changes nothing.

use std::collections::BTreeSet;
use std::fmt::Display;

use tokio::time::timeout;

use super::devices::gaudi::runtime;
use super::devices::health::HealthRecord;
use super::devices::inventory::Inventory;
use super::devices::{Clique, Device, monitor, node_clique};
use super::kubelet::{self, pod_resources, rival};
use super::options::{HealthOptions, Injection, NodeOptions};
use super::plugin::registration;
use super::{cdi, store};
use crate::api::node_devices::Vendor;
use crate::keeper::protocol::Program;
use crate::model::topology::{self, Path};
use crate::timers;

const TOOLKIT_CONFIGS: [&str; 2] = [
    "/usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml",
    "/etc/nvidia-container-runtime/config.toml",
];

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    node: NodeOptions,
    #[command(flatten)]
    health: HealthOptions,
}

#[derive(Default)]
pub struct Findings {
    lines: Vec<String>,
    fixes: Vec<String>,
}

impl Findings {
    fn found(&mut self, topic: &str, what: impl Display) {
        self.lines.push(format!("{topic:<14}{what}"));
    }

    fn fix(&mut self, what: impl Into<String>) {
        self.fixes.push(what.into());
    }

    pub fn is_clean(&self) -> bool {
        self.fixes.is_empty()
    }
}

impl Display for Findings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        writeln!(
            f,
            "{}\n\n{}",
            self.lines.join("\n"),
            if self.is_clean() {
                "Nothing to fix."
            } else {
                "To fix:"
            }
        )?;
        self.fixes.iter().try_for_each(|fix| writeln!(f, "- {fix}"))
    }
}

pub async fn examine(options: &Options) -> Findings {
    let mut findings = Findings::default();
    let devices = hardware(options, &mut findings).await;
    links(&devices, &mut findings);
    let gpus: Vec<&Device> = devices
        .iter()
        .filter(|device| device.is_shareable())
        .collect();
    if !gpus.is_empty() {
        let clique = node_clique(&devices);
        nvidia_programs(&options.node, &clique, &mut findings);
        nvidia_cdi(&options.node, &gpus, &mut findings);
    }
    if devices.iter().any(|device| device.vendor == Vendor::Intel) {
        gaudi_runtime(&options.node, &mut findings);
    }
    kubelet(&options.node, &devices, &mut findings).await;
    findings
}

async fn hardware(options: &Options, findings: &mut Findings) -> Vec<Device> {
    let (mut reports, mut inventory) = (
        monitor::start(&options.node),
        Inventory::new(options.health.clone()),
    );
    // Events reach only those who were listening, so past faults come from the agent's record.
    let mut health: HealthRecord = store::Store::new(&options.node.host.state_dir)
        .read("health.json")
        .unwrap_or_default();
    health.booted(super::state::boot_id(&options.node));
    while !inventory.is_settled() {
        inventory.take(
            timeout(timers::DOCTOR_POLL.get(), reports.recv())
                .await
                .ok()
                .flatten(),
            &mut health,
        );
    }
    for (vendor, version) in &inventory.versions {
        let root = if *vendor == Vendor::Nvidia {
            options.node.host.driver()
        } else {
            options.node.host.root()
        };
        findings.found(
            "Driver",
            format!("{vendor} {version}, under {}", root.on_host.display()),
        );
    }
    for problem in inventory.problems.values() {
        findings.fix(format!("Repair the driver: {problem}."));
    }
    let devices = inventory.devices();
    for device in &devices {
        let numa = device
            .position
            .numa
            .map_or_else(|| "no NUMA node".into(), |node| format!("NUMA {node}"));
        let topic = format!(
            "{} {}",
            if device.vendor == Vendor::Nvidia {
                "GPU"
            } else {
                "Gaudi"
            },
            device.index
        );
        if device.is_identified() {
            findings.found(
                &topic,
                format!(
                    "{}, {} MiB, {}, {numa}, {}",
                    device.product, device.memory_mib, device.position.pci, device.id
                ),
            );
        } else {
            findings.found(&topic, "does not answer");
        }
        if let Some(fault) = health.fault(&device.id) {
            findings.fix(format!("{topic} is unhealthy: {}.", fault.message));
        }
        if device.mig {
            findings.fix(format!(
                "{topic} is in MIG mode and will not be offered: nvidia-smi -i {} -mig 0.",
                device.index
            ));
        }
    }
    if devices.is_empty() {
        findings.found("Devices", "none");
        findings.fix("No GPU or Gaudi card was found. Install the driver, or pass --driver-root or --host-root.");
    }
    devices
}

fn links(devices: &[Device], findings: &mut Findings) {
    for vendor in monitor::VENDORS {
        let own: Vec<&Device> = devices
            .iter()
            .filter(|device| device.vendor == vendor && device.is_identified())
            .collect();
        let matrix = topology::matrix(
            &own.iter()
                .map(|device| &device.position)
                .collect::<Vec<_>>(),
        );
        for (row, device) in own.iter().enumerate().filter(|_| own.len() > 1) {
            let cells = matrix[row].iter().enumerate().map(|(column, pair)| {
                match (pair.links, vendor, pair.path) {
                    _ if column == row => "-".into(),
                    (links @ 1.., Vendor::Nvidia, _) => format!("NV{links}"),
                    (2.., ..) => "pair".into(),
                    (1, ..) => "quad".into(),
                    (.., Path::SameBoard) => "board".into(),
                    (.., Path::OneSwitch | Path::SeveralSwitches) => "switch".into(),
                    (.., Path::HostBridge) => "bridge".into(),
                    (.., Path::SameCpu) => "cpu".into(),
                    (.., Path::AcrossCpus) => "far".into(),
                }
            });
            let cells: Vec<_> = cells.map(|cell: String| format!("{cell:<7}")).collect();
            findings.found(
                if row == 0 { "Links" } else { "" },
                format!("{:<3}{}", device.index, cells.concat().trim_end()),
            );
        }
    }
}

fn nvidia_programs(options: &NodeOptions, clique: &Clique, findings: &mut Findings) {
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
    let config = TOOLKIT_CONFIGS.into_iter().find_map(|path| {
        Some((
            path,
            std::fs::read_to_string(options.host.root().resolve(path)).ok()?,
        ))
    });
    let Some((path, text)) = config else {
        return findings.found("Toolkit", "no configuration of NVIDIA's container toolkit");
    };
    let ignores = ignores_channel_requests(&text);
    findings.found(
        "Toolkit",
        format!(
            "{path}: {}",
            ignores.as_ref().map_or("unreadable".into(), |on| format!(
                "ignore-imex-channel-requests = {on}"
            ))
        ),
    );
    match ignores {
        Err(error) => findings.fix(format!("{path} is not valid TOML: {error}.")),
        Ok(false) if in_clique => {
            findings.fix(format!("Set features.ignore-imex-channel-requests = true in {path}, or any pod can give itself an IMEX channel."));
        }
        Ok(_) => {}
    }
}

fn ignores_channel_requests(config: &str) -> Result<bool, String> {
    let config: toml::Table = config
        .parse()
        .map_err(|error: toml::de::Error| error.message().to_owned())?;
    Ok(config
        .get("features")
        .and_then(|features| features.get("ignore-imex-channel-requests")?.as_bool())
        .unwrap_or(false))
}

fn nvidia_cdi(options: &NodeOptions, gpus: &[&Device], findings: &mut Findings) {
    let kind = &options.nvidia_cdi_kind;
    let names: BTreeSet<String> = cdi::foreign_names(options, kind);
    let defined = gpus.iter().filter(|gpu| names.contains(&gpu.id)).count();
    let toolkit = options
        .host
        .root()
        .program(Program::Toolkit.file_name())
        .is_some();
    let rest = match (defined < gpus.len(), toolkit) {
        (false, _) => "",
        (true, true) => "; nvidia-ctk can write the rest",
        (true, false) => "; nvidia-ctk is not installed",
    };
    findings.found(
        "CDI",
        format!(
            "the host's specs name {defined} of {} GPUs as {kind}{rest}",
            gpus.len()
        ),
    );
    if defined < gpus.len() && !toolkit && options.injection == Injection::Cdi {
        findings.fix("Install NVIDIA's container toolkit, so that a CDI spec can be written.");
    }
}

fn gaudi_runtime(options: &NodeOptions, findings: &mut Findings) {
    let Some(hook) = runtime::hook(options) else {
        findings.found("Gaudi hook", "not installed");
        return findings.fix("Install Intel's container runtime, or containers will not get the cards' network ports.");
    };
    findings.found("Gaudi hook", hook.display());
    if options.injection != Injection::Cdi {
        return;
    }
    let path = runtime::CONFIG;
    let config = std::fs::read_to_string(options.host.root().resolve(path)).unwrap_or_default();
    match runtime::is_in_cdi_mode(&config) {
        Ok(true) => {}
        Ok(false) => findings.fix(format!("Set mode = \"cdi\" under [habana-container-runtime] in {path}, or containers will not get the cards' network ports.")),
        Err(error) => findings.fix(format!("{path} is not valid TOML: {error}.")),
    }
}

async fn kubelet(options: &NodeOptions, devices: &[Device], findings: &mut Findings) {
    let socket = kubelet::registration_socket(options);
    let answer = match tokio::net::UnixStream::connect(&socket).await {
        Ok(_) => pod_resources::list(options)
            .await
            .map(|listing| listing.holdings.len())
            .map_err(|error| format!("{error:#}")),
        Err(error) => Err(format!("{}: {error}", socket.display())),
    };
    match answer {
        Ok(held) => findings.found(
            "Kubelet",
            format!("{} answers; allocations: {held}", socket.display()),
        ),
        Err(error) => {
            findings.found("Kubelet", error);
            findings.fix(
                "The kubelet does not answer. Start it, run this as root, or pass --kubelet-dir.",
            );
        }
    }
    // Devices that Oarlock's own agent serves are no sign of a rival.
    let mut ours = Vec::new();
    for name in pod_resources::allocatable(options)
        .await
        .unwrap_or_default()
        .into_keys()
    {
        if tokio::net::UnixStream::connect(
            kubelet::plugin_dir(options).join(registration::endpoint(&name)),
        )
        .await
        .is_ok()
        {
            ours.push(name);
        }
    }
    let rivals = rival::find(options, devices, &ours).await;
    findings.found(
        "Other plugin",
        if rivals.is_empty() {
            "none".into()
        } else {
            crate::model::list_of(rivals.values())
        },
    );
    for socket in rivals.values() {
        findings
            .fix(format!("Stop the device plugin at {socket}. Oarlock offers nothing of that vendor while it runs."));
    }
}

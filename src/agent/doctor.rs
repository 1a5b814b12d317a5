//! `oarlock doctor`: what the agent would find on this node, and what to fix. It changes nothing.

use std::fs::DirEntry;
use std::path::PathBuf;

use k8s_openapi::jiff::Timestamp;
use tokio::time::timeout;

use super::devices::health::HealthRecord;
use super::devices::inventory::Inventory;
use super::devices::monitor;
use super::injection::{self, cdi, runtime};
use super::kubelet::{self, pod_resources, rival};
use super::orders::Orders;
use super::plugin::registration;
use super::store;
use crate::api::node_devices::Vendor;
use crate::model::topology::{self, Path};
use crate::timers;
use crate::vendors::injection::{CdiSource, ContainerRuntime, Method};
use crate::vendors::options::{HealthOptions, NodeOptions};
use crate::vendors::{self, Device, Findings};

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    node: NodeOptions,
    #[command(flatten)]
    health: HealthOptions,
}

pub async fn examine(options: &Options) -> Findings {
    let mut findings = Findings::default();
    driver_users(&options.node, &mut findings);
    let spec = store::Store::new(&options.node.host.state_dir).read("spec.json");
    if let Some(pause) = Orders::stored(spec.unwrap_or_default(), Timestamp::now()).pause() {
        findings.found("Paused", &pause.cause);
        findings.fix("Run this again after the pause. Until then it leaves the driver alone too.");
        return findings;
    }
    let devices = hardware(options, &mut findings).await;
    links(&devices, &mut findings);
    let runtime = runtime::ask(&options.node).await;
    findings.found(
        "Runtime",
        runtime.as_ref().map_or_else(
            || "no containerd has described itself".into(),
            |runtime| {
                format!(
                    "containerd, with the default runtime {} and CDI {}",
                    runtime.default.name,
                    if runtime.has_cdi { "on" } else { "off" }
                )
            },
        ),
    );
    for vendor in Vendor::ALL {
        let own: Vec<Device> = devices
            .iter()
            .filter(|device| device.vendor == vendor && device.is_identified())
            .cloned()
            .collect();
        if !own.is_empty() {
            vendors::of(vendor).examine(&options.node, &own, runtime.as_ref(), &mut findings);
            injection(&options.node, &own, vendor, runtime.as_ref(), &mut findings);
        }
    }
    for problem in cdi::unreadable(&options.node) {
        findings.fix(format!("The CDI spec {problem}."));
    }
    kubelet(&options.node, &devices, &mut findings).await;
    findings
}

/// Each of them would make a reset or an unload fail. This runs before the doctor opens a driver itself.
fn driver_users(options: &NodeOptions, findings: &mut Findings) {
    let entries = |folder: PathBuf| std::fs::read_dir(folder).into_iter().flatten().flatten();
    let is_device = |file: DirEntry| {
        let target = std::fs::read_link(file.path()).unwrap_or_default();
        let mut prefixes = Vendor::ALL
            .into_iter()
            .map(|vendor| vendors::of(vendor).node_prefix());
        prefixes.any(|prefix| target.to_string_lossy().contains(prefix))
    };
    let users = entries(options.host.root().resolve("/proc")).filter_map(|process| {
        let pid: u32 = process.file_name().to_str()?.parse().ok()?;
        entries(process.path().join("fd"))
            .any(is_device)
            .then_some(())?;
        let name = std::fs::read_to_string(process.path().join("comm")).ok()?;
        Some(format!("{} ({pid})", name.trim().escape_debug()))
    });
    let users: Vec<_> = users.collect();
    findings.found(
        "Driver users",
        if users.is_empty() {
            "none".into()
        } else {
            crate::model::list_of(users)
        },
    );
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
        let root = vendors::of(*vendor).driver_root(&options.node);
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
        let topic = format!("{} {}", vendors::of(device.vendor).noun(), device.index);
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
            findings.found(&topic, "in MIG mode, so only its instances are offered");
        }
    }
    if devices.is_empty() {
        findings.found("Devices", "none");
        findings.fix("No GPU or Gaudi card was found. Install the driver, or pass --driver-root or --host-root.");
    }
    devices
}

fn links(devices: &[Device], findings: &mut Findings) {
    for vendor in Vendor::ALL {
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
                match (pair.links, pair.path) {
                    _ if column == row => "-".into(),
                    (links @ 1.., _) => vendors::of(vendor).link_name(links),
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

/// What the agent would do, short of having a spec written.
fn injection(
    options: &NodeOptions,
    devices: &[Device],
    vendor: Vendor,
    runtime: Option<&ContainerRuntime>,
    findings: &mut Findings,
) {
    let (backend, root) = (vendors::of(vendor), options.host.root());
    let names = cdi::foreign_names(options, backend);
    let mut named = devices.iter().filter_map(|device| names.get(&device.id));
    let (defined, noun) = (named.clone().count(), backend.noun());
    findings.found(
        "CDI",
        format!(
            "the host's specs name {defined} of {} {noun}s as {}",
            devices.len(),
            backend.cdi_kind(options)
        ),
    );
    let methods = match injection::methods(options, vendor, runtime) {
        Ok(methods) => methods,
        Err(why) => {
            findings.found("Injection", format!("none for a {noun}"));
            return findings.fix(format!("The node will not be ready: {why}."));
        }
    };
    let listed: Vec<_> = methods.iter().map(Method::to_string).collect();
    findings.found(
        "Injection",
        format!("{} for a {noun}", listed.join(", or else ")),
    );
    if !methods.contains(&Method::Cdi) {
        return;
    }
    if runtime.is_some_and(|runtime| !runtime.has_cdi) {
        findings.fix("Set enable_cdi in containerd, or containers will not get their devices.");
    }
    if let Some(why) = named.find_map(|state| state.as_ref().err()) {
        findings.fix(format!("No container can start with CDI: {why}."));
    }
    if let CdiSource::Program(call) | CdiSource::Unprepared { call, .. } =
        backend.cdi_source(options, &[], "".as_ref())
        && defined < devices.len()
        && root.program(call.program.file_name()).is_none()
    {
        findings.fix(format!(
            "Install {}, so that a CDI spec can be written.",
            call.program.file_name()
        ));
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
            format!(
                "{} answers, and {} lists {held} allocations",
                socket.display(),
                kubelet::pod_resources_socket(options).display()
            ),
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

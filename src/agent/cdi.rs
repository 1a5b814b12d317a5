//! Keeps the CDI names that Oarlock hands out resolvable. A device is offered only while its name is.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Agent;
use super::devices::Device;
use super::devices::gaudi::runtime;
use super::options::{Injection, NodeOptions};
use super::state::{Owner, State};
use super::store::write_atomically;
use crate::api::node_devices::Vendor;
use crate::host::Root;
use crate::keeper::protocol::{Call, Program};
use crate::timers;

pub const GAUDI_KIND: &str = "intel.com/gaudi";
const NVIDIA_FILE: &str = "oarlock-nvidia.json";
const GAUDI_FILE: &str = "oarlock-gaudi.json";

#[derive(Clone, Default, PartialEq)]
pub struct CdiNames {
    pub required: bool,
    /// The devices whose CDI names have been checked, with what is wrong.
    pub checked: BTreeMap<String, Option<String>>,
}

/// A spec's kind and names. The rest of it is the runtime's business.
#[derive(Deserialize)]
struct Names {
    kind: String,
    devices: Vec<Named>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

fn names_in(file: &Path, kind: &str) -> BTreeSet<String> {
    let spec = std::fs::read(file)
        .ok()
        .and_then(|bytes| match file.extension()?.to_str()? {
            "json" => serde_json::from_slice::<Names>(&bytes).ok(),
            "yaml" => serde_saphyr::from_slice::<Names>(&bytes).ok(),
            _ => None,
        });
    spec.filter(|spec| spec.kind == kind)
        .into_iter()
        .flat_map(|spec| spec.devices)
        .map(|device| device.name)
        .collect()
}

/// The names of this kind that specs other than Oarlock's define.
pub fn foreign_names(options: &NodeOptions, kind: &str) -> BTreeSet<String> {
    let folders = [
        options.host.root().resolve("/etc/cdi"),
        options.cdi_dir.clone(),
    ];
    let files = folders
        .iter()
        .filter_map(|folder| std::fs::read_dir(folder).ok())
        .flatten()
        .flatten();
    files
        .filter(|file| file.file_name() != NVIDIA_FILE && file.file_name() != GAUDI_FILE)
        .flat_map(|file| names_in(&file.path(), kind))
        .collect()
}

fn kind<'a>(options: &'a NodeOptions, device: &Device) -> &'a str {
    if device.vendor == Vendor::Nvidia {
        &options.nvidia_cdi_kind
    } else {
        GAUDI_KIND
    }
}

/// The devices whose names must resolve: all under CDI injection, and otherwise those given out under it earlier.
pub fn needing_names(state: &State, injection: Injection) -> Vec<Device> {
    let needs = |device: &&Device| {
        injection == Injection::Cdi
            || state
                .allocations
                .ledger
                .on(&device.id)
                .any(|holding| holding.cdi)
    };
    state
        .hardware
        .devices
        .iter()
        .filter(|device| device.is_identified() && !device.mig)
        .filter(needs)
        .cloned()
        .collect()
}

pub async fn run(agent: Arc<Agent>, own: Owner<CdiNames>) {
    let options = &agent.options.node;
    agent.state.until(|state| state.hardware.discovered).await;
    // A spec from before this start may describe another driver's libraries.
    let mut generated = false;
    loop {
        let devices = needing_names(&agent.state.read(), options.injection);
        let (gpus, cards): (Vec<&Device>, Vec<&Device>) = devices
            .iter()
            .partition(|device| device.vendor == Vendor::Nvidia);
        let results = [
            (nvidia(&agent, &gpus, &mut generated).await, gpus),
            (gaudi(options, &cards), cards),
        ];
        let outcome = |(result, devices): &(anyhow::Result<()>, Vec<&Device>)| {
            let problem = result.as_ref().err().map(|error| format!("{error:#}"));
            let own = |device: &Device| {
                problem
                    .clone()
                    .filter(|_| !foreign_names(options, kind(options, device)).contains(&device.id))
            };
            devices
                .iter()
                .map(|device| (device.id.clone(), own(device)))
                .collect::<Vec<_>>()
        };
        let checked: BTreeMap<_, _> = results.iter().flat_map(outcome).collect();
        let pause = if checked.values().any(Option::is_some) {
            timers::CDI_RETRY.get()
        } else {
            timers::CDI_RECHECK.get()
        };
        own.edit(|names| names.checked = checked);
        _ = tokio::time::timeout(
            pause,
            agent
                .state
                .until(|state| needing_names(state, options.injection) != devices),
        )
        .await;
    }
}

/// Two specs that define one name make it unresolvable, so Oarlock's has only the names that no other has.
fn undefined<'a>(
    options: &NodeOptions,
    kind: &str,
    devices: &[&'a Device],
    file: &Path,
) -> anyhow::Result<Vec<&'a Device>> {
    let foreign = if devices.is_empty() {
        BTreeSet::new()
    } else {
        foreign_names(options, kind)
    };
    let missing: Vec<_> = devices
        .iter()
        .copied()
        .filter(|device| !foreign.contains(&device.id))
        .collect();
    if missing.is_empty() && !devices.is_empty() && file.exists() {
        std::fs::remove_file(file).with_context(|| format!("cannot remove {}", file.display()))?;
    }
    Ok(missing)
}

async fn nvidia(agent: &Agent, gpus: &[&Device], generated: &mut bool) -> anyhow::Result<()> {
    let options = &agent.options.node;
    let (kind, file) = (&options.nvidia_cdi_kind, options.cdi_dir.join(NVIDIA_FILE));
    let missing: BTreeSet<String> = undefined(options, kind, gpus, &file)?
        .into_iter()
        .map(|gpu| gpu.id.clone())
        .collect();
    if missing.is_empty() || (*generated && names_in(&file, kind) == missing) {
        return Ok(());
    }
    let spec = generate(agent, &missing)
        .await
        .with_context(|| format!("no CDI spec defines {kind} by UUID, and none could be written"));
    match spec {
        // One lost GPU can make the toolkit fail, while the names of the others still resolve.
        Err(_) if missing.is_subset(&names_in(&file, kind)) => return Ok(()),
        spec => write_atomically(&file, &serde_json::to_vec_pretty(&spec?)?)?,
    }
    *generated = true;
    Ok(())
}

async fn generate(agent: &Agent, names: &BTreeSet<String>) -> anyhow::Result<Value> {
    let options = &agent.options.node;
    let draft: PathBuf = options.host.state_dir.join("nvidia-cdi.json");
    let mut call = Call::new(
        Program::Toolkit,
        &[
            "cdi",
            "generate",
            "--format=json",
            "--device-name-strategy=uuid",
        ],
    );
    call.args.push(format!(
        "--driver-root={}",
        options.host.driver().on_host.display()
    ));
    call.args.push(format!("--output={}", draft.display()));
    call.timeout_seconds = 60;
    let output = agent.keeper.run(call).await?;
    ensure!(
        output.success,
        "nvidia-ctk failed: {}",
        output.text.lines().last().unwrap_or_default()
    );
    let mut spec: serde_json::Map<String, Value> =
        serde_json::from_slice(&std::fs::read(&draft)?).context("nvidia-ctk's output")?;
    _ = std::fs::remove_file(draft);
    let devices = spec
        .get_mut("devices")
        .and_then(Value::as_array_mut)
        .context("nvidia-ctk listed no devices")?;
    devices.retain(|device| {
        device["name"]
            .as_str()
            .is_some_and(|name| names.contains(name))
    });
    ensure!(
        devices.len() == names.len(),
        "nvidia-ctk listed {} of the {} GPUs",
        devices.len(),
        names.len()
    );
    spec.insert("kind".into(), json!(options.nvidia_cdi_kind));
    Ok(spec.into())
}

fn gaudi(options: &NodeOptions, cards: &[&Device]) -> anyhow::Result<()> {
    let (root, file) = (options.host.root(), options.cdi_dir.join(GAUDI_FILE));
    let cards = undefined(options, GAUDI_KIND, cards, &file)?;
    if cards.is_empty() {
        return Ok(());
    }
    let device = |card: &&Device| {
        let nodes: Vec<_> = gaudi_nodes(card, &root)
            .into_iter()
            .map(|path| json!({"path": path, "permissions": "rw"}))
            .collect();
        json!({"name": card.id, "containerEdits": {"deviceNodes": nodes}})
    };
    let hook = runtime::hook(options).map(|path| {
        json!({
            "hookName": "createRuntime",
            "path": path,
            "args": ["habana-container-hook", "createRuntime"],
            "env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
        })
    });
    let network = runtime::network_file(&root)
        .map(|path| json!({"hostPath": path, "containerPath": path, "options": ["bind", "ro"]}));
    let spec = serde_json::to_vec_pretty(&json!({
        "cdiVersion": "0.5.0",
        "kind": GAUDI_KIND,
        "devices": cards.iter().map(device).collect::<Vec<_>>(),
        "containerEdits": {
            "hooks": Vec::from_iter(hook),
            "mounts": Vec::from_iter(network),
        },
    }))?;
    if std::fs::read(&file).is_ok_and(|current| current == spec) {
        Ok(())
    } else {
        write_atomically(&file, &spec)
    }
}

pub fn gaudi_nodes(card: &Device, root: &Root) -> Vec<String> {
    let verbs = card
        .uverbs
        .as_ref()
        .map(|entry| format!("/dev/infiniband/{entry}"))
        .filter(|path| root.has(path));
    [
        format!("/dev/accel/accel{}", card.minor),
        format!("/dev/accel/accel_controlD{}", card.minor),
    ]
    .into_iter()
    .chain(verbs)
    .collect()
}

//! Keeps the CDI names that Oarlock hands out resolvable.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::agent::Agent;
use crate::agent::store::remove;
use crate::agent::store::write_atomically;
use crate::keeper::protocol::{Call, Keeper};
use crate::vendors::injection::CdiSource;
use crate::vendors::options::NodeOptions;
use crate::vendors::{Backend, Device};

/// In the state folder, where a vendor's tool writes its spec.
const DRAFT: &str = "cdi-draft.json";

/// What Oarlock reads of a spec. The rest of it is the runtime's business.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    kind: String,
    devices: Vec<Named>,
    container_edits: Option<CommonEdits>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

#[derive(Deserialize)]
struct CommonEdits {
    mounts: Option<Vec<Mount>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mount {
    host_path: PathBuf,
}

/// Each name, with the reason if no container can start with it.
pub type Names = BTreeMap<String, Result<(), String>>;

/// `None` for a file that the runtime would not take for a spec either.
fn read(file: &Path) -> Option<anyhow::Result<Spec>> {
    let parse: fn(&[u8]) -> anyhow::Result<Spec> = match file.extension()?.to_str()? {
        "json" => |bytes| Ok(serde_json::from_slice(bytes)?),
        "yaml" => |bytes| {
            serde_saphyr::from_slice(bytes).map_err(|error| anyhow!("{}", error.without_snippet()))
        },
        _ => return None,
    };
    Some(
        std::fs::read(file)
            .map_err(Into::into)
            .and_then(|bytes| parse(&bytes)),
    )
}

/// As in the runtime, a later folder's names win.
fn files(options: &NodeOptions) -> impl Iterator<Item = PathBuf> {
    let folders = [
        options.host.root().resolve("/etc/cdi"),
        options.cdi_dir.clone(),
    ];
    let entries = folders
        .into_iter()
        .filter_map(|folder| std::fs::read_dir(folder).ok());
    entries.flatten().flatten().map(|entry| entry.path())
}

/// What is wrong with each spec that cannot be read. Such a one defines no name.
pub fn unreadable(options: &NodeOptions) -> impl Iterator<Item = String> {
    files(options).filter_map(|file| {
        let error = read(&file)?.err()?;
        Some(format!("{} cannot be read: {error}", file.display()))
    })
}

pub fn names_in(options: &NodeOptions, file: &Path, kind: &str) -> Names {
    let Some(spec) = read(file)
        .and_then(Result::ok)
        .filter(|spec| spec.kind == kind)
    else {
        return Names::new();
    };
    // A spec names each library by its version, so it does not outlast an upgrade of the driver.
    let root = options.host.root();
    let mounts = spec.container_edits.and_then(|edits| edits.mounts);
    let missing = mounts
        .into_iter()
        .flatten()
        .find(|mount| !root.has(&mount.host_path));
    let state = missing.map_or(Ok(()), |mount| {
        Err(format!(
            "the CDI spec {} mounts {}, which does not exist: generate that spec again, or delete it",
            file.file_name().unwrap_or_default().display(),
            mount.host_path.display()
        ))
    });
    let names = spec.devices.into_iter();
    names.map(|device| (device.name, state.clone())).collect()
}

/// The names that specs other than Oarlock's define.
pub fn foreign_names(options: &NodeOptions, backend: &dyn Backend) -> Names {
    files(options)
        .filter(|file| !file.ends_with(backend.cdi_file()))
        .flat_map(|file| names_in(options, &file, backend.cdi_kind(options)))
        .collect()
}

/// Oarlock's own spec for one vendor.
#[derive(Default)]
pub struct OwnSpec {
    /// One from before this start may describe another driver.
    is_fresh: bool,
}

impl OwnSpec {
    /// Writes the spec for the devices that no other names, since two specs with one name make it unresolvable.
    pub async fn keep(
        &mut self,
        agent: &Agent,
        backend: &dyn Backend,
        devices: &[&Device],
    ) -> anyhow::Result<()> {
        let options = &agent.options.node;
        let (kind, file) = (
            backend.cdi_kind(options),
            options.cdi_dir.join(backend.cdi_file()),
        );
        if devices.is_empty() {
            return remove(&file);
        }
        let wanted: BTreeSet<String> = devices.iter().map(|device| device.id.clone()).collect();
        let draft = options.host.state_dir.join(DRAFT);
        let source = || backend.cdi_source(options, devices, &draft);
        self.is_fresh &= !matches!(source(), CdiSource::Unprepared { .. });
        let spec = match prepare(&agent.keeper, source).await? {
            Prepared::Spec(spec) => spec,
            Prepared::Program(call) => {
                let mut working = names_in(options, &file, kind);
                working.retain(|_, state| state.is_ok());
                if self.is_fresh && working.keys().eq(&wanted) {
                    return Ok(());
                }
                match generate(&agent.keeper, call, &draft, kind, &wanted).await {
                    // One lost GPU can make the program fail, while the names of the others still resolve.
                    Err(_) if wanted.iter().all(|name| working.contains_key(name)) => return Ok(()),
                    spec => spec.with_context(|| {
                        format!("no CDI spec defines {kind} by UUID, and none could be written")
                    })?,
                }
            }
        };
        write(&file, &spec)?;
        self.is_fresh = true;
        Ok(())
    }
}

pub fn write(file: &Path, spec: &Value) -> anyhow::Result<()> {
    let bytes = serde_json::to_vec_pretty(spec)?;
    if !std::fs::read(file).is_ok_and(|current| current == bytes) {
        write_atomically(file, &bytes)?;
    }
    Ok(())
}

enum Prepared {
    Spec(Value),
    Program(Call),
}

/// Makes what the vendor's tool would otherwise leave out.
async fn prepare(keeper: &Keeper, source: impl Fn() -> CdiSource) -> anyhow::Result<Prepared> {
    let mut said = String::new();
    if let CdiSource::Unprepared { call, .. } = source() {
        said = keeper.run(call).await?.text;
    }
    match source() {
        CdiSource::Unprepared { missing, .. } => bail!(
            "{missing} is missing, and could not be made: {}",
            said.lines().last().unwrap_or_default()
        ),
        CdiSource::Spec(spec) => Ok(Prepared::Spec(spec)),
        CdiSource::Program(call) => Ok(Prepared::Program(call)),
    }
}

/// The vendor's spec, for whichever devices there are now.
pub async fn toolkits_spec(
    agent: &Agent,
    backend: &dyn Backend,
) -> anyhow::Result<Map<String, Value>> {
    let options = &agent.options.node;
    let draft = options.host.state_dir.join(DRAFT);
    match prepare(&agent.keeper, || backend.cdi_source(options, &[], &draft)).await? {
        Prepared::Spec(spec) => Ok(serde_json::from_value(spec)?),
        Prepared::Program(call) => run(&agent.keeper, call, &draft).await,
    }
}

async fn run(keeper: &Keeper, call: Call, draft: &Path) -> anyhow::Result<Map<String, Value>> {
    let program = call.program.file_name();
    let output = keeper.run(call).await?;
    ensure!(
        output.success,
        "{program} failed: {}",
        output.text.lines().last().unwrap_or_default()
    );
    let spec = serde_json::from_slice(&std::fs::read(draft)?);
    _ = std::fs::remove_file(draft);
    spec.with_context(|| format!("{program}'s output"))
}

async fn generate(
    keeper: &Keeper,
    call: Call,
    draft: &Path,
    kind: &str,
    names: &BTreeSet<String>,
) -> anyhow::Result<Value> {
    let program = call.program.file_name();
    let mut spec = run(keeper, call, draft).await?;
    let devices = spec
        .get_mut("devices")
        .and_then(Value::as_array_mut)
        .with_context(|| format!("{program} listed no devices"))?;
    devices.retain(|device| {
        device["name"]
            .as_str()
            .is_some_and(|name| names.contains(name))
    });
    ensure!(
        devices.len() == names.len(),
        "{program} listed {} of the {} devices",
        devices.len(),
        names.len()
    );
    spec.insert("kind".into(), json!(kind));
    Ok(spec.into())
}

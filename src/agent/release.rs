//! `oarlock release`: undoes what an agent left on its node, from its state files alone.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, ensure};

use super::ledger::Ledger;
use super::mig::reshape;
use super::sharing::GpuRecord;
use super::sharing::mps::Folders;
use super::store::Store;
use crate::api::node_devices::{FabricSpec, NodeDevicesSpec, Vendor};
use crate::keeper::protocol;
use crate::vendors::options::NodeOptions;
use crate::vendors::{self, Device};

pub fn run(options: &NodeOptions) -> anyhow::Result<()> {
    let state_dir = &options.host.state_dir;
    let keeper = std::os::unix::net::UnixStream::connect(protocol::socket(state_dir));
    ensure!(
        keeper.is_err(),
        "this node's keeper is still running, with its daemons: stop it first"
    );
    let store = Store::new(state_dir);
    let mut gpus: BTreeMap<String, GpuRecord> = store
        .read("gpus.json")
        .context("cannot read the agent's gpus.json")?;
    let ledger: Ledger = store.read("ledger.json").unwrap_or_default();
    let spec: Option<NodeDevicesSpec> = store.read("spec.json").unwrap_or_default();
    let has_mig_manager = spec.is_some_and(|own| own.mig_manager);
    let driver = vendors::of(Vendor::Nvidia)
        .load(options)
        .and_then(|driver| driver.ok_or("NVIDIA's driver is not installed".into()));
    let release = |gpu: &str, record: &GpuRecord| {
        if let Some(mode) = record.original_mode {
            driver
                .as_ref()
                .map_err(|why| anyhow!("{why}"))?
                .compute_mode(gpu, Some(mode))?;
            tracing::info!("{gpu}: its compute mode is {mode} again");
        }
        // An instance that a container holds and does not use at this moment could be destroyed.
        let is_ours = record.enabled_mig && !has_mig_manager;
        if is_ours && ledger.is_held(gpu) {
            tracing::warn!(
                "{gpu}: it is still in MIG mode, since pods held its instances; nvidia-smi -mig 0 ends that once they have gone"
            );
        } else if is_ours {
            let driver = driver.as_ref().map_err(|why| anyhow!("{why}"))?;
            // The mode of a GPU that needs a reset, or that still runs a pod, is the admin's to change.
            if let Some(Err(error)) = driver.mig().map(|mig| reshape::turn_off(mig, gpu)) {
                tracing::warn!("{gpu}: it is still in MIG mode: {error:#}");
            }
        }
        Folders::of(state_dir, gpu).remove()
    };
    gpus.retain(|gpu, record| {
        release(gpu, record)
            .inspect_err(|error| tracing::error!("{gpu}: {error:#}"))
            .is_err()
    });
    super::fabric::Files::new(state_dir).remove();
    store.save("gpus.json", &gpus)?;
    store.save("fabric.json", &None::<FabricSpec>)?;
    store.save("paused.json", &Vec::<Device>::new())?;
    store.save("spec.json", &None::<NodeDevicesSpec>)?;
    ensure!(
        gpus.is_empty(),
        "{} could not be put back; run this again once they answer",
        crate::model::list_of(gpus.keys())
    );
    Ok(())
}

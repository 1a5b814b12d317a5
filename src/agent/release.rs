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

/// Without such a file, nothing tells who else depends on a GPU's MIG instances.
fn needed_for_mig<'a, T>(name: &str, read: &'a anyhow::Result<T>) -> anyhow::Result<&'a T> {
    read.as_ref().map_err(|error| {
        anyhow!(
            "it is still in MIG mode, since the agent's {name} cannot be read ({error:#}); delete that file once no pod uses the GPU"
        )
    })
}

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
    let ledger = store.read::<Ledger>("ledger.json");
    let spec = store.read::<Option<NodeDevicesSpec>>("spec.json");
    if matches!(&spec, Ok(Some(own)) if own.mig_manager) {
        // The mode is the manager's from now on, also for a later run that has no spec.
        for record in gpus.values_mut() {
            record.enabled_mig = false;
        }
    }
    // The driver would let an instance be destroyed that a container holds and does not use at this moment.
    let may_turn_mig_off = |gpu: &str| {
        needed_for_mig("spec.json", &spec)?;
        let is_held = needed_for_mig("ledger.json", &ledger)?.is_held(gpu);
        if is_held {
            tracing::warn!(
                "{gpu}: it is still in MIG mode, since pods held its instances; nvidia-smi -mig 0 ends that once they have gone"
            );
        }
        anyhow::Ok(!is_held)
    };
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
        if record.enabled_mig && may_turn_mig_off(gpu)? {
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
    // An unreadable spec must stop the next run too.
    if spec.is_ok() || gpus.is_empty() {
        store.save("spec.json", &None::<NodeDevicesSpec>)?;
    }
    ensure!(
        gpus.is_empty(),
        "{} could not be put back; remove the causes above, and run this again",
        crate::model::list_of(gpus.keys())
    );
    Ok(())
}

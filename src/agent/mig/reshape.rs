//! The driver's calls that change a GPU's mode and instances. Each function looks before it acts, so it can be repeated
//! after a crash. All of them block.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};

use crate::api::mig::{Slot, describe};
use crate::model::mig::layout::{are_alike, in_the_way, lay_out};
use crate::vendors::mig::{Mig, Survey};

#[derive(Debug, thiserror::Error)]
#[error(
    "its MIG mode changes only with a reset: run oarlock pause, stop all else that has the GPU open, and run nvidia-smi --gpu-reset, or else reboot"
)]
pub struct NeedsReset;

pub fn set_mode(mig: &dyn Mig, gpu: &str, is_enabled: bool) -> anyhow::Result<()> {
    let before = mig.survey(gpu)?;
    if before.is_enabled == is_enabled && !before.is_pending {
        return Ok(());
    }
    let (outcome, after) = (mig.set_mode(gpu, is_enabled), mig.survey(gpu)?);
    match (after.is_enabled == is_enabled, after.is_pending) {
        (true, false) => Ok(()),
        (false, true) => Err(NeedsReset.into()),
        _ => {
            outcome.context("cannot set the MIG mode")?;
            bail!("the driver has not changed the MIG mode")
        }
    }
}

/// None is destroyed if a process runs on one of them.
fn destroy_all(mig: &dyn Mig, gpu: &str, survey: &Survey, slots: &[Slot]) -> anyhow::Result<()> {
    let name = |slot| describe(&survey.profiles, slot);
    for instance in survey
        .instances
        .iter()
        .filter(|own| slots.contains(&own.slot))
    {
        ensure!(
            !instance.is_busy,
            "a process runs on the instance {}",
            name(instance.slot)
        );
    }
    for &slot in slots {
        let destroyed = mig.destroy(gpu, slot);
        destroyed.with_context(|| format!("cannot destroy the instance {}", name(slot)))?;
    }
    Ok(())
}

/// Cuts one instance, in place of any that are in its way and are not `held`.
pub fn cut(mig: &dyn Mig, gpu: &str, slot: Slot, held: &[Slot]) -> anyhow::Result<()> {
    let survey = mig.survey(gpu)?;
    if survey.device(slot).is_some() {
        return Ok(());
    }
    // An instance that lacks its device is in its own way.
    let obstacles = in_the_way(&survey.profiles, &survey.slots(), slot);
    let make = || {
        if let Some(other) = obstacles
            .iter()
            .find(|own| **own != slot && held.contains(own))
        {
            bail!(
                "a pod holds the instance {}",
                describe(&survey.profiles, *other)
            );
        }
        destroy_all(mig, gpu, &survey, &obstacles)?;
        Ok(mig.cut(gpu, slot)?)
    };
    make().with_context(|| format!("cannot cut {}", describe(&survey.profiles, slot)))
}

/// Leaves the GPU with just these instances.
fn replace(mig: &dyn Mig, gpu: &str, slots: &[Slot]) -> anyhow::Result<()> {
    let survey = mig.survey(gpu)?;
    let mut others = survey.slots();
    others.retain(|slot| !slots.contains(slot));
    destroy_all(mig, gpu, &survey, &others)?;
    slots.iter().try_for_each(|slot| cut(mig, gpu, *slot, &[]))
}

/// Gives the GPU this layout, or else the instances that it had. One that it has already stays where it is.
pub fn apply(
    mig: &dyn Mig,
    gpu: &str,
    counts: &BTreeMap<String, u32>,
) -> anyhow::Result<Vec<Slot>> {
    let survey = mig.survey(gpu)?;
    let (before, mut slots) = (
        survey.slots(),
        lay_out(&survey.profiles, counts).map_err(anyhow::Error::msg)?,
    );
    if are_alike(&slots, &before) {
        slots.clone_from(&before);
    }
    let applied = replace(mig, gpu, &slots);
    if applied.is_err()
        && mig.survey(gpu).is_ok_and(|now| now.slots() != before)
        && let Err(error) = replace(mig, gpu, &before)
    {
        tracing::error!("{gpu}: cannot go back to the instances that it had: {error:#}");
    }
    applied.map(|()| slots)
}

pub fn turn_off(mig: &dyn Mig, gpu: &str) -> anyhow::Result<()> {
    replace(mig, gpu, &[])?;
    set_mode(mig, gpu, false)
}

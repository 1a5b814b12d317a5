//! The steps that a GPU's task takes for MIG. Each ends with a survey, so that the state has what came of it.

use std::collections::BTreeMap;

use anyhow::Context;
use tokio::time::timeout;

use super::{Findings, reshape};
use crate::agent::sharing::Gpu;
use crate::agent::state::State;
use crate::api::mig::Slot;
use crate::model::mig::layout::{Layout, MigConfig};
use crate::timers;
use crate::vendors::mig::Mig;

impl Gpu {
    async fn with_mig<T: Send + 'static>(
        &self,
        call: impl FnOnce(&dyn Mig, &str) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let patience = timers::MIG_CALLS.get();
        self.with_driver(patience, |driver, id| {
            call(driver.mig().context("the driver has no MIG")?, id)
        })
        .await
    }

    fn set_findings(&self, edit: impl FnOnce(&mut Findings)) {
        self.own
            .edit(|own| edit(own.findings.entry(self.id.clone()).or_default()));
    }

    pub async fn survey(&self) {
        let (described_as_enabled, held_before) = {
            let state = self.agent.state.read();
            (
                state.device(&self.id).is_some_and(|gpu| gpu.mig),
                state.held_slots(&self.id),
            )
        };
        let found = self.with_mig(|mig, id| Ok(mig.survey(id)?)).await;
        let held = self.agent.state.read().held_slots(&self.id);
        self.set_findings(|own| {
            own.described_as_enabled = described_as_enabled;
            own.problem = found.as_ref().err().map(|error| format!("{error:#}"));
            let Ok(mut survey) = found else { return };
            for instance in &mut survey.instances {
                instance.is_busy &=
                    !held_before.contains(&instance.slot) && !held.contains(&instance.slot);
            }
            if survey.profiles.is_empty() {
                survey.profiles = std::mem::take(&mut own.survey.profiles);
            }
            own.survey = survey;
        });
    }

    /// The GPU's description follows a moment later, and with it perhaps another minor number.
    async fn await_description(&self, is_enabled: bool) {
        let is_described = self.agent.state.until(|state| {
            state
                .device(&self.id)
                .is_none_or(|gpu| gpu.mig == is_enabled)
        });
        _ = timeout(timers::MIG_DESCRIPTION.get(), is_described).await;
    }

    async fn turn_mig_on(&self) -> anyhow::Result<()> {
        if !self
            .with_mig(|mig, id| Ok(mig.survey(id)?))
            .await?
            .is_enabled
        {
            self.store(|record| record.enabled_mig = true)?;
        }
        self.with_mig(|mig, id| reshape::set_mode(mig, id, true))
            .await?;
        self.await_description(true).await;
        Ok(())
    }

    /// Returns the places of a fixed layout.
    pub async fn start_mig(&self, config: &MigConfig) -> anyhow::Result<Vec<Slot>> {
        if config.layout == Layout::AsFound || self.agent.state.read().has_mig_manager() {
            return Ok(Vec::new());
        }
        let start = async {
            self.turn_mig_on().await?;
            match config.layout.clone() {
                Layout::Fixed(counts) => {
                    self.with_mig(move |mig, id| reshape::apply(mig, id, &counts))
                        .await
                }
                Layout::AsFound | Layout::OnDemand => Ok(Vec::new()),
            }
        };
        let slots = start.await;
        self.survey().await;
        slots
    }

    /// The agent turns off only a mode that it has turned on.
    pub async fn stop_mig(&self) -> anyhow::Result<()> {
        if !self.agent.state.read().has_enabled_mig(&self.id) {
            return Ok(());
        }
        if !self.agent.state.read().has_mig_manager() {
            let stopped = self.with_mig(reshape::turn_off).await;
            if stopped.is_ok() {
                self.await_description(false).await;
            }
            self.survey().await;
            stopped?;
        }
        // A record that is stored late only makes the next start repeat these steps.
        _ = self.store(|record| record.enabled_mig = false);
        Ok(())
    }

    /// Cuts the instances that are needed and missing, beside those that run. False when some could not be.
    pub async fn cut_needed(&self) -> bool {
        // From here on no container is admitted on the word of the last survey.
        self.set_findings(|own| own.is_cutting = true);
        self.survey().await;
        let known = |state: &State| {
            state
                .findings(&self.id)
                .map(|own| own.survey.clone())
                .unwrap_or_default()
        };
        let before = known(&self.agent.state.read());
        let mode = if before.is_enabled {
            Ok(())
        } else {
            self.turn_mig_on().await
        };
        let mode_failure = mode.err().map(|error| format!("{error:#}"));
        let (mut uncut, needed) = (
            BTreeMap::new(),
            self.agent.state.read().needed_slots(&self.id),
        );
        let mut made = Vec::new();
        let is_due = |slot: &Slot| mode_failure.is_none() && before.device(*slot).is_none();
        for slot in needed.into_iter().filter(is_due) {
            let held = {
                let state = self.agent.state.read();
                // Its pod may have gone while the others were cut.
                state
                    .needed_slots(&self.id)
                    .contains(&slot)
                    .then(|| state.held_slots(&self.id))
            };
            let Some(held) = held else { continue };
            match self
                .with_mig(move |mig, id| reshape::cut(mig, id, slot, &held))
                .await
            {
                Ok(()) => made.push(slot),
                Err(error) => _ = uncut.insert(slot, format!("{error:#}")),
            }
        }
        self.survey().await;
        let after = known(&self.agent.state.read());
        for slot in made
            .into_iter()
            .filter(|slot| after.device(*slot).is_none())
        {
            uncut.insert(
                slot,
                "the driver does not list the instance that it has cut".into(),
            );
        }
        for why in mode_failure.iter().chain(uncut.values()) {
            tracing::warn!("{}: {why}", self.id);
        }
        let has_succeeded = mode_failure.is_none() && uncut.is_empty();
        self.set_findings(|own| {
            (own.is_cutting, own.uncut, own.mode_failure) = (false, uncut, mode_failure);
        });
        has_succeeded
    }
}

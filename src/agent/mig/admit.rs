//! Holds a container back until its instances are cut, and their CDI names lead to them.

use std::collections::BTreeSet;

use tokio::time::timeout;

use crate::agent::Agent;
use crate::agent::state::State;
use crate::api::mig::{Slot, describe};
use crate::timers;
use crate::vendors::injection::Method;

pub async fn admit(agent: &Agent, ids: &BTreeSet<String>) -> anyhow::Result<()> {
    let obstacle = |state: &State| ids.iter().find_map(|id| state.why_not_cut(id));
    let is_ready = agent.state.until(|state| obstacle(state).is_none());
    if timeout(timers::SHARE_ADMIT_DEADLINE.get(), is_ready)
        .await
        .is_ok()
    {
        return Ok(());
    }
    obstacle(&agent.state.read()).map_or(Ok(()), |why| Err(anyhow::Error::msg(why)))
}

impl State {
    fn why_not_cut(&self, id: &str) -> Option<String> {
        let (gpu, slot) = Slot::in_id(id)?;
        let Some(findings) = self.findings(gpu) else {
            return Some(format!(
                "waiting for the driver to tell the instances of {gpu}"
            ));
        };
        let name = || describe(&findings.survey.profiles, slot);
        let Some(device) = findings
            .survey
            .device(slot)
            .filter(|_| !findings.is_cutting && findings.problem.is_none())
        else {
            let causes = [
                findings.problem.as_ref(),
                findings.mode_failure.as_ref(),
                findings.uncut.get(&slot),
            ];
            let cause = causes
                .into_iter()
                .flatten()
                .next()
                .map(|why| format!(": {why}"));
            return Some(format!(
                "waiting for the instance {} of {gpu}{}",
                name(),
                cause.unwrap_or_default()
            ));
        };
        let holdings = || {
            self.allocations
                .ledger
                .on(gpu)
                .filter(|held| held.ids.contains(id))
        };
        if holdings()
            .any(|held| !held.instances.is_empty() && !held.instances.contains(&device.uuid))
        {
            return Some(format!(
                "the instance {} of {gpu} has been cut again, and with no CDI the pod cannot follow it: delete the pod",
                name()
            ));
        }
        let is_by_name = holdings().any(|held| held.cdi)
            || self.injection.get(gpu) == Some(&Ok(vec![Method::Cdi]));
        let names = &self.cdi.instances;
        (is_by_name && names.devices.get(&slot.id_on(gpu)) != Some(device)).then(|| {
            let cause = names.problem.as_ref().map(|why| format!(": {why}"));
            format!(
                "waiting for the CDI name of the instance {} of {gpu}{}",
                name(),
                cause.unwrap_or_default()
            )
        })
    }
}

//! The status's conditions, and why each does not hold.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::jiff::Timestamp;

use crate::agent::ledger::Driver;
use crate::agent::orders::Mode;
use crate::agent::plugin::registration::Link;
use crate::agent::sharing::GpuRecord;
use crate::agent::state::State;
use crate::api::condition::{CLAIMS, CONFIGURED, CONSISTENT, Cause, Conditions, READY, Reason};
use crate::api::node_devices::{NodeDevicesStatus, Vendor};
use crate::model::list_of;
use crate::vendors::Device;

impl State {
    pub(super) fn conditions(
        &self,
        previous: Option<&NodeDevicesStatus>,
        now: Timestamp,
    ) -> Vec<Condition> {
        let conditions = Conditions {
            previous: previous
                .map(|status| &status.conditions[..])
                .unwrap_or_default(),
            generation: self.orders.generation,
            now,
        };
        let condition = |kind, problem: Option<Cause>, reason: Reason, message: &str| {
            conditions.make(
                kind,
                problem.is_none(),
                problem.unwrap_or_else(|| reason.because(message)),
            )
        };
        let mut wanted = Driver::ALL
            .into_iter()
            .filter(|driver| self.wants(*driver))
            .peekable();
        let claims = wanted.peek().is_some().then(|| {
            let problem = wanted.find_map(|driver| self.why_not_serving(driver));
            condition(
                CLAIMS,
                problem,
                Reason::Serving,
                "the drivers are registered, and their devices published",
            )
        });
        [
            condition(
                READY,
                self.why_not_ready(),
                Reason::Serving,
                "the kubelet is served",
            ),
            condition(
                CONFIGURED,
                self.why_not_configured(),
                Reason::Applied,
                "the sharing rules are in force",
            ),
            condition(
                CONSISTENT,
                self.why_not_consistent(),
                Reason::Agreed,
                "the ledger, the kubelet, the pods and the hardware agree",
            ),
        ]
        .into_iter()
        .chain(claims)
        .collect()
    }

    /// All that can be given back has been.
    pub fn is_released(&self) -> bool {
        let done = |(gpu, record): (&String, &GpuRecord)| {
            let in_use = self.allocations.ledger.is_held(gpu);
            self.device(gpu).is_none()
                || self.awaited_reset(gpu).is_some()
                || (in_use
                    && (self.orders.mode == Mode::Releasing || record.original_mode.is_none()))
        };
        self.orders.mode != Mode::Serving
            && self.shared.records.iter().all(done)
            && (self.domain.fabric.is_none() || self.fabric_in_use())
    }

    fn why_not_ready(&self) -> Option<Cause> {
        if self.is_released() && self.orders.mode == Mode::Leaving {
            return Some(
                Reason::Left
                    .because("every compute mode is restored, and the daemons end with the keeper"),
            );
        }
        if self.is_released() {
            return Some(
                Reason::Released
                    .because("idle daemons are stopped and their compute modes restored"),
            );
        }
        if self.orders.mode != Mode::Serving || self.orders.stopping {
            return Some(Reason::AgentStopping.because("the agent is stopping"));
        }
        if let Some(cause) = self.why_suspended() {
            return Some(cause);
        }
        let resources = self.resources();
        if resources
            .iter()
            .all(|name| *name == crate::api::names::resource::CHANNEL)
        {
            let mut rivals = self
                .hardware
                .devices
                .iter()
                .filter_map(|device| self.rival(device.vendor));
            if let Some(socket) = rivals.next() {
                return Some(Reason::RivalPlugin.because(format!(
                    "another device plugin serves this node, at {socket}; Oarlock takes over once it has gone"
                )));
            }
        }
        if resources.is_empty() && !self.wants(Driver::Gpu) {
            let problem = self.hardware.driver_problems.values().next().map_or(
                "no NVIDIA, AMD or Gaudi device can be offered yet",
                String::as_str,
            );
            return Some(Reason::NoDevices.because(problem));
        }
        if !self.are_injections_known() {
            return Some(Reason::Starting.because("checking how containers can get the devices"));
        }
        if self.injection.values().all(Result::is_err)
            && let Some(Err(cause)) = self.injection.values().next()
        {
            return Some(cause.clone());
        }
        resources
            .into_iter()
            .find_map(|name| match self.links.get(name) {
                Some(Link::Serving) => None,
                Some(Link::Down(why)) => {
                    Some(Reason::NotRegistered.because(format!("{name}: {why}")))
                }
                _ => Some(Reason::Starting.because("registering with the kubelet")),
            })
    }

    fn why_not_configured(&self) -> Option<Cause> {
        let invalid = self.wanted_splits().map_or_else(Some, |outcomes| {
            outcomes
                .into_iter()
                .find_map(|(gpu, own)| self.checked(gpu, own).err())
        });
        if let Some(why) = invalid {
            return Some(Reason::InvalidRule.because(why));
        }
        let unsettled =
            |gpu: &&Device| self.pending_division(&gpu.id).is_some() || self.has_leftovers(&gpu.id);
        let pending: Vec<&Device> = self.hardware.devices.iter().filter(unsettled).collect();
        let failure = pending.iter().find_map(|gpu| {
            let (failed, why) = self.failed_change(&gpu.id)?;
            let current = self
                .pending_division(&gpu.id)
                .is_none_or(|wanted| wanted == *failed);
            let reason = match self.awaited_reset(&gpu.id) {
                Some(_) => Reason::ResetRequired,
                None => Reason::ApplyFailed,
            };
            current.then(|| reason.because(format!("GPU {}: {why}", gpu.index)))
        });
        let failure = failure.or_else(|| {
            self.hardware.devices.iter().find_map(|gpu| {
                let why = self.why_uncut(&gpu.id)?;
                Some(Reason::ApplyFailed.because(format!("GPU {}: {why}", gpu.index)))
            })
        });
        let obstacle = if self.rival(Vendor::Nvidia).is_some() {
            "the other device plugin has gone"
        } else if self.why_suspended().is_some() {
            "the driver is back"
        } else if self.allocations.synced {
            "no pod holds them"
        } else {
            "the kubelet has said who holds them"
        };
        let indices = list_of(pending.iter().map(|gpu| gpu.index));
        // A rule that offers GPUs to claims is in force only while those can have them.
        let driver = self
            .wants(Driver::Gpu)
            .then(|| self.why_not_serving(Driver::Gpu))
            .flatten();
        let driver = driver.map(|cause| match cause.reason {
            Reason::Starting => cause,
            _ => Reason::ApplyFailed.because(cause.message),
        });
        failure.or(driver).or_else(|| {
            (!pending.is_empty())
                .then(|| Reason::Draining.because(format!("GPUs {indices} change once {obstacle}")))
        })
    }

    fn why_not_consistent(&self) -> Option<Cause> {
        let gone = "the driver no longer shows";
        let findings = [
            (
                Reason::DeviceVanished,
                self.vanished()
                    .into_iter()
                    .map(|id| format!("{gone} {id} (oarlock.dev/clear-faults forgets it)"))
                    .collect(),
            ),
            (
                Reason::UnknownHolder,
                self.allocations
                    .unknown_holders
                    .iter()
                    .map(|held| format!("{held}, and is not in the API"))
                    .collect(),
            ),
            (Reason::StateLost, self.audit.losses.clone()),
        ];
        let found = findings
            .into_iter()
            .filter(|(_, items): &(_, Vec<String>)| !items.is_empty());
        let mut causes = found
            .map(|(reason, items)| reason.because(list_of(items)))
            .chain(self.audit.finding.clone());
        let first = causes.next()?;
        Some(
            first
                .reason
                .because(causes.fold(first.message, |all, next| {
                    format!("{all}; {}", next.message)
                })),
        )
    }
}

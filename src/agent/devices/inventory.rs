//! Turns the monitors' reports into the node's list of devices and their faults.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use tokio::time::{Instant, timeout};

use super::health::{self, HealthRecord};
use super::idle::{self, Idle, IdleClocks};
use super::monitor::{self, Observation, Report};
use crate::agent::Agent;
use crate::agent::state::{Owner, State};
use crate::api::node_devices::Vendor;
use crate::timers;
use crate::vendors::options::HealthOptions;
use crate::vendors::{Device, Symptom, Usage};

#[derive(Clone, Default, PartialEq)]
pub struct Hardware {
    /// Every vendor and device has reported, or has been given up on.
    pub discovered: bool,
    pub devices: Vec<Device>,
    pub health: HealthRecord,
    pub driver_problems: BTreeMap<Vendor, String>,
    pub nvidia_version: Option<String>,
    /// This process may have a driver open.
    pub has_drivers: bool,
    /// The devices from before a pause. They stand in for the real ones until their driver is back.
    pub awaited: Vec<Device>,
    /// By ID, the devices that have been held and idle for long.
    pub idle: BTreeMap<String, Idle>,
}

impl Hardware {
    pub fn is_awaited(&self, vendor: Vendor) -> bool {
        self.awaited.iter().any(|device| device.vendor == vendor)
    }

    fn follow(&mut self, inventory: &Inventory) {
        self.discovered = true;
        self.awaited
            .retain(|device| !inventory.has_all_of(device.vendor));
        let mut devices = inventory.devices();
        // Half a list would make the other half look as if it had vanished.
        devices.retain(|device| inventory.has_all_of(device.vendor));
        let before = std::mem::take(&mut self.devices).into_iter();
        devices.extend(before.filter(|device| inventory.is_describing(device.vendor)));
        devices.retain(|device| !self.is_awaited(device.vendor));
        devices.sort_by_key(|device| (device.vendor, device.index));
        devices.extend(self.awaited.iter().cloned());
        self.health.forget_replaced(&devices);
        self.devices = devices;
        self.driver_problems.clone_from(&inventory.problems);
        self.nvidia_version = inventory.versions.get(&Vendor::Nvidia).cloned();
    }
}

/// By vendor and index.
pub type Usages = BTreeMap<(Vendor, u32), Usage>;

struct Tracked {
    /// Absent until the device's first report.
    device: Option<Device>,
    heard: Instant,
    troubled: Instant,
}

pub struct Inventory {
    options: HealthOptions,
    began: Instant,
    tracked: BTreeMap<(Vendor, u32), Tracked>,
    scanned: BTreeSet<Vendor>,
    pub problems: BTreeMap<Vendor, String>,
    pub versions: BTreeMap<Vendor, String>,
}

impl Inventory {
    pub fn new(options: HealthOptions) -> Self {
        Self {
            options,
            began: Instant::now(),
            tracked: BTreeMap::new(),
            scanned: BTreeSet::new(),
            problems: BTreeMap::new(),
            versions: BTreeMap::new(),
        }
    }

    fn patience(&self) -> Duration {
        Duration::from_secs(self.options.driver_timeout_seconds.into())
    }

    pub fn devices(&self) -> Vec<Device> {
        self.tracked
            .values()
            .filter_map(|entry| entry.device.clone())
            .collect()
    }

    /// Every vendor and device has reported, or has been given up on.
    pub fn is_settled(&self) -> bool {
        self.scanned.len() == Vendor::ALL.len()
            && self.tracked.values().all(|entry| entry.device.is_some())
    }

    fn is_describing(&self, vendor: Vendor) -> bool {
        let mut all = self.tracked.iter();
        all.any(|((own, _), entry)| *own == vendor && entry.device.is_none())
    }

    fn has_all_of(&self, vendor: Vendor) -> bool {
        let mut own = self
            .tracked
            .iter()
            .filter(|((own, _), _)| *own == vendor)
            .peekable();
        own.peek().is_some() && own.all(|(_, entry)| entry.device.is_some())
    }

    /// Takes a report, or with none just notices the time.
    pub fn take(&mut self, report: Option<Report>, health: &mut HealthRecord) {
        let now = Instant::now();
        match report {
            Some(Report::Absent(vendor, problem)) => {
                self.scanned.insert(vendor);
                self.problems.remove(&vendor);
                self.problems
                    .extend(problem.map(|problem| (vendor, problem)));
            }
            Some(Report::Loaded(vendor, _, version)) => self
                .versions
                .extend(version.map(|version| (vendor, version))),
            Some(Report::Indices(vendor, indices)) => {
                self.scanned.insert(vendor);
                self.problems.remove(&vendor);
                let own = self.tracked.keys().filter(|(own, _)| *own == vendor);
                if own.map(|(_, index)| index).ne(indices.iter().sorted()) {
                    // A fault that is known only by an index would pass to the next device there.
                    let old = self.tracked.extract_if(.., |(own, _), _| *own == vendor);
                    for ((_, index), _) in old {
                        health.drop_fault(&Device::unidentified(vendor, index).id);
                    }
                }
                for index in indices {
                    self.tracked.entry((vendor, index)).or_insert(Tracked {
                        device: None,
                        heard: now,
                        troubled: now,
                    });
                }
            }
            Some(Report::Device(vendor, index, seen)) => {
                self.observe((vendor, index), seen, health, now);
            }
            None => {}
        }
        let silent = self
            .tracked
            .iter()
            .filter(|(_, entry)| now - entry.heard > self.patience())
            .map(|(at, _)| *at);
        for at in silent.collect::<Vec<_>>() {
            self.observe(at, Observation::Trouble(Symptom::Hung), health, now);
        }
        if now - self.began > self.patience() {
            for vendor in Vendor::ALL
                .into_iter()
                .filter(|vendor| self.scanned.insert(*vendor))
            {
                self.problems.insert(
                    vendor,
                    format!("loading the {vendor} driver has not returned"),
                );
            }
        }
    }

    fn observe(
        &mut self,
        (vendor, index): (Vendor, u32),
        seen: Observation,
        health: &mut HealthRecord,
        now: Instant,
    ) {
        let twin = |id: &str| {
            self.tracked.iter().any(|(at, entry)| {
                *at != (vendor, index) && entry.device.as_ref().is_some_and(|d| d.id == id)
            })
        };
        let seen = match seen {
            Observation::Described(device, _) if twin(&device.id) => {
                self.tracked
                    .entry((vendor, index))
                    .and_modify(|entry| entry.device = None);
                Observation::Trouble(Symptom::Failed(format!(
                    "another device has the same ID, {}",
                    device.id
                )))
            }
            seen => seen,
        };
        let Some(entry) = self.tracked.get_mut(&(vendor, index)) else {
            return;
        };
        if entry.device.is_none() && matches!(seen, Observation::Clean | Observation::Used(_)) {
            return;
        }
        entry.heard = now;
        let device = entry
            .device
            .get_or_insert_with(|| Device::unidentified(vendor, index));
        let symptom = match seen {
            Observation::Described(described, symptom) => {
                if !device.is_identified() {
                    health.rename(&device.id, &described.id);
                }
                health.see(&described);
                *device = *described;
                symptom
            }
            Observation::Clean
                if device.is_identified()
                    && (now - entry.troubled).as_secs() >= self.options.recovery_seconds.into() =>
            {
                health.recover(&device.id);
                None
            }
            Observation::Clean | Observation::Used(_) => None,
            Observation::Trouble(symptom) => Some(symptom),
        };
        let id = match symptom {
            Some(Symptom::InInstance(slot, _)) => slot.id_on(&device.id),
            _ => device.id.clone(),
        };
        if let Some(fault) =
            symptom.and_then(|symptom| health::classify(vendor, &symptom, &self.options))
        {
            entry.troubled = now;
            health.fail(&id, fault, self.options.flap_limit, Timestamp::now());
        }
    }
}

pub async fn run(agent: Arc<Agent>, own: Owner<Hardware>, usages: Owner<Usages>) {
    let fresh = || Inventory::new(agent.options.health.clone());
    // No driver is loaded during a pause, but faults can be cleared.
    loop {
        let paused_by = own.update(|state, hardware| {
            hardware.has_drivers = state.orders.pause().is_none();
            if hardware.has_drivers {
                return None;
            }
            hardware.follow(&fresh());
            clear_faults(state, hardware);
            state.orders.spec.clone()
        });
        if paused_by.is_none() {
            break;
        }
        agent.save_or_warn();
        agent
            .state
            .until(|state| state.orders.pause().is_none() || state.orders.spec != paused_by)
            .await;
    }
    let (mut inventory, mut reports) = (fresh(), monitor::start(&agent.options.node));
    let mut clocks = IdleClocks::default();
    loop {
        let Some(report) = timeout(timers::DRIVER_HANG_POLL.get(), reports.recv())
            .await
            .map_or(Some(None), |report| report.map(Some))
        else {
            return;
        };
        if let Some(Report::Loaded(Vendor::Nvidia, driver, _)) = &report {
            _ = agent.nvidia.set(Arc::clone(driver));
        }
        if let Some(Report::Device(vendor, index, Observation::Used(usage))) = &report {
            let (at, seconds) = ((*vendor, *index), agent.options.idle_seconds);
            usages.edit(|usages| usages.insert(at, usage.clone()));
            own.update(|state, hardware| {
                let mut devices = state.hardware.devices.iter();
                let id = &devices.find(|own| (own.vendor, own.index) == at)?.id;
                let holders = idle::holders(state, id);
                match clocks.measure(id, usage.busy_percent, holders, seconds, Timestamp::now()) {
                    Some(idle) => hardware.idle.insert(id.clone(), idle),
                    None => hardware.idle.remove(id),
                }
            });
        }
        if let Some(Report::Device(vendor, index, Observation::Trouble(symptom))) = &report
            && matches!(symptom, Symptom::Lost | Symptom::Failed(_))
        {
            // It cannot be measured, and its last values would stay for ever.
            usages.edit(|usages| usages.remove(&(*vendor, *index)));
        }
        let changed = own.update(|state, hardware| {
            inventory.take(report, &mut hardware.health);
            if !hardware.discovered && !inventory.is_settled() {
                return false;
            }
            hardware.follow(&inventory);
            clear_faults(state, hardware);
            log_changes(&state.hardware.health, hardware);
            *hardware != *state.hardware
        });
        if changed {
            agent.save_or_warn();
        }
    }
}

fn clear_faults(state: &State, hardware: &mut Hardware) {
    if let Some(spec) = &state.orders.spec {
        let present = hardware.devices.iter().map(|device| device.id.clone());
        hardware
            .health
            .clear(spec.clear_faults.as_ref(), &present.collect());
    }
}

fn log_changes(before: &HealthRecord, hardware: &Hardware) {
    for device in &hardware.devices {
        match (before.fault(&device.id), hardware.health.fault(&device.id)) {
            (old, Some(fault)) if old != Some(fault) => {
                tracing::warn!("{} is unhealthy: {}", device.id, fault.message);
            }
            (Some(_), None) => tracing::info!("{} is healthy again", device.id),
            _ => {}
        }
        for (slot, fault) in hardware.health.instance_faults(&device.id) {
            let id = slot.id_on(&device.id);
            if before.fault(&id) != Some(fault) {
                tracing::warn!("{id} is unhealthy: {}", fault.message);
            }
        }
    }
}

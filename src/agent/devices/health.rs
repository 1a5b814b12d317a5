//! Which symptoms are faults, and how long each lasts.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::agent::ledger::device_of;
use crate::api::mig::Slot;
use crate::api::node_devices::Vendor;
use crate::api::workload::comma_list;
use crate::timers;
use crate::vendors::options::HealthOptions;
use crate::vendors::{self, Device, Fault, Symptom};

const FLAPPING: &str = "Flapping";

pub fn classify(vendor: Vendor, symptom: &Symptom, options: &HealthOptions) -> Option<Fault> {
    let (reason, fatal) = match symptom {
        Symptom::Resetting => return None,
        Symptom::InInstance(_, symptom) => return classify(vendor, symptom, options),
        Symptom::Event(code) => return vendors::of(vendor).judge_event(*code, options),
        Symptom::Defect { reason, .. } => (*reason, false),
        Symptom::Ecc => ("UncorrectableEcc", true),
        Symptom::Lost => ("DeviceLost", true),
        Symptom::Critical => ("CriticalError", false),
        Symptom::Hung => ("DriverHung", false),
        Symptom::Failed(_) => ("DriverError", false),
    };
    Some(Fault::new(reason, &symptom.to_string(), fatal))
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct HealthRecord {
    boot_id: String,
    faults: BTreeMap<String, Fault>,
    /// The last value of `oarlock.dev/clear-faults` that was acted on.
    cleared_with: Option<String>,
    /// Every device that this node has had, so that a missing one is noticed.
    pub known: BTreeSet<String>,
    /// Enough of each to list it once it is missing.
    last_seen: BTreeMap<String, Device>,
    /// When each device's recent faults began.
    onsets: BTreeMap<String, Vec<Timestamp>>,
    /// Seen for the first time, and not yet in the node's list.
    #[serde(skip)]
    newcomers: BTreeSet<String>,
}

impl HealthRecord {
    pub fn fault(&self, id: &str) -> Option<&Fault> {
        self.faults.get(id)
    }

    pub fn instance_faults<'a>(&'a self, gpu: &'a str) -> impl Iterator<Item = (Slot, &'a Fault)> {
        self.faults.iter().filter_map(move |(id, fault)| {
            let (own, slot) = Slot::in_id(id)?;
            (own == gpu).then_some((slot, fault))
        })
    }

    pub fn has_faults_beyond(&self, earlier: &Self) -> bool {
        self.faults.keys().any(|id| earlier.fault(id).is_none())
    }

    pub fn last_seen(&self, id: &str) -> Option<&Device> {
        self.last_seen.get(id)
    }

    pub fn see(&mut self, device: &Device) {
        let kept = Device {
            id: device.id.clone(),
            index: device.index,
            vendor: device.vendor,
            product: device.product.clone(),
            memory_mib: device.memory_mib,
            amd: device.amd.clone(),
            ..Device::default()
        };
        self.forget_other_partitioning(device);
        // The slices that failed are part of the whole GPU.
        let is_part = |id: &String, _: &mut Fault| {
            !device.mig && Slot::in_id(id).is_some_and(|(gpu, _)| gpu == device.id)
        };
        let parts: Vec<_> = self.faults.extract_if(.., is_part).collect();
        for (_, fault) in parts {
            self.add(&device.id, fault);
        }
        let gpu = device
            .amd
            .as_ref()
            .map(|own| &own.pci_address)
            .filter(|own| **own != device.id);
        if self.known.insert(device.id.clone()) {
            match gpu {
                // A further partition replaces nothing, and is no better than its GPU.
                Some(gpu) => {
                    let fault = self.fault(gpu).filter(|own| own.fatal).cloned();
                    self.faults
                        .extend(fault.map(|own| (device.id.clone(), own)));
                }
                None => _ = self.newcomers.insert(device.id.clone()),
            }
        }
        self.last_seen.insert(device.id.clone(), kept);
    }

    /// The partitions that a GPU had in another mode are not missing. The first has the GPU's own ID in every mode.
    fn forget_other_partitioning(&mut self, device: &Device) {
        let Some(new) = &device.amd else { return };
        let is_outdated = |id: &String, old: &mut Device| {
            let mut traits = old
                .amd
                .iter()
                .filter(|_| ![&device.id, &new.pci_address].contains(&id));
            traits.any(|own| {
                own.pci_address == new.pci_address && own.partition_mode != new.partition_mode
            })
        };
        for (id, _) in self.last_seen.extract_if(.., is_outdated) {
            self.known.remove(&id);
            self.faults.remove(&id);
            self.onsets.remove(&id);
        }
    }

    /// Each new device takes the place of one that is missing, as after a repair or a virtual machine's move.
    pub fn forget_replaced(&mut self, present: &[Device]) {
        let is_missing = |id: &&String| present.iter().all(|own| own.id != **id);
        for new in present.iter().filter(|own| self.newcomers.remove(&own.id)) {
            let mut missing = self.known.iter().filter(is_missing);
            if let Some(old) = missing.find(|id| vendors::of_id(id) == new.vendor).cloned() {
                self.known.remove(&old);
                self.last_seen.remove(&old);
            }
        }
    }

    /// A reboot resets every device, but is no cure for one that keeps failing. True when there has been one.
    pub fn booted(&mut self, boot_id: String) -> bool {
        let is_new = std::mem::replace(&mut self.boot_id, boot_id) != self.boot_id;
        if is_new {
            self.faults.retain(|_, fault| fault.reason == FLAPPING);
        }
        is_new
    }

    /// Adds a fault. A device that has failed `limit` times within the hour stays out, unless the limit is 0.
    pub fn fail(&mut self, id: &str, mut fault: Fault, limit: u32, now: Timestamp) {
        if self.fault(id).is_none() && self.known.contains(id) && limit > 0 {
            let onsets = self.onsets.entry(id.into()).or_default();
            let window = timers::FLAP_WINDOW.get();
            onsets.retain(|time| now.duration_since(*time).unsigned_abs() < window);
            onsets.push(now);
            if onsets.len() >= limit as usize {
                let (times, last) = (onsets.len(), &fault.reason);
                fault = Fault {
                    reason: FLAPPING.into(),
                    message: format!(
                        "it has failed {times} times within an hour, last with {last}; run oarlock clear-fault once it is mended"
                    ),
                    fatal: true,
                };
            }
        }
        self.add(id, fault);
    }

    /// The first fatal fault is the one that explains the rest.
    pub fn add(&mut self, id: &str, fault: Fault) {
        if !self.fault(id).is_some_and(|old| old.fatal) {
            self.faults.insert(id.into(), fault);
        }
    }

    /// A GPU's MIG instances recover with it.
    pub fn recover(&mut self, id: &str) {
        self.faults
            .retain(|own, fault| fault.fatal || device_of(own) != id);
    }

    pub fn drop_fault(&mut self, id: &str) {
        self.faults.remove(id);
    }

    /// Moves the fault of a device that has only now told its ID.
    pub fn rename(&mut self, from: &str, to: &str) {
        if let Some(fault) = self.faults.remove(from) {
            self.add(to, fault);
        }
    }

    /// Acts once on each new value. A value that names devices clears only those, and any other clears all.
    pub fn clear(&mut self, request: Option<&String>, present: &BTreeSet<String>) {
        if std::mem::replace(&mut self.cleared_with, request.cloned()).as_ref() == request {
            return;
        }
        let Some(request) = request else { return };
        // A mistyped ID must not clear every other GPU. Any word could be a Gaudi card's.
        let named: Vec<_> = comma_list(request)
            .into_iter()
            .filter(|id| self.known.contains(id) || vendors::of_id(id) != Vendor::Intel)
            .collect();
        let spared = |id: &String| {
            !named.is_empty() && named.iter().all(|own| own != id && own != device_of(id))
        };
        self.faults.retain(|id, _| spared(id));
        self.known.retain(|id| spared(id) || present.contains(id));
        self.onsets.retain(|id, _| spared(id));
        self.last_seen.retain(|id, _| self.known.contains(id));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(faults: &[(&str, u64)]) -> HealthRecord {
        let options = HealthOptions {
            ignored_xids: Some(vec![13]),
            fatal_xids: Some(vec![79]),
            recovery_seconds: 0,
            flap_limit: 0,
            driver_timeout_seconds: 2,
        };
        let mut record = HealthRecord::default();
        for (id, xid) in faults {
            record.known.insert((*id).into());
            if let Some(fault) = classify(Vendor::Nvidia, &Symptom::Event(*xid), &options) {
                record.add(id, fault);
            }
        }
        record
    }

    fn faulty(record: &HealthRecord) -> Vec<&str> {
        record.faults.keys().map(String::as_str).collect()
    }

    #[test]
    fn only_a_fatal_fault_outlasts_clean_checks_and_a_reboot_ends_it() {
        let mut record = record(&[("app", 13), ("passing", 74), ("fatal", 79), ("fatal", 74)]);
        assert_eq!(faulty(&record), ["fatal", "passing"]);
        record.recover("passing");
        record.recover("fatal");
        record.booted(String::new());
        assert_eq!(
            (faulty(&record), &*record.fault("fatal").unwrap().reason),
            (vec!["fatal"], "Xid79")
        );
        record.booted("next".into());
        assert!(faulty(&record).is_empty());
    }

    #[test]
    fn a_device_that_keeps_failing_stays_out_through_a_reboot_until_it_is_cleared() {
        let mut record = record(&[("GPU-a", 13)]);
        let fail = |record: &mut HealthRecord, minute: i64| {
            let now = Timestamp::from_second(minute * 60).unwrap();
            // A fault that goes on is one fault.
            (0..5).for_each(|_| record.fail("GPU-a", Fault::new("Xid74", "", false), 3, now));
            record.recover("GPU-a");
            faulty(record).len()
        };
        assert_eq!(
            [0, 30, 61, 62].map(|at| fail(&mut record, at)),
            [0, 0, 0, 1]
        );
        record.booted("next".into());
        assert_eq!(record.fault("GPU-a").unwrap().reason, "Flapping");
        record.clear(Some(&"GPU-a".into()), &record.known.clone());
        assert_eq!(fail(&mut record, 63), 0);
    }

    #[test]
    fn a_new_device_takes_the_place_of_one_missing_device() {
        let gpu = |id: &str| Device {
            id: id.into(),
            vendor: Vendor::Nvidia,
            ..Device::default()
        };
        let mut record = HealthRecord::default();
        let mut known_with = |ids: &[&str]| {
            let present: Vec<_> = ids.iter().map(|id| gpu(id)).collect();
            for device in &present {
                record.see(device);
            }
            record.forget_replaced(&present);
            record.known.len()
        };
        assert_eq!(known_with(&["GPU-a", "GPU-b", "GPU-c"]), 3);
        assert_eq!(known_with(&["GPU-a"]), 3);
        assert_eq!(known_with(&["GPU-a", "GPU-d"]), 3);
        assert_eq!(known_with(&["GPU-a", "GPU-d"]), 3);
        assert_eq!(known_with(&["GPU-a", "GPU-d", "GPU-e"]), 3);
    }

    #[test]
    fn the_fault_of_an_instance_passes_to_its_gpu_when_that_leaves_mig_mode() {
        let mut record = record(&[("GPU-a::mig-19-0", 79)]);
        for (mig, expected) in [(true, "GPU-a::mig-19-0"), (false, "GPU-a")] {
            record.see(&Device {
                id: "GPU-a".into(),
                mig,
                ..Device::default()
            });
            assert_eq!(faulty(&record), [expected]);
        }
    }

    #[test]
    fn a_request_clears_what_it_names_once() {
        let mut record = record(&[("GPU-a", 79), ("GPU-b", 79)]);
        let (present, fault) = (record.known.clone(), record.fault("GPU-a").unwrap().clone());
        record.clear(Some(&"GPU-typo".into()), &present);
        record.clear(Some(&"GPU-a, 1".into()), &present);
        assert_eq!(faulty(&record), ["GPU-b"]);
        record.add("GPU-a", fault);
        record.clear(Some(&"GPU-a, 1".into()), &present);
        assert_eq!(faulty(&record).len(), 2);
        record.clear(Some(&"now".into()), &present);
        assert!(faulty(&record).is_empty());
    }
}

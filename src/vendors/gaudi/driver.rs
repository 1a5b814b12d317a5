//! Gaudi cards: found in sysfs, where a card's index is its minor number, and asked through HLML.

use std::path::{Path, PathBuf};

use super::hlml::{Handle, Hlml};
use crate::api::node_devices::Vendor;
use crate::vendors::device::checked_id;
use crate::vendors::options::NodeOptions;
use crate::vendors::{Device, Driver, Events, Symptom, Usage, sysfs};

const PCI_VENDOR: &str = "0x1da3";
const LIBRARY: &str = "libhlml.so";

pub struct Cards {
    hlml: Hlml,
    sysfs: PathBuf,
}

fn attribute(sysfs: &Path, minor: u32, name: &str) -> Result<String, Symptom> {
    sysfs::read(&sysfs.join(format!("class/accel/accel{minor}/device/{name}")))
}

/// Other vendors' cards are under `accel` too.
fn minors(sysfs: &Path) -> Vec<u32> {
    let names = sysfs::names_in(&sysfs.join("class/accel"));
    let all = names.filter_map(|name| name.strip_prefix("accel")?.parse().ok());
    let is_gaudi = |minor: &u32| match attribute(sysfs, *minor, "vendor") {
        Ok(vendor) => vendor.eq_ignore_ascii_case(PCI_VENDOR),
        Err(_) => attribute(sysfs, *minor, "device_type")
            .is_ok_and(|kind| kind.to_uppercase().starts_with("GAUDI")),
    };
    all.filter(is_gaudi).collect()
}

impl Cards {
    pub fn load(options: &NodeOptions) -> Result<Option<Self>, String> {
        if minors(&options.sysfs_root).is_empty() {
            return Ok(None);
        }
        let path = options
            .hlml_library
            .clone()
            .or_else(|| options.host.root().library(LIBRARY));
        let path = path.ok_or_else(|| {
            format!("the node has Gaudi cards, but {LIBRARY} is not in /usr/lib/habanalabs: install habanalabs-firmware-tools")
        })?;
        let hlml = Hlml::load(&path)
            .map_err(|error| format!("cannot start HLML from {}: {error}", path.display()))?;
        Ok(Some(Self {
            hlml,
            sysfs: options.sysfs_root.clone(),
        }))
    }

    fn card(&self, minor: u32) -> Result<(String, Handle), Symptom> {
        let pci = sysfs::pci_address(&attribute(&self.sysfs, minor, "pci_addr")?);
        self.hlml.handle(&pci).map(|handle| (pci, handle))
    }

    /// The driver resets a card after every job. Calls fail meanwhile, and that is no fault.
    fn excused<T>(
        &self,
        minor: u32,
        call: impl FnOnce() -> Result<T, Symptom>,
    ) -> Result<T, Symptom> {
        let resetting = || {
            attribute(&self.sysfs, minor, "status").is_ok_and(|status| is_routine_reset(&status))
        };
        let before = resetting();
        call().map_err(|symptom| {
            if before || resetting() {
                Symptom::Resetting
            } else {
                symptom
            }
        })
    }
}

fn is_routine_reset(status: &str) -> bool {
    status.eq_ignore_ascii_case("in reset after device release")
}

impl Driver for Cards {
    fn version(&self) -> Option<String> {
        minors(&self.sysfs)
            .into_iter()
            .find_map(|minor| attribute(&self.sysfs, minor, "driver_ver").ok())
    }

    fn indices(&self) -> Result<Vec<u32>, Symptom> {
        Ok(minors(&self.sysfs))
    }

    fn describe(&self, minor: u32) -> Result<Device, Symptom> {
        self.excused(minor, || {
            let (pci, card) = self.card(minor)?;
            let verbs = self
                .sysfs
                .join(format!("bus/pci/devices/{pci}/infiniband_verbs"));
            let mut position = sysfs::position(&self.sysfs, pci);
            let module = attribute(&self.sysfs, minor, "module_id")?;
            position.module = Some(module.parse().map_err(|_| {
                Symptom::Failed(format!("accel{minor} has the module_id {module:?}"))
            })?);
            Ok(Device {
                id: checked_id(self.hlml.serial(card)?)?,
                index: minor,
                vendor: Vendor::Intel,
                product: attribute(&self.sysfs, minor, "device_type")
                    .ok()
                    .filter(|kind| !kind.is_empty())
                    .unwrap_or_else(|| "GAUDI".into()),
                memory_mib: self.hlml.memory(card)?.total >> 20,
                minor,
                position,
                uverbs: sysfs::names_in(&verbs).min(),
                ..Device::default()
            })
        })
    }

    fn check(&self, minor: u32) -> Result<(), Symptom> {
        match attribute(&self.sysfs, minor, "status")? {
            status if is_routine_reset(&status) => Ok(()),
            status if !status.eq_ignore_ascii_case("operational") => Err(Symptom::defect(
                "NotOperational",
                format!("the device's status is {status:?}"),
            )),
            _ => self.excused(minor, || self.hlml.memory(self.card(minor)?.1).map(drop)),
        }
    }

    fn usage(&self, minor: u32) -> Usage {
        let Ok((_, card)) = self.card(minor) else {
            return Usage::default();
        };
        Usage {
            busy_percent: self.hlml.busy_percent(card).ok(),
            memory_bytes: self.hlml.memory(card).ok().map(|memory| memory.used),
            ..Usage::default()
        }
    }

    fn events(&self, minor: u32) -> Result<Option<Events<'_>>, Symptom> {
        let set = self.excused(minor, || self.hlml.events(self.card(minor)?.1))?;
        Ok(Some(Box::new(move |wait| {
            self.excused(minor, || {
                set.wait(wait.as_millis().try_into().unwrap_or(u32::MAX))
            })
        })))
    }
}

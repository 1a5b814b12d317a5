//! AMD's GPUs and partitions. sysfs tells all that is needed, so no library is loaded.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use super::topology::{self, Node, Properties};
use crate::api::names::resource;
use crate::api::node_devices::{AmdTraits, Vendor};
use crate::model::topology::Position;
use crate::timers;
use crate::vendors::options::{AmdNaming, NodeOptions};
use crate::vendors::{Device, Driver, Events, Symptom, Usage, sysfs};

/// A device's index is how far its render minor is above this one.
const FIRST_RENDER_MINOR: u32 = 128;

/// A GPU's uncorrectable errors, by the file of each hardware block.
type ErrorCounts = BTreeMap<String, u64>;

pub struct Gpus {
    sysfs: PathBuf,
    naming: AmdNaming,
    /// As the last scan found them, by index.
    nodes: Mutex<BTreeMap<u32, Node>>,
    /// By PCI address. Reading them asks the GPU, so its partitions share one reading.
    errors: Mutex<BTreeMap<String, (Instant, ErrorCounts)>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpus {
    pub fn load(options: &NodeOptions) -> Option<Self> {
        (!topology::scan(&options.sysfs_root).is_empty()).then(|| Self {
            sysfs: options.sysfs_root.clone(),
            naming: options.amd_naming,
            nodes: Mutex::default(),
            errors: Mutex::default(),
        })
    }

    /// A node also goes while its GPU is partitioned anew, so that is a fault which may pass.
    fn node(&self, index: u32) -> Result<Node, Symptom> {
        let node = lock(&self.nodes).get(&index).cloned();
        node.filter(|own| {
            Properties::read(&own.folder).render_minor() == own.properties.render_minor()
        })
        .ok_or_else(|| Symptom::Failed("the driver no longer lists it for compute".into()))
    }

    fn folder(&self, pci: &str) -> PathBuf {
        self.sysfs.join("bus/pci/devices").join(pci)
    }

    fn attribute(&self, pci: &str, name: &str) -> Option<String> {
        sysfs::read(&self.folder(pci).join(name))
            .ok()
            .filter(|text| !text.is_empty())
    }

    /// Such as `cpx_nps4`. `None` for a GPU that cannot be partitioned.
    fn partition_mode(&self, pci: &str) -> Result<Option<String>, Symptom> {
        let files = ["compute", "memory"]
            .map(|kind| self.folder(pci).join(format!("current_{kind}_partition")));
        if !files.iter().all(|file| file.exists()) {
            return Ok(None);
        }
        let mode = format!("{}_{}", sysfs::read(&files[0])?, sysfs::read(&files[1])?);
        Ok(Some(mode.to_lowercase()))
    }

    fn uncorrectable_errors(&self, pci: &str) -> ErrorCounts {
        let known = lock(&self.errors).get(pci).cloned();
        if let Some((_, counts)) = known.filter(|(at, _)| at.elapsed() < timers::DEVICE_SCAN.get())
        {
            return counts;
        }
        let folder = self.folder(pci).join("ras");
        let count = |name: String| {
            let text = sysfs::read(&folder.join(&name)).ok()?;
            Some((
                name,
                text.lines()
                    .find_map(|line| line.strip_prefix("ue:")?.trim().parse().ok())?,
            ))
        };
        let files = topology::names_in(&folder).filter(|name| name.ends_with("_err_count"));
        let counts: ErrorCounts = files.filter_map(count).collect();
        lock(&self.errors).insert(pci.into(), (Instant::now(), counts.clone()));
        counts
    }
}

/// Notes the new counts. One that could not be read keeps its last value, and one that fell has begun again.
fn has_risen(seen: &mut ErrorCounts, now: ErrorCounts) -> bool {
    let has_risen = now
        .iter()
        .any(|(block, count)| seen.get(block).is_some_and(|before| count > before));
    seen.extend(now);
    has_risen
}

impl Driver for Gpus {
    /// The kernel's own driver has none.
    fn version(&self) -> Option<String> {
        sysfs::read(&self.sysfs.join("module/amdgpu/version")).ok()
    }

    fn indices(&self) -> Result<Vec<u32>, Symptom> {
        let found = topology::scan(&self.sysfs).into_iter();
        let found =
            found.filter_map(|(minor, node)| Some((minor.checked_sub(FIRST_RENDER_MINOR)?, node)));
        let mut nodes = lock(&self.nodes);
        *nodes = found.collect();
        Ok(nodes.keys().copied().collect())
    }

    fn describe(&self, index: u32) -> Result<Device, Symptom> {
        let Node {
            id,
            pci,
            card,
            folder,
            properties,
        } = self.node(index)?;
        let (mode, simds) = (self.partition_mode(&pci)?, properties.get("simd_count"));
        let device_id = format!("{:04x}", properties.get("device_id"));
        let by_mode = mode.as_ref().map(|mode| format!("amd.com/{mode}"));
        Ok(Device {
            id,
            index,
            vendor: Vendor::Amd,
            product: self
                .attribute(&pci, "product_name")
                .unwrap_or_else(|| format!("AMD GPU {device_id}")),
            memory_mib: Properties::read(&folder.join("mem_banks/0")).get("size_in_bytes") >> 20,
            minor: index + FIRST_RENDER_MINOR,
            card,
            resource: by_mode
                .filter(|name| self.naming == AmdNaming::Mixed && resource::is_amd_gpu(name)),
            amd: Some(Box::new(AmdTraits {
                pci_address: pci.clone(),
                device_id,
                gfx_target: properties.get("gfx_target_version"),
                simds,
                compute_units: simds / properties.get("simd_per_cu").max(1),
                partition_mode: mode,
                driver_version: self.version(),
            })),
            position: Position {
                hive: Some(properties.get("hive_id")),
                ..sysfs::position(&self.sysfs, pci)
            },
            ..Device::default()
        })
    }

    fn check(&self, index: u32) -> Result<(), Symptom> {
        self.node(index).map(drop)
    }

    /// The driver measures a GPU only as a whole, so a partition has no figures of use.
    fn usage(&self, index: u32) -> Usage {
        let Ok(Node { pci, .. }) = self.node(index) else {
            return Usage::default();
        };
        let is_whole = lock(&self.nodes)
            .values()
            .filter(|own| own.pci == pci)
            .count()
            == 1;
        let figure = |name| is_whole.then(|| self.attribute(&pci, name))?;
        Usage {
            busy_percent: figure("gpu_busy_percent").and_then(|text| text.parse().ok()),
            memory_bytes: figure("mem_info_vram_used").and_then(|text| text.parse().ok()),
            ..Usage::default()
        }
    }

    fn events(&self, index: u32) -> Result<Option<Events<'_>>, Symptom> {
        let pci = self.node(index)?.pci;
        let mut seen = self.uncorrectable_errors(&pci);
        Ok(Some(Box::new(move |wait| {
            std::thread::sleep(wait);
            Ok(has_risen(&mut seen, self.uncorrectable_errors(&pci)).then_some(Symptom::Ecc))
        })))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_count_that_rises_is_a_fault() {
        let mut seen = ErrorCounts::new();
        let readings = [Some(3), Some(3), None, Some(3), Some(0), Some(1), Some(1)];
        let faults = readings.map(|count| {
            has_risen(
                &mut seen,
                count.map(|own| ("umc".into(), own)).into_iter().collect(),
            )
        });
        assert_eq!(faults, [false, false, false, false, false, true, false]);
    }
}

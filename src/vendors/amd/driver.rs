//! AMD's GPUs and partitions. sysfs tells all that is needed, so no library is loaded.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::errors::Errors;
use super::topology::{self, Node, Properties};
use crate::api::names::resource;
use crate::api::node_devices::{AmdTraits, Vendor};
use crate::model::topology::Position;
use crate::timers;
use crate::vendors::options::{AmdNaming, NodeOptions};
use crate::vendors::{Device, Driver, Events, Symptom, Usage, sysfs};

/// A device's index is how far its render minor is above this one.
const FIRST_RENDER_MINOR: u32 = 128;

pub struct Gpus {
    sysfs: PathBuf,
    naming: AmdNaming,
    listing: Mutex<Listing>,
    /// By PCI address. Each has its own lock, so that a GPU which hangs holds up no other.
    errors: Mutex<BTreeMap<String, Arc<Mutex<Errors>>>>,
}

#[derive(Default)]
struct Listing {
    /// By index, each with when KFD last listed it.
    nodes: BTreeMap<u32, (Node, Instant)>,
    /// By PCI address: a GPU's mode, and the most partitions that it has had in that.
    fullest: BTreeMap<String, (Option<String>, usize)>,
}

impl Listing {
    fn partitions(&self, pci: &str) -> usize {
        self.nodes
            .values()
            .filter(|(own, _)| own.pci == pci)
            .count()
    }
}

impl Gpus {
    pub fn load(options: &NodeOptions) -> Option<Self> {
        (!topology::scan(&options.sysfs_root).is_empty()).then(|| Self {
            sysfs: options.sysfs_root.clone(),
            naming: options.amd_naming,
            listing: Mutex::default(),
            errors: Mutex::default(),
        })
    }

    fn node(&self, index: u32) -> Result<Node, Symptom> {
        let node = self
            .listing
            .lock()
            .nodes
            .get(&index)
            .map(|(own, _)| own.clone());
        node.filter(|own| {
            Properties::read(&own.folder).render_minor() == own.properties.render_minor()
        })
        .ok_or_else(|| Symptom::Failed("the driver no longer lists it for compute".into()))
    }

    fn note_partitions(&self, pci: &str, mode: Option<&String>) {
        let mut listing = self.listing.lock();
        let now = listing.partitions(pci);
        let fullest = listing.fullest.entry(pci.into()).or_default();
        let before = if fullest.0.as_ref() == mode {
            fullest.1
        } else {
            0
        };
        *fullest = (mode.cloned(), before.max(now));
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
}

impl Driver for Gpus {
    /// The kernel's own driver has none.
    fn version(&self) -> Option<String> {
        sysfs::read(&self.sysfs.join("module/amdgpu/version")).ok()
    }

    fn indices(&self) -> Result<Vec<u32>, Symptom> {
        let found = topology::scan(&self.sysfs).into_iter();
        let mut nodes: BTreeMap<_, _> = found
            .filter_map(|(minor, node)| {
                Some((
                    minor.checked_sub(FIRST_RENDER_MINOR)?,
                    (node, Instant::now()),
                ))
            })
            .collect();
        let listed: BTreeSet<_> = nodes.values().map(|(own, _)| own.pci.clone()).collect();
        let mut listing = self.listing.lock();
        // A GPU leaves KFD while it is partitioned anew. So for a while it only fails its checks, which may pass.
        for (index, (node, seen)) in std::mem::take(&mut listing.nodes) {
            if !listed.is_empty()
                && !listed.contains(&node.pci)
                && seen.elapsed() < timers::AMD_ABSENCE.get()
            {
                nodes.entry(index).or_insert((node, seen));
            }
        }
        listing.nodes = nodes;
        Ok(listing.nodes.keys().copied().collect())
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
        // The partitions are counted after the mode is read, or the last mode's count could pass for this one's.
        self.indices()?;
        self.check(index)?;
        self.note_partitions(&pci, mode.as_ref());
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

    fn defect(&self, index: u32) -> Option<Symptom> {
        let (pci, mode) = {
            let listing = self.listing.lock();
            let pci = &listing.nodes.get(&index)?.0.pci;
            let (mode, _) = listing
                .fullest
                .get(pci)
                .filter(|(_, most)| listing.partitions(pci) < *most)?;
            (pci.clone(), mode.clone())
        };
        (self.partition_mode(&pci) == Ok(mode)).then(|| {
            Symptom::defect(
                "PartitionLost",
                "the driver no longer lists another partition of its GPU",
            )
        })
    }

    /// The driver measures a GPU only as a whole, so a partition has no figures of use.
    fn usage(&self, index: u32) -> Usage {
        let Ok(Node { pci, .. }) = self.node(index) else {
            return Usage::default();
        };
        let is_whole = self.listing.lock().partitions(&pci) == 1;
        let figure = |name| is_whole.then(|| self.attribute(&pci, name))?;
        Usage {
            busy_percent: figure("gpu_busy_percent").and_then(|text| text.parse().ok()),
            memory_bytes: figure("mem_info_vram_used").and_then(|text| text.parse().ok()),
            ..Usage::default()
        }
    }

    fn events(&self, index: u32) -> Result<Option<Events<'_>>, Symptom> {
        let pci = self.node(index)?.pci;
        let (folder, mut reported) = (self.folder(&pci), None);
        let errors = Arc::clone(self.errors.lock().entry(pci).or_default());
        // The first reading is what later ones are compared with.
        errors.lock().recent_rise(&folder);
        Ok(Some(Box::new(move |wait| {
            std::thread::sleep(wait);
            let rise = errors.lock().recent_rise(&folder);
            let is_new = std::mem::replace(&mut reported, rise) != rise;
            Ok(rise.filter(|_| is_new).map(|_| Symptom::Ecc))
        })))
    }
}

//! Finds AMD's GPUs and their partitions in sysfs. KFD, the compute driver, lists each as a node, and the node's render
//! minor leads to the device that it belongs to.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::vendors::sysfs::{self, names_in};

const NODES: &str = "class/kfd/kfd/topology/nodes";
const PCI_DEVICES: &str = "module/amdgpu/drivers/pci:amdgpu";
const PLATFORM_DEVICES: &str = "devices/platform";
/// All but a GPU's first partition are platform devices with such a name.
pub const PARTITION_PREFIX: &str = "amdgpu_xcp_";

/// One of KFD's files, with a name and a decimal number on each line.
#[derive(Clone, Default)]
pub struct Properties(BTreeMap<String, u64>);

impl Properties {
    fn parse(text: &str) -> Self {
        let pair = |line: &str| {
            let (name, value) = line.trim().split_once(' ')?;
            Some((name.to_owned(), value.trim().parse().ok()?))
        };
        Self(text.lines().filter_map(pair).collect())
    }

    /// Empty when the folder has no such file.
    pub fn read(folder: &Path) -> Self {
        Self::parse(&sysfs::read(&folder.join("properties")).unwrap_or_default())
    }

    /// KFD itself writes 0 for what it does not know.
    pub fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    /// A CPU's node has none.
    pub fn render_minor(&self) -> Option<u32> {
        u32::try_from(self.get("drm_render_minor"))
            .ok()
            .filter(|minor| *minor > 0)
    }

    /// The GPU's PCI address without its function, where the node has its partition's number instead.
    fn slot(&self) -> String {
        let (domain, location) = (self.get("domain"), self.get("location_id"));
        format!(
            "{domain:04x}:{:02x}:{:02x}.",
            location >> 8 & 0xff,
            location >> 3 & 0x1f
        )
    }
}

/// A GPU, or one partition of it.
#[derive(Clone)]
pub struct Node {
    /// As AMD's own plugin names it, so that running pods keep theirs.
    pub id: String,
    /// The GPU's address.
    pub pci: String,
    /// The number of `/dev/dri/card<N>`.
    pub card: Option<u32>,
    pub folder: PathBuf,
    pub properties: Properties,
}

fn drm_number(device: &Path, prefix: &str) -> Option<u32> {
    names_in(&device.join("drm")).find_map(|name| name.strip_prefix(prefix)?.parse().ok())
}

/// By render minor. The platform has devices for partitions that do not exist, and KFD leaves those out.
pub fn scan(sysfs: &Path) -> BTreeMap<u32, Node> {
    let (pci, platform) = (sysfs.join(PCI_DEVICES), sysfs.join(PLATFORM_DEVICES));
    let addresses: Vec<String> = names_in(&pci).filter(|name| name.contains(':')).collect();
    // The driver adds its GPUs one at a time, and the later ones would seem to have vanished.
    let is_changing =
        || sysfs::read(&sysfs.join("module/amdgpu/initstate")).is_ok_and(|state| state != "live");
    if addresses.is_empty() || is_changing() {
        return BTreeMap::new();
    }
    let partitions = names_in(&platform).filter(|name| name.starts_with(PARTITION_PREFIX));
    let mut devices: BTreeMap<u32, (String, Option<u32>)> =
        (addresses.iter().map(|name| (pci.join(name), name.clone())))
            .chain(partitions.map(|name| (platform.join(&name), name)))
            .filter_map(|(folder, name)| {
                Some((
                    drm_number(&folder, "renderD")?,
                    (name, drm_number(&folder, "card")),
                ))
            })
            .collect();
    let node = |name: String| {
        let folder = sysfs.join(NODES).join(name);
        let properties = Properties::read(&folder);
        let minor = properties.render_minor()?;
        let (id, card) = devices.remove(&minor)?;
        let pci = if id.starts_with(PARTITION_PREFIX) {
            addresses
                .iter()
                .find(|address| address.starts_with(&properties.slot()))?
        } else {
            &id
        };
        Some((
            minor,
            Node {
                pci: pci.clone(),
                id,
                card,
                folder,
                properties,
            },
        ))
    };
    names_in(&sysfs.join(NODES)).filter_map(node).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partitions_number_is_no_part_of_its_gpus_address() {
        for location in [0x8500, 0x8507, 0x7000_8500_u32] {
            let properties =
                Properties::parse(&format!("name\ndomain 16\nlocation_id {location}\n"));
            assert_eq!(properties.slot(), "0010:85:00.");
        }
    }

    crate::fuzz::fuzz! {
        fn no_text_makes_the_parser_panic(text in ["location_id 1281\ndomain 0\nhive_id 15188982192727901047\n"]) {
            Properties::parse(&text).slot();
        }
    }
}

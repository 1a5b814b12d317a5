//! How close two devices of one node are.

use serde::{Deserialize, Serialize};

use crate::api::node_devices::{DeviceStatus, Wiring};

/// Where a device sits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Position {
    /// Its PCI address as sysfs writes it.
    pub pci: String,
    /// The host bridge, then each PCI bridge above it.
    pub bridges: Vec<String>,
    pub numa: Option<u32>,
    /// Set for a GPU that shares its board with another.
    pub board: Option<u32>,
    /// The PCI address at the far end of each active NVLink.
    pub nvlinks: Vec<String>,
    /// A Gaudi card's module ID.
    pub module: Option<u32>,
    /// An AMD GPU's XGMI group, or 0 when it is in none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hive: Option<u64>,
}

impl Position {
    pub fn wiring(&self) -> Wiring {
        Wiring {
            pci_address: self.pci.clone(),
            bridges: self.bridges.clone(),
            board: self.board,
            nvlinks: self.nvlinks.clone(),
        }
    }

    /// An agent of release 0.1.0 publishes only the NUMA node.
    pub fn of_status(device: &DeviceStatus) -> Self {
        let wiring = device.wiring.as_deref().cloned().unwrap_or_default();
        Self {
            pci: wiring.pci_address,
            bridges: wiring.bridges,
            numa: device.numa_node,
            board: wiring.board,
            nvlinks: wiring.nvlinks,
            ..Self::default()
        }
    }
}

/// The PCIe path between two devices, worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Path {
    AcrossCpus,
    SameCpu,
    HostBridge,
    SeveralSwitches,
    OneSwitch,
    SameBoard,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Closeness {
    /// NVLinks between them; for Gaudi, 2 within a module pair and 1 within a set of four; for AMD, 1 within
    /// an XGMI group and 2 more between the partitions of one GPU.
    pub links: usize,
    pub path: Path,
}

/// The closeness of every pair.
pub fn matrix(devices: &[&Position]) -> Vec<Vec<Closeness>> {
    // NVML cannot say what is at a link's far end, so whatever is not a GPU is a switch.
    let switched = |device: &Position| {
        device
            .nvlinks
            .iter()
            .filter(|end| devices.iter().all(|other| other.pci != **end))
            .count()
    };
    let switched: Vec<usize> = devices.iter().map(|device| switched(device)).collect();
    let pair = |first: usize, second: usize| {
        let (a, b) = (devices[first], devices[second]);
        let direct = |from: &Position, to: &Position| {
            from.nvlinks.iter().filter(|end| **end == to.pci).count()
        };
        let links = match (a.module.zip(b.module), a.hive) {
            (Some((a, b)), _) => usize::from(a / 2 == b / 2) + usize::from(a / 4 == b / 4),
            (None, Some(hive)) => {
                usize::from(hive > 0 && a.hive == b.hive) + 2 * usize::from(a.pci == b.pci)
            }
            (None, None) => direct(a, b).min(direct(b, a)) + switched[first].min(switched[second]),
        };
        Closeness {
            links,
            path: path(a, b),
        }
    };
    (0..devices.len())
        .map(|a| (0..devices.len()).map(|b| pair(a, b)).collect())
        .collect()
}

/// The device itself, and all that links lead to from it in any number of hops.
pub fn linked_with(devices: &[&Position], first: usize) -> Vec<usize> {
    let (closeness, mut group, mut visited) = (matrix(devices), vec![first], 0);
    while let Some(&from) = group.get(visited) {
        for (to, pair) in closeness[from].iter().enumerate() {
            if pair.links > 0 && !group.contains(&to) {
                group.push(to);
            }
        }
        visited += 1;
    }
    group
}

fn path(a: &Position, b: &Position) -> Path {
    if a.board.is_some() && a.board == b.board {
        return Path::SameBoard;
    }
    match a
        .bridges
        .iter()
        .zip(&b.bridges)
        .take_while(|(a, b)| a == b)
        .count()
    {
        0 if a.numa.is_some() && a.numa == b.numa => Path::SameCpu,
        0 => Path::AcrossCpus,
        1 => Path::HostBridge,
        // Below a shared switch each has only that switch's downstream port.
        shared if a.bridges.len().max(b.bridges.len()) <= shared + 1 => Path::OneSwitch,
        _ => Path::SeveralSwitches,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(pci: &str, bridges: &str, numa: u32, nvlinks: &[&str]) -> Position {
        let (bridges, nvlinks) = (
            bridges.split('/').map(String::from).collect(),
            nvlinks.iter().map(|&end| end.into()).collect(),
        );
        Position {
            pci: pci.into(),
            bridges,
            numa: Some(numa),
            nvlinks,
            ..Position::default()
        }
    }

    #[test]
    fn the_bridges_above_two_devices_give_their_path() {
        let to = |bridges, numa| {
            path(
                &at("a", "host/port/up/down0", 0, &[]),
                &at("b", bridges, numa, &[]),
            )
        };
        assert_eq!(to("host/port/up/down1", 0), Path::OneSwitch);
        assert_eq!(to("host/port/up/down1/up2/down2", 0), Path::SeveralSwitches);
        assert_eq!(to("host/port2", 0), Path::HostBridge);
        assert_eq!(
            (to("host2/port3", 0), to("host2/port3", 1)),
            (Path::SameCpu, Path::AcrossCpus)
        );
    }

    #[test]
    fn links_count_whether_direct_or_through_a_switch() {
        let gpus = [
            at("a", "", 0, &["b", "b", "switch"]),
            at("b", "", 0, &["a", "a"]),
            at("c", "", 0, &["switch", "switch"]),
        ];
        let matrix = matrix(&gpus.iter().collect::<Vec<_>>());
        assert_eq!(
            (matrix[0][1].links, matrix[0][2].links, matrix[1][2].links),
            (2, 1, 0)
        );
    }
}

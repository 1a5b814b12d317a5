//! The files that a machine with this hardware has: sysfs, procfs and device nodes.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::mig::{INSTANCE_IDS, capability};
use crate::{Hardware, Sim};

pub const CHANNEL_MAJOR: u32 = 243;
pub const IMEX_CAPABILITY: &str = "dev/nvidia-caps/nvidia-cap4323";
pub const IMEX_RECOVERY_FILE: &str = "var/run/nvidia-imex/persist.dat";

pub fn pci_address(bus: u8) -> String {
    format!("0000:{bus:02x}:00.0")
}

fn write(path: &Path, text: impl std::fmt::Display) -> std::io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let draft = path.with_extension("new");
    fs::write(&draft, format!("{text}\n"))?;
    fs::rename(draft, path)
}

fn link(path: &Path, target: &str) -> std::io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    if path.is_symlink() {
        Ok(())
    } else {
        symlink(target, path)
    }
}

/// It lists every instance that there could be.
fn mig_minors() -> String {
    let mut lines = vec!["config 1".to_owned(), "monitor 2".to_owned()];
    for gpu in 0..16 {
        for instance in 0..INSTANCE_IDS {
            let first = capability(gpu, instance);
            lines.push(format!("gpu{gpu}/gi{instance}/access {first}"));
            lines.extend(
                (0..8).map(|id| format!("gpu{gpu}/gi{instance}/ci{id}/access {}", first + 1 + id)),
            );
        }
    }
    lines.join("\n")
}

impl Hardware {
    /// Each as its path under `/dev`, major and minor.
    pub fn nvidia_nodes(&self) -> Vec<(String, u32, u32)> {
        let control = [
            ("nvidiactl".into(), 195, 255),
            ("nvidia-uvm".into(), 239, 0),
        ];
        self.gpus
            .iter()
            .map(|gpu| (format!("nvidia{}", gpu.minor), 195, gpu.minor))
            .chain(control)
            .collect()
    }

    pub fn gaudi_nodes(&self) -> Vec<(String, u32, u32)> {
        let nodes = |n: u32| {
            [
                (format!("accel/accel{n}"), 261, n),
                (format!("accel/accel_controlD{n}"), 262, n),
                (format!("infiniband/uverbs{n}"), 231, 192 + n),
            ]
        };
        self.cards
            .iter()
            .flat_map(|card| nodes(card.minor))
            .collect()
    }
}

impl Sim {
    pub fn sysfs(&self) -> PathBuf {
        self.0.join("sys")
    }

    pub fn procfs(&self) -> PathBuf {
        self.0.join("proc")
    }

    pub fn card_attribute(&self, minor: u32, name: &str) -> PathBuf {
        self.sysfs()
            .join(format!("class/accel/accel{minor}/device/{name}"))
    }

    pub fn set_card_status(&self, minor: u32, status: &str) -> std::io::Result<()> {
        write(&self.card_attribute(minor, "status"), status)
    }

    pub(crate) fn boot_id_file(&self) -> PathBuf {
        self.procfs().join("sys/kernel/random/boot_id")
    }

    pub fn set_boot_id(&self, id: &str) -> std::io::Result<()> {
        write(&self.boot_id_file(), id)
    }

    /// Two neighbours share a PCIe switch.
    fn pci_device(&self, position: usize, bus: u8, numa: i32) -> std::io::Result<PathBuf> {
        let (address, port) = (pci_address(bus), position / 2);
        let place = format!(
            "devices/pci0000:{:02x}/0000:00:{port:02x}.0/0000:f0:00.0/0000:f1:{position:02x}.0/{address}",
            numa.max(0) * 0x80
        );
        link(
            &self.sysfs().join("bus/pci/devices").join(&address),
            &format!("../../../{place}"),
        )?;
        let folder = self.sysfs().join("bus/pci/devices").join(&address);
        fs::create_dir_all(self.sysfs().join(place))?;
        write(&folder.join("numa_node"), numa).map(|()| folder)
    }

    /// Puts this hardware in the machine, also while it runs.
    pub fn plug(&self, hardware: &Hardware) -> anyhow::Result<()> {
        for (position, gpu) in hardware.gpus.iter().enumerate() {
            self.pci_device(position, gpu.bus, gpu.numa)?;
            fs::write(self.users_file(&gpu.uuid), "")?;
        }
        for card in &hardware.cards {
            let folder = self.pci_device(
                16 + card.module as usize,
                card.bus,
                (card.module / 4).try_into()?,
            )?;
            fs::create_dir_all(folder.join(format!("infiniband_verbs/uverbs{}", card.minor)))?;
            let (address, module) = (pci_address(card.bus), card.module.to_string());
            let attributes = [
                ("pci_addr", &*address),
                ("module_id", &module),
                ("device_type", "GAUDI3"),
                ("driver_ver", "1.22.0"),
                ("status", "Operational"),
                ("vendor", "0x1da3"),
            ];
            attributes
                .iter()
                .try_for_each(|(name, value)| write(&folder.join(name), value))?;
            link(
                &self
                    .sysfs()
                    .join(format!("class/accel/accel{}/device", card.minor)),
                &format!("../../../bus/pci/devices/{address}"),
            )?;
        }
        // Another vendor's accelerator.
        write(&self.card_attribute(63, "vendor"), "0x8086")?;
        let majors = format!(
            "Character devices:\n195 nvidia\n{CHANNEL_MAJOR} nvidia-caps-imex-channels\n242 nvidia-caps\n\nBlock devices:\n  8 sd"
        );
        write(&self.procfs().join("devices"), majors)?;
        write(
            &self
                .procfs()
                .join("driver/nvidia/capabilities/fabric-imex-mgmt"),
            "DeviceFileMinor: 4323\nDeviceFileMode: 256\nDeviceFileModify: 1",
        )?;
        write(
            &self.procfs().join("driver/nvidia-caps/mig-minors"),
            mig_minors(),
        )?;
        fs::write(self.users_file(crate::NODE), "")?;
        Ok(write(
            &self.0.join("hardware.json"),
            serde_json::to_string(hardware)?,
        )?)
    }
}

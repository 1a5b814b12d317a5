//! The files that amdgpu gives a machine. KFD's come first, made up or from a capture, and the others follow from those.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::machine::Machine;

/// The driver makes seven for each GPU that can be partitioned, whatever its mode.
const PLATFORM_DEVICES: u64 = 7;
const MI300X: u64 = 0x74a1;

fn write(path: &Path, text: impl std::fmt::Display) -> Result<()> {
    fs::create_dir_all(path.parent().context("no folder")?)?;
    let draft = path.with_extension("new");
    fs::write(&draft, format!("{text}\n"))?;
    Ok(fs::rename(draft, path)?)
}

pub fn address(gpu: u64) -> String {
    format!("0000:{:02x}:00.0", bus(gpu))
}

fn bus(gpu: u64) -> u64 {
    0x05 + gpu * 0x20
}

pub struct Amd<'a>(pub &'a Machine);

impl Amd<'_> {
    pub fn kfd_nodes(&self) -> PathBuf {
        self.0.sim.sysfs().join("class/kfd/kfd/topology/nodes")
    }

    fn folder(&self, address: &str) -> PathBuf {
        self.0.sim.sysfs().join("bus/pci/devices").join(address)
    }

    pub fn set_errors(&self, address: &str, uncorrectable: u32, correctable: u32) -> Result<()> {
        write(
            &self.folder(address).join("ras/umc_err_count"),
            format!("ue: {uncorrectable}\nce: {correctable}\nde: 0"),
        )
    }

    fn set_mode(&self, address: &str, parts: u64) -> Result<()> {
        let folder = self.folder(address);
        let (compute, memory) = match parts {
            1 => ("SPX", "NPS1"),
            2 => ("DPX", "NPS2"),
            _ => ("CPX", "NPS4"),
        };
        write(&folder.join("current_compute_partition"), compute)?;
        write(&folder.join("current_memory_partition"), memory)
    }

    /// A CPU, and MI300X GPUs with so many partitions each. It also changes the modes of a running machine.
    pub fn plug(&self, partitions: &[u64]) -> Result<()> {
        write(
            &self.kfd_nodes().join("0/properties"),
            "cpu_cores_count 48\nsimd_count 0\ndrm_render_minor 0",
        )?;
        for (gpu, &parts) in (0..).zip(partitions) {
            let node = |part: u64| self.kfd_nodes().join((1 + gpu * 8 + part).to_string());
            if node(parts - 1).exists() && (parts == 8 || !node(parts).exists()) {
                continue;
            }
            // A GPU leaves KFD while its mode changes.
            if node(0).exists() {
                (0..8).for_each(|part| _ = fs::remove_dir_all(node(part)));
                self.set_mode(&address(gpu), parts)?;
            }
            for part in 0..parts {
                let folder = node(part);
                let (location, minor) = (bus(gpu) << 8 | part, 128 + gpu * 8 + part);
                write(
                    &folder.join("mem_banks/0/properties"),
                    format!("heap_type 1\nsize_in_bytes {}", 206_141_652_992 / parts),
                )?;
                write(
                    &folder.join("properties"),
                    format!(
                        "simd_count {}\nsimd_per_cu 4\ngfx_target_version 90402\ndevice_id {MI300X}\nlocation_id {location}\ndomain 0\n\
                     drm_render_minor {minor}\nhive_id 15188982192727901047\nlocal_mem_size 0\nnum_xcc {}",
                        1216 / parts,
                        8 / parts
                    ),
                )?;
            }
        }
        self.complete()
    }

    /// Makes the PCI and platform devices, and the device nodes, for what KFD lists.
    pub fn complete(&self) -> Result<()> {
        let mut gpus = Vec::new();
        for entry in fs::read_dir(self.kfd_nodes())? {
            let text = fs::read_to_string(entry?.path().join("properties"))?;
            let get = |name: &str| {
                text.lines()
                    .find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok())
                    .unwrap_or(0)
            };
            if get("drm_render_minor") > 0 && get("location_id").trailing_zeros() >= 3 {
                let parts = (get("device_id") == MI300X).then(|| 8 / get("num_xcc"));
                gpus.push((get("drm_render_minor"), get("location_id") >> 8, parts));
            }
        }
        gpus.sort_unstable();
        let sysfs = self.0.sim.sysfs();
        write(&sysfs.join("module/amdgpu/version"), "6.12.12")?;
        write(&sysfs.join("module/amdgpu/drivers/pci:amdgpu/new_id"), "")?;
        write(&self.0.root().join("dev/kfd"), "")?;
        for (number, &(minor, bus, parts)) in (0..).zip(&gpus) {
            let (address, numa) = (
                format!("0000:{bus:02x}:00.0"),
                number * 2 / gpus.len() as u64,
            );
            let (folder, real) = (
                self.folder(&address),
                sysfs.join(format!("devices/pci0000:{bus:02x}/{address}")),
            );
            if !folder.exists() {
                write(&real.join("numa_node"), numa)?;
                fs::create_dir_all(self.folder(""))?;
                symlink(&real, &folder)?;
                symlink(
                    &real,
                    sysfs
                        .join("module/amdgpu/drivers/pci:amdgpu")
                        .join(&address),
                )?;
                self.set_errors(&address, 0, 0)?;
            }
            self.add_drm(&folder, minor)?;
            // Some boards give no name.
            write(
                &folder.join("product_name"),
                parts.map_or("", |_| "AMD Instinct MI300X (OAM)"),
            )?;
            let Some(parts) = parts else { continue };
            self.set_mode(&address, parts)?;
            for part in 0..PLATFORM_DEVICES {
                let name = format!(
                    "devices/platform/amdgpu_xcp_{}",
                    number * PLATFORM_DEVICES + part
                );
                self.add_drm(&sysfs.join(name), minor + 1 + part)?;
            }
        }
        Ok(())
    }

    /// `card0` is the board's own display.
    fn add_drm(&self, device: &Path, minor: u64) -> Result<()> {
        for name in [format!("card{}", minor - 127), format!("renderD{minor}")] {
            fs::create_dir_all(device.join("drm").join(&name))?;
            write(&self.0.root().join("dev/dri").join(name), "")?;
        }
        Ok(())
    }
}

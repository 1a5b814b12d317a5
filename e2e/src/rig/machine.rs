//! One node's simulated hardware, and the vendors' software as it would be installed there.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use oarlock_hardware::{Hardware, Sim};

use super::built;

pub const DRIVER_VERSION: &str = "580.178.04";

pub struct Machine {
    pub name: String,
    pub dir: PathBuf,
    pub hardware: Hardware,
    pub sim: Sim,
}

/// A link would lead a stand-in to the build folder, where it finds no hardware.
pub fn place(file: &str, at: &Path) -> Result<()> {
    fs::create_dir_all(at.parent().unwrap_or(at))?;
    let (file, draft) = (built(file)?, at.with_extension("draft"));
    if fs::hard_link(&file, &draft).is_err() {
        // Another process copies it, since a file that this one has open for writing cannot be run.
        super::process::run(std::process::Command::new("cp").arg(&file).arg(&draft))?;
    }
    // A rename onto another link of the same file would leave the draft behind.
    _ = fs::remove_file(at);
    Ok(fs::rename(draft, at)?)
}

impl Machine {
    pub fn new(name: &str, dir: &Path, hardware: Hardware) -> Result<Self> {
        let sim = Sim(dir.join("root/usr/sim"));
        sim.plug(&hardware)?;
        sim.set_boot_id("first")?;
        fs::write(dir.join("name"), name)?;
        Ok(Self {
            name: name.into(),
            dir: dir.into(),
            hardware,
            sim,
        })
    }

    /// The files that stand for the host's `/`.
    pub fn root(&self) -> PathBuf {
        self.dir.join("root")
    }

    pub fn gpu(&self, index: usize) -> &str {
        &self.hardware.gpus[index].uuid
    }

    /// As Debian's packages lay it out.
    pub fn install_nvidia_driver(root: &Path, version: &str) -> Result<()> {
        let libraries = root.join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH));
        Self::place_nvidia_driver(&root.join("usr/bin"), &libraries, version)
    }

    /// Removes the libraries of another version that is there.
    pub fn place_nvidia_driver(programs: &Path, libraries: &Path, version: &str) -> Result<()> {
        for program in [
            "nvidia-cuda-mps-control",
            "nvidia-imex",
            "nvidia-imex-ctl",
            "nvidia-smi",
        ] {
            place("vendor-program", &programs.join(program))?;
        }
        for library in ["libcuda", "libnvidia-ml"] {
            let (file, link) = (
                format!("{library}.so.{version}"),
                libraries.join(format!("{library}.so.1")),
            );
            if let Ok(old) = fs::read_link(&link) {
                fs::remove_file(libraries.join(old))?;
                fs::remove_file(&link)?;
            }
            place("liboarlock_hardware.so", &libraries.join(&file))?;
            std::os::unix::fs::symlink(file, link)?;
        }
        Ok(())
    }

    pub fn install_toolkit(folder: &Path) -> Result<()> {
        ["nvidia-ctk", "nvidia-cdi-hook", "nvidia-container-runtime"]
            .into_iter()
            .try_for_each(|program| place("vendor-program", &folder.join(program)))
    }

    /// Only where there are cards.
    pub fn install_gaudi_software(&self) -> Result<()> {
        let root = self.root();
        fs::create_dir_all(root.join("etc/habanalabs"))?;
        if !self.hardware.cards.is_empty() {
            place(
                "vendor-program",
                &root.join("usr/bin/habana-container-hook"),
            )?;
            place(
                "liboarlock_hardware.so",
                &root.join("usr/lib/habanalabs/libhlml.so"),
            )?;
            fs::write(
                root.join("etc/habanalabs/gaudinet.json"),
                "{\"NIC_NET_CONFIG\": []}\n",
            )?;
        }
        Ok(())
    }
}

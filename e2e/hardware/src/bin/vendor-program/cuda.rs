//! What every CUDA program does first.

use std::path::Path;

use anyhow::ensure;
use oarlock_hardware::Sim;

/// Finds the driver's library as the loader would, and starts it.
#[allow(unsafe_code)]
pub fn init() -> anyhow::Result<()> {
    // SAFETY: the library has no initialiser, and this is the signature in CUDA's header.
    let code = unsafe {
        let library = libloading::Library::new("libcuda.so.1")?;
        library.get::<unsafe extern "C" fn(u32) -> i32>(b"cuInit")?(0)
    };
    ensure!(code == 0, "cuInit failed with code {code}");
    Ok(())
}

/// A daemon's start. One that is not isolated sees this machine's files, which have neither the library nor a device.
pub fn attach(sim: &Sim, subject: &str) -> anyhow::Result<()> {
    if sim.root() == Path::new("/") {
        init()?;
    }
    sim.open_driver(subject)
}

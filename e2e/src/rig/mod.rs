//! A real Kubernetes control plane on this machine, with real or simulated nodes.

pub mod amd;
pub mod control_plane;
pub mod dra;
pub mod frameworks;
pub mod guard;
pub mod kube;
pub mod kubelet;
pub mod machine;
pub mod process;
pub mod proxy;
pub mod real;
pub mod rival;
pub mod simulated;
pub mod terminal;
pub mod tools;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::runtime::Runtime;

#[allow(clippy::expect_used, reason = "nothing can run without it")]
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("a tokio runtime"));

const DEADLINE: Duration = Duration::from_secs(90);

/// A path in the source tree.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Something that cargo built beside this program. `OARLOCK_E2E_BINARY` names another build of the product.
pub fn built(name: &str) -> Result<PathBuf> {
    let chosen = std::env::var_os("OARLOCK_E2E_BINARY")
        .filter(|_| name == "oarlock")
        .map(PathBuf::from);
    let path = chosen.unwrap_or(std::env::current_exe()?.with_file_name(name));
    path.exists()
        .then_some(path)
        .with_context(|| format!("{name} is not built: run `cargo build --workspace`"))
}

/// Tries until the check passes. At the deadline, its last complaint is the error.
pub fn until<T>(what: &str, check: impl FnMut() -> Result<T>) -> Result<T> {
    within(DEADLINE, what, check)
}

pub fn within<T>(limit: Duration, what: &str, mut check: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match check() {
            Err(_) if start.elapsed() < limit => {
                std::thread::sleep(
                    (start.elapsed() / 10)
                        .clamp(Duration::from_millis(20), Duration::from_millis(250)),
                );
            }
            result => return result.with_context(|| format!("waited {limit:?} for {what}")),
        }
    }
}

/// For what must not happen: the check has to pass for the whole time.
pub fn throughout(time: Duration, what: &str, mut check: impl FnMut() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    while start.elapsed() < time {
        check().with_context(|| format!("expected {what}"))?;
        std::thread::sleep(Duration::from_millis(200));
    }
    Ok(())
}

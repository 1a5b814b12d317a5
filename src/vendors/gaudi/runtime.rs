//! The files of Intel's container runtime, which give a container the cards' network ports.

use std::path::PathBuf;

use crate::host::Root;
use crate::vendors::config::{read_toml, setting};
use crate::vendors::options::NodeOptions;

const NETWORK_FILE: &str = "/etc/habanalabs/gaudinet.json";
/// Where Intel's Base Operator puts the hook.
const OPERATORS_HOOK: &str = "/usr/local/habana/bin/habana-container-hook";
pub const CONFIG: &str = "/etc/habana-container-runtime/config.toml";

/// An empty one breaks Intel's collective library, and counts as none.
pub fn network_file(root: &Root) -> Option<&'static str> {
    let file = root.resolve(NETWORK_FILE).metadata().ok()?;
    (file.is_file() && file.len() > 0).then_some(NETWORK_FILE)
}

pub fn hook(options: &NodeOptions) -> Option<PathBuf> {
    [options.gaudi_hook.clone(), OPERATORS_HOOK.into()]
        .into_iter()
        .find(|path| options.host.root().has(path))
}

/// Called from a CDI spec, the hook describes the ports to a container only in this mode.
pub fn is_in_cdi_mode(root: &Root) -> Result<bool, String> {
    let config = read_toml(root, CONFIG)?;
    let mode = setting(&config, "habana-container-runtime.mode");
    Ok(mode.and_then(toml::Value::as_str) == Some("cdi"))
}

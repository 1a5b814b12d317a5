//! The files of Intel's container runtime, which give a container the cards' network ports.

use std::path::PathBuf;

use crate::agent::options::NodeOptions;
use crate::host::Root;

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
pub fn is_in_cdi_mode(config: &str) -> Result<bool, String> {
    let config: toml::Table = config
        .parse()
        .map_err(|error: toml::de::Error| error.message().to_owned())?;
    let mode = config
        .get("habana-container-runtime")
        .and_then(|runtime| runtime.get("mode")?.as_str());
    Ok(mode == Some("cdi"))
}

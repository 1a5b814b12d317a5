//! The vendors' configuration files.

use std::path::Path;

use crate::host::Root;

/// One of a vendor's configuration files. A missing one sets nothing.
pub fn read_toml(root: &Root, path: impl AsRef<Path>) -> Result<toml::Table, String> {
    let path = path.as_ref();
    let text = match std::fs::read_to_string(root.resolve(path)) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => String::new(),
        text => text.map_err(|error| format!("{} cannot be read: {error}", path.display()))?,
    };
    text.parse().map_err(|error: toml::de::Error| {
        format!("{} is not valid TOML: {}", path.display(), error.message())
    })
}

/// The value at a dotted key.
pub fn setting<'a>(config: &'a toml::Table, key: &str) -> Option<&'a toml::Value> {
    let mut names = key.split('.');
    let first = config.get(names.next()?)?;
    names.try_fold(first, |table, name| table.get(name))
}

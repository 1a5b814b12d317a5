//! The agent's files in the state folder. Each holds one part, so that a damaged one loses only that.

use std::collections::HashMap;
use std::fs::{DirBuilder, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u32,
    data: T,
}

pub struct Store {
    folder: PathBuf,
    written: Mutex<HashMap<&'static str, Vec<u8>>>,
}

impl Store {
    pub fn new(state_dir: &Path) -> Self {
        Self {
            folder: state_dir.join("agent"),
            written: Mutex::default(),
        }
    }

    pub fn read<T: DeserializeOwned + Default>(&self, name: &str) -> anyhow::Result<T> {
        match std::fs::read(self.folder.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(T::default()),
            bytes => {
                let Envelope { version, data } =
                    serde_json::from_slice::<Envelope<serde_json::Value>>(&bytes?)?;
                ensure!(
                    version == VERSION,
                    "it has version {version}, and this agent reads {VERSION}"
                );
                Ok(serde_json::from_value(data)?)
            }
        }
    }

    /// A file that cannot be read is kept under another name, described in `losses`, and replaced by the default.
    pub fn load<T: DeserializeOwned + Default>(&self, name: &str, losses: &mut Vec<String>) -> T {
        self.read(name).unwrap_or_else(|error| {
            let path = self.folder.join(name);
            let aside = path.with_extension("unreadable");
            let kept = std::fs::rename(&path, &aside)
                .map(|()| format!("; it is kept as {}", aside.display()));
            let loss = format!(
                "cannot read {}: {error}{}",
                path.display(),
                kept.unwrap_or_default()
            );
            tracing::error!("{loss}");
            losses.push(loss);
            T::default()
        })
    }

    /// Writes only a change.
    pub fn save(&self, name: &'static str, data: &impl Serialize) -> anyhow::Result<()> {
        let bytes = serde_json::to_vec(&Envelope {
            version: VERSION,
            data,
        })?;
        let mut written = self.written.lock();
        if written.get(name) != Some(&bytes) {
            write_atomically(&self.folder.join(name), &bytes)?;
            written.insert(name, bytes);
        }
        Ok(())
    }
}

/// A reader sees the old file or the new one, also after a power cut.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> anyhow::Result<()> {
    let write = || {
        let folder = path.parent().unwrap_or(path);
        DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(folder)?;
        let mut file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o644))
            .tempfile_in(folder)?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(folder)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// A file that is not there counts as removed.
pub fn remove(file: &Path) -> anyhow::Result<()> {
    match std::fs::remove_file(file) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot remove {}", file.display()))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unreadable_file_is_reported_and_kept() {
        let dir = tempfile::tempdir().unwrap();
        let (store, mut losses) = (Store::new(dir.path()), Vec::new());
        store.save("a.json", &vec![1]).unwrap();
        assert_eq!(
            (store.load::<Vec<u8>>("a.json", &mut losses), losses.len()),
            (vec![1], 0)
        );
        for (damage, cause) in [
            ("{\"version\":1,\"da", "EOF"),
            ("{\"version\":2,\"data\":[1]}", "version 2"),
        ] {
            std::fs::write(dir.path().join("agent/a.json"), damage).unwrap();
            assert!(store.load::<Vec<u8>>("a.json", &mut losses).is_empty());
            assert!(losses.pop().unwrap().contains(cause));
            assert_eq!(
                std::fs::read_to_string(dir.path().join("agent/a.unreadable")).unwrap(),
                damage
            );
        }
    }
}

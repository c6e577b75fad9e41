//! The cache's files. A file gets its name only when it is whole and on disk, and only the holder of
//! its folder's lock writes. So readers need no lock, and a killed writer leaves nothing misleading.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use ring::digest::{Digest, SHA256, digest};
use serde::de::DeserializeOwned;

use crate::error::{AtPath, Error, Result};

/// Creates the folder and waits for its lock, which ends with the returned file or with the process.
pub(crate) fn lock(directory: &Path) -> Result<File> {
    fs::create_dir_all(directory).at(directory)?;
    let path = directory.join(".lock");
    let file = File::create(&path).at(&path)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            tracing::warn!("waiting for another process that is fetching into {}", directory.display());
            file.lock().at(&path)?;
        }
        Err(TryLockError::Error(error)) => return Err(error).at(&path),
    }
    Ok(file)
}

/// Where `path` is written before it is whole.
pub(crate) fn partial(path: &Path) -> PathBuf {
    path.with_added_extension("part")
}

/// Gives `file`, which is open at `partial(path)`, its name.
pub(crate) fn publish(file: File, path: &Path) -> Result<()> {
    file.sync_all().at(path)?;
    fs::rename(partial(path), path).at(path)
}

pub(crate) fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = File::create(partial(path)).at(path)?;
    file.write_all(bytes).at(path)?;
    publish(file, path)
}

pub(crate) fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error).at(path),
        _ => Ok(()),
    }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_slice(&fs::read(path).at(path)?).map_err(|error| Error::checkpoint(path, error))
}

/// The files in a folder and one level below, where repositories keep split models, as sorted relative names.
pub(crate) fn list(folder: &Path) -> Result<Vec<String>> {
    let names_in = |folder: &Path| {
        let entries = fs::read_dir(folder).at(folder)?.flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        Ok(names.filter(|name| !name.starts_with('.')).collect::<Vec<_>>())
    };
    let mut names = Vec::new();
    for name in names_in(folder)? {
        match names_in(&folder.join(&name)) {
            Ok(inner) => names.extend(inner.iter().map(|inner| format!("{name}/{inner}"))),
            Err(_) => names.push(name),
        }
    }
    names.sort();
    Ok(names)
}

/// Whether a name from a listing or an index stays inside the folder that it is joined to.
pub(crate) fn is_plain_name(name: &str) -> bool {
    name.split('/').all(|part| !part.is_empty() && !part.starts_with('.'))
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    hex(digest(&SHA256, bytes))
}

pub(crate) fn hex(digest: Digest) -> String {
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

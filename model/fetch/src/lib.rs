//! Turns what the user gave as `--model` into a GGUF file on this machine, downloading and converting as
//! needed. `docs/models.md` describes the cache.

mod choice;
mod convert;
mod download;
mod error;
mod files;
mod hub;
mod progress;
mod repository;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use self::choice::Choice;
pub use self::error::Error;
use self::error::{AtPath, Result};
pub use self::hub::Hub;
use self::repository::Repository;

pub const DEFAULT_MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

/// `model` is a GGUF file, a checkpoint's folder, `FOLDER[:QUANT]` for a folder of GGUF files, or
/// `OWNER/REPO[:QUANT]` on Hugging Face. This blocks while it downloads or converts, and uses the network
/// only for what `cache_dir` lacks.
pub fn resolve(model: &str, cache_dir: &Path) -> Result<PathBuf> {
    resolve_with(&Hub::from_env(), model, cache_dir)
}

pub fn resolve_with(hub: &Hub, model: &str, cache_dir: &Path) -> Result<PathBuf> {
    let (name, quant) = match model.rsplit_once(':') {
        Some((name, quant)) if !Path::new(model).exists() => {
            (name, Some(quant).filter(|quant| !quant.is_empty()))
        }
        _ => (model, None),
    };
    let path = Path::new(name);
    if path.is_dir() {
        return resolve_folder(path, quant, cache_dir);
    }
    if path.exists() && quant.is_none() {
        return match path.parent() {
            Some(folder) if name.ends_with(".safetensors") => {
                convert_folder(&Path::new(".").join(folder), cache_dir)
            }
            _ => Ok(path.to_owned()),
        };
    }
    if is_repository_name(name) {
        return Repository::new(hub, name, cache_dir.join("models/hub").join(name)).resolve(quant);
    }
    // A path below a folder that may not be searched also seems not to exist.
    Path::new(model).try_exists().at(Path::new(model))?;
    Err(Error::NoSuchFile(model.to_owned()))
}

fn is_repository_name(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    let is_file_name = name.ends_with(".gguf") || name.ends_with(".safetensors");
    !is_file_name && name.split_once('/').is_some_and(|(owner, repo)| is_part(owner) && is_part(repo))
}

fn resolve_folder(folder: &Path, quant: Option<&str>, cache_dir: &Path) -> Result<PathBuf> {
    let names = files::list(folder)?;
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    match choice::choose(&folder.to_string_lossy(), &names, quant)? {
        Choice::Gguf(shards) => Ok(folder.join(&shards[0])),
        Choice::Checkpoint => convert_folder(folder, cache_dir),
    }
}

/// Each folder has one place in the cache, which is written again when its files change.
fn convert_folder(folder: &Path, cache_dir: &Path) -> Result<PathBuf> {
    let folder = folder.canonicalize().at(folder)?;
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let place = &files::sha256(folder.as_os_str().as_bytes())[..16];
    let directory = cache_dir.join("models/local").join(place);
    let (target, stamp) = (convert::target(&directory, &name), convert::stamp(&folder)?);
    if !convert::is_current(&target, &stamp) {
        let _lock = files::lock(&directory)?;
        if !convert::is_current(&target, &stamp) {
            convert::convert(&folder, &name, &stamp, &target)?;
        }
    }
    Ok(target)
}

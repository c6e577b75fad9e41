//! Turns what the user gave as `--model` into a GGUF file on this machine, downloading and converting as
//! needed. `docs/models.md` describes the names and the cache.

mod cache;
mod choice;
mod conversion;
mod convert;
mod download;
mod error;
mod files;
mod headers;
mod hf_home;
mod hub;
mod inventory;
mod library;
mod name;
mod progress;
mod projector;
mod snapshot;
mod transfer;

use std::path::{Path, PathBuf};

pub use self::error::Error;
pub use self::files::{expand_tilde, free_bytes};
pub use self::headers::Headers;
pub use self::hub::Hub;
pub use self::inventory::{CachedModel, State};
pub use self::library::{Library, Located};
pub use self::snapshot::Offer;

pub const DEFAULT_MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

/// The GGUF file of `model`, fetched if need be. See [`Library::locate`].
pub fn resolve(model: &str, cache_dir: &Path) -> Result<PathBuf, Error> {
    Library::from_env(cache_dir).locate(model)?.fetch()
}

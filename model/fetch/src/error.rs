//! Why a model could not be had. Each message is one line that names the cause.

use std::io;
use std::path::{Path, PathBuf};

use indicatif::HumanBytes;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}: no such file or folder")]
    NoSuchFile(String),
    #[error("{}: {error}", path.display())]
    Io { path: PathBuf, error: io::Error },
    #[error("{0} holds neither a GGUF model nor a safetensors checkpoint")]
    NoModel(String),
    #[error("{place} has no {quant} model; it has {available}")]
    NoSuchQuant { place: String, quant: String, available: String },
    #[error("{place} has several models that fit; add one of these after a colon: {available}")]
    Ambiguous { place: String, available: String },
    #[error("{repository} lacks {file}")]
    NotInRepository { repository: String, file: String },
    #[error(
        "{repository}: no such file or folder, and no such repository at {endpoint} (a private one needs `hf auth login` or HF_TOKEN)"
    )]
    NoSuchRepository { repository: String, endpoint: String },
    #[error(
        "{repository} is not a local file or folder, nor in the cache, and {endpoint} cannot be reached: {cause}"
    )]
    Unreachable { repository: String, endpoint: String, cause: String },
    #[error(
        "access to {url} was refused (HTTP {status}): accept the model's terms on its page, and run `hf auth login` or set HF_TOKEN"
    )]
    Refused { url: String, status: u16 },
    #[error("cannot download {url}: {cause}; what has arrived is kept for the next start")]
    Download { url: String, cause: String },
    #[error("the download of {url} was discarded: expected {expected}, got {actual}")]
    Corrupt { url: String, expected: String, actual: String },
    #[error("{0} has no vision projector (a file such as mmproj-F16.gguf): name one with --mmproj")]
    NoProjector(String),
    #[error("{endpoint} has no repository {repository} with a revision {revision}")]
    NoSuchRevision { repository: String, revision: String, endpoint: String },
    #[error("{0} needs the hub, but HF_HUB_OFFLINE is set")]
    Offline(String),
    #[error(
        "too little disk space in {}: {} is needed, but {} is free; make room, or choose another --cache-dir",
        dir.display(), HumanBytes(*needed_bytes), HumanBytes(*free_bytes)
    )]
    NoRoom { dir: PathBuf, needed_bytes: u64, free_bytes: u64 },
    #[error("{0} is not in Terrace's cache: `terrace models list` shows what is")]
    NotCached(String),
    #[error("{0} is in Hugging Face's cache, which Terrace only reads: delete it with `hf cache rm`")]
    InHuggingFaceCache(String),
    #[error("several models fit; name one of these, or add --all: {0}")]
    SeveralCached(String),
    /// Any other error while only headers were read, reworded to name the model.
    #[error("{0}")]
    Headers(String),
    #[error("{}: {problem}", path.display())]
    Checkpoint { path: PathBuf, problem: String },
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn checkpoint(path: &Path, problem: impl ToString) -> Self {
        Self::Checkpoint { path: path.to_owned(), problem: problem.to_string() }
    }
}

pub(crate) trait AtPath<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> AtPath<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::Io { path: path.to_owned(), error })
    }
}

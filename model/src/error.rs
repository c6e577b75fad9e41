//! Why a model cannot be used. Each message is one line that names the file and the cause.

use std::fmt::Debug;
use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct Error {
    pub path: PathBuf,
    pub problem: Problem,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Text that comes from the file is printed with `{:?}`, which keeps a damaged name on one line.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("no such file")]
    Missing,
    #[error("shard {number} of {count} of this model is missing")]
    MissingShard { number: usize, count: usize },
    #[error("{0}")]
    Io(io::Error),
    #[error("not a regular file")]
    NotAFile,
    #[error("not a GGUF file: it starts with \"{}\", not \"GGUF\"", .0.escape_ascii())]
    NotGguf(Vec<u8>),
    #[error("GGUF version {0} is not supported, only little-endian versions 2 and 3")]
    Version(u32),
    #[error("the file is truncated: expected {expected_bytes} bytes, found {actual_bytes}")]
    Truncated { expected_bytes: u64, actual_bytes: u64 },
    #[error(
        "the file is truncated in its header: expected at least {expected_bytes} bytes, found {actual_bytes}"
    )]
    TruncatedHeader { expected_bytes: u64, actual_bytes: u64 },
    #[error("the file was overwritten while it was in use")]
    Changed,
    #[error("the header is damaged: it claims {count} {what}, and the limit is {limit}")]
    AbsurdCount { what: &'static str, count: u64, limit: u64 },
    #[error("the header is damaged: {0}")]
    Damaged(String),
    #[error("the metadata lacks {0}")]
    MissingKey(String),
    #[error("the metadata's {key} is not {expected}")]
    WrongValue { key: String, expected: String },
    #[error("architecture {found:?} is not supported, only {supported}")]
    UnknownArchitecture { found: String, supported: String },
    #[error(
        "this file is Ollama's own, in a layout that is not supported: take one that llama.cpp has converted, such as \
         --model {instead}"
    )]
    OllamaLayout { instead: &'static str },
    #[error(
        "the weights have a Hadamard transform folded in ({0:?}), which is not supported: take a file without one"
    )]
    Hadamard(String),
    #[error("tensor {tensor:?} has type {found}, which is not supported, only {supported}")]
    UnknownTensorType { tensor: String, found: String, supported: String },
    #[error("tensor {0:?} is missing")]
    MissingTensor(String),
    #[error("tensor {0:?} belongs to a variant of the architecture that is not supported")]
    UnusedTensor(String),
    #[error("tensor {tensor:?} has shape {found:?}, but the metadata calls for {expected:?}")]
    WrongShape { tensor: String, found: Vec<usize>, expected: Vec<usize> },
    #[error("{what} is {found}, but must be {allowed}")]
    Unsupported { what: String, found: String, allowed: String },
    #[error("the file has no draft layer (no nextn tensors)")]
    NoDraft,
    #[error("the file holds a draft layer alone: give it to --mtp, beside its model")]
    DraftAlone,
    #[error("this draft layer is another model's: {what} is {found} here, and {expected} in the model")]
    DraftMismatch { what: String, found: String, expected: String },
    #[error("the file is no vision projector: its architecture is {0:?}, not \"clip\"")]
    NoProjector(String),
    #[error("a model of the architecture {found:?} cannot read pictures here, only {supported}")]
    NoVision { found: String, supported: String },
    #[error("the file system refuses direct reads of the n-gram table ({0}): leave out --ple-io direct")]
    NoDirectReads(io::Error),
    #[error("token {token} is outside the vocabulary of {vocab}")]
    TokenOutOfRange { token: u32, vocab: usize },
}

impl Problem {
    pub(crate) fn unsupported(what: impl ToString, found: impl ToString, allowed: impl ToString) -> Self {
        Self::Unsupported { what: what.to_string(), found: found.to_string(), allowed: allowed.to_string() }
    }

    pub(crate) fn draft_mismatch(what: &str, found: impl Debug, expected: impl Debug) -> Self {
        Self::DraftMismatch {
            what: what.to_owned(),
            found: format!("{found:?}"),
            expected: format!("{expected:?}"),
        }
    }

    pub(crate) fn at(self, path: &Path) -> Error {
        Error { path: path.to_owned(), problem: self }
    }
}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::NotFound { Self::Missing } else { Self::Io(error) }
    }
}

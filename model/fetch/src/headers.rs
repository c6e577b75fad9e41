//! A model's headers without its weights, so that it can be checked and planned for before a download.
//!
//! Each file is a temporary sparse file of its true name and length. So the ordinary reader opens and checks
//! it, and only the weights read as zeros.

use std::fs::File;
use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use tempfile::TempDir;
use terrace_model::{Gguf, Problem};

use crate::error::{AtPath, Error, Result};
use crate::progress::Progress;
use crate::transfer::Transfer;

/// The most that is downloaded of a model's headers together. The largest vocabularies take about 16 MiB.
const BUDGET_BYTES: u64 = 56 << 20;
/// Enough for a later shard of a split model, whose header lists only tensors.
const FIRST_STEP_BYTES: u64 = 128 << 10;
const LARGEST_STEP_BYTES: u64 = 4 << 20;

pub struct Headers {
    path: PathBuf,
    /// The folder that holds the sparse files, and the name of what they stand for.
    stand_in: Option<(TempDir, String)>,
    pub projector: Option<Box<Headers>>,
}

impl Headers {
    pub(crate) fn of_file(path: &Path) -> Self {
        Self { path: path.to_owned(), stand_in: None, projector: None }
    }

    /// `fill` writes the sparse files into the folder that it is given, and returns the one to open.
    pub(crate) fn make(origin: &str, fill: impl FnOnce(&Path) -> Result<PathBuf>) -> Result<Self> {
        let dir = TempDir::with_prefix("terrace-headers-").at(&std::env::temp_dir())?;
        let filled = fill(dir.path());
        let mut headers =
            Self { path: PathBuf::new(), stand_in: Some((dir, origin.to_owned())), projector: None };
        headers.path = filled.map_err(|error| Error::Headers(headers.reword(&error.to_string())))?;
        Ok(headers)
    }

    /// A GGUF file that opens as the model will. It lasts as long as `self`.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// An error's message, with the model's own name in place of the temporary folder's.
    pub fn reword(&self, message: &str) -> String {
        let message = &self.projector.as_ref().map_or_else(|| message.to_owned(), |own| own.reword(message));
        match &self.stand_in {
            Some((dir, origin)) => message.replace(&*dir.path().to_string_lossy(), origin),
            None => message.to_owned(),
        }
    }
}

/// Downloads the headers of one model's files, within one budget.
#[derive(Default)]
pub(crate) struct HeaderReader {
    spent_bytes: u64,
}

impl HeaderReader {
    /// Receives growing pieces of the file at `path` until `has_header`, and then extends it to `size_bytes`.
    pub(crate) fn read(
        &mut self,
        mut transfer: Transfer,
        path: &Path,
        size_bytes: u64,
        has_header: fn(&Path) -> bool,
    ) -> Result<()> {
        let mut received_bytes = 0;
        while received_bytes < size_bytes && (received_bytes == 0 || !has_header(path)) {
            let step = (3 * received_bytes)
                .clamp(FIRST_STEP_BYTES, LARGEST_STEP_BYTES)
                .min(size_bytes - received_bytes);
            self.spent_bytes += step;
            if self.spent_bytes > BUDGET_BYTES {
                let problem =
                    format!("the headers go on beyond {}, so this is no model", HumanBytes(BUDGET_BYTES));
                return Err(Error::checkpoint(path, problem));
            }
            received_bytes += step;
            transfer.receive(received_bytes, &mut Progress::Silent)?;
        }
        File::options().write(true).open(path).and_then(|file| file.set_len(size_bytes)).at(path)
    }
}

/// Any other error than a header's truncation is the model's own, and shows when it is opened.
pub(crate) fn has_gguf_header(path: &Path) -> bool {
    !Gguf::open(path).is_err_and(|error| matches!(error.problem, Problem::TruncatedHeader { .. }))
}

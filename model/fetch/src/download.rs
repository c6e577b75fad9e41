//! Downloads one file, going on from whatever an earlier attempt or process left.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use ring::digest::{Context, SHA256};
use ureq::http::StatusCode;

use crate::error::{AtPath, Error, Result};
use crate::files;
use crate::hub::{Backoff, Hub, RemoteFile};
use crate::progress::Progress;

const BUFFER_BYTES: usize = 1 << 20;

enum Failure {
    Network(ureq::Error),
    Disk(std::io::Error),
}

/// The partial file, with the length and the hash of its content.
struct Received {
    file: File,
    bytes: u64,
    hash: Context,
}

/// The caller holds the folder's lock.
pub(crate) fn download(hub: &Hub, repository: &str, remote: &RemoteFile, target: &Path) -> Result<()> {
    let (url, partial) = (hub.file_url(repository, remote), files::partial(target));
    let mut received = Received::open(&partial).at(&partial)?;
    let mut progress = Progress::new(format!("downloading {}", remote.path), received.bytes, remote.size);
    let (mut backoff, mut furthest_bytes) = (Backoff::default(), received.bytes);
    while received.bytes < remote.size {
        let error = match received.continue_from(hub, &url, remote.size, &mut progress) {
            Ok(()) => break,
            Err(Failure::Disk(error)) => return Err(error).at(&partial),
            Err(Failure::Network(error)) => error,
        };
        if received.bytes > furthest_bytes {
            (backoff, furthest_bytes) = (Backoff::default(), received.bytes);
        }
        let may_pass = match error {
            ureq::Error::StatusCode(status @ (401 | 403)) => return Err(Error::Refused { url, status }),
            // The file has no more bytes, which the check of its size will report.
            ureq::Error::StatusCode(416) => break,
            ureq::Error::StatusCode(status) => matches!(status, 408 | 429 | 500..),
            _ => true,
        };
        if !(may_pass && backoff.wait()) {
            return Err(Error::Download { url, cause: error.to_string() });
        }
    }

    let sha256 = files::hex(received.hash.finish());
    let (expected, actual) = match &remote.lfs {
        _ if received.bytes != remote.size => (format!("{} bytes", remote.size), received.bytes.to_string()),
        Some(large) if large.sha256 != sha256 => (format!("SHA-256 {}", large.sha256), sha256),
        _ => return files::publish(received.file, target),
    };
    files::remove(&partial)?;
    Err(Error::Corrupt { url, expected, actual })
}

impl Received {
    fn open(path: &Path) -> std::io::Result<Self> {
        fs::create_dir_all(path.parent().expect("the file is in the cache"))?;
        let file = File::options().read(true).append(true).create(true).open(path)?;
        let mut received = Self { file, bytes: 0, hash: Context::new(&SHA256) };
        let mut buffer = vec![0; BUFFER_BYTES];
        while let count @ 1.. = received.file.read(&mut buffer)? {
            received.count(&buffer[..count]);
        }
        Ok(received)
    }

    /// Makes one request, and appends its body until it ends or has given more than `size_bytes`.
    fn continue_from(
        &mut self,
        hub: &Hub,
        url: &str,
        size_bytes: u64,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        let response = hub.get(url, self.bytes).map_err(Failure::Network)?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            self.file.set_len(0).map_err(Failure::Disk)?;
            (self.bytes, self.hash) = (0, Context::new(&SHA256));
        }
        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; BUFFER_BYTES]);
        while self.bytes <= size_bytes
            && let count @ 1.. = body.read(&mut buffer).map_err(|error| Failure::Network(error.into()))?
        {
            self.file.write_all(&buffer[..count]).map_err(Failure::Disk)?;
            self.count(&buffer[..count]);
            progress.set(self.bytes);
        }
        Ok(())
    }

    fn count(&mut self, data: &[u8]) {
        self.hash.update(data);
        self.bytes += data.len() as u64;
    }
}

//! What a service with a vision tower knows about pictures, and its queue for finding damage in them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use terrace_interface::PictureHash;
use terrace_picture::{PictureFile, Sizing};

use crate::error::Error;
use crate::v1::part::Kind;
use crate::{budget, data_url};

/// The verdicts on this many pictures are remembered.
const MOST_VERDICTS: usize = 4096;

/// A picture, or why the model cannot see it. The cause completes "the picture ...".
pub type Opened = Result<Arc<PictureFile>, String>;
type Verdict = Result<(), terrace_picture::Error>;

pub struct Vision {
    sizing: Sizing,
    /// Stands for a picture in a prompt.
    pub token: u32,
    /// Finding damage takes a whole decoding, and a conversation brings all its pictures with every request.
    verdicts: Mutex<HashMap<PictureHash, Verdict>>,
    /// Requests take turns here, a picture at a time, and hold no thread while they wait.
    queue: Arc<tokio::sync::Mutex<()>>,
}

impl Vision {
    pub fn new(sizing: Sizing, token: u32) -> Self {
        Self { sizing, token, verdicts: Mutex::default(), queue: Arc::default() }
    }

    /// Reads the header only.
    pub fn open(&self, kind: Kind) -> Opened {
        let bytes = match kind {
            Kind::Image(bytes) => bytes,
            Kind::ImageUrl(url) => data_url::bytes(&url)?,
            _ => unreachable!("{kind:?} is no picture"),
        };
        PictureFile::open(bytes.into(), self.sizing).map(Arc::new).map_err(|error| error.to_string())
    }

    /// A small file can take a second to decode, so the request gives its lane to others meanwhile.
    pub async fn check(self: &Arc<Self>, file: Arc<PictureFile>) -> Result<Opened, Error> {
        let verdict = match self.known(&file) {
            Some(verdict) => verdict,
            None => {
                budget::leave_lane();
                let (turn, vision, file) =
                    (self.queue.clone().lock_owned().await, self.clone(), file.clone());
                // The thread holds the turn, because it may outlive a caller whose client has left.
                let thread = tokio::task::spawn_blocking(move || (vision.decode(&file), turn).0);
                thread.await.map_err(|error| Error::Internal(error.to_string()))?
            }
        };
        Ok(verdict.map(|()| file).map_err(|error| error.to_string()))
    }

    fn known(&self, file: &PictureFile) -> Option<Verdict> {
        self.verdicts().get(&file.hash).cloned()
    }

    fn decode(&self, file: &PictureFile) -> Verdict {
        // A request ahead in the queue may have brought the same picture.
        if let Some(verdict) = self.known(file) {
            return verdict;
        }
        let (verdict, mut verdicts) = (file.check(), self.verdicts());
        if verdicts.len() == MOST_VERDICTS {
            verdicts.clear();
        }
        verdicts.insert(file.hash, verdict.clone());
        verdict
    }

    fn verdicts(&self) -> MutexGuard<'_, HashMap<PictureHash, Verdict>> {
        self.verdicts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

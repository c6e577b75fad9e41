//! A picture in a prompt.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use terrace_ids::Grid;

use crate::Error;

/// Pictures with the same hash have the same pixels.
pub type PictureHash = [u8; 32];

/// A stretch of a prompt whose embeddings come from the vision tower. Its tokens are placeholders.
#[derive(Clone, Debug)]
pub struct Picture {
    /// The position of its first token.
    pub start: usize,
    pub grid: Grid,
    pub hash: PictureHash,
    pub source: Arc<dyn PixelSource>,
}

/// Pixels are large, and most pictures have been seen before, so the engine asks for them only when it has to.
pub trait PixelSource: Debug + Send + Sync {
    /// Rows of RGB bytes, at the size of the picture's grid. It may take a second.
    fn pixels(&self) -> Result<Vec<u8>, Error>;
}

impl Picture {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.grid.tokens()
    }
}

//! What a device does for a vision tower.

use anyhow::{Result, ensure};
use terrace_ids::Grid;
use terrace_program::tower::Tower;

use crate::{Buffer, Scratch};

/// One picture to encode.
pub struct Encoding<'a> {
    pub tower: &'a Tower,
    /// In host memory.
    pub weights: Buffer,
    pub grid: Grid,
    /// Rows of RGB bytes.
    pub pixels: &'a [u8],
    pub scratch: Scratch,
    /// Called whenever there is progress. Once it says no, the work is given up.
    pub goes_on: &'a (dyn Fn() -> bool + Sync),
}

impl Encoding<'_> {
    /// Checks everything that a kernel would index by, and returns the first `scratch_bytes` of the scratch memory.
    pub fn checked_scratch(&self, scratch_bytes: usize) -> Result<Buffer> {
        let (tokens, room) = (self.grid.tokens(), self.scratch.tokens);
        ensure!((1..=room).contains(&tokens), "a picture of {tokens} tokens has a workspace for {room}");
        ensure!(
            self.pixels.len() == self.tower.pixel_bytes(tokens),
            "a picture has the wrong number of pixels"
        );
        ensure!(self.weights.bytes() >= self.tower.weight_bytes(), "the tower lacks weights");
        self.scratch.memory.get(0, scratch_bytes)
    }
}

/// It holds no memory of the device between pictures.
pub trait TowerRunner: Send {
    /// The tower's result, row after row, unless the work was given up. The device is through with it either way.
    ///
    /// # Safety
    /// The tower is the one that the runner was made for. The scratch memory is this device's, and until the call
    /// returns nobody else uses it or writes the weights.
    unsafe fn encode(&mut self, encoding: &Encoding<'_>) -> Result<Option<Vec<f32>>>;
}

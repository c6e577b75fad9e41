//! Runs a vision tower on a card.

use std::path::Path;

use anyhow::Result;
use terrace_cuda::{Card, Kernels, LoweredTower, Ptr, Stream};
use terrace_device::{Encoding, TowerRunner};
use terrace_program::tower::Tower;

/// The scratch memory of a picture of up to this many tokens. It needs no card.
pub fn tower_scratch_bytes(tower: &Tower, tokens: usize) -> usize {
    LoweredTower::new(tower, tokens).scratch_bytes()
}

pub struct CudaTower {
    kernels: Kernels,
    stream: Stream,
    /// Brings the weights, beside the kernels.
    fetches: Stream,
}

impl CudaTower {
    pub fn new(card: Card, kernel_dir: &Path, tower: &Tower) -> Result<Self> {
        let kernels = Kernels::load(card, &LoweredTower::units(tower), kernel_dir)?;
        Ok(Self { kernels, stream: Stream::new(card)?, fetches: Stream::new(card)? })
    }
}

impl TowerRunner for CudaTower {
    unsafe fn encode(&mut self, encoding: &Encoding<'_>) -> Result<Option<Vec<f32>>> {
        let &Encoding { tower, weights, grid, pixels, .. } = encoding;
        let lowered = LoweredTower::new(tower, encoding.scratch.tokens);
        let scratch = Ptr::<u8>::at(encoding.checked_scratch(lowered.scratch_bytes())?.address());
        // SAFETY: the sizes were checked, and the caller vouches for the memory. Both streams are idle after each turn,
        // in which the kernels read one buffer of weights while the other is filled.
        unsafe {
            self.stream.copy(
                scratch.skip(lowered.pixels_offset()).0,
                pixels.as_ptr() as u64,
                pixels.len(),
            )?;
            for turn in 0..=lowered.parts() {
                for launch in
                    turn.checked_sub(1).into_iter().flat_map(|part| lowered.launches(part, grid, scratch))
                {
                    self.stream.launch(&self.kernels, launch)?;
                }
                if turn < lowered.parts() {
                    let (bytes, offset) = lowered.weights(turn);
                    let from = weights.part(bytes.start, bytes.len());
                    self.fetches.copy(scratch.skip(offset).0, from.address(), from.bytes())?;
                }
                self.fetches.synchronize()?;
                self.stream.synchronize()?;
                if !(encoding.goes_on)() {
                    return Ok(None);
                }
            }
            let result = tower.result();
            let mut rows = vec![0f32; tower.rows(result, grid.tokens()) * tower.width(result)];
            self.stream.copy(
                rows.as_mut_ptr() as u64,
                scratch.skip(lowered.offset(result)).0,
                4 * rows.len(),
            )?;
            self.stream.synchronize().map(|()| Some(rows))
        }
    }
}

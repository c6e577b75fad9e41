//! Runs a vision tower on the CPU.

use anyhow::Result;
use terrace_device::{Encoding, TowerRunner};
use terrace_program::tower::Tower;
use terrace_simd::{Kernels, TowerRun, tower_plan};

/// The scratch memory of a picture of up to this many tokens.
pub fn tower_scratch_bytes(tower: &Tower, tokens: usize) -> usize {
    tower_plan(tower, tokens).bytes
}

pub struct HostTower(pub Kernels);

impl TowerRunner for HostTower {
    unsafe fn encode(&mut self, encoding: &Encoding<'_>) -> Result<Option<Vec<f32>>> {
        let &Encoding { tower, weights, grid, pixels, goes_on, .. } = encoding;
        let plan = &tower_plan(tower, encoding.scratch.tokens);
        let scratch = encoding.checked_scratch(plan.bytes)?;
        // SAFETY: by the caller's promise.
        let (weights, scratch) = unsafe { (&*weights.as_ptr(), &mut *scratch.as_ptr()) };
        self.0.pool().pin_caller();
        let run = TowerRun { tower, plan, weights, grid, pixels, goes_on };
        Ok(self.0.encode(&run, bytemuck::cast_slice_mut(scratch)))
    }
}

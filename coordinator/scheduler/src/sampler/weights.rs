//! A distribution over a row, not normalised, and draws from its nucleus without sorting it.

use super::math::{BLOCK, exp, sum, vectorized};

/// The buffers are kept from one row to the next.
#[derive(Default)]
pub(super) struct Weights {
    /// The best token's is 1.
    values: Vec<f32>,
    block_sums: Vec<f32>,
}

impl Weights {
    /// Takes the softmax's numerators for `scores`, whose largest is `max`, and returns their sum.
    pub fn fill(&mut self, scores: &[f32], max: f32, temperature: f32) -> f64 {
        let scale = temperature.recip().min(f32::MAX);
        self.values.resize(scores.len(), 0.0);
        self.block_sums.resize(scores.len().div_ceil(BLOCK), 0.0);
        self.rewrite(
            #[inline(always)]
            |first, block| {
                for (weight, score) in block.iter_mut().zip(&scores[first..]) {
                    *weight = exp((score - max) * scale);
                }
            },
        )
    }

    /// Keeps the weights above `floor`, and those equal to it before `index`. Returns their sum.
    pub fn keep_better_than(&mut self, floor: f32, index: usize) -> f64 {
        self.rewrite(
            #[inline(always)]
            |first, block| {
                let (before, after) = block.split_at_mut(index.saturating_sub(first).min(block.len()));
                before.iter_mut().for_each(|weight| *weight = if *weight >= floor { *weight } else { 0.0 });
                after.iter_mut().for_each(|weight| *weight = if *weight > floor { *weight } else { 0.0 });
            },
        )
    }

    /// Draws from the fewest best tokens whose weights reach `mass`, or from all if that is `None`.
    ///
    /// A token is in the nucleus if the better ones fall short of `mass`. One that is not rules out
    /// every worse one too, so each further attempt draws from about half the weight of the last.
    pub fn draw(&mut self, mass: Option<f64>, uniform: impl Fn(u64) -> f64) -> usize {
        let mut attempt = 0;
        loop {
            let index = self.pick(uniform(attempt));
            let Some(mass) = mass else { return index };
            let better = self.keep_better_than(self.values[index], index);
            if better < mass || better == 0.0 {
                return index;
            }
            attempt += 1;
        }
    }

    fn pick(&self, uniform: f64) -> usize {
        let (block, rest) = locate(&self.block_sums, uniform * self.total());
        let first = block * BLOCK;
        first + locate(&self.values[first..self.values.len().min(first + BLOCK)], rest).0
    }

    fn total(&self) -> f64 {
        self.block_sums.iter().map(|&sum| f64::from(sum)).sum()
    }

    /// Passes each block, with the index of its first weight, through `change`.
    fn rewrite(&mut self, change: impl Fn(usize, &mut [f32])) -> f64 {
        vectorized(
            #[inline(always)]
            || {
                for (at, (block, total)) in
                    self.values.chunks_mut(BLOCK).zip(&mut self.block_sums).enumerate()
                {
                    change(at * BLOCK, block);
                    *total = sum(block);
                }
            },
        );
        self.total()
    }
}

/// The weight in which `offset` falls when they are laid end to end, and the offset within it. Rounding
/// can carry it past the end, which gives the last weight that is not zero.
fn locate(weights: &[f32], mut offset: f64) -> (usize, f64) {
    let mut found = (0, offset);
    for (index, &weight) in weights.iter().enumerate().filter(|&(_, &weight)| weight > 0.0) {
        found = (index, offset);
        offset -= f64::from(weight);
        if offset < 0.0 {
            break;
        }
    }
    found
}

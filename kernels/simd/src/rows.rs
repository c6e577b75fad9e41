//! Operations on one token's row at a time, in plain Rust with one written order of sums.

use terrace_scalar::{Block, Formats, GROUP_VALUES, exp, quantize};

use crate::project::nth_range;
use crate::shared::{Shared, room};
use crate::{Input, Kernels};

/// Below this many values, a task costs more to hand to another thread than to do.
const TASK_VALUES: usize = 16 << 10;

/// Value `i` of a long sum goes to chain `i % CHAINS`, whatever the width of the vectors.
pub(crate) const CHAINS: usize = 16;

/// RMS normalization, then a product with a weight for each value.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub weights: &'a [f32],
    pub epsilon: f32,
}

impl Norm<'_> {
    #[inline(always)]
    pub(crate) fn apply(self, row: &mut [f32]) {
        assert_eq!(row.len(), self.weights.len(), "values to normalize");
        let mut chains = [0.0f32; CHAINS];
        for values in row.chunks(CHAINS) {
            for (chain, value) in chains.iter_mut().zip(values) {
                *chain += value * value;
            }
        }
        let scale = (chains.iter().sum::<f32>() / row.len() as f32 + self.epsilon).sqrt().recip();
        for (value, weight) in row.iter_mut().zip(self.weights) {
            *value = *value * scale * weight;
        }
    }
}

/// The input of the next product, in buffers that are used again.
#[derive(Default)]
pub struct Prepared {
    blocks: Vec<Block>,
    floats: Vec<f32>,
    formats: Formats,
    values: usize,
}

impl Prepared {
    /// With only the formats that were asked for.
    pub fn input(&self) -> Input<'_> {
        Input {
            blocks: if self.formats.blocks { &self.blocks[..self.values / GROUP_VALUES] } else { &[] },
            floats: if self.formats.floats { &self.floats[..self.values] } else { &[] },
        }
    }
}

/// An expert that the router chose for a token.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pick {
    pub expert: u32,
    pub weight: f32,
}

impl Kernels {
    /// Makes `rows` of `width` values, normalized if there is a `norm`, the input of a product.
    pub fn prepare(
        &mut self,
        (rows, width): (&[f32], usize),
        norm: Option<Norm<'_>>,
        formats: Formats,
        prepared: &mut Prepared,
    ) {
        (prepared.formats, prepared.values) = (formats, rows.len());
        let floats = Shared::new(room(&mut prepared.floats, rows.len()));
        let blocks = Shared::new(room(&mut prepared.blocks, rows.len() / GROUP_VALUES));
        let groups = width / GROUP_VALUES;
        self.for_each_row(
            rows.len() / width,
            width,
            #[inline(always)]
            |token| {
                // SAFETY: each token has its own row of both buffers.
                let (row, blocks) = unsafe {
                    (floats.part_mut(token * width, width), blocks.part_mut(token * groups, groups))
                };
                row.copy_from_slice(&rows[token * width..][..width]);
                if let Some(norm) = norm {
                    norm.apply(row);
                }
                if formats.blocks {
                    quantize(row, blocks);
                }
            },
        );
    }

    /// `residual = fma(scale, addend, residual)`, in rows of `width`.
    pub fn add_scaled(&mut self, (residual, width): (&mut [f32], usize), scale: f32, addend: &[f32]) {
        let (tokens, residual) = (residual.len() / width, Shared::new(residual));
        self.for_each_row(
            tokens,
            width,
            #[inline(always)]
            |token| {
                // SAFETY: each token has its own row.
                let row = unsafe { residual.part_mut(token * width, width) };
                for (value, addend) in row.iter_mut().zip(&addend[token * width..][..width]) {
                    *value = scale.mul_add(*addend, *value);
                }
            },
        );
    }

    /// `residual = fma(scale, the weighted sum of the token's picks' rows in rank order, residual)`.
    /// `row_of` finds a row by its index in `picks`.
    pub fn combine<'a>(
        &mut self,
        (residual, width): (&mut [f32], usize),
        scale: f32,
        picks: &[Pick],
        row_of: &(dyn Fn(usize) -> &'a [f32] + Sync),
    ) {
        const STRIP_VALUES: usize = 1024;
        let (tokens, residual) = (residual.len() / width, Shared::new(residual));
        let used = picks.len() / tokens;
        self.for_each_row(
            tokens,
            width * used,
            #[inline(always)]
            |token| {
                // SAFETY: each token has its own row.
                let row = unsafe { residual.part_mut(token * width, width) };
                for (strip, values) in row.chunks_mut(STRIP_VALUES).enumerate() {
                    let mut sums = [0.0; STRIP_VALUES];
                    for (rank, pick) in picks[token * used..][..used].iter().enumerate() {
                        let addends = &row_of(token * used + rank)[strip * STRIP_VALUES..][..values.len()];
                        for (sum, addend) in sums.iter_mut().zip(addends) {
                            *sum = pick.weight.mul_add(*addend, *sum);
                        }
                    }
                    for (value, sum) in values.iter_mut().zip(&sums) {
                        *value = scale.mul_add(*sum, *value);
                    }
                }
            },
        );
    }

    /// For each row of `experts` logits, picks the largest in descending order, ties to the lower index, and
    /// weights them by their softmax. A token's picks are valid and distinct even if logits are NaN.
    pub fn route(&mut self, (logits, experts): (&[f32], usize), picks: &mut [Pick]) {
        let tokens = logits.len() / experts;
        let (used, picks) = (picks.len() / tokens, Shared::new(picks));
        assert!((1..=experts).contains(&used), "cannot pick {used} of {experts} experts");
        self.for_each_row(
            tokens,
            experts * used,
            #[inline(always)]
            |token| {
                // SAFETY: each token has its own picks.
                let picks = unsafe { picks.part_mut(token * used, used) };
                pick_largest(&logits[token * experts..][..experts], picks);
                let (largest, mut sum) = (picks[0].weight, 0.0);
                for pick in picks.iter_mut() {
                    pick.weight = exp(pick.weight - largest);
                    sum += pick.weight;
                }
                picks.iter_mut().for_each(|pick| pick.weight /= sum);
            },
        );
    }

    /// Divides the logits, and returns the lowest index of the largest, or `None` unless all are finite.
    pub fn finish_logits(&self, logits: &mut [f32], divisor: f32) -> Option<u32> {
        let mut best = None;
        self.level.vectorized(
            #[inline(always)]
            || {
                let (mut largest, mut magnitude) = (i32::MIN, 0);
                for logit in logits.iter_mut() {
                    *logit /= divisor;
                    largest = largest.max(rank(*logit));
                    magnitude = magnitude.max(logit.abs().to_bits());
                }
                if magnitude < f32::INFINITY.to_bits() {
                    best = first_of_rank(logits, largest);
                }
            },
        );
        best
    }

    /// `cost` is about how many values a row touches. The closure must be `#[inline(always)]`.
    fn for_each_row(&mut self, tokens: usize, cost: usize, row: impl Fn(usize) + Sync) {
        let (level, task_tokens) = (self.level, TASK_VALUES.div_ceil(cost));
        self.pool.run(tokens.div_ceil(task_tokens), &|task, _| {
            let tokens = nth_range(task, task_tokens, tokens);
            level.vectorized(
                #[inline(always)]
                || {
                    for token in tokens {
                        row(token);
                    }
                },
            );
        });
    }
}

/// Leaves each pick's logit as its weight.
fn pick_largest(logits: &[f32], picks: &mut [Pick]) {
    for (expert, &logit) in logits.iter().enumerate() {
        let mut place = expert.min(picks.len());
        while place > 0 && logit > picks[place - 1].weight {
            if place < picks.len() {
                picks[place] = picks[place - 1];
            }
            place -= 1;
        }
        if let Some(pick) = picks.get_mut(place) {
            *pick = Pick { expert: expert as u32, weight: logit };
        }
    }
}

/// An integer that orders as the float does, with both zeros equal. Integer maxima vectorize.
#[inline(always)]
pub(crate) fn rank(value: f32) -> i32 {
    let magnitude = value.abs().to_bits() as i32;
    if value.is_sign_negative() { -magnitude } else { magnitude }
}

#[inline(always)]
fn first_of_rank(values: &[f32], wanted: i32) -> Option<u32> {
    let mut first = u32::MAX;
    for (index, &value) in (0u32..).zip(values) {
        first = first.min(if rank(value) == wanted { index } else { u32::MAX });
    }
    (first != u32::MAX).then_some(first)
}

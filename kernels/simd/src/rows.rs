//! Operations on one token's row at a time, in plain Rust with one written order of sums.

use terrace_scalar::{Block, Formats, GROUP_VALUES, exp, quantize, swiglu};

use crate::project::nth_range;
use crate::shared::{Shared, room};
use crate::streams::Target;
use crate::{Input, Kernels, Residual};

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
    /// Rows of `width` values take turns at the weights, as a token's streams do.
    #[inline(always)]
    pub(crate) fn of_row(self, row: usize, width: usize) -> Self {
        Self { weights: &self.weights[row * width % self.weights.len()..][..width], ..self }
    }

    #[inline(always)]
    pub(crate) fn scale(self, row: &[f32]) -> f32 {
        (chains_of_products(row, row).iter().sum::<f32>() / row.len() as f32 + self.epsilon).sqrt().recip()
    }

    #[inline(always)]
    pub(crate) fn apply(self, row: &mut [f32]) {
        assert_eq!(row.len(), self.weights.len(), "values to normalize");
        let scale = self.scale(row);
        for (value, weight) in row.iter_mut().zip(self.weights) {
            *value = *value * scale * weight;
        }
    }
}

#[inline(always)]
fn chains_of_products(a: &[f32], b: &[f32]) -> [f32; CHAINS] {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<CHAINS>(), b.as_chunks::<CHAINS>());
    let mut chains = [0.0; CHAINS];
    for (a, b) in a.iter().zip(b) {
        for chain in 0..CHAINS {
            chains[chain] += a[chain] * b[chain];
        }
    }
    for (chain, (a, b)) in chains.iter_mut().zip(a_rest.iter().zip(b_rest)) {
        *chain += a * b;
    }
    chains
}

/// Adds the upper half to the lower, until one is left.
#[inline(always)]
pub(crate) fn fold_chains(mut chains: [f32; CHAINS]) -> f32 {
    for half in [8, 4, 2, 1] {
        for chain in 0..half {
            chains[chain] += chains[chain + half];
        }
    }
    chains[0]
}

#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    fold_chains(chains_of_products(a, b))
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    (1.0 + exp(-x)).recip()
}

#[inline(always)]
pub(crate) fn silu(x: f32) -> f32 {
    swiglu(x, 1.0)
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
    /// Whatever formats were asked for.
    pub fn floats(&self) -> &[f32] {
        &self.floats[..self.values]
    }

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
        self.prepare_with(
            (rows.len() / width, width),
            (formats, prepared),
            #[inline(always)]
            |index, row| {
                row.copy_from_slice(&rows[index * width..][..width]);
                if let Some(norm) = norm {
                    norm.of_row(index, width).apply(row);
                }
            },
        );
    }

    /// Makes the rows that `fill` writes the input of a product. The closure must be `#[inline(always)]`.
    pub(crate) fn prepare_with(
        &mut self,
        (rows, width): (usize, usize),
        (formats, prepared): (Formats, &mut Prepared),
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        (prepared.formats, prepared.values) = (formats, rows * width);
        let floats = Shared::new(room(&mut prepared.floats, rows * width));
        let blocks = Shared::new(room(&mut prepared.blocks, rows * width / GROUP_VALUES));
        let groups = width / GROUP_VALUES;
        self.for_each_row(
            rows,
            width,
            #[inline(always)]
            |token| {
                // SAFETY: each token has its own row of both buffers.
                let (row, blocks) = unsafe {
                    (floats.part_mut(token * width, width), blocks.part_mut(token * groups, groups))
                };
                fill(token, row);
                if formats.blocks {
                    quantize(row, blocks);
                }
            },
        );
    }

    /// `stream = fma(scale * injection, the token's row of results, stream)`.
    pub fn add_scaled(&mut self, residual: Residual<'_>, scale: f32, results: &[f32]) {
        let target = Target::new(residual, scale);
        self.for_each_row(
            target.tokens,
            target.hidden,
            #[inline(always)]
            // SAFETY: each token comes once.
            |token| unsafe { target.add(token, 0, &results[token * target.hidden..][..target.hidden]) },
        );
    }

    /// As `add_scaled`, with the weighted sum of `terms` rows in their order as a token's result.
    /// `term_of(token, index)` gives a weight and its row.
    pub fn combine<'a>(
        &mut self,
        residual: Residual<'_>,
        scale: f32,
        terms: usize,
        term_of: &(dyn Fn(usize, usize) -> (f32, &'a [f32]) + Sync),
    ) {
        const STRIP_VALUES: usize = 1024;
        let target = Target::new(residual, scale);
        self.for_each_row(
            target.tokens,
            target.hidden * terms,
            #[inline(always)]
            |token| {
                for first in (0..target.hidden).step_by(STRIP_VALUES) {
                    let sums = &mut [0.0; STRIP_VALUES][..STRIP_VALUES.min(target.hidden - first)];
                    for index in 0..terms {
                        let (weight, row) = term_of(token, index);
                        let addends = &row[first..][..sums.len()];
                        for (sum, addend) in sums.iter_mut().zip(addends) {
                            *sum = weight.mul_add(*addend, *sum);
                        }
                    }
                    // SAFETY: each token comes once.
                    unsafe { target.add(token, first, sums) };
                }
            },
        );
    }

    /// Of the `experts` logits that each row starts with, picks the largest in descending order, ties to the lower
    /// index, and weights them by their softmax. A token's picks are valid and distinct even if logits are NaN.
    pub fn route(&mut self, (logits, width): (&[f32], usize), experts: usize, picks: &mut [Pick]) {
        let tokens = logits.len() / width;
        let (used, picks) = (picks.len() / tokens, Shared::new(picks));
        assert!((1..=experts).contains(&used), "cannot pick {used} of {experts} experts");
        self.for_each_row(
            tokens,
            experts * used,
            #[inline(always)]
            |token| {
                // SAFETY: each token has its own picks.
                let picks = unsafe { picks.part_mut(token * used, used) };
                pick_largest(&logits[token * width..][..experts], picks);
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

    /// The softmax of finite logits, at their largest.
    pub fn probability(&self, logits: &[f32], largest: f32) -> f32 {
        let mut chains = [0.0; CHAINS];
        self.level.vectorized(
            #[inline(always)]
            || {
                for logits in logits.chunks(CHAINS) {
                    for (chain, logit) in chains.iter_mut().zip(logits) {
                        *chain += exp(logit - largest);
                    }
                }
            },
        );
        fold_chains(chains).recip()
    }

    /// `cost` is about how many values a row touches. The closure must be `#[inline(always)]`.
    pub(crate) fn for_each_row(&mut self, tokens: usize, cost: usize, row: impl Fn(usize) + Sync) {
        let (level, task_tokens) = (self.level, TASK_VALUES.div_ceil(cost));
        self.pool.for_each(tokens.div_ceil(task_tokens), |task| {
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

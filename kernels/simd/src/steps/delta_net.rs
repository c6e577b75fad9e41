//! Gated DeltaNet. A task runs one value head of one sequence token by token, so prefill chunking cannot change a bit.
//!
//! A state slot holds the convolution's inputs, each head's matrix, and then the drafts.

use terrace_program::Sequence;
use terrace_program::steps::{DeltaNetShape, GatedDeltaNet};

use super::convolution::States;
use crate::lanes::{Floats, Lanes};
use crate::level::Kernel;
use crate::pool::PoolThread;
use crate::rows::{Norm, dot, sigmoid, silu};
use crate::shared::Shared;
use crate::{Kernels, Operands};

const MOST_SIZE: usize = 128;

/// A head's state matrix is cut into strips of this many values, and laid out as `[strip][key][value]`. Sums run over
/// keys alone, so strips are independent.
const STRIP_VALUES: usize = 32;

const LENGTH_EPSILON: f32 = 1e-6;

/// A step's weights, and its inputs for all tokens.
struct Layer<'a> {
    step: &'a GatedDeltaNet,
    decay: &'a [f32],
    step_bias: &'a [f32],
    norm: Norm<'a>,
    convolved: &'a [f32],
    gate: &'a [f32],
    beta: &'a [f32],
    alpha: &'a [f32],
}

/// What a token does to a head's state matrix `S`: `S = decay * S + outer(k, corrections)`.
struct Change {
    corrections: [f32; MOST_SIZE],
    k: [f32; MOST_SIZE],
    decay: f32,
}

impl Change {
    const NONE: Self = Self { corrections: [0.0; MOST_SIZE], k: [0.0; MOST_SIZE], decay: 1.0 };

    /// Where a state slot has one head's corrections, `k` and decay for a draft, in floats.
    fn places(step: &GatedDeltaNet, head: usize, draft: usize) -> [usize; 3] {
        let (shape, size) = (step.shape, step.shape.head_size);
        let start = step.convolution.state_floats() + shape.values() * size + draft * shape.draft_floats();
        [start + head * size, start + shape.values() + head * size, start + 2 * shape.values() + head]
    }

    /// Gives the bits that `step_strip` gave.
    #[inline(always)]
    fn replay(matrix: &mut [f32], corrections: &[f32], k: &[f32], decay: f32) {
        let strips = matrix.as_chunks_mut::<STRIP_VALUES>().0.chunks_exact_mut(k.len());
        for (strip, corrections) in strips.zip(corrections.as_chunks::<STRIP_VALUES>().0) {
            for (row, k) in strip.iter_mut().zip(k) {
                for (cell, &correction) in row.iter_mut().zip(corrections) {
                    *cell = k.mul_add(correction, decay * *cell);
                }
            }
        }
    }
}

/// Updates a head's state matrix with one token, and writes the head's normalized, gated output.
struct Update<'a> {
    layer: &'a Layer<'a>,
    token: usize,
    head: usize,
    matrix: &'a mut [f32],
    result: &'a mut [f32],
    change: &'a mut Change,
}

impl Kernel for Update<'_> {
    #[inline(always)]
    fn run<L: Lanes>(self) {
        let Self { layer, token, head, matrix, result, change } = self;
        let shape @ DeltaNetShape { key_heads, value_heads, head_size: size, .. } = layer.step.shape;
        let convolved = |index: usize| &layer.convolved[token * shape.channels() + index * size..][..size];
        let q = with_length(convolved(shape.key_head(head)), (size as f32).sqrt().recip());
        let k = with_length(convolved(key_heads + shape.key_head(head)), 1.0);
        let at = token * value_heads + head;
        let alpha = f64::from(layer.alpha[at] + layer.step_bias[head]);
        let softplus = alpha.max(0.0) + (-alpha.abs()).exp().ln_1p();
        let (decay, beta) = ((f64::from(layer.decay[head]) * softplus).exp() as f32, sigmoid(layer.beta[at]));

        result.copy_from_slice(convolved(2 * key_heads + head));
        (change.k, change.decay) = (k, decay);
        let strips = matrix.as_chunks_mut().0.chunks_exact_mut(size).zip(result.as_chunks_mut().0);
        for ((strip, values), corrections) in strips.zip(change.corrections.as_chunks_mut().0) {
            *corrections = step_strip::<L>(strip, &q, &k, decay, beta, values);
        }
        layer.norm.apply(result);
        let sigmoid_gate = layer.step.sigmoid_gate;
        for (value, &gate) in result.iter_mut().zip(&layer.gate[at * size..][..size]) {
            *value *= if sigmoid_gate { sigmoid(gate) } else { silu(gate) };
        }
    }
}

/// The delta rule on one strip `S`: `S = decay * S + outer(k, beta * (v - decay * k S))`. `values` holds `v` on entry,
/// and the output `q S` on return. Returns the corrections, which `k` is multiplied by.
#[inline(always)]
fn step_strip<L: Lanes>(
    strip: &mut [[f32; STRIP_VALUES]],
    q: &[f32],
    k: &[f32],
    decay: f32,
    beta: f32,
    values: &mut [f32; STRIP_VALUES],
) -> [f32; STRIP_VALUES] {
    let (splat, load, vectors) = (L::Floats::splat, L::Floats::load, STRIP_VALUES / L::COUNT);
    let [mut changes, mut sums] = [[splat(0.0); STRIP_VALUES]; 2];
    for (row, &k) in strip.iter().zip(k) {
        for (vector, change) in changes[..vectors].iter_mut().enumerate() {
            *change = splat(k).mul_add(load(&row[vector * L::COUNT..]), *change);
        }
    }
    for (vector, change) in changes[..vectors].iter_mut().enumerate() {
        *change = splat(-decay).mul_add(*change, load(&values[vector * L::COUNT..])) * splat(beta);
    }
    for (row, (&k, &q)) in strip.iter_mut().zip(k.iter().zip(q)) {
        for (vector, sum) in sums[..vectors].iter_mut().enumerate() {
            let cells = &mut row[vector * L::COUNT..];
            let stepped = splat(k).mul_add(changes[vector], splat(decay) * load(cells));
            stepped.store(cells);
            *sum = splat(q).mul_add(stepped, *sum);
        }
    }
    let mut corrections = [0.0; STRIP_VALUES];
    for (vector, sum) in sums[..vectors].iter().enumerate() {
        sum.store(&mut values[vector * L::COUNT..]);
        changes[vector].store(&mut corrections[vector * L::COUNT..]);
    }
    corrections
}

#[inline(always)]
fn with_length(head: &[f32], length: f32) -> [f32; MOST_SIZE] {
    let (mut scaled, factor) = ([0.0; MOST_SIZE], length / (dot(head, head) + LENGTH_EPSILON).sqrt());
    for (scaled, value) in scaled.iter_mut().zip(head) {
        *scaled = value * factor;
    }
    scaled
}

impl Kernels {
    pub fn gated_delta_net(&mut self, step: &GatedDeltaNet, operands: &Operands<'_>) {
        let DeltaNetShape { value_heads: heads, head_size: size, .. } = step.shape;
        assert!(size <= MOST_SIZE && size.is_multiple_of(STRIP_VALUES), "heads of {size} values");
        let states = States::new(operands, step.cache);
        self.convolve(step.convolution, operands, operands.floats(step.qkv), &states);
        let layer = &Layer {
            step,
            decay: operands.vector(step.decay),
            step_bias: operands.vector(step.step_bias),
            norm: operands.norm(step.norm),
            convolved: &self.buffers.convolved,
            gate: operands.floats(step.gate),
            beta: operands.floats(step.beta),
            alpha: operands.floats(step.alpha),
        };
        let (level, output) = (self.level, operands.output(step.out));
        let results = Shared::new(&mut *output.floats);
        self.pool.deal(states.sequences.len() * heads, &|task, PoolThread { scratch, .. }| {
            let (sequence, head) = (task / heads, task % heads);
            let matrix =
                &mut scratch.view::<[[f32; MOST_SIZE]; MOST_SIZE]>().as_flattened_mut()[..size * size];
            let matrix_at = step.convolution.state_floats() + head * matrix.len();
            match states.before(sequence, matrix_at, matrix.len()) {
                Some(before) => matrix.copy_from_slice(before),
                None => matrix.fill(0.0),
            }
            let own @ Sequence { accepted, .. } = states.sequences[sequence];
            for [corrections, k, decay] in (0..accepted).map(|draft| Change::places(step, head, draft)) {
                let part = |at, count| states.before(sequence, at, count).expect("drafts follow a state");
                level.vectorized(
                    #[inline(always)]
                    || Change::replay(matrix, part(corrections, size), part(k, size), part(decay, 1)[0]),
                );
            }
            let keep = |slot, at, floats: &[f32]| {
                // SAFETY: this head of this sequence is this task's alone.
                unsafe { states.after(slot, at, floats.len()) }.copy_from_slice(floats)
            };
            let mut change = Change::NONE;
            for (offset, token) in states.tokens_of(sequence).enumerate() {
                // SAFETY: this head of this token is this task's alone.
                let result = unsafe { results.part_mut((token * heads + head) * size, size) };
                level.run(Update { layer, token, head, matrix, result, change: &mut change });
                for (slot, behind, drafts) in own.kept_states() {
                    if offset + 1 == behind {
                        keep(slot, matrix_at, matrix);
                    } else if (behind..behind + drafts).contains(&offset) {
                        let [corrections, k, decay] = Change::places(step, head, offset - behind);
                        keep(slot, corrections, &change.corrections[..size]);
                        keep(slot, decay, &[change.decay]);
                        keep(slot, k, &change.k[..size]);
                    }
                }
            }
        });
        self.quantize_rows(output, heads * size);
    }
}

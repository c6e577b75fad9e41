//! Gated DeltaNet. A task steps one value head of one run, token by token, so chunking cannot change a bit.

use crate::lanes::{Floats, Lanes};
use crate::level::Kernel;
use crate::pool::Seat;
use crate::rows::{dot, sigmoid, silu};
use crate::shared::Shared;
use crate::states::States;
use crate::{Convolution, Kernels, Norm, Run};

const MOST_SIZE: usize = 128;

/// A head's matrix lies as [strip][key][value in the strip]. No sum crosses strips, or values.
const STRIP_VALUES: usize = 32;

const LENGTH_EPSILON: f32 = 1e-6;

/// The formula is with `terrace_model::DeltaNet`.
#[derive(Clone, Copy)]
pub struct DeltaNet<'a> {
    /// Value head `h` uses key head `h % key_heads`.
    pub key_heads: usize,
    /// Of [Q | K | V].
    pub convolution: Convolution<'a>,
    /// For each value head.
    pub decay: &'a [f32],
    pub step_bias: &'a [f32],
    /// Of each value head's result. Heads have as many values: a multiple of 32, up to 128.
    pub norm: Norm<'a>,
    /// Otherwise the gate is SiLU.
    pub sigmoid_gate: bool,
}

impl DeltaNet<'_> {
    /// Values in a token's [Q | K | V | gate | beta | alpha].
    pub fn projected_width(&self) -> usize {
        self.convolution.channels() + self.value_heads() * (self.size() + 2)
    }

    /// Of one slot.
    pub fn state_floats(&self) -> usize {
        self.matrix_at(self.value_heads())
    }

    fn matrix_at(&self, head: usize) -> usize {
        self.convolution.state_floats() + head * self.size() * self.size()
    }

    fn size(&self) -> usize {
        self.norm.weights.len()
    }

    fn value_heads(&self) -> usize {
        self.decay.len()
    }
}

/// Takes one token into a head's matrix, and gives its gated result.
struct Step<'a> {
    net: &'a DeltaNet<'a>,
    head: usize,
    projected: &'a [f32],
    convolved: &'a [f32],
    matrix: &'a mut [f32],
    result: &'a mut [f32],
}

impl Kernel for Step<'_> {
    #[inline(always)]
    fn run<L: Lanes>(self) {
        let Self { net, head, projected, convolved, matrix, result } = self;
        let (size, heads, key_head) = (net.size(), net.value_heads(), head % net.key_heads);
        let convolved = |index: usize| &convolved[index * size..][..size];
        let q = with_length(convolved(key_head), (size as f32).sqrt().recip());
        let k = with_length(convolved(net.key_heads + key_head), 1.0);
        let (gates, scalars) = projected[net.convolution.channels()..].split_at(heads * size);
        let alpha = f64::from(scalars[heads + head] + net.step_bias[head]);
        let softplus = alpha.max(0.0) + (-alpha.abs()).exp().ln_1p();
        let rates = ((f64::from(net.decay[head]) * softplus).exp() as f32, sigmoid(scalars[head]));

        result.copy_from_slice(convolved(2 * net.key_heads + head));
        for (strip, values) in matrix.as_chunks_mut().0.chunks_exact_mut(size).zip(result.as_chunks_mut().0) {
            step_strip::<L>(strip, (&q, &k), rates, values);
        }
        net.norm.apply(result);
        for (value, &gate) in result.iter_mut().zip(&gates[head * size..][..size]) {
            *value *= if net.sigmoid_gate { sigmoid(gate) } else { silu(gate) };
        }
    }
}

/// Writes the strip's part of V under `k`, and replaces it by what `q` then reads.
#[inline(always)]
fn step_strip<L: Lanes>(
    strip: &mut [[f32; STRIP_VALUES]],
    (q, k): (&[f32], &[f32]),
    (decay, beta): (f32, f32),
    values: &mut [f32; STRIP_VALUES],
) {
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
    for (vector, sum) in sums[..vectors].iter().enumerate() {
        sum.store(&mut values[vector * L::COUNT..]);
    }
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
    /// Takes a projected row for each token, steps each run's state through one layer's `slots`, and fills a
    /// row of `output` with the heads' results.
    pub fn recur(
        &mut self,
        net: &DeltaNet<'_>,
        (runs, projected): (&[Run<'_>], &[f32]),
        slots: &mut [f32],
        output: &mut [f32],
    ) {
        let (size, heads, width) = (net.size(), net.value_heads(), net.projected_width());
        assert!(size <= MOST_SIZE && size.is_multiple_of(STRIP_VALUES), "heads of {size} values");
        let states = States::new(slots, net.state_floats(), runs);
        self.convolve(net.convolution, (projected, width), &states);
        let (level, channels, output) = (self.level, net.convolution.channels(), Shared::new(output));
        self.pool.deal(runs.len() * heads, &|task, Seat { scratch, .. }| {
            let (run, head) = (task / heads, task % heads);
            let matrix =
                &mut scratch.view::<[[f32; MOST_SIZE]; MOST_SIZE]>().as_flattened_mut()[..size * size];
            match states.before(run, net.matrix_at(head), matrix.len()) {
                Some(before) => matrix.copy_from_slice(before),
                None => matrix.fill(0.0),
            }
            for (index, token) in (states.runs[run].0..).take(runs[run].tokens).enumerate() {
                let (projected, convolved) =
                    (&projected[token * width..], &self.convolved[token * channels..]);
                // SAFETY: this head of this run is this task's alone.
                let (result, kept) = unsafe {
                    let result = output.part_mut((token * heads + head) * size, size);
                    (result, states.after((run, index), net.matrix_at(head), matrix.len()))
                };
                level.run(Step { net, head, projected, convolved, matrix, result });
                if let Some(kept) = kept {
                    kept.copy_from_slice(matrix);
                }
            }
        });
    }
}

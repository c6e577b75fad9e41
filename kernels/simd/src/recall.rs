//! The mixing of n-gram embeddings into the residual.

use crate::rows::{dot, sigmoid};
use crate::shared::Shared;
use crate::states::States;
use crate::{Convolution, Kernels, Norm, Run};

const SMALLEST_MATCH: f32 = 1e-6;

/// The formula is with `terrace_model::Ngrams`. All weights are for each stream.
#[derive(Clone, Copy)]
pub struct Recall<'a> {
    pub hidden: usize,
    pub key_norm: Norm<'a>,
    pub query_norm: Norm<'a>,
    pub convolution_norm: Norm<'a>,
    pub convolution: Convolution<'a>,
}

impl Recall<'_> {
    /// Adds the gated value to a stream, and leaves the convolution's input in place of its key.
    #[inline(always)]
    fn gate(&self, index: usize, (key, value): (&mut [f32], &[f32]), stream: &mut [f32]) {
        let query_norm = self.query_norm.of_row(index, self.hidden);
        self.key_norm.of_row(index, self.hidden).apply(key);
        for (key, weight) in key.iter_mut().zip(query_norm.weights) {
            *key *= weight;
        }
        let g = dot(key, stream) * query_norm.scale(stream) / (self.hidden as f32).sqrt();
        let gate = sigmoid(if g == 0.0 { g } else { g.abs().max(SMALLEST_MATCH).sqrt().copysign(g) });
        for ((gated, sum), value) in key.iter_mut().zip(stream).zip(value) {
            *gated = gate * value;
            *sum += *gated;
        }
        self.convolution_norm.of_row(index, self.hidden).apply(key);
    }
}

impl Kernels {
    /// Uses up a row of [a key for each stream | value] for each token, and adds to its streams in `residual`.
    /// The convolution's state is in one layer's `slots`.
    pub fn recall(
        &mut self,
        recall: &Recall<'_>,
        (runs, projected): (&[Run<'_>], &mut [f32]),
        slots: &mut [f32],
        residual: &mut [f32],
    ) {
        let (hidden, channels) = (recall.hidden, recall.convolution.channels());
        let (states, width) =
            (States::new(slots, recall.convolution.state_floats(), runs), channels + hidden);
        let (rows, sums) = (Shared::new(projected), Shared::new(residual));
        self.for_each_row(
            states.tokens,
            width,
            #[inline(always)]
            |token| {
                // SAFETY: each token has its own row of both.
                let (row, streams) = unsafe {
                    (rows.part_mut(token * width, width), sums.part_mut(token * channels, channels))
                };
                let (keys, value) = row.split_at_mut(channels);
                let pairs = keys.chunks_exact_mut(hidden).zip(streams.chunks_exact_mut(hidden));
                for (index, (key, stream)) in pairs.enumerate() {
                    recall.gate(index, (key, value), stream);
                }
            },
        );
        self.convolve(recall.convolution, (projected, width), &states);
        residual.iter_mut().zip(&self.convolved).for_each(|(sum, convolved)| *sum += convolved);
    }
}

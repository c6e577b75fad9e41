//! A residual of several streams: how blocks read it, and how a draft pass starts it.

use terrace_scalar::Formats;

use crate::rows::{sigmoid, silu};
use crate::shared::Shared;
use crate::{Kernels, Norm, Prepared};

/// A window's residual.
pub struct Residual<'a> {
    /// A row of `hidden` for each stream of each token.
    pub values: &'a mut [f32],
    pub hidden: usize,
    pub streams: usize,
    /// For each row, its factor on a block's result.
    pub injection: &'a [f32],
}

/// A residual whose tokens are divided among tasks, as the target of a block's result.
pub(crate) struct Target<'a> {
    values: Shared<'a, f32>,
    injection: &'a [f32],
    scale: f32,
    streams: usize,
    pub hidden: usize,
    pub tokens: usize,
}

impl<'a> Target<'a> {
    pub fn new(Residual { values, hidden, streams, injection }: Residual<'a>, scale: f32) -> Self {
        let tokens = values.len() / (streams * hidden);
        Self { values: Shared::new(values), injection, scale, streams, hidden, tokens }
    }

    /// Puts a part of a token's result, from value `first` on, onto each of its streams.
    ///
    /// # Safety
    /// The token is this task's alone.
    #[inline(always)]
    pub unsafe fn add(&self, token: usize, first: usize, result: &[f32]) {
        for row in token * self.streams..(token + 1) * self.streams {
            // SAFETY: by the caller's promise.
            let values = unsafe { self.values.part_mut(row * self.hidden + first, result.len()) };
            let factor = self.scale * self.injection[row];
            for (value, result) in values.iter_mut().zip(result) {
                *value = factor.mul_add(*result, *value);
            }
        }
    }
}

/// The norms at the start of a draft pass.
#[derive(Clone, Copy)]
pub struct Join<'a> {
    pub embedding_norm: Norm<'a>,
    /// These two have weights for each stream.
    pub output_norm: Option<Norm<'a>>,
    pub hidden_norm: Norm<'a>,
}

impl Kernels {
    /// Takes rows of `rank` values x, and then either nothing or a value y for each stream.
    /// `prepared = silu(x / streams)`, and `injection = 2 * sigmoid(y / streams)`.
    pub fn squeeze(
        &mut self,
        (rows, width): (&[f32], usize),
        (rank, streams): (usize, usize),
        injection: &mut [f32],
        (formats, prepared): (Formats, &mut Prepared),
    ) {
        for (row, injection) in rows.chunks_exact(width).zip(injection.chunks_exact_mut(streams)) {
            for (factor, y) in injection.iter_mut().zip(&row[rank..]) {
                *factor = 2.0 * sigmoid(y / streams as f32);
            }
        }
        self.prepare_with(
            (rows.len() / width, rank),
            (formats, prepared),
            #[inline(always)]
            |token, row| {
                for (value, x) in row.iter_mut().zip(&rows[token * width..][..rank]) {
                    *value = silu(x / streams as f32);
                }
            },
        );
    }

    /// `prepared` = the mean over each token's streams of `sigmoid(logits) * values`.
    pub fn blend(
        &mut self,
        (logits, values): (&[f32], &[f32]),
        (hidden, streams): (usize, usize),
        input: (Formats, &mut Prepared),
    ) {
        self.prepare_with(
            (values.len() / (streams * hidden), hidden),
            input,
            #[inline(always)]
            |token, row| {
                row.fill(0.0);
                for at in (0..streams).map(|stream| (token * streams + stream) * hidden) {
                    let terms = logits[at..][..hidden].iter().zip(&values[at..][..hidden]);
                    for (sum, (logit, value)) in row.iter_mut().zip(terms) {
                        *sum += sigmoid(*logit) * value;
                    }
                }
                row.iter_mut().for_each(|sum| *sum /= streams as f32);
            },
        );
    }

    /// Prepares a row of `[embedding_norm(embedding) | hidden_norm(output_norm(stream))]` for each stream of
    /// each token.
    pub fn join(
        &mut self,
        join: Join<'_>,
        (embeddings, residual): (&[f32], &[f32]),
        input: (Formats, &mut Prepared),
    ) {
        let (hidden, streams) = (join.embedding_norm.weights.len(), residual.len() / embeddings.len());
        self.prepare_with(
            (residual.len() / hidden, 2 * hidden),
            input,
            #[inline(always)]
            |index, row| {
                let (embedding, stream) = row.split_at_mut(hidden);
                embedding.copy_from_slice(&embeddings[index / streams * hidden..][..hidden]);
                join.embedding_norm.apply(embedding);
                stream.copy_from_slice(&residual[index * hidden..][..hidden]);
                if let Some(norm) = join.output_norm {
                    norm.of_row(index, hidden).apply(stream);
                }
                join.hidden_norm.of_row(index, hidden).apply(stream);
            },
        );
    }
}

//! Access to recurrent states, and the causal convolution that Gated DeltaNet and the n-gram mix both use.

use std::ops::Range;

use terrace_ids::STATE_DRAFTS;
use terrace_program::steps::Convolution;
use terrace_program::{CacheId, Sequence};

use crate::operands::PageTable;
use crate::project::nth_range;
use crate::rows::silu;
use crate::shared::{Shared, room};
use crate::{Kernels, Operands};

/// A task of a convolution takes this many channels of one sequence.
const STRIP_CHANNELS: usize = 256;

/// Tokens are convolved this many at a time, so that their sums stay in the first-level cache from tap to tap.
const SPAN_TOKENS: usize = 16;

/// One cache's states, as a batch reads and writes them. No state is written twice, or both read and written.
pub(crate) struct States<'a> {
    table: PageTable<'a>,
    pub sequences: &'a [Sequence<'a>],
    /// The index in the batch of each sequence's first token.
    first_tokens: Vec<usize>,
}

impl<'a> States<'a> {
    pub fn new(operands: &Operands<'a>, cache: CacheId) -> Self {
        let sequences = &operands.batch.sequences;
        let mut kept: Vec<u32> =
            sequences.iter().flat_map(Sequence::kept_states).map(|(slot, ..)| slot).collect();
        kept.sort_unstable();
        assert!(kept.windows(2).all(|pair| pair[0] != pair[1]), "a state is written twice");
        let (mut first_tokens, mut tokens) = (Vec::new(), 0);
        for sequence in sequences {
            assert!(
                sequence.drafts < sequence.tokens && sequence.drafts.max(sequence.accepted) <= STATE_DRAFTS,
                "a sequence has too many drafts"
            );
            assert!(
                sequence.state.is_none_or(|state| !kept.contains(&state)),
                "a state is both read and written"
            );
            first_tokens.push(tokens);
            tokens += sequence.tokens;
        }
        Self { table: operands.cache(cache), sequences, first_tokens }
    }

    /// A sequence's tokens, as indices in the batch.
    #[inline(always)]
    pub fn tokens_of(&self, sequence: usize) -> Range<usize> {
        self.first_tokens[sequence]..self.first_tokens[sequence] + self.sequences[sequence].tokens
    }

    /// A part of the slot that a sequence starts from. `None` means a fresh state, all zeros.
    #[inline(always)]
    pub fn before(&self, sequence: usize, at: usize, count: usize) -> Option<&[f32]> {
        // SAFETY: `new` saw that the batch does not write this state.
        Some(unsafe { self.table.part(self.sequences[sequence].state?, at, count) })
    }

    /// A part of one of a sequence's `kept_states`.
    ///
    /// # Safety
    /// This part of the slot is the caller's alone.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn after(&self, slot: u32, at: usize, count: usize) -> &mut [f32] {
        // SAFETY: `new` saw that the slot is one sequence's alone, and the caller promises the rest.
        unsafe { self.table.part_mut(slot, at, count) }
    }
}

/// One task of a convolution: some channels of one sequence. A state slot starts with the convolution's history: a
/// row of inputs for each of the latest tokens, the oldest first, and then for each draft.
struct Strip<'a> {
    convolution: Convolution,
    weights: &'a [f32],
    states: &'a States<'a>,
    inputs: &'a [f32],
    sequence: usize,
    channels: usize,
    first: usize,
    count: usize,
}

impl Kernels {
    /// Leaves the convolution of `inputs` in `buffers.convolved`.
    pub(super) fn convolve(
        &mut self,
        convolution: Convolution,
        operands: &Operands<'_>,
        inputs: &[f32],
        states: &States<'_>,
    ) {
        let (level, channels, weights) =
            (self.level, convolution.channels(), operands.vector(convolution.weights));
        let output = Shared::new(room(&mut self.buffers.convolved, inputs.len()));
        let strips = channels.div_ceil(STRIP_CHANNELS);
        self.pool.for_each(states.sequences.len() * strips, |task| {
            let (sequence, own) = (task / strips, nth_range(task % strips, STRIP_CHANNELS, channels));
            let strip = Strip {
                convolution,
                weights,
                states,
                inputs,
                sequence,
                channels,
                first: own.start,
                count: own.len(),
            };
            level.vectorized(
                #[inline(always)]
                // SAFETY: each task has its own strip.
                || unsafe { strip.convolve(&output) },
            );
        });
    }
}

impl Strip<'_> {
    /// The strip's inputs for one token. `index` counts through the state's history and then the sequence's new tokens.
    #[inline(always)]
    fn input(&self, index: usize) -> &[f32] {
        let Self { convolution, states, sequence, channels, first, count, .. } = *self;
        match index.checked_sub(convolution.history_tokens()) {
            Some(offset) => {
                &self.inputs[(states.tokens_of(sequence).start + offset) * channels + first..][..count]
            }
            None => states
                .before(sequence, (states.sequences[sequence].accepted + index) * channels + first, count)
                .unwrap_or(&[0.0; STRIP_CHANNELS][..count]),
        }
    }

    /// # Safety
    /// These channels of this sequence's output and states are the caller's alone.
    #[inline(always)]
    unsafe fn convolve(&self, output: &Shared<'_, f32>) {
        let Self { convolution, weights, states, sequence, channels, first, count, .. } = *self;
        let Convolution { taps, dilation, .. } = convolution;
        let (first_token, tokens) = (states.tokens_of(sequence).start, states.sequences[sequence].tokens);
        // SAFETY: by the caller's promise; each slice is dropped before its token comes again.
        let sums = |token| unsafe { output.part_mut((first_token + token) * channels + first, count) };
        let mut factors = [0.0; STRIP_CHANNELS];
        for span in (0..tokens.div_ceil(SPAN_TOKENS)).map(|span| nth_range(span, SPAN_TOKENS, tokens)) {
            span.clone().for_each(|token| sums(token).fill(0.0));
            for tap in 0..taps {
                for (channel, factor) in factors[..count].iter_mut().enumerate() {
                    *factor = weights[(first + channel) * taps + tap];
                }
                for token in span.clone() {
                    let terms = factors.iter().zip(self.input(token + tap * dilation));
                    for (sum, (factor, input)) in sums(token).iter_mut().zip(terms) {
                        *sum += factor * input;
                    }
                }
            }
            for token in span {
                for sum in sums(token) {
                    *sum = silu(*sum);
                }
            }
        }
        for (slot, behind, drafts) in states.sequences[sequence].kept_states() {
            for row in 0..convolution.history_tokens() + drafts {
                // SAFETY: by the caller's promise.
                unsafe { states.after(slot, row * channels + first, count) }
                    .copy_from_slice(self.input(behind + row));
            }
        }
    }
}

//! The slots that recurrent layers keep their state in, and the causal convolution that both kinds use.

use crate::project::nth_range;
use crate::rows::silu;
use crate::shared::{Shared, room};
use crate::{Kernels, Run};

/// A task of a convolution takes this many channels of one run.
const STRIP_CHANNELS: usize = 256;

/// Tokens whose sums stay in the first-level cache from one tap to the next.
const SPAN_TOKENS: usize = 16;

/// One layer's slots. No two tokens keep their state in the same one, and none in a slot that is read.
pub(crate) struct States<'a> {
    values: Shared<'a, f32>,
    slot_floats: usize,
    /// With the index of each one's first token in the window.
    pub runs: Vec<(usize, Run<'a>)>,
    pub tokens: usize,
}

impl<'a> States<'a> {
    pub fn new(values: &'a mut [f32], slot_floats: usize, all_runs: &[Run<'a>]) -> Self {
        let mut kept: Vec<u32> = all_runs.iter().flat_map(|run| run.keep).copied().collect();
        kept.sort_unstable();
        assert!(kept.windows(2).all(|pair| pair[0] != pair[1]), "two states are kept in one slot");
        let (mut runs, mut tokens) = (Vec::new(), 0);
        for run in all_runs {
            assert!(run.keep.len() <= run.tokens, "a run keeps more states than it has tokens");
            assert!(run.state.is_none_or(|slot| !kept.contains(&slot)), "a slot is both read and written");
            runs.push((tokens, *run));
            tokens += run.tokens;
        }
        Self { values: Shared::new(values), slot_floats, runs, tokens }
    }

    /// A part of the state before one of `runs`; none stands for zeros.
    #[inline(always)]
    pub fn before(&self, run: usize, at: usize, count: usize) -> Option<&[f32]> {
        let slot = self.runs[run].1.state? as usize;
        // SAFETY: `new` saw that no run writes this slot.
        Some(unsafe { self.values.part(slot * self.slot_floats + at, count) })
    }

    /// Where a part of the state after a run's `token` goes, if it is kept.
    ///
    /// # Safety
    /// This part of this run's states is the caller's alone.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn after(&self, (run, token): (usize, usize), at: usize, count: usize) -> Option<&mut [f32]> {
        let Run { tokens, keep, .. } = self.runs[run].1;
        let slot = keep[(token + keep.len()).checked_sub(tokens)?] as usize;
        // SAFETY: `new` saw that the slot is this token's alone, and the caller promises the rest.
        Some(unsafe { self.values.part_mut(slot * self.slot_floats + at, count) })
    }
}

/// A causal convolution of each channel by itself.
#[derive(Clone, Copy)]
pub struct Convolution<'a> {
    /// `taps` for each channel, the oldest token's first.
    pub weights: &'a [f32],
    pub taps: usize,
    /// Tokens from one tap to the next.
    pub dilation: usize,
}

impl Convolution<'_> {
    pub fn channels(self) -> usize {
        self.weights.len() / self.taps
    }

    /// Its part of a slot, which comes first: a row of inputs for each of the last tokens, the oldest first.
    pub fn state_floats(self) -> usize {
        self.history_tokens() * self.channels()
    }

    fn history_tokens(self) -> usize {
        (self.taps - 1) * self.dilation
    }
}

/// Some channels of one run.
struct Strip<'a> {
    convolution: Convolution<'a>,
    states: &'a States<'a>,
    rows: &'a [f32],
    width: usize,
    run: usize,
    first: usize,
    count: usize,
}

impl Kernels {
    /// Leaves silu of the convolution of the rows' first values in `self.convolved`, a row for each token.
    pub(crate) fn convolve(
        &mut self,
        convolution: Convolution<'_>,
        (rows, width): (&[f32], usize),
        states: &States<'_>,
    ) {
        let (level, channels) = (self.level, convolution.channels());
        let output = Shared::new(room(&mut self.convolved, states.tokens * channels));
        let strips = channels.div_ceil(STRIP_CHANNELS);
        self.pool.for_each(states.runs.len() * strips, |task| {
            let (run, channels) = (task / strips, nth_range(task % strips, STRIP_CHANNELS, channels));
            let (first, count) = (channels.start, channels.len());
            let strip = Strip { convolution, states, rows, width, run, first, count };
            level.vectorized(
                #[inline(always)]
                // SAFETY: each task has its own strip.
                || unsafe { strip.convolve(&output) },
            );
        });
    }
}

impl Strip<'_> {
    /// The input at an index into the run's history followed by its tokens.
    #[inline(always)]
    fn input(&self, index: usize) -> &[f32] {
        let Self { convolution, states, run, first, count, .. } = *self;
        match index.checked_sub(convolution.history_tokens()) {
            Some(token) => &self.rows[(states.runs[run].0 + token) * self.width + first..][..count],
            None => states
                .before(run, index * convolution.channels() + first, count)
                .unwrap_or(&[0.0; STRIP_CHANNELS][..count]),
        }
    }

    /// # Safety
    /// These channels of this run's output and states are the caller's alone.
    #[inline(always)]
    unsafe fn convolve(&self, output: &Shared<'_, f32>) {
        let Self { convolution, states, run, first, count, .. } = *self;
        let (Convolution { weights, taps, dilation }, channels) = (convolution, convolution.channels());
        let (first_token, Run { tokens, keep, .. }) = states.runs[run];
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
        for token in tokens - keep.len()..tokens {
            for row in 0..convolution.history_tokens() {
                // SAFETY: by the caller's promise.
                if let Some(kept) = unsafe { states.after((run, token), row * channels + first, count) } {
                    kept.copy_from_slice(self.input(token + 1 + row));
                }
            }
        }
    }
}

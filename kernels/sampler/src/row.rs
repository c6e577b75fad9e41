//! A row of logits with the maximum of each block, so that most of the row is never read twice.

use std::borrow::Cow;

use crate::edits::Edits;
use crate::math::{max, vectorized};

/// Sampling starts from the largest logit of each block of this many.
pub const LOGIT_BLOCK: usize = 128;

/// A row of scores (logits, perhaps masked, penalized or biased), and the maximum of each block.
pub struct Row<'a> {
    /// Before the edits. They stay so, since logprobs need them.
    scores: &'a [f32],
    edits: Edits<'a>,
    pub(crate) maxima: Cow<'a, [f32]>,
    /// For each block of an edited row, whether `maxima` has only an upper bound on its maximum.
    is_bound: Vec<bool>,
}

#[inline(always)]
fn block_of(scores: &[f32], block: usize) -> &[f32] {
    &scores[block * LOGIT_BLOCK..scores.len().min((block + 1) * LOGIT_BLOCK)]
}

impl<'a> Row<'a> {
    pub fn new(scores: &'a [f32]) -> Self {
        // A card just wrote the scores, so they are not cached. RAM is faster when read at several places at once.
        const STREAMS: usize = 8;
        let mut maxima = vec![0.0; scores.len().div_ceil(LOGIT_BLOCK)];
        let stride = maxima.len().div_ceil(STREAMS);
        vectorized(
            #[inline(always)]
            || {
                for first in 0..stride {
                    for block in (first..maxima.len()).step_by(stride) {
                        maxima[block] = max(block_of(scores, block));
                    }
                }
            },
        );
        Self { scores, edits: Edits::default(), maxima: maxima.into(), is_bound: Vec::new() }
    }

    /// Like `new`, for a row whose block maxima the card has already computed.
    pub fn with_maxima(scores: &'a [f32], maxima: &'a [f32]) -> Self {
        assert_eq!(maxima.len(), scores.len().div_ceil(LOGIT_BLOCK));
        Self { scores, edits: Edits::default(), maxima: maxima.into(), is_bound: Vec::new() }
    }

    pub(crate) fn len(&self) -> usize {
        self.scores.len()
    }

    pub(crate) fn block(&self, block: usize) -> Cow<'a, [f32]> {
        let mut scores = Cow::Borrowed(block_of(self.scores, block));
        if !self.edits.are_none() {
            self.edits.apply(block, scores.to_mut());
        }
        scores
    }

    /// This reads only the blocks that have a bias.
    pub(crate) fn with_edits(self, edits: Edits<'a>) -> Self {
        let mut row = Self { edits, ..self };
        if !edits.are_none() {
            edits.bound(row.maxima.to_mut());
            row.is_bound = row.maxima.iter().map(|&max| max > f32::NEG_INFINITY).collect();
            edits.biases.iter().for_each(|bias| row.tighten(bias.token as usize / LOGIT_BLOCK));
        }
        row
    }

    fn tighten(&mut self, block: usize) {
        if std::mem::take(&mut self.is_bound[block]) {
            self.maxima.to_mut()[block] = max(&self.block(block));
        }
    }

    /// The `count`-th largest of `maxima`.
    fn floor(&self, count: usize) -> f32 {
        match count.checked_sub(1).filter(|&rank| rank < self.maxima.len()) {
            Some(rank) => *self.maxima.to_vec().select_nth_unstable_by(rank, |a, b| b.total_cmp(a)).1,
            None => f32::NEG_INFINITY,
        }
    }

    /// The blocks that have only a bound, which reaches `floor`.
    fn bounds_from(&self, floor: f32) -> Vec<usize> {
        (0..self.is_bound.len())
            .filter(|&block| self.is_bound[block] && self.maxima[block] >= floor)
            .collect()
    }

    /// The `count`-th largest block maximum. It replaces ever more of the largest bounds, until none reaches that.
    fn true_floor(&mut self, count: usize) -> f32 {
        let (mut floor, mut reach) = (self.floor(count), count);
        while !self.bounds_from(floor).is_empty() {
            reach = reach.saturating_mul(4);
            self.bounds_from(self.floor(reach)).into_iter().for_each(|block| self.tighten(block));
            floor = self.floor(count);
        }
        floor
    }

    /// The `count` largest scores with their indices, best first; ties go to the lower index.
    pub(crate) fn best(&mut self, count: usize) -> Vec<(u32, f32)> {
        // `count` scores reach the floor, so no lower one is needed.
        let floor = self.true_floor(count).max(f32::MIN);
        let mut found: Vec<(u32, f32)> = Vec::new();
        for block in (0..self.maxima.len()).filter(|&block| self.maxima[block] >= floor) {
            let scores = self.block(block);
            let indexed = ((block * LOGIT_BLOCK) as u32..).zip(scores.iter().copied());
            found.extend(indexed.filter(|&(_, score)| score >= floor));
        }
        // Adding zero makes -0 and +0 a tie.
        let order = |a: &(u32, f32), b: &(u32, f32)| (b.1 + 0.0).total_cmp(&(a.1 + 0.0)).then(a.0.cmp(&b.0));
        if found.len() > count {
            found.select_nth_unstable_by(count, order);
            found.truncate(count);
        }
        found.sort_unstable_by(order);
        found
    }
}

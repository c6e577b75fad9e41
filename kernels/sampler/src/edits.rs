//! What a grammar's mask, the penalties and the biases do to logits, a block at a time.
//!
//! A long prompt has a token in nearly every block, and a mask touches them all. So a block is edited only when it is
//! read, and the others get an upper bound that follows from their largest logit.

use crate::math::vectorized;
use crate::token_set::{change_where, locate};
use crate::{Bias, LOGIT_BLOCK, Penalties, TokenSet};

#[derive(Clone, Copy, Default)]
pub(crate) struct Edits<'a> {
    /// The tokens that may be sampled.
    pub mask: Option<&'a TokenSet>,
    pub penalties: Option<&'a Penalties>,
    pub biases: &'a [Bias],
}

/// The items of a block, among some that are in the order of their tokens.
fn in_block<T>(items: &[T], block: usize, token: impl Fn(&T) -> u32) -> &[T] {
    let before = |block: usize| items.partition_point(|item| (token(item) as usize) < block * LOGIT_BLOCK);
    &items[before(block)..before(block + 1)]
}

impl Edits<'_> {
    pub fn are_none(&self) -> bool {
        self.mask.is_none() && self.penalties.is_none() && self.biases.is_empty()
    }

    pub fn apply(&self, block: usize, scores: &mut [f32]) {
        vectorized(
            #[inline(always)]
            || {
                if let Some(mask) = self.mask {
                    change_where(mask.block(block).map(|word| !word), scores, |_| f32::NEG_INFINITY);
                }
                if let Some(penalties) = self.penalties {
                    penalties.apply(block, scores);
                }
            },
        );
        for bias in in_block(self.biases, block, |bias| bias.token) {
            scores[bias.token as usize % LOGIT_BLOCK] += bias.amount;
        }
    }

    /// Turns each block's largest logit into an upper bound on its scores before the biases.
    pub fn bound(&self, maxima: &mut [f32]) {
        if let Some(penalties) = self.penalties {
            let least = penalties.least_deduction();
            maxima.iter_mut().for_each(|max| *max = max.max(penalties.repeated(*max)) - least);
        }
        if let Some(mask) = self.mask {
            let is_banned = |block| mask.block(block).iter().all(|&word| word == 0);
            (0..maxima.len())
                .filter(|&block| is_banned(block))
                .for_each(|block| maxima[block] = f32::NEG_INFINITY);
        }
    }
}

impl Penalties {
    #[inline(always)]
    fn apply(&self, block: usize, scores: &mut [f32]) {
        let (mut bits, seen) = (self.prompt.block(block), in_block(&self.seen, block, |seen| seen.token));
        for (word, bit) in seen.iter().map(|seen| locate(seen.token as usize % LOGIT_BLOCK)) {
            bits[word] |= bit;
        }
        change_where(bits, scores, |score| self.repeated(score));
        for seen in seen {
            scores[seen.token as usize % LOGIT_BLOCK] -= self.deduction(seen.uses);
        }
    }

    #[inline(always)]
    fn repeated(&self, score: f32) -> f32 {
        if score > 0.0 { score / self.repetition } else { score * self.repetition }
    }

    /// For a token that the answer has this often.
    fn deduction(&self, uses: u32) -> f32 {
        self.presence + self.frequency * uses as f32
    }

    /// Of any token. It is below zero only if a penalty is.
    fn least_deduction(&self) -> f32 {
        if self.presence >= 0.0 && self.frequency >= 0.0 {
            return 0.0;
        }
        self.seen.iter().map(|seen| self.deduction(seen.uses)).fold(0.0, f32::min)
    }
}

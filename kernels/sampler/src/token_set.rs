//! A set of tokens, as a bit for each.

use crate::LOGIT_BLOCK;

const WORD_TOKENS: usize = u32::BITS as usize;

/// The bits of one block of logits.
pub(crate) type BlockBits = [u32; LOGIT_BLOCK / WORD_TOKENS];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TokenSet {
    /// Token `n` is bit `n % 32` of word `n / 32`. The set has no token beyond the last word.
    pub words: Vec<u32>,
}

impl TokenSet {
    /// Every token of a vocabulary.
    pub fn all(vocab: usize) -> Self {
        let mut words = vec![u32::MAX; vocab / WORD_TOKENS];
        words.extend(Some((1 << (vocab % WORD_TOKENS)) - 1).filter(|&last| last != 0));
        Self { words }
    }

    pub fn contains(&self, token: u32) -> bool {
        let (word, bit) = locate(token as usize);
        self.words.get(word).is_some_and(|word| word & bit != 0)
    }

    pub fn is_empty(&self) -> bool {
        self.words.iter().all(|&word| word == 0)
    }

    pub fn remove(&mut self, token: u32) {
        let (word, bit) = locate(token as usize);
        self.words.get_mut(word).into_iter().for_each(|word| *word &= !bit);
    }

    /// Keeps only the tokens that are in another set, given by its words.
    pub fn intersect(&mut self, words: &[u32]) {
        self.words.truncate(words.len());
        self.words.iter_mut().zip(words).for_each(|(own, other)| *own &= other);
    }

    pub(crate) fn block(&self, block: usize) -> BlockBits {
        let word = |at: usize| self.words.get(block * LOGIT_BLOCK / WORD_TOKENS + at).copied().unwrap_or(0);
        std::array::from_fn(word)
    }
}

impl FromIterator<u32> for TokenSet {
    fn from_iter<I: IntoIterator<Item = u32>>(tokens: I) -> Self {
        let mut words = Vec::new();
        for (word, bit) in tokens.into_iter().map(|token| locate(token as usize)) {
            words.resize(words.len().max(word + 1), 0);
            words[word] |= bit;
        }
        Self { words }
    }
}

/// The word of an index, and its bit in that word.
pub(crate) fn locate(index: usize) -> (usize, u32) {
    (index / WORD_TOKENS, 1 << (index % WORD_TOKENS))
}

/// Replaces each score whose bit is set by a function of it.
#[inline(always)]
pub(crate) fn change_where(bits: BlockBits, scores: &mut [f32], change: impl Fn(f32) -> f32) {
    for (scores, word) in scores.chunks_mut(WORD_TOKENS).zip(bits).filter(|&(_, word)| word != 0) {
        for (bit, score) in scores.iter_mut().enumerate() {
            *score = if word >> bit & 1 == 1 { change(*score) } else { *score };
        }
    }
}

//! The indexer of sparse attention: which positions each token sees.
//!
//! One of its pages holds a key for each position, and then one for each block. A block's key is made again
//! whenever its last position is written, so a rejected draft leaves nothing behind.

use std::ops::Range;

use crate::lanes::{Floats, Lanes};
use crate::level::Kernel;
use crate::project::nth_range;
use crate::rows::{CHAINS, fold_chains};
use crate::shared::{Shared, room};
use crate::{Kernels, Norm, PIECE_TOKENS, Rotary, Run};

/// Tokens that share one reading of the blocks' keys.
const BATCH_TOKENS: usize = 16;
const TASK_BLOCKS: usize = 256;

/// A token sees its unfinished block, and the `blocks` complete ones that score highest.
#[derive(Clone, Copy)]
pub struct Indexer<'a> {
    pub heads: usize,
    /// Divides a page.
    pub block_tokens: usize,
    pub blocks: usize,
    /// Heads have as many values as these have weights: a multiple of 16.
    pub q_norm: Norm<'a>,
    pub k_norm: Norm<'a>,
    pub rotary: &'a Rotary,
    pub runs: &'a [Run<'a>],
}

/// What the indexer chose for a window.
#[derive(Default)]
pub struct Choice {
    /// For each token and piece, a bit for each position up to the token's own that it does not see.
    hidden: Vec<u128>,
    pieces: usize,
    /// For a batch of tokens, each block's score and then its inverted number. So the earlier wins a tie.
    ranks: Vec<u64>,
}

impl Choice {
    /// The most that it grows to.
    pub fn most_bytes(window_tokens: usize, context_tokens: usize, block_tokens: usize) -> usize {
        window_tokens * context_tokens.div_ceil(PIECE_TOKENS) * size_of::<u128>()
            + BATCH_TOKENS * (context_tokens / block_tokens) * size_of::<u64>()
    }

    #[inline(always)]
    pub(crate) fn hidden(&self, token: usize, piece: usize) -> u128 {
        self.hidden[token * self.pieces + piece]
    }
}

impl Indexer<'_> {
    /// Values in a token's [Q | K].
    pub fn projected_width(&self) -> usize {
        (self.heads + 1) * self.size()
    }

    pub fn page_floats(&self) -> usize {
        (PIECE_TOKENS + PIECE_TOKENS / self.block_tokens) * self.size()
    }

    fn size(&self) -> usize {
        self.k_norm.weights.len()
    }

    /// Where the key of the block with this position is, in the cache.
    #[inline(always)]
    fn block_key_at(&self, run: &Run<'_>, position: usize) -> usize {
        let row = PIECE_TOKENS + position % PIECE_TOKENS / self.block_tokens;
        run.pages[position / PIECE_TOKENS] as usize * self.page_floats() + row * self.size()
    }

    /// Turns a token's queries in place, stores its key, and makes the key of the block that it completes.
    fn take_in(&self, (run, position): (&Run<'_>, usize), token: usize, row: &mut [f32], cache: &mut [f32]) {
        let (size, place) = (self.size(), position % PIECE_TOKENS);
        let (queries, key) = row.split_at_mut(self.heads * size);
        for query in queries.chunks_exact_mut(size) {
            self.q_norm.apply(query);
            self.rotary.apply(token, query);
        }
        let page = &mut cache[run.pages[position / PIECE_TOKENS] as usize * self.page_floats()..];
        let (keys, block_keys) = page.split_at_mut(PIECE_TOKENS * size);
        keys[place * size..][..size].copy_from_slice(key);
        if (position + 1).is_multiple_of(self.block_tokens) {
            let mean = &mut block_keys[place / self.block_tokens * size..][..size];
            mean.fill(0.0);
            for key in keys[..(place + 1) * size].rchunks_exact(size).take(self.block_tokens) {
                mean.iter_mut().zip(key).for_each(|(sum, value)| *sum += value);
            }
            mean.iter_mut().for_each(|sum| *sum /= self.block_tokens as f32);
            self.k_norm.apply(mean);
            self.rotary.at(position + 1 - self.block_tokens).apply(0, mean);
        }
    }

    /// Sets the bits of all but the best of the ranked blocks.
    fn hide_losers(&self, ranks: &mut [u64], hidden: &mut [u128]) {
        let losers = ranks.len().saturating_sub(self.blocks);
        if losers > 0 {
            ranks.select_nth_unstable(losers - 1);
        }
        for &rank in &ranks[..losers] {
            let position = !(rank as u32) as usize * self.block_tokens;
            hidden[position / PIECE_TOKENS] |= first_bits(self.block_tokens) << (position % PIECE_TOKENS);
        }
    }
}

/// Some blocks, and a few tokens of one run.
struct Scoring<'a> {
    indexer: &'a Indexer<'a>,
    batch: &'a Run<'a>,
    /// A token's are `width` after the last one's.
    queries: &'a [f32],
    width: usize,
    cache: &'a [f32],
    /// These are the task's alone, in each token's row of `ranks`.
    blocks: Range<usize>,
    ranks: &'a Shared<'a, u64>,
    row_blocks: usize,
}

impl Kernel for Scoring<'_> {
    #[inline(always)]
    fn run<L: Lanes>(self) {
        let Self { indexer, batch, queries, width, cache, blocks, ranks, row_blocks } = self;
        let size = indexer.size();
        for block in blocks {
            let key = &cache[indexer.block_key_at(batch, block * indexer.block_tokens)..][..size];
            for token in 0..batch.tokens {
                let mut score = 0.0f32;
                for head in 0..indexer.heads {
                    score += dot::<L>(&queries[token * width + head * size..][..size], key).max(0.0);
                }
                // SAFETY: the block is this task's alone.
                let rank = unsafe { ranks.part_mut(token * row_blocks + block, 1) };
                rank[0] = u64::from(score.to_bits()) << 32 | u64::from(!(block as u32));
            }
        }
    }
}

#[inline(always)]
fn dot<L: Lanes>(a: &[f32], b: &[f32]) -> f32 {
    let mut chains = [0.0; CHAINS];
    for first in (0..CHAINS / L::COUNT).map(|vector| vector * L::COUNT) {
        let mut sum = L::Floats::splat(0.0);
        for (a, b) in a.as_chunks::<CHAINS>().0.iter().zip(b.as_chunks::<CHAINS>().0) {
            sum = L::Floats::load(&a[first..]).mul_add(L::Floats::load(&b[first..]), sum);
        }
        sum.store(&mut chains[first..]);
    }
    fold_chains(chains)
}

/// A bit for each of a piece's first `count` positions.
#[inline(always)]
pub(crate) fn first_bits(count: usize) -> u128 {
    u128::MAX.checked_shr((PIECE_TOKENS - count) as u32).unwrap_or(0)
}

impl Kernels {
    /// Takes the indexer's [Q | K] from the end of each token's row, and stores the keys in one layer's `cache`.
    pub fn index(
        &mut self,
        indexer: &Indexer<'_>,
        (projected, width): (&mut [f32], usize),
        cache: &mut [f32],
        choice: &mut Choice,
    ) {
        let (runs, first) = (indexer.runs, width - indexer.projected_width());
        assert!(indexer.size().is_multiple_of(CHAINS), "heads of {} values", indexer.size());
        let places = runs.iter().flat_map(|run| (run.position..).take(run.tokens).map(move |at| (run, at)));
        for (token, (place, row)) in places.zip(projected.chunks_exact_mut(width)).enumerate() {
            indexer.take_in(place, token, &mut row[first..], cache);
        }
        let end = runs.iter().map(|run| run.position + run.tokens).max().unwrap_or(0);
        choice.pieces = end.div_ceil(PIECE_TOKENS);
        room(&mut choice.hidden, projected.len() / width * choice.pieces).fill(0);
        let mut token = 0;
        for run in runs {
            for batch in 0..run.tokens.div_ceil(BATCH_TOKENS) {
                let tokens = nth_range(batch, BATCH_TOKENS, run.tokens);
                let batch = Run { position: run.position + tokens.start, tokens: tokens.len(), ..*run };
                let queries = (&projected[token * width + first..], width);
                self.choose(indexer, (&batch, token), (queries, cache), choice);
                token += batch.tokens;
            }
        }
    }

    /// For a few tokens, of which the first is `first_token` in the window.
    fn choose(
        &mut self,
        indexer: &Indexer<'_>,
        (batch, first_token): (&Run<'_>, usize),
        ((queries, width), cache): ((&[f32], usize), &[f32]),
        choice: &mut Choice,
    ) {
        let complete_at = |token: usize| (batch.position + token + 1) / indexer.block_tokens;
        let (level, blocks, pieces) = (self.level, complete_at(batch.tokens - 1), choice.pieces);
        if blocks <= indexer.blocks {
            return;
        }
        let ranks = Shared::new(room(&mut choice.ranks, batch.tokens * blocks));
        self.pool.for_each(blocks.div_ceil(TASK_BLOCKS), |task| {
            let (blocks, row_blocks) = (nth_range(task, TASK_BLOCKS, blocks), blocks);
            level.run(Scoring { indexer, batch, queries, width, cache, blocks, ranks: &ranks, row_blocks });
        });
        let hidden = Shared::new(&mut choice.hidden[first_token * pieces..]);
        // SAFETY: each token has its own row of both.
        self.pool.for_each(batch.tokens, |token| unsafe {
            let ranks = ranks.part_mut(token * blocks, complete_at(token));
            indexer.hide_losers(ranks, hidden.part_mut(token * pieces, pieces));
        });
    }
}

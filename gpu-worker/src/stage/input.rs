//! Checks a window, and looks up on the host what its passes need.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use terrace_device::Sizes;
use terrace_ids::{PAGE_TOKENS, STATE_DRAFTS};
use terrace_model::Model;
use terrace_program::{Batch, OutputRow, Sequence, Tables};
use terrace_protocol::{ScheduledSequence, Window};
use terrace_sampler::NO_TOKEN;

use super::pictures::rotary_positions;

pub struct Input<'a> {
    sequences: &'a [ScheduledSequence],
    pub batch: Batch<'a>,
    pub tokens: Vec<u32>,
}

impl<'a> Input<'a> {
    /// Checks everything that a kernel would index by.
    pub fn new(window: &'a Window, sizes: &Sizes, tables: &Tables) -> Result<Self> {
        let (mut batch, mut tokens) = (Batch::default(), Vec::new());
        for sequence in &window.sequences {
            batch.sequences.push(checked(sequence, sizes, tables.sliding_pages())?);
            tokens.extend(&sequence.tokens);
            batch.rotary.extend(rotary_positions(sequence));
            let rows = tokens.len() - sequence.outputs as usize..tokens.len();
            batch.outputs.extend(rows.map(|token| OutputRow { token, logits: sequence.logits }));
        }
        let (limits, sequences, outputs) = (sizes.limits(), batch.sequences.len(), batch.outputs.len());
        ensure!(
            (1..=limits.tokens).contains(&tokens.len())
                && outputs <= limits.outputs
                && sequences <= limits.sequences(),
            "{sequences} sequences with {} tokens and {outputs} outputs do not fit a window",
            tokens.len()
        );
        let mut taken: HashSet<_> = batch.sequences.iter().filter_map(|sequence| sequence.state).collect();
        ensure!(
            batch.sequences.iter().flat_map(Sequence::kept_states).all(|(state, ..)| taken.insert(state)),
            "a state is written twice, or both read and written"
        );
        Ok(Self { sequences: &window.sequences, batch, tokens })
    }

    /// Fills `rows` with `width` values for each token.
    pub fn ngram_rows(&self, model: &Model, width: usize, mut rows: &mut [f32]) -> Result<()> {
        self.sequences.iter().try_for_each(|ScheduledSequence { history, tokens, .. }| {
            let own =
                rows.split_off_mut(..tokens.len() * width).context("too little room for n-gram rows")?;
            Ok(model.ngram_rows(history, tokens, own)?)
        })
    }

    /// The token after each of the window's: for an output row, the one `chosen`. A wrong one only spoils drafts.
    pub fn following_tokens(&self, chosen: &[u32]) -> Vec<u32> {
        let shifted = self.sequences.iter().flat_map(|sequence| {
            sequence.tokens[1..].iter().copied().chain([sequence.next_token.unwrap_or(0)])
        });
        let mut following: Vec<_> = shifted.collect();
        for (row, &token) in self.batch.outputs.iter().zip(chosen).filter(|&(_, &token)| token != NO_TOKEN) {
            following[row.token] = token;
        }
        following
    }
}

/// The sliding pages that a sequence's tokens see or write. `None` if it lacks one.
fn sliding_pages(sequence: &ScheduledSequence, earlier_pages: usize) -> Option<&[u32]> {
    let (position, listed_from) = (sequence.position as usize, sequence.first_sliding_page as usize);
    let pages = terrace_protocol::sliding_pages(position..position + sequence.tokens.len(), earlier_pages);
    sequence.sliding_pages.get(pages.start.checked_sub(listed_from)?..)?.get(..pages.len())
}

/// `earlier_pages` is `Tables::sliding_pages`.
fn checked<'a>(sequence: &'a ScheduledSequence, sizes: &Sizes, earlier_pages: usize) -> Result<Sequence<'a>> {
    let (position, tokens) = (sequence.position as usize, sequence.tokens.len());
    let further = sequence.drafting.as_ref().map_or(0, |drafting| drafting.depth.saturating_sub(1) as usize);
    let end = position + tokens + further;
    let pages = sequence.pages.get(..end.div_ceil(PAGE_TOKENS)).context("a sequence has too few pages")?;
    let is_recurrent = sizes.states > 0 && earlier_pages == 0;
    let [outputs, drafts, accepted] =
        [sequence.outputs, sequence.drafts, sequence.accepted_drafts].map(|count| count as usize);
    ensure!(
        outputs <= tokens && drafts < tokens,
        "a sequence has {tokens} tokens, {outputs} outputs and {drafts} drafts"
    );
    ensure!(
        (!is_recurrent || drafts <= STATE_DRAFTS) && accepted <= sequence.state.map_or(0, |_| STATE_DRAFTS),
        "a state slot has room for {STATE_DRAFTS} drafts"
    );
    let ScheduledSequence { snapshot_slots, snapshot_positions, .. } = sequence;
    let is_passed = |&at: &u32| {
        (position + 1..position + tokens - drafts).contains(&(at as usize))
            && (at as usize).is_multiple_of(PAGE_TOKENS)
    };
    ensure!(
        snapshot_slots.len() == snapshot_positions.len()
            && snapshot_positions.iter().all(is_passed)
            && snapshot_positions.is_sorted_by(|a, b| a < b),
        "a sequence has snapshots at {snapshot_positions:?}"
    );
    ensure!(sequence.logits || sequence.sampling.is_none(), "a sequence is to be sampled without its logits");
    ensure!(end <= sizes.context_tokens, "a sequence ends past the context");
    ensure!(pages.iter().all(|&page| (page as usize) < sizes.pages), "a page lies outside the KV cache");
    let sliding_pages =
        sliding_pages(sequence, earlier_pages).context("a sequence has too few sliding pages")?;
    ensure!(
        sequence
            .state
            .iter()
            .chain(&sequence.keep)
            .chain(snapshot_slots)
            .chain(sliding_pages)
            .all(|&state| (state as usize) < sizes.states),
        "no such state"
    );
    ensure!(
        !is_recurrent || sequence.state.is_some() == (position > 0),
        "a sequence at {position} has the wrong state"
    );
    let pages = &pages[..(position + tokens).div_ceil(PAGE_TOKENS)];
    Ok(Sequence {
        position,
        tokens,
        pages,
        sliding_pages,
        state: sequence.state,
        accepted,
        keep: sequence.keep,
        drafts,
        snapshot_slots,
        snapshot_positions,
    })
}

/// Fills `rows` with each token's embedding, repeated to fill its share. `given` has those that pictures give, in
/// order, each with its token's index.
pub fn embed(model: &Model, tokens: &[u32], given: &[(usize, &[u8])], rows: &mut [f32]) -> Result<()> {
    /// About a millisecond's work, which is worth starting a thread for while the card waits.
    const PART_TOKENS: usize = 128;
    let (hidden, width) = (model.spec().hidden, rows.len() / tokens.len());
    let embed_part = |(part, rows): (usize, &mut [f32])| {
        for (index, row) in (part * PART_TOKENS..).zip(rows.chunks_exact_mut(width)) {
            match given.binary_search_by_key(&index, |&(at, _)| at) {
                Ok(nth) => bytemuck::cast_slice_mut(&mut row[..hidden]).copy_from_slice(given[nth].1),
                Err(_) => model.embed(tokens[index], &mut row[..hidden])?,
            }
            (1..width / hidden).for_each(|copy| row.copy_within(..hidden, copy * hidden));
        }
        Ok(())
    };
    terrace_parallel::spread(rows.chunks_mut(PART_TOKENS * width).enumerate(), |_| true, embed_part)
}

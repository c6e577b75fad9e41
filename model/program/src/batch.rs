//! The tokens that a program runs on.

use terrace_ids::PAGE_TOKENS;

use crate::Rows;

/// Where RoPE takes a token to be: its time, row and column. Text has one number in all three. It need not be the
/// token's position in its sequence, which is where its keys and values are stored.
pub type RotaryPosition = [u32; 3];

/// Consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sequence<'a> {
    /// Of the first token.
    pub position: usize,
    pub tokens: usize,
    /// The sequence's pages, from position 0 through the last token.
    pub pages: &'a [u32],
    /// The state slots that hold the last of those pages for sliding caches: from `Tables::sliding_pages` before the
    /// first token's, or from position 0. Empty in a model that has no such cache.
    pub sliding_pages: &'a [u32],
    /// The slot with the recurrent state before the first token, once the first `accepted` of the slot's drafts are
    /// replayed. None stands for zeros.
    pub state: Option<u32>,
    pub accepted: usize,
    /// The slot that gets the state before the last `drafts` tokens, and what each of those changes.
    pub keep: Option<u32>,
    pub drafts: usize,
    /// Further slots, and for each the start of a page. It gets the state before that position.
    pub snapshot_slots: &'a [u32],
    pub snapshot_positions: &'a [u32],
}

impl Sequence<'_> {
    /// Each slot that gets a state, behind how many of the tokens, and with how many drafts.
    pub fn kept_states(&self) -> impl Iterator<Item = (u32, usize, usize)> {
        let snapshots = self.snapshot_slots.iter().zip(self.snapshot_positions);
        let last = self.keep.map(|slot| (slot, self.tokens - self.drafts, self.drafts));
        snapshots.map(|(&slot, &position)| (slot, position as usize - self.position, 0)).chain(last)
    }

    /// The number, counted from position 0, of the first of `sliding_pages`.
    pub fn first_sliding_page(&self) -> usize {
        self.pages.len() - self.sliding_pages.len()
    }

    /// The element of a sliding cache, or else of a paged one, that holds the page with this number.
    pub fn page(&self, number: usize, slides: bool) -> u32 {
        if slides { self.sliding_pages[number - self.first_sliding_page()] } else { self.pages[number] }
    }
}

/// A token whose logits are computed.
#[derive(Clone, Copy, Debug)]
pub struct OutputRow {
    /// The token's index in the batch.
    pub token: usize,
    /// Whether the logits are copied to the board. Otherwise only their argmax is reported.
    pub logits: bool,
}

/// A window's tokens, sequence after sequence.
#[derive(Clone, Debug, Default)]
pub struct Batch<'a> {
    pub sequences: Vec<Sequence<'a>>,
    /// One for each token.
    pub rotary: Vec<RotaryPosition>,
    pub outputs: Vec<OutputRow>,
}

impl<'a> Batch<'a> {
    pub fn tokens(&self) -> usize {
        self.rotary.len()
    }

    pub fn rows(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.tokens(),
            Rows::Outputs => self.outputs.len(),
        }
    }

    /// Each token's sequence, and its position there.
    pub fn positions(&self) -> impl Iterator<Item = (&Sequence<'a>, usize)> {
        self.sequences
            .iter()
            .flat_map(|sequence| (sequence.position..).take(sequence.tokens).map(move |at| (sequence, at)))
    }
}

/// The largest batch that a stage must be ready for.
#[derive(Clone, Copy, Debug, Default)]
pub struct WindowLimits {
    pub tokens: usize,
    pub outputs: usize,
    /// The longest sequence.
    pub context_tokens: usize,
    /// The pages whose keys and values are on the device, and those after them, whose are in RAM.
    pub resident_pages: usize,
    pub ram_pages: usize,
}

impl WindowLimits {
    pub fn rows(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.tokens,
            Rows::Outputs => self.outputs,
        }
    }

    /// Every sequence of a window has an output, except one prompt that goes on in the next.
    pub fn sequences(&self) -> usize {
        self.outputs + 1
    }

    /// The pages of the longest sequence.
    pub fn pages(&self) -> usize {
        self.context_tokens.div_ceil(PAGE_TOKENS)
    }
}

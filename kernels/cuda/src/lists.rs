//! A batch as the kernels see it: the window's descriptor, and lists of its tokens, sequences and pages.

use terrace_ids::PAGE_TOKENS;
use terrace_program::{Batch, Rows, WindowLimits};

use crate::args::{NO_STATE, Output, QueryTile, SMALL_WINDOW_TOKENS, Sequence, Token, WindowDescriptor};
use crate::{Arena, Ptr};

/// All that a pass's launches depend on. One graph serves every window of a shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WindowShape {
    pub tokens: usize,
    /// These two may be bounds.
    pub sequences: usize,
    pub outputs: usize,
    /// The stage's share of the misses comes through the staging buffers, and the cpu-worker's order is gathered.
    pub stages_experts: bool,
    /// The number of helpers that the stream waits for; 0 if a kernel does. A kernel that spins is quicker, but would
    /// keep another process off the card for a whole time slice.
    pub stream_waits: usize,
}

impl WindowShape {
    /// Fits any window of this many tokens that stages no experts.
    pub fn any_of(tokens: usize, limits: &WindowLimits) -> Self {
        let (sequences, outputs) = (tokens.min(limits.sequences()), tokens.min(limits.outputs));
        Self { tokens, sequences, outputs, stages_experts: false, stream_waits: 0 }
    }

    /// The two that need the most memory: the largest small window, and the largest of all.
    pub(crate) fn largest(limits: &WindowLimits) -> [Self; 2] {
        [limits.tokens.min(SMALL_WINDOW_TOKENS), limits.tokens].map(|tokens| Self::any_of(tokens, limits))
    }

    pub(crate) fn is_small(&self) -> bool {
        self.tokens <= SMALL_WINDOW_TOKENS
    }

    pub(crate) fn rows(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.tokens,
            Rows::Outputs => self.outputs,
        }
    }
}

/// A window with few tokens has smaller tiles of queries, so that it has this many blocks and up to twice as many.
pub(crate) const FEWEST_BLOCKS: usize = 64;

/// How an attention step cuts a sequence's queries into tiles.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Tiling {
    /// The query heads that share a KV head.
    pub group: usize,
    pub tile_queries: usize,
    /// `Tables::sliding_pages` if the step has a sliding window, and otherwise 0.
    pub sliding_pages: usize,
}

impl Tiling {
    /// The length of the list of tiles. Those that a window does not need are empty.
    pub fn tiles(self, shape: &WindowShape) -> usize {
        let packed = (shape.tokens * self.group).div_ceil(self.tile_queries) + shape.sequences - 1;
        packed.min(shape.tokens * self.group.div_ceil(self.tile_queries))
    }
}

/// Laid out alike in pinned memory and on the card. They are packed for the shape, so a small window copies little.
pub(crate) struct Lists {
    pub window: Ptr<WindowDescriptor>,
    pub outputs: Ptr<Output>,
    pub sequences: Ptr<Sequence>,
    pub tokens: Ptr<Token>,
    tiles: Vec<(Tiling, Ptr<QueryTile>)>,
    /// All sequences' sliding pages, end to end. Null unless a tiling needs them.
    pub sliding_pages: Ptr<u32>,
    /// All sequences' pages, end to end. It comes last, and is copied as far as it is used.
    pub pages: Ptr<u32>,
}

impl Lists {
    pub fn new(arena: &mut Arena, shape: &WindowShape, tilings: &[Tiling], limits: &WindowLimits) -> Self {
        // A sequence's tokens may start and end within a page.
        let most_sliding = |earlier: usize| shape.sequences * (earlier + 2) + shape.tokens / PAGE_TOKENS;
        // So no large window's lists outgrow the largest one's.
        let most_tiles = |tiling: Tiling| {
            tiling.tiles(shape).max(if shape.is_small() { 0 } else { 2 * FEWEST_BLOCKS + shape.sequences })
        };
        let earlier = tilings.iter().map(|tiling| tiling.sliding_pages).find(|&pages| pages > 0);
        Self {
            window: arena.take(1),
            outputs: arena.take(shape.outputs),
            sequences: arena.take(shape.sequences),
            tokens: arena.take(shape.tokens),
            tiles: tilings.iter().map(|&tiling| (tiling, arena.take(most_tiles(tiling)))).collect(),
            sliding_pages: earlier.map_or(Ptr::NULL, |pages| arena.take(most_sliding(pages))),
            pages: arena.take(shape.sequences * limits.pages()),
        }
    }

    /// Panics unless the lists were made with this tiling.
    pub fn tiles(&self, tiling: Tiling) -> Ptr<QueryTile> {
        self.tiles
            .iter()
            .find(|(each, _)| *each == tiling)
            .expect("every attention step's tiling is listed")
            .1
    }

    /// Writes the batch, and the descriptor with its lengths filled in.
    ///
    /// # Safety
    /// The lists lie in host memory that the card is not using, and the batch fits the shape and the limits that they
    /// were made for.
    pub unsafe fn write(
        &self,
        shape: &WindowShape,
        batch: &Batch<'_>,
        copies_logits: bool,
        descriptor: WindowDescriptor,
    ) {
        let (mut sequences, mut tokens, mut pages) = (Vec::new(), Vec::<Token>::new(), 0);
        let (mut sliding_pages, mut sliding_starts) = (Vec::<u32>::new(), Vec::new());
        for sequence in &batch.sequences {
            let slides = !sequence.sliding_pages.is_empty();
            sliding_starts.push(sliding_pages.len().wrapping_sub(sequence.first_sliding_page()) as u32);
            sliding_pages.extend(sequence.sliding_pages);
            let (first, unkept) = (tokens.len(), sequence.tokens - 1 - sequence.drafts);
            sequences.push(Sequence { token: first as u32, tokens: sequence.tokens as u32 });
            tokens.extend((0..sequence.tokens).map(|offset| Token {
                position: (sequence.position + offset) as u32,
                rotary: batch.rotary[first + offset],
                page: sequence.pages[(sequence.position + offset) / PAGE_TOKENS],
                sliding_page: sequence.page((sequence.position + offset) / PAGE_TOKENS, slides),
                pages,
                offset: offset as u32,
                state: sequence.state.unwrap_or(NO_STATE as u32),
                accepted: sequence.accepted as u32,
                keep: NO_STATE as u32,
                draft: offset.saturating_sub(unkept) as u32,
            }));
            for (slot, behind, drafts) in sequence.kept_states() {
                tokens[first + behind - 1..][..=drafts].iter_mut().for_each(|token| token.keep = slot);
            }
            pages += sequence.pages.len() as u32;
        }
        let outputs = batch
            .outputs
            .iter()
            .map(|row| Output { token: row.token as u32, logits: (row.logits && copies_logits).into() });
        // SAFETY: by the caller's promise.
        unsafe {
            for &(tiling, list) in &self.tiles {
                let tiles = sequences
                    .iter()
                    .zip(&sliding_starts)
                    .flat_map(|(sequence, &start)| tiles_of(tiling, sequence, &tokens, start));
                list.write_all(
                    tiles.chain(std::iter::repeat(QueryTile::default())).take(tiling.tiles(shape)),
                );
            }
            if self.tiles.iter().any(|(tiling, _)| tiling.sliding_pages > 0) {
                self.sliding_pages.write_all(sliding_pages);
            }
            self.tokens.write_all(tokens);
            self.window.write_all([WindowDescriptor {
                pages: self
                    .pages
                    .write_all(batch.sequences.iter().flat_map(|sequence| sequence.pages).copied()),
                sequences: self.sequences.write_all(sequences),
                outputs: self.outputs.write_all(outputs),
                ..descriptor
            }]);
        }
    }
}

fn tiles_of(
    tiling: Tiling,
    sequence: &Sequence,
    tokens: &[Token],
    sliding_start: u32,
) -> impl Iterator<Item = QueryTile> + use<> {
    let (token, Token { position, pages, .. }) = (sequence.token, tokens[sequence.token as usize]);
    let pages = if tiling.sliding_pages > 0 { sliding_start } else { pages };
    let queries = sequence.tokens as usize * tiling.group;
    (0..queries).step_by(tiling.tile_queries).map(move |first| QueryTile {
        token,
        position,
        pages,
        first_query: first as u32,
        queries: tiling.tile_queries.min(queries - first) as u32,
    })
}

//! The memory that a stage's launches point into. Its addresses never change, so graphs can be replayed.

use terrace_ids::TableEntry;

use crate::Ptr;
use crate::args::{Best, Counters, Prefetches, Staged};

/// A stage's own memory on the card, beside its weights and caches.
#[derive(Clone, Copy, Default)]
pub struct CardMemory {
    /// The values and workspaces of the running pass.
    pub scratch: Ptr<u8>,
    pub(crate) lists: Ptr<u8>,
    pub(crate) counters: Ptr<Counters>,
    /// These two have an entry for each expert of the model.
    pub(crate) table: Ptr<TableEntry>,
    pub(crate) uses: Ptr<u32>,
    pub prefetches: Ptr<Prefetches>,
    /// One for each output.
    pub(crate) best: Ptr<Best>,
}

/// The pinned host memory through which a pass goes to the card, and its results come back.
#[derive(Clone, Copy, Default)]
pub struct PinnedStaging {
    pub(crate) lists: Ptr<u8>,
    /// By `InputSource`.
    pub inputs: [Ptr<f32>; 3],
    /// The experts whose table entries change, and the new entries.
    pub changed: Ptr<u32>,
    pub changes: Ptr<TableEntry>,
    /// The tokens routed to each expert of the model.
    pub uses: Ptr<u32>,
    /// In a large window: the number of the last bank whose `uses` are here, as a tag, and where its experts are staged.
    pub routed: Ptr<u32>,
    pub staged: Ptr<Staged>,
    /// In a small one: a ring of `MOST_PREFETCHES` requests, or zeros. Each has its `Place::word`, and above that its
    /// bank times `MOST_PREFETCHES`, plus its index among the bank's.
    pub prefetches: Ptr<u64>,
    /// For each output: its argmax, that token's probability, and the largest of every `LOGIT_BLOCK` logits.
    pub argmax: Ptr<u32>,
    pub probabilities: Ptr<f32>,
    pub maxima: Ptr<f32>,
    pub counters: Ptr<Counters>,
    /// The stamp of the last pass that has ended.
    pub finished: Ptr<u64>,
}

#[derive(Clone, Default)]
pub struct Addresses {
    /// By `WeightId`.
    pub weights: Vec<u64>,
    /// By `CacheId`: a table on the card with the address of each page or state.
    pub page_tables: Vec<Ptr<u64>>,
    pub card: CardMemory,
    pub pinned: PinnedStaging,
    /// On the board: the stage's `Board::landed` words and the peer's, and the stage's `Vitals::progress`.
    pub landed: [Ptr<u32>; 2],
    pub progress: Ptr<u64>,
    /// Whether each layer reads the abort word across the link, to cut a window short.
    pub watches_abort: bool,
}

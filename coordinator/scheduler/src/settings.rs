//! What the scheduler is told once, at start-up.

use terrace_board::Geometry;
use terrace_ids::PAGE_TOKENS;

use crate::PoolLayout;

#[derive(Clone, Debug)]
pub struct Settings {
    pub geometry: Geometry,
    /// The most tokens in a prompt and its answer together.
    pub context_tokens: usize,
    /// The pages of the KV cache, which all requests share. They must hold one whole context.
    pub kv_pages: usize,
    /// The pages from this one on have their keys and values in RAM.
    pub resident_pages: usize,
    /// For each stage. With none, nothing is borrowed.
    pub pools: Vec<PoolLayout>,
    /// The sizes of window above `Geometry::own_tokens` that there is a workspace for, in rising order.
    pub chunk_tokens: Vec<usize>,
    /// Each holds one recurrent state. Zero for a model without any; otherwise at least two for each running request.
    /// With sliding windows each holds a page instead, and there are at least `sliding_slots_for`.
    pub state_slots: usize,
    /// How many full pages before a token's own a sliding window can reach into. Zero for a model without any.
    pub sliding_pages: usize,
    /// The KV pages and state slots that the parking memory holds. With no pages, parking is off.
    pub parked_pages: usize,
    pub parked_states: usize,
    /// How many earlier tokens the model's n-gram tables need with each scheduled sequence.
    pub history_tokens: usize,
    /// The last stage has a draft layer, which proposes a further token for each output row.
    pub has_draft_layer: bool,
    /// The most that is kept of pictures' embeddings, unless the next windows need more.
    pub embedding_bytes: usize,
    /// The most requests that run at once.
    pub parallel: usize,
    /// The most requests that wait for their turn.
    pub queue_limit: usize,
    /// The most tokens of one request in a decode window, drafts included; 1 turns speculation off.
    pub spec_tokens: usize,
    /// A draft ends before its first token that is less likely than this. Zero verifies every draft,
    /// whatever it costs.
    pub spec_min_p: f32,
    /// With several stages: 1 decodes one window at a time, 2 keeps two in flight.
    pub pipeline_windows: usize,
    /// A window is started on a guess only if the guess is at least this likely.
    pub pipeline_theta: f32,
    /// For tests: every n-th guess is made wrong. Zero is off.
    pub wrong_guess_every: u32,
    /// For each stage, the share of its missed experts that it reads over the link instead of leaving them to the
    /// cpu-worker. `None`, or no entry, balances the two by their measured rates.
    pub pull_shares: Vec<Option<f32>>,
    /// The stages are cards, so cores are spare whenever the cpu-worker rests.
    pub may_poll: bool,
}

impl Settings {
    pub const EMBEDDING_BYTES: usize = 256 << 20;
    pub const DEFAULT_PARALLEL: usize = 4;
    pub const DEFAULT_QUEUE_LIMIT: usize = 64;
    pub const DEFAULT_SPEC_TOKENS: usize = 8;
    pub const DEFAULT_SPEC_MIN_P: f32 = 0.3;
    pub const DEFAULT_PIPELINE_WINDOWS: usize = 2;
    pub const DEFAULT_PIPELINE_THETA: f32 = 0.2;

    pub fn new(geometry: Geometry, context_tokens: usize, kv_pages: usize) -> Self {
        Self {
            geometry,
            context_tokens,
            kv_pages,
            resident_pages: usize::MAX,
            pools: Vec::new(),
            chunk_tokens: Vec::new(),
            state_slots: 0,
            sliding_pages: 0,
            parked_pages: 0,
            parked_states: 0,
            history_tokens: 0,
            has_draft_layer: false,
            embedding_bytes: Self::EMBEDDING_BYTES,
            parallel: Self::DEFAULT_PARALLEL,
            queue_limit: Self::DEFAULT_QUEUE_LIMIT,
            spec_tokens: Self::DEFAULT_SPEC_TOKENS,
            spec_min_p: Self::DEFAULT_SPEC_MIN_P,
            pipeline_windows: Self::DEFAULT_PIPELINE_WINDOWS,
            pipeline_theta: Self::DEFAULT_PIPELINE_THETA,
            wrong_guess_every: 0,
            pull_shares: Vec::new(),
            may_poll: false,
        }
    }

    /// A recurrent state is large, so there are few slots beyond those that `parallel` requests need.
    pub fn state_slots_for(parallel: usize) -> usize {
        2 * parallel + 4
    }

    /// Each request has the pages that its sliding window reaches into, and may be starting another. The rest are
    /// for this many tokens in flight.
    pub fn sliding_slots_for(parallel: usize, sliding_pages: usize, tokens: usize) -> usize {
        parallel * (sliding_pages + 2) + tokens.div_ceil(PAGE_TOKENS)
    }

    /// The state slots that a snapshot takes at most.
    pub fn snapshot_slots(sliding_pages: usize) -> usize {
        sliding_pages.max(1)
    }

    pub(crate) fn is_pipelined(&self) -> bool {
        self.geometry.stages > 1 && self.pipeline_windows > 1
    }
}

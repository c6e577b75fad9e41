//! What a runner is sized and wired by.

use std::sync::Arc;

use terrace_board::{Board, Geometry};
use terrace_format::KvType;
use terrace_ids::WorkerId;
use terrace_program::{CacheId, CacheKind, PassKind, StageProgram, WindowLimits};

/// Left free on a card for CUDA graphs, which are captured after the pool is sized.
pub const GRAPH_BYTES: u64 = 160 << 20;

/// All that a worker's memory depends on, beside its program.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub geometry: Geometry,
    pub kv: KvType,
    /// The longest sequence.
    pub context_tokens: usize,
    /// The elements of each paged cache, and of each cache of recurrent states.
    pub pages: usize,
    pub states: usize,
    /// The pages from this one on have their keys and values in RAM.
    pub resident_pages: usize,
}

impl Sizes {
    pub fn limits(&self) -> WindowLimits {
        self.limits_for(self.geometry.window_tokens)
    }

    /// For the windows of up to this many tokens.
    pub fn limits_for(&self, tokens: usize) -> WindowLimits {
        let &Self { geometry, context_tokens, pages, resident_pages, .. } = self;
        let (outputs, ram_pages) = (geometry.output_rows.min(tokens), pages - resident_pages);
        WindowLimits { tokens, outputs, context_tokens, resident_pages, ram_pages }
    }

    /// The most tokens in a window that runs in the runner's own scratch memory. A larger one borrows a workspace.
    pub fn own_tokens(&self) -> usize {
        self.geometry.own_tokens.min(self.geometry.window_tokens)
    }

    /// How many elements one of a program's caches has, and the bytes of each.
    pub fn cache(&self, program: &StageProgram, id: CacheId) -> (usize, usize) {
        let cache = program.tables[id];
        let elements = match cache.kind {
            CacheKind::Paged => self.pages,
            CacheKind::Sliding(_) | CacheKind::State => self.states,
        };
        (elements, cache.element.bytes(self.kv))
    }
}

#[derive(Clone)]
pub struct Setup {
    pub board: Arc<Board>,
    pub worker: WorkerId,
    pub sizes: Sizes,
    /// Other processes need the same card or the same cores, so waits must not spin.
    pub shares_hardware: bool,
    /// Whether small windows may run as `PassKind::Forecasting`.
    pub forecasts: bool,
    /// For the CPU kernels of a `host` device: the threads, a core for each or none, and the SIMD level's name.
    pub threads: usize,
    pub cores: Vec<usize>,
    pub simd: String,
}

impl Setup {
    /// Panics on the peer.
    pub fn stage(&self) -> usize {
        let WorkerId::Stage(stage) = self.worker else { panic!("{} is not a stage", self.worker) };
        stage
    }

    /// Whether a window of this many tokens forecasts its misses, for the cpu-worker or for prefetches.
    pub fn may_forecast(&self, tokens: usize) -> bool {
        self.forecasts && tokens <= PassKind::FORECAST_TOKENS
    }
}

//! What a stage's runner is given for one pass of a window, and what it gives back.

use std::time::Duration;

use terrace_ids::TableEntry;
use terrace_program::{Batch, PassKind};

use crate::{Buffer, Costs, Prefetching, Staging};

/// How long a bank's dispatch waits for copies before it makes their experts misses.
pub const COPY_PATIENCE: Duration = Duration::from_secs(1);

/// The memory that the offsets in experts' places count from.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExpertMemory {
    pub slots: Buffer,
    /// As much of the store as is registered. Only blobs inside it may be pulled.
    pub store: Buffer,
}

/// Borrowed scratch memory, for a window or a picture of up to `tokens`.
#[derive(Clone, Copy, Debug)]
pub struct Scratch {
    pub tokens: usize,
    pub memory: Buffer,
}

pub struct Pass<'a> {
    pub window: u64,
    pub kind: PassKind,
    /// The number of exchanges with the helpers in the window's earlier passes.
    pub first_exchange: usize,
    pub batch: &'a Batch<'a>,
    /// Changes to the runner's copy of the residency table, whose entries start as zeros. Each expert comes once.
    pub table: &'a [(u32, TableEntry)],
    pub experts: ExpertMemory,
    /// Set above `Sizes::own_tokens`, and the same for all passes of a window that run all its tokens.
    pub scratch: Option<Scratch>,
    pub staging: Staging<'a>,
    /// For a small window: what decides its pulls, and its prefetches.
    pub costs: Costs,
    pub prefetching: Prefetching,
    /// A picked expert whose copy is under way is waited for, instead of being a miss.
    pub wait_for_copies: bool,
    /// Whether `Counters::exchanges_ns` is wanted. Reading a card's clock delays each exchange.
    pub times_exchanges: bool,
}

pub struct Outcome<'a> {
    /// For each output row: the lowest index of the largest logit, or `NO_TOKEN` if one is not finite.
    pub argmax: &'a [u32],
    /// From a card: for each output row that asked for its logits, the largest of every `LOGIT_BLOCK`.
    pub maxima: Option<&'a [f32]>,
    /// Of a draft pass: the softmax of each row's logits at its argmax.
    pub probabilities: &'a [f32],
    /// The tokens routed to each expert of the model. Only those of the pass's banks are meaningful.
    pub uses: &'a [u32],
    pub counters: Counters,
}

/// Where a pass's work and time went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Pairs of a token and an expert that were found in the stage's slots, in the peer's, and in neither.
    pub hits: u32,
    pub peer_hits: u32,
    pub misses: u32,
    /// Of the misses, those that went to the cpu-worker.
    pub cpu_pairs: u32,
    /// Distinct experts: sent to the cpu-worker, read in place by the stage, prefetched and used, and sent to the
    /// cpu-worker with `Place::File`.
    pub cpu_experts: u32,
    pub pulled_experts: u32,
    pub prefetched_experts: u32,
    pub file_reads: u32,
    /// The prefetches that were made, whether used or not.
    pub prefetches: u32,
    /// By helper.
    pub helper_wait_ns: [u64; 2],
    pub copy_wait_ns: u64,
    /// In the exchanges with an order for the cpu-worker and an idle link: the distinct experts that the stage had in its
    /// slots, and its time until it began to wait.
    pub timed_hits: u32,
    pub timed_hits_ns: u64,
    /// On a card's own clock, and zero for `host`: the pass's time, and with `Pass::times_exchanges` its part from each
    /// dispatch until all rows are there.
    pub card_ns: u64,
    pub exchanges_ns: u64,
}

//! The types that the host and all kernels share. Each step's own arguments are in its file. Flags are `u32`, and zero
//! is false.

use terrace_board::MailboxAddresses;
use terrace_format::{Block, Formats};
use terrace_ids::TableEntry;
use terrace_program::PassKind;

use crate::Ptr;
use crate::shared::shared;

shared! {
    constants {
        SMALL_WINDOW_TOKENS = terrace_ids::SMALL_WINDOW_TOKENS;
        NO_STATE = u32::MAX as usize;
        /// The threads of a block that holds one row of the hidden size.
        NORM_THREADS = 512;
        MOST_LOADS = terrace_ids::MOST_LOADS;
        MOST_PREFETCHES = terrace_ids::MOST_PREFETCHES;
        /// A routing report's tag has its bank in this many bits, below the pass's stamp.
        TAG_BANK_BITS = 12;
        FORECAST_TOKENS = PassKind::FORECAST_TOKENS;
        FORECAST_EXPERTS = terrace_board::FORECAST_EXPERTS;
        PAGE_TOKENS = terrace_ids::PAGE_TOKENS;
        PLACE_ALIGN_BYTES = terrace_ids::PLACE_ALIGN_BYTES as usize;
        SERVED = terrace_board::SERVED as usize;
        LOGIT_BLOCK = terrace_sampler::LOGIT_BLOCK;
        NO_TOKEN = terrace_sampler::NO_TOKEN as usize;
    }

    foreign MailboxAddresses {
        abort: u64, bell: u64, header: u64, done: u64, forecast: u64, jobs: u64, pairs: u64, blocks: u64, floats: u64, rows: u64,
    }

    foreign TableEntry { now: u32, next: u32, round: u32 }

    /// A row for each token, in either format or both.
    struct Activations {
        blocks: Ptr<Block>,
        floats: Ptr<f32>,
    }

    /// An RMS norm. Without weights there is none.
    struct NormWeights {
        weights: Ptr<f32>,
        epsilon: f32,
    }

    /// As `terrace_program::steps::Rope`.
    struct RopeArgs {
        table: Ptr<f32>,
        /// How many of a head's values are rotated.
        size: u32,
        pairs_adjacent: u32,
        gain: f32,
    }

    /// These two are as in `terrace_device`.
    struct Costs {
        hit: f32,
        link: f32,
        prefetched: f32,
        cpu: f32,
        cpu_token: f32,
    }

    struct Prefetching {
        most: u32,
        hit: f32,
        mixer: f32,
        cpu: f32,
        patience_ns: u32,
    }

    /// What differs between two launches of one graph.
    struct WindowDescriptor {
        /// `begin_window` reads these two together: the lengths of the page list and of the table's changes.
        pages: u32,
        changes: u32,
        id: u64,
        /// The pass's last kernel writes it to `PinnedStaging::finished`. No two passes have the same.
        stamp: u64,
        /// Where the offsets in experts' places count from.
        slots: u64,
        staging: u64,
        store: u64,
        /// How much of the store is registered. Only blobs inside it may be pulled.
        pullable_bytes: u64,
        copy_patience_ns: u64,
        costs: Costs,
        prefetching: Prefetching,
        /// The room for an expert in the staging buffers.
        staged_bytes: u32,
        wait_for_copies: u32,
        times_exchanges: u32,
        /// How much of a bank's hits `dispatch` asks to be brought into L2.
        warm_bytes: u32,
        /// The number in the window of the pass's first exchange with the helpers.
        first_exchange: u32,
        sequences: u32,
        outputs: u32,
        /// By helper. All zeros if there is no such helper.
        mailboxes: [MailboxAddresses; 2],
        /// On the board.
        logits: Ptr<f32>,
        hand_over: Ptr<f32>,
    }

    struct Token {
        position: u32,
        rotary: [u32; 3],
        page: u32,
        /// Its page in a sliding cache.
        sliding_page: u32,
        /// Where its sequence's pages start in the page list.
        pages: u32,
        /// Its index among its sequence's tokens in this window.
        offset: u32,
        /// The state slot that its sequence starts from, or `NO_STATE`, and how many of that slot's drafts count.
        state: u32,
        accepted: u32,
        /// The slot that gets the state after it, or what it changes as a draft; otherwise `NO_STATE`.
        keep: u32,
        /// Which draft it is, from 1; otherwise 0.
        draft: u32,
    }

    struct Sequence {
        /// The index in the window of its first token.
        token: u32,
        tokens: u32,
    }

    /// Queries of one sequence for one KV head, numbered token by token and then by head in the group.
    struct QueryTile {
        /// The sequence's first token: its index in the window, and its position.
        token: u32,
        position: u32,
        /// Where the sequence's pages start in the page list. In that of sliding pages, where they would start if the
        /// early ones were there: adding a page's number wraps round.
        pages: u32,
        first_query: u32,
        queries: u32,
    }

    struct Output {
        token: u32,
        /// Copy its logits to the board.
        logits: u32,
    }

    /// An expert that the router chose for a token, who computes it, and which of that owner's rows has the result.
    struct Pick {
        expert: u32,
        weight: f32,
        owner: u32,
        row: u32,
    }

    /// As `terrace_device::Staged`.
    struct Staged {
        place: u32,
        load: u32,
    }

    /// One of the staging buffers' places that prefetches use.
    struct Prefetch {
        /// From the forecast until its bank's dispatch, the expert plus one; otherwise 0.
        expert: u32,
        /// It has landed once `Prefetches::landed` has come this far.
        number: u32,
        /// For the kernels that wait for it: its address, and when they give up.
        blob: u64,
        deadline_ns: u64,
    }

    /// The counts run on from pass to pass, and wrap round. The copies land in the order in which they were asked for.
    struct Prefetches {
        asked: u32,
        /// The copy stream stores it.
        landed: u32,
        places: [Prefetch; 2 * MOST_PREFETCHES],
    }

    /// The work of one block of an expert's product: at most a form's worth of tokens, `pairs[first..first + count]`.
    struct Item {
        blob: u64,
        first: u32,
        count: u16,
        /// If not 0, one more than the place of a prefetch that is under way. `blob` is then the store's.
        prefetch: u16,
    }

    /// A row of logits' largest, as its sort key above its inverted index, and the softmax's sum.
    struct Best {
        key: u64,
        mass: f32,
    }

    /// A pass's counts and running state.
    struct Counters {
        helper_wait_ns: [u64; 2],
        copy_wait_ns: u64,
        /// On the card's clock: when the pass began, and at its end how long it took.
        began_ns: u64,
        busy_ns: u64,
        /// The ends of the exchanges, less their starts.
        exchanges_ns: u64,
        bank_copy_wait_ns: u64,
        /// The time before, between and after an exchange's stream waits.
        marks_ns: [u64; 3],
        timed_hits_ns: u64,
        /// When the current exchange began, and how many hits it adds to `timed_hits`.
        dispatched_ns: u64,
        hits_to_time: u32,
        timed_hits: u32,
        /// Whether each helper has an order in the current exchange.
        posted: [u32; 2],
        aborted: u32,
        hits: u32,
        peer_hits: u32,
        misses: u32,
        cpu_pairs: u32,
        cpu_experts: u32,
        pulled_experts: u32,
        prefetched_experts: u32,
        file_reads: u32,
        prefetches: u32,
    }

    /// A copy by a kernel. It goes in 16-byte chunks, so both ends are aligned and padded to that.
    struct Range {
        to: u64,
        from: u64,
        bytes: u64,
    }
}

impl Activations {
    pub fn only(self, formats: Formats) -> Self {
        Self { blocks: self.blocks.only_if(formats.blocks), floats: self.floats.only_if(formats.floats) }
    }
}

impl Range {
    pub fn of<T>(to: Ptr<T>, from: Ptr<T>, count: usize) -> Self {
        Self { to: to.0, from: from.0, bytes: (count * size_of::<T>()) as u64 }
    }
}

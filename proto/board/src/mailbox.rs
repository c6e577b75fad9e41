//! One stage's line to one helper, for the windows of one parity.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};
use terrace_ids::{Helper, Place};

use crate::layout::{BLOCK_BYTES, MailboxLayout};
use crate::{Backoff, Board, Doorbell, wait};

// Offsets in the stage's line, after the bell.
const HEADER: usize = 8;
const OPEN: usize = 32;
// Offsets in the helper's line, after the acknowledgement.
const BUSY_NS: usize = 8;
const LAUNCH_NS: usize = 16;

/// One expert, and the tokens that were routed to it: `pairs[first..first + count]`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Job {
    /// In its bank.
    pub expert: u32,
    /// A `Place::word`.
    pub place: u32,
    pub first: u32,
    pub count: u32,
}

/// A bank's work for one helper. The cpu-worker has few of a large window's pairs, so that order is *gathered*: each
/// pair brings its own copy of its token, and counts as a token with one expert.
pub struct Order<'a> {
    pub bank: usize,
    pub tokens: usize,
    pub experts_used: usize,
    pub jobs: &'a [Job],
    /// Each is `token * experts_used + rank`, which is also the number of its row in `rows`.
    pub pairs: &'a [u32],
    /// The tokens' quantized activations. Filled only if the bank's gate or up matrix is quantized.
    pub blocks: &'a [u8],
    /// The same as floats. Filled only if one of them is not.
    pub floats: &'a [f32],
    /// `tokens * experts_used` rows of `hidden`, for the unweighted results.
    pub rows: &'a mut [f32],
    /// The helper's `Vitals::progress`, to be moved during slow work.
    pub progress: &'a AtomicU64,
}

/// An order as a stage on the CPU posts it. The fields are those of `Order`; `blocks` or `floats` may be empty.
#[derive(Default)]
pub struct Posting<'a> {
    pub bank: usize,
    pub tokens: usize,
    pub experts_used: usize,
    pub jobs: &'a [Job],
    pub pairs: &'a [u32],
    pub blocks: &'a [u8],
    pub floats: &'a [f32],
}

pub const FORECAST_EXPERTS: usize = 16;

/// The misses that a stage expects in the next bank. It is a hint for warming caches, written with no
/// ordering: it may be stale or wrong, and its places may be overwritten at any moment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Forecast([u64; FORECAST_EXPERTS]);

impl Forecast {
    pub fn bank(&self) -> usize {
        usize::from((self.0[0] >> 32) as u16)
    }

    /// Offsets in the store, those that the stage is least likely to pull first.
    pub fn offsets(&self) -> impl Iterator<Item = u64> {
        let current = self.0.iter().filter(|&word| word >> 32 == self.0[0] >> 32);
        current.filter_map(|&word| match Place::from_word(word as u32) {
            Place::Ram(offset) => Some(offset),
            _ => None,
        })
    }
}

/// A helper's running totals for a mailbox.
#[derive(Clone, Copy, Default)]
pub struct Timings {
    pub busy_ns: u64,
    pub launch_ns: u64,
}

/// A mailbox as a card's kernels see it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct MailboxAddresses {
    pub abort: u64,
    pub bell: u64,
    /// Five u32: the order's bank, and its numbers of tokens, experts used, jobs and pairs.
    pub header: u64,
    pub done: u64,
    /// `FORECAST_EXPERTS` words: the low half a `Place::word`, the high half `window << 16 | bank`.
    pub forecast: u64,
    pub jobs: u64,
    pub pairs: u64,
    pub blocks: u64,
    pub floats: u64,
    pub rows: u64,
}

#[derive(Clone, Copy)]
pub struct Mailbox<'a> {
    board: &'a Board,
    at: &'a MailboxLayout,
    helper: Helper,
}

impl<'a> Mailbox<'a> {
    pub(crate) fn new(board: &'a Board, at: &'a MailboxLayout, helper: Helper) -> Self {
        Self { board, at, helper }
    }

    pub fn doorbell(&self) -> Doorbell<'a, AtomicU64> {
        let board = self.board;
        Doorbell {
            abort: board.word(self.at.abort),
            bell: board.word(self.at.stage_line),
            acknowledged: board.word(self.at.helper_line),
            done: board.atomics(self.at.done, board.geometry().exchanges),
        }
    }

    /// Wakes the helper, which then polls until `close`. A card cannot wake it, so this comes first.
    pub fn open(&self) {
        self.open_word().store(1, Ordering::Relaxed);
        wait::wake(self.board.wake_word(self.helper));
    }

    pub fn close(&self) {
        // Pairs with the helper's Acquire, so it sees the last bell before it goes to sleep.
        self.open_word().store(0, Ordering::Release);
    }

    pub(crate) fn open_word(&self) -> &AtomicU64 {
        self.board.word(self.at.stage_line + OPEN)
    }

    pub fn forecast(&self) -> Forecast {
        Forecast(std::array::from_fn(|index| self.forecast_words()[index].load(Ordering::Relaxed)))
    }

    /// A stage on the CPU announces the `Place::word`s of the misses that it expects in `bank`.
    pub fn post_forecast(&self, window: u64, bank: usize, places: &[u32]) {
        for (word, &place) in
            self.forecast_words().iter().zip(places.iter().chain(std::iter::repeat(&Place::File.word())))
        {
            word.store((window << 16 | bank as u64) << 32 | u64::from(place), Ordering::Relaxed);
        }
    }

    fn forecast_words(&self) -> &[AtomicU64] {
        self.board.atomics(self.at.forecast, FORECAST_EXPERTS)
    }

    pub fn timings(&self) -> Timings {
        let read =
            |offset| self.board.word::<AtomicU64>(self.at.helper_line + offset).load(Ordering::Relaxed);
        Timings { busy_ns: read(BUSY_NS), launch_ns: read(LAUNCH_NS) }
    }

    pub(crate) fn add_timings(&self, timings: Timings) {
        for (offset, ns) in [(BUSY_NS, timings.busy_ns), (LAUNCH_NS, timings.launch_ns)] {
            self.board.word::<AtomicU64>(self.at.helper_line + offset).fetch_add(ns, Ordering::Relaxed);
        }
    }

    pub fn addresses(&self) -> MailboxAddresses {
        let control = |offset| self.board.control_at(offset) as u64;
        let bulk = |offset: usize| self.board.bulk.as_ptr() as u64 + offset as u64;
        MailboxAddresses {
            abort: control(self.at.abort),
            bell: control(self.at.stage_line),
            header: control(self.at.stage_line + HEADER),
            done: control(self.at.done),
            forecast: control(self.at.forecast),
            jobs: control(self.at.jobs),
            pairs: control(self.at.pairs),
            blocks: bulk(self.at.blocks),
            floats: bulk(self.at.floats),
            rows: bulk(self.at.rows),
        }
    }

    /// A stage on the CPU fills the mailbox and rings.
    ///
    /// # Safety
    /// The caller is this mailbox's stage, and its last order was served or released.
    pub unsafe fn post(&self, window: u64, exchange: usize, posting: &Posting<'_>) {
        let &Posting { bank, tokens, experts_used, jobs, pairs, blocks, floats } = posting;
        let header = [bank, tokens, experts_used, jobs.len(), pairs.len()];
        self.check(header).expect("the stage keeps to the geometry");
        let values = tokens * self.board.geometry().hidden;
        assert!(blocks.len() <= values / 32 * BLOCK_BYTES && floats.len() <= self.float_values(tokens));
        for (word, count) in self.header().iter().zip(header) {
            word.store(count as u32, Ordering::Relaxed);
        }
        // SAFETY: the sizes were checked, and the helper reads nothing until the bell rings.
        unsafe {
            self.board.control_at(self.at.jobs).cast::<Job>().copy_from(jobs.as_ptr(), jobs.len());
            self.board.control_at(self.at.pairs).cast::<u32>().copy_from(pairs.as_ptr(), pairs.len());
            self.board.bulk.slice_mut(self.at.blocks, blocks.len()).copy_from_slice(blocks);
            self.board.bulk.slice_mut(self.at.floats, floats.len()).copy_from_slice(floats);
        }
        self.doorbell().ring(window, exchange);
    }

    /// A stage on the CPU waits for the rows of its order. `None` if the window was aborted.
    ///
    /// # Safety
    /// The caller is this mailbox's stage, and drops the rows before it posts again.
    pub unsafe fn wait_rows(&self, exchange: usize, mut backoff: Backoff) -> Option<&'a [f32]> {
        let doorbell = self.doorbell();
        let served = loop {
            match doorbell.poll_done(exchange) {
                Some(served) => break served,
                None => backoff.pause(),
            }
        };
        let values = self.board.geometry().mailbox_rows(self.helper).1 * self.board.geometry().hidden;
        // SAFETY: the helper has answered, and writes nothing until the next order.
        served.then(|| unsafe { self.board.bulk.slice(self.at.rows, values) })
    }

    /// # Safety
    /// The caller is this mailbox's helper, and holds an order that it has not answered.
    pub(crate) unsafe fn order(&self) -> Result<Order<'a>> {
        let g = self.board.geometry();
        let header @ [bank, tokens, experts_used, jobs, pairs] =
            std::array::from_fn(|i| self.header()[i].load(Ordering::Relaxed) as usize);
        self.check(header)?;
        // SAFETY: the sizes were checked, and the stage leaves the mailbox alone until the answer.
        let order = unsafe {
            Order {
                bank,
                tokens,
                experts_used,
                jobs: std::slice::from_raw_parts(self.board.control_at(self.at.jobs).cast(), jobs),
                pairs: std::slice::from_raw_parts(self.board.control_at(self.at.pairs).cast(), pairs),
                blocks: self.board.bulk.slice(self.at.blocks, tokens * g.hidden / 32 * BLOCK_BYTES),
                floats: self.board.bulk.slice(self.at.floats, self.float_values(tokens)),
                rows: self.board.bulk.slice_mut(self.at.rows, tokens * experts_used * g.hidden),
                progress: self.board.vitals(self.helper.worker()).progress,
            }
        };
        let fits =
            |job: &Job| (job.expert as usize) < g.experts && job.first as usize + job.count as usize <= pairs;
        ensure!(
            order.jobs.iter().all(fits)
                && order.pairs.iter().all(|&pair| (pair as usize) < tokens * experts_used),
            "the order for bank {bank} is out of range"
        );
        Ok(order)
    }

    /// The bank of the order whose bell has rung.
    pub(crate) fn ordered_bank(&self) -> usize {
        self.header()[0].load(Ordering::Relaxed) as usize
    }

    fn header(&self) -> &[AtomicU32] {
        self.board.atomics(self.at.stage_line + HEADER, 5)
    }

    fn float_values(&self, tokens: usize) -> usize {
        tokens * self.board.geometry().hidden * self.board.geometry().float_inputs
    }

    fn check(&self, [bank, tokens, experts_used, jobs, pairs]: [usize; 5]) -> Result<()> {
        let g = self.board.geometry();
        let (most_tokens, most_pairs) = g.mailbox_rows(self.helper);
        ensure!(
            bank < g.banks
                && tokens <= most_tokens
                && jobs <= g.experts
                && (pairs..=most_pairs).contains(&(tokens * experts_used)),
            "an order of {tokens} tokens, {jobs} jobs and {pairs} pairs for bank {bank} does not fit its mailbox"
        );
        Ok(())
    }
}

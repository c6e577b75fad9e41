//! Puts a pass's commands on the card's streams, and answers what the card asks of its host meanwhile.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use terrace_board::{Backoff, now_ns};
use terrace_cuda::args::{self, MOST_PREFETCHES, Prefetches, TAG_BANK_BITS};
use terrace_cuda::{Addresses, Card, Command, Event, Kernels, Launch, PinnedStaging, Ptr, Stream};
use terrace_device::{Fetch, Queue, STAGING_BUFFERS, Setup, Staged, StagedExperts, Staging};
use terrace_ids::Place;
use terrace_program::Bank;

use crate::queue::CopyStream;

/// While it waits for the card, the host asks the driver about faults this often.
const FAULT_CHECK_NS: u64 = 5_000_000;

/// The events that order a staging buffer's copies and kernels.
struct StagingEvents {
    filled: Event,
    read: Event,
}

pub struct Issuer {
    pub kernels: Kernels,
    pub stream: Stream,
    /// The passes so far. The count is each one's stamp.
    pub passes: u64,
    setup: Setup,
    pinned: PinnedStaging,
    /// `Prefetches::landed`, and the prefetches that were started so far.
    landed: Ptr<u32>,
    prefetches: u32,
    /// Fills the staging buffers, beside the kernels.
    fetches: CopyStream,
    buffers: Vec<StagingEvents>,
}

impl Issuer {
    pub fn new(card: Card, kernels: Kernels, setup: &Setup, at: &Addresses) -> Result<Self> {
        let events = |_| Ok(StagingEvents { filled: Event::new(card)?, read: Event::new(card)? });
        Ok(Self {
            kernels,
            stream: Stream::new(card)?,
            passes: 0,
            setup: setup.clone(),
            pinned: at.pinned,
            landed: at.card.prefetches.cast::<u8>().skip(std::mem::offset_of!(Prefetches, landed)).cast(),
            prefetches: 0,
            fetches: CopyStream(Stream::new(card)?),
            buffers: (0..STAGING_BUFFERS).map(events).collect::<Result<_>>()?,
        })
    }

    /// `first_exchange` is that of the pass in `window`.
    ///
    /// # Safety
    /// The promises made to `StageRunner::run` hold whenever the card carries the command out.
    pub unsafe fn issue(
        &mut self,
        command: Command,
        window: u64,
        first_exchange: usize,
        staged: Option<&mut StagedExperts<'_>>,
    ) -> Result<()> {
        let staged = || staged.context("the pass stages no experts");
        match command {
            // SAFETY: the lowering sized every buffer for the setup, and the caller promises the rest.
            Command::Launch(launch) => unsafe { self.stream.launch(&self.kernels, launch)? },
            Command::Barrier => self.stream.separate(),
            Command::AwaitHelper { helper, exchange } => {
                let doorbell = self.setup.board.mailbox(self.setup.stage(), window, helper).doorbell();
                self.stream.wait_until_set(doorbell.done[first_exchange + exchange].as_ptr() as u64)?;
            }
            // SAFETY: by the caller's promise.
            Command::ShareMisses { bank, report } => unsafe { self.share_misses(bank, report, staged()?)? },
            Command::StagedExperts { mut hits, loads } => {
                let staged = staged()?;
                loop {
                    // SAFETY: by the caller's promise.
                    staged.fetch_routed(|fetch| unsafe { self.start(fetch) })?;
                    if staged.is_fetched() {
                        for command in hits.drain(..) {
                            // SAFETY: by the caller's promise.
                            unsafe { self.issue(command, window, first_exchange, None)? };
                        }
                    }
                    let Some(load) = staged.next_load() else { break };
                    self.stream.wait(&self.buffers[load.buffer].filled)?;
                    for launch in loads(load.number as usize, &load.tokens) {
                        // SAFETY: as for any launch.
                        unsafe { self.stream.launch(&self.kernels, launch)? };
                    }
                    self.stream.record(&self.buffers[load.buffer].read)?;
                }
            }
        }
        Ok(())
    }

    /// As the kernels' `tag_of`.
    fn tag(&self, bank: usize) -> u32 {
        (self.passes as u32) << TAG_BANK_BITS | bank as u32
    }

    /// Polls, which is sooner than the driver would tell, until `is_done`. A kernel in the stream must make it so.
    fn poll(
        &mut self,
        is_done: impl Fn() -> bool,
        mut meanwhile: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let (mut backoff, mut checked_ns) = (Backoff::new(self.setup.shares_hardware), now_ns());
        while !is_done() {
            meanwhile(self)?;
            backoff.pause();
            if now_ns() - checked_ns > FAULT_CHECK_NS {
                ensure!(!self.stream.is_idle()? || is_done(), "the card went idle without finishing");
                checked_ns = now_ns();
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for `issue`.
    unsafe fn share_misses(
        &mut self,
        bank: Bank,
        report: Launch,
        staged: &mut StagedExperts<'_>,
    ) -> Result<()> {
        if !staged.begin(bank) {
            return Ok(());
        }
        // SAFETY: the word is aligned, pinned for good, and only ever stored whole.
        let (routed, tag) =
            (unsafe { AtomicU32::from_ptr(self.pinned.routed.0 as *mut u32) }, self.tag(bank.index));
        routed.store(!tag, Ordering::Relaxed);
        // SAFETY: by the caller's promise.
        unsafe { self.stream.launch(&self.kernels, report)? };
        // Pairs with the fence in `report_routing`.
        self.poll(
            || routed.load(Ordering::Acquire) == tag,
            |issuer| match issuer.fetches.0.is_idle()? {
                // SAFETY: by the caller's promise.
                true => staged.fetch_likely(|fetch| unsafe { issuer.start(fetch) }),
                false => Ok(()),
            },
        )?;
        // SAFETY: both have room for a bank. The card has run all that was issued, and so the last `dispatch` too.
        unsafe {
            let shared =
                staged.share_out(self.pinned.uses.skip(bank.expert_numbers().start).read_all(bank.experts));
            self.pinned
                .staged
                .write_all(shared.into_iter().map(|Staged { place, load }| args::Staged { place, load }));
        }
        Ok(())
    }

    /// # Safety
    /// Nobody writes the staged experts' places until the pass has ended.
    unsafe fn start(&mut self, Fetch { buffer, transfers, blobs: _sources }: Fetch) -> Result<()> {
        self.fetches.0.wait(&self.buffers[buffer].read)?;
        // SAFETY: the buffer is free once that event has passed. The driver reads a blob from the file, which is
        // not registered, before the call returns; the caller vouches for the other sources.
        transfers.into_iter().try_for_each(|transfer| unsafe { self.fetches.copy(transfer) })?;
        self.fetches.0.record(&self.buffers[buffer].filled)
    }

    /// Waits for the word that the pass's last kernel writes, and starts the prefetches that its forecasts ask for.
    ///
    /// # Safety
    /// `staging` is the pass's, and is the stage's own if the pass prefetches. `banks` are the model's.
    pub unsafe fn finish(&mut self, staging: &Staging<'_>, banks: &[Bank]) -> Result<()> {
        // SAFETY: the word is aligned, pinned for good, and only ever stored whole.
        let (finished, stamp) =
            (unsafe { AtomicU64::from_ptr(self.pinned.finished.0 as *mut u64) }, self.passes);
        // Pairs with the fence in `end_window`.
        let is_done = || finished.load(Ordering::Acquire) == stamp;
        // SAFETY: by the caller's promise.
        let prefetch = |issuer: &mut Self| unsafe { issuer.prefetch(staging, banks) };
        self.poll(is_done, prefetch)?;
        // The card counts on every request being served, even one that has come to nothing.
        prefetch(self)
    }

    /// Starts the copies that the card has asked for, in order.
    ///
    /// # Safety
    /// As for `finish`.
    unsafe fn prefetch(&mut self, staging: &Staging<'_>, banks: &[Bank]) -> Result<()> {
        loop {
            let at = self.pinned.prefetches.skip(self.prefetches as usize % MOST_PREFETCHES);
            // SAFETY: the word is aligned, pinned for good, and only ever stored whole.
            let request = unsafe { AtomicU64::from_ptr(at.0 as *mut u64) };
            let word = request.load(Ordering::Relaxed);
            let Place::Ram(offset) = Place::from_word(word as u32) else { return Ok(()) };
            // The card uses the word again only once this copy has landed.
            request.store(0, Ordering::SeqCst);
            let (bank, index) =
                ((word >> 32) as usize / MOST_PREFETCHES, (word >> 32) as usize % MOST_PREFETCHES);
            self.prefetches = self.prefetches.wrapping_add(1);
            // SAFETY: the card reads the target only once it has seen this count. A copy that outlasts the pass may read a
            // place that is being overwritten, but then nobody reads its target, and later copies follow it in the stream.
            unsafe {
                staging
                    .prefetch(&banks[bank], index, offset)?
                    .into_iter()
                    .try_for_each(|copy| self.fetches.copy(copy))?;
                self.fetches.0.store_at(self.landed, self.prefetches)?;
            }
        }
    }
}

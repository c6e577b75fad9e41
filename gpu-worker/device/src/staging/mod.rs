//! Shares a large window's misses between the link and the cpu-worker. Once a bank's routing is known, its busiest misses
//! are copied through the ring of staging buffers, and the cpu-worker computes the others meanwhile. Until then, an idle
//! link copies the experts that earlier prompts make likeliest. A *load* is the experts of one bank in one buffer.

mod area;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use anyhow::Result;
use terrace_board::Geometry;
use terrace_ids::Place;
use terrace_program::Bank;

pub use self::area::{ExpertSource, Fetch, STAGING_BUFFERS, Staging, StagingArea};
use crate::{Costs, Rates, StageWork};

/// An expert is copied ahead of its bank's routing only if it is expected to get this many tokens.
const LIKELY_TOKENS: f32 = 4.0;
/// Such copies go in steps of about this time, which is the most that they can hold up the routed ones.
const AHEAD_STEP_NS: f32 = 200e3;

/// Sizes the cpu-worker's mailbox for the slowest link, of 3 GB/s. That moves 40% of a bank's experts, and for each of their
/// bytes a core multiplies some 15 weights.
const WEIGHTS_PER_BYTE: usize = 6;

/// `Geometry::cpu_pairs`: about what this many cores compute while the slowest link moves the other misses.
pub fn cpu_pairs(geometry: &Geometry, banks: &[Bank], cores: usize) -> usize {
    let Geometry { experts_used, window_tokens, own_tokens, .. } = *geometry;
    let of_bank = |&Bank { experts, layout, .. }: &Bank| {
        let weights = 3 * layout.gate.rows * layout.gate.cols;
        (WEIGHTS_PER_BYTE * cores * experts * layout.bytes).div_ceil(weights)
    };
    let most = banks.iter().map(of_bank).fold(0, usize::max);
    most.clamp(own_tokens * experts_used, window_tokens * experts_used)
}

/// Where an expert is in the staging buffers: a `Place::word`, or 0 if it is not there, and its load, from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Staged {
    pub place: u32,
    pub load: u32,
}

/// A load that a device is to compute.
pub struct Load {
    pub number: u32,
    pub buffer: usize,
    /// Those of each of its experts.
    pub tokens: Vec<u32>,
}

/// The cpu-worker, as one large pass sees it.
#[derive(Clone, Copy)]
pub struct CpuHelp<'a> {
    pub most_pairs: usize,
    /// The link's share, unless measured rates decide.
    pub fixed_share: Option<f32>,
    /// Its running total of work.
    pub busy_ns: &'a dyn Fn() -> u64,
    /// Once the window is aborted, the cpu-worker serves no order, and the routing means nothing.
    pub is_aborted: &'a dyn Fn() -> bool,
}

/// The cpu-worker's part of the last bank, and its running total before.
struct LastOrder {
    experts: u32,
    pairs: u32,
    busy_ns: u64,
}

/// One large pass's copies, bank by bank.
pub struct StagedExperts<'a> {
    staging: Staging<'a>,
    cpu: CpuHelp<'a>,
    rates: &'a mut Rates,
    /// By an expert's number in the model.
    place: &'a dyn Fn(usize) -> Place,
    /// Of a token and an expert, in each bank.
    pairs: usize,
    current: Option<BankCopies>,
    last_order: Option<LastOrder>,
    /// The buffer of the next bank's first load.
    next_buffer: usize,
    pub file_reads: u32,
}

struct BankCopies {
    bank: Bank,
    /// The misses in the order of their copies, with their tokens. Before the routing, these are the likely ones.
    queue: Vec<(usize, u32)>,
    /// The experts whose copies have started, and the loads that are computed.
    fetched: usize,
    computed: usize,
}

impl<'a> StagedExperts<'a> {
    pub fn new(
        staging: Staging<'a>,
        cpu: CpuHelp<'a>,
        rates: &'a mut Rates,
        place: &'a dyn Fn(usize) -> Place,
        pairs: usize,
    ) -> Self {
        Self {
            staging,
            cpu,
            rates,
            place,
            pairs,
            current: None,
            last_order: None,
            next_buffer: 0,
            file_reads: 0,
        }
    }

    fn place_of(&self, bank: &Bank, expert: usize) -> Place {
        (self.place)(bank.expert_numbers().start + expert)
    }

    fn misses(&self, bank: &Bank) -> Vec<usize> {
        let is_miss = |&expert: &usize| matches!(self.place_of(bank, expert), Place::File | Place::Ram(_));
        (0..bank.experts).filter(is_miss).collect()
    }

    /// Starts on a bank, once the last one's loads are computed. False if cards have all its experts, and then there is
    /// nothing more to do for it.
    pub fn begin(&mut self, bank: Bank) -> bool {
        if let Some(last) = self.current.take() {
            self.next_buffer = (self.next_buffer + last.computed) % STAGING_BUFFERS;
        }
        let (mut misses, shares) = (self.misses(&bank), &self.rates.shares[bank.expert_numbers()]);
        if misses.is_empty() {
            return false;
        }
        misses.retain(|&expert| {
            shares[expert] * self.pairs as f32 >= LIKELY_TOKENS
                && self.place_of(&bank, expert) != Place::File
                && self.cpu.fixed_share.is_none_or(|share| share == 1.0)
        });
        misses.sort_by(|&a, &b| shares[b].total_cmp(&shares[a]));
        let queue = misses.into_iter().map(|expert| (expert, 0)).collect();
        self.current = Some(BankCopies { bank, queue, fetched: 0, computed: 0 });
        true
    }

    /// Hands `start` a few of the likely experts. A device calls it while it awaits the routing with its link idle.
    pub fn fetch_likely(&mut self, start: impl FnMut(Fetch) -> Result<()>) -> Result<()> {
        let Some(BankCopies { bank, .. }) = self.current else { return Ok(()) };
        self.fetch((AHEAD_STEP_NS / self.rates.large_costs(&bank, 0.0).link).ceil() as usize, start)
    }

    /// Takes the tokens that were routed to each of the bank's experts, and says which experts come by the link. The
    /// cpu-worker has finished the bank before.
    pub fn share_out(&mut self, uses: &[u32]) -> Vec<Staged> {
        let BankCopies { bank, mut queue, fetched, .. } = self.current.take().expect("a bank has begun");
        let busy_ns = (self.cpu.busy_ns)();
        let last_order = self.last_order.take();
        if !(self.cpu.is_aborted)() {
            if let Some(last) = last_order {
                self.rates.large_orders.observe(last.experts, last.pairs, busy_ns - last.busy_ns);
            }
            self.rates.observe_uses(&bank, uses);
        }

        queue.truncate(fetched);
        let mut misses = self.misses(&bank);
        misses.retain(|&expert| uses[expert] > 0 && !queue.contains(&(expert, 0)));
        misses.sort_by_key(|&expert| Reverse(uses[expert]));
        let in_file = misses.iter().filter(|&&expert| self.place_of(&bank, expert) == Place::File).count();
        let measured = self.rates.large_costs(&bank, in_file as f32 / misses.len().max(1) as f32);
        let tokens = Vec::from_iter(misses.iter().map(|&expert| uses[expert]));
        let mut by_link = self
            .cpu
            .fixed_share
            .map_or(measured, Costs::of_share)
            .for_the_link(&tokens, StageWork::default());
        let mut pairs: u32 = tokens[by_link..].iter().sum();
        while pairs as usize > self.cpu.most_pairs {
            (pairs, by_link) = (pairs - tokens[by_link], by_link + 1);
        }
        // A read from the file says nothing about the speed of the CPU.
        if !misses.is_empty() && in_file == 0 && self.cpu.most_pairs > 0 {
            self.last_order = Some(LastOrder { experts: (misses.len() - by_link) as u32, pairs, busy_ns });
        }

        queue.extend(misses[..by_link].iter().map(|&expert| (expert, 0)));
        let mut staged = vec![Staged::default(); bank.experts];
        for (index, (expert, tokens)) in queue.iter_mut().enumerate() {
            let (place, load) =
                (self.staging.place(self.nth(index)), index / self.staging.area.buffer_experts + 1);
            (staged[*expert], *tokens) = (Staged { place: place.word(), load: load as u32 }, uses[*expert]);
        }
        self.current = Some(BankCopies { bank, queue, fetched, computed: 0 });
        staged
    }

    /// The place in the ring of the queue's expert at this index.
    fn nth(&self, index: usize) -> usize {
        let buffer_experts = self.staging.area.buffer_experts;
        (self.next_buffer * buffer_experts + index) % (STAGING_BUFFERS * buffer_experts)
    }

    /// Hands `start` the copies for the next load, and for the ones after it that have a free buffer. A device calls it
    /// before each `next_load`.
    pub fn fetch_routed(&mut self, start: impl FnMut(Fetch) -> Result<()>) -> Result<()> {
        self.fetch(self.current.as_ref().map_or(0, |current| current.queue.len()), start)
    }

    fn fetch(&mut self, most_experts: usize, mut start: impl FnMut(Fetch) -> Result<()>) -> Result<()> {
        let Some(BankCopies { bank, ref queue, fetched, computed }) = self.current else { return Ok(()) };
        let (Staging { source, area, .. }, mut index) = (self.staging, fetched);
        let end =
            queue.len().min(fetched + most_experts).min((computed + STAGING_BUFFERS) * area.buffer_experts);
        while index < end {
            let mut fetch = Fetch { buffer: self.nth(index) / area.buffer_experts, ..Fetch::default() };
            for &(expert, _) in &queue[index..end.min((index + 1).next_multiple_of(area.buffer_experts))] {
                let target = self.staging.target(self.nth(index), &bank);
                if let Place::Ram(offset) = self.place_of(&bank, expert) {
                    source.add_from_store(&mut fetch, offset, target)?;
                } else {
                    source.add_from_file(&mut fetch, &bank, expert, target)?;
                    self.file_reads += 1;
                }
                index += 1;
            }
            start(fetch)?;
        }
        self.current.iter_mut().for_each(|current| current.fetched = index);
        Ok(())
    }

    /// Whether all of the bank's copies have started. A card computes its hits then: any sooner, the link would stand
    /// still behind a full ring.
    pub fn is_fetched(&self) -> bool {
        self.current.as_ref().is_none_or(|current| current.fetched == current.queue.len())
    }

    /// The bank's next load, which the device is to compute now.
    pub fn next_load(&mut self) -> Option<Load> {
        let current = self.current.as_mut()?;
        let experts = current.queue.chunks(self.staging.area.buffer_experts).nth(current.computed)?;
        let (buffer, tokens) =
            (self.next_buffer + current.computed, experts.iter().map(|&(_, tokens)| tokens));
        let load = Load {
            number: current.computed as u32 + 1,
            buffer: buffer % STAGING_BUFFERS,
            tokens: tokens.collect(),
        };
        current.computed += 1;
        Some(load)
    }
}

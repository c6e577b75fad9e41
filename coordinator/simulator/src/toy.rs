//! A model made of hashes. Its logits depend on every KV cell before them, so one stale or foreign cell
//! or state changes the answer. Mostly it counts upwards, which makes drafts right often, but not always.

use terrace_ids::PAGE_TOKENS;
use terrace_protocol::{Drafting, Proposal, Proposals, ScheduledSequence};

use crate::random::mix;

pub const LAYERS: usize = 3;
pub const VOCAB: usize = 8;

#[derive(Clone, Copy, Debug, Default)]
pub struct Residual {
    token: u32,
    state: u64,
}

impl Residual {
    pub fn embed(token: u32) -> Self {
        Self { token, state: mix(u64::from(token) + 1) }
    }

    /// One of the layer's `experts`.
    pub fn route(self, experts: usize) -> usize {
        (((self.state >> 32) * experts as u64) >> 32) as usize
    }

    pub fn argmax(self) -> u32 {
        let step = if self.state.is_multiple_of(5) { (self.state >> 8) as u32 & 0xff } else { 1 };
        (self.token + step) % VOCAB as u32
    }

    pub fn logits(self) -> [f32; VOCAB] {
        let mut logits = self.state.to_le_bytes().map(|byte| f32::from(byte) / 256.0);
        logits[self.argmax() as usize] += 3.0;
        logits
    }
}

/// The draft layer's proposals to follow `token`, which is at `position`.
pub fn proposals(token: u32, position: usize, drafting: &Drafting) -> Proposals {
    let mut list = Vec::new();
    while drafting.goes_deeper(&list) {
        let confidence = (mix((position + list.len()) as u64) >> 56) as f32 / 256.0;
        list.push(Proposal { token: (token + 1 + list.len() as u32) % VOCAB as u32, confidence });
    }
    Proposals { list }
}

/// One layer's pages and state slots. A slot holds the sum of a sequence's cells, and that after each draft; or a
/// copy of a page.
pub struct KvCache {
    pub pages: Vec<[u64; PAGE_TOKENS]>,
    pub states: Vec<[u64; PAGE_TOKENS]>,
}

impl KvCache {
    pub fn new(pages: usize, state_slots: usize) -> Self {
        Self { pages: vec![[1; PAGE_TOKENS]; pages], states: vec![[1; PAGE_TOKENS]; state_slots] }
    }

    pub fn spoil_page(&mut self, page: usize) {
        self.pages[page].fill(1);
    }

    pub fn spoil_state(&mut self, slot: usize) {
        self.states[slot].fill(1);
    }

    /// Writes the scheduled tokens' cells, and mixes all cells so far into each of its rows.
    pub fn attend(&mut self, scheduled: &ScheduledSequence, rows: &mut [Residual]) {
        let start = scheduled.position as usize;
        let earlier = scheduled.pages.iter().zip((0..start).step_by(PAGE_TOKENS));
        let cells =
            earlier.map(|(&page, first)| &self.pages[page as usize][..PAGE_TOKENS.min(start - first)]);
        let mut sum = cells.flatten().fold(0u64, |sum, &cell| sum.wrapping_add(cell));
        let first_sliding = scheduled.first_sliding_page as usize;
        let slot_of =
            |page: usize| scheduled.sliding_pages.get(page - first_sliding).map(|&slot| slot as usize);
        let copied =
            (first_sliding * PAGE_TOKENS..start).map_while(|at| Some((at, slot_of(at / PAGE_TOKENS)?)));
        for (at, slot) in copied {
            // The right copy changes nothing.
            let cell = self.pages[scheduled.pages[at / PAGE_TOKENS] as usize][at % PAGE_TOKENS];
            sum = sum.wrapping_add(cell ^ self.states[slot][at % PAGE_TOKENS]);
        }
        if scheduled.keep.is_some() {
            // The right state changes nothing, so that answers are those of the model without one.
            let state = scheduled
                .state
                .map_or(0, |slot| self.states[slot as usize][scheduled.accepted_drafts as usize]);
            sum = sum.wrapping_add(mix(sum) ^ mix(state));
        }
        let first_kept = start + rows.len() - 1 - scheduled.drafts as usize;
        for (row, position) in rows.iter_mut().zip(start..) {
            let cell = mix(row.state ^ position as u64);
            self.pages[scheduled.pages[position / PAGE_TOKENS] as usize][position % PAGE_TOKENS] = cell;
            if let Some(slot) = slot_of(position / PAGE_TOKENS) {
                self.states[slot][position % PAGE_TOKENS] = cell;
            }
            sum = sum.wrapping_add(cell);
            row.state = mix(sum);
            if let Some((slot, kept)) = scheduled.keep.zip(position.checked_sub(first_kept)) {
                self.states[slot as usize][kept] = sum;
            }
            if let Some(index) =
                scheduled.snapshot_positions.iter().position(|&at| at as usize == position + 1)
            {
                self.states[scheduled.snapshot_slots[index] as usize][0] = sum;
            }
        }
    }
}

/// The greedy answer, worked out with no scheduler.
pub fn greedy_answer(prompt: &[u32], answer_tokens: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    for _ in 0..answer_tokens {
        let pages = tokens.len().div_ceil(PAGE_TOKENS);
        let scheduled =
            ScheduledSequence { pages: (0..pages as u32).collect(), ..ScheduledSequence::default() };
        let mut rows: Vec<_> = tokens.iter().copied().map(Residual::embed).collect();
        (0..LAYERS).for_each(|_| KvCache::new(pages, 0).attend(&scheduled, &mut rows));
        tokens.push(rows[rows.len() - 1].argmax());
    }
    tokens.split_off(prompt.len())
}

//! The state slots on the stages. Each holds one sequence's recurrent state at one position, and what the drafts
//! after it change.
//!
//! In a model with sliding windows a slot holds one KV page of those layers instead, and the *state* at a position is
//! the few pages that a window can still see. Like a recurrent state it cannot be cut back, so it has snapshots too.

use std::ops::Range;
use std::sync::Arc;

use terrace_ids::PAGE_TOKENS;

use crate::Settings;
use crate::pages::Prefix;
use crate::snapshots::{Checkpoints, Reason, Snapshots};

/// A reference to a state slot. A window keeps those that it reads and writes until it retires, so no slot is
/// handed out while a stage can still touch it.
#[derive(Clone)]
pub(crate) struct StateSlot {
    index: Arc<u32>,
    /// The state that is meant is the one after this many of the drafts in the slot.
    pub accepted_drafts: u32,
}

impl StateSlot {
    fn new(index: u32) -> Self {
        Self { index: Arc::new(index), accepted_drafts: 0 }
    }

    pub fn index(&self) -> u32 {
        *self.index
    }

    pub fn after(&self, accepted_drafts: u32) -> Self {
        Self { accepted_drafts, ..self.clone() }
    }

    /// Not counting the one in `StatePool::slots`.
    fn references(&self) -> usize {
        Arc::strong_count(&self.index) - 1
    }
}

/// The slots that hold a sequence's state at one position: one, or its sliding pages in order. None at position 0.
pub(crate) type State = Vec<StateSlot>;

pub(crate) struct StatePool {
    slots: Vec<StateSlot>,
    pub snapshots: Snapshots<State>,
    /// These two are as in `Settings`. The `parallel` best snapshots are protected, and never give up their slots to
    /// recurrent windows that are started ahead.
    sliding_pages: usize,
    parallel: usize,
}

impl StatePool {
    pub fn new(&Settings { state_slots, sliding_pages, parallel, .. }: &Settings) -> Self {
        let slots = (0..state_slots as u32).map(StateSlot::new).collect();
        Self { slots, snapshots: Snapshots::new(parallel), sliding_pages, parallel }
    }

    /// Whether a sequence has a state, and so resumes only from a snapshot.
    pub fn has_states(&self) -> bool {
        !self.slots.is_empty()
    }

    pub fn slides(&self) -> bool {
        self.sliding_pages > 0
    }

    pub fn is_recurrent(&self) -> bool {
        self.has_states() && !self.slides()
    }

    /// The numbers of the sliding pages that the tokens at these positions see or write.
    pub fn sliding_pages(&self, positions: Range<usize>) -> Range<usize> {
        terrace_protocol::sliding_pages(positions, self.sliding_pages)
    }

    /// How many slots the state at this position has.
    pub fn state_slots(&self, position: usize) -> usize {
        self.sliding_pages(position..position).len() + usize::from(self.is_recurrent())
    }

    /// Whether there are slots for the sliding pages that the tokens at these positions begin.
    pub fn has_pages_for(&self, stretches: impl Iterator<Item = Range<usize>>) -> bool {
        let begun =
            |tokens: Range<usize>| tokens.end.div_ceil(PAGE_TOKENS) - tokens.start.div_ceil(PAGE_TOKENS);
        !self.slides() || self.can_take(stretches.map(begun).sum())
    }

    /// The most tokens in a window that finds its sliding pages beside those of `running` requests. While there is
    /// a place for one more request, its share is left to a snapshot on its way to RAM.
    pub fn most_window_tokens(&self, running: usize) -> usize {
        let held = Settings::sliding_slots_for(self.parallel.min(running + 1), self.sliding_pages, 0);
        if self.slides() { (self.slots.len() - held) * PAGE_TOKENS } else { usize::MAX }
    }

    /// For each slot, whether a request, a window, a copy or a snapshot has it.
    pub fn in_use(&self) -> impl Iterator<Item = bool> {
        self.slots.iter().map(|slot| slot.references() > 0)
    }

    /// Whether `take` can give this many slots, by evicting every snapshot if need be.
    pub fn can_take(&self, slots: usize) -> bool {
        slots == 0 || slots <= self.obtainable(self.snapshots.holders()).len()
    }

    /// How many recurrent states a window may write, by evicting every snapshot if need be.
    pub fn available(&self) -> usize {
        if self.is_recurrent() { self.obtainable(self.snapshots.holders()).len() } else { usize::MAX }
    }

    /// The same for a window that is started ahead. This spares the protected snapshots.
    pub fn spare(&self) -> usize {
        if self.is_recurrent() {
            self.obtainable(self.snapshots.unprotected_holders()).len()
        } else {
            usize::MAX
        }
    }

    /// The free slots, and those that evicting these `snapshots` would free.
    fn obtainable<'a>(&self, snapshots: impl Iterator<Item = &'a State>) -> Vec<u32> {
        let mut references: Vec<_> = self.slots.iter().map(StateSlot::references).collect();
        for slot in snapshots.flatten() {
            references[slot.index() as usize] -= 1;
        }
        (0..).zip(references).filter_map(|(index, references)| (references == 0).then_some(index)).collect()
    }

    pub fn take(&mut self) -> Option<StateSlot> {
        // Several snapshots may share a sliding page, so one eviction need not free it.
        loop {
            if let Some(free) = self.slots.iter().find(|slot| slot.references() == 0) {
                return Some(free.clone());
            }
            let idle = self.obtainable(self.snapshots.holders());
            self.snapshots.evict(|state| state.iter().any(|slot| idle.contains(&slot.index())))?;
        }
    }

    /// How many of the cached pages with these prefixes a sequence can skip: if it has a state, those up to the
    /// last snapshot.
    pub fn reusable_pages(&self, cached: &[Prefix]) -> usize {
        let can_resume = |prefix: &Prefix| !self.has_states() || self.snapshots.get(*prefix).is_some();
        cached.iter().rposition(can_resume).map_or(0, |page| page + 1)
    }

    /// Keeps `state` as the snapshot at the end of `path`, unless there is one already.
    pub fn snapshot(&mut self, path: &[Prefix], checkpoints: &Checkpoints, reason: Reason, state: &State) {
        self.snapshots.rank_along(path, checkpoints);
        if path.last().is_some_and(|&prefix| self.snapshots.get(prefix).is_none()) {
            self.snapshots.insert(path, reason, state.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_gives_up_its_slot_only_when_nobody_reads_it() {
        let slots = vec![StateSlot::new(0)];
        let mut states = StatePool { slots, snapshots: Snapshots::new(1), sliding_pages: 0, parallel: 1 };
        let (state, path) = (vec![states.take().unwrap()], [Prefix(1)]);
        states.snapshot(&path, &Checkpoints::default(), Reason::PromptEnd, &state);
        assert!(states.available() == 0 && states.take().is_none());
        drop(state);
        assert_eq!((states.available(), states.spare(), states.reusable_pages(&path)), (1, 0, 1));
        assert!(states.take().is_some());
        assert_eq!(states.reusable_pages(&path), 0);
    }
}

//! Parking: the prefix cache's second tier, in the coordinator's RAM. Full KV pages are written through to it as they
//! are committed, and so are snapshots of recurrent state. Both outlive their eviction and their stage.

use std::collections::HashSet;

use terrace_ids::{HostPageId, PAGE_TOKENS, PageId};
use terrace_protocol::{BlockPair, Park};

use crate::Settings;
use crate::pages::{BlockTable, PagePool, Prefix};
use crate::segments::Segments;
use crate::sequence::Sequence;
use crate::snapshots::{Reason, Snapshots};
use crate::states::State;

/// Between its checkpoints, a prompt's state is parked no more often than this, since states are large.
const PREFILL_PROGRESS_TOKENS: usize = 4 * PAGE_TOKENS;

/// A block of the parking memory that holds one state. It has a place for each slot, from `index` on.
#[derive(Clone, Copy)]
struct HostState {
    index: u32,
    /// As in `StateSlot`.
    accepted_drafts: u32,
}

fn state_pairs(state: &State, first_place: u32) -> Vec<BlockPair> {
    (first_place..).zip(state).map(|(in_ram, slot)| BlockPair { on_device: slot.index(), in_ram }).collect()
}

/// A `Park` message that some stage has not answered. It pins both ends of each copy, and the pages before them, so
/// that the start of a prefix is never older in the cache than its end.
struct Transfer {
    park: Park,
    /// The stages that have neither answered nor been reaped.
    stages: Vec<usize>,
    failed: bool,
    pages: BlockTable<PageId>,
    host_pages: BlockTable<HostPageId>,
    _state: State,
}

impl Transfer {
    fn copies(&self, state: HostState) -> bool {
        self.park.states.first().is_some_and(|pair| pair.in_ram == state.index)
    }
}

/// What the parking memory has of a prompt.
#[derive(Clone, Copy)]
pub(crate) struct ParkedPrefix {
    /// The leading pages that have landed.
    pub matched_pages: usize,
    /// Those that a sequence can skip by restoring them: if it has a state, up to the last snapshot.
    pub reusable_pages: usize,
}

pub(crate) struct Parking {
    pool: PagePool<HostPageId>,
    snapshots: Snapshots<HostState>,
    free_states: Vec<u32>,
    transfers: Vec<Transfer>,
    /// Messages that every stage has yet to be sent.
    pub unsent: Vec<Park>,
    stages: usize,
    has_states: bool,
    last_id: u64,
}

impl Parking {
    pub fn new(settings: &Settings) -> Self {
        let places = Settings::snapshot_slots(settings.sliding_pages);
        Self {
            pool: PagePool::new(settings.parked_pages),
            snapshots: Snapshots::new(0),
            free_states: (0..settings.parked_states / places)
                .rev()
                .map(|block| (block * places) as u32)
                .collect(),
            transfers: Vec::new(),
            unsent: Vec::new(),
            stages: settings.geometry.stages,
            has_states: settings.state_slots > 0,
            last_id: 0,
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.transfers.is_empty()
    }

    pub fn find(&self, segments: Segments<'_>) -> ParkedPrefix {
        let unlanded: HashSet<_> =
            self.saves().flat_map(|save| &save.park.pages).map(|pair| pair.in_ram).collect();
        let cached = self.pool.cached(segments);
        let matched_pages = cached.pages.iter().take_while(|page| !unlanded.contains(&page.0)).count();
        let has_landed = |&state: &HostState| !self.saves().any(|save| save.copies(state));
        let can_resume =
            |&prefix: &Prefix| !self.has_states || self.snapshots.get(prefix).is_some_and(has_landed);
        let last = cached.prefixes[..matched_pages].iter().rposition(can_resume);
        ParkedPrefix { matched_pages, reusable_pages: last.map_or(0, |page| page + 1) }
    }

    /// Copies back what a newly admitted sequence lacks of its first `pages`, which `find` gave as reusable. Any
    /// state after them goes into `sequence.state`.
    pub fn restore(&mut self, sequence: &mut Sequence, pages: usize, pool: &mut PagePool<PageId>) {
        let (host, end) = (&mut sequence.host, pages * PAGE_TOKENS);
        let segments = Segments { tokens: &sequence.tokens, pictures: &sequence.pictures };
        self.pool.extend(&mut host.table, segments.before(end));
        self.snapshots.rank_along(&host.table.prefixes, &sequence.checkpoints);
        let states = self.snapshots.get(host.table.prefix()).map_or_else(Vec::new, |block| {
            sequence.state.iter_mut().for_each(|slot| slot.accepted_drafts = block.accepted_drafts);
            state_pairs(&sequence.state, block.index)
        });
        host.state_position = end;
        let missing = std::mem::replace(&mut sequence.committed_tokens, end) / PAGE_TOKENS..pages;
        let pages = missing.map(|page| block_pair(sequence, page)).collect();
        self.start(Park { id: 0, restores: true, pages, states }, sequence, sequence.state.clone(), pool);
        sequence.host.restoring = Some(self.last_id);
    }

    /// Parks the pages that a sequence has filled since the last call, as far as there is room. `state` is the one
    /// after the last full page, if a window has just kept that.
    pub fn save(&mut self, sequence: &mut Sequence, mut state: State, pool: &mut PagePool<PageId>) {
        let segments = Segments { tokens: &sequence.tokens, pictures: &sequence.pictures };
        let new = self.pool.extend(&mut sequence.host.table, segments.before(sequence.committed_tokens));
        let pages: Vec<_> = new.into_iter().map(|page| block_pair(sequence, page)).collect();
        let is_all_parked = sequence.host.table.pages.len() == sequence.committed_tokens / PAGE_TOKENS;
        let first = state.first().filter(|_| is_all_parked);
        let place = first.and_then(|slot| self.reserve_state(sequence, slot.accepted_drafts));
        let states = place.map_or_else(Vec::new, |place| state_pairs(&state, place));
        state.truncate(states.len());
        if !pages.is_empty() || !states.is_empty() {
            self.start(Park { id: 0, restores: false, pages, states }, sequence, state, pool);
        }
    }

    /// Reserves a RAM block for the state after a sequence's last parked page, if a snapshot is due there
    /// and none is saved already. In an answer one is due at every page, since the next prompt repeats the answer.
    fn reserve_state(&mut self, sequence: &mut Sequence, accepted_drafts: u32) -> Option<u32> {
        let position = sequence.host.table.pages.len() * PAGE_TOKENS;
        let is_due = position >= sequence.prompt_tokens()
            || position >= sequence.host.state_position + PREFILL_PROGRESS_TOKENS;
        let is_link_free = self.saves().all(|save| save.park.states.is_empty());
        let progress = (is_due && is_link_free).then_some(Reason::Progress);
        let reason = sequence.checkpoints.reason_at(position).or(progress)?;
        sequence.host.state_position = position;
        let table = &sequence.host.table;
        self.snapshots.rank_along(&table.prefixes, &sequence.checkpoints);
        if self.snapshots.get(table.prefix()).is_some() {
            return None;
        }
        let is_idle = |&state: &HostState| !self.transfers.iter().any(|transfer| transfer.copies(state));
        let index = self.free_states.pop().or_else(|| Some(self.snapshots.evict(is_idle)?.index))?;
        self.snapshots.insert(&table.prefixes, reason, HostState { index, accepted_drafts });
        Some(index)
    }

    /// Takes a sequence's parked pages out of the cache, because their content cannot be trusted.
    pub fn unpublish(&mut self, table: &BlockTable<HostPageId>) {
        self.pool.unpublish(table);
    }

    /// For a sequence that has stopped running. What it parked stays until the room is needed.
    pub fn release(&mut self, table: BlockTable<HostPageId>) {
        self.pool.release(table);
    }

    /// The last state slot that a message copies from or to.
    pub fn state_of(&self, id: u64) -> Option<u32> {
        let transfer = self.transfers.iter().find(|transfer| transfer.park.id == id)?;
        Some(transfer.park.states.last()?.on_device)
    }

    /// The ids of the messages that `stage` has not answered.
    pub fn owed_by(&self, stage: usize) -> Vec<u64> {
        let owed = self.transfers.iter().filter(|transfer| transfer.stages.contains(&stage));
        owed.map(|transfer| transfer.park.id).collect()
    }

    /// Notes that a stage has answered a message, or died. True once every stage has carried it out.
    pub fn settle(&mut self, stage: usize, id: u64, failed: bool, pool: &mut PagePool<PageId>) -> bool {
        let Some(index) = self.transfers.iter().position(|transfer| transfer.park.id == id) else {
            return false;
        };
        let transfer = &mut self.transfers[index];
        transfer.stages.retain(|&other| other != stage);
        transfer.failed |= failed;
        if !transfer.stages.is_empty() {
            return false;
        }
        let transfer = self.transfers.remove(index);
        if transfer.failed && !transfer.park.restores {
            transfer.park.pages.iter().for_each(|pair| self.pool.uncache(HostPageId(pair.in_ram)));
            self.free_states
                .extend(self.snapshots.evict(|&state| transfer.copies(state)).map(|state| state.index));
        }
        pool.release(transfer.pages);
        self.pool.release(transfer.host_pages);
        !transfer.failed
    }

    fn start(&mut self, park: Park, sequence: &Sequence, state: State, pool: &mut PagePool<PageId>) {
        self.last_id += 1;
        let (park, host_pages) = (Park { id: self.last_id, ..park }, &sequence.host.table.pages);
        self.unsent.push(park.clone());
        self.transfers.push(Transfer {
            park,
            stages: (0..self.stages).collect(),
            failed: false,
            pages: pool.pin(&sequence.table.pages[..host_pages.len()]),
            host_pages: self.pool.pin(host_pages),
            _state: state,
        });
    }

    fn saves(&self) -> impl Iterator<Item = &Transfer> {
        self.transfers.iter().filter(|transfer| !transfer.park.restores)
    }
}

fn block_pair(sequence: &Sequence, page: usize) -> BlockPair {
    BlockPair { on_device: sequence.table.pages[page].0, in_ram: sequence.host.table.pages[page].0 }
}

//! What the requests borrow of the stages' pools, whose memory holds experts while nothing else needs it.
//!
//! Pages and state slots are handed out as if their memory were their own. This module follows what is in use, and
//! has the residency logic empty the expert slots in the way. No window or restore starts until that is done.

use std::collections::BTreeSet;
use std::ops::Range;

use terrace_ids::CacheLayout;
use terrace_protocol::Workspace;
use terrace_residency::Residency;

use crate::Settings;
use crate::pipeline::Pipeline;
use crate::requests::Requests;
use crate::states::{State, StateSlot};

/// A state slot stays lent for this many windows after its last use, since drafts come in bursts.
const STATE_PATIENCE_WINDOWS: u64 = 64;
/// A cached prefix gives way to experts after one to two times this many windows without a use: if the parking memory
/// has it, and if it would have to be computed again.
const PARKED_PATIENCE_WINDOWS: u64 = 256;
const UNPARKED_PATIENCE_WINDOWS: u64 = 8192;

/// Where the borrowers lie in one stage's pool.
#[derive(Clone, Debug, Default)]
pub struct PoolLayout {
    pub caches: CacheLayout,
    pub caches_end: u64,
    /// A large window's scratch memory and staging buffers start here, and grow towards the pages.
    pub workspace_offset: u64,
    /// For each of `Settings::chunk_tokens`.
    pub workspace_bytes: Vec<u64>,
    /// On a stage with a vision tower: its workspaces in rising order, each for a picture of up to so many tokens. They
    /// start at `workspace_offset` too, and all are clear of the pages.
    pub picture_workspaces: Vec<Workspace>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Loan {
    Page(usize),
    State(usize),
    /// By its index in `Settings::chunk_tokens`.
    Workspace(usize),
    /// The first stage's workspace for a picture, by its size.
    Picture(u64),
}

impl PoolLayout {
    /// How many of the workspaces, from the smallest on, are clear of the first `pages` pages.
    pub fn workspaces_beside(&self, pages: usize) -> usize {
        let room = self.caches_end - self.caches.bytes_before(pages) - self.workspace_offset;
        self.workspace_bytes.iter().take_while(|&&bytes| bytes <= room).count()
    }

    fn range(&self, loan: Loan) -> Range<u64> {
        match loan {
            Loan::Page(page) => self.caches.pages_at(self.caches_end, page..page + 1),
            Loan::State(state) => self.caches.states_at(self.caches_end, state..state + 1),
            Loan::Workspace(chunk) => {
                self.workspace_offset..self.workspace_offset + self.workspace_bytes[chunk]
            }
            Loan::Picture(bytes) => self.workspace_offset..self.workspace_offset + bytes,
        }
    }
}

impl Settings {
    /// The most tokens in a window while the first `pages` pages are in use.
    pub(crate) fn window_tokens_beside(&self, pages: usize) -> usize {
        let Some(fitting) = self.pools.iter().map(|pool| pool.workspaces_beside(pages)).min() else {
            return self.geometry.window_tokens;
        };
        self.chunk_tokens.iter().take(fitting).next_back().copied().unwrap_or(self.geometry.own_tokens)
    }

    /// The smallest workspace for a window of this many tokens, if it needs one.
    fn chunk_for(&self, tokens: usize) -> Option<usize> {
        (tokens > self.geometry.own_tokens).then(|| self.chunk_tokens.partition_point(|&most| most < tokens))
    }

    pub(crate) fn workspace(&self, stage: usize, tokens: usize) -> Option<Workspace> {
        let (chunk, pool) = self.chunk_for(tokens).zip(self.pools.get(stage))?;
        let (offset, bytes) = (pool.workspace_offset, pool.workspace_bytes[chunk]);
        Some(Workspace { offset, bytes, tokens: self.chunk_tokens[chunk] as u32 })
    }

    pub(crate) fn picture_workspace(&self, tokens: usize) -> Option<Workspace> {
        self.pools
            .first()?
            .picture_workspaces
            .iter()
            .copied()
            .find(|workspace| tokens <= workspace.tokens as usize)
    }
}

pub(crate) struct Loans {
    settings: Settings,
    lent: BTreeSet<Loan>,
    /// `PagePool::changes` when `lent` was made, and the pages up to the last one in it.
    page_changes: u64,
    pages_end: usize,
    /// For each state slot that is lent, the count of windows at its last use.
    states: Vec<Option<u64>>,
    workspace: Option<usize>,
    /// A picture's workspace: the one that is wanted, and the one in `lent`.
    picture: [Option<Loan>; 2],
    /// The last window that was planned could not start, and will want its workspace again.
    is_awaited: bool,
    /// The windows that have had a verdict.
    windows: u64,
    /// For each kind of patience, `PagePool::clock` when it last ran out.
    marks: [u64; 2],
}

impl Loans {
    pub fn new(settings: Settings) -> Self {
        Self {
            lent: BTreeSet::new(),
            page_changes: 0,
            pages_end: 0,
            states: vec![None; settings.state_slots],
            workspace: None,
            picture: [None; 2],
            is_awaited: false,
            windows: 0,
            marks: [0; 2],
            settings,
        }
    }

    /// For the next `settle`: the tokens of the picture that needs a workspace, if one does.
    pub fn borrow_for_picture(&mut self, tokens: Option<usize>) {
        let workspace = tokens.and_then(|tokens| self.settings.picture_workspace(tokens));
        self.picture[0] = workspace.map(|workspace| Loan::Picture(workspace.bytes));
    }

    /// Borrows what has come into use, and returns what has gone out of use. `tokens` are those of a window that is
    /// about to start, or 0. True if all that is in use may be written.
    pub fn settle(
        &mut self,
        tokens: usize,
        requests: &Requests,
        pipeline: &Pipeline,
        residency: &mut Residency,
    ) -> bool {
        let is_idle = requests.count() == 0 && pipeline.windows.is_empty();
        self.is_awaited &= !is_idle;
        let mut has_changed = self.page_changes != requests.pool.changes();
        if has_changed {
            (self.page_changes, self.pages_end) = (requests.pool.changes(), requests.pool.end());
        }
        for (last_use, is_used) in self.states.iter_mut().zip(requests.states.in_use()) {
            let is_recent = |&window: &u64| !is_idle && self.windows < window + STATE_PATIENCE_WINDOWS;
            let now = if is_used { Some(self.windows) } else { last_use.filter(is_recent) };
            has_changed |= std::mem::replace(last_use, now).is_some() != now.is_some();
        }
        let [picture, lent_picture] = &mut self.picture;
        has_changed |= std::mem::replace(lent_picture, *picture) != *picture;
        let workspace = self.wanted_workspace(tokens, requests, pipeline);
        if std::mem::replace(&mut self.workspace, workspace) != workspace || has_changed {
            self.update(requests, residency);
        }
        let is_settled = residency.has_lent() && workspace.is_none_or(|chunk| self.is_clear_of_pages(chunk));
        if tokens > 0 {
            self.is_awaited = !is_settled;
        }
        is_settled
    }

    fn is_clear_of_pages(&self, chunk: usize) -> bool {
        self.settings.chunk_tokens[chunk] <= self.settings.window_tokens_beside(self.pages_end)
    }

    /// A workspace is kept from one chunk of a prompt to the next, unless pages have come to need its memory.
    fn wanted_workspace(&self, tokens: usize, requests: &Requests, pipeline: &Pipeline) -> Option<usize> {
        let Settings { geometry, pools, .. } = &self.settings;
        let goes_on = || {
            let mut running = requests.running.values();
            running.any(|sequence| sequence.known_end() > sequence.committed_tokens + geometry.own_tokens)
        };
        let kept =
            self.workspace.filter(|&chunk| self.is_clear_of_pages(chunk) && (self.is_awaited || goes_on()));
        let largest = pipeline.windows.iter().map(|window| window.planned_tokens).fold(tokens, usize::max);
        kept.max(self.settings.chunk_for(largest)).filter(|_| !pools.is_empty())
    }

    fn update(&mut self, requests: &Requests, residency: &mut Residency) {
        let states = (0..self.states.len()).filter(|&state| self.states[state].is_some());
        let wanted: BTreeSet<_> = (requests.pool.held().map(Loan::Page))
            .chain(states.map(Loan::State))
            .chain(self.workspace.map(Loan::Workspace))
            .chain(self.picture[0])
            .collect();
        residency.change_loans(
            wanted.difference(&self.lent).flat_map(|&loan| self.ranges(loan)),
            self.lent.difference(&wanted).flat_map(|&loan| self.ranges(loan)),
        );
        self.lent = wanted;
    }

    /// Each stage, and the loan's memory there.
    fn ranges(&self, loan: Loan) -> impl Iterator<Item = (usize, Range<u64>)> {
        let stages = if let Loan::Picture(_) = loan { 1 } else { self.settings.pools.len() };
        self.settings.pools.iter().take(stages).map(move |pool| pool.range(loan)).enumerate()
    }

    fn displaces_experts(&self, loan: Loan, residency: &Residency) -> bool {
        self.ranges(loan).any(|(stage, range)| residency.has_slots_in(stage, &range))
    }

    fn state_displaces_experts(&self, state: &State, residency: &Residency) -> bool {
        state.iter().any(|slot| self.displaces_experts(Loan::State(slot.index() as usize), residency))
    }

    /// The parking memory has the state that ends with this slot, so the stages need no snapshot of it where experts could be.
    pub fn state_parked(&self, slot: u32, requests: &mut Requests, residency: &Residency) {
        let is_parked = |state: &State| state.last().map(StateSlot::index) == Some(slot);
        requests
            .states
            .snapshots
            .evict_parked(|state| is_parked(state) && self.state_displaces_experts(state, residency));
    }

    /// Counts a window. Now and then it evicts the cached prefixes that have kept experts off the stages for long
    /// enough. While nothing runs they cost nothing, so time does not count.
    pub fn tick(&mut self, requests: &mut Requests, residency: &Residency) {
        self.windows += 1;
        for (kind, patience) in [PARKED_PATIENCE_WINDOWS, UNPARKED_PATIENCE_WINDOWS].into_iter().enumerate() {
            if !self.windows.is_multiple_of(patience) {
                continue;
            }
            let mark = std::mem::replace(&mut self.marks[kind], requests.pool.clock());
            if patience == UNPARKED_PATIENCE_WINDOWS || requests.pool.is_all_parked() {
                requests.pool.evict_idle(mark, |page| self.displaces_experts(Loan::Page(page), residency));
            }
            let cached = requests.pool.prefixes();
            requests.states.snapshots.trim(&cached, |state| self.state_displaces_experts(state, residency));
        }
    }
}

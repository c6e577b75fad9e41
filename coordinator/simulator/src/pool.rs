//! The stages' pools, in which pages, states and workspaces lie over the expert slots or beside them.

use terrace_ids::{CacheLayout, WorkerId};
use terrace_protocol::Window;
use terrace_residency::Plan;
use terrace_scheduler::{PoolLayout, Settings};

use crate::memory::{GRAIN_BYTES, Memory};
use crate::scenario::Scenario;
use crate::toy::KvCache;
use crate::violation::{Checked, Content};

/// Sizes of window, and the grains of their workspaces.
const WORKSPACES: [(usize, u64); 3] = [(24, 2), (64, 5), (160, 11)];

/// The scenario's plan, and its settings with the pools filled in.
pub fn lay_out(scenario: &Scenario) -> (Plan, Settings) {
    let (mut plan, settings) = (Plan::new(&scenario.sizing), scenario.settings.clone());
    let workspaces = WORKSPACES.into_iter().filter(|&(tokens, _)| tokens <= settings.geometry.window_tokens);
    let (chunk_tokens, workspace_bytes): (Vec<_>, Vec<_>) =
        workspaces.map(|(tokens, grains)| (tokens, grains * GRAIN_BYTES)).unzip();
    let caches = CacheLayout {
        states: settings.state_slots,
        state_bytes: GRAIN_BYTES,
        pages: settings.kv_pages,
        page_bytes: 3 * GRAIN_BYTES,
        resident_pages: settings.resident_pages.min(settings.kv_pages),
        ram_page_bytes: 2 * GRAIN_BYTES,
    };
    let largest_bytes = workspace_bytes[workspace_bytes.len() - 1];
    let pool = |stage| {
        let slot_bytes = plan.size(WorkerId::Stage(stage)).bytes;
        let (caches_end, workspace_offset) = match scenario.spare_grains {
            Some(spare) => (slot_bytes.max(caches.bytes() + workspace_bytes[0]) + spare * GRAIN_BYTES, 0),
            None => (slot_bytes + largest_bytes + caches.bytes(), slot_bytes),
        };
        let workspace = workspace_offset..workspace_offset + largest_bytes;
        plan.share_pool(stage, 0, &[workspace, caches_end - caches.bytes()..caches_end]);
        PoolLayout {
            caches,
            caches_end,
            workspace_offset,
            workspace_bytes: workspace_bytes.clone(),
            ..PoolLayout::default()
        }
    };
    let pools = (0..settings.geometry.stages).map(pool).collect();
    (plan, Settings { pools, chunk_tokens, ..settings })
}

/// One stage's caches, as they are used. What has been overwritten since its last use holds garbage.
pub struct Borrower<'a> {
    pub stage: usize,
    pub caches: &'a mut [KvCache],
    pub memory: &'a mut Memory,
}

impl Borrower<'_> {
    pub fn use_page(&mut self, page: u32) -> Checked {
        let (pool, index) = (&self.memory.pools[self.stage], page as usize);
        let range = pool.caches.pages_at(pool.caches_end, index..index + 1);
        if !self.memory.borrow(self.stage, range, Content::Page(page))? {
            self.caches.iter_mut().for_each(|cache| cache.spoil_page(index));
        }
        Ok(())
    }

    pub fn use_state(&mut self, slot: u32) -> Checked {
        let (pool, index) = (&self.memory.pools[self.stage], slot as usize);
        let range = pool.caches.states_at(pool.caches_end, index..index + 1);
        if !self.memory.borrow(self.stage, range, Content::State(slot))? {
            self.caches.iter_mut().for_each(|cache| cache.spoil_state(index));
        }
        Ok(())
    }

    /// Uses all that a window names. False if its workspace is not as it left it.
    pub fn use_window(&mut self, window: &Window) -> Checked<bool> {
        let workspace = window.workspace.map_or(0..0, |at| at.offset..at.offset + at.bytes);
        let is_intact = self.memory.borrow(self.stage, workspace, Content::Workspace)?;
        for scheduled in &window.sequences {
            scheduled.pages.iter().try_for_each(|&page| self.use_page(page))?;
            let mut slots = scheduled
                .state
                .iter()
                .chain(&scheduled.keep)
                .chain(&scheduled.snapshot_slots)
                .chain(&scheduled.sliding_pages);
            slots.try_for_each(|&slot| self.use_state(slot))?;
        }
        Ok(is_intact)
    }
}

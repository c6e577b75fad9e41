//! What a worker will allocate or borrow, worked out from the model's program before anything is loaded.

use std::sync::Arc;

use terrace_cuda_device::{peer_scratch_bytes, stage_scratch_bytes};
use terrace_device::{Sizes, StagingArea, cache_layout};
use terrace_ids::{CacheLayout, PLACE_ALIGN_BYTES};
use terrace_model::Spec;
use terrace_program::StageProgram;
use terrace_program::tower::Tower;
use terrace_protocol::{Loaded, Workspace};
use terrace_scheduler::Settings as Scheduling;

use super::layout::{Assignment, Layout};
use crate::Kv;

/// What the stage or peer will report once it has loaded, but for `free_bytes`, and for the scratch memory of `host`.
pub(super) fn footprint(spec: &Spec, kv: Kv, layout: &Layout, worker: &Assignment) -> Loaded {
    let (trunk_bytes, scratch_bytes) = match (StageNeeds::new(spec, kv, layout, worker), worker.device.card) {
        (Some(StageNeeds { program, sizes, .. }), card) => {
            let staging_bytes = StagingArea::own(&program, &sizes.geometry).bytes();
            (program.trunk_bytes(), card.map_or(0, |_| stage_scratch_bytes(&program, &sizes) + staging_bytes))
        }
        (None, Some(_)) => (0, peer_scratch_bytes(&spec.program.tables.banks, &layout.geometry)),
        (None, None) => (0, 0),
    };
    Loaded { trunk_bytes: trunk_bytes as u64, scratch_bytes: scratch_bytes as u64, free_bytes: 0 }
}

/// What a worker takes apart from its pool.
pub(super) fn total_bytes(loaded: &Loaded) -> u64 {
    loaded.trunk_bytes + loaded.scratch_bytes
}

/// What the stages and the peer on one card, or on `host` for `None`, must have even if they hold no expert. RAM also
/// has the keys and values that are not resident, and what pictures take there.
pub(super) fn least_bytes(spec: &Spec, kv: Kv, layout: &Layout, card: Option<u32>) -> u64 {
    let of_worker = |part: &Assignment| {
        let needs = StageNeeds::new(spec, kv, layout, part);
        let in_ram = needs.as_ref().filter(|_| card.is_none()).map_or(0, |needs| needs.caches().ram_bytes());
        if part.device.card != card {
            return in_ram;
        }
        let pool_bytes = needs.map_or(0, |needs| needs.least_pool_bytes());
        in_ram + total_bytes(&footprint(spec, kv, layout, part)) + pool_bytes
    };
    layout.parts.values().map(of_worker).sum::<u64>()
        + if card.is_none() { vision_ram_bytes(spec) } else { 0 }
}

/// The vision tower's weights, and the pictures' embeddings.
pub(super) fn vision_ram_bytes(spec: &Spec) -> u64 {
    spec.tower.as_ref().map_or(0, |tower| (tower.weight_bytes() + Scheduling::EMBEDDING_BYTES) as u64)
}

/// What the requests can borrow of one stage's pool.
pub(super) struct StageNeeds {
    program: Arc<StageProgram>,
    sizes: Sizes,
    is_card: bool,
    /// A window of this many tokens finds its workspace even while every page is in use.
    sure_tokens: usize,
    /// On the first stage, with the tokens of the largest picture.
    tower: Option<(Arc<Tower>, usize)>,
}

impl StageNeeds {
    /// `None` unless the worker is a stage.
    pub fn new(spec: &Spec, kv: Kv, layout: &Layout, worker: &Assignment) -> Option<Self> {
        let &Layout {
            geometry, context_tokens, kv_pages: pages, resident_pages, state_slots: states, ..
        } = layout;
        (!worker.layers.is_empty()).then(|| Self {
            program: Arc::new(spec.program.stage(worker.layers.clone())),
            sizes: Sizes { geometry, kv: kv.into(), context_tokens, pages, resident_pages, states },
            is_card: worker.device.card.is_some(),
            sure_tokens: layout.sure_chunk_tokens(worker),
            tower: spec.tower.clone().filter(|_| worker.layers.start == 0).zip(Some(layout.picture_tokens)),
        })
    }

    pub fn caches(&self) -> CacheLayout {
        cache_layout(&self.program, &self.sizes)
    }

    pub fn sliding_pages(&self) -> usize {
        self.program.tables.sliding_pages()
    }

    /// The staging buffers and the scratch memory of a window of up to this many tokens.
    pub fn workspace_bytes(&self, tokens: usize) -> u64 {
        let Self { program, sizes, .. } = self;
        if tokens <= sizes.geometry.own_tokens {
            return 0;
        }
        let scratch_bytes = if self.is_card {
            terrace_cuda_device::window_scratch_bytes(program, sizes, tokens)
        } else {
            terrace_host_device::window_scratch_bytes(program, sizes, tokens)
        };
        let bytes = StagingArea::borrowed(program, &sizes.geometry).bytes() + scratch_bytes;
        (bytes as u64).next_multiple_of(PLACE_ALIGN_BYTES)
    }

    /// The scratch memory of a picture of up to this many tokens.
    fn picture_bytes(&self, tower: &Tower, tokens: usize) -> u64 {
        let scratch_bytes = if self.is_card {
            terrace_cuda_device::tower_scratch_bytes(tower, tokens)
        } else {
            terrace_host_device::tower_scratch_bytes(tower, tokens)
        };
        (scratch_bytes as u64).next_multiple_of(PLACE_ALIGN_BYTES)
    }

    /// Zero without a tower.
    pub fn largest_picture_bytes(&self) -> u64 {
        self.tower.as_ref().map_or(0, |(tower, tokens)| self.picture_bytes(tower, *tokens))
    }

    /// For the largest picture, its half and so on, in rising order.
    pub fn picture_workspaces(&self, offset: u64) -> Vec<Workspace> {
        let Some((tower, most)) = &self.tower else { return Vec::new() };
        let workspace =
            |tokens| Workspace { offset, bytes: self.picture_bytes(tower, tokens), tokens: tokens as u32 };
        (0..=most.ilog2()).rev().map(|halvings| workspace(most >> halvings)).collect()
    }

    /// With this much, every request that is admitted can finish.
    pub fn least_pool_bytes(&self) -> u64 {
        let workspace_bytes = self.workspace_bytes(self.sure_tokens).max(self.largest_picture_bytes());
        self.caches().bytes().next_multiple_of(PLACE_ALIGN_BYTES) + workspace_bytes
    }
}

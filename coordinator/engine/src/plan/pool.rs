//! Lays out a stage's pool: the expert slots, and over or beside them all that the requests borrow.
//!
//! ```text
//! workspace ->                 <- pages | states
//!         expert slots . . . . . . . . . . . . .
//! ```

use std::ops::Range;

use terrace_ids::{PAGE_TOKENS, PLACE_ALIGN_BYTES, WorkerId};
use terrace_residency::Plan;
use terrace_scheduler::PoolLayout;

use super::footprint::StageNeeds;
use super::layout::Layout;

/// The plan says how many experts a stage holds in a conversation of this length.
pub const CONVERSATION_TOKENS: usize = 2048;

/// The state slots of a request that decodes: its committed state's, and one for each window in flight.
const DECODING_STATES: usize = 3;

#[derive(Clone, Debug)]
pub struct Pool {
    pub bytes: u64,
    pub layout: PoolLayout,
    /// The experts that it holds while one request decodes: at `CONVERSATION_TOKENS`, and with the whole context.
    pub experts_in_conversation: u64,
    pub experts_at_full_context: u64,
}

/// The sizes of window that get a workspace. With `--prefill auto`, one beyond the usual must pay: it displaces fewer
/// bytes of experts than every chunk streams anyway, and none that RAM has no copy of.
pub(super) fn chunk_tokens(layout: &Layout, stages: &[StageNeeds], experts: &Plan) -> Vec<usize> {
    let on_stages: u64 = (0..stages.len()).map(|stage| experts.size(WorkerId::Stage(stage)).bytes).sum();
    let streamed_bytes = experts.expert_bytes() - on_stages;
    let pays = |&tokens: &usize| {
        tokens <= layout.usual_chunk_tokens
            || !experts.resident_ram()
                && stages.iter().map(|stage| stage.workspace_bytes(tokens)).sum::<u64>() <= streamed_bytes
    };
    layout.chunk_tokens().into_iter().take_while(pays).collect()
}

/// What decides one stage's pool.
pub(super) struct PoolSizing<'a> {
    pub stage: usize,
    pub needs: &'a StageNeeds,
    /// All that an automatic cache may take. Its slots are lent, as those of a fixed size are not.
    pub automatic_bytes: Option<u64>,
    pub chunk_tokens: &'a [usize],
}

impl PoolSizing<'_> {
    /// Also tells `experts` where the stage's slots lie.
    pub fn lay_out(self, layout: &Layout, experts: &mut Plan) -> Pool {
        let Self { stage, needs, chunk_tokens, .. } = self;
        let (caches, slot_bytes) = (needs.caches(), experts.size(WorkerId::Stage(stage)).bytes);
        let workspace_bytes: Vec<_> =
            chunk_tokens.iter().map(|&tokens| needs.workspace_bytes(tokens)).collect();
        let (bytes, slots_offset, workspace_offset) = match self.automatic_bytes {
            None => (slot_bytes + needs.least_pool_bytes(), 0, slot_bytes),
            Some(most_bytes) => {
                // Memory that the experts leave serves the usual workspace first, and then the caches.
                let usual_bytes =
                    needs.workspace_bytes(layout.usual_chunk_tokens).max(needs.largest_picture_bytes());
                let apart_bytes =
                    usual_bytes + slot_bytes + caches.bytes().next_multiple_of(PLACE_ALIGN_BYTES);
                let bytes = apart_bytes.min(most_bytes - most_bytes % PLACE_ALIGN_BYTES);
                (bytes, usual_bytes.min(bytes - slot_bytes), 0)
            }
        };
        let lent = |pages: usize, states: usize| -> [Range<u64>; 2] {
            [
                caches.pages_at(bytes, 0..pages.min(caches.pages)),
                caches.states_at(bytes, 0..states.min(caches.states)),
            ]
        };
        let [pages, states] = lent(caches.pages, caches.states);
        let largest_bytes = workspace_bytes.last().copied().unwrap_or(0).max(needs.largest_picture_bytes());
        let workspace = workspace_offset..workspace_offset + largest_bytes;
        let picture_workspaces = needs.picture_workspaces(workspace_offset);
        experts.share_pool(stage, slots_offset, &[pages, states, workspace]);
        // With sliding windows a request has its pages instead, and the one that it writes.
        let states = DECODING_STATES.max(needs.sliding_pages() + 1);
        let beside = |tokens: usize| experts.slots_beside(stage, &lent(tokens.div_ceil(PAGE_TOKENS), states));
        Pool {
            bytes,
            layout: PoolLayout {
                caches,
                caches_end: bytes,
                workspace_offset,
                workspace_bytes,
                picture_workspaces,
            },
            experts_in_conversation: beside(CONVERSATION_TOKENS.min(layout.context_tokens)),
            experts_at_full_context: beside(layout.context_tokens),
        }
    }
}

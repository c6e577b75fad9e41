//! Cuts prompts and replays into the room that decoding leaves in a window.

use std::ops::Range;

use terrace_board::Geometry;

use crate::RequestId;
use crate::pipeline::{Scheduled, token_count};
use crate::requests::Requests;

/// While other requests are decoding, a chunk is a quarter of a window, within these bounds.
const SHARED_CHUNK_TOKENS: (usize, usize) = (64, 512);

/// A recurrent model needs a state slot for each checkpoint that a chunk passes. Without one, the chunk ends there.
pub(super) fn limit_snapshots(
    prefills: &mut [(RequestId, Range<usize>)],
    mut slots: usize,
    requests: &Requests,
) {
    for (id, positions) in prefills {
        let sequence = &requests.running[id];
        // A window that awaits a grammar's verdict may have to run again, so it must be short and hold no snapshots.
        if sequence.needs_masks(positions.end) {
            positions.end = sequence.checkpoints.within(positions.clone()).last().unwrap_or(positions.end);
        }
        let mut checkpoints = sequence.checkpoints.within(positions.clone());
        slots -= checkpoints.by_ref().take(slots).count();
        positions.end = checkpoints.next().unwrap_or(positions.end);
    }
}

/// Adds chunks of `prefills` to `sequences`. They get equal shares, and what a short one leaves goes to the others.
pub(super) fn fill(
    geometry: &Geometry,
    sequences: &mut Vec<Scheduled>,
    mut prefills: Vec<(RequestId, Range<usize>)>,
    has_decodes: bool,
    requests: &Requests,
) {
    let decode_tokens = token_count(sequences);
    let pending_tokens: usize = prefills.iter().map(|(_, positions)| positions.len()).sum();
    let mut tokens =
        window_tokens(geometry, decode_tokens + pending_tokens, has_decodes).saturating_sub(decode_tokens);
    let mut rows = geometry.output_rows - decode_tokens;
    prefills.sort_by_key(|(_, positions)| positions.len());
    for (left, (id, positions)) in (1..=prefills.len()).rev().zip(prefills) {
        let sequence = &requests.running[&id];
        let rows_end = sequence.next_row().max(positions.start) + rows;
        let end = positions.end.min(positions.start + tokens.div_ceil(left)).min(rows_end);
        if end > positions.start {
            let scheduled = sequence.prefill_chunk(positions.start..end);
            tokens -= scheduled.message.tokens.len();
            rows -= scheduled.message.outputs as usize;
            sequences.push(scheduled);
        }
    }
}

/// How many of `pending_tokens` the next window takes. A window above `own_tokens` reads most missing experts
/// whatever its size, so a short last one is avoided: it joins this window, or the two are evened out.
fn window_tokens(geometry: &Geometry, pending_tokens: usize, has_decodes: bool) -> usize {
    let (most, (shortest, longest)) = (geometry.window_tokens, SHARED_CHUNK_TOKENS);
    let usual = if has_decodes { most.min((most / 4).clamp(shortest, longest)) } else { most };
    if pending_tokens <= most.min(usual + usual / 2) {
        pending_tokens
    } else if (geometry.own_tokens + 1..usual).contains(&(pending_tokens - usual)) {
        pending_tokens.div_ceil(2)
    } else {
        usual
    }
}

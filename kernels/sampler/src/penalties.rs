//! The repetition, presence and frequency penalties.

use terrace_proto::worker::{Penalties, Seen};

/// Notes one more use of `token` in the answer.
pub fn count(penalties: &mut Penalties, token: u32) {
    match penalties.seen.binary_search_by_key(&token, |seen| seen.token) {
        Ok(index) => penalties.seen[index].uses += 1,
        Err(index) => penalties.seen.insert(index, Seen { token, uses: 1 }),
    }
}

/// The score of a token that has been seen, and that the answer has `uses` times.
pub(crate) fn penalize(penalties: &Penalties, score: f32, uses: u32) -> f32 {
    let Penalties { repetition, presence, frequency, .. } = *penalties;
    let score = if score > 0.0 { score / repetition } else { score * repetition };
    if uses > 0 { score - (presence + frequency * uses as f32) } else { score }
}

//! Samples a token from a row of logits. The result depends only on the row, the position and the request's parameters,
//! so a stage and the coordinator sample the same token.

mod edits;
mod math;
mod params;
mod row;
#[cfg(test)]
mod tests;
mod token_set;
mod weights;

use edits::Edits;
pub use params::{Bias, Penalties, SamplingParams, Seen};
pub use row::{LOGIT_BLOCK, Row};
pub use token_set::TokenSet;
use weights::Weights;

/// Stands for the token of a row whose logits are not all finite.
pub const NO_TOKEN: u32 = u32::MAX;

/// The log-softmax of `chosen`, and of the `alternatives` best tokens. The logits are finite.
pub fn logprobs(logits: &[f32], chosen: u32, alternatives: usize) -> (f32, Vec<(u32, f32)>) {
    let mut row = Row::new(logits);
    let best = row.best(alternatives.max(1));
    let max = best[0].1;
    let ln_total = math::ln(Weights::new(&row, max, 1.0).total());
    let logprob = |logit: f32| (f64::from(logit) - f64::from(max) - ln_total) as f32;
    let top = best.iter().take(alternatives).map(|&(id, logit)| (id, logprob(logit)));
    (logprob(logits[chosen as usize]), top.collect())
}

/// The token at `position`, after the mask, penalties, bias, temperature, top-k, top-p and min-p. `None` if the mask has no
/// token. A mask that has every token gives the same as none.
pub fn sample(
    params: &SamplingParams,
    row: Row<'_>,
    mask: Option<&TokenSet>,
    position: usize,
) -> Option<u32> {
    let SamplingParams { temperature, top_k, top_p, min_p, seed, ref biases, ref penalties } = *params;
    let mut row = row.with_edits(Edits { mask, penalties: penalties.as_ref(), biases });
    let cuts = !params.is_greedy() && (1..row.len()).contains(&(top_k as usize));
    let best = row.best(if cuts { top_k as usize } else { 1 });
    let &(first, max) = best.first()?;
    // A penalty can carry a huge score to infinity, which outweighs all others.
    if params.is_greedy() || max == f32::INFINITY {
        return Some(first);
    }
    let (ids, kept): (Vec<u32>, Vec<f32>) = best.into_iter().unzip();
    let (row, mut attempts) = (if cuts { Row::new(&kept) } else { row }, 0);
    let index = Weights::new(&row, max, temperature).sample(min_p, top_p, || {
        attempts += 1;
        math::uniform([seed, position as u64, attempts - 1])
    });
    Some(if cuts { ids[index] } else { index as u32 })
}

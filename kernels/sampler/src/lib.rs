//! Draws a token from a row of scores, as a function of the row, the position and the request's settings. A
//! stage and the coordinator therefore draw alike.

mod math;
mod penalties;
mod row;
#[cfg(test)]
mod tests;
mod weights;

pub use penalties::count;
use penalties::penalize;
pub use row::Row;
use terrace_proto::NO_TOKEN;
use terrace_proto::worker::{Draw, Span};
use weights::Weights;

/// The log-softmax of `chosen`, and of the `alternatives` best tokens. The logits are finite.
pub fn logprobs(logits: &[f32], chosen: u32, alternatives: usize) -> (f32, Vec<(u32, f32)>) {
    let row = Row::new(logits);
    let best = row.best(alternatives.max(1));
    let max = best[0].1;
    let ln_total = math::ln(Weights::new(&row, max, 1.0).total());
    let logprob = |logit: f32| (f64::from(logit) - f64::from(max) - ln_total) as f32;
    let top = best.iter().take(alternatives).map(|&(id, logit)| (id, logprob(logit)));
    (logprob(logits[chosen as usize]), top.collect())
}

/// The token at `position`, after penalties, bias, temperature, top-k, top-p and min-p. `None` if every token is masked.
pub fn draw(draw: &Draw, mut row: Row<'_>, position: usize) -> Option<u32> {
    let Draw { temperature, top_k, top_p, min_p, seed, ref biases, ref penalties } = *draw;
    if let Some(penalties) = penalties {
        let seen = penalties.seen.iter();
        row.change(seen.map(|seen| (seen.token, |score| penalize(penalties, score, seen.uses))));
    }
    row.change(biases.iter().map(|bias| (bias.token, |score| score + bias.amount)));
    let cuts = !draw.is_greedy() && (1..row.len()).contains(&(top_k as usize));
    let best = row.best(if cuts { top_k as usize } else { 1 });
    let &(first, max) = best.first()?;
    // A penalty can carry a huge score to infinity, which outweighs all others.
    if draw.is_greedy() || max == f32::INFINITY {
        return Some(first);
    }
    let (ids, kept): (Vec<u32>, Vec<f32>) = best.into_iter().unzip();
    let (row, mut attempts) = (if cuts { Row::new(&kept) } else { row }, 0);
    let index = Weights::new(&row, max, temperature).draw(min_p, top_p, || {
        attempts += 1;
        math::uniform([seed, position as u64, attempts - 1])
    });
    Some(if cuts { ids[index] } else { index as u32 })
}

/// Carries out each `Span::draw` of a window that follows one with `last_tokens`. `tokens` has each output row's
/// argmax, and `row` gives its logits.
pub fn draw_window<'a>(
    spans: &[Span],
    last_tokens: &[u32],
    tokens: &mut [u32],
    row: impl Fn(usize) -> Row<'a>,
) {
    let mut rows = 0..0;
    for span in spans {
        rows = rows.end..rows.end + span.outputs as usize;
        let Some(mut settings) = span.draw.clone() else { continue };
        let mut uncounted = span.follows_row.map(|row| last_tokens[row as usize]);
        for (index, next) in rows.clone().zip(span.tokens.len() - rows.len() + 1..) {
            if tokens[index] == NO_TOKEN {
                break;
            }
            if let (Some(penalties), Some(token)) = (&mut settings.penalties, uncounted) {
                count(penalties, token);
            }
            tokens[index] = draw(&settings, row(index), span.position as usize + next).unwrap_or(NO_TOKEN);
            uncounted = Some(tokens[index]);
            if span.tokens.get(next) != uncounted.as_ref() {
                break;
            }
        }
    }
}

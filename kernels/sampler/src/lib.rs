//! Draws a token from a row of scores, as a function of the row, the position and the seed. A stage and the
//! coordinator therefore draw alike.

mod math;
mod row;
#[cfg(test)]
mod tests;
mod weights;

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

/// The token at `position`, after bias, temperature, top-k, top-p and min-p. `None` if every token is masked.
pub fn draw(draw: &Draw, mut row: Row<'_>, position: usize) -> Option<u32> {
    let Draw { temperature, top_k, top_p, min_p, seed, ref biases } = *draw;
    biases.iter().for_each(|bias| row.add(bias.token as usize, bias.amount));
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

/// Carries out each `Span::draw` of a window. `tokens` has each output row's argmax, and `row` gives its logits.
pub fn draw_window<'a>(spans: &[Span], tokens: &mut [u32], row: impl Fn(usize) -> Row<'a>) {
    let mut first_row = 0;
    for span in spans {
        let offsets = span.tokens.len() - span.outputs as usize..span.tokens.len();
        for (index, next) in (first_row..).zip(offsets.map(|offset| offset + 1)) {
            let Some(settings) = span.draw.as_ref().filter(|_| tokens[index] != NO_TOKEN) else { break };
            tokens[index] = draw(settings, row(index), span.position as usize + next).unwrap_or(NO_TOKEN);
            if span.tokens.get(next) != Some(&tokens[index]) {
                break;
            }
        }
        first_row += span.outputs as usize;
    }
}

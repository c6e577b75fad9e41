//! Turns a row of logits into a token, as a function of the row, the tokens before it and the seed.

mod math;
#[cfg(test)]
mod tests;
mod weights;

use std::collections::BTreeMap;

use math::Row;
use terrace_engine::{Constraint, Error, Logprobs, Sampling};
use weights::Weights;

/// Working memory that all requests share.
#[derive(Default)]
pub(crate) struct Scratch {
    scores: Vec<f32>,
}

/// The log-softmax of `chosen`, and of the `alternatives` best tokens. The logits are finite.
pub(crate) fn logprobs(logits: &[f32], chosen: u32, alternatives: usize) -> Logprobs {
    let row = Row::new(logits);
    let best = row.best(alternatives.max(1));
    let max = best[0].1;
    let ln_total = math::ln(Weights::new(&row, max, 1.0).total());
    let logprob = |logit: f32| (f64::from(logit) - f64::from(max) - ln_total) as f32;
    Logprobs {
        chosen: logprob(logits[chosen as usize]),
        top: best.iter().take(alternatives).map(|&(id, logit)| (id, logprob(logit))).collect(),
    }
}

pub(crate) struct Sampler {
    sampling: Sampling,
    constraint: Option<Box<dyn Constraint>>,
    /// With a penalty: every token so far, and how often the answer has it.
    seen: Option<BTreeMap<u32, u32>>,
}

impl Sampler {
    pub fn new(sampling: Sampling, constraint: Option<Box<dyn Constraint>>, prompt: &[u32]) -> Self {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = sampling;
        let penalizes = (repetition_penalty, presence_penalty, frequency_penalty) != (1.0, 0.0, 0.0);
        let seen = penalizes.then(|| prompt.iter().map(|&token| (token, 0)).collect());
        Self { sampling, constraint, seen }
    }

    /// Whether the device's argmax is the token, so that the logits need not be read.
    pub fn is_plain_greedy(&self) -> bool {
        self.is_greedy() && !self.changes_logits()
    }

    /// Draws the token at `position`. It must be called once for each position of the answer, in order.
    pub fn sample(&mut self, logits: &[f32], position: usize, scratch: &mut Scratch) -> Result<u32, Error> {
        let scores = if self.changes_logits() {
            logits.clone_into(&mut scratch.scores);
            self.change(&mut scratch.scores)?;
            &scratch.scores
        } else {
            logits
        };
        let token = self
            .choose(scores, position)
            .ok_or_else(|| Error::Faulted(format!("the grammar allows no token at position {position}")))?;
        if let Some(seen) = &mut self.seen {
            *seen.entry(token).or_default() += 1;
        }
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(token)?;
        }
        Ok(token)
    }

    fn is_greedy(&self) -> bool {
        self.sampling.temperature == 0.0 || self.sampling.top_k == 1
    }

    fn changes_logits(&self) -> bool {
        self.seen.is_some() || self.constraint.is_some() || !self.sampling.logit_bias.is_empty()
    }

    fn change(&mut self, scores: &mut [f32]) -> Result<(), Error> {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.sampling;
        for (&token, &uses) in self.seen.iter().flatten() {
            let score = &mut scores[token as usize];
            *score = if *score > 0.0 { *score / repetition_penalty } else { *score * repetition_penalty };
            if uses > 0 {
                *score -= presence_penalty + frequency_penalty * uses as f32;
            }
        }
        for &(token, bias) in &self.sampling.logit_bias {
            scores[token as usize] += bias;
        }
        self.constraint.as_mut().map_or(Ok(()), |constraint| constraint.mask(scores))
    }

    /// Temperature, then top-k, top-p and min-p. `None` if every token is masked.
    fn choose(&self, scores: &[f32], position: usize) -> Option<u32> {
        let Sampling { temperature, top_k, top_p, min_p, seed, .. } = self.sampling;
        let cuts = !self.is_greedy() && (1..scores.len()).contains(&top_k);
        let row = Row::new(scores);
        let best = row.best(if cuts { top_k } else { 1 });
        let &(first, max) = best.first()?;
        // A penalty can carry a huge score to infinity, which outweighs all others.
        if self.is_greedy() || max == f32::INFINITY {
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
}

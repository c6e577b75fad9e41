//! A request's way from logits to tokens: its penalties and grammar, and then the draw.

use std::collections::BTreeMap;

use terrace_engine::{Constraint, Error, Logprobs, Sampling};
use terrace_proto::worker::{Bias, Draw};
use terrace_sampler::Row;

/// Working memory that all requests share.
#[derive(Default)]
pub(crate) struct Scratch {
    scores: Vec<f32>,
}

pub(crate) fn logprobs(logits: &[f32], chosen: u32, alternatives: usize) -> Logprobs {
    let (chosen, top) = terrace_sampler::logprobs(logits, chosen, alternatives);
    Logprobs { chosen, top }
}

pub(crate) struct Sampler {
    sampling: Sampling,
    draw: Draw,
    constraint: Option<Box<dyn Constraint>>,
    /// With a penalty: every token so far, and how often the answer has it.
    seen: Option<BTreeMap<u32, u32>>,
}

impl Sampler {
    pub fn new(sampling: Sampling, constraint: Option<Box<dyn Constraint>>, prompt: &[u32]) -> Self {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = sampling;
        let penalizes = (repetition_penalty, presence_penalty, frequency_penalty) != (1.0, 0.0, 0.0);
        let seen = penalizes.then(|| prompt.iter().map(|&token| (token, 0)).collect());
        let Sampling { temperature, top_k, top_p, min_p, seed, .. } = sampling;
        let biases = sampling.logit_bias.iter().map(|&(token, amount)| Bias { token, amount }).collect();
        let draw =
            Draw { temperature, top_k: top_k.try_into().unwrap_or(u32::MAX), top_p, min_p, seed, biases };
        Self { sampling, draw, constraint, seen }
    }

    /// Whether it has no state, so that a stage can draw in its place.
    pub fn is_plain(&self) -> bool {
        self.seen.is_none() && self.constraint.is_none()
    }

    /// What a stage needs for that. `None` if the argmax is the token.
    pub fn draw(&self) -> Option<&Draw> {
        Some(&self.draw).filter(|draw| !(draw.is_greedy() && draw.biases.is_empty()))
    }

    /// Draws the token at `position`. Unless it is plain, it is called once for each position, in order.
    pub fn sample(&mut self, logits: &[f32], position: usize, scratch: &mut Scratch) -> Result<u32, Error> {
        logits.clone_into(&mut scratch.scores);
        self.change(&mut scratch.scores)?;
        let token = terrace_sampler::draw(&self.draw, Row::new(&scratch.scores), position)
            .ok_or_else(|| Error::Faulted(format!("the grammar allows no token at position {position}")))?;
        if let Some(seen) = &mut self.seen {
            *seen.entry(token).or_default() += 1;
        }
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(token)?;
        }
        Ok(token)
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
        self.constraint.as_mut().map_or(Ok(()), |constraint| constraint.mask(scores))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draws(logits: &[f32], sampling: Sampling, prompt: &[u32], count: usize) -> Vec<u32> {
        let (mut sampler, scratch) = (Sampler::new(sampling, None, prompt), &mut Scratch::default());
        (0..count).map(|position| sampler.sample(logits, position, scratch).unwrap()).collect()
    }

    #[test]
    fn penalties_and_bias_move_the_greedy_choice() {
        let plain = Sampling::default;
        let cases = [
            (plain(), [0, 0, 0, 0]),
            (Sampling { repetition_penalty: 2.0, ..plain() }, [1, 2, 0, 0]),
            (Sampling { presence_penalty: 1.5, ..plain() }, [0, 1, 0, 0]),
            (Sampling { frequency_penalty: 0.6, ..plain() }, [0, 0, 1, 0]),
            (Sampling { logit_bias: vec![(3, 6.0)], ..plain() }, [3, 3, 3, 3]),
        ];
        for (sampling, tokens) in cases {
            assert_eq!(draws(&[4.0, 3.0, 2.2, -1.0], sampling.clone(), &[0], 4), tokens, "{sampling:?}");
        }
        assert_eq!(draws(&[-1.0, -1.5], Sampling { repetition_penalty: 2.0, ..plain() }, &[0], 1), [1]);
    }

    #[test]
    fn a_score_that_overflows_is_drawn() {
        let sampling = Sampling { temperature: 1.0, repetition_penalty: 0.01, ..Sampling::default() };
        assert_eq!(draws(&[1.0, 1e38], sampling, &[1], 2), [1, 1]);
    }

    /// Allows the ids from the last token's successor on.
    struct Rising(usize);

    impl Constraint for Rising {
        fn mask(&mut self, logits: &mut [f32]) -> Result<(), Error> {
            logits[..self.0].fill(f32::NEG_INFINITY);
            Ok(())
        }

        fn accept(&mut self, token: u32) -> Result<(), Error> {
            self.0 = token as usize + 1;
            Ok(())
        }
    }

    #[test]
    fn a_constraint_holds_until_it_allows_nothing() {
        for (temperature, top_k) in [(0.0, 0), (1.0, 0), (1.0, 50)] {
            let sampling = Sampling { temperature, top_k, ..Sampling::default() };
            let mut sampler = Sampler::new(sampling, Some(Box::new(Rising(0))), &[]);
            let (logits, scratch) = (
                (0..500).map(|id| (id * 37 % 101) as f32 / 30.0).collect::<Vec<_>>(),
                &mut Scratch::default(),
            );
            let tokens: Vec<_> =
                (0..=500).map_while(|position| sampler.sample(&logits, position, scratch).ok()).collect();
            assert!(tokens.is_sorted_by(|a, b| a < b) && tokens.last() == Some(&499), "{tokens:?}");
        }
    }
}

//! Turns a request's output rows into tokens, under its sampling parameters, its penalties and its grammar.

use std::borrow::Cow;

use terrace_interface::{Constraint, Error, Logprobs, Output, Request, Sampling};
use terrace_sampler::{Bias, NO_TOKEN, Penalties, Row, SamplingParams, TokenSet};

pub(crate) fn logprobs(logits: &[f32], chosen: u32, alternatives: usize) -> Logprobs {
    let (chosen, top) = terrace_sampler::logprobs(logits, chosen, alternatives);
    Logprobs { chosen, top }
}

/// One sequence's output rows from a finished window.
pub(crate) struct Rows<'a> {
    /// The position of the first row's input token.
    pub position: usize,
    /// For each row, the token that the stage chose.
    pub tokens: Vec<u32>,
    /// The rows end to end. Empty if the window did not ask for them.
    pub logits: Cow<'a, [f32]>,
    /// The leading rows only score these tokens of the prompt.
    pub scored: Vec<u32>,
    /// Each further row counts only if the row before it yields the next of these.
    pub drafts: Vec<u32>,
    /// The stage's tokens are final, and need no sampling here.
    pub are_final: bool,
}

impl Rows<'_> {
    pub fn into_owned(self) -> Rows<'static> {
        Rows { logits: self.logits.into_owned().into(), ..self }
    }
}

/// What a sequence's rows have yielded.
#[derive(Default)]
pub(crate) struct Verdict {
    /// One for each row that counts.
    pub outputs: Vec<Output>,
    pub ending: Option<Ending>,
}

pub(crate) enum Ending {
    /// The last output is a stop token.
    Stop,
    /// The grammar failed at the row after the last output. The KV cache is sound, that row's included.
    Grammar(Error),
    /// The logits are not finite, so the KV cache cannot be trusted.
    NotFinite(Error),
}

pub(crate) struct Sampler {
    params: SamplingParams,
    constraint: Option<Box<dyn Constraint>>,
    stop_tokens: Vec<u32>,
    /// How many alternatives to report with each token's logprob, if logprobs are wanted.
    pub logprobs: Option<usize>,
}

impl Sampler {
    /// Takes the grammar and the stop tokens out of the request.
    pub fn new(request: &mut Request) -> Self {
        let sampling @ &Sampling { temperature, top_k, top_p, min_p, seed, .. } = &request.sampling;
        let mut biases: Vec<_> =
            sampling.logit_bias.iter().map(|&(token, amount)| Bias { token, amount }).collect();
        biases.sort_by_key(|bias| bias.token);
        let (top_k, penalties) = (top_k.try_into().unwrap_or(u32::MAX), penalties(sampling, &request.prompt));
        Self {
            params: SamplingParams { temperature, top_k, top_p, min_p, seed, biases, penalties },
            constraint: request.constraint.take(),
            stop_tokens: std::mem::take(&mut request.stop_tokens),
            logprobs: request.logprobs,
        }
    }

    /// A copy for another thread, which takes the grammar with it.
    pub fn lend(&mut self) -> Self {
        Self {
            params: self.params.clone(),
            constraint: self.constraint.take(),
            stop_tokens: self.stop_tokens.clone(),
            logprobs: self.logprobs,
        }
    }

    pub fn has_grammar(&self) -> bool {
        self.constraint.is_some()
    }

    /// How many of the next tokens need no mask.
    pub fn free_tokens(&self) -> usize {
        self.constraint.as_ref().map_or(usize::MAX, |constraint| constraint.free_tokens())
    }

    pub fn params(&self) -> &SamplingParams {
        &self.params
    }

    /// Whether the argmax is the token, unless a mask bans it.
    pub fn takes_argmax(&self) -> bool {
        self.params.is_greedy() && self.params.biases.is_empty() && self.params.penalties.is_none()
    }

    /// The masks for the next token, and for the one after each of `drafts`. They end before the first that the grammar
    /// cannot give or that is empty, so that `verify` meets the error if the answer gets there.
    pub fn masks(&mut self, drafts: &[u32], vocab: usize) -> Vec<TokenSet> {
        let usable =
            |constraint: &mut dyn Constraint| mask(constraint, vocab).ok().filter(|mask| !mask.is_empty());
        let Some(constraint) = &mut self.constraint else { return Vec::new() };
        let (mut masks, mut fork) = (Vec::from_iter(usable(&mut **constraint)), None);
        for &draft in drafts {
            if !masks.last().is_some_and(|mask| mask.contains(draft)) || self.stop_tokens.contains(&draft) {
                break;
            }
            fork = fork.or_else(|| constraint.fork());
            let Some(next) =
                fork.as_mut().and_then(|fork| fork.accept(draft).ok().and_then(|()| usable(&mut **fork)))
            else {
                break;
            };
            masks.push(next);
        }
        masks
    }

    /// Takes the rows in order, until one yields a token other than its draft or ends the answer.
    pub fn verify(&mut self, rows: &Rows<'_>) -> Verdict {
        let mut outputs = Vec::new();
        let ending = self.take_rows(rows, &mut outputs).err();
        Verdict { outputs, ending }
    }

    fn take_rows(&mut self, rows: &Rows<'_>, outputs: &mut Vec<Output>) -> Result<(), Ending> {
        let (vocab, mut drafts) = (rows.logits.len() / rows.tokens.len().max(1), rows.drafts.iter());
        for (row, &chosen) in rows.tokens.iter().enumerate() {
            let (position, logits) = (rows.position + row, &rows.logits[row * vocab..][..vocab]);
            if chosen == NO_TOKEN {
                let reason = format!("the model's logits at position {position} are not finite");
                return Err(Ending::NotFinite(Error::Faulted(reason)));
            }
            let alternatives = self.logprobs;
            let logprobs_of = |id| alternatives.map(|alternatives| logprobs(logits, id, alternatives));
            if let Some(&id) = rows.scored.get(row) {
                outputs.extend(logprobs_of(id).map(Output::PromptLogprobs));
                continue;
            }
            let id = if rows.are_final { Ok(chosen) } else { self.sample(logits, position + 1) };
            let id = id.and_then(|id| self.accept(id).map(|()| id)).map_err(Ending::Grammar)?;
            outputs.push(Output::Token { id, logprobs: logprobs_of(id) });
            if self.stop_tokens.contains(&id) {
                return Err(Ending::Stop);
            }
            if drafts.next() != Some(&id) {
                break;
            }
        }
        Ok(())
    }

    /// Samples the token at `position`, which follows those that were accepted.
    pub fn sample(&mut self, logits: &[f32], position: usize) -> Result<u32, Error> {
        let mask =
            self.constraint.as_mut().map(|constraint| mask(&mut **constraint, logits.len())).transpose()?;
        terrace_sampler::sample(&self.params, Row::new(logits), mask.as_ref(), position)
            .ok_or_else(|| Error::Faulted(format!("the grammar allows no token at position {position}")))
    }

    /// Tells the penalties and the grammar of the answer's next token, whoever sampled it.
    pub fn accept(&mut self, token: u32) -> Result<(), Error> {
        self.params.count(token);
        self.constraint.as_mut().map_or(Ok(()), |constraint| constraint.accept(token))
    }
}

fn mask(constraint: &mut dyn Constraint, vocab: usize) -> Result<TokenSet, Error> {
    let mut allowed = TokenSet::all(vocab);
    constraint.mask(&mut allowed).map(|()| allowed)
}

fn penalties(sampling: &Sampling, prompt: &[u32]) -> Option<Penalties> {
    let (repetition, presence, frequency) =
        (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty);
    ((repetition, presence, frequency) != (1.0, 0.0, 0.0)).then(|| {
        let prompt = prompt.iter().copied().filter(|_| repetition != 1.0).collect();
        Penalties { repetition, presence, frequency, prompt, seen: Vec::new() }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples(logits: &[f32], sampling: Sampling, prompt: &[u32], count: usize) -> Vec<u32> {
        let mut sampler =
            Sampler::new(&mut Request { sampling, prompt: prompt.into(), ..Request::default() });
        (0..count).map(|position| take(&mut sampler, logits, position).unwrap()).collect()
    }

    fn take(sampler: &mut Sampler, logits: &[f32], position: usize) -> Result<u32, Error> {
        let token = sampler.sample(logits, position)?;
        sampler.accept(token).map(|()| token)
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
            assert_eq!(samples(&[4.0, 3.0, 2.2, -1.0], sampling.clone(), &[0], 4), tokens, "{sampling:?}");
        }
        assert_eq!(samples(&[-1.0, -1.5], Sampling { repetition_penalty: 2.0, ..plain() }, &[0], 1), [1]);
    }

    #[test]
    fn a_score_that_overflows_is_sampled() {
        let sampling = Sampling { temperature: 1.0, repetition_penalty: 0.01, ..Sampling::default() };
        assert_eq!(samples(&[1.0, 1e38], sampling, &[1], 2), [1, 1]);
    }

    /// Allows the ids from the last token's successor on.
    struct Rising(usize);

    impl Constraint for Rising {
        fn mask(&mut self, allowed: &mut TokenSet) -> Result<(), Error> {
            (0..self.0 as u32).for_each(|token| allowed.remove(token));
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
            let mut sampler = Sampler::new(&mut Request {
                sampling,
                constraint: Some(Box::new(Rising(0))),
                ..Request::default()
            });
            let logits: Vec<_> = (0..500).map(|id| (id * 37 % 101) as f32 / 30.0).collect();
            let tokens: Vec<_> =
                (0..=500).map_while(|position| take(&mut sampler, &logits, position).ok()).collect();
            assert!(tokens.is_sorted_by(|a, b| a < b) && tokens.last() == Some(&499), "{tokens:?}");
        }
    }
}

//! The whole scheduler, against a toy model whose right answers are computed without it.

mod admission;
mod faults;
mod grammars;
mod parking;
mod pictures;
mod recurrent;
mod rig;
mod sharing;
mod sliding;
mod speculation;
mod tails;
mod toy;

use rig::{Masks, Rig, settings};
use terrace_interface::{Constraint, Error, Output, Request, Sampling, TokenSet};

use crate::{RequestId, Settings};

/// With recurrent state and n-grams.
fn recurrent(settings: Settings) -> Settings {
    Settings { state_slots: Settings::state_slots_for(settings.parallel), history_tokens: 3, ..settings }
}

/// With sliding windows that reach this many pages back, and as few slots as may be.
fn sliding(sliding_pages: usize, settings: Settings) -> Settings {
    let state_slots =
        Settings::sliding_slots_for(settings.parallel, sliding_pages, settings.geometry.window_tokens);
    Settings { state_slots, sliding_pages, ..settings }
}

/// A text that begins to repeat itself, which the toy model mostly goes on with.
fn copying(request: Request) -> Request {
    Request { prompt: [toy::text(9, 150), toy::text(9, 10)].concat(), ..request }
}

fn greedy(seed: u64, prompt_tokens: usize, max_tokens: usize) -> Request {
    Request { prompt: toy::text(seed, prompt_tokens), max_tokens, ..Request::default() }
}

fn sampled(seed: u64, prompt_tokens: usize, max_tokens: usize) -> Request {
    let sampling = Sampling { temperature: 0.8, top_p: 0.95, seed, ..Sampling::default() };
    Request { sampling, logprobs: Some(2), ..greedy(seed, prompt_tokens, max_tokens) }
}

fn penalized(seed: u64, prompt_tokens: usize, max_tokens: usize) -> Request {
    let request = sampled(seed, prompt_tokens, max_tokens);
    let sampling = Sampling {
        repetition_penalty: 1.05,
        frequency_penalty: 0.1,
        logit_bias: vec![(3, 1.0)],
        ..request.sampling
    };
    Request { sampling, ..request }
}

/// Allows the ids that are not the last one's, modulo 3. It goes astray if it sees a token twice.
struct Alternating(u32);

impl Constraint for Alternating {
    fn mask(&mut self, allowed: &mut TokenSet) -> Result<(), Error> {
        (self.0 % 3..toy::VOCAB as u32).step_by(3).for_each(|token| allowed.remove(token));
        Ok(())
    }

    fn fork(&self) -> Option<Box<dyn Constraint>> {
        Some(Box::new(Self(self.0)))
    }

    fn accept(&mut self, token: u32) -> Result<(), Error> {
        assert_ne!(std::mem::replace(&mut self.0, token) % 3, token % 3);
        Ok(())
    }
}

/// Its grammar bans a third of the tokens that the model would choose.
fn constrained(seed: u64, prompt_tokens: usize, max_tokens: usize) -> Request {
    Request { constraint: Some(Box::new(Alternating(0))), ..penalized(seed, prompt_tokens, max_tokens) }
}

impl Rig {
    fn submit_all(&mut self, requests: impl IntoIterator<Item = Request>) -> Vec<RequestId> {
        requests.into_iter().map(|request| self.submit(request)).collect()
    }

    /// Asserts that `id` got exactly what `request` gets alone. Returns its cached tokens.
    fn assert_answered(&self, id: RequestId, request: Request) -> usize {
        let (cached_tokens, outputs) = match self.outputs[&id].as_slice() {
            [Output::Cached { tokens }, outputs @ ..] => (*tokens, outputs),
            outputs => (0, outputs),
        };
        assert_eq!(outputs, toy::answer(request, self.settings.context_tokens), "{id:?}");
        cached_tokens
    }

    /// Runs requests together to their ends, and checks their answers.
    fn serve<const N: usize>(&mut self, requests: impl Fn() -> [Request; N]) {
        let ids = self.submit_all(requests());
        self.run();
        ids.into_iter().zip(requests()).for_each(|(id, request)| _ = self.assert_answered(id, request));
    }

    fn window_sizes(&self) -> Vec<usize> {
        self.records.iter().filter(|record| record.stage == 0).map(|record| record.tokens).collect()
    }
}

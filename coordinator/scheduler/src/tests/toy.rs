//! A model small enough to run thousands of times, whose logits depend on every token before them.

use terrace_engine::{Finish, Output, Request};
use terrace_proto::PAGE_TOKENS;
use terrace_proto::worker::Span;

use crate::sampler::{Sampler, Scratch};

pub const VOCAB: usize = 40;
/// The model never chooses these two. After the first its logits are NaN; the second crashes a worker.
pub const NAN_TOKEN: u32 = 38;
pub const POISON_TOKEN: u32 = 39;

pub fn mix(a: u64, b: u64) -> u64 {
    let z = (a.rotate_left(23) ^ b).wrapping_add(1).wrapping_mul(0xD6E8_FEB8_6659_FD93);
    (z ^ (z >> 32)).wrapping_mul(0xD6E8_FEB8_6659_FD93) >> 1
}

pub fn text(seed: u64, tokens: usize) -> Vec<u32> {
    (0..tokens as u64).map(|at| (mix(seed, at) % u64::from(NAN_TOKEN)) as u32).collect()
}

/// Mostly it goes on as it did after the same three tokens, or two, so drafts are often right, not always.
pub fn logits(tokens: &[u32]) -> Vec<f32> {
    if tokens.contains(&NAN_TOKEN) {
        return vec![f32::NAN; VOCAB];
    }
    let hash = tokens.iter().fold(0, |hash, &token| mix(hash, token.into()));
    let mut logits: Vec<f32> = (0..VOCAB as u64).map(|id| (mix(hash, id) % 4096) as f32 / 1024.0).collect();
    let after = |length: usize| tokens.windows(length + 1).rfind(|seen| tokens.ends_with(&seen[..length]));
    if let Some(seen) = after(3).or(after(2)).filter(|_| hash % 16 != 0) {
        logits[seen[seen.len() - 1] as usize] += 8.0;
    }
    logits[NAN_TOKEN as usize..].fill(-200.0);
    logits
}

pub fn argmax(logits: &[f32]) -> u32 {
    let best = (0..logits.len()).reduce(|best, id| if logits[id] > logits[best] { id } else { best });
    best.filter(|_| !logits[0].is_nan()).map_or(terrace_proto::NO_TOKEN, |id| id as u32)
}

/// A request's outputs, a token at a time and with no scheduler.
pub fn answer(request: Request, context_tokens: usize) -> Vec<Output> {
    let (mut tokens, scratch) = (request.prompt, &mut Scratch::default());
    let mut sampler = Sampler::new(request.sampling, request.constraint, &tokens);
    let mut outputs = Vec::new();
    if let Some(alternatives) = request.logprobs.filter(|_| request.prompt_logprobs) {
        let score = |at: usize| scratch.logprobs(&logits(&tokens[..at]), tokens[at], alternatives);
        outputs.extend((1..tokens.len()).map(score).map(Output::PromptLogprobs));
    }
    let mut reason = Finish::Length;
    for position in tokens.len()..context_tokens.min(tokens.len() + request.max_tokens) {
        let logits = logits(&tokens);
        let id = sampler.sample(&logits, position, scratch).unwrap();
        tokens.push(id);
        outputs
            .push(Output::Token { id, logprobs: request.logprobs.map(|n| scratch.logprobs(&logits, id, n)) });
        if request.stop_tokens.contains(&id) {
            reason = Finish::Stop;
            break;
        }
    }
    outputs.push(Output::Finished { reason });
    outputs
}

/// One stage's KV cache. A cell holds its token, and a digest of all the cells that were read to make it.
pub struct Cache(Vec<(u32, u64)>);

impl Cache {
    pub fn new(pages: usize) -> Self {
        Self(vec![(0, 0); pages * PAGE_TOKENS])
    }

    fn cell(&mut self, span: &Span, position: usize) -> &mut (u32, u64) {
        &mut self.0[span.pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS]
    }

    /// Writes the span, and returns the whole sequence. `None` if a cell was not made from those before it.
    pub fn run(&mut self, span: &Span) -> Option<Vec<u32>> {
        let (mut tokens, mut digest) = (Vec::new(), 0);
        for position in 0..span.position as usize + span.tokens.len() {
            let cell = self.cell(span, position);
            if let Some(new) = position.checked_sub(span.position as usize) {
                *cell = (span.tokens[new], mix(digest, span.tokens[new].into()));
            }
            digest = mix(digest, cell.0.into());
            tokens.push((cell.1 == digest).then_some(cell.0));
        }
        tokens.into_iter().collect()
    }

    /// What a window that is cut short may leave.
    pub fn spoil(&mut self, span: &Span) {
        (0..span.tokens.len()).for_each(|at| *self.cell(span, span.position as usize + at) = (0, 0));
    }
}

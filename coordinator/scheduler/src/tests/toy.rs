//! A model small enough to run thousands of times, whose logits depend on every token before them.

use terrace_ids::{PAGE_TOKENS, STATE_DRAFTS};
use terrace_interface::{Finish, Output, Request};
use terrace_protocol::{BlockPair, Drafting, Park, Proposal, Proposals, ScheduledSequence};

use crate::Settings;
use crate::sampler::{Sampler, logprobs};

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
    best.filter(|_| !logits[0].is_nan()).map_or(terrace_sampler::NO_TOKEN, |id| id as u32)
}

/// A request's outputs, a token at a time and with no scheduler.
pub fn answer(mut request: Request, context_tokens: usize) -> Vec<Output> {
    let (mut tokens, stop_tokens) = (request.prompt.clone(), request.stop_tokens.clone());
    let mut sampler = Sampler::new(&mut request);
    let mut outputs = Vec::new();
    if let Some(alternatives) = request.logprobs.filter(|_| request.prompt_logprobs) {
        let score = |at: usize| logprobs(&logits(&tokens[..at]), tokens[at], alternatives);
        outputs.extend((1..tokens.len()).map(score).map(Output::PromptLogprobs));
    }
    let mut reason = Finish::Length;
    for position in tokens.len()..context_tokens.min(tokens.len() + request.max_tokens) {
        let logits = logits(&tokens);
        let id = sampler.sample(&logits, position).unwrap();
        tokens.push(id);
        sampler.accept(id).unwrap();
        outputs.push(Output::Token { id, logprobs: request.logprobs.map(|n| logprobs(&logits, id, n)) });
        if stop_tokens.contains(&id) {
            reason = Finish::Stop;
            break;
        }
    }
    outputs.push(Output::Finished { reason });
    outputs
}

/// The draft layer's proposals to follow `tokens` and `next`. Each is right this often in ten.
pub fn proposals(tokens: &[u32], next: u32, drafting: &Drafting, right_in_ten: u64) -> Proposals {
    let (mut tokens, mut list) = ([tokens, &[next]].concat(), Vec::new());
    while drafting.goes_deeper(&list) {
        let is_wrong = mix(tokens.len() as u64, tokens[0].into()) % 10 >= right_in_ten;
        tokens.push(argmax(&logits(&tokens)) ^ u32::from(is_wrong));
        list.push(Proposal { token: tokens[tokens.len() - 1], confidence: 0.7 });
    }
    Proposals { list }
}

/// A picture has one pixel for each token. That is its embedding too, and stands for the token of that number.
pub fn show_pictures(scheduled: &mut ScheduledSequence) {
    for span in &scheduled.pictures {
        let tokens = &mut scheduled.tokens[span.start.saturating_sub(scheduled.position) as usize..];
        tokens.iter_mut().zip(&span.embeddings).for_each(|(token, &pixel)| *token = pixel.into());
    }
}

/// One stage's KV cache and state slots. A cell holds its token, and a digest of all the cells that were
/// read to make it. A slot holds such a digest too, and one after each draft.
pub struct Cache {
    cells: Vec<(u32, u64)>,
    states: Vec<[u64; 1 + STATE_DRAFTS]>,
    /// With sliding windows, a slot holds a page of those digests instead.
    sliding: Vec<[u64; PAGE_TOKENS]>,
    sliding_pages: usize,
    history_tokens: usize,
}

impl Cache {
    pub fn new(settings: &Settings) -> Self {
        Self {
            cells: vec![(0, 0); settings.kv_pages * PAGE_TOKENS],
            states: vec![Default::default(); settings.state_slots],
            sliding: vec![[0; PAGE_TOKENS]; settings.state_slots],
            sliding_pages: settings.sliding_pages,
            history_tokens: settings.history_tokens,
        }
    }

    /// Carries out `park` between this cache and `ram`.
    pub fn park(&mut self, ram: &mut Self, park: &Park) {
        let (from, to) = if park.restores { (ram, self) } else { (self, ram) };
        let ends = |&BlockPair { on_device, in_ram }: &BlockPair| {
            (if park.restores { [in_ram, on_device] } else { [on_device, in_ram] }).map(|end| end as usize)
        };
        for [source, target] in park.pages.iter().map(ends) {
            let page = &from.cells[source * PAGE_TOKENS..][..PAGE_TOKENS];
            to.cells[target * PAGE_TOKENS..][..PAGE_TOKENS].copy_from_slice(page);
        }
        for [source, target] in park.states.iter().map(ends) {
            (to.states[target], to.sliding[target]) = (from.states[source], from.sliding[source]);
        }
    }

    /// Writes the scheduled tokens' digests to their sliding pages. False unless all earlier ones are there.
    fn slide(&mut self, scheduled: &ScheduledSequence, digests: &[u64]) -> bool {
        let start = scheduled.position as usize;
        let first = (start / PAGE_TOKENS).saturating_sub(self.sliding_pages);
        digests.iter().enumerate().skip(first * PAGE_TOKENS).all(|(position, &digest)| {
            let slot =
                scheduled.sliding_pages[position / PAGE_TOKENS - scheduled.first_sliding_page as usize];
            let cell = &mut self.sliding[slot as usize][position % PAGE_TOKENS];
            *cell = if position < start { *cell } else { digest };
            *cell == digest
        })
    }

    fn cell(&mut self, scheduled: &ScheduledSequence, position: usize) -> &mut (u32, u64) {
        &mut self.cells
            [scheduled.pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS]
    }

    /// Writes the scheduled tokens, and returns the whole sequence. `None` if a cell, the state or the history was not
    /// made from the cells before it.
    pub fn run(&mut self, scheduled: &ScheduledSequence) -> Option<Vec<u32>> {
        let (start, mut tokens, mut digests) = (scheduled.position as usize, Vec::new(), vec![0]);
        for position in 0..start + scheduled.tokens.len() {
            let (cell, before) = (self.cell(scheduled, position), digests[position]);
            if let Some(new) = position.checked_sub(start) {
                *cell = (scheduled.tokens[new], mix(before, scheduled.tokens[new].into()));
            }
            let digest = mix(before, cell.0.into());
            tokens.push((cell.1 == digest).then_some(cell.0)?);
            digests.push(digest);
        }
        if let Some(slot) = scheduled.keep {
            let kept = &digests[digests.len() - 1 - scheduled.drafts as usize..];
            self.states[slot as usize][..kept.len()].copy_from_slice(kept);
        }
        for (&slot, &position) in scheduled.snapshot_slots.iter().zip(&scheduled.snapshot_positions) {
            self.states[slot as usize][0] = digests[position as usize];
        }
        let state =
            scheduled.state.map(|slot| self.states[slot as usize][scheduled.accepted_drafts as usize]);
        let has_its_state = if self.sliding_pages > 0 {
            self.slide(scheduled, &digests[1..])
        } else {
            state == (start > 0 && !self.states.is_empty()).then_some(digests[start])
        };
        let is_sound =
            has_its_state && scheduled.history == tokens[start.saturating_sub(self.history_tokens)..start];
        is_sound.then_some(tokens)
    }

    /// What a window that is cut short may leave.
    pub fn spoil(&mut self, scheduled: &ScheduledSequence) {
        (0..scheduled.tokens.len())
            .for_each(|at| *self.cell(scheduled, scheduled.position as usize + at) = (0, 0));
        scheduled
            .keep
            .iter()
            .chain(&scheduled.snapshot_slots)
            .for_each(|&slot| self.states[slot as usize].fill(0));
    }
}

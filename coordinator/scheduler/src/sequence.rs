//! One request's tokens, and how much of them the stages hold.

use std::ops::Range;

use terrace_ids::{HostPageId, PAGE_TOKENS, PageId, WindowId};
use terrace_interface::{Output, Picture, PrefillProgress, Request};
use terrace_protocol::ScheduledSequence;

use crate::blame::FaultCount;
use crate::pages::BlockTable;
use crate::pipeline::{FirstToken, Scheduled};
use crate::sampler::{Rows, Sampler};
use crate::segments::Segments;
use crate::snapshots::Checkpoints;
use crate::states::{State, StatePool, StateSlot};
use crate::{Prediction, RequestId};

pub(crate) struct Sequence {
    pub id: RequestId,
    /// The prompt, then the answer so far. The client has been sent all of the answer.
    pub tokens: Vec<u32>,
    pub pictures: Vec<Picture>,
    pub turn_boundaries: Vec<usize>,
    /// Every stage holds the K and V of this many of `tokens`. Only a verdict raises it, and a window
    /// writes only beyond it, so a window that is given up needs no undoing.
    pub committed_tokens: usize,
    pub table: BlockTable<PageId>,
    pub host: HostBlocks,
    /// The state after the committed tokens.
    pub state: State,
    pub checkpoints: Checkpoints,
    /// What the prefix cache held when the request first ran, and zero once the client has been told.
    pub unreported_cached_tokens: Option<usize>,
    /// The newest window that the sequence took part in.
    pub last_window: WindowId,
    pub faults: FaultCount,
    /// `None` while a `SamplingJob` has it.
    pub sampler: Option<Box<Sampler>>,
    /// The window whose rows that job has. Without it, the job's tokens still count, but have to run again.
    pub uncommitted: Option<Uncommitted>,
    /// The first position whose output row has not been used. Rows before it are not asked for again.
    next_row: usize,
    /// The rows before this position need no grammar's mask.
    unmasked_end: usize,
    prompt_tokens: usize,
    /// The position of the last token that the answer may have. That token never runs.
    end_position: usize,
}

/// What a running sequence has in the parking memory.
#[derive(Default)]
pub(crate) struct HostBlocks {
    pub table: BlockTable<HostPageId>,
    /// The position of its newest parked state.
    pub state_position: usize,
    /// The sequence takes part in no window until the `Park` with this id has landed.
    pub restoring: Option<u64>,
}

/// A sequence's share of a finished window, until it is known how many of its rows count.
pub(crate) struct Uncommitted {
    pub scheduled: Scheduled,
    pub prediction: Option<Prediction>,
}

impl Sequence {
    pub fn new(id: RequestId, mut request: Request, context_tokens: usize) -> Self {
        let prompt_tokens = request.prompt.len();
        let scores_prompt = request.prompt_logprobs && request.logprobs.is_some();
        let sampler = Box::new(Sampler::new(&mut request));
        Self {
            id,
            tokens: request.prompt,
            pictures: request.pictures,
            turn_boundaries: request.turn_boundaries,
            committed_tokens: 0,
            table: BlockTable::default(),
            host: HostBlocks::default(),
            state: State::new(),
            checkpoints: Checkpoints::default(),
            unreported_cached_tokens: None,
            last_window: WindowId::default(),
            faults: FaultCount::default(),
            uncommitted: None,
            next_row: if scores_prompt { 0 } else { prompt_tokens - 1 },
            unmasked_end: (prompt_tokens - 1).saturating_add(sampler.free_tokens()),
            sampler: Some(sampler),
            prompt_tokens,
            end_position: prompt_tokens.saturating_add(request.max_tokens).min(context_tokens) - 1,
        }
    }

    pub fn segments(&self) -> Segments<'_> {
        Segments { tokens: &self.tokens, pictures: &self.pictures }
    }

    pub fn next_row(&self) -> usize {
        self.next_row
    }

    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    pub fn end_position(&self) -> usize {
        self.end_position
    }

    /// The end of the tokens that are known and have to be run.
    pub fn known_end(&self) -> usize {
        self.tokens.len().min(self.end_position)
    }

    pub fn is_sampling(&self) -> bool {
        self.sampler.is_none()
    }

    /// Whether the answer has reached `max_tokens` or the end of the context.
    pub fn is_at_limit(&self) -> bool {
        self.next_row == self.end_position
    }

    /// Whether the last stage can sample the rows at these positions. It has no grammar, and it cannot tell a row
    /// that scores the prompt from one that verifies a draft.
    pub fn stage_can_sample(&self, rows: Range<usize>) -> bool {
        rows.start + 1 >= self.prompt_tokens && rows.end <= self.unmasked_end
    }

    /// `None` once the sequence is decoding.
    pub fn prefill_progress(&self) -> Option<PrefillProgress> {
        let (done, total) = (self.committed_tokens, self.tokens.len());
        (done < self.prompt_tokens || done + 1 < total)
            .then_some(PrefillProgress { done_tokens: done as u64, total_tokens: total as u64 })
    }

    /// Schedules a stretch of the prompt, or of a replay.
    pub fn prefill_chunk(&self, positions: Range<usize>) -> Scheduled {
        self.schedule(positions.start, FirstToken::Prefill, self.tokens[positions].to_vec())
    }

    /// Schedules `tokens` at `position`. The block table must cover them.
    pub fn schedule(&self, position: usize, first_token: FirstToken, tokens: Vec<u32>) -> Scheduled {
        let end = position + tokens.len();
        let outputs = end.saturating_sub(self.next_row.max(position));
        let (sampler, stage_samples) = (self.idle_sampler(), self.stage_can_sample(end - outputs..end));
        let message = ScheduledSequence {
            position: position as u32,
            drafts: if first_token == FirstToken::Prefill { 0 } else { tokens.len() as u32 - 1 },
            tokens,
            pages: self.table.pages[..end.div_ceil(PAGE_TOKENS)].iter().map(|page| page.0).collect(),
            outputs: outputs as u32,
            logits: outputs > 0
                && (sampler.logprobs.is_some() || !stage_samples || sampler.params().is_some()),
            next_token: self.tokens.get(end).copied().filter(|_| outputs == 0),
            ..ScheduledSequence::default()
        };
        Scheduled {
            request: self.id,
            first_token,
            message,
            index: 0,
            first_row: 0,
            read_slots: Vec::new(),
            written_slot: None,
            stage_samples,
            is_live: true,
        }
    }

    /// Fills in what depends on the tokens before `scheduled`: its n-gram history, its penalties and its
    /// state. Some of those tokens are in `previous`, if that is still in flight. It also takes the state slots to write.
    pub fn link(
        &self,
        scheduled: &mut Scheduled,
        previous: Option<&Scheduled>,
        history_tokens: usize,
        states: &mut StatePool,
    ) {
        let followed = previous.filter(|_| scheduled.first_token == FirstToken::Follows);
        scheduled.message.follows = followed.map(|before| before.index as u32);
        // The stage adds what the window ahead yields to a sequence that follows it.
        let start = if followed.is_some() { self.tokens.len() } else { scheduled.positions().start };
        let token = |position: usize| {
            let in_flight =
                || previous.map(|before| &before.message.tokens[position - before.positions().start]);
            self.tokens.get(position).or_else(in_flight)
        };
        scheduled.message.history =
            (start.saturating_sub(history_tokens)..start).filter_map(token).copied().collect();
        let stage_samples = scheduled.stage_samples && scheduled.message.outputs > 0;
        if let Some(mut params) = self.idle_sampler().params().filter(|_| stage_samples).cloned() {
            let guess = (scheduled.first_token == FirstToken::Guess).then_some(&scheduled.message.tokens[0]);
            let assumed = (self.tokens.len()..start).filter_map(token).chain(guess);
            assumed.for_each(|&token| params.count(token));
            scheduled.message.sampling = Some((&params).into());
        }
        if states.is_recurrent() {
            let read = previous.map_or_else(
                || self.state.clone(),
                |before| before.kept_state(before.positions().end, states),
            );
            let (written, message) =
                (states.take().expect("the plan fits the slots"), &mut scheduled.message);
            (message.state, message.keep) = (read.first().map(StateSlot::index), Some(written.index()));
            message.accepted_drafts = read.first().map_or(0, |slot| slot.accepted_drafts);
            (scheduled.read_slots, scheduled.written_slot) = (read, Some(written));
        } else if states.slides() {
            let Range { start: planned, end } = scheduled.positions();
            let (seen, all) = (states.sliding_pages(start..planned), states.sliding_pages(start..end));
            let mut slots = previous.map_or_else(|| self.state.clone(), |before| before.sliding_slots(seen));
            slots.resize_with(all.len(), || states.take().expect("the plan fits the slots"));
            scheduled.message.first_sliding_page = all.start as u32;
            scheduled.message.sliding_pages = slots.iter().map(StateSlot::index).collect();
            scheduled.read_slots = slots;
        }
    }

    /// Whether `next`, which was started ahead, begins at the position and with the token that the verdict gave.
    pub fn is_continued_by(&self, next: &Scheduled) -> bool {
        next.positions().start == self.committed_tokens
            && (next.first_token != FirstToken::Guess
                || next.message.tokens[0] == self.tokens[self.committed_tokens])
    }

    /// Picks this sequence's rows out of a finished window's `tokens` and `logits`.
    pub fn rows<'a>(
        &self,
        scheduled: &Scheduled,
        tokens: &[u32],
        logits: &'a [f32],
        vocab: usize,
    ) -> Rows<'a> {
        let (positions, first_row) = (scheduled.rows(), scheduled.first_row);
        let logits = if scheduled.message.logits {
            &logits[first_row * vocab..][..positions.len() * vocab]
        } else {
            &[]
        };
        let scored = self.tokens.get(positions.start + 1..self.prompt_tokens.min(positions.end + 1));
        Rows {
            position: positions.start,
            tokens: tokens[first_row..][..positions.len()].to_vec(),
            logits: logits.into(),
            scored: scored.unwrap_or_default().to_vec(),
            drafts: scheduled.message.tokens[1..][..scheduled.drafts()].to_vec(),
            stage_samples: scheduled.stage_samples,
        }
    }

    /// Adds the outputs of the next rows to the answer, and takes the sampler back.
    pub fn append(&mut self, outputs: &[Output], sampler: Box<Sampler>) {
        let token = |output: &Output| if let &Output::Token { id, .. } = output { Some(id) } else { None };
        self.tokens.extend(outputs.iter().filter_map(token));
        self.next_row += outputs.len();
        self.unmasked_end = (self.tokens.len() - 1).saturating_add(sampler.free_tokens());
        self.sampler = Some(sampler);
    }

    /// Commits the tokens of `scheduled` before `end`.
    pub fn commit(&mut self, scheduled: &Scheduled, end: usize, states: &StatePool) {
        (self.committed_tokens, self.state) = (end, scheduled.kept_state(end, states));
        self.faults.clear_before(self.committed_tokens);
    }

    fn idle_sampler(&self) -> &Sampler {
        self.sampler.as_ref().expect("a sequence is not scheduled while it samples")
    }
}

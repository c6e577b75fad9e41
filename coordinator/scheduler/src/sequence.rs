//! One request's tokens, and how much of them the stages hold.

use std::ops::Range;

use terrace_ids::{HostPageId, PAGE_TOKENS, PageId, WindowId};
use terrace_interface::{Output, Picture, PrefillProgress, Request};
use terrace_protocol::{Finished, ScheduledSequence};

use crate::blame::FaultCount;
use crate::checks::{Checks, Unchecked};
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
    /// As of the last of `tokens`. While a `SamplingJob` is out, it lacks the grammar.
    pub sampler: Box<Sampler>,
    pub checks: Checks,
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
            checks: Checks::default(),
            next_row: if scores_prompt { 0 } else { prompt_tokens - 1 },
            unmasked_end: (prompt_tokens - 1).saturating_add(sampler.free_tokens()),
            sampler,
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

    /// Whether a grammar may ban tokens in the rows before `end`.
    pub fn needs_masks(&self, end: usize) -> bool {
        end > self.unmasked_end
    }

    /// The end of the tokens that are known and have to be run.
    pub fn known_end(&self) -> usize {
        self.tokens.len().min(self.end_position)
    }

    /// The tokens that the stage has sampled after `tokens`, if a window may go on from them.
    pub fn picks(&self) -> &[u32] {
        self.checks.to_build_on().map_or(&[], |window| &window.picks)
    }

    /// How many positions have run in finished windows that the next may go on from.
    pub fn finished_tokens(&self) -> usize {
        match self.picks().len() {
            0 => self.committed_tokens,
            picks => self.tokens.len() + picks - 1,
        }
    }

    /// Whether the answer has reached `max_tokens` or the end of the context.
    pub fn is_at_limit(&self) -> bool {
        self.next_row == self.end_position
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
        // A stage cannot tell a row that scores the prompt from one that verifies a draft.
        let stage_samples = end - outputs + 1 >= self.prompt_tokens;
        let needs_masks = outputs > 0 && self.needs_masks(end);
        let takes_argmax = stage_samples && !needs_masks && self.sampler.takes_argmax();
        let message = ScheduledSequence {
            position: position as u32,
            drafts: if first_token == FirstToken::Prefill { 0 } else { tokens.len() as u32 - 1 },
            tokens,
            pages: self.table.pages[..end.div_ceil(PAGE_TOKENS)].iter().map(|page| page.0).collect(),
            outputs: outputs as u32,
            logits: outputs > 0 && (self.sampler.logprobs.is_some() || !takes_argmax),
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
            snapshot_slots: Vec::new(),
            stage_samples,
            needs_masks,
            has_ordered_masks: false,
            is_live: true,
        }
    }

    /// Fills in what depends on the tokens before `scheduled`: its n-gram history, its penalties and its
    /// state. Some of those tokens are in `previous`, if that is still in flight, or are picks. It also takes the state slots to write.
    pub fn link(
        &self,
        scheduled: &mut Scheduled,
        previous: Option<&Scheduled>,
        history_tokens: usize,
        states: &mut StatePool,
    ) {
        let previous = previous.or(self.checks.to_build_on().map(|window| &window.scheduled));
        let followed = previous.filter(|_| scheduled.first_token == FirstToken::Follows);
        scheduled.message.follows = followed.map(|before| before.index as u32);
        // The stage adds what the window ahead yields to a sequence that follows it.
        let start = if followed.is_some() {
            self.tokens.len() + self.picks().len()
        } else {
            scheduled.positions().start
        };
        let token = |position: usize| {
            let in_flight =
                || previous.map(|before| &before.message.tokens[position - before.positions().start]);
            self.tokens
                .get(position)
                .or_else(|| self.picks().get(position - self.tokens.len()))
                .or_else(in_flight)
        };
        scheduled.message.history =
            (start.saturating_sub(history_tokens)..start).filter_map(token).copied().collect();
        let stage_samples = scheduled.stage_samples && scheduled.message.outputs > 0;
        if stage_samples && (scheduled.needs_masks || !self.sampler.takes_argmax()) {
            let mut params = self.sampler.params().clone();
            let guess = (scheduled.first_token == FirstToken::Guess).then_some(&scheduled.message.tokens[0]);
            let assumed = (self.tokens.len()..start).filter_map(token).chain(guess);
            assumed.for_each(|&token| params.count(token));
            scheduled.message.sampling = Some((&params).into());
        }
        if states.is_recurrent() {
            let read = previous.map_or_else(
                || self.state.clone(),
                |before| before.kept_state(scheduled.positions().start, states),
            );
            let mut take = || states.take().expect("the plan fits the slots");
            let (start, written) = (scheduled.positions().start, take());
            for position in self.checkpoints.within(start..start + scheduled.prefill_tokens()) {
                let slot = take();
                scheduled.message.snapshot_positions.push(position as u32);
                scheduled.message.snapshot_slots.push(slot.index());
                scheduled.snapshot_slots.push(slot);
            }
            let message = &mut scheduled.message;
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
            && next.message.tokens[0] == self.tokens[self.committed_tokens]
    }

    /// Picks this sequence's share out of a finished window and its `logits`.
    pub fn share<'a>(
        &self,
        scheduled: Scheduled,
        finished: &Finished,
        logits: &'a [f32],
        vocab: usize,
    ) -> (Unchecked, Rows<'a>) {
        let (positions, first_row) = (scheduled.rows(), scheduled.first_row);
        let chosen = scheduled.chosen(finished);
        let accepted = scheduled.message.accepted(chosen);
        let proposals = finished.proposals.get(scheduled.index).filter(|made| !made.list.is_empty());
        let prediction = proposals.zip(accepted).map(|(made, (answered, counted))| {
            let (position, token) = (scheduled.positions().start + counted - 1, answered[answered.len() - 1]);
            Prediction { position, token, proposals: made.list.clone() }
        });
        let picks = accepted.filter(|_| scheduled.stage_samples).map_or(&[][..], |(answered, _)| answered);
        // No row counts beyond the picks, since a window that went on from them overwrites those positions.
        let tokens = if picks.is_empty() { chosen } else { picks };
        let masked_rows = finished.masked_rows.get(scheduled.index).map_or(0, |&rows| rows as usize);
        let are_final = scheduled.stage_samples && (!scheduled.needs_masks || masked_rows >= tokens.len());
        let has_logits = scheduled.message.logits && (!are_final || self.sampler.logprobs.is_some());
        let scored = self.tokens.get(positions.start + 1..self.prompt_tokens.min(positions.end + 1));
        let rows = Rows {
            position: positions.start,
            tokens: tokens.to_vec(),
            logits: if has_logits { &logits[first_row * vocab..][..tokens.len() * vocab] } else { &[] }
                .into(),
            scored: scored.unwrap_or_default().to_vec(),
            drafts: scheduled.message.tokens[1..][..scheduled.drafts()].to_vec(),
            are_final,
        };
        (Unchecked { scheduled, prediction, picks: picks.to_vec() }, rows)
    }

    /// Adds the outputs of the next rows to the answer. The sampler has seen them.
    pub fn append(&mut self, outputs: &[Output]) {
        let token = |output: &Output| if let &Output::Token { id, .. } = output { Some(id) } else { None };
        self.tokens.extend(outputs.iter().filter_map(token));
        self.next_row += outputs.len();
        self.unmasked_end = (self.tokens.len() - 1).saturating_add(self.sampler.free_tokens());
    }

    /// Commits the tokens of `scheduled` before `end`.
    pub fn commit(&mut self, scheduled: &Scheduled, end: usize, states: &StatePool) {
        (self.committed_tokens, self.state) = (end, scheduled.kept_state(end, states));
        self.faults.clear_before(self.committed_tokens);
    }
}

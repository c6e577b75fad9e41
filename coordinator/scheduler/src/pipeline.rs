//! The windows in flight. There are at most two, since a window's parity picks its shared memory.

use std::collections::VecDeque;
use std::ops::Range;

use terrace_ids::{Helper, WindowId};
use terrace_interface::PictureHash;
use terrace_protocol::{Finished, ScheduledSequence};

use crate::sequence::Sequence;
use crate::states::{self, StatePool, StateSlot};
use crate::{Action, RequestId};

/// What a scheduled sequence's first token is. Except in prefill, the tokens after it are drafts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FirstToken {
    /// The next of several known tokens, of a prompt or a replay.
    Prefill,
    /// The request's last token.
    Last,
    /// Whatever the window ahead yields, which the stage fills in, and the drafts with it.
    Follows,
    /// A guess at what the window ahead yields: the drafter's, or the stage's pick that a grammar has yet to check.
    Guess,
}

/// A scheduled sequence: one request's share of a window, with what the scheduler needs to judge its result.
pub(crate) struct Scheduled {
    pub request: RequestId,
    pub first_token: FirstToken,
    pub message: ScheduledSequence,
    /// Its index among the window's sequences, and the number of its first output row among the window's.
    pub index: usize,
    pub first_row: usize,
    /// The state slots that `message` names: the recurrent state that it reads or else its sliding pages, and the
    /// recurrent states that it writes, at its end and on the way.
    pub read_slots: Vec<StateSlot>,
    pub written_slot: Option<StateSlot>,
    pub snapshot_slots: Vec<StateSlot>,
    /// The last stage samples its tokens, and not the coordinator.
    pub stage_samples: bool,
    /// A grammar may ban tokens in its rows, and whether a job has been given the masks to work out.
    pub needs_masks: bool,
    pub has_ordered_masks: bool,
    /// False once its result is not wanted. It stays in the window, whose rows are numbered already.
    pub is_live: bool,
}

impl Scheduled {
    pub fn positions(&self) -> Range<usize> {
        let start = self.message.position as usize;
        start..start + self.message.tokens.len()
    }

    /// The positions that have an output row.
    pub fn rows(&self) -> Range<usize> {
        self.positions().end - self.message.outputs as usize..self.positions().end
    }

    /// The slots of the sliding pages with these numbers, which must be among the message's.
    pub fn sliding_slots(&self, pages: Range<usize>) -> Vec<StateSlot> {
        self.read_slots[pages.start - self.message.first_sliding_page as usize..][..pages.len()].to_vec()
    }

    /// The state before `position` if the window keeps it, and otherwise no slots. Sliding pages are kept after every
    /// token, and a recurrent state at a snapshot, after the last token, or before one of the drafts.
    pub fn kept_state(&self, position: usize, pool: &StatePool) -> states::State {
        if pool.slides() && position > self.positions().start {
            return self.sliding_slots(pool.sliding_pages(position..position));
        }
        if let Some(index) = self.message.snapshot_positions.iter().position(|&at| at as usize == position) {
            return vec![self.snapshot_slots[index].clone()];
        }
        let accepted = self.drafts().checked_sub(self.positions().end - position);
        Vec::from_iter(
            self.written_slot.as_ref().zip(accepted).map(|(slot, drafts)| slot.after(drafts as u32)),
        )
    }

    pub fn prefill_tokens(&self) -> usize {
        if self.first_token == FirstToken::Prefill { self.message.tokens.len() } else { 0 }
    }

    pub fn drafts(&self) -> usize {
        self.message.drafts as usize
    }

    /// The tokens that the stage chose from its output rows.
    pub fn chosen<'a>(&self, finished: &'a Finished) -> &'a [u32] {
        &finished.tokens[self.first_row..][..self.rows().len()]
    }

    /// The drafts that those tokens refute.
    pub fn rejected_drafts(&self, finished: &Finished) -> usize {
        let accepted = self.message.accepted(self.chosen(finished));
        accepted.map_or(0, |(_, counted)| self.drafts().min(self.message.tokens.len() - counted))
    }
}

#[derive(PartialEq, Eq)]
pub(crate) enum State {
    Running,
    /// The window's stage has been told to give it up, and has not yet answered.
    Aborting,
    /// The window has left its stage, and these helpers may still be at work on it.
    Held(Vec<Helper>),
}

/// What a window encodes that has a picture in place of sequences.
#[derive(Clone, Copy)]
pub(crate) struct PictureWindow {
    /// The oldest request that waits for it.
    pub request: RequestId,
    pub hash: PictureHash,
    pub tokens: usize,
}

pub(crate) struct InFlightWindow {
    pub id: WindowId,
    /// The stage that has the window now.
    pub stage: usize,
    pub state: State,
    pub sequences: Vec<Scheduled>,
    pub picture: Option<PictureWindow>,
    /// Its tokens before sequences that follow were filled in. Its workspace is for that many.
    pub planned_tokens: usize,
    /// It was started before the verdict on the other window.
    pub is_ahead: bool,
    /// The window's present stage may give work to the peer.
    pub uses_peer: bool,
    /// When the first stage began it, and the stages' time on it so far.
    pub started_ns: u64,
    pub busy_ns: u64,
    /// The cpu-worker was awake for it, on any stage so far.
    pub woke_cpu: bool,
}

pub(crate) fn token_count(sequences: &[Scheduled]) -> usize {
    sequences.iter().map(|scheduled| scheduled.message.tokens.len()).sum()
}

impl InFlightWindow {
    pub fn live_sequences(&self) -> impl Iterator<Item = &Scheduled> {
        self.sequences.iter().filter(|scheduled| scheduled.is_live)
    }

    pub fn tokens(&self) -> usize {
        token_count(&self.sequences)
    }

    pub fn prefill_tokens(&self) -> usize {
        self.sequences.iter().map(Scheduled::prefill_tokens).sum()
    }

    fn number_rows(&mut self) {
        self.sequences.iter_mut().enumerate().fold(0, |row, (index, scheduled)| {
            (scheduled.index, scheduled.first_row) = (index, row);
            row + scheduled.message.outputs as usize
        });
    }

    fn abort(&mut self, actions: &mut VecDeque<Action>) {
        self.sequences.iter_mut().for_each(|scheduled| scheduled.is_live = false);
        if self.state == State::Running {
            self.state = State::Aborting;
            actions.push_back(Action::Abort { stage: self.stage, window: self.id });
        }
    }
}

#[derive(Default)]
pub(crate) struct Pipeline {
    /// Oldest first.
    pub windows: Vec<InFlightWindow>,
    last_id: u64,
}

impl Pipeline {
    pub fn has_room(&self) -> bool {
        self.windows.len() < 2
    }

    pub fn live_sequences(&self) -> impl Iterator<Item = &Scheduled> {
        self.windows.iter().flat_map(InFlightWindow::live_sequences)
    }

    /// A request's newest scheduled sequence that is still wanted.
    pub fn newest(&self, request: RequestId) -> Option<&Scheduled> {
        self.live_sequences().filter(|scheduled| scheduled.request == request).last()
    }

    /// The first of a sequence's positions that is in no window yet.
    pub fn next_position(&self, sequence: &Sequence) -> usize {
        self.newest(sequence.id).map_or(sequence.finished_tokens(), |scheduled| scheduled.positions().end)
    }

    pub fn picture(&self) -> Option<PictureWindow> {
        self.windows.iter().find_map(|window| window.picture)
    }

    /// A request's oldest scheduled sequence that is still wanted, with its window.
    pub fn oldest(&mut self, request: RequestId) -> Option<(WindowId, &mut Scheduled)> {
        self.windows.iter_mut().find_map(|window| {
            let own = window
                .sequences
                .iter_mut()
                .find(|scheduled| scheduled.is_live && scheduled.request == request);
            Some((window.id, own?))
        })
    }

    /// Every window before this one has retired.
    pub fn oldest_id(&self) -> WindowId {
        self.windows.first().map_or(WindowId(self.last_id + 1), |window| window.id)
    }

    /// Makes a window of `sequences`, under the next id whose parity is free, and returns its index.
    pub fn start(&mut self, sequences: Vec<Scheduled>) -> usize {
        self.last_id += 1;
        self.last_id += u64::from(self.windows.iter().any(|window| window.id.0 % 2 == self.last_id % 2));
        let is_ahead = self.live_sequences().next().is_some();
        let mut window = InFlightWindow {
            id: WindowId(self.last_id),
            stage: 0,
            state: State::Running,
            planned_tokens: token_count(&sequences),
            sequences,
            picture: None,
            is_ahead,
            uses_peer: false,
            started_ns: 0,
            busy_ns: 0,
            woke_cpu: false,
        };
        window.number_rows();
        self.windows.push(window);
        self.windows.len() - 1
    }

    /// Fills in the sequences that follow the window at `index`, as the stage does. If it cannot, the stage aborts them.
    pub fn follow(&mut self, index: usize, finished: &Finished, history_tokens: usize) {
        let [before, next] = &mut self.windows[index..] else { return };
        for Scheduled { message, .. } in &mut next.sequences {
            message.follow(
                before.sequences.iter().map(|scheduled| &scheduled.message),
                finished,
                history_tokens,
            );
        }
        next.number_rows();
    }

    /// Drops a request from the windows in flight, and aborts a window that has no other request.
    pub fn disown(&mut self, request: RequestId, actions: &mut VecDeque<Action>) {
        for window in &mut self.windows {
            window
                .sequences
                .iter_mut()
                .for_each(|scheduled| scheduled.is_live &= scheduled.request != request);
            if window.live_sequences().next().is_none()
                && window.picture.is_none_or(|own| own.request == request)
            {
                window.abort(actions);
            }
        }
    }

    /// Gives up the window at `index` and the one behind it, which may build on it.
    pub fn abort_from(&mut self, index: usize, actions: &mut VecDeque<Action>) {
        self.windows[index..].iter_mut().for_each(|window| window.abort(actions));
    }

    /// Notes that `helper` has let go of the windows that `which` picks.
    pub fn release(&mut self, helper: Helper, which: impl Fn(&InFlightWindow) -> bool) {
        for window in self.windows.iter_mut().filter(|window| which(window)) {
            if let State::Held(helpers) = &mut window.state {
                helpers.retain(|&holder| holder != helper);
            }
        }
    }

    /// Takes out a window that no stage or helper has any more.
    pub fn pop_retired(&mut self) -> Option<InFlightWindow> {
        let index = self.windows.iter().position(|window| window.state == State::Held(Vec::new()))?;
        Some(self.windows.remove(index))
    }
}

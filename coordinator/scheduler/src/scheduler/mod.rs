//! The scheduler's entry points, and the first half of a window's life: planning and dispatch.

mod grammars;
mod pictures;
mod recovery;
mod verdict;
mod workers;

use std::collections::VecDeque;

use pictures::NextPicture;
use terrace_ids::{PAGE_TOKENS, STATE_DRAFTS, WorkerId};
use terrace_interface::{Error, Finish, Limits, Output, Request, Status};
use terrace_protocol::Window;
use terrace_residency::Residency;
use workers::{Presence, Worker};

use crate::loans::Loans;
use crate::meter::Meter;
use crate::pipeline::{Pipeline, Scheduled, token_count};
use crate::plan::Planner;
use crate::requests::{Requests, Room};
use crate::sequence::Sequence;
use crate::{Action, Event, Prediction, RequestId, Settings};

pub struct Scheduler {
    settings: Settings,
    residency: Residency,
    requests: Requests,
    loans: Loans,
    planner: Planner,
    pipeline: Pipeline,
    next_picture: Option<NextPicture>,
    meter: Meter,
    /// By `WorkerId::index`.
    workers: Vec<Worker>,
    actions: VecDeque<Action>,
    /// The time of the latest event.
    now_ns: u64,
    last_request: u64,
    pauses: u32,
    /// Why new requests are refused.
    refusal: Option<Error>,
    /// `Residency::swaps` at the last record.
    recorded_swaps: u64,
    /// The accepted drafts and the draft layer's predictions since the last record.
    unrecorded_accepted: usize,
    unrecorded_predictions: Vec<Prediction>,
}

impl Scheduler {
    /// No window starts until each stage and the cpu-worker has been reported ready.
    pub fn new(mut settings: Settings, residency: Residency) -> Self {
        if settings.state_slots > 0 && settings.sliding_pages == 0 {
            settings.spec_tokens = settings.spec_tokens.min(1 + STATE_DRAFTS);
        }
        assert!(
            settings.kv_pages * PAGE_TOKENS >= settings.context_tokens,
            "the KV pool must hold a context"
        );
        assert!(
            settings.state_slots == 0 || settings.state_slots >= 2 * settings.parallel,
            "each request needs a state slot to read and one to write"
        );
        assert!(
            settings.sliding_pages == 0
                || settings.state_slots
                    >= Settings::sliding_slots_for(settings.parallel, settings.sliding_pages, 1),
            "each request needs its sliding pages, and a window one more"
        );
        Self {
            residency,
            requests: Requests::new(&settings),
            loans: Loans::new(settings.clone()),
            planner: Planner::new(settings.clone()),
            pipeline: Pipeline::default(),
            next_picture: None,
            meter: Meter::default(),
            workers: vec![Worker::default(); WorkerId::Stage(settings.geometry.stages).index()],
            actions: VecDeque::new(),
            now_ns: 0,
            last_request: 0,
            pauses: 0,
            refusal: None,
            recorded_swaps: 0,
            unrecorded_accepted: 0,
            unrecorded_predictions: Vec::new(),
            settings,
        }
    }

    /// Queues a request, or refuses it at once.
    pub fn submit(&mut self, request: Request) -> Result<RequestId, Error> {
        let Settings { geometry, context_tokens, parallel, queue_limit, .. } = self.settings;
        request.check(Limits { vocab: geometry.vocab, context_tokens })?;
        if request
            .pictures
            .iter()
            .any(|picture| self.settings.picture_workspace(picture.grid.tokens()).is_none())
        {
            return Err(Error::Invalid("the service has no vision tower for a picture of this size".into()));
        }
        if let Some(refusal) = &self.refusal {
            return Err(refusal.clone());
        }
        if self.requests.count() >= parallel.saturating_add(queue_limit) {
            return Err(Error::QueueFull { limit: queue_limit });
        }
        self.last_request += 1;
        let id = RequestId(self.last_request);
        self.requests.embeddings.touch(&request.pictures);
        let sequence = Sequence::new(id, request, context_tokens);
        let has_nothing_to_run = sequence.is_at_limit();
        self.requests.enqueue(sequence);
        if has_nothing_to_run {
            self.end(id, Ok(Finish::Length));
        }
        Ok(id)
    }

    pub fn handle(&mut self, now_ns: u64, event: Event<'_>) {
        self.now_ns = now_ns;
        match event {
            Event::Cancel(id) => {
                self.requests.keep_tail(id);
                self.requests.counts.cancelled += u64::from(self.remove(id).is_some());
            }
            Event::Finished { stage, finished, logits } => self.finished(stage, finished, logits),
            Event::Landed { worker, landed } => self.residency.landed(worker, landed.round),
            Event::Parked { stage, parked } => {
                if let Some(slot) = self.requests.parked(stage, parked) {
                    self.loans.state_parked(slot, &mut self.requests, &self.residency);
                }
            }
            Event::Ready { worker } => self.ready(worker),
            Event::Lost(worker) => self.lost(worker),
            Event::Reaped { worker, by_itself } => self.reaped(worker, by_itself),
            Event::Released { stage, window, helper } => {
                self.pipeline.release(helper, |in_flight| (in_flight.stage, in_flight.id) == (stage, window));
            }
            Event::Sampled(sampled) => self.sampled(sampled),
            Event::Decoded(pixels) => self.decoded(pixels),
            Event::Pause => self.pauses += 1,
            Event::Resume => self.pauses = self.pauses.saturating_sub(1),
            Event::Drain => {
                self.refusal.get_or_insert(Error::Unavailable("the service is stopping".into()));
            }
            Event::GiveUp(error) => {
                self.requests.ids().into_iter().for_each(|id| self.end(id, Err(error.clone())));
                self.refusal = Some(error);
            }
        }
        self.retire();
    }

    /// Call this until it gives `None`, after every event and request or after a batch of them.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.send_rounds();
        if self.actions.is_empty() {
            let sequences = self.plan();
            if !sequences.is_empty() {
                self.dispatch(sequences);
            }
            self.hand_out_jobs();
        }
        self.drop_unwanted_picture();
        let has_lent = self.settle_loans(0);
        self.send_rounds();
        // A restore writes to pages and a state slot, so it waits for their memory as a window does.
        for park in self.requests.parking.unsent.extract_if(.., |park| has_lent || !park.restores) {
            let stages = 0..self.settings.geometry.stages;
            self.actions.extend(stages.map(|stage| Action::Park { stage, park: park.clone() }));
        }
        self.actions.pop_front()
    }

    /// No request runs or waits.
    pub fn is_idle(&self) -> bool {
        self.requests.count() == 0
    }

    /// No window is in flight, and nothing is on its way to or from parking.
    pub fn is_at_edge(&self) -> bool {
        self.pipeline.windows.is_empty() && !self.requests.parking.is_busy()
    }

    pub fn residency(&self) -> &Residency {
        &self.residency
    }

    /// Writes the counters: all but the state and the workers.
    pub fn fill_status(&self, status: &mut Status) {
        status.experts = self.meter.experts.clone();
        status.experts.swaps = self.residency.swaps();
        status.windows = self.meter.windows.clone();
        status.timing = self.meter.timing.clone();
        status.requests = self.requests.counts.clone();
        status.requests.running = self.requests.running.len() as u64;
        status.requests.queued = (self.requests.count() - self.requests.running.len()) as u64;
        status.kv = self.requests.pool.usage();
        status.prefills = self.requests.running.values().filter_map(Sequence::prefill_progress).collect();
    }

    fn plan(&mut self) -> Vec<Scheduled> {
        let is_there = |(index, worker): (usize, &Worker)| {
            worker.presence == Presence::Ready || index == WorkerId::Peer.index()
        };
        if self.pauses > 0 || !self.workers.iter().enumerate().all(is_there) || self.is_idle() {
            self.meter.interrupt();
            return Vec::new();
        }
        loop {
            match self.requests.make_room() {
                Room::Enough => break,
                Room::Soon => return Vec::new(),
                Room::Without(id) => self.preempt(id),
            }
        }
        if self.pipeline.windows.is_empty() {
            self.requests.reclaim_state_slots();
        }
        if !self.pipeline.has_room() || self.residency.holds_window() || self.advance_picture() {
            return Vec::new();
        }
        // Whether a pick stands is a matter of timing, which must not show in hit counts that are to be repeatable.
        let builds_on_picks = !self.residency.wait_for_copies();
        self.planner.plan(self.now_ns, &mut self.requests, &self.pipeline, builds_on_picks)
    }

    /// True if the pages and states in use may be written, and the workspace for a new window of `tokens`.
    fn settle_loans(&mut self, tokens: usize) -> bool {
        self.loans.borrow_for_picture(self.borrowing_picture());
        self.loans.settle(tokens, &self.requests, &self.pipeline, &mut self.residency)
    }

    /// Starts a window, unless experts are still in the memory that it borrows. Then it is planned again later.
    fn dispatch(&mut self, mut sequences: Vec<Scheduled>) {
        for scheduled in &mut sequences {
            let (sequence, newest) =
                (&self.requests.running[&scheduled.request], self.pipeline.newest(scheduled.request));
            self.requests.embeddings.fill_in(sequence, &mut scheduled.message);
            sequence.link(scheduled, newest, self.settings.history_tokens, &mut self.requests.states);
        }
        if !self.settle_loans(token_count(&sequences)) {
            return;
        }
        let index = self.pipeline.start(sequences);
        let in_flight = &self.pipeline.windows[index];
        for scheduled in &in_flight.sequences {
            self.requests
                .running
                .entry(scheduled.request)
                .and_modify(|sequence| sequence.last_window = in_flight.id);
        }
        self.meter.windows.pipelined += u64::from(in_flight.is_ahead && self.settings.is_pipelined());
        self.residency.dispatched(in_flight.id);
        self.send_window(index);
    }

    /// Sends a window to the stage that it has reached.
    fn send_window(&mut self, index: usize) {
        // A stage must have the copies that a window may wait for before it has the window.
        self.send_rounds();
        let in_flight = &mut self.pipeline.windows[index];
        let stage = in_flight.stage;
        in_flight.uses_peer = self.residency.use_peer();
        let window = Window {
            id: in_flight.id.0,
            sequences: in_flight.sequences.iter().map(|scheduled| scheduled.message.clone()).collect(),
            table: self.residency.take_table(stage),
            use_peer: in_flight.uses_peer,
            pull_share: self.settings.pull_shares.get(stage).copied().flatten(),
            wait_for_copies: self.residency.wait_for_copies(),
            is_awaited: self.settings.may_poll
                && self.meter.cpu_rests
                && !in_flight.is_ahead
                && in_flight.prefill_tokens() == 0,
            workspace: self.settings.workspace(stage, in_flight.planned_tokens),
            picture: None,
        };
        self.actions.push_back(Action::Window { stage, window });
    }

    fn send_rounds(&mut self) {
        let rounds = std::iter::from_fn(|| self.residency.poll_round());
        self.actions.extend(rounds.map(|(worker, round)| Action::Round { worker, round }));
    }

    /// Retires the aborted windows that every worker has let go of, so that fences pass and pages come free.
    fn retire(&mut self) {
        while let Some(in_flight) = self.pipeline.pop_retired() {
            self.residency.retired(in_flight.id);
        }
        self.requests.pool.retire(self.pipeline.oldest_id());
    }

    fn preempt(&mut self, id: RequestId) {
        self.pipeline.disown(id, &mut self.actions);
        self.requests.preempt(id);
        self.retire();
    }

    fn remove(&mut self, id: RequestId) -> Option<Sequence> {
        self.pipeline.disown(id, &mut self.actions);
        self.planner.forget(id);
        self.requests.remove(id)
    }

    /// Sends a request's last output.
    fn end(&mut self, id: RequestId, result: Result<Finish, Error>) {
        if result.is_ok() {
            self.requests.keep_tail(id);
        }
        self.remove(id);
        let counts = &mut self.requests.counts;
        *(if result.is_ok() { &mut counts.finished } else { &mut counts.failed }) += 1;
        let output = result.map_or_else(Output::Failed, |reason| Output::Finished { reason });
        self.actions.push_back(Action::Output { request: id, output });
    }
}

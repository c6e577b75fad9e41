//! Connects the scheduler to the world: its actions become commands to workers, writes to the board, and outputs.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;

use terrace_board::{Board, now_ns};
use terrace_ids::{Helper, WindowId, WorkerId};
use terrace_interface::{Error, Output, Outputs, Request, Status};
use terrace_model::Spec;
use terrace_protocol::{Finished, Parked, command, event};
use terrace_residency::Residency;
use terrace_scheduler::{Action, Event, RequestId, Scheduler, WindowRecord};
use terrace_supervisor::policy::Cause;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use super::message::{Inbox, Message};
use super::workers::{Process, Workers};
use crate::Settings;
use crate::machine::available_ram_bytes;
use crate::plan::{Layout, MemoryPlan, ParkingPlan};

/// With less RAM than this available, nothing is parked: the kernel might kill a process to find it.
const PARKING_HEADROOM_BYTES: u64 = 512 << 20;

struct Client {
    outputs: mpsc::UnboundedSender<Output>,
    /// The task that waits for the client to leave.
    watcher: AbortHandle,
}

impl Drop for Client {
    fn drop(&mut self) {
        self.watcher.abort();
    }
}

pub struct Serving {
    scheduler: Scheduler,
    board: Arc<Board>,
    clients: HashMap<RequestId, Client>,
    /// Aborted windows that a helper may still be computing: the stage, the window and the helper.
    unreleased: Vec<(usize, WindowId, Helper)>,
    /// Outputs, records and parking jobs. They are held back until the next window has been sent.
    deliveries: VecDeque<Action>,
    inbox: Inbox,
    fault_on_token: Option<u32>,
    dump_embeddings: Option<PathBuf>,
}

/// What the event loop must know of a delivery.
#[allow(clippy::large_enum_variant, reason = "it is never stored")]
pub enum Delivery {
    /// `is_fault` if the output failed a request for a fault of its own.
    Output {
        is_fault: bool,
    },
    Record(WindowRecord),
}

/// What the flags and the memory plan come to for the scheduler.
pub fn scheduling(
    settings: &Settings,
    spec: &Spec,
    layout: &Layout,
    parking: ParkingPlan,
    plan: &MemoryPlan,
) -> terrace_scheduler::Settings {
    terrace_scheduler::Settings {
        resident_pages: layout.resident_pages,
        pools: plan.pools.iter().map(|pool| pool.layout.clone()).collect(),
        chunk_tokens: plan.chunk_tokens.clone(),
        state_slots: layout.state_slots,
        sliding_pages: spec.program.tables.sliding_pages(),
        parked_pages: parking.pages,
        parked_states: parking.state_slots,
        history_tokens: spec.history_tokens,
        has_draft_layer: spec.program.has_draft(),
        parallel: settings.parallel,
        queue_limit: settings.max_queue,
        spec_tokens: settings.spec,
        spec_min_p: settings.spec_min_p,
        pipeline_windows: settings.pipeline_windows,
        pipeline_theta: settings.pipeline_theta,
        wrong_guess_every: settings.test.wrong_guess_every.unwrap_or(0),
        pull_shares: layout.pull_shares.clone(),
        may_poll: layout
            .parts
            .values()
            .filter(|part| !part.layers.is_empty())
            .all(|stage| stage.device.card.is_some() && !stage.shares_hardware),
        ..terrace_scheduler::Settings::new(layout.geometry, layout.context_tokens, layout.kv_pages)
    }
}

impl Serving {
    pub fn new(settings: &Settings, scheduler: Scheduler, board: Arc<Board>, inbox: Inbox) -> Self {
        Self {
            scheduler,
            board,
            clients: HashMap::new(),
            unreleased: Vec::new(),
            deliveries: VecDeque::new(),
            inbox,
            fault_on_token: settings.test.fault_on_token,
            dump_embeddings: settings.test.dump_embeddings.clone(),
        }
    }

    pub fn submit(&mut self, request: Request) -> Result<Outputs, Error> {
        let id = self.scheduler.submit(request)?;
        let (outputs, receiver) = mpsc::unbounded_channel();
        let (watched, inbox) = (outputs.clone(), self.inbox.clone());
        let watcher = tokio::spawn(async move {
            watched.closed().await;
            let _ = inbox.send(Message::Cancel(id));
        });
        self.clients.insert(id, Client { outputs, watcher: watcher.abort_handle() });
        Ok(receiver)
    }

    pub fn cancel(&mut self, request: RequestId) {
        if self.clients.remove(&request).is_some() {
            self.handle(Event::Cancel(request));
        }
    }

    pub fn handle(&mut self, event: Event<'_>) {
        self.scheduler.handle(now_ns(), event);
    }

    /// Passes a running worker's report on to the scheduler. An error means that the worker is lost.
    pub fn handle_worker(
        &mut self,
        id: WorkerId,
        process: &mut Process,
        event: event::Kind,
    ) -> Result<(), Cause> {
        match (event, id) {
            (event::Kind::Finished(finished), WorkerId::Stage(stage)) => {
                process.finished(finished.window);
                self.finished(stage, finished);
            }
            (event::Kind::Parked(parked), WorkerId::Stage(stage)) => {
                self.handle(Event::Parked { stage, parked })
            }
            (event::Kind::Landed(landed), _) => {
                process.landed(landed.round);
                self.handle(Event::Landed { worker: id, landed });
            }
            (event::Kind::Fault(message), _) => return Err(Cause::Fault(message)),
            _ => return Err(Cause::Fault("it answered as a stage, but is none".into())),
        }
        Ok(())
    }

    fn finished(&mut self, stage: usize, finished: Finished) {
        if let Some(path) = self.dump_embeddings.clone().filter(|_| !finished.embeddings.is_empty()) {
            let rows = finished.embeddings.clone();
            tokio::task::spawn_blocking(move || {
                std::fs::write(&path, rows).inspect_err(|error| tracing::warn!("{}: {error}", path.display()))
            });
        }
        // SAFETY: the scheduler sends no window of this parity until it has handled this one, and then
        // only through `dispatch`, by when the slice is gone.
        let logits = unsafe { self.board.logits(finished.window) };
        let logits = if stage + 1 == self.board.geometry().stages { logits } else { &[] };
        self.scheduler.handle(now_ns(), Event::Finished { stage, finished, logits });
    }

    pub fn reaped(&mut self, worker: WorkerId, by_itself: bool) {
        if let WorkerId::Stage(stage) = worker {
            self.board.close_mailboxes(stage);
        }
        self.unreleased.retain(|(.., helper)| helper.worker() != worker);
        self.handle(Event::Reaped { worker, by_itself });
    }

    /// Fails the requests that are there now. Later ones are taken as usual.
    pub fn fail_all(&mut self, error: &Error) {
        for request in self.clients.keys().copied().collect::<Vec<_>>() {
            self.output(request, Output::Failed(error.clone()));
            self.handle(Event::Cancel(request));
        }
    }

    /// Fails every request, now and from now on.
    pub fn give_up(&mut self, error: Error) {
        self.handle(Event::GiveUp(error));
        while let Some(action) = self.scheduler.poll_action() {
            if let Action::Output { request, output } = action {
                self.output(request, output);
            }
        }
    }

    fn output(&mut self, request: RequestId, output: Output) {
        let is_last = matches!(output, Output::Finished { .. } | Output::Failed(_));
        if let Some(client) = self.clients.get(&request) {
            // If the client has left, its watcher is about to cancel the request.
            let _ = client.outputs.send(output);
        }
        if is_last {
            self.clients.remove(&request);
        }
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.scheduler.poll_action().or_else(|| {
            let is_released =
                |&(stage, WindowId(window), helper): &_| self.board.released(stage, window, helper);
            let (stage, window, helper) =
                self.unreleased.remove(self.unreleased.iter().position(is_released)?);
            self.handle(Event::Released { stage, window, helper });
            self.poll_action()
        })
    }

    pub fn awaits_release(&self) -> bool {
        !self.unreleased.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    pub fn is_at_edge(&self) -> bool {
        self.scheduler.is_at_edge()
    }

    pub fn board(&self) -> &Board {
        &self.board
    }

    pub fn residency(&self) -> &Residency {
        self.scheduler.residency()
    }

    pub fn fill_status(&self, status: &mut Status) {
        self.scheduler.fill_status(status);
    }

    /// Carries out the scheduler's actions on the workers and the board. True if a window was sent.
    pub fn dispatch(&mut self, workers: &mut Workers) -> bool {
        let mut sent_window = false;
        while let Some(action) = self.poll_action() {
            match action {
                Action::Window { stage, window } => {
                    let id = WorkerId::Stage(stage);
                    let holds =
                        |token: &u32| window.sequences.iter().any(|sequence| sequence.tokens.contains(token));
                    if let Some(token) = self.fault_on_token.filter(holds) {
                        workers.answer_for(id, event::Kind::Fault(format!("--fault-on-token {token}")));
                    }
                    workers.send(id, command::Kind::Window(window));
                    sent_window = true;
                }
                Action::Round { worker, round } => workers.send(worker, command::Kind::Round(round)),
                Action::Sample(job) => {
                    let inbox = self.inbox.clone();
                    tokio::task::spawn_blocking(move || drop(inbox.send(Message::Sampled(job.run()))));
                }
                Action::Masks { stage, masks } => {
                    workers.send(WorkerId::Stage(stage), command::Kind::Masks(masks))
                }
                Action::Decode(picture) => {
                    let inbox = self.inbox.clone();
                    tokio::task::spawn_blocking(move || {
                        drop(inbox.send(Message::Decoded(picture.source.pixels())))
                    });
                }
                Action::Abort { stage, window } => self.board.abort(stage, window.0),
                Action::AwaitRelease { stage, window, helper } => {
                    self.unreleased.push((stage, window, helper))
                }
                Action::Output { .. } | Action::Record(_) | Action::Park { .. } => {
                    self.deliveries.push_back(action)
                }
            }
        }
        sent_window
    }

    /// Carries out what `dispatch` has held back. Call it until it gives `None`.
    pub fn deliver_next(&mut self, workers: &mut Workers) -> Option<Delivery> {
        loop {
            match self.deliveries.pop_front()? {
                Action::Output { request, output } => {
                    let fault = if let Output::Failed(Error::Faulted(reason)) = &output {
                        Some(reason)
                    } else {
                        None
                    };
                    let is_fault =
                        fault.inspect(|reason| tracing::warn!("a request failed: {reason}")).is_some();
                    self.output(request, output);
                    return Some(Delivery::Output { is_fault });
                }
                Action::Record(record) => return Some(Delivery::Record(record)),
                Action::Park { stage, park }
                    if park.restores || available_ram_bytes() >= PARKING_HEADROOM_BYTES =>
                {
                    workers.send(WorkerId::Stage(stage), command::Kind::Park(park));
                }
                Action::Park { stage, park } => {
                    workers.answer_for(
                        WorkerId::Stage(stage),
                        event::Kind::Parked(Parked { id: park.id, failed: true }),
                    );
                }
                _ => unreachable!("`dispatch` has carried out all others"),
            }
        }
    }
}

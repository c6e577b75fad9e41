//! A stage: takes windows from the coordinator, and runs its layers on them.

mod forward;
mod input;
mod outbox;
mod parking;
mod placer;
mod streaming;
mod table;
mod trunk;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, TryRecvError};

use anyhow::{Context, Result};
use terrace_model::{Model, Spec};
use terrace_proto::worker::{Finished, LoadRequest, Loaded, ParkingArea, Report, Window};
use terrace_proto::{Board, Events, Helper, LOGIT_BLOCK, Timings, WorkerId, now_ns};
use terrace_sampler::{Row, draw_window};

use self::input::{Input, Limits, embed};
use self::outbox::Outbox;
pub use self::parking::Parking;
use self::placer::Capacity;
use self::streaming::{Sources, Staging, Stream};
use self::table::Table;
use self::trunk::{Sizes, Trunk};
use crate::device::{Address, Bases, Device, Entry, Forward, Kind, Outcome, Pass, Setup, StageRunner};
use crate::slots::EarlierRounds;
use crate::store::Store;
use crate::uploader::Uploader;

/// After a window, the next is polled for this long, since waking a thread takes much of a gap.
const POLL_NS: u64 = 1_000_000;

/// What a stage will allocate, apart from its runner's scratch memory.
pub struct StageNeeds {
    layers: Range<usize>,
    capacity: Capacity,
    staging: Staging,
    trunk: Sizes,
}

impl StageNeeds {
    pub fn new(spec: &Spec, setup: &Setup, request: &LoadRequest) -> Self {
        let layers = request.first_layer as usize..request.end_layer as usize;
        let capacity = Capacity {
            kv_pages: request.kv_pages as usize,
            page_bytes: setup.page_bytes(),
            index_page_bytes: setup.index_page_bytes(),
            state_slots: request.state_slots as usize,
        };
        Self {
            capacity,
            trunk: Trunk::sizes(spec, layers.clone(), capacity),
            staging: Staging::new(&spec.layers[layers.clone()], setup.board.geometry()),
            layers,
        }
    }

    pub fn largest_upload_bytes(&self) -> usize {
        self.trunk.largest_upload_bytes
    }

    pub fn bytes(&self) -> Loaded {
        let (trunk_bytes, kv_bytes) = (self.trunk.weight_bytes as u64, self.trunk.cache_bytes as u64);
        Loaded { trunk_bytes, kv_bytes, scratch_bytes: self.staging.bytes() as u64, free_bytes: 0 }
    }
}

pub struct Stage {
    model: Arc<Model>,
    board: Arc<Board>,
    index: usize,
    polls: bool,
    limits: Limits,
    trunk: Trunk,
    runner: Box<dyn StageRunner>,
    table: Table,
    staging: Staging,
    store: Option<Arc<Store>>,
    bases: Bases,
    embeddings: Vec<f32>,
    side: Vec<f32>,
    /// Of the last window; empty if it was aborted.
    last_tokens: Vec<u32>,
}

/// A window on its way through its passes.
struct Work<'a> {
    window: &'a Window,
    input: Input<'a>,
    streams: bool,
    cpu_is_awake: bool,
    finished: Finished,
    outbox: &'a mut Outbox,
}

impl Stage {
    pub fn load(
        device: &dyn Device,
        uploader: &Uploader,
        model: &Arc<Model>,
        setup: &Setup,
        needs: &StageNeeds,
    ) -> Result<Self> {
        let (StageNeeds { layers, capacity, staging, .. }, experts) = (needs, model.spec().experts);
        // Compiling or loading the kernels takes about as long as uploading.
        let (runner, trunk) = std::thread::scope(|scope| {
            let trunk = scope.spawn(|| Trunk::load(device, uploader, model, layers.clone(), *capacity));
            (device.stage(setup), trunk.join().expect("a panic ends the process"))
        });
        Ok(Self {
            model: Arc::clone(model),
            board: Arc::clone(&setup.board),
            index: setup.stage(),
            polls: !setup.shares_hardware,
            limits: Limits {
                geometry: *setup.board.geometry(),
                capacity: *capacity,
                context_tokens: setup.context_tokens,
            },
            trunk: trunk?,
            runner: runner?,
            table: Table::new(layers.start * experts..layers.end * experts),
            staging: *staging,
            store: None,
            bases: Bases { staging: device.allocate(staging.bytes())?, ..Bases::default() },
            embeddings: Vec::new(),
            side: Vec::new(),
            last_tokens: Vec::new(),
        })
    }

    pub fn prepare(&mut self, store: Arc<Store>, slots: Address) -> Result<()> {
        self.bases = Bases { slots, store: store.base(), ..self.bases };
        self.store = Some(store);
        let mut kinds =
            [Kind::Main].into_iter().chain(self.trunk.draft.iter().flat_map(|_| [Kind::Draft, Kind::Trail]));
        kinds.try_for_each(|kind| self.runner.record(kind, &mut |ops| self.trunk.forward(kind, ops, None)))
    }

    pub fn parking(&self, uploader: Arc<Uploader>, area: ParkingArea) -> Result<Parking> {
        Parking::new(uploader, area, self.trunk.arrays.clone())
    }

    pub fn pull_rate(&mut self) -> Result<f64> {
        let store = self.store.as_ref().context("the stage has no store")?;
        self.runner.pull_rate(store.base(), store.first_piece_bytes() as usize)
    }

    pub fn serve(mut self, windows: &Receiver<(Window, EarlierRounds)>, events: &Events) -> Result<()> {
        let mut outbox = Outbox::new(events.clone());
        loop {
            let queued = windows.try_recv().ok();
            if queued.as_ref().is_none_or(|(window, _)| window.wait_for_copies) {
                outbox.flush();
            }
            let Some((window, rounds)) = queued.or_else(|| self.next_window(windows)) else { return Ok(()) };
            if window.wait_for_copies {
                rounds.await_enqueued();
            }
            let finished = self.run(&window, &mut outbox);
            outbox.flush();
            let finished = finished.with_context(|| format!("window {}", window.id))?;
            self.last_tokens.clone_from(&finished.tokens);
            outbox.hold(finished);
        }
    }

    fn next_window<T>(&self, windows: &Receiver<T>) -> Option<T> {
        let began_ns = now_ns();
        loop {
            match windows.try_recv() {
                Err(TryRecvError::Empty) if self.polls && now_ns() - began_ns < POLL_NS => {
                    std::thread::yield_now()
                }
                Err(TryRecvError::Empty) => return windows.recv().ok(),
                result => return result.ok(),
            }
        }
    }

    fn run(&mut self, window: &Window, outbox: &mut Outbox) -> Result<Finished> {
        let started_ns = now_ns();
        self.table.apply(&window.table)?;
        let input = Input::new(window, &self.limits, &self.last_tokens)?;
        let board = Arc::clone(&self.board);
        let mailboxes: Vec<_> = board.mailboxes(self.index, window.id).collect();
        let timings = |helper: Helper| {
            mailboxes.get(helper as usize).map(|mailbox| mailbox.timings()).unwrap_or_default()
        };
        let before = Helper::ALL.map(timings);

        let mut finished = None;
        if let Some(input) =
            input.filter(|_| mailboxes.iter().all(|mailbox| mailbox.doorbell().arm(window.id)))
        {
            let streams = input.tokens.len() > board.geometry().cpu_tokens;
            let cpu_is_awake = !streams && self.may_need_cpu(window)?;
            let needed = mailboxes.iter().zip([cpu_is_awake, window.use_peer]).filter(|(_, needed)| *needed);
            needed.for_each(|(mailbox, _)| mailbox.open());
            let mut work = Work {
                window,
                input,
                streams,
                cpu_is_awake,
                finished: Finished { window: window.id, ..Finished::default() },
                outbox,
            };
            self.main_pass(&mut work)?;
            if self.trunk.draft.is_some() && !mailboxes[0].doorbell().is_aborted(window.id) {
                self.draft_pass(&mut work)?;
            }
            finished = Some(work.finished);
            mailboxes.iter().for_each(|mailbox| mailbox.close());
        }

        let finished = finished.filter(|_| !mailboxes[0].doorbell().is_aborted(window.id));
        let mut finished =
            finished.unwrap_or(Finished { window: window.id, aborted: true, ..Finished::default() });
        let [cpu, peer] = Helper::ALL.map(|helper| {
            let (now, before) = (timings(helper), before[helper as usize]);
            Timings { busy_ns: now.busy_ns - before.busy_ns, launch_ns: now.launch_ns - before.launch_ns }
        });
        finished.report = Some(Report {
            started_ns,
            finished_ns: now_ns(),
            cpu_busy_ns: cpu.busy_ns,
            peer_busy_ns: peer.busy_ns,
            peer_launch_ns: peer.launch_ns,
            ..finished.report.unwrap_or_default()
        });
        Ok(finished)
    }

    /// The cpu-worker sleeps through windows in which the stage has, or pulls, every expert.
    fn may_need_cpu(&self, window: &Window) -> Result<bool> {
        let store = self.store.as_ref().context("the stage has no store")?;
        let pulls_all = window.pull_share >= 1.0 && store.registered_bytes()? == store.bytes();
        let (in_file, in_ram) = self.table.off_card();
        Ok(in_file > 0 || (in_ram > 0 && !pulls_all))
    }

    fn main_pass(&mut self, work: &mut Work<'_>) -> Result<()> {
        if self.index == 0 {
            embed(&self.model, &work.input.tokens, self.model.spec().streams, &mut self.embeddings)?;
        }
        self.side.clear();
        if self.trunk.main.layers.iter().any(|layer| layer.ngrams.is_some()) {
            work.input.ngram_rows(&self.model, &mut self.side)?;
        }
        self.pass(Kind::Main, work)
    }

    fn draft_pass(&mut self, work: &mut Work<'_>) -> Result<()> {
        let began_ns = now_ns();
        embed(&self.model, &work.input.following_tokens(&work.finished.tokens), 1, &mut self.side)?;
        self.pass(if work.window.skips_guesses { Kind::Trail } else { Kind::Draft }, work)?;
        work.finished.report.get_or_insert_default().draft_ns = now_ns() - began_ns;
        Ok(())
    }

    fn pass(&mut self, kind: Kind, work: &mut Work<'_>) -> Result<()> {
        let (store, spec) = (self.store.as_deref().context("the stage has no store")?, self.model.spec());
        let (part, &mut Work { window, ref input, streams, cpu_is_awake, ref mut outbox, ref mut finished }) =
            (self.trunk.part(kind), work);
        let staging = (self.staging, self.bases.staging);
        let is_aborted =
            &|| self.board.mailbox(self.index, window.id, Helper::Cpu).doorbell().is_aborted(window.id);
        let progress = self.board.vitals(WorkerId::Stage(self.index)).progress;
        let sources = Sources { model: &self.model, store, progress, is_aborted };
        let streams = streams && kind != Kind::Trail;
        let mut stream = streams.then(|| Stream::plan(sources, staging, &self.table, part.layers()));
        let residual = match (kind, self.index.checked_sub(1)) {
            (Kind::Draft | Kind::Trail, _) => &[],
            (Kind::Main, None) => &self.embeddings[..],
            (Kind::Main, Some(previous)) => {
                let values = input.tokens.len() * spec.streams * spec.hidden;
                // SAFETY: the window fits the geometry, and the stage before has finished it and is sent
                // no other window of this parity until we have.
                unsafe { std::slice::from_raw_parts(self.board.residual(previous, window.id), values) }
            }
        };
        let has_landed = |expert: usize, entry: Entry| {
            // Pairs with the store that follows the layer's copies.
            entry.landing(&self.board, self.index, expert / spec.experts).load(Ordering::Acquire)
                >= entry.round
        };
        let pass = Pass {
            window: window.id,
            kind,
            runs: &input.runs,
            residual,
            side: &self.side,
            outputs: if part.head.is_some() && kind != Kind::Trail { &input.outputs } else { &[] },
            table: &self.table.take_changes(stream.as_ref().map_or(&[], Stream::entries), has_landed),
            bases: Bases { pullable_bytes: store.registered_bytes()?, ..self.bases },
            streams,
            cpu_is_awake,
            pull_share: window.pull_share,
            wait_for_copies: window.wait_for_copies,
        };
        let forward: &mut Forward<'_> = &mut |ops| self.trunk.forward(kind, ops, stream.as_mut());
        let outcome = self.runner.run(&pass, forward, &mut || outbox.flush())?;

        let report = finished.report.get_or_insert_default();
        add_counts(report, &outcome.report);
        report.file_reads += stream.map_or(0, |stream| stream.file_reads());
        report.cpu_was_awake = cpu_is_awake;
        match kind {
            Kind::Main if outcome.argmax.is_empty() || is_aborted() => {}
            Kind::Main => finished.tokens = choose_tokens(&self.board, window, &outcome),
            Kind::Draft => {
                (finished.draft_tokens, finished.draft_probabilities) =
                    (outcome.argmax.to_vec(), outcome.probabilities.to_vec())
            }
            Kind::Trail => return Ok(()),
        }
        outbox.add_uses(outcome.uses, part.layers().start * spec.experts..part.layers().end * spec.experts);
        Ok(())
    }
}

/// For the output rows of a main pass that was not aborted.
fn choose_tokens(board: &Board, window: &Window, outcome: &Outcome<'_>) -> Vec<u32> {
    // SAFETY: the device is through with the pass, and only this thread starts another.
    let (logits, vocab) = (unsafe { board.logits(window.id) }, board.geometry().vocab);
    let (mut tokens, blocks) = (outcome.argmax.to_vec(), vocab.div_ceil(LOGIT_BLOCK));
    draw_window(&window.spans, &mut tokens, |row| {
        let scores = &logits[row * vocab..][..vocab];
        outcome
            .maxima
            .map_or_else(|| Row::new(scores), |all| Row::with_maxima(scores, &all[row * blocks..][..blocks]))
    });
    tokens
}

/// Adds a runner's part of a report.
fn add_counts(total: &mut Report, pass: &Report) {
    total.hits += pass.hits;
    total.peer_hits += pass.peer_hits;
    total.misses += pass.misses;
    total.cpu_experts += pass.cpu_experts;
    total.pulled_experts += pass.pulled_experts;
    total.file_reads += pass.file_reads;
    total.cpu_wait_ns += pass.cpu_wait_ns;
    total.peer_wait_ns += pass.peer_wait_ns;
    total.copy_wait_ns += pass.copy_wait_ns;
    total.card_ns += pass.card_ns;
}

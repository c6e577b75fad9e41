//! A stage: takes windows from the coordinator, and runs its layers on them.

mod forward;
mod streaming;
mod table;
mod trunk;

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};

use anyhow::{Context, Result, ensure};
use terrace_model::{Model, Spec};
use terrace_proto::worker::{Finished, KvType, LoadRequest, Loaded, Report, Window, event};
use terrace_proto::{Board, Events, Helper, NO_TOKEN, PAGE_TOKENS, Timings, now_ns};

use self::streaming::{Staging, Stream};
use self::table::Table;
use self::trunk::Trunk;
use crate::device::{Address, Bases, Device, OutputRow, Pass, Run, Setup, StageRunner};
use crate::slots::EarlierRounds;
use crate::store::Store;

/// After a window, the next is polled for this long, since waking a thread takes much of a gap.
const POLL_NS: u64 = 1_000_000;

/// What a stage will allocate, apart from its runner's scratch memory.
pub struct StageNeeds {
    index: usize,
    layers: Range<usize>,
    trunk_bytes: usize,
    kv_pages: usize,
    page_bytes: usize,
    staging: Staging,
}

impl StageNeeds {
    pub fn new(spec: &Spec, setup: &Setup, request: &LoadRequest) -> Self {
        let layers = request.first_layer as usize..request.end_layer as usize;
        let cell_bytes = match setup.kv_type {
            KvType::F16 => 2,
            KvType::F32 => 4,
        };
        Self {
            index: setup.stage(),
            trunk_bytes: Trunk::bytes(spec, layers.clone()),
            kv_pages: request.kv_pages as usize,
            page_bytes: 2 * PAGE_TOKENS * spec.kv_heads * spec.head_size * cell_bytes,
            staging: Staging::new(&spec.layers[layers.clone()], setup.board.geometry()),
            layers,
        }
    }

    pub fn bytes(&self) -> Loaded {
        Loaded {
            trunk_bytes: self.trunk_bytes as u64,
            kv_bytes: (self.layers.len() * self.kv_pages * self.page_bytes) as u64,
            scratch_bytes: self.staging.bytes() as u64,
            free_bytes: 0,
        }
    }
}

pub struct Stage {
    model: Arc<Model>,
    board: Arc<Board>,
    index: usize,
    polls: bool,
    kv_pages: usize,
    context_tokens: usize,
    trunk: Trunk,
    runner: Box<dyn StageRunner>,
    table: Table,
    staging: Staging,
    store: Option<Arc<Store>>,
    bases: Bases,
    embeddings: Vec<f32>,
    /// Of the last window; empty if it was aborted.
    last_argmax: Vec<u32>,
}

impl Stage {
    pub fn load(device: &dyn Device, model: &Arc<Model>, setup: &Setup, needs: &StageNeeds) -> Result<Self> {
        // Compiling or loading the kernels takes about as long as uploading.
        let (runner, trunk) = std::thread::scope(|scope| {
            let trunk = scope.spawn(|| {
                Trunk::load(device, model, needs.layers.clone(), needs.kv_pages * needs.page_bytes)
            });
            (device.stage(setup), trunk.join().expect("a panic ends the process"))
        });
        Ok(Self {
            model: Arc::clone(model),
            board: Arc::clone(&setup.board),
            index: needs.index,
            polls: !setup.shares_hardware,
            kv_pages: needs.kv_pages,
            context_tokens: setup.context_tokens,
            trunk: trunk?,
            runner: runner?,
            table: Table::new(
                needs.layers.start * model.spec().experts..needs.layers.end * model.spec().experts,
            ),
            staging: needs.staging,
            store: None,
            bases: Bases { staging: device.allocate(needs.staging.bytes())?, ..Bases::default() },
            embeddings: Vec::new(),
            last_argmax: Vec::new(),
        })
    }

    pub fn prepare(&mut self, store: Arc<Store>, slots: Address) -> Result<()> {
        self.bases = Bases { slots, store: store.base(), ..self.bases };
        self.store = Some(store);
        self.runner.record(&mut |ops| self.trunk.forward(ops, None))
    }

    pub fn pull_rate(&mut self) -> Result<f64> {
        let store = self.store.as_ref().context("the stage has no store")?;
        self.runner.pull_rate(store.base(), store.first_piece_bytes() as usize)
    }

    pub fn serve(mut self, windows: &Receiver<(Window, EarlierRounds)>, events: &Events) -> Result<()> {
        while let Some((window, rounds)) = self.next_window(windows) {
            if window.wait_for_copies {
                rounds.await_enqueued();
            }
            let finished = self.run(&window).with_context(|| format!("window {}", window.id))?;
            self.last_argmax.clone_from(&finished.argmax);
            events.send(event::Kind::Finished(finished));
        }
        Ok(())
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

    fn run(&mut self, window: &Window) -> Result<Finished> {
        let started_ns = now_ns();
        self.table.apply(&window.table)?;
        let (runs, outputs) = self.check(window)?;
        let board = Arc::clone(&self.board);
        let mailboxes: Vec<_> = board.mailboxes(self.index, window.id).collect();
        let timings = |helper: Helper| {
            mailboxes.get(helper as usize).map(|mailbox| mailbox.timings()).unwrap_or_default()
        };
        let before = Helper::ALL.map(timings);

        let mut finished = None;
        if mailboxes.iter().all(|mailbox| mailbox.doorbell().arm(window.id)) && self.embed(window)? {
            let tokens: usize = runs.iter().map(|run| run.tokens).sum();
            let streams = tokens > board.geometry().cpu_tokens;
            let needs_cpu = !streams && self.may_need_cpu(window)?;
            let needed = mailboxes.iter().zip([needs_cpu, window.use_peer]).filter(|(_, needed)| *needed);
            needed.for_each(|(mailbox, _)| mailbox.open());
            finished = Some(self.pass(window, (&runs, &outputs), streams, needs_cpu)?);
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

    /// Everything that a kernel would index by.
    fn check<'a>(&self, window: &'a Window) -> Result<(Vec<Run<'a>>, Vec<OutputRow>)> {
        let (mut runs, mut outputs, mut tokens) = (Vec::new(), Vec::new(), 0);
        for span in &window.spans {
            let (position, count) = (span.position as usize, span.tokens.len());
            let pages = span
                .pages
                .get(..(position + count).div_ceil(PAGE_TOKENS))
                .context("a span has too few pages")?;
            ensure!(
                count > 0 && span.outputs as usize <= count,
                "a span has {count} tokens and {} outputs",
                span.outputs
            );
            ensure!(position + count <= self.context_tokens, "a span ends past the context");
            ensure!(
                pages.iter().all(|&page| (page as usize) < self.kv_pages),
                "a page lies outside the KV cache"
            );
            runs.push(Run { position, tokens: count, pages });
            tokens += count;
            outputs.extend(
                (tokens - span.outputs as usize..tokens)
                    .map(|token| OutputRow { token, logits: span.logits }),
            );
        }
        let geometry = self.board.geometry();
        ensure!(
            (1..=geometry.window_tokens).contains(&tokens)
                && outputs.len().max(runs.len() - 1) <= geometry.output_rows,
            "{} spans with {tokens} tokens and {} outputs do not fit a window",
            runs.len(),
            outputs.len()
        );
        if self.index + 1 < geometry.stages {
            outputs.clear();
        }
        Ok((runs, outputs))
    }

    /// The first stage looks its tokens up. False if one follows a window that gave none.
    fn embed(&mut self, window: &Window) -> Result<bool> {
        self.embeddings.clear();
        for span in window.spans.iter().filter(|_| self.index == 0) {
            let first = match span.follows_row.map(|row| self.last_argmax.get(row as usize)) {
                None => span.tokens[0],
                Some(None | Some(&NO_TOKEN)) => return Ok(false),
                Some(Some(&token)) => token,
            };
            for &token in [first].iter().chain(&span.tokens[1..]) {
                let start = self.embeddings.len();
                self.embeddings.resize(start + self.model.spec().hidden, 0.0);
                self.model.embed(token, &mut self.embeddings[start..])?;
            }
        }
        Ok(true)
    }

    fn pass(
        &mut self,
        window: &Window,
        (runs, outputs): (&[Run<'_>], &[OutputRow]),
        streams: bool,
        cpu_is_awake: bool,
    ) -> Result<Finished> {
        let (store, spec) = (self.store.as_deref().context("the stage has no store")?, self.model.spec());
        let layers = self.trunk.layers();
        let mut stream = streams.then(|| {
            Stream::plan(&self.model, store, (self.staging, self.bases.staging), &self.table, layers.clone())
        });
        let residual = match self.index.checked_sub(1) {
            None => &self.embeddings[..],
            Some(previous) => {
                let values = runs.iter().map(|run| run.tokens * spec.hidden).sum();
                // SAFETY: the window fits the geometry, and the stage before has finished it and is sent
                // no other window of this parity until we have.
                unsafe { std::slice::from_raw_parts(self.board.residual(previous, window.id), values) }
            }
        };
        let pass = Pass {
            window: window.id,
            runs,
            residual,
            outputs,
            table: &self.table.take_changes(stream.as_ref().map_or(&[], Stream::entries)),
            bases: Bases { pullable_bytes: store.registered_bytes()?, ..self.bases },
            streams,
            cpu_is_awake,
            pull_share: window.pull_share,
            wait_for_copies: window.wait_for_copies,
        };
        let outcome = self.runner.run(&pass, &mut |ops| self.trunk.forward(ops, stream.as_mut()))?;

        let own = layers.start * spec.experts..layers.end * spec.experts;
        let uses = (own.start as u32..).zip(outcome.uses[own].iter().copied());
        let (used_experts, use_counts) = uses.filter(|&(_, count)| count > 0).unzip();
        let file_reads = outcome.report.file_reads + stream.map_or(0, |stream| stream.file_reads());
        let report = Some(Report { file_reads, ..outcome.report });
        Ok(Finished {
            window: window.id,
            aborted: false,
            argmax: outcome.argmax.to_vec(),
            used_experts,
            use_counts,
            report,
        })
    }
}

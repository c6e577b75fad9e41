//! A window's passes: what the runner is given, and what is kept of its outcome.

use anyhow::{Context, Result};
use terrace_board::Board;
use terrace_device::{
    Costs, Counters, CpuHelp, ExpertMemory, Outcome, Pass, Prefetching, StagedExperts, Staging, StagingArea,
};
use terrace_ids::{Helper, Place, SMALL_WINDOW_TOKENS};
use terrace_program::PassKind;
use terrace_program::passes::banks_of;
use terrace_program::steps::InputSource;
use terrace_protocol::{Finished, Proposal, Report, SequenceMasks, Window, sample_window};
use terrace_sampler::{LOGIT_BLOCK, Row};

use super::input::{Input, embed};
use super::outbox::Outbox;
use super::pictures;
use super::staging::StoreOrFile;
use super::state::Stage;

/// A window on its way through its passes.
pub struct Work<'a> {
    pub window: &'a Window,
    pub input: Input<'a>,
    pub cpu_is_awake: bool,
    /// The exchanges with the helpers in the passes so far.
    pub exchanges: usize,
    pub finished: Finished,
    /// From the last draft pass, for each of its output rows.
    pub proposed: Vec<Proposal>,
    pub outbox: &'a mut Outbox,
}

impl Stage {
    pub(super) fn main_pass(&mut self, work: &mut Work<'_>) -> Result<()> {
        let (tokens, board) = (&work.input.tokens, &self.setup.board);
        let rows = self.runner.input(InputSource::Residual, tokens.len() * board.geometry().residual_width);
        if let Some(previous) = self.setup.stage().checked_sub(1) {
            // SAFETY: the stage before has finished the window, and is sent no other of this parity until we have.
            let handed_over = unsafe { &*board.residual(previous, work.window.id) };
            rows.copy_from_slice(&handed_over[..rows.len()]);
        } else {
            let given = pictures::embeddings(&work.window.sequences, self.model.spec().hidden)?;
            embed(&self.model, tokens, &given, rows)?;
        }
        if self.ngram_width > 0 {
            let rows = self.runner.input(InputSource::NgramRows, tokens.len() * self.ngram_width);
            work.input.ngram_rows(&self.model, self.ngram_width, rows)?;
        }
        let only_stores = tokens.len() > SMALL_WINDOW_TOKENS
            && work.input.batch.outputs.is_empty()
            && self.program.steps(PassKind::KvOnly).is_some();
        self.pass(if only_stores { PassKind::KvOnly } else { PassKind::Main }, work)
    }

    /// What a main pass prefetches, if it is to forecast its misses.
    fn forecast(&self, work: &Work<'_>, area: StagingArea) -> Result<Option<Prefetching>> {
        let (store, tokens) = (self.store()?, work.input.tokens.len());
        // A large window's loads have the staging buffers.
        let may_prefetch = self.signals_in_stream
            && tokens <= self.setup.sizes.geometry.small_tokens
            && work.window.pull_share != Some(0.0)
            && store.registered().bytes() == store.bytes();
        let most = if may_prefetch { area.most_prefetches() } else { 0 };
        let prefetching = self.rates.prefetching(most, work.cpu_is_awake, !self.setup.shares_hardware);
        let forecasts = self.table.off_card().1 > 0
            && (work.cpu_is_awake || prefetching.most > 0)
            && self.setup.may_forecast(tokens)
            && self.program.steps(PassKind::Forecasting).is_some();
        Ok(forecasts.then_some(prefetching))
    }

    /// Runs `work`'s batch, on the rows that the runner was given.
    pub(super) fn pass(&mut self, kind: PassKind, work: &mut Work<'_>) -> Result<()> {
        let (board, stage, window) = (&*self.setup.board, self.setup.stage(), work.window);
        let store = self.store.as_deref().context("the stage has no store")?;
        let banks = &self.program.tables.banks[banks_of(self.program.steps(kind).unwrap_or_default())];
        let mailbox = board.mailbox(stage, window.id, Helper::Cpu);
        let (is_aborted, busy_ns) =
            (&|| mailbox.doorbell().is_aborted(window.id), &|| mailbox.timings().busy_ns);
        let source = StoreOrFile {
            model: &self.model,
            store,
            progress: board.vitals(self.setup.worker).progress,
            is_aborted,
        };
        let (geometry, tokens) = (board.geometry(), work.input.batch.tokens());
        let (area, memory, scratch) = self.memory_for(window, tokens)?;
        let (staging, experts) = (
            Staging { area, memory, source: &source },
            ExpertMemory { slots: self.pool, store: store.registered() },
        );
        let costs = window.pull_share.map_or(self.rates.small_costs(), Costs::of_share);
        let forecast = if kind == PassKind::Main { self.forecast(work, area)? } else { None };
        // The rates decide only what becomes of misses.
        let has_misses = self.table.off_card() != (0, 0);
        let (changes, busy_ns_before) = (self.table.take_changes(), busy_ns());
        let place = |expert| Place::from_word(self.table.entry(expert).now);
        let cpu = CpuHelp {
            most_pairs: if work.cpu_is_awake { geometry.cpu_pairs } else { 0 },
            // A share that suits decoding would leave the CPU far too much of a long prompt.
            fixed_share: window.pull_share.filter(|&share| scratch.is_none() || share == 1.0),
            busy_ns,
            is_aborted,
        };
        let mut staged = (tokens > geometry.small_tokens).then(|| {
            StagedExperts::new(staging, cpu, &mut self.rates, &place, tokens * geometry.experts_used)
        });

        let pass = Pass {
            window: window.id,
            kind: forecast.map_or(kind, |_| PassKind::Forecasting),
            first_exchange: work.exchanges,
            batch: &work.input.batch,
            table: &changes,
            experts,
            scratch,
            staging,
            costs,
            prefetching: forecast.unwrap_or_default(),
            wait_for_copies: window.wait_for_copies,
            times_exchanges: has_misses,
        };
        // SAFETY: `Input::new` checked the batch, `Table::apply` the places, and `Stage::run` armed the mailboxes. The
        // coordinator's fences keep copies and parking off the places, pages, states and workspace of a window in flight.
        let outcome = unsafe { self.runner.run(&pass, staged.as_mut(), &mut || work.outbox.flush())? };
        work.exchanges += banks.len();

        let finished = &mut work.finished;
        let report = finished.report.get_or_insert_default();
        add_counters(report, &outcome.counters);
        match staged.map(|staged| staged.file_reads) {
            Some(file_reads) => report.file_reads += file_reads,
            None if !kind.is_main() || !has_misses || is_aborted() => {}
            None => {
                let cpu_busy_ns = work.cpu_is_awake.then(|| busy_ns() - busy_ns_before);
                self.rates.observe_small(&outcome.counters, banks.len(), cpu_busy_ns);
            }
        }
        report.cpu_was_awake = work.cpu_is_awake;
        if !kind.is_main() {
            let proposal = |(&token, &confidence)| Proposal { token, confidence };
            work.proposed = outcome.argmax.iter().zip(outcome.probabilities).map(proposal).collect();
        } else if !outcome.argmax.is_empty() && !is_aborted() {
            let mut masks = self.masks.lock().expect("a panic ends the process");
            choose_tokens(board, window, &mut masks, &outcome, finished);
        }
        for experts in banks.iter().map(|bank| bank.expert_numbers()) {
            work.outbox.add_uses(experts.start, &outcome.uses[experts]);
        }
        Ok(())
    }
}

/// Sets the token of each output row of a main pass that was not aborted.
fn choose_tokens(
    board: &Board,
    window: &Window,
    masks: &mut Vec<SequenceMasks>,
    outcome: &Outcome<'_>,
    finished: &mut Finished,
) {
    // SAFETY: the device is through with the pass, and only this thread starts another.
    let (logits, vocab) = (unsafe { board.logits(window.id) }, board.geometry().vocab);
    let blocks = vocab.div_ceil(LOGIT_BLOCK);
    finished.tokens = outcome.argmax.to_vec();
    sample_window(window, masks, finished, |row| {
        let scores = &logits[row * vocab..][..vocab];
        outcome
            .maxima
            .map_or_else(|| Row::new(scores), |all| Row::with_maxima(scores, &all[row * blocks..][..blocks]))
    });
}

fn add_counters(report: &mut Report, pass: &Counters) {
    report.hits += pass.hits;
    report.peer_hits += pass.peer_hits;
    report.misses += pass.misses;
    report.cpu_experts += pass.cpu_experts;
    report.pulled_experts += pass.pulled_experts + pass.prefetched_experts;
    report.file_reads += pass.file_reads;
    report.cpu_wait_ns += pass.helper_wait_ns[Helper::Cpu as usize];
    report.peer_wait_ns += pass.helper_wait_ns[Helper::Peer as usize];
    report.copy_wait_ns += pass.copy_wait_ns;
    report.card_ns += pass.card_ns;
}

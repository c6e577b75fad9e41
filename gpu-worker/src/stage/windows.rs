//! A stage's loop: takes a window, opens its mailboxes, runs its passes, and reports.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};

use anyhow::{Context, Result};
use terrace_board::{Timings, now_ns};
use terrace_ids::Helper;
use terrace_program::PassKind;
use terrace_protocol::{Events, Finished, Report, Window};

use super::input::Input;
use super::outbox::Outbox;
use super::passes::Work;
use super::state::Stage;
use crate::slots::EarlierRounds;

/// After a window, the next is polled for this long, since waking a thread would leave the card idle for longer.
const POLL_NS: u64 = 1_000_000;

/// The measured rates are logged after every so many windows.
const LOG_RATES_WINDOWS: u64 = 256;

/// Looking up more embeddings than this takes longer than a report.
const QUICK_TOKENS: usize = 16;

fn starts_at_once(window: &Window) -> bool {
    !window.wait_for_copies
        && window.sequences.iter().map(|sequence| sequence.tokens.len()).sum::<usize>() <= QUICK_TOKENS
}

impl Stage {
    pub fn serve(mut self, windows: &Receiver<(Window, EarlierRounds)>, events: &Events) -> Result<()> {
        let first_expert = self.program.banks().start * self.model.spec().experts;
        let mut outbox = Outbox::new(events.clone(), first_expert);
        let (mut last_window, mut last_result) = (Window::default(), Finished::default());
        loop {
            let queued = windows.try_recv().ok();
            if !queued.as_ref().is_some_and(|(window, _)| starts_at_once(window)) {
                outbox.flush();
            }
            let Some((mut window, rounds)) = queued.or_else(|| self.next_window(windows)) else {
                return Ok(());
            };
            if window.wait_for_copies {
                rounds.await_enqueued();
            }
            let history_tokens = self.model.spec().history_tokens;
            let mut sequences = window.sequences.iter_mut();
            let can_run = sequences
                .all(|next| next.follow(&last_window.sequences, &last_result, history_tokens).is_some());
            let finished = self.run(&window, can_run, &mut outbox);
            outbox.flush();
            let finished = finished.with_context(|| format!("window {}", window.id))?;
            if window.id.is_multiple_of(LOG_RATES_WINDOWS) {
                tracing::debug!("{}", self.rates);
            }
            (last_window, last_result) = (window, finished.clone());
            outbox.hold(finished);
        }
    }

    fn next_window<T>(&self, windows: &Receiver<T>) -> Option<T> {
        let began_ns = now_ns();
        loop {
            match windows.try_recv() {
                Err(TryRecvError::Empty) if !self.setup.shares_hardware && now_ns() - began_ns < POLL_NS => {
                    std::thread::yield_now()
                }
                Err(TryRecvError::Empty) => return windows.recv().ok(),
                result => return result.ok(),
            }
        }
    }

    /// A window that cannot run is aborted, but its changes to the table are made.
    fn run(&mut self, window: &Window, can_run: bool, outbox: &mut Outbox) -> Result<Finished> {
        let started_ns = now_ns();
        self.table.apply(&window.table)?;
        if let Some(picture) = &window.picture {
            return self.encode(window, picture);
        }
        let mut input =
            can_run.then(|| Input::new(window, &self.setup.sizes, &self.program.tables)).transpose()?;
        let has_head = self.setup.stage() + 1 == self.setup.sizes.geometry.stages;
        input.iter_mut().filter(|_| !has_head).for_each(|input| input.batch.outputs.clear());
        let board = Arc::clone(&self.setup.board);
        let mailboxes: Vec<_> = board.mailboxes(self.setup.stage(), window.id).collect();
        let timings = |helper: Helper| {
            mailboxes.get(helper as usize).map(|mailbox| mailbox.timings()).unwrap_or_default()
        };
        let before = Helper::ALL.map(timings);

        let mut finished = None;
        if let Some(input) =
            input.filter(|_| mailboxes.iter().all(|mailbox| mailbox.doorbell().arm(window.id)))
        {
            let has_draft_layer = self.program.steps(PassKind::Draft).is_some();
            let cpu_is_awake = self.may_need_cpu(window)?;
            let needed = mailboxes.iter().zip([cpu_is_awake, window.use_peer]).filter(|(_, needed)| *needed);
            needed.for_each(|(mailbox, _)| mailbox.open());
            let mut work = Work {
                window,
                input,
                cpu_is_awake,
                exchanges: 0,
                finished: Finished { window: window.id, ..Finished::default() },
                proposed: Vec::new(),
                outbox,
            };
            self.main_pass(&mut work)?;
            if has_draft_layer && !self.is_aborted(window) {
                self.draft_passes(&mut work)?;
            }
            finished = Some(work.finished);
            mailboxes.iter().for_each(|mailbox| mailbox.close());
        }

        let finished = finished.filter(|_| !self.is_aborted(window));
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

    pub(super) fn is_aborted(&self, window: &Window) -> bool {
        self.setup.board.mailbox(self.setup.stage(), window.id, Helper::Cpu).doorbell().is_aborted(window.id)
    }

    /// The cpu-worker sleeps through windows in which the stage has, or pulls, every expert.
    fn may_need_cpu(&self, window: &Window) -> Result<bool> {
        let store = self.store()?;
        let pulls_all = window.pull_share == Some(1.0) && store.registered().bytes() == store.bytes();
        let (in_file, in_ram) = self.table.off_card();
        Ok(in_file > 0 || (in_ram > 0 && !pulls_all))
    }
}

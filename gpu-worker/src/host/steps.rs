//! The steps of one window on the CPU. Each is complete when it returns.

use std::sync::atomic::Ordering;

use anyhow::Result;
use terrace_proto::worker::Report;
use terrace_proto::{Backoff, Board, Helper, NO_TOKEN, PAGE_TOKENS, Place, WorkerId, now_ns};
use terrace_scalar::{ExpertLayout, Formats, Pairing};
use terrace_simd::{self as simd, Rotary, Weights};

use super::plan::{Owner, Pulling, STAGE_LIST};
use super::stage::Stage;
use super::{expert_job, queue, slice_at, slice_at_mut};
use crate::device::{Address, Attention, Batch, COPY_PATIENCE, Entry, Matrix, Norm, Ops, Pass, Transfer};

const _: () = assert!(PAGE_TOKENS == simd::PIECE_TOKENS);

/// A fetch is cut into parts of this size for the pool.
const FETCH_PART_BYTES: usize = 256 << 10;

pub(super) struct Steps<'a> {
    stage: &'a mut Stage,
    pass: &'a Pass<'a>,
    runs: Vec<simd::Run<'a>>,
    tokens: usize,
    hidden: usize,
    experts_used: usize,
    /// Of what was last projected.
    projected_width: usize,
    /// The last layer's turns, and what they were made from.
    rotary: Option<(Rotary, Pairing, &'a [f32])>,
    report: Report,
}

impl<'a> Steps<'a> {
    pub fn new(stage: &'a mut Stage, pass: &'a Pass<'a>) -> Self {
        let runs = pass.runs.iter();
        let runs = runs.map(|run| simd::Run { position: run.position, tokens: run.tokens, pages: run.pages });
        let geometry = *stage.board.geometry();
        Self {
            stage,
            pass,
            runs: runs.collect(),
            tokens: pass.residual.len() / geometry.hidden,
            hidden: geometry.hidden,
            experts_used: geometry.experts_used,
            projected_width: 0,
            rotary: None,
            report: Report::default(),
        }
    }

    pub fn into_report(self) -> Report {
        self.report
    }

    /// Once true, it stays so, and every later step does nothing.
    fn is_aborted(&self) -> bool {
        is_aborted(&self.stage.board, self.stage.index, self.pass.window)
    }

    fn post_orders(&self, layer: usize, formats: Formats) {
        let (stage, window, input) = (&*self.stage, self.pass.window, self.stage.input.input());
        let blocks = if formats.blocks { bytemuck::cast_slice(input.blocks) } else { &[] };
        let floats = if formats.floats { input.floats } else { &[] };
        for (helper, list) in Helper::ALL.into_iter().zip(&stage.plan.lists) {
            if !list.jobs.is_empty() {
                let mailbox = stage.board.mailbox(stage.index, window, helper);
                // SAFETY: we are its stage, and `combine` saw the last order served, or the window would be over.
                unsafe {
                    mailbox.post((window, layer, self.tokens), (&list.jobs, &list.pairs), (blocks, floats))
                };
            }
        }
    }
}

fn is_aborted(board: &Board, stage: usize, window: u64) -> bool {
    board.mailbox(stage, window, Helper::Cpu).doorbell().is_aborted(window)
}

fn weights<'a>(matrix: &Matrix) -> Weights<'a> {
    // SAFETY: the trunk is allocated at its size, and never written after loading.
    Weights { shape: matrix.shape, tiled: unsafe { slice_at(matrix.at, matrix.shape.tiled_bytes()) } }
}

fn trunk_floats<'a>(at: Address, count: usize) -> &'a [f32] {
    // SAFETY: as in `weights`.
    unsafe { slice_at(at, count) }
}

fn norm_of<'a>(norm: Norm, width: usize) -> simd::Norm<'a> {
    simd::Norm { weights: trunk_floats(norm.weights, width), epsilon: norm.epsilon }
}

/// Tells whether the copies of one layer have landed, and waits for them if the pass says so.
struct Landings<'a> {
    board: &'a Board,
    stage: usize,
    layer: usize,
    pass: &'a Pass<'a>,
    scarce: bool,
    /// For all of the layer's experts together.
    waited_ns: u64,
}

impl Landings<'_> {
    fn has_landed(&mut self, entry: Entry) -> bool {
        let on_peer = matches!(Place::from_word(entry.next), Place::Peer(_));
        let word = &self.board.landed(if on_peer { WorkerId::Peer } else { WorkerId::Stage(self.stage) })
            [self.layer];
        // Pairs with the Release of the queue's signal.
        let has_landed = || word.load(Ordering::Acquire) >= entry.round;
        if self.pass.wait_for_copies && !has_landed() {
            let (began_ns, mut backoff) = (now_ns() - self.waited_ns, Backoff::new(self.scarce));
            while !has_landed()
                && self.waited_ns < COPY_PATIENCE.as_nanos() as u64
                && !is_aborted(self.board, self.stage, self.pass.window)
            {
                backoff.pause();
                self.waited_ns = now_ns() - began_ns;
            }
        }
        has_landed()
    }
}

impl Ops for Steps<'_> {
    fn norm(&mut self, norm: Norm, formats: Formats) -> Result<()> {
        if !self.is_aborted() {
            let Stage { kernels, residual, input, .. } = self.stage;
            kernels.prepare((residual, self.hidden), Some(norm_of(norm, self.hidden)), formats, input);
        }
        Ok(())
    }

    fn project(&mut self, matrices: &[Matrix]) -> Result<()> {
        if !self.is_aborted() {
            let Stage { kernels, input, projected, .. } = self.stage;
            self.projected_width = matrices.iter().map(|matrix| matrix.shape.rows).sum();
            let matrices: Vec<_> = matrices.iter().map(weights).collect();
            kernels.project(&matrices, input.input(), &mut projected[..self.tokens * self.projected_width]);
        }
        Ok(())
    }

    fn attend(&mut self, attention: &Attention, formats: Formats) -> Result<()> {
        if self.is_aborted() {
            return Ok(());
        }
        let Stage { kernels, heads, input, projected, attended, .. } = self.stage;
        let (pairing, frequencies) =
            (attention.pairing, trunk_floats(attention.frequencies, attention.rotary / 2));
        self.rotary.take_if(|last| (last.1, last.2) != (pairing, frequencies));
        let made = || (Rotary::new(pairing, frequencies, &self.runs), pairing, frequencies);
        let step = simd::Attention {
            heads: *heads,
            q_norm: attention.q_norm.map(|norm| norm_of(norm, heads.size)),
            k_norm: attention.k_norm.map(|norm| norm_of(norm, heads.size)),
            rotary: &self.rotary.get_or_insert_with(made).0,
            scale: attention.scale,
            runs: &self.runs,
        };
        let pages = self.runs.iter().flat_map(|run| run.pages).max().map_or(0, |&last| last as usize + 1);
        // SAFETY: the pass was checked, so the cache has every page that it names. Only this step uses it.
        let cache = unsafe { slice_at_mut(attention.cache, pages * heads.page_bytes()) };
        let width = heads.queries * heads.size;
        let attended = &mut attended[..self.tokens * width];
        kernels.attend(&step, &mut projected[..self.tokens * self.projected_width], cache, attended);
        kernels.prepare((attended, width), None, formats, input);
        Ok(())
    }

    fn project_onto_residual(&mut self, matrix: Matrix, scale: f32) -> Result<()> {
        self.project(&[matrix])?;
        let Stage { kernels, residual, projected, .. } = self.stage;
        kernels.add_scaled((residual, self.hidden), scale, projected);
        Ok(())
    }

    fn route(&mut self, layer: usize, layout: &ExpertLayout) -> Result<()> {
        if self.is_aborted() {
            return Ok(());
        }
        let Stage { board, index, shares_hardware, kernels, table, uses, plan, projected, picks, .. } =
            self.stage;
        let (pass, experts) = (self.pass, board.geometry().experts);
        let picks = &mut picks[..self.tokens * self.experts_used];
        kernels.route((&projected[..self.tokens * experts], experts), picks);

        let mut landings =
            Landings { board, stage: *index, layer, pass, scarce: *shares_hardware, waited_ns: 0 };
        let last_offset = pass.bases.pullable_bytes.checked_sub(layout.bytes as u64);
        let uses = &mut uses[layer * experts..][..experts];
        plan.make(picks, uses, &Pulling { share: pass.pull_share, last_offset }, |expert| {
            let entry = table[layer * experts + expert];
            if entry.round > 0 && landings.has_landed(entry) {
                (entry.next, 0)
            } else {
                (entry.now, entry.batch)
            }
        });
        self.report.copy_wait_ns += landings.waited_ns;
        plan.count_into(&mut self.report);
        board.vitals(WorkerId::Stage(*index)).progress.fetch_add(1, Ordering::Relaxed);
        if !self.is_aborted() {
            self.post_orders(layer, layout.input_formats());
        }
        Ok(())
    }

    fn fetch(&mut self, _bank: usize, transfers: &[Transfer]) -> Result<()> {
        if self.is_aborted() {
            return Ok(());
        }
        let parts_of = |&Transfer { to, from, bytes }| {
            (0..bytes).step_by(FETCH_PART_BYTES).map(move |at| Transfer {
                to: to + at as u64,
                from: from + at as u64,
                bytes: FETCH_PART_BYTES.min(bytes - at),
            })
        };
        let parts: Vec<_> = transfers.iter().flat_map(parts_of).collect();
        // SAFETY: the parts are apart, and every step that read the bank has returned.
        self.stage.kernels.pool().for_each(parts.len(), |part| unsafe { queue::copy(parts[part]) });
        Ok(())
    }

    fn experts(&mut self, layout: &ExpertLayout, batch: Option<Batch>) -> Result<()> {
        if self.is_aborted() {
            return Ok(());
        }
        let Stage { kernels, plan, input, expert_rows, .. } = self.stage;
        let (list, bases) = (&plan.lists[STAGE_LIST], self.pass.bases);
        let due = list.jobs.iter().filter_map(|job| {
            let base = match (plan.owners[job.expert as usize], batch) {
                (Owner::Hit, None) => bases.slots,
                (Owner::Pulled, None) => bases.store,
                (Owner::Streamed(number), Some(batch)) if number == batch.number => bases.staging,
                _ => return None,
            };
            // SAFETY: no place in the table is overwritten before a fence behind this window.
            Some(unsafe { expert_job(layout, base, job, &list.pairs) })
        });
        let rows = &mut expert_rows[..self.tokens * self.experts_used * self.hidden];
        kernels.experts(layout, &due.collect::<Vec<_>>(), (input.input(), self.experts_used), rows);
        Ok(())
    }

    fn combine(&mut self, layer: usize, scale: f32) -> Result<()> {
        if self.is_aborted() {
            return Ok(());
        }
        let Stage { board, index, shares_hardware, kernels, plan, residual, picks, expert_rows, .. } =
            self.stage;
        let mut rows = [&expert_rows[..]; STAGE_LIST + 1];
        let waits_ns = [&mut self.report.cpu_wait_ns, &mut self.report.peer_wait_ns];
        for (helper, waited_ns) in Helper::ALL.into_iter().zip(waits_ns) {
            if plan.lists[helper as usize].jobs.is_empty() {
                continue;
            }
            let (mailbox, began_ns) = (board.mailbox(*index, self.pass.window, helper), now_ns());
            // SAFETY: we are its stage, and are through with the rows before the next layer's order.
            let served = unsafe { mailbox.wait_rows(layer, self.tokens, Backoff::new(*shares_hardware)) };
            *waited_ns += now_ns() - began_ns;
            let Some(served) = served else { return Ok(()) };
            rows[helper as usize] = served;
        }
        let (picks, hidden) = (&picks[..self.tokens * self.experts_used], self.hidden);
        let row_of =
            |pair: usize| &rows[plan.owners[picks[pair].expert as usize].list()][pair * hidden..][..hidden];
        kernels.combine((residual, hidden), scale, picks, &row_of);
        Ok(())
    }

    fn head(&mut self, norm: Norm, matrix: Matrix, divisor: f32) -> Result<()> {
        let (outputs, hidden) = (self.pass.outputs, self.hidden);
        if outputs.is_empty() || self.is_aborted() {
            return Ok(());
        }
        let Stage { board, kernels, residual, input, projected, argmax, .. } = self.stage;
        let rows = &mut projected[..outputs.len() * hidden];
        for (row, output) in rows.chunks_exact_mut(hidden).zip(outputs) {
            row.copy_from_slice(&residual[output.token * hidden..][..hidden]);
        }
        kernels.prepare((rows, hidden), Some(norm_of(norm, hidden)), Formats::of([matrix.shape.ty]), input);
        let (target, vocab) = (board.logits_target(self.pass.window), board.geometry().vocab);
        // SAFETY: the pass was checked against `output_rows`, and this parity's logits are ours until we report.
        let logits = unsafe { slice_at_mut(target as Address, outputs.len() * vocab) };
        kernels.project(&[weights(&matrix)], input.input(), logits);
        let best = |row| kernels.finish_logits(row, divisor).unwrap_or(NO_TOKEN);
        argmax.extend(logits.chunks_exact_mut(vocab).map(best));
        Ok(())
    }

    fn hand_over(&mut self) -> Result<()> {
        if !self.is_aborted() {
            let Stage { board, index, residual, .. } = self.stage;
            let target = board.residual(*index, self.pass.window) as Address;
            // SAFETY: a window has at most `window_tokens` rows, and the next stage reads after we report.
            unsafe { slice_at_mut(target, residual.len()) }.copy_from_slice(residual);
        }
        Ok(())
    }
}

//! The steps of a pass, as launches.

use anyhow::Result;
use terrace_cuda::args::*;
use terrace_cuda::{AttentionForm, Form, Launch, Ptr};
use terrace_proto::{PAGE_TOKENS, WorkerId};
use terrace_scalar::{ExpertLayout, Formats, Pairing};

use super::buffers::GRAPH_TOKENS;
use super::stage::Rig;
use crate::device::{Attention, Batch, COPY_PATIENCE, Forward, Matrix, Norm, Ops, Transfer};

/// All that the launches of a pass depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    pub tokens: usize,
    /// These two may be bounds.
    pub tiles: usize,
    pub outputs: usize,
    pub streams: bool,
    /// The window's parity, if the stream waits for the helpers. A kernel that spins is quicker, but
    /// would keep another process off the card for a whole time slice.
    pub waits_on: Option<u64>,
}

impl Shape {
    /// Fits any pass of `tokens` that does not stream.
    pub fn of_graph(rig: &Rig, tokens: usize, window: u64) -> Self {
        Self {
            tokens,
            tiles: tokens
                * (rig.setup.heads / rig.setup.kv_heads)
                    .div_ceil(rig.kernels.tile_queries(AttentionForm::Pieces)),
            outputs: tokens.min(rig.setup.board.geometry().output_rows),
            streams: false,
            waits_on: rig.setup.shares_hardware.then_some(window % 2),
        }
    }

    pub fn attention(&self) -> AttentionForm {
        if self.tokens <= GRAPH_TOKENS { AttentionForm::Pieces } else { AttentionForm::Whole }
    }
}

pub struct Steps<'a> {
    rig: &'a mut Rig,
    shape: Shape,
    /// A `combine`, with its layer and scale, which the next norm's kernel carries out.
    uncombined: Option<(usize, f32)>,
    /// The length of a row of `projected`.
    projected_stride: usize,
}

impl<'a> Steps<'a> {
    pub fn issue(rig: &'a mut Rig, shape: Shape, forward: &mut Forward<'_>) -> Result<()> {
        let mut steps = Self { rig, shape, uncombined: None, projected_stride: 0 };
        steps.begin()?;
        forward(&mut steps)?;
        steps.end()
    }

    fn launch<A>(&mut self, launches: impl IntoIterator<Item = Launch<A>>) -> Result<()> {
        // SAFETY: the buffers are sized by the setup, which the pass fits; the rest is as `Ops` requires.
        launches.into_iter().try_for_each(|launch| unsafe { self.rig.stream.launch(launch) })
    }

    fn begin(&mut self) -> Result<()> {
        let Rig { buffers, inbox, setup, .. } = &*self.rig;
        let (to, from) = (buffers.lists.frame.0, inbox.lists.frame.0);
        let args = BeginArgs {
            frame: Range { to, from, bytes: buffers.lists.pages.0 - to },
            residual: Range::of(
                buffers.residual,
                inbox.residual,
                self.shape.tokens * setup.board.geometry().hidden,
            ),
            changed: inbox.changed,
            changes: inbox.changes,
            table: buffers.table,
            tally: buffers.tally,
            best: buffers.best,
            output_rows: setup.board.geometry().output_rows as u32,
        };
        // Later kernels read the frame and the table before they wait.
        self.rig.stream.separate();
        self.launch([self.rig.kernels.begin_window(args)])?;
        self.rig.stream.separate();
        Ok(())
    }

    fn end(&mut self) -> Result<()> {
        let Rig { buffers, inbox, setup, .. } = &*self.rig;
        let geometry = setup.board.geometry();
        let args = EndArgs {
            frame: buffers.lists.frame,
            tally: buffers.tally,
            best: buffers.best,
            uses: Range::of(inbox.uses, buffers.uses, geometry.layers * geometry.experts),
            argmax: inbox.argmax,
            report: inbox.report,
            finished: inbox.finished,
        };
        self.launch([self.rig.kernels.end_window(args)])
    }

    fn input(&self, formats: Formats) -> Activations {
        self.rig.buffers.experts.input.only(formats)
    }

    fn expert_form(&self, layout: &ExpertLayout) -> Form {
        let geometry = self.rig.setup.board.geometry();
        Form::of_experts(layout, self.shape.tokens * geometry.experts_used, geometry.experts)
    }

    /// Combines if that is due, then norms `rows` rows, or hands them over if there is no norm.
    fn residual_step(
        &mut self,
        rows: usize,
        norm: Option<(Norm, Formats)>,
        outputs: Ptr<Output>,
    ) -> Result<()> {
        let (buffers, uncombined) = (self.rig.buffers, self.uncombined.take());
        let (layer, scale) = uncombined.unwrap_or_default();
        let args = NormArgs {
            frame: buffers.lists.frame,
            tally: buffers.tally,
            residual: buffers.residual,
            rows: buffers.rows.only_if(uncombined.is_some()),
            picks: buffers.picks,
            weights: norm.map_or(Ptr::NULL, |(norm, _)| Ptr::at(norm.weights)),
            outputs,
            output: norm.map(|(_, formats)| self.input(formats)).unwrap_or_default(),
            epsilon: norm.map_or(0.0, |(norm, _)| norm.epsilon),
            scale,
            layer: layer as u32,
            stream_waits: self.shape.waits_on.is_some().into(),
        };
        self.launch([self.rig.kernels.norm(rows, args)])
    }

    /// Stores the products of `tokens` rows of the input, or adds them if there is a scale.
    fn multiply(
        &mut self,
        matrices: &[Matrix],
        tokens: usize,
        output: Ptr<f32>,
        scale: Option<f32>,
    ) -> Result<()> {
        let shapes: Vec<_> = matrices.iter().map(|matrix| matrix.shape).collect();
        let args = ProjectArgs {
            input: self.input(Formats::of(shapes.iter().map(|shape| shape.ty))),
            output,
            tokens: tokens as u32,
            accumulates: scale.is_some().into(),
            scale: scale.unwrap_or_default(),
            ..ProjectArgs::default()
        };
        let matrices: Vec<_> = matrices.iter().map(|matrix| (matrix.shape, matrix.at)).collect();
        self.launch([self.rig.kernels.project(Form::of_trunk(&shapes, tokens), &matrices, args)])
    }
}

impl Ops for Steps<'_> {
    fn norm(&mut self, norm: Norm, formats: Formats) -> Result<()> {
        self.residual_step(self.shape.tokens, Some((norm, formats)), Ptr::NULL)
    }

    fn project(&mut self, matrices: &[Matrix]) -> Result<()> {
        self.projected_stride = matrices.iter().map(|matrix| matrix.shape.rows).sum();
        self.multiply(matrices, self.shape.tokens, self.rig.buffers.projected, None)
    }

    fn attend(&mut self, attention: &Attention, formats: Formats) -> Result<()> {
        let (buffers, form) = (self.rig.buffers, self.shape.attention());
        let weights = |norm: Option<Norm>| norm.map_or(Ptr::NULL, |norm| Ptr::at(norm.weights));
        let args = AttentionArgs {
            frame: buffers.lists.frame,
            tokens: buffers.lists.tokens,
            tiles: buffers.lists.tiles,
            pages: buffers.lists.pages,
            projected: buffers.projected,
            queries: buffers.queries,
            cache: Ptr::at(attention.cache),
            partials: buffers.partials,
            output: self.input(formats),
            q_norm: weights(attention.q_norm),
            k_norm: weights(attention.k_norm),
            frequencies: Ptr::at(attention.frequencies),
            epsilon: attention.q_norm.or(attention.k_norm).map_or(0.0, |norm| norm.epsilon),
            scale: attention.scale * std::f32::consts::LOG2_E,
            rotary: attention.rotary as u32,
            pairs_adjacent: (attention.pairing == Pairing::Adjacent).into(),
            parts: match form {
                AttentionForm::Pieces => self.rig.setup.context_tokens.div_ceil(PAGE_TOKENS) as u32,
                AttentionForm::Whole => 1,
            },
        };
        self.launch(self.rig.kernels.attention(form, self.shape.tokens, self.shape.tiles, args))
    }

    fn project_onto_residual(&mut self, matrix: Matrix, scale: f32) -> Result<()> {
        self.multiply(&[matrix], self.shape.tokens, self.rig.buffers.residual, Some(scale))
    }

    /// The misses of a larger window do not fit the CPU's caches.
    fn forecasts(&self) -> bool {
        self.shape.tokens <= 4 && self.shape.waits_on.is_none()
    }

    fn route(&mut self, layer: usize, layout: &ExpertLayout) -> Result<()> {
        let Rig { buffers, setup, .. } = &*self.rig;
        // A write across the link delays the next kernel, and a small window is over in milliseconds.
        let shows_progress = self.shape.tokens > GRAPH_TOKENS || layer.is_multiple_of(16);
        let args = RouteArgs {
            frame: buffers.lists.frame,
            tally: buffers.tally,
            table: buffers.table,
            logits: buffers.projected,
            input: self.input(layout.input_formats()),
            picks: buffers.picks,
            pairs: buffers.experts.pairs,
            items: buffers.experts.items,
            bounds: buffers.experts.bounds,
            uses: buffers.uses,
            landed: [setup.worker, WorkerId::Peer]
                .map(|tier| Ptr::at(setup.board.landed(tier).as_ptr() as u64)),
            progress: Ptr::at(setup.board.vitals(setup.worker).progress.as_ptr() as u64)
                .only_if(shows_progress),
            blob_bytes: layout.bytes as u64,
            copy_patience_ns: COPY_PATIENCE.as_nanos() as u64,
            logit_stride: self.projected_stride as u32,
            layer: layer as u32,
            tokens: self.shape.tokens as u32,
            item_tokens: self.expert_form(layout).tokens() as u32,
            batches: if self.shape.streams { MAX_BATCHES as u32 } else { 0 },
            picked: 0,
            stream_waits: self.shape.waits_on.is_some().into(),
            watches_abort: (setup.board.geometry().stages > 1).into(),
        };
        self.launch(self.rig.kernels.route(args))
    }

    fn fetch(&mut self, bank: usize, transfers: &[Transfer]) -> Result<()> {
        let Rig { fetches, banks, .. } = &mut *self.rig;
        fetches.wait(&banks[bank].read)?;
        for &Transfer { to, from, bytes } in transfers {
            // SAFETY: the bank is free once that event has passed, and fences keep the sources as they are.
            unsafe { fetches.copy(to, from, bytes)? };
        }
        fetches.record(&banks[bank].filled)
    }

    fn experts(&mut self, layout: &ExpertLayout, batch: Option<Batch>) -> Result<()> {
        let (buffers, form, tokens) = (self.rig.buffers, self.expert_form(layout), self.shape.tokens);
        let geometry = *self.rig.setup.board.geometry();
        let pairs = tokens * geometry.experts_used;
        let items =
            pairs.min(geometry.experts + pairs / form.tokens()) / if self.shape.streams { 6 } else { 1 };
        let args = buffers.experts.args(batch.map_or(0, |batch| batch.number as usize), buffers.rows);
        if let Some(batch) = batch {
            self.rig.stream.wait(&self.rig.banks[batch.bank].filled)?;
        }
        self.launch(self.rig.kernels.experts(form, layout, items, args))?;
        batch.map_or(Ok(()), |batch| self.rig.stream.record(&self.rig.banks[batch.bank].read))
    }

    fn combine(&mut self, layer: usize, scale: f32) -> Result<()> {
        self.uncombined = Some((layer, scale));
        let Some(window) = self.shape.waits_on else { return Ok(()) };
        let board = &self.rig.setup.board;
        let words: Vec<_> = board
            .mailboxes(self.rig.stage, window)
            .map(|mailbox| mailbox.doorbell().done[layer].as_ptr() as u64)
            .collect();
        let marks_ns = Ptr::at(self.rig.buffers.tally.0 + std::mem::offset_of!(Tally, marks_ns) as u64);
        self.launch([self.rig.kernels.mark_time(MarkArgs { mark_ns: marks_ns })])?;
        for (next, word) in (1..).zip(words) {
            self.rig.stream.wait_until_set(word)?;
            self.launch([self.rig.kernels.mark_time(MarkArgs { mark_ns: marks_ns.skip(next) })])?;
        }
        Ok(())
    }

    fn head(&mut self, norm: Norm, matrix: Matrix, divisor: f32) -> Result<()> {
        let (buffers, rows) = (self.rig.buffers, self.shape.outputs);
        // Even with no outputs, one block waits for the last layer's helpers.
        self.residual_step(rows.max(1), Some((norm, Formats::of([matrix.shape.ty]))), buffers.lists.outputs)?;
        if rows == 0 {
            return Ok(());
        }
        self.multiply(&[matrix], rows, buffers.logits, None)?;
        let (frame, outputs, vocab) = (buffers.lists.frame, buffers.lists.outputs, matrix.shape.rows as u32);
        let args = ScanArgs { frame, outputs, logits: buffers.logits, best: buffers.best, vocab, divisor };
        self.launch([self.rig.kernels.scan_logits(rows, args)])
    }

    fn hand_over(&mut self) -> Result<()> {
        self.residual_step(self.shape.tokens, None, Ptr::NULL)
    }
}

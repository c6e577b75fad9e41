//! The issuing of one pass: its first and last launches, and what its steps share.

use anyhow::Result;
use terrace_cuda::args::*;
use terrace_cuda::{AttentionForm, Form, Launch, Ptr};
use terrace_scalar::{ExpertLayout, Formats};

use super::buffers::GRAPH_TOKENS;
use super::stage::Rig;
use crate::device::{Forward, Kind, Matrix, SharedExpert};

/// All that the launches of a pass depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    pub kind: Kind,
    pub tokens: usize,
    /// These three may be bounds.
    pub runs: usize,
    pub tiles: usize,
    pub outputs: usize,
    pub streams: bool,
    /// The window's parity, if the stream waits for the helpers. A kernel that spins is quicker, but
    /// would keep another process off the card for a whole time slice.
    pub waits_on: Option<u64>,
}

impl Shape {
    /// Fits any pass of `tokens` that does not stream.
    pub fn of_graph(rig: &Rig, kind: Kind, tokens: usize, window: u64) -> Self {
        Self {
            kind,
            tokens,
            runs: tokens.min(rig.setup.board.geometry().output_rows + 1),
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
    pub rig: &'a mut Rig,
    pub shape: Shape,
    /// The rows that steps work on: every token, or those of `outputs` once that is set.
    pub rows: usize,
    pub outputs: Ptr<Output>,
    /// The weights of the last norm.
    pub norm_weights: Ptr<f32>,
    /// A `combine`, with its layer and scale, which the next norm's kernel carries out.
    pub uncombined: Option<(usize, f32)>,
    /// The length of a row of `projected`.
    pub projected_stride: usize,
}

impl<'a> Steps<'a> {
    pub fn issue(rig: &'a mut Rig, shape: Shape, forward: &mut Forward<'_>) -> Result<()> {
        let mut steps = Self {
            rig,
            shape,
            rows: shape.tokens,
            outputs: Ptr::NULL,
            norm_weights: Ptr::NULL,
            uncombined: None,
            projected_stride: 0,
        };
        steps.begin()?;
        forward(&mut steps)?;
        steps.end()
    }

    pub fn launch<A>(&mut self, launches: impl IntoIterator<Item = Launch<A>>) -> Result<()> {
        // SAFETY: the buffers are sized by the setup, which the pass fits; the rest is as `Ops` requires.
        launches.into_iter().try_for_each(|launch| unsafe { self.rig.stream.launch(launch) })
    }

    fn begin(&mut self) -> Result<()> {
        let Rig { buffers, inbox, setup, .. } = &*self.rig;
        let (to, from) = (buffers.lists.frame.0, inbox.lists.frame.0);
        let geometry = setup.board.geometry();
        let incoming = if self.shape.kind == Kind::Main {
            self.shape.tokens * geometry.streams * geometry.hidden
        } else {
            0
        };
        let args = BeginArgs {
            frame: Range { to, from, bytes: buffers.lists.pages.0 - to },
            residual: Range::of(buffers.residual, inbox.residual, incoming),
            changed: inbox.changed,
            changes: inbox.changes,
            table: buffers.table,
            tally: buffers.tally,
            best: buffers.best,
            output_rows: geometry.output_rows as u32,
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
            probabilities: inbox.probabilities,
            report: inbox.report,
            finished: inbox.finished,
        };
        self.launch([self.rig.kernels.end_window(args)])
    }

    pub fn input(&self, formats: Formats) -> Activations {
        self.rig.buffers.experts.input.only(formats)
    }

    pub fn expert_form(&self, layout: &ExpertLayout) -> Form {
        let geometry = self.rig.setup.board.geometry();
        Form::of_experts(layout, self.shape.tokens, geometry.experts_used, geometry.experts)
    }

    pub fn shared_expert(&self, SharedExpert { layout, blob }: &SharedExpert) -> [Launch<ExpertArgs>; 2] {
        let (buffers, form) = (self.rig.buffers, Form::of_trunk(&layout.shapes(), self.rows));
        let args = ExpertArgs {
            blob: *blob,
            tokens: self.rows as u32,
            input: buffers.experts.input,
            hidden: buffers.shared_hidden,
            rows: buffers.shared_rows,
            ..ExpertArgs::default()
        };
        self.rig.kernels.experts(form, layout, self.rows.div_ceil(form.tokens()), args)
    }

    /// Carries out a `combine` that is due, and then what `args` asks for.
    pub fn residual_step(&mut self, args: NormArgs) -> Result<()> {
        let (buffers, uncombined) = (self.rig.buffers, self.uncombined.take());
        let (layer, scale) = uncombined.unwrap_or_default();
        let args = NormArgs {
            frame: buffers.lists.frame,
            tally: buffers.tally,
            residual: buffers.residual,
            rows: buffers.rows.only_if(uncombined.is_some()),
            picks: buffers.picks,
            shared_rows: buffers.shared_rows,
            shared_weights: buffers.shared_weights,
            injections: buffers.injections,
            gains: buffers.gains,
            outputs: self.outputs,
            scale,
            layer: layer as u32,
            stream_waits: self.shape.waits_on.is_some().into(),
            ..args
        };
        self.launch([self.rig.kernels.norm(self.rows, args)])
    }

    /// Brings the residual up to date, for a step that reads it.
    pub fn settle(&mut self) -> Result<()> {
        self.uncombined.map_or(Ok(()), |_| self.residual_step(NormArgs::default()))
    }

    /// Of `rows` rows of the input. `args` says where the products go.
    pub fn multiply(&mut self, matrices: &[Matrix], rows: usize, args: ProjectArgs) -> Result<()> {
        let shapes: Vec<_> = matrices.iter().map(|matrix| matrix.shape).collect();
        let input = self.input(Formats::of(shapes.iter().map(|shape| shape.ty)));
        let matrices: Vec<_> = matrices.iter().map(|matrix| (matrix.shape, matrix.at)).collect();
        let args = ProjectArgs { input, tokens: rows as u32, ..args };
        self.launch([self.rig.kernels.project(Form::of_trunk(&shapes, rows), &matrices, args)])
    }

    pub fn store_products(&mut self, matrices: &[Matrix], rows: usize, output: Ptr<f32>) -> Result<()> {
        self.multiply(matrices, rows, ProjectArgs { output, ..ProjectArgs::default() })
    }
}

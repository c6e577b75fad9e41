//! Matrix products, for the trunk and the experts. Each width and set of types is a unit of its own.

mod forms;

use terrace_format::{Activation, ExpertLayout, Formats, Shape};
use terrace_program::Bank;
use terrace_program::passes::MOST_FUSED_PROJECTIONS;
use terrace_program::steps::{AddResidual, FeedForward, Norm, Project};

pub use self::forms::Form;
use self::forms::{DOWN, GATE_UP, PROJECT, Product, Variant};
use crate::args::{Activations, Item, MOST_LOADS, NormWeights, Prefetches};
use crate::fuse::ResidualUpdate;
use crate::lowering::Lowering;
use crate::shared::shared;
use crate::{Arena, Launch, Ptr};

shared! {
    constants {
        SMALL_TOKENS = 8;
        /// A run GEMM holds a segment of its tokens, for which 24 warps on a multiprocessor leave it the registers.
        RUN_GEMM_WARPS = 8;
        RUN_GEMM_BLOCKS = 3;
        GEMM_TOKENS = 64;
        /// Each has a tile of quantized weights. With float weights they share fewer, and each has tokens of its own.
        GEMM_WARPS = 8;
        FLOAT_GEMM_TILES = 4;
        MOST_MATRICES = MOST_FUSED_PROJECTIONS;
        GEGLU = Activation::Geglu as usize;
        CLAMPED_SWIGLU = Activation::ClampedSwiglu as usize;
    }

    /// A weight matrix in the 16-row tile layout. An expert's `at` is an offset in its blob.
    struct Weights {
        at: u64,
        type_id: u32,
        rows: u32,
        tile_bytes: u32,
    }

    /// A run GEMM's block takes this many runs of so many tiles. Both are powers of two.
    struct Blocking {
        runs: u32,
        run_tiles: u32,
    }

    struct ProjectArgs {
        /// Unused ones have no rows. With several HEADS there is one, which stands for the first head's.
        matrices: [Weights; MOST_MATRICES],
        outputs: [Ptr<f32>; MOST_MATRICES],
        /// If the unit is BIASED; null for a matrix that has none.
        biases: [Ptr<f32>; MOST_MATRICES],
        input: Activations,
        tokens: u32,
        /// At most the form's.
        block_tokens: u32,
        /// If not 0, the output is a residual of this many branches, and the product is added to each.
        branches: u32,
        injections: Ptr<f32>,
        scale: f32,
        blocking: Blocking,
        /// Unless null, the kernel makes its input, as this norm of that row.
        norm: NormWeights,
        before_norm: Ptr<f32>,
    }

    struct ExpertArgs {
        gate: Weights,
        up: Weights,
        down: Weights,
        /// At least as many as the grid is high. If null, all `tokens` go to the MLP at `blob`, and there are no
        /// bounds or pairs.
        items: Ptr<Item>,
        blob: u64,
        tokens: u32,
        /// The MLP is launched right behind the routed experts' `gate_up`, and runs beside it.
        beside_routed: u32,
        /// Two words: the first item, and the end.
        bounds: Ptr<u32>,
        /// As in `ExpertBuffers`, or null.
        interleaved: Ptr<u32>,
        prefetches: Ptr<Prefetches>,
        /// As in `terrace_board::Order`.
        pairs: Ptr<u32>,
        input: Activations,
        /// A row for each place in `pairs`.
        hidden: Activations,
        rows: Ptr<f32>,
        experts_used: u32,
        /// As in `ExpertLayout`, if the unit is BIASED.
        biases_at: u32,
        blocking: Blocking,
    }
}

impl ProjectArgs {
    fn with(self, blocking: Blocking) -> Self {
        Self { blocking, ..self }
    }
}

impl Weights {
    fn new(shape: Shape, at: u64) -> Self {
        Self { at, type_id: shape.ty.id(), rows: shape.rows as u32, tile_bytes: shape.tile_bytes() as u32 }
    }
}

/// Gate and up, then down. `items` is an estimate of their number, and for a GEMV a bound. `args` needs all but the
/// matrices.
fn mlp_launches(
    form: Form,
    layout: &ExpertLayout,
    items: usize,
    multiprocessors: usize,
    args: ExpertArgs,
) -> [Launch; 2] {
    let [gate, up, down] =
        std::array::from_fn(|i| Weights::new(layout.shapes()[i], layout.offsets[i] as u64));
    let (hidden, biases_at) =
        (args.hidden.only(Formats::of([layout.down.ty])), layout.biases_at.unwrap_or(0) as u32);
    let args = |blocking| ExpertArgs { gate, up, down, hidden, biases_at, blocking, ..args };
    let variant = Variant { biased: layout.biases_at.is_some(), ..Variant::PLAIN };
    let gate_up = Product::new(
        &GATE_UP,
        &[layout.gate, layout.up],
        Variant { activation: layout.activation, ..variant },
    );
    [
        gate_up.launch(form, &[2 * layout.gate.rows], items, multiprocessors, args),
        Product::new(&DOWN, &[layout.down], variant).launch(
            form,
            &[layout.down.rows],
            items,
            multiprocessors,
            args,
        ),
    ]
}

/// The work list of the routed experts' kernels, and their hidden values; on a stage or the peer.
#[derive(Clone, Copy)]
pub struct ExpertBuffers {
    pub items: Ptr<Item>,
    /// Where the items of the hits start, then those of each load, and then their end.
    pub bounds: Ptr<u32>,
    /// A word: how many of the first items are to run side by side. The grid must have blocks for every item.
    pub interleaved: Ptr<u32>,
    pub pairs: Ptr<u32>,
    hidden: Activations,
    used: usize,
}

impl ExpertBuffers {
    /// For `tokens` that each go to `used` of the experts of any one of these banks.
    pub fn new(arena: &mut Arena, banks: &[Bank], tokens: usize, used: usize) -> Self {
        let width = banks.iter().map(|bank| bank.layout.down.cols).fold(0, usize::max);
        Self {
            hidden: arena.activations(
                tokens * used * width,
                Formats::of(banks.iter().map(|bank| bank.layout.down.ty)),
            ),
            bounds: arena.take(MOST_LOADS + 2),
            interleaved: arena.take(1),
            items: arena.take(Self::most_items(banks, tokens * used)),
            pairs: arena.take(tokens * used),
            used,
        }
    }

    /// For this many pairs of a token and an expert.
    pub fn most_items(banks: &[Bank], pairs: usize) -> usize {
        pairs / SMALL_TOKENS + banks.iter().map(|bank| bank.experts).fold(0, usize::max)
    }

    /// The kernels for the items of a load, or of the hits if it is 0. `items` is as for `mlp_launches`.
    pub fn launches(&self, work: ExpertWork, load: usize, items: usize) -> [Launch; 2] {
        let (
            Self { hidden, pairs, .. },
            ExpertWork { form, layout, input, rows, prefetches, multiprocessors },
        ) = (*self, work);
        let (bounds, experts_used) = (self.bounds.skip(load), self.used as u32);
        let args = ExpertArgs {
            items: self.items,
            bounds,
            interleaved: self.interleaved.only_if(load == 0),
            prefetches,
            pairs,
            input,
            hidden,
            rows,
            experts_used,
            ..ExpertArgs::default()
        };
        mlp_launches(form, &layout, items.max(1), multiprocessors, args)
    }
}

/// What the routed experts of one bank compute from and to.
#[derive(Clone, Copy)]
pub struct ExpertWork {
    pub form: Form,
    pub layout: ExpertLayout,
    pub input: Activations,
    pub rows: Ptr<f32>,
    /// Null on the peer.
    pub prefetches: Ptr<Prefetches>,
    pub multiprocessors: usize,
}

impl Lowering<'_> {
    /// Products of one input: one launch for the quantized matrices, and one for any float ones.
    pub fn project(&mut self, steps: &[Project]) {
        let (floats, quantized): (Vec<Project>, Vec<_>) =
            steps.iter().partition(|step| step.matrix.shape.ty.is_float());
        for steps in [quantized, floats].iter().filter(|steps| !steps.is_empty()) {
            self.multiply(steps, self.outputs_of(steps));
        }
    }

    /// One kernel for one token. With more, each block's norm of them all would take longer than a kernel's start.
    pub fn norm_and_project(&mut self, step: Norm, products: &[Project]) {
        if self.rows(step.out) == 1 {
            let (norm, before_norm) = (self.norm(step.norm), self.floats(step.input));
            self.multiply(products, ProjectArgs { norm, before_norm, ..self.outputs_of(products) });
        } else {
            self.update_residual(ResidualUpdate { norm: Some(step), ..ResidualUpdate::default() });
            self.project(products);
        }
    }

    fn outputs_of(&self, steps: &[Project]) -> ProjectArgs {
        let outputs = std::array::from_fn(|i| self.floats(steps.get(i).map(|step| step.out)));
        ProjectArgs { outputs, ..ProjectArgs::default() }
    }

    /// A product whose result goes straight onto the residual.
    pub fn project_onto_residual(&mut self, step: Project, add: AddResidual) {
        let args = ProjectArgs {
            outputs: [self.floats(add.residual); MOST_MATRICES],
            branches: add.branches as u32,
            injections: self.floats(add.injection),
            scale: add.scale,
            ..ProjectArgs::default()
        };
        self.multiply(&[step], args);
    }

    /// `args` says where the products go.
    fn multiply(&mut self, steps: &[Project], args: ProjectArgs) {
        let Project { input, heads, .. } = steps[0];
        let of_head = |step: &Project| Shape { rows: step.matrix.shape.rows / heads, ..step.matrix.shape };
        let shapes = Vec::from_iter(steps.iter().map(of_head));
        let tokens = self.rows(input) * self.width(input) / (heads * shapes[0].cols);
        let weights = |step: &Project| Weights::new(of_head(step), self.weight(step.matrix.id));
        let variant =
            Variant { heads, biased: steps.iter().any(|step| step.bias.is_some()), ..Variant::PLAIN };
        let form = match args.before_norm.0 {
            0 => Form::of_trunk(&shapes, heads, tokens, self.multiprocessors),
            _ => Form::NormAndGemv,
        };
        let block_tokens = form.block_tokens(&shapes, heads, tokens, self.multiprocessors);
        let args = ProjectArgs {
            block_tokens: block_tokens as u32,
            matrices: std::array::from_fn(|i| steps.get(i).map(weights).unwrap_or_default()),
            biases: std::array::from_fn(|i| self.vector(steps.get(i).and_then(|step| step.bias))),
            input: self.activations(input),
            tokens: tokens as u32,
            ..args
        };
        let rows = Vec::from_iter(shapes.iter().map(|shape| shape.rows));
        let (product, args) = (Product::new(&PROJECT, &shapes, variant), |blocking| args.with(blocking));
        self.launch([product.launch(form, &rows, tokens.div_ceil(block_tokens), self.multiprocessors, args)]);
    }

    pub fn feed_forward(&mut self, FeedForward { input, mlp, out }: FeedForward, beside_routed: bool) {
        let (tokens, down) = (self.rows(input), mlp.layout.down);
        let args = ExpertArgs {
            blob: self.weight(mlp.id),
            tokens: tokens as u32,
            beside_routed: beside_routed.into(),
            input: self.activations(input),
            hidden: self.workspace.activations(tokens * down.cols, Formats::of([down.ty])),
            rows: self.floats(out),
            ..ExpertArgs::default()
        };
        let form = Form::of_trunk(&mlp.layout.shapes(), 1, tokens, self.multiprocessors).for_mlp(&mlp.layout);
        self.launch(mlp_launches(
            form,
            &mlp.layout,
            tokens.div_ceil(form.tokens()),
            self.multiprocessors,
            args,
        ));
    }
}

//! Matrix products, for the trunk and the experts. Each width and set of types is a unit of its own.

use terrace_format::{Activation, ExpertLayout, Formats, SEGMENT_VALUES, Shape, TILE_ROWS, TensorType};
use terrace_program::Bank;
use terrace_program::passes::MOST_FUSED_PROJECTIONS;
use terrace_program::steps::{AddResidual, FeedForward, Project};

use crate::args::{Activations, Item, MOST_LOADS, SMALL_WINDOW_TOKENS};
use crate::lowering::Lowering;
use crate::shared::shared;
use crate::unit::{Source, device_files};
use crate::{Arena, Launch, Ptr, Unit};

shared! {
    constants {
        SMALL_TOKENS = 8;
        GEMM_TOKENS = 64;
        GEMM_TILES = 8;
        FLOAT_GEMM_TOKENS = 16;
        FLOAT_GEMM_WARPS = 4;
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
        /// As in `terrace_board::Order`.
        pairs: Ptr<u32>,
        input: Activations,
        /// A row for each place in `pairs`.
        hidden: Activations,
        rows: Ptr<f32>,
        experts_used: u32,
        /// As in `ExpertLayout`, if the unit is BIASED.
        biases_at: u32,
    }
}

/// A GEMV whose grid fills the card at least this many times over is faster in blocks of half the size.
const MANY_WAVES: usize = 3;
/// A multiprocessor's registers hold this many warps of a GEMV.
const RESIDENT_WARPS: usize = 32;

impl Weights {
    fn new(shape: Shape, at: u64) -> Self {
        Self { at, type_id: shape.ty.id(), rows: shape.rows as u32, tile_bytes: shape.tile_bytes() as u32 }
    }
}

/// The most tokens, in whole eights, that a GEMM's blocks can take if each multiprocessor is to get one.
fn tokens_to_fill_card(matrices: &[Shape], heads: usize, tokens: usize, multiprocessors: usize) -> usize {
    let rows: usize = matrices.iter().map(|shape| heads * shape.rows).sum();
    rows * tokens / (TILE_ROWS * GEMM_TILES * multiprocessors) / 8 * 8
}

/// The forms of a product, which give the same bits; see `device/product.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// For a window of one token only.
    Gemv,
    SmallGemm,
    /// For quantized types only.
    Gemm,
    /// The same kernel, in a unit of float types only.
    FloatGemm,
}

impl Form {
    /// With too few results to give half of the multiprocessors a block, a small GEMM is through sooner than a GEMM.
    fn of_trunk(matrices: &[Shape], heads: usize, tokens: usize, multiprocessors: usize) -> Self {
        let fills_card = tokens_to_fill_card(matrices, heads, tokens, multiprocessors) >= SMALL_TOKENS;
        Self::choose(matrices, tokens, tokens > SMALL_WINDOW_TOKENS && fills_card)
    }

    /// For tokens that each go to `used` of a layer's `experts`.
    pub fn of_experts(layout: &ExpertLayout, tokens: usize, used: usize, experts: usize) -> Self {
        Self::choose(&layout.shapes(), tokens, tokens * used > 6 * experts)
    }

    fn choose(matrices: &[Shape], tokens: usize, are_many: bool) -> Self {
        let floats = matrices.iter().filter(|shape| shape.ty.is_float()).count();
        match tokens {
            1 => Self::Gemv,
            _ if are_many && floats == 0 => Self::Gemm,
            _ if are_many && floats == matrices.len() => Self::FloatGemm,
            _ => Self::SmallGemm,
        }
    }

    /// The most tokens that a block takes.
    pub fn tokens(self) -> usize {
        match self {
            Self::Gemv => 1,
            Self::SmallGemm => SMALL_TOKENS,
            Self::Gemm => GEMM_TOKENS,
            Self::FloatGemm => FLOAT_GEMM_TOKENS,
        }
    }
}

/// The source of one function of `product.cu`, and its kernels by `Form`.
struct Function {
    source: Source,
    kernels: [&'static str; 3],
}

macro_rules! function {
    ($name:literal, $args:literal) => {
        Function {
            source: Source {
                name: $name,
                declarations,
                text: concat!(
                    "#define STEP ",
                    $name,
                    "\n#define ARGS ",
                    $args,
                    "\n",
                    device_files!(
                        "mma.cuh",
                        "async_copy.cuh",
                        "types.cuh",
                        "linear_types.cuh",
                        "coded_types.cuh",
                        "segment.cuh",
                        "gemm.cuh",
                        "float_gemm.cuh",
                        "product.cu"
                    )
                ),
            },
            kernels: [concat!($name, "_gemv"), concat!($name, "_small_gemm"), concat!($name, "_gemm")],
        }
    };
}

static PROJECT: Function = function!("project", "ProjectArgs");
static GATE_UP: Function = function!("gate_up", "ExpertArgs");
static DOWN: Function = function!("down", "ExpertArgs");

/// What a unit does beside the plain product.
#[derive(Clone, Copy)]
struct Variant {
    /// As in `Project`.
    heads: usize,
    biased: bool,
    activation: Activation,
}

impl Variant {
    const PLAIN: Self = Self { heads: 1, biased: false, activation: Activation::Swiglu };
}

/// A function, compiled for some matrices of one width.
struct Product {
    unit: Unit,
    /// The tiles in a block of a GEMV or a small GEMM, and the most warps in a block of each kernel.
    tiles: usize,
    /// For a GEMV's smaller blocks.
    fewer_warps: usize,
    warps: [usize; 3],
    heads: usize,
}

impl Product {
    fn new(function: &'static Function, matrices: &[Shape], variant: Variant) -> Self {
        let Variant { heads, biased, activation } = variant;
        let mut types: Vec<TensorType> = matrices.iter().map(|shape| shape.ty).collect();
        types.sort();
        types.dedup();
        let [quantized, floats] =
            [false, true].map(|is_float| types.iter().all(|ty| ty.is_float() == is_float));
        let cols = matrices[0].cols;
        let segments = cols.div_ceil(SEGMENT_VALUES);
        let tiles = if std::ptr::eq(function, &GATE_UP) { 4 } else { (8 / segments).clamp(1, 4) };
        let warps_within = |most: usize| tiles * segments.div_ceil(segments.div_ceil(most / tiles));
        // A warp that holds floats needs four times the registers. A small GEMM of gate and up, whose blocks are many,
        // is fastest with 24 warps on a multiprocessor, which leaves each a third more registers.
        let (most_warps, resident_warps) = match (quantized, std::ptr::eq(function, &GATE_UP)) {
            (false, _) => ([8, 8], [1, 1]),
            (true, true) => ([16, 8], [RESIDENT_WARPS, 24]),
            (true, false) => ([16, 16], [RESIDENT_WARPS; 2]),
        };
        let warps = [
            warps_within(most_warps[0]),
            warps_within(most_warps[1]),
            if floats { FLOAT_GEMM_WARPS } else { GEMM_TILES },
        ];
        let blocks = |form: usize| (resident_warps[form] / warps[form]).clamp(1, 16);
        let constants = vec![
            ("COLS", cols),
            ("HEADS", heads),
            ("BIASED", biased.into()),
            ("ACTIVATION", activation as usize),
            ("QUANTIZED", quantized.into()),
            ("FLOATS", floats.into()),
            ("SMALL_TILES", tiles),
            ("GEMV_WARPS", warps[0]),
            ("GEMV_BLOCKS", blocks(0)),
            ("SMALL_WARPS", warps[1]),
            ("SMALL_BLOCKS", blocks(1)),
            // Q2_K's decoded minimums take twice the registers.
            ("GEMM_BLOCKS", if types.contains(&TensorType::Q2K) { 1 } else { 2 }),
        ];
        let kernels = &function.kernels[..2 + usize::from(quantized || floats)];
        Self {
            unit: Unit { types, ..Unit::new(&function.source, kernels, constants) },
            tiles,
            fewer_warps: warps_within(8),
            warps,
            heads,
        }
    }

    /// For matrices of these numbers of rows, with `height` blocks for each block of rows.
    fn launch(
        self,
        form: Form,
        rows: &[usize],
        height: usize,
        multiprocessors: usize,
        args: impl Copy + Send + 'static,
    ) -> Launch {
        let (index, tiles) = match form {
            Form::Gemv => (0, self.tiles),
            Form::SmallGemm => (1, self.tiles),
            Form::Gemm | Form::FloatGemm => (2, GEMM_TILES),
        };
        let blocks: usize = rows.iter().map(|rows| rows.div_ceil(TILE_ROWS * tiles)).sum();
        let waves = blocks * height * self.heads * self.warps[index] / (RESIDENT_WARPS * multiprocessors);
        let warps =
            if form == Form::Gemv && waves >= MANY_WAVES { self.fewer_warps } else { self.warps[index] };
        self.unit.launch(self.unit.kernels[index], [blocks, height, self.heads], 32 * warps, args)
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
    let args = ExpertArgs { gate, up, down, hidden, biases_at, ..args };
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
        let (Self { hidden, pairs, .. }, ExpertWork { form, layout, input, rows, multiprocessors }) =
            (*self, work);
        let (bounds, experts_used) = (self.bounds.skip(load), self.used as u32);
        let args = ExpertArgs {
            items: self.items,
            bounds,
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
    pub multiprocessors: usize,
}

impl Lowering<'_> {
    /// Products of one input: one launch for the quantized matrices, and one for any float ones.
    pub fn project(&mut self, steps: &[Project]) {
        let (floats, quantized): (Vec<Project>, Vec<_>) =
            steps.iter().partition(|step| step.matrix.shape.ty.is_float());
        for steps in [quantized, floats].iter().filter(|steps| !steps.is_empty()) {
            let outputs =
                std::array::from_fn(|i| steps.get(i).map_or(Ptr::NULL, |step| self.floats(step.out)));
            self.multiply(steps, ProjectArgs { outputs, ..ProjectArgs::default() });
        }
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
        let form = Form::of_trunk(&shapes, heads, tokens, self.multiprocessors);
        let block_tokens = form
            .tokens()
            .min(tokens_to_fill_card(&shapes, heads, tokens, self.multiprocessors).max(2 * SMALL_TOKENS));
        let args = ProjectArgs {
            block_tokens: block_tokens as u32,
            matrices: std::array::from_fn(|i| steps.get(i).map(weights).unwrap_or_default()),
            biases: std::array::from_fn(|i| self.vector(steps.get(i).and_then(|step| step.bias))),
            input: self.activations(input),
            tokens: tokens as u32,
            ..args
        };
        let rows = Vec::from_iter(shapes.iter().map(|shape| shape.rows));
        let product = Product::new(&PROJECT, &shapes, variant);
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
        let form = Form::of_trunk(&mlp.layout.shapes(), 1, tokens, self.multiprocessors);
        self.launch(mlp_launches(
            form,
            &mlp.layout,
            tokens.div_ceil(form.tokens()),
            self.multiprocessors,
            args,
        ));
    }
}

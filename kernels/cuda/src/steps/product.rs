//! Matrix products, for the trunk and the experts. Each width and set of types is a unit of its own.

use terrace_format::{Activation, ExpertLayout, Formats, SEGMENT_VALUES, Shape, TILE_ROWS, TensorType};
use terrace_program::Bank;
use terrace_program::passes::MOST_FUSED_PROJECTIONS;
use terrace_program::steps::{AddResidual, FeedForward, Project};

use crate::args::{Activations, Item, MOST_LOADS, Prefetches, SMALL_WINDOW_TOKENS};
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

    /// A small GEMM's block takes this many runs of so many tiles. Both are powers of two.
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

/// A GEMV whose grid fills the card at least this many times over is faster in blocks of half the size.
const MANY_WAVES: usize = 3;
/// A multiprocessor's registers hold this many warps of a GEMV.
const RESIDENT_WARPS: usize = 32;
/// A small GEMM holds a segment of its tokens too, so each warp gets a third more registers. These are its most warps in
/// a block, and on a multiprocessor.
const SMALL_WARPS: usize = 8;
const SMALL_RESIDENT_WARPS: usize = 24;
const MOST_RUN_TILES: usize = 8;
/// The segments of tiles whose sums a small GEMM's block can keep in 32 KiB.
const SMALL_SEGMENTS: usize = 64;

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
                        "small_gemm.cuh",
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
    segments: usize,
    /// For `gate_up` there are 2: a block has the same rows of both, in whole groups.
    halves: usize,
    /// The tiles in a block of a GEMV, and the most in one of a small GEMM.
    gemv_tiles: usize,
    small_tiles: usize,
    gemv_warps: usize,
    heads: usize,
}

/// The warps among which so many runs share out their segments evenly, if there may be `most`.
fn warps_for(runs: usize, segments: usize, most: usize) -> usize {
    runs * segments.div_ceil(segments.div_ceil(most / runs))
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
        let (segments, halves) =
            (cols.div_ceil(SEGMENT_VALUES), 1 + usize::from(std::ptr::eq(function, &GATE_UP)));
        let gemv_tiles = if halves == 2 { 4 } else { (8 / segments).clamp(1, 4) };
        let small_tiles = 1 << (SMALL_SEGMENTS / segments).clamp(gemv_tiles, 4 * MOST_RUN_TILES).ilog2();
        let gemv_warps = warps_for(gemv_tiles, segments, if quantized { 16 } else { 8 });
        // A warp that holds floats needs four times the registers.
        let blocks = |resident: usize, warps: usize| if quantized { (resident / warps).min(16) } else { 1 };
        let constants = vec![
            ("COLS", cols),
            ("HEADS", heads),
            ("BIASED", biased.into()),
            ("ACTIVATION", activation as usize),
            ("QUANTIZED", quantized.into()),
            ("FLOATS", floats.into()),
            ("GEMV_TILES", gemv_tiles),
            ("GEMV_WARPS", gemv_warps),
            ("GEMV_BLOCKS", blocks(RESIDENT_WARPS, gemv_warps)),
            ("SMALL_TILES", small_tiles),
            ("SMALL_WARPS", SMALL_WARPS),
            ("SMALL_BLOCKS", blocks(SMALL_RESIDENT_WARPS, SMALL_WARPS)),
            // Q2_K's decoded minimums take twice the registers.
            ("GEMM_BLOCKS", if types.contains(&TensorType::Q2K) { 1 } else { 2 }),
        ];
        let kernels = &function.kernels[..2 + usize::from(quantized || floats)];
        let unit = Unit { types, ..Unit::new(&function.source, kernels, constants) };
        Self { unit, segments, halves, gemv_tiles, small_tiles, gemv_warps, heads }
    }

    /// The longest runs that leave the card a block for each that it can hold. `blocks` gives their number, for so many
    /// tiles in each.
    fn small_blocking(&self, blocks: impl Fn(usize) -> usize, multiprocessors: usize) -> [usize; 2] {
        let runs = 1 << (SMALL_WARPS / self.segments).clamp(self.halves, 4).ilog2();
        let warps = warps_for(runs, self.segments, SMALL_WARPS);
        let fills_card = |tiles: usize| blocks(tiles) * warps >= SMALL_RESIDENT_WARPS * multiprocessors;
        let longer = (1..=MOST_RUN_TILES.ilog2()).map(|power| 1 << power);
        let fitting =
            longer.take_while(|length| runs * length <= self.small_tiles && fills_card(runs * length));
        fitting.last().map_or([self.gemv_tiles, 1], |length| [runs, length])
    }

    /// For matrices of these numbers of rows, with `height` blocks for each block of rows.
    fn launch<Args: Copy + Send + 'static>(
        self,
        form: Form,
        rows: &[usize],
        height: usize,
        multiprocessors: usize,
        args: impl Fn(Blocking) -> Args,
    ) -> Launch {
        let row_blocks =
            |tiles: usize| rows.iter().map(|rows| rows.div_ceil(TILE_ROWS * tiles)).sum::<usize>();
        let blocks = |tiles: usize| row_blocks(tiles) * height * self.heads;
        let (kernel, [runs, run_tiles], warps) = match form {
            Form::Gemv => {
                let waves = blocks(self.gemv_tiles) * self.gemv_warps / (RESIDENT_WARPS * multiprocessors);
                let fewer = warps_for(self.gemv_tiles, self.segments, 8);
                (0, [self.gemv_tiles, 1], if waves >= MANY_WAVES { fewer } else { self.gemv_warps })
            }
            Form::SmallGemm => {
                let blocking = self.small_blocking(blocks, multiprocessors);
                (1, blocking, warps_for(blocking[0], self.segments, SMALL_WARPS))
            }
            Form::Gemm => (2, [GEMM_TILES, 1], GEMM_TILES),
            Form::FloatGemm => (2, [GEMM_TILES, 1], FLOAT_GEMM_WARPS),
        };
        let (grid, blocking) = (
            [row_blocks(runs * run_tiles), height, self.heads],
            Blocking { runs: runs as u32, run_tiles: run_tiles as u32 },
        );
        self.unit.launch(self.unit.kernels[kernel], grid, 32 * warps, args(blocking))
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

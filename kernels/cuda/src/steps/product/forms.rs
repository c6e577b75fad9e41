//! Which of a product's kernels runs, and with what grid.

use terrace_format::{Activation, ExpertLayout, SEGMENT_VALUES, Shape, TILE_ROWS, TensorType};

use super::{
    Blocking, FLOAT_GEMM_TILES, GEMM_TOKENS, GEMM_WARPS, RUN_GEMM_BLOCKS, RUN_GEMM_WARPS, SMALL_TOKENS,
    declarations,
};
use crate::args::SMALL_WINDOW_TOKENS;
use crate::fuse::can_norm;
use crate::unit::{Source, device_files};
use crate::{Launch, Unit};

/// If its grid fills the card at least this many times over, a GEMV is faster in blocks of half the size, and a small
/// GEMM as a run GEMM.
const MANY_WAVES: usize = 3;
/// A multiprocessor's registers hold this many warps of a GEMV.
const RESIDENT_WARPS: usize = 32;
const MOST_RUN_TILES: usize = 8;
/// The segments of tiles whose sums a run GEMM's block can keep in 32 KiB.
const RUN_GEMM_SEGMENTS: usize = 64;

/// The most tokens, in whole eights, that a GEMM's blocks can take if each multiprocessor is to get one.
fn tokens_to_fill_card(matrices: &[Shape], heads: usize, tokens: usize, multiprocessors: usize) -> usize {
    let rows: usize = matrices.iter().map(|shape| heads * shape.rows).sum();
    rows * tokens / (TILE_ROWS * GEMM_WARPS * multiprocessors) / 8 * 8
}

/// The forms of a product, which give the same bits; see `device/product.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// For a window of one token only.
    Gemv,
    /// The same with the norm of its input, where [`can_norm`].
    NormAndGemv,
    /// Or a run GEMM, as the grid decides.
    SmallGemm,
    /// For quantized types only.
    Gemm,
    /// The same kernel, in a unit of float types only.
    FloatGemm,
}

impl Form {
    /// With too few results to give half of the multiprocessors a block, a small GEMM is through sooner than a GEMM.
    pub(super) fn of_trunk(matrices: &[Shape], heads: usize, tokens: usize, multiprocessors: usize) -> Self {
        let fills_card = tokens_to_fill_card(matrices, heads, tokens, multiprocessors) >= SMALL_TOKENS;
        Self::choose(matrices, tokens, tokens > SMALL_WINDOW_TOKENS && fills_card)
    }

    /// For tokens that each go to `used` of a layer's `experts`.
    pub fn of_experts(layout: &ExpertLayout, tokens: usize, used: usize, experts: usize) -> Self {
        Self::choose(&layout.shapes(), tokens, tokens * used > 6 * experts).for_mlp(layout)
    }

    /// In a GEMM of floats, a warp decodes the gate's tiles and up's as one type.
    pub(super) fn for_mlp(self, layout: &ExpertLayout) -> Self {
        if self == Self::FloatGemm && layout.gate.ty != layout.up.ty { Self::SmallGemm } else { self }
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

    /// The tokens that a block of a trunk's product takes.
    pub(super) fn block_tokens(
        self,
        matrices: &[Shape],
        heads: usize,
        tokens: usize,
        multiprocessors: usize,
    ) -> usize {
        let tiles: usize = matrices.iter().map(|shape| heads * shape.rows.div_ceil(TILE_ROWS)).sum();
        self.tokens().min(match self {
            // A warp multiplies floats by one token after another, so idle multiprocessors take some of them.
            Self::SmallGemm if matrices[0].ty.is_float() => {
                tokens.div_ceil((multiprocessors / tiles).max(1)).max(1)
            }
            // Its warps hold all their tokens or half. Two blocks on a multiprocessor hide each other's waits.
            Self::FloatGemm
                if tokens_to_fill_card(matrices, heads, tokens, multiprocessors) < GEMM_TOKENS =>
            {
                GEMM_TOKENS / 2
            }
            _ => tokens_to_fill_card(matrices, heads, tokens, multiprocessors).max(2 * SMALL_TOKENS),
        })
    }

    /// The most tokens that a block takes.
    pub fn tokens(self) -> usize {
        match self {
            Self::Gemv | Self::NormAndGemv => 1,
            Self::SmallGemm => SMALL_TOKENS,
            Self::Gemm | Self::FloatGemm => GEMM_TOKENS,
        }
    }
}

/// The source of one function of `product.cu`, and its kernels, of which a unit has the first two or more.
pub(super) struct Function {
    source: Source,
    kernels: [&'static str; 4],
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
                        "hidden.cuh",
                        "segment.cuh",
                        "small_gemm.cuh",
                        "gemm.cuh",
                        "float_gemm.cuh",
                        "product.cu"
                    )
                ),
            },
            kernels: [
                concat!($name, "_gemv"),
                concat!($name, "_small_gemm"),
                concat!($name, "_gemm"),
                concat!($name, "_run_gemm"),
            ],
        }
    };
}

pub(super) static PROJECT: Function = function!("project", "ProjectArgs");
pub(super) static GATE_UP: Function = function!("gate_up", "ExpertArgs");
pub(super) static DOWN: Function = function!("down", "ExpertArgs");

/// The kernels of a `project` unit that can also do the norm before it.
const NORMING_KERNELS: [&str; 4] =
    ["project_gemv", "project_small_gemm", "project_gemm", "norm_and_project_gemv"];

/// What a unit does beside the plain product.
#[derive(Clone, Copy)]
pub(super) struct Variant {
    /// As in `Project`.
    pub heads: usize,
    pub biased: bool,
    pub activation: Activation,
}

impl Variant {
    pub const PLAIN: Self = Self { heads: 1, biased: false, activation: Activation::Swiglu };
}

/// A function, compiled for some matrices of one width.
pub(super) struct Product {
    unit: Unit,
    segments: usize,
    /// For `gate_up` there are 2: a block has the same rows of both, in whole groups.
    halves: usize,
    /// The tiles in a block of a GEMV or a small GEMM, and the warps in a block of each.
    tiles: usize,
    warps: [usize; 2],
    /// The most tiles in a block of a run GEMM; 0 if the unit has none.
    run_gemm_tiles: usize,
    heads: usize,
}

/// The warps among which so many runs share out their segments evenly, if there may be `most`.
fn warps_for(runs: usize, segments: usize, most: usize) -> usize {
    runs * segments.div_ceil(segments.div_ceil(most / runs))
}

impl Product {
    pub fn new(function: &'static Function, matrices: &[Shape], variant: Variant) -> Self {
        let Variant { heads, biased, activation } = variant;
        let mut types: Vec<TensorType> = matrices.iter().map(|shape| shape.ty).collect();
        types.sort();
        types.dedup();
        let [quantized, floats] =
            [false, true].map(|is_float| types.iter().all(|ty| ty.is_float() == is_float));
        let cols = matrices[0].cols;
        let (segments, halves) =
            (cols.div_ceil(SEGMENT_VALUES), 1 + usize::from(std::ptr::eq(function, &GATE_UP)));
        let tiles = if halves == 2 { 4 } else { (8 / segments).clamp(1, 4) };
        let run_gemm_tiles = 1 << (RUN_GEMM_SEGMENTS / segments).clamp(tiles, 4 * MOST_RUN_TILES).ilog2();
        let most_warps = if quantized { [16, 16 / halves] } else { [8, 8] };
        let warps = most_warps.map(|most| warps_for(tiles, segments, most));
        // A small GEMM in small blocks is fastest with a third more registers. A warp that holds floats needs them all.
        let resident_warps = [RESIDENT_WARPS, if warps[1] <= 8 { 24 } else { RESIDENT_WARPS }];
        let blocks = |form: usize| if quantized { (resident_warps[form] / warps[form]).min(16) } else { 1 };
        let norms = std::ptr::eq(function, &PROJECT) && can_norm(matrices);
        let constants = vec![
            ("COLS", cols),
            ("NORMS_INPUT", norms.into()),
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
            ("RUN_GEMM_TILES", run_gemm_tiles),
            // Q2_K's decoded minimums take twice the registers.
            ("GEMM_BLOCKS", if types.contains(&TensorType::Q2K) { 1 } else { 2 }),
        ];
        let forms = 2 + usize::from(floats) + 2 * usize::from(quantized);
        let kernels = if norms { &NORMING_KERNELS } else { &function.kernels[..forms] };
        let unit = Unit { types, ..Unit::new(&function.source, kernels, constants) };
        let run_gemm_tiles = if quantized { run_gemm_tiles } else { 0 };
        Self { unit, segments, halves, tiles, warps, run_gemm_tiles, heads }
    }

    /// A run GEMM's runs and their tiles: the longest that still fill the card, if any have more than one. `blocks` gives
    /// the grid's size for so many tiles in a block.
    fn longest_runs(&self, blocks: impl Fn(usize) -> usize, multiprocessors: usize) -> Option<[usize; 2]> {
        let runs = 1 << (RUN_GEMM_WARPS / self.segments).clamp(self.halves, 4).ilog2();
        let warps = warps_for(runs, self.segments, RUN_GEMM_WARPS);
        let fills_card =
            |tiles: usize| blocks(tiles) * warps >= RUN_GEMM_BLOCKS * RUN_GEMM_WARPS * multiprocessors;
        let lengths = (1..=MOST_RUN_TILES.ilog2()).map(|power| 1 << power);
        let fitting =
            lengths.take_while(|length| runs * length <= self.run_gemm_tiles && fills_card(runs * length));
        fitting.last().map(|length| [runs, length])
    }

    /// For matrices of these numbers of rows, with `height` blocks for each block of rows.
    pub fn launch<Args: Copy + Send + 'static>(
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
        let has_many_waves =
            |warps: usize| blocks(self.tiles) * warps >= MANY_WAVES * RESIDENT_WARPS * multiprocessors;
        let (kernel, [runs, run_tiles], warps) = match form {
            Form::Gemv if has_many_waves(self.warps[0]) => {
                (0, [self.tiles, 1], warps_for(self.tiles, self.segments, 8))
            }
            Form::Gemv => (0, [self.tiles, 1], self.warps[0]),
            Form::NormAndGemv => (3, [self.tiles, 1], self.warps[0]),
            Form::SmallGemm => {
                match self.longest_runs(blocks, multiprocessors).filter(|_| has_many_waves(self.warps[1])) {
                    Some(blocking) => (3, blocking, warps_for(blocking[0], self.segments, RUN_GEMM_WARPS)),
                    None => (1, [self.tiles, 1], self.warps[1]),
                }
            }
            Form::Gemm => (2, [GEMM_WARPS, 1], GEMM_WARPS),
            Form::FloatGemm => (2, [FLOAT_GEMM_TILES, 1], GEMM_WARPS),
        };
        let (grid, blocking) = (
            [row_blocks(runs * run_tiles), height, self.heads],
            Blocking { runs: runs as u32, run_tiles: run_tiles as u32 },
        );
        self.unit.launch(self.unit.kernels[kernel], grid, 32 * warps, args(blocking))
    }
}
